package cli

import (
	"context"
	"errors"
	"maps"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agent-runner/agent-runner/rpc"
)

func createSandboxCommand(t *target) *cobra.Command {
	var flags sandboxFlags
	cmd := withoutFiles(connected(t.open, "create [ID]", "Make a sandbox, and print its id", func(c sandboxCall) error {
		settings, err := flags.build(c.ctx, c.Client)
		if err == nil && len(settings.Secrets) > 0 { // A secret's value lasts only as long as the runner.
			err = c.needDaemon("a sandbox with a secret, from --secret or a token in --env,")
		}
		if err != nil {
			return err
		}
		meter := newMeter()
		info, err := c.CreateSandboxWithProgress(c.ctx, rpc.SandboxParams{ID: c.id, SandboxSettings: settings, Checkpoint: flags.checkpoint}, meter.show)
		meter.finish()
		if err != nil {
			return err
		}
		c.id = info.ID
		if err := flags.ports.publish(c); err != nil { // A sandbox is made whole or not at all.
			return errors.Join(err, c.DeleteSandbox(context.WithoutCancel(c.ctx), c.id))
		}
		noteWithheld(info.Withheld, allowByFlag)
		noteSandboxNotice(info)
		if c.runner != nil {
			note("with no daemon, the sandbox's files last, but its processes end with each command")
		}
		return printLine(info.ID)
	}))
	cmd.Example = "  agent-runner sandbox create dev --from . --allow-host registry.npmjs.org\n  agent-runner sandbox create --workspace demo --metadata task=42 --lifetime 8h"
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error { return flags.checkCombination(cmd) }
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// sandboxFlags build the settings of a new sandbox from the command line.
type sandboxFlags struct {
	requestFlags
	from, checkpoint string
	allowedEnv       []string
	metadata         map[string]string
	idle, lifetime   *int64
	onExpiry         rpc.ExpiryAction
	manualResume     bool
	privilegedFiles  bool
	ports            portFlags
}

func (f *sandboxFlags) add(cmd *cobra.Command) {
	f.requestFlags.add(cmd)
	r, flags := &f.request, cmd.Flags()
	flags.StringVar(&f.from, "from", "", "start with a copy of this `directory`, without its credentials")
	flags.StringVar(&f.checkpoint, "checkpoint", "", "start from the checkpoint of this id or `name`, under its settings")
	flags.StringVarP((*string)(&r.Workspace.ID), "workspace", "w", "", "work in the persistent workspace of this `id`, under its settings")
	flags.StringVar(&r.Command.Cwd, "cwd", "", "the working `directory` of its commands: absolute, from ~, or relative to its files")
	flags.StringSliceVar(&f.allowedEnv, "allow-env", nil, "let its commands set only these `variables`, and those of --env (default: any, unless it is screened)")
	flags.Var(metadata{&f.metadata}, "metadata", "label the sandbox (repeatable)")
	addLifeFlags(flags, &f.idle, &f.lifetime)
	flags.StringVar((*string)(&f.onExpiry), "on-expiry", "", "the `action` at the end of its --lifetime: delete (the default), pause or stop")
	flags.BoolVar(&f.manualResume, "manual-resume", false, "refuse commands, file calls and connections while it is paused or stopped, instead of waking it")
	flags.BoolVar(&f.privilegedFiles, "privileged-files", false, "in a sandbox with root, let cp and the file methods pass over permissions, whoever their user is")
	f.ports.add(flags)
	must(cmd.MarkFlagDirname("from"))
}

func addLifeFlags(flags *pflag.FlagSet, idle, lifetime **int64) {
	flags.Var(milliseconds{idle}, "idle", "pause the sandbox once it has been unused for this long; 0 is never (default 1h)")
	flags.Var(milliseconds{lifetime}, "lifetime", "have the sandbox expire this long from now, which by default deletes it; 0 is never (the default)")
}

// checkCombination refuses the flags that would have no effect.
func (f *sandboxFlags) checkCombination(cmd *cobra.Command) error {
	if f.from != "" && f.request.Workspace.ID != "" {
		return hinted("a persistent workspace has its own files", "--from does not go with --workspace")
	}
	if cmd.Flags().Changed("checkpoint") && f.checkpoint == "" {
		return errEmptyCheckpoint
	}
	for _, name := range []string{"from", "workspace", "image", "backend", "user", "disk-mb"} {
		if f.checkpoint != "" && cmd.Flags().Changed(name) {
			return hinted("a checkpoint has its own files, backend, user and disk", "--%s does not go with --checkpoint", name)
		}
	}
	for _, name := range []string{"include", "exclude", "allow-secret", "repo"} {
		if f.from == "" && cmd.Flags().Changed(name) {
			return hinted("it chooses what is copied from a directory", "--%s needs --from", name)
		}
	}
	return nil
}

func (f *sandboxFlags) build(ctx context.Context, client *rpc.Client) (s rpc.SandboxSettings, err error) {
	r := &f.request
	if f.from != "" {
		if err := f.copyFrom("--from", f.from); err != nil {
			return s, err
		}
	}
	if err := f.complete(); err != nil {
		return s, err
	}
	f.passTokensAsSecrets()
	if err := f.completePolicy(ctx, client); err != nil {
		return s, err
	}
	if f.checkpoint == "" || len(f.host.mounts) > 0 {
		if err := f.addSetup(ctx, client, false); err != nil {
			return s, err
		}
	}
	if f.checkpoint != "" {
		r.Environment = rpc.Environment{}
	}
	return rpc.SandboxSettings{
		Mounts: r.Mounts, Environment: r.Environment,
		Backend: r.Backend, Workspace: r.Workspace, Env: r.Command.Env, Cwd: r.Command.Cwd, User: r.Command.User, Policy: r.Policy, Limits: r.Limits,
		Secrets: r.Secrets, Metadata: f.metadata, IdleMS: f.idle, LifetimeMS: f.lifetime, OnExpiry: f.onExpiry,
		ManualResume: f.manualResume, PrivilegedFiles: f.privilegedFiles,
	}, nil
}

// completePolicy gives --screen and --allow-command the meaning that they have for exec.
func (f *sandboxFlags) completePolicy(ctx context.Context, client *rpc.Client) error {
	p := &f.request.Policy
	if p.Screen != nil || p.AllowedCommands != nil {
		if err := fillPolicy(ctx, client, &f.request); err != nil {
			return err
		}
	}
	if f.allowedEnv != nil {
		p.AllowedEnv = f.allowedEnv
		for name := range f.request.Command.Env {
			p.AllowedEnv = append(p.AllowedEnv, name)
		}
	}
	return nil
}

func updateSandboxCommand(t *target) *cobra.Command {
	var flags sandboxUpdateFlags
	cmd := onSandbox(t, "update ID", "Change the settings that are given", func(c sandboxCall) error {
		err := flags.complete(c)
		if err == nil {
			_, err = c.UpdateSandbox(c.ctx, flags.params)
		}
		return err
	})
	flags.add(cmd)
	return cmd
}

// sandboxUpdateFlags build the parameters of sandbox.update from the command line.
type sandboxUpdateFlags struct {
	params    rpc.SandboxUpdateParams
	metadata  map[string]string
	unset     []string
	secrets   secretFlags
	noSecrets bool
	policy    rpc.Policy
}

func (f *sandboxUpdateFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var(metadata{&f.metadata}, "metadata", "add or replace a label (repeatable)")
	flags.StringArrayVar(&f.unset, "unset-metadata", nil, "remove the label `KEY` (repeatable)")
	addLifeFlags(flags, &f.params.IdleMS, &f.params.LifetimeMS)
	flags.StringArrayVar((*[]string)(&f.secrets), "secret", nil, "replace a stopped sandbox's secrets with our variables of these names, each as `NAME` or NAME@HOST,... (repeatable)")
	flags.BoolVar(&f.noSecrets, "no-secrets", false, "remove a stopped sandbox's secrets")
	cmd.MarkFlagsMutuallyExclusive("secret", "no-secrets")
	addNetworkFlags(cmd, &f.policy)
}

func (f *sandboxUpdateFlags) complete(c sandboxCall) (err error) {
	p := &f.params
	p.ID = c.id
	if set := c.cmd.Flags(); set.Changed("allow-host") || set.Changed("network") { // Either flag replaces both fields.
		p.Policy = &rpc.NetworkPolicy{Network: f.policy.Network, AllowedHosts: f.policy.AllowedHosts}
	}
	if len(f.metadata)+len(f.unset) > 0 {
		old, err := c.SandboxInfo(c.ctx, c.id)
		if err != nil {
			return err
		}
		p.Metadata = map[string]string{}
		maps.Copy(p.Metadata, old.Metadata)
		maps.Copy(p.Metadata, f.metadata)
		for _, key := range f.unset {
			delete(p.Metadata, key)
		}
	}
	switch {
	case f.noSecrets:
		p.Secrets = []rpc.Secret{}
	case len(f.secrets) > 0:
		if err := c.needDaemon("--secret"); err != nil {
			return err
		}
		p.Secrets, err = f.secrets.read()
	}
	return err
}
