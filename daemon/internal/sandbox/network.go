package sandbox

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// routeTimeout is how long a guest may take to change its routes. The request can be behind a copy of files.
const routeTimeout = 5 * time.Minute

// A Network is what a sandbox may reach outside itself.
type Network struct {
	egress.Rules
	// KnownHosts is the known_hosts file that goes with the rules' SSHKey.
	KnownHosts string
}

// Settings are what a sandbox is set up with. Each is optional.
type Settings struct {
	Network *Network
	// View is for a sandbox whose spec was Unfinished.
	View        guestproto.View
	Environment guestproto.Environment
	Live        *guestproto.Live
}

// RequireLoopback returns an error for a sandbox that has no loopback of its own, which both its network and its ports need.
func RequireLoopback(i rpc.Isolation) error {
	if i.Network != isolation(helperproto.Features{Reduced: true}).Network {
		return nil
	}
	return fault.New(rpc.CodeBackendUnavailable, "use a host with user namespaces or the package, or do without a network, ports or an agent",
		"under reduced isolation a job has no loopback of its own, and so no network and no ports")
}

// Configure calls SetUp, with a proxy for the network. A live sandbox needs a Network even if that allows nothing,
// since it may later. Its guest gets routes only from RouteNetwork.
func (s *Sandbox) Configure(ctx context.Context, settings Settings) error {
	n, reduced := settings.Network, s.Features().Reduced
	setup := &guestproto.Setup{View: settings.View, Environment: settings.Environment, Live: settings.Live}
	if e := &setup.Environment; e.GitConfig+e.GitIgnore+e.GitAttributes != "" && !reduced { // Under reduced isolation the host's configuration may be unreadable.
		e.GitConfig = "[include]\npath = /etc/gitconfig\n" + e.GitConfig
	}
	if n == nil {
		return s.SetUp(ctx, setup, nil)
	}
	if err := RequireLoopback(s.Isolation()); err != nil && settings.Live == nil {
		return err
	}
	proxy, err := egress.New(n.Rules, egress.Host())
	if err != nil {
		return fault.From(err, rpc.CodeInternal, "")
	}
	s.proxy.Store(proxy)
	if !reduced {
		setup.Network = guestproto.Network{On: settings.Live == nil, Authority: proxy.Authority(), HostPorts: n.HostPorts(), KnownHosts: n.KnownHosts, Runner: n.Runner != nil}
	}
	return s.SetUp(ctx, setup, proxy.Serve)
}

// UseNetwork gives a sandbox that is Detached a new proxy, for its next connection.
func (s *Sandbox) UseNetwork(n *Network) error {
	proxy, err := egress.New(n.Rules, egress.Host())
	if err != nil {
		return fault.From(err, rpc.CodeInternal, "")
	}
	s.mu.Lock()
	s.serve, s.serving = proxy.Serve, s.state == Detached
	s.mu.Unlock()
	if old := s.proxy.Swap(proxy); old != nil {
		old.Close()
	}
	return nil
}

// SetAccess changes what a live sandbox may reach, and cuts the connections that are no longer allowed.
// What is newly allowed may need RouteNetwork.
func (s *Sandbox) SetAccess(access egress.Access) { s.proxy.Load().SetAccess(access) }

// guestRoutes is what a live sandbox's guest has last been told of its network. The mutex is held while it is told.
type guestRoutes struct {
	mu        sync.Mutex
	open      bool
	hostPorts []int
}

// RouteNetwork gives a live sandbox's guest the routes to what it may reach, unless it has them already.
// The guest has none until something is allowed, and gets none while the sandbox is Detached.
func (s *Sandbox) RouteNetwork(ctx context.Context) error {
	routes := &s.routes
	routes.mu.Lock()
	defer routes.mu.Unlock()
	access := s.proxy.Load().Access()
	hostPorts := access.HostPorts()
	if s.State() == Detached || !routes.open && len(access.Allowed) == 0 || routes.open && slices.Equal(hostPorts, routes.hostPorts) {
		return nil
	}
	if err := RequireLoopback(s.Isolation()); err != nil {
		return err
	}
	stream, err := s.open(ctx, "route the network", guestproto.RequestRoute, &guestproto.Network{On: true, HostPorts: hostPorts})
	if err != nil {
		return err
	}
	defer stream.Close()
	defer time.AfterFunc(routeTimeout, s.Disconnect).Stop() // The call is not given up, or nobody would know the guest's routes.
	failure, err := stream.AwaitAnswer()
	switch {
	case err != nil:
		return s.explain(ctx, err)
	case len(failure) > 0:
		return fault.New(rpc.CodeBackendUnavailable, `stop the sandbox and call again, or set policy.network to "disabled"`, "cannot give the sandbox a network: %s", fault.Clip(string(failure)))
	}
	routes.open, routes.hostPorts = true, hostPorts
	return nil
}

// TallyNetwork starts to count a live sandbox's connections. The Tally must be stopped.
func (s *Sandbox) TallyNetwork() *egress.Tally { return s.proxy.Load().Tally() }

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
