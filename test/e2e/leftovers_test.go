package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestWhatACommandLeavesGetsAGraceAndIsCounted(t *testing.T) {
	const command = "sleep 600 &>/dev/null & exec > >(sleep 0.05; tee log); echo PASSED"
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		inWorkspace := script(command)
		inWorkspace.Workspace.ID = newBench(t, s.Client, rpc.WorkspaceSettings{}).id
		job := openSession(t, s.Client, script("sleep 600 & echo begun; wait"))
		for name, r := range map[string]*rpc.RunJobResult{"a workspace's command": s.run(t, inWorkspace), "an exec process": job.exec(command)} {
			equal(t, name, fmt.Sprint(r.Stdout.Text, r.KilledProcesses), "PASSED\n1")
		}
		job.sees("begun")
		cancelled, err := s.Cancel(t.Context(), job.id)
		check(t, err)
		equal(t, "what a cancel killed beside the main process", cancelled.KilledProcesses, 1)
	})
}

func TestASlowReaderDoesNotUseUpTheGrace(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	// It ends once its output has backed up, with more on its way through cat.
	const fill = `exec 3> >(cat); while timeout 0.3 dd if=/dev/zero bs=4096 count=16 status=none >&3; do :; done
		echo -n END | cat >&3 &`
	r := script(fill)
	r.Limits.MaxStdoutBytes = new(int64(8 << 20))
	var last []byte
	stalled := false
	result, err := s.Stream(t.Context(), r, rpc.Events{Output: func(chunk rpc.OutputChunk) error {
		if !stalled {
			stalled = true
			time.Sleep(3 * time.Second) // any stall is right, and one beyond the grace shows the fault
		}
		last = append(last[max(0, len(last)-3):], chunk.Data...)
		return nil
	}})
	check(t, err)
	equal(t, "the end of the output, and killed_processes", fmt.Sprint(string(last[len(last)-3:]), result.KilledProcesses), "END0")
}

func TestTheCLIAndMCPSayWhatWasKilled(t *testing.T) {
	t.Parallel()
	const command = "sleep 600 >/dev/null 2>&1 &"
	dir, store := user{}.dir(t), user{}.dir(t)
	cmd := user{}.runner(t, "exec", "--store-dir", store, "--job-id", "j", "-c", command)
	cmd.Dir = dir
	contains(t, "exec", finish(t, cmd).stderr, "they were killed: 1;")
	contains(t, "show", succeed(t, user{}.runner(t, "show", "--store-dir", store, "j")), "killed processes")
	contains(t, "mcp", pipeToMCP(t, dir, toolCall("sandbox_run", `{"request":{"command":{"shell":"`+command+`"}}}`), "--store-dir", store), `"killed_processes":1`)
}
