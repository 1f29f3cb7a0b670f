package guestagent

import (
	"errors"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// serveEach serves the first connection and, in a jail with a relay, each that comes after it.
// A one-shot job's sandbox ends with the connection that has set it up, and a live one with the relay.
func (a *agent) serveEach(socket *os.File) error {
	if a.jail.Plan.RelayFD == 0 {
		_, err := a.serve()
		return err
	}
	relay, err := wire.Inherit(a.jail.Plan.RelayFD)
	if err != nil {
		return err
	}
	sockets := make(chan *os.File)
	go receiveSockets(relay, socket, sockets)
	for {
		hungUp, err := a.serve()
		if !hungUp || a.isSetUp && a.processes.live == nil {
			return err
		}
		socket.Close()
		socket = <-sockets
		if socket == nil || a.unguarded.Load() {
			return io.EOF
		}
		a.conn.Store(wire.NewConn(socket))
		_ = a.greet() // If that daemon is gone too, serve notices.
	}
}

// receiveSockets closes each connection when the next comes, since a guest that is restored may not yet know that it has lost one.
func receiveSockets(relay, current *os.File, sockets chan<- *os.File) {
	defer close(sockets)
	for {
		next, err := wire.ReceiveSocket(relay)
		current.Close()
		if err != nil {
			return
		}
		current = next
		sockets <- next
	}
}

// An adoption is what adopt was given.
type adoption struct {
	env   map[string]string
	setup guestproto.Setup
}

func (a *agent) takeOver(s *mux.Stream, wanted guestproto.TakeOver) error {
	t := a.processes
	if t.live == nil {
		return errors.New("only a live sandbox is taken over")
	}
	if a.network != nil {
		a.network.Use(s.Mux())
	}
	if before := &a.adopted; before.setup.Network.Authority == "" && wanted.Authority != "" {
		a.kept.remove()
		before.setup.Network.Authority, a.jail.Env = wanted.Authority, maps.Clone(before.env)
		a.kept = adopt(a.jail, &before.setup)
	}
	t.mu.Lock()
	all := slices.Collect(maps.Values(t.byID))
	t.mu.Unlock()
	for _, p := range all {
		if slices.Contains(wanted.Keep, p.start.ID) || p.transcript != nil && !p.transcript.release() {
			continue
		}
		if !wanted.Copy || p.start.Files {
			p.killIfRunning()
		}
	}
	return confirm(s)
}
