package vminit

import (
	"errors"
	"fmt"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	scratchPath = "/scratch"
	cgroupPath  = "/cgroup"
)

func prepareSystem(modules []string) error {
	for _, name := range modules {
		if err := loadModule(path.Join(vmproto.ModulesPath, name)); err != nil {
			return fmt.Errorf("load the module %s: %w", name, err)
		}
	}
	for _, step := range []func() error{leaveInitramfs, mountAll, liftLimits} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func loadModule(file string) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	err = sys.Retry(func() error { return unix.FinitModule(int(f.Fd()), "", 0) })
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return os.Remove(file) // the file takes memory
}

// leaveInitramfs moves to an empty root, since a jail cannot pivot away from the initramfs.
func leaveInitramfs() error {
	const next = "/next"
	if err := mountAt("tmpfs", next, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	if err := errors.Join(unix.Chdir(next), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot(".")); err != nil {
		return fmt.Errorf("leave the initramfs: %w", err)
	}
	return nil
}

func mountAll() error {
	// With this option, from Linux 6.0 on, joining a cgroup waits for no RCU grace period.
	cgroups := mountAt("cgroup2", cgroupPath, "cgroup2", 0, "favordynmods")
	if cgroups != nil {
		cgroups = mountAt("cgroup2", cgroupPath, "cgroup2", 0, "")
	}
	return errors.Join(cgroups,
		mountAt("devtmpfs", "/dev", "devtmpfs", 0, ""),
		mountAt("proc", "/proc", "proc", 0, ""),
		mountAt("sysfs", "/sys", "sysfs", unix.MS_RDONLY, ""),
	)
}

func mountAt(source, target, fstype string, flags uintptr, options string) error {
	err := os.MkdirAll(target, 0o755)
	if err == nil {
		err = unix.Mount(source, target, fstype, flags|unix.MS_NOSUID, options)
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", source, err)
	}
	return nil
}

// liftLimits takes away the limits that a kernel derives from its memory, so that a
// job meets its own limits first, as it would on the host.
func liftLimits() error {
	unlimited := &syscall.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	errs := []error{syscall.Setrlimit(unix.RLIMIT_NPROC, unlimited), syscall.Setrlimit(unix.RLIMIT_SIGPENDING, unlimited)}
	for name, value := range map[string]string{
		"vm/overcommit_memory": "1", "kernel/threads-max": "4194304", "kernel/pid_max": "4194304", "fs/file-max": "1073741824",
	} {
		errs = append(errs, os.WriteFile("/proc/sys/"+name, []byte(value), 0))
	}
	return errors.Join(append(errs, syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 20, Max: 1 << 20}))...)
}
