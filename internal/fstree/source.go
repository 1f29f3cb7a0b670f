package fstree

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A Source is a tree to take a snapshot of: a Root, or a Remote one that
// another process reads with its own rights.
type Source interface {
	io.Closer
	List(Filter) (Listing, error)
	// ReadEach is a Contents. After an error from use, the Source cannot be used again.
	ReadEach(paths []string, use func(i int, content io.Reader) error) error
	// GitStatus returns what git knows about each path. The path of a directory must end in a slash.
	GitStatus(paths []string) ([]gitrepo.Status, error)
}

// A DeniedError is a refusal to read a tree. If Serve's open function returns one, the Remote gets a DeniedError too.
type DeniedError string

func (e DeniedError) Error() string { return string(e) }

// Remote is the Source at the other end of a connection to Serve.
//
//	list(Filter)  ->
//	              <-  entries, then listed(excluded paths)
//	Fetch(path)   ->
//	              <-  content
//	status(paths) ->
//	              <-  status(answers)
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
	entries, err := ReceiveEntries(r.conn, MaxEntries, maxPathBytes)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the reader stopped: %w", err)
	}
	if err != nil {
		return Listing{}, err
	}
	f, err := recv(r.conn)
	if err != nil {
		return Listing{}, err
	}
	if f.Type != typeListed {
		return Listing{}, f.Unexpected()
	}
	excluded, err := wire.Decode[[]string](f)
	if err != nil {
		return Listing{}, err
	}
	return Listing{entries, excluded[:min(len(excluded), MaxExcluded)]}, Check(entries)
}

// ReadEach implements Source.
func (r *Remote) ReadEach(paths []string, use func(int, io.Reader) error) error {
	return Fetch(r.conn)(paths, use)
}

// Serve answers a Remote until it hangs up. Serve calls open for the root at the first request, and sends any error of
// open to the Remote.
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
	root, err := open()
	if err != nil {
		return sendFailure(conn, err)
	}
	defer root.Close()
	if err := answerList(conn, root, filter); err != nil {
		return err
	}
	if filter.Project {
		// Load git's index now, while the peer is still busy with the list.
		_, _ = root.GitStatus([]string{".gitignore"})
	}
	for {
		f, err := conn.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case f.Type == TypeFetch:
			err = AnswerFetch(conn, f, root.ReadEach)
		case f.Type == typeGitStatus:
			err = answerGitStatus(conn, f, root)
		default:
			err = f.Unexpected()
		}
		if err != nil {
			return err
		}
	}
}

func answerList(conn *wire.Conn, root *Root, filter Filter) error {
	found, err := root.find(filter)
	if err != nil {
		return sendFailure(conn, err)
	}
	if err := sendEntries(conn, found.count, found.entries); err != nil {
		return err
	}
	return wire.SendJSON(conn, typeListed, found.excluded)
}

// gitBatch is how many paths one frame asks about. That many fit into a frame however long they are.
const gitBatch = wire.MaxPayload / (1 << 16) / 2

// A gitView caches what git knows about a Root. The zero value has read nothing yet.
type gitView struct {
	mu   sync.Mutex
	tree *gitrepo.Tree
}

// GitStatus implements Source, using the git settings of the user that the environment names. If git's files are
// damaged, a path counts as ignored and untracked, which keeps the most out of a copy.
func (r *Root) GitStatus(paths []string) ([]gitrepo.Status, error) {
	r.git.mu.Lock()
	defer r.git.mu.Unlock()
	if r.git.tree == nil {
		tree, err := gitrepo.Open(r.path, gitrepo.CurrentUser())
		if err != nil {
			return nil, err
		}
		r.git.tree = tree
	}
	statuses := make([]gitrepo.Status, len(paths))
	for i, path := range paths {
		var err error
		if statuses[i], err = r.git.tree.Status(strings.CutSuffix(path, "/")); err != nil {
			statuses[i].Ignored = true
		}
	}
	return statuses, nil
}

// ignores reports whether git ignores a path, which ends in a slash if it is a directory.
func (r *Root) ignores(path string) bool {
	statuses, err := r.GitStatus([]string{path})
	return err == nil && statuses[0].Ignored
}

// tracksBeneath reports whether git's index has a path in dir.
func (r *Root) tracksBeneath(dir string) bool {
	statuses, err := r.GitStatus([]string{dir + "/"})
	return err == nil && statuses[0].Tracked
}

// GitStatus implements Source.
func (r *Remote) GitStatus(paths []string) (statuses []gitrepo.Status, _ error) {
	for batch := range slices.Chunk(paths, gitBatch) {
		if err := r.conn.Send(typeGitStatus, []byte(strings.Join(batch, "\x00"))); err != nil {
			return nil, err
		}
		f, err := recv(r.conn)
		if err != nil {
			return nil, err
		}
		answers, err := wire.Decode[[]gitrepo.Status](f)
		if err != nil || f.Type != typeGitStatus || len(answers) != len(batch) {
			return nil, f.Unexpected()
		}
		statuses = append(statuses, answers...)
	}
	return statuses, nil
}

func answerGitStatus(conn *wire.Conn, request wire.Frame, root *Root) error {
	statuses, err := root.GitStatus(strings.Split(string(request.Payload), "\x00"))
	if err != nil {
		return sendFailure(conn, err)
	}
	return wire.SendJSON(conn, typeGitStatus, statuses)
}
