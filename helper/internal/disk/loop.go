package disk

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/writeback"
)

// A loopFS is an ext4 file system in a file, behind a loop device. It is mounted
// nowhere on the host, so the kernel frees it with the last descriptor, also
// after a crash. Only what root has written itself is ever put behind one.
type loopFS struct {
	device  string
	options []string
	root    *os.File         // the root directory, open for reading, which keeps the file system up between jobs
	writes  *writeback.Watch // The watch owns root.
}

// The mount options for each use of a loopFS.
var (
	imageFS   = []string{"ro"}
	scratchFS = []string{"noinit_itable", "nobarrier"}
	// persistentFS gives the host back the room of what is deleted.
	persistentFS = []string{"noinit_itable", "discard", "errors=remount-ro"}
	// journalledFS also commits no change before the data that belongs to it, and halts at the first write
	// that the host refuses. A file that was being replaced then keeps its old content, and does not become zeros.
	journalledFS = append([]string{"nodioread_nolock", "data_err=abort"}, persistentFS...)
)

func newLoopFS(image *os.File, options []string) (*loopFS, error) {
	loop, err := attachLoop(image)
	if err != nil {
		return nil, err
	}
	defer loop.Close()
	fs := &loopFS{device: loop.Name(), options: options}
	first, err := fs.Mount()
	// A child of ours, between its fork and its exec, may have the device open for writing.
	for tries := 0; errors.Is(err, unix.EBUSY) && tries < 100; tries++ {
		time.Sleep(10 * time.Millisecond)
		first, err = fs.Mount()
	}
	if err != nil {
		return nil, err
	}
	defer first.Close()
	if fs.root, err = os.Open(sys.PathOf(int(first.Fd()))); err != nil {
		return nil, err
	}
	fs.writes = writeback.NewWatch(fs.device, fs.root)
	return fs, nil
}

// attachLoop returns a loop device that is read-only if image was opened so. The descriptor is always
// read-only: a kernel without CONFIG_BLK_DEV_WRITE_MOUNTED mounts no device that is open for writing.
func attachLoop(image *os.File) (*os.File, error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// Direct I/O keeps the data out of the page cache a second time.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: blockSize, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO}}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		loop, err := os.OpenFile("/dev/loop"+strconv.Itoa(number), os.O_RDWR, 0)
		if errors.Is(err, unix.EBUSY) { // someone else has mounted it meanwhile
			continue
		}
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
			reader, err := os.Open(loop.Name())
			loop.Close() // only now, since the device ends with its last descriptor
			return reader, err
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

// Mount returns a new detached mount. Each after the first is cheap, since the
// kernel finds the file system already up.
func (fs *loopFS) Mount() (*os.File, error) {
	context, err := unix.Fsopen("ext4", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("ext4: %w", err)
	}
	defer unix.Close(context)
	err = unix.FsconfigSetString(context, "source", fs.device)
	for _, option := range fs.options {
		if name, value, valued := strings.Cut(option, "="); valued {
			err = errors.Join(err, unix.FsconfigSetString(context, name, value))
		} else {
			err = errors.Join(err, unix.FsconfigSetFlag(context, name))
		}
	}
	fd := -1
	if err = errors.Join(err, unix.FsconfigCreate(context)); err == nil {
		fd, err = unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	}
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", fs.device, err)
	}
	return os.NewFile(uintptr(fd), fs.device), nil
}

// Path leads this process to the file system's root.
func (fs *loopFS) Path() string { return sys.PathOf(int(fs.root.Fd())) }

func (fs *loopFS) close() { fs.writes.Close() }
