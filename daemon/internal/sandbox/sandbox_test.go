package sandbox

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox/sandboxtest"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

// A fixture is a sandbox on a fake guest, in a bubble that fails the test if a goroutine is left.
type fixture struct {
	*testing.T
	*Sandbox
	provider *sandboxtest.Provider
}

func inBubble(t *testing.T, test func(*fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, provider: sandboxtest.NewProvider()}
		defer func() {
			f.check(f.Close())
			if f.provider.Live() != 0 {
				t.Error("the instance was not destroyed")
			}
		}()
		test(f)
	})
}

// Context returns the test's context, and not the sandbox's.
func (f *fixture) Context() context.Context { return f.T.Context() }

func (f *fixture) check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) wantError(what string, err, want error) {
	f.Helper()
	if !errors.Is(err, want) {
		f.Errorf("%s: got %v, want %v", what, err, want)
	}
}

// reach creates the sandbox, and takes it to a state.
func (f *fixture) reach(state State) {
	f.Helper()
	instance, err := f.provider.Create(f.Context(), helperproto.Spec{})
	f.check(err)
	f.Sandbox = New(instance)
	for _, step := range []func() error{
		func() error { return f.AwaitBoot(f.Context()) },
		func() error { return f.SetUp(f.Context(), &guestproto.Setup{}, nil) },
		func() error { f.Disconnect(); return nil },
		f.Close,
	} {
		if f.State() != state {
			f.check(step())
		}
	}
}

// launch returns both ends of a process that has started.
func (f *fixture) launch(start guestproto.Start) (*Process, *sandboxtest.Process) {
	f.Helper()
	p, err := f.Start(&start)
	f.check(err)
	f.check(p.Started(f.Context()))
	return p, <-f.provider.Started()
}

// background runs a call until it returns or blocks, and returns the way to its result.
func background(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	synctest.Wait()
	return result
}

func dropOutput(rpc.Stream, int64, []byte) {}

func waitError(p *Process) error {
	_, err := p.Wait(dropOutput)
	return err
}

func noContents([]string, func(int, io.Reader) error) error { return nil }

var execStart = guestproto.Start{Leftovers: guestproto.EndSession}

func TestACallInTheWrongStateNamesTheState(t *testing.T) {
	replica := fstree.NewReplica(fstreetest.New(t).Root)
	for name, c := range map[string]struct {
		in   State
		call func(*fixture) error
	}{
		"AwaitBoot":   {Booting, func(f *fixture) error { return f.AwaitBoot(f.Context()) }},
		"CopyIn":      {Ready, func(f *fixture) error { return f.CopyIn(f.Context(), &fstree.Plan{}, noContents) }},
		"SetUp":       {Ready, func(f *fixture) error { return f.SetUp(f.Context(), &guestproto.Setup{}, nil) }},
		"Start":       {Running, func(f *fixture) error { _, err := f.Start(&guestproto.Start{}); return err }},
		"Scan":        {Running, func(f *fixture) error { _, err := f.Scan(f.Context(), guestproto.ScanRequest{}); return err }},
		"Contents":    {Running, func(f *fixture) error { return f.Contents([]string{"a"}, func(int, io.Reader) error { return nil }) }},
		"CopyOutPart": {Running, func(f *fixture) error { return f.CopyOutPart(f.Context(), guestproto.PartHome, replica, 0) }},
		"Dial":        {Running, func(f *fixture) error { _, err := f.Dial(f.Context(), 80); return err }},
	} {
		for _, state := range []State{Booting, Ready, Running, Lost, Closed} {
			inBubble(t, func(f *fixture) {
				f.reach(state)
				err := c.call(f)
				if state == c.in && err != nil || state != c.in && (err == nil || !strings.Contains(err.Error(), "the sandbox is "+string(state))) {
					f.Errorf("%s while %s: %v", name, state, err)
				}
			})
		}
	}
}

func TestAPartIsCopiedInForAsLongAsTheGuestLives(t *testing.T) {
	tree := fstreetest.New(t)
	tree.Write("f", "text")
	for state, works := range map[State]bool{Ready: true, Running: true, Lost: false, Closed: false} {
		inBubble(t, func(f *fixture) {
			f.reach(state)
			if err := f.CopyInPart(f.Context(), guestproto.PartHome, fstree.NewReplica(tree.Root)); works != (err == nil) {
				f.Errorf("while %s: %v", state, err)
			}
		})
	}
}

func TestAJobFromItsBootToItsFiles(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Ready)
		f.check(f.SetUp(f.Context(), &guestproto.Setup{Environment: guestproto.Environment{GitConfig: "git"}}, nil))
		wanted := guestproto.ScanRequest{Globs: fstree.Globs{"*"}}
		p, fake := f.launch(guestproto.Start{Argv: []string{"cat"}, Stdin: true, Scan: &wanted})
		f.check(errors.Join(p.Input(f.Context(), []byte("in"), true, func([]byte) {}), p.Signal(unix.SIGINT), p.Resize(guestproto.Size{Rows: 1, Cols: 2})))
		input, err := io.ReadAll(fake.Stdin())
		synctest.Wait()
		if err != nil || string(input) != "in" || fake.Start.Argv[0] != "cat" || fake.Guest.Controls()[0].Signal != int(unix.SIGINT) || fake.Guest.Controls()[1].Size.Cols != 2 || fake.Guest.Setup().Environment.GitConfig != "git" {
			f.Errorf("the guest got %q, %v, %v", input, err, fake.Guest.Controls())
		}
		fake.Guest.SetFiles(guestproto.Scan{Matches: []fstree.Entry{{Path: "a", Kind: fstree.File}}}, map[string]string{"a": "text"})
		fake.Stdout("o")
		fake.Stderr("e")
		fake.Exit(guestproto.Exit{Code: 3})
		var seen strings.Builder
		exit, err := p.Wait(func(stream rpc.Stream, _ int64, data []byte) {
			seen.WriteString(string(stream) + ":" + string(data) + " ")
		})
		f.check(err)
		f.check(f.Contents([]string{"a"}, func(_ int, content io.Reader) error {
			_, err := io.Copy(&seen, content)
			return err
		}))
		if exit.Code != 3 || seen.String() != "stdout:o stderr:e text" {
			f.Errorf("got %+v and %q", exit, seen.String())
		}
		synctest.Wait()
		fake.Guest.SetFiles(guestproto.Scan{}, nil)
		for i, c := range []struct {
			request guestproto.ScanRequest
			matches int
		}{{guestproto.ScanRequest{}, 0}, {wanted, 1}, {wanted, 0}} { // The scan at the exit answers its own request, once.
			if scan, err := f.Scan(f.Context(), c.request); err != nil || len(scan.Matches) != c.matches {
				f.Errorf("scan %d: %+v, %v", i, scan, err)
			}
		}
	})
}

func TestABootEndsWithItsContextOrItsFailure(t *testing.T) {
	cause := errors.New("given up")
	inBubble(t, func(f *fixture) {
		f.provider.OnBoot = func(g *sandboxtest.Guest) error { <-g.Gone(); return nil }
		f.reach(Booting)
		ctx, cancel := context.WithCancelCause(f.Context())
		booted := background(func() error { return f.AwaitBoot(ctx) })
		cancel(cause)
		f.wantError("a held boot", <-booted, cause)
	})
	inBubble(t, func(f *fixture) {
		f.provider.OnBoot = func(*sandboxtest.Guest) error { return &guestproto.Failure{Message: "no namespaces"} }
		f.reach(Booting)
		if err := f.AwaitBoot(f.Context()); err == nil || err.Error() != "no namespaces" || f.State() != Lost {
			f.Errorf("got %v, and the state %s", err, f.State())
		}
	})
}

func TestAGuestsFailureIsTheErrorOfTheNextCall(t *testing.T) {
	inBubble(t, func(f *fixture) {
		var guest *sandboxtest.Guest
		f.provider.OnBoot = func(g *sandboxtest.Guest) error { guest = g; return nil }
		f.reach(Ready)
		f.check(f.CopyIn(f.Context(), &fstree.Plan{}, noContents))
		guest.Fail(&guestproto.Failure{Cause: guestproto.CauseFiles, Message: "no space"})
		synctest.Wait()
		if err := f.SetUp(f.Context(), &guestproto.Setup{}, nil); err == nil || err.Error() != "no space" {
			f.Errorf("got %v", err)
		}
	})
}

func TestAFileThatTheStoreLacksIsASnapshotError(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Ready)
		err := f.CopyIn(f.Context(), &fstree.Plan{}, func([]string, func(int, io.Reader) error) error { return unix.ENOENT })
		if _, ok := errors.AsType[SnapshotError](err); !ok || f.State() != Lost {
			f.Errorf("got %v, and the state %s", err, f.State())
		}
	})
}

func TestTheLossOfTheGuestEndsEveryCallButUsage(t *testing.T) {
	for name, lose := range map[string]func(*fixture, *sandboxtest.Guest){
		"a crash":    func(_ *fixture, g *sandboxtest.Guest) { g.Crash() },
		"Disconnect": func(f *fixture, _ *sandboxtest.Guest) { f.Disconnect() },
	} {
		inBubble(t, func(f *fixture) {
			f.reach(Running)
			job, fake := f.launch(guestproto.Start{Stdin: true})
			beside, _ := f.launch(execStart)
			waited, waitedBeside := background(func() error { return waitError(job) }), background(func() error { return waitError(beside) })
			wrote := background(func() error { return job.Input(f.Context(), make([]byte, 1<<20), false, func([]byte) {}) })
			fake.Guest.SetUsage(helperproto.Usage{DiskFull: true}, nil)
			lose(f, fake.Guest)
			f.wantError(name+", to the job", <-waited, ErrStopped)
			f.wantError(name+", to a process beside it", <-waitedBeside, ErrEnded)
			f.wantError(name+", to its input", <-wrote, ErrEnded)
			if usage, err := f.Usage(); err != nil || !usage.DiskFull || f.State() != Lost {
				f.Errorf("%s: %+v, %v, and the state %s", name, usage, err, f.State())
			}
			f.check(f.Close())
			if _, err := f.Usage(); err == nil {
				f.Error("a closed sandbox has a usage")
			}
		})
	}
}

func TestExecProcessesAreLimitedAndEndWithTheirJob(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Running)
		job, fake := f.launch(guestproto.Start{})
		var last *Process
		for range MaxExecProcesses {
			last, _ = f.launch(execStart)
		}
		_, err := f.Start(&execStart)
		f.wantError("one too many", err, ErrTooMany)
		last.Close()
		last, _ = f.launch(execStart)
		fake.Exit(guestproto.Exit{})
		if exit, err := last.Wait(dropOutput); err != nil || !exit.WithJob {
			f.Errorf("a process beside the job ended with %+v, %v", exit, err)
		}
		late, err := f.Start(&execStart)
		f.check(err)
		f.wantError("before the daemon has seen the job's exit", late.Started(f.Context()), ErrEnded)
		f.check(waitError(job))
		_, err = f.Start(&execStart)
		f.wantError("after that", err, ErrEnded)
		f.launch(guestproto.Start{})
		f.launch(execStart)
	})
}

func TestGivingUpOnAProcessKillsItAndSparesTheSandbox(t *testing.T) {
	inBubble(t, func(f *fixture) {
		release := make(chan struct{})
		f.provider.OnStart = func(p *sandboxtest.Process) error {
			p.IgnoreKill()
			<-release
			return nil
		}
		f.reach(Running)
		held, err := f.Start(&execStart)
		f.check(err)
		ctx, cancel := context.WithCancel(f.Context())
		started := background(func() error { return held.Started(ctx) })
		cancel()
		f.wantError("a held start", <-started, context.Canceled)
		close(release)
		<-(<-f.provider.Started()).Killed()

		p, fake := f.launch(execStart)
		waited := background(func() error { return waitError(p) })
		p.Close()
		f.wantError("Wait", <-waited, ErrStopped)
		<-fake.Killed()
		f.launch(execStart)
	})
}

func TestInputWaitsForTheProcessButHoldsUpNoKill(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Running)
		p, _ := f.launch(guestproto.Start{Stdin: true})
		sent := 0
		write := func(ctx context.Context) <-chan error {
			return background(func() error {
				return p.Input(ctx, make([]byte, 3*wire.Chunk), false, func(piece []byte) { sent += len(piece) })
			})
		}
		ctx, cancel := context.WithCancel(f.Context())
		wrote := write(ctx)
		cancel()
		f.wantError("a cancelled write", <-wrote, context.Canceled)
		wrote = write(f.Context())
		p.Kill()
		if exit, err := p.Wait(dropOutput); err != nil || !exit.Killed || sent != wire.Chunk {
			f.Errorf("got %+v, %v, after %d bytes of input", exit, err, sent)
		}
		f.wantError("a write at the exit", <-wrote, ErrEnded)
	})
}

func TestASlowReaderHoldsUpItsProcessAlone(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Running)
		flood := strings.Repeat("x", 4<<20)
		_, unread := f.launch(guestproto.Start{})
		stalled := background(func() error { unread.Stdout(flood); return nil })
		p, fake := f.launch(execStart)
		go func() {
			fake.Stdout(flood)
			fake.Exit(guestproto.Exit{})
		}()
		f.check(waitError(p))
		if len(stalled) > 0 {
			f.Error("the daemon took all the output of a process that nobody read")
		}
	})
}

func TestTheGuestsStreamsAreServedOnlyWhileItsJobRuns(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Ready)
		served := make(chan *mux.Stream, 2)
		f.check(f.SetUp(f.Context(), &guestproto.Setup{}, func(s *mux.Stream, _ []byte) { served <- s }))
		job, fake := f.launch(guestproto.Start{})
		call := func() error {
			_, _, err := fake.Guest.Mux.Call(nil)
			return err
		}
		background(call)
		stream := <-served
		fake.Exit(guestproto.Exit{})
		f.check(waitError(job))
		f.wantError("a call after the exit", call(), mux.ErrReset)
		if !stream.WasCut() || len(served) > 0 {
			f.Errorf("cut: %v; %d more were served", stream.WasCut(), len(served))
		}
	})
}

func TestADialledStreamOutlivesAJob(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.reach(Running)
		stream, err := f.Dial(f.Context(), 80)
		f.check(err)
		job, fake := f.launch(guestproto.Start{})
		fake.Exit(guestproto.Exit{})
		f.check(waitError(job))
		_, err = io.WriteString(stream, "echo")
		f.check(errors.Join(err, stream.CloseWrite()))
		if got, err := io.ReadAll(stream); err != nil || string(got) != "echo" {
			f.Errorf("got %q, %v", got, err)
		}
		if _, err := f.Dial(f.Context(), 1<<16); err == nil {
			f.Error("a port out of range was dialled")
		}
	})
}
