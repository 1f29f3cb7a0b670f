package follow

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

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
	if err := g.writeRefs(merged); err != nil {
		return err
	}
	g.mergeIndex()
	return g.writes.flush()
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
	case c.After == nil:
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

// mergeRefs returns the references that the sandbox is to have.
func (g *gitMerge) mergeRefs() gitrepo.Refs {
	merged := gitrepo.Refs{}
	maps.Copy(merged, g.own)
	userHas := map[string]bool{}
	for _, value := range g.is {
		userHas[value] = true
	}
	if g.keepsTables && g.is[tables] != g.was[tables] {
		g.note("the user's branches have moved, and the sandbox's stay as they are: both have changed a repository whose references are in a reftable")
	}
	all := gitrepo.Refs{}
	maps.Copy(all, g.was)
	maps.Copy(all, g.is)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		was, is, own := g.was[name], g.is[name], g.own[name]
		switch {
		case was == is, own == is, name == tables, strings.HasPrefix(name, gitrepo.ReturnedRefs):
		case own == was, own == "" && is != "", strings.HasPrefix(name, "refs/remotes/"), name != "HEAD" && is != "" && userHas[own]:
			merged[name] = is
		case name == "HEAD":
			g.note("the user has checked out %s, and the sandbox stays on %s, with the user's files", shortName(is), shortName(own))
		case is != "":
			side := "host/" + shortName(name)
			merged["refs/remotes/"+side] = is
			g.note("the user and the sandbox have both committed to %s; the user's commits are at %s, and their files are in the work tree", shortName(name), side)
		}
	}
	return merged
}

func shortName(ref string) string {
	return strings.TrimPrefix(strings.TrimPrefix(strings.TrimPrefix(ref, "ref: "), "refs/"), "heads/")
}

// writeRefs writes each reference that changes as a file of its own, which git prefers to a packed one.
func (g *gitMerge) writeRefs(merged gitrepo.Refs) error {
	packed, _, err := textAt(g.Top, g.dir+"/packed-refs")
	if err != nil {
		return err
	}
	for name, value := range merged {
		if !fstree.ValidPath(name) { // A packed-refs file can name anything.
			continue
		}
		if value == "" {
			g.writes.remove(&fstree.Entry{Path: g.dir + "/" + name, Kind: fstree.File})
		} else if value != g.own[name] {
			g.putGitFile(name, value+"\n")
		}
	}
	if kept := gitrepo.KeepPacked(packed, func(name string) bool { return merged[name] != "" }); kept != packed {
		g.putGitFile("packed-refs", kept)
	}
	return nil
}

func (g *gitMerge) putGitFile(name, content string) {
	g.writes.putText(&fstree.Entry{Path: g.dir + "/" + name, Kind: fstree.File, Mode: fstree.UsualMode(fstree.File, false), MTime: fstree.Now().UnixNano()}, content)
}

// mergeIndex brings what the user has staged and checked out. An index belongs to a commit, so it stays while the sandbox is on another.
func (g *gitMerge) mergeIndex() {
	name := g.dir + "/index"
	was, is := g.Host.Find(name), g.Incoming.Find(name)
	if !g.follows || !isFile(is) || same(was, is) && g.own.Commit() == g.is.Commit() {
		return
	}
	base, errBase := indexOf(func(file string) (string, error) { return wholeIn(g.Host, g.dir+"/"+file) })
	users, errUsers := indexOf(func(file string) (string, error) { return wholeIn(g.Incoming, g.dir+"/"+file) })
	own, errOwn := indexOf(func(file string) (string, error) { return wholeAt(g.Top, g.dir+"/"+file) })
	hasCommitted := g.own.Commit() != g.was.Commit() && g.own.Commit() != g.is.Commit()
	switch {
	case errors.Join(errBase, errUsers, errOwn) != nil, hasCommitted: // It has no staged work that could be told from its commits.
		g.writes.put(is)
	case own.Merge(base, users):
		g.putGitFile("index", string(own.Encode()))
	}
}

func indexOf(read func(file string) (string, error)) (*gitrepo.Index, error) {
	content, err := read("index")
	if err != nil {
		return nil, err
	}
	return gitrepo.ParseIndex(content, read)
}
