package inner

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A coveredMount is one appearance of a mount in the jail, with what the job is kept from there.
type coveredMount struct {
	root   int
	covers []guestproto.Cover
	// isWorkspace is set if the mount appears at the workspace's own path too.
	isWorkspace bool
}

// cover lays the covers of a mount that has just been attached.
func (j *Jail) cover(root int, m *guestproto.Mount) (err error) {
	c := coveredMount{root, m.Covers, m.Target == layout.WorkspacePath}
	if m.Guarded {
		if err := j.pinParents(c); err != nil {
			return err
		}
		if c.root, err = unix.FcntlInt(uintptr(root), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return err
		}
		j.guarded = append(j.guarded, c)
	}
	return j.layCovers(c)
}

// guardAgainAt guards the workspace's second appearance, if the first is guarded.
func (j *Jail) guardAgainAt(path string) (err error) {
	i := slices.IndexFunc(j.guarded, func(c coveredMount) bool { return c.isWorkspace })
	if i < 0 {
		return nil
	}
	again := j.guarded[i]
	if again.root, err = sys.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
		j.guarded = append(j.guarded, again)
	}
	return err
}

// pinParents keeps the job from moving the directories above each cover, which would leave the name free for a file of its own.
// The kernel moves no mount point of this namespace. These lie out of sight, so that a rename from one to another still works.
func (j *Jail) pinParents(c coveredMount) error {
	parents := map[string]bool{}
	for _, cover := range c.covers {
		for dir := range fstree.Parents(cover.Path) {
			parents[dir] = true
		}
	}
	twin, errTwin := j.newPrivateDir()
	empty, errEmpty := j.newPrivateDir()
	if err := errors.Join(errTwin, errEmpty); err != nil {
		return err
	}
	if err := bind(sys.PathOf(c.root), twin); err != nil {
		return err
	}
	root, err := sys.Open(twin, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	for _, dir := range slices.Backward(slices.SortedFunc(maps.Keys(parents), fstree.Compare)) { // A pinned directory hides those in it.
		if err := withEntry(root, dir, func(fd int) error { return bind(empty, sys.PathOf(fd)) }); err != nil {
			return err
		}
	}
	return nil
}

// withEntry calls use with a descriptor of what is at a path beneath root, unless nothing is.
func withEntry(root int, path string, use func(fd int) error) error {
	fd, err := sys.Openat2(root, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS})
	if err == nil {
		err = use(fd)
		unix.Close(fd)
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return fmt.Errorf("protect %s: %w", path, sys.WithoutPath(err))
}

// layCovers lays each cover of a mount that is not in place.
func (j *Jail) layCovers(c coveredMount) error {
	for _, cover := range c.covers {
		lay := func(fd int) error { return j.layCover(fd, cover) }
		if cover.Kind == guestproto.CoverForbidden {
			lay = func(int) error { return expel(c.root, cover.Path) }
		}
		if err := withEntry(c.root, cover.Path, lay); err != nil {
			return err
		}
	}
	return nil
}

// expel kills the sandbox's processes, and removes a file that one of them has made. It always returns an error.
func expel(root int, path string) error {
	const deathTime = 50 * time.Millisecond // A process may be making the file once more.
	_ = unix.Kill(-1, unix.SIGKILL)         // There may be none.
	time.Sleep(deathTime)
	dir, name := fstree.Split(path)
	err := withEntry(root, cmp.Or(dir, "."), func(fd int) error { return sys.Unlinkat(fd, name, 0) })
	return errors.Join(errors.New("the job has made that file, by which git on the host would run the job's programs"), err)
}

func (j *Jail) layCover(entry int, cover guestproto.Cover) error {
	if j.isCovered(entry) {
		return nil
	}
	source, err := j.sourceOf(entry, cover)
	if err != nil {
		return err
	}
	defer unix.Close(source)
	if cover.Kind != guestproto.CoverScratch {
		if err := unix.MountSetattr(source, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: layout.ReadOnly}); err != nil {
			return err
		}
	}
	return mount.MoveOnto(source, entry)
}

// isCovered reports whether an entry is the top of a mount. A mount of the host's counts only before the jail is finished.
func (j *Jail) isCovered(entry int) bool { return j.guarding && mount.IsPoint(entry, "") }

// sourceOf returns a detached mount of what the job is to find in place of an entry.
func (j *Jail) sourceOf(entry int, cover guestproto.Cover) (fd int, _ error) {
	if cover.Kind == guestproto.CoverReadOnly {
		return mount.CloneAt(entry, "")
	}
	var st unix.Stat_t
	if err := sys.Fstat(entry, &st); err != nil {
		return -1, err
	}
	standIn, err := j.newPrivateDir()
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFDIR {
		var mode fs.FileMode = 0o644
		if cover.Kind == guestproto.CoverUnreadable {
			mode = 0
		}
		standIn += "/file"
		err = os.WriteFile(standIn, []byte(cover.Text), mode)
	} else if err == nil && cover.Kind == guestproto.CoverUnreadable {
		err = sys.Chmod(standIn, 0)
	}
	if err != nil {
		return -1, err
	}
	return mount.Clone(standIn)
}

// Guard lays a cover again whenever the kernel drops it, as it does when the host replaces the file beneath.
// It calls lost, once, if a cover cannot be laid.
func (j *Jail) Guard(lost func(error)) error {
	if len(j.guarded) == 0 {
		return nil
	}
	mounts, err := sys.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	j.guarding = true
	go func() {
		// A file that is made where none was comes without an event.
		const absentPoll = 50
		for {
			for _, c := range j.guarded {
				if err := j.layCovers(c); err != nil {
					lost(err)
					return
				}
			}
			timeout := -1
			if j.lacksEntry() {
				timeout = absentPoll
			}
			sys.AwaitEvent(mounts, unix.POLLPRI, timeout)
		}
	}()
	return nil
}

// lacksEntry reports whether the path of any guarded cover is absent.
func (j *Jail) lacksEntry() bool {
	return slices.ContainsFunc(j.guarded, func(c coveredMount) bool {
		return slices.ContainsFunc(c.covers, func(cover guestproto.Cover) bool { return !mount.IsPoint(c.root, cover.Path) })
	})
}
