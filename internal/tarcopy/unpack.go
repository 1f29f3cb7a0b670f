package tarcopy

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// DraftPrefix starts the name that a file may have before it is whole: for a moment, or on an overlay before Linux 6.10 throughout.
const DraftPrefix = ".agent-runner-draft-"

// ErrArchive marks an archive that is malformed, cut off or unsafe.
var ErrArchive = errors.New("bad archive")

// Unpack puts an archive's entries into a directory, in place of any files of the same names. It follows no symlink
// beneath dir, makes no device, and sets no owner, setuid or setgid. A file gets its name only once it is whole.
// An error about a file is a *fs.PathError with a path that starts with dir.
func Unpack(r io.Reader, dir string) error {
	return unpack(r, dir, func(name string) (string, bool) { return name, true })
}

// UnpackAs is like Unpack, for an archive from Pack. The first entry gets the name top, or if that is empty stands for
// dir itself. Any entry that is not beneath the first is an error, so the archive cannot choose what it replaces.
func UnpackAs(r io.Reader, dir, top string) error {
	var first *string
	return unpack(r, dir, func(name string) (string, bool) {
		if first == nil {
			first = &name
		}
		if name != *first && *first != "" && !fstree.Beneath(name, *first) {
			return "", false
		}
		return browse.Join(top, strings.TrimPrefix(name[len(*first):], "/")), true
	})
}

type unpacker struct {
	root *fstree.Root
	// rename returns the path for a clean name, and whether the archive may have that.
	rename func(name string) (path string, allowed bool)
	// unfinished are the directories whose mode and time must wait for their entries.
	unfinished     []directory
	unfinishedText int
}

type directory struct {
	path     string
	mode     uint32
	modified time.Time
}

func unpack(r io.Reader, dir string, rename func(string) (string, bool)) error {
	fd, err := sys.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return failed(dir, err)
	}
	u := unpacker{root: fstree.RootAt(fd), rename: rename}
	defer u.root.Close()
	for archive := tar.NewReader(endless{r}); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("%w: %w", ErrArchive, err)
		}
		if h.Typeflag == tar.TypeXGlobalHeader { // git archive puts its commit there.
			continue
		}
		name, err := u.pathOf(h.Name)
		if err != nil {
			return err
		}
		if err := u.add(name, h, archive); err != nil {
			return failed(browse.Join(dir, name), err)
		}
	}
	if _, err := io.Copy(io.Discard, r); err != nil { // Padding may follow, and the sender's verdict does.
		return err
	}
	return failed(dir, u.finish(""))
}

// An endless reader has no proper end. Package tar would take one between two entries for the archive's.
type endless struct{ io.Reader }

func (e endless) Read(p []byte) (int, error) {
	n, err := e.Reader.Read(p)
	switch {
	case n > 0:
		return n, nil
	case errors.Is(err, io.EOF):
		return 0, io.ErrUnexpectedEOF
	}
	return 0, err
}

// pathOf returns the path beneath the root for a name in the archive. The root itself is "".
func (u *unpacker) pathOf(name string) (string, error) {
	clean := path.Clean(name)
	if clean == "." {
		clean = ""
	}
	if clean == "" || fstree.ValidPath(clean) {
		if path, allowed := u.rename(clean); allowed {
			return path, nil
		}
	}
	return "", fmt.Errorf("%w: %.200q lies outside the destination", ErrArchive, name)
}

func (u *unpacker) add(path string, h *tar.Header, content io.Reader) error {
	if path == "" { // The destination keeps its own mode and time.
		if h.Typeflag != tar.TypeDir {
			return unix.EISDIR
		}
		return nil
	}
	dir, name := fstree.Split(path)
	parent, err := u.openDirectory(dir)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	mode := uint32(h.Mode) & uint32(fstree.Copied)
	switch h.Typeflag {
	case tar.TypeDir:
		return u.addDirectory(directory{path, mode, h.ModTime})
	case tar.TypeLink:
		return u.addLink(parent, path, h.Linkname)
	case tar.TypeReg, tar.TypeGNUSparse:
		err = u.addFile(parent, name, mode, content)
	case tar.TypeSymlink:
		err = replace(parent, name, func() error { return sys.Symlinkat(h.Linkname, parent, name) })
	case tar.TypeFifo:
		err = replace(parent, name, func() error { return sys.Mknodat(parent, name, unix.S_IFIFO|mode, 0) })
	default:
		return fmt.Errorf("%w: an entry of the type %q, such as a device, is not copied", ErrArchive, h.Typeflag)
	}
	if err != nil {
		return err
	}
	return setTime(parent, name, h.ModTime)
}

// openDirectory opens a directory beneath the root, after making it and those above it where they are missing.
func (u *unpacker) openDirectory(path string) (int, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY
	fd, err := u.root.OpenAt(path, flags, 0)
	if errors.Is(err, unix.ELOOP) { // A symlink is in the way.
		return -1, unix.ENOTDIR
	}
	if path == "" || !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	dir, name := fstree.Split(path)
	parent, err := u.openDirectory(dir)
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	if err := sys.Mkdirat(parent, name, 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return -1, err
	}
	return u.root.OpenAt(path, flags, 0)
}

// maxUnfinishedText bounds the memory of the directories that wait for their mode and time.
const maxUnfinishedText = 16 << 20

func (d directory) weight() int { return len(d.path) + 64 }

func (u *unpacker) addDirectory(d directory) error {
	fd, err := u.openDirectory(d.path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	switch err := sys.Chmod(sys.PathOf(fd), d.mode|0o700); {
	case errors.Is(err, unix.EPERM): // The directory is another user's, and keeps its mode and time.
		return nil
	case err != nil:
		return err
	}
	if u.unfinishedText > maxUnfinishedText {
		if err := u.finish(d.path); err != nil {
			return err
		}
	}
	u.unfinished, u.unfinishedText = append(u.unfinished, d), u.unfinishedText+d.weight()
	return nil
}

// finish gives their modes and times to the unfinished directories, the deepest first, except for those above a path.
func (u *unpacker) finish(path string) error {
	all := u.unfinished
	slices.Reverse(all) // Of two entries for one directory, the later counts.
	slices.SortStableFunc(all, func(a, b directory) int { return fstree.Compare(b.path, a.path) })
	u.unfinished, u.unfinishedText = nil, 0
	for _, d := range slices.CompactFunc(all, func(a, b directory) bool { return a.path == b.path }) {
		if fstree.Beneath(path, d.path) {
			u.unfinished = append(u.unfinished, d)
			continue
		}
		fd, err := u.root.OpenAt(d.path, unix.O_PATH|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		err = errors.Join(setTime(fd, ".", d.modified), sys.Chmod(sys.PathOf(fd), d.mode))
		unix.Close(fd)
		if err != nil {
			return err
		}
	}
	return nil
}

func (u *unpacker) addFile(parent int, name string, mode uint32, content io.Reader) error {
	draft, err := atomicfs.NewDraft(parent, DraftPrefix)
	if err != nil {
		return err
	}
	defer draft.Close()
	if _, err := fstree.WriteSparse(draft.FD(), name, content); errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", ErrArchive, err)
	} else if err != nil {
		return err
	}
	if err := sys.Fchmod(draft.FD(), mode); err != nil {
		return err
	}
	return draft.Commit(name)
}

func (u *unpacker) addLink(parent int, path, linkname string) error {
	first, err := u.pathOf(linkname)
	if err != nil || first == path {
		return err
	}
	firstDir, firstName := fstree.Split(first)
	from, err := u.root.OpenAt(firstDir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(from)
	_, name := fstree.Split(path)
	return replace(parent, name, func() error { return sys.Linkat(from, firstName, parent, name, 0) })
}

// replace calls create, and again after removing anything but a directory that has the name.
func replace(parent int, name string, create func() error) error {
	if err := create(); !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err := sys.Unlinkat(parent, name, 0); err != nil {
		return err
	}
	return create()
}

func setTime(dir int, name string, modified time.Time) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: modified.Unix(), Nsec: int64(modified.Nanosecond())}}
	return sys.UtimesNanoAt(dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
}
