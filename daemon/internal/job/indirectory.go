package job

import (
	"cmp"
	"context"
	"os"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/view"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// largeOutput is the size from which a change to a file that git ignores is taken for a build's, and is not kept.
const largeOutput = 1 << 20

// An inDirectory is the placement of a job in a new sandbox, in a directory of the host itself.
// Its changes are the difference between two snapshots, so they hold no credential that has appeared meanwhile.
type inDirectory struct {
	ownSandbox
	// afterwards is the directory for the second snapshot. It is opened with the first, since the caller may hang up.
	afterwards      fstree.Source
	closeAfterwards context.CancelFunc
}

func (p *inDirectory) reserve(ctx context.Context, caller auth.Caller) error {
	j := p.job
	return p.reserveWithInput(ctx, caller, func(ctx context.Context) (*view.LiveDir, error) {
		p.files = &snapshot.Snapshot{}
		live, err := view.Survey(ctx, j.service.Workspaces, caller, j.request, &j.request.Workspace, func(o snapshot.Options) (*snapshot.Snapshot, error) {
			o.MaxBytes = *j.limits.DiskMB << 20
			err := p.takeSnapshot(ctx, o)
			return p.files, err
		})
		if err == nil && j.request.Workspace.Since != "" {
			err = p.startFromEarlier(ctx, caller)
		}
		if err != nil {
			return nil, err
		}
		var open context.Context
		open, p.closeAfterwards = context.WithCancel(context.WithoutCancel(ctx))
		source, err := j.service.Workspaces.OpenProject(open, caller, j.request.Workspace.Path)
		if err == nil {
			p.afterwards = source
		}
		return live, err
	})
}

// startFromEarlier replaces the job's snapshot with that of the job which the request names.
func (p *inDirectory) startFromEarlier(ctx context.Context, caller auth.Caller) error {
	j := p.job
	run, result, err := j.service.ended(ctx, caller, j.request.Workspace.Since)
	if err != nil {
		return err
	}
	if earlier, err := run.Request(); err != nil || earlier.Workspace.Path != j.request.Workspace.Path || j.service.SelfContained {
		return cmp.Or[error](err, fault.Invalid("workspace.since", "must name a job on the same directory, in a store that is not self-contained"))
	}
	source, err := (&replay{dir: run.Dir, result: result}).input()
	if err != nil {
		return err
	}
	defer source.Close()
	return p.takeSnapshot(ctx, snapshot.Options{Source: source, MaxBytes: *j.limits.DiskMB << 20})
}

func (p *inDirectory) enqueue() func() error {
	wait, _ := p.getInLine()
	return wait
}

func (p *inDirectory) open() (s *sandbox.Sandbox, _ *failure) {
	spec, err := p.spec()
	if err == nil {
		s, err = p.job.service.Sandboxes.Open(p.job.ctx, spec)
	}
	if err != nil {
		return nil, p.job.unavailable(err)
	}
	return s, nil
}

func (p *inDirectory) copyIn(ctx context.Context, command *guestproto.Start) error {
	return p.prepare(ctx, command, nil, func() error { return nil })
}

// collect records the changes however the job has ended, since they are in the directory either way.
func (p *inDirectory) collect(exit guestproto.Exit, err error) {
	j := p.job
	if p.conclude(exit, err) {
		p.fetch(func(matches *guestproto.Scan) (int, error) { return j.keepArtifacts(matches, j.secrets.Finder()) })
	} else {
		j.service.Sandboxes.Destroy(j.sandbox)
	}
	if err := p.keepChanges(); err != nil {
		j.result.ChangesTruncated = true
		j.result.Error = cmp.Or(j.result.Error, fault.New(rpc.CodeArtifactCollectionFailed, "", "cannot record what the job has changed: %v", err))
	}
}

func (p *inDirectory) keepChanges() error {
	j := p.job
	o := workspace.OptionsFor(&j.request.Workspace, p.afterwards)
	o.Dir, o.Secrets, o.MaxBytes, o.SelfContained = j.run.Outcome(), j.secrets.Finder(), fstree.Unbounded, j.service.SelfContained
	o.Filter.SkipUnreadable = true               // Otherwise one chmod would keep all of the job's changes from being undone.
	release, err := snapshot.Hold(o.Dir.Content) // No collection knows of this snapshot.
	if err != nil {
		return err
	}
	defer release()
	defer fstree.Remove(o.Dir.Path) //nolint:errcheck // What stays goes with the run.
	ctx, cancel := context.WithTimeout(context.Background(), collectTimeout)
	defer cancel()
	if err := os.Mkdir(o.Dir.Path, 0o700); err != nil {
		return err
	}
	after, err := snapshot.Take(ctx, o)
	if err != nil {
		return err
	}
	defer after.Close()
	j.service.Janitor.Grew(after.Added)
	unknown := map[string]bool{}
	for _, path := range after.Absent {
		unknown[path] = true
	}
	before, now := p.files.Without(func(e *fstree.Entry) bool { return isVCS(e) || unknown[e.Path] }), after.Without(isVCS)
	isOutput, err := p.buildOutput(before, now)
	if err != nil {
		return err
	}
	set, err := changes.Between(before, now, nil, func(c fstree.Change) bool { return isOutput[c.Entry().Path] }, j.run.ChangesDir())
	if err == nil {
		j.result.Changes, j.result.ChangesTruncated = changes.ListSet(&set.ChangeSet)
	}
	return err
}

func isVCS(e *fstree.Entry) bool { return fstree.IsVCS(e.Path) }

// buildOutput returns the paths that git ignores, and that are new or large. They would take the room of the changes that matter.
func (p *inDirectory) buildOutput(before, after *snapshot.Snapshot) (map[string]bool, error) {
	var paths, questions []string
	for c := range fstree.Diff(before.Entries, after.Entries, fstree.SameHash) {
		if e := c.After; e != nil && c.Differs&fstree.InContent != 0 && (c.Before == nil || e.Size >= largeOutput) {
			paths, questions = append(paths, e.Path), append(questions, e.GitName())
		}
	}
	statuses, err := p.afterwards.GitStatus(questions)
	ignored := map[string]bool{}
	for i, status := range statuses {
		ignored[paths[i]] = status.Ignored
	}
	return ignored, err
}

func (p *inDirectory) release() {
	p.ownSandbox.release()
	if p.afterwards != nil {
		p.afterwards.Close()
	}
	if p.closeAfterwards != nil {
		p.closeAfterwards()
	}
}
