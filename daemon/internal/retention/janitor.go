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
	agePause  = time.Hour
	sizePause = time.Second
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

func (j *Janitor) collect(ctx context.Context, callers []store.Caller, bounds Bounds, dryRun bool) (tally, error) {
	j.collecting.Lock()
	defer j.collecting.Unlock()
	t, err := collect(ctx, j.store, callers, bounds, dryRun)
	if t.DeletedRuns > 0 && !dryRun {
		j.log.Info("deleted old runs", "runs", t.DeletedRuns, "bytes", t.FreedBytes)
	}
	return t, err
}

// Run keeps the store within its bounds until ctx ends.
func (j *Janitor) Run(ctx context.Context) {
	j.running.Store(true)
	for ctx.Err() == nil {
		bounds := j.bounds()
		spare := bounds.Bytes / headroom
		j.room.Store(spare)
		t, err := j.collect(ctx, j.store.Callers(), Bounds{bounds.Age, bounds.Bytes - spare}, false)
		if err != nil && ctx.Err() == nil {
			j.log.Error("cannot delete old runs", "cause", err)
		} else {
			j.room.Add(max(bounds.Bytes-spare-t.KeptBytes, 0))
		}
		select {
		case <-ctx.Done():
		case <-time.After(max(bounds.Age-max(time.Since(t.oldest), 0), agePause)):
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
