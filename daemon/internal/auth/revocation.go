package auth

import (
	"context"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// These say how soon a revocation that another process has made is seen. One that this process makes is seen at once.
const pollInterval, idlePollInterval = 200 * time.Millisecond, time.Minute

// ErrRevoked is the cause with which a call ends when its key is revoked.
var ErrRevoked error = fault.New(rpc.CodeUnauthorized, "ask the operator for another", "the key has been revoked")

// A watch is work of a key that stops when the key is revoked. The disk is polled only while there is such work.
type watch struct {
	id       rpc.KeyID
	stop     func()
	interval time.Duration
}

// WhileValid returns the context for a call, which ends with ErrRevoked when the caller's key is revoked.
func (s *Keys) WhileValid(ctx context.Context, caller Caller) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	s.OnRevoked(ctx, caller, func() { cancel(ErrRevoked) })
	return ctx, func() { cancel(nil) }
}

// OnRevoked calls stop if the caller's key is revoked before ctx ends, and at once if it is revoked already. stop may be called more than once.
func (s *Keys) OnRevoked(ctx context.Context, caller Caller, stop func()) {
	s.watch(ctx, caller, stop, pollInterval)
}

// OnRevokedWhileIdle is like OnRevoked, for what may lie idle for hours, and should not keep this process awake.
func (s *Keys) OnRevokedWhileIdle(ctx context.Context, caller Caller, stop func()) {
	s.watch(ctx, caller, stop, idlePollInterval)
}

func (s *Keys) watch(ctx context.Context, caller Caller, stop func(), interval time.Duration) {
	id := caller.KeyID()
	if id == "" {
		return
	}
	added := &watch{id, stop, interval}
	s.mu.Lock()
	s.watches = append(s.watches, added)
	s.pollWithin(interval)
	s.mu.Unlock()
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.watches = slices.DeleteFunc(s.watches, func(other *watch) bool { return other == added })
	})
	if s.Revoked(id) {
		stop()
	}
}

// stopRevoked stops the work of every key that is revoked by now. It stops the newest first, so that
// no queued job gets the slot of an older one, and a job is stopped before the call that waits for it.
func (s *Keys) stopRevoked() {
	s.mu.Lock()
	watches := slices.Clone(s.watches)
	s.mu.Unlock()
	revoked := map[rpc.KeyID]bool{}
	for _, each := range watches {
		if _, known := revoked[each.id]; !known {
			revoked[each.id] = s.Revoked(each.id)
		}
	}
	for _, each := range slices.Backward(watches) {
		if revoked[each.id] {
			each.stop()
		}
	}
}

func (s *Keys) poll() {
	s.stopRevoked()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.nextPoll = time.Time{}
	for _, each := range s.watches {
		s.pollWithin(each.interval)
	}
}

// pollWithin brings the next poll forward if need be. The mutex must be held.
func (s *Keys) pollWithin(interval time.Duration) {
	due := time.Now().Add(interval)
	if !s.nextPoll.IsZero() && !due.Before(s.nextPoll) {
		return
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	s.nextPoll, s.timer = due, time.AfterFunc(interval, s.poll)
}
