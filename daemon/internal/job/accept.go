package job

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/record"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// Validate normalises a request, takes its secrets' values out, and says what policy makes of it.
func Validate(c *config.Config, r *rpc.RunJobRequest) (*rpc.Validation, error) {
	return validate(c, r, origin{})
}

func validate(c *config.Config, r *rpc.RunJobRequest, o origin) (*rpc.Validation, error) {
	err := request.Normalize(r, c.Ceilings())
	if err == nil && o.live == nil && o.step == nil {
		err = request.ConfineCwd(r)
	}
	if err != nil {
		return nil, err
	}
	secret.Take(r)
	limits := request.Effective(r.Limits, c.Ceilings())
	if _, err := record.Room(r, *limits.MaxRunRecordBytes); err != nil {
		return nil, err
	}
	v := &rpc.Validation{Request: r}
	v.PolicyDecision, v.Error = policy.Decide(c, r)
	if v.Error != nil && (v.Error.Code == rpc.CodeInvalid || v.Error.Code == rpc.CodeTooLarge) {
		return nil, v.Error
	}
	return v, nil
}

// Judge is like the function Validate, with the defaults of the request's workspace and the ceilings of its profile. agent may be nil.
func (s *Service) Judge(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest, agent *Agent) (*rpc.Validation, error) {
	if err := s.Workspaces.ApplyDefaults(ctx, caller, r); err != nil {
		return nil, err
	}
	return Validate(sandbox.UnderProfile(ctx, s.Sandboxes, agent.under(s.Config()), r), r)
}

// Validate is like Judge, and checks the hourly budget and the image too.
func (s *Service) Validate(ctx context.Context, caller auth.Caller, p *rpc.RequestParams) (*rpc.Validation, error) {
	v, err := s.Judge(ctx, caller, p.Request, nil)
	if err != nil || precedesBudget(v.Error) {
		return v, err
	}
	if err = s.Budget.Check(caller.Payer()); err == nil && v.Error == nil && v.Request.Backend.Image != "" {
		if _, missing := s.Images.Find(ctx, caller.Name, v.Request.Backend, ""); rpc.CodeOf(missing) == rpc.CodeImageDenied {
			err = missing
		}
	}
	if rpc.CodeOf(err).IsPolicy() {
		v.Error = fault.From(err, rpc.CodeRateLimited, "")
		v.PolicyDecision, err = policy.Refuse(v.PolicyDecision, v.Error), nil
	}
	return v, err
}

// precedesBudget reports whether a denial is reported in preference to a spent budget. Only the autonomy level's is.
func precedesBudget(denial *rpc.Error) bool { return denial != nil && denial.Code == rpc.CodeReadOnly }

// accept puts a job into the store, with its snapshot. The caller must launch
// it. The error is store.ErrExists if the caller has sent this very job before.
func (s *Service) accept(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest, o origin) (*job, error) {
	if o.replay == nil && o.live == nil { // Those requests have their workspace's defaults already.
		if err := s.Workspaces.ApplyDefaults(ctx, caller, r); err != nil {
			return nil, err
		}
	}
	c := s.Config()
	bounds := sandbox.UnderProfile(ctx, s.Sandboxes, o.agent.under(c), r)
	var secrets secret.Set
	if r != nil {
		secrets = r.Secrets // Validate normalises these in place, and gives the request a copy without values.
	}
	v, err := validate(bounds, r, o)
	if err == nil {
		err = request.CheckValues(secrets)
	}
	if err != nil {
		return nil, err
	}
	if r.JobID == "" {
		r.JobID = rpc.NewJobID()
	}
	state := store.State{JobID: r.JobID, Status: rpc.StatusQueued, CreatedAt: store.Now(), Detached: o.detached, PolicyDecision: v.PolicyDecision, Via: caller.Via}
	if o.replay != nil {
		state.Image = o.replay.result.Image
	}
	state.BuildStep = o.step != nil
	if o.host != nil {
		state.ExecIn = o.host.run.ID
	}
	if o.live != nil {
		state.SandboxID = o.live.Sandbox.ID
	}
	j, err := s.claim(ctx, func() *job {
		return s.newJob(s.Store.Run(caller.Name, r.JobID), r, request.Effective(r.Limits, bounds.Ceilings()), state, o)
	})
	if err != nil {
		return nil, err
	}
	j.secrets, j.judgedBy = secrets, c
	if err := j.admit(ctx, caller, v.Error); err != nil {
		j.withdraw()
		return nil, err
	}
	j.enter(accepted)
	return j, nil
}

// claim returns a new job that has its id, after waiting for any other call that is taking that id too.
func (s *Service) claim(ctx context.Context, newJob func() *job) (*job, error) {
	for {
		j := newJob()
		other, err := j.register()
		if err != nil {
			return nil, err
		}
		if other != nil {
			if live, err := other.await(ctx, accepted); err != nil {
				return nil, err
			} else if live {
				return nil, j.sameAs(other.request, other.state.SandboxID)
			}
			continue
		}
		if err = j.run.Claim(); err == nil {
			return j, nil
		}
		j.retire()
		switch {
		case errors.Is(err, store.ErrExists):
			first, errRequest := j.run.Request()
			state, errState := j.run.State()
			if err := cmp.Or(errRequest, errState); err != nil {
				return nil, err
			}
			return nil, j.sameAs(first, state.SandboxID)
		case !errors.Is(err, store.ErrBusy) && !errors.Is(err, fs.ErrNotExist):
			return nil, err
		}
		if err := pause(ctx); err != nil { // Another process is accepting or deleting the run.
			return nil, err
		}
	}
}

// sameAs returns store.ErrExists if the job that has j's id had an equal request, for the same sandbox, and otherwise a conflict.
func (j *job) sameAs(first *rpc.RunJobRequest, in rpc.SandboxID) error {
	a, errA := codec.Hash(first)
	b, errB := codec.Hash(j.request)
	if err := errors.Join(errA, errB); err != nil {
		return err
	}
	if a == b && in == j.state.SandboxID {
		return store.ErrExists
	}
	return fault.With(fault.New(rpc.CodeConflict, "choose another job_id, or leave it out",
		"job_id: %s is taken by a different request", j.request.JobID), "field", "job_id")
}

// admit stores the job, with a result that is queued or already terminal. denial is policy's, or nil.
func (j *job) admit(ctx context.Context, caller auth.Caller, denial *rpc.Error) (err error) {
	s := j.service
	if j.result, err = record.Begin(j.request, &j.state); err != nil {
		return err
	}
	if denial != nil {
		j.fail(denied(denial))
	}
	if !precedesBudget(denial) {
		err = j.denyIfSpent(s.Budget.Check(caller.Payer()))
	}
	if err == nil && !j.result.Status.Terminal() {
		err = j.reserve(ctx, caller)
	}
	if err != nil {
		return err
	}
	if j.result.Status != rpc.StatusPolicyDenied { // No job runs that the audit log lacks.
		if err := s.Audit.Log.Append(j.auditEntry(rpc.OutcomeAllow)); err != nil {
			return fault.Store(err)
		}
	}
	j.phaseBegan = time.Now()
	// Only a job that is fit to run may be resumed by the next daemon.
	j.state.Detached = j.state.Detached && !j.result.Status.Terminal()
	if !s.daemon.Load() {
		j.openCancelFIFO()
	}
	return j.run.Accept(j.request, &j.state)
}

// reserve gives an allowed job what it needs in order to run, and last has it pay.
func (j *job) reserve(ctx context.Context, caller auth.Caller) error {
	if refusal := j.held.Take(j.weight()); refusal != nil {
		return refusal
	}
	if f := j.findImage(ctx); f != nil {
		j.fail(f)
		return nil
	}
	if err := j.place.reserve(ctx, caller); err != nil {
		return err
	}
	if ctx.Err() != nil || j.result.Status.Terminal() {
		return context.Cause(ctx)
	}
	j.charged = true
	return j.denyIfSpent(j.service.Budget.Spend(caller.Payer(), j.action()))
}

// weight returns about how many bytes of memory the job's request has.
func (j *job) weight() int {
	const perElement = 64
	r := j.request
	text, _ := codec.Marshal(r) // The request has been hashed, so it encodes.
	weight := len(text) + perElement*(len(r.Workspace.Files)+len(r.Command.Env)+len(r.Command.Argv))
	for _, s := range j.secrets {
		weight += len(s.Value)
	}
	return weight
}

// denyIfSpent denies the job if err is the budget's refusal, and returns any other error.
func (j *job) denyIfSpent(err error) error {
	if rpc.CodeOf(err) != rpc.CodeRateLimited {
		return err
	}
	denial := fault.From(err, rpc.CodeRateLimited, "")
	denial.Hint += "; a job_id that is sent again gets this denial again"
	j.fail(denied(denial))
	return nil
}

// withdraw retires a job without a result. One that is stored as submitted stays there for the next
// daemon. Any other is deleted, for its caller to send again, as its stream is tied to a connection.
func (j *job) withdraw() {
	j.place.release()
	if !j.state.Detached || !j.reached(accepted) {
		if err := j.run.Delete(); err != nil {
			j.logError("cannot withdraw a job", err)
		}
	}
	j.result = nil
	j.retire()
}
