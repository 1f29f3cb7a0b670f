package follow

import (
	"io"
	"path"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

// tables is the file that changes with each reference of a reftable. It stands for all of them.
const tables = "reftable/tables.list"

// wholeIn returns a file of git's in a snapshot, or "" if there is none.
func wholeIn(s *snapshot.Snapshot, name string) (string, error) {
	e := s.Find(name)
	if !isFile(e) {
		return "", nil
	}
	return readWhole(s.Open(e))
}

// wholeAt is like wholeIn, for the workspace.
func wholeAt(root *fstree.Root, name string) (string, error) {
	content, err := root.Open(name)
	if fstree.Gone(err) {
		return "", nil
	}
	return readWhole(content, err)
}

func readWhole(content io.ReadCloser, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer content.Close()
	var text strings.Builder
	_, err = io.Copy(&text, io.LimitReader(content, gitrepo.MaxIndex))
	return text.String(), err
}

// readRefs returns the references of a git directory. entries has all that lies in its refs.
func readRefs(dir string, entries []fstree.Entry, read func(name string) (string, error)) (gitrepo.Refs, error) {
	const maxRef = 4096
	packed, err := read(dir + "/packed-refs")
	if err != nil {
		return nil, err
	}
	refs, names := gitrepo.ParsePacked(packed), []string{"HEAD", tables}
	first, _ := fstree.Find(entries, dir+"/refs")
	for _, e := range entries[first:] {
		if e.Path != dir+"/refs" && !fstree.Beneath(e.Path, dir+"/refs") {
			break
		}
		if e.Kind == fstree.File && e.Size <= maxRef && !strings.HasSuffix(e.Path, ".lock") {
			names = append(names, strings.TrimPrefix(e.Path, dir+"/"))
		}
	}
	for _, name := range names {
		value, err := read(dir + "/" + name)
		if err != nil {
			return nil, err
		}
		if value = strings.TrimSpace(value); value != "" {
			refs[name] = value
		}
	}
	return refs, nil
}

func refsIn(s *snapshot.Snapshot, dir string) (gitrepo.Refs, error) {
	return readRefs(dir, s.Entries, func(name string) (string, error) { return wholeIn(s, name) })
}

func refsAt(root *fstree.Root, dir string) (gitrepo.Refs, error) {
	entries, err := listAt(root, dir+"/refs")
	if err != nil {
		return nil, err
	}
	return readRefs(dir, entries, func(name string) (string, error) { return wholeAt(root, name) })
}

// listAt returns a directory of the workspace with all in it, and the directories above it.
func listAt(root *fstree.Root, dir string) ([]fstree.Entry, error) {
	listing, err := root.Walk(fstree.Visitor{Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		if n.Path == dir || fstree.Beneath(n.Path, dir) || fstree.Beneath(dir, n.Path) {
			return fstree.Take, nil
		}
		return fstree.Skip, nil
	}})
	return listing.Entries, err
}

// Committed returns the user's repositories in which the sandbox may have commits that the user lacks.
func Committed(top *fstree.Root, host *snapshot.Snapshot) (repositories []rpc.Repository, _ error) {
	for i := range host.Entries {
		e := &host.Entries[i]
		workTree, name := fstree.Split(e.Path)
		if name != ".git" || fstree.IsVCS(workTree) || strings.ToValidUTF8(workTree, "") != workTree {
			continue
		}
		dir := e.Path
		if named, err := wholeIn(host, dir); err != nil {
			return nil, err
		} else if named != "" { // a submodule
			dir = path.Join(workTree, strings.TrimSpace(strings.TrimPrefix(named, "gitdir:")))
		}
		if !isGitDir(host, dir) {
			continue
		}
		if isGitDir(host, dir+"/common") { // So package gitdirs copies a work tree of a repository with a reftable.
			dir += "/common"
		}
		repository, err := committedIn(top, host, dir)
		if err != nil {
			return nil, err
		}
		if repository != nil {
			repository.WorkTree = workTree
			repositories = append(repositories, *repository)
		}
	}
	return repositories, nil
}

// committedIn returns nil if each branch of a git directory is at a commit that the user has a name for.
func committedIn(top *fstree.Root, host *snapshot.Snapshot, dir string) (repository *rpc.Repository, _ error) {
	users, err := refsIn(host, dir)
	if err != nil {
		return nil, err
	}
	own, err := refsAt(top, dir)
	if err != nil {
		return nil, err
	}
	userHas := map[string]bool{}
	for _, value := range users {
		userHas[value] = true
	}
	for name, value := range own {
		if (name == "HEAD" || name == tables || strings.HasPrefix(name, "refs/heads/")) && !strings.HasPrefix(value, "ref:") && !userHas[value] {
			repository = &rpc.Repository{}
		}
	}
	if repository == nil {
		return nil, nil //nolint:nilnil // there is nothing to describe
	}
	large, err := listAt(top, dir+"/lfs/objects")
	for _, e := range large {
		if _, err := fstree.ParseHash(path.Base(e.Path)); err == nil && e.Kind == fstree.File && host.Find(e.Path) == nil {
			repository.LargeFiles = append(repository.LargeFiles, e.Path)
		}
	}
	return repository, err
}
