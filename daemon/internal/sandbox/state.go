package sandbox

import (
	"errors"
	"fmt"
	"slices"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
)

// A State says which calls a Sandbox takes.
type State string

// The states, in the order in which a sandbox passes through them. Only a live one is ever Frozen or Detached, and comes back.
const (
	// Booting is the state until the guest agent has said hello.
	Booting State = "booting"
	// Ready is the state in which files may be copied in.
	Ready State = "ready"
	// Running is the state in which processes may start, and files may be read.
	Running State = "running"
	// Frozen is the state in which only the guest agent runs. A start of a process wakes the sandbox.
	Frozen State = "frozen"
	// Detached is like Frozen, without a connection. The sandbox may be on the disk, and have no instance either.
	Detached State = "detached"
	// Lost is the state once the guest agent is gone. Only Usage and Close still work.
	Lost State = "lost"
	// Closed is the state once the instance has been destroyed.
	Closed State = "closed"
)

// transitions lists the states that may follow each state. Close passes through Lost.
var transitions = map[State][]State{
	Booting:  {Ready, Lost},
	Ready:    {Running, Lost},
	Running:  {Frozen, Detached, Lost},
	Frozen:   {Running, Detached, Lost},
	Detached: {Frozen, Lost},
	Lost:     {Closed},
}

// A StateError reports a call that the sandbox's state does not allow.
type StateError struct {
	Call  string
	State State
	// Cause says why the guest agent is gone. It is nil while the agent is there.
	Cause error
}

func (e *StateError) Error() string {
	text := fmt.Sprintf("cannot %s: the sandbox is %s", e.Call, e.State)
	if e.State == Lost {
		text += ": " + e.Cause.Error()
	}
	return text
}

func (e *StateError) Unwrap() error { return e.Cause }

// State returns the sandbox's state at this moment.
func (s *Sandbox) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// enter moves the sandbox to a state, and reports whether that may follow its present one. The mutex must be held.
func (s *Sandbox) enter(next State) bool {
	allowed := slices.Contains(transitions[s.state], next)
	if allowed {
		s.state = next
		close(s.changed)
		s.changed = make(chan struct{})
	}
	return allowed
}

// linkIn returns the connection, or the error for a call unless the sandbox is in one of the wanted states.
func (s *Sandbox) linkIn(call string, wanted ...State) (*link, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(wanted, s.state) {
		return nil, s.refusal(call)
	}
	return s.link, nil
}

// refusal returns the error for a call in the wrong state. The mutex must be held.
// Requests are not waited for, so the guest's Failure is the error of whichever call comes next.
func (s *Sandbox) refusal(call string) error {
	if failure, ok := errors.AsType[*guestproto.Failure](s.Cause()); ok && s.state == Lost {
		return failure
	}
	if s.state == Detached {
		return ErrDetached
	}
	return &StateError{Call: call, State: s.state, Cause: s.Cause()}
}
