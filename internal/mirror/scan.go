// Package mirror makes exact copies of a tree: permissions, times, empty
// folders, symlinks and hard links. Sockets, pipes and devices are skipped, no
// copy is setuid or setgid, and the root's own mode and time stay its owner's.
//
// Send and Receive copy over a connection. They are made of Scan, Diff, Reader
// and Writer, which serve any other way to keep a tree.
//
// A job may be changing the tree meanwhile. Every call names one entry in an
// open folder, and follows no symlink.
package mirror

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A Mode is the bits that chmod sets.
type Mode uint32

// Copied are the bits of a Mode that a copy gets.
const Copied Mode = 0o1777

func modeOf(st *unix.Stat_t) Mode { return Mode(st.Mode & 0o7777) }

// An Entry is a folder, a file or a symlink.
type Entry struct {
	fstree.Entry
	Mode Mode // zero for a symlink
	// Link is the first path of a file that has several, and empty at that first.
	Link string
	// Space is what it takes of the disk, where that was listed.
	Space int64
}

// A Listing is a tree at one time.
type Listing struct {
	Entries []Entry // in the order of fstree.Compare
}

// Scan lists a tree, so that Send can tell later what has changed.
func Scan(root *fstree.Root) (*Listing, error) {
	var clock unix.Timespec // the one that stamps files
	if err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &clock); err != nil {
		return nil, err
	}
	entries, err := List(root, nil)
	if err != nil {
		return nil, err
	}
	// The content must tell where an edit may leave the stamp as it was: in the same
	// tick as the file's last, and on tmpfs through a mapping.
	var volume unix.Statfs_t
	unstamped := unix.Fstatfs(root.FD(), &volume) == nil && volume.Type == unix.TMPFS_MAGIC
	reader := NewReader(root)
	hashes := map[string]fstree.Hash{}
	for i := range entries {
		e := &entries[i]
		if e.Link != "" {
			e.Hash = hashes[e.Link]
		} else if e.Kind == fstree.File && (unstamped || !settled(e.Stamp.CTime, clock.Nano())) {
			if e.Hash, err = reader.fingerprint(e.Path); err != nil && !Gone(err) {
				return nil, errors.Join(err, reader.Close())
			}
			hashes[e.Path] = e.Hash
		}
	}
	return &Listing{entries}, reader.Close()
}

func settled(ctime, now int64) bool {
	if ctime%int64(time.Second) == 0 { // a file system that counts in seconds
		now -= int64(2 * time.Second)
	}
	return ctime < now
}

// fingerprint stands for a file's content, and costs nothing for its holes.
func (r *Reader) fingerprint(path string) (fstree.Hash, error) {
	f, err := r.Open(path)
	if err != nil {
		return fstree.Hash{}, err
	}
	defer f.Close()
	digest := sha256.New()
	err = f.pieces(r.buffer(), func(offset int64, data []byte) error {
		digest.Write(binary.AppendVarint(binary.AppendVarint(nil, offset), int64(len(data))))
		digest.Write(data)
		return nil
	})
	return fstree.Hash(digest.Sum(nil)), err
}

// List returns a tree's entries, and reads no file. If enter is not nil, only the
// folders that it accepts are looked into, and a path that is too long is no error.
func List(root *fstree.Root, enter func(path string) bool) ([]Entry, error) {
	l := lister{cursor: cursor{root: root}, wanted: enter, firsts: map[[2]uint64]string{}, scratch: make([]byte, 32<<10)}
	if err := errors.Join(l.list(""), l.close()); err != nil {
		return nil, err
	}
	return l.entries, nil
}

type lister struct {
	cursor
	wanted  func(path string) bool
	entries []Entry
	firsts  map[[2]uint64]string // by device and inode
	scratch []byte
}

func (l *lister) list(path string) error {
	dir, err := l.enter(path)
	var names []string
	if err == nil {
		names, err = dir.names(l.scratch, fstree.MaxEntries+1)
	}
	switch {
	case Gone(err):
		return nil
	case err != nil:
		return failed("list", path, err)
	case len(names) > fstree.MaxEntries:
		return fstree.ErrTooMany
	}
	slices.Sort(names)
	for _, name := range names {
		e, err := l.describe(dir.fd, name, fstree.Join(path, name))
		switch {
		case Gone(err) || e.Kind == fstree.Special:
			continue
		case err != nil:
			return failed("stat", e.Path, err)
		case len(l.entries) == fstree.MaxEntries:
			return fstree.ErrTooMany
		case l.wanted == nil && !fstree.ValidPath(e.Path):
			return failed("stat", e.Path, unix.ENAMETOOLONG)
		}
		l.entries = append(l.entries, e)
		if e.Kind == fstree.Dir && (l.wanted == nil || l.wanted(e.Path)) {
			if err := l.list(e.Path); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *lister) describe(parent int, name, path string) (Entry, error) {
	e := Entry{Entry: fstree.Entry{Path: path}}
	st, err := lstat(parent, name)
	if err != nil {
		return e, err
	}
	e.Kind, e.MTime, e.Mode, e.Space = kindOf(&st), st.Mtim.Nano(), modeOf(&st), st.Blocks*512
	switch e.Kind {
	case fstree.File:
		e.Size, e.Stamp = st.Size, fstree.Stamp{Dev: st.Dev, Ino: st.Ino, CTime: st.Ctim.Nano()}
		if inode := [2]uint64{st.Dev, st.Ino}; st.Nlink > 1 {
			if e.Link = l.firsts[inode]; e.Link == "" {
				l.firsts[inode] = path
			}
		}
	case fstree.Symlink:
		n, err := unix.Readlinkat(parent, name, l.scratch[:fstree.MaxPath])
		if errors.Is(err, unix.EINVAL) { // it is a symlink no longer
			err = unix.ENOENT
		}
		if err != nil {
			return e, err
		}
		e.Mode, e.Target = 0, string(l.scratch[:n])
	case fstree.Dir, fstree.Special:
	}
	return e, nil
}

func lstat(parent int, name string) (st unix.Stat_t, err error) {
	err = unix.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW)
	return st, err
}

func kindOf(st *unix.Stat_t) fstree.Kind {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return fstree.Dir
	case unix.S_IFREG:
		return fstree.File
	case unix.S_IFLNK:
		return fstree.Symlink
	}
	return fstree.Special
}

// Gone reports whether err says that a path no longer leads to what it did.
func Gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

func failed(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}
