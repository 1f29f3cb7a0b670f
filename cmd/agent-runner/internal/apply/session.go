package apply

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A session is the exclusive use of one directory by an apply or an undo.
type session struct {
	tree
	history *history
	dir     string
	// executed is the journal whose steps have all been executed. It stays unfinished on disk until conclude is called,
	// because a follow-up apply may still join it.
	executed *journal
}

// realPath returns dir's canonical path, under which its history is stored.
func realPath(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

func openSession(ctx context.Context, dir string) (*session, error) {
	if isGone(dir) {
		return nil, &rpc.Error{Code: rpc.CodeNotFound, Message: dir + " no longer exists", Hint: "if it has been renamed or moved, put it back there"}
	}
	dir, err := realPath(dir)
	if err != nil {
		return nil, err
	}
	root, err := fstree.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	h, err := openHistory(ctx, dir)
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return &session{tree: tree{root}, history: h, dir: dir}, nil
}

func (s *session) close() {
	s.history.close()
	s.Close()
}

// A batch is a set of changes that are to be applied together.
type batch struct {
	origin   Origin
	snapshot string
	changes  []rpc.FileChange // from listChanges, without those that are held back
	read     source
	keepBoth bool
	uncopied map[string]bool // see plan.uncopied
	// result holds the parts of the Result that are known before the apply.
	result Result
	// advance, if not nil, adds changes to a workspace's baseline: the state against which the workspace is compared.
	advance func([]rpc.FileChange) error
}

func digestOf(changes []rpc.FileChange) string {
	digest := sha256.New()
	_ = json.NewEncoder(digest).Encode(changes) // Plain data always encodes.
	return fmt.Sprintf("%x", digest.Sum(nil))
}

// interrupted returns the journal of origin's unfinished apply, or nil. Any other unfinished work is an error.
func (s *session) interrupted(origin Origin) (*journal, error) {
	j, state, err := s.history.latest()
	switch {
	case err != nil, state != applying && state != undoing:
		return nil, err
	case state == undoing, j.Origin.Job != origin.Job, j.Origin.Workspace != origin.Workspace:
		return nil, &UnfinishedError{Dir: s.dir, Origin: j.Origin, Undo: state == undoing}
	}
	j.Result.Resumed = true
	return j, nil
}

// apply plans a batch, writes its journal and executes it.
func (s *session) apply(ctx context.Context, b *batch) (*Result, error) {
	j, err := s.prepare(b)
	if _, isConflict := errors.AsType[*ConflictError](err); isConflict {
		return nil, err
	}
	if err != nil {
		return nil, errors.Join(nothingApplied(err), s.history.prune())
	}
	if len(j.Steps) > 0 {
		return s.finish(ctx, j, b.advance)
	}
	j.Result.Changed = listSteps(j.netSteps(), nil)
	return &j.Result, j.moveBaseline(b.advance, nil)
}

func nothingApplied(cause error) error { return fmt.Errorf("nothing was applied: %w", cause) }

// prepare returns a batch's journal. A journal that has steps is on disk by then, with all the contents that it needs.
func (s *session) prepare(b *batch) (*journal, error) {
	j := &journal{Dir: s.dir, Origin: b.origin, Digest: digestOf(b.changes), Snapshot: b.snapshot, Staging: fstree.StagingPrefix + rand.Text()[:8], Result: b.result}
	j.Result.Dir, j.Result.Origin = s.dir, b.origin
	j.RunIn, _ = realPath("") // RunIn stays empty if the current directory has been deleted.
	if b.advance != nil {
		j.Baseline = b.changes
	}
	p := &plan{tree: s.tree, read: b.read, uncopied: b.uncopied, previous: map[string]node{}}
	last, err := load[journal](s.history, applied)
	if err != nil {
		return nil, err
	}
	if s.executed != nil {
		last = s.executed
	}
	if last != nil && last.Digest == j.Digest { // Merging a file twice could repeat an edit.
		for _, step := range last.Steps {
			p.previous[step.Path] = step.To
		}
	}
	if j.Steps, err = p.make(b.changes); err != nil {
		return nil, err
	}
	if err := s.recordConflicts(b, p); err != nil {
		return nil, err
	}
	if len(p.conflicts) > 0 && !b.keepBoth {
		return nil, refusalOf(p.conflicts)
	}
	p.describe(j)
	if s.executed != nil {
		j.follow(s.executed)
	}
	if len(j.Steps) == 0 {
		return j, nil
	}
	if err := s.history.prune(); err != nil {
		return nil, err
	}
	if err := p.saveContents(s.history.contents(), j.Steps); err != nil {
		return nil, err
	}
	if err := save(s.history, applying, j); err != nil {
		return nil, err
	}
	s.executed = nil
	return j, nil
}

// describe adds the plan's merges and conflicts to the journal's result.
func (p *plan) describe(j *journal) {
	conflicting := map[string]bool{}
	for _, c := range p.conflicts {
		conflicting[c.change.ExactPath()] = true
		j.Result.Conflicts = append(j.Result.Conflicts, Note{c.change.Path, c.why + "; " + c.remedy})
	}
	for _, s := range j.Steps {
		if _, isMerged := p.merged[s.To.SHA256]; isMerged && !conflicting[s.Path] && s.From.isFile() && s.changes() {
			j.Result.Merged = append(j.Result.Merged, displayed(s.Path))
		}
	}
}

// finish executes a journal in the state applying, and then marks it as applied.
func (s *session) finish(ctx context.Context, j *journal, advance func([]rpc.FileChange) error) (*Result, error) {
	result, err := s.execute(ctx, j, advance)
	if err != nil {
		return nil, err
	}
	return result, s.conclude()
}

// execute runs a journal's steps. If a step fails, execute reverses the others.
func (s *session) execute(ctx context.Context, j *journal, advance func([]rpc.FileChange) error) (*Result, error) {
	unfinished := func(cause error) error { return &UnfinishedError{Dir: s.dir, Origin: j.Origin, Cause: cause} }
	forward := s.transitionOf(j, j.Steps)
	spared, err := forward.run(ctx)
	if err != nil {
		if ctx.Err() != nil {
			return nil, unfinished(context.Canceled)
		}
		back := s.reversalOf(j)
		if _, failed := back.run(ctx); failed != nil && !s.isAtStart(j) {
			return nil, unfinished(err)
		}
		if len(back.narrowed) > 0 {
			err = fmt.Errorf("%w; these are back with fewer rights: %s", err, summary(notesOf(back.narrowed)))
		}
		return nil, errors.Join(nothingApplied(err), s.abandon(j), s.history.prune())
	}
	if err := j.moveBaseline(advance, spared); err != nil {
		return nil, unfinished(err)
	}
	s.executed = j
	result := j.Result
	result.Changed, result.Narrowed = listSteps(j.netSteps(), spared), notesOf(forward.narrowed)
	for _, path := range slices.SortedFunc(maps.Keys(spared), fstree.Compare) {
		result.Spared = append(result.Spared, Note{displayed(path), "it changed here during the apply"})
	}
	return &result, nil
}

// abandon forgets a journal whose steps have been reversed. The earlier apply that it followed, if any, stays applied.
func (s *session) abandon(j *journal) error {
	if j.Earlier != nil {
		if err := save(s.history, applied, j.Earlier); err != nil {
			return err
		}
	}
	return s.history.drop(applying)
}

// conclude marks the session's executed journal, if there is one, as applied.
func (s *session) conclude() error {
	j := s.executed
	if j == nil {
		return nil
	}
	s.executed = nil
	if err := s.history.move(applying, applied); err != nil {
		return &UnfinishedError{Dir: s.dir, Origin: j.Origin, Cause: err}
	}
	s.history.expireOthers()
	return s.history.prune()
}

func (s *session) transitionOf(j *journal, steps []step) *transition {
	return &transition{tree: s.tree, steps: steps, staging: j.Staging, contents: s.history.contents()}
}

func (s *session) reversalOf(j *journal) *transition {
	t := s.transitionOf(j, reversed(j.Steps))
	t.sparesRefused, t.mustComplete = j.Result.Live, !j.Result.Live
	return t
}

// isAtStart reports whether no trace of the journal is in the tree.
func (s *session) isAtStart(j *journal) bool {
	return !slices.ContainsFunc(j.Steps, func(st step) bool {
		now, err := s.lookup(st.Path)
		_, errStaging := s.Stat(fstree.Join(st.Mount, j.Staging))
		return err != nil || !now.is(st.From) || !fstree.Gone(errStaging)
	})
}

// except returns the changes without those to the given paths, or whose fstree.SideSuffix copy is one of the paths.
func except(changes []rpc.FileChange, paths map[string]bool) []rpc.FileChange {
	return slices.DeleteFunc(slices.Clone(changes), func(c rpc.FileChange) bool {
		return paths[c.ExactPath()] || paths[withSuffix(c.ExactPath(), fstree.SideSuffix)]
	})
}

// listSteps names the files that the steps have changed, and those directories that no file in the list accounts for.
func listSteps(steps []step, spared map[string]bool) (list []rpc.Change) {
	for i, s := range steps {
		change := rpc.Change{Path: displayed(s.Path), Kind: rpc.Modified}
		from, to := s.From, s.To
		if from.isDir() != to.isDir() && from.exists() && to.exists() { // List only the file's half of the exchange.
			if from.isDir() {
				from = node{}
			} else {
				to = node{}
			}
		}
		switch {
		case !from.exists():
			change.Kind = rpc.Added
		case !to.exists():
			change.Kind = rpc.Deleted
		}
		if from.isDir() || to.isDir() {
			change.Path += "/"
			if change.Kind != rpc.Modified && i+1 < len(steps) && fstree.Beneath(steps[i+1].Path, s.Path) {
				continue
			}
		}
		if s.changes() && !spared[s.Path] {
			list = append(list, change)
		}
	}
	return list
}

func notesOf(textByPath map[string]string) (notes []Note) {
	for _, path := range slices.SortedFunc(maps.Keys(textByPath), fstree.Compare) {
		notes = append(notes, Note{displayed(path), textByPath[path]})
	}
	return notes
}

func displayed(path string) string { return strings.ToValidUTF8(path, "\uFFFD") }
