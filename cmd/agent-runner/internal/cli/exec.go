package cli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/rpc"
)

// The exit statuses of exec that are not the command's own.
const (
	statusTimeout    = 124
	statusOurFailure = 125
	statusDenied     = 126
	statusNotFound   = 127
	statusSignal     = 128 // plus the signal's number
)

// runsAJob is the annotation of a command that exits with its job's status, or with one of exec's own statuses.
var runsAJob = map[string]string{"exits": "as its job"}

func execCommand(t *target) *cobra.Command {
	var flags execFlags
	cmd := &cobra.Command{
		Use: "exec [flags] -- PROGRAM [ARG...]", Short: "Run a program on a copy of this directory",
		Long: "Run a program in a sandbox, on a copy of this directory without its secrets. Output, stdin and\n" +
			"Ctrl-C pass through; a second Ctrl-C kills the job. The exit status is the command's own, or\n" +
			"124 for a timeout, 125 for our own failure, 126 for a denial and 127 for a program not found.",
		Example:               "  agent-runner exec -- make test\n  agent-runner exec -it -- bash\n  agent-runner exec --toolchain \"$(go env GOROOT)\" --timeout 10m -- go test ./...",
		DisableFlagsInUseLine: true, Annotations: runsAJob,
		RunE: func(cmd *cobra.Command, argv []string) error {
			if len(argv) == 0 {
				return hinted("for example: agent-runner exec -- ls -l", "name the program to run")
			}
			if err := flags.checkCombination(cmd); err != nil {
				return err
			}
			r, err := flags.build(argv)
			if err != nil {
				return err
			}
			if err := checkWritable(flags.out); err != nil {
				return err
			}
			c, err := t.open()
			if err != nil {
				return err
			}
			defer c.close()
			if c.runner != nil && (flags.detach || flags.in != "") {
				return hinted("install the package, or start `agent-runner serve` and name its --socket", "--detach and --in need a daemon")
			}
			if err := flags.fillDefaults(cmd.Context(), c.Client, r); err != nil {
				return err
			}
			if flags.detach {
				return detach(cmd.Context(), c.Client, r)
			}
			began := time.Now().Truncate(time.Millisecond)
			result, err := follow(cmd.Context(), c.Client, r, func(ctx context.Context, events rpc.Events) (*rpc.RunJobResult, error) {
				if flags.in == "" {
					return c.Stream(ctx, r, events)
				}
				return c.Exec(ctx, rpc.ExecParams{JobID: flags.in, Command: r.Command, TimeoutMS: r.Limits.TimeoutMS}, events)
			})
			if err == nil {
				err = saveResult(result, flags.out)
			}
			if err != nil {
				return err
			}
			if result.CreatedAt.Before(began) && cmd.Flags().Changed("job-id") {
				note("nothing ran now: this is the record of the job that already had the id %s", r.JobID)
			}
			defer noteChanges(r, result)
			return conclude(result)
		},
	}
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// noteChanges tells a user at a terminal how to get the files that a job has changed in its copy.
func noteChanges(r *rpc.RunJobRequest, result *rpc.RunJobResult) {
	if len(result.Changes) > 0 && r.Workspace.ID == "" && term.IsTerminal(syscall.Stderr) {
		note("files changed in the copy: see `agent-runner diff`, or `agent-runner apply %s`", result.JobID)
	}
}

// detach submits a job and prints its id. If the job has already ended, as a denied job has, detach reports why.
func detach(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest) error {
	submission, err := client.Submit(ctx, r)
	if err != nil {
		return err
	}
	if _, err := fmt.Println(submission.JobID); err != nil || !submission.Status.Terminal() {
		return err
	}
	result, err := client.Get(ctx, submission.JobID)
	if err != nil {
		return err
	}
	return conclude(result)
}

// execFlags build a request from the command line.
type execFlags struct {
	request  rpc.RunJobRequest
	dir, out string
	empty    bool
	readOnly bool
	env      []string
	require  []string
	secrets  secretFlags
	// in is the job in whose sandbox to run, or empty.
	in                         rpc.JobID
	shell, interactive, detach bool
}

func (f *execFlags) add(cmd *cobra.Command) {
	r, flags := &f.request, cmd.Flags()
	flags.SetInterspersed(false) // Arguments after the program belong to the program.
	flags.BoolVarP(&f.shell, "shell", "c", false, "the one argument is a command string, for bash")
	addScreenFlag(flags, &r.Policy, "screen the command string for paths outside the workspace, and for blocked programs")
	flags.StringSliceVar(&r.Policy.AllowedCommands, "allow-command", nil, "allow only these `programs`, such as @dev, and screen a command string")
	flags.BoolVarP(&r.Command.TTY, "tty", "t", false, "give the command a terminal, and by default the highest timeout that is allowed")
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "keep stdin open, which without --detach it always is")
	flags.BoolVarP(&f.detach, "detach", "d", false, "leave the job with the daemon, and print its id")
	flags.StringVar((*string)(&f.in), "in", "", "run beside the running job of this `id`, in its sandbox")
	flags.StringVarP((*string)(&r.Workspace.ID), "workspace", "w", "", "run in the persistent workspace of this `id`, under its settings")
	flags.StringVarP(&f.dir, "dir", "C", ".", "the `directory` to copy")
	flags.BoolVar(&f.empty, "no-workspace", false, "start in an empty directory")
	addCopyFlags(flags, &r.Workspace)
	flags.StringVar(&r.Command.Cwd, "cwd", "", "the working `directory`, inside the copy")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set a variable as `KEY=VALUE`, or pass on KEY from here (repeatable)")
	flags.BoolVar(&f.readOnly, "read-only", false, "make the copy read-only")
	flags.StringArrayVar(&r.Policy.ArtifactGlobs, "artifact", nil, "keep the files that match a `glob` in the record (repeatable)")
	flags.StringSliceVar(&f.require, "require", nil, "do not run unless these `keys` of isolation are enforced in full")
	flags.StringVar((*string)(&r.JobID), "job-id", "", "name the job")
	addLimitFlags(flags, &r.Limits)
	f.secrets.add(cmd)
	addNetworkFlags(cmd, &r.Policy)
	addBackendFlags(cmd, &r.Backend)
	addOutFlag(cmd, &f.out)
	must(cmd.MarkFlagDirname("dir"))
}

func (f *execFlags) build(argv []string) (_ *rpc.RunJobRequest, err error) {
	r := &f.request
	r.Command.Argv, r.Command.Interactive = argv, f.interactive || !f.detach && !stdinIsNull()
	if f.shell {
		if len(argv) != 1 {
			return nil, hinted("quote it: agent-runner exec -c 'make && make test'", "--shell takes one command string, not %d words", len(argv))
		}
		r.Command.Argv, r.Command.Shell = nil, argv[0]
	}
	if r.Command.TTY {
		r.Command.Interactive = true
		r.Command.Rows, r.Command.Cols = terminalSize()
	}
	if !f.empty && f.in == "" && r.Workspace.ID == "" {
		if info, err := os.Stat(f.dir); err != nil || !info.IsDir() {
			return nil, fmt.Errorf("--dir %s: there is no such directory", f.dir)
		}
		r.Workspace.DefaultExcludes = rpc.ExcludeSecrets
		if r.Workspace.Path, err = filepath.Abs(f.dir); err != nil {
			return nil, err
		}
		if err := checkNotHome(r.Workspace.Path, r.Workspace.Include); err != nil {
			return nil, err
		}
	}
	if f.readOnly {
		r.Policy.WritePolicy = rpc.WriteReadOnly
	}
	for _, key := range f.require {
		r.Policy.Require = append(r.Policy.Require, rpc.IsolationKey(key))
	}
	if r.Command.Env, err = parseEnv(f.env); err != nil {
		return nil, err
	}
	if r.Secrets, err = f.secrets.read(); err != nil {
		return nil, err
	}
	if f.in == "" {
		f.passTokensAsSecrets(r)
	}
	ensureID(r)
	return r, checkText(append([]string{r.Workspace.Path, r.Command.Cwd}, argv...)...)
}

// passTokensAsSecrets turns each token that --env inherits from this process into a secret, so that it is not recorded.
func (f *execFlags) passTokensAsSecrets(r *rpc.RunJobRequest) {
	for _, name := range f.env {
		if value, isPassedOn := r.Command.Env[name]; isPassedOn && daemon.IsToken(name, value) {
			r.Secrets = append(r.Secrets, rpc.Secret{Env: name, Value: value})
			delete(r.Command.Env, name)
		}
	}
}

// checkCombination refuses the flags that would have no effect.
func (f *execFlags) checkCombination(cmd *cobra.Command) (err error) {
	ofCommand := []string{"in", "shell", "tty", "interactive", "cwd", "env", "timeout", "out", "socket"}
	ofCopy := []string{"dir", "no-workspace", "include", "exclude", "allow-secret"}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		switch {
		case f.in != "" && !slices.Contains(ofCommand, flag.Name):
			err = hinted("the running job has settled that", "--%s does not go with --in", flag.Name)
		case f.request.Workspace.ID != "" && slices.Contains(ofCopy, flag.Name):
			err = hinted("a persistent workspace is not copied", "--%s does not go with --workspace", flag.Name)
		case f.detach && flag.Name == "out":
			err = hinted("`agent-runner show` prints the result later", "--out does not go with --detach")
		}
	})
	return err
}

func stdinIsNull() bool {
	stdin, errStdin := os.Stdin.Stat()
	null, errNull := os.Stat(os.DevNull)
	return errStdin != nil || errNull == nil && os.SameFile(stdin, null)
}
