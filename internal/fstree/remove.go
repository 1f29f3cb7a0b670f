package fstree

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// removeDepth is how deep Remove goes before it moves a folder up.
const removeDepth = 32

// Remove deletes the tree at path, in which nothing may be running any more.
// Unlike os.RemoveAll it copes with what a job can leave: folders without
// permissions, and more levels than there are descriptors.
func Remove(path string) error {
	path = filepath.Clean(path)
	if name := filepath.Base(path); name == "." || name == ".." || name == "/" { // "" too, which must not mean the working directory
		return &fs.PathError{Op: "remove", Path: path, Err: unix.EINVAL}
	}
	parent, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = remove(parent, filepath.Base(path), -1, 0)
		unix.Close(parent)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return nil
}

// Remove is the function Remove, for a path in the folder that is no deeper than a
// valid one. It moves nothing up, which an overlay might refuse.
func (f *Root) Remove(path string) error {
	if !ValidPath(path) {
		return &fs.PathError{Op: "remove", Path: path, Err: unix.EINVAL}
	}
	return f.inParent("remove", path, func(parent int, name string) error { return remove(parent, name, -1, -MaxDepth) })
}

func remove(parent int, name string, top, depth int) error {
	if err := unix.Unlinkat(parent, name, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	if unix.Unlinkat(parent, name, unix.AT_REMOVEDIR) == nil {
		return nil
	}
	// Root has no need of this, and so follows no symlink that has just taken the
	// folder's place. If the change is refused, the steps below say whether that matters.
	if unix.Geteuid() != 0 {
		_ = unix.Fchmodat(parent, name, 0o700, 0)
	}
	if depth == removeDepth {
		return unix.Renameat(parent, name, top, rand.Text())
	}
	for {
		removed, err := empty(parent, name, top, depth)
		if err != nil {
			return err
		}
		// Folders that were moved up into this one need another round.
		if err := unix.Unlinkat(parent, name, unix.AT_REMOVEDIR); !errors.Is(err, unix.ENOTEMPTY) || removed == 0 {
			return err
		}
	}
}

func empty(parent int, name string, top, depth int) (removed int, err error) {
	dir, err := openDir(parent, name)
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	fd := int(dir.Fd())
	if depth == 0 {
		top = fd
	}
	for {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return removed, nil
		}
		if err != nil {
			return removed, err
		}
		for _, name := range names {
			if err := remove(fd, name, top, depth+1); err != nil && !errors.Is(err, unix.ENOENT) {
				return removed, err
			}
			removed++
		}
	}
}
