package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/usersetup"
	"github.com/agent-runner/agent-runner/rpc"
)

func workspaceCommand(t *target) *cobra.Command {
	return group("workspace", "Work in directories that persist from one command to the next",
		"  agent-runner workspace create demo\n  agent-runner workspace write demo hello.py <hello.py\n  agent-runner workspace exec demo 'python3 hello.py'",
		createWorkspaceCommand(t), updateWorkspaceCommand(t), listWorkspacesCommand(t), workspaceInfoCommand(t),
		onWorkspace(t, "delete ID", "Remove a workspace, with its checkpoints", func(c workspaceCall) error { return c.DeleteWorkspace(c.ctx, c.id) }),
		workspaceExecCommand(t), workspaceGitCommand(t), cloneCommand(t),
		lsCommand(t), catCommand(t), writeCommand(t), rmCommand(t), grepCommand(t),
		onWorkspace(t, "checkpoint ID [NAME]", "Record a workspace as it is now, and print the checkpoint's name", printingCheckpoint((*rpc.Client).CreateCheckpoint)),
		onWorkspace(t, "restore ID [NAME]", "Put a workspace back to a checkpoint (by default the latest), and print its name", printingCheckpoint((*rpc.Client).RestoreCheckpoint)),
		onWorkspace(t, "delete-checkpoint ID NAME", "Remove a checkpoint", func(c workspaceCall) error {
			return c.DeleteCheckpoint(c.ctx, rpc.CheckpointParams{ID: c.id, Checkpoint: c.arg(0)})
		}),
		forkCommand(t), syncCommand(t), workspaceDiffCommand(t), workspaceApplyCommand(t),
	)
}

// onWorkspace returns a command whose first argument is a workspace's id.
func onWorkspace(t *target, use, short string, act func(workspaceCall) error) *cobra.Command {
	open := t.openExisting
	if strings.HasPrefix(use, "create ") { // The first workspace creates the store.
		open = t.open
	}
	cmd := connected(open, use, short, act)
	cmd.ValidArgsFunction = t.completeIDs(cobra.ShellCompDirectiveNoFileComp, func(ctx context.Context, c *rpc.Client) (ids []cobra.Completion) {
		if page, err := c.ListWorkspaces(ctx, rpc.PageParams{Limit: maxPage}); err == nil {
			for _, w := range page.Workspaces {
				ids = append(ids, string(w.ID))
			}
		}
		return ids
	})
	return cmd
}

func createWorkspaceCommand(t *target) *cobra.Command {
	var flags settingsFlags
	cmd := onWorkspace(t, "create [ID]", "Make a workspace, and print its id", func(c workspaceCall) error {
		params, err := flags.params(c.id, rpc.WorkspaceSettings{})
		if err != nil {
			return err
		}
		info, err := c.CreateWorkspace(c.ctx, params)
		if err != nil {
			return err
		}
		noteWithheld(info.Withheld, allowByFlag)
		return printLine(info.ID)
	})
	flags.add(cmd)
	return cmd
}

func updateWorkspaceCommand(t *target) *cobra.Command {
	var flags settingsFlags
	cmd := onWorkspace(t, "update ID", "Change the settings that are given", func(c workspaceCall) error {
		info, err := c.WorkspaceInfo(c.ctx, c.id)
		if err != nil {
			return err
		}
		params, err := flags.params(c.id, info.WorkspaceSettings)
		if err == nil {
			_, err = c.UpdateWorkspace(c.ctx, params)
		}
		return err
	})
	flags.add(cmd)
	return cmd
}

func describeBackend(b *rpc.Backend) string {
	b = cmp.Or(b, &rpc.Backend{})
	kind := rpc.LocalProcess
	if b.Image != "" {
		kind = rpc.Container
	}
	return strings.Join(strings.Fields(string(cmp.Or(b.Kind, kind))+" "+b.Profile+" "+b.Image), " ")
}

func workspaceInfoCommand(t *target) *cobra.Command {
	return withJSON(onWorkspace(t, "info ID", "Show a workspace's settings, size and checkpoints", func(c workspaceCall) error {
		info, err := c.WorkspaceInfo(c.ctx, c.id)
		return show(c.cmd, info, err, describeWorkspace)
	}))
}

func describeWorkspace(w *rpc.WorkspaceInfo) [][]string {
	rows := fields{
		{"workspace", string(w.ID)},
		{"created", localTime(w.CreatedAt)},
		{"size", fmt.Sprintf("%.1f of %d MiB (%s)", float64(w.UsedBytes)/(1<<20), *w.QuotaMB, w.Quota)},
		{"backend", describeBackend(w.Backend)},
	}
	rows.add("limits", describeLimits(cmp.Or(w.Limits, &rpc.Limits{}))...)
	if e := w.DiskError; e != nil {
		rows.add("disk error", localTime(e.At)+": "+e.Message)
	}
	rows.add("from", w.From)
	if w.Follows() {
		rows.add("follow", "true")
	}
	rows.add("withheld", w.Withheld...)
	rows = append(rows, describePolicy(cmp.Or(w.Policy, &rpc.Policy{}))...)
	rows.add("ssh key", w.SSHPublicKey)
	rows.add("git name", *cmp.Or(w.GitName, new("")))
	rows.add("git email", *cmp.Or(w.GitEmail, new("")))
	rows.add("env", pairsOf(w.Env)...)
	for _, c := range w.Checkpoints {
		rows.add("checkpoint", c.Name+" ("+localTime(c.CreatedAt)+", "+strconv.Itoa(c.Entries)+" entries)")
	}
	return rows
}

func describeLimits(limits *rpc.Limits) (texts []string) {
	for _, limit := range flaggedLimits {
		if value := *limit.field(limits); value != nil && limit.isDuration {
			texts = append(texts, fmt.Sprint(limit.name, " ", time.Duration(*value)*time.Millisecond))
		} else if value != nil {
			texts = append(texts, fmt.Sprint(limit.name, " ", *value))
		}
	}
	return texts
}

func describePolicy(p *rpc.Policy) (rows fields) {
	if p.AllowedCommands != nil {
		rows.add("commands", cmp.Or(strings.Join(p.AllowedCommands, " "), "none"))
	}
	if p.Screen != nil {
		rows.add("screen", strconv.FormatBool(*p.Screen))
	}
	if p.Network != "" || p.AllowedHosts != nil {
		rows = append(rows, []string{"network", strings.TrimSpace(string(p.Network) + " " + strings.Join(p.AllowedHosts, " "))})
	}
	return rows
}

// printingCheckpoint returns the action of a command that calls method on a checkpoint, and prints the checkpoint's name.
func printingCheckpoint(method func(*rpc.Client, context.Context, rpc.CheckpointParams) (*rpc.Checkpoint, error)) func(workspaceCall) error {
	return func(c workspaceCall) error {
		checkpoint, err := method(c.Client, c.ctx, rpc.CheckpointParams{ID: c.id, Checkpoint: c.arg(0)})
		if err != nil {
			return err
		}
		return printLine(checkpoint.Name)
	}
}

func forkCommand(t *target) *cobra.Command {
	var checkpoint string
	cmd := onWorkspace(t, "fork ID [NEW_ID]", "Copy a workspace, and print the new one's id", func(c workspaceCall) error {
		fork, err := c.ForkWorkspace(c.ctx, rpc.ForkParams{ID: c.id, NewID: rpc.WorkspaceID(c.arg(0)), Checkpoint: checkpoint})
		if err != nil {
			return err
		}
		return printLine(fork.ID)
	})
	cmd.Flags().StringVar(&checkpoint, "checkpoint", "", "copy the checkpoint of this `name`, not the files as they are")
	return cmd
}

// settingsFlags are the flags of the commands workspace create, workspace update and mcp.
type settingsFlags struct {
	set                *pflag.FlagSet
	quotaMB            *int64
	gitName, gitEmail  string
	sshKey, knownHosts string
	from               string
	follow             bool
	copied             rpc.Workspace // the globs that go with from
	policy             rpc.Policy
	env, unset         []string
	limits             rpc.Limits
	backend            rpc.Backend
}

func (f *settingsFlags) add(cmd *cobra.Command) {
	f.set = cmd.Flags()
	f.set.Var(number{&f.quotaMB}, "quota-mb", "the room for its files and $HOME (default 5120)")
	f.set.StringVar(&f.gitName, "git-name", "", "the `name` that commits")
	f.set.StringVar(&f.gitEmail, "git-email", "", "the `address` that commits")
	f.set.StringSliceVar(&f.policy.AllowedCommands, "allow-command", nil, "the `programs` that may run; * is any (default @dev)")
	addScreenFlag(f.set, &f.policy, "screen every job's command string by default, or with =false none")
	addEnvFlag(f.set, &f.env)
	f.set.BoolVar(&f.follow, "follow", false, "take in your changes to the directory of --from before each command")
	if cmd.Name() == "update" {
		f.set.StringArrayVar(&f.unset, "unset", nil, "remove the variable `KEY` (repeatable)")
	} else {
		f.set.StringVar(&f.from, "from", "", "start as a copy of this `directory`, without its credentials")
		must(cmd.MarkFlagDirname("from"))
		addCopyFlags(f.set, &f.copied)
	}
	f.set.StringVar(&f.sshKey, "ssh-key", "", "the `file` of a private key for workspace git; an empty name removes it")
	f.set.StringVar(&f.knownHosts, "ssh-known-hosts", "", "the `file` of the servers' keys, as ssh-keyscan prints them")
	addNetworkFlags(cmd, &f.policy)
	addLimitFlags(f.set, &f.limits)
	addBackendFlags(cmd, &f.backend)
}

// narrowsCopy reports whether a flag chooses what is copied.
func (f *settingsFlags) narrowsCopy() bool {
	return len(f.copied.Include)+len(f.copied.Exclude)+len(f.copied.AllowSecretPaths) > 0
}

// params returns the settings that the flags change. Where a flag changes part of a setting, the rest comes from old.
func (f *settingsFlags) params(id rpc.WorkspaceID, old rpc.WorkspaceSettings) (rpc.WorkspaceParams, error) {
	s := rpc.WorkspaceParams{ID: id, WorkspaceSettings: rpc.WorkspaceSettings{QuotaMB: f.quotaMB}}
	s.Include, s.Exclude, s.AllowSecretPaths = f.copied.Include, f.copied.Exclude, f.copied.AllowSecretPaths
	if f.from != "" {
		dirs, err := absolute([]string{f.from})
		if err != nil {
			return s, err
		}
		s.From = dirs[0]
		if err := checkNotHome(s.From, s.Include); err != nil {
			return s, err
		}
		setup, err := usersetup.Find(usersetup.Options{Project: s.From})
		if err != nil {
			return s, err
		}
		s.Git = &setup.Environment.Git
	}
	if f.set.Changed("follow") {
		s.Follow = &f.follow
	}
	if f.set.Changed("git-name") {
		s.GitName = &f.gitName
	}
	if f.set.Changed("git-email") {
		s.GitEmail = &f.gitEmail
	}
	if f.set.Changed("allow-command") {
		s.Policy = cmp.Or(old.Policy, &rpc.Policy{})
		s.Policy.AllowedCommands = f.policy.AllowedCommands
	}
	if f.policy.Screen != nil {
		s.Policy = cmp.Or(s.Policy, old.Policy, &rpc.Policy{})
		s.Policy.Screen = f.policy.Screen
	}
	if f.set.Changed("allow-host") || f.set.Changed("network") { // Either flag replaces both fields.
		s.Policy = cmp.Or(s.Policy, old.Policy, &rpc.Policy{})
		s.Policy.Network, s.Policy.AllowedHosts = f.policy.Network, f.policy.AllowedHosts
	}
	for _, limit := range flaggedLimits {
		if value := *limit.field(&f.limits); value != nil {
			s.Limits = cmp.Or(s.Limits, old.Limits, &rpc.Limits{})
			*limit.field(s.Limits) = value
		}
	}
	if f.backend != (rpc.Backend{}) {
		s.Backend = new(f.backend)
		was := cmp.Or(old.Backend, &f.backend)
		if was.Kind != rpc.LocalProcess || f.backend.Image == "" {
			s.Backend.Kind = cmp.Or(f.backend.Kind, was.Kind)
		}
		if s.Backend.Kind != rpc.LocalProcess {
			s.Backend.Image = cmp.Or(f.backend.Image, was.Image)
		}
	}
	env, err := parseEnv(f.env)
	if len(env)+len(f.unset) > 0 {
		s.Env = map[string]string{}
		maps.Copy(s.Env, old.Env)
		maps.Copy(s.Env, env)
		for _, key := range f.unset {
			delete(s.Env, key)
		}
	}
	var errKey, errHosts error
	s.SSHKey, errKey = f.textOf("ssh-key", f.sshKey)
	s.SSHKnownHosts, errHosts = f.textOf("ssh-known-hosts", f.knownHosts)
	return s, cmp.Or(err, errKey, errHosts, checkText(f.gitName, f.gitEmail))
}

// textOf returns the content of the file that a flag names: nil if the flag was not given, and "" if the path is empty.
func (f *settingsFlags) textOf(flag, path string) (text *string, err error) {
	if f.set.Changed(flag) {
		var content []byte
		if path != "" {
			content, err = os.ReadFile(path)
		}
		text = new(string(content))
	}
	return text, err
}
