package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
)

func workspaceExecCommand(t *target) *cobra.Command {
	var params rpc.WorkspaceExecParams
	var out string
	var secrets secretFlags
	cmd := onFollowing(t, "exec ID COMMAND...", "Run a command string in a workspace", func(c workspaceCall) (err error) {
		params.ID, params.Command = c.id, c.arg(0)
		if len(c.rest) > 1 {
			params.Command = commandLine(c.rest)
		}
		if params.Secrets, err = secrets.read(); err != nil {
			return err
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
	cmd.Flags().StringVar(&params.Cwd, "cwd", "", "the working `directory`, inside the workspace")
	cmd.Flags().Var(milliseconds{&params.Limits.TimeoutMS}, "timeout", "kill the command after this long, at most 5m (default 2m)")
	addScreenFlag(cmd.Flags(), &params.Policy, "screen the string (default: as the workspace says, or else true)")
	addBackendFlags(cmd, &params.Backend)
	addNetworkFlags(cmd, &params.Policy)
	secrets.add(cmd)
	addOutFlag(cmd, &out)
	t.addJailFlags(cmd)
	return cmd
}

// endFlagsAtCommand makes cmd accept its flags both before and after the id. The next word that is no flag
// starts the job's command, which gets all remaining arguments.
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
	var params rpc.WorkspaceGitParams
	cmd := gitCommand(t, "git ID OPERATION [ARG...]", "Run a git operation in a workspace", func(c workspaceCall, token string) (*rpc.RunJobResult, error) {
		params.ID, params.Operation, params.Args, params.Token = c.id, c.rest[0], c.rest[1:], token
		return c.WorkspaceGit(c.ctx, params)
	})
	endFlagsAtCommand(cmd)
	cmd.Flags().StringVar(&params.Cwd, "cwd", "", "the repository's `directory`, inside the workspace")
	cmd.Flags().StringVar(&params.TokenHost, "token-host", "", "the `host` that is to get the token")
	return cmd
}

func cloneCommand(t *target) *cobra.Command {
	var branch string
	cmd := gitCommand(t, "clone ID URL", "Clone a repository into a workspace's repos/NAME, or pull it", func(c workspaceCall, token string) (*rpc.RunJobResult, error) {
		return c.CloneRepository(c.ctx, rpc.WorkspaceCloneParams{ID: c.id, URL: c.rest[0], Branch: branch, Token: token})
	})
	cmd.Flags().StringVarP(&branch, "branch", "b", "", "the `name` of the branch (default: the remote's)")
	return cmd
}

// gitCommand returns a command that runs git as a job, with the token of --token-env. When the job has ended, the command
// prints the output from the job's record, which has the raw bytes.
func gitCommand(t *target, use, short string, run func(c workspaceCall, token string) (*rpc.RunJobResult, error)) *cobra.Command {
	var tokenVariable, token string
	cmd := onFollowing(t, use, short, func(c workspaceCall) (err error) {
		if tokenVariable != "" {
			if token, err = secretFrom("--token-env", tokenVariable); err != nil {
				return err
			}
		}
		result, err := run(c, token)
		if err != nil {
			return err
		}
		if _, err := c.Attach(c.ctx, rpc.AttachParams{JobID: result.JobID}, new(outputPrinter).print); err != nil {
			return err
		}
		return conclude(result)
	})
	cmd.Annotations = runsAJob
	cmd.Flags().StringVar(&tokenVariable, "token-env", "", "authenticate with the token in our variable `NAME`")
	t.addJailFlags(cmd)
	return cmd
}
