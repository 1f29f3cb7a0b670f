// Package helper is all that the unprivileged daemon can reach of root.
//
// A Server accepts connections from the daemon's user. Each connection is a lease
// (lease.go), on which the daemon may make the requests of one closed table
// (requests.go). A live sandbox outlasts its lease for a while (keeper.go). The handlers check what is asked, and leave the work to the packages
// beneath this one. Package client is the daemon's end of the socket.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package helper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/builder"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/helper/sources"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
	"github.com/agent-runner/agent-runner/jail"
)

// A Server is the root helper.
type Server struct {
	// OnRetired must end the context of Serve. It is nil if nothing would start another helper.
	OnRetired func()

	config  *config.Config
	builder *builder.Builder
	volumes *disk.Volumes
	sources *sources.Table
	pool    *builder.Pool
	keeper  *keeper
	log     *slog.Logger
	// busy counts the leases that a stop would disturb, and uses how often one has become so.
	busy, uses atomic.Int64
	retiring   atomic.Bool
}

// NewServer prepares the helper's state, cgroups and guest agent.
func NewServer(c *config.Config, log *slog.Logger) (*Server, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the helper must run as root")
	}
	agent, err := builder.InstalledAgent()
	if err != nil {
		return nil, err
	}
	program, err := rootonly.Open(agent)
	if err != nil {
		return nil, err
	}
	program.Close()
	if err := c.FindDaemon(); err != nil {
		return nil, err
	}
	if err := c.PrepareState(); err != nil {
		return nil, err
	}
	if err := errors.Join(c.Layers().Migrate(), c.Layers().Collect()); err != nil {
		log.Warn("cannot bring every image up to date", "cause", err)
	}
	cgroups := cgroup.Discover()
	if cgroups.Problem != nil {
		log.Warn("some limits cannot be enforced", "cause", cgroups.Problem)
	}
	return newServer(c, log, builder.Options{
		Agent: agent, Scratch: filepath.Join(c.StateDir, "scratch"), Etc: filepath.Join(c.StateDir, "jail-etc"), Cgroups: cgroups,
		Toolchains: c.Jail.Toolchains, IDs: c.JobIDs, Disks: true, Base: new(jail.Base), Images: c,
	})
}

func newServer(c *config.Config, log *slog.Logger, options builder.Options) (*Server, error) {
	options.Volumes, options.Sources = disk.NewVolumes(c.VolumesDir(), log), &sources.Table{}
	b, err := builder.New(options)
	if err != nil {
		return nil, err
	}
	if err := b.DiskProblem(); err != nil {
		log.Warn("limits.disk_mb cannot be enforced", "cause", err)
	}
	pool := builder.NewPool(b, c.Pool.Size, time.Duration(c.Pool.KeepSeconds)*time.Second, log)
	keeper := &keeper{timeout: time.Duration(c.ClaimSeconds) * time.Second, log: log, byID: map[helperproto.KeepID]*kept{}}
	return &Server{config: c, builder: b, volumes: options.Volumes, sources: options.Sources, pool: pool, keeper: keeper, log: log}, nil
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
	return unixsock.Listen(unix.SOCK_SEQPACKET, s.config.Socket, unixsock.Owner{UID: s.config.DaemonUID, GID: -1, Mode: 0o600})
}

// Alive returns unless the server is stuck.
func (s *Server) Alive() { s.builder.Alive() }

// quietTime is how long a helper that retires beside a running daemon must have had nothing to do.
const quietTime = 3 * time.Second

// Retire has OnRetired called as soon as no sandbox would end with the helper. Its successor has the programs and the configuration of that day.
func (s *Server) Retire() {
	isIdle := func() bool { return s.busy.Load() == 0 && len(s.keeper.ids()) == 0 }
	switch {
	case s.OnRetired == nil || s.retiring.Swap(true) && !isIdle():
	case isIdle():
		s.OnRetired()
	default:
		s.log.Info("keeps running for its sandboxes, and stops once it has none")
		go func() {
			for seen := int64(-1); !isIdle() || s.uses.Load() != seen; time.Sleep(quietTime) {
				seen = s.uses.Load()
			}
			s.OnRetired()
		}()
	}
}

// Serve answers the daemon until ctx ends. It then gives the running jobs the time to drain, and
// destroys those that are left. Of the live sandboxes it saves the microVMs, and destroys the jails.
func (s *Server) Serve(ctx context.Context, listener *net.UnixListener, drain time.Duration) {
	defer s.volumes.Close()
	defer s.builder.Close()
	defer s.pool.Close()
	defer s.keeper.close()
	drained, cut := context.WithCancel(context.WithoutCancel(ctx))
	defer cut()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(drain, cut) })()
	unixsock.Accept(ctx, listener, s.log, func(conn *net.UnixConn) {
		defer conn.Close()
		l := lease{Server: s, conn: conn}
		defer context.AfterFunc(drained, l.cut)()
		defer l.setBusy(false)
		err := l.serve(ctx, drained)
		if !hungUp(err) {
			s.warn("refused a request", err)
			_ = helperproto.Send(conn, helperproto.Refusal(err), nil)
		}
		if err := l.end(); err != nil {
			s.log.Error("cannot destroy a sandbox", "cause", err)
		}
	})
}

func (s *Server) warn(what string, err error) {
	log := s.log
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.Console != "" {
		log = log.With("console", problem.Console)
	}
	log.Warn(what, "cause", err)
}

// hungUp reports whether err is one of the ordinary ways for a lease to end, as when its job is cancelled.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
}
