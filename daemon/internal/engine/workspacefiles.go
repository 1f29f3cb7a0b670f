package engine

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/files"
	"github.com/agent-runner/agent-runner/rpc"
)

// Files lists a workspace's.
func (e *Engine) Files(ctx context.Context, caller Caller, p *rpc.FilesParams) (*rpc.FileList, error) {
	return inWorkspace(ctx, e, caller, p.ID, func(w *workspace.Workspace) (*rpc.FileList, error) { return files.List(ctx, w.Top, *p) })
}

// ReadFile reads a part of one.
func (e *Engine) ReadFile(ctx context.Context, caller Caller, p *rpc.ReadParams) (*rpc.FileContent, error) {
	return inWorkspace(ctx, e, caller, p.ID, func(w *workspace.Workspace) (*rpc.FileContent, error) { return files.Read(w.Top, *p) })
}

// OpenFile lends use the whole of one.
func (e *Engine) OpenFile(ctx context.Context, caller Caller, p *rpc.ReadParams, use func(*os.File)) error {
	_, err := inWorkspace(ctx, e, caller, p.ID, func(w *workspace.Workspace) (none struct{}, _ error) {
		f, err := files.Open(w.Top, p.Path)
		if err == nil {
			defer f.Close()
			use(f)
		}
		return none, err
	})
	return err
}

// Grep searches them.
func (e *Engine) Grep(ctx context.Context, caller Caller, p *rpc.GrepParams) (*rpc.GrepResult, error) {
	return inWorkspace(ctx, e, caller, p.ID, func(w *workspace.Workspace) (*rpc.GrepResult, error) { return files.Grep(ctx, w.Top, *p) })
}

// WriteFile replaces one, within the quota and the budget.
func (e *Engine) WriteFile(ctx context.Context, caller Caller, p *rpc.WriteParams) (*rpc.FileInfo, error) {
	return acting(ctx, e, caller, p.ID, func(w *workspace.Workspace, spend func() error) (*rpc.FileInfo, error) {
		release, err := w.HoldWrites(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		info, err := files.Write(w.Top, w.Root, *p, func(growth int64) error {
			usage, err := w.Usage()
			switch {
			case err != nil:
				return err
			case growth > max(usage.Room, 0):
				return w.OverQuota("the file does not fit")
			case !w.HostHasRoom(int64(len(p.Data) + len(*cmp.Or(p.Content, new(""))))):
				return w.HostFull("the file")
			}
			return spend()
		})
		switch {
		case !errors.Is(err, files.ErrNoRoom):
			return info, err
		case w.Volume == "":
			return nil, w.HostFull("the file")
		}
		return nil, w.OverQuota("the file does not fit")
	})
}

// RemoveFile deletes one, within the budget.
func (e *Engine) RemoveFile(ctx context.Context, caller Caller, p *rpc.RemoveParams) error {
	_, err := acting(ctx, e, caller, p.ID, func(w *workspace.Workspace, spend func() error) (struct{}, error) {
		return struct{}{}, files.Remove(w.Top, *p, spend)
	})
	return err
}
