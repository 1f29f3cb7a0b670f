package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/rpc"
)

func syncCommand(t *target) *cobra.Command {
	cmd := onWorkspace(t, "sync ID", "Take in what has changed in the directory of --from", func(c workspaceCall) error {
		w, err := c.WorkspaceInfo(c.ctx, c.id)
		if err != nil {
			return err
		}
		if w.From == "" {
			return hinted("make one with `workspace create --from`", "the workspace %s was not copied from a directory", c.id)
		}
		conflicts, err := takeIn(c.ctx, c.Client, &w.WorkspaceSummary)
		if err == nil && conflicts > 0 {
			return exitStatus(1)
		}
		return err
	})
	cmd.Long = "Merge into a workspace what has changed in the directory of --from. The exit status is 1 while there are conflicts."
	return cmd
}

// takeIn merges the changes of a workspace's directory, and says what has not simply been taken.
func takeIn(ctx context.Context, c *rpc.Client, w *rpc.WorkspaceSummary) (conflicts int, _ error) {
	r, err := apply.Sync(ctx, c, w.ID, w.From)
	if err != nil {
		return 0, err
	}
	for _, text := range r.Notes {
		note("%s", text)
	}
	for _, conflict := range r.Conflicts {
		note("conflict: %q: %s", conflict.Path, conflict.Message)
	}
	return len(r.Conflicts), nil
}

// followIfSet returns a workspace's settings, after it has taken in the directory's changes if those settings say so.
func followIfSet(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID) (*rpc.WorkspaceSummary, error) {
	w, err := c.WorkspaceSummary(ctx, id)
	if err != nil || !w.Follows() {
		return w, err
	}
	if _, err := takeIn(ctx, c, w); err != nil {
		note("the changes in %s could not be taken in, so the workspace may be out of date: %v", w.From, err)
	}
	return w, nil
}

// onFollowing is like onWorkspace, for a command that is to see the directory's latest changes.
func onFollowing(t *target, use, short string, act func(workspaceCall) error) *cobra.Command {
	return onWorkspace(t, use, short, func(c workspaceCall) error {
		_, _ = followIfSet(c.ctx, c.Client, c.id) // The command meets the same error, and knows best how to report it.
		return act(c)
	})
}
