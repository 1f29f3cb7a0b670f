package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// RunInSandbox is like Run, for a command that the live sandboxes' service has prepared.
// For a command in the background whose output it does not send, it returns the result so far once that has started.
func (s *Service) RunInSandbox(ctx context.Context, caller auth.Caller, c *live.Command, events rpc.Events) (*rpc.RunJobResult, error) {
	if !c.Background || events.Output != nil {
		return s.run(ctx, caller, c.Request, origin{live: c}, events)
	}
	j, err := s.accept(ctx, caller, c.Request, origin{live: c})
	if errors.Is(err, store.ErrExists) {
		return s.Get(ctx, caller, &rpc.JobParams{JobID: c.Request.JobID})
	}
	if err != nil {
		return nil, err
	}
	j.launch()
	if _, err := j.await(ctx, running); err != nil {
		j.stop(errCancelled) // Its caller may not know its id.
		return nil, err
	}
	return s.resultOf(j.run, j)
}

// Processes returns the commands that are running in a live sandbox.
func (s *Service) Processes(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxProcessList, error) {
	if _, err := s.Live.Find(ctx, caller, p.ID); err != nil {
		return nil, err
	}
	jobs := s.jobs.matching(func(j *job) bool {
		return j.run.Caller == caller.Name && j.reached(accepted) && j.state.SandboxID == p.ID
	})
	slices.SortFunc(jobs, func(a, b *job) int { return a.state.CreatedAt.Compare(b.state.CreatedAt) })
	list := &rpc.SandboxProcessList{}
	for _, j := range jobs {
		if live, err := j.await(ctx, running); err != nil { // A daemon that has just begun is still taking its commands over.
			return nil, err
		} else if !live {
			continue
		}
		c := &j.request.Command
		env := maps.Clone(c.Env)
		for name, value := range env {
			env[name] = credential.MaskVariable(name, value)
		}
		list.Processes = append(list.Processes, rpc.SandboxProcess{
			JobID: j.run.ID, PID: j.state.PID, Command: rpc.CommandSummary{Argv: request.Argv(c), Cwd: c.Cwd}, Env: env, TTY: c.TTY, Trace: j.request.Trace,
		})
	}
	return list, nil
}

// An inSandbox is the placement of a command in a live sandbox. It takes no slot of the queue:
// the sandbox's limits hold for all its commands together.
type inSandbox struct {
	job *job
	// caller has the connection by which the sandbox's mounts are opened, if it must be started again.
	caller auth.Caller
	use    *live.Use
	// traffic counts the connections of the whole sandbox while the command runs.
	traffic *egress.Tally
	// pauseAgain is set once the command is being killed.
	pauseAgain func()
}

// networkReport returns the connections so far of a job that is running.
func (j *job) networkReport() rpc.NetworkReport {
	if p, ok := j.place.(*inSandbox); ok {
		return p.traffic.Report()
	}
	return j.sandbox.NetworkReport()
}

func (p *inSandbox) reserve(_ context.Context, caller auth.Caller) error {
	p.caller = caller
	return nil
}

func (*inSandbox) enqueue() func() error { return func() error { return nil } }

func (p *inSandbox) close() {
	if process := p.job.process; process != nil {
		process.Forget()
	}
}

func (p *inSandbox) open() (_ *sandbox.Sandbox, _ *failure) {
	j := p.job
	use, err := j.live.Sandbox.Use(j.ctx, p.caller)
	if err != nil {
		if rpc.CodeOf(err) == rpc.CodeBackendUnavailable {
			return nil, j.unavailable(err)
		}
		return nil, cmp.Or(stoppedWithSandbox(err), setupFailed(fault.From(err, rpc.CodeSnapshotFailed, "")))
	}
	use.MarkRoom()
	p.use, p.traffic, j.state.Notice = use, use.TallyNetwork(), use.TakeNotice()
	j.result.Notice = j.state.Notice
	if j.live.Background {
		use.InBackground()
	}
	if use.IsKept() {
		j.state.Outlasting = &store.Outlasting{Background: j.live.Background, Untimed: j.live.Untimed}
	}
	return use.Sandbox, nil
}

func (p *inSandbox) copyIn(_ context.Context, command *guestproto.Start) error {
	j := p.job
	command.Leftovers = guestproto.KeepRunning
	if j.state.Outlasting != nil {
		command.ID = j.processID()
	}
	if c := &j.request.Command; c.Shell == "" && policy.AllowsAnyProgram(j.service.Config(), j.request) {
		command.SearchFirst = c.Env["PATH"]
	}
	addWorkspaceEnv(command, j.live.Sandbox.Workspace())
	return nil
}

// stoppedWithSandbox returns the failure of a command whose sandbox was stopped or deleted, or nil for any other error.
func stoppedWithSandbox(err error) *failure {
	switch stop, ok := errors.AsType[live.StoppedError](err); {
	case !ok:
		return nil
	case stop.Cause == rpc.StopShutdown, stop.Cause == rpc.StopCrash, stop.Cause == rpc.StopLost:
		return interrupted(fault.New(rpc.CodeInterrupted, restartHint, "%v", stop))
	default:
		return &failure{rpc.StatusCancelled, fault.New(rpc.CodeCancelled, "", "%v", stop)}
	}
}

const restartHint = "send the command again: the next call starts the sandbox, with its files"

func (p *inSandbox) startFailure(err error, _ bool) *failure {
	id := p.job.live.Sandbox.ID
	if errors.Is(err, sandbox.ErrTooMany) {
		return setupFailed(fault.New(rpc.CodeSpawnFailed, "call again when one has ended", "the sandbox %s: %v", id, err))
	}
	if f := stoppedWithSandbox(err); f != nil {
		return f
	}
	if rpc.CodeOf(err) != "" {
		return interrupted(fault.From(err, rpc.CodeInterrupted, ""))
	}
	return interrupted(fault.New(rpc.CodeInterrupted, restartHint, "the sandbox %s ended under the command: %v", id, err))
}

// monitor watches the room for a command that somebody waits for. A server is not stopped for what another command writes.
func (p *inSandbox) monitor(running context.Context, beside *monitors) {
	if !p.job.live.Awaited || p.job.request.Command.TTY {
		return
	}
	beside.after(diskCheck, func() {
		for began := time.Now(); ; {
			if err := p.use.CheckRoom(); err != nil {
				p.job.stop(err)
				return
			}
			if sleep(running, max(diskCheck, time.Since(began)/16)) != nil {
				return
			}
		}
	})
}

func (p *inSandbox) abandon() { besideJob{p.job}.abandon() }

func (p *inSandbox) collect(exit guestproto.Exit, err error) {
	j, r := p.job, p.job.result
	r.Network = p.traffic.Report()
	cause := context.Cause(j.ctx)
	if err != nil {
		j.abort(j.startFailure(err, true)) // A pause may have come between the start and its answer.
		return
	}
	j.setExit(exit)
	r.Usage.CPUMS, r.Usage.MaxMemoryBytes = exit.CPU.Milliseconds(), exit.MaxRSS
	j.noteHits(exit.Hit, exit.MainCPU)
	if exit.StrayKill {
		killed := fmt.Sprintf("another process of the sandbox was killed for lack of memory, at its limits.memory_mb of %d or the host's", *j.limits.MemoryMB)
		r.Notice = strings.TrimPrefix(r.Notice+"; "+killed, "; ")
	}
	switch {
	case exit.Killed && rpc.CodeOf(cause) == rpc.CodeQuotaExceeded:
		j.hit(rpc.LimitDisk)
		r.Status, r.Error = rpc.StatusCompleted, fault.From(cause, rpc.CodeQuotaExceeded, "")
	case exit.Killed:
		j.fail(j.stopped(cmp.Or(cause, errTimedOut))) // The guest's timer may be ahead of ours.
	default:
		j.complete(exit, exit.Hit)
	}
	p.commit()
}

// commit fails a job whose files could not be made safe.
func (p *inSandbox) commit() {
	j, r := p.job, p.job.result
	switch err := p.use.Commit(context.Background()); {
	case err == nil:
	case rpc.CodeOf(err) == rpc.CodeQuotaExceeded:
		j.hit(rpc.LimitDisk)
		r.Error = cmp.Or(r.Error, fault.From(err, rpc.CodeQuotaExceeded, ""))
	default:
		j.fail(p.startFailure(err, true))
	}
}

func (p *inSandbox) release() {
	besideJob{p.job}.release()
	if p.use != nil {
		p.traffic.Stop()
		p.use.Release()
	}
	if p.pauseAgain != nil {
		p.pauseAgain()
	}
}
