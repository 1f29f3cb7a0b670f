package fstree

import (
	"errors"
	"io/fs"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

// A Filter selects what a snapshot takes. The zero value takes everything except version control data, caches, secrets
// and stores.
type Filter struct {
	Include      Globs // empty takes everything
	Exclude      Globs
	AllowSecrets Globs
	KeepDerived  bool
	// Project says that the tree is a host directory, whose credentials the caller detects by more than their names.
	// Secret files are then listed, a secret directory is entered only if something in it may be copied, and a home
	// directory is refused.
	Project bool
	// Verbatim switches every rule off, for a tree that must be copied exactly.
	Verbatim bool
	// SkipMounts leaves out what is mounted beneath the root, even from a Verbatim copy.
	SkipMounts bool
	// SkipUnreadable leaves out what cannot be read, and names it among the excluded paths.
	SkipUnreadable bool
}

// List walks the root through a filter, in parallel. It fails if it cannot read something that might be selected,
// unless that is part of a Project and git ignores it.
func (r *Root) List(filter Filter) (Listing, error) {
	return listing(r.find(filter))
}

func (r *Root) find(filter Filter) (*walkResult, error) {
	if _, err := lstat(r.fd, StoreMarker); err == nil && !filter.Verbatim {
		return nil, errors.New("the directory is a store of runs, as it has " + StoreMarker)
	}
	if volume := r.fileSystem(); volume == unix.PROC_SUPER_MAGIC || volume == unix.SYSFS_MAGIC {
		return nil, errors.New("the directory is part of the kernel's /proc or /sys")
	}
	if filter.Project {
		if err := CheckNotHome(r.path, filter.Include); err != nil {
			return nil, err
		}
		r.git = gitView{}
	}
	v := Visitor{Visit: func(n *Node) (Verdict, error) { return filter.visit(r, n), nil }, Parallel: true}
	if filter.Project { // Such as a database's directory, which a container has made as another user.
		v.Unreadable = func(path string, cause error) error {
			if errors.Is(cause, fs.ErrPermission) && (r.ignores(path+"/") || r.ignores(path+"/any")) {
				return nil
			}
			return cause
		}
	}
	return r.walk(v)
}

// Selects reports whether the globs let a file in.
func (f *Filter) Selects(path string) bool {
	return (len(f.Include) == 0 || f.Include.Match(path)) && !f.Exclude.Match(path)
}

// fileSystem returns the magic number of the root's file system, or zero.
func (r *Root) fileSystem() int64 {
	var volume unix.Statfs_t
	_ = sys.Fstatfs(r.fd, &volume)
	return volume.Type
}

func (f *Filter) visit(r *Root, n *Node) Verdict {
	if f.SkipMounts && r.isMountPoint(n.Path) {
		return Skip
	}
	if f.Verbatim && n.Kind != Special {
		return Take
	}
	// A build's hard links only save space. As separate files they can be stored in a layer.
	n.Shared = n.Shared && !n.InDerived
	if f.SkipUnreadable && r.refuses(n) || f.Project && r.refuses(n) && r.ignoresAllOf(n) {
		return Exclude
	}
	// The copy belongs to the job, which can read all that the caller could.
	switch n.Kind {
	case File:
		n.Mode |= 0o400
	case Dir:
		n.Mode |= 0o500
	default:
	}
	return f.judge(r, n)
}

// isMountPoint reports whether something is mounted at path. It is false for a path that cannot be opened, and so cannot be copied.
func (r *Root) isMountPoint(path string) bool {
	fd, err := r.OpenAt(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return mount.IsPoint(fd, "")
}

// ignoresAllOf reports whether git ignores a file, or all that is in a directory.
func (r *Root) ignoresAllOf(n *Node) bool {
	if n.Kind == Dir {
		return r.ignores(n.Path+"/") || r.ignores(n.Path+"/any")
	}
	return r.ignores(n.Path)
}

// refuses reports whether permissions keep this process from reading a file or a directory. It asks only about unusual modes.
func (r *Root) refuses(n *Node) bool {
	var needed Mode = unix.R_OK
	if n.Kind == Dir {
		needed |= unix.X_OK
	}
	everyone := needed<<6 | needed
	return (n.Kind == Dir || n.Kind == File) && n.Mode&everyone != everyone && errors.Is(sys.Faccessat(r.fd, n.Path, uint32(needed), unix.AT_EACCESS), unix.EACCES)
}

func (f *Filter) judge(r *Root, n *Node) Verdict {
	included := len(f.Include) == 0 || f.Include.Match(n.Path)
	switch {
	case n.Kind == Special, n.Kind == FIFO:
		return Skip
	case f.Exclude.Match(n.Path), !included && (n.Kind != Dir || !f.Include.MayMatchBeneath(n.Path)):
		return Skip
	case !f.KeepDerived && n.Derived(), n.Holds(StoreMarker), n.Kind == Dir && isStaging(n.Name()):
		return Exclude
	case f.Project && n.Kind == Dir && IsSecret(n.Name()) && !f.AllowSecrets.MayMatchBeneath(n.Path) && !n.Holds(VenvMarker) && !r.tracksBeneath(n.Path):
		return TakeAlone
	case !f.Project && f.withholds(n):
		if n.Kind == Dir && f.AllowSecrets.MayMatchBeneath(n.Path) {
			return Pass
		}
		return Exclude
	case !included:
		return Pass
	}
	return Take
}

// withholds reports whether n is a secret that is not allowed.
func (f *Filter) withholds(n *Node) bool {
	if len(f.AllowSecrets) == 0 { // No walk enters a secret directory then, so the last name decides.
		return IsSecret(n.Name())
	}
	return IsSecret(n.Path) && !f.AllowSecrets.Match(n.Path)
}

// StoreMarker is the file that marks a directory as a store of runs.
const StoreMarker = "agent-runner-store.json"

// StagingPrefix starts the name of the directory in which an apply prepares its files. Snapshots leave it out.
const StagingPrefix = ".agent-runner-apply-"

func isStaging(name string) bool { return strings.HasPrefix(name, StagingPrefix) }

var (
	secretNames = []string{
		".env", ".ssh", ".aws", ".gcp", ".gnupg", ".kube", ".netrc", ".pypirc", ".git-credentials", "id_rsa", "id_ed25519",
	}
	envTemplates = []string{".example", ".sample", ".template", ".tmpl", ".tpl", ".dist", ".schema", ".schema.json", ".d.ts"}
	vcsNames     = []string{".git", ".hg", ".svn"}
	cacheNames   = []string{"node_modules", ".venv", "__pycache__", ".tox"}
)

// IsSecret reports whether path is, or lies in, a place where credentials are kept.
func IsSecret(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if slices.Contains(secretNames, name) {
			return true
		}
		isTemplate := func(suffix string) bool { return strings.HasSuffix(name, suffix) }
		if strings.HasPrefix(name, ".env.") && !slices.ContainsFunc(envTemplates, isTemplate) {
			return true
		}
	}
	return false
}

// IsVCS reports whether path is, or lies in, a version control system's data.
// It ignores case, as some file systems do.
func IsVCS(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if slices.ContainsFunc(vcsNames, func(vcs string) bool { return strings.EqualFold(name, vcs) }) {
			return true
		}
	}
	return false
}

// bookkeeping matches the files that git, Mercurial and Subversion write into their directories themselves.
var bookkeeping = Globs{"**/.{git,hg,svn}/{objects,lfs/objects,modules,worktrees,refs,logs,rr-cache,store,pristine," +
	"index,config,description,packed-refs,HEAD,*_HEAD,*_MSG,*_EDITMSG,hooks/*.sample}"}

// IsVCSBookkeeping reports whether path is version control data of a kind that nobody moves a file into, such as git's objects.
func IsVCSBookkeeping(path string) bool { return IsVCS(path) && bookkeeping.Match(path) }

// Derived reports whether the node is version control data or a cache.
func (n *Node) Derived() bool {
	name := n.Name()
	return slices.Contains(vcsNames, name) || slices.Contains(cacheNames, name) ||
		n.Path == "target" && n.Kind != File || n.Holds(CacheTag)
}

// CacheTag is the file that marks any directory as a cache.
const CacheTag = "CACHEDIR.TAG"

// VenvMarker is the file that marks a directory as a Python virtual environment.
const VenvMarker = "pyvenv.cfg"

// InCache reports whether a directory above path is a cache: by its name, or by the CacheTag that isTagged finds.
func InCache(path string, isTagged func(dir string) bool) bool {
	for dir := range Parents(path) {
		if _, name := Split(dir); slices.Contains(cacheNames, name) || dir == "target" || isTagged(dir) {
			return true
		}
	}
	return false
}

// Globs are patterns that may contain `**`. A pattern that matches a directory covers everything in it.
type Globs []string

// Match reports whether a pattern matches path or a directory above it.
func (g Globs) Match(path string) bool {
	for ; path != "" && len(g) > 0; path, _ = Split(path) {
		if slices.ContainsFunc(g, func(pattern string) bool { return doublestar.MatchUnvalidated(pattern, path) }) {
			return true
		}
	}
	return false
}

// MayMatchBeneath reports whether a path in dir could match. It errs towards true.
func (g Globs) MayMatchBeneath(dir string) bool {
	return g.Match(dir) || slices.ContainsFunc(g, func(pattern string) bool {
		for name := range strings.SplitSeq(dir, "/") {
			first, rest, more := strings.Cut(pattern, "/")
			if strings.Contains(first, "**") || strings.ContainsAny(first, `{[\`) {
				return true // Any of these may span a slash.
			}
			if !more || !doublestar.MatchUnvalidated(first, name) {
				return false
			}
			pattern = rest
		}
		return true
	})
}
