package layout

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

// Staging is where a new root is put together. It exists on every host, and
// hides nothing that is bound into a jail.
const Staging = "/proc"

// Build carries out a table, and makes the result the root of the caller's mount
// namespace, which must be private. Until then the new root is the working
// directory: relative paths lie in it, and absolute paths on the host.
func Build(table []Step) error {
	for _, step := range table {
		target := relative(step.Path)
		if step.Path == "/" {
			target = Staging
		}
		if err := step.apply(target); err != nil {
			return err
		}
		if target != Staging {
			continue
		}
		if err := unix.Chdir(Staging); err != nil {
			return fmt.Errorf("enter the new root: %w", err)
		}
	}
	// Pivoting onto "." stacks the old root on the new, so that it needs no directory.
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("pivot_root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detach the host's root: %w", err)
	}
	return unix.Chdir("/")
}

func relative(path string) string { return filepath.Clean("." + path) }

func (s *Step) apply(target string) error {
	switch s.Op {
	case Mkdir:
		return os.Mkdir(target, 0o755)
	case Write:
		return writeFile(target, s.Text)
	case Symlink:
		return os.Symlink(s.Text, target)
	case CopyHost:
		if text, err := os.ReadFile(s.Path); err == nil {
			return writeFile(target, string(text))
		}
	case Mirror:
		return mirror(s.Path, s.Attr)
	case Toolchain:
		if info, err := os.Lstat(target); err == nil && info.Mode()&fs.ModeSymlink != 0 {
			return nil // a link in a directory that the jail has, such as /usr/lib/jvm/default-java
		}
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
		fallthrough
	case Attach:
		return s.Source.attach(target, s.Attr)
	case Alias:
		return Bind{Path: relative(s.Text)}.attach(target, 0)
	case MountNew:
		err := mount.New(s.FSType, target, s.Flags, s.Text)
		// In a user namespace, proc must keep access times as the host's does.
		for _, times := range []uintptr{unix.MS_NOATIME, unix.MS_NOATIME | unix.MS_NODIRATIME, unix.MS_NODIRATIME, unix.MS_STRICTATIME} {
			if errors.Is(err, unix.EPERM) {
				err = mount.New(s.FSType, target, s.Flags|times, s.Text)
			}
		}
		return err
	case Mask:
		if err := (Bind{Path: relative(s.Text)}).attach(target, s.Attr); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	case Detach:
		return unix.Unmount(target, unix.MNT_DETACH)
	case Graft:
		return GraftOnto(target, func(string) bool { return true })
	case Hold:
		fd, err := sys.Open(target, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		*s.Into = fd
		return err
	case MakeReadOnly:
		return mount.MakeReadOnly(target)
	}
	return nil
}

// writeFile does without os.OpenFile, which spends further calls on trying the poller.
func writeFile(path, text string) error {
	fd, err := sys.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
	if err == nil {
		_, err = sys.Write(fd, []byte(text))
		unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "create", Path: path, Err: err}
	}
	return nil
}

// mirror makes a path of the host appear at the same place, if it is there to see.
func mirror(path string, attr uint64) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err != nil {
		return err
	}
	inside := relative(path)
	if err := os.MkdirAll(filepath.Dir(inside), 0o755); err != nil {
		return err
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		target, err := os.Readlink(path)
		if err != nil {
			return err
		}
		return os.Symlink(target, inside)
	}
	if err := MakeMountPoint(inside, info.IsDir()); err != nil {
		return err
	}
	return Bind{Path: path}.attach(inside, attr)
}

// attach mounts b on target, and closes b.FD. Symlinks on the way to target take
// the working directory for their root, as they will after the pivot.
func (b Bind) attach(target string, attr uint64) (err error) {
	if b.FD == 0 {
		if b.FD, err = mount.Clone(b.Path); err != nil {
			return err
		}
	}
	defer unix.Close(b.FD)
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	point, err := sys.Openat2(unix.AT_FDCWD, target, how)
	for errors.Is(err, unix.EAGAIN) { // a ".." was met while something was renamed or mounted, anywhere
		point, err = sys.Openat2(unix.AT_FDCWD, target, how)
	}
	if err == nil {
		defer unix.Close(point)
		err = unix.MountSetattr(b.FD, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attr})
	}
	if err == nil {
		err = mount.MoveOnto(b.FD, point)
	}
	if err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}
