package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

// A workspace is a persistent workspace, with the host directory that its changes are applied to.
type workspace struct {
	client *rpc.Client
	origin Origin
	dir    string
	// isSource is set if dir is the directory that was copied. Only then does an apply move the baseline.
	isSource bool
	follows  bool
	read     source
	advance  func([]rpc.FileChange) error // see batch.advance
}

func findWorkspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, o Options) (*workspace, error) {
	info, err := c.WorkspaceInfo(ctx, id)
	if err != nil {
		return nil, err
	}
	if info.From == "" {
		_, err := c.WorkspaceChanges(ctx, id) // The runner's error says that there is no source.
		return nil, err
	}
	w := &workspace{client: c, origin: Origin{Runner: o.Runner, Workspace: id}, dir: cmp.Or(o.Dir, info.From), follows: info.Follows()}
	w.read = func(to io.Writer, sha256 string) error { return c.ReadWorkspaceChange(ctx, to, id, sha256) }
	w.advance = func(changes []rpc.FileChange) error {
		return c.MarkWorkspaceApplied(context.WithoutCancel(ctx), rpc.MarkAppliedParams{ID: id, Changes: changes})
	}
	source, _ := realPath(info.From) // The source may have been deleted.
	dir, err := realPath(w.dir)
	if err == nil {
		w.dir, w.isSource = dir, dir == source
	}
	return w, nil
}

// compare returns the workspace's changes, and the parameters that produced them. The runner cannot see the user's git
// index and ignore rules, so compare asks again, with more paths to ignore, until the answer has no ignored path.
func (w *workspace) compare(ctx context.Context) (*rpc.WorkspaceChanges, rpc.CompareParams, error) {
	params := rpc.CompareParams{ID: w.origin.Workspace}
	known := map[string]bool{}
	for {
		set, err := w.client.CompareWorkspace(ctx, params)
		if err != nil || isGone(w.dir) {
			return set, params, err
		}
		if err := w.addIgnored(known, set); err != nil {
			return nil, params, fmt.Errorf("cannot tell what git ignores in %s: %w", w.dir, err)
		}
		if len(known) == len(params.Ignored) {
			return set, params, nil
		}
		params.Ignored = slices.Sorted(maps.Keys(known))
	}
}

// addIgnored adds to known, for each path in set, its highest ancestor (or the path itself) that git ignores.
func (w *workspace) addIgnored(known map[string]bool, set *rpc.WorkspaceChanges) error {
	host, err := gitrepo.Open(w.dir, gitrepo.CurrentUser())
	if err != nil {
		return err
	}
	changes := slices.Concat(set.Files, set.Directories, deletionsOf(set.Moved))
	for _, path := range set.Lacking {
		changes = append(changes, rpc.FileChange{Path: path})
	}
	repos := repositories{w.dir, map[string]string{}}
	for _, c := range changes {
		path, highest := c.ExactPath(), ""
		if !fstree.ValidPath(path) || repos.topOf(path) == "" {
			continue
		}
		// A rule that matches only directories still covers a directory that a job has replaced with a file.
		for isDir := nodeOf(c.Before).isDir() || nodeOf(c.After).isDir(); path != ""; isDir = true {
			status, err := host.Status(path, isDir)
			if err != nil {
				return err
			}
			if !status.Ignored {
				break
			}
			highest = path
			path, _ = fstree.Split(path)
		}
		if highest != "" {
			known[string([]rune(highest))] = true
		}
	}
	return nil
}

// WorkspaceDiff returns a workspace's unapplied changes as a patch, without the paths that git ignores in its source.
func WorkspaceDiff(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID) (diff *rpc.Diff, _ error) {
	err := compared(ctx, c, id, func(_ *rpc.WorkspaceChanges, params rpc.CompareParams) (err error) {
		diff, err = c.DiffWorkspace(ctx, params)
		return err
	})
	return diff, err
}

// compared calls use with a workspace's changes, and the parameters that produced them.
func compared(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, use func(*rpc.WorkspaceChanges, rpc.CompareParams) error) error {
	w, err := findWorkspace(ctx, c, id, Options{})
	if err != nil {
		return err
	}
	// Wait for any apply, because a new comparison replaces the one that the apply is reading from.
	if !isGone(w.dir) {
		h, err := openHistory(ctx, w.dir)
		if err == nil {
			defer h.close()
		}
	}
	set, params, err := w.compare(ctx)
	if err != nil {
		return err
	}
	return use(set, params)
}

// Workspace applies the changes of a persistent workspace, except those that it holds back. It first finishes an
// interrupted apply of the same workspace. After an apply to the workspace's source, later changes are counted from
// what was applied. Workspace returns both a result and an error if it finished the earlier apply, and then failed.
func Workspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, o Options) (*Result, error) {
	w, err := findWorkspace(ctx, c, id, o)
	if err != nil {
		return nil, err
	}
	s, err := openSession(ctx, w.dir)
	if err != nil {
		return nil, err
	}
	defer s.close()
	j, err := s.interrupted(w.origin)
	if err != nil {
		return nil, err
	}
	var finished *Result
	if j != nil {
		if finished, err = s.execute(ctx, j, w.advance); err != nil {
			return nil, err
		}
	}
	result, err := w.applyRest(ctx, s, finished, o)
	errConclude := s.conclude()
	return cmp.Or(result, finished), cmp.Or(err, errConclude)
}

// finishRewind moves the baseline back for an undo that could not reach the runner.
func (w *workspace) finishRewind(ctx context.Context, s *session) error {
	j, err := load[journal](s.history, undone)
	if err != nil || j == nil || j.Origin.Workspace != w.origin.Workspace || len(j.Baseline) == 0 {
		return err
	}
	return s.rewind(ctx, w.client, j)
}

func incomplete(set *rpc.WorkspaceChanges) error {
	if set.Incomplete == "" {
		return nil
	}
	return &rpc.Error{
		Code: rpc.CodeTooLarge, Message: "nothing was applied, as not all changes can be: " + set.Incomplete,
		Hint: IncompleteWorkspaceHint,
	}
}

// applyRest applies the workspace's remaining changes. finished is the result of the interrupted apply that has just
// been completed, or nil.
func (w *workspace) applyRest(ctx context.Context, s *session, finished *Result, o Options) (*Result, error) {
	if err := w.finishRewind(ctx, s); err != nil {
		return nil, err
	}
	if finished == nil {
		if err := w.catchUp(ctx, false); err != nil {
			return nil, err
		}
	}
	set, _, err := w.compare(ctx)
	if err != nil || finished != nil && (s.executed.Snapshot == set.Snapshot && !o.Force || len(finished.Spared) > 0) {
		return finished, err
	}
	if err := incomplete(set); err != nil {
		return nil, err
	}
	open := openConflicts(set)
	if len(open) > 0 && !o.KeepBoth {
		return nil, &ConflictError{nothingApplied(errors.New("changed here since the copy was taken, and still in conflict in the workspace: " + summary(open)))}
	}
	changes, holds, err := s.readSet(&set.ChangeSet, o.Force)
	if err != nil {
		return nil, err
	}
	b := &batch{origin: w.origin, snapshot: set.Snapshot, read: w.read, keepBoth: o.KeepBoth, result: Result{Conflicts: open, LeftOut: set.LeftOut, LeftOutPaths: set.LeftOutPaths}}
	if b.uncopied, err = s.uncopiedPaths(w.origin.Workspace, set); err != nil {
		return nil, err
	}
	if !o.Force {
		g := guard{tree: s.tree, dir: s.dir, read: b.read, holds: holds, copied: map[string]node{}, followed: map[string]string{}}
		for _, r := range set.Repositories {
			if objectID().MatchString(r.Followed) {
				g.followed[filepath.Join(s.dir, r.WorkTree)] = r.Followed
			}
		}
		for _, earlier := range set.Applied {
			g.copied[earlier.ExactPath()] = nodeOf(earlier.Before)
		}
		if err := g.check(ctx, changes); err != nil {
			return nil, nothingApplied(err)
		}
	}
	b.changes, b.result.Held = holds.partition(changes)
	if w.isSource {
		b.advance = w.advance
	}
	result, err := s.apply(ctx, b)
	if err == nil {
		w.returnCommits(ctx, set.Repositories, result)
	}
	return result, err
}
