package live

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/rpc"
)

// This file says what ends a pause, and for how long.

// checkNotHeld returns an error if only Resume may let the sandbox run.
func (b *Sandbox) checkNotHeld() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	isAtRest := b.machine == nil || b.machine.Cause() != nil || b.record.Machine.Paused || b.isDisturbed
	if isAtRest && b.record.Settings.ManualResume {
		return fault.With(fault.New(rpc.CodeConflict, "resume it first", "the sandbox %s is paused or stopped", b.ID), "setting", "manual_resume")
	}
	return nil
}

// Wake lets the processes of a paused sandbox go on. It does not start one that is stopped, and leaves one with manual_resume as it is.
func (b *Sandbox) Wake(ctx context.Context) (err error) {
	if m := b.running(); m != nil && b.checkNotHeld() == nil {
		_, err = b.awaken(ctx, m)
	}
	return err
}

// Disturb comes before the kill of a command, which wakes a paused sandbox. After a timeout, or with manual_resume,
// done pauses that again, unless a caller has wanted it meanwhile.
func (b *Sandbox) Disturb(isTimeout bool) (done func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !isTimeout && !b.record.Settings.ManualResume {
		return func() {}
	}
	b.disturbers++
	return func() {
		b.mu.Lock()
		b.disturbers--
		isDisturbed := b.isDisturbed
		b.mu.Unlock()
		if isDisturbed {
			b.inTurn(b.pauseAgain)
		}
	}
}

func (b *Sandbox) pauseAgain() {
	b.mu.Lock()
	m, isDue := b.machine, b.isDisturbed && b.disturbers == 0
	b.isDisturbed = b.isDisturbed && !isDue
	b.mu.Unlock()
	if m == nil || !isDue || b.owned.Err() != nil {
		return
	}
	if err := b.pause(m); err != nil {
		b.service.Log.Error("cannot pause a sandbox again after the kill of a command", "sandbox", b.ID, "caller", b.owner, "cause", err)
	}
}

// awaken is rouse for a caller that wants the sandbox to stay awake.
func (b *Sandbox) awaken(ctx context.Context, m *machine) (context.Context, error) {
	awake, err := b.rouse(ctx, m, b.checkNotHeld)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isDisturbed = b.isDisturbed && b.record.Settings.ManualResume
	return awake, err
}

// rouse is wake for a caller that does not have the turn, unless check returns an error. The context that it returns ends with the next pause.
func (b *Sandbox) rouse(ctx context.Context, m *machine, check func() error) (context.Context, error) {
	for {
		b.mu.Lock()
		awake := m.awake
		b.mu.Unlock()
		if awake.Err() == nil && m.State() == sandbox.Running {
			return awake, nil
		}
		if err := b.change(ctx, func() error {
			if err := check(); err != nil {
				return err
			}
			b.followWorkspace()
			return b.wake(ctx, m)
		}); err != nil {
			return nil, err
		}
	}
}

// ownProcesses has a machine's processes wake the sandbox when they need it.
func (b *Sandbox) ownProcesses(m *machine) {
	m.Own(func() error {
		_, err := b.rouse(b.owned, m, func() error {
			b.mu.Lock()
			isForAKill := b.disturbers > 0
			b.mu.Unlock()
			if isForAKill {
				return nil
			}
			return b.checkNotHeld()
		})
		return err
	}, m.kept)
}
