package workspace

import (
	"cmp"
	"context"
	"math"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/files"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/git"
	"github.com/agent-runner/agent-runner/rpc"
)

// These bound a command of workspace.exec, workspace.git or workspace.clone. A caller that needs more submits a job.
const (
	maxCommandTime = 300 * time.Second
	commandStdout  = 100_000
	commandStderr  = 50_000
)

// vmRoomMB is what a microVM's drive has beyond its workspace's quota, for /tmp and for tidying a full workspace.
const vmRoomMB = 16

// A Command is a job in a workspace, for the job service to run.
type Command struct {
	Request *rpc.RunJobRequest
	// SSH, unless nil, is the key that the job may sign with.
	SSH *SSH
}

// ApplyDefaults gives a request the settings of the workspace that it names, if it names one.
func (s *Service) ApplyDefaults(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest) error {
	if r == nil || r.Workspace.ID == "" {
		return nil
	}
	if err := request.CheckName("workspace.id", string(r.Workspace.ID)); err != nil {
		return err
	}
	record, err := s.Manager.Record(caller.Name, r.Workspace.ID)
	if err != nil {
		return err
	}
	Apply(&record.Settings, r)
	r.Workspace.OwnPath = cmp.Or(r.Workspace.OwnPath, record.Source, record.OwnPath)
	if backend := r.Backend; request.NormalizeBackend(&backend) == nil && backend.Kind == rpc.Firecracker && r.Limits.DiskMB == nil {
		// In a microVM, the size of the drive is what holds the job to the quota.
		r.Limits.DiskMB = new(min(*record.Settings.QuotaMB+vmRoomMB, *sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), r).Ceilings().DiskMB))
	}
	return nil
}

// Screens reports whether there is such a workspace, and its policy asks for the screen.
func (s *Service) Screens(caller auth.Caller, id rpc.WorkspaceID) bool {
	record, err := s.Manager.Record(caller.Name, id)
	return err == nil && record.Settings.Policy != nil && *cmp.Or(record.Settings.Policy.Screen, new(false))
}

// command puts a request into a workspace, with a command's default limits beneath the workspace's.
func (s *Service) command(caller auth.Caller, id rpc.WorkspaceID, r *rpc.RunJobRequest, ssh *SSH) (*Command, error) {
	record, err := s.Manager.Record(caller.Name, id)
	if err != nil {
		return nil, err
	}
	l, own, ceilings := &r.Limits, cmp.Or(record.Settings.Limits, &rpc.Limits{}), s.Config().Ceilings()
	l.MaxStdoutBytes = cmp.Or(l.MaxStdoutBytes, own.MaxStdoutBytes, new(min(commandStdout, *ceilings.MaxStdoutBytes)))
	l.MaxStderrBytes = cmp.Or(l.MaxStderrBytes, own.MaxStderrBytes, new(min(commandStderr, *ceilings.MaxStderrBytes)))
	if own.TimeoutMS != nil && (l.TimeoutMS == nil || caller.Confined() && *l.TimeoutMS > *own.TimeoutMS) {
		l.TimeoutMS = new(min(*own.TimeoutMS, maxCommandTime.Milliseconds()))
	}
	r.Workspace.ID = id
	return &Command{r, ssh}, nil
}

// ExecCommand returns the job that runs a command string. A confined caller gets the workspace's settings, and no others.
func (s *Service) ExecCommand(_ context.Context, caller auth.Caller, p *rpc.WorkspaceExecParams) (*Command, error) {
	r := &rpc.RunJobRequest{Trace: p.Trace, Command: rpc.Command{Shell: p.Command, Cwd: p.Cwd}, Policy: p.Policy, Secrets: p.Secrets, Limits: p.Limits, Backend: p.Backend}
	switch {
	case caller.Confined() && (!reflect.ValueOf(p.Policy).IsZero() || p.Limits != rpc.Limits{} || p.Backend != rpc.Backend{} || len(p.Secrets) > 0):
		return nil, caller.OutOfBounds("a policy, limit, backend or secret of its own")
	case p.Command == "":
		return nil, fault.Invalid("command", `is required: a string such as "ls -l"`)
	case p.Timeout < 0:
		return nil, fault.Invalid("timeout", "must be a number of seconds above 0")
	case p.Timeout > 0 && p.Limits.TimeoutMS != nil:
		return nil, fault.Invalid("timeout", "give that or limits.timeout_ms, and not both")
	case p.Timeout > 0:
		r.Limits.TimeoutMS = new(int64(math.Ceil(min(p.Timeout*1000, request.MaxLimit))))
	}
	if asked := r.Limits.TimeoutMS; asked != nil && *asked > maxCommandTime.Milliseconds() {
		err := fault.New(rpc.CodeLimitExceeded, "for a longer command, run a job with workspace.id (`agent-runner exec --workspace`)", "the timeout is above workspace.exec's %v seconds", maxCommandTime.Seconds())
		return nil, fault.With(fault.With(err, "field", "timeout"), "ceiling", strconv.Itoa(int(maxCommandTime.Seconds())))
	}
	return s.command(caller, p.ID, r, nil)
}

// GitCommand returns the job for one of git's operations. Only an operation with a remote gets the workspace's key, or a token.
func (s *Service) GitCommand(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceGitParams) (*Command, error) {
	argv, err := git.Argv(p.Operation, p.Args)
	if err != nil {
		return nil, err
	}
	r := &rpc.RunJobRequest{Command: rpc.Command{Argv: argv, Cwd: p.Cwd}, Mounts: p.Mounts, Environment: p.Environment}
	if caller.Confined() && (p.Mounts != nil || !reflect.ValueOf(p.Environment).IsZero()) {
		return nil, caller.OutOfBounds("a mount or an environment of its own")
	}
	if !git.IsRemote(p.Operation) {
		return s.command(caller, p.ID, r, nil)
	}
	if p.Token != "" {
		server, err := git.Server("token_host", p.TokenHost)
		if err != nil {
			return nil, err
		}
		git.WithToken(r, p.Token, server)
	}
	ssh, err := using(ctx, s, caller, p.ID, func(w *Workspace) (*SSH, error) {
		if own := w.networkPolicy(); own.Network != rpc.NetworkDisabled {
			r.Policy.Network, r.Policy.AllowedHosts = cmp.Or(own.Network, rpc.NetworkAllowlist), slices.Concat(own.AllowedHosts, gitHosts(s.Config()))
		}
		return w.SSH()
	})
	if err != nil {
		return nil, err
	}
	return s.command(caller, p.ID, r, ssh)
}

// networkPolicy returns the workspace's policy, whose Network is empty if the owner has not chosen one.
func (w *Workspace) networkPolicy() rpc.Policy {
	own := *cmp.Or(w.Settings.Policy, &rpc.Policy{})
	if own.Network != "" {
		_ = request.NormalizeNetwork(&own.Network) // The value was checked when it was set.
	}
	return own
}

// gitHosts returns as much of the operator's git_hosts as lies within allowed_hosts.
func gitHosts(c *config.Config) (within []string) {
	ceiling := hosts.ParseList(c.Network.AllowedHosts)
	for _, p := range hosts.ParseList(c.Network.GitHosts) {
		for _, port := range []uint16{p.Port, 443, 22} {
			narrowed := hosts.Pattern{Host: p.Host, Port: cmp.Or(p.Port, port)}
			if !ceiling.Covers(narrowed) {
				continue
			}
			within = append(within, narrowed.String())
			if narrowed == p {
				break
			}
		}
	}
	return within
}

// CloneCommand returns the job that brings a repository into a workspace, or up to date if it is there.
func (s *Service) CloneCommand(ctx context.Context, caller auth.Caller, p *rpc.WorkspaceCloneParams) (*Command, error) {
	repository, err := git.ParseRepository(p.URL, p.Branch)
	if err != nil {
		return nil, err
	}
	c := s.Config()
	if !hosts.ParseList(c.Network.GitHosts).Allows(repository.Server) {
		return nil, fault.With(fault.New(rpc.CodeNetworkDenied, "the operator can add it there", "%q is not in the operator's [network] git_hosts", repository.Server),
			"host", repository.Server.String())
	}
	command, err := using(ctx, s, caller, p.ID, func(w *Workspace) (rpc.Command, error) { return w.cloneOrPull(repository) })
	if err != nil {
		return nil, err
	}
	r := &rpc.RunJobRequest{
		Command: command, Policy: rpc.Policy{AllowedHosts: []string{repository.Server.String()}},
		Limits: rpc.Limits{TimeoutMS: new(min(maxCommandTime.Milliseconds(), *c.Ceilings().TimeoutMS))},
	}
	git.WithToken(r, p.Token, repository.Server)
	return s.command(caller, p.ID, r, nil)
}

func (w *Workspace) cloneOrPull(repository *git.Repository) (rpc.Command, error) {
	if w.networkPolicy().Network == rpc.NetworkDisabled {
		return rpc.Command{}, fault.New(rpc.CodeNetworkDenied, "leave policy.network out of its settings", "the workspace %s has its network disabled", w.ID)
	}
	var texts [2]string
	for i, name := range []string{"config", "HEAD"} {
		file, err := files.Read(w.Top, rpc.ReadParams{Path: repository.Dir + "/.git/" + name})
		if rpc.CodeOf(err) == rpc.CodeNotFound { // If anything else is at that path, git refuses the clone.
			return repository.Clone(), nil
		}
		if err != nil {
			return rpc.Command{}, err
		}
		texts[i] = *cmp.Or(file.Content, new(""))
	}
	return repository.Pull(texts[0], texts[1])
}
