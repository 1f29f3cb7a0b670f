package live

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/publish"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Sandbox is a live sandbox that this process owns, whatever its state. Any goroutine may call its methods.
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
	// adopted is closed once this process knows what has become of the machine that another has left.
	adopted chan struct{}

	// Only the holder of the turn uses these. listeners are the published ports.
	listeners map[int]*publish.Listener
	// isBlank is set until the first boot of a sandbox that is no copy, which makes any drive.
	isBlank bool
	// isUnsaved is set while the disk lacks the latest record.
	isUnsaved bool
	// obstacle says why the last machine could not be resumed.
	obstacle string

	// The mutex guards the other fields. Only the holder of the turn changes the record, the secrets and the machine.
	mu      sync.Mutex
	record  record
	secrets secret.Set
	machine *machine // nil while the sandbox is stopped
	// notice is what the next call that succeeds is told of lost processes.
	notice string
	// users counts the calls, commands and connections that keep the sandbox from being idle.
	users int
	// waiters counts those of them that a caller waits for.
	waiters int
	// disturbers counts the commands that are being killed. See Disturb. isDisturbed says that only those have ended a pause.
	disturbers   int
	isDisturbed  bool
	idleSince    time.Time
	idle, expiry *time.Timer
}

func (s *Service) newSandbox(owner store.Caller, dir store.SandboxDir, lock *atomicfs.LockedFile) *Sandbox {
	b := &Sandbox{ID: dir.ID(), service: s, owner: owner, dir: dir, lock: lock, turn: make(chan struct{}, 1), adopted: make(chan struct{}), listeners: map[int]*publish.Listener{}}
	b.owned, b.end = context.WithCancelCause(context.Background())
	b.idle, b.expiry = stoppedTimer(b.pauseIfIdle), stoppedTimer(b.expire)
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
	if b.machine == nil || b.record.Machine.Paused || b.users > 0 || *b.record.Settings.IdleMS == 0 {
		return 0, false
	}
	return milliseconds(*b.record.Settings.IdleMS) - time.Since(b.idleSince), true
}

// expire deletes, pauses or stops a sandbox whose lifetime is over.
func (b *Sandbox) expire() {
	err := b.change(context.Background(), func() error {
		switch {
		case b.record.isOver():
			return b.delete()
		case !b.record.hasExpired(): // The lifetime has been renewed, or the clock set back.
			b.resetTimers()
			return nil
		}
		defer b.noteState(func(r *record) { r.setLifetime(0) })
		m := b.working()
		if m == nil || b.record.expiryAction() == rpc.ExpiryStop {
			return b.stop(rpc.StopExpired)
		}
		err := b.pause(m)
		if err != nil && !b.record.Machine.Paused { // It would run on with no lifetime at all.
			return errors.Join(err, b.stop(rpc.StopExpired))
		}
		return err
	})
	if err != nil && b.owned.Err() == nil {
		b.service.Log.Error("cannot end a sandbox whose lifetime is over", "sandbox", b.ID, "cause", err)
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
	if err := r.write(b.dir); err != nil {
		return err
	}
	b.mu.Lock()
	b.record = r
	b.armTimers()
	b.mu.Unlock()
	return b.service.Store.Sync(string(b.dir))
}

// noteState changes what the record says of the machine. A full disk must prevent no start, pause or stop, so a failure is only logged, and tried again later.
func (b *Sandbox) noteState(change func(*record)) {
	b.mu.Lock()
	change(&b.record)
	r := b.record
	b.armTimers()
	b.mu.Unlock()
	if !r.Complete { // Its creation saves it.
		return
	}
	err := r.write(b.dir)
	if err != nil && !b.isUnsaved {
		b.service.Log.Error("cannot record the state of a sandbox", "sandbox", b.ID, "cause", err)
		go b.saveLater()
	}
	b.isUnsaved = b.isUnsaved || err != nil
}

func (b *Sandbox) saveLater() {
	for {
		time.Sleep(2 * time.Second)
		if err := b.change(b.owned, func() error {
			err := b.record.write(b.dir)
			b.isUnsaved = err != nil
			return err
		}); err == nil || b.owned.Err() != nil {
			return
		}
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
			secrets, err = b.replaceSecrets(ctx, &r, p.Secrets)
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
		b.secrets = secrets
		b.mu.Unlock()
		if m := b.running(); m != nil && p.Secrets != nil {
			return b.useNetwork(m)
		}
		return nil
	})
}

// replaceSecrets puts secrets into a record, and returns their values.
func (b *Sandbox) replaceSecrets(ctx context.Context, r *record, given []rpc.Secret) (secret.Set, error) {
	// The commands under way would not mask new values. Those of a microVM that has lost the old ones start to mask when it is resumed.
	if m := b.running(); m != nil && (m.HasInstance() || b.needSecrets() == nil || len(secret.Set(given).Plain()) > 0) {
		return nil, fault.With(fault.New(rpc.CodeConflict, "stop it first", "the secrets of the sandbox %s cannot change while it has processes", b.ID), "field", "secrets")
	}
	// The limits and the policy are left out: a ceiling that has since been lowered must not keep anyone from their files.
	checked, _, err := b.service.check(ctx, auth.Caller{Name: b.owner}, &rpc.SandboxSettings{Env: r.Settings.Env, Secrets: given})
	if err != nil {
		return nil, err
	}
	return r.takeSecrets(checked)
}
