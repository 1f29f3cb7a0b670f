package inplace

import (
	"cmp"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// A search finds what the host acts on unasked in a directory.
type search struct {
	root *fstree.Root
	dir  string
	// settings are those of agents and editors, and pointers the files and symlinks that are named .git.
	settings, pointers []string
	workTrees, gitDirs []string
}

func isSetAside(name string) bool { return strings.HasPrefix(path.Ext(name), fstree.SideSuffix) }

func (s *search) walk() error {
	if s.has("HEAD") { // The directory itself may have become a bare repository.
		s.gitDirs = []string{""}
	}
	skipOthers := func(string, error) error { return nil }
	_, err := s.root.Walk(fstree.Visitor{Unreadable: skipOthers, Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		dir, name := fstree.Split(n.Path)
		if name == ".git" {
			s.workTrees = append(s.workTrees, dir)
		}
		switch {
		case !isSetAside(name) && autorun.IsLive(&n.Entry):
			s.settings = append(s.settings, n.Path)
		case name == ".git" && n.Kind != fstree.Dir:
			s.pointers = append(s.pointers, n.Path)
		case n.Kind != fstree.Dir:
		case name == "objects" && slices.Contains(s.gitDirs, dir) && fstree.IsVCS(dir):
		default:
			if name == ".git" || s.has(n.Path+"/HEAD") {
				s.gitDirs = append(s.gitDirs, n.Path)
			}
			return fstree.Pass, nil
		}
		return fstree.Skip, nil
	}})
	return err
}

func (s *search) has(name string) bool {
	_, err := s.root.Stat(name)
	return !fstree.Gone(err)
}

// all returns the paths that the walk has found, and those of the named ones that lead anywhere.
func (s *search) all(named []string) []string {
	found := slices.Clone(s.settings)
	for _, name := range s.pointers {
		if e, _ := s.root.Stat(name); !s.namesAGitDir(path.Dir(name), cmp.Or(e.Target, strings.TrimPrefix(textOf(s.root, name), "gitdir: "))) {
			found = append(found, name)
		}
	}
	for _, dir := range s.gitDirs {
		found = append(found, s.inGitDir(dir)...)
	}
	for _, name := range named {
		for _, part := range append(slices.Collect(fstree.Parents(name)), name) {
			if e, err := s.root.Stat(part); err == nil && (part == name || e.Kind == fstree.Symlink) {
				found = append(found, part)
			}
		}
	}
	slices.SortFunc(found, fstree.Compare)
	return slices.Compact(found)
}

// readOnly returns the configurations and the directories of hooks of the directory's own repository and its submodules.
// No job can write to those, so whatever they gain is the user's.
func (s *search) readOnly() (names []string) {
	for _, dir := range s.gitDirs {
		if strings.HasPrefix(dir+"/", ".git/") && (s.has(dir+"/objects") || s.has(dir+"/commondir")) {
			names = append(names, dir+"/config", dir+"/config.worktree", dir+"/hooks")
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return !s.has(name) })
}

// namesAGitDir reports whether a path from a directory leads, through no symlink, to a git directory that the walk has come to.
func (s *search) namesAGitDir(from, target string) bool {
	target = strings.TrimSuffix(target, "\n")
	inside, _ := filepath.Rel(s.dir, gitrepo.Resolve(path.Join(s.dir, from), target)) // Both are absolute.
	return target == path.Clean(target) && slices.Contains(s.gitDirs, inside)
}

// textOf returns a small file's content. For anything else it returns a text that no check takes for harmless.
func textOf(root *fstree.Root, name string) string {
	const maxText, unknown = 1 << 20, "[unknown]\nunknown"
	if e, err := root.Stat(name); err != nil || e.Size > maxText {
		return unknown
	}
	text, err := root.ReadFile(name)
	if err != nil {
		return unknown
	}
	return string(text)
}

// harmless are the settings that `git init`, `git clone` and `git submodule` write, without their subsections.
var harmless = strings.Fields(`
	core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.symlinks core.worktree core.autocrlf core.sparsecheckout
	extensions.objectformat extensions.refstorage extensions.worktreeconfig lfs.repositoryformatversion user.name user.email
	remote.url remote.fetch remote.tagopt branch.remote branch.merge submodule.url submodule.active`)

func (s *search) inGitDir(dir string) (found []string) {
	root, has := s.root, s.has
	for _, name := range []string{fstree.Join(dir, "config"), fstree.Join(dir, "config.worktree")} {
		isRisky := func(setting gitrepo.Setting) bool { return !slices.Contains(harmless, setting.Section+"."+setting.Key) }
		if has(name) && slices.ContainsFunc(slices.Collect(gitrepo.Settings(textOf(root, name))), isRisky) {
			found = append(found, name)
		}
	}
	if name := fstree.Join(dir, "objects/info/alternates"); has(name) { // The next job would get the objects that it names.
		found = append(found, name)
	}
	if name := fstree.Join(dir, "commondir"); has(name) && !s.namesAGitDir(dir, textOf(root, name)) {
		found = append(found, name)
	}
	hooks := fstree.Join(dir, "hooks")
	listing, err := root.Walk(fstree.Visitor{Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		switch {
		case n.Kind == fstree.Dir && (n.Path == hooks || fstree.Beneath(hooks, n.Path)):
			return fstree.Pass, nil
		case n.Path == hooks, fstree.Beneath(n.Path, hooks) && !strings.HasSuffix(n.Path, ".sample") && !isSetAside(n.Name()):
			return fstree.TakeAlone, nil
		}
		return fstree.Skip, nil
	}})
	if err != nil {
		found = append(found, hooks)
	}
	for _, e := range listing.Entries {
		if e.Kind != fstree.Dir {
			found = append(found, e.Path)
		}
	}
	return found
}
