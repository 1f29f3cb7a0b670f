// Package sandbox is the daemon's handle on one isolated machine, jail or microVM. A Sandbox
// copies files in and out, starts processes, dials ports and reports usage, by way of the guest
// agent inside. It takes nothing that the agent says on trust: every frame is checked, and every
// count bounded.
//
// A one-shot job calls AwaitBoot, CopyIn, Configure, Start, Process.Started, Process.Wait, Scan,
// Contents and Close. The calls from CopyIn to Start share one write and wait for no answer, so
// a guest that fails at one of them may say so only to a later call.
//
// A live sandbox can be frozen, and can outlast its connection and its instance: see pause.go.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

// ErrStopped reports a guest agent that has gone without a word.
var ErrStopped = errors.New("the guest agent stopped")

// stallTimeout is how long a guest that reads nothing can hold up a call that is being interrupted.
const stallTimeout = 10 * time.Second

// A Sandbox is an instance, and the connection to its guest agent. Any goroutine may call its methods.
// A call whose context ends returns that context's cause. Before the sandbox is Running, it is then Lost.
type Sandbox struct {
	features  atomic.Pointer[helperproto.Features]
	receiving sync.WaitGroup
	// connected ends when the guest is gone, with why as its cause.
	connected  context.Context //nolint:containedctx // It is the connection's life.
	disconnect context.CancelCauseFunc
	destroy    func() error
	proxy      atomic.Pointer[egress.Proxy] // nil without a network
	routes     guestRoutes
	// wake, unless nil, has the sandbox's owner make it Running. kept is set if the sandbox can outlast this process.
	wake func() error
	kept bool
	// gate is held for reading while a start or some input is sent, and for writing to see to it that none is.
	gate sync.RWMutex

	mu    sync.Mutex
	state State
	// changed is closed, and replaced, with each change of the state.
	changed chan struct{}
	// instance is nil while the sandbox is on the disk. link is its latest connection, and nil only before that of a Rejoin.
	instance *helperproto.Instance
	link     *link
	// resumable has the processes that a new connection must keep.
	resumable map[guestproto.ProcessID]*Process
	// serve takes the streams that the guest opens. They are refused unless serving is set,
	// which lasts from a Start to the end of a process with EndSandbox. In a live sandbox it lasts for good.
	serve   func(*mux.Stream, []byte)
	serving bool
	// jobID is the latest process with EndSandbox.
	jobID   guestproto.ProcessID
	others  int      // how many processes without EndSandbox have not ended
	scanned *Process // an ended process whose stream has a scan that nobody has read
}

// A link is one connection to the guest agent.
type link struct {
	guest helperproto.Socket
	conn  *wire.Conn
	mux   *mux.Mux
	// given is set once the connection has been given up, so that its end is no loss.
	given atomic.Bool
}

func newLink(guest helperproto.Socket) *link {
	conn := wire.NewConn(guest)
	return &link{guest: guest, conn: conn, mux: mux.New(conn, mux.Daemon)}
}

// New takes over an instance. The Sandbox is Booting, and must be closed.
func New(instance *helperproto.Instance) *Sandbox {
	s := newSandbox(instance.Features, Booting)
	s.instance, s.link = instance, newLink(instance.Guest)
	instance.Guest = nil // The link has it from now on.
	return s
}

func newSandbox(features helperproto.Features, state State) *Sandbox {
	s := &Sandbox{state: state, changed: make(chan struct{}), resumable: map[guestproto.ProcessID]*Process{}}
	s.features.Store(&features)
	s.connected, s.disconnect = context.WithCancelCause(context.Background())
	s.destroy = sync.OnceValue(func() error {
		if instance := s.takeInstance(); instance != nil {
			return instance.Destroy()
		}
		return nil
	})
	return s
}

func (s *Sandbox) takeInstance() *helperproto.Instance {
	s.mu.Lock()
	defer s.mu.Unlock()
	instance := s.instance
	s.instance = nil
	return instance
}

// instanceFor returns the instance, or the error for a call if there is none.
func (s *Sandbox) instanceFor(call string) (*helperproto.Instance, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == nil || s.state == Closed {
		return nil, s.refusal(call)
	}
	return s.instance, nil
}

// Context returns a context that ends when the guest agent is gone.
func (s *Sandbox) Context() context.Context { return s.connected }

// Cause says why the guest agent is gone. It is nil while the agent is there.
func (s *Sandbox) Cause() error { return context.Cause(s.connected) }

// Features returns what the instance has.
func (s *Sandbox) Features() helperproto.Features { return *s.features.Load() }

// Usage returns the kernel's account of the sandbox so far.
func (s *Sandbox) Usage() (helperproto.Usage, error) {
	instance, err := s.instanceFor("read the usage")
	if err != nil {
		return helperproto.Usage{}, err
	}
	return instance.Usage()
}

// AwaitBoot waits until the guest agent has built its sandbox, which is then Ready.
func (s *Sandbox) AwaitBoot(ctx context.Context) error {
	const call = "await the boot"
	l, err := s.linkIn(call, Booting)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, s.Disconnect)()
	if err := l.readHello(); err != nil {
		s.DisconnectFor(err)
		return s.explain(ctx, mux.ErrClosed)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.enter(Ready) {
		return s.refusal(call)
	}
	s.receive(l)
	return nil
}

// receive starts to take a connection's frames. The mutex must be held, and the sandbox not be Lost.
func (s *Sandbox) receive(l *link) {
	s.receiving.Go(func() {
		err := l.mux.Run(s.accept, failureIn)
		if !l.given.Load() {
			s.DisconnectFor(err)
		}
	})
}

func (l *link) readHello() error {
	f, err := l.conn.Recv()
	if err != nil {
		return err
	}
	if f.Type != guestproto.TypeHello {
		return failureIn(f)
	}
	hello, err := wire.Parse[guestproto.Hello](f)
	if err == nil && hello.Version != guestproto.Version {
		err = fault.New(rpc.CodeBackendUnavailable, "", "the guest agent speaks version %d and the runner %d: install them together", hello.Version, guestproto.Version)
	}
	return err
}

// failureIn returns the error for a frame that has come in place of another: its Failure, if it holds one.
func failureIn(f wire.Frame) error {
	if f.Type != guestproto.TypeFailure {
		return f.Unexpected()
	}
	failure, err := wire.Parse[guestproto.Failure](f)
	if err != nil {
		return err
	}
	return &failure
}

// SetUp ends the copying in, and makes the sandbox Running. serve takes each stream that the guest opens, with its
// guestproto.Call. It must neither wait nor call the Sandbox, and must see to it that the stream is answered and closed.
// It may be nil if there is no network. When a process with EndSandbox ends, those streams are cut, and serve is
// not called again before another Start.
func (s *Sandbox) SetUp(ctx context.Context, setup *guestproto.Setup, serve func(*mux.Stream, []byte)) error {
	s.mu.Lock()
	if !s.enter(Running) {
		defer s.mu.Unlock()
		return s.refusal("set up")
	}
	s.serve, s.serving = serve, setup.Live != nil
	l := s.link
	s.mu.Unlock()
	if setup.Live != nil { // No command follows at once that would hear of a failure.
		return s.confirm(ctx, l, guestproto.RequestSetup, setup)
	}
	return s.prepare(ctx, l, guestproto.EncodeRequest(guestproto.RequestSetup, setup), func(*mux.Stream) error { return nil })
}

// confirm returns once the guest has answered a request, which it does only if all has gone well. Otherwise the sandbox is Lost.
func (s *Sandbox) confirm(ctx context.Context, l *link, t wire.Type, message wire.Message) error {
	defer context.AfterFunc(ctx, s.Disconnect)()
	stream, _, err := l.mux.Call(guestproto.EncodeRequest(t, message))
	if err != nil {
		return s.explain(ctx, err)
	}
	stream.Close()
	return nil
}

// accept takes a stream that the guest has opened.
func (s *Sandbox) accept(stream *mux.Stream, request []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.serve == nil:
		return fmt.Errorf("%w: a sandbox without a network has opened a stream", wire.ErrProtocol)
	case s.serving:
		s.serve(stream, request)
	default:
		s.receiving.Go(stream.Close)
	}
	return nil
}

// Dial connects to a TCP port on the sandbox's loopback. It returns ECONNREFUSED if nothing
// listens there, or if the sandbox has no loopback of its own. The caller must close the stream.
func (s *Sandbox) Dial(ctx context.Context, port int) (*mux.Stream, error) {
	if port < 1 || port > math.MaxUint16 {
		return nil, fmt.Errorf("%d is not a port", port)
	}
	stream, err := s.open(ctx, "dial", guestproto.RequestDial, new(guestproto.Port(port)))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { s.abandon(stream) })
	var reply guestproto.Reply
	answer, err := stream.AwaitAnswer()
	if err == nil {
		reply, err = wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
	}
	if inTime := stop(); err == nil && (reply.Refused || !inTime) {
		err = unix.ECONNREFUSED
	}
	if err != nil {
		s.abandon(stream)
		return nil, s.explain(ctx, err)
	}
	return stream, nil
}

// open queues a request to a sandbox that must be Running or Frozen.
func (s *Sandbox) open(ctx context.Context, call string, t wire.Type, message wire.Message) (*mux.Stream, error) {
	l, err := s.linkIn(call, Running, Frozen)
	if err != nil {
		return nil, err
	}
	stream, err := l.mux.Open(guestproto.EncodeRequest(t, message))
	return stream, s.explain(ctx, err)
}

// abandon closes a stream whose call has failed or is being interrupted. If the guest reads nothing
// more, that call may be stuck in a write, from which only a hang-up frees it.
func (s *Sandbox) abandon(stream *mux.Stream) {
	defer time.AfterFunc(stallTimeout, s.Disconnect).Stop()
	stream.Close()
	_ = stream.Mux().Flush() // If the guest is gone, the sandbox is about to be Lost.
}

// explain replaces an error of package mux with its cause: the end of ctx, or why the guest is gone.
func (s *Sandbox) explain(ctx context.Context, err error) error {
	if errors.Is(err, mux.ErrClosed) {
		select {
		case <-s.connected.Done(): // After a failed write, the guest's Failure may still be on its way.
			err = s.Cause()
		case <-ctx.Done():
		}
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, mux.ErrReset):
		return ErrStopped
	}
	return err
}

// Disconnect hangs up on the guest agent, which ends its processes unless the sandbox is kept. It interrupts every call, and leaves the sandbox Lost.
func (s *Sandbox) Disconnect() { s.DisconnectFor(ErrStopped) }

// DisconnectFor is like Disconnect, and gives the interrupted calls the cause, unless the guest is gone for another already.
func (s *Sandbox) DisconnectFor(cause error) {
	if isHangUp(cause) {
		cause = ErrStopped
	}
	s.mu.Lock()
	if s.enter(Lost) {
		s.serving = false
		s.disconnect(cause)
	}
	l := s.link
	s.mu.Unlock()
	if l != nil {
		l.guest.Close()
	}
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET)
}

// Close interrupts every call, and destroys the instance. Calling it again returns the same result.
func (s *Sandbox) Close() error {
	s.Disconnect()
	s.mu.Lock()
	s.enter(Closed)
	s.mu.Unlock()
	s.receiving.Wait()
	return s.destroy()
}
