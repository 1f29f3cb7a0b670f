package network

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/tunnel"
)

const (
	// handshake bounds one on the loopback, which only the program itself can stall.
	handshake = 5 * time.Second
	// socketBuffer is small, so that a program that has finished its writes has little left to be sent.
	socketBuffer = 128 << 10
)

// answerConnects does nothing but take them: until then, a signal can interrupt one.
func (n *Network) answerConnects() {
	for {
		t, err := n.nextTrapped()
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINTR) { // a signal came first
			continue
		}
		if err != nil {
			n.listener.Close() // so that connects fail, and do not hang
			return
		}
		go n.sort(t)
	}
}

// sort leaves to the kernel what stays inside the sandbox.
func (n *Network) sort(t *trapped) {
	if to, isIP := t.destination(); isIP && (!to.isLocal() || !n.jobListens(to.port)) {
		if fd, err := t.socket(); err == nil && isFreshTCP(fd, to.family) {
			n.connect(t, fd, to)
			return
		} else if err == nil {
			unix.Close(fd)
		}
	}
	n.letThrough(t)
}

// connect answers a trapped call, and closes fd, which is a copy of its socket.
func (n *Network) connect(t *trapped, fd int, to destination) {
	flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0) // it is open
	stream, reply, err := n.call(&guestproto.Call{
		Purpose: guestproto.PurposeConnect, Address: string(to.address), Port: to.port, Blocking: flags&unix.O_NONBLOCK == 0,
	})
	if errors.Is(err, tunnel.ErrTooMany) {
		err = unix.ENOBUFS
	}
	if err != nil {
		unix.Close(fd)
		n.finish(t, err)
		return
	}
	n.handovers.RLock()
	defer n.handovers.RUnlock()
	var ours socket
	if err = unix.Errno(reply.Errno); reply.Errno == 0 && n.stillWaits(t) {
		ours, err = n.pairWith(fd, to)
	}
	unix.Close(fd)
	if ours.File != nil {
		stream.StartBridge(ours)
	} else {
		stream.Close()
	}
	n.finish(t, err)
}

// pairWith connects the program's socket to a new one of ours. The error is the
// connect's own, so with EINPROGRESS there is a socket too.
func (n *Network) pairWith(fd int, to destination) (socket, error) {
	v4, v6 := &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}, &unix.SockaddrInet6{Addr: [16]byte{15: 1}}
	family, at := unix.AF_INET, unix.Sockaddr(v4)
	if len(to.address) == 16 {
		family, at = unix.AF_INET6, v6
	}
	listener, port, done, err := n.ports.listen(family, at)
	if err != nil {
		return socket{}, err
	}
	defer done()
	if v4.Port, v6.Port = port, port; family != to.family {
		v6.Addr, at = [16]byte(append(mappedPrefix[:12:12], v4.Addr[:]...)), v6
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer) // neither can fail
	_ = control(listener.File, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer) })
	// The host's default may pace its packets, which on a loopback only costs timers. Every kernel has Reno.
	_ = control(listener.File, func(fd int) error { return unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
	outcome := unix.Connect(fd, at)
	if outcome != nil && !errors.Is(outcome, unix.EINPROGRESS) {
		return socket{}, outcome
	}
	_ = listener.SetDeadline(time.Now().Add(handshake)) // it is in the poller
	ours, err := listener.accept()
	if err != nil {
		return socket{}, err
	}
	return ours, outcome
}
