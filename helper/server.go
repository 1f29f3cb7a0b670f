package helper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/rootonly"
	"github.com/agent-runner/agent-runner/internal/unixsock"
)

// A state is how far a connection has come.
type state int

const (
	idle state = iota
	holdsSandbox
	holdsOther
)

// requests is all that the daemon can ask of root.
var requests = map[op]struct {
	from, to   state
	descriptor bool // whether one comes with the request
	handle     func(*lease, context.Context, request, *os.File) (reply, *os.File, error)
}{
	opCreate:   {from: idle, to: holdsSandbox, handle: (*lease).create},
	opUsage:    {from: holdsSandbox, to: holdsSandbox, handle: (*lease).usage},
	opDestroy:  {from: holdsSandbox, to: idle, handle: (*lease).destroy},
	opRead:     {from: idle, to: holdsOther, descriptor: true, handle: (*lease).read},
	opLayer:    {from: idle, to: holdsOther, handle: (*lease).makeLayer},
	opProfiles: {from: idle, to: idle, handle: (*lease).profiles},
}

// A Server is the root helper.
type Server struct {
	config  *Config
	builder *Builder
	pool    *pool
	log     *slog.Logger
}

// NewServer prepares the helper's state, cgroups and guest agent.
func NewServer(c *Config, log *slog.Logger) (*Server, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the helper must run as root")
	}
	agent, err := InstalledAgent()
	if err != nil {
		return nil, err
	}
	program, err := openRootOnly(agent)
	if err != nil {
		return nil, err
	}
	program.Close()
	if err := cmp.Or(c.findDaemon(), c.prepareState()); err != nil {
		return nil, err
	}
	cgroups := cgroup.Discover()
	if cgroups.Problem != nil {
		log.Warn("some limits cannot be enforced", "cause", cgroups.Problem)
	}
	builder, err := NewBuilder(BuilderConfig{
		Agent: agent, Scratch: filepath.Join(c.StateDir, "scratch"), Cgroups: cgroups,
		Toolchains: c.Jail.Toolchains, IDs: c.JobIDs, Disks: true, Base: true, Images: c,
	})
	if err != nil {
		return nil, err
	}
	if builder.diskProblem != nil {
		log.Warn("limits.disk_mb cannot be enforced", "cause", builder.diskProblem)
	}
	return newServer(c, builder, log), nil
}

func newServer(c *Config, builder *Builder, log *slog.Logger) *Server {
	return &Server{c, builder, &pool{builder: builder, log: log, size: c.Pool.Size, keep: time.Duration(c.Pool.KeepSeconds) * time.Second}, log}
}

// Listen opens the configured socket, for the daemon's user alone.
func (s *Server) Listen() (*net.UnixListener, error) {
	dir := filepath.Dir(s.config.Socket)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	if _, err := rootonly.Path(dir); err != nil {
		return nil, fmt.Errorf("socket: %w", err)
	}
	return unixsock.Listen(unix.SOCK_SEQPACKET, s.config.Socket, unixsock.Owner{UID: s.config.daemonUID, GID: -1, Mode: 0o600})
}

// Alive returns unless the server is stuck.
func (s *Server) Alive() { s.builder.ids.release(0) }

// Serve answers the daemon until ctx ends. It then gives the sandboxes that
// there are the time to drain, and destroys those that are left.
func (s *Server) Serve(ctx context.Context, listener *net.UnixListener, drain time.Duration) {
	defer s.builder.Close()
	defer s.pool.close()
	drained, cut := context.WithCancel(context.WithoutCancel(ctx))
	defer cut()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(drain, cut) })()
	unixsock.Accept(ctx, listener, s.log, func(conn *net.UnixConn) {
		defer conn.Close()
		defer context.AfterFunc(drained, func() { conn.Close() })()
		l := lease{server: s, conn: conn}
		err := l.serve(ctx, drained)
		if !hungUp(err) {
			s.warn("dropped a connection", err)
			_ = send(conn, refusal(err), nil)
		}
		if err := l.end(); err != nil {
			s.log.Error("cannot destroy a sandbox", "cause", err)
		}
	})
}

func (s *Server) warn(what string, err error) {
	log := s.log
	if problem, ok := errors.AsType[*Problem](err); ok && problem.Console != "" {
		log = log.With("console", problem.Console)
	}
	log.Warn(what, "cause", err)
}

// hungUp is true of the ordinary ways for a lease to end, as when its job is cancelled.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
}

// A lease is one connection, and what it holds.
type lease struct {
	server  *Server
	conn    *net.UnixConn
	state   state
	sandbox *Sandbox
	spec    Spec
	reader  *os.Process
	layer   *layer
}

// serve returns why the connection is over: its end, or the first request that is wrong or fails.
func (l *lease) serve(accepting, ctx context.Context) error {
	conn := l.conn
	peer, err := unixsock.Peer(conn)
	if err != nil {
		return err
	}
	if int(peer.Uid) != l.server.config.daemonUID {
		return fmt.Errorf("uid %d is not the daemon's", peer.Uid)
	}
	for served := false; ; served = true {
		unwatch := func() bool { return true }
		if served && l.sandbox == nil && l.reader == nil { // a drain waits for no idle connection, and no layer
			unwatch = context.AfterFunc(accepting, func() { conn.Close() })
		}
		r, in, err := receive[request](conn)
		if !unwatch() {
			in.Close()
			return net.ErrClosed
		}
		if err != nil {
			return err
		}
		answer, out, err := l.dispatch(ctx, r, in)
		in.Close()
		switch {
		case err != nil:
		case out == nil:
			err = send(conn, answer, nil)
		default:
			err = send(conn, answer, out)
			out.Close() // root keeps no way to read what a job or a reader says
		}
		if err != nil {
			return err
		}
	}
}

func (l *lease) dispatch(ctx context.Context, r request, in *os.File) (reply, *os.File, error) {
	entry, known := requests[r.Op]
	switch {
	case r.Version != protocolVersion:
		return reply{}, nil, fmt.Errorf("the daemon speaks version %d and the helper %d: restart both", r.Version, protocolVersion)
	case !known:
		return reply{}, nil, fmt.Errorf("unknown request %.40q", r.Op)
	case entry.from != l.state:
		return reply{}, nil, fmt.Errorf("request %q is out of order", r.Op)
	case entry.descriptor != (in != nil):
		return reply{}, nil, fmt.Errorf("request %q has the wrong number of descriptors", r.Op)
	}
	l.state = entry.to
	return entry.handle(l, ctx, r, in)
}

func (l *lease) create(ctx context.Context, r request, _ *os.File) (_ reply, _ *os.File, err error) {
	if err := r.Limits.check(l.server.config.Limits); err != nil {
		return reply{}, nil, err
	}
	if r.Kind == MicroVM { // which takes long enough for its job to be cancelled
		var stop func()
		ctx, stop = unixsock.UntilHangUp(ctx, l.conn)
		defer stop()
	}
	if l.sandbox, err = l.server.pool.create(ctx, r.Spec); err != nil {
		return reply{}, nil, cmp.Or(context.Cause(ctx), err)
	}
	l.spec = r.Spec
	return reply{Features: l.sandbox.Features}, l.sandbox.Guest, nil
}

func (l *lease) usage(context.Context, request, *os.File) (reply, *os.File, error) {
	usage, err := l.sandbox.Usage()
	if err != nil { // no fault of the request's, so the lease goes on
		l.server.warn("cannot account for a job", err)
		return refusal(err), nil, nil
	}
	return reply{Usage: usage}, nil, nil
}

func (l *lease) destroy(context.Context, request, *os.File) (reply, *os.File, error) {
	err := l.end()
	if err == nil { // only now, so that building it takes no CPU from this job
		l.server.pool.order(l.spec)
	}
	return reply{}, nil, err
}

func (l *lease) read(_ context.Context, r request, caller *os.File) (_ reply, socket *os.File, err error) {
	credential, err := callerOf(caller, l.server.config.PublicSocket)
	if err != nil {
		return reply{}, nil, err
	}
	l.reader, socket, err = startReader(credential, r.Path, l.server.config.WorkspaceRoots)
	return reply{}, socket, err
}

func (l *lease) makeLayer(context.Context, request, *os.File) (_ reply, folder *os.File, err error) {
	peer, err := unixsock.Peer(l.conn)
	if err != nil {
		return reply{}, nil, err
	}
	if l.layer, folder, err = l.server.builder.newLayer(int(peer.Uid), int(peer.Gid)); err != nil {
		return reply{}, nil, err
	}
	return reply{Layer: l.layer.id}, folder, nil
}

func (l *lease) profiles(context.Context, request, *os.File) (reply, *os.File, error) {
	return reply{Profiles: l.server.config.Profiles.Ceilings()}, nil, nil
}

func (l *lease) end() (err error) {
	if l.reader != nil {
		_ = l.reader.Kill() // it may have exited
		_, err = l.reader.Wait()
	}
	if l.sandbox != nil {
		err = l.sandbox.Destroy()
	}
	if l.layer != nil {
		err = l.server.builder.layers.release(l.layer)
	}
	l.reader, l.sandbox, l.layer = nil, nil, nil
	return err
}
