//nolint:thelper // these functions are parts of the tests that call them
package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// runsThrough checks that a sandbox's processes, port, commands and secret are as they were after a new daemon has come.
func runsThrough(t *testing.T, s site, restart func()) {
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(32))})
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}, Secrets: []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}}})
	paused := s.box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	b.sh("echo old >removed")
	address := b.publish(8000)
	halfway := b.background(`echo -n ${TOKEN:0:9}; read word; echo ${TOKEN:9} $word; echo result >f; echo error >&2; exit 3`)
	sleeping := paused.background("read word; echo $word")
	paused.pause()

	restart()
	equal(t, "the states", fmt.Sprint(b.info().State, " ", paused.info().State), "running paused")
	mustEcho(t, address)
	equal(t, "a command under way", (&service{Client: b.Client}).get(t, halfway).Status, rpc.StatusRunning)
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: halfway, Data: []byte("after\n")}))
	r := b.wait(halfway)
	equal(t, "its result", fmt.Sprint(r.Status, " ", *r.ExitCode, " ", r.Stdout.Text, r.Stderr.Text, w.read("f")), "completed 3 begun\n*** after\nerror\nresult\n")
	w.write("in", "outside\n")
	r = b.exec(shell("cat in; echo ${#TOKEN}; rm removed"))
	equal(t, "the next command, with no notice", r.Stdout.Text+r.Notice, "outside\n15\n")
	_, err := w.ReadFile(t.Context(), rpc.ReadParams{ID: w.id, Path: "removed"})
	equal(t, "a file that it has removed", rpc.CodeOf(err), rpc.CodeNotFound)
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: sleeping, Data: []byte("woken\n")}))
	equal(t, "the command of the paused one", b.wait(sleeping).Stdout.Text, "begun\nwoken\n")
	for _, one := range []box{b, paused} {
		check(t, b.DeleteSandbox(t.Context(), one.id))
	}
	check(t, w.DeleteWorkspace(t.Context(), w.id))
}

var daemonEndings = map[string]func(*process, *testing.T){"killed": (*process).kill, "stopped": (*process).stop}

func TestProcessesRunThroughARestartOfTheDaemon(t *testing.T) {
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	for _, kind := range []rpc.BackendKind{rpc.LocalProcess, rpc.Container} {
		for name, end := range daemonEndings {
			test := t // The daemon outlives the subtest.
			t.Run(string(kind)+" "+name, func(t *testing.T) {
				runsThrough(t, site{Client: s.Client, backend: rpc.Backend{Kind: kind}}, func() {
					end(s.daemon, t)
					s.startDaemon(test)
				})
			})
		}
	}
	s.noSandboxIsStored(t)
}

func TestAPipeThroughRestartsLosesNoByte(t *testing.T) {
	s := serveWithDisks(t)
	b := s.lasting(t, rpc.SandboxParams{})
	cmd := user{}.runner(t, "sandbox", "exec", "--socket", s.socket, string(b.id), "-c", "cat; exit 7")
	stdin, err := cmd.StdinPipe()
	check(t, err)
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	check(t, cmd.Start())
	random, sent, received := seeded(0), sha256.New(), sha256.New()
	for round := range 6 {
		piece := make([]byte, 100_000)
		for i := range piece {
			piece[i] = byte(random.Uint32())
		}
		go io.MultiWriter(sent, stdin).Write(piece) //nolint:errcheck // The sums would differ.
		_, err := io.CopyN(received, stdout, 1)
		check(t, err)
		daemonEndings[[]string{"killed", "stopped"}[round%2]](s.daemon, t)
		s.startDaemon(t)
		if _, err = io.CopyN(received, stdout, int64(len(piece)-1)); err != nil {
			t.Fatal(err, cmd.Wait(), stderr.String())
		}
	}
	check(t, stdin.Close())
	_, err = io.Copy(received, stdout)
	check(t, err)
	equal(t, "the status, the notes and the output", fmt.Sprintf("%d %s%x", statusOf(cmd), &stderr, received.Sum(nil)), fmt.Sprintf("7 %x", sent.Sum(nil)))
}

func TestACommandEndsWithItsTrueResultWhileThereIsNoDaemon(t *testing.T) {
	s := serveWithDisks(t)
	b := s.lasting(t, rpc.SandboxParams{})
	start := func(text string, p rpc.SandboxExecParams) rpc.JobID {
		p.Command.Shell, p.Background = "echo begun; "+text, true
		id := b.exec(p).JobID
		s.awaitOutput(t, "the command has begun", id)
		return id
	}
	const numbers = "seq 200000; "
	capped := rpc.SandboxExecParams{Limits: rpc.OutputCaps{MaxStdoutBytes: new(int64(1000))}}
	long, late := start(numbers+"sleep 9301; "+numbers+"exit 4", capped), start("sleep 9302", rpc.SandboxExecParams{TimeoutMS: new(int64(3000))})
	short := start("sleep 9301; echo end", rpc.SandboxExecParams{})
	eventually(t, "two wait", func() bool { return len(hostProcesses("sleep", "9301")) == 2 })
	s.daemon.kill(t)
	user{}.sh(t, "/", "kill -PIPE "+strings.Join(hostProcesses("sleep", "9301"), " "))
	eventually(t, "the timeout has come", func() bool { return len(hostProcesses("sleep", "9302")) == 0 })
	s.startDaemon(t)

	got, want := b.wait(long), b.wait(start(numbers+numbers+"exit 4", capped))
	equal(t, "the one with much output", fmt.Sprint(*got.ExitCode, got.Stdout), fmt.Sprint(4, want.Stdout))
	equal(t, "the others", fmt.Sprint(b.wait(short).Stdout.Text, b.wait(late).Status), "begun\nend\ntimed_out")
	equal(t, "the end of the short one is before the timeout of the other", b.wait(short).EndedAt.Before(*b.wait(late).EndedAt), true)
	equal(t, "what is left of their progress", user{}.sh(t, s.store, "find . -name '*.progress*'"), "")
}

func TestTheHelperEndsWhatNoDaemonClaims(t *testing.T) {
	needDisks(t)
	s := serveWithHelper(t, "claim_seconds = 1")
	b := s.lasting(t, rpc.SandboxParams{})
	b.outlives("a daemon that came too late", rpc.StopCrash, func() {
		s.daemon.kill(t)
		eventually(t, "the process has gone", func() bool { return len(hostProcesses("sleep", "9500")) == 0 })
		s.startDaemon(t)
	})
}

func TestAHelperThatStopsWaitsForACopysLastChanges(t *testing.T) {
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	w := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b := site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}}.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	b.sh("(sleep 9303; echo late >f; sleep 9304) &>/dev/null &")
	eventually(t, "it waits", func() bool { return len(hostProcesses("sleep", "9303")) == 1 })
	user{}.sh(t, "/", "kill "+hostProcesses("sleep", "9303")[0])
	eventually(t, "it has written", func() bool { return len(hostProcesses("sleep", "9304")) == 1 })
	s.remount(t)
	eventually(t, "the sandbox has stopped", func() bool { return b.info().StopCause == rpc.StopShutdown })
	equal(t, "the file", w.read("f")+b.sh("cat f"), "late\nlate\n")
}
