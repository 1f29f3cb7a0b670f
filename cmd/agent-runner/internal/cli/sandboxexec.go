package cli

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/rpc"
)

func sandboxExecCommand(t *target) *cobra.Command {
	var flags sandboxExecFlags
	cmd := withJSON(onSandbox(t, "exec ID [COMMAND...]", "Run a program in a sandbox", func(c sandboxCall) error {
		if err := flags.complete(c); err != nil {
			return err
		}
		if info, err := c.SandboxInfo(c.ctx, c.id); err == nil && info.Workspace.ID != "" { // The command meets any error itself.
			_, _ = followIfSet(c.ctx, c.Client, info.Workspace.ID)
		}
		if err := flags.ports.publish(c); err != nil {
			return err
		}
		if flags.params.Background {
			return startInSandbox(c, flags.params)
		}
		return runInSandbox(c, flags.params)
	}))
	cmd.Long = "Run a program in a sandbox, which is started if it is stopped. What the program leaves running lives on.\n" +
		"Output, stdin, Ctrl-C and the exit status are as for `agent-runner exec`."
	cmd.Example = "  agent-runner sandbox exec dev -- make test\n  agent-runner sandbox exec dev --background -c 'npm run dev'\n  agent-runner sandbox exec dev -t"
	endFlagsAtCommand(cmd)
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// sandboxExecFlags build the parameters of sandbox.exec from the command line.
type sandboxExecFlags struct {
	commandFlags
	params rpc.SandboxExecParams
	env    []string
	ports  portFlags
}

func (f *sandboxExecFlags) add(cmd *cobra.Command) {
	p, flags := &f.params, cmd.Flags()
	f.commandFlags.add(flags, "give the command a terminal, and by default no timeout; with no command, run bash")
	flags.BoolVarP(&p.Background, "background", "d", false, "print the job's id once the command has started, and leave it running, by default with no timeout")
	flags.Var(milliseconds{&p.TimeoutMS}, "timeout", "kill the command, and all that it has started, after this long; 0 is never (default: the sandbox's)")
	flags.StringVar(&p.Command.Cwd, "cwd", "", "the working `directory`: absolute, from ~, or relative to the sandbox's")
	flags.BoolVar(&p.Entrypoint, "entrypoint", false, "run the image's ENTRYPOINT, with the command or else the image's CMD as its arguments")
	addUserFlag(flags, &p.Command.User)
	addEnvFlag(flags, &f.env)
	f.ports.add(flags)
}

func (f *sandboxExecFlags) complete(c sandboxCall) (err error) {
	p, argv := &f.params, c.rest
	switch {
	case f.tty && wantsJSON(c.cmd) && !p.Background:
		return hinted("`agent-runner show --json` prints the result later", "--json does not go with --tty")
	case p.Entrypoint:
	case len(argv) == 0 && f.tty && !f.shell:
		argv = []string{"bash"}
	case len(argv) == 0:
		return hinted("for example: agent-runner sandbox exec "+string(c.id)+" -- ls -l; or give -t for a shell", "name the program to run")
	}
	p.ID = c.id
	if err := f.fill(&p.Command, argv, p.Background); err != nil {
		return err
	}
	if p.Command.Env, err = parseEnv(f.env); err != nil {
		return err
	}
	for _, name := range f.env {
		if value, isPassedOn := p.Command.Env[name]; isPassedOn && daemon.IsToken(name, value) {
			return hinted("give it to `sandbox create` or `sandbox update` with --secret", "--env %s: the value is a credential, and would be recorded", name)
		}
	}
	return nil
}

// startInSandbox leaves a command running, and prints its job's id. If the command could not start, it reports why.
func startInSandbox(c sandboxCall, params rpc.SandboxExecParams) error {
	if err := c.needDaemon("--background"); err != nil {
		return err
	}
	result, err := c.SandboxExec(c.ctx, params, rpc.Events{})
	switch {
	case err != nil:
		return err
	case wantsJSON(c.cmd):
		err = writeJSON(os.Stdout, result)
	default:
		err = printLine(result.JobID)
	}
	if err == nil && result.Status.Terminal() && result.Status != rpc.StatusCompleted {
		return conclude(result)
	}
	noteNotice(result)
	return err
}

func runInSandbox(c sandboxCall, params rpc.SandboxExecParams) error {
	before, err := c.SandboxInfo(c.ctx, c.id)
	if err != nil {
		return err
	}
	r := &rpc.RunJobRequest{Command: params.Command}
	ensureID(r)
	params.JobID = r.JobID
	connect := follow
	if wantsJSON(c.cmd) {
		connect = steer
	}
	result, err := connect(c.ctx, c.Client, r, func(ctx context.Context, events rpc.Events) (*rpc.RunJobResult, error) {
		return c.SandboxExec(ctx, params, events)
	})
	if err == nil && wantsJSON(c.cmd) {
		err = writeJSON(os.Stdout, result)
	}
	if err != nil {
		return err
	}
	if c.runner != nil && before.StopCause == rpc.StopShutdown { // With no daemon that is so for every command, as create has said.
		result.Notice = ""
	}
	return conclude(result)
}
