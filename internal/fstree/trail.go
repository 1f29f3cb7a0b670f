package fstree

import (
	"strings"

	"golang.org/x/sys/unix"
)

// stride is how many bytes of a path lie between two directories that a trail keeps open.
const stride = 256

// A trail opens the directories of a walk. On the way to a deep one it keeps some open, since
// resolving each path from the root would take a time that grows with the square of the depth.
type trail struct {
	root  *Root
	stops []stop // each beneath the one before it
}

type stop struct {
	path string
	fd   int
}

// openToList opens a directory beneath the root.
func (t *trail) openToList(path string) (fd int, _ error) {
	for len(t.stops) > 0 && !Beneath(path, t.stops[len(t.stops)-1].path) {
		t.leaveLast()
	}
	err := t.root.withRights(path, 0o400, func() (err error) {
		fd, err = t.open(path)
		return err
	})
	return fd, failed("open", path, err)
}

func (t *trail) open(path string) (int, error) {
	from, rest := t.root.fd, path
	if len(t.stops) > 0 {
		last := t.stops[len(t.stops)-1]
		from, rest = last.fd, path[len(last.path)+1:]
	}
	past := strings.IndexByte(rest[min(stride, len(rest)):], '/')
	if past < 0 {
		return openBeneath(from, rest, listFlags, 0)
	}
	part := rest[:stride+past]
	fd, err := openBeneath(from, part, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return -1, err
	}
	t.stops = append(t.stops, stop{path[:len(path)-len(rest)+len(part)], fd})
	return t.open(path)
}

func (t *trail) leaveLast() {
	unix.Close(t.stops[len(t.stops)-1].fd)
	t.stops = t.stops[:len(t.stops)-1]
}

func (t *trail) close() {
	for len(t.stops) > 0 {
		t.leaveLast()
	}
}
