package mirror

import (
	"cmp"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

const (
	// removeDepth is how deep a removal goes before it moves a folder up.
	removeDepth = 32
	removeBatch = 4096
	// removeNames ends the removal of a tree that a job fills as fast.
	removeNames = 16 * fstree.MaxEntries
)

// Remove removes an entry, unless someone else has made a folder of it or the
// reverse, or has put something in it.
func (w *Writer) Remove(e *Entry) error {
	dir, name, err := w.cursor.parent(e.Path, nil)
	if err == nil && e.Kind == fstree.Dir {
		err = w.rmdir(dir, name)
	} else if err == nil {
		err = w.unlink(dir, name)
	}
	if Gone(err) || errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EISDIR) {
		return nil
	}
	return failed("remove", e.Path, err)
}

// RemoveAll removes whatever is at path, however deep.
func (w *Writer) RemoveAll(path string) error {
	dir, name, err := w.cursor.parent(path, nil)
	if err == nil {
		err = w.removeTree(dir, name)
	}
	if Gone(err) {
		return nil
	}
	return failed("remove", path, err)
}

func (w *Writer) unlink(dir *handle, name string) error {
	st, err := lstat(dir.fd, name)
	if err == nil {
		dir.alter()
		if err = unix.Unlinkat(dir.fd, name, 0); err == nil {
			w.room += freed(&st)
		}
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

func (w *Writer) rmdir(dir *handle, name string) error {
	dir.alter()
	err := unix.Unlinkat(dir.fd, name, unix.AT_REMOVEDIR)
	if err == nil {
		w.room += fstree.BlockSize
	}
	return err
}

// A removal is that of one tree. Unlike fstree.Remove, it may meet a running job.
type removal struct {
	*Writer
	top  *handle
	left int // of removeNames
}

func (w *Writer) removeTree(dir *handle, name string) error {
	if w.scratch == nil {
		w.scratch = make([]byte, 32<<10)
	}
	r := removal{Writer: w, left: removeNames}
	return r.remove(dir, name, 0)
}

func (r *removal) remove(parent *handle, name string, depth int) error {
	if err := r.unlink(parent, name); !errors.Is(err, unix.EISDIR) {
		return err
	}
	dir, err := hold(parent.fd, name, fstree.Dir)
	if err != nil {
		return err
	}
	dir.borrow(0o700)
	if depth == 0 {
		r.top = dir
	}
	if depth == removeDepth {
		err = unix.Renameat(parent.fd, name, r.top.fd, tempName())
	} else if err = r.empty(dir, depth); err == nil {
		err = r.rmdir(parent, name)
	}
	dir.altered = false
	return cmp.Or(err, dir.release())
}

func (r *removal) empty(dir *handle, depth int) error {
	for r.left > 0 {
		names, err := dir.names(r.scratch, removeBatch)
		if err != nil || len(names) == 0 {
			return err
		}
		r.left -= len(names)
		for _, name := range names {
			if err := r.remove(dir, name, depth+1); err != nil && !Gone(err) {
				return err
			}
		}
	}
	return unix.ENOTEMPTY
}
