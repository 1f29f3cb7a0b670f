package fstree

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Node is an entry that a walk is visiting.
type Node struct {
	Entry
	// Space is the disk space that the entry takes, in bytes.
	Space int64
	// Shared is set for a file with several names. If a visitor clears it, the entry is listed as a separate file.
	Shared bool
	// InDerived is set beneath a directory that is Derived.
	InDerived bool

	holdsDerived bool // the directory's entries are InDerived
	verdict      Verdict
	inside       []Node
	reader       *dirReader // nil except while a directory is being visited
}

// A dirReader lists a directory at most once, for both Node.Holds and the walk.
type dirReader struct {
	*walker
	fd    int
	paths []string // nil until it is listed
	// onDemand is set if the directory may be listed only when Visitor.Choose asks for that.
	onDemand bool
}

// Name returns the last part of the node's path.
func (n *Node) Name() string {
	_, name := Split(n.Path)
	return name
}

// Holds reports whether the node is a directory that contains name. Call it only while the node is being visited.
func (n *Node) Holds(name string) bool {
	if n.Kind != Dir {
		return false
	}
	if n.reader.onDemand || n.list() != nil { // A directory that cannot be listed may still be searchable.
		_, err := n.reader.root.Stat(Join(n.Path, name))
		return err == nil
	}
	_, found := slices.BinarySearch(n.reader.paths, Join(n.Path, name))
	return found
}

func (n *Node) list() error {
	r := n.reader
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
	if n.reader != nil && n.reader.paths != nil {
		unix.Close(n.reader.fd)
	}
	n.reader = nil
}

// stat fills in the node from a name in the open directory dir.
func (n *Node) stat(dir int, name string) error {
	st, err := lstat(dir, name)
	if err != nil {
		return err
	}
	return n.fill(dir, name, &st)
}

// Describe returns the entry, without a path, for what a descriptor is open on. It also fills st.
func Describe(fd int, st *unix.Stat_t) (Entry, error) {
	var n Node
	err := sys.Fstat(fd, st)
	if err == nil {
		err = n.fill(fd, "", st)
	}
	return n.Entry, err
}

func (n *Node) fill(dir int, name string, st *unix.Stat_t) error {
	n.Kind, n.Mode, n.MTime, n.Stamp, n.Space = KindOf(st), modeOf(st), st.Mtim.Nano(), stampOf(st), st.Blocks*512
	switch n.Kind {
	case File:
		n.Size, n.Shared = st.Size, st.Nlink > 1
	case Symlink:
		target := make([]byte, MaxShortPath)
		length, err := sys.Readlinkat(dir, name, target)
		if errors.Is(err, unix.EINVAL) { // The link has been replaced by something else.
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

// stride is how many bytes of a path lie between two directories that a dirStack keeps open.
const stride = 256

// A dirStack opens the directories of a walk. It keeps some ancestors of a deep directory open, because resolving each
// path from the root would take time quadratic in the depth.
type dirStack struct {
	root      *Root
	ancestors []ancestor // each beneath the previous one
}

type ancestor struct {
	path string
	fd   int
}

// openToList opens a directory beneath the root.
func (t *dirStack) openToList(path string) (fd int, _ error) {
	t.leaveFor(path)
	err := t.root.withRights(path, 0o400, func() (err error) {
		fd, err = t.open(path)
		return err
	})
	return fd, failed("open", path, err)
}

func (t *dirStack) open(path string) (int, error) {
	from, rest := t.root.fd, path
	if len(t.ancestors) > 0 {
		last := t.ancestors[len(t.ancestors)-1]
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
	t.ancestors = append(t.ancestors, ancestor{path[:len(path)-len(rest)+len(part)], fd})
	return t.open(path)
}

// leaveFor closes the ancestors that do not lie above path. For the root, "", that is all of them.
func (t *dirStack) leaveFor(path string) {
	for last := len(t.ancestors) - 1; last >= 0 && !Beneath(path, t.ancestors[last].path); last-- {
		unix.Close(t.ancestors[last].fd)
		t.ancestors = t.ancestors[:last]
	}
}

const listFlags = unix.O_RDONLY | unix.O_DIRECTORY

// A nameReader lists directories with getdents. It reuses its buffers, and saves the extra system calls of an os.File.
type nameReader struct {
	records []byte
	text    []byte
	ends    []int
}

// paths returns the sorted paths of the entries in the open directory fd, whose own path is dir. The strings share one
// allocation. paths stops reading once it has more than MaxEntries.
func (r *nameReader) paths(fd int, dir string) ([]string, error) {
	if r.records == nil {
		r.records = make([]byte, 32<<10)
	}
	r.text, r.ends = r.text[:0], r.ends[:0]
	for len(r.ends) <= MaxEntries {
		n, err := sys.Getdents(fd, r.records)
		if err != nil {
			return nil, err
		}
		if n == 0 {
			break
		}
		r.add(dir, r.records[:n])
		if len(r.text) > maxPathBytes {
			return nil, ErrTooMany
		}
	}
	text, paths, start := string(r.text), make([]string, len(r.ends)), 0
	for i, end := range r.ends {
		paths[i], start = text[start:end], end
	}
	slices.Sort(paths)
	return paths, nil
}

func (r *nameReader) add(dir string, records []byte) {
	const sizeAt, nameAt = unsafe.Offsetof(unix.Dirent{}.Reclen), unsafe.Offsetof(unix.Dirent{}.Name)
	for len(records) > 0 {
		size := binary.NativeEndian.Uint16(records[sizeAt:])
		name := records[nameAt:size]
		name, records = name[:bytes.IndexByte(name, 0)], records[size:]
		if string(name) == "." || string(name) == ".." {
			continue
		}
		if dir != "" {
			r.text = append(append(r.text, dir...), '/')
		}
		r.text = append(r.text, name...)
		r.ends = append(r.ends, len(r.text))
	}
}
