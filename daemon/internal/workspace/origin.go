package workspace

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// Hidden are the globs of what no method shows, beside the secret paths.
var Hidden = []string{"**/.gitconfig", "**/.task_env_*"}

// ChangesDir returns the directory that has the new contents of the latest comparison.
func (w *Workspace) ChangesDir() store.ChangesDir { return w.dir.ChangesDir() }

// copyFrom fills a new workspace from its source directory. The content store must be held until Create has returned.
func (w *Workspace) copyFrom(ctx context.Context, source fstree.Source) error {
	all, err := w.snapshotSource(ctx, source, store.OriginHost)
	if err == nil {
		err = w.Fill(ctx, all)
	}
	if err == nil {
		_, err = w.snapshotFiles(ctx)
	}
	if err != nil {
		return err
	}
	w.Withheld = all.Withheld[:min(len(all.Withheld), fstree.MaxExcluded)]
	if err := writeRecord(w.dir, &w.Record); err != nil {
		return err
	}
	return w.adoptSeen()
}

// snapshotSource records what the workspace may have of its source directory.
func (w *Workspace) snapshotSource(ctx context.Context, source fstree.Source, as store.Origin) (*snapshot.Snapshot, error) {
	return w.take(ctx, as, snapshot.Options{Source: source, SourceName: filepath.Base(w.Source), Filter: w.Copied.filter(), CacheKey: w.Source, MaxBytes: w.quota()})
}

// take records one of the origin's snapshots.
func (w *Workspace) take(ctx context.Context, as store.Origin, o snapshot.Options) (*snapshot.Snapshot, error) {
	o.Dir = w.dir.Origin(as)
	s, err := snapshot.Take(ctx, o)
	if _, large := errors.AsType[*snapshot.TooLargeError](err); large {
		return nil, w.OverQuota("the files are too large")
	}
	return s, err
}

// snapshotFiles records the workspace's files for a comparison. It takes more than can be applied
// to the source directory, so that no file passes for deleted by being left out.
func (w *Workspace) snapshotFiles(ctx context.Context) (*snapshot.Snapshot, error) {
	all := fstree.Filter{KeepDerived: true, AllowSecrets: []string{"**"}, Exclude: []string{"**/.git", "**/.hg", "**/.svn"}}
	secrets, err := w.Secrets()
	if err != nil {
		return nil, err
	}
	seen, err := w.take(ctx, store.OriginSeen, snapshot.Options{Source: w.Top, Filter: all, Secrets: secrets, CacheKey: "changes of " + string(w.ID), MaxBytes: w.quota() + slack})
	if err != nil {
		return nil, err
	}
	return seen.WithUnkept(w.Top), nil
}

// adoptSeen makes the latest comparison's snapshot the base, once that is on the disk.
func (w *Workspace) adoptSeen() error {
	if err := atomicfs.SyncFS(string(w.dir)); err != nil {
		return err
	}
	return snapshot.CopyName(w.dir.Origin(store.OriginSeen), w.dir.Origin(store.OriginBase))
}

// holdOrigin lets one process at a time compare the workspace with its source directory.
func (w *Workspace) holdOrigin(ctx context.Context) (release func(), _ error) {
	if w.Source == "" {
		return nil, fault.New(rpc.CodeNotFound, "use git, or give workspace.create a directory as from", "the workspace %s was not copied from a directory", w.ID)
	}
	return hold(ctx, w.dir.Origins(), 0)
}

// loadOrigin returns one of the origin's snapshots, or fallback if that has not been made yet.
func (w *Workspace) loadOrigin(name store.Origin, fallback *snapshot.Snapshot) (*snapshot.Snapshot, error) {
	s, err := snapshot.Load(w.dir.Origin(name))
	if fallback != nil && errors.Is(err, fs.ErrNotExist) {
		return fallback, nil
	}
	return s, err
}

// compare compares the workspace with its source directory, but for the ignored paths, and returns what use makes of that.
func compare[R any](ctx context.Context, w *Workspace, ignored []string, use func(set *rpc.WorkspaceChanges, before *snapshot.Snapshot) (R, error)) (none R, _ error) {
	release, err := w.holdOrigin(ctx)
	if err != nil {
		return none, err
	}
	defer release()
	if err := w.Whole(); err != nil {
		return none, err
	}
	before, err := w.loadOrigin(store.OriginBase, nil)
	if err != nil {
		return none, err
	}
	first, err := w.loadOrigin(store.OriginFirst, before)
	if err != nil {
		return none, err
	}
	now, err := w.snapshotFiles(ctx)
	if err != nil {
		return none, err
	}
	before.Withheld = w.Withheld // The directory has those, and no apply may replace them.
	set, err := changes.Between(before, now, w.Top, w.leavesOut(ignored), w.ChangesDir())
	if err != nil {
		return none, err
	}
	set.Source, set.Applied = w.Source, changes.Applied(&set.ChangeSet, first, before)
	if err := w.describeFollowing(set, before); err != nil {
		return none, err
	}
	return use(set, before)
}

// leavesOut selects the hidden paths, the given ones, and the new ones that the workspace's own repositories ignore.
// A job can rewrite those repositories, so they have no say over a path that the source directory has.
func (w *Workspace) leavesOut(ignored []string) func(fstree.Change) bool {
	given := make(map[string]bool, len(ignored))
	for _, path := range ignored {
		given[path] = true
	}
	repositories := gitrepo.Confined(w.Top.FD())
	return func(c fstree.Change) bool {
		e := c.Entry()
		for path := string([]rune(e.Path)); path != ""; path, _ = fstree.Split(path) {
			if given[path] {
				return true
			}
		}
		if fstree.Globs(Hidden).Match(e.Path) {
			return true
		}
		if c.Before != nil {
			return false
		}
		status, _ := repositories.Status(e.Path, e.Kind == fstree.Dir) // a damaged repository ignores nothing
		return status.Ignored
	}
}

// OpenOld returns a content that a path of the latest changes had before them, or when it was copied. It returns nil if there is none.
func (w *Workspace) OpenOld(hash fstree.Hash) (io.ReadCloser, error) {
	set, err := changes.Load(w.ChangesDir(), &rpc.RunJobResult{})
	if err != nil {
		return nil, err
	}
	for _, name := range []store.Origin{store.OriginBase, store.OriginFirst} {
		s, err := w.loadOrigin(name, &snapshot.Snapshot{})
		if err != nil {
			return nil, err
		}
		content, err := changes.OpenOld(set, s, hash)
		if content != nil || err != nil {
			return content, err
		}
	}
	return nil, nil //nolint:nilnil // the caller has its own error for a missing content
}

// MarkApplied moves the base by the given changes or, without any, to the latest comparison if that has the given hash.
func (w *Workspace) MarkApplied(ctx context.Context, p *rpc.MarkAppliedParams) error {
	release, err := w.holdOrigin(ctx)
	if err != nil {
		return err
	}
	defer release()
	releaseStore, err := snapshot.Hold(w.dir.Content()) // a sweep might miss content on its way from one snapshot to another
	if err != nil {
		return err
	}
	defer releaseStore()
	b := changes.Baseline{Undoing: p.Undo}
	if b.Seen, err = w.loadOrigin(store.OriginSeen, nil); err != nil {
		return err
	}
	if len(p.Changes) == 0 && b.Seen.Hash() != p.Snapshot {
		return fault.New(rpc.CodeConflict, "apply its changes again", "the workspace %s has changed, and been compared again, since that snapshot", w.ID)
	}
	if _, err := w.loadOrigin(store.OriginFirst, nil); errors.Is(err, fs.ErrNotExist) {
		if err := snapshot.CopyName(w.dir.Origin(store.OriginBase), w.dir.Origin(store.OriginFirst)); err != nil {
			return err
		}
	}
	if len(p.Changes) == 0 {
		return w.adoptSeen()
	}
	if b.Current, err = w.loadOrigin(store.OriginBase, nil); err != nil {
		return err
	}
	if b.Replaced, err = w.loadOrigin(store.OriginReplaced, &snapshot.Snapshot{}); err != nil {
		return err
	}
	current, replaced := b.Move(p.Changes)
	if err := snapshot.Compose(w.dir.Origin(store.OriginReplaced), replaced); err != nil {
		return err
	}
	return snapshot.Compose(w.dir.Origin(store.OriginBase), current)
}
