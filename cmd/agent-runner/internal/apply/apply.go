// Package apply writes the changes of a job or a workspace into a host directory, and undoes them.
//
// The package runs in the caller's process, with the caller's rights. The list of changes comes from an untrusted job,
// so it is checked again here, and no symlink is followed. A plan turns the changes into steps. A journal records the
// steps, with the file contents that they need. A transition executes the steps, forwards or backwards, and can resume
// wherever an earlier transition was killed.
package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/kballard/go-shellquote"

	"github.com/agent-runner/agent-runner/rpc"
)

// Options say where and how to apply.
type Options struct {
	// Dir is the directory to write into. The default is the directory that was copied.
	Dir string
	// Runner identifies the runner behind the client, so that a later undo can connect to it.
	Runner Runner
	// Force applies held-back changes, and those of a job that was cut short. Only a person may set it.
	Force bool
	// KeepBoth writes both sides of each conflict, where the apply would otherwise be refused.
	KeepBoth bool
}

// A Runner holds the absolute path of a daemon's socket, or of an embedded runner's store.
type Runner struct{ Socket, StoreDir string }

// An Origin is the job or the workspace whose changes are applied.
type Origin struct {
	Runner    Runner
	Job       rpc.JobID
	Workspace rpc.WorkspaceID
}

func (o Origin) String() string {
	if o.Job != "" {
		return "job " + string(o.Job)
	}
	return "workspace " + string(o.Workspace)
}

// Command returns the shell command that applies the origin's changes, with the arguments more appended.
func (o Origin) Command(program string, more ...string) string {
	words := []string{program, "apply", string(o.Job)}
	if o.Job == "" {
		words = []string{program, "workspace", "apply", string(o.Workspace)}
	}
	if o.Runner.StoreDir != "" {
		words = append(words, "--store-dir", o.Runner.StoreDir)
	} else if o.Runner.Socket != "" {
		words = append(words, "--socket", o.Runner.Socket)
	}
	return shellquote.Join(append(words, more...)...)
}

// A Result says what an apply or an undo has done.
type Result struct {
	Dir    string
	Origin Origin
	// Resumed is set if the call finished an interrupted apply or undo.
	Resumed bool
	// Live is set if a job has made the changes in the directory itself. They include anyone's edits of that time.
	Live    bool
	Changed []rpc.Change
	// Merged lists the changed files that also contain the user's edits.
	Merged []string
	// Conflicts say, for each conflict, how both sides were kept.
	Conflicts []Note
	// Held says why each held-back change needs Options.Force.
	Held []Note
	// Spared lists the paths that were left alone, because someone else had changed them meanwhile.
	Spared []Note
	// Narrowed lists the paths that could not keep their group, and so are open to fewer users.
	Narrowed []Note
	// Commits names, for the path of a repository, each reference that now has a workspace's commits.
	// Unreturned says why a repository's commits stay in the workspace alone.
	Commits, Unreturned []Note
	// LeftOut and LeftOutPaths are as in an rpc.ChangeSet.
	LeftOut      int
	LeftOutPaths []string
}

// A Note is a remark on a path.
type Note struct{ Path, Text string }

// An UnfinishedError reports an apply or an undo that has stopped half-way.
type UnfinishedError struct {
	Dir    string
	Origin Origin
	Undo   bool
	// Cause is nil if the work stopped in an earlier process, and now blocks another apply.
	Cause error
}

func (e *UnfinishedError) Error() string {
	what := fmt.Sprintf("the apply of %s in %s is unfinished", e.Origin, e.Dir)
	if e.Undo {
		what = "the undo of " + what
	}
	if e.Cause == nil {
		return "nothing was applied: " + what
	}
	if errors.Is(e.Cause, context.Canceled) {
		return what
	}
	return what + ": " + e.Cause.Error()
}

// Remedy names the commands that finish or undo the unfinished work.
func (e *UnfinishedError) Remedy(program string) string {
	undo := shellquote.Join(program, "apply", "--undo", "-C", e.Dir)
	if e.Undo {
		return "finish it with: " + undo
	}
	return "finish it with `" + e.Origin.Command(program, "-C", e.Dir) + "`, or take it back with `" + undo + "`"
}

// IncompleteHint is the remedy for a job whose changes were too large to keep.
const IncompleteHint = "collect large files with policy.artifact_globs or --artifact, and have the job write others to /tmp"

// IncompleteWorkspaceHint is the remedy for a workspace whose changes were too large to keep.
const IncompleteWorkspaceHint = "have git ignore build output, or move it into $HOME"

// A CutShortError refuses the changes of a job that was stopped before it finished. Options.Force overrides it.
type CutShortError struct{ error }

// cutShort says how a job was ended from outside, or returns "".
func cutShort(r *rpc.RunJobResult) string {
	switch r.Status {
	case rpc.StatusCompleted:
	case rpc.StatusTimedOut:
		return "timed out"
	case rpc.StatusCancelled, rpc.StatusInterrupted:
		return "was " + string(r.Status)
	default:
		return "ended as " + string(r.Status)
	}
	for _, limit := range r.LimitsHit {
		if limit != rpc.LimitProcesses || r.ExitCode == nil || *r.ExitCode != 0 { // A command can recover from a refused fork.
			return fmt.Sprintf("met its %s limit", limit)
		}
	}
	if r.Signal != nil {
		return "was killed by " + *r.Signal
	}
	if r.KilledProcesses > 0 {
		return fmt.Sprintf("left processes running, which were killed (%d)", r.KilledProcesses)
	}
	return ""
}

// Job applies a job's changes, or finishes an interrupted apply of them.
func Job(ctx context.Context, c *rpc.Client, id rpc.JobID, o Options) (*Result, error) {
	set, err := c.Changes(ctx, id)
	switch {
	case err != nil:
		return nil, err
	case set.Incomplete != "":
		return nil, &rpc.Error{Message: "nothing was applied, as not all changes were kept: " + set.Incomplete, Hint: IncompleteHint + "; `agent-runner diff` prints what was kept"}
	case o.Dir == "" && set.Source == "":
		return nil, &rpc.Error{Message: fmt.Sprintf("job %s was not copied from a directory", id), Hint: "name one with --dir"}
	}
	outcome, err := c.Get(ctx, id)
	if err != nil {
		return nil, err
	}
	read := func(w io.Writer, sha256 string) error { return c.ReadChange(ctx, w, id, sha256) }
	return applyJob(ctx, id, set, cutShort(outcome), read, o)
}

func applyJob(ctx context.Context, id rpc.JobID, set *rpc.ChangeSet, cutShort string, read source, o Options) (*Result, error) {
	s, err := openSession(ctx, cmp.Or(o.Dir, set.Source))
	if err != nil {
		return nil, err
	}
	defer s.close()
	origin := Origin{Runner: o.Runner, Job: id}
	j, err := s.interrupted(origin)
	if err != nil {
		return nil, err
	}
	changes, holds, err := s.readSet(set, o.Force)
	if err != nil {
		return nil, err
	}
	b := &batch{origin: origin, snapshot: digestOf(changes), read: read, keepBoth: o.KeepBoth, result: Result{LeftOut: set.LeftOut, LeftOutPaths: set.LeftOutPaths}}
	b.changes, b.result.Held = holds.partition(changes)
	switch {
	case j != nil && j.Snapshot != b.snapshot: // The journal is of a job with the same id in another store.
		return nil, &UnfinishedError{Dir: s.dir, Origin: j.Origin}
	case j != nil:
		return s.finish(ctx, j, nil)
	case cutShort != "" && !o.Force && len(changes) > 0:
		why := fmt.Sprintf("job %s %s, so its files may be half written", id, cutShort)
		if len(b.result.Held) > 0 { // Options.Force would apply these deletions as well.
			why += "; it also deletes " + summary(b.result.Held)
		}
		return nil, &CutShortError{nothingApplied(errors.New(why))}
	}
	return s.apply(ctx, b)
}
