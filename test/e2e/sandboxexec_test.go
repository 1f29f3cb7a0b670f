//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestTheKernelSaysWhichCommandsCanStart(t *testing.T) {
	b := site{Client: serve(t, "").Client}.box(t, rpc.SandboxSettings{})
	run := func(argv ...string) *rpc.RunJobResult {
		return b.exec(rpc.SandboxExecParams{Command: rpc.Command{Argv: argv}})
	}
	words := slices.Repeat([]string{strings.Repeat("x", 64<<10)}, 24)
	equal(t, "1.5 MiB of arguments", run(append([]string{"bash", "-c", "echo $#", "bash"}, words...)...).Stdout.Text, "24\n")
	b.sh("echo text >plain; echo text >odd; chmod +x odd")
	for program, want := range map[string]string{"./plain": "run.spawn_failed exec EACCES", "./odd": "run.spawn_failed exec "} {
		r := run(program)
		equal(t, program, fmt.Sprint(codeOf(r), " ", detail(r.Error, "step"), " ", detail(r.Error, "errno")), want)
	}
}

func homeAndLogin(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Cwd: "~"})
	home := b.sh("mkdir sub; echo FROM=profile >.bash_profile; echo -n $HOME")
	in := func(cwd string) rpc.SandboxExecParams {
		return rpc.SandboxExecParams{ID: b.id, Command: rpc.Command{Shell: "echo -n $PWD$FROM", Cwd: cwd}}
	}
	for cwd, want := range map[string]string{"": home, "sub": home + "/sub", "~/sub": home + "/sub"} {
		equal(t, "the directory for "+cwd, b.exec(in(cwd)).Stdout.Text, want)
	}
	for _, cwd := range []string{"~/..", ".."} {
		_, err := b.SandboxExec(t.Context(), in(cwd), rpc.Events{})
		explains(t, cwd, err, "leads above the home", "")
	}
	equal(t, "a file call's relative path", b.read(".bash_profile"), "FROM=profile\n")
	r := b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: "echo $FROM", Login: true}})
	equal(t, "a login shell", fmt.Sprint(r.Stdout.Text, r.Command.Argv), "profile\n[bash -l -c echo $FROM]")
}

func backgroundIsStreamed(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	p := shell("head -c 100000 /dev/zero; exit 3")
	p.ID, p.Background, p.Limits.MaxStdoutBytes = b.id, true, new(int64(100))
	received := 0
	r, err := b.SandboxExec(t.Context(), p, rpc.Events{Output: func(chunk rpc.OutputChunk) error {
		received += len(chunk.Data)
		return nil
	}})
	check(t, err)
	equal(t, "the bytes, past the cap, and the result", fmt.Sprint(received, " ", r.Status, " ", *r.ExitCode), "100000 completed 3")

	// The command prints more than any buffer holds, so it ends only if nothing waits for the reader that has left.
	p.JobID, p.Command = rpc.JobID("left-"+b.id), rpc.Command{Shell: "echo up; read; head -c 4M /dev/zero", Interactive: true}
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	_, err = b.SandboxExec(ctx, p, rpc.Events{Output: func(rpc.OutputChunk) error {
		hangUp()
		return nil
	}})
	equal(t, "the call that has hung up", errors.Is(err, context.Canceled), true)
	b.sh("true") // The daemon notices the hang-up meanwhile.
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: p.JobID, EOF: true}))
	r = b.wait(p.JobID)
	equal(t, "its command", fmt.Sprint(r.Status, r.Stdout.TotalBytes), fmt.Sprint(rpc.StatusCompleted, 3+4<<20))
}

func commandsAreListedAndMeasured(t *testing.T, s site) {
	const token = "ghp_0123456789abcdefghijABCDEFGHIJ012345"
	b := s.box(t, rpc.SandboxSettings{Env: map[string]string{"A": "sandbox"}})
	list := func() []rpc.SandboxProcess {
		list, err := b.SandboxProcesses(t.Context(), b.id)
		check(t, err)
		return list.Processes
	}
	measure := func() *rpc.SandboxLoad {
		load, err := b.MeasureSandbox(t.Context(), b.id)
		check(t, err)
		return load
	}
	before := measure()
	b.sh(`yes | head -c 4M >big; perl -e 'until ((times)[0] >= 0.03) { $i++ for 1..10000 }'`)
	first := b.exec(rpc.SandboxExecParams{Background: true, Trace: json.RawMessage(`{"tag":1}`), Command: rpc.Command{
		Argv: []string{"perl", "-e", `vec($held, 20 << 20, 8) = 1; $held =~ tr/\0/x/; syswrite STDOUT, $$; <STDIN>`},
		Env:  map[string]string{"API_TOKEN": token}, Cwd: "/usr", Interactive: true,
	}})
	(&service{Client: b.Client}).awaitOutput(t, "the command has its memory", first.JobID)
	second := b.background("read")
	after := measure()
	if after.CPUMS < before.CPUMS+30 || after.MemoryBytes < 20<<20 || before.MemoryBytes > 10<<20 || after.DiskBytes < before.DiskBytes+4<<20 || after.DiskBytes > 200<<20 {
		t.Errorf("the load is %+v, and then %+v", before, after)
	}

	b.pause()
	running := list()
	if len(running) != 2 {
		t.Fatalf("the commands are %+v", running)
	}
	p := running[0]
	equal(t, "their order", [2]rpc.JobID{p.JobID, running[1].JobID}, [2]rpc.JobID{first.JobID, second})
	equal(t, "the first", fmt.Sprintln(p.PID, p.Command.Argv[0], p.Command.Cwd, p.Env, string(p.Trace)), fmt.Sprintln(first.PID, `perl /usr map[A:sandbox API_TOKEN:***] {"tag":1}`))
	_, err := b.MeasureSandbox(t.Context(), b.id)
	explains(t, "a measurement during a pause", err, "is not running", "resume")
	equal(t, "the state after both", b.info().State, rpc.SandboxPaused)

	check(t, b.Input(t.Context(), rpc.InputParams{JobID: first.JobID, EOF: true}))
	r := b.wait(first.JobID)
	equal(t, "the pid that it knows, and its result's", fmt.Sprintln(r.Stdout.Text, r.PID), fmt.Sprintln(first.PID, first.PID))
	equal(t, "the commands that are left", len(list()), 1)
}

func TestASandboxListsNoCommandOfAnother(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	s.box(t, rpc.SandboxSettings{}).background("read")
	list, err := s.SandboxProcesses(t.Context(), s.box(t, rpc.SandboxSettings{}).id)
	check(t, err)
	equal(t, "its commands", len(list.Processes), 0)
	_, err = s.SandboxProcesses(t.Context(), "absent")
	equal(t, "those of no sandbox", rpc.CodeOf(err), rpc.CodeNotFound)
}
