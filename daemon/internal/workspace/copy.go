package workspace

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// CopyTo fills an empty workspace with this one's files, and syncs it.
func (w *Workspace) CopyTo(ctx context.Context, other *Workspace) error {
	out, in, err := wire.Pair()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { in.Close() })()
	sent := make(chan error, 1)
	go func() {
		defer out.Close()
		sent <- mirror.Send(wire.NewConn(out), w.Root, nil)
	}()
	err = mirror.Receive(wire.NewConn(in), other.Root, other.quota())
	in.Close()
	if err = errors.Join(err, <-sent); err != nil {
		return other.Explain(err, "the files do not fit")
	}
	return unix.Syncfs(other.Root.FD())
}

// Explain turns a lack of room into the quota's error.
func (w *Workspace) Explain(err error, what string) error {
	if left, ok := errors.AsType[*mirror.LeftOut](err); ok {
		return w.OverQuota(what + " (" + left.Error() + ")")
	}
	if errors.Is(err, mirror.ErrTooLarge) || w.Volume != "" && errors.Is(err, unix.ENOSPC) {
		return w.OverQuota(what)
	}
	return err
}
