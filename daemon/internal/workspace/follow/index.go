package follow

import (
	"errors"

	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// hasCommitted reports whether the sandbox is on a commit that the user is not on, and has not been.
func (g *gitMerge) hasCommitted() bool {
	return g.own.Commit() != g.was.Commit() && g.own.Commit() != g.is.Commit()
}

// keptIndex returns the name, in the git directory, of the index that the sandbox had when it left a commit of its own.
func keptIndex(commit string) string { return "index." + hashOf(commit) }

// hasIndexFor reports whether the sandbox can be put on a commit of its own. Making an index for that would take git.
func (g *gitMerge) hasIndexFor(commit string) bool {
	_, err := g.Top.Stat(g.dir + "/" + keptIndex(commit))
	return commit != "" && (commit == g.own.Commit() || err == nil)
}

// switchIndex keeps the index of a commit of the sandbox's that a branch switch leaves, and brings it back on the return.
func (g *gitMerge) switchIndex(merged gitrepo.Refs) {
	if merged["HEAD"] == g.own["HEAD"] || merged.Commit() == g.own.Commit() {
		return
	}
	if own, err := g.ownIndex(); err == nil && g.hasCommitted() {
		g.putGitFile(keptIndex(g.own.Commit()), string(own.Encode()))
	}
	if kept, _ := wholeAt(g.Top, g.dir+"/"+keptIndex(merged.Commit())); kept != "" && !g.follows {
		g.putGitFile("index", kept)
	}
}

func (g *gitMerge) ownIndex() (*gitrepo.Index, error) {
	return indexOf(func(file string) (string, error) { return wholeAt(g.Top, g.dir+"/"+file) })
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
	own, errOwn := g.ownIndex()
	switch {
	case errors.Join(errBase, errUsers, errOwn) != nil, g.hasCommitted(): // It has no staged work that could be told from its commits.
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
