package live

import (
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

func randomName() string { return strings.ToLower(rand.Text()) }

// Create makes a sandbox, whole or not at all, and starts it. progress, unless nil, is told of the pull of its image.
func (s *Service) Create(ctx context.Context, caller auth.Caller, p *rpc.SandboxParams, progress func(rpc.Progress)) (*rpc.SandboxInfo, error) {
	id := cmp.Or(p.ID, rpc.SandboxID("sbx_"+randomName()[:16]))
	if err := request.CheckName("id", string(id)); err != nil {
		return nil, err
	}
	source := p.Workspace
	if err := request.NormalizeWorkspace(&source); err != nil {
		return nil, err
	}
	r := record{CreatedAt: store.Now(), Settings: p.SandboxSettings}
	if source.SnapshotStrategy == rpc.SnapshotLive {
		r.Settings.Workspace = source
	}
	checked, err := s.complete(ctx, caller, &r)
	if err != nil {
		return nil, err
	}
	secrets, err := takeSecrets(checked, &r.Settings)
	if err == nil {
		err = s.admit(caller, &r)
	}
	if err == nil {
		err = s.addImage(ctx, caller, &r, checked, progress)
	}
	if err != nil {
		return nil, err
	}
	b, err := s.claim(ctx, caller.Name, id)
	if err != nil {
		return nil, err
	}
	b.record, b.secrets = r, secrets
	b.inTurn(func() {
		if err = s.add(b); err == nil {
			err = b.build(ctx, caller, &source)
		}
		if err != nil {
			b.abandon()
		}
	})
	if err != nil {
		return nil, err
	}
	b.resetTimers()
	return b.info(), nil
}

// complete checks a new sandbox's settings, and fills in those that must never change. It returns what check does.
func (s *Service) complete(ctx context.Context, caller auth.Caller, r *record) (*rpc.RunJobRequest, error) {
	settings := &r.Settings
	if err := policy.MayWrite(s.Config()); err != nil {
		return nil, err
	}
	checked, c, err := s.check(ctx, caller, settings)
	if err != nil {
		return nil, err
	}
	if asked, bound := settings.Limits.MemoryMB, c.Sandboxes.MemoryMB(); asked != nil && *asked > bound {
		return nil, fault.With(fault.New(rpc.CodeLimitExceeded, "ask for less", "limits.memory_mb is %d, and all jobs and sandboxes together may have %d MiB (sandboxes.max_memory_mb)",
			*asked, bound), "field", "limits.memory_mb")
	}
	effective := request.Effective(checked.Limits, c.Ceilings())
	for i, limit := range wholeLimits(&settings.Limits) {
		*limit = *wholeLimits(&effective)[i]
	}
	settings.Backend, settings.Workspace.Files, settings.Mounts, settings.Environment = checked.Backend, nil, checked.Mounts, checked.Environment
	settings.IdleMS = cmp.Or(settings.IdleMS, new(int64(defaultIdleMS)))
	return checked, s.Sandboxes.CheckProfile(ctx, settings.Backend.Profile)
}

// admit refuses a new sandbox that the caller's budget or the host has no room for, before any work is done.
func (s *Service) admit(caller auth.Caller, r *record) error {
	if err := s.Budget.Check(caller.Payer()); err != nil {
		return err
	}
	if r.Settings.Workspace.ID == "" { // A sandbox is how a full workspace gets tidied.
		if err := s.Sandboxes.AdmitDisk(); err != nil {
			return err
		}
	}
	return s.admitMachine(*r.Settings.Limits.MemoryMB)
}

// claim makes the empty directory of a new sandbox, unless the id is taken or the caller has all that it may.
func (s *Service) claim(ctx context.Context, caller store.Caller, id rpc.SandboxID) (*Sandbox, error) {
	s.sweep(ctx, caller)
	parent := s.Store.CallerDir(caller)
	dir := parent.Sandbox(id)
	if err := os.MkdirAll(parent.Sandboxes(), 0o700); err != nil {
		return nil, err
	}
	counting, err := atomicfs.LockContext(ctx, parent.Sandboxes(), atomicfs.Exclusive)
	if err != nil {
		return nil, err
	}
	defer counting.Unlock()
	switch dirs, err := s.dirs(caller); {
	case err != nil:
		return nil, err
	case slices.Contains(dirs, dir):
		return nil, fault.With(fault.New(rpc.CodeConflict, "choose another id, or leave it out", "there is a sandbox %s already", id), "field", "id")
	case int64(len(dirs)) >= s.Config().Sandboxes.PerCaller():
		return nil, sandbox.OverBound("sandboxes.max_per_caller", "delete one", "you have %d sandboxes", len(dirs))
	}
	// The directory gets its name only once it is locked, or another call would take it for what a crash has left.
	draft := parent.NewSandbox()
	if err := os.MkdirAll(draft, 0o700); err != nil {
		return nil, err
	}
	lock, err := atomicfs.TryLock(draft, atomicfs.Exclusive)
	if err == nil {
		err = os.Rename(draft, string(dir))
	}
	if err != nil {
		lock.Unlock()
		return nil, err
	}
	return s.newSandbox(caller, dir, lock), nil
}

// build gives a sandbox that has only its directory its files, starts it, and records it as complete.
func (b *Sandbox) build(ctx context.Context, caller auth.Caller, source *rpc.Workspace) error {
	s, r := b.service, b.record
	var files *snapshot.Snapshot
	if source.SnapshotStrategy == rpc.SnapshotCopy && (source.Source == rpc.SourceLocalPath || source.Source == rpc.SourceInline) {
		release, err := snapshot.Hold(b.dir.Input().Content) // No collection knows of this snapshot.
		if err != nil {
			return err
		}
		defer s.Workspaces.Janitor.Wake() // The janitor removes the contents that only the copying needed.
		defer release()
		defer fstree.Remove(b.dir.Input().Path) //nolint:errcheck // What stays goes with the sandbox.
		if files, err = b.readInput(ctx, caller, source); err != nil {
			return err
		}
		defer files.Close()
		r.Withheld = files.Withheld[:min(len(files.Withheld), fstree.MaxExcluded)]
	}
	switch {
	case r.Drive != "": // The drive and the hold are recorded before they are made, so that no crash leaves one which nothing names.
		if err := b.save(r); err != nil {
			return err
		}
		if _, err := s.Sandboxes.Hold(ctx, assets.HoldID(r.Drive), r.Image.Top); err != nil {
			return b.explainBoot(err)
		}
	case r.Settings.Workspace.ID == "":
		if err := s.Workspaces.Manager.MakePrivate(ctx, b.dir, *r.Settings.Limits.DiskMB); err != nil {
			return err
		}
	}
	m, err := b.boot(ctx, caller, files)
	if err != nil {
		return err
	}
	b.attach(m)
	if err := s.Budget.Spend(caller.Payer(), "sandbox"); err != nil {
		return err
	}
	if m.withheld != nil {
		r.Withheld = m.withheld
	}
	r.Complete, r.Isolation = true, m.Isolation()
	r.setLifetime(*cmp.Or(r.Settings.LifetimeMS, new(int64)))
	return b.save(r)
}

// readInput stores the files that a sandbox starts with. It reads a directory with the caller's rights.
func (b *Sandbox) readInput(ctx context.Context, caller auth.Caller, source *rpc.Workspace) (*snapshot.Snapshot, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	o, err := b.service.Workspaces.InputOf(ctx, caller, source)
	if err != nil {
		return nil, workspace.ExplainInput(err)
	}
	if o.Source != nil {
		defer o.Source.Close()
	}
	o.Dir, o.MaxBytes = b.dir.Input(), *b.record.Settings.Limits.DiskMB<<20
	files, err := snapshot.Take(ctx, o)
	if err != nil {
		return nil, workspace.ExplainInput(err)
	}
	return files, nil
}

// abandon removes a sandbox whose creation has failed. What stays goes when a process next adopts it.
func (b *Sandbox) abandon() {
	if err := b.delete(); err != nil {
		b.service.Log.Error("cannot remove a sandbox that was not created", "sandbox", b.ID, "cause", err)
		b.end(notFound(b.ID))
		b.letGo()
	}
}
