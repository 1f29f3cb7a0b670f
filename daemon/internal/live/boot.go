package live

import (
	"context"
	"errors"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/view"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// bootTimeout bounds a start, with the copying of its files.
const bootTimeout = 10 * time.Minute

// A boot is the making of one machine.
type boot struct {
	*machine
	live    *Sandbox
	request *rpc.RunJobRequest
	view    *view.View
	// input, unless nil, has the files that a new sandbox starts with.
	input *snapshot.Snapshot
}

// boot returns a machine in which a command could run. input is for a new sandbox, and may be nil.
func (b *Sandbox) boot(ctx context.Context, caller auth.Caller, input *snapshot.Snapshot) (*machine, error) {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	defer context.AfterFunc(b.owned, cancel)()
	r, err := b.machineRequest(ctx)
	if err != nil {
		return nil, err
	}
	shown, withheld, err := b.openView(ctx, caller, r)
	if err != nil {
		return nil, err
	}
	defer shown.Close()
	for {
		m := b.service.newMachine(machineLayout{ReadOnly: r.Policy.WritePolicy == rpc.WriteReadOnly, OwnPath: request.OwnPath(&r.Workspace)})
		err := (&boot{m, b, r, shown, input}).run(ctx)
		m.notes, m.withheld = shown.Notes, withheld
		if err == nil {
			return m, nil
		}
		m.close(err)
		if ctx.Err() != nil { // The helper may have finished a machine that nobody was waiting for.
			b.destroyKept(ctx)
		}
		switch {
		case b.owned.Err() != nil:
			return nil, context.Cause(b.owned)
		case !workspace.MustReopen(err): // That happens once for each helper that dies meanwhile.
			return nil, b.explainBoot(err)
		}
	}
}

// machineRequest returns the normalised request by which a machine is built.
func (b *Sandbox) machineRequest(ctx context.Context) (*rpc.RunJobRequest, error) {
	r, c, err := b.request(ctx, trial())
	if err != nil {
		return nil, err
	}
	return r, request.Normalize(r, c.Ceilings())
}

// openView opens what the sandbox sees of the host. A live directory is examined anew, and withheld has the first of its credentials.
func (b *Sandbox) openView(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest) (_ *view.View, withheld []string, err error) {
	settings, workspaces := &b.record.Settings, b.service.Workspaces
	r.Mounts, r.Environment = settings.Mounts, settings.Environment
	var live *view.LiveDir
	if w := &settings.Workspace; w.SnapshotStrategy == rpc.SnapshotLive {
		release, err := snapshot.Hold(b.dir.Input().Content) // No collection knows of this snapshot.
		if err != nil {
			return nil, nil, err
		}
		defer release()
		defer fstree.Remove(b.dir.Input().Path) //nolint:errcheck // What stays goes with the sandbox.
		live, err = view.Survey(ctx, workspaces, caller, r, w, func(o snapshot.Options) (*snapshot.Snapshot, error) {
			o.Dir, o.MaxBytes = b.dir.Input(), *settings.Limits.DiskMB<<20
			files, err := snapshot.Take(ctx, o)
			if err == nil {
				withheld = files.Withheld[:min(len(files.Withheld), fstree.MaxExcluded)]
			}
			return files, err
		})
		if err != nil {
			return nil, nil, workspace.ExplainInput(err)
		}
	}
	shown, err := view.Open(ctx, workspaces, caller, r, live)
	return shown, withheld, err
}

func (b *Sandbox) explainBoot(err error) error {
	if failure, ok := errors.AsType[*guestproto.Failure](err); ok && failure.Cause == guestproto.CauseView {
		return fault.New(rpc.CodeSnapshotFailed, "check the targets of the mounts", "cannot give the sandbox its directories: %v", err)
	}
	if failure, ok := errors.AsType[*guestproto.Failure](err); ok && failure.Cause == guestproto.CauseFiles {
		return fault.New(rpc.CodeSnapshotFailed, "if it has no space, raise limits.disk_mb", "cannot fill the workspace: %v", err)
	}
	if failure, ok := errors.AsType[*guestproto.Failure](err); ok && failure.Cause == guestproto.CauseUser {
		return fault.From(err, rpc.CodeUserNotFound, sandbox.UserHint)
	}
	return b.service.Sandboxes.Unavailable(b.record.Settings.Backend.Kind, err)
}

func (b *boot) run(ctx context.Context) error {
	for _, step := range []func(context.Context) error{b.openWorkspace, b.openSandbox, b.fill, b.setUp} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// openWorkspace returns nil for a sandbox that has all of its files on a drive.
func (b *Sandbox) openWorkspace(ctx context.Context) (w *workspace.Workspace, err error) {
	workspaces := b.service.Workspaces.Manager
	switch id := b.record.Settings.Workspace.ID; {
	case id != "":
		w, err = workspaces.Open(ctx, b.owner, id)
	case b.record.hasPrivateWorkspace():
		w, err = workspaces.OpenPrivate(ctx, b.dir)
	}
	if w == nil {
		return nil, err
	}
	if err = w.Whole(); err == nil {
		err = w.BeginJob(ctx)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (b *boot) openWorkspace(ctx context.Context) (err error) {
	b.workspace, err = b.live.openWorkspace(ctx)
	if err == nil && b.live.record.Settings.Workspace.ID != "" {
		err = b.workspace.NoteSecrets(ctx, b.request.Secrets)
	}
	if err == nil && b.workspace != nil && b.input != nil {
		err = b.workspace.Fill(ctx, b.input)
	}
	if err != nil {
		return fault.From(err, rpc.CodeInternal, "")
	}
	return nil
}

// specFor returns what the provider is asked for, at a boot and at a resume alike.
func (b *Sandbox) specFor(ctx context.Context, request *rpc.RunJobRequest, shown *view.View) (helperproto.Spec, error) {
	r := &b.record
	spec, err := b.service.Sandboxes.SpecFor(request, r.Image, &request.Limits)
	if err != nil {
		return spec, err
	}
	spec.Live = true
	// Without a workspace, /workspace is a directory of the root, like any other.
	spec.OwnWorkspace = spec.OwnWorkspace && (r.Settings.Workspace.ID != "" || r.hasPrivateWorkspace())
	if r.Drive != "" {
		spec.Drive, spec.NewDrive, spec.Limits.DiskMB = r.Drive, b.isBlank, *r.Settings.Limits.DiskMB
	}
	if b.service.keepsSandboxes() {
		spec.Keep, spec.MaySave = b.keepID(), spec.Kind == helperproto.MicroVM && r.plainSecret() == ""
	}
	err = shown.Complete(ctx, &spec)
	return spec, err
}

func (b *boot) openSandbox(ctx context.Context) error {
	r := &b.live.record
	spec, err := b.live.specFor(ctx, b.request, b.view)
	if err != nil {
		return err
	}
	if err := b.open(ctx, spec); err != nil {
		return err
	}
	b.live.ownProcesses(b.machine)
	if err := b.live.entrust(b.machine); err != nil {
		return err
	}
	if err := b.AwaitBoot(ctx); err != nil {
		return err
	}
	if err := b.Require(b.request.Policy.Require); err != nil {
		return err
	}
	return b.UseImage(ctx, r.Image, r.Settings.User)
}

func (b *boot) open(ctx context.Context, spec helperproto.Spec) (err error) {
	if b.workspace != nil {
		if b.Sandbox, err = b.workspace.Mount(ctx, b.manager, spec); !errors.Is(err, workspace.ErrCannotMount) {
			return err
		}
	}
	if b.Sandbox, err = b.manager.Open(ctx, spec); err == nil && b.workspace != nil {
		b.copy, b.Copied = b.workspace.NewCopy(b.Sandbox, spec.HasUsers()), true
	}
	return err
}

func (b *boot) fill(ctx context.Context) error {
	switch {
	case b.copy != nil:
		err := b.copy.In(ctx)
		if b.ReadOnly {
			b.copy.OnlyHome()
		}
		if _, isFull := errors.AsType[*fstree.LeftOut](err); isFull && !b.live.isBlank { // A command can make room, and the next call brings the rest.
			return nil
		}
		return err
	case b.workspace == nil && b.input != nil:
		return b.CopyIn(ctx, fstree.NewPlan(nil, b.input.Entries, nil), b.input.ReadEach)
	}
	return nil
}

func (b *boot) setUp(ctx context.Context) error {
	var inherited *rpc.WorkspaceSettings
	if b.workspace != nil {
		inherited = &b.workspace.Settings
	}
	settings := b.view.Settings(inherited)
	settings.Network = &sandbox.Network{Rules: egress.Rules{
		Access: accessUnder(b.live.service.Config(), &b.request.Policy), Secrets: b.request.Secrets, AuthorityKey: b.live.record.AuthorityKey,
	}}
	settings.Live = &guestproto.Live{MemoryBytes: *b.request.Limits.MemoryMB << 20, Disk: b.Features().Disk, Sync: b.live.record.Drive != ""}
	if err := b.Configure(ctx, settings); err != nil {
		return err
	}
	return b.RouteNetwork(ctx)
}
