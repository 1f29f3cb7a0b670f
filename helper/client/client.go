// Package client is the daemon's end of the helper's socket.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
)

const (
	dialTimeout = 5 * time.Second
	callTimeout = 30 * time.Second
	// longTimeout allows for a helper that is restarting, or deleting millions of files.
	longTimeout = 10 * time.Minute
)

// maxIdle bounds the connections that wait for their next lease.
const maxIdle = 8

// A Client talks to the helper at a socket. The helper may restart at any time.
type Client struct {
	Socket string

	mu   sync.Mutex
	idle []*lease
}

// Profiles describes the operator's profiles.
func (c *Client) Profiles(ctx context.Context) (map[string]helperproto.Profile, error) {
	answer, err := c.do(ctx, helperproto.Request{Op: helperproto.OpProfiles})
	return answer.Profiles, err
}

// Load returns what all sandboxes and volumes take of the host.
func (c *Client) Load(ctx context.Context) (helperproto.Load, error) {
	answer, err := c.do(ctx, helperproto.Request{Op: helperproto.OpLoad})
	return answer.Load, err
}

// do makes a request that leaves its connection idle.
func (c *Client) do(ctx context.Context, r helperproto.Request) (helperproto.Reply, error) {
	l, answer, _, err := c.open(ctx, r, nil)
	if err == nil {
		c.keep(l)
	}
	return answer, err
}

// finish makes the request that ends a lease. If that fails, closing the connection ends the lease.
func (c *Client) finish(l *lease, op helperproto.Op, timeout time.Duration) error {
	l.unwatch()
	if _, _, err := l.call(helperproto.Request{Op: op}, nil, timeout); err != nil {
		l.conn.Close()
		return err
	}
	c.keep(l)
	return nil
}

// Read returns a connection to a reader of the directory at path, which has the
// rights of the caller on an accepted connection. It speaks fstree.Serve's protocol.
func (c *Client) Read(ctx context.Context, caller syscall.Conn, path string) (io.ReadWriteCloser, error) {
	l, _, socket, err := c.open(ctx, helperproto.Request{Op: helperproto.OpRead, Path: path}, caller)
	if err != nil {
		return nil, err
	}
	return leased{socket, l.conn}, nil
}

// OpenMounts has the helper open sources with the rights of the caller on an accepted connection.
func (c *Client) OpenMounts(ctx context.Context, caller syscall.Conn, sources []helperproto.Source) (*helperproto.Mounts, error) {
	if caller == nil {
		return nil, errors.New("the caller is not connected")
	}
	l, answer, _, err := c.open(ctx, helperproto.Request{Op: helperproto.OpMounts, Sources: sources}, caller)
	if err != nil {
		return nil, err
	}
	return &helperproto.Mounts{Opened: answer.Opened, Lost: func() bool { return unixsock.Gone(l.conn) }, Release: func() { l.conn.Close() }}, nil
}

// A leased socket ends its lease when it is closed.
type leased struct {
	io.ReadWriteCloser
	lease io.Closer
}

func (l leased) Close() error { return errors.Join(l.ReadWriteCloser.Close(), l.lease.Close()) }

// open starts a lease, and returns the socket that comes with the reply. A helper that drains
// or dies may close the connection just then. All that it had begun ends with the connection, so open tries again.
func (c *Client) open(ctx context.Context, r helperproto.Request, attached syscall.Conn) (l *lease, answer helperproto.Reply, socket *os.File, err error) {
	const attempts = 3
	var lost error
	for range attempts {
		if l = c.reuse(); l == nil {
			if l, err = c.connect(ctx, r.Op != helperproto.OpRetire); err != nil {
				return nil, helperproto.Reply{}, nil, cmp.Or(lost, err)
			}
		}
		if answer, socket, err = l.begin(ctx, r, attached); !errors.Is(err, ErrLost) || errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		lost = err
	}
	return l, answer, socket, err
}

// connect dials the helper. If it is patient, it waits a little for one that is being started, or restarted, by hand.
func (c *Client) connect(ctx context.Context, patient bool) (_ *lease, err error) {
	var conn *net.UnixConn
	for deadline := time.Now().Add(dialTimeout); ; time.Sleep(dialTimeout / 100) {
		conn, err = new(net.Dialer).DialUnix(ctx, "unixpacket", nil, &net.UnixAddr{Name: c.Socket, Net: "unixpacket"})
		absent := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EAGAIN)
		if !absent || !patient || ctx.Err() != nil || time.Now().After(deadline) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot reach the helper: %w", err)
	}
	if peer, err := unixsock.Peer(conn); err != nil || peer.Uid != 0 {
		conn.Close()
		return nil, fmt.Errorf("what listens on %s is not root", c.Socket)
	}
	return &lease{conn: conn}, nil
}

func (c *Client) keep(l *lease) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.idle) < maxIdle {
		c.idle = append(c.idle, l)
	} else {
		l.conn.Close()
	}
}

func (c *Client) reuse() (l *lease) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.idle) > 0 {
		last := len(c.idle) - 1
		l, c.idle = c.idle[last], c.idle[:last]
		if !unixsock.Gone(l.conn) {
			return l
		}
		l.conn.Close()
	}
	return nil
}

// Close ends the connections that hold nothing.
func (c *Client) Close() {
	for l := c.reuse(); l != nil; l = c.reuse() {
		l.conn.Close()
	}
}

// begin makes a lease's first call, and after an error closes its connection.
func (l *lease) begin(ctx context.Context, r helperproto.Request, attached syscall.Conn) (helperproto.Reply, *os.File, error) {
	conn := l.conn
	keep := context.AfterFunc(ctx, func() { conn.Close() })
	answer, socket, err := l.call(r, attached, longTimeout)
	if !keep() {
		socket.Close()
		err = context.Cause(ctx)
	} else if err == nil && socket == nil && r.Op.ReturnsDescriptor() {
		err = errors.New("the helper sent no socket")
	}
	if err != nil {
		conn.Close()
	}
	return answer, socket, err
}

// ErrLost is in the error of a call whose helper has gone.
var ErrLost = errors.New("lost the helper")

// A lease is one connection to the helper.
type lease struct {
	mu   sync.Mutex
	conn *net.UnixConn
	// watched is a second descriptor of conn, on which a goroutine waits for the helper to hang up.
	watched atomic.Pointer[os.File]
	// farewell is set once a call has got the helper's last message in place of its reply.
	farewell helperproto.Farewell
}

// watch calls lost if the helper hangs up before unwatch.
func (l *lease) watch(lost func(helperproto.Farewell)) error {
	watched, err := l.conn.File()
	if err != nil {
		return err
	}
	l.watched.Store(watched)
	go func() {
		raw, err := watched.SyscallConn()
		if err == nil && raw.Read(func(fd uintptr) bool { return hasFinished(int(fd)) }) == nil {
			lost(l.lastWord())
		}
	}()
	return nil
}

// hasFinished reports whether the helper has said all that it will.
func hasFinished(fd int) bool {
	events, err := sys.Ready(fd, unix.POLLRDHUP)
	return err != nil || events != 0
}

// lastWord returns the farewell of a helper that has hung up.
func (l *lease) lastWord() helperproto.Farewell {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.conn.SetDeadline(time.Time{}) // If the connection is closed, the read says so.
	last, _, _ := helperproto.Receive[helperproto.Reply](l.conn)
	return cmp.Or(l.farewell, last.Farewell)
}

func (l *lease) unwatch() { l.watched.Swap(nil).Close() }

func (l *lease) call(r helperproto.Request, attached syscall.Conn, timeout time.Duration) (helperproto.Reply, *os.File, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.Version = helperproto.Version
	sendErr := errors.Join(l.conn.SetDeadline(time.Now().Add(timeout)), helperproto.Send(l.conn, r, attached))
	if sendErr != nil && !errors.Is(sendErr, unix.EPIPE) { // a helper that refuses us says why first
		return helperproto.Reply{}, nil, fmt.Errorf("%w: %w", ErrLost, sendErr)
	}
	answer, socket, err := helperproto.Receive[helperproto.Reply](l.conn)
	if err != nil {
		return helperproto.Reply{}, nil, fmt.Errorf("%w: %w", ErrLost, err)
	}
	if answer.Farewell != "" {
		l.farewell = answer.Farewell
		return helperproto.Reply{}, nil, fmt.Errorf("%w: it is stopping", ErrLost)
	}
	if answer.Error != "" {
		socket.Close()
		if answer.Problem != nil {
			return helperproto.Reply{}, nil, answer.Problem
		}
		return helperproto.Reply{}, nil, errors.New("the helper: " + answer.Error)
	}
	return answer, socket, nil
}

// A Layer is a directory that the helper makes for the daemon to fill, and then name in
// Specs. It lasts until Close, and for as long as a sandbox has it.
type Layer struct {
	ID helperproto.LayerID
	// Dir is an O_PATH descriptor.
	Dir   *os.File
	lease *net.UnixConn
}

// NewLayer returns an empty layer.
func (c *Client) NewLayer(ctx context.Context) (*Layer, error) {
	l, answer, dir, err := c.open(ctx, helperproto.Request{Op: helperproto.OpLayer}, nil)
	if err != nil {
		return nil, err
	}
	return &Layer{answer.Layer, dir, l.conn}, nil
}

// Lost reports whether the helper has stopped, and the layer is gone with it.
func (l *Layer) Lost() bool { return unixsock.Gone(l.lease) }

// Close gives the layer up.
func (l *Layer) Close() error { return errors.Join(l.Dir.Close(), l.lease.Close()) }

// Retire has the helper make way for a new one, as soon as that ends no sandbox. It does not wait for one that is absent.
func (c *Client) Retire(ctx context.Context) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpRetire})
	return err
}
