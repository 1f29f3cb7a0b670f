package rpc

import (
	"context"
	"io"
)

type empty struct{}

// Run runs a job and returns its terminal result. If ctx ends first, the job is cancelled.
func (c *Client) Run(ctx context.Context, request *RunJobRequest) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.run", RunParams{Request: request}, Events{})
}

// Stream is Run with events. They carry all of the output, also past its cap.
func (c *Client) Stream(ctx context.Context, request *RunJobRequest, events Events) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.run", RunParams{Request: request, Stream: true}, events)
}

// Submit queues a job that outlives the call. It returns once the snapshot is taken.
func (c *Client) Submit(ctx context.Context, request *RunJobRequest) (*Submission, error) {
	return call[Submission](ctx, c, "job.submit", RequestParams{request}, Events{})
}

// Validate normalises a request and applies policy to it. Nothing runs.
func (c *Client) Validate(ctx context.Context, request *RunJobRequest) (*Validation, error) {
	return call[Validation](ctx, c, "job.validate", RequestParams{request}, Events{})
}

// Get returns a job's result so far.
func (c *Client) Get(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.get", JobParams{id}, Events{})
}

// Wait returns a job's terminal result.
func (c *Client) Wait(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.wait", JobParams{id}, Events{})
}

// Cancel ends a job, unless it has ended, and returns its terminal result.
func (c *Client) Cancel(ctx context.Context, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.cancel", JobParams{id}, Events{})
}

// CancelFor is Cancel for the operator, on the job of a uid or a server key.
func (c *Client) CancelFor(ctx context.Context, caller string, id JobID) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.cancel", CancelParams{id, caller}, Events{})
}

// Replay runs a job again, on its recorded input, and compares the results. If
// the job had secrets, each needs its Env and Value again.
func (c *Client) Replay(ctx context.Context, id JobID, secrets ...Secret) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.replay", ReplayParams{id, secrets}, Events{})
}

// List returns a page of the caller's jobs.
func (c *Client) List(ctx context.Context, params ListParams) (*JobList, error) {
	return call[JobList](ctx, c, "job.list", params, Events{})
}

// Delete removes the record of a job that has ended.
func (c *Client) Delete(ctx context.Context, id JobID) error {
	_, err := call[empty](ctx, c, "job.delete", JobParams{id}, Events{})
	return err
}

// Attach delivers a job's stored output, follows it, and returns the result.
func (c *Client) Attach(ctx context.Context, params AttachParams, output func(OutputChunk) error) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "job.attach", params, Events{Output: output})
}

// Input writes to an interactive job's stdin. It returns once the data is in the pipe.
func (c *Client) Input(ctx context.Context, params InputParams) error {
	_, err := call[empty](ctx, c, "job.input", params, Events{})
	return err
}

// Signal sends a signal such as "SIGINT" to a running command's process group.
func (c *Client) Signal(ctx context.Context, id JobID, signal string) error {
	_, err := call[empty](ctx, c, "job.signal", SignalParams{id, signal}, Events{})
	return err
}

// Resize changes the size of a job's terminal.
func (c *Client) Resize(ctx context.Context, params ResizeParams) error {
	_, err := call[empty](ctx, c, "job.resize", params, Events{})
	return err
}

// Exec runs a further command in a running job's sandbox, as a job of its own. Any events set params.Stream.
func (c *Client) Exec(ctx context.Context, params ExecParams, events Events) (*RunJobResult, error) {
	params.Stream = events.Started != nil || events.Output != nil
	return call[RunJobResult](ctx, c, "job.exec", params, events)
}

// Artifacts lists what was collected from a job.
func (c *Client) Artifacts(ctx context.Context, id JobID) (*ArtifactList, error) {
	return call[ArtifactList](ctx, c, "job.artifacts", JobParams{id}, Events{})
}

// ReadArtifact copies an artifact to w.
func (c *Client) ReadArtifact(ctx context.Context, w io.Writer, id JobID, path string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "job.read_artifact", ReadArtifactParams{JobID: id, Path: path, Offset: offset}, Events{})
	})
}

// Diff returns a job's changes as a patch.
func (c *Client) Diff(ctx context.Context, id JobID) (*Diff, error) {
	return call[Diff](ctx, c, "job.diff", JobParams{id}, Events{})
}

// Changes returns a job's changes as hashes.
func (c *Client) Changes(ctx context.Context, id JobID) (*ChangeSet, error) {
	return call[ChangeSet](ctx, c, "job.changes", JobParams{id}, Events{})
}

// ReadChange copies to w the content with the hash of a FileChange's After.
func (c *Client) ReadChange(ctx context.Context, w io.Writer, id JobID, sha256 string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "job.read_change", ReadChangeParams{JobID: id, SHA256: sha256, Offset: offset}, Events{})
	})
}

// Info describes the runner. It builds a sandbox to find out what works, if a slot is free.
func (c *Client) Info(ctx context.Context) (*SystemInfo, error) {
	return call[SystemInfo](ctx, c, "system.info", empty{}, Events{})
}

// GC deletes old runs: everyone's if the caller is the operator, and else its own.
func (c *Client) GC(ctx context.Context, params GCParams) (*GCResult, error) {
	return call[GCResult](ctx, c, "system.gc", params, Events{})
}

// Reload has the runner apply its configuration file anew. It is for the operator.
func (c *Client) Reload(ctx context.Context) error {
	_, err := call[empty](ctx, c, "system.reload", empty{}, Events{})
	return err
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
