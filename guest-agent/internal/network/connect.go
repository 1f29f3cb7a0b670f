package network

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// handshake bounds a handshake on the loopback, which ends at once unless the program has given up.
	handshake = 5 * time.Second
	// socketBuffer is small, so that a program that has finished its writes has little left to be sent.
	socketBuffer = 128 << 10
	// maxPending bounds the SYNs that are being answered. Any other is answered when the program's kernel repeats it.
	maxPending = 4 * guestproto.MaxConnections
)

// watch acts on what a tap sees, until its deadline has passed.
func (n *Network) watch(t *tap) {
	take := func(fd int) error {
		segments, err := t.receive(fd)
		n.handleSegments(t, segments)
		return err
	}
	persist(func() error { return sys.Await(t, take) })
	for sys.Control(t, take) == nil { //nolint:revive // take does the work: the report lacks the job's last refusals
	}
}

// handleSegments starts to answer the SYNs that the kernel leaves unanswered, and notes what the kernel has answered itself.
func (n *Network) handleSegments(t *tap, segments []segment) {
	var fresh []segment
	host := n.hostPorts.Load()
	for _, s := range segments {
		switch inside := s.from.isLoopback() && s.to.isLoopback(); {
		case s.flags == flagSYN && (!s.to.isLoopback() || host.has(s.to.port)):
			if n.pending.add(s) {
				fresh = append(fresh, s)
			}
		case !inside:
		case s.flags == flagSYN|flagACK && host.has(s.from.port):
			n.pending.remove(segment{from: s.to, to: s.from, sequence: s.acknowledgment - 1, flags: flagSYN})
		case host.has(s.to.port): // the program's answer to a SYN of ours
		case s.flags == flagSYN|flagACK:
			n.noteListener(s.from.port)
		case s.flags == flagRST|flagACK && s.sequence == 0:
			n.noteNoListener(s.from)
		}
	}
	for _, syn := range fresh {
		if n.pending.has(syn) {
			go n.connect(t, syn)
		}
	}
}

// connect answers a SYN as the daemon decides. If the agent itself fails, the SYN stays unanswered, and comes again.
func (n *Network) connect(t *tap, syn segment) {
	defer n.pending.remove(syn)
	ours, taken, err := bindAs(syn.to)
	if err != nil {
		return
	}
	if taken && syn.to.isLoopback() && (jobListens(syn.to.port) || !n.pending.has(syn)) {
		ours.Close()
		return
	}
	c, err := n.connections.open(n.mux.Load(), &guestproto.Call{Purpose: guestproto.PurposeConnect, Address: syn.to.address, Port: syn.to.port})
	if err != nil {
		if errors.Is(err, guestproto.ErrTooManyConnections) {
			n.reportRefusal(syn.to)
		}
		ours.Close()
		if !errors.Is(err, mux.ErrClosed) { // Otherwise the SYN comes again, for the next daemon.
			t.refuse(syn)
		}
		return
	}
	n.handovers.RLock()
	defer n.handovers.RUnlock()
	if err := ours.connect(syn.from); err != nil {
		n.connections.close(c)
		ours.Close()
		return
	}
	n.connections.bridge(c, ours)
}

// bindAs returns a socket that has a server's address. taken reports that a socket of the job's has that port too.
func bindAs(server endpoint) (s socket, taken bool, err error) {
	s, err = foreignSocket(server.family(), unix.SOCK_STREAM, func(fd int) error {
		// None of these options can be refused.
		share := func() { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		// The host's default may pace its packets, which on a loopback only costs timers. Every kernel has Reno.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		if !server.isLoopback() {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, outsideSegment)
		}
		share()
		err := unix.Bind(fd, server.sockaddr())
		if taken = errors.Is(err, unix.EADDRINUSE); !taken {
			return err
		}
		defer share() // the end of repair mode undoes it
		// In repair mode a socket can bind any port.
		return errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON),
			unix.Bind(fd, server.sockaddr()), unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF))
	})
	return s, taken, err
}

// DialLoopback connects to a TCP port of the sandbox's loopback, by IPv4 or else IPv6. It returns nil if nothing listens there.
func DialLoopback(port int) mux.Socket {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		s, err := newSocket(family, unix.SOCK_STREAM, 0, func(fd int) error {
			// The mark keeps the SYN from being routed to the host's port. An agent that may not set it has no such route.
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, ourMark)
			return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		})
		if err == nil && s.connect(endpoint{loopbackOf(family), port}) == nil {
			return s
		}
		s.Close()
	}
	return nil
}

// connect completes a handshake with a listener, or with a socket that is itself connecting to this one.
// The latter is TCP's simultaneous open.
func (s socket) connect(program endpoint) error {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	_ = s.SetWriteDeadline(time.Now().Add(handshake)) // The socket is in the poller, so it takes a deadline.
	waiting := raw.Write(func(fd uintptr) bool {
		if err = unix.Connect(int(fd), program.sockaddr()); errors.Is(err, unix.EINPROGRESS) {
			err = unix.Connect(int(fd), program.sockaddr()) // as a rule, the handshake is over by now
		}
		return !errors.Is(err, unix.EALREADY)
	})
	return errors.Join(waiting, err, s.SetWriteDeadline(time.Time{}))
}

// pending holds the SYNs that are being answered. A SYN that is sent again equals the first.
type pending struct {
	mu   sync.Mutex
	syns map[segment]bool
}

// add reports whether the SYN is new, and there was room for it.
func (p *pending) add(syn segment) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.syns[syn] || len(p.syns) == maxPending {
		return false
	}
	p.syns[syn] = true
	return true
}

func (p *pending) has(syn segment) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.syns[syn]
}

func (p *pending) remove(syn segment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.syns, syn)
}
