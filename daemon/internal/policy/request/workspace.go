package request

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// NormalizeWorkspace checks where a job's or a sandbox's files come from, and fills in the defaults.
func NormalizeWorkspace(w *rpc.Workspace) error {
	switch {
	case w.Source != "":
	case w.ID != "":
		w.Source = rpc.SourceWorkspace
	case w.Path != "":
		w.Source = rpc.SourceLocalPath
	case len(w.Files) > 0:
		w.Source = rpc.SourceInline
	}
	if err := first(
		Enum("workspace.source", &w.Source, rpc.SourceNone, rpc.SourceLocalPath, rpc.SourceInline, rpc.SourceWorkspace),
		Enum("workspace.snapshot_strategy", &w.SnapshotStrategy, rpc.SnapshotCopy, rpc.SnapshotLive),
		Enum("workspace.default_excludes", &w.DefaultExcludes, rpc.ExcludeAll, rpc.ExcludeSecrets),
		normalizeList("workspace.include", &w.Include, glob),
		normalizeList("workspace.exclude", &w.Exclude, glob),
		normalizeList("workspace.allow_secret_paths", &w.AllowSecretPaths, glob),
		normalizeFiles(w),
	); err != nil {
		return err
	}
	if w.OwnPath != "" {
		if err := cleanAbsolute("workspace.own_path", &w.OwnPath); err != nil {
			return err
		}
	}
	if err := checkLive(w); err != nil {
		return err
	}
	switch local := w.Source == rpc.SourceLocalPath; {
	case local && w.Path == "":
		return fault.Invalid("workspace.path", "is required for the source local_path")
	case local && (!path.IsAbs(w.Path) || len(w.Path) > fstree.MaxShortPath || strings.Contains(w.Path, "\x00")):
		return fault.Invalid("workspace.path", "%.200q is not an absolute path", w.Path)
	case !local && w.Path != "":
		return fault.Invalid("workspace.path", "does not go with the source %s", w.Source)
	case (w.Source == rpc.SourceNone || w.Source == rpc.SourceWorkspace) && len(w.Files) > 0:
		return fault.Invalid("workspace.files", "does not go with the source %s", w.Source)
	case w.Source == rpc.SourceWorkspace:
		return CheckName("workspace.id", string(w.ID))
	case w.ID != "":
		return fault.Invalid("workspace.id", "does not go with the source %s", w.Source)
	}
	return nil
}

// checkLive refuses what would make a live directory's snapshot differ from what the job sees.
func checkLive(w *rpc.Workspace) error {
	switch {
	case w.SnapshotStrategy != rpc.SnapshotLive && w.Since != "":
		return fault.Invalid("workspace.since", "goes only with the snapshot_strategy live")
	case w.SnapshotStrategy != rpc.SnapshotLive:
		return nil
	case w.Source != rpc.SourceLocalPath:
		return fault.Invalid("workspace.path", "is required for the snapshot_strategy live")
	case len(w.Files)+len(w.Include)+len(w.Exclude) > 0:
		return fault.Invalid("workspace.snapshot_strategy", "live shows all of the directory, and so goes with none of files, include and exclude")
	}
	w.DefaultExcludes = rpc.ExcludeSecrets
	if w.Since == "" {
		return nil
	}
	return CheckName("workspace.since", string(w.Since))
}

// OwnPath returns where a workspace's files appear beside /workspace, or "".
func OwnPath(w *rpc.Workspace) string {
	if w.OwnPath != "" || w.Path == "" {
		return w.OwnPath
	}
	return path.Clean(w.Path)
}

// NormalizeCopy checks the globs that choose what a new workspace copies from its source directory.
func NormalizeCopy(p *rpc.WorkspaceParams) error {
	if p.From == "" && len(p.Include)+len(p.Exclude)+len(p.AllowSecretPaths) > 0 {
		return fault.Invalid("from", "is required with include, exclude and allow_secret_paths")
	}
	return first(normalizeList("include", &p.Include, glob), normalizeList("exclude", &p.Exclude, glob), normalizeList("allow_secret_paths", &p.AllowSecretPaths, glob))
}

func normalizeFiles(w *rpc.Workspace) error {
	var files map[string]rpc.File
	if len(w.Files) > 0 {
		files = make(map[string]rpc.File, len(w.Files))
	}
	for _, given := range slices.Sorted(maps.Keys(w.Files)) {
		name := path.Clean(given)
		if !fstree.ValidShortPath(name) || strings.HasSuffix(given, "/") {
			return fault.Invalid("workspace.files", "%.200q must be a file's relative path inside the workspace", given)
		}
		if _, twice := files[name]; twice {
			return fault.Invalid("workspace.files", "%.200q is given twice", name)
		}
		files[name] = w.Files[given]
	}
	for name := range files {
		for dir := range fstree.Parents(name) {
			if _, isFile := files[dir]; isFile {
				return fault.Invalid("workspace.files", "%.200q is both a file and a directory", dir)
			}
		}
	}
	w.Files = files
	return nil
}
