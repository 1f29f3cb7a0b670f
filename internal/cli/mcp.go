package cli

import (
	"context"
	"os/signal"
	"reflect"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/mcpdoor"
	"github.com/agent-runner/agent-runner/rpc"
)

func mcpCommand(t *target) *cobra.Command {
	var flags settingsFlags
	var id string
	var roots []string
	var noApply bool
	cmd := &cobra.Command{
		Use: "mcp", Short: "Serve the Model Context Protocol on stdin and stdout, for a coding agent", Args: cobra.NoArgs,
		Example: "  agent-runner mcp --from . --allow-host pypi.org,files.pythonhosted.org",
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
			defer stop()
			o := mcpdoor.Options{Policy: flags.policy, MayApply: !noApply}
			if o.Roots, err = absolute(roots); err != nil {
				return err
			}
			c, err := t.open()
			if err != nil {
				return err
			}
			defer c.close()
			if o.Workspace, err = chooseWorkspace(ctx, c.Client, rpc.WorkspaceID(id), &flags); err != nil {
				return err
			}
			o.Client = c.Client
			left, err := mcpdoor.Serve(ctx, o)
			if left != "" {
				note("the work is in the workspace %s", left)
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&id, "workspace", "w", "", "work in the one with this `id`, which is made if need be (default: a new one)")
	cmd.Flags().StringArrayVar(&roots, "root", nil, "let sandbox_run copy only what is in this `folder` (repeatable)")
	cmd.Flags().BoolVar(&noApply, "no-apply", false, "leave writing to the folder of --from to you, with workspace apply")
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// chooseWorkspace gives one that exists the flags' settings, and returns those for a new one.
func chooseWorkspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, flags *settingsFlags) (rpc.WorkspaceParams, error) {
	params, err := flags.over(id, rpc.WorkspaceSettings{})
	if err != nil || id == "" {
		return params, err
	}
	info, err := c.WorkspaceInfo(ctx, id)
	switch {
	case rpc.CodeOf(err) == rpc.CodeNotFound:
		return params, nil
	case err != nil:
		return params, err
	case params.From != "" && params.From != info.From:
		return params, hinted("name another, or delete that one", "the workspace %s is there already, and is no copy of %s", id, params.From)
	}
	update, err := flags.over(id, info.WorkspaceSettings)
	if update.From = ""; err == nil && !reflect.DeepEqual(update, rpc.WorkspaceParams{ID: id}) {
		_, err = c.UpdateWorkspace(ctx, update)
	}
	return params, err
}
