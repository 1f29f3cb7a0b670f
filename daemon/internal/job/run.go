package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Run runs a job to its end. If ctx ends first, the job is cancelled.
func (s *Service) Run(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest, events rpc.Events) (*rpc.RunJobResult, error) {
	return s.run(ctx, caller, r, origin{}, events)
}

// RunInWorkspace is like Run, for a command that the workspace service has prepared.
func (s *Service) RunInWorkspace(ctx context.Context, caller auth.Caller, c *workspace.Command, events rpc.Events) (*rpc.RunJobResult, error) {
	return s.run(ctx, caller, c.Request, origin{waitBriefly: true, ssh: c.SSH}, events)
}

// RunScheduled runs a schedule's job to its end. agent is nil for a command.
func (s *Service) RunScheduled(caller auth.Caller, r *rpc.RunJobRequest, agent *Agent) (*rpc.RunJobResult, error) {
	return s.run(context.Background(), caller, r, origin{waitBriefly: true, agent: agent}, rpc.Events{})
}

// Submit accepts a job that outlives the call.
func (s *Service) Submit(ctx context.Context, caller auth.Caller, p *rpc.RequestParams) (*rpc.Submission, error) {
	j, err := s.accept(ctx, caller, p.Request, origin{detached: s.daemon.Load()})
	if errors.Is(err, store.ErrExists) {
		result, err := s.Get(ctx, caller, &rpc.JobParams{JobID: p.Request.JobID})
		if err != nil {
			return nil, err
		}
		return &rpc.Submission{JobID: result.JobID, Status: result.Status}, nil
	}
	if err != nil {
		return nil, err
	}
	submission := &rpc.Submission{JobID: j.run.ID, Status: j.result.Status}
	j.launch()
	return submission, nil
}

func (s *Service) run(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest, o origin, events rpc.Events) (*rpc.RunJobResult, error) {
	attach := func() (*rpc.RunJobResult, error) {
		return s.Attach(ctx, caller, &rpc.AttachParams{JobID: r.JobID}, events)
	}
	o.progress = events.Progress
	j, err := s.accept(ctx, caller, r, o)
	if errors.Is(err, store.ErrExists) { // The job is another call's, and this call only watches it.
		if events.Started != nil {
			events.Started(r.JobID)
		}
		return attach()
	}
	if err != nil {
		return nil, err
	}
	defer j.output.unwatch()
	defer context.AfterFunc(ctx, j.loseCaller)()
	// An exec process must be able to end with its host, so it never waits for its reader.
	if events.Output != nil && o.host == nil {
		j.output.watch = make(chan rpc.OutputChunk)
	}
	j.launch()

	wakeAt := running
	if events.Started == nil && events.Output == nil {
		wakeAt = retired
	}
	if live, _ := j.await(context.WithoutCancel(ctx), wakeAt); !live && j.result == nil && !j.isLeft {
		return nil, s.jobs.stopping()
	}
	if events.Started != nil {
		events.Started(r.JobID)
	}
	defer j.loseCaller() // The job is still running only if its output could not be sent.
	if events.Output != nil && o.host != nil {
		return attach()
	}
	for {
		select {
		case chunk := <-j.output.watch:
			if err := events.Output(chunk); err != nil {
				return nil, err
			}
		case <-j.output.abandoned.Done():
			return nil, context.Cause(ctx)
		case <-j.passed[retired]:
			for _, chunk := range j.output.backlog {
				if err := events.Output(chunk); err != nil {
					return nil, err
				}
			}
			if j.isLeft {
				return nil, goesOn(j.run.ID)
			}
			return j.result, nil
		}
	}
}

// loseCaller cancels a job whose call has ended. A command that has started in the background goes on, for nobody.
func (j *job) loseCaller() {
	if j.live == nil || !j.live.Background || !j.reached(running) {
		j.stop(errCancelled)
		return
	}
	j.output.abandon()
	j.output.unwatch()
}

// A replay is what a job takes from the run that it repeats.
type replay struct {
	dir    store.Dir
	result *rpc.RunJobResult
	stdin  []byte
}

func (r *replay) input() (fstree.Source, error) {
	files, err := snapshot.Load(r.dir.Snapshot())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(rpc.CodeSnapshotFailed, "send the request again", "job %s has no snapshot: it ended first, or its workspace could not be recorded", r.result.JobID)
	}
	if err != nil {
		return nil, fault.From(err, rpc.CodeSnapshotFailed, "a run without a snapshot/ directory can be replayed only within its store")
	}
	return files, nil
}

// Replay runs one of the caller's jobs again.
func (s *Service) Replay(ctx context.Context, caller auth.Caller, p *rpc.ReplayParams) (*rpc.RunJobResult, error) {
	run, _, err := s.ended(ctx, caller, p.JobID)
	if err != nil {
		return nil, err
	}
	return s.ReplayDir(ctx, caller, run.Dir, p.Secrets, func(recorded []rpc.Mount) ([]rpc.Mount, error) { return recorded, nil })
}

// ReplayDir runs the job that a directory records, as a new job under today's
// policy. It reads the directory with this process's rights. mounts returns those that the job gets for the ones in the record.
func (s *Service) ReplayDir(ctx context.Context, caller auth.Caller, dir store.Dir, secrets []rpc.Secret, mounts func([]rpc.Mount) ([]rpc.Mount, error)) (*rpc.RunJobResult, error) {
	state, errState := dir.State()
	r, errRequest := dir.Request()
	if err := cmp.Or(errState, errRequest); errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(rpc.CodeNotFound, "name a directory such as agent-runner-runs/runs/JOB_ID", "%s is not the directory of a run", dir)
	} else if err != nil {
		return nil, err
	}
	result, err := dir.Result()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, notEnded(state.JobID, state.Status)
	}
	if err != nil {
		return nil, err
	}
	if err := dir.CheckNotPurged(); err != nil {
		return nil, err
	}
	if state.ExecIn != "" {
		return nil, fault.New(rpc.CodeConflict, "send it again with job.exec", "job %s cannot be replayed: it ran in the sandbox of job %s", state.JobID, state.ExecIn)
	}
	if state.SandboxID != "" {
		return nil, fault.New(rpc.CodeConflict, "send it again with sandbox.exec", "job %s cannot be replayed: it ran in the sandbox %s", state.JobID, state.SandboxID)
	}
	if state.BuildStep {
		return nil, fault.New(rpc.CodeConflict, "build the image again, without the cache", "job %s cannot be replayed: it was a step of a build", state.JobID)
	}
	if state.InputLost {
		return nil, fault.New(rpc.CodeConflict, "put large input into the workspace",
			"job %s cannot be replayed: not all of its input was recorded, as at most %d MiB are", state.JobID, maxRecordedInput>>20)
	}
	stdin, err := os.ReadFile(dir.InputPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err := refill(r.Secrets, secrets); err != nil {
		return nil, err
	}
	if r.Mounts, err = mounts(r.Mounts); err != nil {
		return nil, err
	}
	r.JobID = ""
	return s.run(ctx, caller, r, origin{replay: &replay{dir, result, stdin}}, rpc.Events{})
}

// refill gives the recorded secrets their values. accept refuses any that is left without.
func refill(recorded, given []rpc.Secret) error {
	for n, s := range given {
		i := slices.IndexFunc(recorded, func(r rpc.Secret) bool { return r.Env == s.Env })
		if i < 0 {
			return fault.Invalid(fmt.Sprintf("secrets[%d].env", n), "names none of the job's secrets")
		}
		recorded[i].Value = s.Value
	}
	return nil
}
