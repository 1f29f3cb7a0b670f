// Package api is the method table. Each row has a method's handler, its access rule and its audit rule,
// and every transport is an adapter onto that table. To add a method, add a row in table_*.go.
package api

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/audit"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/build"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/job"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// Services are what the methods act on.
type Services struct {
	Config     func() *config.Config
	Store      *store.Store
	Reload     func() error
	Jobs       *job.Service
	Workspaces *workspace.Service
	Live       *live.Service
	Images     *image.Service
	Builds     *build.Service
	Schedules  *schedule.Service
	Sandboxes  *sandbox.Manager
	Keys       *auth.Keys
	Allowances auth.Allowances
	Audit      *audit.Service
	Metrics    *metrics.Metrics
	Log        *slog.Logger
}

// A Server answers the calls of every transport.
type Server struct {
	Services
	// Methods has the rows by name. It must not be changed.
	Methods map[string]Method
}

// NewServer returns a Server for the services.
func NewServer(services Services) *Server {
	s := &Server{Services: services, Methods: map[string]Method{}}
	for _, m := range slices.Concat(s.jobMethods(), s.workspaceMethods(), s.sandboxMethods(), s.sandboxFileMethods(), s.portMethods(), s.imageMethods(), s.scheduleMethods(), s.systemMethods()) {
		s.Methods[m.name] = m
	}
	return s
}

// Connect counts a connection, or over HTTP a request, until the Hold is released.
func (s *Server) Connect(caller auth.Caller) (*auth.Hold, *rpc.Error) {
	hold := s.Allowances.Connections.Hold(caller)
	refusal := hold.Take(1)
	if refusal != nil {
		s.Metrics.Denied(refusal.Code, caller.Door)
	}
	return hold, refusal
}

// A Call is one request of a caller's.
type Call struct {
	Server *Server
	Caller auth.Caller
	// Events reach the caller before the result. A transport that cannot stream leaves them zero.
	Events rpc.Events
	Files  FileStreams
}

// Invoke calls a method of the table with parameters in JSON, and returns its result in JSON.
func (c Call) Invoke(ctx context.Context, method string, params []byte) (result json.RawMessage, failure *rpc.Error) {
	m := c.Server.Methods[method]
	failure = c.guard(ctx, m, func(entry *rpc.AuditEntry) (err error) {
		result, err = m.invoke(ctx, c, m.access, params, entry)
		return err
	})
	return result, failure
}

// OpenFile is workspace.read, for a transport that can send a whole file as it is.
func (c Call) OpenFile(ctx context.Context, p rpc.ReadParams, use func(*os.File)) *rpc.Error {
	m := c.Server.Methods["workspace.read"]
	return c.guard(ctx, m, func(entry *rpc.AuditEntry) error {
		if err := m.access.checkTarget(c.Caller, target{workspace: p.ID, subject: p.Path}, entry); err != nil {
			return err
		}
		return c.Server.Workspaces.OpenFile(ctx, c.Caller, &p, func(f *os.File) {
			c.Server.Audit.Record(*entry) // The read is logged now, and not once the file has been sent.
			entry.Action = ""
			use(f)
		})
	})
}

// OpenArtifact is job.read_artifact, for a transport that can send a whole file as it is.
func (c Call) OpenArtifact(ctx context.Context, id rpc.JobID, path string, use func(*os.File)) *rpc.Error {
	return c.guard(ctx, c.Server.Methods["job.read_artifact"], func(*rpc.AuditEntry) error {
		f, err := c.Server.Jobs.OpenArtifact(ctx, c.Caller, id, path)
		if err == nil {
			defer f.Close()
			use(f)
		}
		return err
	})
}

// guard acts if the caller may use the method, and then applies the method's audit rule.
// act adds to the entry what the call is about, or clears its Action if it has logged the call itself.
func (c Call) guard(ctx context.Context, m Method, act func(*rpc.AuditEntry) error) (failure *rpc.Error) {
	entry := c.Caller.Entry(m.name, rpc.OutcomeAllow)
	err := m.access.checkCaller(c.Caller, m.name)
	if err == nil {
		err = act(&entry)
	}
	if err != nil {
		if rpc.CodeOf(err) == "" && ctx.Err() == nil {
			c.Server.Log.Error("a call failed", "caller", c.Caller.Name, "cause", err)
		}
		failure = fault.From(err, rpc.CodeInternal, "")
		entry.Code, entry.Message = failure.Code, failure.Message
	}
	if isRefusal(entry.Code) {
		entry.Outcome = rpc.OutcomeDeny
	}
	if entry.Action != "" && m.audit.logs(&entry) {
		c.Server.Audit.Record(entry)
	}
	return failure
}

// CallWeight is about how much memory a call takes, with a short message and reply.
const CallWeight = 32 << 10

// HoldReply charges a long result to its caller, or returns the error to send in its place.
func HoldReply(held *auth.Hold, result json.RawMessage) *rpc.Error {
	if len(result) <= CallWeight {
		return nil
	}
	if refusal := held.Take(len(result)); refusal != nil {
		return Dropped(result, refusal)
	}
	return nil
}

// Dropped turns a refusal into the error for a result that is not sent. Its code keeps a client from repeating the call.
func Dropped(result json.RawMessage, refusal *rpc.Error) *rpc.Error {
	refusal.Code, refusal.Hint = rpc.CodeReplyTooLarge, "the call took effect; "+refusal.Hint
	if job, err := codec.Unmarshal[rpc.JobParams](result); err == nil && job.JobID != "" {
		return fault.With(refusal, "job_id", string(job.JobID))
	}
	return refusal
}

// A Method is one row of the table.
type Method struct {
	name, summary string
	access        access
	audit         auditRule
	handler
}

// Ordered reports whether the method's calls for one job, on one connection, take effect in the order that they were sent.
func (m Method) Ordered() bool { return m.ordered }

// An access rule says who may call a method.
type access int

const (
	// operator admits root and the store's owner.
	operator access = iota
	// owners admits every caller but one that is confined to a workspace, as a public key or an agent is.
	owners
	// inWorkspace also admits a confined caller, if the call names its workspace.
	inWorkspace
	// anyone admits every caller. The job service shows a confined caller only the jobs that it has started.
	anyone
)

func (a access) checkCaller(caller auth.Caller, method string) error {
	switch {
	case a < inWorkspace && caller.Confined():
		return caller.OutOfBounds(method)
	case a == operator && !caller.Operator():
		return fault.New(rpc.CodeUnauthorized, "call as root", "this method is for the operator")
	}
	return nil
}

// checkTarget adds a call's target to its audit entry, and refuses a target that is not the caller's to reach.
func (a access) checkTarget(caller auth.Caller, t target, entry *rpc.AuditEntry) error {
	entry.JobID, entry.Workspace, entry.Subject, entry.Command, entry.Trace = t.job, t.workspace, t.subject, t.command, t.trace
	entry.Sandbox = t.sandbox
	if a == inWorkspace && caller.Confined() && t.workspace != caller.Workspace {
		return caller.OutOfBounds("another workspace")
	}
	return nil
}

// An auditRule says which calls of a method get an entry in the audit log. A refused call always does.
type auditRule int

const (
	// logCalls logs every call but a malformed one.
	logCalls auditRule = iota
	// logRefusals logs no other call. The method starts a job, which has its own entries, or it only shows what the runner keeps.
	logRefusals
	// logOversight also logs a call that succeeds on another caller's behalf.
	logOversight
	// logAttempts logs every call that names a sandbox. The method can change files before it finds its input malformed.
	logAttempts
)

func (r auditRule) logs(entry *rpc.AuditEntry) bool {
	switch {
	case entry.Outcome == rpc.OutcomeDeny:
		return true
	case r == logAttempts:
		return entry.Sandbox != ""
	case r == logOversight:
		return entry.Subject != "" && entry.Code == ""
	}
	return r == logCalls && entry.Code != rpc.CodeInvalid && entry.Code != rpc.CodeTooLarge
}

func isRefusal(code rpc.Code) bool {
	return code.IsPolicy() || code == rpc.CodeUnauthorized || code == rpc.CodeQuotaExceeded || code == rpc.CodeImageQuotaExceeded || code == rpc.CodeQueueFull
}

// A target is what a call's parameters name, for its access rule and its audit entry. It holds no content and no secret.
type target struct {
	job       rpc.JobID
	workspace rpc.WorkspaceID
	sandbox   rpc.SandboxID
	subject   string
	command   []string
	trace     json.RawMessage
}

// noteCreated adds to an audit entry the names that a call has made up.
func noteCreated[R any](entry *rpc.AuditEntry, result R) {
	switch r := any(result).(type) {
	case *rpc.WorkspaceInfo:
		entry.Workspace = cmp.Or(entry.Workspace, r.ID)
	case *rpc.SandboxInfo:
		entry.Sandbox = r.ID
	case *rpc.PublishedPort:
		entry.Subject += " at " + r.Address
	case *rpc.Checkpoint:
		entry.Subject = r.Name
	case *rpc.Schedule:
		entry.Workspace, entry.Subject = r.Workspace, string(r.ID)
	case *rpc.NewKey:
		entry.Workspace, entry.Subject = r.Workspace, strings.Join(append([]string{string(r.ID)}, r.Roots...), " ")
	}
}

// A handler decodes a method's parameters, calls a service, and encodes the result.
type handler struct {
	params, result reflect.Type
	ordered        bool
	invoke         func(ctx context.Context, c Call, a access, params []byte, entry *rpc.AuditEntry) (json.RawMessage, error)
}

// none stands for parameters or a result without fields.
type none = struct{}

// handles returns the handler for a function. about may be nil.
func handles[P, R any](handle func(context.Context, Call, *P) (R, error), about func(*P) target) handler {
	return handler{
		params: reflect.TypeFor[P](), result: reflect.TypeFor[R](),
		invoke: func(ctx context.Context, c Call, a access, raw []byte, entry *rpc.AuditEntry) (json.RawMessage, error) {
			params, err := codec.Decode[P](raw)
			if err != nil {
				return nil, err
			}
			var t target
			if about != nil {
				t = about(params)
			}
			if err := a.checkTarget(c.Caller, t, entry); err != nil {
				return nil, err
			}
			result, err := handle(ctx, c, params)
			if err != nil {
				return nil, err
			}
			noteCreated(entry, result)
			if job, ok := any(result).(*rpc.RunJobResult); ok {
				c.Server.Jobs.Delivered(c.Caller, job)
			}
			return codec.Marshal(result)
		},
	}
}

// streams is like handles, for a function that can send a job's events.
func streams[P, R any](handle func(context.Context, auth.Caller, *P, rpc.Events) (R, error), about func(*P) target) handler {
	return handles(func(ctx context.Context, c Call, p *P) (R, error) { return handle(ctx, c.Caller, p, c.Events) }, about)
}

// returns is like streams, for a function that only returns a result.
func returns[P, R any](handle func(context.Context, auth.Caller, *P) (R, error), about func(*P) target) handler {
	return streams(func(ctx context.Context, caller auth.Caller, p *P, _ rpc.Events) (R, error) {
		return handle(ctx, caller, p)
	}, about)
}

// does is like streams, for a function without a result.
func does[P any](handle func(context.Context, auth.Caller, *P) error, about func(*P) target) handler {
	return returns(func(ctx context.Context, caller auth.Caller, p *P) (none, error) {
		return none{}, handle(ctx, caller, p)
	}, about)
}

func (h handler) inOrder() handler {
	h.ordered = true
	return h
}

// eventsIf returns the events if the call has asked for a stream, and otherwise none.
func eventsIf(stream bool, events rpc.Events) rpc.Events {
	if !stream {
		return rpc.Events{}
	}
	return events
}
