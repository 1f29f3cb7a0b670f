package screen

import (
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// The job's own directories, as every backend has them.
const (
	workspace = "/workspace"
	home      = "/home/job"
	tmp       = "/tmp"
	shm       = "/dev/shm"
)

var (
	// systemDirs lists the top-level directories of a sandbox. Any other absolute path, such as /api/users, names
	// nothing there, and is taken for text.
	systemDirs = setOf("bin boot dev etc home lib lib32 lib64 libx32 media mnt nix opt proc root run sbin snap srv sys usr var")
	sources    = setOf("/dev/zero /dev/random /dev/urandom")
	streams    = setOf("/dev/null /dev/stdin /dev/stdout /dev/stderr /dev/tty")
)

func within(p, dir string) bool { return p == dir || strings.HasPrefix(p, dir+"/") }

// rootOf returns the job's own directory that p is in, or "".
func rootOf(p string) string {
	for _, root := range [...]string{workspace, home, tmp, shm} {
		if within(p, root) {
			return root
		}
	}
	return ""
}

func isDescriptor(p string) bool {
	dir := path.Dir(p)
	return dir == "/dev/fd" || dir == "/proc/self/fd"
}

func isStdin(p string) bool {
	return path.Clean(p) == "/dev/stdin" || isDescriptor(p) && path.Base(p) == "0"
}

// isSocket reports whether Bash takes a redirection's target for a host and a port, and opens no file.
func isSocket(p string) bool {
	return p == path.Clean(p) && (strings.HasPrefix(p, "/dev/tcp/") || strings.HasPrefix(p, "/dev/udp/"))
}

func isStream(p string) bool { return streams[p] || isDescriptor(p) }

// starts returns the directories that a path may be relative to, or nil if they are not known.
func starts(p word, dirs []string) []string {
	switch {
	case p.text == "" || strings.HasPrefix(p.text, hole):
		return nil
	case path.IsAbs(p.text):
		return []string{"/"}
	}
	return dirs
}

// always reports whether a path is bad from every directory that it may be relative to. In doubt it returns false.
func (w *walker) always(p word, dirs []string, bad func(from, to string) bool) bool {
	dirs = starts(p, dirs)
	return len(dirs) > 0 && !slices.ContainsFunc(dirs, func(from string) bool { return !bad(w.unaliased(from), w.unaliased(path.Join(from, p.text))) })
}

// unaliased returns the name in /workspace of a path in the workspace's own path, and any other path as it is.
func (w *walker) unaliased(p string) string {
	if w.OwnPath != "" && within(p, w.OwnPath) {
		return workspace + p[len(w.OwnPath):]
	}
	return p
}

// escapesWorkspace reports whether the path p, which resolves to to from the directory from, breaks workspace_only.
func escapesWorkspace(p word, from, to string) bool {
	root := rootOf(to)
	switch {
	case root == workspace || isStream(to) || sources[to]:
		return false
	case root != "":
		return from != "/" && root != rootOf(from)
	case slices.Contains(strings.Split(p.text, "/"), ".."):
		return true
	}
	return isSystem(to, p.glob)
}

func isSystem(p string, glob bool) bool {
	top, _, _ := strings.Cut(p[1:], "/")
	if glob {
		for directory := range systemDirs {
			if matches, _ := path.Match(top, directory); matches { // A bad pattern matches nothing.
				return true
			}
		}
	}
	return top == "" || systemDirs[top]
}

// path applies workspace_only to a word that names a file.
func (w *walker) path(p word, dirs []string) {
	if !w.WorkspaceOnly || w.pathDenial != nil || !w.always(p, dirs, func(from, to string) bool { return escapesWorkspace(p, from, to) }) {
		return
	}
	to := visible(path.Join(starts(p, dirs)[0], p.text))
	w.pathDenial = fault.With(refusal(rpc.CodePathDenied, rulePath, p.String(),
		"use a path inside the workspace, /tmp or $HOME, or have the operator switch off autonomy.workspace_only",
		"leads outside the workspace, to "+to), "path", to)
}

// cwdOf returns the absolute path of the directory in which a command starts.
func cwdOf(c *rpc.Command) string {
	if path.IsAbs(c.Cwd) {
		return path.Clean(c.Cwd)
	}
	if layout.IsFromHome(c.Cwd) {
		return path.Join(home, c.Cwd[1:])
	}
	return path.Join(workspace, c.Cwd)
}

// checkCwd applies workspace_only to the directory in which a command starts.
func (w *walker) checkCwd(c *rpc.Command) {
	if dir := cwdOf(c); w.WorkspaceOnly && !within(w.unaliased(dir), workspace) {
		w.pathDenial = fault.With(refusal(rpc.CodePathDenied, rulePath, c.Cwd,
			"start in a directory inside "+workspace+", or have the operator switch off autonomy.workspace_only",
			"in command.cwd is outside the workspace"), "path", dir)
	}
}

// globs checks the glob patterns among words that are otherwise text, because the shell expands a pattern as a path.
func (w *walker) globs(words []word, s *scope) {
	for _, p := range words {
		if p.glob {
			w.path(p, s.dirs)
		}
	}
}

// descend checks a change into the directory dir, and returns the directories that the shell may be in afterwards.
func (w *walker) descend(dir word, dirs []string) []string {
	w.path(dir, dirs)
	if strings.Contains(dir.text, hole) || len(dir.text) > maxValueBytes {
		return nil
	}
	var all, inside []string
	for _, from := range starts(dir, dirs) {
		to := path.Join(from, dir.text)
		if len(to) > maxValueBytes {
			return nil
		}
		all = append(all, to)
		if !escapesWorkspace(dir, w.unaliased(from), w.unaliased(to)) {
			inside = append(inside, to)
		}
	}
	if inside != nil {
		return inside
	}
	return all
}

// optionPaths checks the values of flags, and returns the directories that operands start from.
func (w *walker) optionPaths(p parsed, dirs []string) []string {
	for _, o := range p.options {
		switch o.kind {
		case pathValue, namePathValue:
			w.path(o.value, dirs)
		case dirValue:
			dirs = w.descend(o.value, dirs)
		default:
		}
	}
	return dirs
}
