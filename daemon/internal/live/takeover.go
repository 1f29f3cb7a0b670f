package live

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// The helper keeps a daemon's machines for a while after that daemon has gone, in good order or not. The next one
// claims each as it adopts the sandbox. The record and the guest agent have all else that it needs, but for the
// values of the secrets, which wait in the helper's memory.

// helperRestartTimeout is how long the callers who wait for a microVM wait for a new helper to resume that.
const helperRestartTimeout = 2 * time.Minute

// keepID needs no record, so that a machine is found even if its creation was cut off.
func (b *Sandbox) keepID() helperproto.KeepID {
	return helperproto.KeepID(fmt.Sprintf("%x", sha256.Sum256([]byte(b.dir))))
}

// entrust watches the helper of a machine's new instance, and leaves the secrets with it.
func (b *Sandbox) entrust(m *machine) error {
	if err := m.WatchHelper(func() { b.copyOutAndLog(m) }, func() { b.afterHelperSaved(m) }); err != nil || !m.kept || len(b.secrets) == 0 {
		return err
	}
	fd, err := unix.MemfdCreate("secrets", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	deposit := os.NewFile(uintptr(fd), "secrets")
	defer deposit.Close()
	if err := json.NewEncoder(deposit).Encode(b.secrets); err != nil {
		return err
	}
	return m.Deposit(deposit)
}

// afterHelperSaved leaves a microVM paused, unless a caller is waiting for one of its commands.
func (b *Sandbox) afterHelperSaved(m *machine) {
	var wasRunning bool
	b.inTurn(func() {
		if b.running() == m && !m.HasInstance() && !b.record.Machine.Saved {
			wasRunning = !b.record.Machine.Paused
			b.noteSaved(m, true)
		}
	})
	for deadline := time.Now().Add(helperRestartTimeout); wasRunning && m.Cause() == nil && time.Now().Before(deadline); time.Sleep(time.Second) {
		b.mu.Lock()
		waiters := b.waiters
		b.mu.Unlock()
		if waiters == 0 || b.Wake(b.owned) == nil {
			return
		}
	}
}

func (b *Sandbox) copyOutAndLog(m *machine) {
	if err := unlessDetached(m.copyOut(context.Background())); err != nil {
		b.service.Log.Error("a sandbox's workspace lacks some of its latest files", "sandbox", b.ID, "caller", b.owner, "cause", err)
	}
}

// handOver leaves the sandbox's machine to the next process, and reports whether it has.
func (b *Sandbox) handOver() bool {
	m := b.running()
	if m == nil || m.Cause() != nil || m.HasInstance() && !m.kept {
		return false
	}
	if m.HasInstance() {
		b.copyOutAndLog(m)
		b.noteState(func(r *record) { r.Machine.Left = true })
	}
	b.detach()
	m.Leave(stopping())
	m.CloseNetwork()
	m.closeWorkspace()
	return true
}

// destroyKept ends any machine of the sandbox that the helper has, and this process has not.
func (b *Sandbox) destroyKept(ctx context.Context) {
	if !b.service.Sandboxes.HasHelper() {
		return
	}
	// A helper that cannot be reached has no machines, or destroys them in time.
	if claim, err := b.service.Sandboxes.Claim(context.WithoutCancel(ctx), b.keepID(), ""); err == nil && claim.Instance != nil {
		claim.Deposit.Close()
		_ = claim.Instance.Destroy() // The helper logs a failure.
	}
}

// takeOver gives a sandbox without a machine the one that the helper or the disk has, if there is one. It wakes none that is paused.
func (b *Sandbox) takeOver(ctx context.Context) (err error) {
	s, was := b.service, b.record.Machine
	claim := &helperproto.Claim{Saved: was.Saved}
	if s.Sandboxes.HasHelper() {
		if claim, err = s.Sandboxes.Claim(ctx, b.keepID(), b.record.Drive); err != nil {
			return err
		}
	}
	defer claim.Deposit.Close()
	switch {
	case claim.Instance != nil && b.record.StopCause != "": // Its boot was cut off.
		return claim.Instance.Destroy()
	case claim.Instance != nil:
		b.rejoinRunning(ctx, claim)
	case claim.Saved && was.Features.MicroVM:
		m := b.rejoin(was.Features)
		b.attach(m)
		b.noteState(func(r *record) { r.StopCause, r.Machine.Left = "", false })
		b.noteSaved(m, was.Unexchanged || !was.Saved)
	case was != machineRecord{}:
		if was.Saved {
			b.obstacle = "a resume was cut off, or its memory is missing"
		}
		b.noteState(func(r *record) { r.StopCause, r.Machine = r.stopCause(), machineRecord{} })
	}
	return nil
}

// takeOverUnlessRunning looks for the machine of a sandbox that is a copy, or that the helper may have saved or kept after all.
func (b *Sandbox) takeOverUnlessRunning(ctx context.Context) error {
	if b.working() != nil || b.record.Machine == (machineRecord{}) {
		return nil
	}
	if err := b.takeOver(context.WithoutCancel(ctx)); err != nil {
		return b.failedTo("use", err)
	}
	return nil
}

// rejoin returns a machine that is Detached, as the record describes it.
func (b *Sandbox) rejoin(features helperproto.Features) *machine {
	s := b.service
	s.mu.Lock()
	underway := s.expected[b.dir]
	delete(s.expected, b.dir)
	s.mu.Unlock()
	m := s.newMachine(b.record.Machine.machineLayout)
	m.Sandbox, m.isRejoined = sandbox.Rejoin(features, underway), true
	b.ownProcesses(m)
	if err := b.useNetwork(m); err != nil {
		m.DisconnectFor(err)
	}
	return m
}

// rejoinRunning takes over a machine that has processes in the helper. One that fails at that is stopped as lost.
func (b *Sandbox) rejoinRunning(ctx context.Context, claim *helperproto.Claim) {
	var secrets secret.Set
	var errSecrets error
	if claim.Deposit != nil {
		errSecrets = json.NewDecoder(io.NewSectionReader(claim.Deposit, 0, math.MaxInt64)).Decode(&secrets)
	}
	b.begin(b.record, secrets)
	m := b.rejoin(claim.Instance.Features)
	b.attach(m)
	w, errWorkspace := b.openWorkspace(ctx)
	m.setWorkspace(w, b.record.hasUsers())
	// Without the values, what the processes print could not be masked.
	err := errors.Join(errSecrets, errWorkspace, b.reconnect(ctx, m, claim.Instance), b.needSecrets())
	switch {
	case err != nil:
	case b.record.Machine.Paused:
		err = m.Freeze() // A full disk may have kept a resume out of the record.
	default:
		err = m.Thaw()
	}
	if err != nil {
		m.DisconnectFor(err)
		b.stopAndLog(rpc.StopLost)
		return
	}
	b.noteState(func(r *record) {
		r.Machine = machineRecord{machineLayout: m.machineLayout, Features: m.Features(), Paused: r.Machine.Paused}
		if r.Machine.Paused {
			m.fallAsleep()
		}
	})
}

// setWorkspace gives a machine that is Detached its workspace again, which may be nil. reconnect must follow.
func (m *machine) setWorkspace(w *workspace.Workspace, hasUsers bool) {
	m.copying.Lock()
	defer m.copying.Unlock()
	m.inUse.Lock()
	defer m.inUse.Unlock()
	m.workspace = w
	if w == nil || !m.Copied {
		return
	}
	m.copy = w.NewCopy(m.Sandbox, hasUsers)
	if m.ReadOnly {
		m.copy.OnlyHome()
	}
}

// reconnect makes a machine that is Detached Frozen, in an instance.
func (b *Sandbox) reconnect(ctx context.Context, m *machine, instance *helperproto.Instance) error {
	m.copying.Lock() // The commands that have ended meanwhile must wait for the copy.
	defer m.copying.Unlock()
	err := m.Reconnect(ctx, instance, b.record.Machine.IsCopy)
	if err == nil {
		err = b.entrust(m)
	}
	if err == nil && m.copy != nil {
		ctx, cancel := context.WithTimeout(ctx, workspace.CopyTimeout)
		defer cancel()
		err = m.copy.Adopt(ctx)
	}
	return err
}

// Expect has a process kept running when its sandbox is adopted. Rejoin must follow, once all such processes are expected.
func (s *Service) Expect(caller store.Caller, id rpc.SandboxID, process guestproto.ProcessID) {
	dir := s.Store.CallerDir(caller).Sandbox(id)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expected[dir] = append(s.expected[dir], process)
}

// Rejoin returns the sandbox of a command that an earlier daemon has started, without waking it. The error is a StoppedError if it has no processes.
func (s *Service) Rejoin(ctx context.Context, caller auth.Caller, id rpc.SandboxID) (*Sandbox, *Use, error) {
	b, err := s.Find(ctx, caller, id)
	s.mu.Lock()
	delete(s.expected, s.Store.CallerDir(caller.Name).Sandbox(id))
	s.mu.Unlock()
	if err != nil {
		return nil, nil, err
	}
	if m := b.running(); m != nil {
		return b, b.use(m), nil
	}
	return nil, nil, StoppedError{id, b.info().StopCause}
}
