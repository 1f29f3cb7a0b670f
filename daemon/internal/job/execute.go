package job

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/git"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// setupTimeout bounds the time from having a sandbox to the command's start.
	setupTimeout = 10 * time.Minute
	// watcherGrace is how long a caller that does not read can hold up a stopped job.
	watcherGrace = time.Second
	// killGrace is how long the guest then gets to report the command's end.
	killGrace = 10 * time.Second
	// replyLead is the start that a reply and its reader get over the sandbox's
	// teardown, which the kernel would otherwise put on the same CPU.
	replyLead = time.Millisecond
	// shrinkDelay is how long a daemon must have been idle to give its memory back.
	shrinkDelay = 2 * time.Second
)

// launch takes an accepted job the rest of the way, in the background.
func (j *job) launch() {
	if j.result.Status.Terminal() {
		_ = j.finish() // The result says if it could not be stored.
		return
	}
	wait := j.enqueue()
	j.service.jobs.busy.Go(func() {
		err := wait()
		switch noImage, lacksImage := errors.AsType[imageError](err); {
		case lacksImage:
			j.fail(j.imageFailure(noImage.error))
		case errors.Is(err, errParked) && j.service.daemon.Load():
			j.withdraw()
			return
		case rpc.CodeOf(err) == rpc.CodeConflict, rpc.CodeOf(err) == rpc.CodeNotFound: // The job did not get its turn in its workspace.
			j.fail(setupFailed(fault.From(err, rpc.CodeConflict, "")))
		case err != nil:
			j.fail(j.stopped(err))
		default:
			j.abort(j.execute())
		}
		j.conclude()
	})
}

// execute runs a job that has its slot. It returns nil if the command has started, and the job then has its status.
func (j *job) execute() *failure {
	if f := j.judgeAgain(); f != nil {
		return f
	}
	began := store.Now()
	j.result.StartedAt, j.result.Usage.QueuedMS = &began, max(began.Sub(j.state.CreatedAt).Milliseconds(), 0)
	j.endPhase(metrics.Queue)

	var f *failure
	if j.sandbox, f = j.place.open(); f != nil {
		return f
	}
	// The store says running before the command starts, so that no restart runs it twice.
	j.state.Status, j.state.StartedAt, j.state.Isolation = rpc.StatusRunning, &began, j.sandbox.Isolation()
	j.state.Image = j.image.ID()
	j.result.Image = j.state.Image
	if err := j.run.Update(&j.state); err != nil {
		return setupFailed(fault.Store(err))
	}
	cpus, release := j.claimCPUs()
	defer release()
	if f := j.start(cpus); f != nil {
		return f
	}
	j.endPhase(metrics.Setup)

	exit, err := j.wait(j.timeout(), j.feedGivenInput)
	release()
	j.endPhase(metrics.Run)
	j.place.collect(exit, err)
	j.endPhase(metrics.Collect)
	return nil
}

// judgeAgain applies policy anew if a reload or a restart has come while the job waited.
func (j *job) judgeAgain() *failure {
	s := j.service
	c := s.Config()
	if c == j.judgedBy {
		return nil
	}
	c = sandbox.UnderProfile(j.ctx, s.Sandboxes, j.agent.under(c), j.request)
	decision, denial := policy.Decide(c, j.request)
	j.state.PolicyDecision, j.result.PolicyDecision, j.limits = decision, decision, request.Effective(j.request.Limits, c.Ceilings())
	if denial != nil {
		return denied(denial)
	}
	return nil
}

// claimCPUs chooses where the command runs, until release. A microVM has only as many as its limit.
func (j *job) claimCPUs() (_ guestproto.CPUs, release func()) {
	if j.sandbox.Features().MicroVM {
		return guestproto.CPUs{}, func() {}
	}
	return sandbox.ClaimCPUs(j.service.Store.CPUClaimsPath(), int(*j.limits.CPUCount), runtime.NumCPU())
}

// start copies the job's files in, and starts its command.
func (j *job) start(cpus guestproto.CPUs) *failure {
	ctx, cancel := context.WithTimeout(j.ctx, setupTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, j.place.abandon)()
	command := j.command()
	command.CPUs = cpus
	err := j.place.copyIn(ctx, command)
	if err == nil {
		j.process, err = j.sandbox.Start(command)
	}
	if err != nil {
		return j.startFailure(err, false)
	}
	setup := time.Since(*j.result.StartedAt)

	// This work overlaps the guest's, and the command's output can wait for it.
	j.service.Log.Info("job started", "job_id", j.run.ID, "caller", j.run.Caller, "program", fault.Clip(command.Argv[0]))
	if err := errors.Join(j.output.open(j.run, &j.limits, j.state.Outlasting != nil), j.run.MakeArtifactsDir()); err != nil {
		return interrupted(fault.Store(err))
	}
	if err := j.process.Started(ctx); err != nil {
		return j.startFailure(err, true)
	}
	if j.live != nil && j.live.Background {
		j.state.PID, j.result.PID = j.process.PID(), j.process.PID()
		if err := j.run.Update(&j.state); err != nil {
			return interrupted(fault.Store(err))
		}
	}
	j.result.Isolation, j.result.Usage.SetupMS = j.state.Isolation, setup.Milliseconds()
	j.enter(running)
	if j.step == nil {
		j.service.Sandboxes.NoteStart(j.request.Backend, j.state.Image, j.sandbox)
	}
	return nil
}

func (j *job) startFailure(err error, sent bool) *failure {
	if f := j.refusal(err); f != nil {
		return f
	}
	return j.place.startFailure(err, sent)
}

// command returns what the guest is to start, but for what the placement adds.
func (j *job) command() *guestproto.Start {
	c := &j.request.Command
	start := &guestproto.Start{
		Argv: request.Argv(c), Cwd: c.Cwd, User: c.User, SHA256: policy.RulesFor(j.request).SHA256,
		Stdin: c.HasStdin(), Terminal: guestproto.Size{Rows: c.Rows, Cols: c.Cols},
		Stdout: j.keep(*j.limits.MaxStdoutBytes), Stderr: j.keep(*j.limits.MaxStderrBytes),
		Rlimits: j.sandbox.Rlimits(&j.limits), WatchedMemory: j.sandbox.WatchedMemory(&j.limits), Timeout: j.timeout(),
	}
	if c.Shell != "" {
		start.Fallback = "sh"
	}
	if j.ssh != nil {
		start.Env = append(start.Env, git.SSHEnv...)
	}
	for key, value := range c.Env {
		start.Env = append(start.Env, key+"="+value)
	}
	start.Env = append(start.Env, j.secrets.Env()...)
	return start
}

// wait feeds the command, takes its output, and stops it when it must. With an error, the guest has not seen the command's end.
func (j *job) wait(timeout time.Duration, feed func(running context.Context)) (guestproto.Exit, error) {
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() { j.stop(errTimedOut) }).Stop()
	}
	running, ended := context.WithCancel(context.Background())
	var beside monitors
	beside.whenDone(j.ctx, func() { j.enforceStop(running) })
	if j.request.Command.HasStdin() {
		beside.Go(func() { feed(running) })
	}
	j.place.monitor(running, &beside)

	if len(j.request.Secrets) > 0 {
		j.process.HeldBack = func(stream rpc.Stream) int64 { return j.masker(stream).Held() }
	}
	exit, err := j.process.Wait(j.takeOutput)
	if j.isLeft = errors.Is(err, sandbox.ErrLeft); !j.isLeft {
		j.endOutput()
	}
	ended()
	if err != nil {
		j.place.abandon()
	}
	beside.end()
	return exit, err
}

// enforceStop ends a job that has been stopped, by ever harder means. A runner that stops leaves it to the next, if it can.
func (j *job) enforceStop(running context.Context) {
	if errors.Is(context.Cause(j.ctx), errInterrupted) && j.process.Outlasts() {
		j.process.Leave()
		j.output.unwatch()
		return
	}
	defer time.AfterFunc(watcherGrace, j.output.unwatch).Stop()
	defer time.AfterFunc(watcherGrace+killGrace, j.place.abandon).Stop()
	if p, isLive := j.place.(*inSandbox); isLive {
		p.pauseAgain = j.live.Sandbox.Disturb(errors.Is(context.Cause(j.ctx), errTimedOut))
	}
	j.process.Kill()
	<-running.Done()
}

func (j *job) setExit(exit guestproto.Exit) {
	j.result.KilledProcesses = exit.KilledProcesses
	if exit.Signal != 0 {
		j.result.Signal = new(cmp.Or(unix.SignalName(unix.Signal(exit.Signal)), "SIG"+strconv.Itoa(exit.Signal)))
	} else {
		j.result.ExitCode = &exit.Code
	}
}

// finish stores the job's terminal result, hands it to those who wait, and then closes the sandbox.
func (j *job) finish() (recordErr error) {
	s := j.service
	j.place.release()
	recordErr = j.writeResult()
	j.retire()
	ranInDaemon := j.reached(running) && s.daemon.Load()
	if queued, _ := s.queue.Load(); queued == 0 && ranInDaemon && j.live == nil {
		time.Sleep(replyLead)
	}
	s.Janitor.Recorded(j.run)
	j.place.close()
	if ranInDaemon {
		s.shrink.Reset(shrinkDelay)
	}
	return recordErr
}
