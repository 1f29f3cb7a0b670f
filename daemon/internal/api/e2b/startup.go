package e2b

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// readyTimeout is how long a template's ready command has to succeed.
const readyTimeout = 5 * time.Minute

// keepPath is a profile that gives a login shell back the PATH that it was started with. Debian's /etc/profile replaces that,
// and with it what a template or a client has set. It comes first, so later profiles still add to it.
const keepPath = `# agent-runner: keep the PATH of the image and of the command.
if [ -n "$BASH_VERSION" ] && [ -r /proc/$$/environ ]; then
  while IFS= read -rd '' _entry; do case $_entry in PATH=*) PATH=${_entry#PATH=} ;; esac; done </proc/$$/environ
  unset _entry
fi
`

// prepare readies a sandbox that has just been made from an image, and runs its template's commands.
func (c client) prepare(ctx context.Context, b *sandbox) error {
	if b.hasUsers() {
		call := c.call
		call.Files.Input = strings.NewReader(keepPath)
		if err := tell(ctx, call, "sandbox.upload", rpc.SandboxUploadParams{ID: b.ID, Path: "/etc/profile.d/00-agent-runner-path.sh", User: "0"}); err != nil {
			return err
		}
	}
	return c.startUp(ctx, b)
}

// timeToStart is zero for a template with neither a start nor a ready command.
func (h *habits) timeToStart() time.Duration {
	if h.Start == "" && h.Ready == "" {
		return 0
	}
	return readyTimeout
}

// startAgain is startUp on files that have been in use. If a command now fails, the client must still get at those to mend them.
func (c client) startAgain(ctx context.Context, b *sandbox) error {
	if err := c.startUp(ctx, b); err != nil {
		c.api.Log.Warn("a sandbox runs without its template's start command", "sandbox", b.ID, "caller", c.call.Caller.Name, "cause", err)
	}
	return context.Cause(ctx)
}

// startUp runs a template's start command, and returns once its ready command has succeeded, or the other has failed.
func (c client) startUp(ctx context.Context, b *sandbox) error {
	ctx, fail := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer fail(nil)
	if b.Start != "" {
		started, err := ask[rpc.RunJobResult](ctx, c.call, "sandbox.exec", rpc.SandboxExecParams{ID: b.ID, Command: b.shell(b.Start), Background: true})
		if err != nil || started.Error != nil {
			return cmp.Or(err, failureOf("start", started))
		}
		watching.Go(func() {
			if ended, err := ask[rpc.RunJobResult](ctx, c.call, "job.wait", rpc.JobParams{JobID: started.JobID}); err == nil && failureOf("start", ended) != nil {
				fail(failureOf("start", ended))
			}
		})
	}
	if b.Ready == "" {
		return nil
	}
	call := c.call
	call.Events.Output = c.readyOutput
	result, err := ask[rpc.RunJobResult](ctx, call, "sandbox.exec", rpc.SandboxExecParams{
		ID: b.ID, Stream: c.readyOutput != nil, Command: b.shell("until (\n" + b.Ready + "\n); do sleep 0.1; done"), TimeoutMS: new(min(readyTimeout.Milliseconds(), *c.api.Config().Ceilings().TimeoutMS)),
	})
	if err := cmp.Or(context.Cause(ctx), err); err != nil {
		return err
	}
	return failureOf("ready", result)
}

func (b *sandbox) shell(text string) rpc.Command {
	return rpc.Command{Shell: text, Login: true, Cwd: b.pathOf("")}
}

// failureOf returns the error for a template's command that has not succeeded, or nil.
func failureOf(which string, r *rpc.RunJobResult) error {
	var how string
	switch {
	case r.Status == rpc.StatusTimedOut:
		how = "has not succeeded in time"
	case r.Error != nil:
		return fault.New(r.Error.Code, r.Error.Hint, "the template's %s command: %s", which, r.Error.Message)
	case r.ExitCode == nil || *r.ExitCode != 0:
		how = "has failed: " + statusOf(r)
	default:
		return nil
	}
	return fault.New(rpc.CodeBuildFailed, strings.TrimSpace(fault.Tail(r.Stderr.Text)), "the template's %s command %s", which, how)
}
