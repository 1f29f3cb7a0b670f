package live

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxPorts is how many ports of one sandbox may be published.
	maxPorts = 64
	// firstUserPort is the lowest port that a plain user may listen on.
	firstUserPort = 1024
)

// Publish makes a port of a sandbox's loopback appear on the host's. It does not start a sandbox that is stopped.
func (s *Service) Publish(ctx context.Context, caller auth.Caller, p *rpc.PortParams) (*rpc.PublishedPort, error) {
	if caller.KeyID() != "" {
		return nil, fault.New(rpc.CodeUnauthorized, "over HTTP, call /sandboxes/ID/ports/PORT/, or POST /sandboxes/ID/links for a browser",
			"a published port serves its owner's uid, and a key has none")
	}
	return s.changePort(ctx, caller, p, func(b *Sandbox, at netip.AddrPort) (rpc.PublishedPort, error) {
		if port := at.Port(); port != 0 && port < firstUserPort && !caller.Operator() {
			return rpc.PublishedPort{}, fault.With(fault.New(rpc.CodeUnauthorized, "choose a higher port", "listen: a port below %d is for the operator", firstUserPort), "field", "listen")
		}
		return b.publish(ctx, p.Port, at)
	})
}

// Unpublish withdraws a port, and cuts its connections.
func (s *Service) Unpublish(ctx context.Context, caller auth.Caller, p *rpc.PortParams) (*rpc.PublishedPort, error) {
	return s.changePort(ctx, caller, p, func(b *Sandbox, _ netip.AddrPort) (rpc.PublishedPort, error) { return b.unpublish(p.Port) })
}

// changePort calls do in the sandbox's turn, unless the port is published at another address than the call names.
func (s *Service) changePort(ctx context.Context, caller auth.Caller, p *rpc.PortParams, do func(*Sandbox, netip.AddrPort) (rpc.PublishedPort, error)) (*rpc.PublishedPort, error) {
	at, err := parseListen(p.Listen)
	if err != nil {
		return nil, err
	}
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	var changed rpc.PublishedPort
	err = b.change(ctx, func() (err error) {
		if err := b.CheckPort(p.Port); err != nil {
			return err
		}
		if l := b.listeners[p.Port]; l != nil && p.Listen != "" && !l.isAt(at) {
			return fault.With(fault.New(rpc.CodeConflict, "leave listen out; to move the port, unpublish it first",
				"port %d of the sandbox %s is published at %s", p.Port, b.ID, l.Address), "field", "listen")
		}
		changed, err = do(b, at)
		return err
	})
	return &changed, err
}

// parseListen returns the address that a call names. Its port is zero for any that is free.
func parseListen(text string) (netip.AddrPort, error) {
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

func (b *Sandbox) publish(ctx context.Context, port int, at netip.AddrPort) (rpc.PublishedPort, error) {
	if l := b.listeners[port]; l != nil {
		return l.PublishedPort, nil
	}
	if len(b.listeners) == maxPorts {
		return rpc.PublishedPort{}, fault.New(rpc.CodeQueueFull, "unpublish one", "the sandbox %s has %d published ports", b.ID, maxPorts)
	}
	l, err := b.listen(ctx, port, at)
	if err != nil {
		return rpc.PublishedPort{}, explainListen(err, at)
	}
	r := b.record
	r.Ports = append(slices.Clone(r.Ports), l.PublishedPort)
	slices.SortFunc(r.Ports, func(one, other rpc.PublishedPort) int { return one.Port - other.Port })
	if err := b.save(r); err != nil {
		l.close()
		return rpc.PublishedPort{}, err
	}
	b.listeners[port] = l
	return l.PublishedPort, nil
}

func explainListen(err error, at netip.AddrPort) error {
	for _, errno := range []unix.Errno{unix.EADDRINUSE, unix.EACCES, unix.EADDRNOTAVAIL, unix.EAFNOSUPPORT} {
		if errors.Is(err, errno) {
			return fault.With(fault.New(rpc.CodeConflict, "choose another, or leave it out for a free port", "listen: cannot use %s: %v", at, errno), "field", "listen")
		}
	}
	return err
}

func (b *Sandbox) unpublish(port int) (rpc.PublishedPort, error) {
	l := b.listeners[port]
	if l == nil {
		return rpc.PublishedPort{}, fault.With(fault.New(rpc.CodeNotFound, "sandbox.info lists its ports", "port %d of the sandbox %s is not published", port, b.ID), "port", strconv.Itoa(port))
	}
	r := b.record
	r.Ports = slices.DeleteFunc(slices.Clone(r.Ports), func(p rpc.PublishedPort) bool { return p.Port == port })
	if err := b.save(r); err != nil {
		return rpc.PublishedPort{}, err
	}
	l.close()
	delete(b.listeners, port)
	return l.PublishedPort, nil
}

// restorePorts listens for the ports in the record of a sandbox that is being adopted. A port whose address is taken gets another.
func (b *Sandbox) restorePorts(ctx context.Context) {
	var restored []rpc.PublishedPort
	for _, p := range b.record.Ports {
		var l *listener
		at, err := parseListen(p.Address)
		if err == nil {
			l, err = b.listen(ctx, p.Port, at)
		}
		if err != nil {
			b.service.Log.Warn("a published port has lost its address", "sandbox", b.ID, "port", p.Port, "cause", err)
			l, err = b.listen(ctx, p.Port, netip.MustParseAddrPort("127.0.0.1:0"))
		}
		if err != nil {
			b.service.Log.Error("cannot publish a port again", "sandbox", b.ID, "port", p.Port, "cause", err)
			continue
		}
		b.listeners[p.Port], restored = l, append(restored, l.PublishedPort)
	}
	if !slices.Equal(restored, b.record.Ports) {
		b.noteState(func(r *record) { r.Ports = restored })
	}
}

// closePorts frees the addresses of a sandbox that this process lets go of. The record keeps them.
func (b *Sandbox) closePorts() {
	for _, l := range b.listeners {
		l.close()
	}
	clear(b.listeners)
}
