package jsonrpc

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/nearest"
	"github.com/agent-runner/agent-runner/rpc"
)

// The error numbers of JSON-RPC.
const (
	numberParse          = -32700
	numberInvalidRequest = -32600
	numberNoMethod       = -32601
	numberInvalidParams  = -32602
	numberOurs           = -32000
)

const (
	maxBatch = 1000
	// maxBatchReply bounds the results of a batch, which must all be held until the last has come.
	maxBatchReply = 32 << 20
)

// lenient leaves repeated names and bad UTF-8 in the parameters to the method,
// whose error has the call's id and names the field.
var lenient = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

type request struct {
	Version string         `json:"jsonrpc"`
	ID      jsontext.Value `json:"id"` // A notification has none.
	Method  string         `json:"method"`
	Params  jsontext.Value `json:"params"`
	// Door is an extension, which can only say that the client is an MCP server.
	Door rpc.Door `json:"door"`
}

type errorObject struct {
	Code    int        `json:"code"`
	Message string     `json:"message"`
	Data    *rpc.Error `json:"data"`
}

// An answer serves a message, and returns the reply if one is due.
type answer func(context.Context) []byte

func immediately(reply []byte) answer { return func(context.Context) []byte { return reply } }

// prepare does the part of serving a message that must happen in the order of the messages.
// For an upload, it also returns the reader of the bytes that will follow.
func (s *session) prepare(line []byte, held *auth.Hold) (answer, *upload) {
	if line[0] == '[' {
		return s.prepareBatch(line, held), nil
	}
	return s.prepareCall(line, held, true)
}

func (s *session) prepareBatch(line []byte, held *auth.Hold) answer {
	batch, err := splitBatch(line)
	if err != nil {
		return immediately(malformed(line, err))
	}
	if len(batch) == 0 {
		return immediately(failure(nil, numberInvalidRequest, fault.Invalid("the batch", "is empty")))
	}
	if len(batch) > maxBatch {
		return immediately(failure(nil, numberInvalidRequest, fault.TooLarge("the batch", maxBatch, "calls")))
	}
	if refusal := held.Take(len(batch) * api.CallWeight); refusal != nil {
		return immediately(failure(nil, numberOurs, refusal))
	}
	answers := make([]answer, len(batch))
	for i, call := range batch {
		answers[i], _ = s.prepareCall(call, held, false)
	}
	return func(ctx context.Context) []byte {
		replies := make([][]byte, len(answers))
		var calls sync.WaitGroup
		var size atomic.Int64
		for i, answer := range answers {
			calls.Go(func() {
				if replies[i] = answer(ctx); len(replies[i]) > 1024 && size.Add(int64(len(replies[i]))) > maxBatchReply {
					replies[i] = replyTooLarge(replies[i])
				}
			})
		}
		calls.Wait()
		if replies = slices.DeleteFunc(replies, func(reply []byte) bool { return reply == nil }); len(replies) == 0 {
			return nil
		}
		return slices.Concat([]byte("["), bytes.Join(replies, []byte(",")), []byte("]"))
	}
}

// splitBatch stops at the first call past the bound, as tiny calls would take far more memory than their text.
func splitBatch(line []byte) (batch []jsontext.Value, err error) {
	if !jsontext.Value(line).IsValid(lenient) {
		return nil, errors.New("not JSON")
	}
	in := jsontext.NewDecoder(bytes.NewBuffer(line), lenient)
	for _, err = in.ReadToken(); err == nil && in.PeekKind() != ']' && len(batch) <= maxBatch; {
		var call jsontext.Value
		call, err = in.ReadValue()
		batch = append(batch, call.Clone())
	}
	return batch, err
}

// refuse answers a message that will not be served, with its id if it has been kept and has one.
func refuse(message []byte, refusal *rpc.Error) []byte {
	if refusal.Code == rpc.CodeTooLarge {
		return failure(idOf(message), numberInvalidRequest, refusal)
	}
	return failure(idOf(message), numberOurs, refusal)
}

func replyTooLarge(reply []byte) []byte {
	var r struct {
		ID     jsontext.Value `json:"id"`
		Result jsontext.Value `json:"result"`
	}
	if json.Unmarshal(reply, &r) != nil || r.Result == nil { // An error is short, and says that the call had no effect.
		return reply
	}
	e := fault.TooLarge("the batch's reply", maxBatchReply, "bytes")
	e.Hint = "fetch its result outside a batch"
	return failure(r.ID, numberOurs, api.Dropped([]byte(r.Result), e))
}

func (s *session) prepareCall(message []byte, held *auth.Hold, alone bool) (_ answer, input *upload) {
	var r request
	err := json.Unmarshal(message, &r, lenient)
	if kind := r.Params.Kind(); err != nil || r.Version != "2.0" || r.Method == "" || r.ID != nil && !isID(r.ID) || r.Params != nil && kind != '{' && kind != '[' && kind != 'n' {
		return immediately(malformed(message, err)), nil
	}
	if alone && r.ID != nil && s.server.Methods[r.Method].TakesInput() {
		input = s.newUpload(r.ID)
	}
	serve := s.bind(&r, held, input)
	if r.ID == nil {
		return func(ctx context.Context) []byte { serve(ctx); return nil }, nil
	}
	return serve, input
}

func (s *session) bind(r *request, held *auth.Hold, input *upload) answer {
	method, known := s.server.Methods[r.Method]
	if !known {
		near := nearest.Name(r.Method, slices.Sorted(maps.Keys(s.server.Methods)))
		return immediately(failure(r.ID, numberNoMethod,
			fault.New(rpc.CodeNotFound, "rpc.discover lists the methods", "there is no method %.80q; the nearest is %q", r.Method, near)))
	}
	switch kind := r.Params.Kind(); {
	case r.Params == nil, kind == 'n', kind == '[' && len(bytes.TrimSpace(r.Params[1:])) == 1:
		r.Params = []byte("{}")
	case kind != '{':
		return immediately(failure(r.ID, numberInvalidParams, fault.Invalid("params", "want an object, with the parameters by name")))
	}
	caller := s.caller
	if r.Door == rpc.DoorMCP && caller.Door != rpc.DoorAgent {
		caller.Door = r.Door
	}
	await, pass := func() {}, func() {}
	if method.Ordered() {
		await, pass = s.order.join(r.Params)
	}
	return func(ctx context.Context) []byte {
		await()
		defer pass()
		result, err := api.Call{Server: s.server, Caller: caller, Events: s.events(r.ID), Files: s.fileStreams(r.ID, input)}.Invoke(ctx, r.Method, r.Params)
		if err == nil {
			err = api.HoldReply(held, result)
		}
		switch {
		case err == nil:
			return reply(r.ID, "result", result)
		case err.Code == rpc.CodeInvalid:
			return failure(r.ID, numberInvalidParams, err)
		}
		return failure(r.ID, numberOurs, err)
	}
}

func (s *session) events(id jsontext.Value) rpc.Events {
	return rpc.Events{
		Started: func(job rpc.JobID) {
			s.send(notification(rpc.NotifyStarted, rpc.Started{RequestID: orNull(id), JobID: job}))
		},
		Output: func(chunk rpc.OutputChunk) error {
			if !s.send(notification(rpc.NotifyOutput, chunk)) {
				return errHungUp
			}
			return nil
		},
		Progress: func(p rpc.Progress) {
			p.RequestID = orNull(id)
			s.send(notification(rpc.NotifyProgress, p))
		},
	}
}

func isID(id jsontext.Value) bool {
	kind := id.Kind()
	return kind == '"' && utf8.Valid(id) || kind == '0' || kind == 'n'
}

// idOf returns a message's id, whatever else is wrong with the message, or nil.
func idOf(message []byte) jsontext.Value {
	var r struct {
		ID jsontext.Value `json:"id"`
	}
	if json.Unmarshal(message, &r, lenient) != nil || !isID(r.ID) {
		return nil
	}
	return r.ID
}

func malformed(message []byte, err error) []byte {
	var probe jsontext.Value
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](json.Unmarshal(message, &probe, lenient)); ok && err != nil {
		problem := codec.Malformed(message, syntax)
		problem.Hint = "send each message as JSON on one line"
		return failure(nil, numberParse, problem)
	}
	return failure(idOf(message), numberInvalidRequest, fault.New(rpc.CodeInvalid, "",
		`want an object with "jsonrpc": "2.0", "method", and usually a string or a number as "id" and an object as "params"`))
}

func orNull(id []byte) []byte {
	if id == nil {
		return []byte("null")
	}
	return id
}

func reply(id []byte, member string, value []byte) []byte {
	const room = 2 // for the closing brace and the newline
	head := slices.Concat([]byte(`{"jsonrpc":"2.0","id":`), orNull(id), []byte(`,"`+member+`":`))
	return append(append(slices.Grow(head, len(value)+room), value...), '}')
}

func failure(id []byte, number int, e *rpc.Error) []byte {
	value, _ := codec.Marshal(errorObject{number, e.Message, e}) // An error is plain data, which always encodes.
	return reply(id, "error", value)
}

func notification[P rpc.Started | rpc.OutputChunk | rpc.Ready | rpc.DataHeader | rpc.FileEvent | rpc.Progress](method string, params P) []byte {
	message, _ := codec.Marshal(struct { // A notification is plain data, which always encodes.
		Version string `json:"jsonrpc"`
		Method  string `json:"method"`
		Params  P      `json:"params"`
	}{"2.0", method, params})
	return message
}
