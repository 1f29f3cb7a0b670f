package http

import (
	"net/http"

	"github.com/agent-runner/agent-runner/rpc"
)

func (x exchange) sandbox() rpc.SandboxID { return rpc.SandboxID(x.r.PathValue("id")) }

// onSandbox returns a route for a method whose only parameter is the sandbox's id.
func onSandbox(method string) func(exchange) error {
	return queried(method, func(p *rpc.SandboxIDParams, id rpc.SandboxID) { p.ID = id })
}

func (x exchange) execInSandbox() error {
	p, err := fromBody[rpc.SandboxExecParams](x)
	if err != nil {
		return err
	}
	p.ID = x.sandbox()
	switch {
	case p.Stream:
		return streamEvents(x, "sandbox.exec", p)
	case p.Background:
		return relay(x, "sandbox.exec", p, http.StatusAccepted)
	}
	return relay(x, "sandbox.exec", p, http.StatusOK)
}
