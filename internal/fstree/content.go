package fstree

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// The frame types of this package. They lie below wire.FirstFree, so that any protocol can carry a tree.
const (
	typeData   wire.Type = iota + 1
	typeHole             // eight bytes: the length of a run of zeros
	typeEnd              // the end of a file's content
	typeBroken           // in place of typeEnd, one byte: the errno that stopped the sender
	typeCount            // four bytes: the number of entries that follow
	typeEntries
	typeActions
	typeFailed // in place of any other frame: the sender's error message
	// TypeFetch asks for the content of the file whose path it holds.
	TypeFetch
	typeList
	typeListed
	typeDenied
	typeGitStatus // NUL-separated paths, or the answers in JSON
	typeReport    // a Replica's report
)

// maxFileSize bounds the size that a peer may claim for a file, so that sums cannot overflow.
const maxFileSize = 1 << 60

// A BrokenError reports that a file could not be read. A connection that delivers one is still usable.
type BrokenError struct{ Errno syscall.Errno }

func (e *BrokenError) Error() string { return e.Errno.Error() }
func (e *BrokenError) Unwrap() error { return e.Errno }

func brokenBy(cause error) *BrokenError {
	errno, ok := errors.AsType[syscall.Errno](cause)
	if !ok {
		errno = syscall.EIO
	}
	return &BrokenError{errno}
}

// SendContent queues a file's whole content. A failure to read the file is sent to the peer, and returned as readErr.
func SendContent(conn *wire.Conn, content io.Reader) (readErr, sendErr error) {
	var sent int64
	skipTo := func(offset int64) error {
		if offset == sent {
			return nil
		}
		return conn.Queue(typeHole, binary.BigEndian.AppendUint64(nil, uint64(offset-sent)))
	}
	size, err := EachPiece(content, func(offset int64, piece []byte) error {
		if sendErr = skipTo(offset); sendErr == nil {
			sendErr = conn.Queue(typeData, piece)
		}
		sent = offset + int64(len(piece))
		return sendErr
	})
	switch {
	case sendErr != nil:
		return nil, sendErr
	case err != nil:
		return err, conn.Queue(typeBroken, []byte{byte(brokenBy(err).Errno)})
	}
	if err := skipTo(size); err != nil {
		return nil, err
	}
	return nil, conn.Queue(typeEnd, nil)
}

// recv returns the next frame of a transfer that is not over, so an EOF or a failure frame is an error.
func recv(conn *wire.Conn) (wire.Frame, error) {
	f, err := conn.Recv()
	switch {
	case errors.Is(err, io.EOF):
		return f, io.ErrUnexpectedEOF
	case err == nil && f.Type == typeFailed:
		return f, errors.New(reasonIn(f))
	case err == nil && f.Type == typeDenied:
		return f, DeniedError(reasonIn(f))
	}
	return f, err
}

// An incoming reads the content of the file whose frames come next on a connection.
type incoming struct {
	conn  *wire.Conn
	data  []byte
	zeros int64
	size  int64
	err   error
}

// fill receives frames until there are bytes, zeros or an error to return.
func (in *incoming) fill() {
	for len(in.data) == 0 && in.zeros == 0 && in.err == nil {
		f, err := recv(in.conn)
		switch {
		case err != nil:
			in.err = err
		case f.Type == typeData && len(f.Payload) > 0:
			in.data = f.Payload
		case f.Type == typeHole && len(f.Payload) == 8 && binary.BigEndian.Uint64(f.Payload) <= uint64(max(maxFileSize-in.size, 0)):
			in.zeros = int64(binary.BigEndian.Uint64(f.Payload))
		case f.Type == typeEnd:
			in.err = io.EOF
		case f.Type == typeBroken && len(f.Payload) == 1:
			in.err = &BrokenError{syscall.Errno(f.Payload[0])}
		default:
			in.err = f.Unexpected()
		}
		in.size += in.zeros + int64(len(in.data))
	}
}

func (in *incoming) Read(p []byte) (int, error) {
	in.fill()
	switch {
	case in.zeros > 0:
		p = p[:min(int64(len(p)), in.zeros)]
		clear(p)
		in.zeros -= int64(len(p))
		return len(p), nil
	case len(in.data) > 0:
		n := copy(p, in.data)
		in.data = in.data[n:]
		return n, nil
	}
	return 0, in.err
}

func (in *incoming) skipHole() (skipped int64) {
	for in.fill(); in.zeros > 0; in.fill() {
		skipped, in.zeros = skipped+in.zeros, 0
	}
	return skipped
}

// finish checks that the content has been read to its end, so that the connection is at the next file.
func (in *incoming) finish(path string) error {
	in.fill()
	if _, broken := errors.AsType[*BrokenError](in.err); broken || errors.Is(in.err, io.EOF) {
		return nil
	}
	if in.err != nil {
		return in.err
	}
	return fmt.Errorf("%w: %q did not end where it should", wire.ErrProtocol, path)
}

// received returns the Contents that a peer is sending. The files must be asked for in the order in which they come.
func received(conn *wire.Conn) Contents {
	return func(paths []string, use func(int, io.Reader) error) error {
		for i, path := range paths {
			content := &incoming{conn: conn}
			if err := use(i, content); err != nil {
				return err
			}
			if err := content.finish(path); err != nil {
				return err
			}
		}
		return nil
	}
}
