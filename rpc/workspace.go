package rpc

import (
	"context"
	"encoding/json"
	"time"
)

// A WorkspaceID names a persistent workspace among the workspaces of one caller.
type WorkspaceID string

// WorkspaceSettings are the properties of a workspace that its owner chooses. In workspace.update, each field that is
// set replaces the stored value.
type WorkspaceSettings struct {
	// Policy, Limits, Backend and Env supply the defaults, field by field, of every job in the workspace.
	Policy  *Policy           `json:"policy,omitzero"`
	Limits  *Limits           `json:"limits,omitzero"`
	Backend *Backend          `json:"backend,omitzero"`
	Env     map[string]string `json:"env,omitzero"`
	// QuotaMB limits the combined size of the workspace's files and its $HOME. The default is 5,120.
	QuotaMB *int64 `json:"quota_mb,omitzero"`
	// GitName and GitEmail, if not empty, are the identity of git commits made in the workspace.
	GitName  *string `json:"git_name,omitzero"`
	GitEmail *string `json:"git_email,omitzero"`
	// Git is the owner's own set-up of git, beneath GitName and GitEmail.
	Git *GitSettings `json:"git,omitzero"`
	// Follow says that the command line and MCP call workspace.sync before each use. It needs a directory that the workspace was copied from.
	Follow *bool `json:"follow,omitzero"`
	// SSHKnownHosts lists the servers that the workspace's SSH key may be used with, in the format of ssh-keyscan.
	SSHKnownHosts *string `json:"ssh_known_hosts,omitzero"`
}

// Follows reports whether Follow is true.
func (s *WorkspaceSettings) Follows() bool { return s.Follow != nil && *s.Follow }

// WorkspaceParams are the parameters of workspace.create and workspace.update. If ID is empty, workspace.create assigns
// one.
type WorkspaceParams struct {
	ID WorkspaceID `json:"id,omitzero"`
	WorkspaceSettings
	// SSHKey is a private key for workspace.git. An empty string removes the stored key. The key is never returned, and
	// no job can read it.
	SSHKey *string `json:"ssh_key,omitzero"`
	// From, in workspace.create, is a host directory that the workspace starts as a copy of, without its credentials.
	From string `json:"from,omitzero"`
	// Include, Exclude and AllowSecretPaths choose which files of From are copied, as they do in [Workspace].
	Include          []string `json:"include,omitzero"`
	Exclude          []string `json:"exclude,omitzero"`
	AllowSecretPaths []string `json:"allow_secret_paths,omitzero"`
}

// WorkspaceIDParams are the parameters of the methods that take only a workspace.
type WorkspaceIDParams struct {
	ID WorkspaceID `json:"id"`
}

// A WorkspaceSummary is a workspace's row in a list.
type WorkspaceSummary struct {
	ID        WorkspaceID `json:"id"`
	CreatedAt time.Time   `json:"created_at"`
	// From is the host directory that the workspace was copied from, if any.
	From string `json:"from,omitzero"`
	WorkspaceSettings
}

// WorkspaceInfo describes a workspace.
type WorkspaceInfo struct {
	WorkspaceSummary
	// Withheld lists the first 100 files of From whose credentials were kept out of the workspace.
	Withheld  []string `json:"withheld,omitzero"`
	UsedBytes int64    `json:"used_bytes"`
	// Quota says how QuotaMB is enforced while a command runs: "loop_ext4" or "watched".
	Quota        Mechanism `json:"quota"`
	SSHPublicKey string    `json:"ssh_public_key,omitzero"`
	// Checkpoints lists the workspace's checkpoints, oldest first.
	Checkpoints []Checkpoint `json:"checkpoints"`
	// DiskError is set if the workspace's volume has ever had an I/O error.
	DiskError *DiskError `json:"disk_error,omitzero"`
}

// A DiskError describes the latest I/O errors of a workspace's volume.
type DiskError struct {
	// At is when the errors were found.
	At time.Time `json:"at"`
	// Repaired is false while the workspace cannot be used.
	Repaired bool   `json:"repaired"`
	Message  string `json:"message"`
}

// PageParams choose a page of a list. The zero value lists the first 50.
type PageParams struct {
	Limit  int    `json:"limit,omitzero"`
	Cursor string `json:"cursor,omitzero"`
}

// WorkspaceList is one page of workspaces, sorted by id.
type WorkspaceList struct {
	Workspaces []WorkspaceSummary `json:"workspaces"`
	NextCursor string             `json:"next_cursor,omitzero"`
}

// WorkspaceExecParams are the parameters of workspace.exec.
type WorkspaceExecParams struct {
	ID WorkspaceID `json:"id"`
	// Command is a command string. The runner checks it against the policy, then passes it to bash -c.
	Command string `json:"command"`
	Cwd     string `json:"cwd,omitzero"`
	// Timeout is in seconds: by default 120, and at most 300.
	Timeout float64 `json:"timeout,omitzero"`
	// Policy, Limits and Backend override the workspace's settings, field by field.
	Policy  Policy   `json:"policy,omitzero"`
	Limits  Limits   `json:"limits,omitzero"`
	Backend Backend  `json:"backend,omitzero"`
	Secrets []Secret `json:"secrets,omitzero"`
	// Trace is any JSON object. It becomes the job's RunJobRequest.Trace.
	Trace json.RawMessage `json:"trace,omitzero"`
	// Stream asks for job.started and job.output notifications before the result.
	Stream bool `json:"stream,omitzero"`
}

// WorkspaceGitParams are the parameters of workspace.git.
type WorkspaceGitParams struct {
	ID WorkspaceID `json:"id"`
	// Operation is one of status, diff, add, commit, push, pull, log, branch, checkout, stash, show, blame and fetch.
	Operation string   `json:"operation"`
	Args      []string `json:"args,omitzero"`
	Cwd       string   `json:"cwd,omitzero"`
	// Token, if set, authenticates a push, pull or fetch over HTTPS to TokenHost, such as "github.com".
	Token     string `json:"token,omitzero"`
	TokenHost string `json:"token_host,omitzero"`
	// Mounts and Environment are as in [RunJobRequest]. They bring the programs that git's filters need.
	Mounts      []Mount     `json:"mounts,omitzero"`
	Environment Environment `json:"environment,omitzero"`
}

// WorkspaceCloneParams are the parameters of workspace.clone.
type WorkspaceCloneParams struct {
	ID WorkspaceID `json:"id"`
	// URL is the repository's HTTPS address. It must not contain credentials.
	URL    string `json:"url"`
	Branch string `json:"branch,omitzero"`
	// Token, if set, is a token or USER:PASSWORD. It is treated as a [Secret] for the URL's host.
	Token string `json:"token,omitzero"`
}

// CheckpointParams are the parameters of workspace.checkpoint, workspace.restore and workspace.delete_checkpoint.
type CheckpointParams struct {
	ID WorkspaceID `json:"id"`
	// Checkpoint is a name with the syntax of a JobID. If it is empty, workspace.checkpoint assigns a name, and
	// workspace.restore uses the latest checkpoint.
	Checkpoint string `json:"checkpoint,omitzero"`
}

// ForkParams are the parameters of workspace.fork.
type ForkParams struct {
	ID WorkspaceID `json:"id"`
	// NewID names the new workspace. It is assigned if empty.
	NewID WorkspaceID `json:"new_id,omitzero"`
	// Checkpoint, if set, names a checkpoint to copy instead of the workspace's current files.
	Checkpoint string `json:"checkpoint,omitzero"`
}

// A Checkpoint describes a saved copy of a workspace's files and $HOME.
type Checkpoint struct {
	Name      string    `json:"checkpoint"`
	CreatedAt time.Time `json:"created_at"`
	Entries   int       `json:"entries"`
	SizeBytes int64     `json:"size_bytes"`
}

// CreateWorkspace creates a persistent workspace.
func (c *Client) CreateWorkspace(ctx context.Context, params WorkspaceParams) (*WorkspaceInfo, error) {
	return call[WorkspaceInfo](ctx, c, "workspace.create", params)
}

// UpdateWorkspace replaces the settings that params sets, and keeps the others.
func (c *Client) UpdateWorkspace(ctx context.Context, params WorkspaceParams) (*WorkspaceInfo, error) {
	return call[WorkspaceInfo](ctx, c, "workspace.update", params)
}

// WorkspaceInfo returns a workspace's settings, size and checkpoints.
func (c *Client) WorkspaceInfo(ctx context.Context, id WorkspaceID) (*WorkspaceInfo, error) {
	return call[WorkspaceInfo](ctx, c, "workspace.info", WorkspaceIDParams{id})
}

// WorkspaceSummary returns a workspace's settings. Unlike WorkspaceInfo it opens none of its files.
func (c *Client) WorkspaceSummary(ctx context.Context, id WorkspaceID) (*WorkspaceSummary, error) {
	return call[WorkspaceSummary](ctx, c, "workspace.settings", WorkspaceIDParams{id})
}

// DeleteWorkspace removes a workspace and its checkpoints. It fails while a job runs in the workspace.
func (c *Client) DeleteWorkspace(ctx context.Context, id WorkspaceID) error {
	return callNoResult(ctx, c, "workspace.delete", WorkspaceIDParams{id})
}

// ListWorkspaces returns a page of the caller's workspaces.
func (c *Client) ListWorkspaces(ctx context.Context, params PageParams) (*WorkspaceList, error) {
	return call[WorkspaceList](ctx, c, "workspace.list", params)
}

// WorkspaceGit runs a git operation in a workspace, as a job.
func (c *Client) WorkspaceGit(ctx context.Context, params WorkspaceGitParams) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "workspace.git", params)
}

// CloneRepository clones a git repository into a workspace's repos/NAME, as a job. If the clone exists, it pulls.
func (c *Client) CloneRepository(ctx context.Context, params WorkspaceCloneParams) (*RunJobResult, error) {
	return call[RunJobResult](ctx, c, "workspace.clone", params)
}

// CreateCheckpoint saves a workspace's current files and $HOME.
func (c *Client) CreateCheckpoint(ctx context.Context, params CheckpointParams) (*Checkpoint, error) {
	return call[Checkpoint](ctx, c, "workspace.checkpoint", params)
}

// RestoreCheckpoint returns a workspace's files and $HOME to their state in a checkpoint.
func (c *Client) RestoreCheckpoint(ctx context.Context, params CheckpointParams) (*Checkpoint, error) {
	return call[Checkpoint](ctx, c, "workspace.restore", params)
}

// DeleteCheckpoint removes a checkpoint.
func (c *Client) DeleteCheckpoint(ctx context.Context, params CheckpointParams) error {
	return callNoResult(ctx, c, "workspace.delete_checkpoint", params)
}

// ForkWorkspace creates a workspace with a copy of another workspace's files and settings.
func (c *Client) ForkWorkspace(ctx context.Context, params ForkParams) (*WorkspaceInfo, error) {
	return call[WorkspaceInfo](ctx, c, "workspace.fork", params)
}

// WorkspaceExec runs a command string in a workspace, as a job. It sets params.Stream if events has a callback.
func (c *Client) WorkspaceExec(ctx context.Context, params WorkspaceExecParams, events Events) (*RunJobResult, error) {
	params.Stream = events.Started != nil || events.Output != nil
	return callWithEvents[RunJobResult](ctx, c, "workspace.exec", params, events)
}
