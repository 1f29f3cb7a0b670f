package rpc

import (
	"cmp"
	"context"
	"io"
)

// Run runs a job and returns its terminal result. If ctx ends first, the job is cancelled.
func (c *Client) Run(ctx context.Context, request *RunJobRequest) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.run", RunParams{Request: request})
}

// Stream is like Run, but delivers events while the job runs. The events carry all output, even past the output limits.
func (c *Client) Stream(ctx context.Context, request *RunJobRequest, events Events) (*RunJobResult, error) {
	return callWithEvents[RunJobResult](ctx, c, "job.run", RunParams{Request: request, Stream: true}, events)
}

// Submit queues a job that outlives the call. It returns as soon as the job's input has been copied into a snapshot.
func (c *Client) Submit(ctx context.Context, request *RunJobRequest) (*Submission, error) {
	return call[Submission](ctx, c, "job.submit", RequestParams{request})
}

// Validate normalises a request and applies policy to it. Nothing runs.
func (c *Client) Validate(ctx context.Context, request *RunJobRequest) (*Validation, error) {
	return call[Validation](ctx, c, "job.validate", RequestParams{request})
}

// Get returns a job's current result, without waiting for the job to end.
func (c *Client) Get(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.get", JobParams{id})
}

// Wait waits for a job to end, and returns its terminal result.
func (c *Client) Wait(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.wait", JobParams{id})
}

// Cancel stops a job if it is queued or running, and returns its terminal result.
func (c *Client) Cancel(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.cancel", JobParams{id})
}

// CancelFor cancels the job of another caller, named by uid or server key id. Only the operator may do so.
func (c *Client) CancelFor(ctx context.Context, caller string, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.cancel", CancelParams{id, caller})
}

// Replay runs a job again on its recorded input, and compares the two results in [RunJobResult.Replay]. Secrets are
// never stored, so pass the Env and Value of each secret that the job had.
func (c *Client) Replay(ctx context.Context, id JobID, secrets ...Secret) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.replay", ReplayParams{id, secrets})
}

// List returns a page of the caller's jobs.
func (c *Client) List(ctx context.Context, params ListParams) (*JobList, error) {
	return call[JobList](ctx, c, "job.list", params)
}

// Delete removes the record of a job that has ended.
func (c *Client) Delete(ctx context.Context, id JobID) error {
	return callNoResult(ctx, c, "job.delete", JobParams{id})
}

// Attach passes a job's stored output to the callback, follows new output until the job ends, and returns the result.
// If the daemon restarts meanwhile, Attach waits for the next one, and goes on there.
func (c *Client) Attach(ctx context.Context, params AttachParams, output func(OutputChunk) error) (result *RunJobResult, err error) {
	events := params.counting(Events{Output: output})
	attach := func() error {
		result, err = callWithEvents[RunJobResult](ctx, c, "job.attach", params, events)
		return cmp.Or(context.Cause(ctx), err)
	}
	if cutOff := attach(); isCutOff(cutOff) && isAway(afterRestart(attach)) {
		return nil, cutOff
	}
	return result, err
}

// Input writes to an interactive job's stdin. It returns once the data is in the pipe.
// With an Offset, it waits for the next daemon if this one restarts, and calls again.
func (c *Client) Input(ctx context.Context, params InputParams) error {
	send := func() error { return callNoResult(ctx, c, "job.input", params) }
	err := send()
	if params.Offset == nil || !isCutOff(err) && !isAway(err) {
		return err
	}
	return afterRestart(send)
}

// Signal sends a signal such as "SIGINT" to a running command's process group.
func (c *Client) Signal(ctx context.Context, id JobID, signal string) error {
	return callNoResult(ctx, c, "job.signal", SignalParams{id, signal})
}

// Resize changes the size of a job's terminal.
func (c *Client) Resize(ctx context.Context, params ResizeParams) error {
	return callNoResult(ctx, c, "job.resize", params)
}

// Exec starts an exec process: another command in the sandbox of a running job, recorded as a job of its own. Exec sets
// params.Stream if events has a callback.
func (c *Client) Exec(ctx context.Context, params ExecParams, events Events) (*RunJobResult, error) {
	params.Stream = events.Started != nil || events.Output != nil
	return callWithEvents[RunJobResult](ctx, c, "job.exec", params, events)
}

// Artifacts lists the files that were collected from a job.
func (c *Client) Artifacts(ctx context.Context, id JobID) (*ArtifactList, error) {
	return call[ArtifactList](ctx, c, "job.artifacts", JobParams{id})
}

// ReadArtifact copies an artifact to w.
func (c *Client) ReadArtifact(ctx context.Context, w io.Writer, id JobID, path string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "job.read_artifact", ReadArtifactParams{JobID: id, Path: path, Offset: offset})
	})
}

// Diff returns the changes that a job made to its files, as a patch for git apply.
func (c *Client) Diff(ctx context.Context, id JobID) (*Diff, error) {
	return call[Diff](ctx, c, "job.diff", JobParams{id})
}

// Changes lists the files that a job changed, with the hashes of their old and new content.
func (c *Client) Changes(ctx context.Context, id JobID) (*ChangeSet, error) {
	return call[ChangeSet](ctx, c, "job.changes", JobParams{id})
}

// ReadChange copies a changed file's content to w. sha256 is the hash in a FileChange's Before or After.
func (c *Client) ReadChange(ctx context.Context, w io.Writer, id JobID, sha256 string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "job.read_change", ReadChangeParams{JobID: id, SHA256: sha256, Offset: offset})
	})
}

// Info describes the runner. If the queue has a free slot, the runner builds a sandbox of each kind to see what works.
func (c *Client) Info(ctx context.Context) (*SystemInfo, error) {
	return call[SystemInfo](ctx, c, "system.info", struct{}{})
}

// GC deletes old runs. The operator's call covers every caller's runs, and any other call covers the caller's own.
func (c *Client) GC(ctx context.Context, params GCParams) (*GCResult, error) {
	return call[GCResult](ctx, c, "system.gc", params)
}

// Reload makes the runner read its configuration file again. Only the operator may call it.
func (c *Client) Reload(ctx context.Context) error {
	return callNoResult(ctx, c, "system.reload", struct{}{})
}

func copyChunks(w io.Writer, read func(offset int64) (*Chunk, error)) error {
	for offset := int64(0); ; {
		chunk, err := read(offset)
		if err != nil {
			return err
		}
		if _, err := w.Write(chunk.Data); err != nil || chunk.EOF {
			return err
		}
		offset += int64(len(chunk.Data))
	}
}
