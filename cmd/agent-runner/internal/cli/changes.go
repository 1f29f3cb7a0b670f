package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

func noteLeftOut(count int, first []string) {
	if count > len(first) {
		first = append(first, "…")
	}
	if count > 0 {
		note("left out: %d changes in version control data, caches or ignored paths, or with credentials: %s", count, strings.Join(first, ", "))
	}
}

func diffCommand(t *target) *cobra.Command {
	return onJob(t, "diff [JOB_ID]", "Print a job's changes as a patch for git apply", func(c jobCall) error {
		diff, err := c.Diff(c.ctx, c.id)
		if err != nil {
			return err
		}
		return printDiff(diff, apply.IncompleteHint)
	})
}

func workspaceDiffCommand(t *target) *cobra.Command {
	return onFollowing(t, "diff ID", "Print the work that the directory of --from does not have, as a patch", func(c workspaceCall) error {
		diff, err := apply.WorkspaceDiff(c.ctx, c.Client, c.id)
		if err != nil {
			return err
		}
		return printDiff(diff, apply.IncompleteWorkspaceHint)
	})
}

func printDiff(diff *rpc.Diff, incompleteHint string) error {
	patch := diff.Patch
	if term.IsTerminal(int(os.Stdout.Fd())) { // Control characters could hide a line from the reader.
		patch = escape.Lines(patch)
	}
	if _, err := io.WriteString(os.Stdout, patch); err != nil {
		return err
	}
	noteLeftOut(diff.LeftOut, diff.LeftOutPaths)
	for _, m := range diff.Moved {
		note("the patch does not delete %q: it seems to have been moved to %q, which is left out", m.Path, m.To)
	}
	if diff.Incomplete != "" {
		return hinted(incompleteHint, "the patch is incomplete: %s", diff.Incomplete)
	}
	return nil
}

// An applyRun is one invocation of `apply` or `workspace apply`.
type applyRun struct {
	target *target
	apply.Options
	undo, merged bool
	// origin names the source of the changes. It is set once the runner is connected.
	origin apply.Origin
}

func applyCommand(t *target) *cobra.Command {
	a := &applyRun{target: t}
	cmd := onJob(t, "apply JOB_ID", "Write a job's changes into the directory that it was copied from", func(c jobCall) error {
		a.Runner = c.location()
		a.origin = apply.Origin{Runner: a.Runner, Job: c.id}
		return a.report(apply.Job(c.ctx, c.Client, c.id, a.Options))
	})
	cmd.Long = "Write a job's changes into the directory that it was copied from, with your own rights. Your own edits\n" +
		"are merged with them; where both change the same lines, nothing is written. Nothing is ever written into\n" +
		"version control data or through a symlink. If an apply is interrupted, the same command finishes it."
	cmd.Example = "  agent-runner apply JOB_ID\n  agent-runner apply --undo"
	a.install(cmd, "apply a job that was cut short, and delete files that seem to have been moved", func(ctx context.Context, id string) error {
		return a.runUndo(ctx, apply.UndoOptions{Job: rpc.JobID(id)})
	})
	return cmd
}

func workspaceApplyCommand(t *target) *cobra.Command {
	a := &applyRun{target: t}
	cmd := onWorkspace(t, "apply ID", "Write that work into the directory, as apply does", func(c workspaceCall) error {
		a.Runner = c.location()
		a.origin = apply.Origin{Runner: a.Runner, Workspace: c.id}
		if a.merged {
			overruled, err := apply.AcceptMerged(c.ctx, c.Client, c.id, a.Options)
			noteEach("your side stands", overruled)
			return a.withHint(err)
		}
		return a.report(apply.Workspace(c.ctx, c.Client, c.id, a.Options))
	})
	cmd.Long = "Write a workspace's work into the directory of --from, as apply does. What git ignores is left alone. It holds back\n" +
		"what would destroy your untracked files or uncommitted edits, and what your host would run by itself."
	cmd.Flags().BoolVar(&a.merged, "merged", false, "write nothing, and take out of the diff the work that you have merged yourself")
	a.install(cmd, "apply what would be held back too", func(ctx context.Context, id string) error {
		return a.runUndo(ctx, apply.UndoOptions{Workspace: rpc.WorkspaceID(id)})
	})
	return cmd
}

// install gives cmd the flags and signal handling of both apply commands. With --undo, the argument is optional, and
// undo runs in place of the command.
func (a *applyRun) install(cmd *cobra.Command, force string, undo func(ctx context.Context, id string) error) {
	flags := cmd.Flags()
	flags.StringVarP(&a.Dir, "dir", "C", "", "write into this `directory` instead")
	flags.BoolVar(&a.Force, "force", false, force)
	flags.BoolVar(&a.KeepBoth, "keep-both", false, "apply in spite of conflicts, with conflict markers or a second file for each")
	flags.BoolVar(&a.undo, "undo", false, "reverse the latest apply, but for files that have been edited since")
	must(cmd.MarkFlagDirname("dir"))
	needsName, run := cmd.Args, cmd.RunE
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case a.undo && (a.merged || a.Force || a.KeepBoth), a.merged && (a.Force || a.KeepBoth):
			return hinted("see "+cmd.CommandPath()+" --help", "--undo and --merged go with no other flag than --dir")
		case a.undo && len(args) == 0:
			return nil
		}
		return needsName(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		ctx, stop := cancelOnSignals(cmd.Context())
		defer stop()
		if a.undo {
			err = undo(ctx, strings.Join(args, ""))
		} else {
			cmd.SetContext(ctx)
			err = run(cmd, args)
		}
		if status, signalled := errors.AsType[exitStatus](context.Cause(ctx)); signalled && err != nil {
			if !errors.Is(err, status) { // The directory is partly written, and the error says how to finish.
				report(err)
			}
			return status
		}
		return err
	}
}

// location returns the store or socket behind a connection, so that an undo can reach the same runner later.
func (c *connection) location() apply.Runner {
	path, _ := filepath.Abs(c.address) // The path has just been opened.
	if c.runner != nil {
		return apply.Runner{StoreDir: path}
	}
	return apply.Runner{Socket: path}
}

// connect calls use with a client of the runner that location described.
func (t *target) connect(r apply.Runner, use func(*rpc.Client) error) error {
	if r.StoreDir == "" {
		return use(remote(r.Socket).Client)
	}
	if !isStore(r.StoreDir) { // The store has been deleted, and its workspaces with it.
		return nil
	}
	o := t.options("")
	o.StoreDir = r.StoreDir
	c, err := embedded(o)
	if err != nil {
		return err
	}
	defer c.close()
	return use(c.Client)
}

func (a *applyRun) runUndo(ctx context.Context, o apply.UndoOptions) error {
	o.Dir, o.Connect = a.Dir, a.target.connect
	r, err := apply.Undo(ctx, o)
	if errors.Is(err, apply.ErrNothingToUndo) {
		note("%s", err)
		return nil
	}
	if r == nil {
		return a.withHint(err)
	}
	switch {
	case r.Live && len(r.Changed) == 0: // The notes on what was spared say all.
	case r.Live:
		note("took back what changed in %s while %s ran, anyone's edits of that time too; to bring it all back, run: %s", r.Dir, r.Origin, r.Origin.Command(os.Args[0]))
	case r.Resumed:
		note("finished the interrupted undo of the apply of %s in %s", r.Origin, r.Dir)
	default:
		note("undid the apply of %s in %s", r.Origin, r.Dir)
	}
	noteEach("spared", r.Spared)
	noteEach("narrowed", r.Narrowed)
	return errors.Join(printChanged(r), err)
}

// again returns the command line that repeats this invocation, with flag added unless it is empty.
func (a *applyRun) again(flag string) string {
	var words []string
	if a.target.ConfigFile != "" {
		words = append(words, "--config", a.target.ConfigFile)
	}
	if a.Dir != "" {
		words = append(words, "-C", a.Dir)
	}
	if a.Force {
		words = append(words, "--force")
	}
	if a.KeepBoth {
		words = append(words, "--keep-both")
	}
	if flag != "" {
		words = append(words, flag)
	}
	return a.origin.Command(os.Args[0], words...)
}

// withHint adds to a refusal of package apply the command line that overrides it.
func (a *applyRun) withHint(err error) error {
	if _, ok := errors.AsType[*apply.ConflictError](err); ok {
		return hinted("to apply the rest, and keep both sides of each conflict, run: "+a.again("--keep-both"), "%s", err)
	}
	if _, ok := errors.AsType[*apply.MissingError](err); ok {
		return hinted("to bring it in, with both sides of each conflict, run: "+a.again("--keep-both"), "%s", err)
	}
	if _, ok := errors.AsType[*apply.CutShortError](err); ok {
		return hinted("read its diff; to apply it all the same, run: "+a.again("--force"), "%s", err)
	}
	if e, ok := errors.AsType[*apply.ElsewhereError](err); ok {
		return hinted("to undo that one, run: "+shellquote.Join(os.Args[0], "apply", "--undo", "-C", e.Latest), "%s", err)
	}
	if e, ok := errors.AsType[*apply.UnfinishedError](err); ok {
		return hinted(e.Remedy(os.Args[0]), "%s", err)
	}
	return err
}

func (a *applyRun) report(r *apply.Result, err error) error {
	if r == nil {
		return a.withHint(err)
	}
	if err := printChanged(r); err != nil {
		return err
	}
	if r.Resumed {
		note("finished the interrupted apply of %s", r.Origin)
	} else if len(r.Changed)+len(r.Held)+len(r.Spared)+len(r.Conflicts)+len(r.Commits) == 0 && err == nil {
		note("nothing to change")
	}
	noteLeftOut(r.LeftOut, r.LeftOutPaths)
	noteEach("conflict", r.Conflicts)
	noteEach("spared", r.Spared)
	noteEach("narrowed", r.Narrowed)
	noteEach("held back", r.Held)
	for _, n := range r.Commits {
		note("the workspace's commits are at %s", n.AsCommit())
	}
	noteEach("the commits stay in the workspace alone", r.Unreturned)
	switch {
	case err != nil:
		return a.withHint(err)
	case len(r.Spared) > 0:
		return hinted("to merge those, run: "+a.again(""), "all but the spared files were applied")
	case len(r.Held) > 0:
		return hinted("read the diff; to apply those too, run: "+a.again("--force"), "all but the changes that are held back were applied")
	}
	return nil
}

func noteEach(what string, notes []apply.Note) {
	for _, n := range notes {
		note("%s: %q: %s", what, n.Path, n.Text)
	}
}

func printChanged(r *apply.Result) error {
	rows := make([][]string, len(r.Changed))
	for i, change := range r.Changed {
		rows[i] = []string{string(change.Kind), change.Path}
		if slices.Contains(r.Merged, change.Path) {
			rows[i][0] = "merged"
		}
	}
	return printTable(rows)
}
