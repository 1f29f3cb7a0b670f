package wire

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// Widen asks for a socket buffer of that many bytes, and reports whether
// SendFromPipe can be called.
func (c *Conn) Widen(bytes int) bool {
	raw, err := c.socket.SyscallConn() // which fails on nil
	return err == nil && raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, bytes) // with less, sending waits more often
	}) == nil
}

// SendFromPipe sends as a frame the size bytes that are in a pipe, which nobody else reads.
func (c *Conn) SendFromPipe(t Type, pipe, size int) error {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := c.w.Write(appendHeader(c.w.AvailableBuffer(), t, size)); err != nil {
		return err
	}
	if err := c.w.Flush(); err != nil {
		return err
	}
	var spliceErr error
	err = raw.Write(func(socket uintptr) bool {
		for size > 0 {
			n, err := unix.Splice(pipe, nil, int(socket), nil, size, unix.SPLICE_F_NONBLOCK)
			switch {
			case errors.Is(err, unix.EAGAIN):
				return false
			case errors.Is(err, unix.EINTR):
			case n <= 0:
				spliceErr = errors.Join(err, io.ErrShortWrite)
				return true
			default:
				size -= int(n)
			}
		}
		return true
	})
	return errors.Join(err, spliceErr)
}
