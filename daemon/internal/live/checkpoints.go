package live

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// newCheckpointID returns an id that sorts after all earlier ones.
func newCheckpointID() rpc.CheckpointID {
	return rpc.CheckpointID(fmt.Sprintf("ckp_%013x%s", time.Now().UnixMicro(), randomName()[:5]))
}

// Checkpoint saves a sandbox as it is at one instant. It neither wakes nor starts the sandbox.
func (s *Service) Checkpoint(ctx context.Context, caller auth.Caller, p *rpc.SandboxCheckpointParams) (*rpc.SandboxCheckpoint, error) {
	b, err := s.findToCopy(ctx, caller, p.ID)
	if err == nil && p.Name != "" {
		err = request.CheckName("name", p.Name)
	}
	if err != nil {
		return nil, err
	}
	taken := &checkpoint{SandboxCheckpoint: rpc.SandboxCheckpoint{Name: p.Name, SandboxID: b.ID}}
	if err := s.admitCheckpoint(ctx, caller.Name, taken); err != nil {
		return nil, err
	}
	parent := s.Store.CallerDir(caller.Name).SandboxCheckpoints()
	s.sweepHidden(ctx, parent)
	err = s.withDraft(ctx, parent, func(draft store.SandboxDir, _ **atomicfs.LockedFile) (err error) {
		var r record
		if err := b.change(ctx, func() error {
			taken.Checkpoint = newCheckpointID()
			r, err = b.capture(ctx, draft, p.Memory)
			return err
		}); err != nil {
			return err
		}
		taken.CreatedAt, taken.Memory, taken.Backend, taken.Image = r.CreatedAt, r.Machine.Saved, r.Settings.Backend.Kind, r.Image.ID()
		r.Complete, r.Checkpoint = true, &taken.SandboxCheckpoint
		if taken, err = s.measureCheckpoint(ctx, draft, &r); err != nil {
			return b.failedTo("copy", err)
		}
		if err := r.write(draft); err != nil {
			return err
		}
		return s.addCheckpoint(ctx, caller, draft, taken)
	})
	if err != nil {
		return nil, err
	}
	return &taken.SandboxCheckpoint, nil
}

// findToCopy is Find, for a call that policy, the budget and the host's disk must have room for.
func (s *Service) findToCopy(ctx context.Context, caller auth.Caller, id rpc.SandboxID) (*Sandbox, error) {
	if err := s.admitCopy(caller); err != nil {
		return nil, err
	}
	return s.Find(ctx, caller, id)
}

func (s *Service) admitCopy(caller auth.Caller) error {
	if err := policy.MayWrite(s.Config()); err != nil {
		return err
	}
	if err := s.Budget.Check(caller.Payer()); err != nil {
		return err
	}
	return s.Sandboxes.AdmitDisk()
}

// measureCheckpoint gives the record of a new checkpoint its size.
func (s *Service) measureCheckpoint(ctx context.Context, draft store.SandboxDir, r *record) (*checkpoint, error) {
	c, err := s.describeCheckpoint(draft, r)
	switch {
	case err != nil:
	case len(c.volumes) == 0:
		c.SizeBytes, err = s.Workspaces.Manager.PrivateBytes(ctx, draft)
	default:
		c.SizeBytes, err = s.roomOf(ctx, []*checkpoint{c})
	}
	r.Checkpoint.SizeBytes = c.SizeBytes
	return c, err
}

// addCheckpoint gives a whole checkpoint its name, if the quota has room for it.
func (s *Service) addCheckpoint(ctx context.Context, caller auth.Caller, draft store.SandboxDir, c *checkpoint) error {
	parent := s.Store.CallerDir(caller.Name)
	if err := s.Store.Sync(draft.Record()); err != nil {
		return err
	}
	counting, err := atomicfs.LockContext(ctx, parent.SandboxCheckpoints(), atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer counting.Unlock()
	if err := s.admitCheckpoint(ctx, caller.Name, c); err != nil {
		return err
	}
	if err := s.Budget.Spend(caller.Payer(), "checkpoint"); err != nil {
		return err
	}
	dir := string(parent.SandboxCheckpoint(c.Checkpoint))
	if err := os.Rename(string(draft), dir); err != nil {
		return err
	}
	return s.Store.Sync(dir)
}

// Checkpoints returns a page of the caller's checkpoints.
func (s *Service) Checkpoints(ctx context.Context, caller auth.Caller, p *rpc.SandboxCheckpointsParams) (*rpc.SandboxCheckpointList, error) {
	size, err := request.PageSize(p.Limit)
	if err == nil && p.ID != "" {
		err = request.CheckName("id", string(p.ID))
	}
	if err != nil {
		return nil, err
	}
	all, err := s.catalog(caller.Name)
	if err != nil {
		return nil, err
	}
	page := &rpc.SandboxCheckpointList{QuotaBytes: s.checkpointQuota()}
	if page.UsedBytes, err = s.roomOf(ctx, all); err != nil {
		return nil, s.Sandboxes.Unavailable(rpc.Container, err)
	}
	for _, c := range all {
		switch {
		case string(c.Checkpoint) <= p.Cursor, p.ID != "" && c.SandboxID != p.ID:
		case len(page.Checkpoints) == size:
			page.NextCursor = string(page.Checkpoints[size-1].Checkpoint)
		default:
			page.Checkpoints = append(page.Checkpoints, c.SandboxCheckpoint)
		}
	}
	return page, nil
}

// DeleteCheckpoint removes a checkpoint, once the copies that are being made of it are whole.
func (s *Service) DeleteCheckpoint(ctx context.Context, caller auth.Caller, p *rpc.SandboxCheckpointRef) error {
	if err := policy.MayWrite(s.Config()); err != nil {
		return err
	}
	dir, err := s.findCheckpoint(caller.Name, p.ID, p.Checkpoint)
	if err != nil {
		return err
	}
	lock, err := lockCheckpoint(ctx, dir, atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	return s.remove(ctx, dir)
}
