package snapshot

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options say what to take, and where to keep it.
type Options struct {
	// Source may be nil, for a workspace of Overlay alone.
	Source tree.Source
	Filter tree.Filter
	// CacheKey, unless empty, names the source, so that files which have not
	// changed since its last snapshot are not read again.
	CacheKey string
	Overlay  map[string]rpc.File
	MaxBytes int64
	RunDir   string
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
	var listing tree.Listing
	if o.Source != nil {
		if listing, err = o.Source.List(o.Filter); err != nil {
			return nil, err
		}
	}
	s := &Snapshot{Excluded: listing.Excluded}
	if s.Entries, err = overlay(listing.Entries, o.Overlay, began); err != nil {
		return nil, err
	}
	var cache statCache
	if o.SelfContained {
		s.files = &folder{path: filepath.Join(o.RunDir, folderName)}
	} else {
		content := contentBeside(o.RunDir)
		unlock, err := content.lock(unix.LOCK_SH)
		if err != nil {
			return nil, err
		}
		defer func() { unlock(); s.Added, s.Written = content.added, content.written }()
		s.files, cache = content, loadStatCache(content, o.CacheKey)
	}
	t := taker{Options: &o, snapshot: s, room: o.MaxBytes, reader: bufio.NewReader(nil)}
	root, err := t.store(ctx, &cache)
	if err == nil {
		err = atomicfile.WriteJSON(filepath.Join(o.RunDir, manifestName), manifest{s.Hash(), root, s.Excluded})
	}
	if err != nil {
		return nil, errors.Join(err, s.Close(), tree.Remove(filepath.Join(o.RunDir, folderName)))
	}
	s.Root, _ = tree.ParseHash(root) // a folder has none
	cache.save(s.Entries, began)
	for i := range s.Entries {
		s.Entries[i].Stamp = tree.Stamp{} // the host's inode numbers are no guest's business
	}
	return s, nil
}

type taker struct {
	*Options
	snapshot *Snapshot
	room     int64 // of MaxBytes
	reader   *bufio.Reader
}

func (t *taker) store(ctx context.Context, cache *statCache) (root string, err error) {
	s := t.snapshot
	var size int64
	for i := range s.Entries {
		if size += min(s.Entries[i].Size, t.MaxBytes+1); size > t.MaxBytes {
			return "", &TooLargeError{t.MaxBytes}
		}
	}
	if err := s.files.begin(s.Entries); err != nil {
		return "", err
	}
	var paths []string
	var unread []*tree.Entry
	for i := range s.Entries {
		e := &s.Entries[i]
		given, overlaid := t.Overlay[e.Path]
		switch {
		case e.Kind != tree.File:
		case overlaid:
			if err := t.put(e, bytes.NewReader(given.Content)); err != nil {
				return "", err
			}
		case cache.recall(e):
			t.room -= e.Size
		default:
			paths, unread = append(paths, e.Path), append(unread, e)
		}
	}
	if len(paths) > 0 {
		err := t.Source.ReadEach(paths, func(i int, content io.Reader) error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return t.put(unread[i], content)
		})
		if err != nil {
			return "", err
		}
	}
	s.Entries = slices.DeleteFunc(s.Entries, func(e tree.Entry) bool { return e.Kind == vanished })
	return s.files.end(s.Entries)
}

// vanished marks a file that was deleted between the listing and the reading.
const vanished tree.Kind = 0

func (t *taker) put(e *tree.Entry, content io.Reader) error {
	// The size in the listing is only a claim.
	t.reader.Reset(io.LimitReader(content, t.room+1))
	if _, err := t.reader.Peek(1); errors.Is(err, fs.ErrNotExist) {
		e.Kind = vanished
		return nil
	} else if err != nil && !errors.Is(err, io.EOF) {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		return &fs.PathError{Op: "read", Path: e.Path, Err: err}
	}
	if err := t.snapshot.files.put(e, struct{ io.Reader }{t.reader}); err != nil {
		return err
	}
	if t.room -= e.Size; t.room < 0 {
		return &TooLargeError{t.MaxBytes}
	}
	return nil
}

// overlay lays the request's files over a listing.
func overlay(entries []tree.Entry, files map[string]rpc.File, now time.Time) ([]tree.Entry, error) {
	added := map[string]tree.Entry{}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		file := tree.Entry{Path: path, Kind: tree.File, Exec: files[path].Executable, Size: int64(len(files[path].Content)), MTime: now.UnixNano()}
		if i, found := tree.Find(entries, path); !found {
			added[path] = file
		} else if entries[i].Kind == tree.Dir {
			return nil, fmt.Errorf("workspace.files has %q, which is a folder in the source", path)
		} else {
			entries[i] = file
		}
		for dir, _ := tree.Split(path); dir != ""; dir, _ = tree.Split(dir) {
			if i, found := tree.Find(entries, dir); !found {
				added[dir] = tree.Entry{Path: dir, Kind: tree.Dir, MTime: now.UnixNano()}
			} else if entries[i].Kind != tree.Dir {
				return nil, fmt.Errorf("workspace.files has %q, but %q is no folder in the source", path, dir)
			}
		}
	}
	if len(added) > 0 {
		entries = slices.AppendSeq(entries, maps.Values(added))
		slices.SortFunc(entries, func(a, b tree.Entry) int { return tree.Compare(a.Path, b.Path) })
	}
	return entries, nil
}
