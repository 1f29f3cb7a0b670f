package fstree

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Node is an entry as a walk meets it.
type Node struct {
	Entry
	// Space is what the entry takes of the disk.
	Space int64
	// Shared is set for a file that has several names. A visitor that clears it gets a file of its own.
	Shared bool
	// InDerived is set beneath a directory that is Derived.
	InDerived bool

	holdsDerived bool // what is in it is InDerived
	verdict      Verdict
	inside       []Node
	reading      *reading // nil except while a directory is being visited
}

// A reading is a directory that is listed at most once, for both Holds and the walk into it.
type reading struct {
	*walker
	fd    int
	paths []string // nil until it is listed
	// onDemand is set if only Visitor.Choose may have it listed.
	onDemand bool
}

// Name returns the last part of the node's path.
func (n *Node) Name() string {
	_, name := Split(n.Path)
	return name
}

// Holds reports whether the node is a directory with something of that name in it.
// It may be called only while the node is being visited.
func (n *Node) Holds(name string) bool {
	if n.Kind != Dir {
		return false
	}
	if n.reading.onDemand || n.list() != nil { // The right to search it may still be there.
		_, err := n.reading.root.Stat(Join(n.Path, name))
		return err == nil
	}
	_, found := slices.BinarySearch(n.reading.paths, Join(n.Path, name))
	return found
}

func (n *Node) list() error {
	r := n.reading
	if r.paths != nil {
		return nil
	}
	fd, err := r.openToList(n.Path)
	if err != nil {
		return err
	}
	paths, err := r.names.paths(fd, n.Path)
	if err == nil && len(paths) > MaxEntries {
		err = ErrTooMany
	}
	if err != nil {
		unix.Close(fd)
		return err
	}
	r.fd, r.paths = fd, paths
	return nil
}

func (n *Node) close() {
	if n.reading != nil && n.reading.paths != nil {
		unix.Close(n.reading.fd)
	}
	n.reading = nil
}

// stat fills in the node from a name in the open directory dir.
func (n *Node) stat(dir int, name string) error {
	st, err := lstat(dir, name)
	if err != nil {
		return err
	}
	n.Kind, n.Mode, n.MTime, n.Stamp, n.Space = kindOf(&st), modeOf(&st), st.Mtim.Nano(), stampOf(&st), st.Blocks*512
	switch n.Kind {
	case File:
		n.Size, n.Shared = st.Size, st.Nlink > 1
	case Symlink:
		target := make([]byte, MaxShortPath)
		length, err := sys.Readlinkat(dir, name, target)
		if errors.Is(err, unix.EINVAL) { // The link has gone, and something else has its name.
			err = unix.ENOENT
		}
		if err != nil {
			return err
		}
		n.Mode, n.Target = 0, string(target[:length])
	default:
	}
	return nil
}
