package follow

import (
	"path"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Repositories returns those of the user's in which the sandbox may have commits of its own, or lacks the user's.
func (m *Memory) Repositories(top *fstree.Root, host *snapshot.Snapshot) (repositories []rpc.Repository, _ error) {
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
		repository := rpc.Repository{WorkTree: workTree, Followed: m.Followed[dir]}
		if isGitDir(host, dir+"/common") { // So package gitdirs copies a work tree of a repository with a reftable.
			dir += "/common"
		}
		if err := findCommits(top, host, dir, &repository); err != nil {
			return nil, err
		}
		if repository.HasCommits || repository.Followed != "" {
			repositories = append(repositories, repository)
		}
	}
	return repositories, nil
}

// findCommits looks in a git directory for a branch at a commit that the user has no name for.
func findCommits(top *fstree.Root, host *snapshot.Snapshot, dir string, repository *rpc.Repository) error {
	users, err := refsIn(host, dir)
	if err != nil {
		return err
	}
	own, err := refsAt(top, dir)
	if err != nil {
		return err
	}
	userHas := valuesOf(users)
	for name, value := range own {
		if (name == "HEAD" || name == tables || strings.HasPrefix(name, "refs/heads/")) && !strings.HasPrefix(value, "ref:") && !userHas[value] {
			repository.HasCommits = true
		}
	}
	if !repository.HasCommits {
		return nil
	}
	large, err := listAt(top, dir+"/lfs/objects")
	for _, e := range large {
		if _, err := fstree.ParseHash(path.Base(e.Path)); err == nil && e.Kind == fstree.File && host.Find(e.Path) == nil {
			repository.LargeFiles = append(repository.LargeFiles, e.Path)
		}
	}
	return err
}
