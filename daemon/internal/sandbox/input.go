package sandbox

import (
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

var (
	errNoStdin = errors.New("the command takes no input")
	// ErrInputGap reports input that does not follow on from what the process has had.
	ErrInputGap = errors.New("the command has not had all input before that offset")
)

// openStdin gives the process's stdin a stream on a connection. Its mutex must be held.
func (p *Process) openStdin(l *link) error {
	stdin, err := l.mux.Open(guestproto.EncodeRequest(guestproto.RequestStdin, &guestproto.Stdin{ID: p.id, Count: p.uncounted}))
	if err == nil {
		p.stdinLink, p.stdin = l, stdin
	}
	return err
}

// reopenStdin waits for the next connection, and gives stdin a stream there.
func (p *Process) reopenStdin(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(p.interrupted, func() { cancel(context.Cause(p.interrupted)) })()
	l, err := p.sandbox.awaitLink(ctx, p.stdinLink) // Only the holder of the turn changes the link.
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := context.Cause(p.interrupted); err != nil {
		return err
	}
	return p.openStdin(l)
}

// countInput learns how much input a process has had from earlier daemons. Only the end of the process interrupts it.
func (p *Process) countInput(ctx context.Context) error {
	for p.uncounted {
		if err := p.reopenStdin(ctx); err != nil {
			return err
		}
		answer, err := p.stdin.AwaitAnswer()
		if errors.Is(err, ErrDetached) {
			continue
		}
		var had guestproto.Skipped
		if err == nil {
			had, err = wire.Parse[guestproto.Skipped](wire.Frame{Payload: answer})
		}
		if err != nil {
			return endedBy(err)
		}
		p.fed, p.uncounted = min(max(had.Bytes, 0), maxTotal), false
	}
	return nil
}

func endedBy(err error) error {
	if errors.Is(err, mux.ErrReset) || errors.Is(err, mux.ErrClosed) {
		return ErrEnded
	}
	return err
}

func (p *Process) takeInputTurn(ctx context.Context) (done func(), _ error) {
	if !p.hasStdin {
		return nil, errNoStdin
	}
	select {
	case p.inputTurn <- struct{}{}:
		return func() { <-p.inputTurn }, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Input writes to the process's stdin, no faster than it reads, and with eof then closes that.
// sending sees each piece just before it goes. If ctx ends first, stdin stays open for another call.
func (p *Process) Input(ctx context.Context, data []byte, eof bool, sending func([]byte)) error {
	if err := p.sandbox.whenRunning(func() error { return nil }); err != nil {
		return err
	}
	return p.InputAt(ctx, nil, data, eof, sending)
}

// InputAt is like Input, and does not wake the sandbox. offset, unless nil, is where data begins in the process's input. What that has had of it is left out.
func (p *Process) InputAt(ctx context.Context, offset *int64, data []byte, eof bool, sending func([]byte)) error {
	done, err := p.takeInputTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := p.countInput(ctx); err != nil {
		return err
	}
	if offset != nil {
		if *offset > p.fed {
			return ErrInputGap
		}
		data = data[min(p.fed-*offset, int64(len(data))):]
	}
	for data, err = p.write(ctx, data, eof, sending); errors.Is(err, ErrDetached); {
		if err = p.reopenStdin(ctx); err == nil {
			data, err = p.write(ctx, data, eof, sending)
		}
	}
	return err
}

// write uses the stream that stdin has now, and returns what it has not sent.
func (p *Process) write(ctx context.Context, data []byte, eof bool, sending func([]byte)) (rest []byte, err error) {
	stdin, gate := p.stdin, &p.sandbox.gate
	for len(data) > 0 && err == nil {
		var n int
		if n, err = stdin.AwaitRoom(ctx); err == nil {
			piece := data[:min(len(data), n, wire.Chunk)]
			sending(piece)
			gate.RLock()
			n, err = stdin.Write(piece)
			gate.RUnlock()
			data, p.fed = data[n:], p.fed+int64(n)
		}
	}
	if eof && err == nil {
		gate.RLock()
		err = stdin.CloseWrite()
		gate.RUnlock()
	}
	return data, endedBy(err)
}
