package helper

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
)

// A state says what a lease holds.
type state int

const (
	idle state = iota
	holdsSandbox
	holdsReader
	holdsMounts
	holdsLayer
	holdsVolume
)

// A lease is one connection of the daemon's. It holds one thing at a time, which ends with it unless the keeper has that.
type lease struct {
	*Server
	conn  *net.UnixConn
	peer  *unix.Ucred
	state state
	// free releases what the lease holds. It is nil if that is nothing.
	free func() error
	// sandbox and spec are set in the state holdsSandbox.
	sandbox *helperproto.Instance
	spec    helperproto.Spec
	// kept is the place of a sandbox that outlasts the lease, or nil.
	kept *kept
	// hasKept says whether kept was set after the last request. It is for other goroutines.
	hasKept atomic.Bool
	// isBusy says that the server counts the lease as busy.
	isBusy bool
}

func (l *lease) setBusy(isBusy bool) {
	switch {
	case isBusy == l.isBusy:
	case isBusy:
		l.busy.Add(1)
		l.uses.Add(1)
	default:
		l.busy.Add(-1)
	}
	l.isBusy = isBusy
}

// delaysDrain reports whether a helper that stops waits for the lease. A volume ends with the helper, whoever has it mounted.
func (l *lease) delaysDrain() bool {
	return l.state == holdsSandbox && l.kept == nil || l.state == holdsReader || l.state == holdsVolume
}

// serve returns why the connection is over: its end, or the first request that is wrong or fails.
// The context accepting ends when a drain begins, and ctx when the drain is over.
func (l *lease) serve(accepting, ctx context.Context) (err error) {
	if l.peer, err = unixsock.Peer(l.conn); err != nil {
		return err
	}
	if int(l.peer.Uid) != l.config.DaemonUID {
		return fmt.Errorf("uid %d is not the daemon's", l.peer.Uid)
	}
	for served := false; ; served = true {
		unwatch, farewell := func() bool { return true }, l.farewell()
		if served && !l.delaysDrain() {
			unwatch = context.AfterFunc(accepting, func() { l.part(farewell) })
		}
		r, in, err := helperproto.Receive[helperproto.Request](l.conn)
		if !unwatch() {
			in.Close()
			_, _ = io.Copy(io.Discard, l.conn) // It ends with the connection, however that does.
			return net.ErrClosed
		}
		if err != nil {
			return err
		}
		c := call{Request: r, in: in}
		l.setBusy(c.Op != helperproto.OpRetire)
		err = l.dispatch(ctx, &c)
		l.setBusy(l.state != idle && l.state != holdsLayer)
		l.hasKept.Store(l.kept != nil)
		c.in.Close()
		if err != nil {
			return err
		}
		err = helperproto.Send(l.conn, c.reply, c.out)
		if c.out != nil {
			c.out.Close() // root keeps no way to read what a job or a reader says
		}
		if err != nil {
			return err
		}
	}
}

// partingTime is how long after the drain a daemon may go on copying the last changes out of a live sandbox.
const partingTime = 5 * time.Minute

// cut ends the lease when the drain is over. The drain is the time of jobs, and may be too short even for a farewell.
func (l *lease) cut() {
	if !l.hasKept.Load() || l.conn.SetDeadline(time.Now().Add(partingTime)) != nil {
		l.conn.Close()
	}
}

// part ends the lease of a helper that is stopping. A sandbox that is about to end lasts until its daemon hangs up, or the lease is cut.
func (l *lease) part(farewell helperproto.Farewell) {
	if farewell != "" {
		_ = helperproto.Send(l.conn, helperproto.Reply{Farewell: farewell}, nil) // The daemon may have gone.
	}
	if farewell != helperproto.WillStop || l.conn.CloseWrite() != nil {
		l.conn.Close()
	}
}

func (l *lease) farewell() helperproto.Farewell {
	switch {
	case l.kept == nil:
		return ""
	case l.spec.MaySave:
		return helperproto.WillSave
	}
	return helperproto.WillStop
}

func (l *lease) dispatch(ctx context.Context, c *call) error {
	entry, known := requests[c.Op]
	switch {
	case c.Version != helperproto.Version:
		return fmt.Errorf("the daemon speaks version %d and the helper %d: restart both", c.Version, helperproto.Version)
	case !known:
		return fmt.Errorf("unknown request %.40q", c.Op)
	case entry.from != l.state:
		return fmt.Errorf("request %q is out of order", c.Op)
	case entry.descriptor != (c.in != nil):
		return fmt.Errorf("request %q has the wrong number of descriptors", c.Op)
	}
	l.state = entry.to
	return entry.handle(l, ctx, c)
}

// end releases what the lease holds.
func (l *lease) end() error {
	free := l.free
	l.free, l.sandbox, l.kept = nil, nil, nil
	if free == nil {
		return nil
	}
	return free()
}
