package fstree

import "slices"

// findings are the nodes that a walk has kept. A Remote gets their entries straight from the nodes, which spares a copy of the list.
type findings struct {
	top      *Node
	count    int // of the entries that are taken
	excluded []string
	firsts   map[Stamp]string // the first name of each file that has several, by inode
}

// complete counts what is taken beneath a directory, finds its hard links, and takes the directories that lead to it.
func (f *findings) complete(dir *Node) {
	for i := range dir.inside {
		n := &dir.inside[i]
		if n.verdict == Exclude && len(f.excluded) < MaxExcluded {
			f.excluded = append(f.excluded, n.Path)
		}
		before := f.count
		f.complete(n)
		if n.verdict == Pass && f.count > before {
			n.verdict = Take
		}
		if n.verdict < Take {
			continue
		}
		f.count++
		if n.Shared {
			n.Link = f.firsts[n.Stamp.inode()]
			if n.Link == "" {
				f.firsts[n.Stamp.inode()] = n.Path
			}
		}
	}
}

// entries yields what is taken, in the order of Compare.
func (f *findings) entries(yield func(*Entry) bool) { yieldTaken(f.top, yield) }

func yieldTaken(dir *Node, yield func(*Entry) bool) bool {
	for i := range dir.inside {
		if n := &dir.inside[i]; n.verdict >= Take && (!yield(&n.Entry) || !yieldTaken(n, yield)) {
			return false
		}
	}
	return true
}

func (f *findings) listing() Listing {
	list := Listing{Excluded: f.excluded}
	list.Entries = slices.Grow(list.Entries, f.count)
	for e := range f.entries {
		list.Entries = append(list.Entries, *e)
	}
	return list
}
