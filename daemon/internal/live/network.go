package live

import (
	"context"
	"errors"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// narrow normalises a policy's network, and takes out the hosts that the operator no longer allows.
// A sandbox that has asked under other rules can thus still run commands.
func (b *Sandbox) narrow(c *config.Config, p *rpc.Policy) {
	if p.Network == "" && len(p.AllowedHosts) > 0 {
		p.Network = rpc.NetworkAllowlist
	}
	_ = request.NormalizeNetwork(&p.Network) // It was checked when it was set.
	permitted := policy.PermittedHosts(c, p)
	if auth.IsE2B(b.owner) {
		offered := hosts.ParseList(c.E2B.AllowedHosts)
		permitted = slices.DeleteFunc(permitted, func(asked hosts.Pattern) bool { return !offered.Covers(asked) })
	}
	if len(permitted) == len(policy.AllowedHosts(p)) {
		return
	}
	p.Network, p.AllowedHosts = rpc.NetworkAllowlist, nil
	for _, pattern := range permitted {
		p.AllowedHosts = append(p.AllowedHosts, pattern.String())
	}
}

// accessUnder returns what a narrowed policy lets a sandbox reach.
func accessUnder(c *config.Config, p *rpc.Policy) egress.Access {
	return egress.Access{Allowed: policy.AllowedHosts(p), Ceiling: policy.HostCeiling(c, p)}
}

// setAccess holds a machine to what the sandbox's settings, its workspace's and the operator's allow now. It does not
// wait for the guest, which has no say in that. After an error nothing is allowed.
func (b *Sandbox) setAccess(m *machine) error {
	m.settingAccess.Lock()
	defer m.settingAccess.Unlock()
	b.mu.Lock()
	settings := b.record.Settings
	b.mu.Unlock()
	r := rpc.RunJobRequest{Policy: rpc.Policy{Network: settings.Policy.Network, AllowedHosts: settings.Policy.AllowedHosts}}
	if id := settings.Workspace.ID; id != "" {
		inherited, err := b.service.Workspaces.Manager.Record(b.owner, id)
		if err != nil {
			m.SetAccess(egress.Access{})
			return err
		}
		workspace.Apply(&inherited.Settings, &r)
	}
	c := b.service.Config()
	b.narrow(c, &r.Policy)
	m.SetAccess(accessUnder(c, &r.Policy))
	return nil
}

// useNetwork gives a machine that is Detached a new proxy, with the secrets as they are now.
func (b *Sandbox) useNetwork(m *machine) error {
	if err := m.UseNetwork(&sandbox.Network{Rules: egress.Rules{Secrets: b.secrets, AuthorityKey: b.record.AuthorityKey}}); err != nil {
		return err
	}
	return b.setAccess(m)
}

// updateNetwork brings a machine's network up to date.
func (b *Sandbox) updateNetwork(ctx context.Context, m *machine) error {
	if err := b.setAccess(m); err != nil {
		return err
	}
	return m.RouteNetwork(ctx)
}

// replaceNetwork judges a network's policy as at a creation, and puts it into settings.
func (b *Sandbox) replaceNetwork(ctx context.Context, settings *rpc.SandboxSettings, given *rpc.NetworkPolicy) error {
	// The other settings are left out: a ceiling that has since been lowered must not keep anyone from closing a network.
	alone := rpc.SandboxSettings{Policy: rpc.Policy{Network: given.Network, AllowedHosts: given.AllowedHosts}}
	r, _, err := b.service.check(ctx, auth.Caller{Name: b.owner}, &alone)
	if err == nil && r.Policy.Network != rpc.NetworkDisabled {
		err = sandbox.RequireLoopback(b.record.Isolation)
	}
	settings.Policy.Network, settings.Policy.AllowedHosts = given.Network, given.AllowedHosts
	return err
}

// saveWithNetwork is like save, and has the record's network take effect. If that fails, the old record holds again.
func (b *Sandbox) saveWithNetwork(ctx context.Context, r record) error {
	old, m := b.record, b.running()
	if err := b.save(r); err != nil || m == nil {
		return err
	}
	// If the machine has gone meanwhile, the next start follows the record.
	if err := b.updateNetwork(context.WithoutCancel(ctx), m); err != nil && m.Cause() == nil {
		return errors.Join(err, b.save(old), b.setAccess(m))
	}
	return nil
}

// Reconfigure applies a change of the operator's configuration to the networks of the running sandboxes.
func (s *Service) Reconfigure() { s.updateNetworks(s.all()) }

// FollowWorkspace applies a change of a workspace's settings to the sandboxes that run in it.
func (s *Service) FollowWorkspace(caller auth.Caller, id rpc.WorkspaceID) {
	inside := slices.DeleteFunc(s.all(), func(b *Sandbox) bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.owner != caller.Name || b.record.Settings.Workspace.ID != id || b.machine == nil
	})
	s.updateNetworks(inside)
	for _, b := range inside {
		b.inTurn(b.followWorkspace)
	}
}

func (s *Service) updateNetworks(sandboxes []*Sandbox) {
	for _, b := range sandboxes {
		m := b.running()
		if m == nil {
			continue
		}
		if err := b.setAccess(m); err != nil {
			s.Log.Error("a sandbox has lost its network", "sandbox", b.ID, "caller", b.owner, "cause", err)
		}
		go m.RouteNetwork(m.Context()) //nolint:errcheck // The next call tries again, and reports a failure.
	}
}
