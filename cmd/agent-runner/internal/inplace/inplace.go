// Package inplace looks after a directory that jobs work in directly.
//
// The sandbox has read-only what the host would run by itself, but no mount can keep a job from making a name
// that does not exist yet. So what is new of that kind gets another name once the job has ended.
// Nothing tells whose work such a file is, so one that the user has made meanwhile is renamed too.
package inplace

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// A Watch knows what the host would run by itself in one directory.
type Watch struct {
	dir   string
	known map[string]bool
}

// NewWatch looks at a directory before a job starts there.
func NewWatch(dir string) (*Watch, error) {
	w := &Watch{dir: dir, known: map[string]bool{}}
	return w, w.eachNew(func(_ *fstree.Root, name string) error {
		w.known[name] = true
		return nil
	})
}

// SetAside renames what is new, and returns a sentence on each.
func (w *Watch) SetAside() (notes []string, _ error) {
	err := w.eachNew(func(root *fstree.Root, name string) error {
		moved, err := root.MoveToFreeName(name, root, name, fstree.SideSuffix)
		if err == nil {
			notes = append(notes, fmt.Sprintf("%q is new, and a program on the host would run it by itself; it is now %q", name, moved))
		} else if !fstree.Gone(err) {
			return fmt.Errorf("%q is new, and a program on the host would run it by itself, but it cannot be renamed: %w", name, err)
		}
		return nil
	})
	return notes, err
}

func (w *Watch) eachNew(act func(root *fstree.Root, name string) error) error {
	root, err := fstree.OpenRoot(w.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	found, err := find(root)
	for _, name := range found {
		if !w.known[name] {
			err = errors.Join(err, act(root, name))
		}
	}
	return err
}

// find returns the paths that the host acts on unasked.
func find(root *fstree.Root) (found []string, _ error) {
	var mu sync.Mutex
	var gitDirs []string
	add := func(list *[]string, name string) {
		mu.Lock()
		defer mu.Unlock()
		*list = append(*list, name)
	}
	_, err := root.Walk(fstree.Visitor{Parallel: true, Unreadable: func(string, error) error { return nil }, Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		switch name := n.Name(); {
		case !n.InDerived && !isSetAside(name) && autorun.Starts(n.Path, n.Kind == fstree.Symlink):
			add(&found, n.Path)
			return fstree.Skip, nil
		case name == ".git" && n.Kind != fstree.Dir && leadsOut(root, &n.Entry):
			add(&found, n.Path)
		case n.Kind != fstree.Dir, name == "objects" && fstree.IsVCS(n.Path):
		case n.Holds("refs") && n.Holds("objects"), n.Holds("commondir"):
			add(&gitDirs, n.Path)
			fallthrough
		default:
			return fstree.Pass, nil
		}
		return fstree.Skip, nil
	}})
	if _, errTop := root.Stat("HEAD"); errTop == nil { // The directory itself may have become a bare repository.
		gitDirs = append(gitDirs, "")
	}
	for _, dir := range gitDirs {
		found = append(found, findInGitDir(root, dir)...)
	}
	slices.SortFunc(found, fstree.Compare)
	return found, err
}

func isSetAside(name string) bool { return strings.HasPrefix(path.Ext(name), fstree.SideSuffix) }

// leadsOut reports whether a .git that is no directory names one which the walk does not come to.
func leadsOut(root *fstree.Root, e *fstree.Entry) bool {
	target := e.Target
	if e.Kind == fstree.File {
		target = strings.TrimSpace(strings.TrimPrefix(textOf(root, e.Path), "gitdir:"))
	}
	inside := path.Join(path.Dir(e.Path), target)
	return path.IsAbs(target) || !fstree.ValidPath(inside) || !fstree.IsVCS(inside) || strings.Contains(inside, "objects")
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

func findInGitDir(root *fstree.Root, dir string) (found []string) {
	has := func(name string) bool {
		_, err := root.Stat(name)
		return !fstree.Gone(err)
	}
	for _, name := range []string{fstree.Join(dir, "config"), fstree.Join(dir, "config.worktree")} {
		isRisky := func(s gitrepo.Setting) bool { return !slices.Contains(harmless, s.Section+"."+s.Key) }
		if has(name) && slices.ContainsFunc(slices.Collect(gitrepo.Settings(textOf(root, name))), isRisky) {
			found = append(found, name)
		}
	}
	if name := fstree.Join(dir, "objects/info/alternates"); has(name) { // The next job would get the objects that it names.
		found = append(found, name)
	}
	if name := fstree.Join(dir, "commondir"); has(name) && strings.TrimSpace(textOf(root, name)) != "../.." {
		found = append(found, name)
	}
	hooks := fstree.Join(dir, "hooks")
	listing, _ := root.Walk(fstree.Visitor{Visit: func(n *fstree.Node) (fstree.Verdict, error) { // Git cannot run what cannot be read.
		switch {
		case n.Kind == fstree.Dir && (n.Path == hooks || fstree.Beneath(hooks, n.Path)):
			return fstree.Pass, nil
		case n.Path == hooks, fstree.Beneath(n.Path, hooks) && !strings.HasSuffix(n.Path, ".sample") && !isSetAside(n.Name()):
			return fstree.TakeAlone, nil
		}
		return fstree.Skip, nil
	}})
	for _, e := range listing.Entries {
		if e.Kind != fstree.Dir {
			found = append(found, e.Path)
		}
	}
	return found
}
