package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options say what to take, and where to keep it.
type Options struct {
	// Source may be nil, for a workspace of Overlay alone.
	Source fstree.Source
	Filter fstree.Filter
	// CacheKey, unless empty, names the source, so that files which have not
	// changed since its last snapshot are not read again.
	CacheKey string
	Overlay  map[string]rpc.File
	MaxBytes int64
	RunDir   string
	// RunsDir names the content store for a RunDir that is a checkpoint's, and so lies elsewhere.
	RunsDir string
	// SelfContained keeps the files in the run's folder.
	SelfContained bool
}

// A TooLargeError reports more than Options.MaxBytes.
type TooLargeError struct{ MaxBytes int64 }

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("the workspace holds more than limits.disk_mb (%d MiB)", e.MaxBytes>>20)
}

// Take makes and records a snapshot.
func Take(ctx context.Context, o Options) (_ *Snapshot, err error) {
	began := time.Now()
	content := contentBeside(o.RunDir)
	if o.RunsDir != "" {
		content = contentOf(o.RunsDir)
	}
	if o.SelfContained {
		o.CacheKey = ""
	}
	loaded := make(chan *statCache, 1)
	go func() { loaded <- loadStatCache(content, o.CacheKey, began) }() // while the source lists
	var listing fstree.Listing
	if o.Source != nil {
		listing, err = o.Source.List(o.Filter)
	}
	cache := <-loaded
	if err != nil {
		return nil, err
	}
	s := &Snapshot{Excluded: listing.Excluded}
	if s.Entries, err = overlay(listing.Entries, o.Overlay, began); err != nil {
		return nil, err
	}
	if o.SelfContained {
		s.files = &folder{path: filepath.Join(o.RunDir, folderName)}
	} else {
		unlock, err := content.lock(unix.LOCK_SH)
		if err != nil {
			return nil, err
		}
		defer unlock()
		s.files = content
	}
	if err = s.putFiles(ctx, &o, cache); err == nil {
		err = s.record(o.RunDir)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close(), fstree.Remove(filepath.Join(o.RunDir, folderName)))
	}
	s.Added, s.Written = content.added, content.written
	cache.save(s.Entries)
	for i := range s.Entries {
		s.Entries[i].Stamp = fstree.Stamp{} // the host's inode numbers are no guest's business
	}
	return s, nil
}

// putFiles gives each file its hash, and reads and stores those that the cache does not know.
func (s *Snapshot) putFiles(ctx context.Context, o *Options, cache *statCache) error {
	var size int64
	for i := range s.Entries {
		if size += min(s.Entries[i].Size, o.MaxBytes+1); size > o.MaxBytes {
			return &TooLargeError{o.MaxBytes}
		}
	}
	if err := s.files.begin(s.Entries); err != nil {
		return err
	}
	var given, unread []*fstree.Entry
	room := o.MaxBytes
	for i := range s.Entries {
		e := &s.Entries[i]
		e.Hash = fstree.Hash{} // the source's word for it counts for nothing
		_, overlaid := o.Overlay[e.Path]
		switch {
		case e.Kind == fstree.Dir:
			cache.recall(e)
		case e.Kind != fstree.File:
		case overlaid:
			given = append(given, e)
		case cache.recall(e):
			room -= e.Size
		default:
			unread = append(unread, e)
		}
	}
	for _, e := range given {
		if err := s.files.putBytes(e, o.Overlay[e.Path].Content); err != nil {
			return err
		}
		room -= e.Size
	}
	if len(unread) == 0 {
		return nil
	}
	if err := copyFiles(ctx, o, s.files, unread, room); err != nil {
		return err
	}
	if slices.ContainsFunc(unread, func(e *fstree.Entry) bool { return e.Kind == vanished }) {
		s.Entries = slices.DeleteFunc(s.Entries, func(e fstree.Entry) bool { return e.Kind == vanished })
	}
	return nil
}

// record finishes the stored tree, and writes the manifest that names it.
func (s *Snapshot) record(runDir string) (err error) {
	hashed := make(chan string)
	go func() { hashed <- s.Hash() }() // end changes only folders' hashes, which this leaves out
	s.Root, err = s.files.end(s.Entries)
	if s.hash = <-hashed; err != nil {
		return err
	}
	m := manifest{SHA256: s.hash, Excluded: s.Excluded}
	if s.Root != (fstree.Hash{}) {
		m.Tree = s.Root.String()
	}
	return atomicfile.WriteJSON(filepath.Join(runDir, manifestName), m)
}

// overlay lays the request's files over a listing.
func overlay(entries []fstree.Entry, files map[string]rpc.File, now time.Time) ([]fstree.Entry, error) {
	added := map[string]fstree.Entry{}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		file := fstree.Entry{Path: path, Kind: fstree.File, Exec: files[path].Executable, Size: int64(len(files[path].Content)), MTime: now.UnixNano()}
		if i, found := fstree.Find(entries, path); !found {
			added[path] = file
		} else if entries[i].Kind == fstree.Dir {
			return nil, fmt.Errorf("workspace.files has %q, which is a folder in the source", path)
		} else {
			entries[i] = file
		}
		for dir, _ := fstree.Split(path); dir != ""; dir, _ = fstree.Split(dir) {
			if i, found := fstree.Find(entries, dir); !found {
				added[dir] = fstree.Entry{Path: dir, Kind: fstree.Dir, MTime: now.UnixNano()}
			} else if entries[i].Kind != fstree.Dir {
				return nil, fmt.Errorf("workspace.files has %q, but %q is no folder in the source", path, dir)
			}
		}
	}
	if len(added) > 0 {
		entries = slices.AppendSeq(entries, maps.Values(added))
		slices.SortFunc(entries, func(a, b fstree.Entry) int { return fstree.Compare(a.Path, b.Path) })
	}
	return entries, nil
}
