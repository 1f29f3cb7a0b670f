package guestagent

import (
	"bytes"
	"errors"
	"fmt"
	"os"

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
// job's cost. One that fills that gets a larger buffer and pipe, for fewer switches.
const (
	firstRead = 4 << 10
	floodRead = 256 << 10
)

// forward sends what comes out of a pipe, until its end. Once the pipe's
// deadline has passed, it takes only what is already there.
func forward(conn *wire.Conn, t wire.Type, pipe *os.File) {
	frame := make([]byte, wire.HeaderSize+firstRead)
	read := pipe.Read
	for {
		n, err := read(frame[wire.HeaderSize:])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			read = func(p []byte) (int, error) { return readNow(pipe, p) }
			continue
		}
		if n <= 0 || conn.SendInPlace(t, frame[:wire.HeaderSize+n]) != nil {
			return
		}
		if n == firstRead && len(frame) < floodRead {
			frame = make([]byte, wire.HeaderSize+floodRead)
			widen(pipe)
		}
	}
}

// widen may be refused, which costs only time.
func widen(pipe *os.File) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, floodRead) })
	}
}

func readNow(pipe *os.File, p []byte) (n int, readErr error) {
	raw, err := pipe.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { n, readErr = unix.Read(int(fd), p) })
	}
	return n, errors.Join(err, readErr)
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
