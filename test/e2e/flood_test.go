package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// The guest agent leaves out the middle of a flood, unless its caller streams it.
func TestAFloodIsRecordedAlikeWhetherOrNotItIsStreamed(t *testing.T) {
	s := serve(t, "")
	flood := script("seq 1500000 | tee /dev/stderr")
	flood.Limits.MaxStdoutBytes, flood.Limits.MaxStderrBytes = new(int64(300_000)), new(int64(100))
	streamed := map[rpc.Stream]int64{}
	whole, err := s.Stream(t.Context(), flood, rpc.Events{Output: func(chunk rpc.OutputChunk) error {
		streamed[chunk.Stream] += int64(len(chunk.Data))
		return nil
	}})
	check(t, err)
	const total = 10_888_896
	equal(t, "the bytes that were streamed", fmt.Sprint(streamed[rpc.Stdout], streamed[rpc.Stderr]), fmt.Sprint(total, total))
	skipping := s.run(t, flood)
	equal(t, "the total", skipping.Stdout.TotalBytes, total)
	if skipping.Stdout != whole.Stdout || skipping.Stderr != whole.Stderr || !strings.HasSuffix(whole.Stdout.Text, "\n1500000\n") {
		t.Errorf("the hashes are %s and %s, and when streamed %s and %s", skipping.Stdout.SHA256, skipping.Stderr.SHA256, whole.Stdout.SHA256, whole.Stderr.SHA256)
	}
}

func TestOutputPastTheCapArrivesWhileTheJobRuns(t *testing.T) {
	s := serve(t, "")
	id := s.submitRunning(t, "head -c 5000000 /dev/zero; echo; sleep 600")
	eventually(t, "all of it is counted", func() bool { return s.get(t, id).Stdout.TotalBytes == int64(len("begun\n"))+5_000_001 })
}
