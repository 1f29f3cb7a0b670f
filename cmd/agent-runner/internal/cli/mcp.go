package cli

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/mcp"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/usersetup"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

func mcpCommand(t *target) *cobra.Command {
	var flags mcpFlags
	cmd := &cobra.Command{
		Use: "mcp", Short: "Serve the Model Context Protocol on stdin and stdout, for a coding agent", Args: noArguments,
		Example: "  agent-runner mcp --from . --allow-host pypi.org,files.pythonhosted.org",
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
			defer stop()
			o, err := flags.options(cmd)
			if err != nil {
				return err
			}
			c, err := t.open()
			if err != nil {
				return err
			}
			defer c.close()
			return flags.serve(ctx, c, o)
		},
	}
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// mcpFlags build the options of the MCP server from the command line.
type mcpFlags struct {
	settings settingsFlags
	host     hostFlags
	secrets  secretFlags
	ports    portFlags
	id       rpc.WorkspaceID
	roots    []string
	noApply  bool
	project  project
}

func (f *mcpFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVarP((*string)(&f.id), "workspace", "w", "", "work in the one with this `id`, which is made if need be (default: that of the last server on --from, or a new one)")
	flags.StringArrayVar(&f.roots, "root", nil, "let sandbox_run copy only what is in this `directory` (repeatable; default: this one, that of --from, and $TMPDIR)")
	flags.BoolVar(&f.noApply, "no-apply", false, "leave writing to the directory of --from to you, with workspace apply")
	f.settings.add(cmd)
	f.host.add(cmd)
	f.secrets.add(cmd)
	f.ports.add(flags)
	cmd.Flag("allow-command").Usage = "allow only these `programs`, such as @dev, and screen each command (default: any)"
	cmd.Flag("screen").Usage = "screen each command, and keep the file tools to the workspace; by default @dev is then allowed"
	cmd.Flag("follow").Usage = "take in your changes to the directory of --from before each call (default true)"
}

// options returns the options that need no runner.
func (f *mcpFlags) options(cmd *cobra.Command) (o mcp.Options, err error) {
	for _, name := range []string{"workspace", "include", "exclude", "screen", "allow-command", "no-apply", "follow", "quota-mb", "ssh-key", "ssh-known-hosts", "git-name", "git-email"} {
		if f.host.live && cmd.Flags().Changed(name) {
			return o, hinted("that needs a workspace, which is a copy", "--%s does not go with --live", name)
		}
	}
	if f.host.live || f.host.repo {
		f.settings.from = cmp.Or(f.settings.from, ".")
	}
	if f.settings.from != "" {
		if f.project, err = f.host.findProject("--from", f.settings.from, f.settings.copied.Include); err != nil {
			return o, err
		}
		f.settings.from = f.project.dir
	}
	o = mcp.Options{MayApply: !f.noApply, Copied: f.settings.copied, Live: f.host.live, Ports: f.ports}
	if o.Roots, err = absolute(f.roots); err != nil {
		return o, err
	}
	if o.Secrets, err = f.secrets.read(); err != nil {
		return o, err
	}
	o.Workspace, err = mcpParams(f.id, &f.settings)
	return o, err
}

func (f *mcpFlags) serve(ctx context.Context, c *connection, o mcp.Options) (err error) {
	o.Client, o.Runner, o.Disposable = c.Client, c.location(), f.id == ""
	switch {
	case f.id != "":
		if o.Workspace, err = useNamedWorkspace(ctx, c.Client, o.Workspace, &f.settings); err != nil {
			return err
		}
	case o.Workspace.From != "" && !o.Live:
		claim, err := claimWorkspace(ctx, c.Client, &o.Workspace)
		if err != nil {
			return err
		}
		defer claim.close()
	}
	if err := f.complete(&o); err != nil {
		return err
	}
	ending, err := mcp.Serve(ctx, o)
	if ending.Workspace != "" {
		note("the work is in the workspace %s", ending.Workspace)
	}
	for _, text := range ending.Notes {
		note("%s", text)
	}
	if ending.Job != "" {
		offerUndo(context.WithoutCancel(ctx), c, ending.Job, ending.Before)
	}
	return err
}

// complete adds the options that depend on which workspace is used.
func (f *mcpFlags) complete(o *mcp.Options) (err error) {
	w := &o.Workspace
	if f.project.dir != w.From {
		f.project = project{dir: w.From, start: w.From}
	}
	o.Start = f.project.start
	if o.Setup, err = f.host.setupFor(f.project, *cmp.Or(w.Backend, &rpc.Backend{}), isOffline(w.Policy)); err != nil {
		return err
	}
	if f.project.advice != "" {
		o.Setup.Remarks = append(o.Setup.Remarks, f.project.advice)
	}
	o.SetupFor = func(r *rpc.RunJobRequest) (usersetup.Setup, error) {
		s, err := f.host.setupFor(project{dir: r.Workspace.Path, isModels: true}, r.Backend, isOffline(&r.Policy))
		s.Environment.Cache = "" // It is that of the user's own commands.
		return s, err
	}
	if len(f.roots) == 0 {
		o.Roots = defaultRoots(w.From)
	}
	if w.From == "" { // The globs are then for sandbox_run alone.
		w.Include, w.Exclude, w.AllowSecretPaths = nil, nil, nil
	}
	if f.settings.narrowsCopy() {
		o.Copied.Path, err = filepath.Abs(cmp.Or(w.From, "."))
	}
	return err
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
