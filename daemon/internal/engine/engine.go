// Package engine is the one road that every job takes, from whatever door:
// validate, apply policy, snapshot, queue, run, collect, record.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"syscall"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/queue"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Caller is who asks, as the kernel has told a door. The zero value is the
// user that this process runs as.
type Caller struct {
	Name store.Caller
	// Root is set for uid 0, who could read whatever this process can.
	Root bool
	// Conn is the caller's connection, through which the helper lends its rights.
	Conn syscall.Conn
}

// Sandboxes is a helper.Builder or a helper.Client.
type Sandboxes interface {
	Create(context.Context, helper.Limits) (*helper.Sandbox, error)
}

// Options are an Engine's parts.
type Options struct {
	Config    *config.Config
	Store     *store.Store
	Sandboxes Sandboxes
	// Helper is nil if there is none.
	Helper *helper.Client
	// SelfContained keeps each run's snapshot in the run's own folder.
	SelfContained bool
	Log           *slog.Logger
}

// An Engine runs jobs.
type Engine struct {
	Options
	queue   *queue.Queue[store.Caller]
	probing sync.Mutex

	mu      sync.Mutex
	live    map[jobKey]*job
	daemon  bool
	closing bool
	// busy counts the live jobs, and the sandboxes that are still being destroyed.
	busy sync.WaitGroup
}

type jobKey struct {
	caller store.Caller
	id     rpc.JobID
}

// New returns an engine, after closing the records of jobs whose runner died.
func New(o Options) (*Engine, error) {
	e := &Engine{Options: o, queue: queue.New[store.Caller](o.Config.Queue.Capacity, o.Config.Queue.MaxConcurrent), live: map[jobKey]*job{}}
	return e, e.recoverRuns()
}

// BecomeDaemon makes this the store's only daemon. Submitted jobs then outlive
// it while they are queued, and those that the last one left are resumed.
func (e *Engine) BecomeDaemon() error {
	if err := e.Store.LockDaemon(); err != nil {
		return err
	}
	e.mu.Lock()
	e.daemon = true
	e.mu.Unlock()
	return e.recoverRuns()
}

func (e *Engine) isDaemon() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.daemon
}

// Shutdown refuses new jobs, and lets the others go on until ctx ends. Then it
// interrupts them. It returns when every sandbox is gone.
func (e *Engine) Shutdown(ctx context.Context) {
	e.mu.Lock()
	e.closing = true
	e.mu.Unlock()
	e.eachLive(func(j *job) { j.park() })
	defer context.AfterFunc(ctx, func() { e.eachLive(func(j *job) { j.stop(errInterrupted) }) })()
	e.busy.Wait()
}

func (e *Engine) eachLive(do func(*job)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, j := range e.live {
		do(j)
	}
}

func (e *Engine) liveJob(run *store.Run) *job {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.live[jobKey{run.Caller, run.ID}]
}

// enrol makes j live, unless its id is taken by the job that it returns.
func (e *Engine) enrol(j *job) (other *job, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	key := jobKey{j.run.Caller, j.run.ID}
	if other := e.live[key]; other != nil {
		return other, nil
	}
	if e.closing {
		return nil, stopping()
	}
	e.live[key] = j
	e.busy.Add(1)
	return nil, nil //nolint:nilnil // no other job, and no error
}

// retire ends j's life in this process, with or without a result.
func (e *Engine) retire(j *job) {
	j.stop(errors.New("retired"))
	j.closeBell()
	j.run.Unlock()
	e.mu.Lock()
	delete(e.live, jobKey{j.run.Caller, j.run.ID})
	e.mu.Unlock()
	close(j.done)
	e.busy.Done()
}

func stopping() *rpc.Error {
	return fault.New(rpc.CodeBackendUnavailable, "call again", "the runner is stopping")
}

func (e *Engine) isClosing() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.closing
}
