package workspace

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// FilterOf returns the filter that a request's workspace asks for.
func FilterOf(w *rpc.Workspace) fstree.Filter {
	return fstree.Filter{Include: w.Include, Exclude: w.Exclude, AllowSecrets: w.AllowSecretPaths, KeepDerived: w.DefaultExcludes == rpc.ExcludeSecrets}
}

// InputOf returns the options for a snapshot of a request's directory and inline files. It opens the
// directory with the caller's rights, until ctx ends. The options' Source, unless nil, must be closed.
func (s *Service) InputOf(ctx context.Context, caller auth.Caller, w *rpc.Workspace) (o snapshot.Options, err error) {
	o.Overlay = w.Files
	if w.Source == rpc.SourceLocalPath {
		o.SourceName, o.CacheKey, o.Filter = filepath.Base(w.Path), w.Path, FilterOf(w)
		o.Filter.Project = true
		o.Source, err = caller.OpenDir(ctx, s.Manager.Helper, w.Path)
	}
	return o, err
}

// ExplainInput returns the caller's error for a failure of InputOf, or of the snapshot.
func ExplainInput(err error) *rpc.Error {
	hint := "check workspace.path, and that you can read all in it; workspace.exclude leaves files out"
	if _, large := errors.AsType[*snapshot.TooLargeError](err); large || errors.Is(err, fstree.ErrTooMany) {
		hint = "narrow the workspace with workspace.include or workspace.exclude, or raise limits.disk_mb"
	}
	explained := auth.ExplainRead(err, hint)
	if explained.Code != rpc.CodePathDenied {
		explained.Message = "cannot copy the workspace: " + explained.Message
	}
	return explained
}
