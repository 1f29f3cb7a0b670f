package workspace

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/follow"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A syncState is what a workspace remembers of taking in its directory.
type syncState struct {
	// Settled identifies the origin's snapshots as they were when nothing was left to take in.
	Settled string `json:"settled,omitzero"`
	follow.Memory
}

func loadSyncState(path string) (*syncState, error) {
	state, err := store.ReadJSON[syncState](path)
	if errors.Is(err, fs.ErrNotExist) {
		return &syncState{}, nil
	}
	return state, err
}

// Sync takes into a workspace what has changed in its directory, which it reads with the caller's rights.
func (s *Service) Sync(ctx context.Context, caller auth.Caller, p *rpc.SyncParams) (*rpc.SyncResult, error) {
	return changing(ctx, s, caller, p.ID, func(w *Workspace) (*rpc.SyncResult, error) {
		release, err := w.holdOrigin(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		if w.Copied == nil {
			return nil, fault.New(rpc.CodeConflict, "apply its work, and make a new one", "the workspace %s has no record of which files it was to copy", w.ID)
		}
		if err := w.Whole(); err != nil {
			return nil, err
		}
		releaseStore, err := snapshot.Hold(w.dir.Content()) // A sweep might miss content on its way from one snapshot to another.
		if err != nil {
			return nil, err
		}
		defer releaseStore()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		source, err := s.OpenProject(ctx, caller, w.Source)
		var incoming *snapshot.Snapshot
		if err == nil {
			defer source.Close()
			incoming, err = w.snapshotSource(ctx, source, store.OriginIncoming)
		}
		if err != nil {
			return nil, auth.ExplainRead(err, "check the directory, and that you can read all in it")
		}
		s.Janitor.Grew(incoming.Added)
		in := intake{Workspace: w, source: source, resolved: p.Resolved}
		if err := in.run(ctx, incoming); err != nil {
			return nil, w.Explain(err, "the directory's changes do not fit")
		}
		in.result.Withheld = incoming.Withheld[:min(len(incoming.Withheld), fstree.MaxExcluded)]
		if !slices.Equal(in.result.Withheld, w.Withheld) {
			err = s.Manager.changeRecord(ctx, caller.Name, w.dir, func(r *Record) { r.Withheld = in.result.Withheld })
		}
		return &in.result, err
	})
}

// An intake is one call of Sync.
//
// From a merge's first change until the base has moved, the user's changes would pass for the sandbox's work.
// So for that time the directory's state is kept as OriginPending. No apply goes ahead while it is there,
// and the next intake finishes that merge first.
type intake struct {
	*Workspace
	source   fstree.Source
	resolved bool
	state    *syncState
	result   rpc.SyncResult
}

func (w *Workspace) isHalfMerged() bool {
	return !missing(w.dir.Origin(store.OriginPending).Manifest())
}

const halfMerged = "a part of the directory's changes has been taken in, and workspace.sync must finish that"

// originsDigest identifies the snapshots that a merge goes by.
func (w *Workspace) originsDigest() string {
	digest := sha256.New()
	for _, name := range []store.Origin{store.OriginBase, store.OriginHost, store.OriginIncoming} {
		manifest, _ := os.ReadFile(w.dir.Origin(name).Manifest()) // The merge meets the error itself.
		digest.Write(manifest)
	}
	return fmt.Sprintf("%x", digest.Sum(nil))
}

func (in *intake) run(ctx context.Context, incoming *snapshot.Snapshot) (err error) {
	if in.state, err = loadSyncState(in.dir.SyncState("")); err != nil {
		return err
	}
	known := len(in.state.Conflicts)
	in.state.Conflicts = in.state.Conflicts.Unresolved(in.Top)
	isSettled := in.state.Settled == in.originsDigest() && !in.isHalfMerged()
	if !isSettled {
		if err := in.mergeAll(ctx, incoming); err != nil {
			return err
		}
		in.state.Settled, in.state.Conflicts = in.originsDigest(), in.state.Conflicts.Unresolved(in.Top)
	}
	if !isSettled || len(in.state.Conflicts) < known {
		if err := in.save(); err != nil {
			return err
		}
	}
	if len(in.state.Conflicts) == 0 {
		return nil
	}
	base, err := in.loadOrigin(store.OriginBase, nil)
	if err == nil {
		in.result.Conflicts = in.state.Conflicts.NotApplied(in.Top, base).Describe()
	}
	return err
}

func (in *intake) save() error {
	return store.WriteJSON(in.dir.SyncState(""), in.state, atomicfs.Synced)
}

func (in *intake) mergeAll(ctx context.Context, incoming *snapshot.Snapshot) error {
	release, err := hold(ctx, in.dir.WriteLock(), atomicfs.OrCreate)
	if err != nil {
		return err
	}
	defer release()
	if in.isHalfMerged() {
		pending, err := in.loadOrigin(store.OriginPending, nil)
		if err == nil {
			pending.Absent = slices.Concat(pending.Excluded, pending.Withheld)
			err = in.merge(pending)
		}
		if err != nil {
			return err
		}
	}
	return in.merge(incoming)
}

// merge changes the workspace's files, and once those are on the disk, the snapshots.
func (in *intake) merge(incoming *snapshot.Snapshot) error {
	base, errBase := in.loadOrigin(store.OriginBase, nil)
	host, errHost := in.loadOrigin(store.OriginHost, nil)
	usage, errUsage := in.Usage()
	if err := errors.Join(errBase, errHost, errUsage); err != nil {
		return err
	}
	m := &follow.Merge{
		Home: in.Home, Room: usage.Room, Base: base, Host: host, Incoming: incoming, Filter: in.Copied.filter(),
		GitStatus: in.source.GitStatus, Memory: &in.state.Memory, Record: in.save, Resolved: in.resolved,
	}
	pending := in.dir.Origin(store.OriginPending)
	if !in.isHalfMerged() {
		if len(incoming.Entries) == 0 && len(base.Entries) > 0 { // So is the place of a disk that is not mounted.
			return fault.New(rpc.CodeNotFound, "", "%s is empty", in.Source)
		}
		if m.Growth() > max(usage.Room, 0) {
			return fstree.ErrTooLarge
		}
		if err := errors.Join(atomicfs.SyncFS(string(in.dir)), snapshot.CopyName(in.dir.Origin(store.OriginIncoming), pending)); err != nil {
			return err
		}
	}
	err := in.Top.AsOwner(func(top *fstree.Root) error {
		m.Top = top
		return m.Run()
	})
	if err != nil {
		return errors.Join(err, in.save())
	}
	in.result.Changed, in.result.Notes = append(in.result.Changed, m.Changed...), append(in.result.Notes, m.Notes...)
	if err := errors.Join(in.save(), sys.Syncfs(in.Root.FD())); err != nil {
		return err
	}
	if err := in.moveBase(base, m.Taken); err != nil {
		return err
	}
	if err := snapshot.CopyName(pending, in.dir.Origin(store.OriginHost)); err != nil {
		return err
	}
	return atomicfs.Remove(pending.Manifest())
}

// moveBase gives paths new entries, or with nil none, in the base and in what counts as having been copied.
func (w *Workspace) moveBase(base *snapshot.Snapshot, entries map[string]*fstree.Entry) error {
	if len(entries) == 0 {
		return nil
	}
	if err := w.noteTaken(entries); err != nil {
		return err
	}
	first, err := w.loadOrigin(store.OriginFirst, nil)
	if err == nil {
		err = snapshot.Compose(w.dir.Origin(store.OriginFirst), changes.Replaced(first, entries))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return snapshot.Compose(w.dir.Origin(store.OriginBase), changes.Replaced(base, entries))
}

// describeFollowing adds to a comparison the conflicts that are open, and what an apply must know of the repositories.
func (w *Workspace) describeFollowing(set *rpc.WorkspaceChanges, base *snapshot.Snapshot) error {
	state, err := loadSyncState(w.dir.SyncState(""))
	if err != nil {
		return err
	}
	if w.isHalfMerged() {
		set.Incomplete = halfMerged
	}
	set.Conflicts = state.Conflicts.Unresolved(w.Top).NotApplied(w.Top, base).Describe()
	host, err := w.loadOrigin(store.OriginHost, nil)
	if errors.Is(err, fs.ErrNotExist) { // A workspace of format 1 does not know what the user's repository had.
		if _, err := w.Top.Stat(".git/HEAD"); err == nil {
			set.Repositories = []rpc.Repository{{HasCommits: true}}
		}
		return nil
	}
	if err != nil {
		return err
	}
	return w.Top.AsOwner(func(top *fstree.Root) (err error) {
		set.Repositories, err = state.Repositories(top, host)
		return err
	})
}
