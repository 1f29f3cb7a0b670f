package sandbox

import (
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// This file has what lets a process outlast a connection, and this daemon.

// ErrLeft ends the calls on a process that has been left to the next daemon.
var ErrLeft = errors.New("the command goes on without this runner")

// Rejoined returns one of the processes that Rejoin was given, or nil. Its output goes on from the offsets. It needs no Started.
func (s *Sandbox) Rejoined(id guestproto.ProcessID, from guestproto.Offsets, hasStdin bool) *Process {
	s.mu.Lock()
	p := s.resumable[id]
	s.mu.Unlock()
	if p != nil {
		p.stdout.total, p.stderr.total, p.hasStdin, p.uncounted = from[0], from[1], hasStdin, true
	}
	return p
}

// attachAgain waits for the next connection, and has the guest go on there with the process's output.
func (p *Process) attachAgain() error {
	l, err := p.sandbox.awaitLink(p.interrupted, p.link) // Only this goroutine changes the link.
	if err != nil {
		return err
	}
	p.mu.Lock()
	if err = context.Cause(p.interrupted); err == nil {
		err = p.open(l, guestproto.RequestAttach, &guestproto.Attach{ID: p.id, From: guestproto.Offsets{p.stdout.total, p.stderr.total}})
	}
	killed := p.killed
	p.mu.Unlock()
	if err != nil {
		return err
	}
	if killed {
		p.sendKill()
	}
	return l.mux.Flush()
}

// confirmOutput tells the guest, now and then, what Wait has passed on.
func (p *Process) confirmOutput() {
	if !p.resumable {
		return
	}
	safe := guestproto.Offsets{p.stdout.total, p.stderr.total}
	if p.HeldBack != nil {
		safe[0], safe[1] = safe[0]-p.HeldBack(p.stdout.name), safe[1]-p.HeldBack(p.stderr.name)
	}
	if safe[0]-p.taken[0]+safe[1]-p.taken[1] >= wire.Chunk {
		p.taken = safe
		_ = p.conn.SendMessage(guestproto.TypeTaken, &safe) // If the connection has ended, the next read says so.
	}
}

// Outlasts reports whether Leave would leave the process running.
func (p *Process) Outlasts() bool { return p.recorded && p.sandbox.kept }

// Leave interrupts Wait and Input with ErrLeft. The guest is told nothing, and holds all for the next daemon.
func (p *Process) Leave() {
	p.interrupt(ErrLeft)
	p.mu.Lock()
	for _, stream := range []*mux.Stream{p.stream, p.stdin} {
		if stream != nil {
			stream.Abandon(ErrLeft)
		}
	}
	p.mu.Unlock()
	p.release()
}

// Forget tells the guest that the result of a job's process is stored.
func (p *Process) Forget() {
	if p.recorded && p.stream != nil {
		p.sandbox.abandon(p.stream)
	}
}
