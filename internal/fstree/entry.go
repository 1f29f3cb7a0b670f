// Package fstree is the one model of a directory tree, for snapshots, checkpoints,
// layers, changes and copies.
//
// A tree is a slice of Entry in the order of Compare. Walk reads a tree from a Root, Diff compares two trees, NewPlan
// turns their difference into a Plan, and a Writer executes the plan. Send and Receive carry a plan over a connection.
// A Replica uses them to keep two trees equal.
//
// An attacker may control a tree and change it at any time. Every system call therefore goes through descriptors
// beneath one Root, and no symlink is ever followed.
package fstree

import (
	"fmt"
	"slices"
)

// A Kind is a type of file. Its values are stored on disk.
type Kind uint8

// The kinds of file.
const (
	Dir Kind = iota + 1
	File
	Symlink
	// Special is a socket or a device. Copies leave these out.
	Special
	FIFO
	// Whiteout hides the same path of a lower layer in an image.
	Whiteout
)

// A Mode holds the bits that chmod sets.
type Mode uint16

// Copied is the mask of the mode bits that a copy keeps. No copy is setuid or setgid.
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
	// Note is free for the use of the entry's holder. It is neither encoded nor compared.
	Note uint8
	// Mode is zero for a symlink.
	Mode Mode
	// Size is zero for anything but a file.
	Size int64
	// MTime counts nanoseconds since 1970.
	MTime int64
	// Target is a symlink's text.
	Target string
	// Link is set at every path of a hard-linked file but the first, and names that first path. The other fields
	// describe the file at each of its paths.
	Link string
	// Hash is zero until the content has been read.
	Hash Hash
	// Stamp is zero unless the entry came from a file system.
	Stamp Stamp
	// Attributes is nil in a tree whose files all belong to the tree's owner.
	Attributes *Attributes
}

// Attributes are the owner and extended attributes of an entry in an image. They are stored, sent and compared. A
// Writer refuses an entry with Attributes, and a Whiteout, because only root could create them.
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

// GitName returns the entry's path as Source.GitStatus takes it.
func (e *Entry) GitName() string {
	if e.Kind == Dir {
		return e.Path + "/"
	}
	return e.Path
}

// Find returns the index at which path is, or would be, in a tree.
func Find(entries []Entry, path string) (index int, found bool) {
	return slices.BinarySearchFunc(entries, path, func(e Entry, path string) int { return Compare(e.Path, path) })
}

// Without removes the unwanted entries from a tree in place, as slices.DeleteFunc does, and everything beneath an
// unwanted directory. If a hard-linked file loses its first name, its next name becomes the first.
func Without(entries []Entry, unwanted func(*Entry) bool) []Entry {
	kept, goneDir := entries[:0], ""
	newFirsts := map[string]string{} // the new first name of each file, by the first name that was removed
	for i := range entries {
		e := &entries[i]
		switch inGoneDir := goneDir != "" && Beneath(e.Path, goneDir); {
		case !inGoneDir && !unwanted(e):
			if newFirst, orphan := newFirsts[e.Link]; orphan {
				if newFirst == "" {
					newFirsts[e.Link] = e.Path
				}
				e.Link = newFirst
			}
			kept = append(kept, *e)
		case e.Kind != Dir:
			newFirsts[e.Path] = ""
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
