package job

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/publish"
	"github.com/agent-runner/agent-runner/rpc"
)

// Publish makes a port of a job's sandbox appear on the host's loopback, from when the job has started until it ends.
func (s *Service) Publish(ctx context.Context, caller auth.Caller, p *rpc.JobPortParams) (*rpc.PublishedPort, error) {
	at, err := publish.Check(caller, p.Listen)
	if err != nil {
		return nil, err
	}
	j, err := s.started(ctx, caller, p.JobID)
	if err != nil {
		return nil, err
	}
	if j.live != nil {
		return nil, fault.New(rpc.CodeConflict, "use sandbox.publish", "job %s runs in the sandbox %s", p.JobID, j.live.Sandbox.ID)
	}
	box := j.sandbox
	if err := publish.CheckPort(p.Port, box.Isolation()); err != nil {
		return nil, err
	}
	dial := func(ctx context.Context, port int) (publish.Server, error) {
		stream, err := box.Dial(ctx, port)
		return publish.Server{Stream: stream, Running: box.Context(), Release: func() { stream.Close() }}, err
	}
	l, err := publish.Target{Owner: j.run.Caller, Job: p.JobID, Dial: dial, Allowance: s.Live.Allowance, Audit: s.Live.Audit, Log: s.Log}.Listen(box.Context(), p.Port, at)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(box.Context(), l.Close)
	return &l.PublishedPort, nil
}
