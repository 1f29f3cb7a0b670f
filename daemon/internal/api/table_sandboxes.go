package api

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) sandboxMethods() []Method {
	sandboxes := s.Live
	anID := func(p *rpc.SandboxIDParams) target { return target{sandbox: p.ID} }
	aSource := func(p *rpc.SandboxParams) target {
		return target{sandbox: p.ID, workspace: p.Workspace.ID, subject: p.Workspace.Path}
	}
	create := func(ctx context.Context, caller auth.Caller, p *rpc.SandboxParams, events rpc.Events) (*rpc.SandboxInfo, error) {
		return sandboxes.Create(ctx, caller, p, eventsIf(p.Stream, events).Progress)
	}
	return []Method{
		{"sandbox.create", "Make a sandbox that lasts until it is deleted, and return once a command could run.",
			owners, logCalls, streams(create, aSource)},
		{"sandbox.info", "Describe a sandbox: its state, settings, usage, ports and network.",
			owners, logRefusals, returns(sandboxes.Info, anID)},
		{"sandbox.list", "List sandboxes, by id.",
			owners, logRefusals, returns(sandboxes.List, nil)},
		{"sandbox.update", "Replace those of a sandbox's settings that are given.",
			owners, logCalls, returns(sandboxes.Update, func(p *rpc.SandboxUpdateParams) target { return target{sandbox: p.ID} })},
		{"sandbox.stop", "End a sandbox's processes, and keep its files.",
			owners, logCalls, returns(sandboxes.Stop, anID)},
		{"sandbox.delete", "End a sandbox's processes, and remove it with its own files.",
			owners, logCalls, does(sandboxes.Delete, anID)},
		{"sandbox.exec", "Run a command in a sandbox, and return the job's result. Hanging up cancels it, unless it is in the background.",
			owners, logRefusals, streams(s.execInSandbox, sandboxExecTarget)},
	}
}

func (s *Server) execInSandbox(ctx context.Context, caller auth.Caller, p *rpc.SandboxExecParams, events rpc.Events) (*rpc.RunJobResult, error) {
	command, err := s.Live.Command(ctx, caller, p)
	if err != nil {
		return nil, err
	}
	return s.Jobs.RunInSandbox(ctx, caller, command, eventsIf(p.Stream, events))
}

// sandboxExecTarget has the program alone, since the rest of a command may hold the value of one of the sandbox's secrets.
func sandboxExecTarget(p *rpc.SandboxExecParams) target {
	argv := request.Argv(&p.Command)
	return target{sandbox: p.ID, job: p.JobID, command: argv[:min(len(argv), 1)], trace: p.Trace}
}
