// Package live keeps the sandboxes that outlast their commands.
//
//	service.go      the methods that describe, change, stop and delete a sandbox
//	create.go       sandbox.create
//	image.go        what a sandbox takes from its image
//	settings.go     what a sandbox's settings mean for it and for its commands
//	owner.go        the sandboxes on disk, and which process has each
//	sandbox.go      one sandbox, with its record, its timers and its turn
//	start.go        its start, stop and deletion
//	machine.go      a sandbox while it has processes, and how its files stay safe
//	pause.go        sandbox.pause and sandbox.resume
//	measure.go      sandbox.measure
//	takeover.go     how a machine passes from one daemon to the next
//	copy.go         how a sandbox or a checkpoint is copied, for checkpoints.go, restore.go, fork.go and commit.go
//	catalog.go      the checkpoints on disk, and their quota
//	ports.go        sandbox.publish, with dial.go for each connection
//	network.go      what a sandbox may reach, as that changes while it runs
//
// A sandbox is a directory in the store. The process that has that locked is its owner: it alone runs
// the sandbox, and keeps its timers. A daemon owns all, and another runner those that it has used.
package live

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options are the parts that a Service works with.
type Options struct {
	// Config returns the configuration in force, which must not be changed.
	Config     func() *config.Config
	Store      *store.Store
	Sandboxes  *sandbox.Manager
	Workspaces *workspace.Service
	Images     *image.Service
	Keys       *auth.Keys
	Budget     *budget.Ledger
	// Allowance bounds each caller's published ports and the connections to them.
	Allowance *auth.Allowance
	Audit     *audit.Service
	Metrics   *metrics.Metrics
	Log       *slog.Logger
}

// A Service answers the sandbox methods. Each acts on the caller's own sandboxes.
type Service struct {
	Options

	// allAdopted is nil unless this process is a daemon. AdoptAll closes the channel.
	allAdopted atomic.Pointer[chan struct{}]

	mu     sync.Mutex
	owned  map[store.SandboxDir]*Sandbox
	closed bool
	// expected has the processes that the jobs of an earlier daemon have left in each sandbox, until that is adopted.
	expected map[store.SandboxDir][]guestproto.ProcessID
	// catalogs have each caller's checkpoints, as they were last read.
	catalogs map[store.Caller][]*checkpoint
}

// NewService returns a Service that owns no sandbox yet. It must be closed.
func NewService(o Options) *Service {
	return &Service{Options: o, owned: map[store.SandboxDir]*Sandbox{}, expected: map[store.SandboxDir][]guestproto.ProcessID{}, catalogs: map[store.Caller][]*checkpoint{}}
}

// Info describes a sandbox. It neither wakes nor starts one.
func (s *Service) Info(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxInfo, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	if b.summary() == nil { // Its creation has the turn.
		if err := b.change(ctx, func() error { return nil }); err != nil {
			return nil, err
		}
	}
	return b.info(), nil
}

// List returns a page of the caller's sandboxes. One whose record is damaged shows with its id alone, so that it can be deleted.
func (s *Service) List(ctx context.Context, caller auth.Caller, p *rpc.SandboxListParams) (*rpc.SandboxList, error) {
	size, err := request.PageSize(p.Limit)
	if err == nil && p.State != "" {
		err = request.Enum("state", &p.State, rpc.SandboxRunning, rpc.SandboxPaused, rpc.SandboxStopped)
	}
	if err == nil {
		err = s.awaitAdoptAll(ctx)
	}
	if err != nil {
		return nil, err
	}
	dirs, err := s.dirs(caller.Name)
	page := &rpc.SandboxList{}
	for _, dir := range dirs {
		if string(dir.ID()) <= p.Cursor {
			continue
		}
		info := s.peek(dir)
		if info == nil || !matches(info, p) {
			continue
		}
		if len(page.Sandboxes) == size {
			page.NextCursor = string(page.Sandboxes[size-1].ID)
			break
		}
		page.Sandboxes = append(page.Sandboxes, *info)
	}
	return page, err
}

func matches(info *rpc.SandboxInfo, p *rpc.SandboxListParams) bool {
	for key, wanted := range p.Metadata {
		if value, has := info.Metadata[key]; !has || value != wanted {
			return false
		}
	}
	return cmp.Or(p.State, info.State) == info.State
}

// Update replaces the settings that are given.
func (s *Service) Update(ctx context.Context, caller auth.Caller, p *rpc.SandboxUpdateParams) (*rpc.SandboxInfo, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	if err := b.update(ctx, p); err != nil {
		return nil, err
	}
	return b.info(), nil
}

// Stop ends a sandbox's processes, and returns once its files are safe.
func (s *Service) Stop(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxInfo, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	if err := b.change(ctx, func() error { return b.stop(rpc.StopRequested) }); err != nil {
		return nil, err
	}
	return b.info(), nil
}

// Delete ends a sandbox's processes, and removes it with its own files.
func (s *Service) Delete(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) error {
	if err := policy.MayWrite(s.Config()); err != nil {
		return err
	}
	b, err := s.own(ctx, caller.Name, p.ID)
	if err != nil {
		return err
	}
	return b.change(ctx, b.delete)
}

// DeleteAllIn deletes a caller's sandboxes in a workspace that is about to be deleted. While one of them has processes, it deletes none.
// A stopped one has no files but the workspace's.
func (s *Service) DeleteAllIn(ctx context.Context, caller auth.Caller, id rpc.WorkspaceID) error {
	dirs, err := s.dirs(caller.Name)
	if err != nil || id == "" {
		return err
	}
	if err := s.awaitAdoptAll(ctx); err != nil {
		return err
	}
	var stopped []rpc.SandboxID
	for _, dir := range dirs {
		switch info := s.peek(dir); {
		case info == nil || info.Workspace.ID != id:
		case info.State != rpc.SandboxStopped:
			return fault.New(rpc.CodeConflict, "delete that first, with `agent-runner sandbox delete "+string(info.ID)+"`",
				"the workspace %s has the sandbox %s, which is %s", id, info.ID, info.State)
		default:
			stopped = append(stopped, info.ID)
		}
	}
	for _, id := range stopped {
		if err := s.Delete(ctx, caller, &rpc.SandboxIDParams{ID: id}); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
			return err
		}
	}
	return nil
}

// IDs returns the ids that a caller's sandboxes have on the disk. It looks into none of them.
func (s *Service) IDs(caller store.Caller) (ids []rpc.SandboxID) {
	dirs, _ := s.dirs(caller) // What cannot be read cannot be used.
	for _, dir := range dirs {
		ids = append(ids, dir.ID())
	}
	return ids
}

// Count returns how many of the sandboxes that this process owns are in each state.
func (s *Service) Count() (running, paused, stopped int) {
	for _, b := range s.all() {
		b.mu.Lock()
		switch {
		case b.machine == nil:
			stopped++
		case b.record.Machine.Paused:
			paused++
		default:
			running++
		}
		b.mu.Unlock()
	}
	return running, paused, stopped
}
