package rpc

import (
	"context"
	"encoding/json"
	"time"
)

// A Door is the way by which a call has come.
type Door string

// The doors.
const (
	DoorSocket   Door = "socket"
	DoorEmbedded Door = "embedded"
	// DoorMCP is one of those two, by the client's own word.
	DoorMCP      Door = "mcp"
	DoorHTTP     Door = "http"
	DoorSchedule Door = "schedule"
	// DoorAgent is the socket in the jail of a schedule's agent.
	DoorAgent Door = "agent"
)

// An Outcome is what an AuditEntry records.
type Outcome string

// The outcomes. A job that was allowed has a second entry, with one of the last two.
const (
	OutcomeAllow Outcome = "allow"
	OutcomeDeny  Outcome = "deny"
	OutcomeEnded Outcome = "ended"
)

// An AuditEntry is a line of the audit log.
type AuditEntry struct {
	Time time.Time `json:"time"`
	// Caller is a uid or a key's id. It is empty for one that has not been authenticated.
	Caller string `json:"caller"`
	Door   Door   `json:"door"`
	// Address is the peer's, for HTTP.
	Address string `json:"address,omitzero"`
	// Action is "job", "authenticate" or a method's name.
	Action    string      `json:"action"`
	Outcome   Outcome     `json:"outcome"`
	JobID     JobID       `json:"job_id,omitzero"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Command   []string    `json:"command,omitzero"`
	// Subject is the path, schedule, checkpoint or key that was acted on.
	Subject  string `json:"subject,omitzero"`
	Status   Status `json:"status,omitzero"`
	ExitCode *int   `json:"exit_code,omitzero"`
	// Code and Message are those of a denial, or of the error that followed an allowed call.
	Code          Code            `json:"code,omitzero"`
	Message       string          `json:"message,omitzero"`
	DeniedHosts   []string        `json:"denied_hosts,omitzero"`
	PolicyVersion string          `json:"policy_version,omitzero"`
	Trace         json.RawMessage `json:"trace,omitzero"`
	// Truncated is set if Command was cut or Trace left out. A job's record has both in full.
	Truncated bool `json:"truncated,omitzero"`
}

// AuditParams are those of audit.list. An entry must match each that is given.
type AuditParams struct {
	Caller    string      `json:"caller,omitzero"`
	Door      Door        `json:"door,omitzero"`
	Outcome   Outcome     `json:"outcome,omitzero"`
	Code      Code        `json:"code,omitzero"`
	JobID     JobID       `json:"job_id,omitzero"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Since     *time.Time  `json:"since,omitzero"`
	// Contains is looked for in the action, command, subject, message and trace.
	Contains string `json:"contains,omitzero"`
	PageParams
}

// AuditList is one page of the log, newest first.
type AuditList struct {
	Entries    []AuditEntry `json:"entries"`
	NextCursor string       `json:"next_cursor,omitzero"`
}

// ReportParams are those of audit.report, by which a client in front of the runner adds a decision of its own.
type ReportParams struct {
	// Action is a name like an id. The entry has it after "client:".
	Action    string      `json:"action"`
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Command   []string    `json:"command,omitzero"`
	Subject   string      `json:"subject,omitzero"`
	// Code, unless empty, makes it a denial: CodeUnauthorized, CodeCommandDenied, CodePathDenied, CodeNetworkDenied, CodeBlocked or CodeConflict.
	Code    Code   `json:"code,omitzero"`
	Message string `json:"message,omitzero"`
}

// Metrics is the result of system.metrics.
type Metrics struct {
	// Text is in Prometheus's format.
	Text string `json:"text"`
}

// ListAudit returns a page of the audit log: of everyone's entries for the operator, and else of the caller's own.
func (c *Client) ListAudit(ctx context.Context, params AuditParams) (*AuditList, error) {
	return call[AuditList](ctx, c, "audit.list", params, Events{})
}

// ReportToAudit adds an entry to it.
func (c *Client) ReportToAudit(ctx context.Context, params ReportParams) error {
	_, err := call[empty](ctx, c, "audit.report", params, Events{})
	return err
}

// Metrics returns the runner's counts since its start.
func (c *Client) Metrics(ctx context.Context) (*Metrics, error) {
	return call[Metrics](ctx, c, "system.metrics", empty{}, Events{})
}

// ForMCP returns a client whose calls the audit log has under DoorMCP.
func (c *Client) ForMCP() *Client { return &Client{dial: c.dial, door: DoorMCP} }
