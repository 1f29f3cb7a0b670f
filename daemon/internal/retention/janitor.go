package retention

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// headroom is the part of the size that the janitor frees beyond what it must,
	// so that a full store is not walked again after each job.
	headroom = 10
	// The least time between two rounds that age, or size, brings about.
	agePause   = time.Hour
	sizePause  = time.Second
	retryPause = time.Minute
)

// A Janitor collects when a store may have passed its bounds, and sleeps otherwise.
type Janitor struct {
	store  *store.Store
	bounds func() Bounds
	log    *slog.Logger

	collecting sync.Mutex
	running    atomic.Bool
	room       atomic.Int64 // what the store may grow by before the next round
	wake       chan struct{}
}

// NewJanitor returns a janitor that does nothing unasked until Run.
func NewJanitor(s *store.Store, bounds func() Bounds, log *slog.Logger) *Janitor {
	return &Janitor{store: s, bounds: bounds, log: log, wake: make(chan struct{}, 1)}
}

// Collect runs one round on some callers' runs.
func (j *Janitor) Collect(ctx context.Context, callers []store.Caller, bounds Bounds, dryRun bool) (*rpc.GCResult, error) {
	t, err := j.collect(ctx, callers, bounds, dryRun)
	return &t.GCResult, err
}

func (j *Janitor) collect(ctx context.Context, callers []store.Caller, bounds Bounds, dryRun bool) (*collection, error) {
	j.collecting.Lock()
	defer j.collecting.Unlock()
	c := &collection{bounds: bounds, dryRun: dryRun}
	err := c.run(ctx, j.store, callers)
	if c.DeletedRuns > 0 && !dryRun {
		j.log.Info("deleted old runs", "runs", c.DeletedRuns, "bytes", c.FreedBytes)
	}
	return c, err
}

// Run keeps the store within its bounds until ctx ends.
func (j *Janitor) Run(ctx context.Context) {
	j.running.Store(true)
	for ctx.Err() == nil {
		bounds := j.bounds()
		spare := bounds.Bytes / headroom
		j.room.Store(spare)
		c, err := j.collect(ctx, j.store.Callers(), Bounds{bounds.Age, bounds.Bytes - spare, agePause}, false)
		sleep := max(bounds.Age-max(time.Since(c.oldest), 0), agePause)
		switch {
		case ctx.Err() != nil:
		case err != nil:
			j.log.Warn("cannot delete all old runs", "cause", err)
			sleep = retryPause
		case c.spared > 0 || c.unfinished > 0:
			sleep = agePause
		}
		j.room.Add(max(bounds.Bytes-spare-c.counted(), 0) - c.unfinished)
		select {
		case <-ctx.Done():
		case <-time.After(sleep):
		case <-j.wake:
			select {
			case <-ctx.Done():
			case <-time.After(sizePause):
			}
		}
	}
}

// Wake asks for a round soon.
func (j *Janitor) Wake() {
	select {
	case j.wake <- struct{}{}:
	default:
	}
}

// Grew notes that the store has grown.
func (j *Janitor) Grew(bytes int64) {
	if j.room.Add(-bytes) < 0 {
		j.Wake()
	}
}

// Recorded notes a run that has ended.
func (j *Janitor) Recorded(run *store.Run) {
	if j.running.Load() {
		j.Grew(diskUsage(string(run.Folder)))
	}
}
