package live

import (
	"cmp"
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A checkpoint is a directory like a sandbox's, with a drive and a private workspace of its own. The helper has
// those share their blocks, so one kind of copy serves a checkpoint, a restore and a fork. No copy depends on another.

// forCopy returns the record that a copy starts with.
func (r record) forCopy() record {
	r.Complete, r.CreatedAt, r.ExpiresAt, r.Ports, r.StopCause, r.Checkpoint = false, store.Now(), nil, nil, "", nil
	if r.Drive != "" {
		r.Drive = helperproto.VolumeID(randomName())
	}
	return r
}

// withDraft calls use with a hidden directory that is locked, and then removes whatever has that name.
// use may replace the lock with that of what it has left there.
func (s *Service) withDraft(ctx context.Context, parent string, use func(draft store.SandboxDir, lock **atomicfs.LockedFile) error) error {
	lock, err := atomicfs.DraftDir(parent, store.DeletedPrefix)
	if err != nil {
		return err
	}
	draft := store.SandboxDir(lock.Name())
	defer func() {
		if err := s.discard(ctx, draft); err != nil {
			s.Log.Error("cannot remove a copy of a sandbox that is not needed", "cause", err)
		}
		lock.Unlock()
	}()
	if err := lock.MakeExclusive(); err != nil {
		return err
	}
	return use(draft, &lock)
}

// clone fills a directory from one that does not run. r is from the source's forCopy.
func (s *Service) clone(ctx context.Context, from store.SandboxDir, source *record, into store.SandboxDir, r *record) error {
	ctx = context.WithoutCancel(ctx) // The helper would finish a copy that nobody waits for.
	err := s.nameDrive(ctx, into, r)
	if err == nil && r.Drive != "" {
		err = s.Sandboxes.CopyVolume(ctx, source.Drive, r.Drive, r.Machine.Saved)
	}
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.NotResumed { // The copy starts from its files, and says so.
		err = nil
	}
	if err == nil && r.hasPrivateWorkspace() {
		err = s.Workspaces.Manager.CopyPrivate(ctx, from, into)
	}
	return err
}

// withMemory says whether a copy of the sandbox gets its processes. wanted is what the caller has said, or nil.
func (b *Sandbox) withMemory(m *machine, wanted *bool) (bool, error) {
	refuse := func(hint, why string, args ...any) (bool, error) {
		return false, fault.With(fault.New(rpc.CodeConflict, hint, "the memory of the sandbox %s cannot be saved: "+why, append([]any{b.ID}, args...)...), "field", "memory")
	}
	const filesAlone = `set "memory": false (--no-memory) for its files alone`
	switch name := b.record.plainSecret(); {
	case wanted != nil && !*wanted, wanted == nil && (m == nil || !m.Features().MicroVM):
		return false, nil
	case b.record.Settings.Backend.Kind != rpc.Firecracker:
		return refuse(filesAlone+", or use the backend firecracker", "only a microVM's can")
	case m == nil:
		return refuse(filesAlone, "it is stopped")
	case name != "":
		return refuse(filesAlone+", or give the secret hosts, which keeps its value outside", "its processes have the value of the secret %s, which is never written to the disk", name)
	}
	return true, nil
}

// capture fills a directory with the sandbox as it is at one instant, and returns the record for that. The sandbox's state stays as it is.
func (b *Sandbox) capture(ctx context.Context, into store.SandboxDir, memory *bool) (r record, err error) {
	if w := &b.record.Settings.Workspace; w.SnapshotStrategy == rpc.SnapshotLive {
		return r, fault.New(rpc.CodeConflict, "make a sandbox on a copy of the directory", "the sandbox %s works in %s itself, which no checkpoint or fork can have", b.ID, w.Path)
	}
	if err := b.takeOverUnlessRunning(ctx); err != nil {
		return r, err
	}
	m := b.running()
	withMemory, err := b.withMemory(m, memory)
	if err != nil {
		return r, err
	}
	r = b.record.forCopy()
	r.Machine = machineRecord{}
	if withMemory {
		r.Machine = machineRecord{machineLayout: m.machineLayout, Features: m.Features(), Paused: true, Saved: true, IsCopy: true}
	}
	if err = b.inheritFromWorkspace(&r); err == nil {
		err = b.service.nameDrive(ctx, into, &r)
	}
	if err == nil {
		err = b.whileStill(context.WithoutCancel(ctx), m, func(ctx context.Context) error { return b.copyFiles(ctx, m, into, &r) })
	}
	if err != nil {
		return r, b.failedTo("copy", err)
	}
	return r, nil
}

// whileStill calls do while no process of the machine runs, and its workspace has all of its changes. m may be nil.
func (b *Sandbox) whileStill(ctx context.Context, m *machine, do func(context.Context) error) (err error) {
	if m == nil {
		return do(ctx)
	}
	wasSaved := !m.HasInstance()
	if err := b.recallForFiles(ctx, m); err != nil {
		return err
	}
	wasRunning := m.State() == sandbox.Running
	if wasRunning {
		if err := m.Freeze(); err != nil {
			return err
		}
	}
	err = m.commit(ctx)
	if b.record.Machine.Saved { // Its changes came out before. Any other machine has been saved by its helper just now.
		err = unlessDetached(err)
	}
	if err == nil {
		err = do(ctx)
	}
	switch {
	case wasRunning:
		_ = m.Thaw() // The copy is whole even if the machine is lost now.
	case wasSaved:
		_ = b.pause(m) // It stays frozen otherwise.
	}
	return err
}

func (b *Sandbox) copyFiles(ctx context.Context, m *machine, into store.SandboxDir, r *record) (err error) {
	s := b.service
	switch {
	case r.Machine.Saved && m.HasInstance():
		err = m.save(r.Drive)
	case r.Drive != "":
		err = s.Sandboxes.CopyVolume(ctx, b.record.Drive, r.Drive, r.Machine.Saved)
	}
	switch id := b.record.Settings.Workspace.ID; {
	case err != nil:
	case id != "":
		var tmpOf *sandbox.Sandbox
		if m != nil && !m.Copied && r.Drive == "" { // A drive has /tmp. A jail that is stopped has none, and one with a copy would not get it.
			tmpOf = m.Sandbox
		}
		err = s.Workspaces.Manager.CopyAsPrivate(ctx, b.owner, id, tmpOf, into)
	case r.hasPrivateWorkspace():
		err = s.Workspaces.Manager.CopyPrivate(ctx, b.dir, into)
	}
	return err
}

// inheritFromWorkspace gives the copy of a sandbox that names a workspace the settings which it has from there, and no longer the name.
func (b *Sandbox) inheritFromWorkspace(r *record) error {
	settings := &r.Settings
	id := settings.Workspace.ID
	if id == "" {
		return nil
	}
	w, err := b.service.Workspaces.Manager.Record(b.owner, id)
	if err != nil {
		return err
	}
	merged := rpc.RunJobRequest{Command: rpc.Command{Env: settings.Env}, Policy: settings.Policy, Limits: settings.Limits, Secrets: settings.Secrets, Backend: settings.Backend}
	if merged.Policy.Screen == nil && !b.service.Workspaces.Screens(auth.Caller{Name: b.owner}, id) {
		merged.Policy.Screen = new(false)
	}
	workspace.Apply(&w.Settings, &merged)
	merged.Policy.ArtifactGlobs, merged.Policy.ArtifactDenyGlobs = nil, nil
	settings.Env, settings.Policy, settings.Limits = merged.Command.Env, merged.Policy, merged.Limits
	settings.Workspace, r.ClonedFrom = rpc.Workspace{OwnPath: cmp.Or(settings.Workspace.OwnPath, w.Source, w.OwnPath)}, id
	return nil
}
