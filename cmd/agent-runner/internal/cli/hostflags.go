package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/usersetup"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

// hostFlags say what a sandbox gets of this host, for the commands exec, mcp and sandbox create.
type hostFlags struct {
	noTools, live, repo bool
	mounts              mountFlags
}

func (f *hostFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.noTools, "no-tools", false, "bring none of the programs on your PATH, and none of your caches")
	flags.BoolVar(&f.repo, "repo", false, "bring all of the git repository that the directory lies in")
	flags.Var(&f.mounts, "mount", "show a directory or a file of this host, read-only unless it ends in :rw (repeatable)")
	if cmd.Name() != "create" {
		flags.BoolVar(&f.live, "live", false, "work in the directory itself, and not in a copy")
	}
}

// A project is the directory that a sandbox works on.
type project struct {
	// dir is its real path. named is the path by which the user knows the directory to start in, and start the real one.
	dir, named, start string
	// isModels says that a model has named it.
	isModels bool
	// advice, unless empty, is what the user has been told about it.
	advice string
}

// findProject returns the project for the directory that a flag names.
func (f *hostFlags) findProject(flag, dir string, include []string) (p project, err error) {
	if p.named, err = filepath.Abs(dir); err == nil {
		p.start, err = filepath.EvalSymlinks(p.named)
	}
	if info, _ := os.Stat(dir); err != nil || info == nil || !info.IsDir() {
		return p, fmt.Errorf("%s %s: there is no such directory", flag, dir)
	}
	p.dir = p.start
	switch top, isPart := repositoryAround(p.start); {
	case f.repo && top == "":
		return p, hinted("leave --repo out", "%s lies in no git repository", p.named)
	case f.repo:
		p.dir = top
	case isPart:
		p.advice = fmt.Sprintf("this is a part of the repository %s, and git will not work without the rest; --repo brings all of it", top)
		note("%s", p.advice)
	}
	return p, cmp.Or(checkNotHome(p.dir, include), checkText(p.start))
}

// repositoryAround returns the top of the work tree that a directory lies in, or "".
// isPart is false for the top itself, and for a project that merely lies in a home directory which is kept in git.
func repositoryAround(dir string) (top string, isPart bool) {
	tree, err := gitrepo.Open(dir, gitrepo.CurrentUser())
	if err != nil {
		return "", false
	}
	if top, _ = tree.Repository(); top == "" || top == dir || fstree.CheckNotHome(top, nil) != nil {
		return top, false
	}
	status, _ := tree.Status(".git", true) // It is ignored only if the directory is.
	return top, !status.Ignored
}

// setupFor returns what a sandbox on a backend gets of the user's set-up, with the mounts that the flags name.
func (f *hostFlags) setupFor(p project, backend rpc.Backend, offline bool) (usersetup.Setup, error) {
	onHost := backend.Kind == "" && backend.Image == "" || strings.EqualFold(string(backend.Kind), string(rpc.LocalProcess))
	o := usersetup.Options{Project: p.dir, Named: p.named, OnHostPrograms: onHost, Tools: onHost && !f.noTools, Offline: offline, BorrowedObjects: !p.isModels}
	for _, m := range f.mounts {
		o.Mounted = append(o.Mounted, cmp.Or(m.Target, m.Source))
	}
	s, err := usersetup.Find(o)
	s.Mounts = slices.Concat(f.mounts, slices.DeleteFunc(s.Mounts, func(found rpc.Mount) bool { return fstree.Within(found.Source, o.Mounted...) }))
	if f.live && !p.isModels || slices.ContainsFunc(f.mounts, func(m rpc.Mount) bool { return m.Writable }) { // A copy's files get it when they are applied.
		s.Environment.Umask = fmt.Sprintf("%03o", startingUmask&0o077)
	}
	return s, err
}

// startingUmask is read before any other goroutine makes a file, since to read it is to set it.
var startingUmask = func() int {
	mask := unix.Umask(0)
	unix.Umask(mask)
	return mask
}()

// isOffline reports whether a policy gives no network.
func isOffline(p *rpc.Policy) bool {
	return p == nil || strings.EqualFold(string(p.Network), string(rpc.NetworkDisabled)) || p.Network == "" && len(p.AllowedHosts) == 0
}

// mountFlags is a flag value that collects mounts.
type mountFlags []rpc.Mount

func (*mountFlags) Type() string   { return "SOURCE[:TARGET][:rw]" }
func (*mountFlags) String() string { return "" }

func (f *mountFlags) Set(text string) (err error) {
	var m rpc.Mount
	if text, m.Writable = strings.CutSuffix(text, ":rw"); !m.Writable {
		text = strings.TrimSuffix(text, ":ro")
	}
	m.Source = text
	if !exists(text) { // A name may have a colon of its own.
		m.Source, m.Target, _ = strings.Cut(text, ":")
	}
	if _, err := os.Stat(m.Source); err != nil {
		return err
	}
	if m.Target != "" && !filepath.IsAbs(m.Target) && !strings.HasPrefix(m.Target, "~/") {
		return fmt.Errorf("the target %q must start with / or ~/", m.Target)
	}
	if m.Source, err = filepath.Abs(m.Source); err != nil {
		return err
	}
	if fstree.CheckNotHome(m.Source, nil) != nil { // The runner checks too, but a daemon does not know this $HOME.
		return fmt.Errorf("%s is not mounted: it is a home directory, or holds one", m.Source)
	}
	*f = append(*f, m)
	return checkText(m.Source, m.Target)
}
