package microvm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

// jailerID names the chroot. Each VMM has a file system to itself, so all may have the same.
const jailerID = "vm"

// A chrootFile is bound into the chroot. It must be readable by all, or else writable and the VMM's own.
type chrootFile struct {
	*os.File
	writable bool
	// bind, unless nil, returns a detached mount of a file that lies on none of this process's mounts.
	bind func(*os.File) (fd int, _ error)
}

// A jailer describes one run of Firecracker's jailer.
type jailer struct {
	release release
	// dir is a directory that only root can reach. In the VMM's mount namespace, the chroot covers it.
	dir string
	// id is the VMM's uid and gid.
	id    int
	files map[vmproto.File]chrootFile
	// maxFileBytes is the size to which the VMM may grow a file.
	maxFileBytes int64
}

// start returns the process that will become Firecracker, and its chroot.
//
// The chroot is a small tmpfs, in which the files are bind mounts. That works
// wherever they lie, bounds what a broken VMM can write, and needs no cleaning
// up: the mounts exist in the VMM's namespace alone.
func (j *jailer) start(console *os.File) (process *os.Process, chroot *os.File, err error) {
	mounts := map[vmproto.File]int{}
	defer func() {
		for _, fd := range mounts {
			unix.Close(fd)
		}
	}()
	for name, file := range j.files {
		if mounts[name], err = cloneFile(file); err != nil {
			return nil, nil, fmt.Errorf("bind %s: %w", file.Name(), err)
		}
	}
	err = mount.InNamespace(func() (err error) {
		if chroot, err = j.buildChroot(mounts); err != nil {
			return fmt.Errorf("build the VMM's chroot: %w", err)
		}
		if process, err = j.exec(console); err != nil {
			chroot.Close()
		}
		return err
	})
	return process, chroot, err
}

func cloneFile(f chrootFile) (fd int, err error) {
	if f.bind != nil {
		fd, err = f.bind(f.File)
	} else {
		fd, err = mount.CloneAt(int(f.Fd()), "")
	}
	if err != nil {
		return -1, err
	}
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if !f.writable {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	return fd, unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, attr)
}

func (j *jailer) buildChroot(mounts map[vmproto.File]int) (*os.File, error) {
	// The tmpfs holds the jailer's copy of Firecracker, and its device nodes.
	options := fmt.Sprintf("mode=700,nr_inodes=256,size=%d", j.release.firecracker.Stamp.Size+1<<20)
	if err := unix.Mount("chroot", j.dir, "tmpfs", unix.MS_NOSUID, options); err != nil {
		return nil, err
	}
	root := filepath.Join(j.dir, filepath.Base(j.release.firecracker.Path), jailerID, "root")
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, err
	}
	for name, fd := range mounts {
		target := filepath.Join(root, string(name))
		if err := errors.Join(unix.Mknod(target, unix.S_IFREG, 0), mount.Move(fd, target)); err != nil {
			return nil, fmt.Errorf("mount %s: %w", name, err)
		}
	}
	return os.Open(root)
}

// exec makes the namespaces itself. The jailer's --new-pid-ns would leave
// us no child to wait for, and its --netns wants one that is mounted somewhere.
func (j *jailer) exec(console *os.File) (*os.Process, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil { // This thread ends with the namespace.
		return nil, err
	}
	id := strconv.Itoa(j.id)
	return os.StartProcess(j.release.jailer.Path, []string{
		j.release.jailer.Path, "--id", jailerID, "--exec-file", j.release.firecracker.Path, "--chroot-base-dir", j.dir,
		"--uid", id, "--gid", id, "--resource-limit", "fsize=" + strconv.FormatInt(j.maxFileBytes, 10),
		"--", "--api-sock", vmproto.APISocket.Path(), "--level", "Error",
	}, &os.ProcAttr{
		Dir: "/", Env: []string{}, Files: []*os.File{null, console, console},
		Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS},
	})
}
