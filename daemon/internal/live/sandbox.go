package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/publish"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Sandbox is a live sandbox that this process owns, running or stopped. Any goroutine may call its methods.
type Sandbox struct {
	ID      rpc.SandboxID
	service *Service
	owner   store.Caller
	dir     store.SandboxDir
	lock    *atomicfs.LockedFile
	// damage is why the record cannot be read. Such a sandbox can only be deleted.
	damage error

	// owned ends when the sandbox is deleted, or the runner stops. Its cause is the error for later calls.
	owned context.Context //nolint:containedctx // It is the sandbox's life.
	end   context.CancelCauseFunc
	// turn holds a token while the sandbox is being started, stopped, updated or deleted. Those can take long.
	turn chan struct{}
	// listeners are the published ports. Only the holder of the turn uses the map.
	listeners map[int]*publish.Listener

	// The mutex guards the other fields. Only the holder of the turn changes the record, the secrets and the machine.
	mu      sync.Mutex
	record  record
	secrets secret.Set
	machine *machine // nil while the sandbox is stopped
	// notice is what the next call that succeeds is told of lost processes.
	notice string
	// users counts the calls, commands and connections that keep the sandbox from being idle.
	users        int
	idleSince    time.Time
	idle, expiry *time.Timer
}

func (s *Service) newSandbox(owner store.Caller, dir store.SandboxDir, lock *atomicfs.LockedFile) *Sandbox {
	b := &Sandbox{ID: dir.ID(), service: s, owner: owner, dir: dir, lock: lock, turn: make(chan struct{}, 1), listeners: map[int]*publish.Listener{}}
	b.owned, b.end = context.WithCancelCause(context.Background())
	b.idle, b.expiry = stoppedTimer(b.stopIfIdle), stoppedTimer(b.deleteIfExpired)
	return b
}

func stoppedTimer(fire func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, fire)
	timer.Stop()
	return timer
}

// resetTimers is armTimers for a caller without the mutex.
func (b *Sandbox) resetTimers() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.armTimers()
}

// armTimers sets the timers by the record. The mutex must be held.
func (b *Sandbox) armTimers() {
	b.idle.Stop()
	b.expiry.Stop()
	if b.owned.Err() != nil {
		return
	}
	if at := b.record.ExpiresAt; at != nil {
		b.expiry.Reset(time.Until(*at))
	}
	if left, counting := b.untilIdle(); counting {
		b.idle.Reset(left)
	}
}

// untilIdle returns how long the sandbox may still go unused. The mutex must be held.
func (b *Sandbox) untilIdle() (left time.Duration, counting bool) {
	if b.machine == nil || b.users > 0 || *b.record.Settings.IdleMS == 0 {
		return 0, false
	}
	return milliseconds(*b.record.Settings.IdleMS) - time.Since(b.idleSince), true
}

func (b *Sandbox) stopIfIdle() {
	b.inTurn(func() {
		b.mu.Lock()
		left, counting := b.untilIdle()
		b.mu.Unlock()
		if counting && left <= 0 {
			b.stopAndLog(rpc.StopIdle)
		}
	})
}

func (b *Sandbox) deleteIfExpired() {
	err := b.change(context.Background(), func() error {
		if b.record.isOver() {
			return b.delete()
		}
		b.resetTimers() // The lifetime has been renewed, or the clock set back.
		return nil
	})
	if err != nil && b.owned.Err() == nil {
		b.service.Log.Error("cannot delete a sandbox whose lifetime is over", "sandbox", b.ID, "cause", err)
	}
}

// change calls do in the sandbox's turn, unless the sandbox or ctx has ended by then.
func (b *Sandbox) change(ctx context.Context, do func() error) error {
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if b.owned.Err() != nil {
		return context.Cause(b.owned)
	}
	return do()
}

// inTurn calls do in the sandbox's turn, whatever has become of the sandbox.
func (b *Sandbox) inTurn(do func()) {
	b.turn <- struct{}{}
	defer func() { <-b.turn }()
	do()
}

func (b *Sandbox) running() *machine {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.machine
}

// summary describes the sandbox without asking its machine. It returns nil while the sandbox is being created.
func (b *Sandbox) summary() *rpc.SandboxInfo {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.record.Complete && b.damage == nil {
		return nil
	}
	return b.record.describe(b.ID, b.machine != nil)
}

func (b *Sandbox) info() *rpc.SandboxInfo {
	b.mu.Lock()
	m := b.machine
	info := b.record.describe(b.ID, m != nil)
	b.mu.Unlock()
	info.AlwaysScreened = policy.AlwaysScreens(b.service.Config())
	if m != nil {
		usage, _ := m.Usage() // A machine that has just gone has no usage.
		info.Usage, info.Network = rpc.SandboxUsage{CPUMS: usage.CPU.Milliseconds(), MaxMemoryBytes: usage.PeakMemory}, m.NetworkReport()
	}
	return info
}

// save replaces the record, and returns once that is on the disk.
func (b *Sandbox) save(r record) error {
	if err := store.WriteJSON(b.dir.Record(), &r, atomicfs.Synced); err != nil {
		return err
	}
	b.mu.Lock()
	b.record = r
	b.armTimers()
	b.mu.Unlock()
	return b.service.Store.Sync(string(b.dir))
}

// noteState changes what the record says of the latest start or stop. A full disk must prevent neither, so a failure is only logged.
func (b *Sandbox) noteState(change func(*record)) {
	b.mu.Lock()
	change(&b.record)
	r := b.record
	b.mu.Unlock()
	if err := store.WriteJSON(b.dir.Record(), &r, atomicfs.Synced); err != nil {
		b.service.Log.Error("cannot record the state of a sandbox", "sandbox", b.ID, "cause", err)
	}
}

func (b *Sandbox) update(ctx context.Context, p *rpc.SandboxUpdateParams) error {
	return b.change(ctx, func() error {
		r, secrets := b.record, b.secrets
		settings := &r.Settings
		if p.Metadata != nil {
			settings.Metadata = p.Metadata
		}
		settings.IdleMS, settings.LifetimeMS = cmp.Or(p.IdleMS, settings.IdleMS), cmp.Or(p.LifetimeMS, settings.LifetimeMS)
		err := checkOwn(settings)
		if err == nil && p.Policy != nil {
			err = b.replaceNetwork(ctx, settings, p.Policy)
		}
		if err == nil && p.Secrets != nil {
			secrets, err = b.replaceSecrets(ctx, settings, p.Secrets)
		}
		if err != nil {
			return err
		}
		if p.LifetimeMS != nil {
			r.setLifetime(*p.LifetimeMS)
		}
		if r.endsBefore(&b.record) { // That is a deletion, only later.
			if err := policy.MayWrite(b.service.Config()); err != nil {
				return err
			}
		}
		if err := b.saveWithNetwork(ctx, r); err != nil {
			return err
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		b.secrets = secrets
		return nil
	})
}

// replaceSecrets puts secrets into settings, and returns their values.
func (b *Sandbox) replaceSecrets(ctx context.Context, settings *rpc.SandboxSettings, given []rpc.Secret) (secret.Set, error) {
	if b.running() != nil { // Its processes have the old values, which would no longer be masked.
		return nil, fault.With(fault.New(rpc.CodeConflict, "stop it first", "the secrets of the sandbox %s cannot change while it runs", b.ID), "field", "secrets")
	}
	// The limits and the policy are left out: a ceiling that has since been lowered must not keep anyone from their files.
	r, _, err := b.service.check(ctx, auth.Caller{Name: b.owner}, &rpc.SandboxSettings{Env: settings.Env, Secrets: given})
	if err != nil {
		return nil, err
	}
	return takeSecrets(r, settings)
}

// lostProcesses says, for each cause of a stop, what the next call is told.
var lostProcesses = map[rpc.StopCause]string{
	rpc.StopRequested: "was stopped on request", rpc.StopIdle: "was stopped after idle_ms without use", rpc.StopShutdown: "was stopped with its runner",
	rpc.StopCrash: "ended when its runner or its host crashed", rpc.StopLost: "was lost to a failure of its guest agent, microVM, helper or disk",
	rpc.StopRevoked: "was stopped with its key", rpc.StopPolicy: "was stopped for a change of its workspace's write_policy",
}

// start returns the sandbox's machine, after booting one if it has none that works.
func (b *Sandbox) start(ctx context.Context, caller auth.Caller) (*machine, error) {
	b.followWorkspace()
	if m := b.running(); m != nil && m.Cause() == nil {
		return m, nil
	}
	b.stopAndLog(rpc.StopLost)
	if err := b.service.admitMachine(*b.record.Settings.Limits.MemoryMB); err != nil {
		return nil, err
	}
	m, err := b.boot(ctx, caller, nil)
	if err != nil {
		return nil, err
	}
	b.noteState(func(r *record) {
		b.notice = fmt.Sprintf("the sandbox %s, and has been started again: its processes were lost", lostProcesses[r.stopCause()])
		if !r.hasUsers() {
			b.notice += ", and /tmp is empty"
		}
		r.StopCause, r.Isolation = "", m.Isolation()
	})
	b.attach(m)
	return m, nil
}

// followWorkspace holds a running sandbox to its workspace's quota and write policy, as they are now. The policy takes a new machine.
func (b *Sandbox) followWorkspace() {
	m, settings := b.running(), &b.record.Settings
	if m == nil || settings.Workspace.ID == "" {
		return
	}
	now, err := b.service.Workspaces.Manager.Record(b.owner, settings.Workspace.ID)
	if err != nil {
		return // Setting the network's access fails in the same way.
	}
	r := rpc.RunJobRequest{Policy: rpc.Policy{WritePolicy: settings.Policy.WritePolicy}}
	workspace.Apply(&now.Settings, &r)
	if strings.EqualFold(string(r.Policy.WritePolicy), string(rpc.WriteReadOnly)) != m.readOnly {
		b.stopAndLog(rpc.StopPolicy)
	} else {
		m.setQuota(*now.Settings.QuotaMB)
	}
}

// attach makes a machine the sandbox's, and sees to it that the sandbox is stopped if the machine goes.
func (b *Sandbox) attach(m *machine) {
	s := b.service
	b.mu.Lock()
	b.machine, b.idleSince = m, time.Now()
	b.notice = strings.TrimPrefix(strings.Join(append([]string{b.notice}, m.notes...), "; "), "; ")
	b.armTimers()
	b.mu.Unlock()
	s.Metrics.SandboxStarted(b.record.Settings.Backend.Kind)
	stopFor := func(cause rpc.StopCause) {
		b.inTurn(func() {
			if b.running() == m {
				b.stopAndLog(cause)
			}
		})
	}
	context.AfterFunc(m.Context(), func() { stopFor(rpc.StopLost) })
	s.Keys.OnRevokedWhileIdle(m.Context(), auth.Caller{Name: b.owner}, func() { go stopFor(rpc.StopRevoked) })
}

// detach takes the sandbox's machine from it, and returns that. It returns nil if the sandbox is stopped.
func (b *Sandbox) detach() *machine {
	b.mu.Lock()
	defer b.mu.Unlock()
	m := b.machine
	b.machine = nil
	b.armTimers()
	return m
}

// A StoppedError ends the commands and calls of a sandbox that is stopped or deleted under them.
type StoppedError struct {
	ID rpc.SandboxID
	// Cause is empty for a deletion.
	Cause rpc.StopCause
}

func (e StoppedError) Error() string {
	return fmt.Sprintf("the sandbox %s %s", e.ID, cmp.Or(lostProcesses[e.Cause], "was deleted"))
}

// stop ends the sandbox's processes. It is stopped even after an error, which says that some of its latest files were not kept.
func (b *Sandbox) stop(cause rpc.StopCause) error {
	m := b.running()
	if m == nil {
		return nil
	}
	if lost := m.Cause(); lost != nil {
		cause = rpc.StopLost
		b.service.Log.Warn("a sandbox was lost", "sandbox", b.ID, "caller", b.owner, "cause", lost)
	}
	err := m.stop(StoppedError{b.ID, cause})
	b.noteState(func(r *record) { r.StopCause = cause })
	b.detach()
	b.service.Metrics.SandboxStopped(cause)
	return err
}

func (b *Sandbox) stopAndLog(cause rpc.StopCause) {
	if err := b.stop(cause); err != nil {
		b.service.Log.Error("a sandbox has stopped without all of its latest files", "sandbox", b.ID, "caller", b.owner, "cause", err)
	}
}

// delete ends the sandbox's processes, and removes it. After an error the sandbox is only stopped.
func (b *Sandbox) delete() error {
	if m := b.detach(); m != nil {
		if b.record.Settings.Workspace.ID == "" {
			m.close(StoppedError{ID: b.ID})
		} else if err := m.stop(StoppedError{ID: b.ID}); err != nil && !errors.Is(err, context.Canceled) {
			b.service.Log.Error("a sandbox was deleted before its workspace had all of its latest files", "sandbox", b.ID, "caller", b.owner, "cause", err)
		}
	}
	if err := b.service.remove(context.Background(), b.dir); err != nil {
		return err
	}
	b.end(notFound(b.ID))
	b.letGo()
	return nil
}

// letGo ends this process's ownership of a sandbox that has ended, and does not run.
func (b *Sandbox) letGo() {
	b.detach()
	b.closePorts()
	b.service.forget(b)
	b.lock.Unlock()
	b.lock = nil
}
