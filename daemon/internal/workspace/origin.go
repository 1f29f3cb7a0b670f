package workspace

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/durable"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

// A workspace that was copied from a folder has two snapshots in originName: what
// that folder is known to have, and what the latest comparison saw.
const (
	originName         = "origin"
	baseName, seenName = "base", "seen"
)

// Hidden are the globs of what no method shows, beside the secret paths.
var Hidden = []string{"**/.gitconfig", "**/.task_env_*"}

func (w *Workspace) origin(name string) string { return filepath.Join(w.dir, originName, name) }

// ChangesDir holds the new contents of the latest Changes.
func (w *Workspace) ChangesDir() string { return w.origin(changes.Folder) }

// CopyFrom fills a new workspace with what a filter selects of a directory. The content store must be held until Create has returned.
func (w *Workspace) CopyFrom(ctx context.Context, path string, source fstree.Source, filter fstree.Filter) error {
	all, err := w.take(ctx, seenName, snapshot.Options{Source: source, Filter: filter, CacheKey: path, MaxBytes: w.quota()})
	if err == nil {
		err = w.Explain(fill(ctx, fstree.Writer{Root: w.Top, Room: fstree.Unbounded}, all.Entries, all.ReadEach), "the folder does not fit")
	}
	if err == nil {
		_, err = w.look(ctx)
	}
	if err != nil {
		return err
	}
	w.Source, w.Withheld = path, all.Withheld[:min(len(all.Withheld), fstree.MaxExcluded)]
	if err := sys.Syncfs(w.Root.FD()); err != nil {
		return err
	}
	if err := writeRecord(w.dir, &w.Record); err != nil {
		return err
	}
	return w.adoptSeen()
}

func (w *Workspace) take(ctx context.Context, name string, o snapshot.Options) (*snapshot.Snapshot, error) {
	o.RunDir, o.RunsDir = w.origin(name), w.runsDir
	s, err := snapshot.Take(ctx, o)
	if _, large := errors.AsType[*snapshot.TooLargeError](err); large {
		return nil, w.OverQuota("the files are too large")
	}
	return s, err
}

// look records more than can be brought back, so that no file passes for deleted by being left out.
func (w *Workspace) look(ctx context.Context) (*snapshot.Snapshot, error) {
	all := fstree.Filter{KeepDerived: true, AllowSecrets: []string{"**"}, Exclude: []string{"**/.git", "**/.hg", "**/.svn"}}
	return w.take(ctx, seenName, snapshot.Options{Source: w.Top, Filter: all, CacheKey: "changes of " + string(w.ID), MaxBytes: w.quota() + slack})
}

func (w *Workspace) adoptSeen() error {
	var all durable.Set
	all.AddAll()
	if err := all.Sync(w.dir); err != nil {
		return err
	}
	return snapshot.CopyName(w.origin(seenName), w.origin(baseName))
}

// holdOrigin has one process at a time compare.
func (w *Workspace) holdOrigin(ctx context.Context) (release func(), _ error) {
	if w.Source == "" {
		return nil, fault.New(rpc.CodeNotFound, "use git, or give workspace.create a folder as from", "the workspace %s was not copied from a folder", w.ID)
	}
	return holdDirectory(ctx, w.origin(""))
}

// Changes compares the workspace with its folder, and returns what use makes of that.
func Changes[R any](ctx context.Context, w *Workspace, use func(set *rpc.WorkspaceChanges, before *snapshot.Snapshot) (R, error)) (none R, _ error) {
	release, err := w.holdOrigin(ctx)
	if err != nil {
		return none, err
	}
	defer release()
	if err := w.Whole(); err != nil {
		return none, err
	}
	before, err := snapshot.LoadCheckpoint(w.runsDir, w.origin(baseName))
	if err != nil {
		return none, err
	}
	now, err := w.look(ctx)
	if err != nil {
		return none, err
	}
	set, err := changes.Between(before, now, Hidden, w.ChangesDir())
	if err != nil {
		return none, err
	}
	set.Source = w.Source
	return use(&rpc.WorkspaceChanges{ChangeSet: *set, Snapshot: now.Hash()}, before)
}

// MarkApplied has later Changes start from the latest, if that has this hash.
func (w *Workspace) MarkApplied(ctx context.Context, hash string) error {
	release, err := w.holdOrigin(ctx)
	if err != nil {
		return err
	}
	defer release()
	seen, err := snapshot.LoadCheckpoint(w.runsDir, w.origin(seenName))
	if err != nil {
		return err
	}
	if seen.Hash() != hash {
		return fault.New(rpc.CodeConflict, "apply its changes again", "the workspace %s has changed, and been compared again, since that snapshot", w.ID)
	}
	return w.adoptSeen()
}
