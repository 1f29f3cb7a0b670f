package fstree

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A Root is the open root of a tree.
type Root struct{ fd int }

// OpenRoot opens the folder at path, following symlinks to it.
func OpenRoot(path string) (*Root, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &Root{fd}, nil
}

// Close releases the folder.
func (f *Root) Close() error { return unix.Close(f.fd) }

// FD returns the folder's descriptor, which stays the Root's.
func (f *Root) FD() int { return f.fd }

// OpenAt opens a path beneath the folder, "" being the folder itself. It fails
// with ELOOP where any part of the path is a symlink.
func (f *Root) OpenAt(path string, flags int, mode uint32) (int, error) {
	if path == "" {
		path = "."
	}
	how := unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC), Mode: uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	}
	for {
		fd, err := unix.Openat2(f.fd, path, &how)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return -1, &fs.PathError{Op: "open", Path: path, Err: err}
		}
		return fd, nil
	}
}

// Stat describes what is at a path, without following it.
func (f *Root) Stat(path string) (Entry, error) {
	dir, name := Split(path)
	parent, err := f.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return Entry{}, err
	}
	defer unix.Close(parent)
	return statAt(parent, name, path)
}

func statAt(parent int, name, path string) (Entry, error) {
	var st unix.Stat_t
	if err := unix.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return Entry{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	e := Entry{Path: path, Kind: Special, MTime: st.Mtim.Nano(), Stamp: stampOf(&st)}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		e.Kind = Dir
	case unix.S_IFREG:
		e.Kind, e.Size, e.Exec = File, st.Size, st.Mode&unix.S_IXUSR != 0
	case unix.S_IFLNK:
		target := make([]byte, MaxPath)
		n, err := unix.Readlinkat(parent, name, target)
		if errors.Is(err, unix.EINVAL) { // the link that stat saw has gone, and something else has its name
			err = unix.ENOENT
		}
		if err != nil {
			return Entry{}, &fs.PathError{Op: "readlink", Path: path, Err: err}
		}
		e.Kind, e.Target = Symlink, string(target[:n])
	}
	return e, nil
}

func stampOf(st *unix.Stat_t) Stamp { return Stamp{st.Dev, st.Ino, st.Ctim.Nano()} }

func openDir(parent int, name string) (*os.File, error) {
	fd, err := unix.Openat(parent, name, listFlags, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}
