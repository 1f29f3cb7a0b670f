package engine

import (
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/rpc"
)

// The engine has no sandboxes, so a job that got as far as asking for one would panic.
func TestARevokedKeysScheduleStartsNothing(t *testing.T) {
	e, ctx := scheduling(t, config.Default()), t.Context()
	key, err := e.CreateKey(ctx, Caller{}, &rpc.KeyParams{})
	check(t, err)
	owner := CallerWith(&key.Key)
	_, err = e.CreateWorkspace(ctx, owner, &rpc.WorkspaceParams{ID: "w"})
	check(t, err)
	_, err = e.AddSchedule(ctx, owner, &rpc.ScheduleParams{ID: "s", Timing: rpc.Timing{EveryMS: 3_600_000}, Workspace: "w", Command: "ls"})
	check(t, err)
	_, err = e.RevokeKey(ctx, Caller{}, &rpc.KeyIDParams{ID: key.ID})
	check(t, err)
	run, err := e.scheduler.Run(ctx, owner.Name, "s")
	check(t, err)
	if run.Status != rpc.ScheduleRunCancelled || run.Attempts != 1 {
		t.Errorf("the run is %+v", run)
	}
}
