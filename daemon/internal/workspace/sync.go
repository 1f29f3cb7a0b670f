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
	Settled   string           `json:"settled,omitzero"`
	Conflicts follow.Conflicts `json:"conflicts,omitzero"`
}

func (w *Workspace) loadSyncState() (*syncState, error) {
	state, err := store.ReadJSON[syncState](w.dir.SyncState())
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
		result, err := w.takeIn(ctx, &follow.Merge{Incoming: incoming, GitStatus: source.GitStatus, Resolved: p.Resolved})
		if err != nil {
			return nil, w.Explain(err, "the directory's changes do not fit")
		}
		result.Withheld = incoming.Withheld[:min(len(incoming.Withheld), fstree.MaxExcluded)]
		if !slices.Equal(result.Withheld, w.Withheld) {
			err = s.Manager.changeRecord(ctx, caller.Name, w.dir, func(r *Record) { r.Withheld = result.Withheld })
		}
		return result, err
	})
}

// originsDigest identifies the snapshots that a merge goes by.
func (w *Workspace) originsDigest() string {
	digest := sha256.New()
	for _, name := range []store.Origin{store.OriginBase, store.OriginHost, store.OriginIncoming} {
		manifest, _ := os.ReadFile(w.dir.Origin(name).Manifest()) // The merge meets the error itself.
		digest.Write(manifest)
	}
	return fmt.Sprintf("%x", digest.Sum(nil))
}

// takeIn completes a Merge that has the directory's side, and runs it.
func (w *Workspace) takeIn(ctx context.Context, m *follow.Merge) (*rpc.SyncResult, error) {
	state, err := w.loadSyncState()
	if err != nil || state.Settled == w.originsDigest() && len(state.Conflicts) == 0 {
		return &rpc.SyncResult{}, err
	}
	var errBase, errHost error
	m.Base, errBase = w.loadOrigin(store.OriginBase, nil)
	m.Host, errHost = w.loadOrigin(store.OriginHost, nil)
	if err := errors.Join(errBase, errHost); err != nil {
		return nil, err
	}
	if len(m.Incoming.Entries) == 0 && len(m.Base.Entries) > 0 { // So is the place of a disk that is not mounted.
		return nil, fault.New(rpc.CodeNotFound, "", "%s is empty", w.Source)
	}
	save := func(conflicts follow.Conflicts) error {
		return store.WriteJSON(w.dir.SyncState(), &syncState{state.Settled, conflicts}, atomicfs.Synced)
	}
	m.Filter, m.Conflicts, m.Record = w.Copied.filter(), state.Conflicts.Open(w.Top, m.Base), save
	if state.Settled != w.originsDigest() {
		if err := w.merge(ctx, m); err != nil {
			return nil, err
		}
		state.Settled = w.originsDigest()
	}
	open := m.Conflicts.Open(w.Top, m.Base)
	return &rpc.SyncResult{Changed: m.Changed, Conflicts: open.Describe(), Notes: m.Notes}, save(open)
}

// merge changes the workspace's files, and once those are on the disk, the snapshots.
func (w *Workspace) merge(ctx context.Context, m *follow.Merge) error {
	release, err := hold(ctx, w.dir.WriteLock(), atomicfs.OrCreate)
	if err != nil {
		return err
	}
	defer release()
	usage, err := w.Usage()
	if err != nil {
		return err
	}
	m.Room, m.Home = usage.Room, w.Home
	err = w.Top.AsOwner(func(top *fstree.Root) error {
		m.Top = top
		return m.Run()
	})
	if err == nil {
		err = sys.Syncfs(w.Root.FD())
	}
	if err == nil {
		err = w.moveBase(m.Base, m.Taken)
	}
	if err == nil {
		err = atomicfs.SyncFS(string(w.dir))
	}
	if err != nil {
		return err
	}
	return snapshot.CopyName(w.dir.Origin(store.OriginIncoming), w.dir.Origin(store.OriginHost))
}

// moveBase gives paths new entries, or with nil none, in the base and in what counts as having been copied.
func (w *Workspace) moveBase(base *snapshot.Snapshot, entries map[string]*fstree.Entry) error {
	if len(entries) == 0 {
		return nil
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

// keepOrigins has a new checkpoint remember how much of the directory its files have taken in. The origin must be held.
func (w *Workspace) keepOrigins(checkpoint string) error {
	return errors.Join(
		snapshot.CopyName(w.dir.Origin(store.OriginBase), w.dir.Origin(store.OriginBase.At(checkpoint))),
		snapshot.CopyName(w.dir.Origin(store.OriginHost), w.dir.Origin(store.OriginHost.At(checkpoint))),
	)
}

func (w *Workspace) dropOrigins(checkpoint string) error {
	return errors.Join(fstree.Remove(w.dir.Origin(store.OriginBase.At(checkpoint)).Path), fstree.Remove(w.dir.Origin(store.OriginHost.At(checkpoint)).Path))
}

// rewindOrigins forgets what has been taken in since a checkpoint that is being restored, so that it comes in again.
// Otherwise its absence would count as the sandbox's work. What has been applied since stays in the base, and so shows as undone.
func (w *Workspace) rewindOrigins(checkpoint string) error {
	if missing(w.dir.Origin(store.OriginHost.At(checkpoint)).Manifest()) {
		return nil
	}
	release, err := snapshot.Hold(w.dir.Content())
	if err != nil {
		return err
	}
	defer release()
	then, errThen := w.loadOrigin(store.OriginBase.At(checkpoint), nil)
	base, errBase := w.loadOrigin(store.OriginBase, nil)
	if err := errors.Join(errThen, errBase); err != nil {
		return err
	}
	first, err := w.loadOrigin(store.OriginFirst, base)
	if err != nil {
		return err
	}
	applied := map[string]bool{}
	for c := range fstree.Diff(first.Entries, base.Entries, fstree.SameHash) {
		applied[c.Entry().Path] = c.Differs&(fstree.InContent|fstree.InMode) != 0
	}
	back := map[string]*fstree.Entry{}
	for c := range fstree.Diff(base.Entries, then.Entries, fstree.SameHash) {
		if c.Differs&(fstree.InContent|fstree.InMode) != 0 && !applied[c.Entry().Path] {
			back[c.Entry().Path] = c.After
		}
	}
	if err := w.moveBase(base, back); err != nil {
		return err
	}
	return snapshot.CopyName(w.dir.Origin(store.OriginHost.At(checkpoint)), w.dir.Origin(store.OriginHost))
}

// describeFollowing adds to a comparison the conflicts that are open, and the repositories that have commits to bring back.
func (w *Workspace) describeFollowing(set *rpc.WorkspaceChanges, base *snapshot.Snapshot) error {
	state, err := w.loadSyncState()
	if err != nil {
		return err
	}
	set.Conflicts = state.Conflicts.Open(w.Top, base).Describe()
	host, err := w.loadOrigin(store.OriginHost, nil)
	if errors.Is(err, fs.ErrNotExist) { // A workspace of format 1 does not know what the user's repository had.
		if _, err := w.Top.Stat(".git/HEAD"); err == nil {
			set.Repositories = []rpc.Repository{{}}
		}
		return nil
	}
	if err != nil {
		return err
	}
	return w.Top.AsOwner(func(top *fstree.Root) (err error) {
		set.Repositories, err = follow.Committed(top, host)
		return err
	})
}
