package workspace

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/gitdirs"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// FilterOf returns the filter that a request's workspace asks for.
func FilterOf(w *rpc.Workspace) fstree.Filter {
	return fstree.Filter{Include: w.Include, Exclude: w.Exclude, AllowSecrets: w.AllowSecretPaths, KeepDerived: w.DefaultExcludes == rpc.ExcludeSecrets}
}

// InputOf returns the options for a snapshot of a request's directory and inline files. It opens the
// directory with the caller's rights, until ctx ends. The options' Source, unless nil, must be closed.
func (s *Service) InputOf(ctx context.Context, caller auth.Caller, w *rpc.Workspace) (snapshot.Options, error) {
	if w.Source != rpc.SourceLocalPath {
		return snapshot.Options{Overlay: w.Files}, nil
	}
	source, err := s.OpenProject(ctx, caller, w.Path)
	if err != nil {
		return snapshot.Options{}, err
	}
	return OptionsFor(w, source), nil
}

// OptionsFor is like InputOf, for a request's directory that is open.
func OptionsFor(w *rpc.Workspace, source fstree.Source) snapshot.Options {
	o := snapshot.Options{Source: source, SourceName: filepath.Base(w.Path), CacheKey: w.Path, Filter: FilterOf(w), Overlay: w.Files}
	o.Filter.Project = true
	return o
}

// OpenProject opens a directory, and any repository that it is a work tree of, with the caller's rights and until ctx ends.
func (s *Service) OpenProject(ctx context.Context, caller auth.Caller, dir string) (*gitdirs.Source, error) {
	open := func(dir string) (fstree.Source, error) { return caller.OpenDir(ctx, s.Manager.Helper, dir) }
	source, err := open(dir)
	if err != nil {
		return nil, err
	}
	return gitdirs.New(source, dir, open), nil
}

// ExplainInput returns the caller's error for a failure of InputOf, or of the snapshot.
func ExplainInput(err error) *rpc.Error {
	hint := "check workspace.path, and that you can read all in it that git does not ignore; workspace.exclude leaves files out of a copy"
	if _, large := errors.AsType[*snapshot.TooLargeError](err); large || errors.Is(err, fstree.ErrTooMany) {
		hint = "narrow the workspace with workspace.include or workspace.exclude, or raise limits.disk_mb"
	}
	explained := auth.ExplainRead(err, hint)
	if explained.Code != rpc.CodePathDenied {
		explained.Message = "cannot copy the workspace: " + explained.Message
	}
	return explained
}
