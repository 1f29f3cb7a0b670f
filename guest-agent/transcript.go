package guestagent

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// maxUnsent is how much a process may print while no daemon listens. It then waits, as at a full pipe.
const maxUnsent = 256 << 10

// outputTypes are the frames of stdout and stderr, in the order of guestproto.Offsets.
var outputTypes = [...]wire.Type{guestproto.TypeStdout, guestproto.TypeStderr}

// An outlet takes a process's frames. It is a *wire.Conn on its stream, or a *transcript.
type outlet interface {
	Queue(t wire.Type, parts ...[]byte) error
	Send(t wire.Type, parts ...[]byte) error
	Flush() error
}

// A transcript passes a process's frames to its latest stream, and keeps what the daemon may still need on another.
type transcript struct {
	// sending keeps the frames in order. It guards conn and exit, and is held while the daemon is slow.
	sending sync.Mutex
	conn    *wire.Conn
	exit    []byte

	mu      sync.Mutex
	changed sync.Cond
	// untaken has each output from its offset in taken on.
	untaken [len(outputTypes)]bytes.Buffer
	taken   guestproto.Offsets
	// broken is set while conn takes nothing, and released once no daemon wants anything more.
	broken, released bool
}

// transcribe supervises a process that is Resumable, and keeps it in the table until the daemon has done with it.
func (t *table) transcribe(p *process, s *mux.Stream, conn *wire.Conn) {
	r := &transcript{conn: conn}
	r.changed.L, p.transcript = &r.mu, r
	go p.obey(s, conn)
	go func() {
		p.supervise(r, nil)
		_ = r.Flush() // The next stream gets the Exit, if this one does not.
		r.awaitRelease()
		t.remove(p)
	}()
}

// attach gives a process that is Resumable a new stream.
func (t *table) attach(s *mux.Stream, wanted guestproto.Attach) error {
	t.mu.Lock()
	p, conn := t.byID[wanted.ID], wire.NewConn(s)
	t.mu.Unlock()
	if p == nil || p.transcript == nil {
		_ = conn.Queue(guestproto.TypeFailure, wire.Encode(&guestproto.Failure{Cause: guestproto.CauseEnded, Message: "the command had not started"})) // If the daemon is gone, serve notices.
		go finish(s, conn)
		return nil
	}
	go p.obey(s, conn)
	go p.transcript.resume(conn, wanted.From)
	return nil
}

// Queue takes the Started and the Exit.
func (r *transcript) Queue(t wire.Type, parts ...[]byte) error {
	r.sending.Lock()
	defer r.sending.Unlock()
	if t == guestproto.TypeExit {
		r.exit = parts[0]
	}
	return r.conn.Queue(t, parts...)
}

func (r *transcript) Flush() error {
	r.sending.Lock()
	defer r.sending.Unlock()
	return r.conn.Flush()
}

// Send takes a piece of output.
func (r *transcript) Send(t wire.Type, parts ...[]byte) error {
	data, untaken := parts[0], &r.untaken[t-guestproto.TypeStdout]
	if released := r.awaitRoom(untaken); released {
		time.Sleep(time.Duration(len(data)) * time.Millisecond / time.Duration(len(dropped))) // This is the pace of drop.
		return nil
	}
	r.sending.Lock()
	defer r.sending.Unlock()
	r.change(func() { untaken.Write(data) })
	err := r.conn.Send(t, data)
	r.change(func() { r.broken = err != nil })
	return err
}

func (r *transcript) change(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
	r.changed.Broadcast()
}

func (r *transcript) awaitRoom(untaken *bytes.Buffer) (released bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.broken && !r.released && untaken.Len() >= maxUnsent {
		r.changed.Wait()
	}
	return r.released
}

// take forgets the output before some offsets. It reports whether the transcript has all from there on.
func (r *transcript) take(offsets guestproto.Offsets) (hasRest bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range r.untaken {
		r.taken[i] += int64(len(r.untaken[i].Next(int(max(offsets[i]-r.taken[i], 0)))))
	}
	return r.taken == offsets
}

func (r *transcript) resume(conn *wire.Conn, from guestproto.Offsets) {
	r.sending.Lock()
	defer r.sending.Unlock()
	if !r.take(from) {
		_ = conn.SendMessage(guestproto.TypeFailure, &guestproto.Failure{Cause: guestproto.CauseEnded, Message: fmt.Sprint("the command's output from ", from, " is lost")}) // The daemon then closes the stream.
		return
	}
	var err error
	for i, t := range outputTypes {
		var rest []byte
		r.change(func() { rest = bytes.Clone(r.untaken[i].Bytes()) })
		for piece := range slices.Chunk(rest, wire.Chunk) {
			err = errors.Join(err, conn.Send(t, piece))
		}
	}
	if r.exit != nil {
		err = errors.Join(err, conn.Send(guestproto.TypeExit, r.exit))
	}
	r.conn = conn
	r.change(func() { r.broken = err != nil })
}

// release drops the output from now on, and reports whether it is the first call to do so.
func (r *transcript) release() (first bool) {
	r.change(func() { first, r.released = !r.released, true })
	return first
}

func (r *transcript) awaitRelease() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for !r.released {
		r.changed.Wait()
	}
}
