package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestBinaryInputArrivesWholeInEveryKindOfJob(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	data := bytes.Repeat([]byte("\x00\xff\xc3\r\n\x04"), 200_000)
	summing := func(input []byte) *rpc.RunJobRequest {
		r := script("sha256sum")
		r.Command.StdinData = input
		return r
	}
	sum := func(input []byte) string { return fmt.Sprintf("%x  -\n", sha256.Sum256(input)) }

	first := s.wait(t, s.submit(t, summing(data)))
	equal(t, "a job", first.Stdout.Text, sum(data))
	replayed, err := s.Replay(t.Context(), first.JobID)
	check(t, err)
	equal(t, "its replay", fmt.Sprint(replayed.Stdout.Text, *replayed.Replay.Matches), sum(data)+"true")
	empty := s.wait(t, s.submit(t, summing([]byte{})))
	equal(t, "no bytes", empty.Stdout.Text, sum(nil))
	equal(t, "two inputs share a hash", empty.Replay.RequestSHA256 == first.Replay.RequestSHA256, false)

	inWorkspace := summing(data)
	inWorkspace.Workspace.ID = newBench(t, s.Client, rpc.WorkspaceSettings{}).id
	equal(t, "a job in a workspace", s.wait(t, s.submit(t, inWorkspace)).Stdout.Text, sum(data))

	interactive := summing(data)
	interactive.Command.Interactive = true
	host := s.submit(t, interactive)
	beside, err := s.Exec(t.Context(), rpc.ExecParams{JobID: host, Command: summing(data[1:]).Command}, rpc.Events{})
	check(t, err)
	equal(t, "an exec process", beside.Stdout.Text, sum(data[1:]))
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: host, Data: []byte("more"), EOF: true}))
	equal(t, "an interactive job", s.wait(t, host).Stdout.Text, sum(append(data, "more"...)))

	cli := user{}.runner(t, "exec", "--socket", s.socket, "--no-workspace", "sha256sum")
	cli.Stdin = bytes.NewReader(data)
	equal(t, "the command line", succeed(t, cli), sum(data))

	both := summing(data)
	both.Command.Stdin = new("")
	_, err = s.Submit(t.Context(), both)
	contains(t, "text beside bytes", fmt.Sprint(err), "command.stdin_base64: give that or command.stdin")
}
