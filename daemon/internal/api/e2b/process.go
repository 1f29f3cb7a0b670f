package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/rpc"
)

// Each process is a job in the background, so it outlives its stream and the daemon. Its trace has its tag.

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args"`
	Envs map[string]string `json:"envs"`
	Cwd  string            `json:"cwd,omitzero"`
}

type terminal struct {
	Size struct {
		Cols int `json:"cols"`
		Rows int `json:"rows"`
	} `json:"size"`
}

type tagged struct {
	Tag string `json:"tag,omitzero"`
}

type selector struct {
	PID int `json:"pid"`
	tagged
}

type selected struct {
	Process selector `json:"process"`
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *terminal     `json:"pty"`
	Stdin   *bool         `json:"stdin"`
	tagged
}

// A processEvent has one of its fields.
type processEvent struct {
	Start     *startEvent `json:"start,omitzero"`
	Data      *dataEvent  `json:"data,omitzero"`
	End       *endEvent   `json:"end,omitzero"`
	KeepAlive *empty      `json:"keepalive,omitzero"`
}

type startEvent struct {
	PID int `json:"pid"`
}

type dataEvent struct {
	Stdout []byte `json:"stdout,omitzero"`
	Stderr []byte `json:"stderr,omitzero"`
	PTY    []byte `json:"pty,omitzero"`
}

type endEvent struct {
	ExitCode int    `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitzero"`
}

type processMessage struct {
	Event processEvent `json:"event"`
}

// commandOf returns a command string as one, so that the operator's rules for those hold.
func (b *sandbox) commandOf(r *startRequest) rpc.Command {
	p := &r.Process
	c := rpc.Command{Argv: append([]string{p.Cmd}, p.Args...), Env: p.Envs, Cwd: b.pathOf(p.Cwd), Interactive: !isFalse(r.Stdin)}
	if last := len(p.Args) - 1; p.Cmd == "/bin/bash" && last > 0 && p.Args[last] != "" {
		if c.Login = slices.Equal(p.Args[:last], []string{"-l", "-c"}); c.Login || slices.Equal(p.Args[:last], []string{"-c"}) {
			c.Argv, c.Shell = nil, p.Args[last]
		}
	}
	if r.PTY != nil {
		c.TTY, c.Rows, c.Cols = true, r.PTY.Size.Rows, r.PTY.Size.Cols
	}
	return c
}

func (x exchange) startProcess(ctx context.Context, r *startRequest, out *stream[processMessage]) (err error) {
	p := rpc.SandboxExecParams{ID: x.sandbox.ID, JobID: rpc.NewJobID(), Command: x.sandbox.commandOf(r), Background: true, Stream: true}
	if p.Command.User, err = x.user(); err != nil {
		return err
	}
	if policy.ListsPrograms(x.api.Config()) { // A profile could run any program, so a login shell would be refused.
		p.Command.Login = false
	}
	if r.Tag != "" {
		p.Trace, _ = codec.Marshal(r.tagged) // A text always encodes.
	}
	ended := x.limitTime(ctx, &p)
	call, f := x.call, follower{out: out, isTerminal: p.Command.TTY}
	call.Events.Output = f.output
	call.Events.Started = func(id rpc.JobID) {
		if job, err := ask[rpc.RunJobResult](ctx, x.call, "job.get", rpc.JobParams{JobID: id}); err == nil && hasStarted(job) {
			_ = f.begin(job.PID) // A client that has gone has cancelled the call.
		}
	}
	result, err := ask[rpc.RunJobResult](ctx, call, "sandbox.exec", p)
	if err == nil {
		ended()
	}
	return f.end(result, err)
}

// hasStarted is true of a job that had no PID too, because a pause came between its start and the answer.
func hasStarted(job *rpc.RunJobResult) bool {
	return job.PID != 0 || job.Status == rpc.StatusRunning || job.Status == rpc.StatusCompleted
}

// limitTime has a command killed at its call's deadline, whether or not the call lasts so long. It returns what undoes that.
func (x exchange) limitTime(ctx context.Context, p *rpc.SandboxExecParams) (ended func()) {
	deadline, hasOne := ctx.Deadline()
	if !hasOne {
		return func() {}
	}
	if ms := milliseconds(time.Until(deadline)); *ms <= *x.api.Config().Ceilings().TimeoutMS {
		p.TimeoutMS = ms
		return func() {}
	}
	// No job may ask for more than the ceiling. One that asks for nothing has the operator's own ceiling, or none.
	call, job := x.call, rpc.CancelParams{JobID: p.JobID}
	timer := time.AfterFunc(time.Until(deadline), func() { _ = tell(x.open, call, "job.cancel", job) }) // The job may have ended.
	return func() { timer.Stop() }
}

// followProcess sends what a process prints from now on.
func (x exchange) followProcess(ctx context.Context, r *selected, out *stream[processMessage]) error {
	p, err := x.find(ctx, r.Process)
	if err != nil {
		return err
	}
	job, err := ask[rpc.RunJobResult](ctx, x.call, "job.get", rpc.JobParams{JobID: p.JobID})
	if err != nil {
		return err
	}
	call, f := x.call, follower{out: out, isTerminal: p.TTY}
	if err := f.begin(p.PID); err != nil {
		return err
	}
	next := map[rpc.Stream]int64{rpc.Stdout: job.Stdout.TotalBytes, rpc.Stderr: job.Stderr.TotalBytes}
	var lost error
	call.Events.Output = func(chunk rpc.OutputChunk) error {
		if chunk.Offset != next[chunk.Stream] && !p.TTY { // A terminal is drawn again.
			lost = connect.NewError(connect.CodeDataLoss, errors.New("the process has printed faster than this stream was read; it goes on, and you can connect again"))
			return io.ErrShortWrite
		}
		next[chunk.Stream] += int64(len(chunk.Data))
		return f.output(chunk)
	}
	result, err := ask[rpc.RunJobResult](ctx, call, "job.attach", rpc.AttachParams{JobID: p.JobID, StdoutOffset: next[rpc.Stdout], StderrOffset: next[rpc.Stderr]})
	return f.end(result, cmp.Or(lost, err))
}

// A follower turns a job's events into a process's.
type follower struct {
	out        *stream[processMessage]
	isTerminal bool
}

func (f follower) send(event processEvent) error { return f.out.send(&processMessage{event}) }

func (f follower) begin(pid int) error {
	defer f.out.keepAlive(&processMessage{processEvent{KeepAlive: &empty{}}})
	return f.send(processEvent{Start: &startEvent{pid}})
}

func (f follower) output(chunk rpc.OutputChunk) error {
	switch {
	case f.isTerminal:
		return f.send(processEvent{Data: &dataEvent{PTY: chunk.Data}})
	case chunk.Stream == rpc.Stdout:
		return f.send(processEvent{Data: &dataEvent{Stdout: chunk.Data}})
	}
	return f.send(processEvent{Data: &dataEvent{Stderr: chunk.Data}})
}

// end sends the last event for what a method has returned, or returns the stream's error.
func (f follower) end(r *rpc.RunJobResult, err error) error {
	if e, ok := errors.AsType[*rpc.Error](err); ok && e.Details["attach"] != "" {
		panic(http.ErrAbortHandler) // The process goes on under the next daemon. A client connects again only to a stream that has broken.
	}
	switch {
	case err != nil:
		return err
	case r.Status == rpc.StatusTimedOut:
		return connect.NewError(connect.CodeDeadlineExceeded, r.Error)
	case r.ExitCode == nil && r.Signal == nil:
		return r.Error
	}
	end := &endEvent{ExitCode: *cmp.Or(r.ExitCode, new(-1)), Exited: r.ExitCode != nil, Status: statusOf(r)}
	switch {
	case r.Error != nil && r.Status != rpc.StatusCancelled:
		end.Error, end.ExitCode = r.Error.Message, cmp.Or(end.ExitCode, -1) // A client takes 0 for success, whatever else it is told.
	case end.ExitCode != 0 && len(r.LimitsHit) > 0:
		end.Error = fmt.Sprintf("%s, at the sandbox's limit on %s", end.Status, r.LimitsHit[0])
	case end.ExitCode != 0:
		end.Error = end.Status
	}
	return f.send(processEvent{End: end})
}

// statusOf says how a command has ended, in the words of Go's os.ProcessState, which clients have always seen.
func statusOf(r *rpc.RunJobResult) string {
	if r.ExitCode != nil {
		return "exit status " + strconv.Itoa(*r.ExitCode)
	}
	name := *cmp.Or(r.Signal, new(""))
	if signal := unix.SignalNum(name); signal != 0 {
		name = signal.String()
	}
	return "signal: " + name
}
