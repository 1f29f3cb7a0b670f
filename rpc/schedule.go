package rpc

import (
	"context"
	"time"
)

// A ScheduleID names a schedule among those of its owner.
type ScheduleID string

// A TimingKind says which of a Timing's fields counts.
type TimingKind string

// The kinds.
const (
	TimingCron  TimingKind = "cron"
	TimingEvery TimingKind = "every"
	TimingAt    TimingKind = "at"
)

// Timing says when a schedule's slots are.
type Timing struct {
	// Kind, if empty, follows from the field that is given.
	Kind TimingKind `json:"kind,omitzero"`
	// Expr has five fields, or is such as "@daily". TZ is its IANA zone, by default the host's.
	Expr string `json:"expr,omitzero"`
	TZ   string `json:"tz,omitzero"`
	// EveryMS is at least 1,000, and counts from when the schedule is added or resumed.
	EveryMS int64      `json:"every_ms,omitzero"`
	At      *time.Time `json:"at,omitzero"`
}

// ScheduleParams are those of schedule.add. They have Command, or Agent and Prompt.
type ScheduleParams struct {
	// ID is assigned if empty.
	ID        ScheduleID  `json:"id,omitzero"`
	Timing    Timing      `json:"schedule"`
	Workspace WorkspaceID `json:"workspace"`
	// Command is a string, which is screened when it is added and at each run.
	Command string `json:"command,omitzero"`
	Cwd     string `json:"cwd,omitzero"`
	// Agent names a program of the operator's, which gets Prompt on stdin.
	Agent  string `json:"agent,omitzero"`
	Prompt string `json:"prompt,omitzero"`
	// TimeoutMS is for each attempt.
	TimeoutMS *int64 `json:"timeout_ms,omitzero"`
	// CatchUp, unless false, makes one run of the slots that passed while the daemon was away.
	CatchUp *bool `json:"catch_up,omitzero"`
}

// A ScheduleState says whether a schedule fires.
type ScheduleState string

// The states.
const (
	ScheduleActive ScheduleState = "active"
	SchedulePaused ScheduleState = "paused"
	// ScheduleDisabled is one of the kind TimingAt whose time has come.
	ScheduleDisabled ScheduleState = "disabled"
)

// A Schedule is one as it stands.
type Schedule struct {
	ScheduleParams
	CreatedAt time.Time     `json:"created_at"`
	State     ScheduleState `json:"state"`
	// NextRunAt is nil unless it is active.
	NextRunAt *time.Time `json:"next_run_at"`
	// LastRun is the latest but for skipped ones, or nil.
	LastRun *ScheduleRun `json:"last_run"`
}

// ScheduleIDParams are those of schedule.remove, schedule.pause, schedule.resume and schedule.run.
type ScheduleIDParams struct {
	ID ScheduleID `json:"id"`
}

// ScheduleList is one page of schedules, by id.
type ScheduleList struct {
	Schedules  []Schedule `json:"schedules"`
	NextCursor string     `json:"next_cursor,omitzero"`
}

// A ScheduleRunStatus is what has become of a schedule's run.
type ScheduleRunStatus string

// The statuses. All but the first two are terminal.
const (
	ScheduleRunQueued      ScheduleRunStatus = "queued"
	ScheduleRunRunning     ScheduleRunStatus = "running" // or waiting to try again
	ScheduleRunSucceeded   ScheduleRunStatus = "succeeded"
	ScheduleRunFailed      ScheduleRunStatus = "failed"
	ScheduleRunDenied      ScheduleRunStatus = "policy_denied"
	ScheduleRunCancelled   ScheduleRunStatus = "cancelled"
	ScheduleRunInterrupted ScheduleRunStatus = "interrupted" // the runner stopped or died
	ScheduleRunMissed      ScheduleRunStatus = "missed"      // the daemon was away, and the schedule does not catch up
	ScheduleRunSkipped     ScheduleRunStatus = "skipped"     // the run before had not ended
)

// A ScheduleRun is an entry of a schedule's history.
type ScheduleRun struct {
	Status ScheduleRunStatus `json:"status"`
	// Slot is when it was due, or for a Manual one asked for.
	Slot   time.Time `json:"slot"`
	Manual bool      `json:"manual"`
	// Slots is how many it stands for, up to that one.
	Slots      int64      `json:"slots"`
	StartedAt  *time.Time `json:"started_at"`
	DurationMS int64      `json:"duration_ms"`
	Attempts   int        `json:"attempts"`
	// JobIDs has those of the attempts that became jobs.
	JobIDs []JobID `json:"job_ids"`
	// ExitCode, Signal and Error are the last attempt's.
	ExitCode *int    `json:"exit_code"`
	Signal   *string `json:"signal"`
	Error    *Error  `json:"error,omitzero"`
}

// ScheduleRunsParams are those of schedule.runs. A history has the last 50 runs, which is also the default Limit.
type ScheduleRunsParams struct {
	ID ScheduleID `json:"id"`
	PageParams
}

// ScheduleRuns is one page of a history, newest first.
type ScheduleRuns struct {
	Runs       []ScheduleRun `json:"runs"`
	NextCursor string        `json:"next_cursor,omitzero"`
}

// AddSchedule checks a schedule against today's policy, and keeps it.
func (c *Client) AddSchedule(ctx context.Context, params ScheduleParams) (*Schedule, error) {
	return call[Schedule](ctx, c, "schedule.add", params, Events{})
}

// ListSchedules returns a page of the caller's.
func (c *Client) ListSchedules(ctx context.Context, params PageParams) (*ScheduleList, error) {
	return call[ScheduleList](ctx, c, "schedule.list", params, Events{})
}

// RemoveSchedule deletes one, with its history. A job of it that runs goes on.
func (c *Client) RemoveSchedule(ctx context.Context, id ScheduleID) error {
	_, err := call[empty](ctx, c, "schedule.remove", ScheduleIDParams{id}, Events{})
	return err
}

// PauseSchedule keeps one from firing. A job of it that runs goes on.
func (c *Client) PauseSchedule(ctx context.Context, id ScheduleID) (*Schedule, error) {
	return call[Schedule](ctx, c, "schedule.pause", ScheduleIDParams{id}, Events{})
}

// ResumeSchedule lets one fire again, from now on.
func (c *Client) ResumeSchedule(ctx context.Context, id ScheduleID) (*Schedule, error) {
	return call[Schedule](ctx, c, "schedule.resume", ScheduleIDParams{id}, Events{})
}

// RunSchedule runs one now, and returns when that has ended. The run goes on if ctx ends first.
func (c *Client) RunSchedule(ctx context.Context, id ScheduleID) (*ScheduleRun, error) {
	return call[ScheduleRun](ctx, c, "schedule.run", ScheduleIDParams{id}, Events{})
}

// ListScheduleRuns returns a page of one's history.
func (c *Client) ListScheduleRuns(ctx context.Context, params ScheduleRunsParams) (*ScheduleRuns, error) {
	return call[ScheduleRuns](ctx, c, "schedule.runs", params, Events{})
}
