package layout

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

// GraftOnto makes room for new names in a read-only directory. It covers the directory with an empty file system,
// and binds into that each entry that keep accepts.
func GraftOnto(dir string, keep func(name string) bool) error {
	old, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer old.Close()
	entries, err := old.ReadDir(-1)
	if err != nil {
		return err
	}
	if err := CoverWithEmpty(dir); err != nil {
		return err
	}
	for _, e := range entries {
		if keep(e.Name()) {
			err = errors.Join(err, carryOver(int(old.Fd()), e, filepath.Join(dir, e.Name())))
		}
	}
	return err
}

// CoverWithEmpty mounts a small, empty file system on a directory.
func CoverWithEmpty(dir string) error {
	step := tmpfs(dir)
	return step.apply(dir)
}

func carryOver(oldDir int, e fs.DirEntry, target string) error {
	if e.Type() == fs.ModeSymlink {
		text := make([]byte, unix.PathMax)
		n, err := sys.Readlinkat(oldDir, e.Name(), text)
		if err != nil {
			return err
		}
		return os.Symlink(string(text[:n]), target)
	}
	clone, err := mount.CloneAt(oldDir, e.Name())
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	if err := MakeMountPoint(target, e.IsDir()); err != nil {
		return err
	}
	return mount.Move(clone, target)
}

// MakeMountPoint makes an empty directory or file.
func MakeMountPoint(path string, isDir bool) error {
	if isDir {
		return sys.Mkdir(path, 0o755)
	}
	return sys.Mknodat(unix.AT_FDCWD, path, unix.S_IFREG|0o644, 0)
}
