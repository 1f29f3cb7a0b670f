package apply

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// The workspace's repository is the sandbox's work, so only a job runs git there. The host's git runs in the
// user's repository, and gets a pack, which it checks as it would one from any remote.

// returnCommits brings the workspace's commits into the user's repositories, under names that nothing else uses.
func (w *workspace) returnCommits(ctx context.Context, all []rpc.Repository, result *Result) {
	repos := repositories{w.dir, map[string]string{}}
	for _, r := range all {
		top := filepath.Join(w.dir, r.WorkTree)
		if !r.HasCommits || r.WorkTree != "" && !fstree.ValidPath(r.WorkTree) || repos.topAt(top) != top {
			continue
		}
		refs, err := w.returnFrom(ctx, r, top)
		for _, ref := range refs {
			result.Commits = append(result.Commits, Note{cmp.Or(r.WorkTree, "."), ref})
		}
		if err != nil {
			result.Unreturned = append(result.Unreturned, Note{cmp.Or(r.WorkTree, "."), err.Error()})
		}
	}
}

// returnFrom returns the references that it has written.
func (w *workspace) returnFrom(ctx context.Context, from rpc.Repository, top string) (refs []string, _ error) {
	repo, err := openRepository(ctx, top)
	if err != nil {
		return nil, err
	}
	known, err := repo.git(ctx, "", "for-each-ref", "--format=^%(objectname)")
	if err != nil {
		return nil, err
	}
	if head, err := repo.git(ctx, "", "rev-parse", "--quiet", "--verify", "HEAD"); err == nil { // It may be detached.
		known += "^" + head
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	bundle := w.bundle(ctx, from.WorkTree, known)
	defer bundle.Close()
	content := bufio.NewReader(bundle)
	tips, err := readBundleHeader(content)
	if err != nil || len(tips) == 0 {
		return nil, err
	}
	if _, err := repo.gitReading(ctx, content, "index-pack", "--stdin", "--fix-thin", "--strict"); err != nil {
		return nil, err
	}
	for _, path := range from.LargeFiles {
		if err := w.returnLargeFile(ctx, path, repo); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	var updates strings.Builder
	for _, name := range slices.Sorted(maps.Keys(tips)) {
		refs = append(refs, gitrepo.ReturnedRefs+string(w.origin.Workspace)+"/"+name)
		updates.WriteString("update " + refs[len(refs)-1] + "\x00" + tips[name] + "^{commit}\x00\x00")
	}
	if err := repo.makeWayFor(ctx, refs, gitrepo.ReturnedRefs+string(w.origin.Workspace)); err != nil {
		return nil, err
	}
	if err := repo.updateRefs(ctx, updates.String()); err != nil {
		return nil, err
	}
	return refs, nil
}

// updateRefs runs no hook, since that could start a script which the apply has just changed.
// The log keeps the commits of an earlier apply that the sandbox has since rewritten.
func (r *repository) updateRefs(ctx context.Context, commands string) error {
	_, err := r.git(ctx, commands, "-c", "core.hooksPath="+os.DevNull, "update-ref", "--no-deref", "--create-reflog", "-m", "agent-runner apply", "-z", "--stdin")
	return err
}

// makeWayFor renames the references beneath a prefix that git cannot have beside the new ones, as with fix and fix/a.
func (r *repository) makeWayFor(ctx context.Context, refs []string, prefix string) error {
	listing, err := r.git(ctx, "", "for-each-ref", "--format=%(objectname) %(refname)", prefix)
	if err != nil {
		return err
	}
	moved := map[string]bool{}
	var commands strings.Builder
	for line := range strings.Lines(listing) {
		id, old, _ := strings.Cut(strings.TrimSpace(line), " ")
		if !slices.ContainsFunc(refs, func(ref string) bool { return fstree.Beneath(ref, old) || fstree.Beneath(old, ref) }) {
			continue
		}
		commands.WriteString("delete " + old + "\x00\x00")
		if !moved[id] {
			commands.WriteString("update " + prefix + ".earlier/" + id + "\x00" + id + "\x00\x00")
		}
		moved[id] = true
	}
	if len(moved) == 0 {
		return nil
	}
	return r.updateRefs(ctx, commands.String())
}

// bundle returns a git bundle of the commits that a repository of the workspace has beyond the known ones. It is empty if there are none.
func (w *workspace) bundle(ctx context.Context, workTree, known string) io.ReadCloser {
	reader, writer := io.Pipe()
	r := &rpc.RunJobRequest{
		Workspace: rpc.Workspace{ID: w.origin.Workspace},
		Command: rpc.Command{
			Argv: []string{"git", "bundle", "create", "-q", "-", "--ignore-missing", "--branches", "HEAD", "--stdin"},
			Cwd:  workTree, Stdin: &known,
		},
		Policy: rpc.Policy{AllowedCommands: []string{"git"}, Network: rpc.NetworkDisabled},
		Limits: rpc.Limits{MaxStdoutBytes: new(int64(1))}, // The record need not have it.
	}
	go func() {
		result, err := w.client.Stream(ctx, r, rpc.Events{Output: func(chunk rpc.OutputChunk) (err error) {
			if chunk.Stream == rpc.Stdout {
				_, err = writer.Write(chunk.Data)
			}
			return err
		}})
		switch {
		case err != nil:
		case result.Error != nil:
			err = result.Error
		case (result.ExitCode == nil || *result.ExitCode != 0) && !strings.Contains(result.Stderr.Text, "empty bundle"):
			err = fmt.Errorf("git bundle has failed in the workspace: %.300s", strings.TrimSpace(result.Stderr.Text))
		}
		writer.CloseWithError(err)
	}()
	return reader
}

// detachedName is the name under which a commit comes back that is on no branch. No branch can be called so.
const detachedName = "HEAD"

var objectID = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`) })

// readBundleHeader returns the commit of each branch that a bundle names, and leaves content at the pack.
func readBundleHeader(content *bufio.Reader) (map[string]string, error) {
	const mostLines = 100_000
	tips, head := map[string]string{}, ""
	for range mostLines {
		line, err := content.ReadSlice('\n')
		for errors.Is(err, bufio.ErrBufferFull) { // the subject of a commit that the user has
			line = []byte("-")
			_, err = content.ReadSlice('\n')
		}
		switch {
		case errors.Is(err, io.EOF):
			return map[string]string{}, nil
		case err != nil:
			return nil, err
		case string(line) == "\n":
			if head != "" && !slices.Contains(slices.Collect(maps.Values(tips)), head) {
				tips[detachedName] = head
			}
			return tips, nil
		}
		id, name, _ := strings.Cut(strings.TrimSuffix(string(line), "\n"), " ")
		switch branch, isBranch := strings.CutPrefix(name, "refs/heads/"); {
		case !objectID().MatchString(id), strings.Contains(name, "\x00"):
		case isBranch:
			tips[branch] = id
		case name == "HEAD":
			head = id
		}
	}
	return nil, errors.New("the workspace has too many branches")
}

// returnLargeFile copies an object of Git LFS, whose name is its hash, unless the repository has it.
func (w *workspace) returnLargeFile(ctx context.Context, path string, repo *repository) error {
	hash, err := fstree.ParseHash(filepath.Base(path))
	name := hash.String()
	target := filepath.Join(repo.commonDir, "lfs", "objects", name[:2], name[2:4], name)
	if err != nil || !isGone(target) {
		return err
	}
	var read source = func(to io.Writer, _ string) error {
		for offset := int64(0); ; {
			part, err := w.client.ReadFile(ctx, rpc.ReadParams{ID: w.origin.Workspace, Path: path, Offset: offset})
			if err == nil {
				_, err = to.Write(append(part.Data, *cmp.Or(part.Content, new(""))...))
			}
			if err != nil || part.EOF {
				return err
			}
			offset = part.NextOffset
		}
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	return atomicfs.Stream(filepath.Dir(target), func(to io.Writer) (string, error) { return target, read.verified(to, name) })
}

// AsCommit describes an element of Result.Commits.
func (n Note) AsCommit() string {
	if n.Path == "." {
		return n.Text
	}
	return n.Text + " in " + n.Path
}
