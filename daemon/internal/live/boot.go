package live

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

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
	r, c, err := b.request(ctx, trial())
	if err == nil {
		err = request.Normalize(r, c.Ceilings())
	}
	if err != nil {
		return nil, err
	}
	shown, withheld, err := b.openView(ctx, caller, r)
	if err != nil {
		return nil, err
	}
	defer shown.Close()
	for {
		m := &machine{manager: b.service.Sandboxes, readOnly: r.Policy.WritePolicy == rpc.WriteReadOnly, withheld: withheld, ownPath: request.OwnPath(&r.Workspace), connections: semaphore.NewWeighted(maxConnections)}
		err := (&boot{m, b, r, shown, input}).run(ctx)
		m.notes = shown.Notes
		if err == nil {
			return m, nil
		}
		m.close(err)
		switch {
		case b.owned.Err() != nil:
			return nil, context.Cause(b.owned)
		case !workspace.MustReopen(err): // That happens once for each helper that dies meanwhile.
			return nil, b.explainBoot(err)
		}
	}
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

func (b *boot) openWorkspace(ctx context.Context) (err error) {
	workspaces, r := b.live.service.Workspaces.Manager, &b.live.record
	switch id := r.Settings.Workspace.ID; {
	case r.Drive != "" && id == "":
		return nil
	case id == "":
		b.workspace, err = workspaces.OpenPrivate(ctx, b.live.dir)
	default:
		if b.workspace, err = workspaces.Open(ctx, b.live.owner, id); err == nil {
			err = b.workspace.NoteSecrets(ctx, b.request.Secrets)
		}
	}
	if err == nil {
		err = b.workspace.Whole()
	}
	if err == nil && b.input != nil {
		err = b.workspace.Fill(ctx, b.input)
	}
	if err == nil {
		err = b.workspace.BeginJob(ctx)
	}
	if err != nil {
		return fault.From(err, rpc.CodeInternal, "")
	}
	return nil
}

func (b *boot) openSandbox(ctx context.Context) error {
	r := &b.live.record
	spec, err := b.manager.SpecFor(b.request, r.Image, &b.request.Limits)
	if err != nil {
		return err
	}
	spec.Live = true
	spec.OwnWorkspace = spec.OwnWorkspace && b.workspace != nil // Otherwise /workspace is a directory of the root, like any other.
	if r.Drive != "" {
		spec.Drive, spec.NewDrive, spec.Limits.DiskMB = r.Drive, !r.Complete, *r.Settings.Limits.DiskMB
	}
	if err := b.view.Complete(ctx, &spec); err != nil {
		return err
	}
	if err := b.open(ctx, spec); err != nil {
		return err
	}
	if err := b.WatchHelper(); err != nil {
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
		b.copy = b.workspace.NewCopy(b.Sandbox, spec)
	}
	return err
}

func (b *boot) fill(ctx context.Context) error {
	switch {
	case b.copy != nil:
		err := b.copy.In(ctx)
		if b.readOnly {
			b.copy.OnlyHome()
		}
		if _, isFull := errors.AsType[*fstree.LeftOut](err); isFull && b.live.record.Complete { // A command can make room, and the next call brings the rest.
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
	settings.Network = &sandbox.Network{Rules: egress.Rules{Access: accessUnder(b.live.service.Config(), &b.request.Policy), Secrets: b.request.Secrets}}
	settings.Live = &guestproto.Live{MemoryBytes: *b.request.Limits.MemoryMB << 20, Disk: b.Features().Disk, Sync: b.live.record.Drive != ""}
	if err := b.Configure(ctx, settings); err != nil {
		return err
	}
	return b.RouteNetwork(ctx)
}
