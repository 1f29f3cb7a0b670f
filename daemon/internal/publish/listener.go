// Package publish makes a port of a sandbox's loopback appear on the host's, for one uid alone.
package publish

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/sys/tcpsock"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// acceptPause is how long a listener waits when the process is out of descriptors or memory.
	acceptPause = 100 * time.Millisecond
	// auditInterval is the least time between two audit entries about strangers at one port, so that a flood pushes out no others.
	auditInterval = time.Minute
)

// A Target is a sandbox whose ports are published.
type Target struct {
	Owner store.Caller
	// Job or Sandbox names it in the audit log.
	Job     rpc.JobID
	Sandbox rpc.SandboxID
	// Dial connects to one of its ports.
	Dial func(ctx context.Context, port int) (Server, error)

	Allowance *auth.Allowance
	Audit     *audit.Service
	Log       *slog.Logger
}

// A Server is a connection to a port of a sandbox.
type Server struct {
	*mux.Stream
	// Running ends when the sandbox is paused or stopped.
	Running context.Context //nolint:containedctx // It is the sandbox's life.
	// Release closes the stream, and may be called more than once.
	Release func()
}

// A Listener is the host's end of a published port. It stays bound while its sandbox is stopped, so that nobody else takes the address.
type Listener struct {
	rpc.PublishedPort
	target  Target
	socket  *net.TCPListener
	held    *auth.Hold
	cancel  context.CancelFunc
	audited time.Time
}

// Listen starts to serve a port at an address of the loopback. The end of life cuts the connections.
func (t Target) Listen(life context.Context, port int, at netip.AddrPort) (*Listener, error) {
	held, err := t.holdDescriptor()
	if err != nil {
		return nil, err
	}
	socket, err := tcpsock.Listen(context.WithoutCancel(life), at.String())
	if err != nil {
		held.Release()
		return nil, explainListen(err, at)
	}
	open, cancel := context.WithCancel(life)
	l := &Listener{PublishedPort: rpc.PublishedPort{Port: port, Address: socket.Addr().String()}, target: t, socket: socket, held: held, cancel: cancel}
	go l.serve(open)
	return l, nil
}

// holdDescriptor counts a listener or a connection against the sandbox's owner.
func (t *Target) holdDescriptor() (*auth.Hold, error) {
	held := t.Allowance.Hold(auth.Caller{Name: t.Owner})
	if refusal := held.Take(1); refusal != nil {
		return nil, refusal
	}
	return held, nil
}

// IsAt reports whether the listener has an address, in which a port of zero stands for any.
func (l *Listener) IsAt(at netip.AddrPort) bool {
	own := netip.MustParseAddrPort(l.Address)
	return own.Addr() == at.Addr() && (at.Port() == 0 || at.Port() == own.Port())
}

// Close frees the address, and cuts the connections.
func (l *Listener) Close() {
	l.socket.Close()
	l.cancel()
	l.held.Release()
}

func (l *Listener) serve(open context.Context) {
	for {
		conn, err := l.socket.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			l.target.Log.Warn("cannot accept a connection", "address", l.Address, "cause", err)
			time.Sleep(acceptPause)
		case l.isOwners(conn):
			go l.forward(open, client{conn})
		default:
			client{conn}.Abort()
		}
	}
}

// isOwners reports whether the sandbox's owner has made a connection.
func (l *Listener) isOwners(conn net.Conn) bool {
	t := &l.target
	uid, err := tcpsock.PeerUID(conn)
	entry := rpc.AuditEntry{Action: "sandbox.connect", Outcome: rpc.OutcomeDeny, Code: rpc.CodeUnauthorized, JobID: t.Job, Sandbox: t.Sandbox, Subject: strconv.Itoa(l.Port)}
	switch {
	case err == nil && store.CallerForUID(uid) == t.Owner:
		return true
	case err == nil:
		entry.Caller, entry.Message = strconv.Itoa(uid), fmt.Sprintf("%s serves only uid %s", l.Address, t.Owner)
	case errors.Is(err, tcpsock.ErrRelayed):
		entry.Message = fmt.Sprintf("%s serves only uid %s: %v", l.Address, t.Owner, err)
	default: // The client has gone already.
		return false
	}
	if time.Since(l.audited) >= auditInterval {
		l.audited, entry.Address = time.Now(), conn.RemoteAddr().String()
		t.Audit.Record(entry)
	}
	return false
}

// forward serves a connection until it ends, the port is withdrawn, or the sandbox stops.
func (l *Listener) forward(open context.Context, c client) {
	held, err := l.target.holdDescriptor()
	if err != nil {
		c.Abort()
		return
	}
	defer held.Release()
	server, err := l.target.Dial(open, l.Port)
	if err != nil {
		c.Abort()
		return
	}
	defer server.Release()
	cut := func() { // The bridge may be waiting for either end.
		c.Abort()
		server.Release()
	}
	defer context.AfterFunc(open, cut)()
	defer context.AfterFunc(server.Running, cut)()
	server.Bridge(c)
}

// A client is a connection to a published port, as a mux.Socket.
type client struct{ *net.TCPConn }

// Abort resets the connection.
func (c client) Abort() {
	_ = c.SetLinger(0) // It may be closed already.
	c.Close()
}
