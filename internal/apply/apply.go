// Package apply writes a job's changes into a folder: all of them, or none.
//
// It runs in the caller's process, with the caller's rights. The list comes in
// the end from the job, so it is checked again here, and no symlink is followed.
package apply

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Fetch copies the new content with that hash to w.
type Fetch func(w io.Writer, sha256 string) error

// Changes applies changes to dir, and returns those that were not there already.
func Changes(dir string, changes []rpc.FileChange, fetch Fetch) ([]rpc.Change, error) {
	root, err := fstree.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	due, err := check(root, changes)
	if err != nil || len(due) == 0 {
		return nil, err
	}
	t, err := begin(root, dir)
	if err != nil {
		return nil, err
	}
	if err := t.finish(t.run(due, fetch)); err != nil {
		return nil, err
	}
	applied := make([]rpc.Change, len(due))
	for i, change := range due {
		applied[i] = rpc.Change{Path: change.Path, Kind: rpc.Modified}
		if change.Before == nil {
			applied[i].Kind = rpc.Added
		} else if change.After == nil {
			applied[i].Kind = rpc.Deleted
		}
	}
	return applied, nil
}

// check returns the changes that are still to be made, or refuses them all.
func check(root *fstree.Root, changes []rpc.FileChange) (due []rpc.FileChange, err error) {
	var conflicts []string
	for _, change := range changes {
		path := change.ExactPath()
		if !fstree.ValidPath(path) || fstree.IsVCS(path) {
			return nil, fmt.Errorf("nothing was applied: %q is outside the folder, or is version control data", path)
		}
		now, err := stateAt(root, path)
		switch {
		case err != nil:
			return nil, fmt.Errorf("nothing was applied: %w", err)
		case same(now, change.After):
		case same(now, change.Before):
			due = append(due, change)
		default:
			conflicts = append(conflicts, fmt.Sprintf("%q", path))
		}
	}
	if len(conflicts) > 0 {
		return nil, conflict(conflicts)
	}
	return due, nil
}

func conflict(paths []string) error {
	const shown = 5
	if len(paths) > shown {
		paths = append(slices.Clip(paths[:shown]), fmt.Sprintf("%d more", len(paths)-shown))
	}
	return &rpc.Error{
		Code: rpc.CodeConflict, Message: "nothing was applied: changed here since the copy was taken: " + strings.Join(paths, ", "),
		Hint: "run the job again, or merge its patch: agent-runner diff JOB_ID | git apply --3way --directory=\"$(git rev-parse --show-prefix)\"",
	}
}

func same(a, b *rpc.FileState) bool {
	return a == b || a != nil && b != nil && a.Kind == b.Kind && a.SHA256 == b.SHA256
}

// stateAt returns nil where there is no file or symlink. What else is in the
// way, a folder or a symlink above the path, shows when the change is made.
func stateAt(root *fstree.Root, path string) (*rpc.FileState, error) {
	e, err := root.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ELOOP), err == nil && e.Kind == fstree.Dir:
		return nil, nil //nolint:nilnil // nil is the state of nothing
	case err != nil:
		return nil, err
	case e.Kind == fstree.Special, e.Kind == fstree.FIFO:
		return &rpc.FileState{}, nil
	case e.Kind == fstree.Symlink:
		return &rpc.FileState{Kind: rpc.KindSymlink, SizeBytes: int64(len(e.Target)), SHA256: fstree.Hash(sha256.Sum256([]byte(e.Target))).String()}, nil
	}
	hash, err := root.HashFile(path)
	state := &rpc.FileState{Kind: rpc.KindFile, SizeBytes: e.Size, SHA256: hash.String()}
	if e.Exec() {
		state.Kind = rpc.KindExecutable
	}
	return state, err
}
