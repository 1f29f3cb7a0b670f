package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
)

func workspaceExecCommand(t *target) *cobra.Command {
	var params rpc.WorkspaceExecParams
	var out string
	cmd := onWorkspace(t, "exec ID COMMAND...", "Run a command string in a workspace", func(c workspaceCall) error {
		if params.ID, params.Command = c.id, c.arg(0); len(c.rest) > 1 {
			params.Command = commandLine(c.rest)
		}
		if err := checkWritable(out); err != nil {
			return err
		}
		result, err := follow(c.ctx, c.Client, &rpc.RunJobRequest{}, func(ctx context.Context, events rpc.Events) (*rpc.RunJobResult, error) {
			return c.WorkspaceExec(ctx, params, events)
		})
		if err == nil {
			err = saveResult(result, out)
		}
		if err != nil {
			return err
		}
		return conclude(result)
	})
	cmd.Long = "Run a command string in a workspace. Several words are a program and its arguments. It has no stdin:\n" +
		"for that, a terminal or more than five minutes, use `agent-runner exec --workspace ID`. The exit\n" +
		"statuses are the same."
	endFlagsAtCommand(cmd)
	cmd.Flags().StringVar(&params.Cwd, "cwd", "", "the working `folder`, inside the workspace")
	cmd.Flags().Var(milliseconds{&params.Limits.TimeoutMS}, "timeout", "kill the command after this long, at most 5m (default 2m)")
	addBackendFlags(cmd, &params.Backend)
	addOutFlag(cmd, &out)
	t.addJailFlags(cmd)
	return cmd
}

// endFlagsAtCommand takes our flags before and after the id. What follows the next word is the command's.
func endFlagsAtCommand(cmd *cobra.Command) {
	cmd.Annotations = runsAJob
	cmd.Flags().SetInterspersed(false)
	check, run := cmd.Args, cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := cmd.Flags().Parse(args[1:]); err != nil {
			return cmd.FlagErrorFunc()(cmd, err)
		}
		if help, _ := cmd.Flags().GetBool("help"); help {
			return cmd.Help()
		}
		args = append(args[:1:1], cmd.Flags().Args()...)
		if err := check(cmd, args); err != nil {
			return err
		}
		return run(cmd, args)
	}
}

func workspaceGitCommand(t *target) *cobra.Command {
	var cwd string
	cmd := onWorkspace(t, "git ID OPERATION [ARG...]", "Run a git operation in a workspace", func(c workspaceCall) error {
		result, err := c.WorkspaceGit(c.ctx, rpc.WorkspaceGitParams{ID: c.id, Operation: c.rest[0], Args: c.rest[1:], Cwd: cwd})
		if err != nil {
			return err
		}
		return printOutput(c, result)
	})
	endFlagsAtCommand(cmd)
	cmd.Flags().StringVar(&cwd, "cwd", "", "the repository's `folder`, inside the workspace")
	t.addJailFlags(cmd)
	return cmd
}

// printOutput is for a job that has ended. It reads the record, which has the raw bytes.
func printOutput(c workspaceCall, result *rpc.RunJobResult) error {
	var printer outputPrinter
	if _, err := c.Attach(c.ctx, rpc.AttachParams{JobID: result.JobID}, printer.print); err != nil {
		return err
	}
	return conclude(result)
}
