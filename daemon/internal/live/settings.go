package live

import (
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	defaultIdleMS = 3_600_000

	maxMetadataKeys, maxMetadataKeyBytes, maxMetadataBytes = 64, 256, 16 << 10
)

// wholeLimits returns the limits that hold for a sandbox as a whole, and not for each command.
func wholeLimits(l *rpc.Limits) [4]**int64 {
	return [...]**int64{&l.MemoryMB, &l.CPUCount, &l.MaxProcesses, &l.DiskMB}
}

// commandCwd returns the directory that a command names, in a sandbox whose own is base.
func commandCwd(base, named string) string {
	joined := path.Join(base, named)
	switch {
	case path.IsAbs(named), layout.IsFromHome(named):
		return named
	case layout.IsFromHome(base): // Cleaning would turn "~/.." into the workspace, and hide it from the request's check.
		return strings.TrimSuffix(base+"/"+named, "/")
	case layout.IsFromHome(joined), named != "" && strings.HasPrefix(joined+"/", "../"): // A relative cwd cannot say these.
		return path.Join(layout.WorkspacePath, joined)
	}
	return joined
}

// requestFor returns the request for a command under a sandbox's settings, and beneath those its workspace's.
// The request shares no memory with the settings.
func (s *Service) requestFor(ctx context.Context, caller auth.Caller, settings *rpc.SandboxSettings, command rpc.Command) (*rpc.RunJobRequest, error) {
	encoded, err := codec.Marshal(&rpc.RunJobRequest{
		Workspace: rpc.Workspace{ID: settings.Workspace.ID, OwnPath: request.OwnPath(&settings.Workspace)}, Command: rpc.Command{Env: settings.Env},
		Policy: settings.Policy, Secrets: settings.Secrets, Limits: settings.Limits, Backend: settings.Backend,
	})
	if err != nil {
		return nil, err
	}
	r, err := codec.Unmarshal[rpc.RunJobRequest](encoded)
	if err != nil {
		return nil, err
	}
	if env := r.Command.Env; env != nil {
		maps.Copy(env, command.Env)
		command.Env = env
	}
	command.Cwd = commandCwd(settings.Cwd, command.Cwd)
	command.User = cmp.Or(command.User, settings.User)
	r.Command = command
	if r.Policy.Screen == nil && !s.Workspaces.Screens(caller, r.Workspace.ID) {
		r.Policy.Screen = new(false)
	}
	if err := s.Workspaces.ApplyDefaults(ctx, caller, r); err != nil {
		return nil, err
	}
	if settings.Backend.Kind != "" {
		r.Backend = settings.Backend
	}
	r.Policy.AllowShell = true
	r.Policy.ArtifactGlobs, r.Policy.ArtifactDenyGlobs = nil, nil
	return r, nil
}

// trial is the command with which settings are checked and a sandbox is started.
func trial() rpc.Command { return rpc.Command{Argv: []string{"true"}} }

// check refuses settings that no command could run under. It returns the normalised request of one, and the configuration under its profile.
func (s *Service) check(ctx context.Context, caller auth.Caller, settings *rpc.SandboxSettings) (*rpc.RunJobRequest, *config.Config, error) {
	if err := checkOwn(settings); err != nil {
		return nil, nil, err
	}
	r, err := s.requestFor(ctx, caller, settings, trial())
	if err != nil {
		return nil, nil, err
	}
	r.Mounts, r.Environment = slices.Clone(settings.Mounts), settings.Environment
	c := sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), r)
	if err := request.Normalize(r, c.Ceilings()); err != nil {
		return nil, nil, withoutCommand(err)
	}
	if err := policy.CheckDefaults(c, r); err != nil {
		return nil, nil, err
	}
	return r, c, nil
}

// withoutCommand makes an error about a request's command.env, command.cwd or command.user name the sandbox's own.
func withoutCommand(err error) error {
	problem := fault.From(err, rpc.CodeInvalid, "")
	if field, isOwn := strings.CutPrefix(problem.Details["field"], "command."); isOwn {
		problem.Message, problem.Details["field"] = strings.TrimPrefix(problem.Message, "command."), field
	}
	return problem
}

// checkOwn checks the settings that are no part of a request.
func checkOwn(settings *rpc.SandboxSettings) error {
	for field, ms := range map[string]*int64{"idle_ms": settings.IdleMS, "lifetime_ms": settings.LifetimeMS} {
		if ms != nil && (*ms < 0 || *ms > request.MaxLimit) {
			return fault.Invalid(field, "must be from 0 to %d, not %d", int64(request.MaxLimit), *ms)
		}
	}
	if settings.OnExpiry != "" {
		if err := request.Enum("on_expiry", &settings.OnExpiry, rpc.ExpiryDelete, rpc.ExpiryPause, rpc.ExpiryStop); err != nil {
			return err
		}
	}
	if len(settings.Policy.ArtifactGlobs) > 0 {
		return fault.Invalid("policy.artifact_globs", "is for a one-shot job: a sandbox's files stay, and sandbox.read returns them")
	}
	if len(settings.Metadata) > maxMetadataKeys {
		return fault.TooLarge("metadata", maxMetadataKeys, "keys")
	}
	size := 0
	for key, value := range settings.Metadata {
		if key == "" || len(key) > maxMetadataKeyBytes {
			return fault.Invalid("metadata", "a key must have from 1 to %d bytes", maxMetadataKeyBytes)
		}
		size += len(key) + len(value)
	}
	if size > maxMetadataBytes {
		return fault.TooLarge("metadata", maxMetadataBytes, "bytes")
	}
	return nil
}

// takeSecrets moves the values out of a request that check has returned, and leaves the settings only their names and hosts.
func (r *record) takeSecrets(checked *rpc.RunJobRequest) (secret.Set, error) {
	values := secret.Take(checked)
	r.Settings.Secrets = checked.Secrets
	if err := request.CheckValues(values); err != nil {
		return nil, err
	}
	return values, r.noteSecrets(values)
}

// Secrets returns the sandbox's secrets, as far as this process has their values.
func (b *Sandbox) Secrets() secret.Set {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.secrets
}

// needSecrets fails if the values of the secrets have been lost.
func (b *Sandbox) needSecrets() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.secrets) >= len(b.record.Settings.Secrets) {
		return nil
	}
	return fault.With(fault.New(rpc.CodeConflict, `give sandbox.update the secrets again (--secret), or "secrets": [] (--no-secrets) to do without them`,
		"the runner has restarted, and the values of the secrets of the sandbox %s are never stored", b.ID), "field", "secrets")
}

// request is requestFor under the sandbox's present settings, with its secrets' values. Its limits
// and its hosts give way to ceilings that have been lowered since, so that such a change locks nobody out of their files.
func (b *Sandbox) request(ctx context.Context, command rpc.Command) (*rpc.RunJobRequest, *config.Config, error) {
	s := b.service
	if err := b.needSecrets(); err != nil {
		return nil, nil, err
	}
	b.mu.Lock()
	settings, values := b.record.Settings, b.secrets
	b.mu.Unlock()
	settings.Secrets = slices.Clone(values)
	r, err := s.requestFor(ctx, auth.Caller{Name: b.owner}, &settings, command)
	if err != nil {
		return nil, nil, err
	}
	c := sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), r)
	b.narrow(c, &r.Policy)
	for _, limit := range request.Limits {
		if value := limit.Of(&r.Limits); value != nil {
			*limit.Field(&r.Limits) = new(min(*value, *limit.Of(c.Ceilings())))
		}
	}
	return r, c, nil
}

// A Command is a job in a live sandbox, for the job service to run.
type Command struct {
	Sandbox *Sandbox
	Request *rpc.RunJobRequest
	// Untimed says that the command has no timeout, whatever the request's default is.
	Untimed bool
	// Background says that the command outlives its call.
	Background bool
	// Awaited says that the call waits for the command, and expects it to end.
	Awaited bool
}

// Workspace returns the workspace that the sandbox names, or that its own was cloned from, or "".
func (b *Sandbox) Workspace() rpc.WorkspaceID {
	b.mu.Lock()
	defer b.mu.Unlock()
	return cmp.Or(b.record.Settings.Workspace.ID, b.record.ClonedFrom)
}

// Command returns the job for sandbox.exec.
func (s *Service) Command(ctx context.Context, caller auth.Caller, p *rpc.SandboxExecParams) (*Command, error) {
	if p.TimeoutMS != nil && *p.TimeoutMS < 0 {
		return nil, fault.Invalid("timeout_ms", "must be at least 1, or 0 for none, not %d", *p.TimeoutMS)
	}
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	if p.Entrypoint {
		if p.Command, err = b.withEntrypoint(p.Command); err != nil {
			return nil, err
		}
	}
	r, c, err := b.request(ctx, p.Command)
	if err != nil {
		return nil, err
	}
	r.JobID, r.Trace = p.JobID, p.Trace
	l := &r.Limits
	l.MaxStdoutBytes, l.MaxStderrBytes = cmp.Or(p.Limits.MaxStdoutBytes, l.MaxStdoutBytes), cmp.Or(p.Limits.MaxStderrBytes, l.MaxStderrBytes)
	l.TimeoutMS = cmp.Or(p.TimeoutMS, l.TimeoutMS)
	hasTimeout := p.TimeoutMS != nil && *p.TimeoutMS > 0
	command := &Command{Sandbox: b, Request: r, Background: p.Background, Awaited: !p.Background || p.Stream && hasTimeout}
	if !hasTimeout && (p.TimeoutMS != nil || p.Background || p.Command.TTY) {
		// A ceiling that the operator has chosen holds for these too.
		l.TimeoutMS = new(*c.Ceilings().TimeoutMS)
		command.Untimed = *l.TimeoutMS == *request.DefaultCeilings().TimeoutMS
	}
	return command, nil
}
