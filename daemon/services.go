package daemon

import (
	"context"
	"errors"
	"net"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/jsonrpc"
	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/build"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/job"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/retention"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/helper/client"
)

// services are the parts of a runner, put together.
type services struct {
	*api.Server
	store   *store.Store
	janitor *retention.Janitor
	budget  *budget.Ledger
	config  atomic.Pointer[config.Config]
}

// assemble builds each service on those beneath it, and finishes the records of jobs whose runner died.
func (r *Runner) assemble(o *Options, c *config.Config, st *store.Store, provider sandbox.Provider, clock schedule.Clock) error {
	helper, _ := provider.(*client.Client)
	s := &r.services
	s.store = st
	s.setConfig(c)
	current, counts := s.config.Load, metrics.New()
	keys, allowances := &auth.Keys{Dir: st.KeysDir()}, auth.NewAllowances(current)
	auditing := audit.NewService(st.AuditDir(), current, counts, o.Log)
	sandboxes := sandbox.NewManager(provider, current, counts, o.Log)
	s.budget = budget.New(st.BudgetPath(), func() int { return current().Autonomy.MaxActionsPerHour })
	s.janitor = retention.NewJanitor(st, func() retention.Bounds { return job.Retention(current(), st.Dir()) }, o.Log)
	workspaces := &workspace.Service{
		Manager: &workspace.Manager{Store: st, Helper: helper}, Config: current, Keys: keys, Budget: s.budget, Janitor: s.janitor, Sandboxes: sandboxes,
	}
	s.janitor.Workspaces = workspaces.Manager
	images := image.NewService(image.Options{Config: current, Store: st, Sandboxes: sandboxes, Budget: s.budget, Log: o.Log})
	lasting := live.NewService(live.Options{
		Config: current, Store: st, Sandboxes: sandboxes, Workspaces: workspaces, Keys: keys, Budget: s.budget, Metrics: counts, Log: o.Log,
		Allowance: allowances.Ports, Audit: auditing, Images: images,
	})
	images.InUse = lasting.ImagesInUse
	jobs, err := job.NewService(job.Options{
		Config: current, Store: st, Janitor: s.janitor, Sandboxes: sandboxes, Workspaces: workspaces, Live: lasting, Keys: keys, Allowance: allowances.Jobs,
		Budget: s.budget, Audit: auditing, Metrics: counts, Log: o.Log, SelfContained: o.SelfContained, Images: images,
		ServeAgent: func(conn net.Conn, caller auth.Caller) { jsonrpc.Serve(r.open, conn, s.Server, caller) },
	})
	s.Server = api.NewServer(api.Services{
		Config: current, Store: st, Reload: func() error { return r.reload(o) }, Jobs: jobs, Workspaces: workspaces, Schedules: schedule.NewService(jobs, clock),
		Live: lasting, Sandboxes: sandboxes, Keys: keys, Allowances: allowances, Audit: auditing, Metrics: counts, Log: o.Log,
		Images: images, Builds: build.NewService(images, jobs, workspaces),
	})
	return err
}

func (s *services) setConfig(c *config.Config) {
	s.config.Store(c)
	s.store.SyncAlways(c.Store.Sync == config.SyncAlways)
}

// reconfigure applies a configuration to new jobs, to queued ones as they start, and to the networks of live sandboxes.
func (s *services) reconfigure(c *config.Config) {
	s.setConfig(c)
	s.Jobs.Reconfigure()
	s.Live.Reconfigure()
	s.Schedules.Reconfigure()
	s.Sandboxes.Reconfigure()
	s.janitor.Wake()
}

// shutdown lets the running jobs go on until ctx ends, and then interrupts them. It returns when every sandbox is gone.
func (s *services) shutdown(ctx context.Context) {
	s.Schedules.Stop()
	s.Jobs.Shutdown(ctx)
	s.Live.Close()
	if err := errors.Join(s.Schedules.Close(), s.budget.Close()); err != nil {
		s.Log.Error("cannot close a database", "cause", err)
	}
	s.Sandboxes.Close()
}

// close releases the store, once no transport makes calls any more.
func (s *services) close() error {
	s.janitor.Close()
	s.Images.Close()
	return errors.Join(s.Audit.Log.Close(), s.store.Close())
}
