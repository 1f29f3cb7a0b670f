package job

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A command in a sandbox that the helper keeps outlasts its daemon. The guest agent holds its exit, and whatever
// output the store does not have yet, until a daemon has stored the result.

// processID is the same for a job in every daemon.
func (j *job) processID() guestproto.ProcessID {
	sum := sha256.Sum256([]byte(j.action()))
	return guestproto.ProcessID(binary.LittleEndian.Uint64(sum[:]) | 1)
}

// goesOn is what a caller hears of a command that has been left to the next daemon.
func goesOn(id rpc.JobID) error {
	err := fault.New(rpc.CodeBackendUnavailable, "connect again, and follow it with job.attach or `agent-runner logs --follow`", "the runner is restarting, and job %s goes on meanwhile", id)
	return fault.With(fault.With(err, "job_id", string(id)), "attach", "true")
}

// cutOff returns the error for a caller who waits for a job that this process, which is stopping, does not have.
func (s *Service) cutOff(soFar *rpc.RunJobResult) error {
	if soFar.Status == rpc.StatusRunning && soFar.SandboxID != "" {
		return goesOn(soFar.JobID)
	}
	return s.jobs.stopping()
}

// conclude is finish, unless the job has been left to the next daemon. Its run then stays as it is.
func (j *job) conclude() {
	if !j.isLeft {
		_ = j.finish() // The result says if it could not be stored.
		return
	}
	j.place.release()
	j.input.closeRecord()
	for _, stream := range streams {
		j.output.capture(stream).Leave()
	}
	j.result = nil
	j.retire()
}

// launchRejoined takes a command that an earlier daemon has started the rest of the way, in the background.
func (j *job) launchRejoined(allExpected <-chan struct{}) {
	s := j.service
	_ = j.held.Take(j.weight()) // The job has been accepted, whatever the bound is now.
	s.Live.Expect(j.run.Caller, j.state.SandboxID, j.processID())
	s.jobs.busy.Go(func() {
		<-allExpected
		j.abort(j.rejoin())
		j.conclude()
	})
}

// rejoin is execute for such a command.
func (j *job) rejoin() *failure {
	place, _ := j.place.(*inSandbox)
	b, use, err := j.service.Live.Rejoin(context.Background(), j.caller, j.state.SandboxID)
	if err != nil {
		return cmp.Or(stoppedWithSandbox(err), j.stopped(errInterrupted))
	}
	j.live.Sandbox, j.sandbox, j.secrets, place.use, place.traffic = b, use.Sandbox, b.Secrets(), use, use.TallyNetwork()
	errOutput := j.output.resume(j.run, &j.limits, len(j.request.Secrets) > 0)
	j.process = j.sandbox.Rejoined(j.processID(), guestproto.Offsets{j.output.resumed[0].Start, j.output.resumed[1].Start}, j.request.Command.HasStdin())
	if err := cmp.Or(errOutput, j.run.MakeArtifactsDir()); err != nil {
		return interrupted(fault.Store(err))
	}
	if j.process == nil { // The sandbox has been started again.
		return j.stopped(errInterrupted)
	}
	j.enter(running)
	timeout := j.timeout()
	if timeout > 0 { // The guest has a timer too, which knows better when the command began.
		timeout = max(timeout-time.Since(*j.state.StartedAt), 0) + killGrace
	}
	exit, err := j.wait(timeout, j.feedAgain)
	if ended := time.UnixMilli(exit.EndedMS).UTC(); !ended.Before(*j.state.StartedAt) && ended.Before(time.Now()) { // There may have been no daemon then.
		j.result.EndedAt = &ended
	}
	place.collect(exit, err)
	return nil
}

// resume is open, for the captures that an earlier daemon has left.
func (o *outputs) resume(run *store.Run, limits *rpc.Limits, masked bool) error {
	defer o.wake()
	o.mu.Lock()
	defer o.mu.Unlock()
	o.captures = map[rpc.Stream]*output.Capture{}
	for i, limit := range [...]int64{*limits.MaxStdoutBytes, *limits.MaxStderrBytes} {
		capture, mark, err := output.Resume(run.OutputPath(streams[i]), run.ProgressPath(streams[i]), limit, masked)
		if err != nil {
			return err
		}
		o.captures[streams[i]], o.resumed[i] = capture, mark
	}
	return nil
}

func removeProgress(run *store.Run) {
	for _, stream := range streams {
		output.RemoveProgress(run.ProgressPath(stream))
	}
}

// feedAgain is feedGivenInput for a command that may have had any part of that.
func (j *job) feedAgain(running context.Context) {
	interactive := j.request.Command.Interactive
	_ = j.process.InputAt(running, new(int64), j.givenInput(), !interactive, func([]byte) {}) // The command may have ended, or closed its stdin.
	if interactive {
		j.input.turn <- struct{}{}
	}
}

// wakeSandbox resumes the paused sandbox of a command that a caller is about to wait for.
func (j *job) wakeSandbox(ctx context.Context) error {
	if j.live == nil {
		return nil
	}
	if live, err := j.await(ctx, running); !live {
		return err
	}
	err := j.live.Sandbox.Wake(ctx)
	if j.sandbox.Cause() == nil {
		return err
	}
	return nil // The job's result says what has become of the sandbox.
}
