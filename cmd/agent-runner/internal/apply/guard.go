package apply

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A guard finds the changes of a workspace that only a person may approve, and records them in holds.
type guard struct {
	tree
	dir   string
	read  source
	holds holds
	// copied holds each path's node at the workspace's creation, for the paths that an earlier apply has changed.
	copied map[string]node
	// followed has, by the absolute top of a work tree, the user's commit that the sandbox has not gone on from.
	followed map[string]string
}

// A pending is a change that has not been applied to the directory yet.
type pending struct {
	path          string
	before, after node
	// copied is the user's version, with which the workspace started. now is the directory's current version.
	copied, now node
}

func (g *guard) check(ctx context.Context, changes []rpc.FileChange) error {
	repos := repositories{g.dir, map[string]string{}}
	var all []pending
	byTop := map[string][]pending{}
	for _, c := range changes {
		p := pending{path: c.ExactPath(), before: nodeOf(c.Before), after: nodeOf(c.After), copied: nodeOf(c.Before)}
		if n, found := g.copied[p.path]; found {
			p.copied = n
		}
		var err error
		if p.now, err = g.lookup(p.path); err != nil {
			return err
		}
		if p.now.sameContent(p.after) && (!p.before.sameContent(p.after) || p.now.same(p.after)) {
			continue
		}
		all = append(all, p)
		top := repos.topOf(p.path)
		byTop[top] = append(byTop[top], p)
	}
	if len(all) == 0 {
		return nil
	}
	links, tops, err := g.inspect(&repos)
	if err != nil {
		return err
	}
	for _, top := range tops { // One repository's hooks may lie in another, so check them all.
		if byTop[top] == nil {
			byTop[top] = []pending{}
		}
	}
	delete(byTop, "")
	var control []string
	for _, top := range slices.Sorted(maps.Keys(byTop)) {
		paths, err := g.checkRepository(ctx, top, byTop[top])
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		for i := 0; err != nil && i < len(byTop[top]); i++ {
			g.holds.add(byTop[top][i].path, fmt.Sprintf("it cannot be checked against your repository: %v", err))
		}
		control = append(control, paths...)
	}
	if err := g.holdConflictingLinks(changes); err != nil {
		return err
	}
	g.checkAutoRun(all, control, links)
	return nil
}

// inspect returns the targets of the directory's symlinks, and the tops of the repositories in and around it. All paths are absolute.
func (g *guard) inspect(repos *repositories) (links map[string]string, tops []string, _ error) {
	links, tops = map[string]string{}, []string{repos.topAt(g.dir)}
	err := g.walk("", func(n *fstree.Node) bool {
		if n.Kind == fstree.Symlink {
			links[filepath.Join(g.dir, n.Path)] = n.Target
		}
		if n.Name() == ".git" {
			tops = append(tops, repos.topOf(n.Path))
		}
		return !fstree.IsVCS(n.Name())
	})
	return links, tops, err
}

// holdConflictingLinks holds back the symlinks that Options.KeepBoth would write under other names,
// since checkAutoRun judges each link at its own path.
func (g *guard) holdConflictingLinks(changes []rpc.FileChange) error {
	isLink := func(c rpc.FileChange) bool { return nodeOf(c.After).isLink() }
	if !slices.ContainsFunc(changes, isLink) {
		return nil
	}
	p := &plan{tree: g.tree, read: g.read}
	if _, err := p.make(changes); err != nil {
		return err
	}
	for _, c := range p.conflicts {
		if isLink(*c.change) {
			g.holds.add(c.change.ExactPath(), "it is a link, and something of yours is in its way")
		}
	}
	return nil
}

// checkRepository holds back what would cost the user work that git cannot restore. It returns the repository's control paths.
func (g *guard) checkRepository(ctx context.Context, top string, changes []pending) ([]string, error) {
	repo, err := openRepository(ctx, top)
	if err != nil {
		return nil, err
	}
	control, err := repo.controlPaths(ctx)
	if err != nil || len(changes) == 0 {
		return control, err
	}
	if err := g.checkAgainst(ctx, repo, "HEAD", changes); err != nil || g.followed[top] == "" {
		return control, err
	}
	// The user's later commits look uncommitted in the sandbox, so `git stash` or `git checkout .` takes them out there.
	later := guard{tree: g.tree, dir: g.dir, read: g.read, holds: holds{}}
	if later.checkAgainst(ctx, repo, g.followed[top], changes) == nil { // The user may have pruned that commit.
		for path := range later.holds {
			g.holds.add(path, "it would undo a commit of yours that the sandbox's branch lacks")
		}
	}
	return control, nil
}

// checkAgainst holds back the changes that would undo what the user has done since a commit.
func (g *guard) checkAgainst(ctx context.Context, repo *repository, commit string, changes []pending) error {
	head, err := repo.entriesOf(ctx, commit)
	if err != nil {
		return err
	}
	inHead := func(p pending) committed {
		path, _ := filepath.Rel(repo.top, filepath.Join(g.dir, p.path)) // Both paths are absolute.
		return head[path]
	}
	var tracked []pending
	for _, p := range changes {
		switch kind := inHead(p).kind; {
		case kind == "" && p.now.isDir() && !p.after.exists() && !g.isEmpty(p.path): // The files in the directory decide.
		case kind == "" && p.copied.exists() && p.now.exists() && p.before.Kind != p.after.Kind:
			g.holds.add(p.path, "it would be deleted, and git has no commit with it")
		case kind == "" && p.copied.isFile() && p.now.isFile() && p.after.isFile() && !p.before.sameContent(p.after):
			lost, err := g.losesMost(p)
			if err != nil {
				return err
			}
			if lost {
				g.holds.add(p.path, "most of its content would be lost, and git has no commit with it")
			}
		case kind != "" && kind != rpc.KindDirectory && !p.copied.exists() && !p.before.exists() && !p.now.exists() && !p.after.isDir():
			g.holds.add(p.path, "it would reverse your uncommitted deletion")
		case kind != "" && p.copied.exists() && (p.now.isFile() || p.now.isLink()):
			tracked = append(tracked, p)
		}
	}
	return g.checkEdits(ctx, repo, tracked, inHead)
}

// losesMost reports whether a change would drop most of a file that the user has never committed.
func (g *guard) losesMost(p pending) (bool, error) {
	if p.now.sameContent(p.copied) && max(p.now.Size, p.after.Size) > diff3.MaxText {
		return 2*p.after.Size < p.now.Size, nil
	}
	var texts []string
	for _, v := range []version{{g.at(p.path), p.now}, {g.read, p.copied}, {g.read, p.before}, {g.read, p.after}} {
		text, _, err := v.read.text(v.node) // Binary files are split into words too.
		if err != nil {
			return false, err
		}
		texts = append(texts, text)
	}
	return diff3.DropsMost(diff3.Versions{Current: texts[0], Copied: texts[1], Before: texts[2], After: texts[3]}), nil
}

func (t tree) isEmpty(dir string) bool {
	names, err := t.names(dir)
	return err == nil && len(names) == 0
}

const (
	deletesEdits  = "it would be deleted, with your uncommitted edits"
	reversesEdits = "it would reverse your uncommitted edits"
)

// checkEdits holds back the changes that would undo the user's uncommitted edits to tracked files.
func (g *guard) checkEdits(ctx context.Context, repo *repository, changes []pending, inHead func(pending) committed) error {
	var files, wanted []string
	for _, p := range changes {
		if p.now.isFile() {
			files = append(files, filepath.Join(g.dir, p.path))
		}
	}
	ids, err := repo.objectIDs(ctx, files)
	if err != nil {
		return err
	}
	var edited []pending
	for _, p := range changes {
		old, id := inHead(p), ""
		if p.now.isFile() {
			id, ids = ids[0], ids[1:]
		}
		if reversesExecutableBit(p, old) {
			g.holds.add(p.path, reversesEdits)
		}
		if id == old.id || p.before.sameContent(p.after) {
			continue
		}
		edited = append(edited, p)
		if old.kind != rpc.KindDirectory && old.size <= diff3.MaxText {
			wanted = append(wanted, old.id)
		}
	}
	blobs, err := repo.blobs(ctx, wanted)
	if err != nil {
		return err
	}
	for _, p := range edited {
		blob, isRead := blobs[inHead(p).id]
		lost, err := g.losesEdits(p, blob, isRead)
		switch {
		case err != nil:
			return err
		case lost && p.after.exists():
			g.holds.add(p.path, reversesEdits)
		case lost:
			g.holds.add(p.path, deletesEdits)
		}
	}
	return nil
}

func reversesExecutableBit(p pending, old committed) bool {
	isAsCommitted := func(n node) bool { return (n.Mode&0o100 != 0) == (old.kind == rpc.KindExecutable) }
	return p.now.isFile() && p.after.isFile() && !isAsCommitted(p.copied) && !isAsCommitted(p.now) && !isAsCommitted(p.before) && isAsCommitted(p.after)
}

// losesEdits reports whether a change would undo the user's uncommitted edits to a path. isRead says whether committed
// holds the path's content in HEAD.
func (g *guard) losesEdits(p pending, committed string, isRead bool) (bool, error) {
	if isRead && (p.copied.SHA256 == hashOf(committed) || p.now.SHA256 == hashOf(committed)) {
		return false, nil
	}
	after := p.after
	if !after.isFile() {
		after = node{}
	}
	texts, allText, err := readTexts(version{g.at(p.path), p.now}, version{g.read, p.copied}, version{g.read, p.before}, version{g.read, after})
	if err != nil {
		return false, err
	}
	// Content without lines counts as the user's edit for as long as it is unchanged since the copy.
	if !allText || !isRead || strings.Contains(committed, "\x00") {
		return p.now.sameContent(p.copied), nil
	}
	v := diff3.Versions{Committed: committed, Current: texts[0], Copied: texts[1], Before: texts[2], After: texts[3]}
	if !p.after.isFile() {
		return diff3.HasEdits(v), nil
	}
	return diff3.Reverses(v), nil
}

// holds maps the paths whose changes are held back to the reasons.
type holds map[string]string

// add holds back the change to path. If it is held already, the first reason stays.
func (h holds) add(path, why string) {
	if h[path] == "" {
		h[path] = why
	}
}

// readSet returns all changes in set and, unless force is set, holds on the deletions that seem to be moves.
func (t tree) readSet(set *rpc.ChangeSet, force bool) ([]rpc.FileChange, holds, error) {
	h := holds{}
	for _, m := range set.Moved {
		now, err := t.lookup(m.ExactPath())
		if !force && (err != nil || !now.sameContent(nodeOf(m.After))) {
			h.add(m.ExactPath(), fmt.Sprintf("it seems to have been moved to %q, which is left out", m.To))
		}
	}
	changes, err := listChanges(set.Files, deletionsOf(set.Moved), set.Directories)
	if err != nil {
		return nil, nil, nothingApplied(err)
	}
	return changes, h, nil
}

func deletionsOf(moves []rpc.Move) (changes []rpc.FileChange) {
	for _, m := range moves {
		changes = append(changes, m.FileChange)
	}
	return changes
}

// partition returns the changes that can go ahead, and notes on the others. A change that depends on a held change is
// held too: a file that replaces a directory with a held path, and the contents of a directory that replaces a held
// file.
func (h holds) partition(changes []rpc.FileChange) (free []rpc.FileChange, notes []Note) {
	holding := map[string]string{} // a held path beneath each directory that has one
	blocking := map[string]bool{}  // the held paths that are not directories yet
	for _, c := range changes {
		if path := c.ExactPath(); h[path] != "" {
			blocking[path] = !nodeOf(c.Before).isDir()
			for dir := range fstree.Parents(path) {
				holding[dir] = c.Path
			}
		}
	}
	for _, c := range changes {
		path, before, after := c.ExactPath(), nodeOf(c.Before), nodeOf(c.After)
		why := h[path]
		for dir := range fstree.Parents(path) {
			if why == "" && blocking[dir] {
				why = fmt.Sprintf("it needs the change to %q", dir)
			}
		}
		if why == "" && holding[path] != "" && before.isDir() && !after.isDir() {
			why = fmt.Sprintf("it needs the change to %q", holding[path])
		}
		onlyDirectory := (before.isDir() || !before.exists()) && (after.isDir() || !after.exists())
		switch {
		case onlyDirectory && holding[path] != "" && (why != "" || !before.exists() && newNode(c.After).Umask):
			// The held paths in this directory get the notes, and writing any other path in it creates it.
		case why == "":
			free = append(free, c)
		case onlyDirectory:
			notes = append(notes, Note{c.Path + "/", why})
		default:
			notes = append(notes, Note{c.Path, why})
		}
	}
	return free, notes
}
