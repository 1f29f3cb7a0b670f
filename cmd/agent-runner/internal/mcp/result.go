package mcp

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/rpc"
)

// The most bytes of each stream, and items of each list, in a result. A result has to fit a model's context window.
const (
	maxStdout, maxStderr = 16_000, 8_000
	maxListed            = 20
)

type jobResult struct {
	JobID      rpc.JobID  `json:"job_id"`
	Status     rpc.Status `json:"status"`
	ExitCode   *int       `json:"exit_code,omitempty"`
	Signal     *string    `json:"signal,omitempty"`
	Stdout     string     `json:"stdout"`
	Stderr     string     `json:"stderr"`
	Truncated  bool       `json:"truncated,omitempty" jsonschema:"output was cut in the middle; job_get with stream and offset reads the rest"`
	NextOffset int64      `json:"next_offset,omitempty"`
	DurationMS int64      `json:"duration_ms"`
	Changes    []string   `json:"changes,omitempty" jsonschema:"the files that sandbox_run or workspace_git has changed"`
	Artifacts  []string   `json:"artifacts,omitempty"`
	Killed     int        `json:"killed_processes,omitempty" jsonschema:"how many processes sandbox_run has left running; they were killed"`
	noted
	Error *problem `json:"error,omitempty"`
}

// failed reports whether the job could not run to its end. A non-zero exit code is no failure.
func (r *jobResult) failed() bool { return r.Error != nil && r.Status != rpc.StatusCompleted }

func shorten(r *rpc.RunJobResult, err error) (*jobResult, error) {
	if err != nil {
		return nil, err
	}
	short := &jobResult{
		JobID: r.JobID, Status: r.Status, ExitCode: r.ExitCode, Signal: r.Signal, DurationMS: r.DurationMS, Error: problemOf(r.Error),
		Stdout: cut(r.Stdout.Text, maxStdout), Stderr: cut(r.Stderr.Text, maxStderr),
		Truncated: r.Stdout.Truncated || r.Stderr.Truncated || len(r.Stdout.Text) > maxStdout || len(r.Stderr.Text) > maxStderr,
		Killed:    r.KilledProcesses,
		Changes:   listed(r.Changes, describeChange),
		Artifacts: listed(r.Artifacts, func(a rpc.Artifact) string { return a.Path }),
	}
	short.note(remarks(&r.PolicyDecision)...)
	short.note(listed(r.LimitsHit, func(l rpc.LimitName) string { return fmt.Sprintf("the job met its %s limit", l) })...)
	short.note(listed(r.Network.Denied, func(c rpc.Connections) string { return "the network policy denied " + c.Host + ": " + hostHint })...)
	short.noteWithheld(r.Withheld)
	return short, nil
}

const (
	hostHint   = "the user can allow a host by starting this server with --allow-host"
	secretHint = "the user can allow a file by starting this server with --allow-secret"
)

func (r *jobResult) noteWithheld(paths []string) {
	if len(paths) > 0 {
		names := listed(paths, func(path string) string { return path })
		r.note("the sandbox lacks the credentials in " + strings.Join(names, ", ") + "; " + secretHint)
	}
}

// explainWithheld adds to a failed read's error that the file was withheld as a credential, if so, and how to allow it.
func (s *session) explainWithheld(c call, file string, err error) error {
	failure, ok := errors.AsType[*rpc.Error](err)
	if !ok || failure.Code == rpc.CodeInvalid {
		return err
	}
	file = s.sandbox.relative(c, file)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.ContainsFunc(s.withheld, func(withheld string) bool { return strings.HasPrefix(path.Clean(file)+"/", withheld+"/") }) {
		return err
	}
	return refusal(failure.Code, secretHint, "%s; it was withheld as a credential", failure.Message)
}

// shortenInWorkspace is like shorten, for a job in the workspace. Its first result also names the withheld credentials.
func (s *session) shortenInWorkspace(r *rpc.RunJobResult, err error) (*jobResult, error) {
	short, err := shorten(r, err)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	short.noteWithheld(s.unmentioned)
	s.unmentioned = nil
	if r.ExitCode != nil && *r.ExitCode != 0 {
		short.note(listed(s.remarks, func(text string) string { return "for the user, if this is the cause: " + text })...)
		s.remarks = nil
	}
	return short, nil
}

func describeChange(c rpc.Change) string { return string(c.Kind) + " " + c.Path }

// remarks returns the messages that follow a decision's verdict, such as that the workspace's disk has had errors.
func remarks(d *rpc.PolicyDecision) []string { return d.Messages[min(1, len(d.Messages)):] }

func listed[T any](all []T, describe func(T) string) (texts []string) {
	for _, item := range all[:min(len(all), maxListed)] {
		texts = append(texts, describe(item))
	}
	if more := len(all) - maxListed; more > 0 {
		texts = append(texts, fmt.Sprint("and ", more, " more"))
	}
	return texts
}

// cut shortens text to about most bytes by removing its middle. It keeps more of the end, where errors usually are.
func cut(text string, most int) string {
	if len(text) <= most {
		return text
	}
	head, tail := text[:most/3], text[len(text)-2*most/3:]
	return strings.ToValidUTF8(fmt.Sprintf("%s\n[... cut from byte %d on ...]\n%s", head, len(head), tail), "")
}
