package cli

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"path/filepath"
	"reflect"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/mcp"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

func mcpCommand(t *target) *cobra.Command {
	var flags settingsFlags
	var secrets secretFlags
	var id string
	var roots []string
	var noApply bool
	cmd := &cobra.Command{
		Use: "mcp", Short: "Serve the Model Context Protocol on stdin and stdout, for a coding agent", Args: noArguments,
		Example: "  agent-runner mcp --from . --allow-host pypi.org,files.pythonhosted.org",
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
			defer stop()
			o := mcp.Options{MayApply: !noApply, Copied: flags.copied}
			if o.Roots, err = absolute(roots); err != nil {
				return err
			}
			if o.Secrets, err = secrets.read(); err != nil {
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
			o.Client, o.Runner = c.Client, c.location()
			if len(roots) == 0 {
				o.Roots = defaultRoots(o.Workspace.From)
			}
			if o.Workspace.From == "" { // The globs are then for sandbox_run alone.
				o.Workspace.Include, o.Workspace.Exclude, o.Workspace.AllowSecretPaths = nil, nil, nil
			}
			if flags.narrowsCopy() {
				if o.Copied.Path, err = filepath.Abs(cmp.Or(o.Workspace.From, ".")); err != nil {
					return err
				}
			}
			left, err := mcp.Serve(ctx, o)
			if left != "" {
				note("the work is in the workspace %s", left)
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&id, "workspace", "w", "", "work in the one with this `id`, which is made if need be (default: a new one)")
	cmd.Flags().StringArrayVar(&roots, "root", nil, "let sandbox_run copy only what is in this `directory` (repeatable; default: this one, that of --from, and $TMPDIR)")
	cmd.Flags().BoolVar(&noApply, "no-apply", false, "leave writing to the directory of --from to you, with workspace apply")
	flags.add(cmd)
	secrets.add(cmd)
	cmd.Flag("allow-command").Usage = "allow only these `programs`, such as @dev, and screen each command (default: any)"
	cmd.Flag("screen").Usage = "screen each command, and keep the file tools to the workspace; by default @dev is then allowed"
	t.addJailFlags(cmd)
	return cmd
}

// defaultRoots returns the directories that sandbox_run may copy from if --root is not given. It omits a current
// directory that is or holds $HOME, because some MCP clients start their servers there.
func defaultRoots(from string) []string {
	roots := []string{os.TempDir()}
	if here, err := os.Getwd(); err == nil && fstree.CheckNotHome(here, nil) == nil {
		roots = append(roots, here)
	}
	if from != "" {
		roots = append(roots, from)
	}
	return roots
}

// chooseWorkspace returns the parameters of the MCP server's workspace. If the workspace exists, chooseWorkspace first
// updates it with the flags.
func chooseWorkspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, flags *settingsFlags) (rpc.WorkspaceParams, error) {
	params, err := flags.params(id, rpc.WorkspaceSettings{})
	if p := cmp.Or(params.Policy, &rpc.Policy{}); p.Network == "" && p.AllowedHosts == nil { // Otherwise git could reach the operator's git_hosts.
		p.Network, params.Policy = rpc.NetworkDisabled, p
	}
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
	update, err := flags.params(id, info.WorkspaceSettings)
	update.From, update.Include, update.Exclude, update.AllowSecretPaths = "", nil, nil, nil // The copy has been made.
	if err == nil && !reflect.DeepEqual(update, rpc.WorkspaceParams{ID: id}) {
		info, err = c.UpdateWorkspace(ctx, update)
	}
	if err != nil {
		return params, err
	}
	return rpc.WorkspaceParams{ID: id, WorkspaceSettings: info.WorkspaceSettings, From: info.From}, nil
}
