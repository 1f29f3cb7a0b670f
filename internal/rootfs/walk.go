package rootfs

import (
	"fmt"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A node is something met on a walk.
type node struct {
	parent int
	name   string
	// path is relative to where the walk began.
	path string
	stat unix.Stat_t
}

func (n *node) kind() uint32 { return n.stat.Mode & unix.S_IFMT }

// walk visits everything beneath the directory name of parent, sorted, and each
// directory before its content. It follows no symlink, even one that appears meanwhile.
func walk(parent int, name, prefix string, visit func(*node) (descend bool, err error)) error {
	dir, names, err := list(parent, name)
	if err != nil {
		return about(prefix, err)
	}
	defer dir.Close()
	for _, name := range names {
		n := &node{parent: int(dir.Fd()), name: name, path: path.Join(prefix, name)}
		if len(n.path) >= unix.PathMax {
			return about(n.path, unix.ENAMETOOLONG)
		}
		if err := sys.Fstatat(n.parent, name, &n.stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return about(n.path, err)
		}
		descend, err := visit(n)
		if err != nil {
			return about(n.path, err)
		}
		if descend && n.kind() == unix.S_IFDIR {
			if err := walk(n.parent, name, n.path, visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// list opens a real directory, and returns its names in order.
func list(parent int, name string) (*os.File, []string, error) {
	fd, err := sys.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	dir := os.NewFile(uintptr(fd), name)
	names, err := dir.Readdirnames(-1)
	if err != nil {
		dir.Close()
		return nil, nil, err
	}
	slices.Sort(names)
	return dir, names, nil
}

func readlink(parent int, name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := sys.Readlinkat(parent, name, target)
	if err != nil {
		return "", err
	}
	return string(target[:n]), nil
}

// about says which of an image's names an error is about.
func about(name string, err error) error { return fmt.Errorf("%.200q: %w", name, err) }
