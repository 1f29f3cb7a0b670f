package daemon

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule/scheduletest"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// unreached is a provider that has no load, and cannot build a sandbox.
type unreached struct{ sandbox.Provider }

func (unreached) Load(context.Context) (none helperproto.Load, _ error) { return none, nil }

// scheduling returns services that fire schedules. A job that got as far as asking for a sandbox would panic.
func scheduling(t *testing.T, c *config.Config) *services {
	t.Helper()
	log := slog.New(slog.DiscardHandler)
	st, err := store.Open(t.TempDir(), log)
	must(t, err)
	r := &Runner{}
	must(t, r.assemble(&Options{Log: log}, c, st, unreached{}, &scheduletest.Clock{}))
	s := &r.services
	var firing sync.WaitGroup
	firing.Go(s.Schedules.Serve)
	t.Cleanup(func() {
		s.shutdown(context.Background())
		firing.Wait()
		must(t, s.close())
	})
	return s
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestEachRefusalIsMadeAtTheRunAndNeverRetried(t *testing.T) {
	for code, tighten := range map[rpc.Code]func(*config.Config){
		rpc.CodeReadOnly:      func(c *config.Config) { c.Autonomy.Level = config.ReadOnly },
		rpc.CodeRateLimited:   func(c *config.Config) { c.Autonomy.MaxActionsPerHour = 1 },
		rpc.CodeCommandDenied: func(c *config.Config) { c.Autonomy.AllowedCommands = []string{"ls"} },
		rpc.CodeBlocked:       func(c *config.Config) { c.Autonomy.BlockedCommands = []string{"cat"} },
		rpc.CodePathDenied:    func(c *config.Config) { c.Autonomy.WorkspaceOnly = true },
		rpc.CodeEnvDenied:     func(c *config.Config) { c.Policy.DeniedEnv = []string{"A"} },
		rpc.CodeNetworkDenied: func(c *config.Config) { c.Network.AllowedHosts = nil },
		rpc.CodeLimitExceeded: func(c *config.Config) { c.Ceilings().TimeoutMS = new(int64(1000)) },
	} {
		t.Run(string(code), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { refuse(t, code, tighten) })
		})
	}
}

func refuse(t *testing.T, code rpc.Code, tighten func(*config.Config)) {
	t.Helper()
	lax, ctx := config.Default(), t.Context()
	lax.Autonomy.WorkspaceOnly = false
	s := scheduling(t, lax)
	add := func(id rpc.ScheduleID) error {
		_, err := s.Schedules.Add(ctx, auth.Caller{}, &rpc.ScheduleParams{
			ID: id, Timing: rpc.Timing{EveryMS: 60_000}, Workspace: "w", Command: "cat /etc/passwd", TimeoutMS: new(int64(5000)),
		})
		return err
	}
	_, err := s.Workspaces.Create(ctx, auth.Caller{}, &rpc.WorkspaceParams{ID: "w", WorkspaceSettings: rpc.WorkspaceSettings{
		Env: map[string]string{"A": "a"}, Policy: &rpc.Policy{AllowedHosts: []string{"example.org"}},
	}})
	must(t, err, add("s"))

	tight := *lax
	tighten(&tight)
	s.setConfig(&tight)
	if code == rpc.CodeRateLimited {
		_, err = s.Workspaces.WriteFile(ctx, auth.Caller{}, &rpc.WriteParams{ID: "w", Path: "f", Content: new("")})
		must(t, err)
	} else if err := add("late"); rpc.CodeOf(err) != code || !strings.HasPrefix(err.Error(), schedule.Blocked) {
		t.Errorf("adding it now: %v", err)
	}
	time.Sleep(90 * time.Second)
	_, err = s.Schedules.Run(ctx, auth.Caller{}, &rpc.ScheduleIDParams{ID: "s"})
	history, errRuns := s.Schedules.Runs(ctx, auth.Caller{}, &rpc.ScheduleRunsParams{ID: "s"})
	must(t, err, errRuns)
	if len(history.Runs) != 2 {
		t.Fatalf("the history: %+v", history.Runs)
	}
	for _, r := range history.Runs {
		if r.Status != rpc.ScheduleRunDenied || r.Attempts != 1 || r.Error.Code != code || !strings.HasPrefix(r.Error.Message, "blocked by security policy:") {
			t.Fatalf("a run: %+v, %v", r, r.Error)
		}
		job, err := s.Jobs.Get(ctx, auth.Caller{}, &rpc.JobParams{JobID: r.JobIDs[0]})
		must(t, err)
		if job.Status != rpc.StatusPolicyDenied {
			t.Errorf("its job is %s", job.Status)
		}
	}
}

func TestARevokedKeysScheduleStartsNothing(t *testing.T) {
	s, ctx := scheduling(t, config.Default()), t.Context()
	key, err := s.Keys.Create(&rpc.KeyParams{}, auth.Caller{}, nil)
	must(t, err)
	owner := auth.CallerWith(&key.Key)
	_, err = s.Workspaces.Create(ctx, owner, &rpc.WorkspaceParams{ID: "w"})
	must(t, err)
	_, err = s.Schedules.Add(ctx, owner, &rpc.ScheduleParams{ID: "s", Timing: rpc.Timing{EveryMS: 3_600_000}, Workspace: "w", Command: "ls"})
	must(t, err)
	_, err = s.Keys.Revoke(key.ID)
	must(t, err)
	run, err := s.Schedules.Run(ctx, owner, &rpc.ScheduleIDParams{ID: "s"})
	must(t, err)
	if run.Status != rpc.ScheduleRunCancelled || run.Attempts != 1 {
		t.Errorf("the run is %+v", run)
	}
}
