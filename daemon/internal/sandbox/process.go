package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// MaxExecProcesses is how many processes with EndSession may run in a sandbox at once.
	MaxExecProcesses = 16
	// MaxLiveProcesses is how many with KeepRunning may. Each has up to two streams, which leaves half of the connection's for ports and other calls.
	MaxLiveProcesses = mux.MaxOpened / 4
)

var (
	// ErrTooMany reports that MaxExecProcesses or MaxLiveProcesses are running.
	ErrTooMany = errors.New("commands run in it already")
	// ErrEnded reports that a process is no longer running, or that the job beside which it was to run is not.
	ErrEnded = errors.New("the command has ended")
)

// A Process is a command in a sandbox. One goroutine calls Started and then Wait.
// Others may call the other methods meanwhile.
type Process struct {
	sandbox   *Sandbox
	id        guestproto.ProcessID
	leftovers guestproto.Leftovers
	besideJob bool
	scan      *guestproto.ScanRequest
	// resumable is as in its Start. recorded says that the guest keeps its Exit until Forget.
	resumable, recorded bool
	// HeldBack, unless nil, returns how many of the bytes that Wait has passed on would be needed again after a crash.
	HeldBack func(rpc.Stream) int64

	started guestproto.Started

	// Only Wait uses these. taken is what the guest has been told that it may forget.
	stdout, stderr outputCheck
	taken          guestproto.Offsets

	// interrupted ends with Close or Leave.
	interrupted context.Context //nolint:containedctx // It is the process's life.
	interrupt   context.CancelCauseFunc
	inputTurn   chan struct{} // holds a token while an Input is under way
	released    atomic.Bool
	// fed counts the bytes of its input, unless an earlier daemon has sent some. Only the holder of the turn uses the two.
	fed       int64
	uncounted bool

	// The mutex guards the streams, each of which is replaced on a new connection. They are nil until they have been opened.
	mu        sync.Mutex
	link      *link
	stream    *mux.Stream
	conn      *wire.Conn
	stdinLink *link
	stdin     *mux.Stream
	hasStdin  bool
	killed    bool
}

func (s *Sandbox) newProcess(start *guestproto.Start, recorded bool) *Process {
	p := &Process{
		sandbox: s, id: start.ID, leftovers: start.Leftovers, besideJob: start.Beside != 0, scan: start.Scan, resumable: start.Resumable, recorded: recorded && start.Resumable,
		stdout: outputCheck{Keep: start.Stdout, name: rpc.Stdout}, stderr: outputCheck{Keep: start.Stderr, name: rpc.Stderr},
		inputTurn: make(chan struct{}, 1), hasStdin: start.Stdin || start.Terminal != (guestproto.Size{}),
	}
	p.interrupted, p.interrupt = context.WithCancelCause(context.Background())
	return p
}

// Start sends a process to the guest. Process.Started says what came of it. The Process must be closed,
// unless Started has failed or Wait has returned. One that has its ID already is a job's, and needs Forget too.
//
// A process with EndSession belongs to the job of the latest process with EndSandbox, if there has been one.
// Once that has ended, Started gives ErrEnded, so nothing runs while the job's files are collected.
func (s *Sandbox) Start(start *guestproto.Start) (p *Process, _ error) {
	request := *start
	request.Resumable = start.Leftovers == guestproto.KeepRunning && (s.Features().MicroVM || s.kept && start.ID != 0)
	err := s.whenRunning(func() (err error) {
		if p, err = s.admit(&request); err == nil {
			err = p.send(&request)
		}
		return err
	})
	if err != nil && p != nil {
		p.Close()
		return nil, p.explain(context.Background(), err)
	}
	return p, err
}

func (p *Process) send(start *guestproto.Start) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err = p.open(p.link, guestproto.RequestStart, start); err == nil && p.hasStdin {
		err = p.openStdin(p.link)
	}
	_ = p.link.mux.Flush() // If the guest is gone, Started says why.
	return err
}

// open gives the process a stream on a connection. Its mutex must be held.
func (p *Process) open(l *link, t wire.Type, message wire.Message) error {
	stream, err := l.mux.Open(guestproto.EncodeRequest(t, message))
	if err != nil {
		return err
	}
	p.link, p.stream, p.conn = l, stream, wire.NewConn(stream)
	if p.leftovers == guestproto.KeepRunning { // There may be hundreds. A Failure can quote a whole argument.
		p.conn.MaxReceived = 1 << 20
	}
	return nil
}

// admit counts a process, and gives its Start the ids.
func (s *Sandbox) admit(start *guestproto.Start) (*Process, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	isExec, most := start.Leftovers == guestproto.EndSession, MaxLiveProcesses
	if isExec {
		most = MaxExecProcesses
	}
	switch {
	case isExec && s.jobID != 0 && !s.serving:
		return nil, ErrEnded
	case s.state != Running:
		return nil, s.refusal("start a process")
	case start.Leftovers != guestproto.EndSandbox && s.others == most:
		return nil, fmt.Errorf("%d %w", most, ErrTooMany)
	}
	recorded := start.ID != 0
	start.ID, start.Beside, s.serving = cmp.Or(start.ID, guestproto.ProcessID(rand.Uint64()|1)), 0, true // The guest may have another daemon's.
	if isExec {
		start.Beside = s.jobID
	}
	if start.Leftovers == guestproto.EndSandbox {
		s.jobID = start.ID
	} else {
		s.others++
	}
	p := s.newProcess(start, recorded)
	p.link = s.link
	if p.resumable {
		s.resumable[p.id] = p
	}
	return p, nil
}

// release ends the process's part in the sandbox, and reports whether this call was the first to do so.
func (p *Process) release() (first bool) {
	if p.released.Swap(true) {
		return false
	}
	p.interrupt(ErrEnded)
	s := p.sandbox
	s.mu.Lock()
	delete(s.resumable, p.id)
	if p.leftovers != guestproto.EndSandbox {
		s.others--
	} else {
		s.serving = false
		s.link.mux.CutServed()
	}
	s.mu.Unlock()
	p.mu.Lock()
	stdin := p.stdin
	p.mu.Unlock()
	if stdin != nil {
		s.abandon(stdin)
	}
	return true
}

// explain returns the cause of an error on the process's stream. To a process beside a job, the loss of the guest is the end of that job.
func (p *Process) explain(ctx context.Context, err error) error {
	failure, _ := errors.AsType[*guestproto.Failure](err)
	if p.besideJob && (errors.Is(err, mux.ErrClosed) || failure != nil && failure.Cause == guestproto.CauseEnded) {
		err = ErrEnded
	} else if isHangUp(err) {
		err = ErrStopped
	}
	return p.sandbox.explain(ctx, err)
}

// Started waits until the process runs. If the guest could not start it, the error is a *guestproto.Failure.
// After any error, the end of ctx included, the Process is closed.
func (p *Process) Started(ctx context.Context) error {
	stop := context.AfterFunc(ctx, p.Close)
	f, err := p.conn.Recv()
	switch {
	case errors.Is(err, ErrDetached): // The guest has carried the start out, and Wait hears what came of it.
		err = nil
	case err == nil && f.Type != guestproto.TypeStarted:
		err = failureIn(f)
	case err == nil:
		p.started, err = wire.Parse[guestproto.Started](f)
	}
	if inTime := stop(); err == nil && !inTime {
		err = ctx.Err()
	}
	if err != nil {
		p.Close()
	}
	return p.explain(ctx, err)
}

// PID returns the id that the guest has claimed for the process, once Started has returned. It is zero if a pause has come between.
func (p *Process) PID() int { return min(max(p.started.PID, 0), math.MaxInt32) }

// Wait passes on the process's output until it has ended, and closes the Process. Each piece comes with how
// many bytes were left out before it, as the Start allowed. While output is busy, this process alone is held up.
func (p *Process) Wait(output func(_ rpc.Stream, skipped int64, data []byte)) (guestproto.Exit, error) {
	exit, err := guestproto.Exit{}, ErrDetached
	if p.conn != nil {
		exit, err = p.readUntilExit(output)
	}
	for errors.Is(err, ErrDetached) && p.resumable {
		if err = p.attachAgain(); err == nil {
			exit, err = p.readUntilExit(output)
		}
	}
	if err != nil {
		p.Close()
		return guestproto.Exit{}, p.explain(context.Background(), err)
	}
	if !p.release() || p.recorded {
		return exit, nil
	}
	s, done := p.sandbox, p
	if p.scan != nil { // The stream stays open for Sandbox.Scan, in place of any earlier one.
		s.mu.Lock()
		done, s.scanned = s.scanned, p
		s.mu.Unlock()
	}
	if done != nil {
		s.abandon(done.stream)
	}
	return exit, nil
}

func (p *Process) readUntilExit(output func(rpc.Stream, int64, []byte)) (guestproto.Exit, error) {
	for {
		f, err := p.conn.Recv()
		if err != nil {
			return guestproto.Exit{}, err
		}
		switch f.Type {
		case guestproto.TypeStdout:
			err = p.stdout.pass(f, output)
		case guestproto.TypeStderr:
			err = p.stderr.pass(f, output)
		case guestproto.TypeStdoutSkipped:
			err = p.stdout.skip(f)
		case guestproto.TypeStderrSkipped:
			err = p.stderr.skip(f)
		case guestproto.TypeExit:
			return parseExit(f)
		default:
			err = failureIn(f)
		}
		if err != nil {
			return guestproto.Exit{}, err
		}
		p.confirmOutput()
	}
}

func parseExit(f wire.Frame) (guestproto.Exit, error) {
	exit, err := wire.Parse[guestproto.Exit](f)
	if err == nil && (exit.Code < 0 || exit.Code > 255 || exit.Signal < 0 || exit.Signal > 64 || exit.CPU < 0 || exit.MaxRSS < 0 || exit.KilledProcesses < 0) {
		err = fmt.Errorf("%w: an impossible exit", wire.ErrProtocol)
	}
	return exit, err
}

// Signal sends a signal to the process's group, or to the one in its terminal's foreground.
func (p *Process) Signal(sig unix.Signal) error {
	return p.control(guestproto.Control{ID: p.id, Signal: int(sig)})
}

// Resize changes the size of the process's terminal.
func (p *Process) Resize(size guestproto.Size) error {
	return p.control(guestproto.Control{ID: p.id, Size: size})
}

func (p *Process) control(c guestproto.Control) error {
	return p.sandbox.whenRunning(func() error {
		if l, err := p.sandbox.linkIn("", Running); err != nil || l.conn.SendMessage(guestproto.TypeControl, &c) != nil {
			return ErrEnded
		}
		return nil
	})
}

// Kill asks the guest to end the process and its leftovers at once. Wait then returns. Unread input does not hold it up.
func (p *Process) Kill() {
	p.sendKill()
	if s := p.sandbox; s.isPaused() {
		_ = s.wake() // If the sandbox cannot be woken, a Close has the process killed when it is.
	}
}

func (p *Process) sendKill() {
	p.mu.Lock()
	p.killed = true
	conn := p.conn
	p.mu.Unlock()
	if conn != nil {
		_ = conn.Send(guestproto.TypeKill) // If the guest is gone, Wait says so.
	}
}

// Close gives up on a process: it asks the guest to kill it, and interrupts Started, Wait and Input.
// It does nothing once Wait has returned.
func (p *Process) Close() {
	if errors.Is(context.Cause(p.interrupted), ErrLeft) || !p.release() {
		return
	}
	s := p.sandbox
	defer time.AfterFunc(stallTimeout, s.Disconnect).Stop()
	s.mu.Lock()
	l := s.link
	s.mu.Unlock()
	p.mu.Lock()
	stream, conn := p.stream, p.conn
	if p.resumable && l != p.link { // The guest has been told to keep the process, and Wait has yet to attach.
		stream, _ = l.mux.Open(guestproto.EncodeRequest(guestproto.RequestAttach, &guestproto.Attach{ID: p.id})) // If that fails, the next connection kills it.
		conn = wire.NewConn(stream)
	}
	p.mu.Unlock()
	if stream != nil {
		_ = conn.Send(guestproto.TypeKill) // The guest may be gone.
		stream.Close()
	}
}

// maxTotal keeps a count exact in any JSON reader.
const maxTotal = 1 << 52

// An outputCheck holds a guest to what it may leave out of a process's stdout or stderr.
type outputCheck struct {
	guestproto.Keep
	name           rpc.Stream
	total, skipped int64
}

// skip takes a frame that holds a Skipped.
func (c *outputCheck) skip(f wire.Frame) error {
	skipped, err := wire.Parse[guestproto.Skipped](f)
	if err == nil && (c.Tail == 0 || c.total < c.Head || c.skipped != 0 || skipped.Bytes < 1 || skipped.Bytes > maxTotal-c.total) {
		return f.Unexpected()
	}
	c.skipped = skipped.Bytes
	return err
}

// pass takes a frame of bytes, and gives them to output.
func (c *outputCheck) pass(f wire.Frame, output func(rpc.Stream, int64, []byte)) error {
	if c.skipped != 0 && int64(len(f.Payload)) < c.Tail {
		return f.Unexpected()
	}
	output(c.name, c.skipped, f.Payload)
	c.total, c.skipped = c.total+c.skipped+int64(len(f.Payload)), 0
	return nil
}
