package apply

import (
	"context"
	"slices"

	"github.com/agent-runner/agent-runner/rpc"
)

// Sync takes the changes of dir, the directory that a workspace was copied from, into that workspace.
// It waits for any apply there, and passes over one that is unfinished, whose files are not the user's work.
func Sync(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, dir string) (*rpc.SyncResult, error) {
	s, err := openSession(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer s.close()
	j, state, err := s.history.latest()
	if err != nil {
		return nil, err
	}
	if state == applying || state == undoing {
		return nil, &UnfinishedError{Dir: s.dir, Origin: j.Origin, Undo: state == undoing, Cause: context.Canceled}
	}
	w := &workspace{client: c, origin: Origin{Workspace: id}}
	if err := w.finishRewind(ctx, s); err != nil {
		return nil, err
	}
	return c.SyncWorkspace(ctx, rpc.SyncParams{ID: id})
}

// catchUp takes in the user's changes, if the workspace follows the directory that is to be written.
func (w *workspace) catchUp(ctx context.Context, resolved bool) error {
	if !w.follows || !w.isSource {
		return nil
	}
	_, err := w.client.SyncWorkspace(ctx, rpc.SyncParams{ID: w.origin.Workspace, Resolved: resolved})
	if code := rpc.CodeOf(err); err == nil || code == "" {
		return err
	}
	return nil // The apply then merges by itself, as for any workspace. The runner stops it if a part has been taken in.
}

// openConflicts returns notes on the conflicts that the workspace has from taking in the user's changes.
func openConflicts(set *rpc.WorkspaceChanges) (notes []Note) {
	for _, c := range set.Conflicts {
		notes = append(notes, Note{c.Path, c.Message})
	}
	return notes
}

// Pending describes the work that a workspace has and its directory lacks.
type Pending struct {
	Files int `json:"files"`
	// Commits says that it has commits of its own too.
	Commits bool `json:"commits"`
}

// PendingIn returns what an apply of a workspace would bring.
func PendingIn(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID) (p Pending, _ error) {
	err := compared(ctx, c, id, func(set *rpc.WorkspaceChanges, _ rpc.CompareParams) error {
		p = Pending{len(set.Files) + len(set.Moved) + len(set.Lacking), slices.ContainsFunc(set.Repositories, func(r rpc.Repository) bool { return r.HasCommits })}
		return nil
	})
	return p, err
}
