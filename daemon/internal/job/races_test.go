package job

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox/sandboxtest"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// stalls are the points at which a job's sandbox can keep it waiting.
var stalls = map[string]func(*sandboxtest.Provider){
	"being built": func(p *sandboxtest.Provider) {
		p.OnCreate = func(ctx context.Context, _ helperproto.Spec) error { <-ctx.Done(); return ctx.Err() }
	},
	"booting": func(p *sandboxtest.Provider) {
		p.OnBoot = func(g *sandboxtest.Guest) error { <-g.Gone(); return io.EOF }
	},
	"starting": func(p *sandboxtest.Provider) {
		p.OnStart = func(p *sandboxtest.Process) error { <-p.Guest.Gone(); return io.EOF }
	},
	"running": func(*sandboxtest.Provider) {},
	"ignoring a kill": func(p *sandboxtest.Provider) {
		p.OnStart = func(p *sandboxtest.Process) error { p.IgnoreKill(); return nil }
	},
}

func TestAStopReachesAJobWhereverItIs(t *testing.T) {
	for point, stall := range stalls {
		for how, status := range map[string]rpc.Status{"cancel": rpc.StatusCancelled, "hang-up": rpc.StatusCancelled, "shutdown": rpc.StatusInterrupted} {
			t.Run(how+" while "+point, func(t *testing.T) {
				withDaemon(t, func(r *runner) {
					t := r.t
					stall(r.Provider)
					ctx, hangUp := context.WithCancel(t.Context())
					defer hangUp()
					replied, began := r.run(ctx, "a"), time.Now()
					switch how {
					case "cancel":
						r.expect(<-r.cancel("a"), status)
					case "hang-up":
						hangUp()
					default:
						r.shutDown(0)
					}
					r.expect(<-replied, status)
					if took := time.Since(began); took >= timeout {
						t.Errorf("the job went on for %v", took)
					}
				})
			})
		}
	}
}

func TestOfATimeoutAndACancelTheFirstGivesTheStatus(t *testing.T) {
	for cancelAt, status := range map[time.Duration]rpc.Status{timeout - time.Second: rpc.StatusCancelled, timeout + time.Second: rpc.StatusTimedOut} {
		withDaemon(t, func(r *runner) {
			stalls["ignoring a kill"](r.Provider) // The job thus lasts until both have come.
			r.submit("a")
			time.Sleep(cancelAt)
			r.expect(<-r.cancel("a"), status)
		})
	}
}

func TestACommandThatEndsByItselfAsItIsCancelledKeepsItsExitCode(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		stalls["ignoring a kill"](r.Provider)
		r.submit("a")
		p, cancelled := <-r.Started(), r.cancel("a")
		<-p.Killed()
		p.Stdout("done")
		p.Exit(guestproto.Exit{Code: 3})
		got := <-cancelled
		r.expect(got, rpc.StatusCompleted)
		if *got.ExitCode != 3 || got.Stdout.Text != "done" {
			t.Errorf("got %+v", got.RunJobResult)
		}
	})
}

func TestNoReplyPrecedesTheEndOfASandboxWhoseGuestIsLost(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		replied := r.run(t.Context(), "a")
		(<-r.Started()).Guest.Crash()
		got := <-replied
		if r.Live() != 0 || !got.ChangesTruncated {
			t.Errorf("%d sandboxes are left, and the result is %+v", r.Live(), got.RunJobResult)
		}
		r.expect(got, rpc.StatusInterrupted)
	})
}

func TestAReaderThatStallsCannotKeepAJobPastItsTimeout(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		stalled := make(chan struct{})
		defer close(stalled)
		background(func() (*rpc.RunJobResult, error) {
			return r.Run(t.Context(), auth.Caller{}, requestFor("a"), rpc.Events{Output: func(rpc.OutputChunk) error { <-stalled; return nil }})
		})
		p := <-r.Started()
		p.Stdout("The reader takes this.")
		p.Stdout("The job waits with this.")
		r.expect(r.wait("a"), rpc.StatusTimedOut)
	})
}

func TestAnExecProcessTakesNoSlotAndEndsWithItsHost(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		r.submit("host")
		host := <-r.Started()
		exec := func() <-chan reply {
			return background(func() (*rpc.RunJobResult, error) {
				return r.Exec(t.Context(), auth.Caller{}, &rpc.ExecParams{JobID: "host", Command: rpc.Command{Argv: []string{"echo"}}}, rpc.Events{})
			})
		}
		first, second := exec(), exec()
		(<-r.Started()).Exit(guestproto.Exit{})
		r.expect(<-first, rpc.StatusCompleted)
		if r.Live() != 1 {
			t.Errorf("there are %d sandboxes", r.Live())
		}
		host.Exit(guestproto.Exit{})
		r.expect(<-second, rpc.StatusCancelled)
		r.expect(r.wait("host"), rpc.StatusCompleted)
		if late := <-exec(); rpc.CodeOf(late.err) != rpc.CodeConflict {
			t.Errorf("after the host's end: %v", late.err)
		}
	})
}

func TestADrainFinishesWhatRunsAndLeavesTheQueueToTheNextDaemon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		r := startDaemon(t, dir)
		running, waiting := r.run(t.Context(), "running"), r.run(t.Context(), "waiting")
		r.submit("submitted")
		r.submit("cancelled")
		r.Drain(true)
		if refusal, _ := errors.AsType[*rpc.Error]((<-waiting).err); refusal == nil || refusal.Details["retry"] != "true" {
			t.Errorf("the caller that waited got %v", refusal)
		}
		r.expect(<-r.cancel("cancelled"), rpc.StatusCancelled)
		(<-r.Started()).Exit(guestproto.Exit{})
		r.expect(<-running, rpc.StatusCompleted)
		r.close()

		next := startDaemon(t, dir)
		defer next.close()
		(<-next.Started()).Exit(guestproto.Exit{})
		next.expect(next.wait("submitted"), rpc.StatusCompleted)
		if err := next.wait("waiting").err; rpc.CodeOf(err) != rpc.CodeNotFound || len(r.Started())+len(next.Started()) > 0 {
			t.Errorf("the job that was given back: %v", err)
		}
	})
}

func TestRecoveryRunsNothingThatMayHaveStarted(t *testing.T) {
	for point, stall := range stalls {
		t.Run(point, func(t *testing.T) {
			withDaemon(t, func(r *runner) {
				t := r.t
				stall(r.Provider)
				r.submit("a")
				next := startDaemon(t, r.crashImage())
				defer next.close()
				if point == "being built" {
					(<-next.Started()).Exit(guestproto.Exit{})
					next.expect(next.wait("a"), rpc.StatusCompleted)
					return
				}
				next.expect(next.wait("a"), rpc.StatusInterrupted)
			})
		})
	}
}

func TestACancelThatRacesRecoveryEndsTheJobOnce(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		r.submit("running")
		r.submit("queued")
		for range 20 {
			next := openRunner(t, r.crashImage())
			var recovering sync.WaitGroup
			recovering.Go(func() {
				if err := next.BecomeDaemon(); err != nil {
					t.Error(err)
				}
			})
			cancelled := next.cancel("queued")
			recovering.Wait()
			next.expect(<-cancelled, rpc.StatusCancelled)
			next.close()
		}
	})
}

func TestAJobThatADrainGivesBackCostsNothing(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		r.Config().Autonomy.MaxActionsPerHour = 2
		r.submit("running")
		waiting := r.run(t.Context(), "waiting")
		if err := r.Budget.Check(""); rpc.CodeOf(err) != rpc.CodeRateLimited {
			t.Errorf("after two jobs: %v", err)
		}
		r.Drain(true)
		<-waiting
		check(t, r.Budget.Check(""))
	})
}

func TestARevocationEndsAKeysRunningAndQueuedJobs(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		key, err := r.Keys.Create(&rpc.KeyParams{}, auth.Caller{}, nil)
		check(t, err)
		caller := auth.CallerWith(&key.Key)
		run := func(id rpc.JobID) <-chan reply {
			return background(func() (*rpc.RunJobResult, error) { return r.Run(t.Context(), caller, requestFor(id), rpc.Events{}) })
		}
		running, queued := run("running"), run("queued")
		_, err = r.Keys.Revoke(key.ID)
		check(t, err, r.EndRevoked(t.Context(), caller.Name))
		if a, b := <-running, <-queued; a.Status != rpc.StatusCancelled || b.Status != rpc.StatusCancelled || len(r.Started()) != 1 {
			t.Errorf("the jobs are %s and %s, and %d started", a.Status, b.Status, len(r.Started()))
		}
	})
}

func TestAWorkspacesTurnPassesOnFromAJobThatEndsOrIsCancelled(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		r.Config().Jail.Isolation = config.IsolationReduced // Jobs then work on copies, one at a time.
		_, err := r.Workspaces.Create(t.Context(), auth.Caller{}, &rpc.WorkspaceParams{ID: "w"})
		check(t, err)
		for _, id := range []rpc.JobID{"first", "cancelled", "last"} {
			request := requestFor(id)
			request.Workspace.ID = "w"
			_, err := r.Submit(t.Context(), auth.Caller{}, &rpc.RequestParams{Request: request})
			check(t, err)
		}
		r.expect(<-r.cancel("cancelled"), rpc.StatusCancelled)
		for _, id := range []rpc.JobID{"first", "last"} {
			(<-r.Started()).Exit(guestproto.Exit{})
			r.expect(r.wait(id), rpc.StatusCompleted)
		}
	})
}

func TestACancelThatTheStoreCannotRecordSaysSoAtOnce(t *testing.T) {
	withDaemon(t, func(r *runner) {
		t := r.t
		r.submit("running")
		r.submit("queued")
		check(t, os.RemoveAll(string(r.Store.Run("", "queued").Dir))) // No write to the run can succeed now.
		if got := <-r.cancel("queued"); got.err == nil || !strings.Contains(got.err.Error(), "stays queued") {
			t.Errorf("got %+v, %v", got.RunJobResult, got.err)
		}
	})
}

// Exits, cancels, timeouts and a shutdown fall on a few instants, so that they race. The next daemon then finishes what the first has left.
func TestEveryJobStartsAtMostOnceAndEndsExactlyOnce(t *testing.T) {
	for seed := range uint64(25) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { race(t, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func race(t *testing.T, random *rand.Rand) {
	t.Helper()
	instant := func() time.Duration { return time.Duration(random.IntN(4)) * timeout / 2 }
	dir, ids := t.TempDir(), []rpc.JobID{"a", "b", "c", "d", "e"}
	lasts := map[string]time.Duration{}
	var starts sync.Map
	onStart := func(p *sandboxtest.Process) error {
		id := p.Start.Argv[1]
		if _, again := starts.LoadOrStore(id, true); again {
			t.Errorf("%s started twice", id)
		}
		time.AfterFunc(lasts[id], func() { p.Exit(guestproto.Exit{}) })
		return nil
	}
	for _, id := range ids {
		lasts[string(id)] = instant()
	}
	r := startDaemon(t, dir)
	r.OnStart = onStart
	var cancels sync.WaitGroup
	for _, id := range ids {
		r.submit(id)
		at := instant()
		if random.IntN(2) == 0 {
			cancels.Go(func() {
				time.Sleep(at)
				_, _ = r.Cancel(t.Context(), auth.Caller{}, &rpc.CancelParams{JobID: id}) // A daemon that has stopped refuses.
			})
		}
	}
	time.Sleep(instant())
	r.shutDown(instant())
	cancels.Wait()
	r.close()

	next := openRunner(t, dir)
	defer next.close()
	next.OnStart = onStart
	check(t, next.BecomeDaemon())
	for _, id := range ids {
		got := next.wait(id)
		check(t, got.err)
		next.expect(got, got.Status)
		if _, started := starts.Load(string(id)); !started && (got.Status == rpc.StatusCompleted || got.Status == rpc.StatusTimedOut) {
			t.Errorf("%s is %s, and never started", id, got.Status)
		}
	}
}
