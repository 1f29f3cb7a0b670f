// Package e2b is the transport for the clients of E2B. It turns each of their requests into calls of the method table.
//
//	admit.go        which requests are E2B's, whose they are, and the tokens that say so
//	control.go      the routes that take a key
//	errors.go       what a client is told of a failure
//	sandboxes.go    creating and killing sandboxes, with describe.go for what is shown of them
//	lifecycle.go    timeouts, pauses and forks
//	startup.go      a template's start and ready commands
//	network.go      what a sandbox may reach
//	metrics.go      what it uses
//	services.go     the services of one sandbox, with the Connect protocol
//	process.go      starting and following commands and terminals, with input.go for all else
//	filesystem.go   files, with watch.go and transfer.go
//	interpreter.go  the code interpreter, whose programs are in interpreter/
//	catalog.go      the records of templates and snapshots, for templates.go and snapshots.go
//	origin.go       what a name stands for
//	builds.go       the routes of a build, which builder.go runs from dockerfile.go and uploads.go
//
// A sandbox's own record has all that this package knows of it, so a restart loses only watchers and running builds.
package e2b

import (
	"context"
	"net/http"
	"sync"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Service answers the clients of E2B. It must be closed.
type Service struct {
	api     *api.Server
	control *http.ServeMux
	// services has the routes of a sandbox's own ports.
	services map[int]*http.ServeMux

	// open ends with Close. It is the context of the builds and the watchers, which background counts.
	open       context.Context //nolint:containedctx // It is the service's life.
	stop       context.CancelFunc
	background sync.WaitGroup

	turns    turns
	incoming incoming
	logs     sync.Map // a *buildLog for the id of each build that runs
	watchers sync.Map // a *watcher for each watcherKey
}

// NewService returns a Service on a method table.
func NewService(server *api.Server) *Service {
	s := &Service{api: server, control: muxOf(controlRoutes), services: map[int]*http.ServeMux{envdPort: newEnvdMux(), interpreterPort: muxOf(interpreterRoutes)}}
	s.open, s.stop = context.WithCancel(context.Background())
	return s
}

// Close ends the builds and the watchers. No request may be under way.
func (s *Service) Close() {
	s.stop()
	s.background.Wait()
}

// A client is one key's view of the Service.
type client struct {
	*Service
	call api.Call
	sign auth.Signer
	// readyOutput, unless nil, gets what a template's ready command prints.
	readyOutput func(rpc.OutputChunk) error
}

// ask calls a method of the table.
func ask[R, P any](ctx context.Context, call api.Call, method string, params P) (*R, error) {
	encoded, err := codec.Marshal(params)
	if err != nil {
		return nil, fault.From(err, rpc.CodeInvalid, "")
	}
	if web.Revoked(ctx) { // Not every method looks at its context.
		return nil, auth.ErrRevoked
	}
	result, failure := call.Invoke(ctx, method, encoded)
	if failure != nil {
		return nil, failure
	}
	return codec.Unmarshal[R](result)
}

// tell is ask, for a caller that needs no result.
func tell[P any](ctx context.Context, call api.Call, method string, params P) error {
	_, err := ask[struct{}](ctx, call, method, params)
	return err
}

// inBackground starts work that outlasts its request, and that counts as one. Its context ends with the key or the Service.
func (c client) inBackground(work func(context.Context)) (cancel func(), _ error) {
	counted, refusal := c.api.Connect(c.call.Caller)
	if refusal != nil {
		return nil, refusal
	}
	ctx, cancel := c.api.Keys.WhileValid(c.open, c.call.Caller)
	c.background.Go(func() {
		defer counted.Release()
		defer cancel()
		work(ctx)
	})
	return cancel, nil
}

// turns let one request at a time change a sandbox's state, or a template's record. The zero value is ready.
type turns struct {
	mu sync.Mutex
	// taken has a channel for each turn, which is closed at its end.
	taken map[string]chan struct{}
}

func (t *turns) take(ctx context.Context, name string) (done func(), _ error) {
	for {
		t.mu.Lock()
		ended, isTaken := t.taken[name]
		if !isTaken {
			break
		}
		t.mu.Unlock()
		select {
		case <-ended:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	defer t.mu.Unlock()
	if t.taken == nil {
		t.taken = map[string]chan struct{}{}
	}
	t.taken[name] = make(chan struct{})
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		close(t.taken[name])
		delete(t.taken, name)
	}, nil
}
