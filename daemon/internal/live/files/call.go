package files

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

// streams are what a call has beside its result. Each is nil unless the operation has it.
type streams struct {
	input  io.Reader
	output io.Writer
	event  func(_ *fileproto.Event, notice string) error
}

// ask has a file server answer a request, and returns its result with the sandbox's notice.
func ask[T any, P interface {
	*T
	fileproto.Answer
}](ctx context.Context, s Service, caller auth.Caller, r *request, with streams) (result *T, notice string, err error) {
	c := &call{request: r, streams: with, parse: func(f wire.Frame) (err error) {
		result, err = fileproto.Parse[T, P](f)
		return err
	}}
	if err := c.run(ctx, s.Live, caller); err != nil {
		return nil, "", explain(ctx, r.id, err)
	}
	return result, c.use.TakeNotice(), nil
}

// A call is a request while it is being answered.
type call struct {
	*request
	streams
	parse func(result wire.Frame) error
	use   *live.Use
	// tookInput is set once the server has asked for the input.
	tookInput bool
	// gaveInput is set once all of the input is on its way.
	gaveInput atomic.Bool
}

// grace is how long the server may go on after the caller has gone. To kill it amid a move or a write would leave that half done.
func (c *call) grace() time.Duration {
	if c.Op == fileproto.Move || c.gaveInput.Load() {
		return time.Minute
	}
	if c.input != nil {
		return tidyTimeout
	}
	return 0
}

// tidyTimeout is how long a server whose input is cut off has to remove its draft. On an overlay before Linux 6.10, that has a name.
const tidyTimeout = 5 * time.Second

func (c *call) changesFiles() bool {
	return c.input != nil || c.Op == fileproto.Mkdir || c.Op == fileproto.Move || c.Op == fileproto.Remove
}

func (c *call) run(ctx context.Context, s *live.Service, caller auth.Caller) error {
	if c.problem != nil {
		return c.problem
	}
	if c.changesFiles() {
		if err := policy.MayWrite(s.Config()); err != nil {
			return err
		}
		if err := s.Budget.Check(caller.Payer()); err != nil {
			return err
		}
	}
	b, err := s.Find(ctx, caller, c.id)
	if err != nil {
		return err
	}
	if c.use, err = b.Use(ctx, caller); err != nil {
		return err
	}
	defer c.use.Release()
	c.Cwd = cmp.Or(c.use.Cwd, ".")
	if !c.changesFiles() {
		return c.serve(ctx)
	}
	if c.input != nil {
		c.limitInput()
	}
	const action = "write"
	if err := s.Budget.Spend(caller.Payer(), action); err != nil {
		return err
	}
	err = c.serve(ctx)
	if _, refused := errors.AsType[*fileproto.Failure](err); refused && !c.tookInput {
		_ = s.Budget.Refund(caller.Payer(), action) // The refusal is what the caller needs to hear.
	}
	unsafe := c.use.Commit(context.WithoutCancel(ctx)) // A call that has failed may have changed files too.
	return cmp.Or(err, unsafe)
}

// limitInput holds the input to a quota that is only watched. An archive may replace any of the files, so it gets all of the quota.
func (c *call) limitInput() {
	if usage := c.use.WatchedUsage(); usage != nil {
		c.Room, c.HasRoom = max(usage.Room, 0), true
		if c.Op == fileproto.Unpack {
			c.Room = usage.Used + usage.Room
		}
	}
}

// serve starts a file server, and returns once that has given its last frame.
func (c *call) serve(ctx context.Context) error {
	server, err := startServer(ctx, c.use, c.user, c.grace)
	if err != nil {
		return err
	}
	defer server.stop()
	conn := wire.NewConn(server)
	_ = conn.SendMessage(fileproto.TypeCall, &c.Call) // If the server is gone, the next read says why.
	return c.converse(conn)
}

// converse takes the server's frames, and refuses those that the operation does not have.
func (c *call) converse(conn *wire.Conn) error {
	for {
		f, err := conn.Recv()
		switch {
		case err != nil:
		case f.Type == fileproto.TypeData && c.output != nil:
			_, err = c.output.Write(f.Payload)
			err = undelivered(err)
		case f.Type == fileproto.TypeEvent && c.event != nil:
			err = c.passEvent(f)
		case f.Type == fileproto.TypeReady && c.input != nil:
			return c.sendInput(conn)
		case f.Type == fileproto.TypeResult && c.input != nil:
			return f.Unexpected()
		default:
			return c.conclude(f)
		}
		if err != nil {
			return err
		}
	}
}

func (c *call) conclude(f wire.Frame) error {
	switch f.Type {
	case fileproto.TypeResult:
		return c.parse(f)
	case fileproto.TypeFailure:
		failure, err := fileproto.Parse[fileproto.Failure](f)
		if err != nil {
			return err
		}
		return failure
	}
	return f.Unexpected()
}

func (c *call) passEvent(f wire.Frame) error {
	event, err := fileproto.Parse[fileproto.Event](f)
	if err != nil {
		return err
	}
	var notice string
	if event.Kind == fileproto.Watching {
		notice = c.use.TakeNotice()
	}
	return undelivered(c.event(event, notice))
}

func undelivered(err error) error {
	if err == nil {
		return nil
	}
	return fault.From(err, rpc.CodeCancelled, "")
}

// roomCheck is how many bytes of input pass between two looks at the room for them.
const roomCheck = 16 << 20

// sendInput sends the input until that ends, or the server has had its last word.
func (c *call) sendInput(conn *wire.Conn) error {
	c.tookInput = true
	concluded := make(chan error, 1)
	var last wire.Frame
	go func() { // It ends when the server is stopped, at the latest.
		var err error
		last, err = conn.Recv()
		concluded <- err
	}()
	buffer, whole := make([]byte, fileproto.DataChunk), false
	for unchecked := 0; len(concluded) == 0 && !whole; {
		n, err := c.input.Read(buffer)
		if err != nil && !errors.Is(err, io.EOF) {
			go conn.Send(fileproto.TypeFailure) //nolint:errcheck // A server that has gone has nothing to tidy.
			select {
			case <-concluded:
			case <-time.After(tidyTimeout):
			}
			return fault.From(cutOffError{err}, rpc.CodeInvalid, "no file has a part of its content: send all of it again")
		}
		if conn.Send(fileproto.TypeData, buffer[:n]) != nil {
			break
		}
		c.gaveInput.Store(err != nil)
		whole = err != nil && conn.Send(fileproto.TypeEnd) == nil
		unchecked += n
		if unchecked >= roomCheck {
			if err := c.use.CheckRoom(); err != nil {
				return err
			}
			unchecked = 0
		}
	}
	if err := <-concluded; err != nil {
		return err
	}
	if last.Type == fileproto.TypeResult && !whole {
		return last.Unexpected()
	}
	return c.conclude(last)
}

type cutOffError struct{ cause error }

func (e cutOffError) Error() string { return "the upload was cut off: " + e.cause.Error() }
func (e cutOffError) Unwrap() error { return e.cause }
