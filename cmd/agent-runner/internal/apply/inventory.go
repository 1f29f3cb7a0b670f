package apply

import (
	"bytes"
	"fmt"
	"maps"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// An Inventory lists the owners, groups and ACLs in a directory, since a snapshot has none of those.
type Inventory struct {
	byPath map[string]*listed
	// othersFiles has the files that belong to another user, so that one which a job has moved is known again.
	othersFiles map[fileID]bool
}

// A listed is what an Inventory has of a path. Most paths share theirs with others.
type listed struct {
	owner
	// special has a directory's setgid and sticky bits.
	special uint32
}

func (l *listed) equal(other *listed) bool {
	return l.UID == other.UID && l.GID == other.GID && l.special == other.special && maps.EqualFunc(l.Attributes, other.Attributes, bytes.Equal)
}

// A fileID tells a file from a later one with its inode number, where the file system knows when each was made.
type fileID struct {
	ino  uint64
	born unix.StatxTimestamp
}

func statx(path string) (st unix.Statx_t, _ fileID, err error) {
	err = sys.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &st)
	return st, fileID{st.Ino, st.Btime}, err
}

// TakeInventory looks at a directory before a job works in it. It leaves out what no undo restores.
func TakeInventory(dir string) (Inventory, error) {
	all := Inventory{map[string]*listed{}, map[fileID]bool{}}
	root, err := fstree.OpenRoot(dir)
	if err != nil {
		return all, err
	}
	defer root.Close()
	last, own := &listed{}, os.Geteuid()
	err = tree{root}.walk("", func(n *fstree.Node) (enter bool) {
		st, id, err := statx(dir + "/" + n.Path)
		if err != nil || fstree.IsVCS(n.Name()) { // The path may have gone.
			return false
		}
		found := listed{owner: owner{UID: int(st.Uid), GID: int(st.Gid)}}
		if n.Kind != fstree.Symlink {
			found.Attributes = attributesOf(dir + "/" + n.Path)
		}
		if n.Kind == fstree.Dir {
			found.special = uint32(st.Mode) & (unix.S_ISGID | unix.S_ISVTX)
		}
		if !last.equal(&found) {
			last = new(found)
		}
		if found.UID != own {
			all.othersFiles[id] = true
		}
		all.byPath[n.Path] = last
		return !n.Derived()
	})
	if err != nil {
		return all, fmt.Errorf("list the owners of the files in %s: %w", dir, err)
	}
	return all, nil
}

// completed returns a node with the owner that its path had, if the Inventory knows that.
func (all Inventory) completed(path string, n node) node {
	if was := all.byPath[path]; was != nil && n.exists() {
		n.Owner, n.Mode = &was.owner, n.Mode&permissions|was.special
	}
	return n
}

// hadFile reports whether another user's file, which is at an absolute path now, was in the directory under any name.
func (all Inventory) hadFile(path string) bool {
	_, id, err := statx(path)
	return err == nil && all.othersFiles[id]
}
