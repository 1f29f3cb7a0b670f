package guestagent

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

func (j *job) openOutput() (err error) {
	if j.stdout, j.theirs[1], err = pipe(0); err == nil {
		j.stderr, j.theirs[2], err = pipe(0)
	}
	return err
}

func (j *job) openInput(piped bool) (err error) {
	if piped {
		j.stdin, j.theirs[0], err = pipe(1)
	} else {
		j.theirs[0], err = unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	return err
}

// pipe makes our end non-blocking, for the poller, and leaves the job's as programs expect it.
func pipe(ourEnd int) (ours *os.File, theirs int, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, -1, fmt.Errorf("pipe: %w", err)
	}
	if err := unix.SetNonblock(fds[ourEnd], true); err != nil {
		return nil, -1, fmt.Errorf("pipe: %w", err)
	}
	return os.NewFile(uintptr(fds[ourEnd]), "pipe"), fds[1-ourEnd], nil
}

// A stream starts with little room, as each page that is touched adds to a short
// job's cost. One that fills it is a flood.
const (
	firstRead = 4 << 10
	floodRead = 512 << 10
	// gather is the pause after a small piece of a flood. Without it, each of the
	// job's writes would wake the agent and then the daemon.
	gather = 100 * time.Microsecond
)

// forward sends what comes out of a pipe, until its end. Once the pipe's
// deadline has passed, it takes only what is already there.
func forward(conn *wire.Conn, t wire.Type, pipe *os.File) {
	buffer := make([]byte, firstRead)
	for {
		n := drain(pipe, func(fd int) (int, error) { return unix.Read(fd, buffer) })
		if n == 0 || conn.Send(t, buffer[:n]) != nil {
			return
		}
		if n == firstRead && len(buffer) == firstRead {
			if flood(conn, t, pipe) {
				return
			}
			buffer = make([]byte, wire.Chunk)
		}
	}
}

// flood is forward without a copy, during which the job would wait for its pipe.
// The pages go by way of a pipe of our own, so that a frame's length, once sent,
// cannot be made wrong by a job that reads its own output. It reports whether it could begin.
func flood(conn *wire.Conn, t wire.Type, pipe *os.File) bool {
	var ours [2]int
	if !conn.Widen(2*floodRead) || unix.Pipe2(ours[:], unix.O_CLOEXEC) != nil {
		return false
	}
	defer unix.Close(ours[0])
	defer unix.Close(ours[1])
	// Where these are refused, the pieces are smaller.
	_, _ = unix.FcntlInt(uintptr(ours[1]), unix.F_SETPIPE_SZ, floodRead)
	drain(pipe, func(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, floodRead) })
	for {
		n := drain(pipe, func(fd int) (int, error) {
			n, err := unix.Splice(fd, nil, ours[1], nil, floodRead, unix.SPLICE_F_NONBLOCK)
			return int(n), err
		})
		if n == 0 || conn.SendFromPipe(t, ours[0], n) != nil {
			return true
		}
		if n < floodRead/4 {
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(gather))), nil) // Go's timers take a millisecond
		}
	}
}

// drain calls take until that has something, or 0 at the pipe's end. Past the pipe's deadline it tries once.
func drain(pipe *os.File, take func(fd int) (int, error)) (n int) {
	raw, err := pipe.SyscallConn()
	if err != nil {
		return 0
	}
	try := func(fd uintptr) bool {
		n, err = take(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	}
	if errors.Is(raw.Read(try), os.ErrDeadlineExceeded) {
		_ = raw.Control(func(fd uintptr) { try(fd) }) // it is open
	}
	return max(n, 0)
}

// queueInput never blocks, as the daemon sends one piece and waits for its ack.
func (j *job) queueInput(data []byte) error {
	if j.stdin == nil || j.inputEnded {
		return fmt.Errorf("%w: input for a closed stdin", wire.ErrProtocol)
	}
	select {
	case j.input <- bytes.Clone(data):
		return nil
	default:
		return fmt.Errorf("%w: input before the last was acknowledged", wire.ErrProtocol)
	}
}

func (j *job) endInput() {
	if !j.inputEnded {
		j.inputEnded = true
		close(j.input)
	}
}

func (j *job) feed(conn *wire.Conn) {
	defer j.stdin.Close()
	for {
		select {
		case data, open := <-j.input:
			if !open {
				return
			}
			_, _ = j.stdin.Write(data) // a job may close its stdin, or end, without reading it
			if conn.Send(guestproto.TypeStdinAck, nil) != nil {
				return
			}
		case <-j.reaped:
			return
		}
	}
}
