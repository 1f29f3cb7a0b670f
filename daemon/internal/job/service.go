// Package job takes every command down one road, from whatever transport it came:
//
//	accept.go     validate, apply policy, reserve a place, and store the request
//	execute.go    wait for a slot; open a sandbox, copy in, start, collect, and close
//	result.go     hash and store the result
//	recover.go    finish or resume what a dead process left
//	rejoin.go     leave a command of a live sandbox to the next daemon, and go on with it there
//
// The kinds of job differ only in their placement, which placement.go defines.
package job

import (
	"context"
	"log/slog"
	"maps"
	"math"
	"net"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/job/queue"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/retention"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options are the parts that a Service works with.
type Options struct {
	// Config returns the configuration in force, which must not be changed.
	Config     func() *config.Config
	Store      *store.Store
	Janitor    *retention.Janitor
	Sandboxes  *sandbox.Manager
	Workspaces *workspace.Service
	Live       *live.Service
	Images     *image.Service
	Keys       *auth.Keys
	Allowance  *auth.Allowance
	Budget     *budget.Ledger
	Audit      *audit.Service
	Metrics    *metrics.Metrics
	Log        *slog.Logger
	// SelfContained keeps each run's snapshot in the run's own directory.
	SelfContained bool
	// ServeAgent answers the API on a connection from an agent's sandbox, until that is closed.
	ServeAgent func(net.Conn, auth.Caller)
}

// A Service answers the job methods. Each acts on the caller's own jobs, unless the operator names another caller.
type Service struct {
	Options
	jobs  registry
	queue *queue.Queue[store.Caller]
	// agents has no bound. An agent waits for its commands, so it must hold no slot that they need.
	agents *queue.Queue[store.Caller]
	// loading bounds how many results are being loaded, each of up to megabytes.
	loading chan struct{}
	daemon  atomic.Bool
	shrink  *time.Timer
}

// NewService returns a Service, after it has finished the records of jobs whose runner died.
func NewService(o Options) (*Service, error) {
	c := o.Config()
	s := &Service{
		Options: o, jobs: registry{jobs: map[key]*job{}}, loading: make(chan struct{}, 2),
		queue: queue.New[store.Caller](c.Queue.Capacity, c.Queue.MaxConcurrent), agents: queue.New[store.Caller](0, math.MaxInt),
	}
	return s, s.recoverRuns()
}

// Reconfigure applies a configuration that has been reloaded. Queued jobs are judged by it as they start.
func (s *Service) Reconfigure() {
	c := s.Config()
	s.queue.Resize(c.Queue.Capacity, c.Queue.MaxConcurrent)
}

// BecomeDaemon makes this process the store's only daemon. Submitted jobs then outlive
// it while they are queued, and those that the last daemon left are resumed.
func (s *Service) BecomeDaemon() error {
	if err := s.Store.LockDaemon(); err != nil {
		return err
	}
	// An idle process allocates nothing, so Go would take minutes to give back a large job's listings and texts.
	s.shrink = time.AfterFunc(shrinkDelay, func() {
		if _, running := s.queue.Load(); running == 0 {
			debug.FreeOSMemory()
		}
	})
	s.shrink.Stop()
	s.daemon.Store(true)
	s.Sandboxes.BoundTogether()
	s.Live.BecomeDaemon()
	return s.recoverRuns()
}

// Load returns how many jobs wait, and how many hold a slot.
func (s *Service) Load() (queued, running int) { return s.queue.Load() }

// Alive returns unless the service is stuck.
func (s *Service) Alive() {
	s.jobs.currentStage()
	s.queue.Load()
	_, _ = s.Store.List("", "", 1, "") // An error is an answer too.
}

// Reserve takes a slot of the queue for work that is not a job, if one is free within the timeout.
func (s *Service) Reserve(ctx context.Context, caller auth.Caller, timeout time.Duration) (release func(), granted bool) {
	ticket, err := s.queue.Reserve(caller.Account())
	if err != nil {
		return func() {}, false
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return ticket.Release, ticket.Ready() || ticket.Wait(ctx) == nil
}

// Drain starts no more jobs out of the queue. Submitted jobs stay there for the next daemon, and the
// others go back to their callers. successor says that a caller who connects now will reach that daemon.
func (s *Service) Drain(successor bool) { s.jobs.stopAdmitting(draining, successor) }

// Shutdown refuses new jobs, and lets the others go on until ctx ends. It then
// interrupts them, or leaves them to the next daemon. It returns when this process has no job any more.
func (s *Service) Shutdown(ctx context.Context) {
	s.jobs.stopAdmitting(closing, false)
	s.jobs.interrupt(func(j *job) bool { return j.live != nil && (j.live.Background || j.request.Command.TTY) }) // Those would not end by waiting.
	defer context.AfterFunc(ctx, func() { s.jobs.interrupt(func(*job) bool { return true }) })()
	s.jobs.busy.Wait()
}

// A stage is how far a Service has come in stopping. It only ever advances.
type stage int

const (
	serving stage = iota
	// draining starts no job that has to wait.
	draining
	// closing accepts no job.
	closing
)

type key struct {
	caller store.Caller
	id     rpc.JobID
}

// A registry holds the jobs that this process is responsible for.
type registry struct {
	// busy counts those jobs, and the sandboxes that are still being destroyed.
	busy sync.WaitGroup

	mu    sync.Mutex
	jobs  map[key]*job
	stage stage
	// successor is set if a caller who connects now will reach the next daemon.
	successor bool
}

// add registers a job, unless its id is taken by the job that add returns.
func (r *registry) add(j *job) (other *job, _ error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	k := key{j.run.Caller, j.run.ID}
	if other := r.jobs[k]; other != nil {
		return other, nil
	}
	if r.stage == closing && !j.outlastsDrain() {
		return nil, r.stoppingLocked()
	}
	if r.stage != serving {
		j.park()
	}
	r.jobs[k] = j
	r.busy.Add(1)
	return nil, nil //nolint:nilnil // There is no other job, and no error.
}

// remove forgets a job, and then tells those who wait for it.
func (r *registry) remove(j *job) {
	r.mu.Lock()
	delete(r.jobs, key{j.run.Caller, j.run.ID})
	r.mu.Unlock()
	j.enter(retired)
	r.busy.Done()
}

// find returns the job of a run, or nil if this process does not have it.
func (r *registry) find(run *store.Run) *job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.jobs[key{run.Caller, run.ID}]
}

func (r *registry) matching(which func(*job) bool) []*job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(r.jobs)), func(j *job) bool { return !which(j) })
}

func (r *registry) stopAdmitting(next stage, successor bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stage, r.successor = max(r.stage, next), r.successor || successor
	for _, j := range r.jobs {
		j.park()
	}
}

func (r *registry) interrupt(which func(*job) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, j := range r.jobs {
		if which(j) {
			j.stop(errInterrupted)
		}
	}
}

func (r *registry) currentStage() stage {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stage
}

// stopping returns the error of a call that took no effect because the runner is stopping.
func (r *registry) stopping() *rpc.Error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stoppingLocked()
}

func (r *registry) stoppingLocked() *rpc.Error {
	err := fault.New(rpc.CodeBackendUnavailable, "connect and call again", "the runner is stopping")
	return fault.With(err, "retry", strconv.FormatBool(r.successor))
}
