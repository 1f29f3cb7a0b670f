package engine

import (
	"context"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

func (e *Engine) scheduling() schedule.Settings {
	c := e.Config()
	return schedule.Settings{
		MaxConcurrent: c.Scheduler.MaxConcurrent, MaxPerCaller: c.Scheduler.MaxPerCaller,
		Retries: c.Reliability.SchedulerRetries, Backoff: milliseconds(c.Reliability.ProviderBackoffMS),
	}
}

// KeepSchedules fires them, until Drain.
func (e *Engine) KeepSchedules() { e.scheduler.Serve() }

// scheduledJob returns what a schedule runs today. The agent is nil for a command.
func (e *Engine) scheduledJob(caller Caller, p *rpc.ScheduleParams) (*rpc.RunJobRequest, *agent, error) {
	if _, err := e.workspaces.Record(caller.Name, p.Workspace); err != nil {
		return nil, nil, err
	}
	if p.Agent != "" {
		return agentJob(e.Config(), p)
	}
	return &rpc.RunJobRequest{
		Workspace: rpc.Workspace{ID: p.Workspace}, Command: rpc.Command{Shell: p.Command, Cwd: p.Cwd}, Limits: rpc.Limits{TimeoutMS: p.TimeoutMS},
	}, nil, nil
}

// launchAttempt takes a schedule's job down the road of every other.
func (e *Engine) launchAttempt(a schedule.Attempt) (*rpc.RunJobResult, error) {
	caller := Caller{Name: a.Owner, Via: store.Via{Door: rpc.DoorSchedule}}
	r, agent, err := e.scheduledJob(caller, a.Params)
	if agent != nil {
		err = agent.readSecrets(r)
	}
	if err != nil {
		return nil, err
	}
	r.JobID = a.JobID
	if r.Trace, err = codec.Marshal(struct {
		Schedule rpc.ScheduleID `json:"schedule"`
		Slot     time.Time      `json:"slot"`
		Attempt  int            `json:"attempt"`
	}{a.Params.ID, a.Slot, a.Number}); err != nil {
		return nil, err
	}
	return e.runAs(context.Background(), caller, r, acceptance{brief: true, agent: agent}, rpc.Events{})
}

// AddSchedule keeps one whose job policy would allow now. The budget is a matter for each run.
func (e *Engine) AddSchedule(ctx context.Context, caller Caller, p *rpc.ScheduleParams) (*rpc.Schedule, error) {
	if err := e.scheduler.Normalize(p); err != nil {
		return nil, err
	}
	r, agent, err := e.scheduledJob(caller, p)
	if err == nil {
		err = e.applyDefaults(ctx, caller, r)
	}
	if err != nil {
		return nil, err
	}
	switch v, err := Validate(UnderProfile(ctx, e.Sandboxes, agent.under(e.Config()), r), r); {
	case err != nil:
		return nil, err
	case v.Error != nil:
		return nil, schedule.AsBlocked(v.Error)
	}
	return e.scheduler.Add(caller.Name, p)
}

// Schedules lists the caller's.
func (e *Engine) Schedules(_ context.Context, caller Caller, p *rpc.PageParams) (*rpc.ScheduleList, error) {
	return e.scheduler.List(caller.Name, *p)
}

// RemoveSchedule deletes one.
func (e *Engine) RemoveSchedule(_ context.Context, caller Caller, p *rpc.ScheduleIDParams) error {
	return e.scheduler.Remove(caller.Name, p.ID)
}

// PauseSchedule keeps one from firing.
func (e *Engine) PauseSchedule(_ context.Context, caller Caller, p *rpc.ScheduleIDParams) (*rpc.Schedule, error) {
	return e.scheduler.Pause(caller.Name, p.ID)
}

// ResumeSchedule lets one fire again.
func (e *Engine) ResumeSchedule(_ context.Context, caller Caller, p *rpc.ScheduleIDParams) (*rpc.Schedule, error) {
	return e.scheduler.Resume(caller.Name, p.ID)
}

// RunSchedule runs one now.
func (e *Engine) RunSchedule(ctx context.Context, caller Caller, p *rpc.ScheduleIDParams) (*rpc.ScheduleRun, error) {
	return e.scheduler.Run(ctx, caller.Name, p.ID)
}

// ScheduleRuns returns one's history.
func (e *Engine) ScheduleRuns(_ context.Context, caller Caller, p *rpc.ScheduleRunsParams) (*rpc.ScheduleRuns, error) {
	return e.scheduler.Runs(caller.Name, *p)
}
