package follow

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// Version control data is merged without git, which would run what the sandbox has configured.
// No object is ever deleted, because the sandbox's commits may need it.

// A gitMerge is the part of a Merge for one git directory.
type gitMerge struct {
	*Merge
	dir string
	// was and is are the user's references at the last merge and now, and own the sandbox's.
	was, is, own gitrepo.Refs
	// follows says that the sandbox ends up on the user's commit.
	follows bool
	// keepsTables says that the references are in a reftable, and that the sandbox has changed those.
	keepsTables bool
}

func (m *Merge) mergeVersionControl() error {
	byGitDir := map[string][]fstree.Change{}
	for c := range fstree.Diff(m.Host.Entries, m.Incoming.Entries, fstree.SameHash) {
		if e := c.Entry(); !same(c.Before, c.After) && fstree.IsVCS(e.Path) && !strings.HasSuffix(e.Path, ".lock") {
			dir := m.gitDirOf(e.Path)
			byGitDir[dir] = append(byGitDir[dir], c)
		}
	}
	for _, dir := range slices.SortedFunc(maps.Keys(byGitDir), fstree.Compare) {
		if err := (&gitMerge{Merge: m, dir: dir}).run(byGitDir[dir]); err != nil {
			return fmt.Errorf("%q: %w", dir, err)
		}
	}
	return nil
}

func isGitDir(s *snapshot.Snapshot, dir string) bool {
	return isFile(s.Find(dir+"/HEAD")) && (isDir(s.Find(dir+"/objects")) || isFile(s.Find(dir+"/commondir")))
}

// gitDirOf returns the innermost git directory that a path lies in, or "".
func (m *Merge) gitDirOf(name string) string {
	for dir := range fstree.Parents(name) {
		if fstree.IsVCS(dir) && (isGitDir(m.Incoming, dir) || isGitDir(m.Host, dir)) {
			return dir
		}
	}
	return ""
}

var (
	objectFiles = fstree.Globs{"objects", "lfs/objects"}
	refFiles    = fstree.Globs{"HEAD", "packed-refs", "refs/*/*", "refs/stash", "index"}
	// stateFiles tell of a merge or a rebase that is under way on the user's commit.
	stateFiles = fstree.Globs{"{MERGE_*,CHERRY_PICK_HEAD,REVERT_HEAD,REBASE_HEAD,AUTO_MERGE,BISECT_*,rebase-merge,rebase-apply,sequencer}"}
)

func (g *gitMerge) run(changes []fstree.Change) (err error) {
	isRepository := g.dir != "" && isGitDir(g.Incoming, g.dir)
	if g.dir != "" {
		var errs [3]error
		g.was, errs[0] = refsIn(g.Host, g.dir)
		g.is, errs[1] = refsIn(g.Incoming, g.dir)
		g.own, errs[2] = refsAt(g.Top, g.dir)
		if err := errors.Join(errs[:]...); err != nil {
			return err
		}
		g.keepsTables = g.own[tables] != g.was[tables] && g.own[tables] != g.is[tables]
	}
	if !isRepository && !maps.Equal(g.own, g.was) { // The user has deleted a repository that has work of the sandbox's.
		return nil
	}
	merged := g.mergeRefs()
	g.follows = merged.Commit() == g.is.Commit() && !g.keepsTables
	g.remember()
	if isRepository && !maps.Equal(merged, g.own) {
		changes = g.withAllObjects(changes)
	}
	for _, c := range changes {
		name := strings.TrimPrefix(c.Entry().Path, g.dir+"/")
		switch {
		case isRepository && refFiles.Match(name), isRepository && c.After == nil && (objectFiles.Match(name) || strings.HasPrefix(name, "refs")):
		case stateFiles.Match(name) && !g.follows && c.After != nil, g.keepsTables && strings.HasPrefix(name, "reftable"):
		default:
			if err := g.mergeFile(c); err != nil {
				return err
			}
		}
	}
	if err := g.writes.flush(); err != nil || !isRepository { // The objects come before what names them.
		return err
	}
	now, err := refsAt(g.Top, g.dir)
	if err != nil {
		return err
	}
	now[tables], g.own[tables] = "", "" // The merge itself may have replaced that file.
	if !maps.Equal(now, g.own) {
		return errOvertaken
	}
	delete(merged, tables)
	if err := g.writeRefs(merged); err != nil {
		return err
	}
	g.switchIndex(merged)
	g.mergeIndex()
	return g.writes.flush()
}

// remember notes where the sandbox has stopped following the user's commits. The files of later ones look uncommitted
// there, and an apply must not take their being discarded for work.
func (g *gitMerge) remember() {
	if g.follows {
		delete(g.Followed, g.dir)
		return
	}
	if g.was.Commit() == g.is.Commit() {
		return
	}
	g.note("the sandbox is not on the user's latest commit, so the changes of that look uncommitted here; do not discard them")
	if g.Followed == nil {
		g.Followed = map[string]string{}
	}
	g.Followed[g.dir] = cmp.Or(g.Followed[g.dir], g.was.Commit())
}

// withAllObjects adds the user's older objects to the changes, where the sandbox has pruned those.
func (g *gitMerge) withAllObjects(changes []fstree.Change) []fstree.Change {
	first, _ := fstree.Find(g.Incoming.Entries, g.dir+"/objects")
	for i := first + 1; i < len(g.Incoming.Entries) && fstree.Beneath(g.Incoming.Entries[i].Path, g.dir+"/objects"); i++ {
		e := &g.Incoming.Entries[i]
		if !isFile(e) || strings.Contains(e.Path, "/objects/info/") || !same(g.Host.Find(e.Path), e) {
			continue
		}
		if _, err := g.Top.Stat(e.Path); fstree.Gone(err) {
			changes = append(changes, fstree.Change{After: e})
		}
	}
	return changes
}

// isBehindAFile reports whether the sandbox has something else than a directory above a path, as with the log of a branch.
func (g *gitMerge) isBehindAFile(name string) bool {
	_, err := g.Top.Stat(name)
	return errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

// mergeFile takes the user's version of a file unless the sandbox has changed that too. A configuration is merged if it can be.
func (g *gitMerge) mergeFile(c fstree.Change) error {
	name := c.Entry().Path
	own, err := g.find(name, c.Before, c.After)
	switch {
	case err != nil, same(own, c.After):
		return err
	case c.After == nil && sameContent(own, c.Before):
		g.writes.remove(own)
	case c.After == nil, own == nil && g.isBehindAFile(name):
	case own == nil, sameContent(own, c.Before) && !isDir(own):
		g.writes.put(c.After)
	case path.Base(name) == "config", path.Base(name) == "exclude":
		base, _, errBase := textIn(g.Host, c.Before)
		users, isUsers, errUsers := textIn(g.Incoming, c.After)
		text, isOwn, errOwn := textAt(g.Top, name)
		if merged, conflicts := diff3.Merge(base, users, text, "", ""); isUsers && isOwn && len(conflicts) == 0 {
			g.writes.putText(c.After, merged)
		}
		return errors.Join(errBase, errUsers, errOwn)
	}
	return nil
}

func (g *gitMerge) putGitFile(name, content string) {
	g.writes.putText(&fstree.Entry{Path: g.dir + "/" + name, Kind: fstree.File, Mode: fstree.UsualMode(fstree.File, false), MTime: fstree.Now().UnixNano()}, content)
}
