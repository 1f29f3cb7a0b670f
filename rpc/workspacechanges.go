package rpc

import (
	"context"
	"io"
)

// WorkspaceChanges is the result of workspace.changes: how a workspace differs from the folder that it was copied from.
type WorkspaceChanges struct {
	ChangeSet
	// Snapshot names the state of the workspace that they lead to.
	Snapshot string `json:"snapshot"`
}

// WorkspaceChangeParams are those of workspace.read_change.
type WorkspaceChangeParams struct {
	ID     WorkspaceID `json:"id"`
	SHA256 string      `json:"sha256"`
	Offset int64       `json:"offset,omitzero"`
	Length int64       `json:"length,omitzero"`
}

// MarkAppliedParams are those of workspace.mark_applied.
type MarkAppliedParams struct {
	ID WorkspaceID `json:"id"`
	// Snapshot is that of the latest WorkspaceChanges.
	Snapshot string `json:"snapshot"`
}

// WorkspaceChanges returns those since the workspace was copied from a folder, or since MarkApplied.
func (c *Client) WorkspaceChanges(ctx context.Context, id WorkspaceID) (*WorkspaceChanges, error) {
	return call[WorkspaceChanges](ctx, c, "workspace.changes", WorkspaceIDParams{id}, Events{})
}

// WorkspaceDiff returns the same as a patch.
func (c *Client) WorkspaceDiff(ctx context.Context, id WorkspaceID) (*Diff, error) {
	return call[Diff](ctx, c, "workspace.diff", WorkspaceIDParams{id}, Events{})
}

// ReadWorkspaceChange copies the new content of a file in the latest changes to w.
func (c *Client) ReadWorkspaceChange(ctx context.Context, w io.Writer, id WorkspaceID, sha256 string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "workspace.read_change", WorkspaceChangeParams{ID: id, SHA256: sha256, Offset: offset}, Events{})
	})
}

// MarkWorkspaceApplied says that the folder now has those changes, so that later ones are counted from there.
func (c *Client) MarkWorkspaceApplied(ctx context.Context, params MarkAppliedParams) error {
	_, err := call[empty](ctx, c, "workspace.mark_applied", params, Events{})
	return err
}
