package live

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A Use is a running sandbox in the hands of one call, command or connection. The sandbox is not idle until Release.
// It can still be stopped, which ends the calls on it with a StoppedError.
type Use struct {
	*sandbox.Sandbox
	// Cwd is the sandbox's working directory: absolute, from "~", or relative to the workspace.
	Cwd string
	// PrivilegedFiles is the sandbox's setting.
	PrivilegedFiles bool

	live    *Sandbox
	machine *machine
	began   time.Time
	release sync.Once
	// awaited says that a caller waits for the Use to end. The sandbox's mutex guards it.
	awaited bool
}

// Use wakes or starts the sandbox if it does not run, and brings its network, and any copy of its workspace, up to date.
// A start opens the sandbox's mounts with the caller's rights.
func (b *Sandbox) Use(ctx context.Context, caller auth.Caller) (*Use, error) {
	return b.useIf(ctx, caller, b.checkNotHeld)
}

// useIf is Use, unless check, which has the turn, returns an error.
func (b *Sandbox) useIf(ctx context.Context, caller auth.Caller, check func() error) (u *Use, _ error) {
	if err := b.change(ctx, func() error {
		if err := check(); err != nil {
			return err
		}
		m, err := b.start(ctx, caller)
		if err == nil {
			u = b.use(m)
			u.setAwaited(true)
			b.mu.Lock()
			b.isDisturbed = false
			b.mu.Unlock()
		}
		return err
	}); err != nil {
		return nil, err
	}
	err := b.updateNetwork(ctx, u.machine)
	if err == nil {
		err = u.machine.refresh(ctx)
	}
	if err != nil {
		u.Release()
		return nil, err
	}
	return u, nil
}

func (b *Sandbox) use(m *machine) *Use {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.users++
	b.idle.Stop()
	cwd := b.record.Settings.Cwd
	if m.OwnPath != "" && layout.Within(cwd, m.OwnPath) { // Under reduced isolation that path is the host's.
		cwd, _ = filepath.Rel(m.OwnPath, cwd) // Both are absolute.
	}
	if b.record.hasUsers() && !filepath.IsAbs(cwd) && !layout.IsFromHome(cwd) { // Root can remove the workspace's directory.
		cwd = filepath.Join(layout.WorkspacePath, cwd)
	}
	return &Use{Sandbox: m.Sandbox, Cwd: cwd, PrivilegedFiles: b.record.Settings.PrivilegedFiles, live: b, machine: m, began: time.Now()}
}

func (u *Use) setAwaited(awaited bool) {
	b := u.live
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case awaited == u.awaited:
	case awaited:
		b.waiters++
	default:
		b.waiters--
	}
	u.awaited = awaited
}

// IsKept reports whether the next daemon can take the sandbox's processes over.
func (u *Use) IsKept() bool { return u.machine.kept }

// InBackground says that nobody waits for the Use to end.
func (u *Use) InBackground() { u.setAwaited(false) }

// Commit follows whatever may have changed files. It returns once those are safe against a crash and a full host.
func (u *Use) Commit(ctx context.Context) error {
	b, m := u.live, u.machine
	if err := m.commit(ctx); !errors.Is(err, sandbox.ErrDetached) {
		return err
	}
	return b.change(ctx, func() error { // A pause has brought the changes out, unless it was the helper's.
		if err := m.Cause(); err != nil {
			return err
		}
		if err := b.recallForFiles(ctx, m); err != nil {
			return err
		}
		return unlessDetached(m.commit(ctx))
	})
}

// MarkRoom comes before a command, so that one which tidies a full sandbox is not stopped for what others have written.
func (u *Use) MarkRoom() {
	u.machine.markRoom()
	u.began = time.Now()
}

// CheckRoom returns an error if a command that is writing should be stopped, where no kernel would stop it: the
// host's disk cannot take what has been written, or the files have just grown past a quota that is only watched.
func (u *Use) CheckRoom() error { return u.machine.checkRoom(u.began) }

// WatchedUsage measures the files if their quota is only watched. It returns nil otherwise.
func (u *Use) WatchedUsage() (measured *workspace.Usage) {
	u.machine.withWatchedQuota(func(_ *workspace.Workspace, usage workspace.Usage) { measured = &usage })
	return measured
}

// TakeNotice returns what the caller must be told of processes that were lost, or "". Only one call gets each notice.
func (u *Use) TakeNotice() string { return u.live.takeNotice() }

func (b *Sandbox) takeNotice() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	notice := b.notice
	b.notice = ""
	return notice
}

// Release ends the Use. It may be called more than once.
func (u *Use) Release() {
	u.release.Do(func() {
		u.setAwaited(false)
		b := u.live
		b.mu.Lock()
		defer b.mu.Unlock()
		b.users--
		b.idleSince = time.Now()
		b.armTimers()
	})
}
