package sandbox

import (
	"context"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Network is what a sandbox may reach outside itself.
type Network struct {
	egress.Rules
	// KnownHosts is the known_hosts file that goes with the rules' SSHKey.
	KnownHosts string
}

// Settings are what a sandbox is set up with. Each is optional.
type Settings struct {
	Network *Network
	// GitConfig is the text of git's system configuration.
	GitConfig string
	Live      *guestproto.Live
}

// RequireLoopback returns an error for a sandbox that has no loopback of its own, which both its network and its ports need.
func RequireLoopback(i rpc.Isolation) error {
	if i.Network != isolation(helperproto.Features{Reduced: true}).Network {
		return nil
	}
	return fault.New(rpc.CodeBackendUnavailable, "use a host with user namespaces or the package, or do without a network, ports or an agent",
		"under reduced isolation a job has no loopback of its own, and so no network and no ports")
}

// Configure calls SetUp, with a proxy for the network.
func (s *Sandbox) Configure(ctx context.Context, settings Settings) error {
	n, reduced := settings.Network, s.Features().Reduced
	setup := &guestproto.Setup{GitConfig: settings.GitConfig, Live: settings.Live}
	if setup.GitConfig != "" && !reduced { // Under reduced isolation the host's configuration cannot be read.
		setup.GitConfig = "[include]\npath = /etc/gitconfig\n" + setup.GitConfig
	}
	if n == nil {
		return s.SetUp(ctx, setup, nil)
	}
	if err := RequireLoopback(s.Isolation()); err != nil {
		return err
	}
	proxy, err := egress.New(n.Rules, egress.Host())
	if err != nil {
		return fault.From(err, rpc.CodeInternal, "")
	}
	s.proxy.Store(proxy)
	setup.Network = guestproto.Network{On: true, Authority: proxy.Authority(), HostPorts: proxy.HostPorts(), KnownHosts: n.KnownHosts, Runner: n.Runner != nil}
	return s.SetUp(ctx, setup, proxy.Serve)
}

// NetworkReport says what the sandbox has reached and been refused so far.
func (s *Sandbox) NetworkReport() rpc.NetworkReport {
	if proxy := s.proxy.Load(); proxy != nil {
		return proxy.Report()
	}
	return rpc.NetworkReport{}
}

// CloseNetwork waits until the sandbox's connections have ended, and returns the final report.
// Nothing may run in the sandbox any more.
func (s *Sandbox) CloseNetwork() rpc.NetworkReport {
	if proxy := s.proxy.Load(); proxy != nil {
		defer time.AfterFunc(stallTimeout, s.Disconnect).Stop() // A connection may be writing to a guest that reads nothing.
		proxy.Close()
	}
	return s.NetworkReport()
}
