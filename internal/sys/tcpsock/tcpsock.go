// Package tcpsock tells which user of this host has made a TCP connection to the loopback.
package tcpsock

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Listen returns a listener on whose connections PeerUID works.
func Listen(ctx context.Context, address string) (*net.TCPListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // sock_diag reports multipath sockets differently.
	listener, err := config.Listen(ctx, "tcp", address)
	tcp, _ := listener.(*net.TCPListener)
	return tcp, err
}

// relayedTOS marks a socket that a runner has opened for a job. It is a code point that RFC 2474 leaves to local use.
// Unlike a firewall mark it takes no privilege, and unlike a list of sockets it shows to other runners too.
const relayedTOS = 0b100111 << 2

// ErrRelayed reports a connection that has a runner's uid, but comes from a job.
var ErrRelayed = errors.New("the connection comes from a sandbox")

// MarkRelayed is the Control function of a net.Dialer that connects for a job. PeerUID refuses such connections.
func MarkRelayed(_, address string, socket syscall.RawConn) (err error) {
	to, _ := netip.ParseAddrPort(address) // An address that does not parse is marked.
	if to.Addr().IsGlobalUnicast() {
		return nil
	}
	if failure := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, relayedTOS) }); failure != nil {
		return failure
	}
	return err
}

// PeerUID asks the kernel who owns the other end of a loopback connection.
func PeerUID(conn net.Conn) (int, error) {
	client, okClient := conn.RemoteAddr().(*net.TCPAddr)
	server, okServer := conn.LocalAddr().(*net.TCPAddr)
	if !okClient || !okServer {
		return 0, errors.New("not a TCP connection")
	}
	peer, err := findSocket(client.AddrPort(), server.AddrPort())
	switch {
	case err != nil:
		return 0, err
	case peer.tos == relayedTOS:
		return 0, ErrRelayed
	}
	return peer.uid, nil
}
