package job

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxRecordedInput bounds stdin.txt. A job that is sent more cannot be replayed.
const maxRecordedInput = 16 << 20

// An input is a job's stdin, with the record of what job.input has sent.
type input struct {
	// turn holds a token while stdin is open and nobody writes to it. It is
	// closed with stdin.
	turn chan struct{}

	mu     sync.Mutex
	record *os.File
	size   int64
	lost   bool
	closed bool
}

// keep appends to stdin.txt, for a replay to send again.
func (in *input) keep(path string, piece []byte) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.size += int64(len(piece))
	if in.closed || in.lost || in.size > maxRecordedInput {
		in.lost = true
		return
	}
	var err error
	if in.record == nil {
		in.record, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	}
	if err == nil {
		_, err = in.record.Write(piece)
	}
	in.lost = err != nil
}

func (in *input) closeRecord() (lost bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
	return in.record != nil && in.record.Close() != nil || in.lost
}

func (j *job) givenInput() []byte {
	if text := j.request.Command.Stdin; text != nil {
		return []byte(*text)
	}
	return j.request.Command.StdinData
}

// feedGivenInput sends what the request came with, then lets job.input have its turn.
func (j *job) feedGivenInput(running context.Context) {
	c, given := &j.request.Command, j.givenInput()
	// An error means that the command has ended without reading all of its input, as it may.
	if len(given) > 0 || !c.Interactive {
		_ = j.process.Input(running, given, !c.Interactive, func([]byte) {})
	}
	switch {
	case c.Interactive && j.replay != nil:
		_ = j.sendInput(running, nil, j.replay.stdin, true)
		close(j.input.turn)
	case c.Interactive:
		j.input.turn <- struct{}{}
	}
}

func (j *job) sendInput(ctx context.Context, offset *int64, data []byte, eof bool) error {
	if offset != nil {
		offset = new(*offset + int64(len(j.givenInput())))
	}
	return j.process.InputAt(ctx, offset, data, eof, func(piece []byte) { j.input.keep(j.run.InputPath(), piece) })
}

// Input writes to an interactive job's stdin, waiting for the job to start.
func (s *Service) Input(ctx context.Context, caller auth.Caller, p *rpc.InputParams) error {
	j, err := s.controlled(ctx, caller, p.JobID)
	if err != nil {
		return err
	}
	if !j.request.Command.Interactive {
		return fault.New(rpc.CodeConflict, "set command.interactive", "job %s takes no input", p.JobID)
	}
	if p.Offset != nil && (*p.Offset < 0 || *p.Offset > request.MaxLimit) {
		return fault.Invalid("offset", "must be from 0 to %d, not %d", int64(request.MaxLimit), *p.Offset)
	}
	if err := j.wakeSandbox(ctx); err != nil {
		return err
	}
	select {
	case _, open := <-j.input.turn:
		if !open {
			return fault.New(rpc.CodeConflict, "", "the stdin of job %s is closed", p.JobID)
		}
	case <-j.passed[retired]:
		return j.explainControl(sandbox.ErrEnded)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err = j.sendInput(ctx, p.Offset, p.Data, p.EOF); err == nil && p.EOF {
		close(j.input.turn)
	} else {
		j.input.turn <- struct{}{}
	}
	return j.explainControl(err)
}

// explainControl returns the error for a caller whose input, signal or size has not reached the command.
func (j *job) explainControl(err error) error {
	_, stopped := errors.AsType[live.StoppedError](err)
	switch {
	case err == nil:
	case errors.Is(err, sandbox.ErrInputGap):
		return fault.With(fault.New(rpc.CodeConflict, "", "job %s: %v", j.run.ID, err), "field", "offset")
	case errors.Is(context.Cause(j.ctx), errInterrupted) && j.reached(running) && j.process.Outlasts():
		return goesOn(j.run.ID)
	case stopped, errors.Is(err, sandbox.ErrEnded):
		return notRunning(j.run.ID)
	}
	return err
}

// Signal sends a signal to a job's command, waiting for the job to start.
func (s *Service) Signal(ctx context.Context, caller auth.Caller, p *rpc.SignalParams) error {
	name := strings.TrimPrefix(strings.ToUpper(p.Signal), "SIG")
	sig := unix.SignalNum("SIG" + name)
	if n, err := strconv.Atoi(name); err == nil && n >= 1 && n <= 64 {
		sig = unix.Signal(n)
	}
	if sig == 0 {
		return fault.Invalid("signal", "%.40q is not a signal such as SIGINT", p.Signal)
	}
	j, err := s.started(ctx, caller, p.JobID)
	if err != nil {
		return err
	}
	return j.explainControl(j.process.Signal(sig))
}

// Resize changes the size of a job's terminal, waiting for the job to start.
func (s *Service) Resize(ctx context.Context, caller auth.Caller, p *rpc.ResizeParams) error {
	if err := request.CheckSize("", p.Rows, p.Cols); err != nil {
		return err
	}
	j, err := s.started(ctx, caller, p.JobID)
	switch {
	case err != nil:
		return err
	case !j.request.Command.TTY:
		return fault.New(rpc.CodeConflict, "set command.tty", "job %s has no terminal", p.JobID)
	}
	return j.explainControl(j.process.Resize(guestproto.Size{Rows: p.Rows, Cols: p.Cols}))
}

// started is like controlled, but waits until the job's command has started.
func (s *Service) started(ctx context.Context, caller auth.Caller, id rpc.JobID) (*job, error) {
	j, err := s.controlled(ctx, caller, id)
	if err != nil {
		return nil, err
	}
	if live, err := j.await(ctx, running); !live {
		return nil, cmp.Or(err, notRunning(id))
	}
	return j, nil
}

// controlled returns a job that this process is running.
func (s *Service) controlled(ctx context.Context, caller auth.Caller, id rpc.JobID) (*job, error) {
	run, j, err := s.find(ctx, caller, id)
	if err != nil || j != nil {
		return j, err
	}
	if state, err := run.State(); err == nil && state.Outlasting != nil && !state.Status.Terminal() && s.jobs.currentStage() != serving {
		return nil, goesOn(id)
	}
	return nil, notRunning(id)
}

func notRunning(id rpc.JobID) error {
	return fault.New(rpc.CodeConflict, "", "job %s is not running here", id)
}
