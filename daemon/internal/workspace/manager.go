// Package workspace keeps persistent workspaces: their settings, files and checkpoints.
//
// A workspace is a directory beside its owner's runs. Its files are in that directory or, with
// a helper, on a volume of the quota's size. Whoever uses a workspace holds a
// shared lock on the directory, so several processes may. A directory whose name starts
// with a dot is being made or deleted, and is swept once nobody has it locked.
package workspace

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Manager keeps the workspaces of one store.
type Manager struct {
	Store *store.Store
	// Helper makes and mounts volumes. It is nil in a runner that has no helper.
	Helper *client.Client

	turnsMu   sync.Mutex
	lastTurns map[string]*Turn // the last in line, for each workspace that has any
}

// A Record is workspace.json.
type Record struct {
	CreatedAt time.Time             `json:"created_at"`
	Settings  rpc.WorkspaceSettings `json:"settings"`
	// Volume is empty if the files are in the directory.
	Volume helperproto.VolumeID `json:"volume,omitzero"`
	// Source is the directory that the workspace was copied from, if any.
	Source string `json:"source,omitzero"`
	// OwnPath is where the files of a fork appear beside /workspace, as those of its original did.
	OwnPath string `json:"own_path,omitzero"`
	// Copied chose the files of Source. It is nil in a workspace of format 1.
	Copied *Globs `json:"copied,omitzero"`
	// Withheld are the first of the credentials that the copy lacks.
	Withheld []string `json:"withheld,omitzero"`
}

// Globs choose what a workspace has of its source directory.
type Globs struct {
	Include          []string `json:"include,omitzero"`
	Exclude          []string `json:"exclude,omitzero"`
	AllowSecretPaths []string `json:"allow_secret_paths,omitzero"`
}

func (g *Globs) filter() fstree.Filter {
	return fstree.Filter{Include: g.Include, Exclude: g.Exclude, AllowSecrets: g.AllowSecretPaths, KeepDerived: true, Project: true}
}

func (m *Manager) dir(caller store.Caller) string { return m.Store.CallerDir(caller).Workspaces() }

func (m *Manager) dirOf(caller store.Caller, id rpc.WorkspaceID) (store.WorkspaceDir, error) {
	return m.Store.CallerDir(caller).Workspace(id), request.CheckName("id", string(id))
}

func notFound(id rpc.WorkspaceID) error {
	return fault.New(rpc.CodeNotFound, "workspace.list, or `agent-runner workspace list`, names yours", "there is no workspace %s", id)
}

func readRecord(dir store.WorkspaceDir) (*Record, error) { return store.ReadJSON[Record](dir.Record()) }

func writeRecord(dir store.WorkspaceDir, r *Record) error {
	return store.WriteJSON(dir.Record(), r, atomicfs.Synced)
}

// Record reads a workspace's record, without opening its files.
func (m *Manager) Record(caller store.Caller, id rpc.WorkspaceID) (*Record, error) {
	dir, err := m.dirOf(caller, id)
	if err != nil {
		return nil, err
	}
	r, err := readRecord(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, notFound(id)
	}
	return r, err
}

// ids returns the ids of a caller's workspaces, sorted.
func (m *Manager) ids(caller store.Caller) ([]rpc.WorkspaceID, error) {
	return finished[rpc.WorkspaceID](m.dir(caller))
}

// finished returns the sorted names in dir, without those that are being made or deleted.
func finished[Name ~string](dir string) (names []Name, _ error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), store.HiddenPrefix) {
			names = append(names, Name(e.Name()))
		}
	}
	return names, err
}

func randomName() string { return strings.ToLower(rand.Text()) }

// Update replaces the settings that are given. A volume's new size takes a new volume.
func (m *Manager) Update(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, given rpc.WorkspaceSettings) error {
	old, err := m.Record(caller, id)
	if err != nil {
		return err
	}
	if given.Follows() && old.Copied == nil {
		return fault.Invalid("follow", "needs a directory that the workspace was copied from, with a record of which files")
	}
	if given.Env, err = unmask(given.Env, old.Settings.Env); err != nil {
		return err
	}
	if given.QuotaMB != nil && *given.QuotaMB != *old.Settings.QuotaMB && old.Volume != "" {
		return m.resize(ctx, caller, id, given)
	}
	dir, lock, err := m.lock(ctx, caller, id, atomicfs.Shared)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	return m.changeRecord(ctx, caller, dir, func(r *Record) { r.Settings = overlaid(r.Settings, given) })
}

// changeRecord rewrites the record of a workspace that is locked.
func (m *Manager) changeRecord(ctx context.Context, caller store.Caller, dir store.WorkspaceDir, change func(*Record)) error {
	release, err := m.holdRecords(ctx, caller)
	if err != nil {
		return err
	}
	defer release()
	r, err := readRecord(dir)
	if err != nil {
		return err
	}
	change(r)
	if err := writeRecord(dir, r); err != nil {
		return err
	}
	return m.Store.Sync(string(dir))
}

// Create makes a workspace, whole or not at all, and returns its id. It fails if the caller has limit
// workspaces already. Create calls fill before the workspace gets its name. shared is as in makeFiles.
func (m *Manager) Create(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, settings rpc.WorkspaceSettings, shared helperproto.VolumeID, limit int, fill func(*Workspace) error) (rpc.WorkspaceID, error) {
	id = cmp.Or(id, rpc.WorkspaceID("ws_"+randomName()[:16]))
	dir, err := m.dirOf(caller, id)
	if err != nil {
		return "", err
	}
	if err := m.checkRoom(caller, id, limit); err != nil { // before the work of filling it
		return "", err
	}
	return id, m.withDraft(ctx, caller, id, Record{CreatedAt: store.Now(), Settings: settings}, shared, func(draft *Workspace) error {
		if err := fill(draft); err != nil {
			return err
		}
		release, err := m.holdRecords(ctx, caller)
		if err != nil {
			return err
		}
		defer release()
		if err := m.checkRoom(caller, id, limit); err != nil {
			return err
		}
		if err := os.Rename(string(draft.dir), string(dir)); err != nil {
			return err
		}
		return m.Store.Sync(string(dir))
	})
}

// checkRoom refuses a new workspace that is one too many, or whose id is taken.
func (m *Manager) checkRoom(caller store.Caller, id rpc.WorkspaceID, limit int) error {
	switch ids, err := m.ids(caller); {
	case err != nil:
		return err
	case len(ids) >= limit:
		return fault.New(rpc.CodeQuotaExceeded, "delete one, or have the operator raise workspaces.max_per_caller", "you have %d workspaces", len(ids))
	case slices.Contains(ids, id):
		return fault.With(fault.New(rpc.CodeConflict, "choose another id, or update that one", "there is a workspace %s already", id), "field", "id")
	}
	return nil
}

// withDraft makes a workspace under a hidden name, and calls use. It then discards whatever still has that name.
func (m *Manager) withDraft(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, r Record, shared helperproto.VolumeID, use func(draft *Workspace) error) (err error) {
	m.Sweep(ctx, caller)
	lock, err := atomicfs.DraftDir(m.dir(caller), store.NewPrefix)
	if err != nil {
		return err
	}
	w := &Workspace{ID: id, Record: r, dir: store.WorkspaceDir(lock.Name()), lock: lock, helper: m.Helper}
	defer func() {
		w.closeFiles()
		_ = m.discard(context.WithoutCancel(ctx), w.dir) // what stays is for the next sweep
		w.Close()
	}()
	if err := m.makeFiles(ctx, w, shared); err != nil {
		return err
	}
	if err := w.openFiles(ctx); err != nil {
		return err
	}
	if err := use(w); err != nil {
		return w.Confirm(ctx, err)
	}
	return nil
}

// makeFiles makes a new workspace's volume, or else its directory of files. They are empty, unless it can share
// the blocks of the given volume. It records a volume before that is made, so that no crash leaves a volume which nothing names.
func (m *Manager) makeFiles(ctx context.Context, w *Workspace, shared helperproto.VolumeID) error {
	if m.Helper != nil {
		w.Volume = helperproto.VolumeID(randomName())
		if err := writeRecord(w.dir, &w.Record); err != nil {
			return err
		}
		if err := m.Store.Sync(string(w.dir)); err != nil {
			return err
		}
		var err error
		if shared != "" {
			err = m.Helper.CopyVolume(ctx, shared, w.Volume, false)
			w.isShared = err == nil
		}
		if shared == "" || mustCopyInstead(err) {
			err = m.Helper.MakeVolume(ctx, w.Volume, *w.Settings.QuotaMB)
		}
		if err == nil {
			return nil
		}
		if !mustCopyInstead(err) {
			return helperFault(err)
		}
	}
	w.Volume = ""
	if err := os.Mkdir(w.Dir(), 0o700); err != nil {
		return err
	}
	return writeRecord(w.dir, &w.Record)
}

func mustCopyInstead(err error) bool {
	problem, ok := errors.AsType[*helperproto.Problem](err)
	return ok && problem.CopyInstead
}

// Delete removes a workspace that nobody uses. It calls detach once nothing else can stop the
// deletion, and keeps the workspace if that fails. So whatever detach undoes cannot outlive the workspace.
func (m *Manager) Delete(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, detach func() error) error {
	dir, lock, err := m.lock(ctx, caller, id, atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	if r, err := readRecord(dir); err == nil && r.Volume != "" && m.Helper == nil {
		return errNoHelper
	}
	if err := detach(); err != nil {
		return err
	}
	gone := filepath.Join(m.dir(caller), store.DeletedPrefix+randomName())
	if err := os.Rename(string(dir), gone); err != nil {
		return err
	}
	if err := m.Store.Sync(gone); err != nil {
		return err
	}
	m.Sweep(ctx, caller)
	return m.discard(ctx, store.WorkspaceDir(gone))
}

// discard removes a hidden directory, after the volume that it names.
func (m *Manager) discard(ctx context.Context, dir store.WorkspaceDir) error {
	if r, err := readRecord(dir); err == nil && r.Volume != "" {
		if m.Helper == nil {
			return errNoHelper
		}
		if err := m.Helper.RemoveVolume(ctx, r.Volume); err != nil {
			return err
		}
	}
	return fstree.Remove(string(dir))
}

// Sweep discards the half-made and half-deleted workspaces that a crash has left to a caller.
func (m *Manager) Sweep(ctx context.Context, caller store.Caller) {
	atomicfs.Sweep(m.dir(caller), store.HiddenPrefix, func(dir string) error { return m.discard(ctx, store.WorkspaceDir(dir)) })
}

// resize copies a workspace onto a new volume. One exchange of the two records then
// gives the workspace the new volume, and leaves the old volume to be discarded.
func (m *Manager) resize(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, given rpc.WorkspaceSettings) error {
	w, err := m.open(ctx, caller, id, atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer w.Close()
	resized := w.Record
	resized.Settings = overlaid(w.Settings, given)
	return m.withDraft(ctx, caller, id, resized, "", func(draft *Workspace) error {
		if draft.Volume == "" {
			return fault.New(rpc.CodeBackendUnavailable, "", "the helper can make no volumes now")
		}
		if err := w.copyTo(ctx, draft, draft.quota()); err != nil {
			return err
		}
		if err := atomicfs.Exchange(draft.dir.Record(), w.dir.Record()); err != nil {
			return err
		}
		return m.Store.Sync(string(draft.dir), string(w.dir))
	})
}

// Outlived reports whether a run that has ended was in a workspace that has since been deleted. In doubt it is false.
func (m *Manager) Outlived(run *store.Run) bool {
	if missing(m.dir(run.Caller)) { // the caller never had one here, so any such run was brought from another store
		return false
	}
	request, err := run.Request()
	if err != nil || request.Workspace.ID == "" {
		return false
	}
	dir, err := m.dirOf(run.Caller, request.Workspace.ID)
	if err != nil {
		return false
	}
	if missing(string(dir)) {
		return true
	}
	successor, errRecord := readRecord(dir)
	state, errState := run.State()
	return errRecord == nil && errState == nil && successor.CreatedAt.After(*cmp.Or(state.StartedAt, &state.CreatedAt))
}

func missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
