package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A paused sandbox keeps its machine. A jail's is Frozen, and a microVM's is Detached and saved, without its workspace.

// Pause stops a sandbox's processes where they are. It does nothing to a sandbox that is stopped.
func (s *Service) Pause(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxInfo, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	var info *rpc.SandboxInfo
	err = b.change(ctx, func() error {
		m, wasPaused := b.working(), b.record.Machine.Paused
		if m != nil {
			if err := b.pause(m); err != nil {
				if !wasPaused && m.HasInstance() {
					_ = b.wake(ctx, m) // The first error is what the caller needs to hear.
				}
				return b.failedTo("pause", err)
			}
		}
		info = b.info()
		if name := b.record.plainSecret(); m != nil && m.Features().MicroVM && name != "" {
			info.Notice = fmt.Sprintf("its memory stays in use, since that may hold the secret %s and is never written to the disk", name)
		}
		return nil
	})
	return info, err
}

// Resume lets a paused sandbox's processes go on, and starts one that is stopped.
func (s *Service) Resume(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxInfo, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	use, err := b.useIf(ctx, caller, func() error { return nil })
	if err != nil {
		return nil, err
	}
	defer use.Release()
	return b.infoWithNotice(), nil
}

func (b *Sandbox) infoWithNotice() *rpc.SandboxInfo {
	info := b.info()
	info.Notice = b.takeNotice()
	return info
}

// failedTo gives an error of the machine or its provider a code.
func (b *Sandbox) failedTo(what string, err error) error {
	if explained := sandbox.Explained(err, rpc.CodeBackendUnavailable, ""); explained != nil {
		explained.Message = fmt.Sprintf("cannot %s the sandbox %s: %s", what, b.ID, explained.Message)
		return explained
	}
	if fault.From(err, rpc.CodeInternal, "").Code != rpc.CodeInternal || errors.Is(err, context.Canceled) {
		return err
	}
	hint := "call again"
	if b.service.Sandboxes.HasHelper() {
		hint += "; " + fault.HelperHint
	}
	return fault.New(rpc.CodeBackendUnavailable, hint, "cannot %s the sandbox %s: %v", what, b.ID, err)
}

func (b *Sandbox) pauseIfIdle() {
	b.inTurn(func() {
		b.mu.Lock()
		m := b.machine
		left, counting := b.untilIdle()
		b.mu.Unlock()
		if !counting || left > 0 || b.owned.Err() != nil {
			return
		}
		if err := b.pause(m); err != nil { // One that could not be saved stays frozen, and any other is tried again.
			b.service.Log.Error("cannot pause a sandbox that is idle", "sandbox", b.ID, "caller", b.owner, "cause", err)
			b.use(m).Release()
		}
	})
}

func (b *Sandbox) pause(m *machine) error {
	if !m.HasInstance() {
		return nil
	}
	if m.State() == sandbox.Running {
		if err := m.Freeze(); err != nil {
			return err
		}
	}
	errFiles := m.commit(context.Background())
	b.noteState(func(r *record) {
		r.Machine.Paused = true
		m.fallAsleep()
	})
	if rpc.CodeOf(errFiles) != rpc.CodeQuotaExceeded && errFiles != nil {
		return errFiles
	}
	if !m.Features().MicroVM || b.record.plainSecret() != "" {
		return nil
	}
	err := m.save("")
	if !m.HasInstance() && m.Cause() == nil {
		b.noteSaved(m, errFiles != nil)
		return nil
	}
	return err
}

// save is Save, at a moment when no exchange is under way.
func (m *machine) save(into helperproto.VolumeID) error {
	m.copying.Lock()
	defer m.copying.Unlock()
	return m.Save(into)
}

// noteSaved records that a microVM is on the disk. Its workspace is closed, since the helper may restart meanwhile.
func (b *Sandbox) noteSaved(m *machine, unexchanged bool) {
	m.closeWorkspace()
	b.noteState(func(r *record) {
		r.Machine.Paused, r.Machine.Saved, r.Machine.Unexchanged = true, true, unexchanged && m.Copied
		m.fallAsleep()
	})
}

// wake makes a machine Running. After an error it is as it was, or Lost.
func (b *Sandbox) wake(ctx context.Context, m *machine) error {
	if err := m.Cause(); err != nil || m.State() == sandbox.Running {
		return err
	}
	if err := b.recall(ctx, m); err != nil {
		return err
	}
	b.noteState(func(r *record) {
		b.isDisturbed = r.Machine.Paused && b.disturbers > 0
		r.Machine.Paused, b.idleSince = false, time.Now()
	})
	if err := m.Thaw(); err != nil {
		return b.failedTo("resume", err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if m.awake.Err() != nil {
		m.awake, m.fallAsleep = context.WithCancel(m.Context())
	}
	return nil
}

// recallForFiles brings back a microVM whose workspace still lacks some of its changes.
func (b *Sandbox) recallForFiles(ctx context.Context, m *machine) error {
	isAlive := m.Cause() == nil
	if !m.Copied || !isAlive || b.record.Machine.Saved && !b.record.Machine.Unexchanged {
		return nil
	}
	return b.recall(ctx, m)
}

// recall makes a microVM that is on the disk Frozen. If its memory is of no use here, it is Lost, and the sandbox has the obstacle.
func (b *Sandbox) recall(ctx context.Context, m *machine) error {
	if m.HasInstance() {
		return nil
	}
	if !b.record.Machine.Saved { // Its helper has only just saved it.
		b.noteSaved(m, true)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), bootTimeout) // Half a resume would lose the guest.
	defer cancel()
	r, err := b.machineRequest(ctx)
	if err == nil {
		err = b.service.admitMachine(*r.Limits.MemoryMB)
	}
	if err != nil {
		return err
	}
	w, err := b.openWorkspace(ctx)
	if err != nil {
		return err
	}
	m.setWorkspace(w, b.record.hasUsers())
	instance, err := b.resumeInstance(ctx, m, r)
	if err != nil {
		m.closeWorkspace()
		if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.NotResumed {
			b.obstacle = problem.Message
			m.DisconnectFor(fault.New(rpc.CodeConflict, "", "the sandbox %s has lost its processes: %s", b.ID, b.obstacle))
			return m.Cause()
		}
		return b.failedTo("resume", err)
	}
	if err := cmp.Or(b.reconnect(ctx, m, instance), m.Require(r.Policy.Require)); err != nil {
		b.obstacle = "it could not be resumed: " + err.Error()
		m.DisconnectFor(err)
		return b.failedTo("resume", err)
	}
	b.noteState(func(r *record) {
		r.Isolation, r.Machine = m.Isolation(), machineRecord{machineLayout: m.machineLayout, Features: m.Features(), Paused: true}
	})
	return nil
}

func (b *Sandbox) resumeInstance(ctx context.Context, m *machine, r *rpc.RunJobRequest) (*helperproto.Instance, error) {
	if (r.Policy.WritePolicy == rpc.WriteReadOnly) != m.ReadOnly {
		return nil, &helperproto.Problem{Message: "its memory was saved under another write_policy", NotResumed: true}
	}
	shown, _, err := b.openView(ctx, auth.Caller{Name: b.owner}, r) // A microVM has no mounts, which would need a caller's connection.
	if err != nil {
		return nil, err
	}
	defer shown.Close()
	spec, err := b.specFor(ctx, r, shown)
	if err != nil {
		return nil, err
	}
	return m.manager.Resume(ctx, spec)
}
