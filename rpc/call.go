package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"time"
)

// DefaultSocket is where the installed daemon listens.
const DefaultSocket = "/run/agent-runner/agent-runner.sock"

// retryPause gives a stopping daemon the time to let go of its socket.
const retryPause = 20 * time.Millisecond

// A Client calls a runner. It is safe for concurrent use, and needs no closing:
// each call has a connection to itself, so a slow stream holds up no other, and
// a context that ends hangs up. A call that a restarting daemon hands back is
// made again, to the next.
type Client struct {
	dial func(context.Context) (net.Conn, error)
	door Door // empty but for DoorMCP
}

// NewClient returns a client of the daemon at a Unix socket.
func NewClient(socket string) *Client {
	return NewClientFunc(func(ctx context.Context) (net.Conn, error) {
		var dialer net.Dialer
		return dialer.DialContext(ctx, "unix", socket)
	})
}

// NewClientFunc returns a client that gets its connections from dial.
func NewClientFunc(dial func(context.Context) (net.Conn, error)) *Client { return &Client{dial: dial} }

// Events receive what happens before a result. Either may be nil. They are
// called in order, and while one runs the job's output waits.
type Events struct {
	Started func(JobID)
	// Output may end the call by returning an error.
	Output func(OutputChunk) error
}

type envelope[P any] struct {
	Version string `json:"jsonrpc"`
	ID      int    `json:"id"`
	Method  string `json:"method"`
	Params  P      `json:"params"`
	Door    Door   `json:"door,omitzero"`
}

type incoming[R any] struct {
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
	Result *R              `json:"result"`
	Error  *struct {
		Message string `json:"message"`
		Data    *Error `json:"data"`
	} `json:"error"`
}

func call[R, P any](ctx context.Context, c *Client, method string, params P, events Events) (*R, error) {
	if err := checkText(reflect.ValueOf(params)); err != nil {
		return nil, err
	}
	for {
		result, err := callOnce[R](ctx, c, method, params, events)
		// Only a job.attach may have delivered events by then, which it would repeat.
		if e, ok := errors.AsType[*Error](err); !ok || e.Details["retry"] != "true" || method == "job.attach" && events.Output != nil {
			return result, err
		}
		time.Sleep(retryPause)
	}
}

func callOnce[R, P any](ctx context.Context, c *Client, method string, params P, events Events) (*R, error) {
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	result, err := exchange[R](conn, envelope[P]{"2.0", 1, method, params, c.door}, events)
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return result, err
}

func exchange[R, P any](conn net.Conn, request envelope[P], events Events) (*R, error) {
	encoder := json.NewEncoder(conn)
	encoder.SetEscapeHTML(false)
	// A runner that refuses to read on has said why, so a failed write is not the end.
	sendErr := encoder.Encode(request)
	if _, lost := errors.AsType[*net.OpError](sendErr); sendErr != nil && !lost {
		return nil, sendErr
	}
	for decoder := json.NewDecoder(conn); ; {
		var m incoming[R]
		err := decoder.Decode(&m)
		switch {
		case errors.Is(err, io.EOF):
			return nil, fmt.Errorf("the runner hung up during %s: %w", request.Method, io.ErrUnexpectedEOF)
		case err != nil:
			return nil, fmt.Errorf("%s: %w", request.Method, err)
		case m.Error != nil && m.Error.Data != nil:
			return nil, m.Error.Data
		case m.Error != nil:
			return nil, fmt.Errorf("%s: %s", request.Method, m.Error.Message)
		case m.Result != nil:
			return m.Result, nil
		case m.Method == "":
			return nil, fmt.Errorf("%s: the reply has no result", request.Method)
		}
		if err := events.deliver(m.Method, m.Params); err != nil {
			return nil, err
		}
	}
}

func (e Events) deliver(method string, params json.RawMessage) error {
	switch {
	case method == NotifyStarted && e.Started != nil:
		var started Started
		if err := json.Unmarshal(params, &started); err != nil {
			return err
		}
		e.Started(started.JobID)
	case method == NotifyOutput && e.Output != nil:
		var chunk OutputChunk
		if err := json.Unmarshal(params, &chunk); err != nil {
			return err
		}
		return e.Output(chunk)
	}
	return nil
}
