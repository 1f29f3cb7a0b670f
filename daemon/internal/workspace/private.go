package workspace

import (
	"cmp"
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/rpc"
)

// A private workspace holds the files of a live sandbox that names no workspace. It lies in that
// sandbox's directory, whose lock stands for its own. No method of the Service can reach it.

// MakePrivate makes an empty private workspace.
func (m *Manager) MakePrivate(ctx context.Context, dir store.SandboxDir, quotaMB int64) error {
	r := Record{CreatedAt: store.Now(), Settings: rpc.WorkspaceSettings{QuotaMB: &quotaMB}}
	return m.makeFiles(ctx, &Workspace{Record: r, dir: dir.Workspace()}, "")
}

// OpenPrivate opens the private workspace of a sandbox.
func (m *Manager) OpenPrivate(ctx context.Context, dir store.SandboxDir) (*Workspace, error) {
	r, err := readRecord(dir.Workspace())
	if err != nil {
		return nil, err
	}
	w := &Workspace{ID: rpc.WorkspaceID(dir.ID()), Record: *r, dir: dir.Workspace(), helper: m.Helper, private: true}
	var tmp *fstree.Root
	if err = w.openFiles(ctx); err == nil {
		tmp, err = openPart(w.Root, jail.TmpDir)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, tmp.Close()
}

// CopyPrivate makes a private workspace with the files of another sandbox's, or of a checkpoint's. Nothing may be changing those.
func (m *Manager) CopyPrivate(ctx context.Context, from, into store.SandboxDir) error {
	r, err := readRecord(from.Workspace())
	if err != nil {
		return err
	}
	return m.copyAsPrivate(ctx, &Workspace{ID: rpc.WorkspaceID(from.ID()), Record: *r, dir: from.Workspace(), helper: m.Helper, private: true}, into)
}

// CopyAsPrivate is like CopyPrivate, from a persistent workspace. That has no /tmp, so the copy gets the one of tmpOf, unless that is nil.
func (m *Manager) CopyAsPrivate(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, tmpOf *sandbox.Sandbox, into store.SandboxDir) error {
	w, err := m.Open(ctx, caller, id)
	if err != nil {
		return err
	}
	defer w.Close()
	if err := w.Whole(); err != nil {
		return err
	}
	if err := m.copyAsPrivate(ctx, w, into); err != nil || tmpOf == nil {
		return err
	}
	return w.Explain(m.copyTmp(ctx, tmpOf, into), "the sandbox's /tmp does not fit beside the workspace's files")
}

// copyTmp fills the empty /tmp of a private workspace, and syncs it.
func (m *Manager) copyTmp(ctx context.Context, from *sandbox.Sandbox, into store.SandboxDir) error {
	w, err := m.OpenPrivate(ctx, into)
	if err != nil {
		return err
	}
	defer w.Close()
	tmp, err := openPart(w.Root, jail.TmpDir)
	if err != nil {
		return err
	}
	defer tmp.Close()
	usage, err := w.Usage()
	if err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, CopyTimeout)
	defer cancel()
	err = from.CopyOutPart(limited, guestproto.PartTmp, fstree.NewReplica(tmp), max(usage.Room, 0))
	return w.Confirm(ctx, cmp.Or(err, sys.Syncfs(tmp.FD())))
}

// copyAsPrivate opens the files of neither workspace if the two can share their blocks.
func (m *Manager) copyAsPrivate(ctx context.Context, from *Workspace, into store.SandboxDir) error {
	s := &from.Settings
	r := Record{CreatedAt: store.Now(), Settings: rpc.WorkspaceSettings{QuotaMB: s.QuotaMB, Git: s.Git, GitName: s.GitName, GitEmail: s.GitEmail}}
	w := &Workspace{ID: from.ID, Record: r, dir: into.Workspace(), helper: m.Helper, private: true}
	if err := m.makeFiles(ctx, w, from.Volume); err != nil || w.isShared {
		return err
	}
	defer w.Close()
	if from.Root == nil {
		defer from.Close()
		if err := from.openFiles(ctx); err != nil {
			return err
		}
	}
	if err := w.openFiles(ctx); err != nil {
		return err
	}
	return from.copyTo(ctx, w, fstree.Unbounded) // Files that are past a watched quota are copied too.
}

// PrivateVolume returns the volume of a private workspace, or "" if that is a directory.
func (m *Manager) PrivateVolume(dir store.SandboxDir) (helperproto.VolumeID, error) {
	r, err := readRecord(dir.Workspace())
	if err != nil {
		return "", err
	}
	return r.Volume, nil
}

// PrivateBytes measures a private workspace.
func (m *Manager) PrivateBytes(ctx context.Context, dir store.SandboxDir) (int64, error) {
	w, err := m.OpenPrivate(ctx, dir)
	if err != nil {
		return 0, err
	}
	defer w.Close()
	usage, err := w.Usage()
	return usage.Used, err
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
