// Package mount wraps the kernel's mount calls, as jails and chroots use them.
package mount

import (
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// Clone returns a detached copy of the mounts at and beneath source.
func Clone(source string) (fd int, err error) {
	fd, err = unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return -1, &fs.PathError{Op: "bind", Path: source, Err: err}
	}
	return fd, nil
}

// CloneAt is like Clone for a name in an open directory or, with no name, for what the descriptor is open on. It follows no symlink.
func CloneAt(dir int, name string) (fd int, err error) {
	return unix.OpenTree(dir, name, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
}

// ClonePrivate returns a detached copy of the mounts at and beneath source, with attr set, for a jail to take.
func ClonePrivate(source string, attr uint64) (*os.File, error) {
	fd, err := Clone(source)
	if err != nil {
		return nil, err
	}
	// A clone shares mount events with its origin until it is made private.
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attr, Propagation: unix.MS_PRIVATE}); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("detach %s: %w", source, err)
	}
	return os.NewFile(uintptr(fd), source), nil
}

// Move attaches the detached mount fd at target.
func Move(fd int, target string) error {
	return unix.MoveMount(fd, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// MoveFollowing is like Move, and follows a symlink at target.
func MoveFollowing(fd int, target string) error {
	return unix.MoveMount(fd, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

// MoveOnto attaches the detached mount fd on what the descriptor target is open on.
func MoveOnto(fd, target int) error {
	return unix.MoveMount(fd, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// NewDetached returns a detached mount of a new file system. Each option is KEY=VALUE, or a flag.
func NewDetached(fstype string, attr int, options ...string) (fd int, _ error) {
	config, err := unix.Fsopen(fstype, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(config)
	for _, option := range options {
		if key, value, hasValue := strings.Cut(option, "="); hasValue {
			err = unix.FsconfigSetString(config, key, value)
		} else {
			err = unix.FsconfigSetFlag(config, key)
		}
		if err != nil {
			return -1, err
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return -1, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attr)
}

// New mounts a new file system at target, always with nosuid.
func New(fstype, target string, flags uintptr, options string) error {
	if err := unix.Mount(fstype, target, fstype, flags|unix.MS_NOSUID, options); err != nil {
		return fmt.Errorf("mount %s: %w", fstype, err)
	}
	return nil
}

// MakeReadOnly changes the mount at path, and none beneath it.
func MakeReadOnly(path string) error {
	if err := unix.MountSetattr(unix.AT_FDCWD, path, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
		return fmt.Errorf("make %s read-only: %w", path, err)
	}
	return nil
}

// MakePrivate stops mount events from passing between this mount namespace and any other.
func MakePrivate() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	return nil
}

// InNamespace calls do in a private copy of this process's mount namespace, with
// the umask 022, on a thread that ends when do returns.
func InNamespace(do func() error) error {
	return sys.OnOwnThread(func() error {
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = MakePrivate()
		}
		if err != nil {
			return fmt.Errorf("make a mount namespace: %w", err)
		}
		unix.Umask(0o022) // the unshare gave the thread a umask of its own
		return do()
	})
}
