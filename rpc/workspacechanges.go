package rpc

import (
	"context"
	"io"
)

// WorkspaceChanges is the result of workspace.changes: how a workspace differs from the directory that it was copied from.
type WorkspaceChanges struct {
	ChangeSet
	// Snapshot names the state of the workspace that they lead to.
	Snapshot string `json:"snapshot"`
	// Applied has, for the paths of these changes, what earlier ones that were marked as applied did to them.
	// So each Before there is what the workspace was made with.
	Applied []FileChange `json:"applied,omitzero"`
	// Lacking are the files that were too large to keep, or unreadable.
	Lacking []string `json:"lacking,omitzero"`
}

// CompareParams are those of workspace.changes and workspace.diff.
type CompareParams struct {
	ID WorkspaceID `json:"id"`
	// Ignored are paths to leave out with all beneath them, such as those that git ignores in the copied directory.
	// Each byte that is not UTF-8 is written as U+FFFD.
	Ignored []string `json:"ignored,omitzero"`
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
	// Snapshot is that of the latest WorkspaceChanges, if all of those have been applied.
	Snapshot string `json:"snapshot,omitzero"`
	// Changes, in its place, are some of the latest. With Before and After exchanged, they take back a recent mark.
	Changes []FileChange `json:"changes,omitzero"`
}

// WorkspaceChanges returns those since the workspace was copied from a directory, or since MarkApplied.
func (c *Client) WorkspaceChanges(ctx context.Context, id WorkspaceID) (*WorkspaceChanges, error) {
	return c.CompareWorkspace(ctx, CompareParams{ID: id})
}

// CompareWorkspace is WorkspaceChanges with all of its parameters.
func (c *Client) CompareWorkspace(ctx context.Context, params CompareParams) (*WorkspaceChanges, error) {
	return call[WorkspaceChanges](ctx, c, "workspace.changes", params, Events{})
}

// WorkspaceDiff returns the same changes as a patch.
func (c *Client) WorkspaceDiff(ctx context.Context, id WorkspaceID) (*Diff, error) {
	return c.DiffWorkspace(ctx, CompareParams{ID: id})
}

// DiffWorkspace is WorkspaceDiff with all of its parameters.
func (c *Client) DiffWorkspace(ctx context.Context, params CompareParams) (*Diff, error) {
	return call[Diff](ctx, c, "workspace.diff", params, Events{})
}

// ReadWorkspaceChange copies the old or new content of a file in the latest changes to w.
func (c *Client) ReadWorkspaceChange(ctx context.Context, w io.Writer, id WorkspaceID, sha256 string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "workspace.read_change", WorkspaceChangeParams{ID: id, SHA256: sha256, Offset: offset}, Events{})
	})
}

// MarkWorkspaceApplied says that the directory now has those changes, so that later ones are counted from there.
func (c *Client) MarkWorkspaceApplied(ctx context.Context, params MarkAppliedParams) error {
	_, err := call[empty](ctx, c, "workspace.mark_applied", params, Events{})
	return err
}
