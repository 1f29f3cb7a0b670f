package fstree

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Root is the open top directory of a tree.
type Root struct {
	fd    int
	path  string // as it was opened
	owner *owner // nil except within AsOwner
	git   gitView
	users *users // nil unless the entries have owners of their own
}

// OpenRoot opens the directory at path, following symlinks to it.
func OpenRoot(path string) (*Root, error) {
	fd, err := sys.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, failed("open", path, err)
	}
	return &Root{fd: fd, path: path}, nil
}

// RootAt returns the Root for an open directory, and takes over its descriptor.
func RootAt(fd int) *Root { return &Root{fd: fd, path: sys.PathOf(fd)} }

// Close releases the directory.
func (r *Root) Close() error { return unix.Close(r.fd) }

// FD returns the directory's descriptor, which the Root still owns.
func (r *Root) FD() int { return r.fd }

// OpenAt opens a path beneath the root, "" being the root itself. It fails
// with ELOOP where any part of the path is a symlink.
func (r *Root) OpenAt(path string, flags int, mode uint32) (fd int, _ error) {
	var rights Mode
	if flags&unix.O_PATH == 0 {
		rights = 0o400
	}
	err := r.withRights(path, rights, func() (err error) {
		fd, err = openBeneath(r.fd, path, flags, mode)
		return err
	})
	return fd, failed("open", path, err)
}

// openBeneath opens a path beneath dir without following symlinks. It resolves a very long path in several calls.
func openBeneath(dir int, path string, flags int, mode uint32) (int, error) {
	if path == "" {
		path = "."
	}
	if len(path) > MaxShortPath {
		cut := strings.LastIndexByte(path[:MaxShortPath], '/')
		if cut <= 0 {
			return -1, unix.ENAMETOOLONG
		}
		onTheWay, err := openBeneath(dir, path[:cut], unix.O_PATH|unix.O_DIRECTORY, 0)
		if err != nil {
			return -1, err
		}
		defer unix.Close(onTheWay)
		return openBeneath(onTheWay, path[cut+1:], flags, mode)
	}
	how := unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC), Mode: uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	}
	return sys.Openat2(dir, path, &how)
}

// Stat describes what is at a path, without following it.
func (r *Root) Stat(path string) (Entry, error) {
	dir, name := Split(path)
	parent, err := r.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return Entry{}, err
	}
	defer unix.Close(parent)
	n := Node{Entry: Entry{Path: path}}
	err = n.stat(parent, name)
	return n.Entry, failed("stat", path, err)
}

func lstat(dir int, name string) (st unix.Stat_t, _ error) {
	err := sys.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW)
	return st, err
}

func fstat(fd int) (st unix.Stat_t, _ error) {
	err := sys.Fstat(fd, &st)
	return st, err
}

// KindOf returns the kind of file that st describes.
func KindOf(st *unix.Stat_t) Kind {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return Dir
	case unix.S_IFREG:
		return File
	case unix.S_IFLNK:
		return Symlink
	case unix.S_IFIFO:
		return FIFO
	}
	return Special
}

func modeOf(st *unix.Stat_t) Mode { return Mode(st.Mode & 0o7777) }

// chmod is like fchmod, but also accepts an O_PATH descriptor.
func chmod(fd int, mode Mode) error {
	err := sys.Fchmod(fd, uint32(mode))
	if errors.Is(err, unix.EBADF) {
		err = sys.Chmod(sys.PathOf(fd), uint32(mode))
	}
	if errors.Is(err, unix.ENOENT) { // There is no /proc. The next call needs Linux 6.6.
		err = sys.Fchmodat(fd, "", uint32(mode), unix.AT_EMPTY_PATH)
	}
	return err
}

// setTime sets the modification time of a name in dir or, with an empty name, of dir itself.
func setTime(dir int, name string, mtime int64) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(mtime)}
	return sys.UtimesNanoAt(dir, name, times, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
}

// Gone reports whether err says that a path no longer leads to what it did.
func Gone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

// failed returns err as a *fs.PathError with op and path, replacing any path that err had. It returns nil for nil.
func failed(op, path string, err error) error {
	if err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	const most = 400
	if len(path) > most {
		path = strings.ToValidUTF8(path[:most/2]+"…"+path[len(path)-most/2:], "")
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

// An owner gains access to files that a job has locked, by changing their modes. It restores the modes at the end.
type owner struct {
	mu      sync.Mutex
	pending map[string]modeChange // by path
}

// A modeChange is a final mode to set at a path, provided that the path still has the inode and mode that were seen.
type modeChange struct {
	inode       uint64
	seen, final Mode
}

// AsOwner calls use with a view of the root that ignores permissions, provided that this process owns the tree. The
// view changes modes temporarily, which a running job can observe.
func (r *Root) AsOwner(use func(*Root) error) error {
	view := &Root{fd: r.fd, users: r.users, owner: &owner{pending: map[string]modeChange{}}}
	err := use(view)
	modeErr := view.setFinalModes()
	return cmp.Or(err, modeErr)
}

// withRights calls do. Within AsOwner, it answers an EACCES by adding the rights to path and calling do again.
func (r *Root) withRights(path string, rights Mode, do func() error) error {
	err := do()
	if r.owner == nil || !errors.Is(err, unix.EACCES) {
		return err
	}
	r.owner.mu.Lock()
	r.unlock(path, rights)
	r.owner.mu.Unlock()
	return do()
}

// unlock adds rights to the mode of path. It ignores failures, which the call that needed the rights will report.
func (r *Root) unlock(path string, rights Mode) {
	fd, err := r.openPath(path)
	if errors.Is(err, unix.EACCES) {
		dir, _ := Split(path)
		r.unlock(dir, 0o100)
		fd, err = r.openPath(path)
	}
	if err != nil {
		return
	}
	defer unix.Close(fd)
	st, err := fstat(fd)
	mode := modeOf(&st)
	if KindOf(&st) == Dir {
		rights |= 0o100
	}
	if err != nil || mode&rights == rights || chmod(fd, mode|rights) != nil {
		return
	}
	change := modeChange{inode: st.Ino, seen: mode | rights, final: mode}
	if earlier, ok := r.owner.pending[path]; ok && earlier.inode == st.Ino && earlier.seen == mode {
		change.final = earlier.final
	}
	r.owner.pending[path] = change
}

// openPath returns a descriptor of path. It needs no permission on the entry itself, even if that is the root.
func (r *Root) openPath(path string) (int, error) {
	if path == "" {
		return unix.FcntlInt(uintptr(r.fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	return openBeneath(r.fd, path, unix.O_PATH, 0)
}

// setFinalModes sets the pending modes, deepest path first, because a directory's mode may lock its contents.
func (r *Root) setFinalModes() (first error) {
	for _, path := range slices.Backward(slices.SortedFunc(maps.Keys(r.owner.pending), Compare)) {
		if err := r.setFinalMode(path, r.owner.pending[path]); first == nil && !Gone(err) {
			first = failed("set the mode of", path, err)
		}
	}
	return first
}

func (r *Root) setFinalMode(path string, change modeChange) error {
	fd, err := r.openPath(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	st, err := fstat(fd)
	if err != nil || st.Ino != change.inode || modeOf(&st)&Copied != change.seen&Copied || modeOf(&st) == change.final {
		return err
	}
	return chmod(fd, change.final)
}
