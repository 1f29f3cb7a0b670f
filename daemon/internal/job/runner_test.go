package job

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox/sandboxtest"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/retention"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// A runner is a daemon's Service on fake sandboxes, with one slot. It must be made inside a synctest bubble.
type runner struct {
	*Service
	*sandboxtest.Provider
	t *testing.T
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// openRunner returns a runner that has recovered the store in dir, and is not its daemon yet.
func openRunner(t *testing.T, dir string) *runner {
	t.Helper()
	log, c, counts := slog.New(slog.DiscardHandler), config.Default(), metrics.New()
	c.Queue.MaxConcurrent, c.Autonomy.MaxActionsPerHour = 1, 1000
	current := func() *config.Config { return c }
	s, err := store.Open(dir, log)
	check(t, err)
	r := &runner{Provider: sandboxtest.NewProvider(), t: t}
	sandboxes, ledger := sandbox.NewManager(r.Provider, current, counts, log), budget.New(s.BudgetPath(), func() int { return c.Autonomy.MaxActionsPerHour })
	janitor := retention.NewJanitor(s, func() retention.Bounds { return retention.Unbounded }, log)
	r.Service, err = NewService(Options{
		Config: current, Store: s, Log: log, Metrics: counts, Sandboxes: sandboxes, Janitor: janitor, Budget: ledger,
		Workspaces: &workspace.Service{Manager: &workspace.Manager{Store: s}, Config: current, Sandboxes: sandboxes},
		Keys:       &auth.Keys{Dir: s.KeysDir()}, Allowance: auth.NewAllowances(current).Jobs,
		Live:  live.NewService(live.Options{Store: s, Sandboxes: sandboxes}),
		Audit: audit.NewService(s.AuditDir(), current, counts, log),
	})
	check(t, err)
	return r
}

func startDaemon(t *testing.T, dir string) *runner {
	t.Helper()
	r := openRunner(t, dir)
	check(t, r.BecomeDaemon())
	return r
}

// withDaemon runs a test on a fake clock.
func withDaemon(t *testing.T, test func(*runner)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := startDaemon(t, t.TempDir())
		defer r.close()
		test(r)
	})
}

// shutDown gives the running jobs some time, and then interrupts them.
func (r *runner) shutDown(grace time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	r.Shutdown(ctx)
}

// close fails the test if a sandbox, a slot, a job or a part of an allowance is left.
func (r *runner) close() {
	r.t.Helper()
	r.shutDown(0)
	if queued, running := r.Service.Load(); queued+running+r.Live()+len(r.jobs.jobs) != 0 {
		r.t.Errorf("left: %d queued, %d running, %d sandboxes and %d jobs", queued, running, r.Live(), len(r.jobs.jobs))
	}
	if refusal := r.Allowance.Hold(auth.Caller{}).Take(int(r.Config().Callers.MaxHeldMB << 20)); refusal != nil {
		r.t.Error(refusal)
	}
	r.Janitor.Close()
	check(r.t, r.Budget.Close(), r.Audit.Log.Close(), r.Store.Close())
}

const timeout = time.Minute

// requestFor returns a job whose one argument is its id.
func requestFor(id rpc.JobID) *rpc.RunJobRequest {
	return &rpc.RunJobRequest{JobID: id, Command: rpc.Command{Argv: []string{"echo", string(id)}}, Limits: rpc.Limits{TimeoutMS: new(timeout.Milliseconds())}}
}

func (r *runner) submit(id rpc.JobID) {
	r.t.Helper()
	_, err := r.Submit(r.t.Context(), auth.Caller{}, &rpc.RequestParams{Request: requestFor(id)})
	check(r.t, err)
	synctest.Wait()
}

// A reply is what a call has returned.
type reply struct {
	*rpc.RunJobResult
	err error
}

// background makes a call in a goroutine, and returns once that can get no further.
func background(call func() (*rpc.RunJobResult, error)) <-chan reply {
	replied := make(chan reply, 1)
	go func() {
		result, err := call()
		replied <- reply{result, err}
	}()
	synctest.Wait()
	return replied
}

func (r *runner) run(ctx context.Context, id rpc.JobID) <-chan reply {
	return background(func() (*rpc.RunJobResult, error) { return r.Run(ctx, auth.Caller{}, requestFor(id), rpc.Events{}) })
}

func (r *runner) cancel(id rpc.JobID) <-chan reply {
	return background(func() (*rpc.RunJobResult, error) {
		return r.Cancel(r.t.Context(), auth.Caller{}, &rpc.CancelParams{JobID: id})
	})
}

func (r *runner) wait(id rpc.JobID) reply {
	result, err := r.Wait(r.t.Context(), auth.Caller{}, &rpc.JobParams{JobID: id})
	return reply{result, err}
}

// expect checks a reply's status, and that the store and the audit log agree with it.
func (r *runner) expect(got reply, status rpc.Status) {
	r.t.Helper()
	check(r.t, got.err)
	stored, err := r.Store.Run("", got.JobID).Result()
	check(r.t, err)
	if got.Status != status || stored.Replay.ResultSHA256 != got.Replay.ResultSHA256 {
		r.t.Errorf("%s is %s (%v), and %s in the store; want %s", got.JobID, got.Status, got.Error, stored.Status, status)
	}
	ends, err := r.Audit.Log.List(r.t.Context(), rpc.AuditParams{JobID: got.JobID, Outcome: rpc.OutcomeEnded})
	check(r.t, err)
	if len(ends.Entries) != 1 || ends.Entries[0].Status != got.Status {
		r.t.Errorf("the audit log has these ends of %s: %+v", got.JobID, ends.Entries)
	}
}

// crashImage returns a copy of the store as it is now, which is what a SIGKILL would leave.
func (r *runner) crashImage() string {
	r.t.Helper()
	synctest.Wait()
	dir := r.t.TempDir()
	check(r.t, os.CopyFS(dir, os.DirFS(r.Store.Dir())))
	return dir
}
