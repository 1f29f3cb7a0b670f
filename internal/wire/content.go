package wire

import (
	"errors"
	"io"
	"syscall"
)

// A file's content is any number of data frames, then either an end frame, or
// a broken frame that holds the errno which stopped the sender.

// A BrokenError reports that the sender could not read a file. The connection
// is still in step.
type BrokenError struct{ Errno syscall.Errno }

func (e *BrokenError) Error() string { return e.Errno.Error() }
func (e *BrokenError) Unwrap() error { return e.Errno }

// SendContent queues all of r. A failure to read is sent to the peer and
// returned as readErr. One goroutine at a time may call it.
func (c *Conn) SendContent(r io.Reader) (readErr, sendErr error) {
	if c.chunk == nil {
		c.chunk = make([]byte, Chunk)
	}
	for {
		n, err := r.Read(c.chunk)
		if n > 0 {
			if err := c.Queue(typeData, c.chunk[:n]); err != nil {
				return nil, err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil, c.Queue(typeEnd, nil)
		}
		if err != nil {
			return err, c.SendBroken(err)
		}
	}
}

// SendBroken queues, in place of a file's content, why there is none.
func (c *Conn) SendBroken(cause error) error {
	errno, ok := errors.AsType[syscall.Errno](cause)
	if !ok {
		errno = syscall.EIO
	}
	return c.Queue(typeBroken, []byte{byte(errno)})
}

// Content returns a reader of the file whose frames come next. It must be read
// to its end, or to a BrokenError, before the next Recv.
func (c *Conn) Content() io.Reader { return &content{conn: c} }

type content struct {
	conn *Conn
	rest []byte
	err  error
}

func (r *content) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.rest, r.err = r.next()
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// WriteTo spares io.Copy its buffer.
func (r *content) WriteTo(w io.Writer) (total int64, err error) {
	for {
		if len(r.rest) > 0 {
			n, err := w.Write(r.rest)
			total, r.rest = total+int64(n), r.rest[n:]
			if err != nil {
				return total, err
			}
		}
		if errors.Is(r.err, io.EOF) {
			return total, nil
		}
		if r.err != nil {
			return total, r.err
		}
		r.rest, r.err = r.next()
	}
}

func (r *content) next() ([]byte, error) {
	f, err := r.conn.Recv()
	switch {
	case err != nil:
		return nil, midStream(err)
	case f.Type == typeData:
		return f.Payload, nil
	case f.Type == typeEnd:
		return nil, io.EOF
	case f.Type == typeBroken && len(f.Payload) == 1:
		return nil, &BrokenError{syscall.Errno(f.Payload[0])}
	}
	return nil, f.Unexpected()
}
