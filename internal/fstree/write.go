package fstree

import (
	"errors"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Create makes e, whose folder must exist, and returns the stamp of a file.
// content is read for files only. A folder's time is left for SetFolderTimes, since
// filling the folder changes it.
func (f *Root) Create(e *Entry, content io.Reader) (Stamp, error) {
	return f.create(e, content, false)
}

// CreateExact is Create with the modes that a umask of 022 gives, whatever this process has.
func (f *Root) CreateExact(e *Entry, content io.Reader) error {
	_, err := f.create(e, content, true)
	return err
}

func (f *Root) create(e *Entry, content io.Reader, exact bool) (Stamp, error) {
	if e.Kind == File {
		return f.createFile(e, content, exact)
	}
	return Stamp{}, f.inParent("create", e.Path, func(parent int, name string) error {
		switch e.Kind {
		case Dir:
			if err := unix.Mkdirat(parent, name, 0o755); err != nil || !exact {
				return err
			}
			return unix.Fchmodat(parent, name, 0o755, 0)
		case Symlink:
			if err := unix.Symlinkat(e.Target, parent, name); err != nil {
				return err
			}
			return setTime(parent, name, e.MTime)
		default:
			return unix.EINVAL
		}
	})
}

// SetFolderTimes gives the folders among entries their modification times.
func (f *Root) SetFolderTimes(entries []Entry) error {
	for i := range entries {
		e := &entries[i]
		if e.Kind != Dir {
			continue
		}
		set := func(parent int, name string) error { return setTime(parent, name, e.MTime) }
		if err := f.inParent("set the time of", e.Path, set); err != nil {
			return err
		}
	}
	return nil
}

func (f *Root) createFile(e *Entry, content io.Reader, exact bool) (Stamp, error) {
	mode := uint32(0o644)
	if e.Exec {
		mode = 0o755
	}
	fd, err := f.OpenAt(e.Path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, mode)
	if err != nil {
		return Stamp{}, err
	}
	out := &file{fd: fd}
	var st unix.Stat_t
	if _, err = Copy(out, content); err == nil {
		err = errors.Join(setFileTime(fd, e.MTime), unix.Fstat(fd, &st))
	}
	if err == nil && exact && st.Mode&0o777 != mode {
		err = unix.Fchmod(fd, mode)
	}
	if err = errors.Join(err, out.Close()); err != nil {
		return Stamp{}, &fs.PathError{Op: "write", Path: e.Path, Err: err}
	}
	return stampOf(&st), nil
}

func (f *Root) inParent(op, path string, do func(parent int, name string) error) error {
	dir, name := Split(path)
	parent, err := f.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	if err := do(parent, name); err != nil {
		return &fs.PathError{Op: op, Path: path, Err: err}
	}
	return nil
}

func times(mtime int64) []unix.Timespec {
	return []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(mtime)}
}

func setTime(parent int, name string, mtime int64) error {
	return unix.UtimesNanoAt(parent, name, times(mtime), unix.AT_SYMLINK_NOFOLLOW)
}

func setFileTime(fd int, mtime int64) error {
	return unix.UtimesNanoAt(fd, "", times(mtime), unix.AT_EMPTY_PATH)
}

// Move renames within the tree. It fails with fs.ErrExist rather than replace anything.
func (f *Root) Move(from, to string) error {
	return f.inParent("move", from, func(fromParent int, fromName string) error {
		return f.inParent("onto", to, func(toParent int, toName string) error {
			err := unix.Renameat2(fromParent, fromName, toParent, toName, unix.RENAME_NOREPLACE)
			if !errors.Is(err, unix.EINVAL) {
				return err
			}
			if _, err := statAt(toParent, toName, to); err == nil { // NFS lacks the flag
				return unix.EEXIST
			}
			return unix.Renameat(fromParent, fromName, toParent, toName)
		})
	})
}
