package mirror

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// Receive applies what Send sends, and leaves the rest of the tree alone. It trusts
// the sender with nothing. If the tree would grow by more than maxBytes of blocks,
// the error is ErrTooLarge.
//
// After an error the connection is of no further use, and each file is either as
// it was or as it was sent. A step that someone else's change has made impossible
// does not stop the others, but is an error in the end.
func Receive(conn *wire.Conn, into *tree.Folder, maxBytes int64) error {
	r := receiver{conn: conn, writer: NewWriter(into, maxBytes)}
	return cmp.Or(r.run(), r.writer.Close(), r.conflict)
}

type receiver struct {
	conn   *wire.Conn
	writer *Writer

	removals, names, pathBytes int
	links                      []string // of the next step
	conflict                   error
}

func (r *receiver) run() error {
	for {
		f, err := r.next()
		switch {
		case err != nil:
		case f.Type == typeRemove && r.names == 0:
			err = r.remove(f)
		case f.Type == typeLink && tree.ValidPath(string(f.Payload)):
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
	if *counter > tree.MaxEntries {
		return tree.ErrTooMany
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
	if !h.valid() || h.Kind != tree.File && len(r.links) > 0 {
		return nil, fmt.Errorf("%w: %w", wire.ErrProtocol, tree.ErrMalformed)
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
	err = r.writer.Apply(s, func(write func(int64, []byte) error) error {
		unread = false
		return r.content(s.Size, write)
	})
	if !Gone(err) {
		return err
	}
	if r.conflict = cmp.Or(r.conflict, err); !unread {
		return nil
	}
	// Charged all the same, or the stream need never end.
	return r.content(s.Size, func(_ int64, data []byte) error { return r.writer.spend(int64(max(len(data), tree.BlockSize))) })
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
		if offset < end || offset%tree.BlockSize != 0 || offset > size-int64(len(data)) {
			return fmt.Errorf("%w: data out of place", wire.ErrProtocol)
		}
		if err := write(offset, data); err != nil {
			return err
		}
		end = offset + int64(len(data))
	}
}
