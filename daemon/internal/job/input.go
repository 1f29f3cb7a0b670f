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

// feedGivenInput sends what the request came with, then lets job.input have its turn.
func (j *job) feedGivenInput(running context.Context) {
	c := &j.request.Command
	given := c.StdinData
	if c.Stdin != nil {
		given = []byte(*c.Stdin)
	}
	// An error means that the command has ended without reading all of its input, as it may.
	if len(given) > 0 || !c.Interactive {
		_ = j.process.Input(running, given, !c.Interactive, func([]byte) {})
	}
	switch {
	case c.Interactive && j.replay != nil:
		_ = j.sendInput(running, j.replay.stdin, true)
		close(j.input.turn)
	case c.Interactive:
		j.input.turn <- struct{}{}
	}
}

func (j *job) sendInput(ctx context.Context, data []byte, eof bool) error {
	return j.process.Input(ctx, data, eof, func(piece []byte) { j.input.keep(j.run.InputPath(), piece) })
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
	select {
	case _, open := <-j.input.turn:
		if !open {
			return fault.New(rpc.CodeConflict, "", "the stdin of job %s is closed", p.JobID)
		}
	case <-j.passed[retired]:
		return notRunning(p.JobID)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err = j.sendInput(ctx, p.Data, p.EOF); err == nil && p.EOF {
		close(j.input.turn)
	} else {
		j.input.turn <- struct{}{}
	}
	if errors.Is(err, sandbox.ErrEnded) {
		return notRunning(p.JobID)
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
	if err == nil && j.process.Signal(sig) != nil {
		return notRunning(p.JobID)
	}
	return err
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
	case j.process.Resize(guestproto.Size{Rows: p.Rows, Cols: p.Cols}) != nil:
		return notRunning(p.JobID)
	}
	return nil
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
	_, j, err := s.find(ctx, caller, id)
	if err == nil && j == nil {
		err = notRunning(id)
	}
	return j, err
}

func notRunning(id rpc.JobID) error {
	return fault.New(rpc.CodeConflict, "", "job %s is not running here", id)
}
