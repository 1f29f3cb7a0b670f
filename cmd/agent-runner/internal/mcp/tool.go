package mcp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agent-runner/agent-runner/internal/nearest"
	"github.com/agent-runner/agent-runner/rpc"
)

// An effect says what a tool can do. Clients decide by it whether to ask their user first.
type effect int

// The effects. reads means none of the others, which can be combined.
const (
	reads effect = 0
	// writes changes only what lies in the sandbox.
	writes effect = 1 << iota
	// destroys can lose work for good, or change the user's own files or repositories.
	destroys
	// connects reaches the hosts that the user has allowed, if there are any.
	connects
	// exposes lets programs on the user's machine reach the sandbox, whatever its network is.
	exposes
)

// tool describes a tool. It always sets DestructiveHint and OpenWorldHint, which clients would take to be true.
func (s *session) tool(name string, e effect, description string) *mcp.Tool {
	return &mcp.Tool{Name: name, Description: description, Annotations: &mcp.ToolAnnotations{
		ReadOnlyHint: e == reads, DestructiveHint: new(e&destroys != 0), OpenWorldHint: new(e&exposes != 0 || e&connects != 0 && !s.offline()),
	}}
}

// offline reports whether the workspace's network is explicitly disabled. If it is merely unset, git can still reach
// the operator's git_hosts.
func (s *session) offline() bool {
	return strings.EqualFold(string(s.policy().Network), string(rpc.NetworkDisabled))
}

// A call is one use of a tool.
type call struct {
	ctx      context.Context //nolint:containedctx // it lasts as long as the call
	id       rpc.WorkspaceID // empty for a tool that has no workspace
	effect   effect
	progress *progress
}

// A result is a pointer to what a tool returns.
type result[Out any] interface {
	*Out
	note(texts ...string)
}

// add registers a tool. It decodes the arguments itself, so that a bad argument is reported like any other error.
func add[In, Out any, R result[Out]](s *session, t *mcp.Tool, act func(call, *In) (R, error)) {
	schema := schemaOf[In]()
	// Clients demand structured content of a tool that has this schema, and several then drop the image beside it.
	if _, showsImages := any(R(nil)).(*readResult); !showsImages {
		t.OutputSchema = schemaOf[Out]()
	}
	if t.InputSchema == nil {
		t.InputSchema = schema
	}
	s.server.AddTool(t, func(ctx context.Context, r *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		progress, stop := reportProgress(ctx, r)
		defer stop()
		var out R
		in, err := decode[In](r.Params.Arguments, schema)
		if err == nil {
			out, err = act(call{ctx: ctx, progress: progress}, in)
		}
		var notes []string
		if ctx.Err() == nil { // A cancelled call gets no answer.
			notes = s.notes.take()
		}
		if err != nil {
			return &mcp.CallToolResult{IsError: true, Content: asText(failure{explain(err), noted{notes}})}, nil
		}
		out.note(notes...)
		if read, isRead := any(out).(*readResult); isRead && read.image != nil {
			return &mcp.CallToolResult{Content: append(asText(out), read.image)}, nil
		}
		job, isJob := any(out).(*jobResult)
		return &mcp.CallToolResult{IsError: isJob && job.failed(), Content: asText(out), StructuredContent: out}, nil
	})
}

// decode parses and checks a tool's arguments. A null counts as absent.
func decode[In any](arguments json.RawMessage, schema *jsonschema.Schema) (*In, error) {
	in, given := new(In), map[string]json.RawMessage{}
	if len(arguments) > 0 && json.Unmarshal(arguments, &given) != nil {
		return nil, refusal(rpc.CodeInvalid, "", "the arguments must be an object")
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if schema.Properties[name] == nil {
			return nil, refusal(rpc.CodeInvalid, "there are: "+strings.Join(schema.PropertyOrder, ", "), "%.80q is no argument; the nearest is %q", name, nearest.Name(name, schema.PropertyOrder))
		}
	}
	for _, name := range schema.Required {
		if value := given[name]; value == nil || string(value) == "null" {
			return nil, refusal(rpc.CodeInvalid, "", "%s: is required", name)
		}
	}
	if wrong, is := errors.AsType[*json.UnmarshalTypeError](json.Unmarshal(arguments, in)); is {
		name, _, _ := strings.Cut(wrong.Field, ".")
		return nil, refusal(rpc.CodeInvalid, "see the tool's schema", "%s: cannot be or hold that %s", name, wrong.Value)
	}
	return in, nil
}

// addInWorkspace registers a tool that works in the workspace, whose id it gets in call.id.
func addInWorkspace[In, Out any, R result[Out]](s *session, name string, e effect, description string, act func(call, *In) (R, error)) {
	if s.Live && e&writes != 0 {
		e |= destroys
	}
	add(s, s.tool(name, e, description), func(c call, in *In) (R, error) {
		c.effect = e
		return inTurn(s, name, c, func(c call) (R, error) { return act(c, in) })
	})
}

// takesTurns names the tools that must not overlap each other, or the taking in of the user's changes.
var takesTurns = []string{workspaceWrite, "workspace_edit", "workspace_apply", "workspace_restore"}

// inTurn readies the workspace or the live directory for a call, and makes the call.
func inTurn[R any](s *session, name string, c call, act func(call) (R, error)) (none R, err error) {
	s.editing.Lock()
	unlock := sync.OnceFunc(s.editing.Unlock)
	defer unlock()
	if s.Live {
		leave, err := s.enterLive(c)
		if err != nil {
			return none, err
		}
		defer leave()
	} else if c.id, err = s.workspace(c.ctx, c.effect); err != nil {
		return none, err
	}
	if name == workspaceWrite { // The model has not seen the user's latest edit, which a merge afterwards keeps.
		defer s.follow(c)
	} else {
		s.follow(c)
	}
	if !slices.Contains(takesTurns, name) {
		unlock()
	}
	return act(c)
}

// schemaOf returns T's JSON schema, with a single type for each field and always with properties. Some clients reject a
// list of types, or an object without properties.
func schemaOf[T any]() *jsonschema.Schema {
	schema, err := jsonschema.For[T](nil)
	if err != nil {
		panic(err) // T is one of this package's types.
	}
	if schema.Properties == nil {
		schema.Properties = map[string]*jsonschema.Schema{}
	}
	for _, field := range schema.Properties {
		if n := len(field.Types); n > 0 {
			field.Type, field.Types = field.Types[n-1], nil
		}
	}
	return schema
}

// A problem is an error in the form that a model gets it.
type problem struct {
	Code    rpc.Code `json:"code"`
	Message string   `json:"message"`
	Hint    string   `json:"hint,omitempty"`
}

// A failure is the result of a call that has failed.
type failure struct {
	Error *problem `json:"error"`
	noted
}

func problemOf(e *rpc.Error) *problem {
	if e == nil {
		return nil
	}
	hint := e.Hint
	for start, better := range hints {
		if strings.Contains(hint, start) {
			hint = better
		}
	}
	return &problem{e.Code, e.Message, hint}
}

// hints replace the runner's hints that name something a model cannot use. Each key is a substring of such a hint.
var hints = map[string]string{
	"raise limits.timeout_ms if":       "give it a longer timeout, or less to do; it must not wait for input, or stay up as a server",
	"raise timeout_ms":                 "give it a longer timeout, or set background and follow it with job_get; a server belongs in the background",
	"operator raise limits.timeout_ms": "ask for a shorter timeout; in the background, workspace_exec needs none",
	"to that list, or":                 "use another program, or ask the user to start this server with --allow-command for it",
	"run the program itself, or set":   "run the program itself, or send command.shell with policy.allow_shell",
	"a larger limits.disk_mb":          "remove some files, or ask the user to start this server with a larger --quota-mb, or --disk-mb for /tmp",
	"workspace.info":                   "give the name that workspace_checkpoint returned",
}

func explain(err error) *problem {
	e, ours := errors.AsType[*rpc.Error](err)
	if !ours {
		e = &rpc.Error{Code: rpc.CodeInternal, Message: err.Error()}
	}
	return problemOf(e)
}

// asText encodes v as JSON text. It does not escape <, > and &, because a model will quote the text back.
func asText[T any](v T) []mcp.Content {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v) // Plain data always encodes.
	return []mcp.Content{&mcp.TextContent{Text: strings.TrimSpace(text.String())}}
}

func refusal(code rpc.Code, hint, format string, args ...any) error {
	return &rpc.Error{Code: code, Message: fmt.Sprintf(format, args...), Hint: hint}
}
