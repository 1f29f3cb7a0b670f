// Package snapshot records a job's input as the job found it.
//
// A manifest names a snapshot. Its files are either beside that manifest,
// as a plain tree, or in the content store that the caller's runs share.
package snapshot

import (
	"bufio"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// A Snapshot is a tree that does not change. The zero value is an empty tree.
type Snapshot struct {
	// Entries are in the order of fstree.Compare. Files have their hashes, and in the
	// content store directories have those of their objects. After Take they have their stamps too.
	Entries []fstree.Entry
	// Excluded lists what the default rules left out.
	Excluded []string
	// Withheld lists, without a bound, the files that are left out for their credentials, or have lost those.
	Withheld []string
	// Absent and Stripped are, without a bound, what Take has left out by the default rules, and the files that it has stored without their credentials.
	Absent, Stripped []string
	// Secrets is Options.Secrets. Only Take sets it.
	Secrets *secret.Finder
	// Added is about how many bytes Take has added to the content store.
	Added int64
	// Written are the paths of the objects that Take has added to the content store.
	Written []string
	// Root names the tree in the content store. It is zero for a snapshot that is not there.
	Root   fstree.Hash
	files  blobStore
	unkept []fstree.Entry // the files that hold a secret's value, which only Take knows
	hash   string         // what Hash returns, if Take has worked it out
	cutoff time.Time      // when Take began, less the time that a write may take
}

// A blobStore holds a snapshot's files.
type blobStore interface {
	// put stores a file, and sets its hash and size.
	put(e *fstree.Entry, content io.Reader) error
	// putBytes is put for a file in memory. Both may be called from several goroutines.
	putBytes(e *fstree.Entry, data []byte) error
	// end returns the name of the whole tree, or zero if the blob store gives it none.
	end(entries []fstree.Entry) (root fstree.Hash, err error)
	open(e *fstree.Entry) (io.ReadCloser, error)
	// discard drops a file that is damaged, so that the next snapshot does not share it.
	discard(e *fstree.Entry)
	io.Closer
}

type manifest struct {
	SHA256 string `json:"sha256"`
	// Tree is the root's object in the content store, or empty beside a snapshot/ directory.
	Tree     string   `json:"tree,omitzero"`
	Excluded []string `json:"excluded"`
	Withheld []string `json:"withheld,omitzero"`
	// Modes says that the permissions in snapshot/ are those of the input. Format 1 kept only the executable bit.
	Modes bool `json:"modes,omitzero"`
}

// Load opens the snapshot in dir. The error is fs.ErrNotExist if there is none.
func Load(dir store.SnapshotDir) (*Snapshot, error) {
	m, err := store.ReadJSON[manifest](dir.Manifest())
	if err != nil {
		return nil, err
	}
	s := &Snapshot{Excluded: m.Excluded, Withheld: m.Withheld}
	if m.Tree == "" {
		s.files, s.Entries, err = loadDir(dir.Files(), m.Modes)
	} else {
		err = s.loadTree(&content{dir: dir.Content}, m.Tree)
	}
	if err != nil {
		return nil, fmt.Errorf("the snapshot of %s is damaged: %s", dir.Path, err.Error()) // This must not pass for ErrNotExist.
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

// Hash returns the snapshot's digest. That covers paths, kinds, executable bits, link targets
// and contents, and no times, hard links or other permissions.
func (s *Snapshot) Hash() string {
	if s.hash != "" {
		return s.hash
	}
	digest := sha256.New()
	text := bufio.NewWriterSize(digest, 16<<10) // No write to a hash fails.
	for i := range s.Entries {
		_, _ = text.Write(appendHashed(text.AvailableBuffer(), &s.Entries[i]))
	}
	_ = text.Flush()
	return fstree.Hash(digest.Sum(nil)).String()
}

// appendHashed appends what Hash covers of e: kind, path and value, each before a NUL.
func appendHashed(text []byte, e *fstree.Entry) []byte {
	kind := "dir\x00"
	switch {
	case e.Kind == fstree.Symlink:
		kind = "symlink\x00"
	case e.Kind == fstree.FIFO: // Only a checkpoint has one.
		kind = "fifo\x00"
	case e.Exec():
		kind = "executable\x00"
	case e.Kind == fstree.File:
		kind = "file\x00"
	}
	text = append(append(append(text, kind...), e.Path...), 0)
	if e.Kind == fstree.File {
		text = hex.AppendEncode(text, e.Hash[:])
	}
	return append(append(text, e.Target...), 0)
}

// Baseline returns what the source of a snapshot that has just been taken can be compared with later.
func (s *Snapshot) Baseline() *fstree.Baseline {
	return &fstree.Baseline{Entries: s.Entries, At: s.cutoff}
}

// Without returns a view of the snapshot that lacks some entries, and all beneath them. The view need not be closed.
func (s *Snapshot) Without(unwanted func(*fstree.Entry) bool) *Snapshot {
	view := *s
	view.Entries, view.hash = fstree.Without(slices.Clone(s.Entries), unwanted), ""
	return &view
}

// Find returns the entry at path, or nil.
func (s *Snapshot) Find(path string) *fstree.Entry {
	if i, found := fstree.Find(s.Entries, path); found {
		return &s.Entries[i]
	}
	return nil
}

// Open returns a file's content. Reading fails at the end if that is not what was stored.
// Several goroutines may call it at once.
func (s *Snapshot) Open(e *fstree.Entry) (io.ReadCloser, error) {
	content, err := s.files.open(e)
	if err != nil {
		return nil, fmt.Errorf("the stored copy of %q is lost: %s", e.Path, err.Error())
	}
	return &verified{ReadCloser: content, entry: e, digest: sha256.New(), blobs: s.files}, nil
}

// A verified reads a stored file, and fails at its end if it does not match its hash.
type verified struct {
	io.ReadCloser
	entry  *fstree.Entry
	digest hash.Hash
	blobs  blobStore
}

func (v *verified) Read(p []byte) (int, error) {
	n, err := v.ReadCloser.Read(p)
	v.digest.Write(p[:n])
	if errors.Is(err, io.EOF) && fstree.Hash(v.digest.Sum(nil)) != v.entry.Hash {
		v.blobs.discard(v.entry)
		err = fmt.Errorf("the stored copy of %q is damaged", v.entry.Path)
	}
	return n, err
}

// List implements fstree.Source, so that a replay can take a snapshot of a snapshot.
func (s *Snapshot) List(fstree.Filter) (fstree.Listing, error) {
	return fstree.Listing{Entries: append([]fstree.Entry(nil), s.Entries...), Excluded: s.Excluded}, nil
}

// GitStatus implements fstree.Source. A snapshot has been judged already, and lies in no repository.
func (*Snapshot) GitStatus(paths []string) ([]gitrepo.Status, error) {
	return make([]gitrepo.Status, len(paths)), nil
}

// ReadEach implements fstree.Source.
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

// unkept marks a file that holds the value of one of Options.Secrets. It has its hash, and is not stored.
const unkept fstree.Kind = 0xff

// setUnkeptAside takes the unkept files out of the snapshot, with those that have vanished.
func (s *Snapshot) setUnkeptAside() {
	for _, e := range s.Entries {
		if e.Kind == unkept {
			e.Kind = fstree.File
			s.unkept, s.Withheld = append(s.unkept, e), append(s.Withheld, s.Secrets.Mask(e.Path))
		}
	}
	slices.SortFunc(s.unkept, byPath)
	s.Entries = fstree.Without(s.Entries, func(e *fstree.Entry) bool { return e.Kind == vanished || e.Kind == unkept })
}

func byPath(a, b fstree.Entry) int { return fstree.Compare(a.Path, b.Path) }

// Withholds reports whether the source has something at path that the snapshot lacks, or has only in part.
func (s *Snapshot) Withholds(path string) bool {
	if _, found := fstree.Find(s.unkept, path); found {
		return true
	}
	return slices.ContainsFunc(s.Withheld, func(withheld string) bool { return path == withheld || fstree.Beneath(path, withheld) })
}

// WithUnkept returns a view of a snapshot that has just been taken from root. The view also has the files
// that hold a secret's value, and reads those from root, so that a comparison does not take them for deleted.
func (s *Snapshot) WithUnkept(root *fstree.Root) *Snapshot {
	if len(s.unkept) == 0 {
		return s
	}
	view := *s
	view.Entries = slices.Concat(s.Entries, s.unkept)
	slices.SortFunc(view.Entries, byPath)
	view.files = liveFiles{s.files, s.unkept, root}
	return &view
}

// liveFiles is a blob store that has some of its files only in their source.
type liveFiles struct {
	blobStore
	entries []fstree.Entry
	root    *fstree.Root
}

func (l liveFiles) open(e *fstree.Entry) (io.ReadCloser, error) {
	if _, found := fstree.Find(l.entries, e.Path); found {
		return l.root.Open(e.Path)
	}
	return l.blobStore.open(e)
}
