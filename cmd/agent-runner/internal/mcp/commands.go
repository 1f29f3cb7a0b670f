package mcp

import (
	"math"

	"github.com/agent-runner/agent-runner/rpc"
)

// maxSeconds exceeds every ceiling on a timeout that is of use, and overflows nothing.
const maxSeconds = 1e9

type execInput struct {
	Command    string  `json:"command" jsonschema:"a Bash command line"`
	Cwd        string  `json:"cwd,omitempty" jsonschema:"the directory to run in; by default the workspace"`
	Timeout    float64 `json:"timeout,omitempty" jsonschema:"in seconds: by default 120, or none in the background"`
	Background bool    `json:"background,omitempty" jsonschema:"for a server or a long command: return at once with the job_id, for job_get and job_cancel"`
}

type gitInput struct {
	Operation string   `json:"operation" jsonschema:"one of status, diff, add, commit, push, pull, log, branch, checkout, stash, show, blame, fetch"`
	Args      []string `json:"args,omitempty" jsonschema:"its arguments, each as one string and with no shell quoting"`
	Cwd       string   `json:"cwd,omitempty" jsonschema:"the repository's directory, in the workspace"`
}

type publishInput struct {
	Port int `json:"port" jsonschema:"the TCP port that the server listens on, in the sandbox"`
}

type publishResult struct {
	URL string `json:"url" jsonschema:"for the user, on their own machine"`
	noted
}

func (s *session) addCommandTools() {
	description := "Run a Bash command line in the sandbox, and return its exit code and output. Files, /tmp and the processes that it leaves running last; " +
		"variables and the current directory do not. There is no stdin, and no network but to localhost and the hosts that the user has allowed."
	if s.Live {
		description += " The workspace is the user's real directory."
	}
	if isStrict(s.policy()) {
		description += " The user has commands screened: a refusal says what to change."
	}
	addInWorkspace(s, "workspace_exec", writes|connects, description, s.exec)
	if !s.Live {
		addInWorkspace(s, "workspace_git", destroys|connects, "Run a git operation in the workspace. Only this tool has the workspace's credentials for push, pull and fetch.", s.git)
	}
	addInWorkspace(s, "workspace_publish", exposes, "Let the user reach a server in the sandbox from their browser, and return the URL to give them. "+
		"Your own commands use localhost and the port itself.", s.publish)
}

// milliseconds converts the argument timeout. It returns nil if that is absent.
func milliseconds(timeout float64) (ms *int64, _ error) {
	if timeout < 0 {
		return nil, refusal(rpc.CodeInvalid, "", "timeout: must be a number of seconds above 0")
	}
	if timeout > 0 {
		ms = new(int64(math.Ceil(min(timeout, maxSeconds) * 1000)))
	}
	return ms, nil
}

func (s *session) exec(c call, in *execInput) (*jobResult, error) {
	if in.Command == "" {
		return nil, refusal(rpc.CodeInvalid, "", `command: is required: a string such as "ls -l"`)
	}
	timeout, err := milliseconds(in.Timeout)
	if err != nil {
		return nil, err
	}
	var events rpc.Events
	if !in.Background {
		events = c.progress.events()
	}
	r, err := inSandbox(c, s.sandbox, func() (*rpc.RunJobResult, error) {
		return s.Client.SandboxExec(c.ctx, rpc.SandboxExecParams{
			ID: s.sandbox.id, Command: rpc.Command{Shell: in.Command, Cwd: in.Cwd}, TimeoutMS: timeout, Background: in.Background,
		}, events)
	})
	if err == nil {
		s.notes.add(r.Notice)
	}
	return s.shortenInWorkspace(r, err)
}

// git runs in a sandbox of its own, where no process that the model has left running can use the credentials.
func (s *session) git(c call, in *gitInput) (*jobResult, error) {
	s.sandbox.copyOut(c)
	return s.shortenInWorkspace(s.Client.WorkspaceGit(c.ctx, rpc.WorkspaceGitParams{
		ID: c.id, Operation: in.Operation, Args: in.Args, Cwd: s.sandbox.relative(c, in.Cwd), Mounts: s.Setup.Mounts, Environment: s.Setup.Environment,
	}))
}

// publish lets the runner choose the host's port, so that a model cannot take one which the user's own programs trust.
func (s *session) publish(c call, in *publishInput) (*publishResult, error) {
	published, err := inSandbox(c, s.sandbox, func() (*rpc.PublishedPort, error) {
		return s.Client.Publish(c.ctx, rpc.PortParams{ID: s.sandbox.id, Port: in.Port})
	})
	if err != nil {
		return nil, err
	}
	return &publishResult{URL: "http://" + published.Address + "/"}, nil
}
