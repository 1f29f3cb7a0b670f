package egress

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
)

// Access says which hosts a sandbox may reach. Its lists are never changed.
type Access struct {
	// Allowed is the request's list, which lies within the operator's Ceiling.
	Allowed, Ceiling hosts.List
}

// HostPorts returns the ports of the host's loopback that the request names, for guestproto.Network.
func (a *Access) HostPorts() (ports []int) {
	for _, allowed := range a.Allowed {
		if addr, _ := allowed.Host.Addr(); addr.IsLoopback() || allowed.Host == hosts.Localhost {
			ports = append(ports, int(allowed.Port))
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// isNamed reports whether a non-public address may be reached. The operator must have named the address, and the
// request must have named the address or the host. A wildcard is not enough, because anyone's name could resolve to the
// address.
func (a *Access) isNamed(e hosts.Endpoint, addr netip.Addr) bool {
	literal := hosts.Endpoint{Host: hosts.Host(addr.String()), Port: e.Port}
	return a.Ceiling.Names(literal) && (a.Allowed.Names(e) || a.Allowed.Names(literal))
}

// stillAllows reports whether a route that was checked under other lists may stay in use.
func (a *Access) stillAllows(r *route) bool {
	return a.Allowed.Allows(r.Endpoint) && !slices.ContainsFunc(r.private, func(addr netip.Addr) bool { return !a.isNamed(r.Endpoint, addr) })
}

var errWithdrawn = errors.New("the connection was cut, since the policy no longer allows it")

// withdrawal returns errWithdrawn if that has ended a connection's context, and otherwise nil.
func withdrawal(ctx context.Context) error {
	if cause := context.Cause(ctx); errors.Is(cause, errWithdrawn) {
		return cause
	}
	return nil
}

// routesInUse has the route of each open connection, with the function that cuts that connection.
type routesInUse struct {
	mu   sync.Mutex
	cuts map[*route]context.CancelCauseFunc
}

// Access returns the lists that are in force.
func (p *Proxy) Access() *Access { return p.access.Load() }

// SetAccess replaces the lists, and cuts the connections that the new ones do not allow.
func (p *Proxy) SetAccess(a Access) {
	p.inUse.mu.Lock()
	defer p.inUse.mu.Unlock()
	if old := p.access.Swap(&a); slices.Equal(old.Allowed, a.Allowed) && slices.Equal(old.Ceiling, a.Ceiling) {
		return
	}
	p.names.enterAllowed(a.Allowed)
	for r, cut := range p.inUse.cuts {
		if !a.stillAllows(r) {
			cut(errWithdrawn)
		}
	}
}

// use returns a context that ends with the Proxy, with done, or once the route is no longer allowed.
func (p *Proxy) use(r *route) (_ context.Context, done func()) {
	ctx, cut := context.WithCancelCause(p.ctx)
	p.inUse.mu.Lock()
	defer p.inUse.mu.Unlock()
	p.inUse.cuts[r] = cut
	if !p.Access().stillAllows(r) { // The lists have changed while the name was being resolved.
		cut(errWithdrawn)
	}
	return ctx, func() {
		p.inUse.mu.Lock()
		defer p.inUse.mu.Unlock()
		delete(p.inUse.cuts, r)
		cut(nil)
	}
}
