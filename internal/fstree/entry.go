// Package fstree is the one model of a directory tree, for snapshots, checkpoints,
// layers, changes and copies.
//
// A tree is a slice of Entry in the order of Compare. Walk reads one from a Root,
// Diff compares two, NewPlan turns that into work, and a Writer does the work. Send
// and Receive put a connection between the last two.
//
// Somebody hostile may control a tree, and be changing it. So every call goes through
// descriptors beneath one Root, and no symlink is ever followed.
package fstree

import (
	"fmt"
	"slices"
)

// A Kind is a type of file. The numbers are stored.
type Kind uint8

// The kinds.
const (
	Dir Kind = iota + 1
	File
	Symlink
	// Special is a socket or a device, which no copy has.
	Special
	FIFO
	// Whiteout hides the same path of a lower layer in an image.
	Whiteout
)

// A Mode is the bits that chmod sets.
type Mode uint16

// Copied are the bits that a copy keeps: no copy is setuid or setgid.
const Copied Mode = 0o1777

// UsualMode returns what a umask of 022 gives to a new entry.
func UsualMode(kind Kind, executable bool) Mode {
	switch {
	case kind == Symlink:
		return 0
	case kind == Dir || executable:
		return 0o755
	}
	return 0o644
}

// An Entry describes one name in a tree.
type Entry struct {
	// Path is relative, with slashes, and may have any bytes but NUL.
	Path string
	Kind Kind
	// Note is for whoever holds the entries. It is not encoded or compared.
	Note uint8
	// Mode is zero for a symlink.
	Mode Mode
	// Size is zero for anything but a file.
	Size int64
	// MTime counts nanoseconds since 1970.
	MTime int64
	// Target is a symlink's text.
	Target string
	// Link is the first path of a file that has several, and is empty at that first path.
	// The other fields describe the file at each of its paths.
	Link string
	// Hash is zero until the content has been read.
	Hash Hash
	// Stamp is zero unless the entry came from a file system.
	Stamp Stamp
	// Attributes is nil where all files belong to whoever has the tree.
	Attributes *Attributes
}

// Attributes are what an entry of an image has beyond its mode. They are stored, sent
// and compared. A Writer refuses them, as it does a Whiteout, since they take root's rights.
type Attributes struct {
	UID, GID uint32
	// Extended is sorted by name.
	Extended []Xattr
}

// An Xattr is an extended attribute.
type Xattr struct{ Name, Value string }

func (a *Attributes) equal(b *Attributes) bool {
	return a == b || a != nil && b != nil && a.UID == b.UID && a.GID == b.GID && slices.Equal(a.Extended, b.Extended)
}

// Exec reports whether the entry is a file that its owner may execute.
func (e *Entry) Exec() bool { return e.Kind == File && e.Mode&0o100 != 0 }

// HasContent reports whether the entry is the first or only name of a file.
func (e *Entry) HasContent() bool { return e.Kind == File && e.Link == "" }

// Find returns where path is, or would be, in a tree.
func Find(entries []Entry, path string) (index int, found bool) {
	return slices.BinarySearchFunc(entries, path, func(e Entry, path string) int { return Compare(e.Path, path) })
}

// Without removes entries from a tree in place, as slices.DeleteFunc does, together with
// all that is in a directory among them. A file that loses its first name goes by its next.
func Without(entries []Entry, unwanted func(*Entry) bool) []Entry {
	kept, goneDir := entries[:0], ""
	heirs := map[string]string{} // by a first name that has gone
	for i := range entries {
		e := &entries[i]
		switch inGoneDir := goneDir != "" && Beneath(e.Path, goneDir); {
		case !inGoneDir && !unwanted(e):
			if heir, orphan := heirs[e.Link]; orphan {
				if heir == "" {
					heirs[e.Link] = e.Path
				}
				e.Link = heir
			}
			kept = append(kept, *e)
		case e.Kind != Dir:
			heirs[e.Path] = ""
		case !inGoneDir:
			goneDir = e.Path
		}
	}
	return kept
}

// Check verifies that entries form a tree: they are sorted and have no repeats, each
// is in a directory that is listed, and each link leads to the first name of a file.
func Check(entries []Entry) error {
	var open []string
	for i := range entries {
		e := &entries[i]
		dir, _ := Split(e.Path)
		for len(open) > 0 && open[len(open)-1] != dir {
			open = open[:len(open)-1]
		}
		if dir != "" && len(open) == 0 {
			return fmt.Errorf("%q is not in a directory", e.Path)
		}
		if i > 0 && Compare(entries[i-1].Path, e.Path) >= 0 {
			return fmt.Errorf("%q is out of order", e.Path)
		}
		if e.Link != "" {
			if first, found := Find(entries[:i], e.Link); !found || !entries[first].HasContent() {
				return fmt.Errorf("%q is a link to no file", e.Path)
			}
		}
		if e.Kind == Dir {
			open = append(open, e.Path)
		}
	}
	return nil
}
