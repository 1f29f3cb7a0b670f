// Package sys holds what the callers of bare system calls share.
package sys

import (
	"errors"
	"io/fs"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Retry repeats a system call for as long as it fails with EINTR, as package os does for its own.
//
// The Go runtime's handlers have SA_RESTART, but that restarts only the calls that the
// kernel chooses to: not a write to a cgroup's file, a poll, or a call on FUSE or CIFS.
// Retry is not for close, which has released its descriptor whatever it returns.
func Retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}

// RetryValue is Retry for a call that also returns a value.
func RetryValue[T any](call func() (T, error)) (value T, _ error) {
	err := Retry(func() (err error) {
		value, err = call()
		return err
	})
	return value, err
}

// PathOf returns a path that leads to what a descriptor of this process is open on.
func PathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// DiskMargin returns the free bytes below which a file system of that size counts as full. ext4 can refuse a write while some blocks are left.
func DiskMargin(size int64) int64 { return min(size/8, 4<<20) }

// Control calls use with a connection's descriptor, which stays open meanwhile.
func Control(conn syscall.Conn, use func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	if err := raw.Control(func(fd uintptr) { useErr = use(int(fd)) }); err != nil {
		return err
	}
	return useErr
}

// Await calls try whenever a descriptor in the poller may be readable, until that says something other than EAGAIN.
func Await(conn syscall.Conn, try func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if waiting := raw.Read(func(fd uintptr) bool {
		err = try(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	}); waiting != nil {
		return waiting
	}
	return err
}

// Rights returns the descriptors that came in the control data of a message.
func Rights(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for i := range messages {
		more, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, more...)
	}
	return fds
}

// WithoutPath returns the cause inside an fs.PathError, or else err itself.
func WithoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// OnOwnThread calls do on a thread that ends when do returns, so do may change that thread for good.
func OnOwnThread(do func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // the main thread cannot end, and /proc/self is its view
			defer runtime.UnlockOSThread()
			done <- OnOwnThread(do)
			return
		}
		done <- do()
	}()
	return <-done
}

// WithoutNewPrivileges calls start on a thread of its own, whose children gain nothing by a setuid program.
func WithoutNewPrivileges(start func() error) error {
	return OnOwnThread(func() error {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return err
		}
		return start()
	})
}
