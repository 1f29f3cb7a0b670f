package sandbox

import (
	"context"
	"errors"
	"fmt"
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

	errNoStdin = errors.New("the command takes no input")
)

// A Process is a command in a sandbox. One goroutine calls Started and then Wait.
// Others may call the other methods meanwhile.
type Process struct {
	sandbox        *Sandbox
	id             guestproto.ProcessID
	leftovers      guestproto.Leftovers
	besideJob      bool
	scan           *guestproto.ScanRequest
	stream         *mux.Stream
	conn           *wire.Conn
	stdout, stderr outputCheck

	stdin     *mux.Stream   // nil if the process takes no input
	inputTurn chan struct{} // holds a token while an Input is under way
	released  atomic.Bool
}

// Start sends a process to the guest. Process.Started says what came of it. The Process must be closed,
// unless Started has failed or Wait has returned.
//
// A process with EndSession belongs to the job of the latest process with EndSandbox, if there has been one.
// Once that has ended, Started gives ErrEnded, so nothing runs while the job's files are collected.
func (s *Sandbox) Start(start *guestproto.Start) (_ *Process, err error) {
	request := *start
	if err := s.admit(&request); err != nil {
		return nil, err
	}
	p := &Process{
		sandbox: s, id: request.ID, leftovers: start.Leftovers, besideJob: request.Beside != 0, scan: start.Scan, inputTurn: make(chan struct{}, 1),
		stdout: outputCheck{Keep: start.Stdout, name: rpc.Stdout}, stderr: outputCheck{Keep: start.Stderr, name: rpc.Stderr},
	}
	if p.stream, err = s.mux.Open(guestproto.EncodeRequest(guestproto.RequestStart, &request)); err != nil {
		p.release()
		return nil, p.explain(context.Background(), err)
	}
	p.conn = wire.NewConn(p.stream)
	if start.Leftovers == guestproto.KeepRunning { // There may be hundreds. A Failure can quote a whole argument.
		p.conn.MaxReceived = 1 << 20
	}
	if start.Stdin || start.Terminal != (guestproto.Size{}) {
		if p.stdin, err = s.mux.Open(guestproto.EncodeRequest(guestproto.RequestStdin, &request.ID)); err != nil {
			p.Close()
			return nil, p.explain(context.Background(), err)
		}
	}
	_ = s.mux.Flush() // If the guest is gone, Started says why.
	return p, nil
}

// admit counts a process, and gives its Start the ids.
func (s *Sandbox) admit(start *guestproto.Start) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	isExec, most := start.Leftovers == guestproto.EndSession, MaxLiveProcesses
	if isExec {
		most = MaxExecProcesses
	}
	switch {
	case isExec && s.jobID != 0 && !s.serving:
		return ErrEnded
	case s.state != Running:
		return s.refusal("start a process")
	case start.Leftovers != guestproto.EndSandbox && s.others == most:
		return fmt.Errorf("%d %w", most, ErrTooMany)
	}
	s.lastID++
	start.ID, start.Beside, s.serving = s.lastID, 0, true
	if isExec {
		start.Beside = s.jobID
	}
	if start.Leftovers == guestproto.EndSandbox {
		s.jobID = start.ID
	} else {
		s.others++
	}
	return nil
}

// release ends the process's part in the sandbox, and reports whether this call was the first to do so.
func (p *Process) release() (first bool) {
	if p.released.Swap(true) {
		return false
	}
	s := p.sandbox
	s.mu.Lock()
	if p.leftovers != guestproto.EndSandbox {
		s.others--
	} else {
		s.serving = false
		s.mux.CutServed()
	}
	s.mu.Unlock()
	if p.stdin != nil {
		s.abandon(p.stdin)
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
	if err == nil && f.Type != guestproto.TypeStarted {
		err = failureIn(f)
	}
	if inTime := stop(); err == nil && !inTime {
		err = ctx.Err()
	}
	if err != nil {
		p.Close()
	}
	return p.explain(ctx, err)
}

// Wait passes on the process's output until it has ended, and closes the Process. Each piece comes with how
// many bytes were left out before it, as the Start allowed. While output is busy, this process alone is held up.
func (p *Process) Wait(output func(_ rpc.Stream, skipped int64, data []byte)) (guestproto.Exit, error) {
	exit, err := p.readUntilExit(output)
	if err != nil {
		p.Close()
		return guestproto.Exit{}, p.explain(context.Background(), err)
	}
	if !p.release() {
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
			err = f.Unexpected()
		}
		if err != nil {
			return guestproto.Exit{}, err
		}
	}
}

func parseExit(f wire.Frame) (guestproto.Exit, error) {
	exit, err := wire.Parse[guestproto.Exit](f)
	if err == nil && (exit.Code < 0 || exit.Code > 255 || exit.Signal < 0 || exit.Signal > 64 || exit.CPU < 0 || exit.MaxRSS < 0 || exit.KilledProcesses < 0) {
		err = fmt.Errorf("%w: an impossible exit", wire.ErrProtocol)
	}
	return exit, err
}

// Input writes to the process's stdin, no faster than it reads, and with eof then closes that.
// sending sees each piece just before it goes. If ctx ends first, stdin stays open for another call.
func (p *Process) Input(ctx context.Context, data []byte, eof bool, sending func([]byte)) error {
	if p.stdin == nil {
		return errNoStdin
	}
	select {
	case p.inputTurn <- struct{}{}:
		defer func() { <-p.inputTurn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	for len(data) > 0 {
		room, err := p.stdin.AwaitRoom(ctx)
		if err == nil {
			piece := data[:min(len(data), room, wire.Chunk)]
			sending(piece)
			_, err = p.stdin.Write(piece)
			data = data[len(piece):]
		}
		if errors.Is(err, mux.ErrReset) || errors.Is(err, mux.ErrClosed) {
			return ErrEnded
		}
		if err != nil {
			return err
		}
	}
	if eof && p.stdin.CloseWrite() != nil {
		return ErrEnded
	}
	return nil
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
	if p.sandbox.conn.SendMessage(guestproto.TypeControl, &c) != nil {
		return ErrEnded
	}
	return nil
}

// Kill asks the guest to end the process and its leftovers at once. Wait then returns. Unread input does not hold it up.
func (p *Process) Kill() {
	_ = p.conn.Send(guestproto.TypeKill) // If the guest is gone, Wait says so.
}

// Close gives up on a process: it asks the guest to kill it, and interrupts Started, Wait and Input.
// It does nothing once Wait has returned.
func (p *Process) Close() {
	if !p.release() {
		return
	}
	defer time.AfterFunc(stallTimeout, p.sandbox.Disconnect).Stop()
	p.Kill()
	p.stream.Close()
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
