// Package network gives a job whose only interface is its loopback a way out,
// through the daemon. No program need know.
//
// Names are answered on 127.0.0.1:53, by the daemon. Each connect is trapped, and
// one that is for the outside is put to the daemon. If that agrees, the program's
// own socket is connected to one of ours, which is bridged to a stream of the
// tunnel. Nothing here decides what may be reached.
package network

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/tunnel"
	"github.com/agent-runner/agent-runner/internal/wire"
	"github.com/agent-runner/agent-runner/jail"
)

// What a job wrote just before its end may stall, and may take, this long to be
// sent. The daemon waits longer than that for a killed job's exit.
const lastWordsStall, lastWords = 2 * time.Second, 8 * time.Second

// A Network is a job's. It lasts as long as the agent.
type Network struct {
	tunnel *tunnel.Tunnel
	starts chan func()
	// handovers are connects that have been answered, and whose bridge has yet to start.
	handovers sync.RWMutex
	listener  *os.File // of trapped connects
	dns       socket
	services  map[guestproto.Purpose]socket
	ports     ports
}

// Open sets the sandbox up, and adds to env what leads programs to the Authority.
func Open(conn *wire.Conn, wanted *guestproto.Network, env map[string]string) (*Network, error) {
	n := &Network{tunnel: tunnel.Guest(conn, guestproto.TypeTunnel), starts: make(chan func()), services: map[guestproto.Purpose]socket{}}
	trapped := make(chan error)
	go func() {
		runtime.LockOSThread() // for good: a connect of this thread's own would wait for us
		var err error
		n.listener, err = jail.TrapConnects()
		trapped <- err
		for start := range n.starts {
			start()
		}
	}()
	return n, errors.Join(<-trapped, n.listenForNames(), trust(wanted.Authority, env), n.offer(wanted))
}

// Serve starts to answer the job. Until then no frame is sent.
func (n *Network) Serve() {
	go n.answerConnects()
	go n.answerNames()
	for purpose, listener := range n.services {
		go n.relay(purpose, listener)
	}
}

// Within calls start on the thread whose children have the network.
func (n *Network) Within(start func()) {
	done := make(chan struct{})
	n.starts <- func() {
		defer close(done)
		start()
	}
	<-done
}

// Receive takes a Tunnel frame.
func (n *Network) Receive(f wire.Frame) error { return n.tunnel.Receive(f) }

// Close is for when the job's processes are gone. No frame follows its return.
func (n *Network) Close() {
	n.handovers.Lock()
	defer n.handovers.Unlock()
	n.tunnel.Finish(lastWordsStall, lastWords)
}

func (n *Network) call(c *guestproto.Call) (*tunnel.Stream, guestproto.Reply, error) {
	stream, answer, err := n.tunnel.Open(wire.Encode(c))
	if err != nil {
		return nil, guestproto.Reply{}, err
	}
	reply, err := wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
	if err != nil {
		stream.Close()
	}
	return stream, reply, err
}

// ask is call for a stream that has no data.
func (n *Network) ask(c *guestproto.Call) (guestproto.Reply, error) {
	answer, err := n.tunnel.Ask(wire.Encode(c))
	if err != nil {
		return guestproto.Reply{}, err
	}
	return wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
}
