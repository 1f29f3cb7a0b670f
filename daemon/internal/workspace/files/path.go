// Package files lists, reads, writes, removes and searches the files of a
// persistent workspace, while a hostile job may be changing them.
//
// Each operation first resolves the caller's path to one without symlinks, and
// judges that. It then opens it with the kernel refusing every symlink, so one
// that has been swapped in meanwhile is an error and leads nowhere.
package files

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// mountName is the directory in a job's / that is the workspace.
	mountName = "workspace"
	maxLinks  = 40 // as in Linux
)

// hidden reports whether an entry of that name is kept from callers, with all that is in it.
func hidden(name string) bool {
	return fstree.IsSecret(name) || name == ".gitconfig" || strings.HasPrefix(name, ".task_env_")
}

// clean judges a caller's path by its text alone, and returns it as the file system spells it.
func clean(given string) (string, error) {
	const hint = "give a path from the workspace's top, such as src/main.py"
	names := strings.Split(given, "/")
	switch {
	case strings.ContainsRune(given, 0):
		return "", denied(given, hint, "has a NUL")
	case path.IsAbs(given):
		return "", denied(given, hint, "is absolute")
	case slices.Contains(names, ".."):
		return "", denied(given, hint, `has ".."`)
	case slices.ContainsFunc(names, hidden):
		return "", denied(given, hiddenHint, "is hidden")
	}
	cleaned := path.Clean(rpc.UnescapePath(given))
	if cleaned == "." {
		return "", nil
	}
	if !fstree.ValidPath(cleaned) {
		return "", explain(given, unix.ENAMETOOLONG)
	}
	return cleaned, nil
}

// locate judges a caller's path, and follows its symlinks. The place need not exist.
func locate(root *fstree.Root, given string) (browse.Place, error) {
	asked, err := clean(given)
	if err != nil {
		return browse.Place{}, err
	}
	actual, err := resolve(root, asked)
	return browse.Place{Root: root, Path: actual, Shown: asked, Hidden: hidden}, explain(given, err)
}

// resolve follows symlinks as a job would, who sees the directory at /workspace.
func resolve(root *fstree.Root, asked string) (string, error) {
	r := resolver{root: root, left: strings.Split(asked, "/")}
	for len(r.left) > 0 {
		name := r.left[0]
		r.left = r.left[1:]
		if err := r.step(name); err != nil {
			return "", err
		}
	}
	if r.above {
		return "", errLeadsOut
	}
	return r.at, nil
}

type resolver struct {
	root    *fstree.Root
	at      string
	left    []string
	above   bool // at the job's /
	missing bool // at does not exist
	links   int
}

func (r *resolver) step(name string) error {
	switch {
	case name == "" || name == ".":
	case name == ".." && r.missing:
		return unix.ENOENT
	case name == "..":
		r.above = r.at == ""
		r.at, _ = fstree.Split(r.at)
	case r.above && name != mountName:
		return errLeadsOut
	case r.above:
		r.above = false
	case hidden(name):
		return errLeadsToHidden
	default:
		return r.enter(fstree.Join(r.at, name))
	}
	return nil
}

func (r *resolver) enter(next string) error {
	if !fstree.ValidPath(next) {
		return unix.ENAMETOOLONG
	}
	entry, err := r.root.Stat(next)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		r.at, r.missing = next, true
	case errors.Is(err, unix.EINVAL): // The entry was a symlink until its target was asked for.
		return unix.ELOOP
	case err != nil:
		return err
	case entry.Kind == fstree.Symlink:
		r.links++
		if r.links > maxLinks {
			return errLoop
		}
		if path.IsAbs(entry.Target) {
			r.at, r.above = "", true
		}
		r.left = append(strings.Split(entry.Target, "/"), r.left...)
	case entry.Kind != fstree.Dir && len(r.left) > 0:
		return unix.ENOTDIR
	default:
		r.at = next
	}
	return nil
}

// stat describes a resolved path, which can be a symlink only if it has just become one.
func stat(root *fstree.Root, actual string) (st unix.Stat_t, err error) {
	fd, err := root.OpenAt(actual, unix.O_PATH, 0)
	if err != nil {
		return st, err
	}
	defer unix.Close(fd)
	err = sys.Fstat(fd, &st)
	return st, err
}

func openDirectory(root *fstree.Root, actual string) (*os.File, error) {
	fd, err := root.OpenAt(actual, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), actual), nil
}

// regular returns why st is not a regular file, if it is not.
func regular(st *unix.Stat_t) error {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return nil
	case unix.S_IFDIR:
		return unix.EISDIR
	}
	return errSpecial
}
