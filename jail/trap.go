package jail

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// TrapConnects holds up each connect of the calling thread, and of the processes
// that it starts, until whoever has the returned listener has answered. That adds
// no isolation, and takes none away: the network namespace is the boundary.
func TrapConnects() (listener *os.File, _ error) {
	if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); string(scope) == "3\n" { // not every kernel has it
		return nil, errors.New("kernel.yama.ptrace_scope is 3, so no process may learn where another connects to")
	}
	instructions := load(offsetNumber, oneOf([]uint32{unix.SYS_CONNECT}, ret(unix.SECCOMP_RET_USER_NOTIF), ret(unix.SECCOMP_RET_ALLOW)))
	program := &unix.SockFprog{Len: uint16(len(instructions)), Filter: &instructions[0]}
	// With the second flag, from Linux 5.19 on, no signal handler can interrupt a connect that is being answered.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
	if errno == unix.EINVAL {
		fd, _, errno = unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(program)))
	}
	switch errno {
	case 0:
	case unix.EBUSY:
		return nil, errors.New("a container manager above the runner traps system calls already, and only one may")
	default:
		return nil, fmt.Errorf("trap connections: %w", errno)
	}
	if err := unix.SetNonblock(int(fd), true); err != nil { // for the poller
		return nil, err
	}
	return os.NewFile(fd, "seccomp"), nil
}
