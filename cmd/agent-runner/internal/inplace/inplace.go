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
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// A Watch knows what the host would run by itself in one directory.
type Watch struct {
	dir   string
	known map[string]bool
	// named are the paths that git's configuration has it read or run, whether or not they exist.
	named    []string
	readOnly []string
}

// NewWatch looks at a directory, by its real path, before a job starts there.
func NewWatch(dir string) (*Watch, error) {
	w := &Watch{dir: dir, known: map[string]bool{}}
	return w, w.look(func(s *search) error {
		for _, workTree := range append(s.workTrees, "") {
			if err := w.addNamed(filepath.Join(dir, workTree)); err != nil {
				return err
			}
		}
		w.readOnly = s.readOnly()
		for _, name := range s.all(w.named) {
			w.known[name] = true
		}
		return nil
	})
}

// addNamed adds what the configuration of a work tree's repository names in the directory.
func (w *Watch) addNamed(workTree string) error {
	tree, err := gitrepo.Open(workTree, gitrepo.CurrentUser())
	if err != nil {
		return err
	}
	top, _ := tree.Repository()
	named, settings, err := tree.Configuration()
	for _, s := range settings {
		_, programs := autorun.NamedByGit(s.Name(), s.Value)
		for _, program := range programs {
			named = append(named, gitrepo.Resolve(top, program))
		}
	}
	for _, name := range named {
		if inside, isInside := strings.CutPrefix(name, w.dir+"/"); isInside && path.Base(inside) != "config.worktree" { // The search judges that one.
			w.named = append(w.named, inside)
		}
	}
	return err
}

// SetAside renames what is new, and returns a sentence on each.
func (w *Watch) SetAside() (notes []string, _ error) {
	err := w.look(func(s *search) (failures error) {
		for _, name := range s.all(w.named) {
			if w.known[name] || slices.ContainsFunc(w.readOnly, func(top string) bool { return name == top || fstree.Beneath(name, top) }) {
				continue
			}
			what := fmt.Sprintf("%q is new, and a program on the host would run it by itself", name)
			if moved, err := s.root.MoveToFreeName(name, s.root, name, fstree.SideSuffix); err == nil {
				notes = append(notes, fmt.Sprintf("%s; it is now %q", what, moved))
			} else if !fstree.Gone(err) {
				failures = errors.Join(failures, fmt.Errorf("%s, but it stays: %w", what, err))
			}
		}
		return failures
	})
	return notes, err
}

// look calls use with a search of the directory. That also sees where a job has taken the user's permissions away, since git needs fewer.
func (w *Watch) look(use func(*search) error) error {
	root, err := fstree.OpenRoot(w.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return root.AsOwner(func(root *fstree.Root) error {
		s := &search{root: root, dir: w.dir}
		if err := s.walk(); err != nil {
			return err
		}
		return use(s)
	})
}
