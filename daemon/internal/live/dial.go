package live

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/publish"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxConnections is how many connections to its ports a sandbox has at once. With two streams
// for each of sandbox.MaxLiveProcesses, that leaves a quarter of the guest's streams to other calls.
const maxConnections = mux.MaxOpened / 4

// CreatedAt tells the sandbox from an earlier one with its id.
func (b *Sandbox) CreatedAt() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.record.CreatedAt
}

// CheckPort returns an error unless a sandbox could have a server at the port.
func (b *Sandbox) CheckPort(port int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return publish.CheckPort(port, b.record.Isolation)
}

// A Conn is a connection to a port of a sandbox. It has no deadlines. The sandbox is not idle until Close.
type Conn struct {
	*mux.Stream
	// Awake ends when the sandbox is paused or stopped. The Conn must then be closed.
	Awake   context.Context //nolint:containedctx // It is the connection's life.
	port    int
	release func()
}

// Dial connects to a port of the sandbox's loopback. It wakes a sandbox that is paused, and does not start one that is stopped, which would have no server.
// The error is a conflict if no server answers.
func (b *Sandbox) Dial(ctx context.Context, port int) (*Conn, error) {
	if err := b.CheckPort(port); err != nil {
		return nil, err
	}
	m := b.running()
	if m == nil && b.info().State == rpc.SandboxPaused { // The helper was away at the adoption.
		if err := b.change(ctx, func() error { return b.takeOverUnlessRunning(ctx) }); err != nil {
			return nil, err
		}
		m = b.running()
	}
	if m == nil {
		return nil, fault.New(rpc.CodeConflict, "run its server again, which starts it", "the sandbox %s is stopped", b.ID)
	}
	if err := b.checkNotHeld(); err != nil {
		return nil, err
	}
	if !m.connections.TryAcquire(1) {
		return nil, fault.New(rpc.CodeQueueFull, "close some", "the ports of the sandbox %s have %d connections", b.ID, maxConnections)
	}
	use := b.use(m)
	release := sync.OnceFunc(func() {
		use.Release()
		m.connections.Release(1)
	})
	conn, err := &Conn{port: port, release: release}, sandbox.ErrDetached
	for errors.Is(err, sandbox.ErrDetached) {
		if conn.Awake, err = b.awaken(ctx, m); err == nil {
			conn.Stream, err = m.Dial(ctx, port)
		}
	}
	if err == nil {
		return conn, nil
	}
	release()
	if rpc.CodeOf(err) != "" {
		return nil, err
	}
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, fault.New(rpc.CodeConflict, "start the server, on 127.0.0.1, ::1 or all addresses", "nothing in the sandbox %s listens on port %d", b.ID, port)
	}
	return nil, fault.New(rpc.CodeConflict, "", "cannot connect to port %d of the sandbox %s: %v", port, b.ID, err)
}

// Close may be called more than once. It never fails.
func (c *Conn) Close() error {
	c.Stream.Close()
	c.release()
	return nil
}

// LocalAddr implements net.Conn. The guest agent chooses the port, and does not tell it.
func (*Conn) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }

// RemoteAddr implements net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: c.port} }

// SetDeadline implements net.Conn, and always fails.
func (*Conn) SetDeadline(time.Time) error { return os.ErrNoDeadline }

// SetReadDeadline implements net.Conn, and always fails.
func (*Conn) SetReadDeadline(time.Time) error { return os.ErrNoDeadline }

// SetWriteDeadline implements net.Conn, and always fails.
func (*Conn) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }
