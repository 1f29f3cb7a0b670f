// Package wire frames a byte stream: one byte of type, four of length
// (big-endian), then the payload. The guest protocol and the directory reader are
// built on it. Neither end trusts the other, so a length is checked before
// anything is allocated for it.
package wire

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
)

// A Type says what a frame holds.
type Type uint8

// FirstFree is the lowest type that a protocol may define. Those below it belong to the
// packages that protocols build on, fstree and mux, which never share a Conn.
const FirstFree Type = 32

const (
	// MaxPayload bounds a frame. The largest is a command with its environment.
	MaxPayload = 8 << 20
	// Chunk is the most that a sender puts into one frame of a file or of input.
	Chunk = 64 << 10
	// flushSize is how many queued bytes are written without waiting for a Flush.
	flushSize = 32 << 10
	// directSize is the size from which copying a payload would cost more than a write of its own.
	directSize = 128 << 10
	headerSize = 5
)

// ErrProtocol marks a frame that its receiver cannot accept.
var ErrProtocol = errors.New("protocol error")

// A Frame is a received message. Its payload is valid until the next Recv.
type Frame struct {
	Type    Type
	Payload []byte
}

// Unexpected returns the error for a frame that came out of turn.
func (f Frame) Unexpected() error {
	return fmt.Errorf("%w: unexpected frame of type %d", ErrProtocol, f.Type)
}

// Decode reads a frame's payload as JSON.
func Decode[T any](f Frame) (T, error) {
	var message T
	if err := json.Unmarshal(f.Payload, &message); err != nil {
		return message, fmt.Errorf("%w: frame of type %d: %w", ErrProtocol, f.Type, err)
	}
	return message, nil
}

// A Conn sends frames from any goroutine, and receives them in one.
type Conn struct {
	socket  syscall.RawConn // nil if the Conn is on no descriptor
	r       *bufio.Reader
	payload []byte
	// MaxReceived bounds the payloads that Recv takes. It starts as MaxPayload.
	MaxReceived uint32

	mu       sync.Mutex
	w        io.Writer
	queued   []byte // grows with use, since each page that is touched adds to a short job's cost
	writeErr error
	widened  bool // SendTrailer has enlarged the socket's buffer
}

// NewConn frames rw. Closing rw is the way to interrupt the Conn.
func NewConn(rw io.ReadWriter) *Conn {
	c := &Conn{r: bufio.NewReaderSize(rw, 16<<10), w: rw, MaxReceived: MaxPayload}
	if socket, ok := rw.(syscall.Conn); ok {
		c.socket, _ = socket.SyscallConn() // Without a descriptor, bytes are copied.
	}
	return c
}

// Recv returns the next frame, or io.EOF between frames at the end of the stream.
func (c *Conn) Recv() (Frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.r, header[:]); err != nil {
		return Frame{}, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > c.MaxReceived {
		return Frame{}, fmt.Errorf("%w: frame of %d bytes", ErrProtocol, size)
	}
	c.payload = slices.Grow(c.payload[:0], int(size))[:size]
	if _, err := io.ReadFull(c.r, c.payload); err != nil {
		return Frame{}, midStream(err)
	}
	return Frame{Type(header[0]), c.payload}, nil
}

// midStream turns an end of input into the error that it is while more is due.
func midStream(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// Queue buffers a frame, whose payload is the parts joined, until the next Send or Flush, or until much is queued.
func (c *Conn) Queue(t Type, parts ...[]byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.queue(t, parts); err != nil || len(c.queued) < flushSize {
		return err
	}
	return c.flush()
}

func (c *Conn) queue(t Type, parts [][]byte) error {
	if c.writeErr != nil {
		return c.writeErr
	}
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size > MaxPayload {
		return fmt.Errorf("%w: frame of %d bytes", ErrProtocol, size)
	}
	c.queued = appendHeader(c.queued, t, size)
	for _, part := range parts {
		if len(part) < directSize {
			c.queued = append(c.queued, part...)
		} else if c.flush() == nil {
			_, c.writeErr = c.w.Write(part)
		}
	}
	return c.writeErr
}

func appendHeader(b []byte, t Type, size int) []byte {
	return binary.BigEndian.AppendUint32(append(b, byte(t)), uint32(size))
}

// Flush sends what is queued. Once a write has failed, every Flush returns that error.
func (c *Conn) Flush() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.flush()
}

func (c *Conn) flush() error {
	if c.writeErr == nil && len(c.queued) > 0 {
		_, c.writeErr = c.w.Write(c.queued)
	}
	c.queued = c.queued[:0]
	return c.writeErr
}

// FlushIfIdle flushes unless further frames have already arrived, so that the
// replies to a burst of requests share their system calls.
func (c *Conn) FlushIfIdle() error {
	if c.r.Buffered() > 0 {
		return nil
	}
	return c.Flush()
}

// Send sends a frame at once.
func (c *Conn) Send(t Type, parts ...[]byte) error {
	if err := c.Queue(t, parts...); err != nil {
		return err
	}
	return c.Flush()
}

// SendJSON sends a message as a frame of JSON.
func SendJSON[T any](c *Conn, t Type, message T) error {
	payload, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return c.Send(t, payload)
}
