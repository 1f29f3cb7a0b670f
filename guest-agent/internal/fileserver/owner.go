package fileserver

import (
	"errors"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// makeFilesFor has what this process makes belong to a user, while it keeps root's rights over every file.
// The real uid stays root's, so the user's own processes can neither trace nor signal it.
func makeFilesFor(uid, gid string) error {
	user, errUser := strconv.Atoi(uid)
	group, errGroup := strconv.Atoi(gid)
	header, rights := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &[2]unix.CapUserData{}
	if err := errors.Join(errUser, errGroup, unix.Capget(header, &rights[0])); err != nil {
		return err
	}
	if err := errors.Join(syscall.Setegid(group), syscall.Seteuid(user)); err != nil { // That clears the effective capabilities.
		return err
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(header)), uintptr(unsafe.Pointer(rights)), 0); errno != 0 {
		return errno
	}
	return nil
}
