package e2b

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

type processInfo struct {
	Config processConfig `json:"config"`
	PID    int           `json:"pid"`
	tagged
}

type processList struct {
	Processes []processInfo `json:"processes"`
}

// processes returns those that clients and start commands have started. The interpreter's relays have no PID.
func (x exchange) processes(ctx context.Context) ([]rpc.SandboxProcess, error) {
	list, err := ask[rpc.SandboxProcessList](ctx, x.call, "sandbox.processes", rpc.SandboxIDParams{ID: x.sandbox.ID})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(list.Processes, func(p rpc.SandboxProcess) bool { return p.PID == 0 }), nil
}

func tagOf(p *rpc.SandboxProcess) tagged {
	t, _ := codec.Unmarshal[tagged](p.Trace) // A job without a trace has no tag.
	return *t
}

func (x exchange) listProcesses(ctx context.Context, _ *empty) (*processList, error) {
	all, err := x.processes(ctx)
	list := &processList{}
	for _, p := range all {
		config := processConfig{Cmd: p.Command.Argv[0], Args: p.Command.Argv[1:], Envs: p.Env}
		if config.Cmd == "bash" { // That is how a command string is shown.
			config.Cmd = "/bin/bash"
		}
		if path.IsAbs(p.Command.Cwd) {
			config.Cwd = p.Command.Cwd
		}
		list.Processes = append(list.Processes, processInfo{config, p.PID, tagOf(&p)})
	}
	return list, err
}

func (x exchange) find(ctx context.Context, s selector) (*rpc.SandboxProcess, error) {
	all, err := x.processes(ctx)
	if err != nil {
		return nil, err
	}
	for _, p := range slices.Backward(all) {
		if p.PID == s.PID || s.Tag != "" && tagOf(&p) == s.tagged {
			return &p, nil
		}
	}
	return nil, fault.New(rpc.CodeNotFound, "", "the process %.80s was not found", cmp.Or(s.Tag, strconv.Itoa(s.PID)))
}

type input struct {
	Stdin []byte `json:"stdin"`
	PTY   []byte `json:"pty"`
}

type inputRequest struct {
	selected
	Input input `json:"input"`
}

// A streamedInput has one of its fields. The first has Start.
type streamedInput struct {
	Start *selected `json:"start"`
	Data  *struct {
		Input input `json:"input"`
	} `json:"data"`
	KeepAlive *empty `json:"keepalive"`
}

func (x exchange) feed(ctx context.Context, p *rpc.SandboxProcess, in input) error {
	return tell(ctx, x.call, "job.input", rpc.InputParams{JobID: p.JobID, Data: slices.Concat(in.Stdin, in.PTY)})
}

func (x exchange) sendInput(ctx context.Context, r *inputRequest) (*empty, error) {
	p, err := x.find(ctx, r.Process)
	if err != nil {
		return nil, err
	}
	return &empty{}, x.feed(ctx, p, r.Input)
}

func (x exchange) streamInput(ctx context.Context, in *connect.ClientStream[streamedInput]) (err error) {
	var p *rpc.SandboxProcess
	for err == nil && in.Receive() {
		switch event := in.Msg(); {
		case event.Start != nil:
			p, err = x.find(ctx, event.Start.Process)
		case event.Data != nil && p == nil:
			err = fault.Invalid("data", "has come before start")
		case event.Data != nil:
			err = x.feed(ctx, p, event.Data.Input)
		}
	}
	return cmp.Or(err, in.Err())
}

func (x exchange) closeStdin(ctx context.Context, r *selected) (*empty, error) {
	p, err := x.find(ctx, r.Process)
	if err != nil {
		return nil, err
	}
	return &empty{}, tell(ctx, x.call, "job.input", rpc.InputParams{JobID: p.JobID, EOF: true})
}

type resizeRequest struct {
	selected
	PTY terminal `json:"pty"`
}

func (x exchange) resize(ctx context.Context, r *resizeRequest) (*empty, error) {
	p, err := x.find(ctx, r.Process)
	if err != nil {
		return nil, err
	}
	return &empty{}, tell(ctx, x.call, "job.resize", rpc.ResizeParams{JobID: p.JobID, Rows: r.PTY.Size.Rows, Cols: r.PTY.Size.Cols})
}

type signalRequest struct {
	selected
	Signal string `json:"signal"`
}

func (x exchange) sendSignal(ctx context.Context, r *signalRequest) (*empty, error) {
	p, err := x.find(ctx, r.Process)
	if err != nil {
		return nil, err
	}
	name := strings.TrimPrefix(r.Signal, "SIGNAL_")
	if name == "SIGKILL" { // A signal would spare what the process has started, and on a terminal the shell itself.
		return &empty{}, tell(ctx, x.call, "job.cancel", rpc.CancelParams{JobID: p.JobID})
	}
	return &empty{}, tell(ctx, x.call, "job.signal", rpc.SignalParams{JobID: p.JobID, Signal: name})
}
