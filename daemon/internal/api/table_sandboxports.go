package api

import (
	"context"
	"strconv"

	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) portMethods() []Method {
	return []Method{
		{"sandbox.publish", "Make a port of a sandbox's loopback appear on the host's, for its owner's uid alone.",
			owners, logCalls, returns(s.Live.Publish, portTarget)},
		{"sandbox.unpublish", "Withdraw a published port, and cut its connections.",
			owners, logCalls, returns(s.Live.Unpublish, portTarget)},
	}
}

func portTarget(p *rpc.PortParams) target {
	return target{sandbox: p.ID, subject: strconv.Itoa(p.Port)}
}

// ReachPort returns the sandbox whose port a transport is about to proxy a request to.
func (c Call) ReachPort(ctx context.Context, id rpc.SandboxID, port int) (*live.Sandbox, *rpc.Error) {
	return c.findPort(ctx, Method{name: "sandbox.connect", access: owners, audit: logRefusals}, &rpc.PortParams{ID: id, Port: port})
}

// LinkPort is like ReachPort, for a transport that is about to give out a link to the port.
func (c Call) LinkPort(ctx context.Context, id rpc.SandboxID, port int) (*live.Sandbox, *rpc.Error) {
	return c.findPort(ctx, Method{name: "sandbox.link", access: owners, audit: logCalls}, &rpc.PortParams{ID: id, Port: port})
}

func (c Call) findPort(ctx context.Context, m Method, p *rpc.PortParams) (found *live.Sandbox, _ *rpc.Error) {
	failure := c.guard(ctx, m, func(entry *rpc.AuditEntry) (err error) {
		if err := m.access.checkTarget(c.Caller, portTarget(p), entry); err != nil {
			return err
		}
		if found, err = c.Server.Live.Find(ctx, c.Caller, p.ID); err != nil {
			return err
		}
		return found.CheckPort(p.Port)
	})
	return found, failure
}
