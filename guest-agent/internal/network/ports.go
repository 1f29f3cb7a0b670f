package network

import (
	"bufio"
	"fmt"
	"os"
	"strings"

	"github.com/agent-runner/agent-runner/internal/guestproto"
)

// A portState says whose a port of the loopback is: the job's own, or perhaps the host's.
type portState byte

const (
	portAsked portState = iota + 1 // of the daemon
	portOwn
)

// jobListens looks, and remembers a yes: the job's own connections are then spared all this.
func (n *Network) jobListens(port int) bool {
	if !listed("/proc/net/tcp", port) && !listed("/proc/net/tcp6", port) {
		n.ports[port] = portAsked
		return false
	}
	if n.ports[port] == portAsked { // the job was waiting for its own server, and has been denied nothing
		_, _ = n.ask(&guestproto.Call{Purpose: guestproto.PurposeOwnPort, Port: port})
	}
	n.ports[port] = portOwn
	return true
}

// listed reads no further than the listeners, which come first. Trying to bind
// the port would be quicker, but could make a server's own bind fail.
func listed(table string, port int) bool {
	f, err := os.Open(table)
	if err != nil {
		return false
	}
	defer f.Close()
	const local, state, listening = 1, 3, "0A"
	lines, suffix := bufio.NewScanner(f), fmt.Sprintf(":%04X", port)
	for lines.Scan(); lines.Scan(); {
		fields := strings.Fields(lines.Text())
		if len(fields) <= state || fields[state] != listening {
			break
		}
		if strings.HasSuffix(fields[local], suffix) {
			return true
		}
	}
	return false
}
