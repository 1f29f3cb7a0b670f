package tree

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Bounds on a Listing.
const (
	MaxEntries  = 1_000_000
	MaxExcluded = 100
)

// ErrTooMany reports a tree with more than MaxEntries entries.
var ErrTooMany = fmt.Errorf("more than %d files and folders", MaxEntries)

// A Filter selects what a snapshot takes. The zero value takes all but version
// control data, caches, secrets and stores.
type Filter struct {
	Include      Globs // empty takes everything
	Exclude      Globs
	AllowSecrets Globs
	KeepDerived  bool
	// Verbatim switches every rule off, for a tree that is a snapshot already.
	Verbatim bool
}

// A Listing is what a Filter took from a tree.
type Listing struct {
	Entries  []Entry  // in the order of Compare
	Excluded []string // what the default rules left out
}

// List walks the folder through a filter. It fails if it cannot read something
// that the filter might want.
func (f *Folder) List(filter Filter) (Listing, error) {
	if root := (Node{Entry{Kind: Dir}, f.fd, "."}); !filter.Verbatim && root.Holds(StoreMarker) {
		return Listing{}, errors.New("the folder is a store of runs, as it has " + StoreMarker)
	}
	var fs unix.Statfs_t
	if unix.Fstatfs(f.fd, &fs) == nil && (fs.Type == unix.PROC_SUPER_MAGIC || fs.Type == unix.SYSFS_MAGIC) {
		return Listing{}, errors.New("the folder is part of the kernel's /proc or /sys")
	}
	l := lister{filter: filter}
	err := f.Walk(Visitor{Visit: l.visit, Unreadable: func(_ string, cause error) error { return cause }})
	return l.Listing, err
}

type lister struct {
	Listing
	filter Filter
	// passing holds the folders above the current node that are taken only if
	// something inside them is.
	passing []Entry
}

type verdict int

const (
	skip verdict = iota
	excludeByDefault
	passThrough
	take
)

func (f *Filter) judge(n *Node) verdict {
	included := len(f.Include) == 0 || f.Include.Match(n.Path)
	switch {
	case n.Kind == Special:
		return skip
	case f.Verbatim:
		return take
	case f.Exclude.Match(n.Path), !included && (n.Kind != Dir || !f.Include.MayMatchBeneath(n.Path)):
		return skip
	case n.Holds(StoreMarker), !f.KeepDerived && n.Derived():
		return excludeByDefault
	case IsSecret(n.Path) && !f.AllowSecrets.Match(n.Path):
		if n.Kind == Dir && f.AllowSecrets.MayMatchBeneath(n.Path) {
			return passThrough
		}
		return excludeByDefault
	case !included:
		return passThrough
	}
	return take
}

func (l *lister) visit(n *Node) (descend bool, err error) {
	for len(l.passing) > 0 && !Beneath(n.Path, l.passing[len(l.passing)-1].Path) {
		l.passing = l.passing[:len(l.passing)-1]
	}
	switch l.filter.judge(n) {
	case skip:
	case excludeByDefault:
		if len(l.Excluded) < MaxExcluded {
			l.Excluded = append(l.Excluded, n.Path)
		}
	case passThrough:
		l.passing = append(l.passing, n.Entry)
		return true, nil
	case take:
		l.Entries = append(append(l.Entries, l.passing...), n.Entry)
		l.passing = l.passing[:0]
		if len(l.Entries) > MaxEntries {
			return false, ErrTooMany
		}
		return true, nil
	}
	return false, nil
}

// CheckOrder verifies that entries form a tree: sorted, without repeats, and
// each inside a folder that is listed.
func CheckOrder(entries []Entry) error {
	var open []string
	for i := range entries {
		e := &entries[i]
		dir, _ := Split(e.Path)
		for len(open) > 0 && open[len(open)-1] != dir {
			open = open[:len(open)-1]
		}
		if dir != "" && len(open) == 0 {
			return fmt.Errorf("%q is not in a folder", e.Path)
		}
		if i > 0 && Compare(entries[i-1].Path, e.Path) >= 0 {
			return fmt.Errorf("%q is out of order", e.Path)
		}
		if e.Kind == Dir {
			open = append(open, e.Path)
		}
	}
	return nil
}
