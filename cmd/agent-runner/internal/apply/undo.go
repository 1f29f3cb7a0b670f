package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// UndoOptions say which apply to undo.
type UndoOptions struct {
	// Dir is the directory that was applied to, or lies inside it. If Dir is empty, Undo takes the latest apply that
	// was run from the current directory, or that wrote into it, above it, or beneath it in the same repository.
	Dir string
	// Job or Workspace, if set, must be the origin of the apply.
	Job       rpc.JobID
	Workspace rpc.WorkspaceID
	// Connect calls use with a client of a workspace's runner.
	Connect func(r Runner, use func(*rpc.Client) error) error
}

// ErrNothingToUndo reports that the latest apply has been undone, or that there was none.
var ErrNothingToUndo = errors.New("nothing to undo")

// An ElsewhereError refuses an undo in a directory that has had no apply.
type ElsewhereError struct {
	// Here is the current directory, and Latest is where the user's latest apply was.
	Here, Latest string
}

func (e *ElsewhereError) Error() string {
	return fmt.Sprintf("nothing was undone: there has been no apply in %s; your latest was in %s", e.Here, e.Latest)
}

func goneError(dir string) error {
	return &rpc.Error{Message: fmt.Sprintf("nothing was undone: %s no longer exists", dir), Hint: "if you have renamed or moved it, put it back there for the undo"}
}

// Undo reverses the latest apply to a directory, even a half-finished one, and spares the paths that have been edited
// since. It returns both a result and an error if it restored the files but not the workspace's baseline, or lacked the rights for some.
func Undo(ctx context.Context, o UndoOptions) (*Result, error) {
	dir, err := o.findDir()
	if err != nil {
		return nil, err
	}
	if isGone(dir) {
		return nil, goneError(dir)
	}
	s, err := openSession(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer s.close()
	j, state, err := s.history.latest()
	switch {
	case err != nil:
		return nil, err
	case j == nil:
		return nil, fmt.Errorf("%w in %s", ErrNothingToUndo, dir)
	case !o.accepts(j.Origin):
		return nil, &rpc.Error{Message: fmt.Sprintf("the latest apply in %s was that of %s", dir, j.Origin), Hint: "only the latest can be undone; to do so, name no job or workspace"}
	case state == undone && len(j.Baseline) == 0:
		return nil, fmt.Errorf("%w: the apply of %s in %s has been undone", ErrNothingToUndo, j.Origin, dir)
	}
	result := &Result{Dir: dir, Origin: j.Origin, Live: j.Result.Live, Resumed: state == undoing || state == undone}
	if state != undone {
		switch err := s.revert(ctx, j, state, result); {
		case errors.Is(err, errRefused):
			return result, err
		case err != nil:
			return nil, &UnfinishedError{Dir: dir, Origin: j.Origin, Undo: true, Cause: cmp.Or(ctx.Err(), err)}
		}
	}
	if len(j.Baseline) == 0 {
		return result, nil
	}
	err = o.Connect(j.Origin.Runner, func(c *rpc.Client) error { return s.rewind(ctx, c, j) })
	if err != nil {
		err = &rpc.Error{
			Message: fmt.Sprintf("the files are back, but the diff of %s does not show its work yet: %v", j.Origin, err),
			Hint:    "undo again once its runner can be reached; its next apply mends that too",
		}
	}
	return result, err
}

func (o *UndoOptions) accepts(origin Origin) bool {
	return o.Job == "" && o.Workspace == "" || o.Job == origin.Job && o.Workspace == origin.Workspace
}

func (o *UndoOptions) findDir() (string, error) {
	histories, err := historiesDir()
	if err != nil {
		return "", err
	}
	if o.Dir != "" && isGone(o.Dir) {
		return "", goneError(o.Dir)
	}
	start, err := realPath(o.Dir) // "" is the current directory.
	if err != nil {
		return "", err
	}
	all := slices.DeleteFunc(listHistories(histories), func(l historyEntry) bool { return l.used.IsZero() })
	if o.Dir != "" {
		for _, dir := range slices.Concat([]string{start}, slices.Collect(fstree.Parents(start)), []string{"/"}) {
			if slices.ContainsFunc(all, func(l historyEntry) bool { return l.path == historyPath(histories, dir) }) {
				return dir, nil
			}
		}
		return "", fmt.Errorf("%w in %s", ErrNothingToUndo, start)
	}
	isNamed, elsewhere := o.Job != "" || o.Workspace != "", ""
	repos := repositories{start, map[string]string{}}
	isPart := func(dir string) bool {
		return fstree.Beneath(dir, start) && repos.topAt(start) != "" && repos.topAt(dir) == repos.topAt(start)
	}
	for _, l := range all {
		j, state, err := (&history{path: l.path}).latest()
		switch {
		case err != nil:
			return "", err
		case j == nil, !o.accepts(j.Origin):
		case isNamed, j.RunIn == start, j.Dir == start, fstree.Beneath(start, j.Dir), isPart(j.Dir):
			return j.Dir, nil
		case elsewhere == "" && state != undone:
			elsewhere = j.Dir
		}
	}
	if elsewhere != "" && isGone(elsewhere) {
		return "", &rpc.Error{
			Message: (&ElsewhereError{start, elsewhere}).Error() + ", which no longer exists",
			Hint:    "if you have renamed or moved that directory, put it back there for the undo",
		}
	}
	if elsewhere != "" {
		return "", &ElsewhereError{start, elsewhere}
	}
	if isNamed {
		return "", &rpc.Error{Message: fmt.Sprintf("%s is not the latest to have been applied anywhere", Origin{Job: o.Job, Workspace: o.Workspace}), Hint: "only the latest apply to a directory can be undone"}
	}
	return "", ErrNothingToUndo
}

var errRefused = &rpc.Error{Message: "not all is back, as you lack the rights for some paths", Hint: "undo again once you have them"}

// revert reverses a journal's steps, and moves the journal to the state undone. After errRefused it is in the state applied, with the steps that are left, and blocks nothing.
func (s *session) revert(ctx context.Context, j *journal, state string, result *Result) error {
	if err := s.history.move(state, undoing); err != nil {
		return err
	}
	spared, refused, err := s.reverseAll(ctx, j, result)
	if err != nil {
		return err
	}
	steps := reversed(j.netSteps())
	result.Changed = listSteps(steps, spared)
	for _, step := range steps {
		if !spared[step.Path] {
			continue
		}
		text := "it has changed since"
		for _, path := range append(slices.Collect(fstree.Parents(step.Path)), step.Path) {
			text = cmp.Or(refused[path], text)
		}
		if step.To.isFile() && !step.inPlace() {
			text += "; what it held before the apply is in " + s.history.contents().path(step.To.SHA256)
		}
		result.Spared = append(result.Spared, Note{displayed(step.Path), text})
	}
	if len(refused) > 0 {
		j.Steps = slices.DeleteFunc(j.Steps, func(st step) bool { return !spared[st.Path] }) // What is back is the user's again.
		if err := save(s.history, applied, j); err != nil {
			return err
		}
		if err := s.history.drop(undoing); err != nil {
			return err
		}
		return errRefused
	}
	j.Baseline = except(slices.Concat(j.Baseline, j.Superseded), spared) // The baseline is at the After of one list or the other.
	// Forget any earlier apply, so that an undo that is repeated after a signal cannot go further back.
	if err := s.history.drop(applied); err != nil {
		return err
	}
	if err := save(s.history, undone, j); err != nil {
		return err
	}
	if err := s.history.drop(undoing); err != nil {
		return err
	}
	return s.history.prune()
}

// reverseAll reverses the steps of a journal and of each earlier one, and returns the paths that it spared.
// refused has the cause for those of a live job that the user lacks the rights for. Such a journal has no earlier one.
func (s *session) reverseAll(ctx context.Context, j *journal, result *Result) (spared map[string]bool, refused map[string]string, _ error) {
	spared = map[string]bool{}
	for part := j; part != nil; part = part.Earlier {
		if !part.TakenBack {
			back := s.reversalOf(part)
			var err error
			if part.Spared, err = back.run(ctx); err != nil {
				return nil, nil, err
			}
			refused, result.Narrowed = back.refused, append(result.Narrowed, notesOf(back.narrowed)...)
		}
		// Record the progress, or a second attempt would mistake the work of the earlier steps for the user's.
		if !part.TakenBack && part.Earlier != nil {
			part.TakenBack = true
			if err := save(s.history, undoing, j); err != nil {
				return nil, nil, err
			}
		}
		for _, step := range part.Steps {
			if step.changes() {
				delete(spared, step.Path)
			}
		}
		maps.Copy(spared, part.Spared)
	}
	return spared, refused, nil
}

// rewind takes the changes of an undone journal out of its workspace's baseline.
func (s *session) rewind(ctx context.Context, c *rpc.Client, j *journal) error {
	err := c.MarkWorkspaceApplied(ctx, rpc.MarkAppliedParams{ID: j.Origin.Workspace, Changes: inverse(j.Baseline), Undo: true})
	if err != nil && rpc.CodeOf(err) != rpc.CodeNotFound { // A deleted workspace has no baseline.
		return err
	}
	j.Baseline = nil
	return save(s.history, undone, j)
}
