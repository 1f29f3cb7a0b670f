package api

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) workspaceMethods() []Method {
	w := s.Workspaces
	exec := func(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceExecParams, events rpc.Events) (*rpc.RunJobResult, error) {
		return asJob(s, w.ExecCommand, eventsIf(p.Stream, events))(ctx, caller, p)
	}
	anID := func(p *rpc.WorkspaceIDParams) target { return target{workspace: p.ID} }
	aSource := func(p *rpc.WorkspaceParams) target { return target{workspace: p.ID, subject: p.From} }
	aCheckpoint := func(p *rpc.CheckpointParams) target { return target{workspace: p.ID, subject: p.Checkpoint} }
	aComparison := func(p *rpc.CompareParams) target { return target{workspace: p.ID} }
	return []Method{
		{"workspace.create", "Make a persistent workspace: an empty one, or a copy of a directory.",
			owners, logCalls, returns(w.Create, aSource)},
		{"workspace.update", "Replace those of a workspace's settings that are given.",
			owners, logCalls, returns(s.updateWorkspace, aSource)},
		{"workspace.info", "Describe a workspace: its settings, size and checkpoints.",
			inWorkspace, logRefusals, returns(w.Info, anID)},
		{"workspace.settings", "Return a workspace's settings alone, which takes no look at its files.",
			inWorkspace, logRefusals, returns(w.Settings, anID)},
		{"workspace.list", "List workspaces, by id.",
			owners, logRefusals, returns(w.List, nil)},
		{"workspace.delete", "Remove a workspace in which nothing runs, with its checkpoints.",
			owners, logCalls, does(s.deleteWorkspace, anID)},
		{"workspace.fork", "Make a new workspace with another's files and settings.",
			owners, logCalls, returns(w.Fork, func(p *rpc.ForkParams) target { return target{workspace: p.ID, subject: string(p.NewID)} })},

		{"workspace.exec", "Run a command string in a workspace, and return the job's result. Hanging up cancels it.",
			inWorkspace, logRefusals, streams(exec, execTarget)},
		{"workspace.git", "Run a git operation in a workspace, and return the job's result.",
			inWorkspace, logRefusals, returns(asJob(s, w.GitCommand, rpc.Events{}), gitTarget)},
		{"workspace.clone", "Clone a repository into a workspace's repos/NAME, or pull it, and return the job's result.",
			inWorkspace, logRefusals, returns(asJob(s, w.CloneCommand, rpc.Events{}), func(p *rpc.WorkspaceCloneParams) target { return target{workspace: p.ID} })},

		{"workspace.files", "List a workspace's files.",
			inWorkspace, logCalls, returns(w.Files, func(p *rpc.FilesParams) target { return target{workspace: p.ID, subject: p.Path} })},
		{"workspace.read", "Read a part of a workspace's file.",
			inWorkspace, logCalls, returns(w.ReadFile, func(p *rpc.ReadParams) target { return target{workspace: p.ID, subject: p.Path} })},
		{"workspace.grep", "Search a workspace's text files.",
			inWorkspace, logCalls, returns(w.Grep, func(p *rpc.GrepParams) target { return target{workspace: p.ID, subject: p.Path} })},
		{"workspace.write", "Replace a workspace's file in one step, making the directories above it.",
			inWorkspace, logCalls, returns(w.WriteFile, func(p *rpc.WriteParams) target { return target{workspace: p.ID, subject: p.Path} })},
		{"workspace.remove", "Delete a file or directory of a workspace.",
			inWorkspace, logCalls, returns(w.RemoveFile, func(p *rpc.RemoveParams) target { return target{workspace: p.ID, subject: p.Path} })},

		{"workspace.checkpoint", "Record a workspace's files and $HOME as they are now.",
			inWorkspace, logCalls, returns(w.Checkpoint, aCheckpoint)},
		{"workspace.restore", "Put a workspace back as a checkpoint has it.",
			inWorkspace, logCalls, returns(w.Restore, aCheckpoint)},
		{"workspace.delete_checkpoint", "Remove a checkpoint.",
			owners, logCalls, returns(w.DeleteCheckpoint, aCheckpoint)},

		{"workspace.sync", "Merge into a workspace what has changed in the directory that it was copied from.",
			owners, logRefusals, returns(w.Sync, func(p *rpc.SyncParams) target { return target{workspace: p.ID} })},
		{"workspace.changes", "Return how a workspace differs from the directory that it was copied from.",
			owners, logCalls, returns(w.Changes, aComparison)},
		{"workspace.diff", "Return the same as a patch for git apply.",
			inWorkspace, logCalls, returns(w.Diff, aComparison)},
		{"workspace.read_change", "Read a part of an old or new content in a workspace's latest changes.",
			owners, logRefusals, returns(w.ReadChange, nil)},
		{"workspace.mark_applied", "Say that the directory has all or some of a workspace's latest changes, so that the next start from there.",
			owners, logCalls, returns(w.MarkApplied, func(p *rpc.MarkAppliedParams) target { return target{workspace: p.ID} })},
	}
}

// asJob returns a function that runs the command which prepare makes of a method's parameters.
func asJob[P any](s *Server, prepare func(context.Context, auth.Caller, *P) (*workspace.Command, error), events rpc.Events) func(context.Context, auth.Caller, *P) (*rpc.RunJobResult, error) {
	return func(ctx context.Context, caller auth.Caller, p *P) (*rpc.RunJobResult, error) {
		command, err := prepare(ctx, caller, p)
		if err != nil {
			return nil, err
		}
		return s.Jobs.RunInWorkspace(ctx, caller, command, events)
	}
}

func execTarget(p *rpc.WorkspaceExecParams) target {
	return target{workspace: p.ID, command: secret.Set(p.Secrets).MaskEach(request.Argv(&rpc.Command{Shell: p.Command}))}
}

func gitTarget(p *rpc.WorkspaceGitParams) target {
	return target{workspace: p.ID, command: append([]string{"git", p.Operation}, p.Args...)}
}

// deleteWorkspace returns once the jobs of the workspace's public keys have ended too.
func (s *Server) deleteWorkspace(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceIDParams) error {
	if err := policy.MayWrite(s.Config()); err != nil {
		return err
	}
	if err := s.Schedules.NoneIn(caller.Name, p.ID); err != nil {
		return err
	}
	if err := s.Live.DeleteAllIn(ctx, caller, p.ID); err != nil {
		return err
	}
	if err := s.Workspaces.Delete(ctx, caller, p.ID); err != nil {
		return err
	}
	return s.Jobs.EndRevoked(ctx, caller.Name)
}

// updateWorkspace also updates the sandboxes that inherit the workspace's settings. Even a call that fails may have changed those.
func (s *Server) updateWorkspace(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceParams) (*rpc.WorkspaceInfo, error) {
	defer s.Live.FollowWorkspace(caller, p.ID)
	return s.Workspaces.Update(ctx, caller, p)
}
