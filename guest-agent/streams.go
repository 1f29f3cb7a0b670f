package guestagent

import (
	"bytes"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// openStreams returns the job's ends of its standard streams, and keeps ours.
func (j *job) openStreams() (theirs [3]int, err error) {
	if j.stdin, theirs[0], err = pipe(1); err == nil {
		j.stdout, theirs[1], err = pipe(0)
	}
	if err == nil {
		j.stderr, theirs[2], err = pipe(0)
	}
	return theirs, err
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
