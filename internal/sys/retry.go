// Package sys holds what the callers of bare system calls share.
package sys

import (
	"errors"
	"syscall"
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
