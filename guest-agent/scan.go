package guestagent

import (
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// scan queues a report of what has changed in the workspace, and of what the globs match.
func (w *workspace) scan(conn *wire.Conn, wanted *guestproto.ScanRequest) {
	s := scanner{workspace: w, conn: conn, globs: wanted.Globs, globsOnly: wanted.GlobsOnly}
	s.skipped = subtrees(slices.SortedFunc(slices.Values(wanted.Skip), fstree.Compare))
	now, err := w.root.Walk(fstree.Visitor{Visit: s.visit, Unreadable: s.unreadable})
	if err != nil { // The workspace has too many files to compare.
		s.MoreChanges, s.MoreMatches = true, len(s.globs) > 0
	} else {
		s.compare(now.Entries)
	}
	if s.MoreDerivedChanges {
		s.addMoved()
	}
	_ = s.Queue(conn) // The daemon may have given the stream up.
}

// shortScan is how many entries a queued Exit waits for, so as to share a write with the scan's end.
const shortScan = 64

type scanner struct {
	*workspace
	guestproto.Scan
	conn      *wire.Conn
	globs     fstree.Globs
	globsOnly bool
	// unseen is what the walk has not compared: it is still as its layer has it.
	unseen subtrees
	// skipped is what the daemon has covered, or mounted from elsewhere.
	skipped subtrees
	// gaps is what the walk could not read.
	gaps subtrees
	// derived is the version control data and the caches that the walk has met.
	derived subtrees

	visited, added, addedDerived int
}

// subtrees are paths in the order of fstree.Compare, none of which is beneath another.
type subtrees []string

func covers(top, path string) bool { return top == "" || top == path || fstree.Beneath(path, top) }

// endIn reports whether the last subtree has path.
func (s subtrees) endIn(path string) bool { return len(s) > 0 && covers(s[len(s)-1], path) }

func (s *subtrees) add(path string) {
	if !s.endIn(path) {
		*s = append(*s, path)
	}
}

// have reports whether any subtree has path.
func (s subtrees) have(path string) bool {
	i, found := slices.BinarySearchFunc(s, path, fstree.Compare)
	return found || s[:i].endIn(path)
}

// advanceTo reports whether any subtree has path. The paths must come in order: it drops the subtrees that they have passed.
func (s *subtrees) advanceTo(path string) bool {
	for ; len(*s) > 0; *s = (*s)[1:] {
		if top := (*s)[0]; covers(top, path) || fstree.Compare(top, path) > 0 {
			return covers(top, path)
		}
	}
	return false
}

func (s *scanner) visit(n *fstree.Node) (fstree.Verdict, error) {
	s.visited++
	if s.visited == shortScan {
		_ = s.conn.Flush() // Sending the scan meets any error again.
	}
	if s.skipped.have(n.Path) {
		s.unseen.add(n.Path)
		return fstree.Skip, nil
	}
	if n.Kind != fstree.Dir && s.globs.Match(n.Path) {
		s.Match(&n.Entry)
	}
	if s.globsOnly || s.unseen.endIn(n.Path) || s.jail.Untouched(n.Path, n.Stamp.Ino, n.Stamp.CTime, n.MTime) {
		s.unseen.add(n.Path)
		if s.globs.MayMatchBeneath(n.Path) {
			return fstree.Pass, nil
		}
		return fstree.Skip, nil
	}
	derived := n.InDerived || n.Derived()
	if derived {
		s.derived.add(n.Path)
	}
	if _, known := fstree.Find(s.baseline.Entries, n.Path); known {
		return fstree.Take, nil
	}
	return s.judgeNew(n, derived), nil
}

// judgeNew takes only one more of what is new than a Scan has room for, which bounds the walk's memory.
func (s *scanner) judgeNew(n *fstree.Node, derived bool) fstree.Verdict {
	count, most := &s.added, 2*guestproto.MaxChanges
	if derived {
		count, most = &s.addedDerived, guestproto.MaxDerivedChanges
	}
	if *count > most || derived && n.Kind == fstree.Dir || n.Kind == fstree.FIFO || n.Kind == fstree.Special {
		return fstree.Pass
	}
	*count++
	return fstree.Take
}

// unreadable notes that the scan has a gap, in which nothing counts as deleted.
func (s *scanner) unreadable(path string, _ error) error {
	s.MoreChanges = true
	s.MoreMatches = s.MoreMatches || len(s.globs) > 0 && (path == "" || s.globs.MayMatchBeneath(path))
	s.gaps = append(s.gaps, path)
	return nil
}

func (s *scanner) compare(now []fstree.Entry) {
	slices.SortFunc(s.gaps, fstree.Compare)
	sameFile := s.baseline.SameIn(s.root)
	same := func(was, is *fstree.Entry) bool {
		if is.Size > wire.Chunk { // Reading it may take long.
			_ = s.conn.Flush()
		}
		return sameFile(was, is)
	}
	unseen := s.unseen
	for c := range fstree.Diff(s.baseline.Entries, now, same) {
		path := c.Entry().Path
		if c.Differs == 0 || c.After == nil && (unseen.advanceTo(path) || s.gaps.have(path)) {
			continue
		}
		// A cached file that came with the snapshot was wanted, and so is an edit to it.
		s.Note(c, fstree.IsVCS(path) || c.Before == nil && s.derived.have(path))
	}
}

// maxMoved is how many of a scan's changes in caches may give way to files that seem to have been moved there.
const maxMoved = guestproto.MaxDerivedChanges / 2

// addMoved mends a scan that had no room for all that is new in caches and version control data.
// It lists those files that have the inode or the name of a deleted one, in place of others,
// so that the daemon can tell a move from a deletion.
func (s *scanner) addMoved() {
	inodes, names, listed := map[uint64]bool{}, map[string]bool{}, map[string]bool{}
	for _, c := range s.Changes {
		listed[c.Path] = true
		if c.Deleted && !c.Derived && c.Kind == fstree.File {
			_, name := fstree.Split(c.Path)
			inodes[c.Stamp.Ino], names[name] = true, true
		}
	}
	if len(names) == 0 {
		return
	}
	var sameInode, sameName []guestproto.Found
	visit := func(n *fstree.Node) (fstree.Verdict, error) {
		_, known := fstree.Find(s.baseline.Entries, n.Path)
		switch {
		case n.Kind == fstree.Dir && !fstree.IsVCSBookkeeping(n.Path) && !s.unseen.have(n.Path):
			return fstree.Pass, nil
		case n.Kind != fstree.File, known, listed[n.Path], !n.InDerived && !fstree.IsVCS(n.Path), len(n.Path) > fstree.MaxShortPath:
		case inodes[n.Stamp.Ino] && len(sameInode) < maxMoved:
			sameInode = append(sameInode, guestproto.Found{Entry: n.Entry, Derived: true})
		case names[n.Name()] && len(sameName) < maxMoved:
			sameName = append(sameName, guestproto.Found{Entry: n.Entry, Derived: true})
		}
		return fstree.Skip, nil
	}
	_, _ = s.root.Walk(fstree.Visitor{Visit: visit, Unreadable: func(string, error) error { return nil }}) // The first walk has noted any gap.
	moved := slices.Concat(sameInode, sameName)
	moved = moved[:min(len(moved), maxMoved)]
	room := 0
	s.Changes = slices.DeleteFunc(s.Changes, func(c guestproto.Found) bool {
		_, name := fstree.Split(c.Path)
		givesWay := c.Derived && room < len(moved) && !inodes[c.Stamp.Ino] && !names[name]
		if givesWay {
			room++
		}
		return givesWay
	})
	s.Changes = append(s.Changes, moved[:room]...)
	slices.SortFunc(s.Changes, func(a, b guestproto.Found) int { return fstree.Compare(a.Path, b.Path) })
}
