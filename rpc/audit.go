package rpc

import (
	"context"
	"encoding/json"
	"time"
)

// A Door is the transport by which a call reached the runner. The audit log records it in the field "door".
type Door string

// The transports.
const (
	DoorSocket   Door = "socket"
	DoorEmbedded Door = "embedded"
	// DoorMCP is a socket or embedded call whose client says that it serves MCP. See [Client.ForMCP].
	DoorMCP      Door = "mcp"
	DoorHTTP     Door = "http"
	DoorE2B      Door = "e2b"
	DoorSchedule Door = "schedule"
	// DoorAgent is the socket in the sandbox of a schedule's agent.
	DoorAgent Door = "agent"
)

// An Outcome is the kind of event that an AuditEntry records.
type Outcome string

// The outcomes. A job that was allowed gets a second entry later, with OutcomeDeny or OutcomeEnded.
const (
	OutcomeAllow Outcome = "allow"
	OutcomeDeny  Outcome = "deny"
	OutcomeEnded Outcome = "ended"
)

// An AuditEntry is a line of the audit log.
type AuditEntry struct {
	Time time.Time `json:"time"`
	// Caller is a uid or the id of an API key. It is empty if the caller was not authenticated.
	Caller string `json:"caller"`
	Door   Door   `json:"door"`
	// Address is the peer's network address. It is set for HTTP only.
	Address string `json:"address,omitzero"`
	// Action is "job", "authenticate" or a method's name.
	Action    string      `json:"action"`
	Outcome   Outcome     `json:"outcome"`
	JobID     JobID       `json:"job_id,omitzero"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Sandbox   SandboxID   `json:"sandbox,omitzero"`
	Command   []string    `json:"command,omitzero"`
	// Subject is the path, schedule, checkpoint or key that was acted on.
	Subject  string `json:"subject,omitzero"`
	Status   Status `json:"status,omitzero"`
	ExitCode *int   `json:"exit_code,omitzero"`
	// Code and Message describe a denial, or the error that followed an allowed call.
	Code          Code            `json:"code,omitzero"`
	Message       string          `json:"message,omitzero"`
	DeniedHosts   []string        `json:"denied_hosts,omitzero"`
	PolicyVersion string          `json:"policy_version,omitzero"`
	Trace         json.RawMessage `json:"trace,omitzero"`
	// Truncated is set if Command was cut or Trace left out. A job's record has both in full.
	Truncated bool `json:"truncated,omitzero"`
}

// AuditParams are the parameters of audit.list. An entry is listed only if it matches every filter that is set.
type AuditParams struct {
	Caller    string      `json:"caller,omitzero"`
	Door      Door        `json:"door,omitzero"`
	Outcome   Outcome     `json:"outcome,omitzero"`
	Code      Code        `json:"code,omitzero"`
	JobID     JobID       `json:"job_id,omitzero"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Sandbox   SandboxID   `json:"sandbox,omitzero"`
	Since     *time.Time  `json:"since,omitzero"`
	// Contains is text to search for in an entry's action, command, subject, message and trace.
	Contains string `json:"contains,omitzero"`
	PageParams
}

// AuditList is one page of the audit log, newest entry first.
type AuditList struct {
	Entries    []AuditEntry `json:"entries"`
	NextCursor string       `json:"next_cursor,omitzero"`
}

// ReportParams are the parameters of audit.report, by which a client in front of the runner logs its own decisions.
type ReportParams struct {
	// Action has the syntax of a JobID. The log records it with the prefix "client:".
	Action    string      `json:"action"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Command   []string    `json:"command,omitzero"`
	Subject   string      `json:"subject,omitzero"`
	// Code, if set, makes the entry a denial. It is one of CodeUnauthorized, CodeCommandDenied, CodePathDenied,
	// CodeNetworkDenied, CodeBlocked and CodeConflict.
	Code    Code   `json:"code,omitzero"`
	Message string `json:"message,omitzero"`
}

// Metrics is the result of system.metrics.
type Metrics struct {
	// Text holds the metrics in the Prometheus text format.
	Text string `json:"text"`
}

// ListAudit returns a page of the audit log. The operator sees every entry, and other callers see their own.
func (c *Client) ListAudit(ctx context.Context, params AuditParams) (*AuditList, error) {
	return call[AuditList](ctx, c, "audit.list", params)
}

// ReportToAudit adds a decision that the client made to the audit log.
func (c *Client) ReportToAudit(ctx context.Context, params ReportParams) error {
	return callNoResult(ctx, c, "audit.report", params)
}

// Metrics returns the runner's metrics, counted since it started.
func (c *Client) Metrics(ctx context.Context) (*Metrics, error) {
	return call[Metrics](ctx, c, "system.metrics", struct{}{})
}

// ForMCP returns a copy of c whose calls the audit log records under DoorMCP.
func (c *Client) ForMCP() *Client { return &Client{dial: c.dial, transport: DoorMCP} }
