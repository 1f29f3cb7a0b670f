package store

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// State is status.json. A run exists from the moment that it has that file.
type State struct {
	JobID     rpc.JobID  `json:"job_id"`
	Status    rpc.Status `json:"status"`
	CreatedAt time.Time  `json:"created_at"`
	StartedAt *time.Time `json:"started_at,omitzero"`
	// Detached is set if the job outlives its caller's connection.
	Detached       bool               `json:"detached,omitzero"`
	SnapshotSHA256 string             `json:"workspace_snapshot_sha256,omitzero"`
	PolicyDecision rpc.PolicyDecision `json:"policy_decision"`
	// Isolation and Image are set from the moment that the job has a sandbox. A
	// replay has its Image from the start.
	Isolation rpc.Isolation `json:"isolation,omitzero"`
	Image     rpc.Digest    `json:"image,omitzero"`
	// ExecIn is the job in whose sandbox this one runs, if it is an exec process.
	ExecIn rpc.JobID `json:"exec_in,omitzero"`
	// SandboxID is the live sandbox in which the job runs, if any, and Notice is as in its result.
	SandboxID rpc.SandboxID `json:"sandbox_id,omitzero"`
	Notice    string        `json:"notice,omitzero"`
	// PID is as in the job's result.
	PID int `json:"pid,omitzero"`
	// Outlasting is set once the job runs in a sandbox that the next daemon can take over.
	Outlasting *Outlasting `json:"outlasting,omitzero"`
	// BuildStep is set for a RUN of a Dockerfile, whose image has no digest.
	BuildStep bool `json:"build_step,omitzero"`
	// InputLost is set if stdin.txt lacks some of an interactive job's input.
	InputLost bool `json:"input_lost,omitzero"`
	Via       Via  `json:"via,omitzero"`
}

// Outlasting has what a command in a live sandbox has beside its request.
type Outlasting struct {
	Background bool `json:"background,omitzero"`
	Untimed    bool `json:"untimed,omitzero"`
}

// Via says which transport a caller has used.
type Via struct {
	Door rpc.Door `json:"door,omitzero"`
	// Address and Key are set for a caller that came over HTTP.
	Address string    `json:"address,omitzero"`
	Key     rpc.KeyID `json:"key,omitzero"`
}

// MakeArtifactsDir makes the directory that every run has, with artifacts or without.
func (d Dir) MakeArtifactsDir() error {
	if err := os.Mkdir(d.ArtifactsDir(), 0o700); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Request reads the normalised request.
func (d Dir) Request() (*rpc.RunJobRequest, error) {
	return ReadJSON[rpc.RunJobRequest](join(d, requestName))
}

// State reads the state. The error is fs.ErrNotExist if there is no such run.
func (d Dir) State() (*State, error) { return ReadJSON[State](join(d, stateName)) }

// Result reads the result. The error is fs.ErrNotExist until the job has ended.
func (d Dir) Result() (*rpc.RunJobResult, error) {
	return ReadJSON[rpc.RunJobResult](d.ResultPath())
}

// Ended returns when the run got its result. A directory that never became a run,
// or whose state is damaged, counts as ended when it was last touched.
func (d Dir) Ended() (at time.Time, finished bool) {
	info, err := os.Lstat(d.ResultPath())
	if err == nil {
		return info.ModTime(), true
	}
	state, err := d.State()
	_, unreadable := errors.AsType[syscall.Errno](err)
	if err == nil && !state.Status.Terminal() || unreadable && !errors.Is(err, fs.ErrNotExist) {
		return at, false
	}
	if info, err = os.Lstat(string(d)); err != nil {
		return at, false
	}
	return info.ModTime(), true
}

// Now returns the time with the precision that records have.
func Now() time.Time { return time.Now().UTC().Truncate(time.Microsecond) }

// WriteJSON replaces the file at path with v, and makes its directory if that is missing.
func WriteJSON[T any](path string, v T, mode atomicfs.SyncMode) error {
	return atomicfs.InDir(filepath.Dir(path), func() error { return replaceJSON(path, v, mode) })
}

// replaceJSON is WriteJSON that makes no directory, so that it brings back no run which has been removed.
func replaceJSON[T any](path string, v T, mode atomicfs.SyncMode) error {
	text, err := codec.Indent(v)
	if err != nil {
		return err
	}
	return atomicfs.Replace(path, text, mode)
}

// overwriteJSON puts a text that is no longer over a small file's, and syncs it. Spaces cover the
// rest of the old text, so that one write does it. The file keeps its inode, and takes no new block.
func overwriteJSON(path string, text []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC, 0)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	if err == nil {
		text = bytes.TrimSpace(text)
		padding := bytes.Repeat([]byte(" "), max(int(info.Size())-len(text)-1, 0))
		_, err = f.Write(append(append(text, padding...), '\n'))
	}
	return errors.Join(err, f.Close())
}

// ReadJSON reads what WriteJSON wrote.
func ReadJSON[T any](path string) (*T, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	v, err := codec.Unmarshal[T](text)
	if err != nil {
		return nil, &damagedError{path, err}
	}
	return v, nil
}

// A damagedError is an error of ReadJSON that is about the file's content.
type damagedError struct {
	path  string
	cause error
}

func (e *damagedError) Error() string { return e.path + " is damaged: " + e.cause.Error() }

func (*damagedError) Hint() string {
	return "restore that file from a backup, or delete what it is a part of; nothing else is affected"
}

func damaged(err error) bool {
	_, is := errors.AsType[*damagedError](err)
	return is
}
