package rpc

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"time"
	"unicode/utf8"
)

// DefaultSocket is where the installed daemon listens.
const DefaultSocket = "/run/agent-runner/agent-runner.sock"

// retryPause gives a stopping daemon time to release its socket.
const retryPause = 20 * time.Millisecond

// A Client calls a runner. It is safe for concurrent use, and needs no closing.
//
// Each call opens its own connection, so a slow stream delays no other call. When the call's context ends, the
// connection is closed. If a restarting daemon refuses a call, the Client repeats it on the next daemon.
type Client struct {
	dial      func(context.Context) (net.Conn, error)
	transport Door // empty, or DoorMCP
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

// Events are the callbacks for the notifications that precede a job's result. Any callback may be nil. They are
// called in order, and the job's output waits while one runs.
type Events struct {
	// Started is called when the job leaves the queue.
	Started func(JobID)
	// Output is called for each chunk of stdout and stderr. If it returns an error, the call ends with that error.
	Output func(OutputChunk) error
	// Progress is called while an image is pulled or built.
	Progress func(Progress)
}

// An envelope is a JSON-RPC request.
type envelope[P any] struct {
	Version string `json:"jsonrpc"`
	ID      int    `json:"id"`
	Method  string `json:"method"`
	Params  P      `json:"params"`
	Door    Door   `json:"door,omitzero"`
}

// An incoming message is a JSON-RPC notification, or the response with a result of type R.
type incoming[R any] struct {
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
	Result *R              `json:"result"`
	Error  *struct {
		Message string `json:"message"`
		Data    *Error `json:"data"`
	} `json:"error"`
}

// call calls a method whose result has the type R, and that sends no notifications.
func call[R, P any](ctx context.Context, c *Client, method string, params P) (*R, error) {
	return callWithEvents[R](ctx, c, method, params, Events{})
}

// callNoResult calls a method whose result is the empty object.
func callNoResult[P any](ctx context.Context, c *Client, method string, params P) error {
	_, err := call[struct{}](ctx, c, method, params)
	return err
}

// callWithEvents calls a method that sends the notifications of a job.
func callWithEvents[R, P any](ctx context.Context, c *Client, method string, params P, events Events) (*R, error) {
	if method == "job.attach" && events.Output != nil { // Only this can have delivered events before the daemon asks for a retry.
		return callOnce[R](ctx, c, method, params, events.deliver)
	}
	return callWith[R](ctx, c, method, params, events.deliver)
}

// A receiver takes a notification. It may use the connection for the raw bytes that go with that.
type receiver func(method string, params json.RawMessage, l link) error

// callWith calls a method, delivers its notifications, and repeats the call while the daemon asks for a retry.
func callWith[R, P any](ctx context.Context, c *Client, method string, params P, receive receiver) (*R, error) {
	for {
		result, err := callOnce[R](ctx, c, method, params, receive)
		if e, ok := errors.AsType[*Error](err); !ok || e.Details["retry"] != "true" {
			return result, err
		}
		time.Sleep(retryPause)
	}
}

func callOnce[R, P any](ctx context.Context, c *Client, method string, params P, receive receiver) (*R, error) {
	if err := checkText(reflect.ValueOf(params)); err != nil {
		return nil, err
	}
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	result, err := exchange[R](conn, envelope[P]{"2.0", 1, method, params, c.transport}, receive)
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return result, err
}

func exchange[R, P any](conn net.Conn, request envelope[P], receive receiver) (*R, error) {
	encoder := json.NewEncoder(conn)
	encoder.SetEscapeHTML(false)
	// A runner that stops reading has already replied with the reason, so read on after a failed write.
	sendErr := encoder.Encode(request)
	if _, lost := errors.AsType[*net.OpError](sendErr); sendErr != nil && !lost {
		return nil, sendErr
	}
	for l := (link{conn, bufio.NewReader(conn)}); ; {
		var m incoming[R]
		line, err := l.in.ReadBytes('\n')
		if err == nil {
			err = json.Unmarshal(line, &m)
		}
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
		if err := receive(m.Method, m.Params, l); err != nil {
			return nil, err
		}
	}
}

func (e Events) deliver(method string, params json.RawMessage, _ link) error {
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
	case method == NotifyProgress && e.Progress != nil:
		var progress Progress
		if err := json.Unmarshal(params, &progress); err != nil {
			return err
		}
		progress.RequestID = nil
		e.Progress(progress)
	}
	return nil
}

// checkText returns an error if v holds a string that is not UTF-8, which package json would silently alter.
func checkText(v reflect.Value) (err error) {
	switch kind := v.Kind(); {
	case kind == reflect.String && !utf8.ValidString(v.String()):
		// The message does not quote the string, which may be a secret.
		return &Error{Code: CodeInvalid, Message: "a string of the call is not UTF-8", Hint: "send such bytes as a file's Data, or with Input"}
	case kind == reflect.Pointer:
		return checkText(v.Elem())
	case kind == reflect.Struct:
		for i := 0; i < v.NumField() && err == nil; i++ {
			if v.Type().Field(i).IsExported() {
				err = checkText(v.Field(i))
			}
		}
	case kind == reflect.Slice && v.Type().Elem().Kind() != reflect.Uint8:
		for i := 0; i < v.Len() && err == nil; i++ {
			err = checkText(v.Index(i))
		}
	case kind == reflect.Map:
		for entry := v.MapRange(); err == nil && entry.Next(); {
			if err = checkText(entry.Key()); err == nil {
				err = checkText(entry.Value())
			}
		}
	}
	return err
}
