package network

import (
	"bufio"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
)

// A portState says whose a port of the loopback is: the job's own, or perhaps the host's.
type portState byte

const (
	portOwn portState = iota + 1
	// portShared is the job's while that listens there, and else the host's.
	portShared
)

// ports is what is known of the loopback.
type ports struct {
	mu      sync.Mutex
	states  map[int]portState
	pairing []int // where we listen ourselves
}

// jobListens looks, and remembers a yes: the job's own connections are then spared all this.
func (n *Network) jobListens(port int) bool {
	p := &n.ports
	p.mu.Lock()
	defer p.mu.Unlock()
	switch state := p.states[port]; {
	case state == portOwn:
		return true
	case slices.Contains(p.pairing, port), !listed("/proc/net/tcp", port) && !listed("/proc/net/tcp6", port):
		return false
	case state == portShared:
		return true
	}
	if p.states == nil {
		p.states = map[int]portState{}
	}
	p.states[port] = portOwn
	if reply, _ := n.ask(&guestproto.Call{Purpose: guestproto.PurposeOwnPort, Port: port}); reply.Errno != 0 {
		p.states[port] = portShared
	}
	return true
}

// listen returns a listener of ours, on a free port of that address. done closes it.
func (p *ports) listen(family int, at unix.Sockaddr) (listener socket, port int, done func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if listener, err = bind(family, unix.SOCK_STREAM, at); err != nil {
		return socket{}, 0, nil, err
	}
	_ = control(listener.File, func(fd int) (err error) { // it is open
		at, err = unix.Getsockname(fd)
		return err
	})
	switch at := at.(type) {
	case *unix.SockaddrInet4:
		port = at.Port
	case *unix.SockaddrInet6:
		port = at.Port
	}
	p.pairing = append(p.pairing, port)
	return listener, port, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		listener.Close()
		i := slices.Index(p.pairing, port)
		p.pairing = slices.Delete(p.pairing, i, i+1)
	}, nil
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
