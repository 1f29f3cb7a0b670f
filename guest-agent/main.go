package guestagent

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/agent-runner/agent-runner/guest-agent/internal/fileserver"
	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/guest-agent/internal/layerserver"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Wanted reports whether this process was started to be a guest agent, or one of an agent's servers.
func Wanted() bool {
	return startedAs(layout.AgentName) && len(os.Args) == 1 || startedAs(layout.FileServerName) || startedAs(layout.LayerServerName)
}

func startedAs(name string) bool { return len(os.Args) > 0 && os.Args[0] == name }

// Main runs the agent until the daemon hangs up, or a server for one call, and returns the exit status.
func Main() int {
	if startedAs(layout.FileServerName) {
		return fileserver.Main(os.Args[1:])
	}
	if startedAs(layout.LayerServerName) {
		return layerserver.Main(os.Args[1:])
	}
	socket, err := inner.Connect()
	if err != nil {
		fmt.Fprintln(os.Stderr, layout.AgentName+": this program is started by agent-runner, inside a sandbox")
		return 2
	}
	var a agent
	a.conn.Store(wire.NewConn(socket))
	if err = a.enter(); err == nil {
		err = a.serveEach(socket)
		a.processes.endAll() // Outside a pid namespace, our exit would not end them.
	}
	if failure, ok := errors.AsType[*guestproto.Failure](err); ok {
		_ = a.conn.Load().SendMessage(guestproto.TypeFailure, failure) // Nobody else could be told.
	}
	if errors.Is(err, io.EOF) {
		return 0
	}
	return 1
}
