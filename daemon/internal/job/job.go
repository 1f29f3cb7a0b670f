package job

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// An Agent is a program of the operator's at work for a caller. Its sandbox has no
// files of the workspace: it reaches them through the API, and so through policy.
type Agent struct {
	config.Agent
	Workspace rpc.WorkspaceID
}

// under returns the configuration for the agent's job. For a nil Agent it returns c.
func (a *Agent) under(c *config.Config) *config.Config {
	if a == nil {
		return c
	}
	return c.ForAgent(&a.Agent)
}

// An origin is what a job has beside its request, from the method that made it.
type origin struct {
	// detached is set if the job outlives its caller's connection.
	detached bool
	// waitBriefly keeps the job from waiting longer than its timeout for its turn in a workspace.
	waitBriefly bool
	// host is the job in whose sandbox an exec process runs.
	host *job
	// live is set for a command in a live sandbox.
	live   *live.Command
	replay *replay
	agent  *Agent
	ssh    *workspace.SSH
	step   *BuildStep
	// progress, unless nil, is told of the pull of the job's image.
	progress func(rpc.Progress)
}

// A job is a run that this process is responsible for. One goroutine at a time drives it,
// and owns the fields that neither lifecycle nor their own comments share.
type job struct {
	lifecycle
	service *Service

	// These do not change once the job is accepted.
	origin
	caller  auth.Caller
	run     *store.Run
	request *rpc.RunJobRequest
	secrets secret.Set // with the values that the request lacks

	// judgedBy is the configuration that allowed the job, and gave it its limits. It is nil after a restart.
	judgedBy *config.Config
	limits   rpc.Limits
	held     *auth.Hold
	charged  bool // to the hourly budget

	place placement
	// image is nil on local_process, and until it has been found or pulled.
	image *sandbox.Image
	// hasSlotAtOnce says that the job does not wait in line, during which its image might be removed.
	hasSlotAtOnce bool
	sandbox       *sandbox.Sandbox
	process       *sandbox.Process
	input         input
	output        outputs

	state store.State
	// result is nil if the job was not accepted, or has been parked.
	result *rpc.RunJobResult
	// stillQueued is set if the result could not be stored, and the next daemon will run the job after all.
	stillQueued error
	// isLeft is set if the command goes on, for the next daemon to record.
	isLeft     bool
	cancelFIFO *os.File
	phaseBegan time.Time
}

func (s *Service) newJob(run *store.Run, r *rpc.RunJobRequest, limits rpc.Limits, state store.State, o origin) *job {
	j := &job{
		lifecycle: newLifecycle(), service: s, origin: o, caller: auth.Caller{Name: run.Caller, Via: state.Via}, run: run, request: r,
		limits: limits, state: state, phaseBegan: state.CreatedAt, input: input{turn: make(chan struct{}, 1)},
	}
	j.held = s.Allowance.Hold(j.caller)
	j.output.unwatched, j.output.unwatch = context.WithCancel(context.Background())
	j.output.abandoned, j.output.abandon = context.WithCancel(context.Background())
	j.place = placementOf(j)
	return j
}

// register makes a job live, unless its id is taken by the job that it returns. A revoked key's job is stopped from the start.
func (j *job) register() (other *job, err error) {
	other, err = j.service.jobs.add(j)
	if other == nil && err == nil {
		j.service.Keys.OnRevoked(j.ctx, j.caller, func() { j.stop(errRevoked) })
	}
	return other, err
}

// outlastsDrain is true of an agent's commands. They go on as the agent does, since it cannot reach the next daemon.
func (j *job) outlastsDrain() bool { return j.caller.Door == rpc.DoorAgent }

// park ends the job's wait in the queue, for a drain.
func (j *job) park() {
	if !j.outlastsDrain() {
		j.dequeue(errParked)
	}
}

// retire ends the job's life in this process, with or without a result.
func (j *job) retire() {
	s := j.service
	j.stop(errors.New("retired"))
	j.refund()
	j.held.Release()
	j.closeCancelFIFO()
	// Neither recovering a run nor replaying one makes this process tidy the store, which may be someone's archive.
	if j.result != nil && j.judgedBy != nil && j.replay == nil && !s.daemon.Load() {
		s.Janitor.Owe(j.run)
	}
	j.run.Unlock()
	s.jobs.remove(j)
}

// action names the job in the budget. Its id alone may have been a deleted job's.
func (j *job) action() budget.Action {
	return budget.Action(fmt.Sprintf("job %s %d", j.run.ID, j.state.CreatedAt.UnixMicro()))
}

// refund gives back what the job has paid, if it was then denied, or went back to its caller.
func (j *job) refund() {
	denied := j.result != nil && j.result.Status == rpc.StatusPolicyDenied
	withdrawn := j.result == nil && !j.isLeft && (!j.state.Detached || !j.reached(accepted))
	if !j.charged || !denied && !withdrawn {
		return
	}
	if err := j.service.Budget.Refund(j.caller.Payer(), j.action()); err != nil {
		j.logError("cannot refund a job", err)
	}
}

// endPhase counts the time of a phase that has just ended in the metrics. A command in a sandbox that
// is there already does not count, as it neither queues nor sets one up, and would hide the times of the jobs that do.
func (j *job) endPhase(p metrics.Phase) {
	if j.host == nil && j.live == nil {
		j.phaseBegan = j.service.Metrics.Took(p, j.phaseBegan)
	}
}

func (j *job) logError(what string, cause error) {
	j.service.Log.Error(what, "job_id", j.run.ID, "cause", cause)
}

// note adds a message to the result.
func (j *job) note(message string) {
	j.result.PolicyDecision.Messages = append(slices.Clip(j.result.PolicyDecision.Messages), message)
}

// timeout is zero for a command that has none.
func (j *job) timeout() time.Duration {
	if j.live != nil && j.live.Untimed {
		return 0
	}
	return milliseconds(*j.limits.TimeoutMS)
}

func milliseconds(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

// These are the causes with which a job is stopped. The first cause wins.
var (
	errCancelled   = errors.New("the job was cancelled")
	errByOperator  = fmt.Errorf("%w by the operator", errCancelled)
	errRevoked     = fmt.Errorf("%w: its key was revoked", errCancelled)
	errTimedOut    = errors.New("timed out")
	errOverLimit   = errors.New("out of CPU time or disk")
	errInterrupted = errors.New("the runner stopped while the job was under way")
	errSecretsLost = errors.New("the runner stopped while the job was queued, and its secrets are never stored")
	errParked      = errors.New("the runner stopped before the job could start")
)

// A phase is a point in a job's life in this process. A job passes them in order, but can retire at any time.
type phase int

const (
	// accepted means that the run is in the store.
	accepted phase = iota
	// running means that the command has started. Any goroutine may then use the job's sandbox and process.
	running
	// retired means that this process has finished with the job. Any goroutine may then read its result.
	retired
)

// A lifecycle is what other goroutines may watch of a job, and how they stop it.
type lifecycle struct {
	passed [retired + 1]chan struct{}

	// ctx ends with the cause of a stop.
	ctx  context.Context
	stop context.CancelCauseFunc
	// queued is ctx for as long as the job waits. A drain ends it alone, with errParked.
	queued  context.Context
	dequeue context.CancelCauseFunc
}

func newLifecycle() lifecycle {
	var l lifecycle
	for p := range l.passed {
		l.passed[p] = make(chan struct{})
	}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	l.queued, l.dequeue = context.WithCancelCause(l.ctx)
	return l
}

func (l *lifecycle) enter(p phase) {
	if l.reached(retired) || p == running && !l.reached(accepted) {
		panic("job: a phase is out of order")
	}
	close(l.passed[p])
}

func (l *lifecycle) reached(p phase) bool {
	select {
	case <-l.passed[p]:
		return true
	default:
		return false
	}
}

// await waits until the job has reached a phase, or has retired. It reports whether the job is still live.
func (l *lifecycle) await(ctx context.Context, p phase) (live bool, _ error) {
	select {
	case <-l.passed[p]:
	case <-l.passed[retired]:
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
	return !l.reached(retired), nil
}

// pause waits before another look at what a different process is doing.
func pause(ctx context.Context) error { return sleep(ctx, 50*time.Millisecond) }

// sleep waits for a delay. If ctx ends first, it returns the cause.
func sleep(ctx context.Context, delay time.Duration) error {
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
