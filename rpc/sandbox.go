package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"time"
)

// A SandboxID names a live sandbox among those of one caller. It has the syntax of a JobID.
type SandboxID string

// SandboxSettings say what a live sandbox is, and how long it lasts. All are optional.
type SandboxSettings struct {
	Backend Backend `json:"backend,omitzero"`
	// Workspace has the files of /workspace. With an ID, the sandbox works in that persistent workspace, whose settings
	// become its defaults. Otherwise the files are the sandbox's own, and start as a copy of Path and Files.
	Workspace Workspace `json:"workspace,omitzero"`
	// Mounts are opened again at each start, with the rights of the caller whose call starts the sandbox.
	Mounts      []Mount     `json:"mounts,omitzero"`
	Environment Environment `json:"environment,omitzero"`
	// Env and Cwd are the defaults of each command. Cwd is absolute, from "~", or relative to the workspace. On an image its default is the WORKDIR.
	Env map[string]string `json:"env,omitzero"`
	Cwd string            `json:"cwd,omitzero"`
	// User, only on an image, is the default of each command and file method, and owns the workspace's files. Its own
	// default is the image's USER, or root. With JobUser, which is the default where the operator allows no root, there is no other user.
	User string `json:"user,omitzero"`
	// Policy allows any program, variable and path, unless it lists programs or sets Screen.
	Policy Policy `json:"policy,omitzero"`
	// Limits on memory, CPUs, processes and disk hold for the sandbox as a whole. The others hold for each command.
	Limits Limits `json:"limits,omitzero"`
	// Secrets are given to each command. A runner that has restarted with its helper needs their values again, from [Client.UpdateSandbox].
	Secrets []Secret `json:"secrets,omitzero"`
	// Metadata is the caller's own, and selects sandboxes in [Client.ListSandboxes].
	Metadata map[string]string `json:"metadata,omitzero"`
	// IdleMS is how long the sandbox runs with no call, command or connection before it is paused. The default is an hour, and 0 is for ever.
	IdleMS *int64 `json:"idle_ms,omitzero"`
	// LifetimeMS, unless nil or 0, is how long after the call that sets it the sandbox meets OnExpiry.
	LifetimeMS *int64       `json:"lifetime_ms,omitzero"`
	OnExpiry   ExpiryAction `json:"on_expiry,omitzero"`
	// ManualResume has a sandbox stay paused or stopped until [Client.ResumeSandbox]. Calls that would wake it are refused.
	ManualResume bool `json:"manual_resume,omitzero"`
	// PrivilegedFiles, in a sandbox with root, lets the file methods pass over permissions as root does. Their user only owns what they make.
	PrivilegedFiles bool `json:"privileged_files,omitzero"`
}

// An ExpiryAction is what ends a sandbox's lifetime. After a pause or a stop the sandbox has none, until it is given another.
type ExpiryAction string

// The actions. The default is ExpiryDelete.
const (
	ExpiryDelete ExpiryAction = "delete"
	ExpiryPause  ExpiryAction = "pause"
	ExpiryStop   ExpiryAction = "stop"
)

// SandboxParams are the parameters of sandbox.create.
type SandboxParams struct {
	// ID is assigned if empty.
	ID SandboxID `json:"id,omitzero"`
	SandboxSettings
	// Checkpoint, unless empty, is the id or the name of one that the sandbox starts from. The settings that are
	// not given are then the checkpoint's, but for its secrets, and Env is laid over its own.
	// Backend, Workspace, Environment, User and the size of the disk cannot be given.
	Checkpoint string `json:"checkpoint,omitzero"`
	// Stream asks for notifications of progress, while the image is pulled.
	Stream bool `json:"stream,omitzero"`
}

// SandboxIDParams are the parameters of the methods that only name a sandbox.
type SandboxIDParams struct {
	ID SandboxID `json:"id"`
}

// SandboxUpdateParams are the parameters of sandbox.update. Each field that is not nil replaces that setting.
type SandboxUpdateParams struct {
	ID         SandboxID         `json:"id"`
	Metadata   map[string]string `json:"metadata,omitzero"`
	IdleMS     *int64            `json:"idle_ms,omitzero"`
	LifetimeMS *int64            `json:"lifetime_ms,omitzero"`
	// Policy takes effect at once. Connections that it does not allow are cut.
	Policy *NetworkPolicy `json:"policy,omitzero"`
	// Secrets can be replaced only while the sandbox is stopped, or is paused and has lost their values.
	Secrets []Secret `json:"secrets,omitzero"`
}

// A SandboxState says whether a live sandbox has processes.
type SandboxState string

// The states of a live sandbox.
const (
	SandboxRunning SandboxState = "running"
	// SandboxPaused has processes that do not run. The next call that needs them, or a connection to a port, resumes it.
	SandboxPaused SandboxState = "paused"
	// SandboxStopped has only its files. The next call that needs it starts it again.
	SandboxStopped SandboxState = "stopped"
)

// A StopCause says why a sandbox has stopped.
type StopCause string

// The causes of a stop.
const (
	StopRequested StopCause = "requested" // by sandbox.stop
	StopExpired   StopCause = "expired"   // by its lifetime
	StopRestored  StopCause = "restored"  // by sandbox.restore, which could not start it again
	StopShutdown  StopCause = "shutdown"  // the helper, or a runner without one, stopped in good order
	StopCrash     StopCause = "crash"     // the host died, or a runner that had no helper or did not come back
	StopLost      StopCause = "lost"      // the guest agent, the microVM, the helper or the disk failed
	StopPolicy    StopCause = "policy"    // its workspace's write policy changed
	StopRevoked   StopCause = "revoked"   // its owner's key was revoked
)

// SandboxInfo describes a live sandbox. Its settings have no secret's value and no inline file, and credentials in Env are masked.
type SandboxInfo struct {
	ID    SandboxID    `json:"id"`
	State SandboxState `json:"state"`
	// StopCause is set while the sandbox is stopped.
	StopCause StopCause `json:"stop_cause,omitzero"`
	CreatedAt time.Time `json:"created_at"`
	// ExpiresAt is when LifetimeMS runs out.
	ExpiresAt *time.Time `json:"expires_at,omitzero"`
	SandboxSettings
	// Image is the image that the sandbox always starts on, if its backend uses one.
	Image Digest `json:"image,omitzero"`
	// Withheld lists the first 100 files whose credentials were kept out of the copy of Workspace.Path.
	Withheld []string `json:"withheld,omitzero"`
	// AlwaysScreened says that the operator has every command string screened, whatever Policy says.
	AlwaysScreened bool `json:"always_screened,omitzero"`
	// Isolation is as at the sandbox's latest start.
	Isolation Isolation `json:"isolation"`
	// Ports are the published ports, in order.
	Ports []PublishedPort `json:"ports"`
	// Usage and Network count from the sandbox's latest start. They are zero while it is stopped, and in a list.
	Usage   SandboxUsage  `json:"usage"`
	Network NetworkReport `json:"network"`
	// Notice is set by a call that has started the sandbox, if that has only its files where it should have had its processes too.
	Notice string `json:"notice,omitzero"`
}

// SandboxUsage is what all processes of a sandbox have used together. It is zero where there are no cgroups.
type SandboxUsage struct {
	CPUMS          int64 `json:"cpu_ms"`
	MaxMemoryBytes int64 `json:"max_memory_bytes"`
}

// SandboxListParams are the parameters of sandbox.list. A sandbox is listed only if it matches every filter that is set.
type SandboxListParams struct {
	State SandboxState `json:"state,omitzero"`
	// Metadata lists the sandboxes that have each of these keys, with that value.
	Metadata map[string]string `json:"metadata,omitzero"`
	PageParams
}

// SandboxList is one page of sandboxes, sorted by id.
type SandboxList struct {
	Sandboxes  []SandboxInfo `json:"sandboxes"`
	NextCursor string        `json:"next_cursor,omitzero"`
}

// SandboxExecParams are the parameters of sandbox.exec.
type SandboxExecParams struct {
	ID SandboxID `json:"id"`
	// JobID and Trace are as in a RunJobRequest.
	JobID JobID           `json:"job_id,omitzero"`
	Trace json.RawMessage `json:"trace,omitzero"`
	// Command's Cwd is absolute, from "~", or relative to the sandbox's.
	Command Command `json:"command"`
	// Entrypoint puts the image's ENTRYPOINT before Command.Argv, whose default is then the image's CMD.
	Entrypoint bool `json:"entrypoint,omitzero"`
	// TimeoutMS replaces the sandbox's limits.timeout_ms, and 0 is none. Without it, a command on a terminal or in the background has no timeout.
	TimeoutMS *int64     `json:"timeout_ms,omitzero"`
	Limits    OutputCaps `json:"limits,omitzero"`
	// Background lets the command outlive the call, and the job methods work on its id. Without Stream, the call
	// returns the result so far once the command has started.
	Background bool `json:"background,omitzero"`
	// Stream asks for notifications, which carry all output, even past the caps.
	Stream bool `json:"stream,omitzero"`
}

// OutputCaps bound what is stored of a command's output.
type OutputCaps struct {
	MaxStdoutBytes *int64 `json:"max_stdout_bytes,omitzero"`
	MaxStderrBytes *int64 `json:"max_stderr_bytes,omitzero"`
}

// A SandboxProcess is a command that is running in a sandbox.
type SandboxProcess struct {
	JobID JobID `json:"job_id"`
	// PID is as in a [RunJobResult].
	PID     int            `json:"pid,omitzero"`
	Command CommandSummary `json:"command"`
	// Env has the sandbox's variables and the command's own. Credentials are masked.
	Env   map[string]string `json:"env,omitzero"`
	TTY   bool              `json:"tty,omitzero"`
	Trace json.RawMessage   `json:"trace,omitzero"`
}

// SandboxProcessList is the result of sandbox.processes. The oldest comes first.
type SandboxProcessList struct {
	Processes []SandboxProcess `json:"processes"`
}

// SandboxLoad is the result of sandbox.measure. It is the sandbox's own account.
type SandboxLoad struct {
	// CPUMS is the time of all processes since the sandbox's latest start.
	CPUMS int64 `json:"cpu_ms"`
	// MemoryBytes is what the processes hold now, without the caches of files.
	MemoryBytes int64 `json:"memory_bytes"`
	// DiskBytes is what is in use on the file system that has the workspace, or where that is the host's, what the sandbox's files take.
	DiskBytes int64 `json:"disk_bytes"`
}

// SandboxProcesses returns the commands that are running in a sandbox. It does not wake one that is paused.
func (c *Client) SandboxProcesses(ctx context.Context, id SandboxID) (*SandboxProcessList, error) {
	return call[SandboxProcessList](ctx, c, "sandbox.processes", SandboxIDParams{id})
}

// MeasureSandbox returns what a sandbox uses now. It fails unless the sandbox is running.
func (c *Client) MeasureSandbox(ctx context.Context, id SandboxID) (*SandboxLoad, error) {
	return call[SandboxLoad](ctx, c, "sandbox.measure", SandboxIDParams{id})
}

// CreateSandbox makes a live sandbox, which lasts until it is deleted. It returns once a command could run.
func (c *Client) CreateSandbox(ctx context.Context, params SandboxParams) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.create", params)
}

// CreateSandboxWithProgress is like CreateSandbox, and calls progress while the sandbox's image is pulled.
func (c *Client) CreateSandboxWithProgress(ctx context.Context, params SandboxParams, progress func(Progress)) (*SandboxInfo, error) {
	params.Stream = true
	return callWithEvents[SandboxInfo](ctx, c, "sandbox.create", params, Events{Progress: progress})
}

// SandboxInfo describes a sandbox. It does not start one that is stopped.
func (c *Client) SandboxInfo(ctx context.Context, id SandboxID) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.info", SandboxIDParams{id})
}

// ListSandboxes returns a page of the caller's sandboxes.
func (c *Client) ListSandboxes(ctx context.Context, params SandboxListParams) (*SandboxList, error) {
	return call[SandboxList](ctx, c, "sandbox.list", params)
}

// UpdateSandbox replaces the settings that are given.
func (c *Client) UpdateSandbox(ctx context.Context, params SandboxUpdateParams) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.update", params)
}

// StopSandbox ends a sandbox's processes, and keeps its files.
func (c *Client) StopSandbox(ctx context.Context, id SandboxID) (*SandboxInfo, error) {
	return call[SandboxInfo](ctx, c, "sandbox.stop", SandboxIDParams{id})
}

// DeleteSandbox ends a sandbox's processes, and removes it with its own files. A persistent workspace stays.
func (c *Client) DeleteSandbox(ctx context.Context, id SandboxID) error {
	return callNoResult(ctx, c, "sandbox.delete", SandboxIDParams{id})
}

// SandboxExec runs a command in a sandbox, as a job. If ctx ends first, the command is cancelled, unless it is in the
// background. If the daemon restarts meanwhile, SandboxExec waits for the next one, and follows the command there.
// It sets params.Stream if events has a callback.
func (c *Client) SandboxExec(ctx context.Context, params SandboxExecParams, events Events) (*RunJobResult, error) {
	params.Stream = events.Started != nil || events.Output != nil
	params.JobID = cmp.Or(params.JobID, NewJobID())
	rest := AttachParams{JobID: params.JobID}
	counted := rest.counting(events)
	result, err := callWithEvents[RunJobResult](ctx, c, "sandbox.exec", params, counted)
	if !isCutOff(err) || params.Background && !params.Stream {
		return result, err
	}
	return c.attachAgain(ctx, &rest, counted, err)
}
