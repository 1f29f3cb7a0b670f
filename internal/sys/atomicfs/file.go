// Package atomicfs changes files and directories so that a reader, or a crash of the writer, finds either
// all of the old content or all of the new. It also has the syncs and the locks that such changes need.
//
// What it creates is private to its owner. It makes bare system calls where a job's path leads
// through it, because os.OpenFile spends five more on each file in trying the poller.
package atomicfs

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// TempPrefix starts the name of a file that is still being written.
const TempPrefix = ".new-"

const createFlags = unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC

// A SyncMode says what a power cut may leave of a file that has just been replaced.
type SyncMode int

const (
	// Unordered may leave the file empty. It suits a file whose old content is not on the disk either.
	Unordered SyncMode = iota
	// Ordered leaves the old content or the new where a rename sees to that, as on ext4.
	// It starts the disk's work, and does not wait for it.
	Ordered
	// Synced leaves the old content or the new on any file system. It waits for the disk.
	Synced
	// Durable leaves the new content. It also syncs the file's directory.
	Durable
)

// Replace puts data at path, in a directory that exists.
func Replace(path string, data []byte, mode SyncMode) error {
	return ReplaceVia(filepath.Dir(path)+"/"+TempPrefix+rand.Text(), path, data, mode)
}

// ReplaceVia is Replace by way of a name in the same directory, which must be free. A crash can leave that.
func ReplaceVia(temp, path string, data []byte, mode SyncMode) error {
	if err := create(temp, data, mode >= Synced); err != nil {
		return err
	}
	if mode == Unordered && Exchange(temp, path) == nil { // ext4 starts a write for a rename, and none for an exchange
		_ = sys.Unlink(temp) // The temporary name has the old content, which nobody reads.
		return nil
	}
	if err := sys.Rename(temp, path); err != nil {
		_ = sys.Unlink(temp) // the first error is the one that matters
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	if mode == Durable {
		return Sync(filepath.Dir(path))
	}
	return nil
}

// Write is Replace that first makes the file's directory, if that is missing.
func Write(path string, data []byte, mode SyncMode) error {
	return InDir(filepath.Dir(path), func() error { return Replace(path, data, mode) })
}

// Remove deletes a file, if it exists, so that no power cut brings it back.
func Remove(path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return Sync(filepath.Dir(path))
}

// InDir calls do. If that fails with fs.ErrNotExist, InDir makes dir and calls do once more.
func InDir(dir string, do func() error) error {
	if err := do(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return do()
}

// Exchange swaps what two paths name, in one step.
func Exchange(a, b string) error {
	return sys.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
}

// Create writes a new file in place. It suits a file that nobody looks for until it is whole.
func Create(path string, data []byte) error { return create(path, data, false) }

func create(path string, data []byte, sync bool) error {
	fd, err := sys.Open(path, createFlags, 0o600)
	if err != nil {
		return &fs.PathError{Op: "create", Path: path, Err: err}
	}
	_, err = writeAll(fd, data)
	if sync && err == nil {
		err = sys.Fsync(fd)
	}
	errClose := unix.Close(fd)
	if err := cmp.Or(err, errClose); err != nil {
		_ = sys.Unlink(path) // the first error is the one that matters
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

func writeAll(fd int, data []byte) (written int, _ error) {
	for written < len(data) {
		n, err := sys.Write(fd, data[written:])
		if err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

// Unnamed returns an empty file on the file system of dir, which goes when it is closed.
func Unnamed(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, TempPrefix)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil && !errors.Is(err, fs.ErrNotExist) { // a Sweep may have been first
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// A Draft is a file that gets its name only once it is whole. Until then it has none, which takes
// one change to a directory where a rename takes three. Without O_TMPFILE it has a temporary name.
type Draft struct {
	at, fd int
	prefix string
	temp   string // the temporary name, once the draft has one
}

// canLink reports whether /proc is there to give an open file a name.
var canLink = sync.OnceValue(func() bool {
	_, err := os.Lstat("/proc/self/fd")
	return err == nil
})

// NewDraft starts a file, whose temporary name would be prefix and some random letters.
// That path, like those of the draft's methods, is relative to the directory at.
// Only its owner can open the file.
func NewDraft(at int, prefix string) (*Draft, error) { return NewDraftWithMode(at, prefix, 0o600) }

// NewDraftWithMode is like NewDraft, for a mode that the umask or the directory's default ACL narrows.
func NewDraftWithMode(at int, prefix string, mode uint32) (d *Draft, err error) {
	d = &Draft{at: at, prefix: prefix}
	if canLink() {
		d.fd, err = sys.Openat(at, filepath.Dir(prefix), unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, mode)
	}
	if !canLink() || errors.Is(err, unix.EOPNOTSUPP) {
		d.temp = prefix + rand.Text()
		d.fd, err = sys.Openat(at, d.temp, createFlags, mode)
	}
	if err != nil {
		return nil, err
	}
	return d, nil
}

// FD returns the draft's descriptor, which is valid until Link, Commit or Close.
func (d *Draft) FD() int { return d.fd }

func (d *Draft) Write(p []byte) (int, error) {
	n, err := writeAll(d.fd, p)
	return n, os.NewSyscallError("write", err)
}

// Link gives the draft a name that no file has. Otherwise the error is fs.ErrExist.
func (d *Draft) Link(path string) error {
	switch {
	case d.temp == "":
		return d.link(path)
	case sys.Faccessat(d.at, path, unix.F_OK, 0) == nil: // such a file system may lack links and RENAME_NOREPLACE too
		return unix.EEXIST
	}
	return d.Commit(path)
}

func (d *Draft) link(path string) error {
	err := sys.Linkat(d.fd, "", d.at, path, unix.AT_EMPTY_PATH)
	if errors.Is(err, unix.ENOENT) { // Before Linux 6.10, this is the error without privilege.
		err = sys.Linkat(unix.AT_FDCWD, sys.PathOf(d.fd), d.at, path, unix.AT_SYMLINK_FOLLOW)
	}
	return err
}

// Stage gives the draft its temporary name, after which Commit needs no more room.
func (d *Draft) Stage() error {
	if d.temp != "" {
		return nil
	}
	d.temp = d.prefix + rand.Text()
	return d.link(d.temp)
}

// Commit gives the draft a name, in place of any file that has it.
func (d *Draft) Commit(path string) error {
	if d.temp == "" {
		err := d.link(path)
		if err == nil {
			if err = d.closeFD(); err != nil { // Some file systems report a failed write only here.
				_ = sys.Unlinkat(d.at, path, 0)
			}
		}
		if !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
	if err := d.Stage(); err != nil {
		return err
	}
	if err := d.closeFD(); err != nil { // NFS reports a failed write only here
		return err
	}
	return sys.Renameat(d.at, d.temp, d.at, path)
}

func (d *Draft) closeFD() error {
	fd := d.fd
	if fd < 0 {
		return nil
	}
	d.fd = -1
	return unix.Close(fd)
}

// Close ends the draft, and drops it unless it has been given a name.
func (d *Draft) Close() {
	_ = d.closeFD() // Commit has reported what matters
	if d.temp != "" {
		_ = sys.Unlinkat(d.at, d.temp, 0) // a rename between two names of one file leaves both
	}
}

// Stream has write fill a draft in dir, and commits that to the path which write returns.
// It makes the directories that are missing. If write fails, Stream returns that error and leaves no file.
func Stream(dir string, write func(io.Writer) (path string, _ error)) error {
	var d *Draft
	err := InDir(dir, func() (err error) {
		d, err = NewDraft(unix.AT_FDCWD, dir+"/"+TempPrefix)
		return err
	})
	if err != nil {
		return &fs.PathError{Op: "create a file in", Path: dir, Err: err}
	}
	defer d.Close()
	path, err := write(d)
	if err != nil {
		return err
	}
	if err := InDir(filepath.Dir(path), func() error { return d.Commit(path) }); err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}
