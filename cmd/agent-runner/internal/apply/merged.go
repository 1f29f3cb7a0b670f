package apply

import (
	"context"
	"fmt"
	"strings"

	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/rpc"
)

// reportedName is the history's file of the conflicts that have been reported to the user.
const reportedName = "reported"

// A report holds a conflicting path's node at the first report, and the lines that conflicted at the latest report.
type report struct {
	Found node
	Lines []diff3.Span
}

type conflictKey struct {
	Workspace    rpc.WorkspaceID
	Path, SHA256 string // of the sandbox's version
}

func keyOf(origin Origin, c *rpc.FileChange) conflictKey {
	return conflictKey{origin.Workspace, c.ExactPath(), nodeOf(c.After).SHA256}
}

// recordConflicts stores a workspace's conflicts for AcceptMerged. A file that receives conflict markers counts as
// edited only if it changes after that.
func (s *session) recordConflicts(b *batch, p *plan) error {
	if b.origin.Workspace == "" || len(p.conflicts) == 0 {
		return nil
	}
	if err := s.recordUncopied(b.origin.Workspace, p.conflicts); err != nil {
		return err
	}
	earlier, err := loadMap[conflictKey, report](s.history, reportedName)
	if err != nil {
		return err
	}
	now := map[conflictKey]report{}
	for _, c := range p.conflicts {
		key, found := keyOf(b.origin, c.change), c.found
		if first, isKnown := earlier[key]; isKnown {
			found = first.Found
		}
		if step := p.steps[key.Path]; step != nil && b.keepBoth {
			found = step.To
		}
		now[key] = report{found, c.lines}
	}
	return save(s.history, reportedName, &now)
}

// A verdict says why a change is missing from the directory, or where the user's side has overruled it. The zero value
// means that the directory has the change.
type verdict struct{ missing, overruled string }

// review returns a verdict, by path, on the changes that the user claims to have merged.
func (s *session) review(origin Origin, changes []rpc.FileChange, read source) (map[string]verdict, error) {
	told, err := loadMap[conflictKey, report](s.history, reportedName)
	if err != nil {
		return nil, err
	}
	p := &plan{tree: s.tree, read: read}
	steps, err := p.make(changes)
	if err != nil {
		return nil, err
	}
	verdicts := map[string]verdict{}
	for _, step := range steps {
		if step.changes() {
			verdicts[step.Path] = verdict{missing: "never applied"}
		}
	}
	for _, c := range p.conflicts {
		v := verdict{missing: "in conflict, and not edited since an apply reported that"}
		then, wasReported := told[keyOf(origin, c.change)]
		// Restoring the old content only drops the user's side, and merges nothing.
		if wasReported && !c.found.sameContent(then.Found) && !c.found.sameContent(nodeOf(c.change.Before)) {
			if v, err = p.reviewEdited(c, then.Lines); err != nil {
				return nil, err
			}
		}
		verdicts[c.change.ExactPath()] = v
	}
	return verdicts, nil
}

// reviewEdited judges a conflict whose file the user has edited since the spans in known were reported.
func (p *plan) reviewEdited(c conflict, known []diff3.Span) (verdict, error) {
	if len(known) == 0 || !c.found.isFile() {
		return verdict{overruled: "the sandbox's change is dropped"}, nil
	}
	texts, allText, err := readTexts(version{p.read, nodeOf(c.change.Before)}, version{p.at(c.change.ExactPath()), c.found}, version{p.read, nodeOf(c.change.After)})
	if err != nil || !allText {
		return verdict{overruled: "the sandbox's change is dropped"}, err
	}
	switch lacking, overruled := diff3.Review(texts[0], texts[1], texts[2], known); {
	case len(lacking) > 0:
		return verdict{missing: "it lacks an edit that is in no conflict, at " + lineList(lacking)}, nil
	case changedMode(c.found.Mode, c.change) != c.found.Mode:
		return verdict{missing: "it lacks the change of mode"}, nil
	case len(overruled) > 0:
		return verdict{overruled: "the sandbox's edit is dropped at " + lineList(overruled)}, nil
	}
	return verdict{}, nil
}

func lineList(numbers []int) string {
	var list []string
	for _, n := range numbers {
		list = append(list, fmt.Sprint("line ", n))
	}
	return strings.Join(list, ", ")
}

// A MissingError names work that was said to be merged, and is not in the directory.
type MissingError struct{ error }

// AcceptMerged removes from a workspace's diff each change that the directory already has. That includes a reported
// conflict, if the user has since edited the file and it has all the edits that did not conflict. AcceptMerged writes
// nothing into the directory. Its notes name the conflicts that the user's side won, and its error names the changes
// that remain in the diff.
func AcceptMerged(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, o Options) (overruled []Note, _ error) {
	w, err := findWorkspace(ctx, c, id, o)
	if err != nil {
		return nil, err
	}
	s, err := openSession(ctx, w.dir)
	if err != nil {
		return nil, err
	}
	defer s.close()
	if _, err := s.interrupted(Origin{}); err != nil {
		return nil, err
	}
	if err := w.catchUp(ctx, true); err != nil {
		return nil, err
	}
	set, _, err := w.compare(ctx)
	if err != nil {
		return nil, err
	}
	changes, _, err := s.readSet(&set.ChangeSet, true)
	if err != nil {
		return nil, err
	}
	verdicts, err := s.review(w.origin, changes, w.read)
	if err != nil {
		return nil, err
	}
	var arrived []rpc.FileChange
	var notes []Note
	for _, c := range changes {
		v := verdicts[c.ExactPath()]
		if v.missing != "" {
			notes = append(notes, Note{c.Path, v.missing})
			continue
		}
		arrived = append(arrived, c)
		if v.overruled != "" {
			overruled = append(overruled, Note{c.Path, v.overruled})
		}
	}
	if len(arrived) > 0 {
		if err := w.advance(arrived); err != nil {
			return nil, err
		}
	}
	if len(notes) > 0 {
		return overruled, &MissingError{fmt.Errorf("not in the directory, and so still in the diff: %s", summary(notes))}
	}
	return overruled, incomplete(set)
}

// uncopiedName is the history's file of the paths that a workspace wrote although it never got the user's file there.
// Once such a conflict is resolved, the workspace's baseline no longer tells these paths from ones that both sides
// share.
const uncopiedName = "uncopied"

type uncopiedFile struct {
	Workspace rpc.WorkspaceID
	Path      string
}

// uncopiedPaths returns the paths in set that the uncopiedName file lists. It ignores entries that an earlier workspace
// with the same id may have left.
func (s *session) uncopiedPaths(id rpc.WorkspaceID, set *rpc.WorkspaceChanges) (map[string]bool, error) {
	files, err := loadMap[uncopiedFile, bool](s.history, uncopiedName)
	paths := map[string]bool{}
	for _, c := range set.Applied {
		paths[c.ExactPath()] = c.Before == nil && files[uncopiedFile{id, c.ExactPath()}]
	}
	return paths, err
}

func (s *session) recordUncopied(id rpc.WorkspaceID, conflicts []conflict) error {
	files, err := loadMap[uncopiedFile, bool](s.history, uncopiedName)
	if err != nil {
		return err
	}
	known := len(files)
	for _, c := range conflicts {
		if c.why == notCopied {
			files[uncopiedFile{id, c.change.ExactPath()}] = true
		}
	}
	if len(files) == known {
		return nil
	}
	return save(s.history, uncopiedName, &files)
}
