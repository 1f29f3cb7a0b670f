package api

import (
	"context"
	"errors"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/version"
	"github.com/agent-runner/agent-runner/rpc"
)

// slotTimeout is how long system.info waits for a slot in which to probe the backends.
const slotTimeout = time.Second

func (s *Server) systemMethods() []Method {
	return []Method{
		{"system.info", "Describe the runner: its version, limits and usable backends.",
			owners, logRefusals, returns(s.info, nil)},
		{"system.metrics", "Return the runner's metrics, in Prometheus's text format.",
			owners, logRefusals, returns(s.metrics, nil)},
		{"system.gc", "Delete old runs: everyone's for the operator, and else the caller's own.",
			owners, logCalls, returns(s.Jobs.GC, nil)},
		{"system.reload", "Apply the configuration file anew, or keep the old one if it is wrong.",
			operator, logCalls, does(func(context.Context, auth.Caller, *none) error { return s.Reload() }, nil)},
		{"audit.list", "List the audit log, newest first: everyone's entries for the operator, and else the caller's own.",
			owners, logRefusals, returns(s.Audit.List, nil)},
		{"audit.report", "Add what a client has refused or done by itself to the audit log.",
			owners, logRefusals, does(s.Audit.Report, nil)},
		{"key.create", "Make an API key for HTTP. Only this result has the key itself.",
			operator, logCalls, returns(s.createKey, nil)},
		{"key.list", "List the API keys, by id.",
			operator, logRefusals, returns(s.Keys.List, nil)},
		{"key.revoke", "Revoke an API key and the public keys to its workspaces, and end their calls and jobs.",
			operator, logCalls, returns(s.revokeKey, func(p *rpc.KeyIDParams) target { return target{subject: string(auth.KeyIDOf(string(p.ID)))} })},
		{"rpc.discover", "Return the OpenRPC document of this API.",
			anyone, logRefusals, returns(s.discover, nil)},
	}
}

func (s *Server) info(ctx context.Context, caller auth.Caller, _ *none) (*rpc.SystemInfo, error) {
	c := s.Config()
	info := &rpc.SystemInfo{
		Version: version.Number, Helper: s.Sandboxes.HasHelper(),
		Limits: rpc.LimitsInfo{Defaults: request.Effective(rpc.Limits{}, c.Ceilings()), Ceilings: *c.Ceilings()},
		Queue:  rpc.QueueInfo{Capacity: c.Queue.Capacity, MaxConcurrent: c.Queue.MaxConcurrent},
	}
	info.Queue.Queued, info.Queue.Running = s.Jobs.Load()
	info.Backends = s.Sandboxes.Backends(ctx, func() (func(), bool) { return s.Jobs.Reserve(ctx, caller, slotTimeout) })
	return info, nil
}

func (s *Server) metrics(context.Context, auth.Caller, *none) (*rpc.Metrics, error) {
	var load metrics.Load
	load.JobsQueued, load.JobsRunning = s.Jobs.Load()
	load.SandboxesRunning, load.SandboxesPaused, load.SandboxesStopped = s.Live.Count()
	text, err := s.Metrics.Text(load)
	return &rpc.Metrics{Text: text}, err
}

func (s *Server) createKey(ctx context.Context, caller auth.Caller, p *rpc.KeyParams) (*rpc.NewKey, error) {
	return s.Keys.Create(p, caller, func(owner store.Caller) (func(), error) { return s.Workspaces.Manager.Hold(ctx, owner, p.Workspace) })
}

// revokeKey returns once the jobs of the key, and of the public keys to its workspaces, have ended.
func (s *Server) revokeKey(ctx context.Context, _ auth.Caller, p *rpc.KeyIDParams) (*rpc.Key, error) {
	k, err := s.Keys.Revoke(p.ID)
	if err != nil {
		return nil, err
	}
	errPublic := s.Keys.RevokePublic(store.Caller(k.ID), "")
	return k, errors.Join(errPublic, s.Jobs.EndRevoked(ctx, auth.CallerWith(k).Name))
}
