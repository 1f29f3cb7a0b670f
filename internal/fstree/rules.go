package fstree

import (
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// StoreMarker is the file by which a directory is known to be a store of runs.
const StoreMarker = "agent-runner-store.json"

// StagingPrefix starts the name of the directory in which an apply prepares its files. No snapshot takes one.
const StagingPrefix = ".agent-runner-apply-"

func isStaging(name string) bool { return strings.HasPrefix(name, StagingPrefix) }

var (
	secretNames = []string{
		".env", ".ssh", ".aws", ".gcp", ".gnupg", ".kube", ".netrc", ".pypirc", ".git-credentials", "id_rsa", "id_ed25519",
	}
	envTemplates = []string{".example", ".sample", ".template", ".tmpl", ".tpl", ".dist", ".schema", ".schema.json", ".d.ts"}
	vcsNames     = []string{".git", ".hg", ".svn"}
	cacheNames   = []string{"node_modules", ".venv", "__pycache__", ".tox"}
)

// IsSecret reports whether path is, or lies in, a place where credentials are kept.
func IsSecret(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if slices.Contains(secretNames, name) {
			return true
		}
		isTemplate := func(suffix string) bool { return strings.HasSuffix(name, suffix) }
		if strings.HasPrefix(name, ".env.") && !slices.ContainsFunc(envTemplates, isTemplate) {
			return true
		}
	}
	return false
}

// IsVCS reports whether path is, or lies in, a version control system's data.
// It ignores case, as some file systems do.
func IsVCS(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if slices.ContainsFunc(vcsNames, func(vcs string) bool { return strings.EqualFold(name, vcs) }) {
			return true
		}
	}
	return false
}

// bookkeeping has the patterns of what git, Mercurial and Subversion write in their directories by themselves.
var bookkeeping = Globs{"**/.{git,hg,svn}/{objects,lfs/objects,modules,worktrees,refs,logs,rr-cache,store,pristine," +
	"index,config,description,packed-refs,HEAD,*_HEAD,*_MSG,*_EDITMSG,hooks/*.sample}"}

// IsVCSBookkeeping reports whether path is version control data of a kind that nobody moves a file into, such as git's objects.
func IsVCSBookkeeping(path string) bool { return IsVCS(path) && bookkeeping.Match(path) }

// Derived reports whether the node is version control data or a cache.
func (n *Node) Derived() bool {
	name := n.Name()
	return slices.Contains(vcsNames, name) || slices.Contains(cacheNames, name) ||
		n.Path == "target" && n.Kind != File || n.Holds(CacheTag)
}

// CacheTag is the file by which any directory is a cache.
const CacheTag = "CACHEDIR.TAG"

// VenvMarker is the file by which a directory is a virtual environment of Python.
const VenvMarker = "pyvenv.cfg"

// InCache reports whether a directory above path is one, by its name or by that file.
func InCache(path string, isTagged func(dir string) bool) bool {
	for dir, _ := Split(path); dir != ""; {
		above, name := Split(dir)
		if slices.Contains(cacheNames, name) || dir == "target" || isTagged(dir) {
			return true
		}
		dir = above
	}
	return false
}

// Globs are patterns with `**`. One that matches a directory covers all that is in it.
type Globs []string

// Match reports whether a pattern matches path or a directory above it.
func (g Globs) Match(path string) bool {
	for ; path != "" && len(g) > 0; path, _ = Split(path) {
		if slices.ContainsFunc(g, func(pattern string) bool { return doublestar.MatchUnvalidated(pattern, path) }) {
			return true
		}
	}
	return false
}

// MayMatchBeneath is false only if nothing in dir can match.
func (g Globs) MayMatchBeneath(dir string) bool {
	return g.Match(dir) || slices.ContainsFunc(g, func(pattern string) bool {
		for name := range strings.SplitSeq(dir, "/") {
			first, rest, more := strings.Cut(pattern, "/")
			if strings.Contains(first, "**") || strings.ContainsAny(first, `{[\`) {
				return true // any of these may span a slash
			}
			if !more || !doublestar.MatchUnvalidated(first, name) {
				return false
			}
			pattern = rest
		}
		return true
	})
}
