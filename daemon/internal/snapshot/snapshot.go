// Package snapshot records a job's input as the job found it.
//
// A run's snapshot.json names it. Its files are either in the run's own
// snapshot/ folder, or in the content store that the caller's runs share.
package snapshot

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/tree"
)

const (
	manifestName = "snapshot.json"
	folderName   = "snapshot"
)

// A Snapshot is a tree that does not change. The zero value is an empty one.
type Snapshot struct {
	Entries []tree.Entry // in the order of tree.Compare, files with their hashes
	// Excluded lists what the default rules left out.
	Excluded []string
	// Added is about how many bytes taking it added to the content store.
	Added int64
	// Written are the paths of the objects that taking it added there.
	Written []string
	// Root names the tree in the content store. It is zero for a snapshot that is not there.
	Root  tree.Hash
	files keeper
}

// A keeper holds a snapshot's files.
type keeper interface {
	// begin prepares for the files among entries.
	begin(entries []tree.Entry) error
	// put stores a file, and sets its hash and size.
	put(e *tree.Entry, content io.Reader) error
	// end returns the name of the whole tree, if the keeper gives it one.
	end(entries []tree.Entry) (root string, err error)
	open(e *tree.Entry) (io.ReadCloser, error)
	// discard hears that a file is damaged, so that the next snapshot does not share it.
	discard(e *tree.Entry)
	io.Closer
}

type manifest struct {
	SHA256 string `json:"sha256"`
	// Tree is the root's object in the content store, or empty beside a snapshot/ folder.
	Tree     string   `json:"tree,omitzero"`
	Excluded []string `json:"excluded"`
}

// Load opens the snapshot of the run in runDir. The error is fs.ErrNotExist if
// the run has none.
func Load(runDir string) (*Snapshot, error) {
	m, err := atomicfile.ReadJSON[manifest](filepath.Join(runDir, manifestName))
	if err != nil {
		return nil, err
	}
	s := &Snapshot{Excluded: m.Excluded}
	if m.Tree == "" {
		s.files, s.Entries, err = loadFolder(filepath.Join(runDir, folderName))
	} else {
		s.files, s.Entries, err = loadTree(contentBeside(runDir), m.Tree)
		s.Root, _ = tree.ParseHash(m.Tree) // as loadTree did
	}
	if err != nil {
		return nil, fmt.Errorf("the snapshot of %s is damaged: %s", runDir, err.Error()) // and so not ErrNotExist
	}
	return s, nil
}

// Close releases the snapshot.
func (s *Snapshot) Close() error {
	if s.files == nil {
		return nil
	}
	return s.files.Close()
}

// Hash covers paths, kinds, executable bits, link targets and contents, and no times.
func (s *Snapshot) Hash() string {
	digest := sha256.New()
	for i := range s.Entries {
		e := &s.Entries[i]
		kind, value := "dir", ""
		switch {
		case e.Kind == tree.Symlink:
			kind, value = "symlink", e.Target
		case e.Kind == tree.File && e.Exec:
			kind, value = "executable", e.Hash.String()
		case e.Kind == tree.File:
			kind, value = "file", e.Hash.String()
		}
		digest.Write([]byte(kind + "\x00" + e.Path + "\x00" + value + "\x00"))
	}
	return tree.Hash(digest.Sum(nil)).String()
}

// Find returns the entry at path, or nil.
func (s *Snapshot) Find(path string) *tree.Entry {
	if i, found := tree.Find(s.Entries, path); found {
		return &s.Entries[i]
	}
	return nil
}

// Open returns a file's content. Reading fails at the end if that is not what was stored.
func (s *Snapshot) Open(e *tree.Entry) (io.ReadCloser, error) {
	content, err := s.files.open(e)
	if err != nil {
		return nil, fmt.Errorf("the stored copy of %q is lost: %s", e.Path, err.Error())
	}
	return &verified{ReadCloser: content, entry: e, digest: sha256.New(), keeper: s.files}, nil
}

// List implements tree.Source, so that a replay can take a snapshot of a snapshot.
func (s *Snapshot) List(tree.Filter) (tree.Listing, error) {
	return tree.Listing{Entries: append([]tree.Entry(nil), s.Entries...), Excluded: s.Excluded}, nil
}

// ReadEach implements tree.Source.
func (s *Snapshot) ReadEach(paths []string, use func(int, io.Reader) error) error {
	for i, path := range paths {
		content, err := s.Open(s.Find(path))
		if err != nil {
			return err
		}
		if err := errors.Join(use(i, content), content.Close()); err != nil {
			return err
		}
	}
	return nil
}
