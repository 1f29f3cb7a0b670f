package fstree

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// maxRemoved bounds the entries of one removal, which would never end if a job filled the tree as fast.
const maxRemoved = 16 * MaxEntries

// ErrSpared reports that a directory was not removed, because it holds a name that the caller chose to keep.
var ErrSpared = errors.New("it holds something that may not be removed")

// Remove deletes whatever is at path, if anything. Unlike os.RemoveAll, it copes with what a job can leave behind:
// directories without permissions, and more levels than there are descriptors.
func Remove(path string) error {
	path = filepath.Clean(path)
	name := filepath.Base(path)
	if !validName(name) || name == "/" { // An empty path must not mean the working directory.
		return failed("remove", path, unix.EINVAL)
	}
	parent, err := sys.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err == nil {
		err = removeAt(parent, name, nil)
		unix.Close(parent)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return failed("remove", path, err)
}

// Remove is like the function Remove, for a path beneath the root, which must exist. If keep is not nil, the names
// inside a directory for which it returns true stay, and the error is ErrSpared. The error is ENOTEMPTY if someone has
// added to a directory meanwhile.
func (r *Root) Remove(path string, keep func(name string) bool) error {
	if !ValidPath(path) {
		return failed("remove", path, unix.EINVAL)
	}
	return r.AsOwner(func(r *Root) error {
		p := placer{root: r, fd: -1}
		defer p.leave()
		return failed("remove", path, p.at(path, false, func(dir int, name string) error { return removeAt(dir, name, keep) }))
	})
}

// A removal deletes one directory tree, in which a job may be running. It keeps only the current directory open, and
// goes back up through "..", which must lead to the directory that it came from.
type removal struct {
	top    int // the directory that the tree is in
	fd     int
	levels []level
	keep   func(name string) bool
	kept   bool
	left   int // what remains of maxRemoved
	reader nameReader
}

// A level is a directory that a removal is in, or has come through.
type level struct {
	name     string
	inode    Stamp
	mode     Mode
	unlocked bool
	names    []string // those still to be removed
	more     bool     // the directory has more names than were read
}

func removeAt(dir int, name string, keep func(string) bool) error {
	if err := sys.Unlinkat(dir, name, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	// An empty directory can be removed whatever its mode. Any other error would only recur at the end.
	if err := sys.Unlinkat(dir, name, unix.AT_REMOVEDIR); !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	r := removal{top: dir, fd: dir, keep: keep, left: maxRemoved}
	defer r.moveTo(dir)
	err := r.descend(name)
	for err == nil && len(r.levels) > 0 {
		err = r.step()
	}
	if r.kept && errors.Is(err, unix.ENOTEMPTY) {
		return ErrSpared
	}
	return err
}

func (r *removal) moveTo(fd int) {
	if r.fd != r.top {
		unix.Close(r.fd)
	}
	r.fd = fd
}

// step removes the next name of the current directory, or goes into it, or leaves the directory.
func (r *removal) step() error {
	here := &r.levels[len(r.levels)-1]
	if len(here.names) == 0 {
		if here.more && r.left > 0 {
			return r.read(here)
		}
		return r.ascend()
	}
	name := here.names[0]
	here.names = here.names[1:]
	err := sys.Unlinkat(r.fd, name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = r.descend(name)
	}
	if Gone(err) {
		return nil
	}
	return err
}

func (r *removal) descend(name string) error {
	fd, err := openBeneath(r.fd, name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	st, err := fstat(fd)
	if err != nil {
		unix.Close(fd)
		return err
	}
	next := level{name: name, inode: stampOf(&st).inode(), mode: modeOf(&st)}
	if next.mode&0o700 != 0o700 { // If the chmod fails, the next steps show whether that matters.
		next.unlocked = chmod(fd, next.mode|0o700) == nil
	}
	r.moveTo(fd)
	r.levels = append(r.levels, next)
	return r.read(&r.levels[len(r.levels)-1])
}

func (r *removal) read(here *level) error {
	here.more = false
	if r.left <= 0 {
		return nil
	}
	fd, err := openBeneath(r.fd, "", listFlags, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if here.names, err = r.reader.paths(fd, ""); err != nil {
		return err
	}
	all := len(here.names)
	r.left, here.more = r.left-all, all > MaxEntries
	if r.keep != nil {
		here.names = slices.DeleteFunc(here.names, r.keep)
		r.kept = r.kept || len(here.names) < all
	}
	return nil
}

// ascend leaves the current directory and removes it. A directory that cannot be removed gets its old mode back.
func (r *removal) ascend() error {
	here := r.levels[len(r.levels)-1]
	r.levels = r.levels[:len(r.levels)-1]
	parent := r.top
	if len(r.levels) > 0 {
		var err error
		if parent, err = openParent(r.fd, r.levels[len(r.levels)-1].inode); err != nil {
			return err
		}
	}
	defer r.moveTo(parent)
	err := sys.Unlinkat(parent, here.name, unix.AT_REMOVEDIR)
	if err != nil && here.unlocked {
		_ = chmod(r.fd, here.mode) // The first error is the one that matters.
	}
	if len(r.levels) > 0 && (Gone(err) || errors.Is(err, unix.ENOTEMPTY)) { // The removal of the top directory will report this.
		return nil
	}
	return err
}

// openParent opens the parent of dir. It fails with EXDEV if the parent does not have the given inode, as after a move.
func openParent(dir int, inode Stamp) (int, error) {
	parent, err := sys.Openat(dir, "..", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	if st, err := fstat(parent); err != nil || stampOf(&st).inode() != inode {
		unix.Close(parent)
		return -1, unix.EXDEV
	}
	return parent, nil
}

// Empty deletes all that is in the root.
func (r *Root) Empty() error {
	fd, err := r.OpenAt("", unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), r.path)
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	for _, name := range names {
		err = errors.Join(err, r.Remove(name, nil))
	}
	return err
}
