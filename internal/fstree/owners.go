package fstree

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// GiveNewEntriesTo makes the tree one with users, which takes root's capabilities. Each later Writer gives what it creates to one of them.
func (r *Root) GiveNewEntriesTo(uid, gid int) {
	r.users = &users{top: Attributes{UID: uint32(uid), GID: uint32(gid)}, unwritten: map[string]*heritage{}}
}

// users is the state of a tree with users. Its Writers must not overlap.
type users struct {
	top Attributes
	// inherits says that only what is added at the top gets that owner, and anything else the owner of its directory. What is
	// replaced then keeps its owner, setuid, setgid and extended attributes, as if root had edited it in place.
	inherits bool
	// unwritten has the heritage of each file whose write has failed, which may have removed it.
	unwritten map[string]*heritage
}

// A heritage is all that an entry of a tree with users has beyond what a copy carries.
type heritage struct {
	Attributes
	mode Mode
}

// heritageOf returns what a new entry gets under its names. That is nil in a tree without users.
func (p *placer) heritageOf(kind Kind, names ...string) *heritage {
	users := p.root.users
	if users == nil || !users.inherits {
		return p.heritageHere()
	}
	for _, path := range names {
		if old := p.find(path); old != nil && KindOf(old) == kind {
			h := &heritage{Attributes{UID: old.Uid, GID: old.Gid}, modeOf(old) &^ Copied}
			if kind == File {
				_, name := Split(path)
				h.Extended = extendedAt(sys.PathOf(p.fd)+"/"+name, unix.Llistxattr, unix.Lgetxattr)
			}
			return h
		}
	}
	if h := users.unwritten[names[0]]; h != nil && kind == File {
		return h
	}
	dir, _ := Split(names[0])
	_ = p.enter(dir, true) // The entry meets the same error.
	return p.heritageHere()
}

// heritageHere returns what an entry gets that is added to the open directory.
func (p *placer) heritageHere() *heritage {
	if p.root.users == nil {
		return nil
	}
	if p.root.users.inherits && p.dir != "" {
		if st, err := fstat(p.fd); err == nil {
			return &heritage{Attributes: Attributes{UID: st.Uid, GID: st.Gid}}
		}
	}
	return &heritage{Attributes: p.root.users.top}
}

// noteWrite keeps a file's heritage until the file has been written. u is nil in a tree without users.
func (u *users) noteWrite(path string, h *heritage, err error) {
	switch {
	case u == nil:
	case err == nil:
		delete(u.unwritten, path)
	default:
		u.unwritten[path] = h
	}
}

// extendedAt returns those extended attributes of a file that can be read.
func extendedAt(path string, list func(string, []byte) (int, error), get func(string, string, []byte) (int, error)) (extended []Xattr) {
	if size, err := list(path, nil); err != nil || size == 0 {
		return nil
	}
	buffer := make([]byte, 64<<10) // The kernel has this bound on a value, and on a list of names.
	size, _ := list(path, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if size, err := get(path, name, buffer); err == nil {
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
	if r.users == nil {
		return copied & Copied
	}
	return copied&Copied | modeOf(st)&^Copied
}

// CopyAttributes gives the entries of another tree what a copy does not carry: their extended attributes, and setuid and setgid.
// The Root must be from AsOwner. An attribute that the other tree refuses is the host's, and is left out.
func (r *Root) CopyAttributes(to *Root, entries []Entry) error {
	extended := map[string][]Xattr{}
	for i := range entries {
		if e := &entries[i]; e.Kind == Dir || e.Kind == File && e.Link == "" {
			if fd, err := r.OpenAt(e.Path, unix.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
				extended[e.Path] = extendedAt(sys.PathOf(fd), unix.Listxattr, unix.Getxattr)
				unix.Close(fd)
			}
		}
	}
	return to.AsOwner(func(to *Root) error {
		for i := range entries {
			if e := &entries[i]; len(extended[e.Path]) > 0 || e.Mode&^Copied != 0 {
				if err := to.setAttributes(e, extended[e.Path]); err != nil && !Gone(err) {
					return failed("set the attributes of", e.Path, err)
				}
			}
		}
		return nil
	})
}

func (r *Root) setAttributes(e *Entry, extended []Xattr) error {
	fd, err := r.OpenAt(e.Path, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for _, x := range extended {
		if err := chmod(fd, e.Mode|0o200); err != nil { // An ACL may have taken the right away again.
			return err
		}
		if err := sys.Setxattr(sys.PathOf(fd), x.Name, []byte(x.Value), 0); errors.Is(err, unix.ENOSPC) {
			return err
		}
	}
	return chmod(fd, e.Mode)
}
