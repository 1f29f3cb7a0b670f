package fstree

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// GiveNewEntriesTo makes the tree one with users, which takes root's capabilities. Each later Writer gives what it adds to
// one of them. What it replaces keeps its owner, setuid, setgid and extended attributes, as if root had edited it in place.
func (r *Root) GiveNewEntriesTo(uid, gid int) {
	r.recipient = &Attributes{UID: uint32(uid), GID: uint32(gid)}
}

// A heritage is all that an entry of a tree with users has beyond what a copy carries.
type heritage struct {
	Attributes
	mode Mode
}

// heritageOf returns what a new entry of some kind gets at a path. That is nil in a tree without users.
func (p *placer) heritageOf(path string, kind Kind) *heritage {
	if p.root.recipient == nil {
		return nil
	}
	old := p.find(path)
	if old == nil || KindOf(old) != kind {
		return &heritage{Attributes: *p.root.recipient}
	}
	h := &heritage{Attributes{UID: old.Uid, GID: old.Gid}, modeOf(old) &^ Copied}
	if kind == File {
		_, name := Split(path)
		h.Extended = extendedOf(sys.PathOf(p.fd) + "/" + name)
	}
	return h
}

// extendedOf returns those extended attributes of a file that can be read.
func extendedOf(path string) (extended []Xattr) {
	if size, err := unix.Llistxattr(path, nil); err != nil || size == 0 {
		return nil
	}
	buffer := make([]byte, 64<<10) // The kernel has this bound on a value, and on a list of names.
	size, _ := unix.Llistxattr(path, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if size, err := unix.Lgetxattr(path, name, buffer); err == nil {
			extended = append(extended, Xattr{name, string(buffer[:size])})
		}
	}
	return extended
}

// passTo gives the heritage, which may be nil, to a complete entry.
func (h *heritage) passTo(dir int, name string) error {
	if h == nil {
		return nil
	}
	fd, err := sys.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// The owner comes first, since a change of it clears setuid and capabilities.
	if err := sys.Fchownat(fd, "", int(h.UID), int(h.GID), unix.AT_EMPTY_PATH); err != nil || h.mode == 0 && h.Extended == nil {
		return err
	}
	st, err := fstat(fd)
	if err != nil {
		return err
	}
	for _, x := range h.Extended {
		_ = sys.Setxattr(sys.PathOf(fd), x.Name, []byte(x.Value), 0) // Some are the host's, which root may only read.
	}
	return chmod(fd, modeOf(&st)|h.mode) // An ACL has brought the old permissions with it.
}

// keptMode returns the mode for an entry that stays.
func (r *Root) keptMode(st *unix.Stat_t, copied Mode) Mode {
	if r.recipient == nil {
		return copied & Copied
	}
	return copied&Copied | modeOf(st)&^Copied
}
