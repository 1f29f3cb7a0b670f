package apply

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A transaction first writes every new file into a staging folder, then moves
// the old ones there and the new ones out. Each move can be undone.
type transaction struct {
	root    *fstree.Root
	staging string // relative to root
	path    string // of staging
	undo    []func() error
}

func begin(root *fstree.Root, dir string) (*transaction, error) {
	t := &transaction{root: root, staging: ".agent-runner-apply-" + rand.Text()[:8]}
	t.path = filepath.Join(dir, t.staging)
	if err := unix.Mkdirat(root.FD(), t.staging, 0o700); err != nil {
		return nil, fmt.Errorf("nothing was applied: cannot write in %s: %w", dir, err)
	}
	return t, nil
}

// finish commits, or rolls back if there was an error.
func (t *transaction) finish(cause error) error {
	if cause == nil {
		return fstree.Remove(t.path)
	}
	for _, undo := range slices.Backward(t.undo) {
		if err := undo(); err != nil {
			return fmt.Errorf("%w; and undoing failed, so the old files are in %s: %w", cause, t.path, err)
		}
	}
	if rpc.CodeOf(cause) != rpc.CodeConflict {
		cause = fmt.Errorf("nothing was applied: %w", cause)
	}
	return errors.Join(cause, fstree.Remove(t.path))
}

func (t *transaction) staged(kind string, i int) string {
	return t.staging + "/" + kind + strconv.Itoa(i)
}

func (t *transaction) run(changes []rpc.FileChange, fetch Fetch) error {
	for i := range changes {
		if err := t.stage(&changes[i], t.staged("new", i), fetch); err != nil {
			return err
		}
	}
	// All the old go first: a file may give way to a folder, or a folder to a file.
	for i, change := range changes {
		if err := t.retire(&change, t.staged("old", i)); err != nil {
			return err
		}
	}
	needed := foldersNeeded(changes)
	for _, change := range changes {
		if change.After == nil {
			t.pruneAbove(change.ExactPath(), needed)
		}
	}
	for i, change := range changes {
		if err := t.install(&change, t.staged("new", i)); err != nil {
			return err
		}
	}
	return nil
}

func (t *transaction) stage(change *rpc.FileChange, staged string, fetch Fetch) (err error) {
	switch {
	case change.After == nil:
		return nil
	case change.After.Kind == rpc.KindSymlink:
		var target strings.Builder
		if err = fetch(&target, change.After.SHA256); err == nil {
			err = unix.Symlinkat(target.String(), t.root.FD(), staged)
		}
	default:
		err = t.stageFile(change, staged, fetch)
	}
	if err != nil {
		return err
	}
	if got, err := stateAt(t.root, staged); err != nil || got == nil || got.SHA256 != change.After.SHA256 {
		return errors.Join(fmt.Errorf("the stored copy of %q is damaged", change.Path), err)
	}
	return nil
}

func (t *transaction) stageFile(change *rpc.FileChange, staged string, fetch Fetch) error {
	executable := change.After.Kind == rpc.KindExecutable
	mode := uint32(0o666) // less the umask
	if executable {
		mode = 0o777
	}
	fd, err := t.root.OpenAt(staged, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, mode)
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), change.Path)
	if change.Before != nil && change.Before.Kind != rpc.KindSymlink {
		err = t.inherit(fd, change, executable)
	}
	return errors.Join(err, fetch(f, change.After.SHA256), f.Close())
}

// inherit gives a new file the old one's permissions and, where we may, its owner.
func (t *transaction) inherit(fd int, change *rpc.FileChange, executable bool) error {
	old, err := t.root.OpenAt(change.ExactPath(), unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer unix.Close(old)
	var st unix.Stat_t
	if err := unix.Fstat(old, &st); err != nil {
		return err
	}
	mode := st.Mode & 0o777
	if change.Before.Kind != change.After.Kind {
		if mode &^= 0o111; executable {
			mode |= 0o100 | mode&0o044>>2
		}
	}
	_ = unix.Fchown(fd, int(st.Uid), int(st.Gid))
	return unix.Fchmod(fd, mode)
}

// retire moves the old file away, and looks at it again: it may have been edited since the check.
func (t *transaction) retire(change *rpc.FileChange, kept string) error {
	if change.Before == nil {
		return nil
	}
	if err := t.move(change.ExactPath(), kept); err != nil {
		return err
	}
	if now, err := stateAt(t.root, kept); err != nil || !same(now, change.Before) {
		return conflict([]string{strconv.Quote(change.Path)})
	}
	return nil
}

// foldersNeeded returns the folders that will hold a new file. One that was
// pruned and made again would lose its mode and owner.
func foldersNeeded(changes []rpc.FileChange) map[string]bool {
	needed := map[string]bool{}
	for _, change := range changes {
		for dir, _ := fstree.Split(change.ExactPath()); dir != "" && change.After != nil; dir, _ = fstree.Split(dir) {
			needed[dir] = true
		}
	}
	return needed
}

// pruneAbove removes the folders that a deletion has left empty, as git does.
func (t *transaction) pruneAbove(path string, needed map[string]bool) {
	if dir, _ := fstree.Split(path); dir != "" && !needed[dir] && t.prune(dir) {
		t.pruneAbove(dir, needed)
	}
}

// prune moves a folder away if it is empty, so that an undo brings back its mode too.
func (t *transaction) prune(dir string) bool {
	fd, err := t.root.OpenAt(dir, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return false
	}
	f := os.NewFile(uintptr(fd), dir)
	defer f.Close()
	_, err = f.Readdirnames(1)
	return errors.Is(err, io.EOF) && t.move(dir, t.staged("folder", len(t.undo))) == nil
}

// pruneAll moves a folder away if it holds only folders, which no change lists.
func (t *transaction) pruneAll(dir string) bool {
	fd, err := t.root.OpenAt(dir, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return false
	}
	f := os.NewFile(uintptr(fd), dir)
	names, _ := f.Readdirnames(-1) // prune notices what this misses
	f.Close()
	stays := func(name string) bool { return !t.pruneAll(fstree.Join(dir, name)) }
	return !slices.ContainsFunc(names, stays) && t.prune(dir)
}

func (t *transaction) install(change *rpc.FileChange, staged string) error {
	if change.After == nil {
		return nil
	}
	path := change.ExactPath()
	dir, _ := fstree.Split(path)
	err := t.makeFolder(dir)
	if err == nil {
		t.pruneAll(path)
		err = t.move(staged, path)
	}
	switch {
	case errors.Is(err, unix.ELOOP):
		return fmt.Errorf("%q lies behind a symlink", change.Path)
	case errors.Is(err, fs.ErrExist), errors.Is(err, unix.ENOTDIR):
		return conflict([]string{strconv.Quote(change.Path)})
	}
	return err
}

func (t *transaction) makeFolder(dir string) error {
	fd, err := t.root.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err == nil {
		return unix.Close(fd)
	}
	if !errors.Is(err, fs.ErrNotExist) || dir == "" {
		return err
	}
	parent, _ := fstree.Split(dir)
	if err := t.makeFolder(parent); err != nil {
		return err
	}
	staged := t.staged("folder", len(t.undo))
	if err := unix.Mkdirat(t.root.FD(), staged, 0o777); err != nil {
		return err
	}
	return t.move(staged, dir)
}

func (t *transaction) move(from, to string) error {
	err := t.rename(from, to)
	if err == nil {
		t.undo = append(t.undo, func() error { return t.rename(to, from) })
	}
	return err
}

// rename fails with fs.ErrExist rather than replace anything.
func (t *transaction) rename(from, to string) error {
	fromDir, fromName := fstree.Split(from)
	toDir, toName := fstree.Split(to)
	source, err := t.root.OpenAt(fromDir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(source)
	target, err := t.root.OpenAt(toDir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	return unix.Renameat2(source, fromName, target, toName, unix.RENAME_NOREPLACE)
}
