package job

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A placement says which sandbox a job runs in, and how files get into it and out of it. There are six:
//
//	onSnapshot    a new sandbox on a copy of the input: job.run, job.submit, replays and agents
//	inDirectory   a new sandbox in a directory of the host itself: the snapshot_strategy live
//	inWorkspace   a new sandbox on a persistent workspace: workspace.exec, its git methods and schedules
//	besideJob     the sandbox of a job that is running: job.exec
//	inSandbox     a live sandbox: sandbox.exec
//	inBuild       a new sandbox whose changes become a layer: a RUN of image.build
//
// The job calls the methods in the order below. It may skip to release from any step.
type placement interface {
	// reserve takes what the job needs, before the job is stored. An error refuses the call,
	// whereas a failure that is worth a record goes into the job's result.
	reserve(ctx context.Context, caller auth.Caller) error
	// enqueue takes the job's place in line at once, and returns the function that waits there.
	enqueue() (wait func() error)
	// open returns the job's sandbox.
	open() (*sandbox.Sandbox, *failure)
	// copyIn makes the sandbox ready for the command, and completes the command.
	copyIn(ctx context.Context, command *guestproto.Start) error
	// startFailure explains a failure of the sandbox. sent is set if the guest may have received the command.
	startFailure(err error, sent bool) *failure
	// monitor starts what watches over the sandbox until the context ends.
	monitor(running context.Context, beside *monitors)
	// abandon gives up on a command whose guest does not answer. Another goroutine may call it.
	abandon()
	// collect gives the job its status, its usage and its files, from what came of the wait for its command.
	collect(exit guestproto.Exit, err error)
	// release frees what the job's caller may use again as soon as it has the result.
	release()
	// close frees the rest, after the reply.
	close()
}

func placementOf(j *job) placement {
	own := ownSandbox{job: j, scan: guestproto.ScanRequest{Globs: j.request.Policy.ArtifactGlobs}}
	switch {
	case j.live != nil:
		return &inSandbox{job: j}
	case j.step != nil:
		return &inBuild{own}
	case j.host != nil:
		return besideJob{j}
	case j.request.Workspace.SnapshotStrategy == rpc.SnapshotLive && j.replay == nil:
		own.scan.GlobsOnly = true
		return &inDirectory{ownSandbox: own}
	case j.request.Workspace.Source == rpc.SourceWorkspace && j.replay == nil: // A replay runs on a copy of what the first job found.
		own.scan.GlobsOnly = true // The daemon finds the changes itself, in the workspace.
		return &inWorkspace{ownSandbox: own}
	}
	return &onSnapshot{ownSandbox: own}
}

// addWorkspaceEnv puts the variables of a job in a workspace beneath the command's own.
func addWorkspaceEnv(command *guestproto.Start, id rpc.WorkspaceID) {
	if id != "" {
		command.Env, command.InHome = append(workspace.Env(id, command.Terminal != guestproto.Size{}), command.Env...), workspace.InHome
	}
}
