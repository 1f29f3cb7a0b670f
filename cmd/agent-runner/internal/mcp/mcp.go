// Package mcp offers the API to a model, as tools of the Model Context Protocol. It is an ordinary client of the
// runner, and starts no process itself.
package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/usersetup"
	"github.com/agent-runner/agent-runner/internal/version"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options are what the user has chosen for the model.
type Options struct {
	Client *rpc.Client
	// Workspace describes the workspace that the tools share. It is created at its first use unless it exists, and an
	// empty ID always means a new one. Its screen, lists, network and backend also restrict sandbox_run.
	Workspace rpc.WorkspaceParams
	// Disposable says that the user has not named the workspace, so it goes again if this server has made it and has only read it.
	Disposable bool
	// Live has the tools work in the directory Workspace.From itself, under the workspace's settings, with no workspace.
	Live bool
	// Start is the directory that the tools start in: Workspace.From, or one in it.
	Start string
	// Setup is what the tools' sandbox gets of the user's set-up. It was found before the model could write anything.
	Setup usersetup.Setup
	// SetupFor returns the same for a request of sandbox_run.
	SetupFor func(*rpc.RunJobRequest) (usersetup.Setup, error)
	// Ports are published whenever the sandbox is made.
	Ports []rpc.PortParams
	// Secrets are given to the commands of workspace_exec.
	Secrets []rpc.Secret
	// Roots are the only directories that sandbox_run may copy.
	Roots []string
	// Copied holds the user's globs, if any, that choose what sandbox_run copies from Copied.Path.
	Copied rpc.Workspace
	// MayApply offers workspace_apply, if there is a directory to write to.
	MayApply bool
	// Runner identifies the runner behind Client, for the journal of an apply.
	Runner apply.Runner
}

// A session serves one MCP client.
type session struct {
	Options
	server  *mcp.Server
	sandbox *liveSandbox
	notes   pendingNotes
	live    liveDir

	mu              sync.Mutex
	id              rpc.WorkspaceID // empty until a tool needs the workspace
	created, worked bool
	background      []rpc.JobID // the jobs of sandbox_run that outlive their calls
	unmentioned     []string    // the withheld paths that no result has named yet
	withheld        []string    // the paths whose credentials the workspace lacks
	remarks         []string    // those of Setup, until a command has failed
	told            []string    // the notes on conflicts and on the directory that still hold, and that the model has had
	// seen has each file that the model has read, by its path in the workspace, and whether the user has changed it since.
	seen    map[string]bool
	editing sync.Mutex
}

const instructions = "The workspace_ tools share one Linux sandbox, which keeps its files, /tmp and running processes from call to call. " +
	"The project is in its workspace directory. A path is absolute, or relative to that. " +
	"Start a server or a long command with background, follow it with job_get, and show it to the user with workspace_publish. " +
	"An error has a hint that says what to change, and a result's notes say what else you should know."

// An Ending says what a server leaves behind.
type Ending struct {
	// Workspace, unless empty, has been made or resumed by the server, and has its work.
	Workspace rpc.WorkspaceID
	// Job, unless empty, has as its changes what has happened in a live directory.
	Job rpc.JobID
	// Before was taken of that directory at the start.
	Before apply.Inventory
	Notes  []string
}

// Serve answers one client on stdin and stdout, and then deletes the tools' sandbox. If ctx ends first, Serve cancels
// the jobs that it started.
func Serve(ctx context.Context, o Options) (e Ending, _ error) {
	s := &session{Options: o, remarks: o.Setup.Remarks, seen: map[string]bool{}, server: mcp.NewServer(&mcp.Implementation{Name: "agent-runner", Version: version.Number}, &mcp.ServerOptions{Instructions: instructions})}
	s.Client = o.Client.ForMCP()
	s.sandbox = newLiveSandbox(&s.Options, s.sandboxSettings, &s.notes)
	s.addJobTools()
	s.addCommandTools()
	if !s.Live {
		s.addCheckpointTools()
	}
	s.addFileTools()
	if s.Workspace.From != "" {
		s.addDirTools()
	}
	s.server.AddReceivingMiddleware(func(next mcp.MethodHandler) mcp.MethodHandler {
		return func(callCtx context.Context, method string, r mcp.Request) (mcp.Result, error) {
			if call, ok := r.(*mcp.CallToolRequest); ok && call.Params.Name == "sandbox/run" {
				call.Params.Name = sandboxRun
			}
			callCtx, cancel := context.WithCancel(callCtx)
			defer cancel()
			defer context.AfterFunc(ctx, cancel)()
			return next(callCtx, method, r)
		}
	})
	serving, stop := context.WithCancel(ctx)
	go s.sandbox.keepAlive(serving)
	err := s.server.Run(ctx, drainingStdio{})
	stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil {
		err = s.cancelBackground(context.WithoutCancel(ctx))
	}
	err = errors.Join(err, s.sandbox.delete(context.WithoutCancel(ctx)))
	var errLast error
	switch {
	case s.Live:
		e, errLast = s.finishLive(context.WithoutCancel(ctx))
	case s.created && !s.worked && s.Disposable: // The workspace holds no work, so delete it.
		errLast = s.Client.DeleteWorkspace(context.WithoutCancel(ctx), s.id)
	case s.created, s.Disposable:
		e.Workspace = s.id
	}
	return e, errors.Join(err, errLast)
}

// sandboxSettings returns those of the tools' sandbox that say what it works on.
func (s *session) sandboxSettings(id rpc.WorkspaceID) rpc.SandboxSettings {
	settings := rpc.SandboxSettings{Workspace: rpc.Workspace{ID: id}, Cwd: s.Start, Mounts: s.Setup.Mounts, Environment: s.Setup.Environment}
	if s.Live {
		w := &s.Workspace
		settings.Workspace, settings.Backend, settings.Env = s.liveWorkspace(""), *cmp.Or(w.Backend, &rpc.Backend{}), w.Env
		settings.Policy, settings.Limits = *s.policy(), *cmp.Or(w.Limits, &rpc.Limits{})
	}
	// The tools have root only on an image that the user has named, and where nothing of the host's is mounted.
	if b := cmp.Or(s.Workspace.Backend, &rpc.Backend{}); b.Image != "" && !s.Live && len(settings.Mounts) == 0 {
		settings.Cwd = cmp.Or(settings.Cwd, workspaceTop)
	} else if b.Image != "" || b.Kind != "" && b.Kind != rpc.LocalProcess {
		settings.User = rpc.JobUser
	}
	return settings
}

// cancelTimeout bounds how long the shutdown waits for a daemon that does not answer.
const cancelTimeout = 5 * time.Second

func (s *session) cancelBackground(ctx context.Context) error {
	ctx, stop := context.WithTimeout(ctx, cancelTimeout)
	defer stop()
	var errs []error
	for _, id := range slices.Backward(s.background) { // Newest first, or a queued job would get a cancelled job's slot.
		if _, err := s.Client.Cancel(ctx, id); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
			errs = append(errs, fmt.Errorf("cancel job %s: %w", id, err))
		}
	}
	return errors.Join(errs...)
}

// diskErrorAge is how long after an error of the workspace's disk the model is told of it.
const diskErrorAge = 24 * time.Hour

// workspace returns the id of the tools' workspace, and creates the workspace if necessary.
func (s *session) workspace(ctx context.Context, e effect) (rpc.WorkspaceID, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.worked = s.worked || e != reads
	if s.id != "" {
		return s.id, nil
	}
	var info *rpc.WorkspaceInfo
	var err error
	if s.Workspace.ID != "" {
		info, err = s.Client.WorkspaceInfo(ctx, s.Workspace.ID)
	}
	if s.Workspace.ID == "" || rpc.CodeOf(err) == rpc.CodeNotFound {
		info, err = s.Client.CreateWorkspace(ctx, s.Workspace)
		s.created = err == nil
	}
	if err != nil {
		return "", err
	}
	s.id, s.unmentioned, s.withheld = info.ID, info.Withheld, info.Withheld
	if past := info.DiskError; past != nil && time.Since(past.At) < diskErrorAge {
		s.notes.add("at " + past.At.Format(time.RFC3339) + " " + past.Message)
	}
	return s.id, nil
}
