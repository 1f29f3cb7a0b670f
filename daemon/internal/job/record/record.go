// Package record turns what happened to a job into its result: hashed, compared
// with an original, and cut to the size that the request allows.
package record

import (
	"cmp"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// HashVersion is the version of the rules for the three hashes.
const HashVersion = 1

// fixedBytes is more than a result takes without its lists, texts, command and trace.
const fixedBytes = 3500

// Unisolated is the isolation of a job that had no sandbox.
var Unisolated = rpc.Isolation{
	Filesystem: rpc.NoMechanism, Network: rpc.NoMechanism, Memory: rpc.NoMechanism, CPU: rpc.NoMechanism,
	Processes: rpc.NoMechanism, Disk: rpc.NoMechanism, Syscalls: rpc.NoMechanism,
}

// Begin returns the result of a job that has got as far as state.
func Begin(r *rpc.RunJobRequest, state *store.State) (*rpc.RunJobResult, error) {
	hash, err := request.Hash(*r)
	return &rpc.RunJobResult{
		JobID: state.JobID, Status: state.Status, Backend: r.Backend.Kind, Image: state.Image, ExecIn: state.ExecIn,
		SandboxID: state.SandboxID, PID: state.PID, Notice: state.Notice,
		CreatedAt: state.CreatedAt, StartedAt: state.StartedAt,
		Command: rpc.CommandSummary{Argv: request.Argv(&r.Command), Cwd: r.Command.Cwd}, Trace: r.Trace,
		Isolation: cmp.Or(state.Isolation, Unisolated), PolicyDecision: state.PolicyDecision,
		Replay: rpc.Replay{HashVersion: HashVersion, RequestSHA256: hash, WorkspaceSnapshotSHA256: state.SnapshotSHA256},
	}, err
}

// Room returns how many of maxBytes are left for a result's lists and texts. It
// refuses a request whose own command and trace leave none.
func Room(r *rpc.RunJobRequest, maxBytes int64) (int64, error) {
	echoed, err := codec.Indent(struct {
		Command rpc.CommandSummary
		Trace   json.RawMessage `json:",omitzero"`
	}{rpc.CommandSummary{Argv: request.Argv(&r.Command), Cwd: r.Command.Cwd}, r.Trace})
	if err != nil {
		return 0, fault.Invalid("trace", "%v", err)
	}
	room := maxBytes - fixedBytes - int64(len(echoed))
	if room < 0 {
		return 0, fault.Invalid("limits.max_run_record_bytes", "must be at least %d to hold this command and trace", maxBytes-room)
	}
	return room, nil
}

// Complete adds the times, the output and the hashes to a terminal result. original is nil unless the job is a replay.
func Complete(r, original *rpc.RunJobResult, stdout, stderr output.Stored, maxBytes int64) error {
	r.EndedAt = cmp.Or(r.EndedAt, new(store.Now()))
	if r.StartedAt == nil {
		r.StartedAt = r.EndedAt
	}
	r.DurationMS = max(r.EndedAt.Sub(*r.StartedAt).Milliseconds(), 0)
	r.Stdout, r.Stderr = stdout.Summary(), stderr.Summary()
	err := Rehash(r)
	if original != nil {
		r.Replay.Of, r.Replay.Differences = original.JobID, differences(original, r)
		r.Replay.Matches = new(len(r.Replay.Differences) == 0)
	}
	return errors.Join(err, Fit(r, stdout, stderr, maxBytes))
}

// Rehash hashes a result anew, after its status or its error has changed.
func Rehash(r *rpc.RunJobResult) (err error) {
	r.Replay.ResultSHA256, err = codec.Hash(outcomeOf(r))
	return err
}

// An outcome is what result_sha256 covers, which is no ids and no times.
type outcome struct {
	Status    rpc.Status     `json:"status"`
	ExitCode  *int           `json:"exit_code"`
	Signal    *string        `json:"signal"`
	Stdout    string         `json:"stdout_sha256"`
	Stderr    string         `json:"stderr_sha256"`
	Artifacts []artifactHash `json:"artifacts"`
	ErrorCode rpc.Code       `json:"error_code,omitzero"`
}

type artifactHash struct {
	Path   string `json:"path"`
	SHA256 string `json:"sha256"`
}

func outcomeOf(r *rpc.RunJobResult) outcome {
	o := outcome{Status: r.Status, ExitCode: r.ExitCode, Signal: r.Signal, Stdout: r.Stdout.SHA256, Stderr: r.Stderr.SHA256}
	for _, a := range r.Artifacts {
		o.Artifacts = append(o.Artifacts, artifactHash{a.Path, a.SHA256})
	}
	if r.Error != nil {
		o.ErrorCode = r.Error.Code
	}
	return o
}

func differences(original, replay *rpc.RunJobResult) []string {
	a, b := outcomeOf(original), outcomeOf(replay)
	differing := []string{}
	for _, field := range []struct {
		name string
		same bool
	}{
		{"request", original.Replay.RequestSHA256 == replay.Replay.RequestSHA256},
		{"workspace_snapshot", original.Replay.WorkspaceSnapshotSHA256 == replay.Replay.WorkspaceSnapshotSHA256},
		{"image", original.Image == replay.Image},
		{"status", a.Status == b.Status},
		{"exit_code", reflect.DeepEqual(a.ExitCode, b.ExitCode)},
		{"signal", reflect.DeepEqual(a.Signal, b.Signal)},
		{"stdout", a.Stdout == b.Stdout},
		{"stderr", a.Stderr == b.Stderr},
		{"artifacts", slices.Equal(a.Artifacts, b.Artifacts)},
		{"error", a.ErrorCode == b.ErrorCode},
	} {
		if !field.same {
			differing = append(differing, field.name)
		}
	}
	return differing
}

// Fit gives r as much of the output's text as keeps result.json within maxBytes.
// The lists that are bounded anyway shrink only if they do not fit even without text.
func Fit(r *rpc.RunJobResult, stdout, stderr output.Stored, maxBytes int64) error {
	room := maxBytes - mostBytes(r)
	if room < 2*escaped*max(stdout.Kept(), stderr.Kept())+markerRoom { // The text may not all fit, so the room is counted exactly.
		var err error
		if room, err = shrinkLists(r, maxBytes); err != nil {
			return err
		}
	}
	// The shorter stream goes first, and leaves what it does not need of its half.
	streams := [2]struct {
		stored output.Stored
		into   *rpc.Output
	}{{stderr, &r.Stderr}, {stdout, &r.Stdout}}
	if stdout.Kept() < stderr.Kept() {
		streams[0], streams[1] = streams[1], streams[0]
	}
	for i, s := range streams {
		text, used, shortened, err := s.stored.Text(room / int64(len(streams)-i))
		if err != nil {
			return err
		}
		s.into.Text, s.into.Truncated, room = text, s.into.Truncated || shortened, room-used
	}
	return nil
}

const (
	// escaped is the most that a byte takes in a JSON string.
	escaped = 6
	// markerRoom is more than the markers of two streams take.
	markerRoom = 1024
	// itemBytes is more than an element of a list takes without its texts.
	itemBytes = 512
)

// mostBytes bounds the size of a usual result from above, for far less than encoding it.
func mostBytes(r *rpc.RunJobResult) int64 {
	if r.Error != nil || r.Trace != nil || len(r.Artifacts)+len(r.SkippedArtifacts)+len(r.Changes)+len(r.Network.Allowed)+len(r.Network.Denied) > 0 {
		return math.MaxInt64
	}
	size := fixedBytes + escaped*len(r.Command.Cwd)
	for _, list := range [...][]string{r.Command.Argv, r.Excluded, r.Withheld, r.PolicyDecision.Messages} {
		for _, text := range list {
			size += itemBytes + escaped*len(text)
		}
	}
	return int64(size)
}

func shrinkLists(r *rpc.RunJobResult, maxBytes int64) (room int64, err error) {
	for {
		encoded, err := codec.Indent(r)
		room = maxBytes - int64(len(encoded))
		switch {
		case err != nil || room >= 0:
			return room, err
		case len(r.Excluded) > 0:
			r.Excluded = r.Excluded[:len(r.Excluded)/2]
		case len(r.Withheld) > 0:
			r.Withheld = r.Withheld[:len(r.Withheld)/2]
		case len(r.Changes) > 0:
			r.Changes, r.ChangesTruncated = r.Changes[:len(r.Changes)/2], true
		case len(r.Network.Allowed)+len(r.Network.Denied) > 0:
			n := &r.Network
			n.Allowed, n.Denied, n.Truncated = n.Allowed[:len(n.Allowed)/2], n.Denied[:len(n.Denied)/2], true
		case len(r.SkippedArtifacts) > 0:
			r.SkippedArtifacts = r.SkippedArtifacts[:len(r.SkippedArtifacts)/2]
		case len(r.PolicyDecision.Messages) > 0:
			r.PolicyDecision.Messages = nil
		case r.Error != nil && (r.Error.Message != string(r.Error.Code) || r.Error.Hint != "" || len(r.Error.Details) > 0):
			r.Error = &rpc.Error{Code: r.Error.Code, Message: string(r.Error.Code)}
		default: // Room keeps this from happening.
			return 0, nil
		}
	}
}
