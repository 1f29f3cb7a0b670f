package rpc

import (
	"encoding/json"
	"time"
)

// RunParams are the parameters of job.run.
type RunParams struct {
	Request *RunJobRequest `json:"request"`
	// Stream asks for job.started and job.output notifications before the result.
	Stream bool `json:"stream,omitzero"`
}

// RequestParams are the parameters of job.submit and job.validate.
type RequestParams struct {
	Request *RunJobRequest `json:"request"`
}

// JobParams are the parameters of the methods that take only a job.
type JobParams struct {
	JobID JobID `json:"job_id"`
}

// CancelParams are the parameters of job.cancel.
type CancelParams struct {
	JobID JobID `json:"job_id"`
	// Caller is the uid or server key id that owns the job. Only the operator may name a caller other than itself.
	Caller string `json:"caller,omitzero"`
}

// ReplayParams are the parameters of job.replay.
type ReplayParams struct {
	JobID JobID `json:"job_id"`
	// Secrets gives a value for each secret of the original job. The replay uses the recorded Hosts.
	Secrets []Secret `json:"secrets,omitzero"`
}

// Submission is the result of job.submit.
type Submission struct {
	JobID  JobID  `json:"job_id"`
	Status Status `json:"status"`
}

// Validation is the result of job.validate.
type Validation struct {
	Request        *RunJobRequest `json:"request"`
	PolicyDecision PolicyDecision `json:"policy_decision"`
	// Error is the denial that running the request would give, or nil if the request is allowed.
	Error *Error `json:"error,omitzero"`
}

// ListParams are the parameters of job.list. The zero value lists the caller's newest 50 jobs.
type ListParams struct {
	Status Status `json:"status,omitzero"`
	Limit  int    `json:"limit,omitzero"`
	Cursor string `json:"cursor,omitzero"`
	// Caller selects the jobs of one uid or server key id, and All those of every caller. Both are for the operator.
	Caller string `json:"caller,omitzero"`
	All    bool   `json:"all,omitzero"`
}

// JobList is one page of jobs, newest first.
type JobList struct {
	Jobs []JobSummary `json:"jobs"`
	// NextCursor is empty on the last page.
	NextCursor string `json:"next_cursor,omitzero"`
}

// A JobSummary is a job's row in a list. A long Command.Argv is cut short.
type JobSummary struct {
	JobID      JobID          `json:"job_id"`
	Status     Status         `json:"status"`
	Backend    BackendKind    `json:"backend"`
	CreatedAt  time.Time      `json:"created_at"`
	DurationMS int64          `json:"duration_ms"`
	ExitCode   *int           `json:"exit_code"`
	Signal     *string        `json:"signal"`
	Command    CommandSummary `json:"command"`
	SandboxID  SandboxID      `json:"sandbox_id,omitzero"`
	// Caller owns the job, and Key is the API key that started it, if any. Both are set only if the request had
	// ListParams.Caller or ListParams.All.
	Caller string `json:"caller,omitzero"`
	Key    KeyID  `json:"key,omitzero"`
}

// ArtifactList is the result of job.artifacts.
type ArtifactList struct {
	JobID     JobID      `json:"job_id"`
	Artifacts []Artifact `json:"artifacts"`
}

// ReadArtifactParams are the parameters of job.read_artifact.
type ReadArtifactParams struct {
	JobID  JobID  `json:"job_id"`
	Path   string `json:"path"`
	Offset int64  `json:"offset,omitzero"`
	// Length is the most bytes to read. Its default and maximum is 1 MiB.
	Length int64 `json:"length,omitzero"`
}

// ReadChangeParams are the parameters of job.read_change.
type ReadChangeParams struct {
	JobID JobID `json:"job_id"`
	// SHA256 is the hash in a FileChange's Before or After.
	SHA256 string `json:"sha256"`
	Offset int64  `json:"offset,omitzero"`
	Length int64  `json:"length,omitzero"`
}

// A Chunk is a part of a file.
type Chunk struct {
	Data []byte `json:"base64"`
	EOF  bool   `json:"eof"`
}

// ChangeSet is the result of job.changes. It describes a job's edits fully enough to repeat them elsewhere.
type ChangeSet struct {
	// Source is the directory that the job's workspace was copied from, if any.
	Source string       `json:"source,omitzero"`
	Files  []FileChange `json:"files"`
	// Directories lists the directories that were created or removed, or whose permissions changed.
	Directories []FileChange `json:"directories,omitzero"`
	// Moved lists the deleted files that seem to have been moved to a path that is left out. Files omits these
	// deletions, because applying them would lose the content.
	Moved []Move `json:"moved,omitzero"`
	// LeftOut counts the changes that are never recorded: changes to credentials and to version control data, and new
	// files in caches.
	LeftOut int `json:"left_out"`
	// LeftOutPaths holds the first few paths that LeftOut counts.
	LeftOutPaths []string `json:"left_out_paths"`
	// Incomplete, if set, says why Files lacks some other changes.
	Incomplete string `json:"incomplete,omitzero"`
}

// A Move is the deletion of a file whose content seems to be at the path To now.
type Move struct {
	FileChange
	To string `json:"to"`
}

// A FileChange is the state of one path before and after a job. A nil state means that the path did not exist.
type FileChange struct {
	Path string `json:"path"`
	// RawPath holds the exact bytes of a path that is not UTF-8. Path is then only an approximation.
	RawPath []byte     `json:"path_base64,omitzero"`
	Before  *FileState `json:"before"`
	After   *FileState `json:"after"`
}

// ExactPath returns the changed path byte for byte, even if it is not UTF-8.
func (c *FileChange) ExactPath() string {
	if c.RawPath != nil {
		return string(c.RawPath)
	}
	return c.Path
}

// A FileState identifies one version of a file. The content of a symlink is its target.
type FileState struct {
	Kind      FileKind `json:"kind"`
	SizeBytes int64    `json:"size_bytes"`
	SHA256    string   `json:"sha256"`
	// Mode holds the permissions in octal, such as "0600". It is empty for a symlink, or if no mode was recorded.
	Mode string `json:"mode,omitzero"`
}

// Diff is the result of job.diff.
type Diff struct {
	// Patch is in the format of git diff --binary.
	Patch string `json:"patch"`
	// The remaining fields mean the same as in [ChangeSet].
	Moved        []Move   `json:"moved,omitzero"`
	LeftOut      int      `json:"left_out"`
	LeftOutPaths []string `json:"left_out_paths"`
	Incomplete   string   `json:"incomplete,omitzero"`
}

// AttachParams are the parameters of job.attach.
type AttachParams struct {
	JobID        JobID `json:"job_id"`
	StdoutOffset int64 `json:"stdout_offset,omitzero"`
	StderrOffset int64 `json:"stderr_offset,omitzero"`
	// NoWait sends the output so far, and returns without waiting for the job to end.
	NoWait bool `json:"no_wait,omitzero"`
}

// InputParams are the parameters of job.input.
type InputParams struct {
	JobID JobID  `json:"job_id"`
	Data  []byte `json:"base64,omitzero"`
	EOF   bool   `json:"eof,omitzero"`
	// Offset, unless nil, is how many bytes the earlier calls have had. The call can then be repeated: the command gets no byte twice.
	Offset *int64 `json:"offset,omitzero"`
}

// SignalParams are the parameters of job.signal.
type SignalParams struct {
	JobID JobID `json:"job_id"`
	// Signal is a name such as "SIGINT" or "INT".
	Signal string `json:"signal"`
}

// ResizeParams are the parameters of job.resize.
type ResizeParams struct {
	JobID JobID `json:"job_id"`
	Rows  int   `json:"rows"`
	Cols  int   `json:"cols"`
}

// ExecParams are the parameters of job.exec.
type ExecParams struct {
	JobID JobID `json:"job_id"`
	// Command is what to run. Its Env is added to the job's environment, and overrides it.
	Command Command `json:"command"`
	// TimeoutMS defaults to the job's timeout. The command is cancelled earlier if the job ends.
	TimeoutMS *int64 `json:"timeout_ms,omitzero"`
	// Stream asks for job.started and job.output notifications. As in job.attach, output past the limits may be lost.
	Stream bool `json:"stream,omitzero"`
}

// A Stream is one of a job's two outputs.
type Stream string

// The output streams.
const (
	Stdout Stream = "stdout"
	Stderr Stream = "stderr"
)

// The names of the notifications.
const (
	NotifyStarted = "job.started"
	NotifyOutput  = "job.output"
)

// Started is the notification that a streamed job has left the queue.
type Started struct {
	// RequestID is the JSON-RPC id of the call.
	RequestID json.RawMessage `json:"request_id"`
	JobID     JobID           `json:"job_id"`
}

// OutputChunk is the notification of a job's output.
type OutputChunk struct {
	JobID  JobID  `json:"job_id"`
	Stream Stream `json:"stream"`
	// Offset is the position of Data in the stream. It skips ahead where output was dropped.
	Offset int64  `json:"offset"`
	Data   []byte `json:"base64"`
}

// GCParams are the parameters of system.gc. A nil bound takes the configured value, and a zero bound keeps no run.
type GCParams struct {
	MaxAgeMS *int64 `json:"max_age_ms,omitzero"`
	MaxBytes *int64 `json:"max_bytes,omitzero"`
	// DryRun counts what would be deleted, and deletes nothing.
	DryRun bool `json:"dry_run,omitzero"`
}

// GCResult is the result of system.gc. Its sizes are bytes on disk, and include snapshots.
type GCResult struct {
	DeletedRuns int   `json:"deleted_runs"`
	FreedBytes  int64 `json:"freed_bytes"`
	KeptRuns    int   `json:"kept_runs"`
	KeptBytes   int64 `json:"kept_bytes"`
	// PurgedRuns counts the runs whose snapshots and changes were removed because their workspace was deleted.
	PurgedRuns int `json:"purged_runs"`
}

// SystemInfo is the result of system.info.
type SystemInfo struct {
	Version string `json:"version"`
	// Helper says whether a root helper builds the sandboxes.
	Helper   bool          `json:"helper"`
	Limits   LimitsInfo    `json:"limits"`
	Queue    QueueInfo     `json:"queue"`
	Backends []BackendInfo `json:"backends"`
}

// LimitsInfo gives the limits that a request gets by default, and the highest that it may ask for.
type LimitsInfo struct {
	Defaults Limits `json:"defaults"`
	Ceilings Limits `json:"ceilings"`
}

// QueueInfo describes the job queue, which all callers share.
type QueueInfo struct {
	Capacity      int `json:"capacity"`
	MaxConcurrent int `json:"max_concurrent"`
	Queued        int `json:"queued"`
	Running       int `json:"running"`
}

// BackendInfo reports whether the runner could build a sandbox of one kind.
type BackendInfo struct {
	Kind      BackendKind `json:"kind"`
	Available bool        `json:"available"`
	Isolation Isolation   `json:"isolation,omitzero"`
	// Profiles lists the names that Backend.Profile accepts. The other fields describe the profile "default".
	Profiles []string `json:"profiles,omitzero"`
	Image    Digest   `json:"image,omitzero"`
	// Problems explain why the backend is unavailable, or enforces less than it could.
	Problems []Error `json:"problems"`
}
