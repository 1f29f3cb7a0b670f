package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/user"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/engine"
	"github.com/agent-runner/agent-runner/daemon/internal/httpapi"
	"github.com/agent-runner/agent-runner/daemon/internal/jsonrpc"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/unixsock"
)

// Doors say where a Runner listens. At least one of Socket and Addr is needed.
type Doors struct {
	// Socket is the path of the Unix socket for JSON-RPC.
	Socket string
	// SocketGroup, a name or a number, may connect beside this user. If empty, nobody may.
	SocketGroup string
	// Addr is HOST:PORT on the loopback, for HTTP.
	Addr string
	// Drain is how long running jobs may go on once Serve is told to stop.
	Drain time.Duration
}

// Serve makes the Runner its store's daemon, until ctx ends. After that the
// Runner is good only for Close.
func (r *Runner) Serve(ctx context.Context, d Doors) error {
	if d.Socket == "" && d.Addr == "" {
		return errors.New("there is neither a socket nor an address to listen on")
	}
	if err := r.engine.BecomeDaemon(); err != nil {
		return err
	}
	var doors sync.WaitGroup
	defer doors.Wait()
	defer r.hangUp()
	if d.Socket != "" {
		listener, err := d.listen()
		if err != nil {
			return err
		}
		r.engine.Log.Info("listening", "socket", d.Socket)
		doors.Go(func() { unixsock.Accept(r.open, listener, r.engine.Log, r.serveSocket) })
	}
	if d.Addr != "" {
		listener, err := httpapi.Listen(ctx, d.Addr)
		if err != nil {
			return err
		}
		r.engine.Log.Info("listening", "url", "http://"+listener.Addr().String())
		server := httpapi.NewServer(r.engine)
		context.AfterFunc(r.open, func() { server.Close() })
		doors.Go(func() { _ = server.Serve(listener) }) // it ends only when closed
	}
	<-ctx.Done()
	// The doors stay open meanwhile: a job that drains may need its input, or a cancel.
	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), d.Drain)
	defer cancel()
	r.engine.Shutdown(drain)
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
		r.engine.Log.Warn("cannot identify a caller", "cause", err)
		conn.Close()
		return
	}
	jsonrpc.Serve(r.open, conn, r.engine, engine.Caller{Name: store.CallerForUID(int(peer.Uid)), Root: peer.Uid == 0, Conn: conn})
}
