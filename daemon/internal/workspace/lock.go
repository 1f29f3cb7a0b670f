package workspace

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// busyTimeout is how long a call that needs a workspace to itself waits for the calls that are just ending.
const busyTimeout = 2 * time.Second

// hold waits until it has the only lock on path.
func hold(ctx context.Context, path string, options atomicfs.LockFlags) (release func(), _ error) {
	lock, err := atomicfs.LockContext(ctx, path, atomicfs.Exclusive|options)
	return lock.Unlock, err
}

// holdDir is hold for a directory, which it makes if need be.
func holdDir(ctx context.Context, dir string) (release func(), _ error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return hold(ctx, dir, 0)
}

// lock locks a workspace's directory, as atomicfs.Shared or atomicfs.Exclusive.
func (m *Manager) lock(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, kind atomicfs.LockFlags) (store.WorkspaceDir, *atomicfs.LockedFile, error) {
	dir, err := m.dirOf(caller, id)
	if err != nil {
		return "", nil, err
	}
	if kind == atomicfs.Exclusive {
		var cancel func()
		ctx, cancel = context.WithTimeoutCause(ctx, busyTimeout, fault.New(rpc.CodeConflict, "cancel its jobs or wait for them, and stop its sandboxes", "the workspace %s is in use", id))
		defer cancel()
	}
	lock, err := atomicfs.LockContext(ctx, string(dir), kind)
	if errors.Is(err, fs.ErrNotExist) || err == nil && lock.Gone() {
		lock.Unlock()
		return "", nil, notFound(id)
	}
	return dir, lock, err
}

// Hold keeps a workspace from being deleted until release, without opening its files.
func (m *Manager) Hold(ctx context.Context, caller store.Caller, id rpc.WorkspaceID) (release func(), _ error) {
	_, lock, err := m.lock(ctx, caller, id, atomicfs.Shared)
	return lock.Unlock, err
}

// holdRecords lets one call at a time, of any process, add one of a caller's workspaces or change its record.
func (m *Manager) holdRecords(ctx context.Context, caller store.Caller) (release func(), _ error) {
	return hold(ctx, m.dir(caller), 0)
}

// A Turn is the right to rewrite a workspace from a copy, which a microVM's job
// or a restore needs. In one process, turns come in the order of LineUp.
type Turn struct {
	manager *Manager
	id      rpc.WorkspaceID
	path    string
	before  <-chan struct{} // nil for the first in line
	done    chan struct{}
	file    *atomicfs.LockedFile
	release sync.Once
}

// LineUp returns a Turn that has yet to come, and must be released. The id must have been checked.
func (m *Manager) LineUp(caller store.Caller, id rpc.WorkspaceID) *Turn {
	t := &Turn{manager: m, id: id, path: m.Store.CallerDir(caller).Workspace(id).TurnLock(), done: make(chan struct{})}
	m.turnsMu.Lock()
	defer m.turnsMu.Unlock()
	if last := m.lastTurns[t.path]; last != nil {
		t.before = last.done
	} else if m.lastTurns == nil {
		m.lastTurns = map[string]*Turn{}
	}
	m.lastTurns[t.path] = t
	return t
}

var errNoTurn = errors.New("no turn")

// Wait returns once the turn has come. holder describes the caller to those who wait behind it.
// With a timeout other than zero, Wait gives up after that with request.conflict.
func (t *Turn) Wait(ctx context.Context, holder string, timeout time.Duration) (err error) {
	if timeout > 0 {
		var cancel func()
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, errNoTurn)
		defer cancel()
	}
	if t.before != nil {
		select {
		case <-t.before:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	if err == nil {
		t.file, err = atomicfs.LockContext(ctx, t.path, atomicfs.Exclusive|atomicfs.OrCreate|atomicfs.Writable)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return notFound(t.id)
	}
	if errors.Is(err, errNoTurn) {
		other, _ := os.ReadFile(t.path) // the holder's name only improves the message
		return fault.New(rpc.CodeConflict, "wait for that to end, or cancel it; job.exec runs a command beside a job",
			"the workspace %s is still with %s after %v", t.id, other, timeout)
	}
	if err == nil && t.file.Truncate(0) == nil {
		_, _ = t.file.WriteString(holder) // only the messages of those who wait need it
	}
	return err
}

// Release ends the turn, or the wait for it. It does nothing to a nil Turn.
func (t *Turn) Release() {
	if t == nil {
		return
	}
	t.release.Do(func() {
		t.file.Unlock()
		go func() {
			if t.before != nil {
				<-t.before // otherwise the next turn would overtake the one before this
			}
			t.manager.turnsMu.Lock()
			defer t.manager.turnsMu.Unlock()
			close(t.done)
			if t.manager.lastTurns[t.path] == t {
				delete(t.manager.lastTurns, t.path)
			}
		}()
	})
}
