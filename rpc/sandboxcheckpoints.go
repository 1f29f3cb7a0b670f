package rpc

import (
	"context"
	"time"
)

// A CheckpointID names a checkpoint of a sandbox among those of one caller. The runner assigns it.
type CheckpointID string

// SandboxCheckpointParams are the parameters of sandbox.checkpoint.
type SandboxCheckpointParams struct {
	ID SandboxID `json:"id"`
	// Name, which is optional, has the syntax of a JobID. No two checkpoints of one sandbox have the same.
	Name string `json:"name,omitzero"`
	// Memory, if false, leaves a microVM's memory out. If true, it makes it an error that there is none to be had.
	Memory *bool `json:"memory,omitzero"`
}

// A SandboxCheckpoint is the saved state of a sandbox. It lasts until it is deleted, whatever becomes of the sandbox.
type SandboxCheckpoint struct {
	Checkpoint CheckpointID `json:"checkpoint"`
	Name       string       `json:"name,omitzero"`
	// SandboxID is the sandbox that it was taken of.
	SandboxID SandboxID `json:"sandbox_id"`
	CreatedAt time.Time `json:"created_at"`
	// Memory says whether it holds the processes too.
	Memory  bool        `json:"memory"`
	Backend BackendKind `json:"backend"`
	Image   Digest      `json:"image,omitzero"`
	// SizeBytes is the room that it takes, though sandboxes and other checkpoints may share most of that.
	SizeBytes int64 `json:"size_bytes"`
}

// SandboxCheckpointRef names a checkpoint, for sandbox.restore and sandbox.delete_checkpoint.
type SandboxCheckpointRef struct {
	// ID is the sandbox to restore. For a deletion it is optional, and says whose checkpoint a name means.
	ID SandboxID `json:"id,omitzero"`
	// Checkpoint is a CheckpointID or a name. For a restore a name is one of the sandbox's own, and the default is its latest.
	Checkpoint string `json:"checkpoint,omitzero"`
}

// SandboxCheckpointsParams are the parameters of sandbox.checkpoints.
type SandboxCheckpointsParams struct {
	// ID, unless empty, lists only the checkpoints of that sandbox, which need not exist any more.
	ID SandboxID `json:"id,omitzero"`
	PageParams
}

// SandboxCheckpointList is one page of checkpoints, the oldest first.
type SandboxCheckpointList struct {
	Checkpoints []SandboxCheckpoint `json:"checkpoints"`
	NextCursor  string              `json:"next_cursor,omitzero"`
	// UsedBytes is the room that all of the caller's take together. It may reach QuotaBytes.
	UsedBytes  int64 `json:"used_bytes"`
	QuotaBytes int64 `json:"quota_bytes"`
}

// SandboxForkParams are the parameters of sandbox.fork.
type SandboxForkParams struct {
	ID SandboxID `json:"id"`
	// Count is from 1, the default, to 100.
	Count *int `json:"count,omitzero"`
	// IDs, in place of Count, names each new sandbox.
	IDs []SandboxID `json:"ids,omitzero"`
	// Memory is as in [SandboxCheckpointParams].
	Memory *bool `json:"memory,omitzero"`
}

// SandboxForks is the result of sandbox.fork.
type SandboxForks struct {
	Sandboxes []SandboxInfo `json:"sandboxes"`
	// Memory says whether they all have the processes too.
	Memory bool `json:"memory"`
}

// ImageCommitParams are the parameters of image.commit. Name and OtherNames are as in [ImageBuildParams].
type ImageCommitParams struct {
	// Checkpoint is a CheckpointID or a name.
	Checkpoint string   `json:"checkpoint"`
	Name       string   `json:"name"`
	OtherNames []string `json:"other_names,omitzero"`
}

// PauseSandbox stops a sandbox's processes where they are. The next call that needs them, or a connection to a port, resumes it.
func (c *Client) PauseSandbox(ctx context.Context, id SandboxID) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.pause", SandboxIDParams{id})
}

// ResumeSandbox lets the processes of a paused sandbox go on, and starts one that is stopped.
func (c *Client) ResumeSandbox(ctx context.Context, id SandboxID) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.resume", SandboxIDParams{id})
}

// CheckpointSandbox saves a sandbox's files, and a microVM's memory, as they are at one instant.
func (c *Client) CheckpointSandbox(ctx context.Context, params SandboxCheckpointParams) (*SandboxCheckpoint, error) {
	return call[SandboxCheckpoint](ctx, c, "sandbox.checkpoint", params)
}

// RestoreSandbox ends a sandbox's processes, and puts it back as a checkpoint has it.
func (c *Client) RestoreSandbox(ctx context.Context, params SandboxCheckpointRef) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.restore", params)
}

// ListSandboxCheckpoints returns a page of the caller's checkpoints of sandboxes.
func (c *Client) ListSandboxCheckpoints(ctx context.Context, params SandboxCheckpointsParams) (*SandboxCheckpointList, error) {
	return call[SandboxCheckpointList](ctx, c, "sandbox.checkpoints", params)
}

// DeleteSandboxCheckpoint removes a checkpoint. The sandboxes that have come from it keep their files.
func (c *Client) DeleteSandboxCheckpoint(ctx context.Context, params SandboxCheckpointRef) error {
	return callNoResult(ctx, c, "sandbox.delete_checkpoint", params)
}

// ForkSandbox makes sandboxes that start from what one has now. It makes all of them, or none.
func (c *Client) ForkSandbox(ctx context.Context, params SandboxForkParams) (*SandboxForks, error) {
	return call[SandboxForks](ctx, c, "sandbox.fork", params)
}

// CommitImage makes an image of the caller's own from the files of a checkpoint.
func (c *Client) CommitImage(ctx context.Context, params ImageCommitParams) (*ImageInfo, error) {
	return call[ImageInfo](ctx, c, "image.commit", params)
}
