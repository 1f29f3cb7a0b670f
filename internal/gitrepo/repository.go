package gitrepo

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A repository is a work tree and git's data for it.
type repository struct {
	workTree string
	gitDir   string
	private  bool        // see Status.PrivateUmask
	outer    *repository // the repository that this one is nested in, or nil
	index    func() (*Index, error)
	settings func() (settings, error)
}

// settings are the ignore settings that apply to a whole work tree.
type settings struct {
	rules      []rule // the user's global rules, then those of info/exclude
	ignoreCase bool
}

// repositoryAt returns the repository whose work tree is dir, or nil.
func (t *Tree) repositoryAt(dir string) *repository {
	gitDir := path.Join(dir, ".git")
	st, found := t.files.stat(gitDir)
	if !found || len(dir) < len(t.top) && !t.trusts(st.Uid) {
		return nil
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR { // a submodule, or a linked work tree
		target, found := strings.CutPrefix(t.files.line(gitDir), "gitdir: ")
		if !found {
			return nil
		}
		gitDir = Resolve(dir, target)
	}
	head, found := t.files.stat(gitDir + "/HEAD")
	if !found {
		return nil
	}
	return &repository{
		workTree: dir, gitDir: gitDir, private: head.Mode&0o077 == 0,
		index:    sync.OnceValues(func() (*Index, error) { return t.readIndex(gitDir) }),
		settings: sync.OnceValues(func() (settings, error) { return t.readSettings(dir, gitDir) }),
	}
}

// trusts reports whether a repository with this owner counts if it lies above the Tree's directory. Not every owner
// does, because anyone can create /tmp/.git.
func (t *Tree) trusts(owner uint32) bool {
	top, found := t.files.stat(t.top)
	return int(owner) == os.Geteuid() || found && owner == top.Uid
}

// Resolve returns the clean path that a name in one of git's files stands for, if a relative one starts at dir.
func Resolve(dir, target string) string {
	target = strings.TrimRight(target, "\r\n")
	if path.IsAbs(target) {
		return path.Clean(target)
	}
	return path.Join(dir, target)
}

func (t *Tree) readIndex(gitDir string) (*Index, error) {
	read := func(name string) (string, error) { return t.files.read(gitDir+"/"+name, 0, MaxIndex) }
	content, err := read("index")
	if err != nil || content == "" { // A new repository has no index.
		return &Index{}, err
	}
	index, err := ParseIndex(content, read)
	if err == nil {
		err = t.files.spend(index.expanded, MaxIndex)
	}
	if err != nil {
		return nil, fmt.Errorf("%s/index: %w", gitDir, err)
	}
	return index, nil
}

func (t *Tree) readSettings(workTree, gitDir string) (settings, error) {
	common := t.commonDir(gitDir)
	all, err := t.readConfigs(t.configsOf(gitDir), gitDir)
	if err != nil {
		return settings{}, err
	}
	global, err := t.files.rules(t.namedFile(all, "excludesfile", "ignore", workTree), 0)
	if err != nil {
		return settings{}, err
	}
	local, err := t.files.rules(common+"/info/exclude", 0)
	ignoreCase, _ := coreValue(all, "ignorecase")
	return settings{append(global, local...), isTrue(ignoreCase)}, err
}

func (t *Tree) commonDir(gitDir string) string {
	return Resolve(gitDir, t.files.line(gitDir+"/commondir"))
}

// Repository returns the top of the work tree that the Tree's directory lies in, and the git directory that has its
// objects. Both are empty if there is none.
func (t *Tree) Repository() (workTree, commonDir string) {
	if repo := t.directory(t.top).repo; repo != nil {
		return repo.workTree, t.commonDir(repo.gitDir)
	}
	return "", ""
}

// Bounds on what a Tree reads.
const (
	// MaxIndex is the size of the largest index, which has room for about two million paths.
	MaxIndex = 256 << 20
	maxText  = 4 << 20
	maxTotal = 2 * MaxIndex
)

var errTooLarge = errors.New("it is too large")

// files opens absolute paths, either in the host's file system or with one directory as the root.
type files struct {
	root  int // unix.AT_FDCWD for the host's tree
	spent int64
}

func (f *files) open(path string, flags int) (fd int, err error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_NO_MAGICLINKS}
	if f.root != unix.AT_FDCWD {
		how.Resolve |= unix.RESOLVE_IN_ROOT
	}
	for range 100 { // EAGAIN means that something, anywhere, was renamed during the lookup.
		fd, err = sys.Openat2(f.root, path, &how)
		if !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return fd, err
}

func (f *files) stat(path string) (st unix.Stat_t, found bool) {
	fd, err := f.open(path, unix.O_PATH)
	if err != nil {
		return st, false
	}
	defer unix.Close(fd)
	err = sys.Fstat(fd, &st)
	return st, err == nil
}

// read returns a file's content. A file that cannot be opened, or is not regular, reads as empty.
func (f *files) read(path string, flags int, limit int64) (string, error) {
	fd, err := f.open(path, flags|unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return "", nil // git ignores such a file too.
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return "", err
	}
	if err := f.spend(info.Size(), limit); err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	var content strings.Builder
	content.Grow(int(info.Size()))
	_, err = io.Copy(&content, io.LimitReader(file, info.Size()))
	return content.String(), err
}

// spend accounts for memory that the Tree is about to take.
func (f *files) spend(size, limit int64) error {
	if size > limit || f.spent+size > maxTotal {
		return errTooLarge
	}
	f.spent += size
	return nil
}

// line returns the content of a one-line file, such as one that holds a path, or "" if it cannot be read.
func (f *files) line(path string) string {
	content, _ := f.read(path, 0, 2*unix.PathMax)
	return strings.TrimRight(content, "\r\n")
}
