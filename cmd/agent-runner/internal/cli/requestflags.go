package cli

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// requestFlags say what a sandbox is, for the commands exec and sandbox create.
type requestFlags struct {
	request      rpc.RunJobRequest
	readOnly     bool
	env, require []string
	secrets      secretFlags
	host         hostFlags
	project      project
	// remarks are those of the user's set-up.
	remarks []string
}

func (f *requestFlags) add(cmd *cobra.Command) {
	r, flags := &f.request, cmd.Flags()
	addScreenFlag(flags, &r.Policy, "screen a command string for paths outside the workspace, and for blocked programs")
	flags.StringSliceVar(&r.Policy.AllowedCommands, "allow-command", nil, "allow only these `programs`, such as @dev, and screen a command string")
	flags.BoolVar(&f.readOnly, "read-only", false, "make /workspace read-only")
	flags.StringSliceVar(&f.require, "require", nil, "do not run unless these `keys` of isolation are enforced in full")
	addEnvFlag(flags, &f.env)
	addCopyFlags(flags, &r.Workspace)
	addLimitFlags(flags, &r.Limits)
	f.secrets.add(cmd)
	f.host.add(cmd)
	addNetworkFlags(cmd, &r.Policy)
	addBackendFlags(cmd, &r.Backend)
	addUserFlag(flags, &r.Command.User)
}

func addUserFlag(flags *pflag.FlagSet, user *string) {
	flags.StringVarP(user, "user", "u", "", "on an image, act as this `user`: a name or a uid, with or without :GROUP")
}

// copyFrom makes the request start with a copy of the directory that a flag names, without its credentials.
func (f *requestFlags) copyFrom(flag, dir string) (err error) {
	w := &f.request.Workspace
	f.project, err = f.host.findProject(flag, dir, w.Include)
	w.Path, w.DefaultExcludes = f.project.dir, rpc.ExcludeSecrets
	if f.host.live {
		w.SnapshotStrategy = rpc.SnapshotLive
	}
	return err
}

// addSetup gives the request the user's set-up, and has it start in its directory's own path. staysOffline says that it cannot get a network later.
func (f *requestFlags) addSetup(ctx context.Context, c *rpc.Client, staysOffline bool) error {
	r := &f.request
	backend, policy := r.Backend, &r.Policy
	if r.Workspace.ID != "" {
		w, err := followIfSet(ctx, c, r.Workspace.ID)
		if err != nil {
			return err
		}
		f.project = project{dir: w.From, start: w.From}
		if backend.Kind == "" && backend.Image == "" && w.Backend != nil {
			backend = *w.Backend
		}
		if policy.Network == "" && policy.AllowedHosts == nil {
			policy = w.Policy
		}
	}
	if f.project.start != "" && !filepath.IsAbs(r.Command.Cwd) && !layout.IsFromHome(r.Command.Cwd) {
		r.Command.Cwd = filepath.Join(f.project.start, r.Command.Cwd)
	}
	setup, err := f.host.setupFor(f.project, backend, staysOffline && isOffline(policy))
	r.Mounts, r.Environment, f.remarks = setup.Mounts, setup.Environment, setup.Remarks
	return err
}

// complete gives the request what the flags could not set directly.
func (f *requestFlags) complete() (err error) {
	r := &f.request
	if f.readOnly {
		r.Policy.WritePolicy = rpc.WriteReadOnly
	}
	for _, key := range f.require {
		r.Policy.Require = append(r.Policy.Require, rpc.IsolationKey(key))
	}
	if r.Command.Env, err = parseEnv(f.env); err != nil {
		return err
	}
	if r.Secrets, err = f.secrets.read(); err != nil {
		return err
	}
	return checkText(r.Workspace.Path, r.Command.Cwd)
}

// passTokensAsSecrets turns each token that --env inherits from this process into a secret, so that it is not recorded.
func (f *requestFlags) passTokensAsSecrets() {
	r := &f.request
	for _, name := range f.env {
		if value, isPassedOn := r.Command.Env[name]; isPassedOn && daemon.IsToken(name, value) {
			r.Secrets = append(r.Secrets, rpc.Secret{Env: name, Value: value})
			delete(r.Command.Env, name)
		}
	}
}

// commandFlags say how the words of a command are read, and what its stdin is.
type commandFlags struct{ shell, login, interactive, tty bool }

func (f *commandFlags) add(flags *pflag.FlagSet, ttyUsage string) {
	flags.BoolVarP(&f.shell, "shell", "c", false, "the one argument is a command string, for bash")
	flags.BoolVar(&f.login, "login", false, "run the string of -c in a login shell, which reads the profiles first")
	flags.BoolVarP(&f.tty, "tty", "t", false, ttyUsage)
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "keep stdin open, which in the foreground it always is")
}

// fill gives a command its words and its stdin. A detached command is one that this process does not wait for.
func (f *commandFlags) fill(c *rpc.Command, argv []string, detached bool) error {
	c.Argv, c.TTY, c.Interactive = argv, f.tty, f.tty || f.interactive || !detached && !stdinIsNull()
	if f.shell {
		if len(argv) != 1 {
			return hinted("quote it, as in -c 'make && make test'", "--shell takes one command string, not %d words", len(argv))
		}
		c.Argv, c.Shell, c.Login = nil, argv[0], f.login
	} else if f.login {
		return hinted("for example: --login -c 'node --version'; a shell to type into is -t -- bash -l", "--login needs --shell")
	}
	if f.tty {
		c.Rows, c.Cols = terminalSize()
	}
	return checkText(argv...)
}

func stdinIsNull() bool {
	stdin, errStdin := os.Stdin.Stat()
	null, errNull := os.Stat(os.DevNull)
	return errStdin != nil || errNull == nil && os.SameFile(stdin, null)
}
