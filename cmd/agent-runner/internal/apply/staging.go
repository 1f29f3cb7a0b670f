package apply

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A staging directory has a slot for each step, in a subdirectory that is renamed from writing to ready once all slots
// are on disk. A slot under ready therefore holds a complete new file, or the old file that the new one displaced.
const writing, ready = "writing", "ready"

func (t *transition) stagingAt(mount string) string { return fstree.Join(mount, t.staging) }

func (t *transition) slot(state string, i int) string {
	return t.stagingAt(t.steps[i].Mount) + "/" + state + "/" + strconv.Itoa(i)
}

func (t *transition) mounts() (mounts []string) {
	for i := range t.steps {
		if mount := t.steps[i].Mount; !slices.Contains(mounts, mount) {
			mounts = append(mounts, mount)
		}
	}
	return mounts
}

// mountOf returns the highest ancestor of path that a rename can move path to. The tree's root is "".
func (t tree) mountOf(path string) (string, error) {
	identify := func(dir string) (id [3]uint64, _ error) {
		err := t.withFD(dir, func(fd int) error {
			var st unix.Statx_t
			err := sys.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &st)
			id = [3]uint64{st.Mnt_id, uint64(st.Dev_major), uint64(st.Dev_minor)} // A btrfs subvolume has its own device number.
			return err
		})
		return id, err
	}
	dir := t.nearestDirectory(path)
	own, err := identify(dir)
	for err == nil && dir != "" {
		parent, _ := fstree.Split(dir)
		above, err := identify(parent)
		if err != nil || above != own {
			return dir, err
		}
		dir = parent
	}
	return dir, err
}

// stage writes the new file of each due step into its slot, and syncs them.
func (t *transition) stage(ctx context.Context) error {
	mounts, err := t.makeAllStaging()
	if err != nil {
		return err
	}
	links := map[linkGroup]string{} // a path that has each group's inode already
	for i, s := range t.steps {
		if !t.due[i] && !t.spared[s.Path] && s.To.Inode != (inode{}) {
			now, err := t.lookup(s.Path)
			if err == nil && now.same(s.To) {
				links[groupOf(s.To)] = s.Path
			}
		}
	}
	for i, s := range t.steps {
		if !t.due[i] || !s.To.exists() || s.To.isDir() || s.inPlace() {
			continue
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		slot := t.slot(writing, i)
		twin, linked := links[groupOf(s.To)]
		if linked && t.withFD(twin, func(fd int) error { return t.link(fd, slot) }) == nil {
			continue
		}
		switch err := t.stageNode(&s, slot); {
		case t.passesOver(err):
			t.refuse(i, err)
			if err := t.Remove(slot, nil); err != nil && !fstree.Gone(err) { // A slot must be whole or absent.
				return err
			}
		case err != nil:
			return &fs.PathError{Op: "write", Path: s.Path, Err: errnoOf(err)}
		case s.To.Inode != (inode{}):
			links[groupOf(s.To)] = slot
		}
	}
	if err := t.sync(); err != nil {
		return err
	}
	for _, mount := range mounts {
		if err := t.rename(t.stagingAt(mount)+"/"+writing, t.stagingAt(mount)+"/"+ready, 0); err != nil {
			return err
		}
	}
	return nil
}

// makeAllStaging makes the staging directories, and returns the mounts that have one.
func (t *transition) makeAllStaging() (mounts []string, _ error) {
	for _, mount := range t.mounts() {
		switch err := t.makeStaging(t.stagingAt(mount)); {
		case err == nil:
			mounts = append(mounts, mount)
		case t.passesOver(err):
			for i := range t.steps {
				if t.due[i] && t.steps[i].Mount == mount {
					t.refuse(i, err)
				}
			}
		default:
			return nil, fmt.Errorf("cannot write in %q: %w", fstree.Join(".", mount), errnoOf(err))
		}
	}
	return mounts, nil
}

type linkGroup struct {
	inode  inode
	sha256 string
	mode   uint32
}

func groupOf(n node) linkGroup { return linkGroup{n.Inode, n.SHA256, n.Mode} }

func (t *transition) makeStaging(dir string) error {
	for _, path := range []string{dir, dir + "/" + writing} {
		if err := t.inParent(path, func(parent int, name string) error { return sys.Mkdirat(parent, name, 0o700) }); err != nil {
			return err
		}
	}
	return t.withFD(dir, func(fd int) error { return os.WriteFile(sys.PathOf(fd)+"/.gitignore", []byte("*\n"), 0o600) })
}

func (t tree) link(fd int, path string) error {
	return t.inParent(path, func(parent int, name string) error {
		return sys.Linkat(unix.AT_FDCWD, sys.PathOf(fd), parent, name, unix.AT_SYMLINK_FOLLOW)
	})
}

func (t *transition) stageNode(s *step, slot string) error {
	dir := t.nearestDirectory(s.Path) // Directories that are still to be created inherit from dir.
	if s.To.isLink() {
		return t.stageSymlink(s.To, dir, slot)
	}
	f, err := t.create(dir, slot, s.To)
	if err != nil {
		return err
	}
	err = t.contents.copyTo(f, s.To.SHA256)
	mode := s.To.Mode
	if err == nil && s.To.Owner != nil {
		mode, err = t.giveRights(s, int(f.Fd()))
	}
	if err == nil {
		err = t.checkReaders(s, mode)
	}
	if err == nil && !s.To.Umask {
		err = sys.Fchmod(int(f.Fd()), mode)
		if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOTSUP) { // The file system has no modes.
			err = nil
		}
	}
	return errors.Join(err, f.Close())
}

func (t *transition) stageSymlink(n node, dir, slot string) error {
	var target strings.Builder
	if err := t.contents.copyTo(&target, n.SHA256); err != nil {
		return err
	}
	if err := t.inParent(slot, func(parent int, name string) error { return sys.Symlinkat(target.String(), parent, name) }); err != nil {
		return err
	}
	return t.withFD(slot, func(fd int) error {
		if n.Owner != nil {
			n.Owner.chown(fd)
			return nil
		}
		return t.inheritGroup(dir, fd)
	})
}

// create opens a new file at slot. It makes the file in dir with O_TMPFILE, to get dir's group and default ACL.
func (t *transition) create(dir, slot string, n node) (*os.File, error) {
	mode := uint32(0o600)
	if n.Umask {
		mode = n.Mode
	}
	fd, err := t.OpenAt(dir, unix.O_TMPFILE|unix.O_WRONLY, mode)
	if err == nil {
		if t.link(fd, slot) == nil {
			return os.NewFile(uintptr(fd), slot), nil
		}
		unix.Close(fd)
	}
	fd, err = t.OpenAt(slot, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, mode) // Not every file system has O_TMPFILE.
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), slot)
	if err := t.inheritGroup(dir, fd); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// inheritGroup gives an open node the group that it would have got in dir.
func (t tree) inheritGroup(dir string, fd int) error {
	parent, err := t.lookup(dir)
	if err != nil {
		return err
	}
	o := owner{UID: -1, GID: os.Getegid()}
	if parent.Mode&unix.S_ISGID != 0 {
		o.GID = parent.Owner.GID
	}
	o.chown(fd)
	return nil
}

// rescueEdits restores each file that the user saved just as a transition, since killed, displaced it.
func (t *transition) rescueEdits() error {
	for i, s := range t.steps {
		held, err := t.lookup(t.slot(ready, i))
		if err != nil {
			return err
		}
		if held.exists() && !held.sameContent(s.From) && !held.sameContent(s.To) {
			if err := t.putBack(i); err != nil {
				return err
			}
		}
	}
	return nil
}

// putBack moves the user's file from a slot to its path, or beside it if the user has written the path again.
func (t *transition) putBack(i int) error {
	s := &t.steps[i]
	now, err := t.lookup(s.Path)
	switch {
	case err != nil:
	case !now.exists():
		err = t.rename(t.slot(ready, i), s.Path, unix.RENAME_NOREPLACE)
	case !now.isDir() && (now.sameContent(s.From) || now.sameContent(s.To)):
		err = t.rename(t.slot(ready, i), s.Path, unix.RENAME_EXCHANGE)
	default:
		err = t.rename(t.slot(ready, i), withSuffix(s.Path, ".yours-"+strings.TrimPrefix(t.staging, fstree.StagingPrefix)), unix.RENAME_NOREPLACE)
	}
	// The error is not wrapped, so that no caller takes it for harmless and removes the slot.
	if err != nil {
		return fmt.Errorf("your latest version of %q is in %q, and cannot be moved back: %s", s.Path, t.slot(ready, i), errnoOf(err).Error())
	}
	return nil
}

func (t *transition) removeStaging() error {
	for _, mount := range t.mounts() {
		beforeWrite()
		err := t.Remove(t.stagingAt(mount), nil)
		if err != nil && !fstree.Gone(err) {
			return err
		}
	}
	return nil
}

func (t *transition) sync() error {
	for _, mount := range t.mounts() {
		fd, err := t.OpenAt(mount, unix.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		err = sys.Syncfs(fd)
		unix.Close(fd)
		if err != nil {
			return os.NewSyscallError("syncfs", err)
		}
	}
	return nil
}
