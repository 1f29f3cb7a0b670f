package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxRecorded bounds the snapshot of a persistent workspace. A job on a larger one runs without.
const maxRecorded = 1 << 30

// tidying are the programs that may run in a full workspace.
var tidying = strings.Fields("rm rmdir unlink truncate chmod find xargs ls du df stat sort head tail wc cd pwd echo true")

// A stay is a job's time in a persistent workspace.
type stay struct {
	*workspace.Workspace
	before workspace.Usage
	// copied is set if the sandbox works on a copy, whose changes are taken back at the end.
	copied bool
	watch  *changes.Watch // nil if the job has no snapshot
}

// inPlace is false for a replay, which runs on a copy of what the first job found.
func (j *job) inPlace() bool {
	return j.request.Workspace.Source == rpc.SourceWorkspace && j.replay == nil
}

func (j *job) leave() {
	if j.stay != nil {
		j.stay.Close()
	}
}

func (j *job) writes() bool { return j.request.Policy.WritePolicy != rpc.WriteReadOnly }

// enter opens the job's workspace and builds a sandbox on it, or fails the job.
// Either way, leave must follow.
func (e *Engine) enter(j *job) *helper.Sandbox {
	w, err := e.workspaces.Open(j.ctx, j.run.Caller, j.request.Workspace.ID)
	if err != nil {
		j.setupFailed(rpc.StatusSetupFailed, fault.From(err, rpc.CodeSnapshotFailed, ""))
		return nil
	}
	j.stay, j.env = &stay{Workspace: w}, workspace.Env(w.ID, &w.Settings, j.request.Command.TTY)
	sandbox, err := e.sandboxOn(j)
	if err != nil {
		j.setupFailed(rpc.StatusBackendUnavailable, e.unavailable(j.request.Backend.Kind, err))
		return nil
	}
	if j.stay.before, err = w.Usage(); err != nil {
		j.fail(rpc.StatusSetupFailed, storeFault(err))
	} else if j.stay.before.Full() && j.writes() && !e.onlyTidies(j.request) {
		denial := w.OverQuota("it is full, so only commands such as rm and du run")
		j.result.PolicyDecision = policy.Refuse(j.result.PolicyDecision, denial)
		j.fail(rpc.StatusPolicyDenied, denial)
	} else {
		e.recordInput(j)
		return sandbox
	}
	e.destroy(sandbox)
	return nil
}

// sandboxOn mounts the workspace where it can.
func (e *Engine) sandboxOn(j *job) (*helper.Sandbox, error) {
	spec, w := specFor(j.request, j.state.Image, &j.limits), j.stay
	if err := checkProfile(spec); err != nil {
		return nil, err
	}
	if spec.Kind != helper.MicroVM && (w.Volume != "" || e.Helper == nil) {
		mounting := spec
		if mounting.Volume = w.Volume; w.Volume == "" {
			mounting.Folder = w.Folder()
		}
		sandbox, err := e.Sandboxes.Create(j.ctx, mounting)
		if problem, ok := errors.AsType[*helper.Problem](err); !ok || !problem.CopyInstead {
			return sandbox, err
		}
	}
	if w.copied = true; j.writes() {
		if err := w.TakeTurn(j.ctx); err != nil {
			return nil, err
		}
	}
	return e.Sandboxes.Create(j.ctx, spec)
}

func (e *Engine) onlyTidies(r *rpc.RunJobRequest) bool {
	narrowed := *r
	narrowed.Policy.AllowedCommands = tidying
	_, denial := policy.Decide(e.Config(), &narrowed)
	return denial == nil
}

// recordInput takes the snapshot, for the job's changes and a replay. No file may
// keep a command from running, or none could mend it.
func (e *Engine) recordInput(j *job) {
	watch := &changes.Watch{Folder: j.stay.Top}
	filter := filterOf(&j.request.Workspace)
	filter.Exclude = slices.Concat(filter.Exclude, []string{"**/.gitconfig", "**/.task_env_*"})
	files, err := take(j.ctx, j.run, snapshot.Options{
		Source: watch, Filter: filter, CacheKey: "workspace " + string(j.stay.ID), MaxBytes: min(*j.limits.DiskMB<<20, maxRecorded),
		RunDir: string(j.run.Folder), SelfContained: e.SelfContained,
	})
	if err != nil {
		j.result.PolicyDecision.Messages = append(slices.Clip(j.result.PolicyDecision.Messages),
			fault.Clip(fmt.Sprint("the job has no snapshot, and so no changes or replay: ", err)))
		return
	}
	e.janitor.Grew(files.Added)
	j.files, j.stay.watch = files, watch
	j.noteSnapshot()
}

// lend is Session.Fill for a stay.
func (s *stay) lend(session *guest.Session) error {
	if !s.copied {
		return nil
	}
	if err := session.Lend(guestproto.PartWorkspace, s.Top); err != nil {
		return err
	}
	return session.Lend(guestproto.PartHome, s.Home)
}

// watchQuota stops a job that takes a folder past its quota, which no kernel holds it to.
// It spends at most a tenth of the time on looking.
func (j *job) watchQuota(running context.Context) {
	for {
		began := time.Now()
		if usage, err := j.stay.Usage(); err == nil && j.stay.overran(usage) {
			j.stop(errOverLimit)
			return
		}
		select {
		case <-running.Done():
			return
		case <-time.After(max(diskCheck, 9*time.Since(began))):
		}
	}
}

func (s *stay) overran(now workspace.Usage) bool { return now.Full() && now.Used > s.before.Used }

// takeBack keeps the job's work.
func (j *job) takeBack() error {
	s := j.stay
	if !s.copied || !j.writes() {
		return nil
	}
	for part, folder := range [...]*tree.Folder{guestproto.PartWorkspace: s.Top, guestproto.PartHome: s.Home} {
		usage, err := s.Usage()
		if err == nil {
			err = j.session.TakeBack(guestproto.Part(part), folder, max(usage.Room, 0))
		}
		if err != nil {
			return s.Explain(err, "not all of the job's work was kept")
		}
	}
	return nil
}

func (j *job) hitDisk() {
	if r := j.result; !slices.Contains(r.LimitsHit, rpc.LimitDisk) {
		r.LimitsHit = append(r.LimitsHit, rpc.LimitDisk)
	}
}

// compare finds the changes, and says if the job has run into the quota.
func (j *job) compare() error {
	s, r := j.stay, j.result
	if usage, err := s.Usage(); err == nil && s.overran(usage) {
		j.hitDisk()
		r.Error = cmp.Or(r.Error, s.OverQuota("the job has filled it"))
	}
	if r.ChangesTruncated = true; s.watch == nil {
		return nil
	}
	scan, err := s.watch.Compare(j.files)
	if err != nil {
		return nil //nolint:nilerr // the job has left something unreadable, as it may
	}
	r.Changes, r.ChangesTruncated = changes.List(scan, j.files)
	return changes.Keep(s.watch, scan, j.files, j.run.Path(changes.Folder))
}
