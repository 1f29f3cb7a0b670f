package files

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	newFileMode      = 0o644
	newDirectoryMode = 0o755
)

// Write replaces a file beneath root in one step, and makes the directories above it. The file's hard links
// beneath all, which holds root, stay its links. Two writes to the same files must not run at once.
//
// admit is called once before anything changes, with the bytes that the workspace will
// gain, which are negative if it shrinks. Its error is returned as it is.
func Write(root, all *fstree.Root, p rpc.WriteParams, admit func(growthBytes int64) error) (*rpc.FileInfo, error) {
	data, err := DataOf(p.Content, p.Data)
	if err != nil {
		return nil, err
	}
	at, err := locate(root, p.Path)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(p.Path, "/") {
		return nil, invalid("path", "name a file: the directories above it are made", "%q ends in a slash", p.Path)
	}
	old, err := replaced(root, all, at.Path)
	if err != nil {
		return nil, explain(p.Path, err)
	}
	mode := old.mode
	switch {
	case p.Executable == nil:
	case *p.Executable:
		mode |= unix.S_IXUSR | mode&0o044>>2 // Whoever may read the file may execute it.
	default:
		mode &^= 0o111
	}
	if err := admit(int64(len(data)) - old.space); err != nil {
		return nil, err
	}
	entry, err := install(root, at.Path, data, mode, old.links)
	if err != nil {
		return nil, explain(p.Path, err)
	}
	entry.Path = at.Shown
	return new(Describe(&entry)), nil
}

// An oldFile is what a write replaces, if anything.
type oldFile struct {
	mode  uint32
	space int64 // the bytes that come free
	links links
}

// links are all the names of a file that has several.
type links struct {
	root  *fstree.Root
	paths []string
}

func replaced(root, all *fstree.Root, actual string) (oldFile, error) {
	st, err := stat(root, actual)
	if errors.Is(err, fs.ErrNotExist) {
		return oldFile{mode: newFileMode}, nil
	}
	if err == nil {
		err = regular(&st)
	}
	if err != nil {
		return oldFile{}, err
	}
	if st.Mode&unix.S_IWUSR == 0 { // A rename would ignore the mode.
		return oldFile{}, errReadOnly
	}
	old := oldFile{mode: st.Mode & 0o777, space: min(st.Size, st.Blocks*512), links: links{root: all}} // Holes take no room.
	if st.Nlink > 1 {
		old.links.paths, err = all.NamesOf(&st)
	}
	return old, err
}

// install puts a new file at actual, and under the old file's other names. It never writes into the
// old file, not even to keep its links: a crash or a full disk would leave half of it.
func install(root *fstree.Root, actual string, data []byte, mode uint32, links links) (fstree.Entry, error) {
	dir, name := fstree.Split(actual)
	parent, err := makeDirectory(root, dir)
	if err != nil {
		return fstree.Entry{}, err
	}
	defer parent.Close()
	const hiddenPrefix = ".task_env_write_"
	draft, err := atomicfs.NewDraft(int(parent.Fd()), hiddenPrefix)
	if err != nil {
		return fstree.Entry{}, err
	}
	defer draft.Close()
	st, err := fill(draft, data, mode)
	if err == nil {
		err = draft.Stage()
	}
	if err == nil && len(links.paths) > 0 {
		err = links.root.Relink(draft.FD(), links.paths, hiddenPrefix+rand.Text())
	}
	if err == nil {
		err = draft.Commit(name)
	}
	if err != nil {
		return fstree.Entry{}, err
	}
	return fstree.Entry{Kind: fstree.File, Mode: fstree.Mode(mode), Size: int64(len(data)), MTime: st.Mtim.Nano()}, parent.Sync()
}

// fill gives a draft its content and its mode, and syncs it.
func fill(draft *atomicfs.Draft, data []byte, mode uint32) (st unix.Stat_t, err error) {
	if _, err := draft.Write(data); err != nil {
		return st, err
	}
	err = errors.Join(sys.Fchmod(draft.FD(), mode), sys.Fsync(draft.FD()), sys.Fstat(draft.FD(), &st))
	return st, err
}

// makeDirectory opens a directory, after making it and those above it where they are missing.
func makeDirectory(root *fstree.Root, actual string) (*os.File, error) {
	made, err := openDirectory(root, actual)
	if actual == "" || !errors.Is(err, fs.ErrNotExist) {
		return made, err
	}
	dir, name := fstree.Split(actual)
	parent, err := makeDirectory(root, dir)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	switch err := sys.Mkdirat(int(parent.Fd()), name, newDirectoryMode); {
	case errors.Is(err, unix.EEXIST):
		return openDirectory(root, actual)
	case err != nil:
		return nil, err
	}
	if made, err = openDirectory(root, actual); err != nil {
		return nil, err
	}
	if err := errors.Join(made.Chmod(newDirectoryMode), parent.Sync()); err != nil { // whatever the umask
		made.Close()
		return nil, err
	}
	return made, nil
}

// Remove deletes a file, a directory, or a symlink and not what that leads to. Hidden
// paths in a directory stay, and are an error. admit is called once before anything
// changes, and its error is returned as it is.
func Remove(root *fstree.Root, p rpc.RemoveParams, admit func() error) error {
	asked, err := clean(p.Path)
	if err != nil {
		return err
	}
	if asked == "" {
		return invalid("path", "name something in the workspace, or delete the workspace", "is the workspace's top")
	}
	dir, name := fstree.Split(asked)
	if dir, err = resolve(root, dir); err == nil {
		err = removable(root, fstree.Join(dir, name), p.Recursive)
	}
	if err != nil {
		return explain(p.Path, err)
	}
	if err := admit(); err != nil {
		return err
	}
	return explain(p.Path, remove(root, fstree.Join(dir, name), p.Recursive))
}

func removable(root *fstree.Root, actual string, recursive bool) error {
	entry, err := root.Stat(actual)
	if errors.Is(err, unix.EINVAL) { // The entry was a symlink until its target was asked for.
		return unix.ELOOP
	}
	if err != nil || entry.Kind != fstree.Dir || recursive {
		return err
	}
	if dir, err := openDirectory(root, actual); err == nil { // otherwise the removal reports the error
		defer dir.Close()
		if names, _ := dir.Readdirnames(1); len(names) > 0 {
			return unix.ENOTEMPTY
		}
	}
	return nil
}

func remove(root *fstree.Root, actual string, recursive bool) error {
	err := root.Remove(actual, func(name string) bool { return !recursive || hidden(name) })
	switch {
	case !recursive && errors.Is(err, fstree.ErrSpared):
		return unix.ENOTEMPTY
	case errors.Is(err, unix.ENOTEMPTY):
		return errRefilled
	}
	return err
}
