package cli

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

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
		Long: "Run a program in a sandbox, on a copy of this directory without its secrets, and with the programs on your PATH.\n" +
			"Output, stdin and Ctrl-C pass through; a second Ctrl-C kills the job. The exit status is the command's own, or\n" +
			"124 for a timeout, 125 for our own failure, 126 for a denial and 127 for a program not found.",
		Example:               "  agent-runner exec -- make test\n  agent-runner exec -it -- bash\n  agent-runner exec --timeout 10m -- go test ./...",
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
				return hinted(daemonHint, "--detach and --in need a daemon")
			}
			if err := flags.fillDefaults(cmd.Context(), c.Client, r); err != nil {
				return err
			}
			if flags.detach {
				return flags.leaveRunning(cmd.Context(), c.Client, r)
			}
			return flags.run(cmd, c, r)
		},
	}
	flags.add(cmd)
	t.addJailFlags(cmd)
	return cmd
}

// run runs the job in the foreground.
func (f *execFlags) run(cmd *cobra.Command, c *connection, r *rpc.RunJobRequest) error {
	if f.host.live {
		finish, err := watchLive(cmd.Context(), c, r)
		if err != nil {
			return err
		}
		defer finish()
	}
	began := time.Now().Truncate(time.Millisecond)
	result, err := follow(cmd.Context(), c.Client, r, func(ctx context.Context, events rpc.Events) (*rpc.RunJobResult, error) {
		if f.in != "" {
			return c.Exec(ctx, rpc.ExecParams{JobID: f.in, Command: r.Command, TimeoutMS: r.Limits.TimeoutMS}, events)
		}
		return f.ports.streamPublishing(ctx, c.Client, r, events)
	})
	if err == nil {
		err = saveResult(result, f.out)
	}
	if err != nil {
		return err
	}
	if result.CreatedAt.Before(began) && cmd.Flags().Changed("job-id") {
		note("nothing ran now: this is the record of the job that already had the id %s", r.JobID)
	}
	if len(result.Changes) > 0 && r.Workspace.ID == "" && !f.host.live && stderrIsTerminal() {
		defer note("files changed in the copy: see `agent-runner diff`, or `agent-runner apply %s`", result.JobID)
	}
	if result.Status != rpc.StatusPolicyDenied && (result.ExitCode == nil || *result.ExitCode != 0) { // What the job went without may be the cause.
		for _, remark := range slices.Concat(result.PolicyDecision.Messages[min(1, len(result.PolicyDecision.Messages)):], f.remarks) {
			note("%s", remark)
		}
	}
	return conclude(result)
}

func stderrIsTerminal() bool { return term.IsTerminal(syscall.Stderr) }

// leaveRunning submits a job and prints its id. If the job has already ended, as a denied job has, it reports why.
func (f *execFlags) leaveRunning(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest) error {
	submission, err := client.Submit(ctx, r)
	if err != nil {
		return err
	}
	if _, err := fmt.Println(submission.JobID); err != nil {
		return err
	}
	if !submission.Status.Terminal() {
		return f.ports.publishOfJob(ctx, client, submission.JobID)
	}
	result, err := client.Get(ctx, submission.JobID)
	if err != nil {
		return err
	}
	return conclude(result)
}

// execFlags build a request from the command line.
type execFlags struct {
	requestFlags
	command       commandFlags
	dir, out      string
	empty, detach bool
	// in is the job in whose sandbox to run, or empty.
	in    rpc.JobID
	ports portFlags
}

func (f *execFlags) add(cmd *cobra.Command) {
	f.requestFlags.add(cmd)
	r, flags := &f.request, cmd.Flags()
	flags.SetInterspersed(false) // Arguments after the program belong to the program.
	f.command.add(flags, "give the command a terminal, and by default the highest timeout that is allowed")
	flags.BoolVarP(&f.detach, "detach", "d", false, "leave the job with the daemon, and print its id")
	flags.StringVar((*string)(&f.in), "in", "", "run beside the running job of this `id`, in its sandbox")
	flags.StringVarP((*string)(&r.Workspace.ID), "workspace", "w", "", "run in the persistent workspace of this `id`, under its settings")
	flags.StringVarP(&f.dir, "dir", "C", ".", "the `directory` to copy")
	flags.BoolVar(&f.empty, "no-workspace", false, "start in an empty directory")
	flags.StringVar(&r.Command.Cwd, "cwd", "", "the working `directory`, inside the copy")
	flags.StringArrayVar(&r.Policy.ArtifactGlobs, "artifact", nil, "keep the files that match a `glob` in the record (repeatable)")
	flags.StringVar((*string)(&r.JobID), "job-id", "", "name the job")
	addOutFlag(cmd, &f.out)
	f.ports.add(flags)
	must(cmd.MarkFlagDirname("dir"))
}

func (f *execFlags) build(argv []string) (*rpc.RunJobRequest, error) {
	r := &f.request
	if err := f.command.fill(&r.Command, argv, f.detach); err != nil {
		return nil, err
	}
	if !f.empty && f.in == "" && r.Workspace.ID == "" {
		if err := f.copyFrom("--dir", f.dir); err != nil {
			return nil, err
		}
	}
	if err := f.complete(); err != nil {
		return nil, err
	}
	if f.in == "" {
		f.passTokensAsSecrets()
	}
	ensureID(r)
	return r, nil
}

// checkCombination refuses the flags that would have no effect.
func (f *execFlags) checkCombination(cmd *cobra.Command) (err error) {
	ofCommand := []string{"in", "shell", "tty", "interactive", "cwd", "env", "timeout", "out", "socket"}
	ofCopy := []string{"dir", "no-workspace", "include", "exclude", "allow-secret", "repo", "live"}
	notLive := []string{"detach", "no-workspace", "include", "exclude"}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		switch {
		case f.in != "" && !slices.Contains(ofCommand, flag.Name):
			err = hinted("the running job has settled that", "--%s does not go with --in", flag.Name)
		case f.request.Workspace.ID != "" && slices.Contains(ofCopy, flag.Name):
			err = hinted("a persistent workspace is not copied", "--%s does not go with --workspace", flag.Name)
		case f.host.live && slices.Contains(notLive, flag.Name):
			err = hinted("the job has all of the directory, and this command looks after that until the job's end", "--%s does not go with --live", flag.Name)
		case f.empty && flag.Name == "repo":
			err = hinted("nothing is copied", "--repo does not go with --no-workspace")
		case f.detach && flag.Name == "out":
			err = hinted("`agent-runner show` prints the result later", "--out does not go with --detach")
		}
	})
	return err
}
