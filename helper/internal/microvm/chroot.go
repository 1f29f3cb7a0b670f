package microvm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// jailerID names the chroot. Each VMM has a file system to itself, so all may have the same.
const jailerID = "vm"

// startJailer returns the process that will become Firecracker, and its chroot.
//
// The chroot is a small tmpfs, in which the files are bind mounts. That works
// wherever they lie, bounds what a broken VMM can write, and needs no cleaning
// up: the mounts exist in the VMM's namespace alone.
func startJailer(c *Config, console *os.File) (jailer *os.Process, chroot *os.File, err error) {
	mounts := map[Name]int{}
	defer func() {
		for _, fd := range mounts {
			unix.Close(fd)
		}
	}()
	for name, file := range c.Files {
		if mounts[name], err = cloneFile(file); err != nil {
			return nil, nil, fmt.Errorf("bind %s: %w", file.Name(), err)
		}
	}
	err = inMountNamespace(func() (err error) {
		if chroot, err = buildChroot(c, mounts); err != nil {
			return fmt.Errorf("build the VMM's chroot: %w", err)
		}
		if jailer, err = execJailer(c, console); err != nil {
			chroot.Close()
		}
		return err
	})
	return jailer, chroot, err
}

func cloneFile(f File) (fd int, err error) {
	if fd, err = unix.OpenTree(int(f.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH); err != nil {
		return -1, err
	}
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if !f.Writable {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	return fd, unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, attr)
}

// inMountNamespace calls f on a thread that has a mount namespace of its own, and then ends.
func inMountNamespace(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() { // the main thread never ends: keep it busy, and take another
			defer runtime.UnlockOSThread()
			done <- inMountNamespace(f)
			return
		}
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}
		if err != nil {
			done <- fmt.Errorf("make a mount namespace: %w", err)
			return
		}
		done <- f()
	}()
	return <-done
}

func buildChroot(c *Config, mounts map[Name]int) (*os.File, error) {
	// It holds the jailer's copy of Firecracker, and its device nodes.
	options := fmt.Sprintf("mode=700,nr_inodes=256,size=%d", c.Programs.Firecracker.Stamp.Size+1<<20)
	if err := unix.Mount("chroot", c.Dir, "tmpfs", unix.MS_NOSUID, options); err != nil {
		return nil, err
	}
	root := filepath.Join(c.Dir, filepath.Base(c.Programs.Firecracker.Path), jailerID, "root")
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, err
	}
	for name, fd := range mounts {
		target := filepath.Join(root, string(name))
		if err := errors.Join(unix.Mknod(target, unix.S_IFREG, 0), unix.MoveMount(fd, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)); err != nil {
			return nil, fmt.Errorf("mount %s: %w", name, err)
		}
	}
	return os.Open(root)
}

// execJailer makes the namespaces itself. The jailer's --new-pid-ns would leave
// us no child to wait for, and its --netns wants one that is mounted somewhere.
func execJailer(c *Config, console *os.File) (*os.Process, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	id := strconv.Itoa(c.ID)
	return os.StartProcess(c.Programs.Jailer.Path, []string{
		c.Programs.Jailer.Path, "--id", jailerID, "--exec-file", c.Programs.Firecracker.Path, "--chroot-base-dir", c.Dir,
		"--uid", id, "--gid", id, "--resource-limit", "fsize=" + strconv.FormatInt(c.MaxFileBytes, 10),
		"--", "--api-sock", "/" + string(apiSocket), "--level", "Error",
	}, &os.ProcAttr{
		Dir: "/", Env: []string{}, Files: []*os.File{null, console, console},
		Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS},
	})
}
