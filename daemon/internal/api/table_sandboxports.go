package api

import (
	"strconv"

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
