package follow

import (
	"maps"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// hostRefs starts the names under which the sandbox has those of the user's references that it cannot take as they are.
const hostRefs = "refs/remotes/host/"

// mergeRefs returns the references that the sandbox is to have. One that is to go has an empty value.
func (g *gitMerge) mergeRefs() gitrepo.Refs {
	merged, all, userHas := gitrepo.Refs{}, gitrepo.Refs{}, valuesOf(g.is)
	maps.Copy(merged, g.own)
	maps.Copy(all, g.was)
	maps.Copy(all, g.is)
	if g.keepsTables && g.is[tables] != g.was[tables] {
		g.note("the user's branches have moved, and the sandbox's stay as they are: both have changed a repository whose references are in a reftable")
	}
	// The sandbox's index and files belong to the branch that it is on, so that moves only with the user's own checkout.
	ownBranch := ""
	if head := g.own["HEAD"]; head != g.was["HEAD"] && head != g.is["HEAD"] {
		ownBranch = strings.TrimPrefix(head, "ref: ")
	}
	var taken, refused []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch was, is, own := g.was[name], g.is[name], g.own[name]; {
		case was == is, own == is, name == tables, name == "HEAD", strings.HasPrefix(name, gitrepo.ReturnedRefs):
		case name == ownBranch:
			refused = append(refused, name)
		case own == was, own == "", strings.HasPrefix(name, "refs/remotes/"), is != "" && userHas[own]:
			merged[name], taken = is, append(taken, name)
		case name != "refs/stash":
			refused = append(refused, name)
		}
	}
	dirs := dirsOf(merged)
	for _, name := range taken {
		if merged[name] != "" && g.own[name] == "" && clashes(name, merged, dirs) {
			delete(merged, name)
			refused = append(refused, name)
		}
	}
	g.keepBeside(merged, refused)
	g.mergeHead(merged)
	return merged
}

func valuesOf(refs gitrepo.Refs) map[string]bool {
	values := map[string]bool{}
	for _, value := range refs {
		values[value] = true
	}
	return values
}

// dirsOf returns the directories that the references lie in.
func dirsOf(refs gitrepo.Refs) map[string]bool {
	dirs := map[string]bool{}
	for name, value := range refs {
		for dir := range fstree.Parents(name) {
			dirs[dir] = dirs[dir] || value != ""
		}
	}
	return dirs
}

// clashes reports whether git cannot have a name beside the others, as with fix and fix/a.
func clashes(name string, refs gitrepo.Refs, dirs map[string]bool) bool {
	return dirs[name] || slices.ContainsFunc(slices.Collect(fstree.Parents(name)), func(dir string) bool { return refs[dir] != "" })
}

// keepBeside gives the sandbox those of the user's references under other names.
func (g *gitMerge) keepBeside(merged gitrepo.Refs, names []string) {
	for _, name := range names {
		if g.is[name] == "" {
			continue
		}
		side := hostRefs + shortName(name)
		for other := range merged {
			if fstree.Beneath(other, side) || fstree.Beneath(side, other) {
				merged[other] = ""
			}
		}
		merged[side] = g.is[name]
		g.note("the user has moved %s, which is at host/%[1]s here, since the sandbox has work of its own under that name; "+
			"to join them on that branch, run `git add -A && git commit`, and then `git rebase host/%[1]s`", shortName(name))
	}
}

func (g *gitMerge) mergeHead(merged gitrepo.Refs) {
	was, is, own := g.was["HEAD"], g.is["HEAD"], g.own["HEAD"]
	branch, isSymbolic := strings.CutPrefix(is, "ref: ")
	switch {
	case was == is, own == is:
	case (own == was || own == "") && (!isSymbolic || merged[branch] == g.is[branch] || g.hasIndexFor(merged[branch])):
		merged["HEAD"] = is
		if g.hasCommitted() && merged.Commit() != g.own.Commit() {
			g.note("the user has checked out %s, and so has the sandbox; its commits stay on %s, and their changes look uncommitted here", shortName(is), shortName(own))
		}
	default:
		g.note("the user has checked out %s, and the sandbox stays on %s, with the user's files", shortName(is), shortName(own))
	}
}

func shortName(ref string) string {
	return strings.TrimPrefix(strings.TrimPrefix(strings.TrimPrefix(ref, "ref: "), "refs/"), "heads/")
}

// writeRefs writes each reference that changes as a file of its own, which git prefers to a packed one.
func (g *gitMerge) writeRefs(merged gitrepo.Refs) error {
	packed, err := wholeAt(g.Top, g.dir+"/packed-refs")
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
