package live

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A checkpoint is what a list and the quota need to know of one. It never changes, and no id is used twice.
type checkpoint struct {
	rpc.SandboxCheckpoint
	top assets.Digest
	// volumes have its files and its memory. Without them the files are in its directory, and share nothing.
	volumes []helperproto.VolumeID
}

func (s *Service) describeCheckpoint(dir store.SandboxDir, r *record) (*checkpoint, error) {
	c := &checkpoint{SandboxCheckpoint: *r.Checkpoint}
	if r.Drive != "" {
		c.top, c.volumes = r.Image.Top, append(c.volumes, r.Drive)
	}
	if !r.hasPrivateWorkspace() {
		return c, nil
	}
	volume, err := s.Workspaces.Manager.PrivateVolume(dir)
	if volume != "" {
		c.volumes = append(c.volumes, volume)
	}
	return c, err
}

// catalog returns a caller's checkpoints, the oldest first. One whose record is damaged has its id alone, so that it can be deleted.
func (s *Service) catalog(caller store.Caller) (all []*checkpoint, _ error) {
	parent := s.Store.CallerDir(caller)
	entries, err := os.ReadDir(parent.SandboxCheckpoints())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	known := map[rpc.CheckpointID]*checkpoint{}
	s.mu.Lock()
	for _, c := range s.catalogs[caller] {
		known[c.Checkpoint] = c
	}
	s.mu.Unlock()
	for _, e := range entries {
		id := rpc.CheckpointID(e.Name())
		c := known[id]
		if strings.HasPrefix(e.Name(), store.HiddenPrefix) {
			continue
		}
		if c == nil || c.isDamaged() {
			r, err := readCheckpoint(parent.SandboxCheckpoint(id))
			if err == nil {
				c, err = s.describeCheckpoint(parent.SandboxCheckpoint(id), r)
			}
			if isShortage(err) {
				return nil, err
			}
			if err != nil {
				c = &checkpoint{SandboxCheckpoint: rpc.SandboxCheckpoint{Checkpoint: id}}
			}
		}
		all = append(all, c)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catalogs[caller] = all
	return all, nil
}

func (c *checkpoint) isDamaged() bool { return c.SandboxID == "" }

func readCheckpoint(dir store.SandboxDir) (*record, error) {
	r, err := readRecord(dir)
	if err == nil && r.Checkpoint == nil {
		return nil, errors.New(dir.Record() + " is not the record of a checkpoint")
	}
	return r, err
}

// checkpointToRestore returns the id of the one that a restore means: one of the sandbox's own by its name, its latest for "", or any by its id.
// Those of an earlier sandbox with its id are not its own.
func (b *Sandbox) checkpointToRestore(name string) (string, error) {
	all, err := b.service.catalog(b.owner)
	for _, c := range slices.Backward(all) {
		if name == "" && c.isDamaged() {
			return "", fault.With(fault.New(rpc.CodeConflict, "name a checkpoint, or delete that one",
				"the checkpoint %s is damaged, and may be the latest of the sandbox %s", c.Checkpoint, b.ID), "field", "checkpoint")
		}
		isOwn := c.SandboxID == b.ID && !c.CreatedAt.Before(b.record.CreatedAt)
		if string(c.Checkpoint) == name || isOwn && (name == "" || c.Name == name) {
			return string(c.Checkpoint), nil
		}
	}
	missing := fault.New(rpc.CodeNotFound, "`agent-runner sandbox checkpoints` lists yours; for that of another sandbox, or of a deleted one, give its id",
		"%s", strings.TrimSpace("the sandbox "+string(b.ID)+" has no checkpoint "+fault.Clip(name)))
	return "", cmp.Or[error](err, fault.With(missing, "field", "checkpoint"))
}

// findCheckpoint returns the directory of the checkpoint with an id, or else with a name. A sandbox, if one is given, says whose name that is.
func (s *Service) findCheckpoint(caller store.Caller, of rpc.SandboxID, name string) (store.SandboxDir, error) {
	if err := request.CheckName("checkpoint", name); err != nil {
		return "", err
	}
	all, err := s.catalog(caller)
	if err != nil {
		return "", err
	}
	var others []string
	for _, c := range slices.Backward(all) {
		switch {
		case string(c.Checkpoint) == name, c.Name == name && c.SandboxID == of:
			return s.Store.CallerDir(caller).SandboxCheckpoint(c.Checkpoint), nil
		case c.Name == name && of == "":
			others = append(others, string(c.Checkpoint))
		}
	}
	switch len(others) {
	case 0:
		return "", noCheckpoint(name)
	case 1:
		return s.Store.CallerDir(caller).SandboxCheckpoint(rpc.CheckpointID(others[0])), nil
	}
	return "", fault.With(fault.New(rpc.CodeConflict, "give its id, such as "+others[0], "%d sandboxes have a checkpoint with the name %s", len(others), name), "field", "checkpoint")
}

func noCheckpoint(which string) error {
	return fault.With(fault.New(rpc.CodeNotFound, "sandbox.checkpoints, or `agent-runner sandbox checkpoints`, lists yours", "there is no checkpoint %s", which), "field", "checkpoint")
}

// lockCheckpoint waits for the lock on a checkpoint's directory: the shared one to copy it, and the other to delete it.
func lockCheckpoint(ctx context.Context, dir store.SandboxDir, kind atomicfs.LockFlags) (*atomicfs.LockedFile, error) {
	lock, err := atomicfs.LockContext(ctx, string(dir), kind)
	if errors.Is(err, fs.ErrNotExist) || err == nil && lock.Gone() {
		lock.Unlock()
		return nil, noCheckpoint(string(dir.ID()))
	}
	return lock, err
}

// withCheckpoint calls use with a checkpoint, which cannot be deleted meanwhile.
func (s *Service) withCheckpoint(ctx context.Context, caller store.Caller, name string, use func(store.SandboxDir, *record) error) error {
	dir, err := s.findCheckpoint(caller, "", name)
	if err != nil {
		return err
	}
	lock, err := lockCheckpoint(ctx, dir, atomicfs.Shared)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	r, err := readCheckpoint(dir)
	if err != nil {
		return err
	}
	return use(dir, r)
}

// roomOf returns the bytes that checkpoints take together.
func (s *Service) roomOf(ctx context.Context, all []*checkpoint) (bytes int64, _ error) {
	var volumes []helperproto.VolumeID
	for _, c := range all {
		if volumes = append(volumes, c.volumes...); len(c.volumes) == 0 {
			bytes += c.SizeBytes
		}
	}
	if len(volumes) == 0 {
		return bytes, nil
	}
	shared, err := s.Sandboxes.Borrowed(ctx, volumes)
	return bytes + shared, err
}

func (s *Service) checkpointQuota() int64 { return s.Config().Sandboxes.MaxCheckpointMB << 20 }

// admitCheckpoint refuses one more checkpoint if its name is taken, or the caller has no room for it. Its size may still be zero.
func (s *Service) admitCheckpoint(ctx context.Context, caller store.Caller, added *checkpoint) error {
	all, err := s.catalog(caller)
	if err != nil {
		return err
	}
	overQuota := func(setting, format string, args ...any) error {
		hint := "delete one with `agent-runner sandbox delete-checkpoint`, or have the operator raise " + setting
		return fault.With(fault.New(rpc.CodeQuotaExceeded, hint, format+" (%s)", append(args, setting)...), "limit", setting)
	}
	if int64(len(all)) >= s.Config().Sandboxes.MaxCheckpoints {
		return overQuota("sandboxes.max_checkpoints_per_caller", "you have %d checkpoints", len(all))
	}
	used := added.SizeBytes
	for _, c := range all {
		if added.Name != "" && c.Name == added.Name && c.SandboxID == added.SandboxID {
			return fault.With(fault.New(rpc.CodeConflict, "choose another name, or delete that one", "the sandbox %s has a checkpoint %s already", c.SandboxID, c.Name), "field", "name")
		}
		used += c.SizeBytes
	}
	if used > s.checkpointQuota() { // Only then does it matter what they share.
		if used, err = s.roomOf(ctx, append(slices.Clip(all), added)); err != nil {
			return err
		}
	}
	if used > s.checkpointQuota() {
		return overQuota("sandboxes.max_checkpoint_mb_per_caller", "your checkpoints would take %d MiB, of the %d MiB that they may", used>>20, s.checkpointQuota()>>20)
	}
	return nil
}
