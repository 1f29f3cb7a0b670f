package e2b

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

const healthPath = "/health"

// defaultUser is the user that E2B's templates have.
const defaultUser = "user"

// newEnvdMux has the routes for a sandbox's processes and files.
func newEnvdMux() *http.ServeMux {
	mux := muxOf(map[string]route{
		"GET " + healthPath: func(x exchange) error { return x.noContent(nil) },
		"GET " + filesPath:  exchange.download,
		"POST " + filesPath: exchange.upload,
	})
	const process, filesystem = "/process.Process/", "/filesystem.Filesystem/"
	streaming(mux, process+"Start", exchange.startProcess)
	streaming(mux, process+"Connect", exchange.followProcess)
	unary(mux, process+"List", exchange.listProcesses)
	unary(mux, process+"Update", exchange.resize)
	unary(mux, process+"SendInput", exchange.sendInput)
	unary(mux, process+"SendSignal", exchange.sendSignal)
	unary(mux, process+"CloseStdin", exchange.closeStdin)
	mux.Handle(process+"StreamInput", withStreamedBody(connect.NewClientStreamHandlerSimple(process+"StreamInput", func(ctx context.Context, in *connect.ClientStream[streamedInput]) (*empty, error) {
		x := exchangeIn(ctx)
		return &empty{}, connectError(ctx, x.sandbox.ID, x.streamInput(ctx, in))
	}, connectOptions(), connect.WithReadMaxBytes(maxStreamedMessage))))
	unary(mux, filesystem+"Stat", exchange.stat)
	unary(mux, filesystem+"MakeDir", exchange.makeDir)
	unary(mux, filesystem+"Move", exchange.move)
	unary(mux, filesystem+"ListDir", exchange.listDir)
	unary(mux, filesystem+"Remove", exchange.remove)
	streaming(mux, filesystem+"WatchDir", exchange.watchDir)
	unary(mux, filesystem+"CreateWatcher", exchange.createWatcher)
	unary(mux, filesystem+"GetWatcherEvents", exchange.watcherEvents)
	unary(mux, filesystem+"RemoveWatcher", exchange.removeWatcher)
	return mux
}

type empty struct{}

// A jsonCodec gives the Connect protocol our own structs in place of protocol buffers, under one name of JSON's.
type jsonCodec string

func (c jsonCodec) Name() string                        { return string(c) }
func (jsonCodec) Marshal(message any) ([]byte, error)   { return codec.Marshal(message) }
func (jsonCodec) Unmarshal(text []byte, into any) error { return codec.DecodeInto(text, into) }

func connectOptions() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(jsonCodec("json")), connect.WithCodec(jsonCodec("json; charset=utf-8")),
		connect.WithReadMaxBytes(codec.MaxMessage), connect.WithCompression("gzip", nil, nil), // A body is charged by the bytes that were sent.
	)
}

// withExchange gives a handler the request as it has it, and holds the request's body to the bounds of any other.
func withExchange(handler http.Handler) http.Handler {
	return route(func(x exchange) error {
		text, err := web.ReadBody(x.w, x.r, x.held)
		if err == nil {
			r := x.r.WithContext(context.WithValue(x.r.Context(), exchangeKey{}, x))
			r.Body = io.NopCloser(bytes.NewReader(text))
			handler.ServeHTTP(x.w, r)
		}
		return err
	})
}

// maxStreamedMessage bounds each message of a stream that a client sends.
const maxStreamedMessage = 1 << 20

// withStreamedBody is withExchange for a body of any length. The handler holds one message of it at a time.
func withStreamedBody(handler http.Handler) http.Handler {
	return route(func(x exchange) error {
		if refusal := x.held.Take(maxStreamedMessage); refusal != nil {
			return refusal
		}
		body, done := web.StreamBody(x.w, x.r)
		defer done()
		r := x.r.WithContext(x.r.Context())
		r.Body = io.NopCloser(body)
		handler.ServeHTTP(x.w, r)
		return nil
	})
}

func unary[In, Out any](mux *http.ServeMux, procedure string, handle func(exchange, context.Context, *In) (*Out, error)) {
	mux.Handle(procedure, withExchange(connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, in *In) (*Out, error) {
		x := exchangeIn(ctx)
		out, err := handle(x, ctx, in)
		return out, connectError(ctx, x.sandbox.ID, err)
	}, connectOptions())))
}

func streaming[In, Out any](mux *http.ServeMux, procedure string, handle func(exchange, context.Context, *In, *stream[Out]) error) {
	mux.Handle(procedure, withExchange(connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, in *In, out *connect.ServerStream[Out]) error {
		x, s := exchangeIn(ctx), &stream[Out]{out: out}
		defer s.end()
		return connectError(ctx, x.sandbox.ID, handle(x, ctx, in, s))
	}, connectOptions())))
}

// heartbeat keeps a proxy from taking a quiet stream for a dead connection.
const heartbeat = 15 * time.Second

// A stream sends the messages of one call.
type stream[T any] struct {
	mu  sync.Mutex
	out *connect.ServerStream[T] // nil once the call has ended
	// beat is nil until keepAlive.
	beat *time.Timer
}

func (s *stream[T]) send(message *T) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out == nil {
		return io.ErrClosedPipe
	}
	if s.beat != nil {
		s.beat.Reset(heartbeat)
	}
	return s.out.Send(message)
}

// keepAlive sends a message from now on whenever the stream has been quiet.
func (s *stream[T]) keepAlive(message *T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.beat = time.AfterFunc(heartbeat, func() { _ = s.send(message) }) // A client that has gone has cancelled the call.
}

func (s *stream[T]) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out = nil
	if s.beat != nil {
		s.beat.Stop()
	}
}

// user returns whom a call of the Connect protocol acts as.
func (x exchange) user() (string, error) {
	name, _, _ := x.r.BasicAuth()
	return x.sandbox.userNamed(name)
}

func (b *sandbox) hasUsers() bool { return b.User != "" && b.User != rpc.JobUser }

// userNamed returns the method table's name for a user. In a sandbox with only one, that stands in for E2B's.
func (b *sandbox) userNamed(name string) (string, error) {
	switch {
	case b.hasUsers():
		return name, nil
	case name == "" || name == defaultUser || name == rpc.JobUser:
		return "", nil
	}
	return "", fault.New(rpc.CodeUserDenied, "other users need a template on an image with root; see docs/e2b.md", "the sandbox %s has only one user, which stands for %q, and so not %.80q", b.ID, defaultUser, name)
}

// pathOf returns the method table's spelling of a path. A relative one starts at the user's home, and "" is where commands start.
func (b *sandbox) pathOf(given string) string {
	switch {
	case path.IsAbs(given), given == "" && !b.InHome && b.Cwd != "":
		return given
	case layout.IsFromHome(given):
		given = strings.TrimLeft(given[1:], "/")
	}
	return browse.Join(cmp.Or(b.Home, "~"), given)
}
