package rpc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"
)

// A JobID names a job among the jobs of one caller. It has 1 to 64 letters, digits, underscores and hyphens.
type JobID string

// RunJobRequest asks for one command to be run. Only Command is required.
type RunJobRequest struct {
	// JobID is assigned if empty. Repeating a request with the same id returns the first job, and runs nothing.
	JobID JobID `json:"job_id,omitzero"`
	// Trace is any JSON object. The runner stores it, and returns it in the result.
	Trace       json.RawMessage `json:"trace,omitzero"`
	Workspace   Workspace       `json:"workspace,omitzero"`
	Mounts      []Mount         `json:"mounts,omitzero"`
	Environment Environment     `json:"environment,omitzero"`
	Command     Command         `json:"command"`
	Policy      Policy          `json:"policy,omitzero"`
	Secrets     []Secret        `json:"secrets,omitzero"`
	Limits      Limits          `json:"limits,omitzero"`
	Backend     Backend         `json:"backend,omitzero"`
}

// A Source says where a workspace's files come from.
type Source string

// The sources of a job's files.
const (
	SourceLocalPath Source = "local_path"
	SourceInline    Source = "inline"
	SourceNone      Source = "none"
	// SourceWorkspace is a persistent workspace, whose files the job changes in place.
	SourceWorkspace Source = "workspace"
)

// A SnapshotStrategy says how a job gets its files.
type SnapshotStrategy string

// The strategies.
const (
	// SnapshotCopy gives the job a private copy. The source never changes.
	SnapshotCopy SnapshotStrategy = "copy"
	// SnapshotLive has the job work in the host's directory itself, once a snapshot has been taken.
	// Credentials stay hidden there, and what the host would run by itself is read-only.
	SnapshotLive SnapshotStrategy = "live"
)

// DefaultExcludes says which files a snapshot leaves out even if Workspace.Exclude does not name them.
type DefaultExcludes string

// The sets of default exclusions.
const (
	ExcludeAll     DefaultExcludes = "all" // version control data, caches and secrets
	ExcludeSecrets DefaultExcludes = "secrets"
)

// Workspace describes the files that a job starts with. The zero value is an empty directory.
type Workspace struct {
	// Source, if empty, is inferred from ID, Path and Files.
	Source Source `json:"source,omitzero"`
	// ID names a persistent workspace. Its settings become the request's defaults.
	ID WorkspaceID `json:"id,omitzero"`
	// Path is the absolute path of a host directory to copy. It is read with the caller's rights.
	Path string `json:"path,omitzero"`
	// OwnPath is where the files appear beside /workspace. The default is Path, or the directory that a persistent workspace was copied from.
	OwnPath string `json:"own_path,omitzero"`
	// Files maps paths to the files of an inline workspace. If Path is set too, Files are added to its copy.
	Files            map[string]File  `json:"files,omitzero"`
	SnapshotStrategy SnapshotStrategy `json:"snapshot_strategy,omitzero"`
	// Since, with SnapshotLive, names an earlier such job. The changes then count from that job's snapshot.
	Since JobID `json:"since,omitzero"`
	// Include and Exclude are globs, relative to the workspace, that choose what is copied. Exclude wins.
	Include         []string        `json:"include,omitzero"`
	Exclude         []string        `json:"exclude,omitzero"`
	DefaultExcludes DefaultExcludes `json:"default_excludes,omitzero"`
	// AllowSecretPaths are globs of credential files to copy, which would otherwise be withheld.
	AllowSecretPaths []string `json:"allow_secret_paths,omitzero"`
}

// A File is a file whose content is part of a request. In JSON it is a string of text, or an object with "base64" and
// "executable".
type File struct {
	Content    []byte
	Executable bool
}

type fileObject struct {
	Base64     *[]byte `json:"base64"`
	Executable bool    `json:"executable"`
}

// MarshalJSON implements json.Marshaler.
func (f File) MarshalJSON() ([]byte, error) {
	if !f.Executable && utf8.Valid(f.Content) {
		return json.Marshal(string(f.Content))
	}
	return json.Marshal(fileObject{new(append([]byte{}, f.Content...)), f.Executable})
}

// UnmarshalJSON implements json.Unmarshaler.
func (f *File) UnmarshalJSON(data []byte) error {
	const want = `want text, or {"base64": ..., "executable": ...}`
	var text string
	if json.Unmarshal(data, &text) == nil {
		*f = File{Content: []byte(text)}
		return nil
	}
	var object fileObject
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&object); err != nil && data[0] == '{' {
		return fmt.Errorf("%s: %w", want, err)
	}
	if object.Base64 == nil {
		return errors.New(want)
	}
	*f = File{*object.Base64, object.Executable}
	return nil
}

// Command describes the process that a job runs. Set either Argv or Shell.
type Command struct {
	// Argv is the program and its arguments. No shell interprets them.
	Argv []string `json:"argv,omitzero"`
	// Shell is a command string for bash -c. Policy.Screen says whether the runner screens it first.
	Shell string `json:"shell,omitzero"`
	// Login has Shell run by a login shell, which reads the profiles first.
	Login bool `json:"login,omitzero"`
	// Cwd is the working directory. It is relative to the workspace, or absolute. That of a one-shot job must be inside the workspace, unless it has an image.
	// In a live sandbox it may also start with "~", for $HOME.
	Cwd string `json:"cwd,omitzero"`
	// User, only on an image, is a name or a uid, either with or without a colon and a group. A one-shot job that
	// names any but JobUser gets a sandbox with all of the image's users. In a live sandbox the default is the sandbox's.
	User string            `json:"user,omitzero"`
	Env  map[string]string `json:"env,omitzero"`
	// Stdin is the command's input. Without Stdin, StdinData or Interactive, the command reads /dev/null.
	Stdin *string `json:"stdin,omitzero"`
	// StdinData is the command's input as any bytes, in place of Stdin, which must be UTF-8.
	StdinData []byte `json:"stdin_base64,omitzero"`
	// Interactive keeps stdin open after Stdin or StdinData, so that [Client.Input] can write more.
	Interactive bool `json:"interactive,omitzero"`
	// TTY connects all three streams to a terminal, whose output is reported as stdout. TTY implies Interactive.
	TTY bool `json:"tty,omitzero"`
	// Rows and Cols are the terminal's initial size, 24 by 80 by default. [Client.Resize] changes it.
	Rows int `json:"rows,omitzero"`
	Cols int `json:"cols,omitzero"`
}

// HasStdin reports whether the command is given input, in the request or while it runs.
func (c *Command) HasStdin() bool { return c.Stdin != nil || c.StdinData != nil || c.Interactive }

// A Secret is a confidential environment variable of one job. Its value is never stored, hashed or logged, and is
// masked in the job's output.
type Secret struct {
	// Env is the name of the environment variable.
	Env   string `json:"env"`
	Value string `json:"value,omitzero"`
	// Hosts, if set, keeps the value out of the sandbox. The variable holds a placeholder instead, which the runner
	// replaces with the value in the headers of HTTPS requests to these hosts.
	Hosts []string `json:"hosts,omitzero"`
}

// A Network is a network mode, which says what hosts a job may connect to.
type Network string

// The network modes.
const (
	NetworkDisabled  Network = "disabled"
	NetworkAllowlist Network = "allowlist" // only Policy.AllowedHosts
	NetworkEnabled   Network = "enabled"   // Policy.AllowedHosts and any public host
)

// A WritePolicy says whether a job may change its workspace.
type WritePolicy string

// The write policies. The job's /tmp and $HOME are writable under both.
const (
	WriteWorkspaceOnly WritePolicy = "workspace_only"
	WriteReadOnly      WritePolicy = "read_only"
)

// Special elements of Policy.AllowedCommands.
const (
	AnyCommand  = "*"    // every program
	DevCommands = "@dev" // a built-in list of common development tools
)

// Policy narrows what the operator allows. The zero value allows DevCommands,
// with no shell, environment, network or artifacts.
type Policy struct {
	// Screen says whether Command.Shell is screened, which by default it is. If Screen is false, shells are allowed, and
	// a nil AllowedCommands or AllowedEnv allows any program or variable. The string is then screened only if there are
	// Executables or a list of programs, here or from the operator, or if the operator has every string screened.
	Screen *bool `json:"screen,omitzero"`
	// AllowedCommands names the programs that may run. Nil means DevCommands, and an empty list allows none.
	AllowedCommands []string              `json:"allowed_commands,omitzero"`
	Executables     map[string]Executable `json:"executables,omitzero"`
	AllowShell      bool                  `json:"allow_shell,omitzero"`
	AllowedEnv      []string              `json:"allowed_env,omitzero"`
	Network         Network               `json:"network,omitzero"`
	// AllowedHosts holds patterns such as "example.org", "*.example.org" and "127.0.0.1:5432". If it is set, Network
	// defaults to NetworkAllowlist.
	AllowedHosts      []string       `json:"allowed_hosts,omitzero"`
	Require           []IsolationKey `json:"require,omitzero"`
	WritePolicy       WritePolicy    `json:"write_policy,omitzero"`
	ArtifactGlobs     []string       `json:"artifact_globs,omitzero"`
	ArtifactDenyGlobs []string       `json:"artifact_deny_globs,omitzero"`
}

// Executable holds additional policy rules for one program.
type Executable struct {
	// SHA256, if set, is the hash that the program's file must have.
	SHA256 string `json:"sha256,omitzero"`
	// AllowArgs, if not nil, lists prefixes. Every argument must start with one of them.
	AllowArgs []string `json:"allow_args,omitzero"`
	// DenyArgs lists prefixes that no argument may start with.
	DenyArgs []string `json:"deny_args,omitzero"`
}

// Limits bound a job's resources. A nil field takes its default, which [Client.Info] reports.
type Limits struct {
	TimeoutMS            *int64 `json:"timeout_ms,omitzero" toml:"timeout_ms"`
	MaxStdoutBytes       *int64 `json:"max_stdout_bytes,omitzero" toml:"max_stdout_bytes"`
	MaxStderrBytes       *int64 `json:"max_stderr_bytes,omitzero" toml:"max_stderr_bytes"`
	MaxArtifactBytes     *int64 `json:"max_artifact_bytes,omitzero" toml:"max_artifact_bytes"`
	MaxArtifactFileBytes *int64 `json:"max_artifact_file_bytes,omitzero" toml:"max_artifact_file_bytes"`
	MaxArtifactCount     *int64 `json:"max_artifact_count,omitzero" toml:"max_artifact_count"`
	MaxRunRecordBytes    *int64 `json:"max_run_record_bytes,omitzero" toml:"max_run_record_bytes"`
	MemoryMB             *int64 `json:"memory_mb,omitzero" toml:"memory_mb"`
	CPUCount             *int64 `json:"cpu_count,omitzero" toml:"cpu_count"`
	MaxProcesses         *int64 `json:"max_processes,omitzero" toml:"max_processes"`
	MaxOpenFiles         *int64 `json:"max_open_files,omitzero" toml:"max_open_files"`
	DiskMB               *int64 `json:"disk_mb,omitzero" toml:"disk_mb"`
	CPUTimeMS            *int64 `json:"cpu_time_ms,omitzero" toml:"cpu_time_ms"`
	AddressSpaceMB       *int64 `json:"address_space_mb,omitzero" toml:"address_space_mb"`
}

// A BackendKind is a kind of sandbox.
type BackendKind string

// The backends.
const (
	LocalProcess BackendKind = "local_process"
	Container    BackendKind = "container"
	Firecracker  BackendKind = "firecracker"
)

// Backend chooses the sandbox. The zero value is LocalProcess, and with an Image the default kind is Container.
type Backend struct {
	Kind BackendKind `json:"kind,omitzero"`
	// Profile names one of the operator's profiles.
	Profile string `json:"profile,omitzero"`
	// Image takes the place of the profile's. It is a name, a digest or a registry reference.
	Image string `json:"image,omitzero"`
}
