package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxRecorded bounds the snapshot of a persistent workspace. A job on a larger one runs without a snapshot.
	maxRecorded = 1 << 30
	// diskErrorNotice is how long the results of jobs mention that their workspace has been repaired.
	diskErrorNotice = 24 * time.Hour
)

// tidying are the programs that may run in a full workspace.
var tidying = strings.Fields("rm rmdir unlink truncate chmod find xargs ls du df stat sort cat grep head tail wc cd pwd echo true")

// An inWorkspace is the placement of a job in a new sandbox, on a persistent workspace. The sandbox mounts
// the workspace where it can. Otherwise the workspace is copied in, and the job's changes are copied out.
type inWorkspace struct {
	ownSandbox
	workspace *workspace.Workspace
	// before is the workspace's usage when the job started.
	before workspace.Usage
	// copy is nil unless the sandbox works on a copy. A job that may write then holds the workspace's turn.
	copy *workspace.Copy
	turn *workspace.Turn
	// filter is that of the job's snapshot.
	filter fstree.Filter
}

func (p *inWorkspace) writes() bool { return p.job.request.Policy.WritePolicy != rpc.WriteReadOnly }

func (p *inWorkspace) reserve(ctx context.Context, caller auth.Caller) error {
	err := p.ownSandbox.reserve(ctx, caller)
	if err == nil {
		p.openView(ctx, caller, nil)
	}
	return err
}

// enqueue has a job that will work on a copy wait for its turn first, so that it holds no slot meanwhile.
func (p *inWorkspace) enqueue() func() error {
	j := p.job
	if mounts := j.request.Backend.Kind != rpc.Firecracker && !request.HasUsers(j.request) && j.service.Config().Jail.Isolation != config.IsolationReduced; mounts || !p.writes() {
		wait, _ := p.getInLine()
		return wait
	}
	p.ensureTicket()
	p.lineUp()
	return func() error {
		if err := p.awaitTurn(j.queued); err != nil {
			return err
		}
		p.ticket.Ready()
		return p.ticket.Wait(j.queued)
	}
}

func (p *inWorkspace) lineUp() {
	p.turn = p.job.service.Workspaces.Manager.LineUp(p.job.run.Caller, p.job.request.Workspace.ID)
}

func (p *inWorkspace) awaitTurn(ctx context.Context) error {
	var timeout time.Duration
	if p.job.waitBriefly {
		timeout = p.job.timeout()
	}
	return p.turn.Wait(ctx, "job "+string(p.job.run.ID), timeout)
}

func (p *inWorkspace) open() (*sandbox.Sandbox, *failure) {
	j := p.job
	w, err := j.service.Workspaces.Manager.Open(j.ctx, j.run.Caller, j.request.Workspace.ID)
	if err != nil {
		return nil, setupFailed(fault.From(err, rpc.CodeSnapshotFailed, ""))
	}
	p.workspace = w
	s, err := p.openSandbox()
	if workspace.MustReopen(err) { // This happens once for each helper that dies meanwhile.
		w.Close()
		p.workspace = nil
		return p.open()
	}
	if err != nil {
		return nil, j.unavailable(err)
	}
	if f := p.begin(); f != nil {
		j.service.Sandboxes.Destroy(s)
		return nil, f
	}
	p.snapshotInput()
	return s, nil
}

func (p *inWorkspace) openSandbox() (*sandbox.Sandbox, error) {
	j, w := p.job, p.workspace
	sandboxes := j.service.Sandboxes
	spec, err := p.spec()
	if err != nil {
		return nil, err
	}
	if s, err := w.Mount(j.ctx, sandboxes, spec); !errors.Is(err, workspace.ErrCannotMount) {
		return s, err
	}
	if p.writes() && p.turn == nil { // Only now has the host turned out unable to mount the workspace.
		p.lineUp()
		if err := p.awaitTurn(j.ctx); err != nil {
			return nil, err
		}
	}
	s, err := sandboxes.Open(j.ctx, spec)
	if err == nil {
		p.copy = w.NewCopy(s, spec.HasUsers())
	}
	return s, err
}

// begin checks that the workspace can take the job, and tells it of the job.
func (p *inWorkspace) begin() *failure {
	j, w := p.job, p.workspace
	err := w.Whole()
	if err != nil {
		return setupFailed(fault.From(err, rpc.CodeConflict, ""))
	}
	if p.before, err = w.Usage(); err == nil {
		err = w.NoteSecrets(j.ctx, j.secrets)
	}
	if err == nil {
		err = w.BeginJob(j.ctx)
	}
	if err != nil {
		return setupFailed(fault.Store(err))
	}
	if p.before.Full() && p.writes() {
		narrowed := *j.request
		narrowed.Policy.AllowedCommands = tidying
		if _, denial := policy.Decide(j.service.Config(), &narrowed); denial != nil {
			return denied(w.OverQuota("it is full, so only commands such as rm and du run"))
		}
	}
	return nil
}

// snapshotInput records the workspace, for the job's changes and for a replay. A failure
// is only noted: if a file could keep a command from running, no command could mend it.
func (p *inWorkspace) snapshotInput() {
	j, w := p.job, p.workspace
	p.filter = workspace.FilterOf(&j.request.Workspace)
	p.filter.Exclude = slices.Concat(p.filter.Exclude, workspace.Hidden)
	secrets, err := w.Secrets()
	if err == nil {
		err = p.takeSnapshot(j.ctx, snapshot.Options{
			Source: w.Top, Filter: p.filter, CacheKey: "workspace " + string(w.ID), MaxBytes: min(*j.limits.DiskMB<<20, maxRecorded), Secrets: secrets,
		})
	}
	if err != nil {
		j.note(fault.Clip(fmt.Sprint("the job has no snapshot, and so no changes or replay: ", err)))
		return
	}
	p.noteSnapshot()
}

func (p *inWorkspace) copyIn(ctx context.Context, command *guestproto.Start) error {
	return p.prepare(ctx, command, &p.workspace.Settings, func() error {
		if p.copy == nil {
			return nil
		}
		return p.copy.In(ctx)
	})
}

func (p *inWorkspace) monitor(running context.Context, beside *monitors) {
	p.ownSandbox.monitor(running, beside)
	if p.workspace.Volume == "" && p.copy == nil {
		beside.after(diskCheck, func() { p.watchQuota(running) })
	}
}

// watchQuota stops a job that takes a directory past its quota, which no kernel holds it to.
// It spends at most a tenth of the time on looking.
func (p *inWorkspace) watchQuota(running context.Context) {
	for {
		began := time.Now()
		if p.overran() {
			p.job.stop(errOverLimit)
			return
		}
		if sleep(running, max(diskCheck, 9*time.Since(began))) != nil {
			return
		}
	}
}

// overran reports whether the job has made the workspace grow past its quota.
func (p *inWorkspace) overran() bool {
	now, err := p.workspace.Usage()
	return err == nil && now.Full() && now.Used > p.before.Used
}

func (p *inWorkspace) collect(exit guestproto.Exit, err error) {
	j, w := p.job, p.workspace
	if !p.conclude(exit, err) {
		return
	}
	w.EndJob()
	p.fetch(p.keepFiles)
	if past := w.DiskError(); past != nil && time.Since(past.At) < diskErrorNotice {
		j.note("at " + past.At.Format(time.RFC3339) + " " + past.Message)
	}
	if p.writes() {
		if err := w.Confirm(j.ctx, nil); err != nil {
			j.loseWrites(fault.Store(err))
			return
		}
	}
	j.confirmDisk()
}

func (p *inWorkspace) keepFiles(matches *guestproto.Scan) (refused int, _ error) {
	j, w := p.job, p.workspace
	if p.copy != nil && p.writes() {
		if err := w.Explain(p.copy.Out(context.Background()), "not all of the job's work was kept"); err != nil {
			return 0, err
		}
	}
	secrets, err := w.Secrets()
	if err != nil {
		return 0, err
	}
	if refused, err = j.keepArtifacts(matches, secrets); err != nil {
		return refused, err
	}
	if p.overran() {
		j.hit(rpc.LimitDisk)
		j.result.Error = cmp.Or(j.result.Error, w.OverQuota("the job has filled it"))
	}
	j.result.ChangesTruncated = true
	if p.files == nil {
		return refused, nil
	}
	scan, err := changes.InPlace(w.Top, p.filter, p.files.WithUnkept(w.Top))
	if err != nil {
		return refused, nil //nolint:nilerr // The job has left something unreadable, as it may.
	}
	p.listChanges(scan, secrets)
	return refused, changes.Keep(w.Top.Contents, scan, p.files, secrets, j.run.ChangesDir())
}

func (p *inWorkspace) release() {
	p.ownSandbox.release()
	if p.workspace != nil {
		p.workspace.Close()
	}
	p.turn.Release()
}
