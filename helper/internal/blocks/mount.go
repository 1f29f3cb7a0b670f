package blocks

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// exitTimeout is how long a server gets for the last writes of the disks that are being unmounted.
const exitTimeout = 20 * time.Second

// A serverMount is a server's file system. It is mounted nowhere on the host, so it goes with its last descriptor, and the server with it.
type serverMount struct {
	// root and spare are detached mounts. spare is nil if bind has lost it.
	root, spare *os.File
	exited      chan struct{}
}

func openDevice() (int, error) {
	device, err := sys.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) || errors.Is(err, os.ErrPermission) {
		return -1, fmt.Errorf("%w: /dev/fuse: %s", ErrNoServer, err.Error())
	}
	return device, err
}

// Obstacle says why no blocks can be shared on this host, or returns nil.
func Obstacle() error {
	device, err := openDevice()
	if err == nil {
		unix.Close(device)
	}
	return err
}

func startServer(d dir) (*serverMount, error) {
	device, err := openDevice()
	if err != nil {
		return nil, err
	}
	defer unix.Close(device) // Only the server may keep it, so that its death fails every request.
	fd, err := mount.NewDetached("fuse", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC,
		"source="+ServerName, "fd="+strconv.Itoa(device), "rootmode=40000", "user_id=0", "group_id=0", "allow_other", "max_read="+strconv.Itoa(maxTransfer))
	if err != nil {
		return nil, fmt.Errorf("%w: %s", ErrNoServer, err.Error())
	}
	m := &serverMount{spare: os.NewFile(uintptr(fd), ServerName), exited: make(chan struct{})}
	server, err := spawnServer(d, device)
	if err != nil {
		m.close()
		return nil, fmt.Errorf("start %s: %w", ServerName, err)
	}
	go func() {
		defer close(m.exited)
		_, _ = server.Wait() // How it has ended makes no difference.
	}()
	if fd, err = unix.FcntlInt(m.spare.Fd(), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		m.close()
		return nil, err
	}
	m.root = os.NewFile(uintptr(fd), ServerName)
	return m, nil
}

// spawnServer starts this program again, as root without any capability.
func spawnServer(d dir, device int) (server *os.Process, _ error) {
	err := sys.OnOwnThread(func() error {
		// A server that waited for the pages of its own disks to be written would wait for ever. It inherits this, and works without.
		_ = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0)
		s := &spawn.Script{}
		s.Call("leave the session", unix.SYS_SETSID)
		s.Call("close other descriptors", unix.SYS_CLOSE_RANGE, 3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
		s.Call("pass the device", unix.SYS_DUP3, uintptr(device), deviceFD, 0)
		s.Call("forbid new privileges", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
		s.Call("drop the capabilities", unix.SYS_CAPSET, spawn.Ref(s, &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}), spawn.Ref(s, &layout.Capset{}))
		pid, err := s.Exec("/proc/self/exe", []string{ServerName, string(d)}, nil)
		if err == nil {
			server, err = os.FindProcess(pid)
		}
		return err
	})
	return server, err
}

func (m *serverMount) works() bool {
	select {
	case <-m.exited:
		return false
	default:
		return m.spare != nil
	}
}

// bind returns a detached mount of one file. Before Linux 6.15 a mount must be attached somewhere to be cloned, and is then
// spent. So bind also clones the whole, for its next call.
func (m *serverMount) bind(name string) (fd int, _ error) {
	err := mount.InNamespace(func() (err error) {
		spent := m.spare
		if err := mount.Move(int(spent.Fd()), layout.Staging); err != nil {
			return err
		}
		defer spent.Close()
		defer unix.Unmount(layout.Staging, unix.MNT_DETACH) //nolint:errcheck // The mount would go with the thread, a little later.
		if m.spare, err = mount.ClonePrivate(layout.Staging, 0); err == nil {
			fd, err = mount.Clone(layout.Staging + "/" + name)
		}
		return err
	})
	return fd, err
}

func (m *serverMount) close() {
	m.root.Close()
	m.spare.Close()
}

func (m *serverMount) await() {
	select {
	case <-m.exited:
	case <-time.After(exitTimeout):
	}
}
