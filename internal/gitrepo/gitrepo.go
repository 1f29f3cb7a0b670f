// Package gitrepo tells what git would say of a path: whether it is tracked or ignored.
//
// The package reads a repository's index and ignore rules itself, because git would run whatever programs the
// repository's configuration names. It treats every file as hostile.
package gitrepo

import (
	"fmt"
	"path"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A Status is what git knows of one path. The zero value stands for a path in no repository.
type Status struct {
	// Versioned says that the path lies in the work tree of a repository.
	Versioned bool `json:"versioned,omitzero"`
	// Tracked says that the index has the path or, for a directory, a path beneath it. The paths that a sparse index
	// has folded into one directory entry count as untracked.
	Tracked bool `json:"tracked,omitzero"`
	// Blob is the index's object id for a tracked path. It is empty for a directory and during a conflict.
	Blob ObjectID `json:"blob,omitzero"`
	// EditsHidden says that a tracked file has the flag skip-worktree or assume-unchanged.
	EditsHidden bool `json:"edits_hidden,omitzero"`
	// Ignored says that the path is untracked, and that an ignore rule covers it or a directory above it.
	Ignored bool `json:"ignored,omitzero"`
	// Index is the path of the repository's index, if that lies in the Tree's directory.
	Index string `json:"index,omitzero"`
	// PrivateUmask says that git's own files are private to their owner, so a private mode says nothing about a file.
	PrivateUmask bool `json:"private_umask,omitzero"`
}

// A Tree is a directory that may be a repository, lie inside one or contain some. It reads each of git's files once,
// when an answer first needs the file. It is not safe for concurrent use.
type Tree struct {
	files files
	top   string // the directory's path, as files opens it
	user  User
	dirs  map[string]*directory
	// configsRead has each configuration file that has been looked for.
	configsRead []string
}

// Open returns the Tree of a directory that its own user has written. Like git, the Tree
// looks above the directory for a repository, and follows a .git file to wherever it leads.
func Open(dir string, user User) (*Tree, error) {
	top, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if top, err = filepath.EvalSymlinks(top); err != nil {
		return nil, err
	}
	return &Tree{files: files{root: unix.AT_FDCWD}, top: top, user: user, dirs: map[string]*directory{}}, nil
}

// Confined returns the Tree of an open directory that a job may have written. The Tree opens
// nothing outside that directory, whose descriptor must stay open while the Tree is in use.
func Confined(dirFD int) *Tree {
	return &Tree{files: files{root: dirFD}, top: "/", dirs: map[string]*directory{}}
}

// Status returns the status of a clean path relative to the Tree's directory, according to the innermost repository.
// The path need not exist. An error means that one of git's files is damaged or too large.
func (t *Tree) Status(name string, isDir bool) (Status, error) {
	if !filepath.IsLocal(name) || name == "." || name != path.Clean(name) {
		return Status{}, fmt.Errorf("%.100q is not a path in the directory", name)
	}
	full := path.Join(t.top, name)
	dir := t.directory(path.Dir(full))
	if dir.repo == nil {
		return Status{}, nil
	}
	status := Status{Versioned: true, Index: t.relative(dir.repo.gitDir + "/index"), PrivateUmask: dir.repo.private}
	for repo := dir.repo; repo != nil; repo = repo.outer {
		index, err := repo.index()
		if err != nil {
			return status, err
		}
		if status.Blob, status.EditsHidden, status.Tracked = index.find(beneath(full, repo.workTree), isDir); status.Tracked {
			return status, nil
		}
	}
	var err error
	status.Ignored, err = dir.ignores(full, isDir)
	return status, err
}

// relative returns a file's path within the Tree's directory, or "" if it lies elsewhere.
func (t *Tree) relative(file string) string {
	if rest := beneath(file, t.top); rest != file {
		return rest
	}
	return ""
}

// beneath returns file's path from dir, or file itself if that does not lie in dir.
func beneath(file, dir string) string {
	return strings.TrimPrefix(file, strings.TrimSuffix(dir, "/")+"/")
}

// A directory caches the repository and ignore rules of one ancestor of a path that Status was asked about.
type directory struct {
	path   string
	parent *directory
	repo   *repository // the innermost repository that contains the directory, or nil
	rules  func() ([]rule, error)
	// ignored says whether a rule covers the directory or one of its ancestors.
	ignored func() (bool, error)
}

func (t *Tree) directory(dirPath string) *directory {
	if known := t.dirs[dirPath]; known != nil {
		return known
	}
	dir := &directory{path: dirPath}
	if dirPath != "/" {
		dir.parent = t.directory(path.Dir(dirPath))
		dir.repo = dir.parent.repo
	}
	if repo := t.repositoryAt(dirPath); repo != nil {
		repo.outer, dir.repo = dir.repo, repo
	}
	dir.rules = sync.OnceValues(func() ([]rule, error) { return t.files.rules(path.Join(dirPath, ".gitignore"), unix.O_NOFOLLOW) })
	dir.ignored = sync.OnceValues(func() (bool, error) {
		// Ignore the rules of any repository outside the one that the Tree's directory belongs to.
		if dir.parent == nil || dir.parent.repo == nil || dir.repo.workTree == dirPath && len(dirPath) <= len(t.top) {
			return false, nil
		}
		return dir.parent.ignores(dirPath, true)
	})
	t.dirs[dirPath] = dir
	return dir
}

// ignores reports whether the rules cover a path that lies directly in the directory.
func (d *directory) ignores(full string, isDir bool) (bool, error) {
	if ignored, err := d.ignored(); ignored || err != nil {
		return ignored, err
	}
	shared, err := d.repo.settings()
	if err != nil {
		return false, err
	}
	for dir := d; dir != nil && dir.repo == d.repo; dir = dir.parent {
		rules, err := dir.rules()
		if err != nil {
			return false, err
		}
		if found := lastMatch(rules, beneath(full, dir.path), isDir, shared.ignoreCase); found != nil {
			return !found.negated, nil
		}
	}
	found := lastMatch(shared.rules, beneath(full, d.repo.workTree), isDir, shared.ignoreCase)
	return found != nil && !found.negated, nil
}
