package fstree

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/agent-runner/agent-runner/internal/wire"
)

// A Source is a tree to take a snapshot of: a Root, or a Remote one that
// another process reads with its own rights.
type Source interface {
	io.Closer
	List(Filter) (Listing, error)
	// ReadEach calls use with each file's content in turn. A file that cannot
	// be read has a reader that fails. After an error from use, the Source is spent.
	ReadEach(paths []string, use func(i int, content io.Reader) error) error
}

// ReadEach implements Source.
func (f *Root) ReadEach(paths []string, use func(int, io.Reader) error) error {
	for i, path := range paths {
		content, err := f.openToRemember(path)
		if err != nil {
			content = io.NopCloser(failing{err})
		}
		err = use(i, content)
		content.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

type failing struct{ err error }

func (f failing) Read([]byte) (int, error) { return 0, f.err }

// The frames between a Remote and Serve:
//
//	list(Filter)  ->
//	              <-  entries... then listed(excluded paths), or refused or denied(why)
//	Fetch(path)   ->
//	              <-  content
const (
	// TypeFetch asks for a file's content. The guest protocol has it too.
	TypeFetch = wire.FirstFree + iota
	typeList
	typeEntries
	typeListed
	typeRefused
	typeDenied
)

// A DeniedError from Serve's open function arrives as one at the Remote.
type DeniedError string

func (e DeniedError) Error() string { return string(e) }

// Remote is the Source at the other end of a connection to Serve.
type Remote struct {
	io.Closer
	conn *wire.Conn
}

// NewRemote takes over a connection to Serve.
func NewRemote(socket io.ReadWriteCloser) *Remote { return &Remote{socket, wire.NewConn(socket)} }

// List implements Source.
func (r *Remote) List(filter Filter) (Listing, error) {
	if err := wire.SendJSON(r.conn, typeList, filter); err != nil {
		return Listing{}, err
	}
	var batches [][]byte // decoded at the end, into a slice that need not grow
	count := 0
	for {
		f, err := r.conn.Recv()
		if err != nil {
			return Listing{}, fmt.Errorf("the reader stopped: %w", err)
		}
		switch f.Type {
		case typeEntries:
			if count, err = countEntries(count, f.Payload); err != nil {
				return Listing{}, err
			}
			if len(f.Payload) > 0 { // or empty frames could take up memory without end
				batches = append(batches, slices.Clone(f.Payload))
			}
		case typeListed:
			excluded, err := wire.Decode[[]string](f)
			entries, entriesErr := decodeBatches(batches, count)
			return Listing{entries, excluded[:min(len(excluded), MaxExcluded)]}, errors.Join(err, entriesErr)
		case typeRefused:
			return Listing{}, errors.New(string(bytes.ToValidUTF8(f.Payload[:min(len(f.Payload), 2*MaxPath)], nil)))
		case typeDenied:
			return Listing{}, DeniedError(f.Payload[:min(len(f.Payload), 2*MaxPath)])
		default:
			return Listing{}, f.Unexpected()
		}
	}
}

// decodeBatches returns the count entries that batches hold, if they form a tree.
func decodeBatches(batches [][]byte, count int) (entries []Entry, err error) {
	entries = slices.Grow(entries, count)
	for _, batch := range batches {
		if entries, err = borrowEntries(entries, batch); err != nil {
			return nil, err
		}
	}
	return entries, CheckOrder(entries)
}

// ReadEach implements Source.
func (r *Remote) ReadEach(paths []string, use func(int, io.Reader) error) error {
	return Fetch(r.conn, paths, use)
}

// Fetch asks the peer for files, and calls use with each one's content. After
// an error the connection is out of step, and the caller must close it.
func Fetch(conn *wire.Conn, paths []string, use func(int, io.Reader) error) error {
	if len(paths) == 0 {
		return nil
	}
	asked := make(chan error, 1)
	go func() { // beside the reading, or both ends would stall on full buffers
		for _, path := range paths {
			if err := conn.Queue(TypeFetch, []byte(path)); err != nil {
				asked <- err
				return
			}
		}
		asked <- conn.Flush()
	}()
	for i := range paths {
		content := conn.Content()
		if err := use(i, content); err != nil {
			return err
		}
		extra, err := io.CopyN(io.Discard, content, 1)
		if _, broken := errors.AsType[*wire.BrokenError](err); extra > 0 || !broken && !errors.Is(err, io.EOF) {
			return errors.Join(fmt.Errorf("%w: %q did not end where it should", wire.ErrProtocol, paths[i]), err)
		}
	}
	return <-asked
}

// AnswerFetch sends the content that a TypeFetch frame asks for.
func (f *Root) AnswerFetch(conn *wire.Conn, request wire.Frame) error {
	return answerFetch(conn, request, f.Open)
}

func answerFetch(conn *wire.Conn, request wire.Frame, open func(string) (io.ReadCloser, error)) error {
	content, err := open(string(request.Payload))
	if err != nil {
		err = conn.SendBroken(err)
	} else {
		_, err = conn.SendContent(content)
		content.Close()
	}
	if err != nil {
		return err
	}
	return conn.FlushIfIdle()
}

// Serve answers a Remote until it hangs up. open supplies the folder at the
// first request, and its error is passed on.
func Serve(socket io.ReadWriter, open func() (*Root, error)) error {
	conn := wire.NewConn(socket)
	f, err := conn.Recv()
	if err != nil {
		return err
	}
	if f.Type != typeList {
		return f.Unexpected()
	}
	filter, err := wire.Decode[Filter](f)
	if err != nil {
		return err
	}
	folder, err := open()
	if denied, ok := errors.AsType[DeniedError](err); ok {
		return conn.Send(typeDenied, []byte(denied))
	}
	if err != nil {
		return conn.Send(typeRefused, []byte(err.Error()))
	}
	defer folder.Close()
	if err := folder.answerList(conn, filter); err != nil {
		return err
	}
	for {
		f, err := conn.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case f.Type != TypeFetch:
			return f.Unexpected()
		}
		if err := answerFetch(conn, f, folder.openToRemember); err != nil {
			return err
		}
	}
}

func (f *Root) answerList(conn *wire.Conn, filter Filter) error {
	found, err := f.survey(filter)
	if err != nil {
		return conn.Send(typeRefused, []byte(err.Error()))
	}
	var batch []byte
	excluded := found.each(func(e *Entry) {
		if batch = e.Append(batch); len(batch) >= wire.Chunk {
			if err == nil {
				err = conn.Queue(typeEntries, batch)
			}
			batch = batch[:0]
		}
	})
	if err == nil && len(batch) > 0 {
		err = conn.Queue(typeEntries, batch)
	}
	if err != nil {
		return err
	}
	return wire.SendJSON(conn, typeListed, excluded)
}
