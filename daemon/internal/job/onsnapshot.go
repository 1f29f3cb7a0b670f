package job

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/view"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// An onSnapshot is the placement of a job in a new sandbox, on a copy of its input.
// The job's changes are recorded, and reach no directory unless its caller applies them.
type onSnapshot struct {
	ownSandbox
	// plan has what the sandbox lacks of the snapshot.
	plan *fstree.Plan
}

func (p *onSnapshot) reserve(ctx context.Context, caller auth.Caller) error {
	j := p.job
	if j.agent != nil { // An agent has no files.
		p.ticket = j.service.agents.Readmit(caller.Name)
		return nil
	}
	return p.reserveWithInput(ctx, caller, func(ctx context.Context) (*view.LiveDir, error) { return nil, p.snapshotInput(ctx, caller) })
}

// reserveWithInput is reserve for a job whose input take stores in files.
func (o *ownSandbox) reserveWithInput(ctx context.Context, caller auth.Caller, take func(context.Context) (*view.LiveDir, error)) error {
	j := o.job
	if err := j.service.Sandboxes.AdmitDisk(); err != nil { // A job in a workspace is let in, since it may tidy that.
		return err
	}
	if err := o.reserve(ctx, caller); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(j.ctx, cancel)()
	defer j.service.Metrics.Took(metrics.Snapshot, time.Now())
	live, err := take(ctx)
	if err != nil {
		j.abort(snapshotFailure(err))
		return nil
	}
	o.noteSnapshot()
	o.noteWithheld()
	o.openView(ctx, caller, live)
	return nil
}

func (p *onSnapshot) snapshotInput(ctx context.Context, caller auth.Caller) (err error) {
	j := p.job
	w := &j.request.Workspace
	var o snapshot.Options
	switch {
	case w.Source == rpc.SourceNone && !j.service.SelfContained:
		p.files = &snapshot.Snapshot{}
		return nil
	case w.Source == rpc.SourceNone:
	case j.replay != nil:
		o.Source, err = j.replay.input()
	default:
		o, err = j.service.Workspaces.InputOf(ctx, caller, w)
	}
	if err != nil {
		return err
	}
	if o.Source != nil {
		defer o.Source.Close()
	}
	o.MaxBytes = *j.limits.DiskMB << 20
	return p.takeSnapshot(ctx, o)
}

func snapshotFailure(err error) *failure {
	explained := workspace.ExplainInput(err)
	if explained.Code == rpc.CodePathDenied {
		return denied(explained)
	}
	return setupFailed(explained)
}

// takeSnapshot stores the job's input, and sees to it that new objects reach the disk.
func (o *ownSandbox) takeSnapshot(ctx context.Context, options snapshot.Options) error {
	j := o.job
	options.Dir, options.SelfContained = j.run.Snapshot(), j.service.SelfContained
	if options.SelfContained { // The objects are then synced with the run's directory.
		return o.takeAndCount(ctx, options)
	}
	addition, err := j.run.AddContent()
	if err != nil {
		return err
	}
	if err := o.takeAndCount(ctx, options); err != nil {
		addition.Failed()
		return err
	}
	addition.Wrote(o.files.Written)
	return nil
}

func (o *ownSandbox) takeAndCount(ctx context.Context, options snapshot.Options) error {
	files, err := snapshot.Take(ctx, options)
	if err == nil {
		o.files = files
		o.job.service.Janitor.Grew(files.Added)
	}
	return err
}

// noteSnapshot puts the snapshot's hash into the job's record, with the paths that the snapshot leaves out.
func (o *ownSandbox) noteSnapshot() {
	j := o.job
	j.state.SnapshotSHA256 = o.files.Hash()
	j.result.Replay.WorkspaceSnapshotSHA256, j.result.Excluded = j.state.SnapshotSHA256, o.files.Excluded
}

func (o *ownSandbox) noteWithheld() {
	o.job.result.Withheld = o.files.Withheld[:min(len(o.files.Withheld), fstree.MaxExcluded)]
}

func (p *onSnapshot) enqueue() func() error {
	wait, granted := p.getInLine()
	if !granted && p.files != nil && len(p.files.Entries) > 0 { // A long queue must not hold every listing in memory.
		p.files.Close()
		p.files = nil
	}
	return wait
}

// load gets back the snapshot of a job that has waited.
func (p *onSnapshot) load() (err error) {
	j := p.job
	switch {
	case p.files != nil:
	case j.request.Workspace.Source == rpc.SourceNone:
		p.files = &snapshot.Snapshot{}
	default:
		if p.files, err = snapshot.Load(j.run.Snapshot()); err == nil {
			j.result.Excluded = p.files.Excluded
			p.noteWithheld()
		}
	}
	return err
}

func (p *onSnapshot) open() (s *sandbox.Sandbox, _ *failure) {
	j := p.job
	if err := p.load(); err != nil {
		return nil, setupFailed(fault.From(err, rpc.CodeSnapshotFailed, ""))
	}
	spec, err := p.spec()
	switch {
	case err != nil:
	case j.request.Workspace.ID == "":
		s, p.plan, err = j.service.Sandboxes.OpenOnLayer(j.ctx, spec, j.run.Caller, p.files)
	default: // The job replays one in a workspace, and a layer would outlive that workspace.
		s, err = j.service.Sandboxes.Open(j.ctx, spec)
		p.plan = fstree.NewPlan(nil, p.files.Entries, nil)
	}
	if err != nil {
		return nil, j.unavailable(err)
	}
	return s, nil
}

func (p *onSnapshot) copyIn(ctx context.Context, command *guestproto.Start) error {
	j := p.job
	var settings *rpc.WorkspaceSettings
	if id := j.request.Workspace.ID; id != "" { // A replay has its workspace's settings, unless that is gone.
		record, _ := j.service.Workspaces.Manager.Record(j.run.Caller, id)
		settings = &cmp.Or(record, &workspace.Record{}).Settings
	}
	return p.prepare(ctx, command, settings, func() error { return j.sandbox.CopyIn(ctx, p.plan, p.files.ReadEach) })
}

func (p *onSnapshot) collect(exit guestproto.Exit, err error) {
	j := p.job
	if !p.conclude(exit, err) {
		return
	}
	if errors.Is(context.Cause(j.ctx), errInterrupted) && j.result.Status == rpc.StatusInterrupted {
		j.result.ChangesTruncated = true // A runner that is stopping does not wait for files that nobody will lose.
	} else {
		p.fetch(p.keepFiles)
	}
	j.confirmDisk()
}

func (p *onSnapshot) keepFiles(scan *guestproto.Scan) (refused int, err error) {
	j := p.job
	secrets := j.secrets.Finder()
	p.listChanges(scan, secrets)
	if refused, err = j.keepArtifacts(scan, secrets); err != nil {
		return refused, err
	}
	return refused, changes.Keep(j.sandbox.Contents, scan, p.files, secrets, j.run.ChangesDir())
}
