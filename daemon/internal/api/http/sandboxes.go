package http

import (
	"net/http"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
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
		return x.streamExec(p)
	case p.Background:
		return relay(x, "sandbox.exec", p, http.StatusAccepted)
	}
	return relay(x, "sandbox.exec", p, http.StatusOK)
}

// streamExec answers with events. A refusal that comes before there is a job still has its own status.
func (x exchange) streamExec(p *rpc.SandboxExecParams) error {
	s := newEventStream(x, 0, 0)
	defer s.close()
	x.Events = rpc.Events{Output: s.output, Started: func(id rpc.JobID) {
		s.open()
		data, _ := codec.Marshal(rpc.JobParams{JobID: id}) // An id always encodes.
		_ = s.send("event: started\ndata: %s\n\n", data)   // A client that has gone has cancelled the job.
	}}
	result, err := invoke(x, "sandbox.exec", p)
	if err != nil && !s.isOpen() {
		return err
	}
	s.end(result, err)
	return nil
}
