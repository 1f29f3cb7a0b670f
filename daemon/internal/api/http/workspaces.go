package http

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/kballard/go-shellquote"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// An outcome is a job's result in short.
type outcome struct {
	// ExitCode is -1 unless the command has ended by itself. For a signal it is a shell's.
	ExitCode   int        `json:"exit_code"`
	Stdout     string     `json:"stdout"`
	Stderr     string     `json:"stderr"`
	DurationMS int64      `json:"duration_ms"`
	Truncated  bool       `json:"truncated"`
	JobID      *rpc.JobID `json:"job_id"`
	TimedOut   bool       `json:"timed_out,omitzero"`
	Killed     int        `json:"killed_processes,omitzero"`
	Error      *rpc.Error `json:"error,omitzero"`
}

func outcomeOf(r *rpc.RunJobResult) outcome {
	o := outcome{-1, r.Stdout.Text, r.Stderr.Text, r.DurationMS, r.Stdout.Truncated || r.Stderr.Truncated, &r.JobID, false, r.KilledProcesses, r.Error}
	switch {
	case r.Status == rpc.StatusTimedOut:
		o.TimedOut, o.Error = true, nil
	case r.Status != rpc.StatusCompleted:
	case r.ExitCode != nil:
		o.ExitCode = *r.ExitCode
	case r.Signal != nil:
		o.ExitCode = 128 + int(unix.SignalNum(*r.Signal))
	}
	return o
}

// runCommand answers with an outcome. A refusal by policy takes that form whether or not it has become a job.
func runCommand[P any](x exchange, method string, params P) error {
	var o outcome
	switch result, err := call[rpc.RunJobResult](x, method, params); {
	case err == nil:
		o = outcomeOf(result)
	case rpc.CodeOf(err).IsPolicy():
		o = outcome{ExitCode: -1, Error: fault.From(err, "", "")}
	default:
		return err
	}
	body, err := codec.Marshal(&o)
	if err == nil {
		web.Respond(x.w, http.StatusOK, body)
	}
	return err
}

func (x exchange) exec() error {
	p, err := fromBody[rpc.WorkspaceExecParams](x)
	if err != nil {
		return err
	}
	p.ID = x.workspace()
	return runCommand(x, "workspace.exec", p)
}

// words are an array, or a string that is split at spaces and quotes. Nothing in it is expanded.
type words []string

func (w *words) UnmarshalJSON(data []byte) (err error) {
	var text string
	if json.Unmarshal(data, &text) == nil {
		*w, err = shellquote.Split(text)
	} else if json.Unmarshal(data, (*[]string)(w)) != nil {
		err = errors.New("want an array of strings, or a string")
	}
	return err
}

func (x exchange) git() error {
	p, err := fromBody[struct {
		rpc.WorkspaceGitParams
		Args words `json:"args"`
	}](x)
	if err != nil {
		return err
	}
	p.ID, p.WorkspaceGitParams.Args = x.workspace(), p.Args
	return runCommand(x, "workspace.git", p.WorkspaceGitParams)
}

func (x exchange) download() error {
	p, err := fromQuery[struct {
		Path string `json:"path"`
	}](x)
	if err != nil {
		return err
	}
	return asError(x.OpenFile(x.r.Context(), rpc.ReadParams{ID: x.workspace(), Path: p.Path}, x.sendAs(p.Path)))
}
