package engine

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/rpc"
)

// replay is what a job takes from the run that it repeats.
type replay struct {
	folder store.Folder
	result *rpc.RunJobResult
	stdin  []byte
}

func (r *replay) input() (tree.Source, error) {
	files, err := snapshot.Load(string(r.folder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(rpc.CodeSnapshotFailed, "send the request again", "job %s has no snapshot: it ended first, or its workspace could not be recorded", r.result.JobID)
	}
	if err != nil {
		return nil, fault.From(err, rpc.CodeSnapshotFailed, "a run without a snapshot/ folder can be replayed only within its store")
	}
	return files, nil
}

// Replay runs one of the caller's jobs again.
func (e *Engine) Replay(ctx context.Context, caller Caller, id rpc.JobID) (*rpc.RunJobResult, error) {
	run, _, err := e.ended(ctx, caller, id)
	if err != nil {
		return nil, err
	}
	return e.ReplayFolder(ctx, caller, run.Folder)
}

// ReplayFolder runs the job that a folder records, as a new job under today's
// policy. It reads the folder with this process's rights.
func (e *Engine) ReplayFolder(ctx context.Context, caller Caller, folder store.Folder) (*rpc.RunJobResult, error) {
	state, errState := folder.State()
	r, errRequest := folder.Request()
	if err := cmp.Or(errState, errRequest); errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(rpc.CodeNotFound, "name a folder such as agent-runner-runs/runs/JOB_ID", "%s is not the folder of a run", folder)
	} else if err != nil {
		return nil, err
	}
	result, err := folder.Result()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, notEnded(state.JobID, state.Status)
	}
	if err != nil {
		return nil, err
	}
	if state.ExecIn != "" {
		return nil, fault.New(rpc.CodeConflict, "send it again with job.exec", "job %s cannot be replayed: it ran in the sandbox of job %s", state.JobID, state.ExecIn)
	}
	if state.InputLost {
		return nil, fault.New(rpc.CodeConflict, "put large input into the workspace",
			"job %s cannot be replayed: not all of its input was recorded, as at most %d MiB are", state.JobID, maxRecordedInput>>20)
	}
	stdin, err := os.ReadFile(folder.InputPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	r.JobID = ""
	return e.runAs(ctx, caller, r, acceptance{replay: &replay{folder, result, stdin}}, rpc.Events{})
}
