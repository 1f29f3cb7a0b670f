package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/artifact"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/output"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/record"
	"github.com/agent-runner/agent-runner/daemon/internal/request"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// setupTimeout bounds the time from asking for a sandbox to the command's start.
const setupTimeout = 10 * time.Minute

// replyLead is the start that a reply and its reader get over the teardown, which
// the kernel would otherwise put on the same CPU.
const replyLead = time.Millisecond

// launch takes an accepted job the rest of the way.
func (e *Engine) launch(j *job) {
	if j.result.Status.Terminal() {
		if j.ticket != nil {
			j.ticket.Release()
		}
		e.finish(j)
		return
	}
	if j.host != nil {
		e.busy.Go(func() {
			e.executeFurther(j)
			e.finish(j)
		})
		return
	}
	granted := j.ticket.Ready()
	if !granted && j.files != nil && len(j.files.Entries) > 0 {
		j.files.Close() // a long queue must not hold every listing in memory
		j.files = nil
	}
	waiting := j.waiting
	if granted && !j.state.Detached { // its caller is there, and so is a slot
		waiting = j.ctx
	}
	e.busy.Go(func() {
		defer j.ticket.Release()
		switch err := j.ticket.Wait(waiting); {
		case errors.Is(err, errParked) && e.isDaemon():
			e.setAside(j)
		case err != nil:
			j.ticket.Release()
			j.stopped(err)
			e.finish(j)
		default:
			sandbox := e.execute(j)
			e.seal(j)
			e.retire(j)
			if queued, _ := e.queue.Load(); queued == 0 && e.isDaemon() {
				time.Sleep(replyLead)
			}
			e.janitor.Recorded(j.run)
			e.destroy(sandbox) // after the reply: nothing of the job runs any more
			e.shrinkSoon()
		}
	})
}

// setAside leaves a submitted job in the store, for the next daemon. Any other is
// withdrawn, for its caller to send again: its stream and its hang-up are tied to
// a connection.
func (e *Engine) setAside(j *job) {
	if j.files != nil {
		j.files.Close()
	}
	if !j.state.Detached {
		if err := j.run.Delete(); err != nil {
			e.Log.Error("cannot withdraw a job", "job_id", j.run.ID, "cause", err)
		}
	}
	j.result = nil
	e.retire(j)
}

func (e *Engine) destroy(sandbox *helper.Sandbox) {
	if sandbox == nil {
		return
	}
	if err := sandbox.Destroy(); err != nil {
		e.Log.Error("cannot destroy a sandbox", "cause", err)
	}
}

// execute runs the job, and leaves its result terminal. It returns the sandbox,
// if that is still to be destroyed.
func (e *Engine) execute(j *job) *helper.Sandbox {
	if c := e.Config(); c != j.judged { // a reload or a restart came while it waited
		c = UnderProfile(j.ctx, e.Sandboxes, c, j.request)
		decision, denial := policy.Decide(c, j.request)
		j.state.PolicyDecision, j.result.PolicyDecision, j.limits = decision, decision, request.Effective(j.request.Limits, c.Ceilings())
		if denial != nil {
			j.fail(rpc.StatusPolicyDenied, denial)
			return nil
		}
	}
	began := record.Now()
	j.result.StartedAt, j.result.Usage.QueuedMS = &began, max(began.Sub(j.state.CreatedAt).Milliseconds(), 0)
	if err := j.loadFiles(); err != nil {
		j.fail(rpc.StatusSetupFailed, fault.From(err, rpc.CodeSnapshotFailed, ""))
		return nil
	}
	sandbox, delta, err := e.createSandbox(j)
	if err != nil {
		j.setupFailed(rpc.StatusBackendUnavailable, e.unavailable(j.request.Backend.Kind, err))
		return nil
	}
	j.state.Status, j.state.StartedAt, j.state.Isolation = rpc.StatusRunning, &began, isolation(sandbox.Features)
	j.state.Image = rpc.Digest(sandbox.Features.Image)
	j.result.Image = j.state.Image
	// In the store before the command starts, so that no restart runs it twice.
	if err := j.run.Update(&j.state); err != nil {
		j.fail(rpc.StatusSetupFailed, storeFault(err))
		return sandbox
	}
	if !e.start(j, sandbox, delta) {
		e.destroy(sandbox) // before the reply, since the command may have begun
		return nil
	}
	if !e.supervise(j, sandbox) {
		j.result.ChangesTruncated = true
		e.destroy(sandbox) // before the reply, since the guest has not vouched for the job's end
		return nil
	}
	j.collect(sandbox)
	return sandbox
}

// loadFiles gets back the snapshot of a job that has waited.
func (j *job) loadFiles() (err error) {
	if j.files == nil {
		if j.files, err = snapshot.Load(string(j.run.Folder)); err == nil {
			j.result.Excluded = j.files.Excluded
		}
	}
	return err
}

// start fills the sandbox and starts the command, or fails the job.
func (e *Engine) start(j *job, sandbox *helper.Sandbox, delta *snapshot.Delta) (started bool) {
	ctx, cancel := context.WithTimeout(j.ctx, setupTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { sandbox.Guest.Close() })()
	var setup time.Duration
	session, err := guest.Open(sandbox.Guest)
	if err == nil {
		err = checkRequired(j.request.Policy.Require, sandbox.Features)
	}
	if err == nil {
		err = session.Fill(j.files, delta)
	}
	if err == nil {
		err = session.Start(j.command(sandbox.Features))
	}
	if err == nil {
		setup = time.Since(*j.result.StartedAt)
		// While the guest starts the command, whose output can wait in its pipes.
		e.logStart(j)
		if err := errors.Join(j.openCaptures(), j.makeArtifactFolder()); err != nil {
			j.fail(rpc.StatusSetupFailed, storeFault(err))
			return false
		}
		err = session.Started()
	}
	if err != nil {
		e.startFailed(j, sandbox, err)
		return false
	}
	j.result.Isolation, j.result.Usage.SetupMS, j.session = j.state.Isolation, setup.Milliseconds(), session
	j.features = sandbox.Features
	close(j.started)
	return true
}

func (e *Engine) logStart(j *job) {
	e.Log.Info("job started", "job_id", j.run.ID, "caller", j.run.Caller, "program", fault.Clip(request.Argv(&j.request.Command)[0]))
}

func (j *job) command(features helper.Features) *guestproto.Start {
	c := &j.request.Command
	var env []string
	for key, value := range c.Env {
		env = append(env, key+"="+value)
	}
	return &guestproto.Start{
		Argv: request.Argv(c), Env: env, Cwd: c.Cwd, SHA256: policy.RulesFor(j.request).SHA256,
		Stdin: c.Stdin != nil || c.Interactive, Globs: j.request.Policy.ArtifactGlobs,
		Terminal: guestproto.Size{Rows: c.Rows, Cols: c.Cols},
		Stdout:   j.keep(*j.limits.MaxStdoutBytes), Stderr: j.keep(*j.limits.MaxStderrBytes),
		Rlimits: rlimits(&j.limits, features), Timeout: milliseconds(*j.limits.TimeoutMS),
	}
}

func (e *Engine) startFailed(j *job, sandbox *helper.Sandbox, err error) {
	if _, lost := errors.AsType[guest.SnapshotError](err); lost {
		j.setupFailed(rpc.StatusSetupFailed, fault.From(err, rpc.CodeSnapshotFailed, ""))
		return
	}
	if e.commandRefused(j, err) {
		return
	}
	if rpc.CodeOf(err) == "" && sandbox.Features.MicroVM && j.ctx.Err() == nil {
		_, lost := sandbox.Usage() // the helper knows why a VM has gone
		err = cmp.Or(lost, err)
	}
	j.setupFailed(rpc.StatusBackendUnavailable, e.unavailable(j.request.Backend.Kind, err))
}

// commandRefused fails the job if the trouble is with its files or its command, and not with the sandbox.
func (e *Engine) commandRefused(j *job, err error) bool {
	failure, _ := errors.AsType[*guestproto.Failure](err)
	if failure == nil {
		return false
	}
	program := request.Argv(&j.request.Command)[0]
	switch failure.Cause {
	case guestproto.CauseFiles:
		if e.layers != nil {
			e.layers.Forget(j.run.Caller)
		}
		j.setupFailed(rpc.StatusSetupFailed, fault.New(rpc.CodeSnapshotFailed, "if it has no space, raise limits.disk_mb", "cannot fill the workspace: %v", err))
	case guestproto.CauseNotFound:
		j.fail(rpc.StatusSetupFailed, fault.With(fault.From(err, rpc.CodeCommandNotFound, e.missingProgramHint(j.request.Backend.Kind, program, failure.Hint)), "argv0", program))
	case guestproto.CauseCwd:
		j.fail(rpc.StatusSetupFailed, fault.From(err, rpc.CodeCwdNotFound, "it must be a folder that the snapshot took: see excluded"))
	case guestproto.CauseSpawn:
		j.fail(rpc.StatusSetupFailed, fault.With(fault.From(err, rpc.CodeSpawnFailed, failure.Hint), "argv0", program))
	case guestproto.CauseDigest:
		denial := fault.With(fault.From(err, rpc.CodeCommandDenied, "if the program was updated, change its sha256 in policy.executables"), "argv0", program)
		j.result.PolicyDecision = policy.Refuse(j.result.PolicyDecision, denial)
		j.fail(rpc.StatusPolicyDenied, denial)
	default:
		return false
	}
	return true
}

// finish seals and records a terminal result, and retires the job.
func (e *Engine) finish(j *job) {
	e.seal(j)
	e.retire(j)
	e.janitor.Recorded(j.run)
}

func (e *Engine) seal(j *job) {
	if err := j.record(); err != nil {
		e.Log.Error("cannot record a job", "job_id", j.run.ID, "cause", err)
		j.result.Error = storeFault(fmt.Errorf("the job's record is incomplete: %w", err))
	}
	var code rpc.Code
	if j.result.Error != nil {
		code = j.result.Error.Code
	}
	e.Log.Info("job ended", "job_id", j.run.ID, "caller", j.run.Caller, "status", j.result.Status, "error", code, "duration_ms", j.result.DurationMS)
}

func (j *job) record() error {
	if j.files != nil {
		defer j.files.Close()
	}
	stored := func(stream rpc.Stream, capBytes int64) (output.Stored, error) {
		if capture := j.capture(stream); capture != nil {
			return capture.Finish()
		}
		found, err := output.Found(j.run.OutputPath(stream))
		found.TailLost = found.Total > 0 && found.Total >= capBytes // its runner died, with the count and the tail
		return found, err
	}
	stdout, errOut := stored(rpc.Stdout, *j.limits.MaxStdoutBytes)
	stderr, errErr := stored(rpc.Stderr, *j.limits.MaxStderrBytes)
	var original *rpc.RunJobResult
	if j.replay != nil {
		original = j.replay.result
	}
	j.state.InputLost = j.input.closeRecord()
	errSeal := record.Seal(j.result, original, stdout, stderr, *j.limits.MaxRunRecordBytes)
	var errDir error
	if !isClosed(j.started) {
		errDir = j.makeArtifactFolder()
	}
	return errors.Join(errOut, errErr, errSeal, errDir, j.run.Finish(&j.state, j.result))
}

// makeArtifactFolder is for every run, with artifacts or without.
func (j *job) makeArtifactFolder() error {
	if err := os.Mkdir(j.run.Path(artifact.Folder), 0o700); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func storeFault(err error) *rpc.Error {
	return fault.From(err, rpc.CodeInternal, "check that the store's disk has room, and can be written")
}
