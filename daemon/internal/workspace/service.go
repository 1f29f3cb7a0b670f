package workspace

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/retention"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// restoreTimeout is how long a restore waits for its turn.
const restoreTimeout = 30 * time.Second

// A Service answers the workspace methods. It applies policy, the budget and the configured bounds,
// and leaves the files to its Manager. Each method acts on the caller's own workspaces.
type Service struct {
	Manager   *Manager
	Config    func() *config.Config
	Keys      *auth.Keys
	Budget    *budget.Ledger
	Janitor   *retention.Janitor
	Sandboxes *sandbox.Manager
}

// using calls use with one of the caller's workspaces, open.
func using[R any](ctx context.Context, s *Service, caller auth.Caller, id rpc.WorkspaceID, use func(*Workspace) (R, error)) (none R, _ error) {
	w, err := s.Manager.Open(ctx, caller.Name, id)
	if err != nil {
		return none, err
	}
	defer w.Close()
	return use(w)
}

// changing is like using, for a change. It returns once the change is safe on the disk.
// A workspace's write policy, which otherwise is for jobs alone, also holds a confined caller.
func changing[R any](ctx context.Context, s *Service, caller auth.Caller, id rpc.WorkspaceID, use func(*Workspace) (R, error)) (none R, _ error) {
	if err := policy.MayWrite(s.Config()); err != nil {
		return none, err
	}
	return using(ctx, s, caller, id, func(w *Workspace) (R, error) {
		if p := w.Settings.Policy; caller.Confined() && p != nil && strings.EqualFold(string(p.WritePolicy), string(rpc.WriteReadOnly)) {
			return none, fault.New(rpc.CodeReadOnly, "its owner can change its policy.write_policy", "the workspace %s is read-only", w.ID)
		}
		result, err := use(w)
		if err := w.Confirm(ctx, err); err != nil {
			return none, err
		}
		return result, nil
	})
}

// checkSettings refuses settings that no job could run under.
func (s *Service) checkSettings(ctx context.Context, p *rpc.WorkspaceParams) error {
	if err := request.NormalizeCopy(p); err != nil {
		return err
	}
	c := s.Config()
	if err := cmp.Or(policy.MayWrite(c), checkOwn(&p.WorkspaceSettings, c.Workspaces.MaxQuotaMB), checkSSH(p.SSHKey, p.SSHKnownHosts)); err != nil {
		return err
	}
	// The trial request gets a copy of the settings, since normalising fills in today's defaults.
	encoded, err := codec.Marshal(&p.WorkspaceSettings)
	if err != nil {
		return err
	}
	copied, err := codec.Unmarshal[rpc.WorkspaceSettings](encoded)
	if err != nil {
		return err
	}
	r := &rpc.RunJobRequest{Command: rpc.Command{Argv: []string{"true"}}}
	Apply(copied, r)
	if err := request.Normalize(r, c.Ceilings()); err != nil {
		return err
	}
	if err := policy.CheckDefaults(c, r); err != nil {
		return err
	}
	return s.Sandboxes.CheckProfile(ctx, r.Backend.Profile)
}

// Create makes an empty workspace, or a copy of a directory.
func (s *Service) Create(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceParams) (*rpc.WorkspaceInfo, error) {
	p.QuotaMB = cmp.Or(p.QuotaMB, new(min(defaultQuotaMB, s.Config().Workspaces.MaxQuotaMB)))
	if err := s.checkSettings(ctx, p); err != nil {
		return nil, err
	}
	if _, err := unmask(p.Env, nil); err != nil {
		return nil, err
	}
	if p.From == "" && p.Follows() {
		return nil, fault.Invalid("follow", "goes only with from")
	}
	if p.From != "" {
		release, err := snapshot.Hold(s.Manager.Store.CallerDir(caller.Name).Content()) // A sweep might miss the workspace while it is renamed.
		if err != nil {
			return nil, err
		}
		defer release()
	}
	return s.create(ctx, caller, p.ID, p.WorkspaceSettings, "", func(w *Workspace) error {
		if err := w.setKey(p.SSHKey); err != nil || p.From == "" {
			return err
		}
		return s.copyDir(ctx, caller, p, w)
	})
}

func (s *Service) create(ctx context.Context, caller auth.Caller, id rpc.WorkspaceID, settings rpc.WorkspaceSettings, shared helperproto.VolumeID, fill func(*Workspace) error) (*rpc.WorkspaceInfo, error) {
	id, err := s.Manager.Create(ctx, caller.Name, id, settings, shared, s.Config().Workspaces.MaxPerCaller, fill)
	if err != nil {
		return nil, err
	}
	return s.Info(ctx, caller, &rpc.WorkspaceIDParams{ID: id})
}

// copyDir fills a new workspace from a directory, which it reads with the caller's rights.
func (s *Service) copyDir(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceParams, w *Workspace) error {
	if !filepath.IsAbs(p.From) {
		return fault.Invalid("from", "%.200q is not an absolute path", p.From)
	}
	path := filepath.Clean(p.From)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer s.Janitor.Wake() // The janitor removes the contents that only the copying needed.
	source, err := s.OpenProject(ctx, caller, path)
	if err == nil {
		defer source.Close()
		w.Source, w.Copied = path, &Globs{p.Include, p.Exclude, p.AllowSecretPaths}
		err = w.copyFrom(ctx, source)
	}
	if err != nil {
		return auth.ExplainRead(err, "check the directory, and that you can read all in it")
	}
	return nil
}

// Update replaces the settings that are given.
func (s *Service) Update(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceParams) (*rpc.WorkspaceInfo, error) {
	if p.From != "" {
		return nil, fault.Invalid("from", "is for a new workspace")
	}
	if err := s.checkSettings(ctx, p); err != nil {
		return nil, err
	}
	if err := s.Manager.Update(ctx, caller.Name, p.ID, p.WorkspaceSettings); err != nil {
		return nil, err
	}
	return using(ctx, s, caller, p.ID, func(w *Workspace) (*rpc.WorkspaceInfo, error) {
		if err := w.setKey(p.SSHKey); err != nil {
			return nil, err
		}
		return w.Info()
	})
}

// Info describes a workspace, even one whose volume is waiting for its repair.
func (s *Service) Info(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceIDParams) (*rpc.WorkspaceInfo, error) {
	info, err := using(ctx, s, caller, p.ID, (*Workspace).Info)
	if info != nil || rpc.CodeOf(err) != rpc.CodeStoreFailed {
		return info, err
	}
	unrepaired := &rpc.DiskError{At: store.Now(), Message: err.Error()}
	r, err := s.Manager.Record(caller.Name, p.ID)
	if err != nil {
		return nil, err
	}
	dir, _ := s.Manager.dirOf(caller.Name, p.ID) // Record has checked the id
	info, err = (&Workspace{ID: p.ID, Record: *r, dir: dir}).describe()
	info.DiskError = unrepaired
	return info, err
}

// Settings describes a workspace without opening its files.
func (s *Service) Settings(_ context.Context, caller auth.Caller, p *rpc.WorkspaceIDParams) (*rpc.WorkspaceSummary, error) {
	r, err := s.Manager.Record(caller.Name, p.ID)
	if err != nil {
		return nil, err
	}
	return new(r.summary(p.ID)), nil
}

// List returns a page of the caller's workspaces. A workspace whose record is damaged shows with its id alone, so that it can be deleted.
func (s *Service) List(_ context.Context, caller auth.Caller, p *rpc.PageParams) (*rpc.WorkspaceList, error) {
	size, err := request.PageSize(p.Limit)
	if err != nil {
		return nil, err
	}
	ids, err := s.Manager.ids(caller.Name)
	ids = slices.DeleteFunc(ids, func(id rpc.WorkspaceID) bool { return string(id) <= p.Cursor })
	page := &rpc.WorkspaceList{}
	if len(ids) > size {
		ids, page.NextCursor = ids[:size], string(ids[size-1])
	}
	for _, id := range ids {
		row := rpc.WorkspaceSummary{ID: id}
		if r, err := s.Manager.Record(caller.Name, id); err == nil {
			row = r.summary(id)
		}
		page.Workspaces = append(page.Workspaces, row)
	}
	return page, err
}

// Delete removes a workspace that is not in use. It revokes the workspace's public keys first,
// so that none opens the next workspace of that id.
func (s *Service) Delete(ctx context.Context, caller auth.Caller, id rpc.WorkspaceID) error {
	defer s.Janitor.Wake() // The janitor removes what the checkpoints and the jobs' records held.
	return s.Manager.Delete(ctx, caller.Name, id, func() error { return s.Keys.RevokePublic(caller.Name, id) })
}

// Checkpoint records a workspace as it is now.
func (s *Service) Checkpoint(ctx context.Context, caller auth.Caller, p *rpc.CheckpointParams) (*rpc.Checkpoint, error) {
	return changing(ctx, s, caller, p.ID, func(w *Workspace) (*rpc.Checkpoint, error) {
		return w.Checkpoint(ctx, p.Checkpoint, s.Config().Workspaces.MaxCheckpoints)
	})
}

// Restore puts a workspace back as a checkpoint has it.
func (s *Service) Restore(ctx context.Context, caller auth.Caller, p *rpc.CheckpointParams) (*rpc.Checkpoint, error) {
	return changing(ctx, s, caller, p.ID, func(w *Workspace) (*rpc.Checkpoint, error) {
		turn := s.Manager.LineUp(caller.Name, p.ID)
		defer turn.Release()
		if err := turn.Wait(ctx, "a restore", restoreTimeout); err != nil {
			return nil, err
		}
		release, err := w.holdCheckpoints(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		return w.restore(ctx, p.Checkpoint, w)
	})
}

// DeleteCheckpoint removes a checkpoint.
func (s *Service) DeleteCheckpoint(ctx context.Context, caller auth.Caller, p *rpc.CheckpointParams) (struct{}, error) {
	defer s.Janitor.Wake()
	return changing(ctx, s, caller, p.ID, func(w *Workspace) (struct{}, error) { return struct{}{}, w.DeleteCheckpoint(p.Checkpoint) })
}

// Fork makes a workspace with another's settings, and with its files as they are or as a checkpoint has them.
// The new workspace's quota is no more than today's ceiling.
func (s *Service) Fork(ctx context.Context, caller auth.Caller, p *rpc.ForkParams) (*rpc.WorkspaceInfo, error) {
	if p.NewID != "" {
		if err := request.CheckName("new_id", string(p.NewID)); err != nil {
			return nil, err
		}
	}
	return changing(ctx, s, caller, p.ID, func(w *Workspace) (*rpc.WorkspaceInfo, error) {
		settings := w.Settings
		settings.QuotaMB = new(min(*settings.QuotaMB, s.Config().Workspaces.MaxQuotaMB))
		settings.Follow = nil
		var shared helperproto.VolumeID
		if *settings.QuotaMB == *w.Settings.QuotaMB {
			shared = w.Volume
		}
		return s.create(ctx, caller, p.NewID, settings, shared, func(fork *Workspace) (err error) {
			fork.OwnPath = cmp.Or(w.Source, w.OwnPath)
			if err := errors.Join(writeRecord(fork.dir, &fork.Record), w.copyCredentialsTo(fork)); err != nil {
				return err
			}
			if p.Checkpoint != "" {
				_, err = w.restore(ctx, p.Checkpoint, fork)
			} else if err = w.copyTo(ctx, fork, fork.quota()); rpc.CodeOf(err) == rpc.CodeQuotaExceeded {
				err = w.OverQuota("it is too full to be copied")
			}
			if rpc.CodeOf(err) == rpc.CodeQuotaExceeded && *settings.QuotaMB < *w.Settings.QuotaMB {
				return fault.New(rpc.CodeQuotaExceeded, "remove files, or have the operator raise workspaces.max_quota_mb",
					"the files of %s do not fit into the %d MiB that a new workspace may have", w.ID, *settings.QuotaMB)
			}
			return err
		})
	})
}
