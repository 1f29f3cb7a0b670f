// Package follow takes into a workspace what the user has changed in the directory that it was copied from.
//
// It merges three ways, and loses neither side. Where both have changed a text, the file gets conflict markers.
// In any other conflict the user's version takes the name, and the sandbox's moves aside.
// A merge that was cut off can be run again.
package follow

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

const maxChanged = 1000

// A Merge is one taking in.
type Merge struct {
	// Top is the workspace's files, and Home its $HOME. They may grow by Room bytes.
	Top, Home *fstree.Root
	Room      int64
	// Base is what the directory is known to have, without version control data. Host is all that it had
	// at the last merge, and Incoming all that it has now, of what Filter selects.
	Base, Host, Incoming *snapshot.Snapshot
	Filter               fstree.Filter
	// GitStatus asks the directory's own repositories.
	GitStatus func(paths []string) ([]gitrepo.Status, error)
	// Memory is that of earlier merges, and Run adds to it. Record must store it before it returns.
	*Memory
	Record func() error
	// Resolved says that the user has merged the conflicts by hand in the directory.
	Resolved bool

	// Taken has the new entry for Base of each path that has changed there, or nil for one that has gone.
	Taken map[string]*fstree.Entry
	// Changed and Notes are as in an rpc.SyncResult.
	Changed, Notes []string

	writes writes
	// marked has the index in Conflicts of each path that has markers.
	marked map[string]int
	// shelved are the ignored files whose versions of the sandbox's have gone to its home.
	shelved []string
}

// A Memory is what one merge leaves for the next.
type Memory struct {
	Conflicts Conflicts `json:"conflicts,omitzero"`
	// Followed has, by git directory, the user's commit that the sandbox was last on, while the user has gone on without it.
	Followed map[string]string `json:"followed,omitzero"`
}

// Growth returns about how many bytes the workspace will grow by.
func (m *Merge) Growth() (bytes int64) {
	for c := range fstree.Diff(m.Host.Entries, m.Incoming.Entries, fstree.SameHash) {
		if c.After != nil && (fstree.IsVCS(c.After.Path) || !same(m.Base.Find(c.After.Path), c.After)) && !same(c.Before, c.After) {
			bytes += blocksOf(c.After)
		}
		if c.Before != nil && !fstree.IsVCS(c.Before.Path) && !same(m.Base.Find(c.Before.Path), c.After) {
			bytes -= blocksOf(c.Before)
		}
	}
	return bytes
}

func blocksOf(e *fstree.Entry) (bytes int64) {
	return max((e.Size+fstree.BlockSize-1)/fstree.BlockSize, 1) * fstree.BlockSize
}

// An incoming is one change of the user's.
type incoming struct {
	fstree.Change
	path string
	git  gitrepo.Status
	// inCache says that a tool has written the path, and can do so again.
	inCache bool
}

// Run carries the merge out. It starts again if a process in the sandbox changes a file that is about to be replaced.
func (m *Merge) Run() (err error) {
	const attempts = 5
	for range attempts {
		if err = m.attempt(); !errors.Is(err, errOvertaken) {
			break
		}
	}
	return err
}

func (m *Merge) attempt() error {
	m.Taken, m.Changed, m.writes = map[string]*fstree.Entry{}, nil, newWrites(m.Top, m.Incoming, m.Room)
	m.marked = m.Conflicts.indexMarked()
	changes, err := m.listChanges()
	if err != nil {
		return err
	}
	for _, c := range slices.Backward(changes) { // Removals come first, to make room.
		if err := m.planRemoval(c); err != nil {
			return fmt.Errorf("%q: %w", c.path, err)
		}
	}
	if err := m.writes.flush(); err != nil {
		return err
	}
	for _, c := range changes {
		if len(m.Changed) < maxChanged && !isDir(c.Entry()) && !c.git.Ignored && !c.inCache {
			m.Changed = append(m.Changed, rpc.EscapePath(c.path))
		}
		if err := m.planWrite(c); err != nil {
			return fmt.Errorf("%q: %w", c.path, err)
		}
	}
	if err := errors.Join(m.Record(), m.stampTimes(changes)); err != nil {
		return err
	}
	if err := m.writes.flush(); err != nil {
		return err
	}
	if len(m.shelved) > 0 {
		m.note("the user's versions have replaced files that git ignores, such as %q; the sandbox's own are beneath ~/%s", m.shelved[0], shelf)
	}
	return m.mergeVersionControl()
}

func (m *Merge) note(format string, args ...any) {
	const most = 10
	if len(m.Notes) < most {
		m.Notes = append(m.Notes, fmt.Sprintf(format, args...))
	}
}

// listChanges returns how the directory differs from Base. What the copy leaves out does not count as deleted.
func (m *Merge) listChanges() (changes []*incoming, _ error) {
	isTagged := func(dir string) bool { return m.Incoming.Find(dir+"/"+fstree.CacheTag) != nil }
	absent := map[string]bool{}
	for _, path := range m.Incoming.Absent {
		absent[path] = true
	}
	isLeftOut := func(path string) bool {
		return !m.Filter.Selects(path) || absent[path] || slices.ContainsFunc(slices.Collect(fstree.Parents(path)), func(dir string) bool { return absent[dir] })
	}
	var questions []string
	for c := range fstree.Diff(m.Base.Entries, m.Incoming.Entries, fstree.SameHash) {
		e := c.Entry()
		if same(c.Before, c.After) || fstree.IsVCS(e.Path) || c.After == nil && isLeftOut(e.Path) {
			continue
		}
		changes, questions = append(changes, &incoming{Change: c, path: e.Path, inCache: fstree.InCache(e.Path, isTagged)}), append(questions, e.GitName())
	}
	statuses, err := m.GitStatus(questions)
	for i, status := range statuses {
		changes[i].git = status
	}
	return changes, err
}

// sameContent reports whether two entries, either of which may be nil, have the same kind and content.
func sameContent(a, b *fstree.Entry) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Kind == b.Kind && a.Target == b.Target && (a.Kind != fstree.File || a.Hash == b.Hash)
}

// same also compares the executable bit. The other permissions differ with each user's umask.
func same(a, b *fstree.Entry) bool { return sameContent(a, b) && (a == nil || a.Exec() == b.Exec()) }

func isDir(e *fstree.Entry) bool  { return e != nil && e.Kind == fstree.Dir }
func isFile(e *fstree.Entry) bool { return e != nil && e.Kind == fstree.File }

// find returns what the workspace has at a path, or nil. A file is hashed only if it has the size of one of the others.
func (m *Merge) find(path string, others ...*fstree.Entry) (*fstree.Entry, error) {
	e, err := m.Top.Stat(path)
	m.writes.seen[path] = e.Stamp
	if err == nil && e.Kind == fstree.File && slices.ContainsFunc(others, func(o *fstree.Entry) bool { return isFile(o) && o.Size == e.Size }) {
		e.Hash, err = m.Top.HashFile(path)
	}
	if fstree.Gone(err) {
		return nil, nil //nolint:nilnil // nil is an entry that is absent
	}
	return &e, err
}

// planRemoval clears a path that the user has deleted, or has turned into a directory or out of one.
func (m *Merge) planRemoval(c *incoming) error {
	if c.Before == nil || c.After != nil && isDir(c.Before) == isDir(c.After) {
		return nil
	}
	m.Taken[c.path] = nil
	own, err := m.find(c.path, c.Before)
	switch {
	case err != nil, own == nil:
		return err
	case sameContent(own, c.Before), c.inCache && !isDir(own): // A directory goes only once it is empty.
		m.writes.remove(own)
	case isDir(c.Before), isDir(own): // The sandbox has removed it too, and has made something else there.
	default:
		return m.moveAside(c, c.path, "the user has deleted it, and the sandbox has changed it")
	}
	return nil
}

func (m *Merge) planWrite(c *incoming) error {
	if c.After == nil {
		return nil
	}
	taken := *c.After
	taken.Link = ""
	m.Taken[c.path] = &taken
	if err := m.clearParents(c); err != nil {
		return err
	}
	own, err := m.find(c.path, c.Before, c.After)
	if err != nil {
		return err
	}
	if isFile(own) && isFile(c.Before) && isFile(c.After) && c.Before.Exec() == c.After.Exec() { // The sandbox's permissions stand.
		taken.Mode = c.Before.Mode
	}
	written := taken
	if isFile(own) && isFile(c.After) && (!isFile(c.Before) || c.Before.Exec() == c.After.Exec()) {
		written.Mode = own.Mode
	}
	switch onlyMode := sameContent(c.Before, c.After); {
	case isProjectsBytecode(c):
		if isFile(own) {
			m.writes.remove(own)
		}
		return nil
	case isFile(own) && (onlyMode || sameContent(own, c.After)):
		taken.MTime = own.MTime
		m.writes.setMode(&written)
		return nil
	case onlyMode, sameContent(own, c.After):
		return nil
	case own == nil && c.Before != nil && isDir(c.Before) == isDir(c.After) && !c.inCache && !c.git.Ignored:
		m.note("%q is back: the sandbox had deleted it, and the user has changed it", c.path)
	case own == nil, sameContent(own, c.Before) && !isDir(own), c.inCache:
	case isFile(own) && isFile(c.Before) && isFile(c.After):
		return m.mergeText(c, &written)
	default:
		if err := m.moveAside(c, c.path, "the user and the sandbox have both written it"); err != nil {
			return err
		}
		written = taken
	}
	m.writes.put(&written)
	return nil
}

// isProjectsBytecode reports whether a change is to what Python has compiled from the project's own sources. Python takes such a file
// for fresh by the size and the second of its source, and the sandbox's source may have both with another content.
func isProjectsBytecode(c *incoming) bool {
	return isFile(c.After) && !c.git.Tracked && path.Base(path.Dir(c.path)) == "__pycache__" && !strings.Contains(c.path, "/site-packages/")
}

// clearParents moves aside whatever the sandbox has in place of a directory above a path.
func (m *Merge) clearParents(c *incoming) error {
	for dir := range fstree.Parents(c.path) {
		own, err := m.find(dir)
		switch {
		case err != nil, isDir(own), m.writes.has(dir):
			return err
		case own != nil:
			return m.moveAside(c, dir, "the user has a directory there")
		}
	}
	return nil
}

// mergeText plans a file that both sides have changed.
func (m *Merge) mergeText(c *incoming, written *fstree.Entry) error {
	base, isBase, errBase := textIn(m.Base, c.Before)
	users, isUsers, errUsers := textIn(m.Incoming, c.After)
	own, isOwn, errOwn := textAt(m.Top, c.path)
	if err := errors.Join(errBase, errUsers, errOwn); err != nil {
		return err
	}
	earlier := m.markedAs(c.path, own)
	if earlier != nil { // A merge into those markers would nest them, and could not take them out again.
		base, own = string(earlier.Base), string(earlier.Own)
	}
	isText := isBase && isUsers && isOwn
	merged, conflicts := "", []diff3.Span(nil)
	if isText {
		merged, conflicts = diff3.Merge(base, users, own, usersLabel, sandboxLabel)
	}
	if m.Resolved && earlier != nil && isText {
		if lacking, _ := diff3.Review(base, users, own, conflicts); len(lacking) == 0 {
			merged, conflicts = users, nil
		}
	}
	switch {
	case !isText, len(conflicts) > 0 && c.git.Ignored: // Markers would break a build's own files.
		err := m.moveAside(c, c.path, "the user and the sandbox have both changed it, and it is no text")
		m.writes.put(written)
		return err
	case len(conflicts) > 0:
		m.addMarked(Conflict{Path: []byte(c.path), Base: []byte(base), Own: []byte(own), Marked: hashOf(merged)})
	}
	m.writes.putText(written, merged)
	return nil
}

// textIn returns a file's content in a snapshot, and whether that can be merged by lines.
func textIn(s *snapshot.Snapshot, e *fstree.Entry) (_ string, isText bool, _ error) {
	if !isFile(e) || e.Size > diff3.MaxText {
		return "", false, nil
	}
	return readText(s.Open(e))
}

// textAt is like textIn, for a file of the workspace.
func textAt(root *fstree.Root, path string) (_ string, isText bool, _ error) {
	content, err := root.Open(path)
	if fstree.Gone(err) {
		return "", false, nil
	}
	return readText(content, err)
}

func readText(content io.ReadCloser, err error) (_ string, isText bool, _ error) {
	if err != nil {
		return "", false, err
	}
	defer content.Close()
	var text strings.Builder
	size, err := io.Copy(&text, io.LimitReader(content, diff3.MaxText+1))
	return text.String(), size <= diff3.MaxText && !strings.Contains(text.String(), "\x00"), err
}
