package live

import (
	"context"
	"net/netip"
	"slices"
	"strconv"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/publish"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxPorts is how many ports of one sandbox may be published.
const maxPorts = 64

// Publish makes a port of a sandbox's loopback appear on the host's. It does not start a sandbox that is stopped.
func (s *Service) Publish(ctx context.Context, caller auth.Caller, p *rpc.PortParams) (*rpc.PublishedPort, error) {
	if _, err := publish.Check(caller, p.Listen); err != nil {
		return nil, err
	}
	return s.changePort(ctx, caller, p, func(b *Sandbox, at netip.AddrPort) (rpc.PublishedPort, error) { return b.publish(p.Port, at) })
}

// Unpublish withdraws a port, and cuts its connections.
func (s *Service) Unpublish(ctx context.Context, caller auth.Caller, p *rpc.PortParams) (*rpc.PublishedPort, error) {
	return s.changePort(ctx, caller, p, func(b *Sandbox, _ netip.AddrPort) (rpc.PublishedPort, error) { return b.unpublish(p.Port) })
}

// changePort calls do in the sandbox's turn, unless the port is published at another address than the call names.
func (s *Service) changePort(ctx context.Context, caller auth.Caller, p *rpc.PortParams, do func(*Sandbox, netip.AddrPort) (rpc.PublishedPort, error)) (*rpc.PublishedPort, error) {
	at, err := publish.ParseListen(p.Listen)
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
		if l := b.listeners[p.Port]; l != nil && p.Listen != "" && !l.IsAt(at) {
			return fault.With(fault.New(rpc.CodeConflict, "leave listen out; to move the port, unpublish it first",
				"port %d of the sandbox %s is published at %s", p.Port, b.ID, l.Address), "field", "listen")
		}
		changed, err = do(b, at)
		return err
	})
	return &changed, err
}

func (b *Sandbox) publish(port int, at netip.AddrPort) (rpc.PublishedPort, error) {
	if l := b.listeners[port]; l != nil {
		return l.PublishedPort, nil
	}
	if len(b.listeners) == maxPorts {
		return rpc.PublishedPort{}, fault.New(rpc.CodeQueueFull, "unpublish one", "the sandbox %s has %d published ports", b.ID, maxPorts)
	}
	l, err := b.listen(port, at)
	if err != nil {
		return rpc.PublishedPort{}, err
	}
	r := b.record
	r.Ports = append(slices.Clone(r.Ports), l.PublishedPort)
	slices.SortFunc(r.Ports, func(one, other rpc.PublishedPort) int { return one.Port - other.Port })
	if err := b.save(r); err != nil {
		l.Close()
		return rpc.PublishedPort{}, err
	}
	b.listeners[port] = l
	return l.PublishedPort, nil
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
	l.Close()
	delete(b.listeners, port)
	return l.PublishedPort, nil
}

// restorePorts listens for the ports in the record of a sandbox that is being adopted. A port whose address is taken gets another.
func (b *Sandbox) restorePorts() {
	var restored []rpc.PublishedPort
	for _, p := range b.record.Ports {
		var l *publish.Listener
		at, err := publish.ParseListen(p.Address)
		if err == nil {
			l, err = b.listen(p.Port, at)
		}
		if err != nil {
			b.service.Log.Warn("a published port has lost its address", "sandbox", b.ID, "port", p.Port, "cause", err)
			l, err = b.listen(p.Port, netip.MustParseAddrPort("127.0.0.1:0"))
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
		l.Close()
	}
	clear(b.listeners)
}

func (b *Sandbox) listen(port int, at netip.AddrPort) (*publish.Listener, error) {
	s := b.service
	dial := func(ctx context.Context, port int) (publish.Server, error) {
		conn, err := b.Dial(ctx, port)
		if err != nil {
			return publish.Server{}, err
		}
		return publish.Server{Stream: conn.Stream, Running: conn.Awake, Release: func() { conn.Close() }}, nil
	}
	return publish.Target{Owner: b.owner, Sandbox: b.ID, Dial: dial, Allowance: s.Allowance, Audit: s.Audit, Log: s.Log}.Listen(b.owned, port, at)
}
