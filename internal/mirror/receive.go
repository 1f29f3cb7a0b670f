package mirror

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// Receive applies what Send sends, and leaves the rest of the tree alone. It trusts
// the sender with nothing. What would make the tree grow by more than maxBytes of
// blocks, or fill its file system, is passed over: the error is then a *LeftOut.
//
// After any other error the connection is of no further use, and each file is either as
// it was or as it was sent. A step that someone else's change has made impossible
// does not stop the others, but is an error in the end.
func Receive(conn *wire.Conn, into *fstree.Root, maxBytes int64) error {
	r := receiver{conn: conn, writer: NewWriter(into, maxBytes)}
	if err := cmp.Or(r.run(), r.writer.Close(), r.conflict); err != nil || r.leftOut.Count == 0 {
		return err
	}
	return &r.leftOut
}

// LeftOut reports the entries that did not fit. It is an ErrTooLarge.
type LeftOut struct {
	Count int
	First string
}

func (e *LeftOut) Error() string {
	return fmt.Sprintf("%d entries did not fit, first %q", e.Count, e.First)
}

func (e *LeftOut) Unwrap() error { return ErrTooLarge }

func lacksRoom(err error) bool { return errors.Is(err, ErrTooLarge) || errors.Is(err, unix.ENOSPC) }

// maxPassedOver bounds the content that is read in vain, so that a stream must end.
const maxPassedOver = 64 << 30

type receiver struct {
	conn   *wire.Conn
	writer *Writer

	removals, names, pathBytes int
	links                      []string // of the next step
	conflict                   error
	leftOut                    LeftOut
	passedOver                 int64
}

func (r *receiver) run() error {
	for {
		f, err := r.next()
		switch {
		case err != nil:
		case f.Type == typeRemove && r.names == 0:
			err = r.remove(f)
		case f.Type == typeLink && fstree.ValidPath(string(f.Payload)):
			r.links = append(r.links, string(f.Payload))
			err = r.count(&r.names, len(f.Payload))
		case f.Type == typeStep:
			err = r.step(f)
		case f.Type == typeDone && len(r.links) == 0:
			return nil
		default:
			err = f.Unexpected()
		}
		if err != nil {
			return err
		}
	}
}

func (r *receiver) next() (wire.Frame, error) {
	f, err := r.conn.Recv()
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err == nil && f.Type == typeFailed {
		err = fmt.Errorf("the sender of the files failed: %q", f.Payload[:min(len(f.Payload), maxReason)])
	}
	return f, err
}

func (r *receiver) count(counter *int, pathBytes int) error {
	*counter, r.pathBytes = *counter+1, r.pathBytes+pathBytes
	if *counter > fstree.MaxEntries {
		return fstree.ErrTooMany
	}
	if r.pathBytes > maxPathBytes {
		return fmt.Errorf("%w: their paths alone have more than %d MiB", ErrTooLarge, maxPathBytes>>20)
	}
	return nil
}

func (r *receiver) parse(f wire.Frame, counter *int) (*Step, error) {
	h, err := wire.Parse[header](f)
	if err != nil {
		return nil, err
	}
	if !h.valid() || h.Kind != fstree.File && len(r.links) > 0 {
		return nil, fmt.Errorf("%w: %w", wire.ErrProtocol, fstree.ErrMalformed)
	}
	h.Links, r.links = r.links, nil
	return (*Step)(&h), r.count(counter, len(h.Path)+len(h.Target))
}

func (r *receiver) remove(f wire.Frame) error {
	s, err := r.parse(f, &r.removals)
	if err != nil {
		return err
	}
	return r.writer.Remove(&s.Entry)
}

func (r *receiver) step(f wire.Frame) error {
	s, err := r.parse(f, &r.names)
	if err != nil {
		return err
	}
	unread := s.hasData()
	var broken error // the stream
	err = r.writer.Apply(s, func(write func(int64, []byte) error) (full error) {
		unread, broken = false, r.content(s.Size, func(offset int64, data []byte) error {
			if full != nil {
				return r.passOver(offset, data)
			}
			err := write(offset, data)
			if lacksRoom(err) {
				full, err = err, nil
			}
			return err
		})
		return cmp.Or(broken, full)
	})
	switch {
	case broken != nil:
		return err
	case lacksRoom(err):
		r.leftOut = LeftOut{r.leftOut.Count + 1, cmp.Or(r.leftOut.First, s.Path)}
	case Gone(err):
		r.conflict = cmp.Or(r.conflict, err)
	default:
		return err
	}
	if unread {
		return r.content(s.Size, r.passOver)
	}
	return nil
}

func (r *receiver) passOver(_ int64, data []byte) error {
	if r.passedOver += int64(max(len(data), fstree.BlockSize)); r.passedOver > maxPassedOver {
		return ErrTooLarge
	}
	return nil
}

func (r *receiver) content(size int64, write func(offset int64, data []byte) error) error {
	for end := int64(0); ; {
		f, err := r.next()
		if err != nil || f.Type == typeEnd {
			return err
		}
		if f.Type != typeData || len(f.Payload) <= offsetSize {
			return f.Unexpected()
		}
		offset, data := int64(binary.BigEndian.Uint64(f.Payload)), f.Payload[offsetSize:]
		if offset < end || offset%fstree.BlockSize != 0 || offset > size-int64(len(data)) {
			return fmt.Errorf("%w: data out of place", wire.ErrProtocol)
		}
		if err := write(offset, data); err != nil {
			return err
		}
		end = offset + int64(len(data))
	}
}
