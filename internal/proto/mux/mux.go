// Package mux carries many streams in the frames of one wire.Conn. Either end may open
// a stream. Each frame holds the stream's id, and then what its type calls for:
//
//	opener               other end
//	open(request)    ->                        data may follow at once
//	                 <-  answer(reply)         if the request calls for one
//	data ..., end    ->  <-  data ..., end     each within the other's window
//	bulk(count)      ->  <-  bulk(count)       data that follows as the frame's trailer
//	credit(count)    ->  <-  credit(count)     that many more bytes may be sent
//	reset            ->  <-  reset             at any time; nothing more is read
//
// Receiving never waits for a stream's reader, and never sends, so a stalled stream holds up
// no other. Neither end can make the other hold more than a window for each of a bounded number
// of streams. A window starts small, and grows with use while the Mux has some to spare.
package mux

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// The frames. They lie below wire.FirstFree, so that a protocol can have its own on the same Conn.
const (
	typeOpen wire.Type = iota + 1
	typeAnswer
	typeData
	typeCredit
	typeEnd
	typeReset
	typeBulk
)

const (
	// MaxOpened is how many streams that it has opened an end may have at once.
	MaxOpened = 2048
	// MaxServed is how many streams of its peer's an end holds. It is above MaxOpened,
	// as the end may still be finishing with some that the peer has closed.
	MaxServed = 2 * MaxOpened

	firstWindow, maxWindow = 64 << 10, 1 << 20
	// maxGrowth is what the windows of one end may have beyond their first size, in all.
	maxGrowth = 8 << 20
	// maxData is the most that a sender puts into one data frame.
	maxData = 256 << 10
)

var (
	// ErrReset reports a stream that either end has given up.
	ErrReset = errors.New("the connection was reset")
	// ErrClosed reports that the Conn beneath the streams has failed or ended.
	ErrClosed = errors.New("the connection was closed")
	// ErrTooMany reports that MaxOpened streams are open.
	ErrTooMany = fmt.Errorf("%d streams are open", MaxOpened)
)

// A Side says which ids an end gives out, and how much it takes from its peer.
type Side struct {
	parity uint32
	// maxMessage bounds a request or an answer.
	maxMessage int
	// These are the largest windows, for the streams that the end opens and for its peer's.
	openedWindow, servedWindow int
	takesBulk                  bool
}

// The two ends of a Conn. The daemon is the one to be sparing with, and most bytes flow to the guest.
var (
	Daemon = Side{parity: 1, maxMessage: 4 << 10, openedWindow: maxWindow, servedWindow: 128 << 10}
	Guest  = Side{parity: 0, maxMessage: wire.MaxPayload, openedWindow: maxWindow, servedWindow: 512 << 10, takesBulk: true}
)

// A streamID is a big-endian number. Its lowest bit is the parity of the Side that opened the stream.
type streamID [4]byte

// A Mux is one end's streams.
type Mux struct {
	conn  *wire.Conn
	side  Side
	pipes atomic.Int32 // how many streams have a splicer

	mu             sync.Mutex
	streams        map[streamID]*Stream
	lastID         uint32
	opened, served int // how many of streams are this end's, and the peer's
	grown          int // the sum of the streams' grown
	// closed is why no stream works any more, or nil.
	closed error
}

// New returns one end of a Conn. Its streams receive nothing until Run is called.
func New(conn *wire.Conn, side Side) *Mux {
	return &Mux{conn: conn, side: side, streams: map[streamID]*Stream{}, lastID: side.parity}
}

// Open returns a new stream. Its request is only queued, so that it shares a write with what follows.
func (m *Mux) Open(request []byte) (*Stream, error) {
	s, err := m.addOpened()
	if err != nil {
		return nil, err
	}
	if err := s.queue(typeOpen, request); err != nil {
		m.remove(s)
		return nil, err
	}
	return s, nil
}

// Call opens a stream, and waits for the answer to its request.
func (m *Mux) Call(request []byte) (_ *Stream, reply []byte, _ error) {
	s, err := m.Open(request)
	if err != nil {
		return nil, nil, err
	}
	if reply, err = s.AwaitAnswer(); err != nil {
		s.Close()
		return nil, nil, err
	}
	return s, reply, nil
}

func (m *Mux) addOpened() (*Stream, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.closed != nil:
		return nil, m.closed
	case m.opened == MaxOpened:
		return nil, ErrTooMany
	}
	for {
		var id streamID
		m.lastID += 2
		binary.BigEndian.PutUint32(id[:], m.lastID)
		if m.streams[id] == nil { // The ids may have wrapped around.
			m.opened++
			return m.add(id), nil
		}
	}
}

// addServed returns nil if the peer may not open that stream.
func (m *Mux) addServed(id streamID) *Stream {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isOurs(id) || m.streams[id] != nil || m.served == MaxServed {
		return nil
	}
	m.served++
	return m.add(id)
}

func (m *Mux) isOurs(id streamID) bool { return uint32(id[len(id)-1]&1) == m.side.parity }

func (m *Mux) add(id streamID) *Stream {
	s := &Stream{mux: m, id: id, window: firstWindow, room: firstWindow, gone: make(chan struct{}), readable: make(chan struct{})}
	s.changed.L, m.streams[id] = &s.mu, s
	return s
}

func (m *Mux) remove(s *Stream) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.streams, s.id)
	m.grown -= s.grown
	if m.isOurs(s.id) {
		m.opened--
	} else {
		m.served--
	}
}

// grow doubles a stream's window if it may, and returns how much larger that now is.
func (m *Mux) grow(s *Stream) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	size, largest := firstWindow+s.grown, m.side.servedWindow
	if m.isOurs(s.id) {
		largest = m.side.openedWindow
	}
	if size == largest || m.grown+size > maxGrowth || m.streams[s.id] != s {
		return 0
	}
	m.grown, s.grown = m.grown+size, s.grown+size
	return size
}

// Run receives frames until the Conn fails or the peer breaks the rules, and then cuts every
// stream with ErrClosed. What the streams have received can still be read.
//
// serve takes each stream that the peer opens. It must not wait, and must see to it that the stream
// is closed. other takes each frame that is not this package's. An error from either ends Run.
func (m *Mux) Run(serve func(s *Stream, request []byte) error, other func(wire.Frame) error) error {
	defer m.Close(ErrClosed)
	for {
		f, err := m.conn.Recv()
		switch {
		case err != nil:
		case f.Type >= wire.FirstFree:
			err = other(f)
		default:
			err = m.receive(f, serve)
		}
		if err != nil {
			return err
		}
	}
}

// receive drops a frame for a stream that this end has closed.
func (m *Mux) receive(f wire.Frame, serve func(*Stream, []byte) error) error {
	if len(f.Payload) < len(streamID{}) {
		return f.Unexpected()
	}
	id, data := streamID(f.Payload), f.Payload[len(streamID{}):]
	if (f.Type == typeOpen || f.Type == typeAnswer) && len(data) > m.side.maxMessage {
		return f.Unexpected()
	}
	if f.Type == typeOpen {
		if s := m.addServed(id); s != nil {
			return serve(s, slices.Clone(data))
		}
		return f.Unexpected()
	}
	m.mu.Lock()
	s := m.streams[id]
	m.mu.Unlock()
	if f.Type == typeBulk {
		return m.receiveBulk(f, s, data)
	}
	if s != nil && !s.receive(f.Type, data) {
		return f.Unexpected()
	}
	return nil
}

// Close cuts every stream, and has all calls fail with the first cause that it is given, in place of ErrClosed. It leaves the Conn alone.
func (m *Mux) Close(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = cmp.Or(m.closed, cause)
	for _, s := range m.streams {
		s.cutOff(m.closed)
	}
}

// broken returns the error for a write that has failed.
func (m *Mux) broken() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return cmp.Or(m.closed, ErrClosed)
}

// CutServed interrupts the streams that the peer has opened. What they have received can still be read.
func (m *Mux) CutServed() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, s := range m.streams {
		if !m.isOurs(id) {
			s.cutOff(ErrReset)
		}
	}
}

// Flush sends the frames that are queued.
func (m *Mux) Flush() error {
	if m.conn.Flush() != nil {
		return m.broken()
	}
	return nil
}
