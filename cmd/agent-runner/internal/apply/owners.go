package apply

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// An owner holds the metadata, other than the mode, that a replacement inherits from the file that it replaces.
type owner struct {
	UID, GID   int
	Attributes map[string][]byte
}

const accessACL = "system.posix_acl_access"

var aclAttributes = []string{accessACL, "system.posix_acl_default"}

// largestAttribute is the kernel's bound on a list of attributes, and on a value.
const largestAttribute = 64 << 10

var attributeBuffers = sync.Pool{New: func() any { return new([largestAttribute]byte) }}

// attributesOf returns a file's ACLs, its security label and its user's extended attributes, as far as they can be read.
func attributesOf(path string) map[string][]byte {
	size, err := sys.Listxattr(path, nil)
	if err != nil || size == 0 {
		return nil
	}
	space := attributeBuffers.Get().(*[largestAttribute]byte) //nolint:forcetypeassert // The pool has nothing else.
	defer attributeBuffers.Put(space)
	buffer, all := space[:], map[string][]byte{}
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

// setAttributes gives the open file o's attributes, as far as the user's rights and the file system allow.
func (o *owner) setAttributes(fd int, withACLs bool) {
	for _, name := range aclAttributes {
		_ = sys.Removexattr(sys.PathOf(fd), name) // Drop the ACLs that the file inherited from its directory.
	}
	for name, value := range o.Attributes {
		if withACLs || !slices.Contains(aclAttributes, name) {
			_ = sys.Setxattr(sys.PathOf(fd), name, value, 0)
		}
	}
}

func (o *owner) chown(fd int) {
	if sys.Fchownat(fd, "", o.UID, o.GID, unix.AT_EMPTY_PATH) != nil {
		_ = sys.Fchownat(fd, "", -1, o.GID, unix.AT_EMPTY_PATH)
	}
}

// sameRights reports whether two owners give the same group and ACLs. Either may be nil.
func sameRights(a, b *owner) bool {
	return a != nil && b != nil && a.GID == b.GID &&
		!slices.ContainsFunc(aclAttributes, func(name string) bool { return !bytes.Equal(a.Attributes[name], b.Attributes[name]) })
}

// narrowed returns the mode with which a node opens nothing to more users, if it is in another group than its owner's.
// The group and all others then get only what both had. With an ACL the mode does not say what that is, so they get nothing.
func (n node) narrowed() uint32 {
	both := n.Mode >> 3 & n.Mode & 0o7
	if _, hasACL := n.Owner.Attributes[accessACL]; hasACL {
		both = 0
	}
	return n.Mode&^0o077 | both<<3 | both
}

// is reports whether a node that has been looked up is the wanted one, or what giveRights has made of that.
func (n node) is(wanted node) bool {
	return n.same(wanted) || n.sameContent(wanted) && wanted.Owner != nil && n.Owner.GID != wanted.Owner.GID &&
		!canGiveGroup(wanted.Owner.GID) && (n.Mode^wanted.narrowed())&permissions == 0
}

func canGiveGroup(gid int) bool {
	groups, _ := os.Getgroups() // It fails only for a buffer that is too small.
	return os.Geteuid() == 0 || gid == os.Getegid() || slices.Contains(groups, gid)
}

// giveRights gives an open file the owner of a step's new node. It returns the mode to set, which is narrowed if the user cannot give that group.
func (t *transition) giveRights(s *step, fd int) (mode uint32, _ error) {
	wanted := s.To.Owner
	wanted.chown(fd)
	var st unix.Stat_t
	if err := sys.Fstat(fd, &st); err != nil {
		return 0, err
	}
	mode = s.To.Mode
	hasGroup := int(st.Gid) == wanted.GID
	wanted.setAttributes(fd, hasGroup)
	if !hasGroup && s.To.narrowed() != mode {
		mode = s.To.narrowed()
		t.narrowed[s.Path] = fmt.Sprintf("you are not in its group %d, so it has another, and the mode %04o in place of %04o", wanted.GID, mode, s.To.Mode)
	}
	if s.To.isFile() && (!hasGroup || int(st.Uid) != wanted.UID) { // The program would run with the user's rights, and not with its owner's.
		mode &^= unix.S_ISUID | unix.S_ISGID
	}
	return mode, nil
}

// checkReaders fails if a replacement with that mode would take a file from a group that can read it now.
func (t *transition) checkReaders(s *step, mode uint32) error {
	if t.mustComplete || (mode^s.To.Mode)&unix.S_IRGRP == 0 {
		return nil
	}
	now, err := t.lookup(s.Path)
	if err == nil && now.isFile() && now.Owner.GID == s.To.Owner.GID {
		return groupError{s.To.Owner.GID}
	}
	return err
}

// restoreRights gives a path that is in place the owner and the mode of a step's new node.
func (t *transition) restoreRights(s *step) error {
	return t.withFD(s.Path, func(fd int) error {
		beforeWrite()
		mode, err := t.giveRights(s, fd)
		if err != nil {
			return err
		}
		return sys.Chmod(sys.PathOf(fd), mode)
	})
}

// A groupError refuses to replace a file, because the members of its group could no longer read it.
type groupError struct{ gid int }

func (e groupError) Error() string {
	return fmt.Sprintf("you are not in its group %d, which could not read a replacement of yours; join that group, or have the file's changed", e.gid)
}
