package schedule

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// Blocked begins the text of a refusal by policy.
const Blocked = "blocked by security policy: "

const maxBackoff = 10 * time.Minute

var errWithdrawn = errors.New("the schedule was paused or removed")

// A run is a run of a schedule that this process is responsible for. Its goroutine owns line until done is closed.
type run struct {
	entry *entry
	line  *line
	// withdraw ends the run's waiting, but not its job.
	withdraw context.CancelCauseFunc
	done     chan struct{}
}

func newRun(e *entry, l *line) *run { return &run{entry: e, line: l, done: make(chan struct{})} }

// begin starts a run whose claim is committed. The mutex must be held.
func (s *Scheduler) begin(r *run) {
	var waiting context.Context
	waiting, r.withdraw = context.WithCancelCause(s.stopping)
	s.active[r.entry.key] = r
	place := s.places.Readmit(r.entry.owner)
	place.Ready()
	s.runs.Go(func() {
		defer close(r.done)
		defer r.withdraw(nil)
		defer place.Release()
		if err := place.Wait(waiting); err == nil {
			s.attempts(waiting, r)
		} else if errors.Is(err, errWithdrawn) { // After a stop the run stays queued, for the next daemon.
			r.line.Status, r.line.Error = rpc.ScheduleRunCancelled, fault.New(rpc.CodeCancelled, "", "%v", err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.active, r.entry.key)
		if r.line.Manual { // A slot may be waiting behind the run.
			s.wake()
		}
		if err := s.transactArmed(func(t tables) error { return t.write(r.line) }); err != nil {
			s.Log.Error("cannot record a schedule's run", "schedule", r.entry.ID, "caller", r.entry.owner, "cause", err)
		}
		s.Log.Info("schedule ran", "schedule", r.entry.ID, "caller", r.entry.owner, "status", r.line.Status, "attempts", r.line.Attempts)
	})
}

// attempts launches the run's jobs. It leaves the line terminal, or queued if nothing has been launched.
func (s *Scheduler) attempts(waiting context.Context, r *run) {
	l, began := r.line, time.Now()
	l.StartedAt = new(s.now())
	for {
		again := s.attempt(r)
		l.DurationMS = time.Since(began).Milliseconds()
		settings := s.Config().Reliability
		if !again || l.Attempts > settings.SchedulerRetries {
			return
		}
		select {
		case <-time.After(backoff(time.Duration(settings.ProviderBackoffMS)*time.Millisecond, l.Attempts)):
		case <-waiting.Done():
			if errors.Is(context.Cause(waiting), errStopping) {
				l.Status, l.Error = rpc.ScheduleRunInterrupted, interrupted()
			}
			return
		}
	}
}

// backoff doubles with each attempt, and then grows by up to a half, so that runs which failed together do not come back together.
func backoff(first time.Duration, attempts int) time.Duration {
	pause := first
	for i := 1; i < attempts && pause < maxBackoff; i++ {
		pause *= 2
	}
	pause = min(pause, max(maxBackoff, first))
	return pause + rand.N(pause/2+1)
}

// attempt launches one job, and reports whether another might do better.
func (s *Scheduler) attempt(r *run) (again bool) {
	l, id := r.line, rpc.NewJobID()
	l.Status, l.Attempts, l.JobIDs, l.ExitCode, l.Signal, l.Error = rpc.ScheduleRunRunning, l.Attempts+1, append(l.JobIDs, id), nil, nil, nil
	var result *rpc.RunJobResult
	err := s.transact(func(t tables) error { return t.write(l) })
	if err == nil {
		result, err = s.Launch(Attempt{Owner: r.entry.owner, Params: &r.entry.ScheduleParams, JobID: id, Slot: l.Slot, Number: l.Attempts})
	}
	if err != nil {
		l.JobIDs, result = l.JobIDs[:len(l.JobIDs)-1], &rpc.RunJobResult{Error: fault.From(err, rpc.CodeInternal, "")}
		if s.stopping.Err() != nil && l.Attempts == 1 && result.Error.Code == rpc.CodeBackendUnavailable { // A drain has given the job back.
			l.Status, l.Attempts, l.StartedAt = rpc.ScheduleRunQueued, 0, nil
			return false
		}
	}
	l.ExitCode, l.Signal, l.Error = result.ExitCode, result.Signal, result.Error
	if l.Status, again = judge(result); l.Status == rpc.ScheduleRunDenied {
		l.Error = asBlocked(l.Error)
	}
	return again
}

// judge returns the status of a run from its job's status and code, never from a text.
func judge(r *rpc.RunJobResult) (_ rpc.ScheduleRunStatus, again bool) {
	code := cmp.Or(r.Error, &rpc.Error{}).Code
	switch {
	case r.Status == rpc.StatusCompleted && r.ExitCode != nil && *r.ExitCode == 0:
		if code == "" || code == rpc.CodeArtifactDenied {
			return rpc.ScheduleRunSucceeded, false
		}
		return rpc.ScheduleRunFailed, false // The job has done its work, but not all of that was kept.
	case r.Status == rpc.StatusCompleted:
		return rpc.ScheduleRunFailed, true
	case r.Status == rpc.StatusPolicyDenied, code.IsPolicy():
		return rpc.ScheduleRunDenied, false
	}
	switch code {
	case rpc.CodeCancelled:
		return rpc.ScheduleRunCancelled, false
	case rpc.CodeInterrupted:
		return rpc.ScheduleRunInterrupted, false
	case rpc.CodeTimedOut, rpc.CodeSpawnFailed, rpc.CodeCommandNotFound, rpc.CodeSnapshotFailed, rpc.CodeBackendUnavailable, rpc.CodeQueueFull, rpc.CodeConflict:
		return rpc.ScheduleRunFailed, true
	default:
		return rpc.ScheduleRunFailed, false
	}
}

// asBlocked returns a copy of a refusal by policy, as a schedule reports it.
func asBlocked(denial *rpc.Error) *rpc.Error {
	blocked := *denial
	blocked.Message = Blocked + blocked.Message
	return &blocked
}

func interrupted() *rpc.Error {
	return fault.New(rpc.CodeInterrupted, "no slot runs twice: start it by hand if need be", "the runner stopped while the run was under way")
}
