package guestagent

import (
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// scan reports what changed in the workspace, and what the globs match.
func (w *workspace) scan(conn *wire.Conn, start *guestproto.Start) error {
	s := scanner{workspace: w, conn: conn, globs: start.Globs, globsOnly: start.GlobsOnly, present: make([]bool, len(w.baseline))}
	if err := w.folder.Walk(fstree.Visitor{Visit: s.visit, Unreadable: s.unreadable}); err != nil {
		return err
	}
	for i := range w.baseline {
		if e := &w.baseline[i]; e.Kind != fstree.Dir && !s.present[i] {
			finding := guestproto.Deleted
			if fstree.IsVCS(e.Path) {
				finding |= guestproto.Derived
			}
			if err := s.report(finding, e); err != nil {
				return err
			}
		}
	}
	return conn.SendMessage(guestproto.TypeScanned, &s.Scanned)
}

// shortScan is how many entries the job's Exit waits for, so as to share a write with the scan's end.
const shortScan = 64

type scanner struct {
	*workspace
	guestproto.Scanned
	conn      *wire.Conn
	globs     fstree.Globs
	globsOnly bool
	present   []bool // by index in the baseline
	derived   string // the cache or VCS folder that the walk is in, or was in last
	// untouched is the same for what is still as its layer has it.
	untouched string

	visited, changes, derivedChanges, matches int
}

func (s *scanner) visit(n *fstree.Node) (descend bool, err error) {
	if s.visited++; s.visited == shortScan {
		if err := s.conn.Flush(); err != nil {
			return false, err
		}
	}
	if s.globsOnly || s.isUntouched(n) { // so only the globs have anything to find
		if n.Kind != fstree.Dir && s.globs.Match(n.Path) {
			return false, s.report(guestproto.Matched, &n.Entry)
		}
		return s.globs.MayMatchBeneath(n.Path), nil
	}
	derived := s.derived != "" && fstree.Beneath(n.Path, s.derived)
	if !derived && n.Derived() {
		derived, s.derived = true, n.Path
	}
	if n.Kind == fstree.Dir {
		return true, nil
	}
	var finding guestproto.Finding
	if n.Kind != fstree.Special {
		i, known := fstree.Find(s.baseline, n.Path)
		if known = known && s.baseline[i].Kind != fstree.Dir; known {
			s.present[i] = true
		}
		if !known || s.differs(&s.baseline[i], &n.Entry, s.conn.Flush) {
			finding = guestproto.Changed
			// A cached file that came with the snapshot was wanted, and so is an edit to it.
			if derived && (!known || fstree.IsVCS(n.Path)) {
				finding |= guestproto.Derived
			}
		}
	}
	if s.globs.Match(n.Path) {
		finding |= guestproto.Matched
	}
	return false, s.report(finding, &n.Entry)
}

func (s *scanner) isUntouched(n *fstree.Node) bool {
	if s.untouched != "" && fstree.Beneath(n.Path, s.untouched) {
		return true
	}
	if !s.cell.Untouched(n.Path, n.Stamp.Ino, n.Stamp.CTime, n.MTime) {
		return false
	}
	s.untouched = n.Path
	s.markPresent(n.Path)
	return true
}

// unreadable notes that the scan has a gap, in which nothing counts as deleted.
func (s *scanner) unreadable(path string, _ error) error {
	s.MoreChanges = true
	s.MoreMatches = s.MoreMatches || len(s.globs) > 0 && (path == "" || s.globs.MayMatchBeneath(path))
	s.markPresent(path)
	return nil
}

// markPresent marks what the baseline has at and beneath path.
func (s *scanner) markPresent(path string) {
	for i, _ := fstree.Find(s.baseline, path); i < len(s.baseline); i++ {
		if p := s.baseline[i].Path; path != "" && p != path && !fstree.Beneath(p, path) {
			break
		}
		s.present[i] = true
	}
}

// report sends as much of a finding as the bounds have room for.
func (s *scanner) report(finding guestproto.Finding, e *fstree.Entry) error {
	const change = guestproto.Changed | guestproto.Deleted | guestproto.Derived
	within := func(flags guestproto.Finding, count *int, limit int, more *bool) {
		if *count++; *count > limit {
			*more, finding = true, finding&^flags
		}
	}
	switch {
	case finding&guestproto.Derived != 0:
		within(change, &s.derivedChanges, guestproto.MaxDerivedChanges, &s.MoreDerivedChanges)
	case finding&change != 0:
		within(change, &s.changes, guestproto.MaxChanges, &s.MoreChanges)
	}
	if finding&guestproto.Matched != 0 {
		within(guestproto.Matched, &s.matches, guestproto.MaxMatches, &s.MoreMatches)
	}
	if finding == 0 {
		return nil
	}
	return s.conn.Queue(guestproto.TypeFound, e.Append([]byte{byte(finding)}))
}
