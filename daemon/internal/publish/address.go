package publish

import (
	"cmp"
	"errors"
	"math"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/rpc"
)

// firstUserPort is the lowest port that a plain user may listen on.
const firstUserPort = 1024

// Check returns the address at which a caller may publish a port.
func Check(caller auth.Caller, listen string) (netip.AddrPort, error) {
	at, err := ParseListen(listen)
	switch port := at.Port(); {
	case caller.KeyID() != "":
		return at, fault.New(rpc.CodeUnauthorized, "over HTTP, call /sandboxes/ID/ports/PORT/, or POST /sandboxes/ID/links for a browser",
			"a published port serves its owner's uid, and a key has none")
	case err == nil && port != 0 && port < firstUserPort && !caller.Operator():
		return at, fault.With(fault.New(rpc.CodeUnauthorized, "choose a higher port", "listen: a port below %d is for the operator", firstUserPort), "field", "listen")
	}
	return at, err
}

// CheckPort returns an error unless a sandbox with that isolation could have a server at the port.
func CheckPort(port int, isolation rpc.Isolation) error {
	if port < 1 || port > math.MaxUint16 {
		return fault.Invalid("port", "must be from 1 to %d, not %d", math.MaxUint16, port)
	}
	return sandbox.RequireLoopback(isolation)
}

// ParseListen returns the address that a call names. Its port is zero for any that is free.
func ParseListen(text string) (netip.AddrPort, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = "", cmp.Or(text, "0")
	}
	if host == "" || strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	at, err := netip.ParseAddrPort(net.JoinHostPort(host, port))
	switch {
	case err != nil:
		return at, fault.Invalid("listen", `%.80q is not such as "3000" or "127.0.0.1:3000"`, text)
	case !at.Addr().IsLoopback() || at.Addr().Zone() != "":
		return at, fault.Invalid("listen", "%.80q is not on the loopback; other hosts reach a port through HTTP", text)
	}
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port()), nil
}

func explainListen(err error, at netip.AddrPort) error {
	for _, errno := range []unix.Errno{unix.EADDRINUSE, unix.EACCES, unix.EADDRNOTAVAIL, unix.EAFNOSUPPORT} {
		if errors.Is(err, errno) {
			return fault.With(fault.New(rpc.CodeConflict, "choose another, or leave it out for a free port", "listen: cannot use %s: %v", at, errno), "field", "listen")
		}
	}
	return err
}
