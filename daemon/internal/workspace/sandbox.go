package workspace

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// CopyTimeout bounds one exchange of files with a live sandbox.
const CopyTimeout = 5 * time.Minute

// ErrCannotMount reports that a sandbox must work on a Copy of its workspace.
var ErrCannotMount = errors.New("the sandbox cannot mount the workspace")

// Mount opens a sandbox that has the workspace's own files.
func (w *Workspace) Mount(ctx context.Context, sandboxes *sandbox.Manager, spec helperproto.Spec) (*sandbox.Sandbox, error) {
	if spec.Kind == helperproto.MicroVM || spec.HasUsers() || w.Volume == "" && sandboxes.HasHelper() {
		return nil, ErrCannotMount
	}
	spec.Volume, spec.Private = w.Volume, w.private && spec.Drive == ""
	if w.Volume == "" {
		spec.Dir = w.Dir()
	}
	s, err := sandboxes.Open(ctx, spec)
	if mustCopyInstead(err) {
		return nil, ErrCannotMount
	}
	return s, err
}

// MustReopen reports whether an error of Mount comes from a helper that has replaced the one which opened the workspace.
func MustReopen(err error) bool {
	problem, ok := errors.AsType[*helperproto.Problem](err)
	return ok && problem.Reopen
}

// A Copy keeps a workspace and a sandbox that cannot mount it alike. Its calls must not overlap.
type Copy struct {
	workspace *Workspace
	sandbox   *sandbox.Sandbox
	top, home *fstree.Replica // top is nil after OnlyHome, and home for a sandbox with users
}

// NewCopy returns the Copy for a sandbox that has no files yet. The users of an image have homes of their own.
func (w *Workspace) NewCopy(s *sandbox.Sandbox, hasUsers bool) *Copy {
	c := &Copy{workspace: w, sandbox: s, top: fstree.NewReplica(w.Top)}
	if !hasUsers {
		c.home = fstree.NewReplica(w.Home)
	}
	return c
}

// Adopt has a new Copy go on from where another has left its sandbox.
func (c *Copy) Adopt(ctx context.Context) error {
	for part, replica := range map[guestproto.Part]*fstree.Replica{guestproto.PartWorkspace: c.top, guestproto.PartHome: c.home} {
		if replica == nil {
			continue
		}
		if err := c.sandbox.AdoptPart(ctx, part, replica); err != nil {
			return err
		}
	}
	return nil
}

// OnlyHome ends the exchange of all but $HOME, for a sandbox whose copy of the rest has become read-only.
func (c *Copy) OnlyHome() { c.top = nil }

// In sends the sandbox what has changed in the workspace, which at first is all of it.
func (c *Copy) In(ctx context.Context) (err error) {
	if c.top != nil {
		err = c.sandbox.CopyInPart(ctx, guestproto.PartWorkspace, c.top)
	}
	if _, isFull := errors.AsType[*fstree.LeftOut](err); c.home == nil || err != nil && !isFull {
		return err
	}
	return cmp.Or(c.sandbox.CopyInPart(ctx, guestproto.PartHome, c.home), err)
}

// Out brings what has changed in the sandbox into the workspace, as far as the quota has room.
func (c *Copy) Out(ctx context.Context) error {
	w := c.workspace
	copyPart := func(part guestproto.Part, into *fstree.Replica) (roomBefore int64, _ error) {
		usage, err := w.Usage()
		if err != nil || into == nil {
			return 0, err
		}
		return usage.Room, c.sandbox.CopyOutPart(ctx, part, into, max(usage.Room, 0))
	}
	fatal := func(err error) bool {
		_, partial := errors.AsType[*fstree.LeftOut](err)
		return err != nil && !partial && !fstree.Gone(err)
	}
	_, errTop := copyPart(guestproto.PartWorkspace, c.top)
	if fatal(errTop) {
		return errTop
	}
	room, errHome := copyPart(guestproto.PartHome, c.home)
	if fatal(errHome) {
		return errHome
	}
	if errTop != nil { // The job may have moved files out of its $HOME, which has now given up their room.
		if usage, _ := w.Usage(); usage.Room > room {
			_, errTop = copyPart(guestproto.PartWorkspace, c.top)
		}
	}
	return cmp.Or(errTop, errHome)
}
