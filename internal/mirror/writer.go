package mirror

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// ErrTooLarge reports a tree that would grow by more than it may.
var ErrTooLarge = errors.New("the files take more space than is allowed")

// Content passes a file's bytes to write, in order and from the starts of blocks. What it leaves out is zeros.
type Content func(write func(offset int64, data []byte) error) error

// A Writer carries out a Plan. It counts space in blocks, so holes are free.
type Writer struct {
	cursor  cursor
	room    int64
	folders []Step // their modes and times wait until they are filled
	scratch []byte
}

// NewWriter returns a Writer that lets the tree grow by at most room. It must be closed.
func NewWriter(root *fstree.Root, room int64) *Writer {
	return &Writer{cursor: cursor{root: root}, room: min(max(room, 0), 1<<62)} // what is freed must not overflow it
}

// Close gives the folders their modes and times.
func (w *Writer) Close() (err error) {
	for _, s := range slices.Backward(w.folders) {
		if folderErr := w.adjust(&s); !Gone(folderErr) {
			err = cmp.Or(err, failed("set the mode or time of", s.Path, folderErr))
		}
	}
	return cmp.Or(err, w.cursor.close())
}

// Apply takes one step, in place of whatever is at its paths. content is called
// for a file that is not SameContent. The error is Gone if someone else has removed
// a file that was to stay, or put something in the place of a folder on the way.
func (w *Writer) Apply(s *Step, content Content) error {
	var err error
	switch {
	case s.Kind == fstree.Dir:
		err = w.putFolder(*s)
	case s.Kind == fstree.Symlink:
		err = w.putSymlink(s)
	case s.SameContent:
		err = w.adjust(s)
	default:
		err = w.putFile(s, content)
	}
	return failed("write", s.Path, err)
}

func (w *Writer) spend(bytes int64) error {
	if bytes > w.room {
		return ErrTooLarge
	}
	w.room -= bytes
	return nil
}

func (w *Writer) mkdir(parent *handle, name string) error {
	if err := w.spend(fstree.BlockSize); err != nil {
		return err
	}
	parent.alter()
	if err := unix.Mkdirat(parent.fd, name, 0o755); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

func (w *Writer) putFolder(s Step) error {
	dir, name, err := w.cursor.parent(s.Path, w.mkdir)
	if err != nil {
		return err
	}
	if st, err := lstat(dir.fd, name); err != nil || kindOf(&st) != fstree.Dir {
		if err := w.unlink(dir, name); err != nil && !errors.Is(err, unix.EISDIR) {
			return err
		}
		if err := w.mkdir(dir, name); err != nil {
			return err
		}
		s.SameMode, s.SameTime = false, false
	}
	w.folders = append(w.folders, s)
	return nil
}

// adjust gives what is there the step's mode, time and further names.
func (w *Writer) adjust(s *Step) error {
	dir, name, err := w.cursor.parent(s.Path, nil)
	if err != nil {
		return err
	}
	h, err := hold(dir.fd, name, s.Kind)
	if err != nil {
		return err
	}
	defer unix.Close(h.fd)
	if !s.SameTime {
		err = setTime(h.fd, s.MTime)
	}
	if err == nil && !s.SameMode {
		err = chmod(h.fd, s.Mode&Copied)
	}
	if err != nil {
		return err
	}
	return w.link(h.fd, s.Links)
}

// tempPrefix starts the name of what is about to take another's place.
const tempPrefix = ".agent-runner-new-"

func tempName() string { return tempPrefix + strconv.FormatUint(rand.Uint64(), 36) }

// replace has create make something under a temporary name, and moves that to path.
func (w *Writer) replace(path string, create func(dir int, temp string) error) error {
	dir, name, err := w.cursor.parent(path, w.mkdir)
	if err != nil {
		return err
	}
	dir.alter()
	temp := tempName()
	if err = create(dir.fd, temp); err == nil {
		err = w.rename(dir, temp, name)
	}
	if err != nil {
		_ = unix.Unlinkat(dir.fd, temp, 0) // the first error is the one that matters
	}
	return err
}

func (w *Writer) rename(dir *handle, temp, name string) error {
	old, statErr := lstat(dir.fd, name)
	if statErr == nil && kindOf(&old) == fstree.Dir {
		if statErr = w.removeTree(dir, name); statErr != nil {
			return statErr
		}
		statErr = unix.ENOENT
	}
	if err := unix.Renameat(dir.fd, temp, dir.fd, name); err != nil || statErr != nil {
		return err
	}
	if old.Nlink > 1 {
		_ = unix.Unlinkat(dir.fd, temp, 0) // a rename between two names of one file leaves both
	}
	w.room += freed(&old)
	return nil
}

// freed returns the space that comes back when a name of a file or symlink goes.
func freed(st *unix.Stat_t) int64 {
	switch {
	case st.Nlink > 1:
		return 0
	case kindOf(st) == fstree.Symlink:
		return symlinkSpace(st.Size)
	}
	return st.Blocks * 512
}

func symlinkSpace(length int64) int64 {
	if length < 60 { // ext4 keeps these in the inode
		return 0
	}
	return fstree.BlockSize
}

func (w *Writer) putSymlink(s *Step) error {
	return w.replace(s.Path, func(dir int, temp string) error {
		_, name := fstree.Split(s.Path)
		space, credit := symlinkSpace(int64(len(s.Target))), int64(0)
		if old, err := lstat(dir, name); err == nil && kindOf(&old) != fstree.Dir {
			credit = freed(&old)
		}
		if space > w.room+credit {
			return ErrTooLarge
		}
		if err := unix.Symlinkat(s.Target, dir, temp); err != nil {
			return err
		}
		w.room -= space
		return unix.UtimesNanoAt(dir, temp, times(s.MTime), unix.AT_SYMLINK_NOFOLLOW)
	})
}

func (w *Writer) putFile(s *Step, content Content) error {
	credit, links := w.replaced(s)
	room, fd := w.room+credit, -1
	err := w.replace(s.Path, func(dir int, temp string) (err error) {
		if fd, err = open(dir, temp, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o600); err != nil {
			return err
		}
		space, err := fill(fd, s, content, room)
		if err == nil {
			w.room -= space
		}
		return err
	})
	if err == nil {
		err = w.link(fd, links)
	}
	if fd >= 0 {
		err = cmp.Or(err, unix.Close(fd))
	}
	return err
}

// replaced returns the space of the files that have no names but the step's. It
// orders the links so that those which free that space are made first.
func (w *Writer) replaced(s *Step) (space int64, links []string) {
	met := map[uint64]uint64{} // how many names, by inode
	isFile := func(path string) bool {
		dir, name, err := w.cursor.parent(path, nil)
		if err != nil {
			return false
		}
		st, err := lstat(dir.fd, name)
		if err != nil || kindOf(&st) != fstree.File {
			return false
		}
		if met[st.Ino]++; met[st.Ino] == uint64(st.Nlink) { //nolint:unconvert // it has 32 bits on arm64
			space += st.Blocks * 512
		}
		return true
	}
	isFile(s.Path)
	var fresh []string
	for _, path := range slices.Compact(slices.Sorted(slices.Values(s.Links))) {
		switch {
		case path == s.Path:
		case isFile(path):
			links = append(links, path)
		default:
			fresh = append(fresh, path)
		}
	}
	return space, append(links, fresh...)
}

func fill(fd int, s *Step, content Content, room int64) (space int64, err error) {
	var end int64
	err = content(func(offset int64, data []byte) error {
		if space += (int64(len(data)) + fstree.BlockSize - 1) / fstree.BlockSize * fstree.BlockSize; space > room {
			return ErrTooLarge
		}
		for end = offset; len(data) > 0; {
			n, err := unix.Pwrite(fd, data, end)
			if err != nil && !errors.Is(err, unix.EINTR) {
				return err
			}
			data, end = data[max(n, 0):], end+int64(max(n, 0))
		}
		return nil
	})
	if err == nil && end != s.Size {
		err = unix.Ftruncate(fd, s.Size)
	}
	if err != nil {
		return 0, err
	}
	return space, cmp.Or(chmod(fd, s.Mode&Copied), setTime(fd, s.MTime))
}

// link gives an open file further names.
func (w *Writer) link(fd int, paths []string) (conflict error) {
	for _, path := range paths {
		err := w.replace(path, func(dir int, temp string) error {
			err := unix.Linkat(fd, "", dir, temp, unix.AT_EMPTY_PATH)
			if errors.Is(err, unix.ENOENT) { // as it is without privilege, before Linux 6.10
				err = unix.Linkat(unix.AT_FDCWD, procPath(fd), dir, temp, unix.AT_SYMLINK_FOLLOW)
			}
			return err
		})
		if err = failed("link", path, err); err != nil && !Gone(err) {
			return err
		}
		conflict = cmp.Or(conflict, err)
	}
	return conflict
}
