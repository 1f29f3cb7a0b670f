package guestproto

import (
	"fmt"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// Network is what a sandbox needs for its processes to reach the daemon, and through that the outside.
type Network struct {
	On bool
	// Authority, unless empty, is a certificate in PEM for the job's programs to trust, even without On.
	Authority string
	// KnownHosts, unless empty, is put at KnownHostsPath, and SSHAgentPath then leads to the daemon.
	KnownHosts string
	// Runner has RunnerPath lead to the daemon's API.
	Runner bool
	// HostPorts are the ports of the host's loopback that the request names, or AnyPort.
	HostPorts []int
}

// AnyPort stands for every port in HostPorts.
const AnyPort = 0

// The paths at which a job finds what its Network offers.
const (
	NetworkDir     = "/tmp/.agent-runner"
	KnownHostsPath = NetworkDir + "/known_hosts"
	SSHAgentPath   = NetworkDir + "/ssh-agent"
	RunnerPath     = NetworkDir + "/socket"
)

// MaxConnections is how many streams with data an agent has open to the daemon at once.
const MaxConnections = 256

// ErrTooManyConnections reports that a job has MaxConnections.
var ErrTooManyConnections = fmt.Errorf("%d connections are open", MaxConnections)

// A Port is a TCP port on the sandbox's loopback.
type Port int

// A Call is the request of a stream that the agent opens.
type Call struct {
	Purpose Purpose
	// Address has 4 or 16 bytes.
	Address string
	Port    int
	// Query is a DNS message.
	Query string
}

// A Reply answers a Call, or a request to dial.
type Reply struct {
	// Refused is set if the stream leads nowhere. For a Call, the job's report says why.
	Refused bool
	// Response is a DNS message, or empty for none.
	Response string
}

// Fields implements wire.Message.
func (n *Network) Fields(c *wire.Codec) {
	c.Bools(&n.On, &n.Runner)
	wire.Text(c, &n.Authority, &n.KnownHosts)
	wire.List(c, &n.HostPorts, func(port *int) { wire.Numbers(c, port) })
}

// Fields implements wire.Message.
func (m *Call) Fields(c *wire.Codec) {
	wire.Numbers(c, &m.Purpose)
	wire.Numbers(c, &m.Port)
	wire.Text(c, &m.Address, &m.Query)
}

// Fields implements wire.Message.
func (r *Reply) Fields(c *wire.Codec) {
	c.Bools(&r.Refused)
	wire.Text(c, &r.Response)
}

// Fields implements wire.Message.
func (p *Port) Fields(c *wire.Codec) { wire.Numbers(c, p) }
