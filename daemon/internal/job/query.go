package job

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/job/record"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/changes"
	"github.com/agent-runner/agent-runner/daemon/internal/store/chunk"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// find returns one of a caller's runs, and its job if this process has that. It recovers a run whose runner has died.
func (s *Service) find(ctx context.Context, caller auth.Caller, id rpc.JobID) (*store.Run, *job, error) {
	if err := request.CheckID(id); err != nil {
		return nil, nil, err
	}
	run := s.Store.Run(caller.Name, id)
	if caller.Confined() && !startedBy(run, caller) {
		return nil, nil, noSuchJob(id)
	}
	if j := s.jobs.find(run); j != nil {
		if _, err := j.await(ctx, accepted); err != nil {
			return nil, nil, err
		}
		if j.reached(accepted) {
			return run, j, nil
		}
	}
	state, err := run.State()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, noSuchJob(id)
	}
	if err == nil && !state.Status.Terminal() {
		err = s.recoverRun(s.Store.Run(caller.Name, id), errInterrupted)
		if j := s.jobs.find(run); j != nil && j.reached(accepted) { // The job has been resumed.
			return run, j, err
		}
	}
	return run, nil, err
}

// startedBy reports whether a confined caller has started a run, in its workspace.
func startedBy(run *store.Run, caller auth.Caller) bool {
	state, errState := run.State()
	r, errRequest := run.Request()
	return errState == nil && errRequest == nil && state.Via.Door == caller.Door && state.Via.Key == caller.Key && r.Workspace.ID == caller.Workspace
}

func noSuchJob(id rpc.JobID) error {
	return fault.With(fault.New(rpc.CodeNotFound, "job.list, or `agent-runner jobs`, lists your jobs", "there is no job %s", id), "job_id", string(id))
}

// resultOf returns a run's result so far. j is nil unless this process has the run.
func (s *Service) resultOf(run *store.Run, j *job) (*rpc.RunJobResult, error) {
	if j != nil && j.reached(retired) && j.result != nil {
		if j.stillQueued != nil {
			return nil, j.stillQueued
		}
		return j.result, nil
	}
	s.loading <- struct{}{}
	defer func() { <-s.loading }()
	if result, err := run.Result(); !errors.Is(err, fs.ErrNotExist) {
		return result, err
	}
	state, errState := run.State()
	r, errRequest := run.Request()
	if errors.Is(errState, fs.ErrNotExist) { // A drain has just given the job back to its caller.
		return nil, noSuchJob(run.ID)
	}
	if err := cmp.Or(errState, errRequest); err != nil {
		return nil, err
	}
	result, errBegin := record.Begin(r, state)
	stdout, errOut := output.Found(run.OutputPath(rpc.Stdout))
	stderr, errErr := output.Found(run.OutputPath(rpc.Stderr))
	if err := cmp.Or(errBegin, errOut, errErr); err != nil {
		return nil, err
	}
	if state.Status.Terminal() { // The job has ended while we looked, or has lost its result.
		return run.Result()
	}
	result.Stdout, result.Stderr = stdout.Summary(), stderr.Summary()
	if j != nil && j.reached(running) {
		result.Network = j.networkReport()
		for i, o := range [...]*rpc.Output{&result.Stdout, &result.Stderr} {
			total := j.output.capture(streams[i]).Total()
			o.Truncated, o.TotalBytes = total > o.TotalBytes, max(total, o.TotalBytes)
		}
	}
	limits := request.Effective(r.Limits, s.Config().Ceilings())
	return result, record.Fit(result, stdout, stderr, *limits.MaxRunRecordBytes)
}

// ended returns a run that has its terminal result.
func (s *Service) ended(ctx context.Context, caller auth.Caller, id rpc.JobID) (*store.Run, *rpc.RunJobResult, error) {
	run, j, err := s.find(ctx, caller, id)
	if err != nil {
		return nil, nil, err
	}
	result, err := s.resultOf(run, j)
	if err == nil && !result.Status.Terminal() {
		err = notEnded(id, result.Status)
	}
	return run, result, err
}

func notEnded(id rpc.JobID, status rpc.Status) error {
	return fault.New(rpc.CodeConflict, "wait for it, or cancel it", "job %s is still %s", id, status)
}

// List returns a page of the caller's jobs. The operator may ask for another caller's, or for everyone's.
func (s *Service) List(_ context.Context, caller auth.Caller, p *rpc.ListParams) (*rpc.JobList, error) {
	if p.Status != "" {
		if err := request.Enum("status", &p.Status, rpc.StatusQueued, rpc.StatusRunning, rpc.StatusCompleted, rpc.StatusPolicyDenied,
			rpc.StatusTimedOut, rpc.StatusCancelled, rpc.StatusSetupFailed, rpc.StatusBackendUnavailable, rpc.StatusInterrupted); err != nil {
			return nil, err
		}
	}
	size, err := request.PageSize(p.Limit)
	if err != nil {
		return nil, err
	}
	switch {
	case p.All && p.Caller != "":
		return nil, fault.Invalid("caller", "does not go with all")
	case p.All:
		if err := mayOversee(caller); err != nil {
			return nil, err
		}
		return s.Store.ListAcross(s.Store.Callers(), p.Status, size, p.Cursor)
	case p.Caller != "":
		owner, err := s.actingFor(caller, p.Caller)
		if err != nil {
			return nil, err
		}
		return s.Store.ListAcross([]store.Caller{owner.Name}, p.Status, size, p.Cursor)
	}
	return s.Store.List(caller.Name, p.Status, size, p.Cursor)
}

// mayOversee refuses other callers' jobs to all but the operator, and also to the model behind an operator's MCP server.
func mayOversee(caller auth.Caller) error {
	if !caller.Operator() || caller.Door == rpc.DoorMCP {
		return fault.New(rpc.CodeUnauthorized, "call as root", "other callers' jobs are for the operator")
	}
	return nil
}

// actingFor returns whose jobs a call is about: the caller that it names, if any, and otherwise its own.
func (s *Service) actingFor(caller auth.Caller, name string) (auth.Caller, error) {
	if name == "" || name == caller.Payer().String() {
		return caller, nil
	}
	if err := mayOversee(caller); err != nil {
		return caller, err
	}
	owner, known := s.Keys.OwnerNamed(name)
	if !known {
		return caller, fault.Invalid("caller", "must be a uid or the id of a server key; a public key's jobs are its owner's")
	}
	return auth.Caller{Name: owner}, nil
}

// Artifacts lists what was collected from a job, which is nothing until the job has ended.
func (s *Service) Artifacts(ctx context.Context, caller auth.Caller, p *rpc.JobParams) (*rpc.ArtifactList, error) {
	result, err := s.Get(ctx, caller, p)
	if err != nil {
		return nil, err
	}
	return &rpc.ArtifactList{JobID: p.JobID, Artifacts: result.Artifacts}, nil
}

// ReadArtifact returns a part of an artifact.
func (s *Service) ReadArtifact(ctx context.Context, caller auth.Caller, p *rpc.ReadArtifactParams) (*rpc.Chunk, error) {
	f, err := s.OpenArtifact(ctx, caller, p.JobID, p.Path)
	if err != nil {
		return nil, err
	}
	return chunk.Read(f, p.Offset, p.Length)
}

// OpenArtifact returns a whole artifact.
func (s *Service) OpenArtifact(ctx context.Context, caller auth.Caller, id rpc.JobID, path string) (*os.File, error) {
	run, _, err := s.find(ctx, caller, id)
	if err != nil {
		return nil, err
	}
	if !fstree.ValidShortPath(path) {
		return nil, fault.Invalid("path", "%.200q is not an artifact's path", path)
	}
	return chunk.Open(filepath.Join(run.ArtifactsDir(), path), fault.New(rpc.CodeNotFound, "job.artifacts lists them", "job %s has no artifact %q", id, path))
}

// ReadChange returns a part of a changed file's old or new content.
func (s *Service) ReadChange(ctx context.Context, caller auth.Caller, p *rpc.ReadChangeParams) (*rpc.Chunk, error) {
	run, _, err := s.find(ctx, caller, p.JobID)
	if err != nil {
		return nil, err
	}
	if err := run.CheckNotPurged(); err != nil {
		return nil, err
	}
	hash, err := fstree.ParseHash(p.SHA256)
	if err != nil {
		return nil, fault.Invalid("sha256", "want 64 hexadecimal digits")
	}
	missing := fault.New(rpc.CodeNotFound, "job.changes lists them", "job %s kept no file with the hash %s", p.JobID, hash)
	openOld := func() (io.ReadCloser, error) {
		_, set, err := s.changeSet(ctx, caller, p.JobID)
		if err != nil {
			return nil, err
		}
		before, err := snapshot.Load(run.Snapshot())
		if errors.Is(err, fs.ErrNotExist) {
			return nil, missing
		}
		if err != nil {
			return nil, err
		}
		defer before.Close() // A content that is open stays readable.
		return changes.OpenOld(set, before, hash)
	}
	return chunk.ReadChange(run.ChangesDir(), hash, openOld, p.Offset, p.Length, missing)
}

// Changes returns what a job did to its workspace.
func (s *Service) Changes(ctx context.Context, caller auth.Caller, p *rpc.JobParams) (*rpc.ChangeSet, error) {
	_, set, err := s.changeSet(ctx, caller, p.JobID)
	return set, err
}

func (s *Service) changeSet(ctx context.Context, caller auth.Caller, id rpc.JobID) (*store.Run, *rpc.ChangeSet, error) {
	run, result, err := s.ended(ctx, caller, id)
	if err != nil {
		return nil, nil, err
	}
	if err := run.CheckNotPurged(); err != nil {
		return nil, nil, err
	}
	r, errRequest := run.Request()
	set, errSet := changes.Load(run.ChangesDir(), result)
	if err := cmp.Or(errRequest, errSet); err != nil {
		return nil, nil, err
	}
	set.Source = r.Workspace.Path
	return run, set, nil
}

// Diff returns a job's changes as a patch.
func (s *Service) Diff(ctx context.Context, caller auth.Caller, p *rpc.JobParams) (*rpc.Diff, error) {
	run, set, err := s.changeSet(ctx, caller, p.JobID)
	if err != nil {
		return nil, err
	}
	before := &snapshot.Snapshot{}
	if slices.ContainsFunc(set.Files, func(c rpc.FileChange) bool { return c.Before != nil }) {
		if before, err = snapshot.Load(run.Snapshot()); err != nil {
			return nil, err
		}
		defer before.Close()
	}
	return changes.Diff(set, run.ChangesDir(), before)
}
