package record

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func stored(t *testing.T, text string) output.Stored {
	t.Helper()
	c := must(output.Create(filepath.Join(t.TempDir(), "out"), "", 8000))
	if err := c.WriteAfter(0, []byte(text)); err != nil {
		t.Fatal(err)
	}
	return must(c.Finish())
}

func complete(t *testing.T, r, original *rpc.RunJobResult, stdout, stderr string, maxBytes int64) *rpc.RunJobResult {
	t.Helper()
	if err := Complete(r, original, stored(t, stdout), stored(t, stderr), maxBytes); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestAResultFitsAnyBoundThatRoomAccepts(t *testing.T) {
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 0))
		text := func(most int) string {
			return strings.Repeat([]string{"a", "\x01", "é", "a\xff", `"`}[r.IntN(5)], r.IntN(most))
		}
		request := &rpc.RunJobRequest{Command: rpc.Command{Argv: []string{"x", text(500)}}, Trace: []byte(`{"a":[[1,2],{"b":null}]}`)}
		bound := 1<<20 - must(Room(request, 1<<20))
		if _, err := Room(request, bound-1); rpc.CodeOf(err) != rpc.CodeInvalid {
			t.Fatalf("seed %d: one byte too few: %v", seed, err)
		}
		bound += int64(seed%3) * r.Int64N(9000)
		id, hash := rpc.JobID(strings.Repeat("j", 64)), strings.Repeat("0", 64)
		result := must(Begin(request, &store.State{JobID: id, Status: rpc.StatusBackendUnavailable, SnapshotSHA256: hash}))
		result.Error = fault.With(fault.New(rpc.CodeSpawnFailed, text(900), "%s", text(900)), "path", text(900))
		result.PolicyDecision = rpc.PolicyDecision{PolicyVersion: "sha256:" + hash, Messages: []string{text(600)}}
		listed := r.IntN(20)
		for range listed {
			result.Changes, result.Excluded = append(result.Changes, rpc.Change{Path: text(99)}), append(result.Excluded, text(99))
			result.SkippedArtifacts = append(result.SkippedArtifacts, rpc.SkippedArtifact{Path: text(99)})
		}
		complete(t, result, &rpc.RunJobResult{JobID: id}, text(9000), text(9000), bound)
		if size := int64(len(must(codec.Indent(result)))); size > bound {
			t.Errorf("seed %d: %d bytes under a bound of %d", seed, size, bound)
		}
		if result.ChangesTruncated != (len(result.Changes) < listed) || result.Error.Code != rpc.CodeSpawnFailed {
			t.Errorf("seed %d: shrinking misreports: %+v", seed, result)
		}
	}
}

func TestALongHintBehindAShortMessageShrinksToo(t *testing.T) {
	r := &rpc.RunJobResult{Error: fault.New(rpc.CodeSpawnFailed, strings.Repeat("\x01", 600), "no")}
	if size := len(must(codec.Indent(complete(t, r, nil, "", "", 4096)))); size > 4096 {
		t.Errorf("%d bytes", size)
	}
}

func TestAShortStreamStaysWholeAndLeavesItsRoom(t *testing.T) {
	r := complete(t, &rpc.RunJobResult{}, nil, strings.Repeat("x", 7000), "oops", 6000)
	if r.Stderr.Text != "oops" || r.Stderr.Truncated || !r.Stdout.Truncated || len(r.Stdout.Text) < 4000 {
		t.Errorf("stderr %+v, and %d bytes of stdout", r.Stderr, len(r.Stdout.Text))
	}
}

func TestTheHashAndDifferencesCoverTheOutcomeOnly(t *testing.T) {
	type result = rpc.RunJobResult
	base := func() *result {
		return &result{JobID: "first", ExitCode: new(0), Artifacts: []rpc.Artifact{{Path: "a", SHA256: "1"}}}
	}
	original := complete(t, base(), nil, "", "", 1<<20)
	for _, c := range []struct {
		differs, stdout, stderr string
		sameHash                bool
		edit                    func(*result)
	}{
		{"", "", "", true, func(r *result) {
			r.JobID, r.StartedAt, r.Usage.CPUMS, r.Artifacts[0].StorageURI = "second", new(store.Now().AddDate(-1, 0, 0)), 9, "elsewhere"
		}},
		{"request", "", "", true, func(r *result) { r.Replay.RequestSHA256 = "x" }},
		{"workspace_snapshot", "", "", true, func(r *result) { r.Replay.WorkspaceSnapshotSHA256 = "x" }},
		{"status", "", "", false, func(r *result) { r.Status = rpc.StatusTimedOut }},
		{"exit_code", "", "", false, func(r *result) { r.ExitCode = new(1) }},
		{"exit_code signal", "", "", false, func(r *result) { r.ExitCode, r.Signal = nil, new("SIGTERM") }},
		{"stdout", "x", "", false, func(*result) {}},
		{"stderr", "", "x", false, func(*result) {}},
		{"artifacts", "", "", false, func(r *result) { r.Artifacts[0].SHA256 = "2" }},
		{"error", "", "", false, func(r *result) { r.Error = &rpc.Error{Code: rpc.CodeArtifactDenied} }},
	} {
		r := base()
		c.edit(r)
		got := complete(t, r, original, c.stdout, c.stderr, 1<<20).Replay
		if !slices.Equal(got.Differences, strings.Fields(c.differs)) || *got.Matches != (c.differs == "") || got.Of != "first" ||
			(got.ResultSHA256 == original.Replay.ResultSHA256) != c.sameHash {
			t.Errorf("%q: got %+v", c.differs, got)
		}
	}
}

func TestTheBoundOnAUsualResultIsOne(t *testing.T) {
	worst := slices.Repeat([]string{"", strings.Repeat("\x01", 900)}, 40)
	r := &rpc.RunJobResult{Command: rpc.CommandSummary{Argv: worst, Cwd: worst[1]}, Excluded: worst, PolicyDecision: rpc.PolicyDecision{Messages: worst}}
	if encoded, err := codec.Indent(r); err != nil || int64(len(encoded)) > mostBytes(r) {
		t.Errorf("%d bytes against a bound of %d; %v", len(encoded), mostBytes(r), err)
	}
}
