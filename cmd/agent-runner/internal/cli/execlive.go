package cli

import (
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/inplace"
	"github.com/agent-runner/agent-runner/rpc"
)

// watchLive looks at a directory that a job is about to work in. The function that it returns must be called once the job has ended, however that was.
func watchLive(ctx context.Context, c *connection, r *rpc.RunJobRequest) (finish func(), _ error) {
	watch, err := inplace.NewWatch(r.Workspace.Path)
	if err != nil {
		return nil, err
	}
	before, err := apply.TakeInventory(r.Workspace.Path)
	if err != nil {
		return nil, err
	}
	return func() {
		notes, err := watch.SetAside()
		for _, text := range notes {
			note("%s", text)
		}
		if err != nil {
			report(err)
		}
		offerUndo(context.WithoutCancel(ctx), c, r.JobID, before)
	}, nil
}

// offerUndo makes what a job has done in a directory itself the latest apply there.
func offerUndo(ctx context.Context, c *connection, id rpc.JobID, before apply.Inventory) {
	if result, err := c.Get(ctx, id); err != nil || len(result.Changes) == 0 && !result.ChangesTruncated {
		return
	}
	switch incomplete, err := apply.Adopt(ctx, c.Client, id, c.location(), before); {
	case errors.Is(err, apply.ErrNothingToUndo):
	case err != nil:
		note("`agent-runner apply --undo` cannot take back what job %s has changed: %v", id, err)
	case incomplete != "":
		note("`agent-runner apply --undo` can take back only a part of what job %s has changed: %s", id, incomplete)
	case stderrIsTerminal():
		note("files have changed: see `agent-runner diff %s`, or take all that back, with anyone's edits of that time, by `agent-runner apply --undo`", id)
	}
}
