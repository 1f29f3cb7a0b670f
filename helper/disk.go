package helper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/tree"
)

const (
	mib = 1 << 20
	// maxIdleBytes is the most that a disk that waits for its next job may take of the host's.
	maxIdleBytes = 64 * mib
	// hostReserve is what jobs must leave free of the host's file system.
	hostReserve = 16 * mib
)

// A disk is an ext4 file system of one job's size, in a sparse file behind a loop
// device. That works on any host file system, where quotas need the operator's
// help. The file has no name and the file system is mounted nowhere on the
// host, so the kernel frees all of it with the last descriptor, also after a crash.
type disk struct {
	sizeMB int64
	// starved is set once the host has lacked the room for it. Writes may have been lost.
	starved bool
	image   *os.File
	device  string
	root    *os.File // a detached mount, which keeps the file system up between jobs
}

func newDisk(dir, mkfs string, sizeMB int64) (_ *disk, err error) {
	d := &disk{sizeMB: sizeMB}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	if d.image, err = os.CreateTemp(dir, "disk-"); err != nil {
		return nil, err
	}
	// Beside the job's bytes: the inode tables, and what ext4 holds back for itself.
	size := sizeMB*mib + d.margin()
	size += size/31 + min(size/48, 16*mib) + 256<<10
	if err := errors.Join(os.Remove(d.image.Name()), d.image.Truncate(size&^4095)); err != nil {
		return nil, err
	}
	if err := format(mkfs, d.image); err != nil {
		return nil, err
	}
	loop, err := attachLoop(d.image)
	if err != nil {
		return nil, err
	}
	defer loop.Close()
	d.device = loop.Name()
	if d.root, err = d.mount(); err != nil {
		return nil, err
	}
	return d, os.Remove(d.path() + "/lost+found")
}

func findMkfs() (string, error) {
	for _, path := range []string{"/usr/sbin/mke2fs", "/sbin/mke2fs"} {
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", errors.New("mke2fs is not installed (it is in e2fsprogs)")
}

// format writes next to nothing: there is no journal, as the disk need not
// survive a crash, and a sparse file's tables read as zeros already.
func format(mkfs string, image *os.File) error {
	output, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()
	argv := append([]string{mkfs}, strings.Fields(`-q -F -t ext4 -b 4096 -I 256 -i 8192 -m 0
		-O ^has_journal,^resize_inode,sparse_super2 -E nodiscard,lazy_itable_init=1,num_backup_sb=0 /proc/self/fd/3`)...)
	process, err := os.StartProcess(mkfs, argv, &os.ProcAttr{Env: []string{}, Files: []*os.File{image, input, input, image}})
	input.Close()
	if err != nil {
		return err
	}
	said, _ := io.ReadAll(output) // only for the error below
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("mke2fs: %s: %s", state, strings.TrimSpace(string(said)))
	}
	return err
}

func attachLoop(image *os.File) (*os.File, error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// Direct I/O keeps the job's data out of the page cache a second time.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: 4096, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO}}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		loop, err := os.OpenFile("/dev/loop"+strconv.Itoa(number), os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
			return loop, nil
		}
		loop.Close()
		switch {
		case errors.Is(err, unix.EBUSY): // someone else was quicker
		case errors.Is(err, unix.EINVAL) && config.Info.Flags&unix.LO_FLAGS_DIRECT_IO != 0:
			config.Info.Flags &^= unix.LO_FLAGS_DIRECT_IO
		default:
			return nil, fmt.Errorf("set up %s: %w", loop.Name(), err)
		}
	}
}

// mount returns a new detached mount. After the first, they are cheap: the
// kernel finds the file system already up.
func (d *disk) mount() (*os.File, error) {
	context, err := unix.Fsopen("ext4", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("ext4: %w", err)
	}
	defer unix.Close(context)
	err = errors.Join(
		unix.FsconfigSetString(context, "source", d.device),
		unix.FsconfigSetFlag(context, "noinit_itable"), unix.FsconfigSetFlag(context, "nobarrier"),
		unix.FsconfigCreate(context),
	)
	fd := -1
	if err == nil {
		fd, err = unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	}
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", d.device, err)
	}
	return os.NewFile(uintptr(fd), d.device), nil
}

// path leads this process to the disk's root.
func (d *disk) path() string { return "/proc/self/fd/" + strconv.Itoa(int(d.root.Fd())) }

// margin is the disk's room past its limit. ext4 can refuse a write while some
// blocks are left, so a disk counts as full from the limit on.
func (d *disk) margin() int64 { return min(d.sizeMB*mib/8, 4*mib) }

// gauge reports whether the disk has reached its limit of blocks or inodes. It
// fails if the host has no room for what the job has written, since the job's
// own writes succeed all the same, into the page cache.
func (d *disk) gauge() (full bool, err error) {
	var fs, host unix.Statfs_t
	var image unix.Stat_t
	fd := int(d.image.Fd())
	if err := errors.Join(unix.Fstatfs(int(d.root.Fd()), &fs), unix.Fstatfs(fd, &host), unix.Fstat(fd, &image)); err != nil {
		return false, err
	}
	used := int64(fs.Blocks-fs.Bfree) * fs.Bsize
	unwritten := max(used-image.Blocks*512, 0)
	if d.starved = d.starved || used > mib && int64(host.Bavail)*host.Bsize < unwritten+hostReserve; d.starved {
		return false, errors.New("the file system of its state_dir has no room for what the job writes")
	}
	return int64(fs.Bavail)*fs.Bsize < d.margin() || fs.Ffree == 0, nil
}

// wipe deletes all that a job wrote, and reports whether the disk is worth keeping.
func (d *disk) wipe() bool {
	entries, err := os.ReadDir(d.path())
	for _, e := range entries {
		err = errors.Join(err, tree.Remove(filepath.Join(d.path(), e.Name())))
	}
	var fs, host unix.Statfs_t
	var image unix.Stat_t
	fd := int(d.image.Fd())
	err = errors.Join(err, unix.Fstatfs(int(d.root.Fd()), &fs), unix.Fstatfs(fd, &host), unix.Fstat(fd, &image))
	// Beyond ext4's own ten, an inode in use is a deleted file that something still holds.
	sound := err == nil && !d.starved && fs.Files-fs.Ffree <= 10 && fs.Flags&unix.ST_RDONLY == 0
	return sound && image.Blocks*512 <= maxIdleBytes && int64(host.Bavail)*host.Bsize > maxIdleDisks*maxIdleBytes
}

func (d *disk) close() {
	d.root.Close()
	d.image.Close()
}
