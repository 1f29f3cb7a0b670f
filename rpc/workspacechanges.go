package rpc

import (
	"context"
	"io"
)

// WorkspaceChanges is the result of workspace.changes. It says how a workspace differs from the host directory that it
// was copied from.
type WorkspaceChanges struct {
	ChangeSet
	// Snapshot identifies the state of the workspace that the changes lead to.
	Snapshot string `json:"snapshot"`
	// Applied lists the earlier changes to the same paths that were marked as applied. The Before of each is the state
	// in which the workspace was created.
	Applied []FileChange `json:"applied,omitzero"`
	// Lacking lists the changed files whose content was too large to keep, or unreadable.
	Lacking []string `json:"lacking,omitzero"`
	// Conflicts are those of workspace.sync that are still open. The changes have both sides of each.
	Conflicts []Conflict `json:"conflicts,omitzero"`
	// Repositories are those of the directory in which the workspace may have commits of its own, or lacks the directory's.
	Repositories []Repository `json:"repositories,omitzero"`
}

// A Repository is a git repository in a workspace.
type Repository struct {
	// WorkTree is its path. It is empty for the workspace's top.
	WorkTree string `json:"work_tree"`
	// HasCommits says that it may have commits which the directory's repository lacks.
	HasCommits bool `json:"has_commits,omitzero"`
	// Followed, unless empty, is the last of the directory's commits that it was on. It has the files of later ones, which look uncommitted there.
	Followed string `json:"followed,omitzero"`
	// LargeFiles are the paths of the objects of Git LFS that the workspace has added.
	LargeFiles []string `json:"large_files,omitzero"`
}

// A Conflict is a path that both a workspace and its directory have changed.
type Conflict struct {
	Path string `json:"path"`
	// Message says where each side's version is.
	Message string `json:"message"`
}

// SyncParams are the parameters of workspace.sync.
type SyncParams struct {
	ID WorkspaceID `json:"id"`
	// Resolved says that the conflicts have been merged by hand in the directory. A file that has been edited there since,
	// and has all of the workspace's edits that did not conflict, then replaces the workspace's.
	Resolved bool `json:"resolved,omitzero"`
}

// A SyncResult says what workspace.sync has taken in.
type SyncResult struct {
	// Changed lists the first 1,000 files that have changed in the directory, without caches and what git ignores.
	Changed []string `json:"changed,omitzero"`
	// Conflicts are all that are open, earlier ones too.
	Conflicts []Conflict `json:"conflicts,omitzero"`
	// Notes say what else was not simply taken, such as a branch that both sides have moved.
	Notes []string `json:"notes,omitzero"`
	// Withheld is as in [WorkspaceInfo].
	Withheld []string `json:"withheld,omitzero"`
}

// SyncWorkspace merges into a workspace what has changed in the directory that it was copied from.
func (c *Client) SyncWorkspace(ctx context.Context, params SyncParams) (*SyncResult, error) {
	return call[SyncResult](ctx, c, "workspace.sync", params)
}

// CompareParams are the parameters of workspace.changes and workspace.diff.
type CompareParams struct {
	ID WorkspaceID `json:"id"`
	// Ignored lists paths to leave out, with everything beneath them, such as the paths that git ignores in the host
	// directory. Write each byte that is not UTF-8 as U+FFFD.
	Ignored []string `json:"ignored,omitzero"`
}

// WorkspaceChangeParams are the parameters of workspace.read_change.
type WorkspaceChangeParams struct {
	ID     WorkspaceID `json:"id"`
	SHA256 string      `json:"sha256"`
	Offset int64       `json:"offset,omitzero"`
	Length int64       `json:"length,omitzero"`
}

// MarkAppliedParams are the parameters of workspace.mark_applied.
type MarkAppliedParams struct {
	ID WorkspaceID `json:"id"`
	// Snapshot marks every change as applied. It must be the Snapshot of the latest WorkspaceChanges.
	Snapshot string `json:"snapshot,omitzero"`
	// Changes, in place of Snapshot, marks only some of the latest changes. To undo a recent mark, pass its changes
	// with Before and After exchanged.
	Changes []FileChange `json:"changes,omitzero"`
	// Undo says that the directory has gone back by Changes. They then count even where workspace.sync has since taken in a merged file.
	Undo bool `json:"undo,omitzero"`
}

// WorkspaceChanges returns the changes to a workspace since it was copied from a host directory, or since the last call
// of [Client.MarkWorkspaceApplied].
func (c *Client) WorkspaceChanges(ctx context.Context, id WorkspaceID) (*WorkspaceChanges, error) {
	return c.CompareWorkspace(ctx, CompareParams{ID: id})
}

// CompareWorkspace is like WorkspaceChanges, but can ignore paths.
func (c *Client) CompareWorkspace(ctx context.Context, params CompareParams) (*WorkspaceChanges, error) {
	return call[WorkspaceChanges](ctx, c, "workspace.changes", params)
}

// WorkspaceDiff returns the changes that [Client.WorkspaceChanges] lists, as a patch for git apply.
func (c *Client) WorkspaceDiff(ctx context.Context, id WorkspaceID) (*Diff, error) {
	return c.DiffWorkspace(ctx, CompareParams{ID: id})
}

// DiffWorkspace is like WorkspaceDiff, but can ignore paths.
func (c *Client) DiffWorkspace(ctx context.Context, params CompareParams) (*Diff, error) {
	return call[Diff](ctx, c, "workspace.diff", params)
}

// ReadWorkspaceChange copies a changed file's content to w. sha256 is the hash in a Before or After of the latest
// WorkspaceChanges.
func (c *Client) ReadWorkspaceChange(ctx context.Context, w io.Writer, id WorkspaceID, sha256 string) error {
	return copyChunks(w, func(offset int64) (*Chunk, error) {
		return call[Chunk](ctx, c, "workspace.read_change", WorkspaceChangeParams{ID: id, SHA256: sha256, Offset: offset})
	})
}

// MarkWorkspaceApplied records that changes were written to the workspace's host directory, so that later comparisons
// no longer report them.
func (c *Client) MarkWorkspaceApplied(ctx context.Context, params MarkAppliedParams) error {
	return callNoResult(ctx, c, "workspace.mark_applied", params)
}
