package apply

import (
	"cmp"
	"context"
	"io"

	"github.com/agent-runner/agent-runner/rpc"
)

// Workspace applies a persistent one's changes to dir, by default the folder that it was copied from.
// If it is that folder, the workspace's next changes start from here.
func Workspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, dir string) (folder string, applied []rpc.Change, _ error) {
	set, err := c.WorkspaceChanges(ctx, id)
	if err != nil {
		return "", nil, err
	}
	if set.Incomplete != "" {
		return "", nil, &rpc.Error{
			Code: rpc.CodeTooLarge, Message: "nothing was applied, as not all changes can be: " + set.Incomplete,
			Hint: "move large files and build output into $HOME, or delete them",
		}
	}
	folder = cmp.Or(dir, set.Source)
	applied, err = Changes(folder, set.Files, func(w io.Writer, sha256 string) error { return c.ReadWorkspaceChange(ctx, w, id, sha256) })
	if err == nil && folder == set.Source {
		err = c.MarkApplied(context.WithoutCancel(ctx), rpc.MarkAppliedParams{ID: id, Snapshot: set.Snapshot})
	}
	return folder, applied, err
}
