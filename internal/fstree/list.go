package fstree

import (
	"fmt"
	"slices"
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

// List walks the folder through a filter, on several threads. It fails if it
// cannot read something that the filter might want.
func (f *Root) List(filter Filter) (Listing, error) {
	found, err := f.survey(filter)
	if err != nil {
		return Listing{}, err
	}
	entries := slices.Grow([]Entry(nil), found.taken)
	excluded := found.each(func(e *Entry) { entries = append(entries, *e) })
	return Listing{entries, excluded}, nil
}

type verdict uint8

const (
	skip verdict = iota
	excludeByDefault
	passThrough // a folder that is taken only if something inside it is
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
	case !f.KeepDerived && n.Derived(), n.Holds(StoreMarker):
		return excludeByDefault
	case f.withholds(n):
		if n.Kind == Dir && f.AllowSecrets.MayMatchBeneath(n.Path) {
			return passThrough
		}
		return excludeByDefault
	case !included:
		return passThrough
	}
	return take
}

// withholds reports whether n is a secret that is not allowed.
func (f *Filter) withholds(n *Node) bool {
	if len(f.AllowSecrets) == 0 { // then no walk enters a secret folder, and the name decides
		return IsSecret(n.name)
	}
	return IsSecret(n.Path) && !f.AllowSecrets.Match(n.Path)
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
