package job

import (
	"errors"
	"io/fs"
	"os"

	"github.com/agent-runner/agent-runner/daemon/internal/job/record"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// recoverRuns recovers every unfinished run. One that is damaged harms no other.
func (s *Service) recoverRuns() error {
	runs, err := s.Store.Unfinished()
	allExpected := make(chan struct{})
	defer close(allExpected)
	for _, run := range runs {
		if err := s.recoverOne(run, errInterrupted, allExpected); err != nil {
			s.Log.Error("cannot recover a job", "job_id", run.ID, "caller", run.Caller, "cause", err)
		}
	}
	return err
}

// recoverRun deals with a run if no process holds it. A submitted job that is still queued waits for a daemon, and so
// does a command that may still be running, unless the cause is a cancel. Any other job ends with the cause.
func (s *Service) recoverRun(run *store.Run, cause error) error {
	alone := make(chan struct{})
	close(alone)
	return s.recoverOne(run, cause, alone)
}

// recoverOne is recoverRun. No command is rejoined before allExpected is closed.
func (s *Service) recoverOne(run *store.Run, cause error, allExpected <-chan struct{}) error {
	err := run.Lock()
	if errors.Is(err, store.ErrBusy) {
		return nil
	}
	var state *store.State
	if err == nil {
		state, err = run.Salvage()
	}
	if errors.Is(err, fs.ErrNotExist) { // The run was never accepted, is half deleted, or was lost to a power cut.
		if _, err := run.State(); err == nil {
			s.Log.Warn("a job is dropped, as its request did not reach the disk", "job_id", run.ID, "caller", run.Caller)
		}
		return run.Delete()
	}
	var j *job
	if err == nil {
		j, err = s.adopt(run, state)
	}
	if j == nil || err != nil {
		run.Unlock()
		return err
	}
	resumable := state.Status == rpc.StatusQueued && state.Detached && !errors.Is(cause, errCancelled)
	if resumable && len(j.request.Secrets) > 0 {
		resumable, cause = false, errSecretsLost
	}
	if resumable && j.request.Workspace.SnapshotStrategy == rpc.SnapshotLive { // Its snapshot no longer shows what the job would start from.
		resumable = false
	}
	outlasts := state.Status == rpc.StatusRunning && state.Outlasting != nil && !errors.Is(cause, errCancelled)
	if (resumable || outlasts) && (!s.daemon.Load() || s.jobs.currentStage() != serving) {
		run.Unlock()
		return nil
	}
	if outlasts {
		j.live = &live.Command{Request: j.request, Background: state.Outlasting.Background, Untimed: state.Outlasting.Untimed}
		j.place = placementOf(j)
	}
	if other, err := j.register(); other != nil || err != nil { // A repeated request is looking at the run, or the service is closing.
		run.Unlock()
		return nil //nolint:nilerr // The run is as it was, for the next look.
	}
	j.enter(accepted)
	if resumable {
		j.charged = true
		_ = j.held.Take(j.weight()) // The job has been accepted, whatever the bound is now.
		j.launch()
		return nil
	}
	j.input.lost = j.request.Command.Interactive && state.Status == rpc.StatusRunning
	if outlasts {
		j.launchRejoined(allExpected)
		return nil
	}
	j.result.ChangesTruncated = state.Status == rpc.StatusRunning
	j.fail(j.stopped(cause))
	return j.finish()
}

// adopt returns the job of a locked run, or nil if the run has a result already.
func (s *Service) adopt(run *store.Run, state *store.State) (*job, error) {
	_ = os.Remove(run.CancelFIFO()) // Most runs have none.
	result, err := run.Result()
	if err == nil {
		removeProgress(run)
		return nil, run.Conclude(state, result)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	r, err := run.Request()
	if err != nil {
		return nil, err
	}
	limits, ceilings := r.Limits, s.Config().Ceilings()
	if err := request.Normalize(r, ceilings); err != nil {
		return nil, err
	}
	r.Limits = limits // A profile may have left some limits unset, and they stay so.
	j := s.newJob(run, r, request.Effective(limits, ceilings), *state, origin{})
	j.result, err = record.Begin(r, state)
	return j, err
}
