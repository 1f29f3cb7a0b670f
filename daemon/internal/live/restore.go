package live

import (
	"cmp"
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// Restore gives a sandbox the files of a checkpoint, and any processes that this has. The sandbox keeps its own settings and ports.
func (s *Service) Restore(ctx context.Context, caller auth.Caller, p *rpc.SandboxCheckpointRef) (info *rpc.SandboxInfo, _ error) {
	if err := policy.MayWrite(s.Config()); err != nil { // A full disk does not refuse it, since it may give room back.
		return nil, err
	}
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	err = b.change(ctx, func() error {
		if err := cmp.Or(b.mayBeRestored(), b.needSecrets(), s.Budget.Check(caller.Payer())); err != nil {
			return err
		}
		id, err := b.checkpointToRestore(p.Checkpoint)
		if err != nil {
			return err
		}
		if err := s.withCheckpoint(ctx, caller.Name, id, func(from store.SandboxDir, source *record) error {
			return b.restore(ctx, caller, from, source)
		}); err != nil {
			return err
		}
		if _, err := b.start(ctx, caller); err != nil {
			failure := fault.From(err, rpc.CodeBackendUnavailable, "")
			return fault.New(failure.Code, failure.Hint, "the sandbox %s has been restored, and cannot be started: %s", b.ID, failure.Message)
		}
		info = b.infoWithNotice()
		return nil
	})
	return info, err
}

func (b *Sandbox) mayBeRestored() error {
	switch w := &b.record.Settings.Workspace; {
	case w.ID != "":
		return fault.New(rpc.CodeConflict, "restore the workspace with workspace.restore, or make a new sandbox from the checkpoint",
			"the sandbox %s works in the workspace %s, which others share", b.ID, w.ID)
	case w.SnapshotStrategy == rpc.SnapshotLive:
		return fault.New(rpc.CodeConflict, "make a new sandbox from the checkpoint", "the sandbox %s works in %s itself", b.ID, w.Path)
	}
	return nil
}

// differenceFrom names a setting that a sandbox can never change, and in which two records differ. It returns "" if there is none.
func (r *record) differenceFrom(other *record) string {
	a, b := &r.Settings, &other.Settings
	switch {
	case a.Backend.Kind != b.Backend.Kind:
		return "backend"
	case r.Image.ID() != other.Image.ID():
		return "image"
	case a.User != b.User:
		return "user"
	case *a.Limits.DiskMB != *b.Limits.DiskMB:
		return "limits.disk_mb"
	}
	return ""
}

// restore exchanges the sandbox's directory with a copy of a checkpoint's, so a crash leaves all of the one or all of the other.
func (b *Sandbox) restore(ctx context.Context, caller auth.Caller, from store.SandboxDir, source *record) error {
	s := b.service
	if what := b.record.differenceFrom(source); what != "" {
		return fault.With(fault.New(rpc.CodeConflict, "make a new sandbox from the checkpoint",
			"the checkpoint %s has another %s than the sandbox %s", from.ID(), what, b.ID), "field", "checkpoint")
	}
	r, own := source.forCopy(), &b.record
	r.CreatedAt, r.ExpiresAt, r.Settings, r.Ports, r.StopCause = own.CreatedAt, own.ExpiresAt, own.Settings, own.Ports, rpc.StopRestored
	if err := r.noteSecrets(b.secrets); err != nil {
		return err
	}
	return s.withDraft(ctx, s.Store.CallerDir(b.owner).Sandboxes(), func(draft store.SandboxDir, lock **atomicfs.LockedFile) error {
		if err := s.clone(ctx, from, source, draft, &r); err != nil {
			return b.failedTo("restore", err)
		}
		r.Complete = true
		if err := r.write(draft); err != nil {
			return err
		}
		if err := s.Store.Sync(draft.Record()); err != nil {
			return err
		}
		if err := s.Budget.Spend(caller.Payer(), "restore"); err != nil {
			return err
		}
		if m := b.running(); m != nil {
			m.close(StoppedError{b.ID, rpc.StopRestored})
			b.detach()
			s.Metrics.SandboxStopped(rpc.StopRestored)
		}
		if err := atomicfs.Exchange(string(draft), string(b.dir)); err != nil {
			b.noteState(func(r *record) { r.StopCause, r.Machine = rpc.StopRequested, machineRecord{} })
			return err
		}
		b.lock, *lock, b.obstacle = *lock, b.lock, ""
		b.begin(r, b.secrets)
		return s.Store.Sync(string(b.dir))
	})
}
