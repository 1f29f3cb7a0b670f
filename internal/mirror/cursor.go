package mirror

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A handle is a file or folder held by a descriptor, through which its owner
// can borrow the rights that its mode withholds.
type handle struct {
	fd        int
	own, lent Mode // equal while nothing is borrowed
	mtime     int64
	altered   bool // whether we changed what is in the folder, and so its time
}

// hold needs no right to the entry itself. One of another kind counts as not there.
func hold(parent int, name string, kind fstree.Kind) (*handle, error) {
	fd, err := open(parent, name, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	return newHandle(fd, kind)
}

func newHandle(fd int, kind fstree.Kind) (*handle, error) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	if err == nil && kindOf(&st) != kind {
		if err = unix.ENOENT; kind == fstree.Dir {
			err = unix.ENOTDIR
		}
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &handle{fd: fd, own: modeOf(&st), lent: modeOf(&st), mtime: st.Mtim.Nano()}, nil
}

func open(parent int, name string, flags int, mode uint32) (int, error) {
	for {
		fd, err := unix.Openat(parent, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, mode)
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// borrow leaves a refusal for the call that needed the rights to report.
func (h *handle) borrow(rights Mode) {
	if h.lent&rights != rights && chmod(h.fd, h.lent|rights) == nil {
		h.lent |= rights
	}
}

// alter comes before each change to what a folder holds.
func (h *handle) alter() {
	h.borrow(0o300)
	h.altered = true
}

// release puts back the time, and the mode unless someone has set another since.
func (h *handle) release() (err error) {
	defer unix.Close(h.fd)
	if h.altered {
		err = setTime(h.fd, h.mtime)
	}
	var st unix.Stat_t
	if h.lent != h.own && unix.Fstat(h.fd, &st) == nil && modeOf(&st)&Copied == h.lent&Copied {
		err = cmp.Or(err, chmod(h.fd, h.own))
	}
	return err
}

// names returns what a folder holds, or at least limit of it.
func (h *handle) names(scratch []byte, limit int) (names []string, _ error) {
	h.borrow(0o500)
	fd, err := open(h.fd, ".", unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	for len(names) < limit {
		n, err := unix.Getdents(fd, scratch)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return names, err
		}
		_, _, names = unix.ParseDirent(scratch[:n], -1, names)
	}
	return names, nil
}

func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// chmod takes an O_PATH descriptor too, which fchmod does not.
func chmod(fd int, mode Mode) error {
	err := unix.Fchmod(fd, uint32(mode))
	if errors.Is(err, unix.EBADF) {
		err = unix.Chmod(procPath(fd), uint32(mode))
	}
	if errors.Is(err, unix.ENOENT) { // without /proc, it takes Linux 6.6
		err = unix.Fchmodat(fd, "", uint32(mode), unix.AT_EMPTY_PATH)
	}
	return err
}

func times(mtime int64) []unix.Timespec {
	return []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(mtime)}
}

func setTime(fd int, mtime int64) error {
	return unix.UtimesNanoAt(fd, "", times(mtime), unix.AT_EMPTY_PATH)
}

// A cursor holds the folders from a root down to one. Neighbours in a walk share most.
type cursor struct {
	root  *fstree.Root
	held  []*handle // the root, then one for each of trail
	trail []string
	err   error // the first from releasing a folder
}

func (c *cursor) enter(dir string) (*handle, error) { return c.enterOr(dir, nil) }

// enterOr moves to a folder, and has create, unless nil, make those that are missing.
func (c *cursor) enterOr(dir string, create func(parent *handle, name string) error) (*handle, error) {
	if len(c.held) == 0 {
		fd, err := unix.FcntlInt(uintptr(c.root.FD()), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		root, err := newHandle(fd, fstree.Dir)
		if err != nil {
			return nil, err
		}
		root.borrow(0o100)
		c.held = append(c.held, root)
	}
	depth := 0
	for rest := dir; rest != ""; depth++ {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		if depth < len(c.trail) && c.trail[depth] == name {
			continue
		}
		c.leaveTo(depth)
		if name == "." || name == ".." {
			return nil, unix.EINVAL
		}
		parent := c.held[depth]
		next, err := hold(parent.fd, name, fstree.Dir)
		if errors.Is(err, unix.ENOENT) && create != nil {
			if err = create(parent, name); err == nil {
				next, err = hold(parent.fd, name, fstree.Dir)
			}
		}
		if err != nil {
			return nil, err
		}
		next.borrow(0o100)
		c.held, c.trail = append(c.held, next), append(c.trail, name)
	}
	c.leaveTo(depth)
	return c.held[depth], nil
}

// parent moves to the folder of path, and returns it with the last name.
func (c *cursor) parent(path string, create func(*handle, string) error) (*handle, string, error) {
	dir, name := fstree.Split(path)
	if name == "" || name == "." || name == ".." {
		return nil, "", unix.EINVAL
	}
	h, err := c.enterOr(dir, create)
	return h, name, err
}

func (c *cursor) leaveTo(depth int) {
	for n := len(c.trail); n > depth; n-- {
		c.err = cmp.Or(c.err, failed("put back the mode or time of", c.trail[n-1], c.held[n].release()))
		c.held, c.trail = c.held[:n], c.trail[:n-1]
	}
}

func (c *cursor) close() error {
	if c.leaveTo(0); len(c.held) > 0 {
		c.held[0].altered = false // the root's time is not copied, so it may as well be true
		c.err, c.held = cmp.Or(c.err, c.held[0].release()), nil
	}
	return c.err
}
