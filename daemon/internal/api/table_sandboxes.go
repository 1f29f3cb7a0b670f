package api

import (
	"cmp"
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) sandboxMethods() []Method {
	sandboxes := s.Live
	anID := func(p *rpc.SandboxIDParams) target { return target{sandbox: p.ID} }
	aCheckpoint := func(p *rpc.SandboxCheckpointRef) target { return target{sandbox: p.ID, subject: p.Checkpoint} }
	aSource := func(p *rpc.SandboxParams) target {
		return target{sandbox: p.ID, workspace: p.Workspace.ID, subject: cmp.Or(p.Checkpoint, p.Workspace.Path)}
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
		{"sandbox.pause", "Stop a sandbox's processes where they are, until a call or a connection needs them.",
			owners, logCalls, returns(sandboxes.Pause, anID)},
		{"sandbox.resume", "Let a paused sandbox's processes go on, or start one that is stopped.",
			owners, logCalls, returns(sandboxes.Resume, anID)},
		{"sandbox.checkpoint", "Save a sandbox's files, and a microVM's memory, as they are at one instant.",
			owners, logCalls, returns(sandboxes.Checkpoint, func(p *rpc.SandboxCheckpointParams) target { return target{sandbox: p.ID, subject: p.Name} })},
		{"sandbox.restore", "End a sandbox's processes, and put it back as a checkpoint has it.",
			owners, logCalls, returns(sandboxes.Restore, aCheckpoint)},
		{"sandbox.checkpoints", "List checkpoints of sandboxes, the oldest first.",
			owners, logRefusals, returns(sandboxes.Checkpoints, func(p *rpc.SandboxCheckpointsParams) target { return target{sandbox: p.ID} })},
		{"sandbox.delete_checkpoint", "Remove a checkpoint of a sandbox.",
			owners, logCalls, does(sandboxes.DeleteCheckpoint, aCheckpoint)},
		{"sandbox.fork", "Make sandboxes that start from what one has now.",
			owners, logCalls, returns(sandboxes.Fork, func(p *rpc.SandboxForkParams) target { return target{sandbox: p.ID} })},
		{"sandbox.delete", "End a sandbox's processes, and remove it with its own files.",
			owners, logCalls, does(sandboxes.Delete, anID)},
		{"sandbox.processes", "List the commands that are running in a sandbox, the oldest first.",
			owners, logRefusals, returns(s.Jobs.Processes, anID)},
		{"sandbox.measure", "Say how much CPU time, memory and disk a running sandbox uses.",
			owners, logRefusals, returns(sandboxes.Measure, anID)},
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
