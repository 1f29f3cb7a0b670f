// Package egress is the proxy for a job's outbound connections. It takes the streams that a guest opens, trusts nothing
// that they say, and judges each against the job's allowed hosts.
//
// A job never learns a real address. Each name that it looks up gets a fake address, by which the proxy recognises a
// later connection to that name. Only an allowed name is resolved, and only an address that has been checked is
// dialled.
package egress

import (
	"context"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/sync/semaphore"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys/tcpsock"
	"github.com/agent-runner/agent-runner/rpc"
)

// Outside is everything that a Proxy uses of the host's network. Tests replace it.
type Outside struct {
	Resolve func(ctx context.Context, name string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, address string) (net.Conn, error)
	// Own returns the host's own addresses, a connection to which would bypass its firewall.
	Own func() ([]netip.Addr, error)
	// Upstream returns the proxy for an https URL, or nil.
	Upstream func(*url.URL) (*url.URL, error)
	// Roots are the trusted certificate authorities. Nil means those of the system.
	Roots *x509.CertPool
}

// Host returns the host's real network, with the upstream proxy that this process's environment names.
func Host() Outside {
	dialer := net.Dialer{Control: tcpsock.MarkRelayed}
	resolver := net.Resolver{PreferGo: true} // The C library would not find a name with a final dot in /etc/hosts.
	return Outside{
		Resolve: func(ctx context.Context, name string) ([]netip.Addr, error) {
			return resolver.LookupNetIP(ctx, "ip", name)
		},
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return dialer.DialContext(ctx, "tcp", address)
		},
		Own: ownAddresses, Upstream: httpproxy.FromEnvironment().ProxyFunc(),
	}
}

func ownAddresses() (own []netip.Addr, _ error) {
	all, err := net.InterfaceAddrs()
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own, err
}

// Rules say what one job may reach.
type Rules struct {
	// Allowed is the request's list, which lies within the operator's Ceiling.
	Allowed, Ceiling hosts.List
	Secrets          secret.Set
	// SSHKey, if not nil, is the key that the job's SSH agent signs with.
	SSHKey ssh.Signer
	// Runner, if not nil, serves the API to the job on a connection, and closes the connection.
	Runner func(net.Conn)
}

// flushTimeout bounds how long the proxy keeps sending what a job wrote just before it ended.
const flushTimeout = 2 * time.Second

// A Proxy serves the connections of one job.
type Proxy struct {
	Rules
	outside   Outside
	own       func() ([]netip.Addr, error)
	names     names
	stats     connStats
	authority *authority // nil if no secret has hosts

	ctx     context.Context //nolint:containedctx // it ends with Close
	cancel  context.CancelFunc
	slots   *semaphore.Weighted // one for each connection that is being served
	serving sync.WaitGroup
}

// New returns a Proxy, which must be closed.
func New(rules Rules, outside Outside) (_ *Proxy, err error) {
	p := &Proxy{Rules: rules, outside: outside, own: sync.OnceValues(outside.Own), slots: semaphore.NewWeighted(2 * guestproto.MaxConnections)}
	p.names.byHost = map[hosts.Host]*name{}
	if slices.ContainsFunc(rules.Secrets, func(s rpc.Secret) bool { return len(s.Hosts) > 0 }) {
		if p.authority, err = newAuthority(); err != nil {
			return nil, err
		}
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p, nil
}

// Authority returns the CA certificate that the sandbox must trust, in PEM, or "" if there is none.
func (p *Proxy) Authority() string {
	if p.authority == nil {
		return ""
	}
	return p.authority.pem
}

// Serve takes a stream that the guest has opened, and returns at once.
func (p *Proxy) Serve(s *mux.Stream, request []byte) {
	if !p.slots.TryAcquire(1) { // The guest abandons streams faster than their servers accept the data.
		go refuse(s)
		return
	}
	p.serving.Go(func() {
		defer p.slots.Release(1)
		defer s.Close()
		call, _ := wire.Parse[guestproto.Call](wire.Frame{Payload: request}) // A malformed call has no purpose, and is refused.
		addr, isAddr := netip.AddrFromSlice([]byte(call.Address))
		to, isEndpoint := netip.AddrPortFrom(addr.Unmap(), uint16(call.Port)), isAddr && call.Port > 0 && call.Port <= 0xffff
		switch {
		case call.Purpose == guestproto.PurposeConnect && isEndpoint:
			p.connect(s, to)
		case call.Purpose == guestproto.PurposeRefused && isEndpoint:
			if r, counters := p.admit(to); r != nil {
				counters.fail(guestproto.ErrTooManyConnections.Error())
			}
			answer(s, guestproto.Reply{})
		case call.Purpose == guestproto.PurposeLookup:
			answer(s, guestproto.Reply{Response: string(p.lookUp([]byte(call.Query)))})
		case call.Purpose == guestproto.PurposeSSHAgent && p.SSHKey != nil:
			answer(s, guestproto.Reply{})
			serveSSHAgent(s, p.SSHKey)
		case call.Purpose == guestproto.PurposeRunner && p.Runner != nil:
			serveRunner(s, p.Runner)
		case call.Purpose == guestproto.PurposeOwnPort:
			p.stats.forgetLoopback(uint16(call.Port))
			answer(s, guestproto.Reply{})
		default:
			refuse(s)
		}
	})
}

func answer(s *mux.Stream, reply guestproto.Reply) {
	_ = s.Answer(wire.Encode(&reply)) // The Sandbox reports a lost guest.
}

func refuse(s *mux.Stream) {
	answer(s, guestproto.Reply{Refused: true})
	s.Close()
}

// Close waits for every connection to end, and aborts those that outlast flushTimeout. The guest's streams must have
// been cut.
func (p *Proxy) Close() {
	defer p.cancel()
	defer time.AfterFunc(flushTimeout, p.cancel).Stop()
	p.serving.Wait()
}

// Report lists the connections that the job has made and been refused so far.
func (p *Proxy) Report() rpc.NetworkReport {
	report := p.stats.report(p.names.deniedLookups(), p.hintFor)
	for _, list := range [][]rpc.Connections{report.Allowed, report.Denied} {
		for i := range list {
			c := &list[i]
			c.Host, c.Error, c.Hint = p.Secrets.Mask(c.Host), fault.Clip(p.Secrets.Mask(c.Error)), p.Secrets.Mask(c.Hint)
		}
	}
	return report
}
