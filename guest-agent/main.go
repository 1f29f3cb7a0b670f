package guestagent

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Wanted reports whether this process was started to be a guest agent.
func Wanted() bool { return len(os.Args) == 1 && os.Args[0] == layout.AgentName }

// Main runs the agent until the daemon hangs up, and returns its exit status.
func Main() int {
	socket, err := inner.Connect()
	if err != nil {
		fmt.Fprintln(os.Stderr, layout.AgentName+": this program is started by agent-runner, inside a sandbox")
		return 2
	}
	a := agent{conn: wire.NewConn(socket)}
	if err = a.enter(socket); err == nil {
		err = a.serve()
		a.processes.endAll() // Outside a pid namespace, our exit would not end them.
	}
	if failure, ok := errors.AsType[*guestproto.Failure](err); ok {
		_ = a.conn.SendMessage(guestproto.TypeFailure, failure) // Nobody else could be told.
	}
	if errors.Is(err, io.EOF) {
		return 0
	}
	return 1
}
