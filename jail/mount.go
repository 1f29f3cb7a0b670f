package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// The attributes of what is mounted in a jail.
const (
	writable = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	readOnly = writable | unix.MOUNT_ATTR_RDONLY
	// device is read-only too: that stops chmod, and not writes to the device.
	device = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_RDONLY
)

// cloneTree returns a detached copy of the mounts at and beneath source.
func cloneTree(source string) (fd int, err error) {
	fd, err = unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return -1, &fs.PathError{Op: "bind", Path: source, Err: err}
	}
	return fd, nil
}

// CloneMount returns a detached copy of the mounts at and beneath source, for a jail to take.
func CloneMount(source string) (*os.File, error) {
	fd, err := cloneTree(source)
	if err != nil {
		return nil, err
	}
	// A clone shares mount events with its origin until it is made private.
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Propagation: unix.MS_PRIVATE}); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("detach %s: %w", source, err)
	}
	return os.NewFile(uintptr(fd), source), nil
}

// attach mounts a detached tree on target, and closes it. Symlinks on the way
// there take the working directory for their root, as they will after the pivot.
func attach(fd int, target string, attributes uint64) error {
	defer unix.Close(fd)
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	point, err := sys.Openat2(unix.AT_FDCWD, target, how)
	for errors.Is(err, unix.EAGAIN) { // a ".." was met while something was renamed or mounted, anywhere
		point, err = sys.Openat2(unix.AT_FDCWD, target, how)
	}
	if err == nil {
		defer unix.Close(point)
		err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attributes})
	}
	if err == nil {
		err = unix.MoveMount(fd, "", point, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	}
	if err != nil {
		return &fs.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

func mountNew(fstype, target string, flags uintptr, options string) error {
	if err := unix.Mount(fstype, target, fstype, flags|unix.MS_NOSUID, options); err != nil {
		return fmt.Errorf("mount %s: %w", fstype, err)
	}
	return nil
}

func makeReadOnly(mountPoint string) error {
	if err := unix.MountSetattr(unix.AT_FDCWD, mountPoint, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
		return fmt.Errorf("make %s read-only: %w", mountPoint, err)
	}
	return nil
}

func unwrapPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
