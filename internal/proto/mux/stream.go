package mux

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A Stream carries bytes both ways. One goroutine may read it while another writes.
type Stream struct {
	mux      *Mux
	id       streamID
	gone     chan struct{}
	readable chan struct{}
	corked   atomic.Bool
	grown    int // what the window has gained, under the Mux's mutex

	// Only the reader uses these: what it has taken out of inbox, the rest of that, and the credit that it has yet to send.
	taken, unread []byte
	owed          int
	// The reader holds filling to change pipe, and Run to fill it.
	filling sync.Mutex
	pipe    *splicer
	bulky   atomic.Bool // a bulk frame has come

	mu          sync.Mutex
	changed     sync.Cond
	piped       int // bytes in the pipe, which come before those of inbox
	inbox       []byte
	window      int
	held        int   // bytes that have come, and have not been credited
	room        int   // bytes that may be sent
	sent        int64 // bytes that have been sent
	reply       []byte
	answered    bool
	err         error // why nothing more is sent or received; gone is closed when it is set
	ended       bool  // the peer has sent an end
	endSent     bool  // this end has sent one
	peerClosed  bool
	closed      bool
	cut         bool // see WasCut
	wasReadable bool // readable is closed
}

// Mux returns the end that the stream belongs to.
func (s *Stream) Mux() *Mux { return s.mux }

// receive takes a frame for the stream, and reports whether the frame was in order.
func (s *Stream) receive(t wire.Type, data []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.notify()
	switch {
	case t == typeReset:
		s.peerClosed = true
		s.fail(ErrReset)
	case s.err != nil:
	case t == typeAnswer && s.mux.isOurs(s.id) && !s.answered:
		s.answered, s.reply = true, slices.Clone(data)
	case t == typeData && !s.ended && s.held+len(data) <= s.window:
		if len(s.inbox)+len(data) > cap(s.inbox) { // Left to append, a large inbox would be copied at every quarter of growth.
			s.inbox = slices.Grow(s.inbox, min(len(s.inbox)+2*len(data), s.window-len(s.inbox)))
		}
		s.inbox, s.held = append(s.inbox, data...), s.held+len(data)
	case t == typeCredit && len(data) == 4:
		s.room += int(binary.BigEndian.Uint32(data))
		return s.room <= maxWindow
	case t == typeEnd:
		s.ended = true
	default:
		return false
	}
	return true
}

// notify wakes whoever waits for the stream to change. The stream's mutex must be held.
func (s *Stream) notify() {
	s.changed.Broadcast()
	if !s.wasReadable && (len(s.inbox) > 0 || s.ended || s.err != nil) {
		s.wasReadable = true
		close(s.readable)
	}
}

// fail ends the stream with err, unless it has an error already. The stream's mutex must be held.
func (s *Stream) fail(err error) {
	if s.err == nil {
		s.err = err
		close(s.gone)
		s.notify()
	}
}

func (s *Stream) cutOff(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cut = s.cut || s.err == nil && !s.ended
	s.fail(err)
}

// Abandon interrupts the stream's calls with a cause. Unlike Close, it tells the peer nothing, now or later.
func (s *Stream) Abandon(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.peerClosed = true
	s.fail(cause)
}

// WasCut reports whether CutServed, or the end of the Conn, came while the peer was still writing.
func (s *Stream) WasCut() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cut
}

// Gone is closed once either end has closed the stream, or it has been cut.
func (s *Stream) Gone() <-chan struct{} { return s.gone }

// Readable is closed once the first Peek would not wait.
func (s *Stream) Readable() <-chan struct{} { return s.readable }

// HasUnread reports whether bytes have come that no Peek has seen.
func (s *Stream) HasUnread() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.inbox) > 0
}

// Peek waits for bytes, and returns those that the next Read will start with.
func (s *Stream) Peek() ([]byte, error) {
	if len(s.unread) > 0 {
		return s.unread, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.inbox) == 0 {
		switch {
		case s.ended:
			return nil, io.EOF
		case s.err != nil:
			return nil, s.err
		}
		s.changed.Wait()
	}
	s.taken, s.inbox = s.inbox, s.taken[:0]
	s.unread = s.taken
	return s.unread, nil
}

func (s *Stream) Read(p []byte) (int, error) {
	data, err := s.Peek()
	n := copy(p, data)
	s.consume(n)
	return n, err
}

func (s *Stream) consume(n int) {
	s.unread = s.unread[n:]
	s.credit(n)
}

// credit lets the peer send as many bytes again as the reader has taken, or more.
func (s *Stream) credit(n int) {
	s.owed += n
	if s.owed < s.window/4 { // Only the reader changes window.
		return
	}
	more := s.mux.grow(s)
	s.mu.Lock()
	s.held, s.window = s.held-s.owed, s.window+more
	s.mu.Unlock()
	if s.queue(typeCredit, binary.BigEndian.AppendUint32(nil, uint32(s.owed+more))) == nil {
		_ = s.mux.Flush() // If the peer is gone, Peek says so.
	}
	s.owed = 0
}

// Close gives the stream up, and interrupts its other calls. The peer can still read what was sent.
func (s *Stream) Close() {
	s.mu.Lock()
	again, peerClosed := s.closed, s.peerClosed
	s.closed = true
	s.fail(ErrReset)
	s.mu.Unlock()
	if again {
		return
	}
	if !peerClosed {
		_ = s.send(typeReset, nil) // If the peer is gone, so is its stream.
	}
	s.mux.remove(s) // Until here the stream counts, so a peer that reads nothing cannot pile up calls of Close.
}

// Cork makes the stream's later frames wait for the Conn's next write, so that they share its system
// call. Mux.Flush makes that write. So does any stream that is not corked, or that must wait for its peer.
func (s *Stream) Cork() { s.corked.Store(true) }

func (s *Stream) queue(t wire.Type, data []byte) error {
	err := s.mux.conn.Queue(t, s.id[:], data)
	if err == nil || errors.Is(err, wire.ErrProtocol) { // The latter is for a frame that is too long.
		return err
	}
	return s.mux.broken()
}

func (s *Stream) send(t wire.Type, data []byte) error {
	if err := s.queue(t, data); err != nil || s.corked.Load() {
		return err
	}
	return s.mux.Flush()
}

// Answer replies to the request that opened the stream.
func (s *Stream) Answer(reply []byte) error { return s.send(typeAnswer, reply) }

// AwaitAnswer sends the request of a stream that this end has opened, and returns the peer's reply.
func (s *Stream) AwaitAnswer() ([]byte, error) {
	if err := s.mux.Flush(); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.answered {
		if s.err != nil {
			return nil, s.err
		}
		s.changed.Wait()
	}
	return s.reply, nil
}

// AwaitRoom waits until the peer takes more, and returns how many bytes a Write can send without
// waiting. The stream is still of use if ctx ends first.
func (s *Stream) AwaitRoom(ctx context.Context) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.room == 0 {
		s.mu.Unlock()
		_ = s.mux.Flush() // The peer gives no credit for what is still queued. If it is gone, Run cuts the stream.
		defer context.AfterFunc(ctx, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.notify()
		})()
		s.mu.Lock()
	}
	for s.room == 0 && s.err == nil && ctx.Err() == nil {
		s.changed.Wait()
	}
	if s.err != nil {
		return 0, s.err
	}
	return s.room, context.Cause(ctx)
}

func (s *Stream) Write(p []byte) (written int, _ error) {
	for written < len(p) {
		room, err := s.AwaitRoom(context.Background())
		if err != nil {
			return written, err
		}
		n := min(len(p)-written, room, maxData)
		s.spend(n)
		if err := s.send(typeData, p[written:][:n]); err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

func (s *Stream) spend(room int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.room, s.sent = s.room-room, s.sent+int64(room)
}

// Sent returns how many bytes have been written, and whether CloseWrite has followed them.
func (s *Stream) Sent() (count int64, ended bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sent, s.endSent
}

// CloseWrite ends what the peer reads.
func (s *Stream) CloseWrite() error {
	err := s.send(typeEnd, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endSent = true
	return err
}
