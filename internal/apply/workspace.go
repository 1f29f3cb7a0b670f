package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/agent-runner/agent-runner/rpc"
)

// Workspace applies a persistent one's changes to dir, by default the folder that it was copied from, which
// is then the set's Source. If it is that folder, the workspace's next changes start from here.
func Workspace(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID, dir string) (_ *rpc.ChangeSet, applied []rpc.Change, _ error) {
	set, err := c.WorkspaceChanges(ctx, id)
	if err != nil {
		return nil, nil, err
	}
	if set.Incomplete != "" {
		return nil, nil, &rpc.Error{
			Code: rpc.CodeTooLarge, Message: "nothing was applied, as not all changes can be: " + set.Incomplete,
			Hint: "put that file back, or move large files and build output into $HOME",
		}
	}
	folder := cmp.Or(dir, set.Source)
	applied, err = Changes(folder, set.Files, func(w io.Writer, sha256 string) error { return c.ReadWorkspaceChange(ctx, w, id, sha256) })
	if conflict, ok := errors.AsType[*rpc.Error](err); ok && conflict.Code == rpc.CodeConflict {
		conflict.Hint = fmt.Sprintf("merge by hand: agent-runner workspace diff %s | git apply --3way; then: agent-runner workspace apply %[1]s --merged", id)
	}
	if err == nil && folder == set.Source {
		err = c.MarkWorkspaceApplied(context.WithoutCancel(ctx), rpc.MarkAppliedParams{ID: id, Snapshot: set.Snapshot})
	}
	set.Source = folder
	return &set.ChangeSet, applied, err
}
