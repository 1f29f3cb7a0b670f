package apply

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// An owner holds the metadata, other than the mode, that a replacement inherits from the file that it replaces.
type owner struct {
	UID, GID   int
	Attributes map[string][]byte
}

const accessACL = "system.posix_acl_access"

var aclAttributes = []string{accessACL, "system.posix_acl_default"}

// attributesOf returns a file's ACLs, its security label and its user's extended attributes, as far as they can be read.
func attributesOf(path string) map[string][]byte {
	size, err := sys.Listxattr(path, nil)
	if err != nil || size == 0 {
		return nil
	}
	const largest = 64 << 10 // the kernel's bound on a list and on a value
	buffer, all := make([]byte, largest), map[string][]byte{}
	size, _ = sys.Listxattr(path, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if !strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "system.") && name != "security.selinux" {
			continue
		}
		n, err := sys.Getxattr(path, name, buffer)
		if err == nil {
			all[name] = append([]byte{}, buffer[:n]...)
		}
	}
	return all
}

// applyTo gives the open file o's attributes and owner, as far as the user's rights and the file system allow.
func (o *owner) applyTo(fd int) {
	for _, name := range aclAttributes {
		_ = sys.Removexattr(sys.PathOf(fd), name) // Drop the ACLs that the file inherited from its directory.
	}
	for name, value := range o.Attributes {
		_ = sys.Setxattr(sys.PathOf(fd), name, value, 0)
	}
	o.chown(fd)
}

func (o *owner) chown(fd int) {
	if sys.Fchownat(fd, "", o.UID, o.GID, unix.AT_EMPTY_PATH) != nil {
		_ = sys.Fchownat(fd, "", -1, o.GID, unix.AT_EMPTY_PATH)
	}
}

var errGroup = errors.New("you are not in its group, and with another group it would be open to other users")

// checkGroup fails if the open replacement of a node has not got the node's group, and the group decides who may use it.
func (n node) checkGroup(fd int) error {
	var st unix.Stat_t
	if err := sys.Fstat(fd, &st); err != nil || int(st.Gid) == n.Owner.GID {
		return err
	}
	if _, hasACL := n.Owner.Attributes[accessACL]; hasACL || n.Mode>>3&0o7 != n.Mode&0o7 {
		return errGroup
	}
	return nil
}

// Owners has what no snapshot does of a directory's files: their owners, groups and ACLs, by path.
type Owners map[string]*ownership

type ownership struct {
	owner
	// special has a directory's setgid and sticky bits.
	special uint32
}

func (o *ownership) equal(other *ownership) bool {
	return o.UID == other.UID && o.GID == other.GID && o.special == other.special && maps.EqualFunc(o.Attributes, other.Attributes, bytes.Equal)
}

// RecordOwners looks at a directory before a job works in it, for Adopt. It leaves out what no undo restores.
func RecordOwners(dir string) (Owners, error) {
	root, err := fstree.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	t, all := tree{root}, Owners{}
	var last *ownership // Neighbours are mostly alike, and then share one.
	err = t.walk("", func(n *fstree.Node) (enter bool) {
		if fstree.IsVCS(n.Name()) {
			return false
		}
		found, err := t.ownershipOf(n.Path)
		if err != nil { // It has gone, or lies in a directory that cannot be entered.
			return false
		}
		if last == nil || !last.equal(found) {
			last = found
		}
		all[n.Path] = last
		return !n.Derived()
	})
	if err != nil {
		return nil, fmt.Errorf("record who owns the files in %s: %w", dir, err)
	}
	return all, nil
}

func (t tree) ownershipOf(path string) (o *ownership, _ error) {
	err := t.withFD(path, func(fd int) error {
		var st unix.Stat_t
		if err := sys.Fstat(fd, &st); err != nil {
			return err
		}
		o = &ownership{owner: owner{UID: int(st.Uid), GID: int(st.Gid)}}
		kind := fstree.KindOf(&st)
		if kind != fstree.Symlink {
			o.Attributes = attributesOf(sys.PathOf(fd))
		}
		if kind == fstree.Dir {
			o.special = st.Mode & (unix.S_ISGID | unix.S_ISVTX)
		}
		return nil
	})
	return o, err
}
