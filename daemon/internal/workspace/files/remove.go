package files

import (
	"crypto/rand"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// removeDepth is how deep a removal goes before it moves a folder up, which bounds its descriptors.
const removeDepth = 64

// Remove deletes a file, a folder, or a symlink and not what that leads to. Hidden
// paths in a folder stay, and are an error. admit is called once before anything
// changes, and its error is returned as it is.
//
// fstree.Remove is not for this: its chmod would follow a symlink that a job swaps in.
func Remove(root *fstree.Root, p rpc.RemoveParams, admit func() error) error {
	asked, err := clean(p.Path)
	if err != nil {
		return err
	}
	if asked == "" {
		return invalid("path", "name something in the workspace, or delete the workspace", "is the workspace's top")
	}
	dir, name := fstree.Split(asked)
	if dir, err = resolve(root, dir); err == nil {
		err = removable(root, fstree.Join(dir, name), p.Recursive)
	}
	if err != nil {
		return explain(p.Path, err)
	}
	if err := admit(); err != nil {
		return err
	}
	return explain(p.Path, removeIn(root, dir, name, p.Recursive))
}

func removable(root *fstree.Root, actual string, recursive bool) error {
	entry, err := root.Stat(actual)
	if errors.Is(err, unix.EINVAL) { // it was a symlink until its target was asked for
		return unix.ELOOP
	}
	if err != nil || entry.Kind != fstree.Dir || recursive {
		return err
	}
	if dir, err := openFolder(root, actual); err == nil { // else the removal will tell
		defer dir.Close()
		if names, _ := dir.Readdirnames(1); len(names) > 0 {
			return unix.ENOTEMPTY
		}
	}
	return nil
}

func removeIn(root *fstree.Root, dir, name string, recursive bool) error {
	parent, err := root.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	defer unlock(parent)()
	if recursive {
		return new(removal).remove(parent, name, 0)
	}
	if err := unix.Unlinkat(parent, name, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
}

// unlock gives us all rights to an open folder, until relock is called. If it
// cannot, what is done next says whether that matters.
func unlock(folder int) (relock func()) {
	var st unix.Stat_t
	if unix.Fstat(folder, &st) != nil || st.Mode&unix.S_IRWXU == unix.S_IRWXU {
		return func() {}
	}
	_ = unix.Chmod(descriptorPath(folder), st.Mode&0o7777|unix.S_IRWXU)
	return func() { _ = unix.Chmod(descriptorPath(folder), st.Mode&0o7777) }
}

// A removal deletes one tree.
type removal struct {
	top   int      // the tree's own folder
	moved []string // folders that were too deep, and are now in top
	kept  bool     // something hidden has been left
}

func (r *removal) remove(parent int, name string, depth int) error {
	if err := unix.Unlinkat(parent, name, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	folder, err := unix.Openat(parent, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOTDIR) {
		return errRefilled
	}
	if err != nil {
		return err
	}
	defer unix.Close(folder)
	defer unlock(folder)()
	switch depth {
	case 0:
		r.top = folder
	case removeDepth:
		r.moved = append(r.moved, rand.Text())
		return unix.Renameat(parent, name, r.top, r.moved[len(r.moved)-1])
	}
	if err := r.empty(folder, depth); err != nil {
		return err
	}
	err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	switch {
	case !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, unix.ENOTDIR):
		return err
	case depth > 0: // the top will be found not empty too
		return nil
	case r.kept:
		return errHoldsHidden
	}
	return errRefilled
}

func (r *removal) empty(folder, depth int) error {
	fd, err := unix.Openat(folder, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), ".")
	names, err := dir.Readdirnames(0) // all at once, or a job that adds names could keep us here
	dir.Close()
	if err != nil {
		return err
	}
	for ; len(names) > 0; names = names[1:] {
		if hidden(names[0]) {
			r.kept = true
		} else if err := r.remove(folder, names[0], depth+1); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
		if depth == 0 {
			names, r.moved = append(names, r.moved...), nil
		}
	}
	return nil
}
