package fstree

import (
	"errors"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
)

// A Node is an entry met on a walk.
type Node struct {
	Entry
	name string
	// The node is at the path via, beneath from.
	from   Root
	via    string
	reader *nameReader

	// A folder is listed once, for both Holds and the walk into it.
	listed bool
	fd     int
	paths  []string
}

// list opens the node's folder and reads what is in it. close must follow.
func (n *Node) list() error {
	if n.listed {
		return nil
	}
	fd, err := n.from.OpenAt(n.via, listFlags, 0)
	if err != nil {
		err = errors.Unwrap(err)
	} else if n.paths, err = n.reader.paths(fd, n.Path); err != nil {
		unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "list", Path: n.Path + "/", Err: err}
	}
	n.listed, n.fd = true, fd
	return nil
}

func (n *Node) close() {
	if n.listed {
		unix.Close(n.fd)
		n.listed = false
	}
}

// child describes one of a listed folder's paths.
func (n *Node) child(path string) (Node, error) {
	if !ValidPath(path) {
		return Node{}, &fs.PathError{Op: "stat", Path: path, Err: unix.ENAMETOOLONG}
	}
	_, name := Split(path)
	entry, err := statAt(n.fd, name, path)
	return Node{Entry: entry, name: name, from: Root{n.fd}, via: name, reader: n.reader}, err
}

// Holds reports whether the node is a folder with something of that name in it.
// It may be called only while the node is being visited.
func (n *Node) Holds(name string) bool {
	if n.Kind != Dir {
		return false
	}
	if n.list() != nil { // the right to search it may still be there
		_, err := n.from.Stat(Join(n.via, name))
		return err == nil
	}
	_, found := slices.BinarySearch(n.paths, Join(n.Path, name))
	return found
}

// A Visitor receives a walk. An error from either function ends it.
type Visitor struct {
	// Visit sees each entry, and says whether to walk into it if it is a folder.
	Visit func(n *Node) (descend bool, err error)
	// Unreadable sees each path that could not be examined or listed.
	Unreadable func(path string, cause error) error
}

// Walk visits everything beneath the folder, in the order of Compare and in the
// calling goroutine. What vanishes meanwhile is passed over.
func (f *Root) Walk(v Visitor) error {
	root := Node{Entry: Entry{Kind: Dir}, from: *f, reader: &nameReader{}}
	defer root.close()
	return v.walk(&root)
}

func (v Visitor) walk(dir *Node) error {
	if err := dir.list(); err != nil {
		return v.failed(dir.Path, err)
	}
	for _, path := range dir.paths {
		if err := v.step(dir, path); err != nil {
			return err
		}
	}
	return nil
}

func (v Visitor) step(dir *Node, path string) error {
	n, err := dir.child(path)
	if err != nil {
		return v.failed(path, err)
	}
	defer n.close()
	descend, err := v.Visit(&n)
	if err != nil || !descend || n.Kind != Dir {
		return err
	}
	return v.walk(&n)
}

func (v Visitor) failed(path string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return v.Unreadable(path, err)
}
