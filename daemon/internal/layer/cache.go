// Package layer spares jails the copying of a large workspace.
//
// A layer is a snapshot as plain files, in a folder that the helper lends. It lies
// read-only beneath the workspace of each job that its caller sends on that tree,
// or on one like it: the guest agent is then sent only the difference. Losing a
// layer costs only time.
package layer

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/internal/tree"
)

const (
	// minCost is where copying a snapshot gets slower than mounting it.
	minCost snapshot.Cost = 200
	// A layer serves a snapshot if the difference is at most this part of it.
	maxDeltaPart = 4
	// maxEntries bounds the listings in memory, and diskPart the layers' share of
	// their file system's room. The newest layer stays whatever its size.
	maxEntries = 500_000
	diskPart   = 4
	// refusalPause is how long jobs get copies after the helper could not mount a layer.
	refusalPause = 10 * time.Minute
)

// Bounds say how many layers are kept, and for how long after their last job.
type Bounds struct {
	Count int
	Idle  time.Duration
}

// A Cache builds sandboxes through the helper, and keeps layers for them.
type Cache struct {
	helper *helper.Client
	bounds func() Bounds
	log    *slog.Logger

	mu          sync.Mutex
	layers      []*layer // the last used last
	pausedUntil time.Time
}

type layer struct {
	caller  store.Caller
	entries []tree.Entry
	bytes   int64
	// spent is the cost of the deltas so far. Once a new layer would have been
	// cheaper, this one has served its time.
	spent  snapshot.Cost
	expiry *time.Timer
	// holders are the list, and the jobs whose sandboxes are still to be built.
	holders int

	ready chan struct{}
	lease *helper.Layer // set before ready is closed, unless it could not be filled
}

// NewCache returns an empty one.
func NewCache(h *helper.Client, bounds func() Bounds, log *slog.Logger) *Cache {
	return &Cache{helper: h, bounds: bounds, log: log}
}

// Create returns a sandbox, and what its workspace lacks of the snapshot.
func (c *Cache) Create(ctx context.Context, caller store.Caller, spec helper.Spec, files *snapshot.Snapshot) (*helper.Sandbox, *snapshot.Delta, error) {
	var refusal error
	if spec.Kind != helper.MicroVM && files.Cost() >= minCost {
		var sandbox *helper.Sandbox
		var delta *snapshot.Delta
		if sandbox, delta, refusal = c.createOnLayer(ctx, caller, spec, files); sandbox != nil {
			return sandbox, delta, nil
		}
	}
	sandbox, err := c.helper.Create(ctx, spec)
	if err == nil && refusal != nil { // so the layer was the trouble
		c.log.Warn("large workspaces are copied for now", "cause", refusal)
		c.mu.Lock()
		c.pausedUntil = time.Now().Add(refusalPause)
		c.mu.Unlock()
		c.Close()
	}
	return sandbox, &snapshot.Delta{}, err
}

// createOnLayer may return no sandbox. The error is then the helper's, if that has refused.
func (c *Cache) createOnLayer(ctx context.Context, caller store.Caller, spec helper.Spec, files *snapshot.Snapshot) (*helper.Sandbox, *snapshot.Delta, error) {
	l, delta, isNew := c.choose(caller, files)
	if l == nil {
		return nil, nil, nil
	}
	defer c.release(l)
	if isNew {
		if err := c.build(ctx, l, files); err != nil {
			return nil, nil, err
		}
	}
	select {
	case <-l.ready:
	case <-ctx.Done():
		return nil, nil, nil
	}
	if l.lease == nil {
		return nil, nil, nil
	}
	spec.Layer = l.lease.ID
	sandbox, err := c.helper.Create(ctx, spec)
	if err != nil && l.lease.Lost() {
		err = nil
	}
	return sandbox, delta, err
}

// choose holds the caller's layer that is nearest to the snapshot, or a new one to build.
func (c *Cache) choose(caller store.Caller, files *snapshot.Snapshot) (best *layer, delta *snapshot.Delta, isNew bool) {
	bounds, cost := c.bounds(), files.Cost()
	c.mu.Lock()
	defer c.mu.Unlock()
	if bounds.Count == 0 || time.Now().Before(c.pausedUntil) {
		return nil, nil, false
	}
	limit := cost / maxDeltaPart
	for _, l := range slices.Backward(slices.Clone(c.layers)) {
		if l.isLost() {
			c.dropLocked(l)
		} else if l.caller == caller && limit >= 0 {
			if d := files.Since(l.entries, limit); d != nil {
				best, delta, limit = l, d, d.Cost-1
			}
		}
	}
	if best != nil && delta.Cost > 0 && best.spent > cost {
		c.dropLocked(best)
		best = nil
	}
	if isNew = best == nil; isNew {
		best, delta = c.newLayer(caller, files, bounds.Idle), files.Since(files.Entries, 0)
	}
	best.holders, best.spent = best.holders+1, best.spent+delta.Cost
	best.expiry.Reset(bounds.Idle)
	c.layers = append(slices.DeleteFunc(c.layers, func(l *layer) bool { return l == best }), best)
	return best, delta, isNew
}

func (c *Cache) newLayer(caller store.Caller, files *snapshot.Snapshot, idle time.Duration) *layer {
	l := &layer{caller: caller, entries: files.Entries, holders: 1, ready: make(chan struct{})}
	for i := range l.entries {
		l.bytes += l.entries[i].Size + blockSize
	}
	l.expiry = time.AfterFunc(idle, func() { c.drop(l) })
	return l
}

func (l *layer) isLost() bool {
	select {
	case <-l.ready:
		return l.lease == nil || l.lease.Lost()
	default:
		return false
	}
}

// build returns the helper's error alone. Whatever stops the filling, the job
// meets again as it copies, and reports.
func (c *Cache) build(ctx context.Context, l *layer, files *snapshot.Snapshot) error {
	defer close(l.ready)
	lease, err := c.helper.NewLayer(ctx)
	if err != nil {
		c.drop(l)
		return err
	}
	c.makeRoom(l, freeBytes(lease.Folder))
	if err := fill(ctx, lease.Folder, files); err != nil {
		if ctx.Err() == nil {
			c.log.Warn("cannot fill a layer", "caller", l.caller, "cause", err)
		}
		lease.Close()
		c.drop(l)
		return nil
	}
	l.lease = lease
	return nil
}

// makeRoom drops the layers that have been unused the longest, but not fresh.
func (c *Cache) makeRoom(fresh *layer, free int64) {
	count := c.bounds().Count
	c.mu.Lock()
	defer c.mu.Unlock()
	var bytes int64
	var entries int
	for _, l := range c.layers {
		bytes, entries = bytes+l.bytes, entries+len(l.entries)
	}
	room := (free + bytes - fresh.bytes) / diskPart
	for _, l := range slices.Clone(c.layers) {
		if l != fresh && (len(c.layers) > count || bytes > room || entries > maxEntries) {
			bytes, entries = bytes-l.bytes, entries-len(l.entries)
			c.dropLocked(l)
		}
	}
}

func (c *Cache) drop(l *layer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropLocked(l)
}

func (c *Cache) dropLocked(l *layer) {
	if i := slices.Index(c.layers, l); i >= 0 {
		c.layers = slices.Delete(c.layers, i, i+1)
		l.expiry.Stop()
		l.releaseLocked()
	}
}

func (c *Cache) release(l *layer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l.releaseLocked()
}

func (l *layer) releaseLocked() {
	if l.holders--; l.holders == 0 && l.lease != nil {
		l.lease.Close()
	}
}

// Close gives up the layers that there are. The helper deletes each once its sandboxes are gone.
func (c *Cache) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.layers) > 0 {
		c.dropLocked(c.layers[0])
	}
}
