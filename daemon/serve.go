package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os/user"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/api/http"
	"github.com/agent-runner/agent-runner/daemon/internal/api/jsonrpc"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/systemd"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
	"github.com/agent-runner/agent-runner/rpc"
)

// lateCallGrace is how long a connection that was accepted just before a stop
// has to send its job.
const lateCallGrace = time.Second

// Doors are the transports on which a Runner listens. At least one of Listener, Socket and Addr is needed.
type Doors struct {
	// Listener is a socket for JSON-RPC that outlives this process, as systemd's do.
	// Callers that connect during a stop wait in it for the next daemon.
	Listener *net.UnixListener
	// Socket is the path at which to make a socket, in place of Listener.
	Socket string
	// SocketGroup, a name or a number, may connect to Socket, beside this user.
	SocketGroup string
	// Addr is HOST:PORT for HTTP, by default the configuration's. Off the loopback it needs a key or a token.
	Addr string
}

// Serve makes the Runner its store's daemon, until ctx ends. It then lets running
// jobs drain, after which the Runner is good only for Close. Under systemd it
// reports its state, and feeds the watchdog.
func (r *Runner) Serve(ctx context.Context, d Doors) error {
	if d.Addr = cmp.Or(d.Addr, r.services.Config().HTTP.Addr); d.Listener == nil && d.Socket == "" && d.Addr == "" {
		return errors.New("there is neither a socket nor an address to listen on")
	}
	if err := r.services.Jobs.BecomeDaemon(); err != nil {
		return err
	}
	r.local.sweep()
	var serving sync.WaitGroup
	defer serving.Wait()
	defer r.hangUp()
	serving.Go(func() { r.services.Live.AdoptAll(ctx) })
	if err := r.listen(ctx, d, &serving); err != nil {
		return err
	}
	serving.Go(func() { r.services.janitor.Run(r.open) })
	serving.Go(r.services.Schedules.Serve)
	defer systemd.Ready(r.services.Jobs.Alive)()
	<-ctx.Done()

	drain := time.Duration(r.services.Config().Queue.DrainSeconds) * time.Second
	r.services.Log.Info("stopping", "drain", drain)
	systemd.Stopping(drain)
	drained, cancel := context.WithTimeout(context.WithoutCancel(ctx), drain)
	defer cancel()
	// A socket of our own stays open: a job that drains may need its input, or a cancel.
	r.services.Schedules.Stop()
	r.services.Jobs.Drain(d.Listener != nil)
	if d.Listener != nil {
		d.Listener.Close()
		time.Sleep(lateCallGrace)
	}
	r.services.shutdown(drained)
	return nil
}

func (r *Runner) listen(ctx context.Context, d Doors, serving *sync.WaitGroup) (err error) {
	if d.Listener == nil && d.Socket != "" {
		if d.Listener, err = d.listen(); err != nil {
			return err
		}
	}
	if d.Listener != nil {
		r.services.Log.Info("listening", "socket", d.Listener.Addr().String())
		serving.Go(func() { unixsock.Accept(r.open, d.Listener, r.services.Log, r.serveSocket) })
	}
	if d.Addr == "" {
		return nil
	}
	server, err := http.Open(ctx, r.services.Server, d.Addr)
	if err != nil {
		return err
	}
	r.http.Store(server)
	r.services.Log.Info("listening", "url", server.URL())
	serving.Go(func() { server.Serve(r.open) })
	return nil
}

func (d *Doors) listen() (*net.UnixListener, error) {
	owner := unixsock.Owner{UID: -1, GID: -1, Mode: 0o600}
	if d.SocketGroup != "" {
		id := d.SocketGroup
		if group, err := user.LookupGroup(id); err == nil {
			id = group.Gid
		}
		gid, err := strconv.ParseUint(id, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("there is no group %q", d.SocketGroup)
		}
		owner.GID, owner.Mode = int(gid), 0o660
	}
	return unixsock.Listen(unix.SOCK_STREAM, d.Socket, owner)
}

func (r *Runner) serveSocket(conn *net.UnixConn) {
	peer, err := unixsock.Peer(conn)
	if err != nil {
		r.services.Log.Warn("cannot identify a caller", "cause", err)
		conn.Close()
		return
	}
	jsonrpc.Serve(r.open, conn, r.services.Server, auth.Caller{
		Name: store.CallerForUID(int(peer.Uid)), Via: store.Via{Door: rpc.DoorSocket}, Root: peer.Uid == 0, Conn: conn,
	})
}
