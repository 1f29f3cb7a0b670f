package network

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/tunnel"
)

// handshake bounds one on the loopback, which only the program itself can stall.
const handshake = 5 * time.Second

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
		to, isIP := t.destination()
		if !isIP || to.isLocal() && n.ports[to.port] == portOwn {
			n.letThrough(t)
			continue
		}
		fd, err := t.socket()
		if err == nil && isFreshTCP(fd, to.family) && (!to.isLocal() || !n.jobListens(to.port)) {
			go n.connect(t, fd, to)
			continue
		}
		if err == nil {
			unix.Close(fd)
		}
		n.letThrough(t)
	}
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
		ours, err = pairWith(fd, to)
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
func pairWith(fd int, to destination) (socket, error) {
	family, at := unix.AF_INET, unix.Sockaddr(&unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	if len(to.address) == 16 {
		family, at = unix.AF_INET6, &unix.SockaddrInet6{Addr: [16]byte{15: 1}}
	}
	listener, err := bind(family, unix.SOCK_STREAM, at)
	if err != nil {
		return socket{}, err
	}
	defer listener.Close()
	if err := control(listener.File, func(fd int) (err error) {
		at, err = unix.Getsockname(fd)
		return err
	}); err != nil {
		return socket{}, err
	}
	if v4, ok := at.(*unix.SockaddrInet4); ok && to.family == unix.AF_INET6 {
		at = &unix.SockaddrInet6{Addr: [16]byte(append(mappedPrefix[:12:12], v4.Addr[:]...)), Port: v4.Port}
	}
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
