package apply

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

// repositories finds the user's git repositories in and around a directory. No job can have configured one of them:
// nothing is ever applied to a .git, and a job that works in the directory itself finds what git runs read-only.
type repositories struct {
	dir  string
	tops map[string]string // the result of topAt, by absolute directory
}

// topOf returns the absolute root of the innermost work tree that contains path, or "". path is relative to r.dir.
func (r *repositories) topOf(path string) string {
	return r.topAt(filepath.Dir(filepath.Join(r.dir, path)))
}

func (r *repositories) topAt(dir string) string {
	top, known := r.tops[dir]
	if known {
		return top
	}
	resolved, _ := filepath.EvalSymlinks(dir)
	info, err := os.Stat(filepath.Join(dir, ".git"))
	switch {
	case resolved == dir && err == nil && (!info.IsDir() || !isGone(filepath.Join(dir, ".git", "HEAD"))):
		top = dir
	case dir == "/", dir == r.dir && isIgnored(dir): // An ignored project, as in a home directory that is kept in git.
	default:
		top = r.topAt(filepath.Dir(dir))
	}
	r.tops[dir] = top
	return top
}

func isIgnored(dir string) bool {
	above, err := gitrepo.Open(filepath.Dir(dir), gitrepo.CurrentUser())
	if err != nil {
		return false
	}
	status, _ := above.Status(filepath.Base(dir), true) // After an error the repository counts, so its checks apply.
	return status.Ignored
}

// A repository is a work tree in which the host's git can be run.
type repository struct {
	top, gitDir string
	// commonDir has what linked work trees share, such as the hooks.
	commonDir string
}

// openRepository lets git discover the repository, and so check its owner. Later commands name the git directory.
func openRepository(ctx context.Context, top string) (*repository, error) {
	r := &repository{top: top}
	var found []string
	for _, question := range []string{"--show-toplevel", "--absolute-git-dir", "--git-common-dir"} {
		answer, err := r.git(ctx, "", "rev-parse", question)
		if err != nil {
			return nil, err
		}
		found = append(found, r.absolute(strings.TrimSuffix(answer, "\n")))
	}
	if found[0] != top {
		return nil, fmt.Errorf("git takes %s, and not %s, for the top of the work tree", found[0], top)
	}
	r.gitDir, r.commonDir = found[1], found[2]
	return r, nil
}

// absolute makes path absolute as git does, without cleaning it, because a symlink may come before a "..".
func (r *repository) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return r.top + "/" + path
}

func (r *repository) git(ctx context.Context, input string, args ...string) (string, error) {
	return r.gitReading(ctx, strings.NewReader(input), args...)
}

func (r *repository) gitReading(ctx context.Context, input io.Reader, args ...string) (string, error) {
	fixed := []string{"--no-optional-locks", "-c", "core.fsmonitor=", "-c", "safe.bareRepository=explicit", "-c", "core.safecrlf=false"}
	if r.gitDir != "" {
		fixed = append(fixed, "--git-dir="+r.gitDir, "--work-tree="+r.top)
	}
	cmd := exec.CommandContext(ctx, "git", append(fixed, args...)...)
	cmd.Dir, cmd.Stdin = r.top, input
	// Inside a git hook, the GIT_ variables may name another repository.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "GIT_") && !strings.HasPrefix(variable, "GIT_CONFIG_")
	})
	cmd.Env = append(cmd.Env, "GIT_CEILING_DIRECTORIES="+filepath.Dir(r.top), "GIT_NO_LAZY_FETCH=1", "GIT_TERMINAL_PROMPT=0")
	out, err := cmd.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && len(failed.Stderr) > 0 {
		line, _, _ := bytes.Cut(failed.Stderr, []byte("\n"))
		err = errors.New(string(line))
	}
	if err != nil {
		return "", fmt.Errorf("git %s: %w", args[0], err)
	}
	return string(out), nil
}

// A committed describes a file, symlink or directory in HEAD.
type committed struct {
	kind rpc.FileKind
	id   string
	size int64
}

// entriesOf returns the entries of a commit, by path from the work tree's root. A branch without commits has none.
func (r *repository) entriesOf(ctx context.Context, commit string) (map[string]committed, error) {
	_, err := r.git(ctx, "", "rev-parse", "--quiet", "--verify", commit)
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && failed.ExitCode() == 1 {
		return map[string]committed{}, nil
	}
	listing, err := r.git(ctx, "", "ls-tree", "-r", "-t", "-l", "-z", commit)
	kinds := map[string]rpc.FileKind{"100755": rpc.KindExecutable, "120000": rpc.KindSymlink, "040000": rpc.KindDirectory, "160000": rpc.KindDirectory}
	all := map[string]committed{}
	for line := range strings.SplitSeq(listing, "\x00") {
		about, path, _ := strings.Cut(line, "\t")
		if fields := strings.Fields(about); len(fields) == 4 {
			size, _ := strconv.ParseInt(fields[3], 10, 64) // A directory has no size.
			all[path] = committed{cmp.Or(kinds[fields[0]], rpc.KindFile), fields[2], size}
		}
	}
	return all, err
}

// objectIDs returns the id that git would give each file, after its filters and its conversion of line endings.
func (r *repository) objectIDs(ctx context.Context, paths []string) (ids []string, _ error) {
	const batch = 200 // so many paths fit one command line, however long they are
	for some := range slices.Chunk(paths, batch) {
		out, err := r.git(ctx, "", append([]string{"hash-object", "--"}, some...)...)
		if err != nil {
			return nil, err
		}
		ids = append(ids, strings.Fields(out)...)
	}
	if len(ids) != len(paths) {
		return nil, errors.New("git hash-object: the answer is incomplete")
	}
	return ids, nil
}

// blobs returns the contents of git objects, by id.
func (r *repository) blobs(ctx context.Context, ids []string) (map[string]string, error) {
	contents := map[string]string{}
	if len(ids) == 0 {
		return contents, nil
	}
	out, err := r.git(ctx, strings.Join(ids, "\n")+"\n", "cat-file", "--batch=%(objectsize)")
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		header, rest, _ := strings.Cut(out, "\n")
		size, err := strconv.Atoi(header)
		if err != nil || size >= len(rest) {
			return nil, fmt.Errorf("git cat-file: %.100s", header)
		}
		contents[id], out = rest[:size], rest[size+1:]
	}
	return contents, nil
}

// controlPaths returns the absolute paths by which git can be made to run something: its own directories,
// the hooks, the files of its configuration, and the scripts that the configuration names.
func (r *repository) controlPaths(ctx context.Context) ([]string, error) {
	listing, err := r.git(ctx, "", "config", "--list", "--show-origin", "-z")
	paths := []string{r.gitDir, r.commonDir, r.commonDir + "/hooks"}
	for pair := range slices.Chunk(strings.Split(listing, "\x00"), 2) {
		file, isFile := strings.CutPrefix(pair[0], "file:")
		if !isFile || len(pair) < 2 {
			continue
		}
		file = r.absolute(file)
		paths = append(paths, file)
		key, value, _ := strings.Cut(pair[1], "\n")
		if inHome, found := strings.CutPrefix(value, "~/"); found {
			value = os.Getenv("HOME") + "/" + inHome
		}
		included, programs := autorun.NamedByGit(key, value)
		if filepath.IsAbs(included) {
			paths = append(paths, included)
		} else if included != "" {
			paths = append(paths, filepath.Dir(file)+"/"+included)
		}
		for _, program := range programs {
			if key == "core.hookspath" || !isDirectory(r.absolute(program)) {
				paths = append(paths, r.absolute(program))
			}
		}
	}
	return paths, err
}

func isDirectory(path string) bool {
	info, err := os.Stat(path) //nolint:gosec // it only looks, with the user's own rights
	return err == nil && info.IsDir()
}
