package mcp

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

const sandboxRun = "sandbox_run"

// runSchema describes the common fields of a request to the model. daemon.ParseRequest validates all fields.
//
//go:embed sandbox_run.json
var runSchema []byte

type runInput struct {
	Request    json.RawMessage `json:"request"`
	Background bool            `json:"background,omitempty"`
}

type cancelInput struct {
	JobID rpc.JobID `json:"job_id"`
}

type getInput struct {
	JobID   rpc.JobID  `json:"job_id"`
	Wait    bool       `json:"wait,omitempty" jsonschema:"wait for the job to end"`
	Timeout float64    `json:"timeout,omitempty" jsonschema:"in seconds: wait at most this long, and leave the job running"`
	Stream  rpc.Stream `json:"stream,omitempty" jsonschema:"stdout or stderr: return only that one, uncut, from offset on"`
	Offset  int64      `json:"offset,omitempty" jsonschema:"in bytes; next_offset is where to go on"`
}

func (s *session) addJobTools() {
	run := s.tool(sandboxRun, writes|connects, "Run one command in a fresh sandbox, on a throw-away copy of a directory or on files given inline. "+
		"The source is never changed. For work in several steps, use workspace_exec.")
	run.InputSchema = json.RawMessage(runSchema)
	add(s, run, s.run)
	add(s, s.tool("job_get", reads, "Fetch a job's status and output so far, wait for it, or read more of its output."), s.get)
	add(s, s.tool("job_cancel", writes, "Kill a job that runs in the background, with all that it has started, and return its result."), func(c call, in *cancelInput) (*jobResult, error) {
		result, err := shorten(s.Client.Cancel(c.ctx, in.JobID))
		if err == nil && result.Status == rpc.StatusCancelled { // The cancellation was asked for, so it is no error.
			result.Error = nil
		}
		return result, err
	})
}

func (s *session) run(c call, in *runInput) (*jobResult, error) {
	r, err := daemon.ParseRequest(in.Request)
	if err == nil {
		err = s.restrict(c.ctx, r)
	}
	if err != nil {
		return nil, err
	}
	if !in.Background && c.progress == nil {
		return shorten(s.Client.Run(c.ctx, r))
	}
	if !in.Background {
		return shorten(s.Client.Stream(c.ctx, r, c.progress.events()))
	}
	submission, err := s.Client.Submit(c.ctx, r)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	s.background = append(s.background, submission.JobID)
	s.mu.Unlock()
	return shorten(s.Client.Get(c.ctx, submission.JobID))
}

var errEnough = errors.New("enough output")

// await returns a job's result once the job has ended, or the call has waited as long as it asks to.
func (s *session) await(c call, in *getInput) (*rpc.RunJobResult, error) {
	timeout, err := milliseconds(in.Timeout)
	if err != nil {
		return nil, err
	}
	if timeout != nil {
		waiting, stop := context.WithTimeout(c.ctx, time.Duration(*timeout)*time.Millisecond)
		defer stop()
		r, err := s.Client.Wait(waiting, in.JobID)
		if waiting.Err() == nil {
			return r, err
		}
	}
	return s.Client.Attach(c.ctx, rpc.AttachParams{JobID: in.JobID, NoWait: !in.Wait || timeout != nil}, nil)
}

func (s *session) get(c call, in *getInput) (*jobResult, error) {
	if in.Stream != "" && in.Stream != rpc.Stdout && in.Stream != rpc.Stderr {
		return nil, refusal(rpc.CodeInvalid, "", "stream: must be stdout or stderr")
	}
	result, err := shorten(s.await(c, in))
	if err != nil || in.Stream == "" {
		return result, err
	}
	var text []byte
	end := in.Offset
	_, err = s.Client.Attach(c.ctx, rpc.AttachParams{JobID: in.JobID, StdoutOffset: in.Offset, StderrOffset: in.Offset, NoWait: true}, func(chunk rpc.OutputChunk) error {
		if chunk.Stream != in.Stream {
			return nil
		}
		if len(text) == maxStdout || len(text) > 0 && chunk.Offset != end { // The buffer is full, or the record has a gap here.
			return errEnough
		}
		part := chunk.Data[:min(len(chunk.Data), maxStdout-len(text))]
		text, end = append(text, part...), chunk.Offset+int64(len(part))
		if len(part) < len(chunk.Data) {
			return errEnough
		}
		return nil
	})
	if result.Truncated = errors.Is(err, errEnough); err != nil && !result.Truncated {
		return nil, err
	}
	if whole := escape.WholeLen(text); result.Truncated && whole > 0 {
		text, end = text[:whole], end-int64(len(text)-whole)
	}
	result.Stdout, result.Stderr, result.NextOffset = strings.ToValidUTF8(string(text), "\uFFFD"), "", end
	if in.Stream == rpc.Stderr {
		result.Stdout, result.Stderr = "", result.Stdout
	}
	return result, nil
}
