package guestproto

import "github.com/agent-runner/agent-runner/internal/wire"

// Network is what a job with one needs in its sandbox. It is for the main command's Start.
type Network struct {
	On bool
	// Authority, unless empty, is a certificate in PEM for the job's programs to trust.
	Authority string
	// KnownHosts, unless empty, is put at KnownHostsPath, and SSHAgentPath then leads to the daemon.
	KnownHosts string
	// Runner has RunnerPath lead to the daemon's API.
	Runner bool
}

// Where a job finds those.
const (
	NetworkFolder  = "/tmp/.agent-runner"
	KnownHostsPath = NetworkFolder + "/known_hosts"
	SSHAgentPath   = NetworkFolder + "/ssh-agent"
	RunnerPath     = NetworkFolder + "/socket"
)

// A Purpose says what a stream of the tunnel is for.
type Purpose int

// The purposes. Only the first three have data.
const (
	PurposeConnect Purpose = iota + 1
	PurposeSSHAgent
	PurposeRunner
	PurposeLookup
	// PurposeOwnPort says that the job itself listens on a loopback port, and so has
	// been denied nothing there. The Reply has EADDRINUSE if the host's is allowed too.
	PurposeOwnPort
)

// A Call opens a stream of the tunnel.
type Call struct {
	Purpose Purpose
	// Address has 4 or 16 bytes.
	Address string
	Port    int
	// Blocking is set if the program waits in its connect, and so can be told how that went.
	Blocking bool
	// Query is a DNS message.
	Query string
}

// A Reply answers a Call.
type Reply struct {
	// Errno, unless zero, is what the connect fails with.
	Errno int
	// Response is a DNS message, or empty for none.
	Response string
}

// Fields implements wire.Message.
func (n *Network) Fields(c *wire.Codec) {
	c.Bools(&n.On, &n.Runner)
	wire.Text(c, &n.Authority, &n.KnownHosts)
}

// Fields implements wire.Message.
func (m *Call) Fields(c *wire.Codec) {
	wire.Numbers(c, &m.Purpose)
	wire.Numbers(c, &m.Port)
	wire.Text(c, &m.Address, &m.Query)
	c.Bools(&m.Blocking)
}

// Fields implements wire.Message.
func (r *Reply) Fields(c *wire.Codec) {
	wire.Numbers(c, &r.Errno)
	wire.Text(c, &r.Response)
}
