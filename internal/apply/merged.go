package apply

import (
	"context"

	"github.com/agent-runner/agent-runner/rpc"
)

// reportedName is the file in which a history has the conflicts that the user has been told of.
const reportedName = "conflicts"

// reported maps each such conflict to what its path held when it was first reported.
type reported map[conflictKey]node

type conflictKey struct {
	Workspace    rpc.WorkspaceID
	Path, SHA256 string // of the sandbox's version
}

func keyOf(origin Origin, c *rpc.FileChange) conflictKey {
	return conflictKey{origin.Workspace, c.ExactPath(), nodeOf(c.After).SHA256}
}

func (s *session) reported() (reported, error) {
	r, err := load[reported](s.history, reportedName)
	if r == nil {
		return reported{}, err
	}
	return *r, nil
}

// refuse returns the error for conflicts, and remembers those of a workspace for AcceptMerged.
func (s *session) refuse(origin Origin, conflicts []conflict) error {
	earlier, err := s.reported()
	if err != nil {
		return err
	}
	refusal, now := &ConflictError{}, reported{}
	for _, c := range conflicts {
		refusal.Conflicts = append(refusal.Conflicts, Note{c.change.Path, c.why})
		key := keyOf(origin, c.change)
		first, found := earlier[key]
		if !found {
			first = c.found
		}
		now[key] = first
	}
	if origin.Workspace != "" {
		if err := save(s.history, reportedName, &now); err != nil {
			return err
		}
	}
	return refusal
}

// missing says, for each change that has not arrived, how that shows.
func (s *session) missing(origin Origin, changes []rpc.FileChange, read source) (map[string]string, error) {
	told, err := s.reported()
	if err != nil {
		return nil, err
	}
	p := &plan{tree: s.tree, read: read}
	steps, err := p.make(changes)
	if err != nil {
		return nil, err
	}
	missing := map[string]string{}
	for _, step := range steps {
		if step.changes() {
			missing[step.Path] = "never applied"
		}
	}
	for _, c := range p.conflicts {
		missing[c.change.ExactPath()] = "in conflict, and not edited since an apply reported that"
	}
	for _, c := range changes {
		then, wasReported := told[keyOf(origin, &c)]
		if !wasReported {
			continue
		}
		now, err := s.look(c.ExactPath())
		if err != nil {
			return nil, err
		}
		if !now.sameContent(then) && !now.sameContent(nodeOf(c.Before)) { // which only drops the user's side
			delete(missing, c.ExactPath())
		}
	}
	return missing, nil
}

// A MissingError names work that was said to be merged, and is not in the directory.
type MissingError struct{ Missing []Note }

func (e *MissingError) Error() string {
	return "not in the directory, and so still in the diff: " + summary(e.Missing)
}

// AcceptMerged takes out of a workspace's diff each change that the directory has, or whose file the user
// has edited since an apply reported its conflict. It writes nothing, and its error names the other changes.
func AcceptMerged(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, o Options) error {
	w, err := findWorkspace(ctx, c, id, o)
	if err != nil {
		return err
	}
	s, err := openSession(ctx, w.dir)
	if err != nil {
		return err
	}
	defer s.close()
	if _, err := s.interrupted(Origin{}); err != nil {
		return err
	}
	set, _, err := w.compare(ctx)
	if err != nil {
		return err
	}
	changes, _, err := s.readSet(&set.ChangeSet, true)
	if err != nil {
		return err
	}
	missing, err := s.missing(w.origin, changes, w.source(ctx))
	if err != nil {
		return err
	}
	var arrived []rpc.FileChange
	var notes []Note
	for _, c := range changes {
		if why := missing[c.ExactPath()]; why != "" {
			notes = append(notes, Note{c.Path, why})
		} else {
			arrived = append(arrived, c)
		}
	}
	if len(arrived) > 0 {
		if err := w.advance(ctx)(arrived); err != nil {
			return err
		}
	}
	if len(notes) > 0 {
		return &MissingError{notes}
	}
	return incomplete(set)
}
