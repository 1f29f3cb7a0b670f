package guestagent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// streamFDs are a child's own ends of its standard streams.
type streamFDs []int

func (fds streamFDs) close() {
	for _, fd := range fds {
		unix.Close(fd)
	}
}

// openStreams makes the three pipes, keeps the agent's ends, and returns the child's.
func (p *process) openStreams() (theirs streamFDs, err error) {
	ourEnd := 1
	for _, ours := range []**os.File{&p.stdin, &p.stdout, &p.stderr} {
		var fd int
		if *ours, fd, err = pipe(ourEnd); err != nil {
			theirs.close()
			p.closeStreams()
			return nil, err
		}
		theirs, ourEnd = append(theirs, fd), 0
	}
	return theirs, nil
}

func (p *process) closeStreams() {
	if p.terminal != nil {
		p.terminal.close()
		return
	}
	for _, pipe := range []*os.File{p.stdin, p.stdout, p.stderr} {
		pipe.Close()
	}
}

// giveStreamsTo lets a user open its standard streams again, as a program does that logs to /dev/stdout. It works without that too.
func (p *process) giveStreamsTo(user *rootfs.User) {
	if p.terminal != nil {
		_ = sys.Fchownat(p.terminal.slave, "", user.UID, -1, unix.AT_EMPTY_PATH)
		return
	}
	for _, pipe := range []*os.File{p.stdin, p.stdout, p.stderr} {
		_ = pipe.Chmod(0o666) // The process may become yet another user. Only those who may trace it can reach its pipes.
	}
}

// pipe makes our end non-blocking, for the poller, and leaves the child's as programs expect it.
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

// An inputState is how far a process's stdin has come.
type inputState struct {
	bytes          int64
	midLine, ended bool
}

// attachStdin starts to copy a stream to the stdin of a process, after what an earlier one has brought.
func (t *table) attachStdin(s *mux.Stream, wanted guestproto.Stdin) error {
	t.mu.Lock()
	p := t.byID[wanted.ID]
	t.mu.Unlock()
	count := func(bytes int64) {
		if wanted.Count {
			_ = s.Answer(wire.Encode(&guestproto.Skipped{Bytes: bytes})) // If the daemon is gone, feed notices.
		}
	}
	feed := func() { count(0) }
	if p != nil && p.stdin != nil {
		earlier, fed := p.fed, make(chan struct{})
		p.fed, feed = fed, func() {
			defer close(fed)
			if earlier != nil {
				<-earlier
			}
			count(p.input.bytes)
			p.feed(s)
		}
	}
	go func() {
		defer s.Close()
		feed()
		<-s.Gone() // The daemon closes the stream at the Exit. Until then, input for an ended process is no error.
	}()
	return nil
}

// feed copies input to stdin, no faster than the process reads, until either ends.
func (p *process) feed(input io.Reader) {
	if p.input.ended { // A daemon that has taken over does not know that.
		_, _ = io.Copy(io.Discard, input)
		return
	}
	for buffer, state := make([]byte, wire.Chunk), &p.input; ; {
		n, err := input.Read(buffer)
		state.ended = errors.Is(err, io.EOF)
		switch {
		case state.ended && p.terminal != nil:
			p.terminal.endInput(state.midLine)
		case state.ended:
			p.stdin.Close()
		}
		if err != nil {
			return
		}
		state.bytes, state.midLine = state.bytes+int64(n), buffer[n-1] != '\n' && buffer[n-1] != '\r'
		// Any other error is of a process that has closed its stdin, whose input is dropped.
		if _, err := p.stdin.Write(buffer[:n]); errors.Is(err, os.ErrClosed) {
			return
		}
	}
}

// A terminal is our end of a pseudo-terminal of the jail's own.
type terminal struct {
	master *os.File
	// slave is held so that reading the master waits, and does not fail, while no process has it open.
	slave int
	path  string
}

// useTerminal puts a terminal in the place of a process's pipes, and makes it the controlling one.
func (p *process) useTerminal(size guestproto.Size) error {
	t, err := openTerminal(size)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	p.closeStreams()
	p.terminal, p.stdin, p.stdout, p.stderr = t, t.master, t.master, nil
	s := &p.script
	s.Call("close stdin", unix.SYS_CLOSE, 0)
	s.Call("open the terminal", unix.SYS_OPENAT, 0, s.Text(t.path), unix.O_RDWR|unix.O_NOCTTY)
	s.Call("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY, 0)
	s.Call("connect stdout", unix.SYS_DUP3, 0, 1, 0)
	s.Call("connect stderr", unix.SYS_DUP3, 0, 2, 0)
	return nil
}

func openTerminal(size guestproto.Size) (*terminal, error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := sys.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	t := &terminal{master: os.NewFile(uintptr(master), "terminal"), slave: -1}
	number, errNumber := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	t.path = "/dev/pts/" + strconv.Itoa(int(number))
	if err = errors.Join(errNumber, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0), t.resize(size), useUTF8(master)); err == nil {
		t.slave, err = sys.Open(t.path, flags, 0)
	}
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

// useUTF8 has a backspace erase a whole character, as the sandbox's locale expects.
func useUTF8(fd int) error {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	return unix.IoctlSetTermios(fd, unix.TCSETS, modes)
}

func (t *terminal) resize(size guestproto.Size) error {
	return sys.Control(t.master, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: uint16(size.Rows), Col: uint16(size.Cols)})
	})
}

// foreground returns the process group that a signal for the process goes to.
func (p *process) foreground() int {
	var group uint32
	if p.terminal != nil {
		_ = sys.Control(p.terminal.master, func(fd int) (err error) {
			group, err = unix.IoctlGetUint32(fd, unix.TIOCGPGRP)
			return err
		})
	}
	if group <= 1 { // The process has no terminal, or that has no foreground.
		return p.pid
	}
	return int(group)
}

// endInput types Ctrl-D. Within a line, the first one only ends that.
func (t *terminal) endInput(midLine bool) {
	keys := "\x04"
	if midLine {
		keys += keys
	}
	_, _ = t.master.WriteString(keys) // The process may have ended.
}

func (t *terminal) close() {
	t.master.Close()
	t.releaseSlave()
}

// releaseSlave lets the master hang up once no process has the terminal open.
func (t *terminal) releaseSlave() {
	unix.Close(t.slave)
	t.slave = -1
}

const (
	// firstRead is small, as each page that is touched adds to a short job's cost.
	firstRead = 4 << 10
	// tailDelay is how long output past the cap gathers before it is sent.
	tailDelay = 20 * time.Millisecond
)

// An output sends a process's stdout or stderr to the daemon.
type output struct {
	conn          outlet
	pipe          *os.File
	data, skipped wire.Type
	guestproto.Keep
	progress *progress
}

// progress shows whether a process's outputs are waiting for the daemon to take their bytes.
type progress struct{ sending, sent atomic.Int64 }

// pass drops the data if the daemon has given the stream up, so that the process is not held up.
func (o *output) pass(data []byte) {
	o.progress.sending.Add(1)
	defer o.progress.sending.Add(-1)
	defer o.progress.sent.Add(int64(len(data)))
	_ = o.conn.Send(o.data, data)
}

// forward sends what comes out of the pipe, until its end. Once the pipe's
// deadline has passed, it takes only what is already there.
func (o *output) forward() {
	buffer := make([]byte, firstRead)
	read := drain(o.pipe, func(fd int) (int, error) { return sys.Read(fd, buffer) })
	for sent := int64(0); o.Tail == 0 || sent < o.Head; {
		n := read()
		if n == 0 {
			return
		}
		o.pass(buffer[:n])
		sent += int64(n)
		if n == firstRead && len(buffer) == firstRead {
			buffer = make([]byte, wire.Chunk)
		}
	}
	t := &tail{output: o, ring: make([]byte, o.Tail)}
	for take := drain(o.pipe, t.take); take() > 0; { //nolint:revive // take does the work
	}
	t.send()
}

// A tail sends only the end of what gathers, since the daemon would drop the rest.
// A flood then costs the one copy that any reader of a pipe makes.
type tail struct {
	*output
	mu       sync.Mutex
	ring     []byte
	gathered int64
	inOrder  []byte
}

func (t *tail) take(fd int) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n, err := sys.Read(fd, t.ring[t.gathered%t.Tail:])
	if n > 0 {
		if t.gathered == 0 {
			time.AfterFunc(tailDelay, t.send)
		}
		t.gathered += int64(n)
	}
	return n, err
}

// send passes on what has gathered. It ignores errors, as pass does.
func (t *tail) send() {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.gathered > t.Tail:
		oldest := t.gathered % t.Tail
		t.inOrder = append(append(t.inOrder[:0], t.ring[oldest:]...), t.ring[:oldest]...)
		_ = t.conn.Queue(t.skipped, wire.Encode(&guestproto.Skipped{Bytes: t.gathered - t.Tail}))
		_ = t.conn.Send(t.data, t.inOrder)
	case t.gathered > 0:
		_ = t.conn.Send(t.data, t.ring[:t.gathered])
	}
	t.gathered = 0
}

// drain returns a function that calls take until that has something, and gives 0 at the pipe's end.
// Past the pipe's deadline the function tries once, and ends after a pipeful, which is all that was there then.
// It makes no garbage, which would slow a flood by a tenth.
func drain(pipe *os.File, take func(fd int) (int, error)) func() int {
	var n int
	raw, err := pipe.SyscallConn() // It fails only for a nil file.
	try := func(fd uintptr) bool {
		n, err = take(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	}
	late := 0
	tryLate := func(fd uintptr) {
		if late == 0 || late < capacity(fd) {
			try(fd)
			late += max(n, 0)
		}
	}
	return func() int {
		n = 0
		if errors.Is(raw.Read(try), os.ErrDeadlineExceeded) {
			_ = raw.Control(tryLate) // An error counts as the pipe's end.
		}
		return max(n, 0)
	}
}

// capacity returns the most that can wait in a pipe or a terminal.
func capacity(fd uintptr) int {
	const ofTerminal = 1 << 20 // That is more than the kernel's buffers have.
	size, err := unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0)
	if err != nil {
		return ofTerminal
	}
	return size
}
