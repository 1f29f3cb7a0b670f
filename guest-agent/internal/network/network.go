// Package network gives a job whose only interface is its loopback a way out,
// through the daemon. No program need know.
//
// Names are answered on 127.0.0.1:53, by the daemon. TCP for the outside is routed
// to the loopback, where the kernel cannot answer it. The agent sees each SYN on a
// raw socket, and puts it to the daemon. If that agrees, a socket with the server's
// address completes the handshake, and is bridged to a stream to the daemon.
// Nothing here decides what may be reached.
//
// No system call of the job's is intercepted. A signal can interrupt a call that waits
// for a seccomp listener, and a connect then fails with EINTR without having begun.
package network

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Network is a sandbox's way out. It lasts as long as the agent.
type Network struct {
	mux         atomic.Pointer[mux.Mux]
	connections connections
	taps        []*tap
	flushing    sync.Mutex // held while the taps' watchers are replaced
	watching    sync.WaitGroup
	hostPorts   atomic.Pointer[hostPorts]
	pending     pending
	reports     reports
	// handovers are connections whose handshake has begun, and whose bridge has yet to start.
	handovers sync.RWMutex
	dns       socket
	services  map[guestproto.Purpose]socket
}

// Open sets the sandbox up, and starts to answer its processes.
func Open(daemon *mux.Mux, wanted *guestproto.Network) (*Network, error) {
	n := &Network{
		services: map[guestproto.Purpose]socket{},
		pending:  pending{syns: map[segment]bool{}}, reports: reports{ports: map[int]portState{}},
	}
	n.Use(daemon)
	n.hostPorts.Store(&hostPorts{})
	if err := n.listenForNames(); err != nil { // This comes first, since a process may have taken the port.
		return nil, err
	}
	if err := n.divert(); err != nil {
		n.dns.Close()
		return nil, fmt.Errorf("route the job's connections: %w", err)
	}
	if err := errors.Join(n.SetHostPorts(wanted.HostPorts), n.offer(wanted)); err != nil {
		n.dns.Close()
		return nil, err
	}
	n.watchTaps()
	go n.answerNames()
	for purpose, listener := range n.services {
		go n.relay(purpose, listener)
	}
	return n, nil
}

// Use has later connections go by a new connection to the daemon.
func (n *Network) Use(daemon *mux.Mux) { n.mux.Store(daemon) }

// divert leads the job's SYNs to the taps. Where the kernel lacks what IPv6 needs, only IPv4 leaves.
func (n *Network) divert() error {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		if family == unix.AF_INET6 && !hasIPv6() {
			continue
		}
		if err := addSecondAddress(family); err != nil {
			return err
		}
		supported, err := route(family)
		switch {
		case err != nil:
			return err
		case !supported && family == unix.AF_INET:
			return errors.New("the kernel was built without CONFIG_IP_MULTIPLE_TABLES")
		case !supported:
			continue
		}
		if err := reflectMarks(family); err != nil {
			return err
		}
		t, err := openTap(family)
		if err != nil {
			return err
		}
		n.taps = append(n.taps, t)
	}
	return tune()
}

// SetHostPorts replaces the ports of the loopback that lead to the host's. Only one call may be under way.
func (n *Network) SetHostPorts(ports []int) error {
	wanted := newHostPorts(ports)
	old := n.hostPorts.Swap(&wanted)
	for _, t := range n.taps {
		if err := reroute(t.family, *old, wanted); err != nil {
			return fmt.Errorf("route the host's ports: %w", err)
		}
	}
	return reserve(wanted.named)
}

// hasIPv6 reports whether the loopback has the address ::1.
func hasIPv6() bool {
	s, err := bind(unix.AF_INET6, unix.SOCK_DGRAM, endpoint{address: loopbackOf(unix.AF_INET6)}.sockaddr())
	s.Close()
	return err == nil
}

func (n *Network) watchTaps() {
	for _, t := range n.taps {
		_ = t.SetReadDeadline(time.Time{}) // It is in the poller.
		n.watching.Go(func() { n.watch(t) })
	}
}

// Flush tells the daemon what the sandbox's processes, which must all be gone, did last:
// the connections that they were refused, and the bytes that they wrote.
func (n *Network) Flush() {
	n.flushing.Lock()
	defer n.flushing.Unlock()
	for _, t := range n.taps {
		_ = t.SetReadDeadline(time.Now()) // It is in the poller.
	}
	n.watching.Wait()
	defer n.watchTaps()
	n.handovers.Lock()
	defer n.handovers.Unlock()
	n.connections.awaitUploads()
}

// ask makes a call that needs only its reply. It does not count as a connection, so callers must make only a few at once.
func (n *Network) ask(call *guestproto.Call) (guestproto.Reply, error) {
	stream, answer, err := n.mux.Load().Call(wire.Encode(call))
	if err != nil {
		return guestproto.Reply{}, err
	}
	stream.Close()
	return wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
}

const (
	dnsPort  = 53
	maxQuery = 1232
	// maxLookups is how many queries are under way at once. Others wait in the socket.
	maxLookups = 32
)

func (n *Network) listenForNames() (err error) {
	if n.dns, err = bind(unix.AF_INET, unix.SOCK_DGRAM, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: dnsPort}); err != nil {
		return fmt.Errorf("listen for DNS: %w", err)
	}
	return nil
}

// answerNames passes DNS queries to the daemon, unread.
func (n *Network) answerNames() {
	buffer, slots := make([]byte, maxQuery), make(chan struct{}, maxLookups)
	persist(func() error {
		var size int
		var from unix.Sockaddr
		if err := sys.Await(n.dns, func(fd int) (err error) {
			size, from, err = unix.Recvfrom(fd, buffer, 0)
			return err
		}); err != nil {
			return err
		}
		query := &guestproto.Call{Purpose: guestproto.PurposeLookup, Query: string(buffer[:size])}
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			if reply, err := n.ask(query); err == nil && reply.Response != "" { // Without an answer, the program asks again.
				_ = sys.Control(n.dns, func(fd int) error { return unix.Sendto(fd, []byte(reply.Response), 0, from) })
			}
		}()
		return nil
	})
}

// offer makes the Unix sockets that lead to the daemon.
func (n *Network) offer(wanted *guestproto.Network) (err error) {
	if wanted.KnownHosts != "" {
		err = errors.Join(n.listenFor(guestproto.PurposeSSHAgent, guestproto.SSHAgentPath), os.WriteFile(guestproto.KnownHostsPath, []byte(wanted.KnownHosts), 0o444))
	}
	if wanted.Runner {
		err = errors.Join(err, n.listenFor(guestproto.PurposeRunner, guestproto.RunnerPath))
	}
	return err
}

func (n *Network) listenFor(purpose guestproto.Purpose, path string) (err error) {
	if err = os.MkdirAll(guestproto.NetworkDir, 0o755); err == nil {
		n.services[purpose], err = bind(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: path})
	}
	if err != nil {
		return fmt.Errorf("listen at %s: %w", path, err)
	}
	return nil
}

// relay bridges each client of a Unix socket to the daemon.
func (n *Network) relay(purpose guestproto.Purpose, listener socket) {
	persist(func() error {
		client, err := listener.accept()
		if err != nil {
			return err
		}
		if c, err := n.connections.open(n.mux.Load(), &guestproto.Call{Purpose: purpose}); err == nil {
			n.connections.bridge(c, client)
		} else {
			client.Close()
		}
		return nil
	})
}
