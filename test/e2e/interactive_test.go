package e2e

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// A session is a submitted job that a test talks to.
type session struct {
	*rpc.Client
	t  *testing.T
	id rpc.JobID
}

func openSession(t *testing.T, client *rpc.Client, r *rpc.RunJobRequest) session {
	t.Helper()
	submission, err := client.Submit(t.Context(), r)
	check(t, err)
	return session{client, t, submission.JobID}
}

func (s session) send(text string) {
	s.t.Helper()
	check(s.t, s.Input(s.t.Context(), rpc.InputParams{JobID: s.id, Data: []byte(text)}))
}

// sees follows the job's stdout from its start, until that has the text.
func (s session) sees(text string) {
	s.t.Helper()
	var seen strings.Builder
	r, _ := s.Attach(s.t.Context(), rpc.AttachParams{JobID: s.id}, func(chunk rpc.OutputChunk) error {
		seen.Write(chunk.Data)
		if strings.Contains(seen.String(), text) {
			return io.EOF
		}
		return nil
	})
	if !strings.Contains(seen.String(), text) {
		s.t.Fatalf("want %q in %q: %+v", text, seen.String(), r)
	}
}

func (s session) exec(text string) *rpc.RunJobResult {
	s.t.Helper()
	r, err := s.Exec(s.t.Context(), rpc.ExecParams{JobID: s.id, Command: script(text).Command}, rpc.Events{})
	check(s.t, err)
	return r
}

// beside starts an exec process, and returns it once it runs, with a way to its result.
func (s session) beside(ctx context.Context, command rpc.Command) (session, func() *rpc.RunJobResult) {
	s.t.Helper()
	started := make(chan rpc.JobID, 1)
	go func() {
		defer close(started)
		_, _ = s.Exec(ctx, rpc.ExecParams{JobID: s.id, Command: command}, rpc.Events{Started: func(id rpc.JobID) { started <- id }})
	}()
	process := session{s.Client, s.t, <-started}
	return process, func() *rpc.RunJobResult {
		r, err := s.Wait(s.t.Context(), process.id)
		check(s.t, err)
		return r
	}
}

func TestInteractiveJobs(t *testing.T) {
	needPrograms(t, "python3")
	t.Run("embedded", func(t *testing.T) { interactiveJob(t, serve(t, "").Client, rpc.LocalProcess) })
	t.Run("helper", func(t *testing.T) { interactiveJob(t, serveWithHelper(t, "").Client, rpc.LocalProcess) })
}

// interactiveJob is one shell on a terminal, with a server in it and exec processes beside it.
func interactiveJob(t *testing.T, client *rpc.Client, kind rpc.BackendKind) {
	t.Helper()
	r := script("exec bash --norc")
	r.Backend.Kind, r.Command.TTY, r.Command.Cols, r.Limits.TimeoutMS = kind, true, 100, new(int64(600_000))
	r.Command.Env, r.Policy.AllowedEnv = map[string]string{"COLOUR": "blue"}, []string{"COLOUR"}
	s := openSession(t, client, r)
	s.send("echo is-$(tty)-$TERM-$(stty size) >&2\n")
	s.sees("is-/dev/pts/0-xterm-256color-24 100\r\n")
	check(t, s.Resize(t.Context(), rpc.ResizeParams{JobID: s.id, Rows: 50, Cols: 132}))
	s.send("stty size; sh -c 'echo asleep-$((1+1)); exec sleep 600'\n")
	s.sees("50 132\r\nasleep-2")
	s.send("\x03")
	s.sees("^C")
	s.send("echo woke-$?; sh -c 'echo asleep-$((1+2)); exec sleep 600'; echo signalled-$?\n")
	s.sees("woke-130\r\nasleep-3")
	check(t, s.Signal(t.Context(), s.id, "SIGTERM")) // for the foreground, and not the shell
	s.sees("signalled-143")

	s.send(`python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 8000)); print("up", 1+1); s.accept()[0].send(b"served")'` + "\n")
	s.sees("up 2")
	got := s.exec("cat </dev/tcp/127.0.0.1/8000; echo \" $COLOUR\"; echo kept >file; echo $(ls /proc/$$/fd) >&2; sleep 600 & exit 3")
	exits("3")(t, got, "")
	equal(t, "an exec process's output and job", got.Stdout.Text+got.Stderr.Text[:6]+string(got.ExecIn), "served blue\n0 1 2 "+string(s.id))
	equal(t, "what it left", s.exec("cat file; grep -lx sleep /proc/*/comm | while read -r f; do grep -v ') Z' ${f%comm}stat; done; grep CapEff /proc/self/status").Stdout.Text,
		"kept\nCapEff:\t0000000000000000\n")

	repl, replResult := s.beside(t.Context(), rpc.Command{Argv: []string{"cat"}, TTY: true})
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: repl.id, Data: []byte("half a line"), EOF: true}))
	equal(t, "the echo and the copy on a second terminal", replResult().Stdout.Text, "half a linehalf a line")

	_, outlived := s.beside(t.Context(), script("sleep 600").Command)
	s.send("exit 7\n")
	result, err := s.Wait(t.Context(), s.id)
	check(t, err)
	exits("7")(t, result, "")
	equal(t, "the job's changes and stderr", fmt.Sprint(result.Changes, result.Stderr.TotalBytes), "[{file added}] 0")
	contains(t, "a command that the job's end cut short", outlived().Error.Message, "has ended")
}

func TestAnExecProcessKeepsToItsJobsPolicyAndLimits(t *testing.T) {
	daemon := serveWithHelper(t, "")
	r := script("sleep 600")
	r.Policy.AllowedCommands, r.Limits.MemoryMB, r.Limits.MaxStdoutBytes = []string{"bash", "absent"}, new(int64(32)), new(int64(100))
	s := openSession(t, daemon.Client, r)
	try := func(p rpc.ExecParams) *rpc.RunJobResult {
		p.JobID = s.id
		r, err := s.Exec(t.Context(), p, rpc.Events{})
		check(t, err)
		return r
	}
	for want, command := range map[rpc.Code]rpc.Command{
		rpc.CodeCommandDenied:   {Argv: []string{"ls"}},
		rpc.CodeEnvDenied:       {Argv: []string{"bash"}, Env: map[string]string{"KEY": ""}},
		rpc.CodeCommandNotFound: {Argv: []string{"absent"}},
		rpc.CodeCwdNotFound:     {Argv: []string{"bash"}, Cwd: "nowhere"},
	} {
		equal(t, fmt.Sprint(command), codeOf(try(rpc.ExecParams{Command: command})), want)
	}
	equal(t, "a slow one", try(rpc.ExecParams{Command: script("sleep 600").Command, TimeoutMS: new(int64(100))}).Status, rpc.StatusTimedOut)
	flood := s.exec("seq 1000000")
	equal(t, "a flood", fmt.Sprint(flood.Stdout.TotalBytes, len(flood.Stdout.Text) <= 100, strings.HasSuffix(flood.Stdout.Text, "\n1000000\n")), "6888896 true true")
	_, err := s.Replay(t.Context(), flood.JobID)
	equal(t, "its replay", rpc.CodeOf(err), rpc.CodeConflict)
	equal(t, "a resize without a terminal", rpc.CodeOf(s.Resize(t.Context(), rpc.ResizeParams{JobID: s.id, Rows: 1, Cols: 1})), rpc.CodeConflict)
	contains(t, "another caller's", finish(t, alice.runner(t, "exec", "--socket", daemon.socket, "--in", string(s.id), "bash")).stderr, "there is no job")

	ctx, hangUp := context.WithCancel(t.Context())
	var results []func() *rpc.RunJobResult
	for range 16 {
		_, result := s.beside(ctx, script("exec sleep 600").Command)
		results = append(results, result)
	}
	contains(t, "one too many", s.exec("true").Error.Message, "16 commands")
	hangUp()
	for _, result := range results {
		equal(t, "one whose caller hung up", result().Status, rpc.StatusCancelled)
	}

	hog := s.exec("exec dd if=/dev/zero of=/dev/null bs=200M count=1")
	whole, err := s.Cancel(t.Context(), s.id)
	check(t, err)
	if strings.HasPrefix(string(whole.Isolation.Memory), "cgroup") {
		exits("SIGKILL")(t, hog, "")
		equal(t, "the job's limits_hit", fmt.Sprint(whole.LimitsHit), "[memory]")
	}
	_, err = s.Exec(t.Context(), rpc.ExecParams{JobID: s.id, Command: script("true").Command}, rpc.Events{})
	equal(t, "a command after the end", rpc.CodeOf(err), rpc.CodeConflict)
}

func TestAReaderThatStallsHoldsUpNoOtherCommand(t *testing.T) {
	s := openSession(t, serve(t, "").Client, script("sleep 600"))
	stalled := make(chan struct{})
	stall := sync.OnceFunc(func() { close(stalled) })
	go func() {
		_, _ = s.Exec(t.Context(), rpc.ExecParams{JobID: s.id, Command: script("head -c 50M /dev/zero; touch done").Command},
			rpc.Events{Output: func(rpc.OutputChunk) error { stall(); <-t.Context().Done(); return nil }})
	}()
	<-stalled
	equal(t, "the next command", s.exec("until [ -e done ]; do sleep 0.01; done; echo through").Stdout.Text, "through\n")
}

// openTerminal returns the two ends of a pseudo-terminal.
func openTerminal(t *testing.T) (master, slave *os.File) {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	check(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	check(t, err)
	slave, err = os.OpenFile("/dev/pts/"+strconv.Itoa(int(number)), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { master.Close(); slave.Close() })
	return master, slave
}

func TestExecFollowsItsTerminalAndRestoresIt(t *testing.T) {
	daemon := serve(t, "")
	detach := user{}.runner(t, "exec", "--socket", daemon.socket, "--no-workspace", "--detach", "--", "sleep", "600")
	id := strings.TrimSpace(succeed(t, detach))
	for _, where := range [][]string{{"--no-workspace"}, {"--in", id}} {
		p := onTerminal(t, user{}.runner(t, append(append([]string{"exec", "--socket", daemon.socket, "-it"}, where...),
			"bash", "-c", "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep 0.02; done")...))
		p.sees("30 90\r\n")
		p.resize(40, 120)
		p.sees("40 120\r\n")
		p.press("\x03")
		p.ends(9)
	}
	contains(t, "a flag that cannot apply", finish(t, user{}.runner(t, "exec", "--in", id, "--memory-mb", "9", "true")).stderr, "--memory-mb does not go with --in")
	contains(t, "no daemon", finish(t, user{}.runner(t, "exec", "--no-workspace", "--store-dir", user{}.dir(t), "--detach", "true")).stderr, "need a daemon")
}
