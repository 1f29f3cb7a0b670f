package network

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A trapped is a connect that waits for our answer. It is the kernel's struct seccomp_notif.
type trapped struct {
	id      uint64
	thread  uint32
	_       [20]byte
	fd      uint64
	address uintptr
	size    uint64
	_       [24]byte
}

// verdict is the kernel's struct seccomp_notif_resp.
type verdict struct {
	id    uint64
	_     int64
	errno int32
	flags uint32
}

func ioctl[T any](fd int, request uintptr, argument *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(argument))); errno != 0 {
		return errno
	}
	return nil
}

func (n *Network) nextTrapped() (*trapped, error) {
	t := new(trapped)
	return t, await(n.listener, func(fd int) error {
		// The ioctl would block, whatever the descriptor's flags.
		pending := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		if _, err := unix.Poll(pending, 0); err != nil {
			return err
		}
		if pending[0].Revents&unix.POLLIN == 0 {
			return unix.EAGAIN
		}
		return ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_RECV, t)
	})
}

// letThrough has the kernel do the connect, as it would have without us.
func (n *Network) letThrough(t *trapped) {
	n.answer(&verdict{id: t.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
}

// finish has the connect return, with nil for success.
func (n *Network) finish(t *trapped, err error) {
	errno, known := errors.AsType[unix.Errno](err)
	if err != nil && !known {
		errno = unix.ENETUNREACH
	}
	n.answer(&verdict{id: t.id, errno: -int32(errno)})
}

func (n *Network) answer(v *verdict) {
	_ = control(n.listener, func(fd int) error { return ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_SEND, v) }) // its thread may have been killed
}

// stillWaits vouches for what has been read of the thread: its id has not been given to another.
func (n *Network) stillWaits(t *trapped) bool {
	return control(n.listener, func(fd int) error { return ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_ID_VALID, &t.id) }) == nil
}

// A destination is where a program connects to.
type destination struct {
	family  int
	address []byte // 4 bytes for IPv4, also where a socket of IPv6 names that
	port    int
}

var mappedPrefix = []byte{10: 0xff, 11: 0xff}

// destination reports false for all but IP, and if the thread cannot be read.
func (t *trapped) destination() (destination, bool) {
	raw := make([]byte, unix.SizeofSockaddrInet6)
	size := min(int(uint32(t.size)), len(raw))
	n, err := unix.ProcessVMReadv(int(t.thread), []unix.Iovec{{Base: &raw[0], Len: uint64(size)}}, []unix.RemoteIovec{{Base: t.address, Len: size}}, 0)
	d := destination{family: int(binary.NativeEndian.Uint16(raw)), port: int(binary.BigEndian.Uint16(raw[2:]))}
	switch {
	case err != nil:
	case d.family == unix.AF_INET && n >= unix.SizeofSockaddrInet4:
		d.address = raw[4:8]
	case d.family == unix.AF_INET6 && n >= 24: // the scope may be left out
		d.address = bytes.TrimPrefix(raw[8:24], mappedPrefix)
	}
	return d, d.address != nil
}

// isLocal reports whether the kernel would keep it inside the sandbox.
func (d destination) isLocal() bool {
	rest := bytes.TrimLeft(d.address, "\x00")
	return len(rest) == 0 || len(d.address) == 4 && d.address[0] == 127 || len(d.address) == 16 && string(rest) == "\x01"
}

// socket returns a copy of the program's descriptor.
func (t *trapped) socket() (int, error) {
	process, err := unix.PidfdOpen(int(t.thread), 0)
	if err != nil { // it is not its process's first thread
		status, _ := os.ReadFile("/proc/" + strconv.Itoa(int(t.thread)) + "/status") // if that fails, so does the rest
		_, rest, _ := bytes.Cut(status, []byte("\nTgid:\t"))
		leader, _, _ := bytes.Cut(rest, []byte("\n"))
		pid, _ := strconv.Atoi(string(leader))
		if process, err = unix.PidfdOpen(pid, 0); err != nil {
			return -1, err
		}
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, int(int32(t.fd)), 0)
}

// isFreshTCP is false for a socket that is connected or on its way, about which the kernel is the one to answer.
func isFreshTCP(fd, family int) bool {
	const closed = 7 // TCP_CLOSE
	domain, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && domain == family && info.State == closed
}
