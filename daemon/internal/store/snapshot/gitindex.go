package snapshot

import (
	"io"
	"io/fs"
	"path"
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// markAbsent sets skip-worktree, in each index that the snapshot has, for the tracked files that have been
// withheld, stripped or excluded. Otherwise `git commit -a` would record that as the job's work.
func (in *inspector) markAbsent(s *Snapshot) error {
	mayBeTracked := func(path string) bool {
		file := in.suspects[path]
		return !fstree.IsVCS(path) && (file.stripped || file.git != nil && file.git.Tracked)
	}
	unread := slices.DeleteFunc(slices.Clone(s.Absent), func(path string) bool { return in.suspects[path] != nil })
	if !in.filter.KeepDerived || len(in.filter.Include)+len(in.filter.Exclude)+len(unread) == 0 && !slices.ContainsFunc(s.Withheld, mayBeTracked) {
		return nil
	}
	var gitPaths []string
	for i := range s.Entries {
		if _, name := fstree.Split(s.Entries[i].Path); name == ".git" {
			gitPaths = append(gitPaths, s.Entries[i].Path)
		}
	}
	statuses, err := in.source.GitStatus(gitPaths)
	if err != nil {
		return err
	}
	for i, status := range statuses {
		workTree, _ := fstree.Split(gitPaths[i])
		absent := func(name string) bool {
			path := fstree.Join(workTree, name)
			return in.lacks(s, path) || slices.ContainsFunc(unread, func(dir string) bool { return fstree.Beneath(path, dir) })
		}
		if err := s.skipWorktree(status.Index, absent); err != nil {
			return err
		}
	}
	return nil
}

// lacks reports whether a path differs from the source's through the copy's doing. What the user has deleted does not.
func (in *inspector) lacks(s *Snapshot, path string) bool {
	if file := in.suspects[path]; file != nil && (file.withheld || file.stripped) {
		return true
	}
	return !in.filter.Selects(path) && s.Find(path) == nil
}

// skipWorktree replaces an index, if the snapshot has it and that changes it.
func (s *Snapshot) skipWorktree(indexPath string, absent func(name string) bool) error {
	content, err := s.readIndex(indexPath)
	if err != nil {
		return nil //nolint:nilerr // Git has no use for it either.
	}
	index, err := gitrepo.ParseIndex(content, func(name string) (string, error) { return s.readIndex(path.Join(path.Dir(indexPath), name)) })
	if err != nil || !index.SkipWorktree(absent) {
		return nil //nolint:nilerr // A damaged index comes as it is, so that git can say so.
	}
	e := s.Find(indexPath)
	e.Stamp = fstree.Stamp{} // What is stored is not the file that the stamp stands for.
	return s.files.putBytes(e, index.Encode())
}

func (s *Snapshot) readIndex(path string) (string, error) {
	e := s.Find(path)
	if e == nil || !e.HasContent() || e.Size > gitrepo.MaxIndex {
		return "", fs.ErrNotExist
	}
	content, err := s.Open(e)
	if err != nil {
		return "", err
	}
	defer content.Close()
	data, err := io.ReadAll(content)
	return string(data), err
}
