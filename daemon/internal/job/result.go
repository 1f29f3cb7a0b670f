package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/job/record"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxDeniedHosts is how many denied hosts a job's audit entry names. Its result has more.
const maxDeniedHosts = 10

// writeResult completes the job's terminal result, stores it, and logs it. It returns an error if the store lacks the result.
func (j *job) writeResult() (missing error) {
	s := j.service
	defer s.Metrics.Took(metrics.Record, time.Now())
	if err := j.store(); err != nil {
		j.logError("cannot record a job", err)
		missing = j.storeFailed(fmt.Errorf("the job's record is incomplete: %w", err))
	}
	r, entry := j.result, j.auditEntry(rpc.OutcomeEnded)
	entry.Status, entry.ExitCode = r.Status, r.ExitCode
	if r.Status == rpc.StatusPolicyDenied {
		entry.Outcome = rpc.OutcomeDeny
	}
	if r.Error != nil {
		entry.Code, entry.Message = r.Error.Code, j.secrets.Mask(r.Error.Message)
	}
	for _, c := range r.Network.Denied[:min(len(r.Network.Denied), maxDeniedHosts)] {
		entry.DeniedHosts = append(entry.DeniedHosts, net.JoinHostPort(c.Host, strconv.Itoa(c.Port)))
	}
	s.Log.Info("job ended", "job_id", j.run.ID, "caller", j.run.Caller, "status", r.Status, "error", entry.Code, "duration_ms", r.DurationMS)
	s.Metrics.Ended(r.Status, r.Backend)
	s.Audit.Record(entry)
	return missing
}

func (j *job) auditEntry(outcome rpc.Outcome) rpc.AuditEntry {
	entry := j.caller.Entry("job", outcome)
	entry.JobID, entry.Workspace, entry.Subject, entry.Trace = j.run.ID, j.request.Workspace.ID, j.request.Workspace.Path, j.request.Trace
	entry.Sandbox = j.state.SandboxID
	entry.Command, entry.PolicyVersion = j.secrets.MaskEach(request.Argv(&j.request.Command)), j.result.PolicyDecision.PolicyVersion
	return entry
}

func (j *job) store() error {
	finish := func(stream rpc.Stream, capBytes int64) (output.Stored, error) {
		if capture := j.output.capture(stream); capture != nil {
			return capture.Finish()
		}
		found, err := output.Found(j.run.OutputPath(stream))
		found.TailLost = found.Total > 0 && found.Total >= capBytes // The runner died, and the count and the tail with it.
		return found, err
	}
	stdout, errOut := finish(rpc.Stdout, *j.limits.MaxStdoutBytes)
	stderr, errErr := finish(rpc.Stderr, *j.limits.MaxStderrBytes)
	var original *rpc.RunJobResult
	if j.replay != nil {
		original = j.replay.result
	}
	j.state.InputLost = j.input.closeRecord()
	errComplete := record.Complete(j.result, original, stdout, stderr, *j.limits.MaxRunRecordBytes)
	var errDir error
	if !j.reached(running) { // Every run has the directory, with artifacts or without.
		errDir = j.run.MakeArtifactsDir()
	}
	errFinish := j.run.Finish(&j.state, j.result)
	if j.state.Outlasting != nil && errFinish == nil {
		removeProgress(j.run)
	}
	return errors.Join(errOut, errErr, errComplete, errDir, errFinish)
}

// storeFailed keeps what callers hear now in step with what they will find in the store. A run without
// a result is later found interrupted or, while the store has it as submitted and queued, is run.
func (j *job) storeFailed(err error) (missing error) {
	j.result.Error = fault.Store(err)
	if _, err := os.Lstat(j.run.ResultPath()); err == nil {
		return nil
	}
	j.result.Status = rpc.StatusInterrupted
	_ = record.Rehash(j.result) // Hashing has worked on the same fields before.
	if err := j.run.Withhold(); err != nil {
		j.stillQueued = fmt.Errorf("job %s stays queued, as the store cannot be written: %w", j.run.ID, err)
	}
	return cmp.Or(j.stillQueued, err)
}

const interruptedHint = "replay the job, or send it again"

// A failure is the terminal status of a job whose command did not run to its own end, with the reason.
type failure struct {
	status rpc.Status
	err    *rpc.Error
}

func denied(err *rpc.Error) *failure      { return &failure{rpc.StatusPolicyDenied, err} }
func setupFailed(err *rpc.Error) *failure { return &failure{rpc.StatusSetupFailed, err} }
func interrupted(err *rpc.Error) *failure { return &failure{rpc.StatusInterrupted, err} }

func (j *job) unavailable(err error) *failure {
	return &failure{rpc.StatusBackendUnavailable, j.service.Sandboxes.Unavailable(j.request.Backend.Kind, err)}
}

// stopped returns the failure of a job that was stopped with a cause.
func (j *job) stopped(cause error) *failure {
	switch {
	case errors.Is(cause, errCancelled):
		return &failure{rpc.StatusCancelled, fault.New(rpc.CodeCancelled, "", "%v", cause)}
	case errors.Is(cause, errTimedOut):
		hint := "raise limits.timeout_ms if the command needs longer"
		if j.state.SandboxID != "" {
			hint = "raise timeout_ms if the command needs longer, or run it in the background"
		}
		return &failure{rpc.StatusTimedOut, fault.New(rpc.CodeTimedOut, hint, "the command was killed after %d ms", *j.limits.TimeoutMS)}
	case j.state.SandboxID != "":
		return interrupted(fault.From(cause, rpc.CodeInterrupted, restartHint))
	}
	return interrupted(fault.From(cause, rpc.CodeInterrupted, interruptedHint))
}

// fail gives the job its terminal status.
func (j *job) fail(f *failure) {
	if f.status == rpc.StatusPolicyDenied {
		j.result.PolicyDecision = policy.Refuse(j.result.PolicyDecision, f.err)
		j.state.PolicyDecision = j.result.PolicyDecision
	}
	j.result.Status, j.result.Error = f.status, f.err
}

// abort is like fail, for a step that a stop interrupts. The stop's cause then takes the failure's place. f may be nil.
func (j *job) abort(f *failure) {
	switch {
	case f == nil:
	case j.ctx.Err() != nil && f.status != rpc.StatusPolicyDenied:
		j.fail(j.stopped(context.Cause(j.ctx)))
	default:
		j.fail(f)
	}
}

// refusal returns the failure of a start if the guest has refused the job's files or its command. Otherwise it returns nil.
func (j *job) refusal(err error) *failure {
	refused, ok := errors.AsType[*guestproto.Failure](err)
	if !ok {
		return nil
	}
	program := request.Argv(&j.request.Command)[0]
	about := func(code rpc.Code, hint string) *rpc.Error {
		return fault.With(fault.From(err, code, hint), "argv0", program)
	}
	switch refused.Cause {
	case guestproto.CauseFiles:
		j.service.Sandboxes.ForgetLayers(j.run.Caller)
		return setupFailed(fault.New(rpc.CodeSnapshotFailed, "if it has no space, raise limits.disk_mb", "cannot fill the workspace: %v", err))
	case guestproto.CauseNotFound:
		return setupFailed(about(rpc.CodeCommandNotFound, j.service.Sandboxes.MissingProgramHint(j.request.Backend.Kind, program, refused.Hint)))
	case guestproto.CauseCwd:
		hint := "give a directory that is there, from the workspace's top"
		switch j.place.(type) {
		case *onSnapshot:
			hint = "it must be a directory that the snapshot took: see excluded"
		case *inSandbox:
			hint = "give a directory that is there: an absolute path, or one from the sandbox's cwd"
		}
		return setupFailed(fault.From(err, rpc.CodeCwdNotFound, hint))
	case guestproto.CauseUser:
		return setupFailed(fault.From(err, rpc.CodeUserNotFound, sandbox.UserHint))
	case guestproto.CauseSpawn:
		return setupFailed(about(rpc.CodeSpawnFailed, refused.Hint))
	case guestproto.CauseExec:
		return setupFailed(fault.With(about(rpc.CodeSpawnFailed, refused.Hint), "step", "exec"))
	case guestproto.CauseAccess:
		return setupFailed(fault.With(fault.With(about(rpc.CodeSpawnFailed, refused.Hint), "step", "exec"), "errno", "EACCES"))
	case guestproto.CauseNetwork:
		return j.unavailable(fault.New(rpc.CodeBackendUnavailable, `set policy.network to "disabled", or use the backend firecracker`, "cannot give the job a network: %v", err))
	case guestproto.CauseDigest:
		return denied(about(rpc.CodeCommandDenied, "if the program was updated, change its sha256 in policy.executables"))
	default:
		return nil
	}
}
