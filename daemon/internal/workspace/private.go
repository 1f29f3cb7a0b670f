package workspace

import (
	"context"
	"errors"
	"io/fs"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/rpc"
)

// A private workspace holds the files of a live sandbox that names no workspace. It lies in that
// sandbox's directory, whose lock stands for its own. No method of the Service can reach it.

// MakePrivate makes an empty private workspace.
func (m *Manager) MakePrivate(ctx context.Context, dir store.SandboxDir, quotaMB int64) error {
	r := Record{CreatedAt: store.Now(), Settings: rpc.WorkspaceSettings{QuotaMB: &quotaMB}}
	return m.makeFiles(ctx, &Workspace{Record: r, dir: dir.Workspace()})
}

// OpenPrivate opens the private workspace of a sandbox that is about to start, and empties its /tmp.
func (m *Manager) OpenPrivate(ctx context.Context, dir store.SandboxDir) (*Workspace, error) {
	r, err := readRecord(dir.Workspace())
	if err != nil {
		return nil, err
	}
	w := &Workspace{ID: rpc.WorkspaceID(dir.ID()), Record: *r, dir: dir.Workspace(), helper: m.Helper, private: true}
	if err = w.openFiles(ctx); err == nil {
		err = w.emptyTmp()
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Workspace) emptyTmp() error {
	if err := w.Root.Remove(jail.TmpDir, nil); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	tmp, err := openPart(w.Root, jail.TmpDir)
	if err != nil {
		return err
	}
	return tmp.Close()
}

// DiscardPrivate removes a sandbox's directory, after the volume of its private workspace if it has one.
func (m *Manager) DiscardPrivate(ctx context.Context, dir store.SandboxDir) error {
	return m.discard(ctx, dir.Workspace())
}

// name is what a message calls the workspace.
func (w *Workspace) name() string {
	if w.private {
		return "the sandbox " + string(w.ID)
	}
	return "the workspace " + string(w.ID)
}
