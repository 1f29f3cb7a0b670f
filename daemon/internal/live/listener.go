package live

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/tcpsock"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// acceptPause is how long a listener waits when the process is out of descriptors or memory.
	acceptPause = 100 * time.Millisecond
	// auditInterval is the least time between two audit entries about strangers at one port, so that a flood pushes out no others.
	auditInterval = time.Minute
)

// A listener is the host's end of a published port. It stays bound while its sandbox is stopped, so that nobody else takes the address.
type listener struct {
	rpc.PublishedPort
	sandbox *Sandbox
	socket  *net.TCPListener
	held    *auth.Hold
	cancel  context.CancelFunc
	audited time.Time
}

// listen starts to serve a port at an address of the loopback.
func (b *Sandbox) listen(ctx context.Context, port int, at netip.AddrPort) (*listener, error) {
	held, err := b.holdDescriptor()
	if err != nil {
		return nil, err
	}
	socket, err := tcpsock.Listen(context.WithoutCancel(ctx), at.String())
	if err != nil {
		held.Release()
		return nil, err
	}
	open, cancel := context.WithCancel(b.owned)
	l := &listener{PublishedPort: rpc.PublishedPort{Port: port, Address: socket.Addr().String()}, sandbox: b, socket: socket, held: held, cancel: cancel}
	go l.serve(open)
	return l, nil
}

// holdDescriptor counts a listener or a connection against the sandbox's owner.
func (b *Sandbox) holdDescriptor() (*auth.Hold, error) {
	held := b.service.Allowance.Hold(auth.Caller{Name: b.owner})
	if refusal := held.Take(1); refusal != nil {
		return nil, refusal
	}
	return held, nil
}

// isAt reports whether the listener has an address, in which a port of zero stands for any.
func (l *listener) isAt(at netip.AddrPort) bool {
	own := netip.MustParseAddrPort(l.Address)
	return own.Addr() == at.Addr() && (at.Port() == 0 || at.Port() == own.Port())
}

// close frees the address, and cuts the connections.
func (l *listener) close() {
	l.socket.Close()
	l.cancel()
	l.held.Release()
}

func (l *listener) serve(open context.Context) {
	for {
		conn, err := l.socket.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			l.sandbox.service.Log.Warn("cannot accept a connection", "address", l.Address, "cause", err)
			time.Sleep(acceptPause)
		case l.isOwners(conn):
			go l.forward(open, client{conn})
		default:
			client{conn}.Abort()
		}
	}
}

// isOwners reports whether the sandbox's owner has made a connection.
func (l *listener) isOwners(conn net.Conn) bool {
	b := l.sandbox
	uid, err := tcpsock.PeerUID(conn)
	entry := rpc.AuditEntry{Action: "sandbox.connect", Outcome: rpc.OutcomeDeny, Code: rpc.CodeUnauthorized, Sandbox: b.ID, Subject: strconv.Itoa(l.Port)}
	switch {
	case err == nil && store.CallerForUID(uid) == b.owner:
		return true
	case err == nil:
		entry.Caller, entry.Message = strconv.Itoa(uid), fmt.Sprintf("%s serves only uid %s", l.Address, b.owner)
	case errors.Is(err, tcpsock.ErrRelayed):
		entry.Message = fmt.Sprintf("%s serves only uid %s: %v", l.Address, b.owner, err)
	default: // The client has gone already.
		return false
	}
	if time.Since(l.audited) >= auditInterval {
		l.audited, entry.Address = time.Now(), conn.RemoteAddr().String()
		b.service.Audit.Record(entry)
	}
	return false
}

// forward serves a connection until it ends, the port is withdrawn, or the sandbox stops.
func (l *listener) forward(open context.Context, c client) {
	held, err := l.sandbox.holdDescriptor()
	if err != nil {
		c.Abort()
		return
	}
	defer held.Release()
	server, err := l.sandbox.Dial(open, l.Port)
	if err != nil {
		c.Abort()
		return
	}
	defer server.Close()
	cut := func() { // The bridge may be waiting for either end.
		c.Abort()
		server.Close()
	}
	defer context.AfterFunc(open, cut)()
	defer context.AfterFunc(server.running, cut)()
	server.Bridge(c)
}

// A client is a connection to a published port, as a mux.Socket.
type client struct{ *net.TCPConn }

// Abort resets the connection.
func (c client) Abort() {
	_ = c.SetLinger(0) // It may be closed already.
	c.Close()
}
