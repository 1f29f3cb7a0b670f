package api

import (
	"context"
	"strconv"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) jobMethods() []Method {
	jobs := s.Jobs
	run := func(ctx context.Context, caller auth.Caller, p *rpc.RunParams, events rpc.Events) (*rpc.RunJobResult, error) {
		return jobs.Run(ctx, caller, p.Request, eventsIf(p.Stream, events))
	}
	exec := func(ctx context.Context, caller auth.Caller, p *rpc.ExecParams, events rpc.Events) (*rpc.RunJobResult, error) {
		return jobs.Exec(ctx, caller, p, eventsIf(p.Stream, events))
	}
	aJob := func(p *rpc.JobParams) target { return target{job: p.JobID} }
	aRequest := func(p *rpc.RequestParams) target { return requestTarget(p.Request) }
	return []Method{
		{"job.run", "Run a job and return its terminal result. Hanging up cancels it.",
			owners, logRefusals, streams(run, func(p *rpc.RunParams) target { return requestTarget(p.Request) })},
		{"job.submit", "Queue a job that outlives the connection. Returns once its snapshot is taken.",
			owners, logRefusals, returns(jobs.Submit, aRequest)},
		{"job.validate", "Normalise a request and apply policy to it. Nothing runs.",
			owners, logRefusals, returns(jobs.Validate, aRequest)},
		{"job.exec", "Run another command in a running job's sandbox, and return its result. Hanging up cancels it.",
			owners, logRefusals, streams(exec, func(p *rpc.ExecParams) target { return target{job: p.JobID, command: request.Argv(&p.Command)} })},
		{"job.replay", "Run a job again on its recorded input, and compare the results.",
			owners, logRefusals, returns(jobs.Replay, nil)},
		{"job.get", "Return a job's result so far.",
			anyone, logRefusals, returns(jobs.Get, aJob)},
		{"job.wait", "Return a job's terminal result.",
			anyone, logRefusals, returns(jobs.Wait, aJob)},
		{"job.attach", "Send a job's output as job.output notifications, then return its result.",
			anyone, logRefusals, streams(jobs.Attach, nil)},
		{"job.input", "Write to the stdin of a job with command.interactive.",
			owners, logRefusals, does(jobs.Input, nil).inOrder()},
		{"job.signal", "Send a signal to the process group of a job's command.",
			owners, logCalls, does(jobs.Signal, func(p *rpc.SignalParams) target { return target{job: p.JobID, subject: p.Signal} })},
		{"job.resize", "Change the size of the terminal of a job with command.tty.",
			owners, logRefusals, does(jobs.Resize, nil)},
		{"job.publish", "Make a port of a job's sandbox appear on the host's loopback until the job ends, for its owner's uid alone.",
			owners, logCalls, returns(jobs.Publish, func(p *rpc.JobPortParams) target { return target{job: p.JobID, subject: strconv.Itoa(p.Port)} })},
		{"job.cancel", "End a job and return its terminal result.",
			anyone, logCalls, returns(jobs.Cancel, func(p *rpc.CancelParams) target { return target{job: p.JobID, subject: p.Caller} })},
		{"job.list", "List jobs, newest first.",
			owners, logOversight, returns(jobs.List, listTarget)},
		{"job.delete", "Remove the record of a job that has ended.",
			owners, logCalls, does(jobs.Delete, aJob)},
		{"job.artifacts", "List a job's artifacts.",
			anyone, logRefusals, returns(jobs.Artifacts, aJob)},
		{"job.read_artifact", "Read a part of an artifact.",
			anyone, logRefusals, returns(jobs.ReadArtifact, nil)},
		{"job.changes", "Return a job's changes with the hashes before and after.",
			anyone, logRefusals, returns(jobs.Changes, aJob)},
		{"job.diff", "Return a job's changes as a patch for git apply.",
			anyone, logRefusals, returns(jobs.Diff, aJob)},
		{"job.read_change", "Read a part of a changed file's old or new content.",
			owners, logRefusals, returns(jobs.ReadChange, nil)},
	}
}

func requestTarget(r *rpc.RunJobRequest) target {
	if r == nil {
		return target{}
	}
	return target{workspace: r.Workspace.ID, subject: r.Workspace.Path, command: secret.Set(r.Secrets).MaskEach(request.Argv(&r.Command)), trace: r.Trace}
}

func listTarget(p *rpc.ListParams) target {
	if p.All {
		return target{subject: "all"}
	}
	return target{subject: p.Caller}
}
