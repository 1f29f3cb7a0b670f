package job

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// Exec runs a command in a job's sandbox, waiting for that job to start. The command is a job
// of its own, with its host's policy, limits, environment and secrets, and no files.
func (s *Service) Exec(ctx context.Context, caller auth.Caller, p *rpc.ExecParams, events rpc.Events) (*rpc.RunJobResult, error) {
	host, err := s.started(ctx, caller, p.JobID)
	if err != nil {
		return nil, err
	}
	if host.live != nil {
		command, err := s.Live.Command(ctx, caller, &rpc.SandboxExecParams{ID: host.live.Sandbox.ID, Command: p.Command, TimeoutMS: p.TimeoutMS})
		if err != nil {
			return nil, err
		}
		return s.RunInSandbox(ctx, caller, command, events)
	}
	host = cmp.Or(host.host, host)
	if host.agent != nil {
		return nil, fault.New(rpc.CodeUnauthorized, "run the command in its workspace", "job %s is an agent's, whose sandbox has the operator's secrets", p.JobID)
	}
	r, err := host.run.Request() // The stored request shares no memory with the running job's.
	if err != nil {
		return nil, err
	}
	env := map[string]string{}
	maps.Copy(env, r.Command.Env)
	maps.Copy(env, p.Command.Env)
	r.JobID, r.Workspace, r.Command, r.Secrets = "", rpc.Workspace{OwnPath: request.OwnPath(&r.Workspace)}, p.Command, nil
	r.Mounts, r.Environment = nil, rpc.Environment{}                                                                         // The sandbox has them.
	if own := r.Workspace.OwnPath; own != "" && layout.Within(host.request.Command.Cwd, own) && !path.IsAbs(r.Command.Cwd) { // It starts under the same path of the workspace as its host.
		r.Command.Cwd = path.Join(r.Workspace.OwnPath, r.Command.Cwd)
	}
	r.Command.User = cmp.Or(r.Command.User, host.request.Command.User)
	r.Command.Env, r.Policy.ArtifactGlobs, r.Policy.ArtifactDenyGlobs = env, nil, nil
	for _, secret := range host.secrets {
		secret.Hosts = slices.Clone(secret.Hosts)
		r.Secrets = append(r.Secrets, secret)
	}
	r.Limits.TimeoutMS = cmp.Or(p.TimeoutMS, r.Limits.TimeoutMS)
	return s.run(ctx, caller, r, origin{host: host}, events)
}

// A besideJob is the placement of an exec process in its host's sandbox. The host has
// the slot, and watches over the sandbox, copies its files and closes it.
type besideJob struct{ job *job }

func (besideJob) reserve(context.Context, auth.Caller) error { return nil }
func (besideJob) enqueue() func() error                      { return func() error { return nil } }
func (besideJob) monitor(context.Context, *monitors)         {}
func (besideJob) close()                                     {}

func (p besideJob) open() (*sandbox.Sandbox, *failure) { return p.job.host.sandbox, nil }

func (p besideJob) copyIn(_ context.Context, command *guestproto.Start) error {
	command.Leftovers = guestproto.EndSession
	addWorkspaceEnv(command, p.job.host.request.Workspace.ID)
	return nil
}

func (p besideJob) startFailure(err error, _ bool) *failure {
	host := p.job.host.run.ID
	switch {
	case errors.Is(context.Cause(p.job.host.ctx), errInterrupted): // The shutdown may have reached the host first.
		return p.job.stopped(errInterrupted)
	case errors.Is(err, sandbox.ErrEnded):
		return &failure{rpc.StatusCancelled, fault.New(rpc.CodeCancelled, "an exec process ends with its job", "job %s has ended", host)}
	case errors.Is(err, sandbox.ErrTooMany):
		return setupFailed(fault.New(rpc.CodeSpawnFailed, "call again when one has ended", "job %s: %v", host, err))
	}
	return p.job.stopped(err)
}

func (p besideJob) abandon() {
	if p.job.reached(running) { // Until then, Started closes the process if it is interrupted.
		p.job.process.Close()
	}
}

func (p besideJob) collect(exit guestproto.Exit, err error) {
	j := p.job
	j.result.Network = j.sandbox.NetworkReport()
	if err == nil {
		j.setExit(exit)
		j.result.Usage.CPUMS, j.result.Usage.MaxMemoryBytes = exit.CPU.Milliseconds(), exit.MaxRSS
	}
	switch cause := context.Cause(j.ctx); {
	case err == nil && exit.Killed, err != nil && cause != nil:
		j.fail(j.stopped(cmp.Or(cause, errTimedOut)))
	case err != nil:
		j.fail(p.startFailure(err, true))
	case exit.WithJob:
		j.fail(p.startFailure(sandbox.ErrEnded, true))
	default:
		j.result.Status = rpc.StatusCompleted
	}
}

func (p besideJob) release() {
	if p.job.process != nil {
		p.job.process.Close()
	}
}
