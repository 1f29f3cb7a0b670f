package live

import (
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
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

func newID() rpc.SandboxID { return rpc.SandboxID("sbx_" + randomName()[:16]) }

// Create makes a sandbox, whole or not at all, and starts it. progress, unless nil, is told of the pull of its image.
func (s *Service) Create(ctx context.Context, caller auth.Caller, p *rpc.SandboxParams, progress func(rpc.Progress)) (*rpc.SandboxInfo, error) {
	id := cmp.Or(p.ID, newID())
	if err := request.CheckName("id", string(id)); err != nil {
		return nil, err
	}
	if p.Checkpoint != "" {
		return s.createFromCheckpoint(ctx, caller, id, p)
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
	secrets, err := r.takeSecrets(checked)
	if err == nil {
		err = s.admit(caller, &r)
	}
	if err == nil {
		err = s.addImage(ctx, caller, &r, checked, progress)
	}
	if err != nil {
		return nil, err
	}
	made, err := s.makeAll(ctx, caller, []rpc.SandboxID{id}, func(all []*Sandbox) error {
		all[0].begin(r, secrets)
		return all[0].build(ctx, caller, &source)
	})
	if err != nil {
		return nil, err
	}
	return made[0].info(), nil
}

// makeAll makes all of the sandboxes, or none. build has their turns. It must give each its record and its files, and start it.
func (s *Service) makeAll(ctx context.Context, caller auth.Caller, ids []rpc.SandboxID, build func([]*Sandbox) error) (all []*Sandbox, err error) {
	all, err = s.claim(ctx, caller.Name, ids)
	for _, b := range all {
		b.turn <- struct{}{}
		defer func() { <-b.turn }()
		close(b.adopted)
		err = cmp.Or(err, s.add(b))
	}
	if err == nil {
		err = build(all)
	}
	const action = "sandbox"
	paid := 0
	for err == nil && paid < len(all) {
		if err = s.Budget.Spend(caller.Payer(), action); err == nil {
			paid++
		}
	}
	if err == nil {
		err = inParallel(all, (*Sandbox).finish)
	}
	if err == nil {
		return all, nil
	}
	for range paid {
		_ = s.Budget.Refund(caller.Payer(), action) // The first error is what the caller needs to hear.
	}
	for _, b := range all {
		b.abandon()
	}
	return nil, err
}

// inParallel calls do for each sandbox until one has failed, and returns the first error.
func inParallel(all []*Sandbox, do func(*Sandbox) error) error {
	calls, failed := errgroup.WithContext(context.Background())
	calls.SetLimit(max(4, runtime.NumCPU()))
	for _, b := range all {
		calls.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return do(b)
		})
	}
	return calls.Wait()
}

// begin gives a new sandbox its record, which is not on the disk yet.
func (b *Sandbox) begin(r record, secrets secret.Set) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.record, b.secrets = r, secrets
}

// finish records a new sandbox as complete.
func (b *Sandbox) finish() error {
	r := b.record
	r.Complete = true
	r.setLifetime(*cmp.Or(r.Settings.LifetimeMS, new(int64)))
	return b.save(r)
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

// claim makes the empty directories of new sandboxes, unless an id is taken or the caller may not have so many more.
// After an error it returns those that it has made.
func (s *Service) claim(ctx context.Context, caller store.Caller, ids []rpc.SandboxID) (all []*Sandbox, _ error) {
	s.sweep(ctx, caller)
	if err := s.awaitAdoptAll(ctx); err != nil {
		return nil, err
	}
	_, _ = s.own(ctx, caller, ids[0]) // This waits for any other call that is removing what a crash has left under the id.
	parent := s.Store.CallerDir(caller)
	if err := os.MkdirAll(parent.Sandboxes(), 0o700); err != nil {
		return nil, err
	}
	counting, err := atomicfs.LockContext(ctx, parent.Sandboxes(), atomicfs.Exclusive)
	if err != nil {
		return nil, err
	}
	defer counting.Unlock()
	dirs, err := s.dirs(caller)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if slices.Contains(dirs, parent.Sandbox(id)) {
			return nil, fault.With(fault.New(rpc.CodeConflict, "choose another id, or leave it out", "there is a sandbox %s already", id), "field", "id")
		}
	}
	if most := s.Config().Sandboxes.PerCaller(); int64(len(dirs)+len(ids)) > most {
		return nil, sandbox.OverBound("sandboxes.max_per_caller", "delete one", "you have %d sandboxes, and may have %d", len(dirs), most)
	}
	for _, id := range ids {
		// A directory gets its name only once it is locked, or another call would take it for what a crash has left.
		draft := parent.NewSandbox()
		if err := os.MkdirAll(draft, 0o700); err != nil {
			return all, err
		}
		lock, err := atomicfs.TryLock(draft, atomicfs.Exclusive)
		if err == nil {
			err = os.Rename(draft, string(parent.Sandbox(id)))
		}
		if err != nil {
			lock.Unlock()
			return all, err
		}
		all = append(all, s.newSandbox(caller, parent.Sandbox(id), lock))
	}
	return all, nil
}

// build gives a sandbox that has only its directory its files, and starts it.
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
	err := s.nameDrive(ctx, b.dir, &r)
	if err == nil && r.hasPrivateWorkspace() {
		err = s.Workspaces.Manager.MakePrivate(ctx, b.dir, *r.Settings.Limits.DiskMB)
	}
	if err != nil {
		return err
	}
	b.isBlank = true
	m, err := b.boot(ctx, caller, files)
	if err != nil {
		return err
	}
	if m.withheld != nil {
		r.Withheld = m.withheld
	}
	b.noteState(func(own *record) { own.Withheld = r.Withheld })
	b.noteBoot(m)
	return nil
}

// nameDrive records a drive that is about to be made, so that no crash leaves one which nothing names, and holds the image beneath it.
// It does nothing for a record without a drive.
func (s *Service) nameDrive(ctx context.Context, dir store.SandboxDir, r *record) error {
	if r.Drive == "" {
		return nil
	}
	if err := r.write(dir); err != nil {
		return err
	}
	if err := s.Store.Sync(string(dir)); err != nil {
		return err
	}
	if _, err := s.Sandboxes.Hold(ctx, assets.HoldID(r.Drive), r.Image.Top); err != nil {
		return cmp.Or(sandbox.Explained(err, rpc.CodeBackendUnavailable, ""), fault.From(err, rpc.CodeBackendUnavailable, fault.HelperHint))
	}
	return nil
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
