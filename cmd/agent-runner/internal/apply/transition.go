package apply

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A step changes one path from one node to another. A step with two equal nodes names a read-only directory in which
// other steps work, or another name of a hard-linked file.
type step struct {
	Path     string
	From, To node
	// Mount is the highest directory on the path's file system. New files are staged there, as no rename can cross it.
	Mount string
}

func (s *step) changes() bool { return !s.From.same(s.To) }

// inPlace reports whether the step needs no new file: at most the mode changes, and the file has no other names.
func (s *step) inPlace() bool {
	return s.From.sameContent(s.To) && (s.From.Inode == inode{} || !s.changes())
}

// changesRights reports whether the step's new node has a group or an ACL of its own, and not those of the old.
func (s *step) changesRights() bool {
	return s.To.Owner != nil && (s.From.Kind != s.To.Kind || !sameRights(s.From.Owner, s.To.Owner))
}

// workingMode is a directory's mode while steps work in it: open to its owner, and to others no more than before or after.
func (s *step) workingMode() uint32 {
	mode := uint32(permissions)
	for _, n := range []node{s.From, s.To} {
		if n.isDir() {
			mode &= n.Mode
		}
	}
	return mode | 0o700
}

func reversed(steps []step) []step {
	back := slices.Clone(steps)
	for i := range back {
		back[i].From, back[i].To = back[i].To, back[i].From
	}
	return back
}

// beforeWrite is called before each system call that changes the directory or its journal. Tests kill an apply there.
var beforeWrite = func() {}

// A transition executes each of its steps that is still due. It decides that from the files on disk and records no
// progress, so it can run again, in either direction, after being killed at any point. It spares a path that matches
// neither node of its step.
type transition struct {
	tree
	steps    []step // in the order of fstree.Compare
	staging  string // the name of the staging directory at the top of each mount
	contents contents
	// sparesRefused is set for the undo of a live job, which may have written into a file that the user has no right to replace.
	sparesRefused bool
	// mustComplete is set for the reversal of an apply, which blocks all others until it has ended. It narrows a file that another transition would refuse.
	mustComplete bool

	due    []bool
	modes  map[int]uint32 // the permissions with which each directory is to be left
	spared map[string]bool
	// retouched has the directories whose mode, group or ACL someone else has changed. They keep those.
	retouched map[int]bool
	// refused says why each path was spared for lack of rights, and narrowed what has become of each whose group could not be kept.
	refused, narrowed map[string]string
}

// run executes the transition, and returns the paths that it spared.
func (t *transition) run(ctx context.Context) (spared map[string]bool, _ error) {
	t.due, t.modes, t.spared = make([]bool, len(t.steps)), map[int]uint32{}, map[string]bool{}
	t.retouched, t.refused, t.narrowed = map[int]bool{}, map[string]string{}, map[string]string{}
	// Additions come before deletions, so that a moved file is always in one of its two places.
	down, up := slices.All[[]step], slices.Backward[[]step]
	pass := func(order func([]step) iter.Seq2[int, step], do func(int, *step) error) func() error {
		return func() error {
			for i, s := range order(t.steps) {
				if err := context.Cause(ctx); err != nil {
					return err
				}
				if err := t.spareOrFail(i, do(i, &s)); err != nil {
					return err
				}
			}
			return nil
		}
	}
	for _, phase := range []func() error{
		t.rescueEdits, t.removeStaging, pass(down, t.inspect), func() error { return t.stage(ctx) },
		pass(down, t.put), pass(up, t.remove), pass(up, t.closeDirectory), t.removeStaging, t.sync,
	} {
		if err := phase(); err != nil {
			return nil, err
		}
	}
	return t.spared, nil
}

var errEdited = errors.New("edited meanwhile")

// spareOrFail handles an error of step i. If the error only shows that someone else has changed the path, or is one that the
// transition passes over, the path is spared. Any other error is returned.
func (t *transition) spareOrFail(i int, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, errEdited), errors.Is(err, fs.ErrExist), fstree.Gone(err): // ErrExist also matches ENOTEMPTY.
		t.spare(i)
	case t.passesOver(err):
		t.refuse(i, err)
	default:
		return &fs.PathError{Op: "write", Path: t.steps[i].Path, Err: errnoOf(err)}
	}
	return nil
}

// passesOver reports whether an error is a lack of rights for which this transition spares a path.
func (t *transition) passesOver(err error) bool {
	_, isGroup := errors.AsType[groupError](err)
	return t.sparesRefused && (errors.Is(err, fs.ErrPermission) || isGroup)
}

func (t *transition) refuse(i int, cause error) {
	t.spare(i)
	if path := t.steps[i].Path; t.spared[path] {
		t.refused[path] = errnoOf(cause).Error()
	}
}

func (t *transition) spare(i int) {
	t.due[i] = false
	if s := &t.steps[i]; s.changes() {
		t.spared[s.Path] = true
		delete(t.narrowed, s.Path)
	}
}

// errnoOf returns the bare errno in err, if any, without the paths of descriptors and staged files.
func errnoOf(err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return err
}

// inspect decides whether a step is due. If the path is a directory, inspect makes it writable for the other steps.
func (t *transition) inspect(i int, s *step) error {
	now, err := t.lookup(s.Path)
	switch {
	case err != nil:
		return err
	case now.isDir() && (s.From.isDir() || s.To.isDir()):
		t.due[i] = !s.To.isDir()
		t.retouched[i] = s.From.isDir() && !sameRights(s.From.Owner, now.Owner)
		return t.openDirectory(i, s, now.Mode&permissions)
	case now.same(s.To):
	case now.is(s.From), !now.exists() && s.From.isDir() != s.To.isDir(): // A file and a directory trade places in two moves.
		t.due[i] = true
	case !now.is(s.To):
		return errEdited
	}
	return nil
}

func (t *transition) openDirectory(i int, s *step, found uint32) (edited error) {
	working := s.workingMode()
	switch ours := !s.From.isDir() || found == working || found == s.From.Mode&permissions; {
	case s.To.Umask:
		return nil
	case !ours || s.From.Umask:
		t.modes[i], t.retouched[i], working = found, true, found|0o700
		if s.To.isDir() && found != s.To.Mode&permissions {
			edited = errEdited
		}
	case s.To.isDir():
		t.modes[i] = s.To.Mode & permissions
	default:
		t.modes[i] = s.From.Mode & permissions // The directory stays if it is not empty in the end.
	}
	if err := t.chmod(s.Path, working); err != nil {
		return err
	}
	return edited
}

// put creates a step's directory or puts its file in place. A file that replaces a directory is left to remove.
func (t *transition) put(i int, s *step) error {
	switch {
	case !t.due[i] || !s.To.exists() || s.From.isDir() && !s.To.isDir():
		return nil
	case s.To.isDir():
		return t.makeDirectory(i, s)
	case s.inPlace() && s.changesRights():
		return t.restoreRights(s)
	case s.inPlace():
		return t.chmod(s.Path, s.To.Mode)
	case !s.From.exists():
		return t.rename(t.slot(ready, i), s.Path, unix.RENAME_NOREPLACE)
	}
	return t.displace(i, s, func(slot string) error { return t.rename(slot, s.Path, unix.RENAME_EXCHANGE) })
}

// makeDirectory creates a directory in place, so that it inherits its parent's group, setgid bit and default ACL.
func (t *transition) makeDirectory(i int, s *step) error {
	if s.From.exists() {
		if err := t.removeFile(i, s); err != nil && !fstree.Gone(err) {
			return err
		}
	}
	if !s.To.Umask {
		t.modes[i] = s.To.Mode & permissions
	}
	err := t.inParent(s.Path, func(parent int, name string) error { return sys.Mkdirat(parent, name, s.workingMode()) })
	if err != nil {
		delete(t.modes, i)
	}
	return err
}

// remove deletes what a step deletes, and puts a file where a directory was.
func (t *transition) remove(i int, s *step) error {
	switch {
	case !t.due[i] || s.To.isDir():
		return nil
	case s.From.isDir():
		err := t.inParent(s.Path, func(parent int, name string) error { return sys.Unlinkat(parent, name, unix.AT_REMOVEDIR) })
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		delete(t.modes, i)
		if s.To.exists() {
			return t.rename(t.slot(ready, i), s.Path, unix.RENAME_NOREPLACE)
		}
	case !s.To.exists():
		return t.removeFile(i, s)
	}
	return nil
}

func (t *transition) removeFile(i int, s *step) error {
	return t.displace(i, s, func(slot string) error { return t.rename(s.Path, slot, unix.RENAME_NOREPLACE) })
}

// displace calls move to rename the old file into the step's slot, and checks its content there, where nobody can write
// to it by name any more. A file that has been edited is put back.
func (t *transition) displace(i int, s *step, move func(slot string) error) error {
	slot := t.slot(ready, i)
	err := move(slot)
	if errors.Is(err, errNoExchange) { // Without an exchange, the check has to come before the rename.
		now, err := t.lookup(s.Path)
		if err != nil || !now.is(s.From) {
			return errors.Join(errEdited, err)
		}
		return t.rename(slot, s.Path, 0)
	}
	if err != nil {
		return err
	}
	old, err := t.lookup(slot)
	if err == nil && old.sameContent(s.From) {
		return nil
	}
	if err := t.putBack(i); err != nil {
		return err
	}
	return errEdited
}

// closeDirectory gives a directory its final mode. After an undo it also has its owner back.
func (t *transition) closeDirectory(i int, s *step) error {
	mode, isOpen := t.modes[i]
	switch {
	case !isOpen:
		return nil
	case s.To.isDir() && s.changesRights() && !t.retouched[i]:
		return t.restoreRights(s)
	}
	return t.chmod(s.Path, mode)
}

// chmod sets a path's permissions, and keeps its setgid and sticky bits.
func (t tree) chmod(path string, mode uint32) error {
	return t.withFD(path, func(fd int) error {
		var st unix.Stat_t
		if err := sys.Fstat(fd, &st); err != nil || (st.Mode^mode)&permissions == 0 {
			return err
		}
		beforeWrite()
		return sys.Chmod(sys.PathOf(fd), st.Mode&^(unix.S_IFMT|permissions)|mode&permissions)
	})
}

func (t tree) inParent(path string, write func(parent int, name string) error) error {
	dir, name := fstree.Split(path)
	return t.withFD(dir, func(parent int) error {
		beforeWrite()
		return write(parent, name)
	})
}

var errNoExchange = errors.New("the file system cannot exchange two names")

func (t tree) rename(from, to string, flags uint) error {
	dir, fromName := fstree.Split(from)
	return t.withFD(dir, func(fromParent int) error {
		return t.inParent(to, func(toParent int, toName string) error {
			err := sys.Renameat2(fromParent, fromName, toParent, toName, flags)
			switch { // Some file systems, such as NFS, support neither flag.
			case !errors.Is(err, unix.EINVAL):
				return err
			case flags == unix.RENAME_EXCHANGE:
				return errNoExchange
			case sys.Fstatat(toParent, toName, new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW) == nil:
				return unix.EEXIST
			}
			return sys.Renameat(fromParent, fromName, toParent, toName)
		})
	})
}
