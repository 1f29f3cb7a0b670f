package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// The owner of a live sandbox takes it through these states, with one call at a time:
//
//	Running --Freeze--> Frozen --Save--> Detached <--Rejoin
//	        <--Thaw---         <--Reconnect--
//
// Its processes do not notice, and nor do those who wait for them. Its connections to ports and hosts end with Frozen.

var (
	// ErrDetached ends a call that needs the connection which the sandbox has given up.
	ErrDetached = errors.New("the sandbox has been paused, or is being saved")

	// ErrHelperStopped is the Cause of a sandbox whose helper has stopped in good order.
	ErrHelperStopped = errors.New("the helper has stopped")

	errHelperLost = errors.New("the helper has gone")
)

// answerTimeout is how long a guest may take to answer a request that is in line behind its others.
const answerTimeout = time.Minute

// Rejoin returns a Sandbox for a guest that is set up already. It is Detached, and needs UseNetwork before Reconnect.
// The guest will keep the processes with the ids, for Rejoined.
func Rejoin(features helperproto.Features, ids []guestproto.ProcessID) *Sandbox {
	s := newSandbox(features, Detached)
	for _, id := range ids {
		s.resumable[id] = s.newProcess(&guestproto.Start{ID: id, Leftovers: guestproto.KeepRunning, Resumable: true}, true)
		s.others++
	}
	return s
}

// Own comes before any process of a live sandbox. wake is called when a process needs the sandbox to be Running, and returns
// once it has been. kept says that the sandbox can outlast this process.
func (s *Sandbox) Own(wake func() error, kept bool) { s.wake, s.kept = wake, kept }

// WatchHelper has the sandbox lost with the helper of its present instance, whose successor would take its cgroup and its disk.
// A helper that stops in good order waits for lastCall. If it saves the sandbox, that is Detached instead, and saved is called.
func (s *Sandbox) WatchHelper(lastCall, saved func()) error {
	instance, err := s.instanceFor("watch the helper")
	if err != nil || instance.OnLost == nil {
		return err
	}
	return instance.OnLost(func(farewell helperproto.Farewell) {
		switch {
		case farewell == "":
			s.DisconnectFor(errHelperLost)
		case farewell == helperproto.WillSave && s.detach():
			s.leaveInstance()
			saved()
		default:
			lastCall()
			s.DisconnectFor(ErrHelperStopped)
			s.leaveInstance()
		}
	})
}

// Deposit leaves a file with the helper, for the daemon that claims the sandbox next.
func (s *Sandbox) Deposit(f *os.File) error {
	instance, err := s.instanceFor("leave something for the next daemon")
	if err != nil {
		return err
	}
	return instance.Deposit(f)
}

// ask makes a request that holds nothing. A guest that does not answer is Lost.
func (s *Sandbox) ask(l *link, request wire.Type) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), answerTimeout, errors.New("the guest agent has stopped answering"))
	defer cancel()
	return s.confirm(ctx, l, request, nil)
}

// closeGate returns once no start and no input is being sent, and lets none be until open.
func (s *Sandbox) closeGate() (open func()) {
	defer time.AfterFunc(answerTimeout, s.Disconnect).Stop() // The guest may read nothing.
	s.gate.Lock()
	return s.gate.Unlock
}

// Freeze stops the processes of a sandbox that is Running, or makes sure of those of one that is Frozen. After an error it is Running or Lost.
func (s *Sandbox) Freeze() error {
	open := s.closeGate()
	s.mu.Lock()
	l, instance, err := s.link, s.instance, error(nil)
	if s.state != Running && s.state != Frozen {
		err = s.refusal("freeze it")
	} else {
		s.enter(Frozen)
	}
	s.mu.Unlock()
	open()
	switch {
	case err != nil:
		return err
	case !s.Features().Freezer:
		return s.ask(l, guestproto.RequestStop)
	}
	// A child that joined a frozen cgroup would hold the agent up, so every start must have been carried out.
	if err = s.ask(l, guestproto.RequestPing); err == nil {
		err = instance.Freeze()
	}
	if err != nil {
		_ = s.Thaw() // If that fails too, the sandbox is Lost.
	}
	return err
}

// Thaw lets the processes of a sandbox that is Frozen go on. After an error it is Lost, or has been saved by its helper.
func (s *Sandbox) Thaw() error {
	l, err := s.linkIn("thaw it", Frozen)
	if err != nil {
		return err
	}
	instance, err := s.instanceFor("thaw it")
	switch {
	case err != nil:
	case s.Features().Freezer:
		err = instance.Thaw()
	default:
		err = s.ask(l, guestproto.RequestContinue)
	}
	s.mu.Lock()
	if s.state != Frozen {
		defer s.mu.Unlock()
		return s.refusal("thaw it")
	}
	if err == nil {
		s.enter(Running)
	}
	s.mu.Unlock()
	if err != nil {
		s.DisconnectFor(err)
	}
	return err
}

// detach gives up the connection, and reports whether the sandbox is Detached now.
func (s *Sandbox) detach() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.enter(Detached) {
		s.link.giveUp()
	}
	return s.state == Detached
}

func (l *link) giveUp() {
	l.given.Store(true)
	l.mux.Close(ErrDetached)
	l.guest.Close()
}

// Save writes a microVM that is Frozen to the disk. With an id it makes a drive that resumes from this instant, and is
// Frozen again. With none its own drive does, and it stays Detached, without an instance. After an error it is Frozen or Lost.
func (s *Sandbox) Save(into helperproto.VolumeID) error {
	l, err := s.linkIn("save it", Frozen)
	if err != nil {
		return err
	}
	instance, err := s.instanceFor("save it")
	if err != nil {
		return err
	}
	s.routes.mu.Lock()
	open := s.closeGate()
	if err = s.ask(l, guestproto.RequestPing); err == nil { // The guest then has all input, which the snapshot would not keep on its way.
		s.detach()
	}
	open()
	s.routes.mu.Unlock()
	if err != nil {
		return err
	}
	if err = instance.Save(into); err == nil && into == "" {
		if instance := s.takeInstance(); instance != nil {
			return instance.Destroy()
		}
		return nil
	}
	if !s.HasInstance() { // The helper is stopping, and has saved it.
		return err
	}
	return cmp.Or(err, s.Reconnect(context.Background(), nil, false))
}

// HasInstance reports whether the sandbox is anywhere but on the disk.
func (s *Sandbox) HasInstance() bool {
	_, err := s.instanceFor("")
	return err == nil
}

// Reconnect makes a sandbox that is Detached Frozen, whether or not its processes run. instance, unless nil, is its new one.
// isCopy says that it is resumed from a checkpoint. After an error it is Lost.
func (s *Sandbox) Reconnect(ctx context.Context, instance *helperproto.Instance, isCopy bool) (err error) {
	s.mu.Lock()
	s.instance = cmp.Or(instance, s.instance)
	instance = s.instance
	s.mu.Unlock()
	ctx, cancel := context.WithTimeoutCause(ctx, answerTimeout, errors.New("the guest agent does not answer"))
	defer cancel()
	if err = s.takeOver(ctx, instance, isCopy); err != nil {
		s.DisconnectFor(err)
	}
	return err
}

func (s *Sandbox) takeOver(ctx context.Context, instance *helperproto.Instance, isCopy bool) (err error) {
	const call = "connect again"
	if instance == nil {
		return ErrDetached
	}
	s.features.Store(&instance.Features) // Another Firecracker may have resumed it.
	guest := instance.Guest
	instance.Guest = nil // The link has it from now on.
	if guest == nil {
		if guest, err = instance.Connect(); err != nil {
			return err
		}
	}
	l := newLink(guest)
	defer context.AfterFunc(ctx, func() { guest.Close() })()
	err = l.readHello()
	s.mu.Lock()
	var stream *mux.Stream
	if err == nil && s.state != Detached {
		err = s.refusal(call)
	}
	if err == nil { // The request is queued under the mutex, so that none for a process comes before it.
		wanted := &guestproto.TakeOver{Keep: slices.Collect(maps.Keys(s.resumable)), Copy: isCopy, Authority: s.proxy.Load().Authority()}
		stream, err = l.mux.Open(guestproto.EncodeRequest(guestproto.RequestTakeOver, wanted))
	}
	if err != nil {
		s.mu.Unlock()
		guest.Close()
		return cmp.Or(context.Cause(ctx), err)
	}
	s.link = l
	s.receive(l)
	s.mu.Unlock()
	defer stream.Close()
	if _, err := stream.AwaitAnswer(); err != nil {
		return s.explain(ctx, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.enter(Frozen) {
		return s.refusal(call)
	}
	return nil
}

// Leave is Close for a sandbox that the helper keeps for the next daemon. Its calls end with the cause.
func (s *Sandbox) Leave(cause error) {
	s.DisconnectFor(cause)
	s.leaveInstance()
	_ = s.Close() // There is nothing left to destroy.
}

func (s *Sandbox) leaveInstance() {
	if instance := s.takeInstance(); instance != nil {
		instance.Leave()
	}
}

// whenRunning calls send while the sandbox cannot be frozen. It wakes a sandbox that is paused.
func (s *Sandbox) whenRunning(send func() error) error {
	for {
		s.gate.RLock()
		if !s.isPaused() {
			defer s.gate.RUnlock()
			return send()
		}
		s.gate.RUnlock()
		if err := s.wake(); err != nil {
			return err
		}
	}
}

func (s *Sandbox) isPaused() bool {
	state := s.State()
	return state == Frozen || state == Detached
}

// awaitLink returns a connection that is newer than old, which may be nil, once the guest has been taken over on that.
func (s *Sandbox) awaitLink(ctx context.Context, old *link) (*link, error) {
	for {
		s.mu.Lock()
		l, state, changed := s.link, s.state, s.changed
		s.mu.Unlock()
		switch {
		case state == Lost, state == Closed:
			return nil, s.Cause()
		case l != old && state != Detached:
			return l, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
