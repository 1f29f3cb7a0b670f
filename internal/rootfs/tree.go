// Package rootfs reads and writes the root file system of an image: it applies a layer, turns the difference
// between two trees into one, copies files as a Dockerfile's COPY does, and looks up users.
//
// All that reads a tar runs in a jail, as the root of a user namespace.
package rootfs

import (
	"errors"
	"fmt"
	"hash/maphash"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// maxNames bounds a layer's entries, and with them the memory that its record takes.
	maxNames = 4_000_000
	// maxBytes bounds the sizes of its files. A hole takes time, though it takes no room.
	maxBytes = 1 << 40
	// maxSymlinks is the kernel's own limit for one path.
	maxSymlinks = 40

	permissionBits = 0o7777
)

// fixedTime is the modification time of the files that no entry describes. Zero would upset tools such as zip.
var fixedTime = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)

// A Tree is the root file system of an image, which anyone may have written. Two rules keep every change inside it:
//
//   - A path is only ever resolved by open, where the kernel treats the tree as the root.
//   - Every other call takes a directory from there and one name, which is not "..",
//     and it does not follow a symlink by that name.
//
// Nobody else may change the tree while it is being written.
type Tree struct {
	root int
	// written is what the current layer has put there, which its whiteouts spare.
	written map[placeID]struct{}
	seed    maphash.Seed
	// namesLeft and bytesLeft count down from maxNames and maxBytes.
	namesLeft int
	bytesLeft int64
	// implied is what a directory gets that no entry describes. It replaces a file only if displaces is set.
	implied   attributes
	displaces bool
}

// At returns the Tree whose root a descriptor is open on. The caller keeps the descriptor.
func At(root int) *Tree {
	return &Tree{root, map[placeID]struct{}{}, maphash.MakeSeed(), maxNames, maxBytes, plainDir, true}
}

// Written returns how many names the Tree has been given, as entries or as the directories above those.
func (t *Tree) Written() int { return maxNames - t.namesLeft }

// rooted makes a name absolute and clean, so that its last part is never "." or "..".
func rooted(name string) string { return path.Clean("/" + name) }

// open resolves a path as a process would whose root is the tree.
func (t *Tree) open(path string, flags int) (int, error) {
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_CLOEXEC),
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS | unix.RESOLVE_NO_XDEV,
	}
	const mostTries = 1000
	for tries := 1; ; tries++ {
		// EAGAIN: a rename or a mount anywhere on the host made the kernel unsure of a "..". Or a process has a lease on the file.
		fd, err := sys.Openat2(t.root, path, &how)
		if !errors.Is(err, unix.EAGAIN) || tries == mostTries {
			return fd, err
		}
	}
}

// isAbsent reports whether open failed because a path leads nowhere.
func isAbsent(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

// A directory is an open directory of the tree.
type directory struct {
	fd int
	// stat is from when the directory was opened.
	stat unix.Stat_t
}

func (t *Tree) openDir(path string) (*directory, error) {
	fd, err := t.open(path, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	d := &directory{fd: fd}
	if err := sys.Fstat(fd, &d.stat); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return d, nil
}

// close gives the directory its time back, which a change to its content has
// overwritten. That saves a list of all directories to go over at the end.
func (d *directory) close() error {
	defer unix.Close(d.fd)
	return setTime(d.fd, ".", d.stat.Mtim)
}

// makeDir opens the directory at an absolute path, and makes what is missing on
// the way. That includes the target of a dangling symlink.
func (t *Tree) makeDir(path string) (*directory, error) {
	symlinks := maxSymlinks
	return t.makeDirWithin(path, &symlinks)
}

func (t *Tree) makeDirWithin(path string, symlinks *int) (*directory, error) {
	if d, err := t.openDir(path); !isAbsent(err) {
		return d, err
	}
	// The path is not cleaned: only the kernel knows where ".." leads after a symlink.
	trimmed := strings.TrimRight(path, "/")
	cut := strings.LastIndex(trimmed, "/") + 1
	dir, name := trimmed[:cut], trimmed[cut:]
	parent, err := t.makeDirWithin(dir, symlinks)
	if err != nil {
		return nil, err
	}
	if name != "." && name != ".." {
		err = t.makeStep(parent, dir, name, symlinks)
	}
	if err := errors.Join(err, parent.close()); err != nil {
		return nil, err
	}
	return t.openDir(path)
}

// makeStep makes a name lead to a directory. parent is open at the path dir.
func (t *Tree) makeStep(parent *directory, dir, name string, symlinks *int) error {
	target, err := readlink(parent.fd, name)
	if err != nil {
		return t.implyDir(parent, name)
	}
	*symlinks--
	if *symlinks < 0 {
		return unix.ELOOP
	}
	if !path.IsAbs(target) {
		target = dir + target
	}
	d, err := t.makeDirWithin(target, symlinks)
	if err != nil {
		return err
	}
	return d.close()
}

// implyDir makes a directory that no entry describes.
func (t *Tree) implyDir(parent *directory, name string) error {
	if err := t.count(); err != nil {
		return err
	}
	if _, there := lstat(parent.fd, name); there && !t.displaces && !hasDir(parent, name) {
		return unix.ENOTDIR
	}
	switch err := sys.Unlinkat(parent.fd, name, 0); {
	case errors.Is(err, unix.EISDIR): // made on the way here, by a path such as a/../a
		return nil
	case err != nil && !errors.Is(err, unix.ENOENT):
		return err
	}
	if err := sys.Mkdirat(parent.fd, name, 0o700); err != nil {
		return err
	}
	return t.implied.apply(parent.fd, name)
}

func (t *Tree) count() error {
	t.namesLeft--
	if t.namesLeft < 0 {
		return fmt.Errorf("the layer has more than %d entries", maxNames)
	}
	return nil
}

// A placeID stands for a name in a directory, by whichever symlinks it was reached.
type placeID struct{ directory, name uint64 }

func (t *Tree) placeID(parent *directory, name string) placeID {
	return placeID{parent.stat.Ino, maphash.String(t.seed, name)}
}

func (t *Tree) wasWritten(parent *directory, name string) bool {
	_, written := t.written[t.placeID(parent, name)]
	return written
}

// attributes are what is kept of a file beside its content.
type attributes struct {
	uid, gid int
	mode     uint32
	time     time.Time
	// symlink is set for a symlink, which chmod would follow.
	symlink bool
}

var plainDir = attributes{mode: 0o755, time: fixedTime}

func (a attributes) apply(parent int, name string) error {
	// The owner comes first, since a change of it clears setuid and setgid.
	if err := sys.Fchownat(parent, name, a.uid, a.gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	if !a.symlink {
		if err := sys.Fchmodat(parent, name, a.mode, 0); err != nil {
			return err
		}
	}
	return setTime(parent, name, unix.Timespec{Sec: a.time.Unix()})
}

func setTime(parent int, name string, t unix.Timespec) error {
	return sys.UtimesNanoAt(parent, name, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}
