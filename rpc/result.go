package rpc

import (
	"encoding/json"
	"time"
)

// A Status is the stage that a job has reached, or the way in which it ended.
type Status string

// The job statuses. All but StatusQueued and StatusRunning are terminal.
const (
	StatusQueued             Status = "queued"
	StatusRunning            Status = "running"
	StatusCompleted          Status = "completed" // with any exit code or signal
	StatusPolicyDenied       Status = "policy_denied"
	StatusTimedOut           Status = "timed_out"
	StatusCancelled          Status = "cancelled"
	StatusSetupFailed        Status = "setup_failed"
	StatusBackendUnavailable Status = "backend_unavailable"
	StatusInterrupted        Status = "interrupted" // the runner stopped or died
)

// Terminal reports whether a job with this status has ended.
func (s Status) Terminal() bool { return s != StatusQueued && s != StatusRunning }

// A Digest names an image: "sha256:" and 64 hex digits.
type Digest string

// RunJobResult is a job's outcome, or its current state if Status is not terminal. Times are in UTC.
type RunJobResult struct {
	JobID   JobID       `json:"job_id"`
	Status  Status      `json:"status"`
	Backend BackendKind `json:"backend"`
	// Image is the image that the job ran on, if its backend uses one. A replay runs on the same image.
	Image Digest `json:"image,omitzero"`
	// ExecIn is set for an exec process (see [Client.Exec]). It names the job in whose sandbox the process ran.
	ExecIn JobID `json:"exec_in,omitzero"`
	// SandboxID is set for a command in a live sandbox (see [Client.SandboxExec]).
	SandboxID SandboxID `json:"sandbox_id,omitzero"`
	// PID is set once such a command has started in the background. It is the id that the sandbox's other processes know it by.
	PID int `json:"pid,omitzero"`
	// Notice is set if that sandbox had to be started again. It says why, and that its processes were lost.
	Notice string `json:"notice,omitzero"`
	// ExitCode is nil if a signal ended the command, or it never ran.
	ExitCode *int `json:"exit_code"`
	// Signal names the signal that ended the command, such as "SIGTERM", or is nil.
	Signal     *string         `json:"signal"`
	Error      *Error          `json:"error,omitzero"`
	CreatedAt  time.Time       `json:"created_at"`
	StartedAt  *time.Time      `json:"started_at"`
	EndedAt    *time.Time      `json:"ended_at"`
	DurationMS int64           `json:"duration_ms"`
	Command    CommandSummary  `json:"command"`
	Trace      json.RawMessage `json:"trace,omitzero"`
	Stdout     Output          `json:"stdout"`
	Stderr     Output          `json:"stderr"`

	Artifacts        []Artifact        `json:"artifacts"`
	SkippedArtifacts []SkippedArtifact `json:"skipped_artifacts"`
	Changes          []Change          `json:"changes"`
	ChangesTruncated bool              `json:"changes_truncated"`
	// Excluded lists the first 100 paths that the default exclusions kept out of the snapshot.
	Excluded []string `json:"excluded"`
	// Withheld lists the first 100 files whose credentials were kept out of the snapshot. Workspace.AllowSecretPaths
	// lets them in.
	Withheld []string `json:"withheld,omitzero"`

	// KilledProcesses counts the processes, other than the main one, that were still running when the job ended.
	KilledProcesses int `json:"killed_processes"`

	Network        NetworkReport  `json:"network"`
	Usage          Usage          `json:"usage"`
	LimitsHit      []LimitName    `json:"limits_hit"`
	Isolation      Isolation      `json:"isolation"`
	Replay         Replay         `json:"replay"`
	PolicyDecision PolicyDecision `json:"policy_decision"`
}

// CommandSummary is the command, without its environment and input.
// For a command string, Argv is "bash", "-c" and the string.
type CommandSummary struct {
	Argv []string `json:"argv"`
	Cwd  string   `json:"cwd"`
}

// Output is what a job wrote to one stream.
type Output struct {
	// Text is the output as valid UTF-8. If Truncated is set, a marker replaces the middle of it.
	Text      string `json:"text"`
	Truncated bool   `json:"truncated"`
	// SHA256 is the hash of the stored output file, which keeps the raw bytes.
	SHA256     string `json:"sha256"`
	TotalBytes int64  `json:"total_bytes"`
	// Gap is the part of the stream that the stored file lacks.
	Gap Gap `json:"gap,omitzero"`
}

// A Gap is a range of bytes that was dropped from an output stream.
type Gap struct {
	Offset int64 `json:"offset"`
	Bytes  int64 `json:"bytes"`
}

// A FileKind is a type of file.
type FileKind string

// The kinds of file. An artifact is always a KindFile.
const (
	KindFile       FileKind = "file"
	KindExecutable FileKind = "executable"
	KindSymlink    FileKind = "symlink"
	KindDirectory  FileKind = "directory"
	// KindSpecial is a pipe, a socket or a device.
	KindSpecial FileKind = "special"
)

// An Artifact is a file that was collected from the workspace.
type Artifact struct {
	Path       string   `json:"path"`
	Kind       FileKind `json:"kind"`
	SizeBytes  int64    `json:"size_bytes"`
	SHA256     string   `json:"sha256"`
	StorageURI string   `json:"storage_uri"`
}

// A SkippedArtifact is a file that matched an artifact glob, but was not collected.
type SkippedArtifact struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

// A ChangeKind says what a job did to a file.
type ChangeKind string

// The kinds of change.
const (
	Added    ChangeKind = "added"
	Modified ChangeKind = "modified"
	Deleted  ChangeKind = "deleted"
)

// A Change is a file or symlink that the job changed.
type Change struct {
	Path string     `json:"path"`
	Kind ChangeKind `json:"kind"`
}

// NetworkReport lists the connections that a job made or attempted, by host and port.
type NetworkReport struct {
	Allowed []Connections `json:"allowed"`
	Denied  []Connections `json:"denied"`
	// Truncated is set if Allowed or Denied omits some destinations.
	Truncated bool `json:"truncated"`
}

// Connections summarises a job's connections to one host and port.
type Connections struct {
	Host string `json:"host"`
	// Port is zero for a name that was only looked up.
	Port  int   `json:"port"`
	Count int64 `json:"count"`
	// Bytes counts the traffic in both directions. SentBytes is the part that left the sandbox.
	Bytes     int64 `json:"bytes"`
	SentBytes int64 `json:"sent_bytes"`
	// Error is the reason for the latest failure of an allowed connection.
	Error string `json:"error,omitzero"`
	// Hint says what to allow so that a denied connection succeeds.
	Hint string `json:"hint,omitzero"`
}

// Usage is the time and memory that a job used.
type Usage struct {
	CPUMS          int64 `json:"cpu_ms"`
	MaxMemoryBytes int64 `json:"max_memory_bytes"`
	QueuedMS       int64 `json:"queued_ms"`
	SetupMS        int64 `json:"setup_ms"`
}

// A LimitName names a limit that a job hit, according to the kernel's accounting.
type LimitName string

// The limits that can be hit.
const (
	LimitMemory    LimitName = "memory"
	LimitProcesses LimitName = "processes"
	LimitCPUTime   LimitName = "cpu_time"
	LimitDisk      LimitName = "disk"
)

// An IsolationKey names a field of Isolation, for Policy.Require.
type IsolationKey string

// The isolation keys.
const (
	IsolateFilesystem IsolationKey = "filesystem"
	IsolateNetwork    IsolationKey = "network"
	IsolateMemory     IsolationKey = "memory"
	IsolateCPU        IsolationKey = "cpu"
	IsolateProcesses  IsolationKey = "processes"
	IsolateDisk       IsolationKey = "disk"
	IsolateSyscalls   IsolationKey = "syscalls"
)

// A Mechanism names the kernel feature that enforced one aspect of isolation, such as "cgroup_v2".
type Mechanism string

// NoMechanism means that an aspect of isolation was not enforced.
const NoMechanism Mechanism = "none"

// Isolation says how each aspect of a job's isolation was enforced.
type Isolation struct {
	Filesystem Mechanism `json:"filesystem"`
	Network    Mechanism `json:"network"`
	Memory     Mechanism `json:"memory"`
	CPU        Mechanism `json:"cpu"`
	Processes  Mechanism `json:"processes"`
	Disk       Mechanism `json:"disk"`
	Syscalls   Mechanism `json:"syscalls"`
}

// Replay holds the hashes by which runs are compared.
type Replay struct {
	HashVersion             int    `json:"hash_version"`
	RequestSHA256           string `json:"request_sha256"`
	WorkspaceSnapshotSHA256 string `json:"workspace_snapshot_sha256"`
	ResultSHA256            string `json:"result_sha256"`

	// The remaining fields are set only in the result of a replay. Of names the original job.
	Of      JobID `json:"of,omitzero"`
	Matches *bool `json:"matches,omitzero"`
	// Differences names the fields that differ from the original job's result.
	Differences []string `json:"differences,omitzero"`
}

// An Action is a policy's verdict.
type Action string

// The policy verdicts.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
)

// PolicyDecision says whether a request may run, and why.
type PolicyDecision struct {
	Action Action `json:"action"`
	// PolicyVersion identifies the operator's and the request's rules together.
	PolicyVersion string   `json:"policy_version"`
	Messages      []string `json:"messages"`
}
