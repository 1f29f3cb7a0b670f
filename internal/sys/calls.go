//nolint:revive // one comment holds for all these functions
package sys

import "golang.org/x/sys/unix"

// Each function in this file is its namesake in package unix, under Retry.

func Access(path string, mode uint32) error {
	return Retry(func() error { return unix.Access(path, mode) })
}

func Chmod(path string, mode uint32) error {
	return Retry(func() error { return unix.Chmod(path, mode) })
}

func Faccessat(dir int, path string, mode uint32, flags int) error {
	return Retry(func() error { return unix.Faccessat(dir, path, mode, flags) })
}

func Fallocate(fd int, mode uint32, offset, size int64) error {
	return Retry(func() error { return unix.Fallocate(fd, mode, offset, size) })
}

func Fchdir(fd int) error {
	return Retry(func() error { return unix.Fchdir(fd) })
}

func Fchmod(fd int, mode uint32) error {
	return Retry(func() error { return unix.Fchmod(fd, mode) })
}

func Fchmodat(dir int, path string, mode uint32, flags int) error {
	return Retry(func() error { return unix.Fchmodat(dir, path, mode, flags) })
}

func Fchownat(dir int, path string, uid, gid, flags int) error {
	return Retry(func() error { return unix.Fchownat(dir, path, uid, gid, flags) })
}

func FcntlFlock(fd uintptr, command int, lock *unix.Flock_t) error {
	return Retry(func() error { return unix.FcntlFlock(fd, command, lock) })
}

func Fdatasync(fd int) error {
	return Retry(func() error { return unix.Fdatasync(fd) })
}

func Flock(fd, how int) error {
	return Retry(func() error { return unix.Flock(fd, how) })
}

func Fstat(fd int, st *unix.Stat_t) error {
	return Retry(func() error { return unix.Fstat(fd, st) })
}

func Fstatat(dir int, path string, st *unix.Stat_t, flags int) error {
	return Retry(func() error { return unix.Fstatat(dir, path, st, flags) })
}

func Fstatfs(fd int, st *unix.Statfs_t) error {
	return Retry(func() error { return unix.Fstatfs(fd, st) })
}

func Fsync(fd int) error {
	return Retry(func() error { return unix.Fsync(fd) })
}

func Ftruncate(fd int, size int64) error {
	return Retry(func() error { return unix.Ftruncate(fd, size) })
}

func Getdents(fd int, records []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Getdents(fd, records) })
}

func Getxattr(path, name string, value []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Getxattr(path, name, value) })
}

func Link(from, to string) error {
	return Retry(func() error { return unix.Link(from, to) })
}

func Linkat(fromDir int, from string, toDir int, to string, flags int) error {
	return Retry(func() error { return unix.Linkat(fromDir, from, toDir, to, flags) })
}

func Listxattr(path string, names []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Listxattr(path, names) })
}

func Lstat(path string, st *unix.Stat_t) error {
	return Retry(func() error { return unix.Lstat(path, st) })
}

func Mkdir(path string, mode uint32) error {
	return Retry(func() error { return unix.Mkdir(path, mode) })
}

func Mkdirat(dir int, path string, mode uint32) error {
	return Retry(func() error { return unix.Mkdirat(dir, path, mode) })
}

func Mkfifo(path string, mode uint32) error {
	return Retry(func() error { return unix.Mkfifo(path, mode) })
}

func Mknodat(dir int, path string, mode uint32, device int) error {
	return Retry(func() error { return unix.Mknodat(dir, path, mode, device) })
}

func Open(path string, flags int, mode uint32) (int, error) {
	return RetryValue(func() (int, error) { return unix.Open(path, flags, mode) })
}

func Openat(dir int, path string, flags int, mode uint32) (int, error) {
	return RetryValue(func() (int, error) { return unix.Openat(dir, path, flags, mode) })
}

func Openat2(dir int, path string, how *unix.OpenHow) (int, error) {
	return RetryValue(func() (int, error) { return unix.Openat2(dir, path, how) })
}

func Pread(fd int, data []byte, offset int64) (int, error) {
	return RetryValue(func() (int, error) { return unix.Pread(fd, data, offset) })
}

func Pwrite(fd int, data []byte, offset int64) (int, error) {
	return RetryValue(func() (int, error) { return unix.Pwrite(fd, data, offset) })
}

func Read(fd int, data []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Read(fd, data) })
}

func Readlinkat(dir int, path string, target []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Readlinkat(dir, path, target) })
}

func Removexattr(path, name string) error {
	return Retry(func() error { return unix.Removexattr(path, name) })
}

func Rename(from, to string) error {
	return Retry(func() error { return unix.Rename(from, to) })
}

func Renameat(fromDir int, from string, toDir int, to string) error {
	return Retry(func() error { return unix.Renameat(fromDir, from, toDir, to) })
}

func Renameat2(fromDir int, from string, toDir int, to string, flags uint) error {
	return Retry(func() error { return unix.Renameat2(fromDir, from, toDir, to, flags) })
}

func Rmdir(path string) error {
	return Retry(func() error { return unix.Rmdir(path) })
}

func Seek(fd int, offset int64, whence int) (int64, error) {
	return RetryValue(func() (int64, error) { return unix.Seek(fd, offset, whence) })
}

func Setxattr(path, name string, value []byte, flags int) error {
	return Retry(func() error { return unix.Setxattr(path, name, value, flags) })
}

func Stat(path string, st *unix.Stat_t) error {
	return Retry(func() error { return unix.Stat(path, st) })
}

func Statfs(path string, st *unix.Statfs_t) error {
	return Retry(func() error { return unix.Statfs(path, st) })
}

func Statx(dir int, path string, flags, mask int, st *unix.Statx_t) error {
	return Retry(func() error { return unix.Statx(dir, path, flags, mask, st) })
}

func Symlinkat(target string, dir int, path string) error {
	return Retry(func() error { return unix.Symlinkat(target, dir, path) })
}

func Syncfs(fd int) error {
	return Retry(func() error { return unix.Syncfs(fd) })
}

func Unlink(path string) error {
	return Retry(func() error { return unix.Unlink(path) })
}

func Unlinkat(dir int, path string, flags int) error {
	return Retry(func() error { return unix.Unlinkat(dir, path, flags) })
}

func UtimesNanoAt(dir int, path string, times []unix.Timespec, flags int) error {
	return Retry(func() error { return unix.UtimesNanoAt(dir, path, times, flags) })
}

func Write(fd int, data []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Write(fd, data) })
}

// Ready reports which events a descriptor has now. An error or a hang-up is reported unasked.
func Ready(fd int, events int16) (int16, error) {
	poll := []unix.PollFd{{Fd: int32(fd), Events: events}}
	_, err := RetryValue(func() (int, error) { return unix.Poll(poll, 0) })
	return poll[0].Revents, err
}

// AwaitHangUp blocks until the other end of a pipe or a socket is closed.
func AwaitHangUp(fd int) error {
	_, err := RetryValue(func() (int, error) { return unix.Poll([]unix.PollFd{{Fd: int32(fd)}}, -1) })
	return err
}

// AwaitEvent waits for one of the events of poll(2) on a descriptor, for that many milliseconds at most. -1 sets no limit.
func AwaitEvent(fd int, events int16, milliseconds int) {
	poll := []unix.PollFd{{Fd: int32(fd), Events: events}}
	_, _ = RetryValue(func() (int, error) { return unix.Poll(poll, milliseconds) }) // A bad descriptor is an event too.
}

// Flistxattr is unix.Flistxattr.
func Flistxattr(fd int, names []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Flistxattr(fd, names) })
}

// Fgetxattr is unix.Fgetxattr.
func Fgetxattr(fd int, name string, value []byte) (int, error) {
	return RetryValue(func() (int, error) { return unix.Fgetxattr(fd, name, value) })
}

// Fsetxattr is unix.Fsetxattr.
func Fsetxattr(fd int, name string, value []byte, flags int) error {
	return Retry(func() error { return unix.Fsetxattr(fd, name, value, flags) })
}
