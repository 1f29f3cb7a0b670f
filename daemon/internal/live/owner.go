package live

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// lockTimeout is how long a call waits for another process to let go of a sandbox.
const lockTimeout = 2 * time.Second

func notFound(id rpc.SandboxID) error {
	return fault.With(fault.New(rpc.CodeNotFound, "sandbox.list, or `agent-runner sandbox list`, names yours", "there is no sandbox %s", id), "id", string(id))
}

func stopping() error {
	return fault.New(rpc.CodeBackendUnavailable, "connect and call again", "the runner is stopping")
}

// dirs returns the directories of a caller's sandboxes, sorted by id.
func (s *Service) dirs(caller store.Caller) (dirs []store.SandboxDir, _ error) {
	parent := s.Store.CallerDir(caller)
	entries, err := os.ReadDir(parent.Sandboxes())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), store.HiddenPrefix) {
			dirs = append(dirs, parent.Sandbox(rpc.SandboxID(e.Name())))
		}
	}
	return dirs, err
}

func (s *Service) all() []*Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.owned))
}

func (s *Service) lookUp(dir store.SandboxDir) *Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.owned[dir]
}

// Find returns one of a caller's sandboxes, which this process owns from then on.
func (s *Service) Find(ctx context.Context, caller auth.Caller, id rpc.SandboxID) (*Sandbox, error) {
	b, err := s.own(ctx, caller.Name, id)
	if err != nil {
		return nil, err
	}
	return b, b.damage
}

// own is like Find, but also returns a sandbox whose record is damaged.
func (s *Service) own(ctx context.Context, caller store.Caller, id rpc.SandboxID) (*Sandbox, error) {
	if err := request.CheckName("id", string(id)); err != nil {
		return nil, err
	}
	dir := s.Store.CallerDir(caller).Sandbox(id)
	for deadline := time.Now().Add(lockTimeout); ; {
		b, err := s.lookUp(dir), error(nil)
		if b == nil {
			b, err = s.adopt(ctx, caller, dir)
		}
		switch {
		case err == nil:
			return b, b.awaitAdoption(ctx)
		case !errors.Is(err, atomicfs.ErrLocked):
			return nil, err
		case time.Now().After(deadline):
			return nil, fault.New(rpc.CodeConflict, "name the daemon's socket with --socket, or wait for that process to end", "another process has the sandbox %s", id)
		}
		select { // Another call of this process may be adopting it too.
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// adopt takes a sandbox that no process owns. It removes one whose creation was cut off, or whose lifetime is over.
func (s *Service) adopt(ctx context.Context, caller store.Caller, dir store.SandboxDir) (*Sandbox, error) {
	lock, err := atomicfs.TryLock(string(dir), atomicfs.Exclusive)
	if errors.Is(err, fs.ErrNotExist) || err == nil && lock.Gone() {
		lock.Unlock()
		return nil, notFound(dir.ID())
	}
	if err != nil {
		return nil, err
	}
	b := s.newSandbox(caller, dir, lock)
	r, err := readRecord(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && r.isOver():
		defer lock.Unlock()
		b.destroyKept(ctx)
		if err := s.remove(ctx, dir); err != nil {
			return nil, err
		}
		return nil, notFound(dir.ID())
	case isShortage(err):
		lock.Unlock()
		return nil, err
	case err != nil:
		b.damage = err
	default:
		b.record = *r
	}
	b.inTurn(func() {
		if err = s.add(b); err != nil {
			lock.Unlock()
			return
		}
		defer close(b.adopted)
		if b.damage != nil {
			b.destroyKept(ctx)
			return
		}
		if err := b.takeOver(context.WithoutCancel(ctx)); err != nil {
			s.Log.Error("cannot ask the helper for a sandbox", "sandbox", b.ID, "caller", caller, "cause", err)
		}
		b.restorePorts()
		b.resetTimers()
	})
	return b, err
}

// isShortage reports whether an error says nothing of the record that could not be read.
func isShortage(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

func (b *Sandbox) awaitAdoption(ctx context.Context) error { return await(ctx, b.adopted) }

func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *Service) add(b *Sandbox) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return stopping()
	}
	s.owned[b.dir] = b
	return nil
}

func (s *Service) forget(b *Sandbox) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owned[b.dir] == b {
		delete(s.owned, b.dir)
	}
}

// peek describes a sandbox without becoming its owner. It returns nil if there is none to be shown.
func (s *Service) peek(dir store.SandboxDir) *rpc.SandboxInfo {
	if b := s.lookUp(dir); b != nil {
		<-b.adopted
		return b.summary()
	}
	r, err := readRecord(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && r.isOver():
		return nil
	case err != nil:
		r = &record{}
	}
	lock, err := atomicfs.TryLock(string(dir), atomicfs.Shared)
	lock.Unlock()
	return r.describe(dir.ID(), errors.Is(err, atomicfs.ErrLocked) && r.StopCause == "")
}

// remove deletes the directory of a sandbox that is locked and does not run. Once it has a hidden name, the
// sandbox is gone. Whatever then cannot be removed stays for the next sweep.
func (s *Service) remove(ctx context.Context, dir store.SandboxDir) error {
	gone := dir.Hidden()
	if err := os.Rename(string(dir), string(gone)); err != nil {
		return err
	}
	if err := s.Store.Sync(string(gone)); err != nil {
		return err
	}
	if err := s.discard(ctx, gone); err != nil {
		s.Log.Error("cannot remove the files of a deleted sandbox", "sandbox", dir.ID(), "cause", err)
	}
	return nil
}

// discard removes a hidden directory, after the drive and the hold, or the volume, that it names.
func (s *Service) discard(ctx context.Context, dir store.SandboxDir) error {
	ctx = context.WithoutCancel(ctx)
	if r, err := readRecord(dir); err == nil && r.Drive != "" {
		if err := s.Sandboxes.RemoveVolume(ctx, r.Drive); err != nil {
			return err
		}
		if err := s.Sandboxes.EndHold(ctx, assets.HoldID(r.Drive)); err != nil {
			return err
		}
	}
	return s.Workspaces.Manager.DiscardPrivate(ctx, dir)
}

// sweep removes those of a caller's sandboxes that no process owns, and that have expired, or were half made or half deleted.
func (s *Service) sweep(ctx context.Context, caller store.Caller) {
	dirs, _ := s.dirs(caller) // The next sweep tries again.
	for _, dir := range dirs {
		if s.lookUp(dir) == nil && s.peek(dir) == nil {
			_, _ = s.adopt(ctx, caller, dir)
		}
	}
	s.sweepHidden(ctx, s.Store.CallerDir(caller).Sandboxes())
	s.sweepHidden(ctx, s.Store.CallerDir(caller).SandboxCheckpoints())
}

func (s *Service) sweepHidden(ctx context.Context, parent string) {
	atomicfs.Sweep(parent, store.DeletedPrefix, func(dir string) error { return s.discard(ctx, store.SandboxDir(dir)) })
}

// BecomeDaemon has the sandboxes outlast this process from now on, if there is a helper. AdoptAll must follow.
func (s *Service) BecomeDaemon() { s.allAdopted.Store(new(make(chan struct{}))) }

func (s *Service) keepsSandboxes() bool { return s.allAdopted.Load() != nil && s.Sandboxes.HasHelper() }

// awaitAdoptAll returns once the states of all sandboxes are known.
func (s *Service) awaitAdoptAll(ctx context.Context) error {
	if done := s.allAdopted.Load(); done != nil {
		return await(ctx, *done)
	}
	return nil
}

// AdoptAll makes a daemon the owner of every sandbox that no other process has, and clears away what a crash has left.
func (s *Service) AdoptAll(ctx context.Context) {
	var adoptions errgroup.Group
	adoptions.SetLimit(32) // A guest may be slow to answer.
	for _, caller := range s.Store.Callers() {
		dirs, err := s.dirs(caller)
		if err != nil {
			s.Log.Error("cannot take over every sandbox", "caller", caller, "cause", err)
		}
		for _, dir := range dirs {
			adoptions.Go(func() error {
				if _, err := s.own(ctx, caller, dir.ID()); err != nil && rpc.CodeOf(err) == "" { // It waits for whoever is only looking.
					s.Log.Error("cannot take over a sandbox", "sandbox", dir.ID(), "caller", caller, "cause", err)
				}
				return nil
			})
		}
	}
	_ = adoptions.Wait() // None returns an error.
	close(*s.allAdopted.Load())
	for _, caller := range s.Store.Callers() {
		s.sweep(ctx, caller)
	}
}

// Close lets go of every sandbox. It stops those that cannot outlast this process, and returns once the files of all are safe.
func (s *Service) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	var stops errgroup.Group
	stops.SetLimit(32) // Each mostly waits for a disk.
	all := s.all()
	for _, b := range all { // A fork has the turns of all its children, and must give up first.
		b.end(stopping())
	}
	for _, b := range all {
		stops.Go(func() error {
			b.inTurn(func() {
				if !b.handOver() {
					b.stopAndLog(rpc.StopShutdown)
				}
				b.letGo()
			})
			return nil
		})
	}
	_ = stops.Wait() // No stop returns an error.
}
