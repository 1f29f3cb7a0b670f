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
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/sync/semaphore"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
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

// ownAddressesFor is how long the host's own addresses are cached. A host gains addresses while a sandbox runs.
const ownAddressesFor = time.Second

type ownCache struct {
	mu     sync.Mutex
	readAt time.Time
	addrs  []netip.Addr
}

func (c *ownCache) get(read func() ([]netip.Addr, error)) ([]netip.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.readAt) >= ownAddressesFor {
		addrs, err := read()
		if err != nil {
			return nil, err
		}
		c.addrs, c.readAt = addrs, time.Now()
	}
	return c.addrs, nil
}

// Rules say what one job may reach.
type Rules struct {
	Access
	Secrets secret.Set
	// AuthorityKey, unless nil, is from NewAuthorityKey. Proxies with the same are trusted alike.
	AuthorityKey []byte
	// SSHKey, if not nil, is the key that the job's SSH agent signs with.
	SSHKey ssh.Signer
	// Runner, if not nil, serves the API to the job on a connection, and closes the connection.
	Runner func(net.Conn)
}

// flushTimeout bounds how long the proxy keeps sending what a job wrote just before it ended.
const flushTimeout = 2 * time.Second

// A Proxy serves the connections of one sandbox.
type Proxy struct {
	access    atomic.Pointer[Access]
	secrets   secret.Set
	sshKey    ssh.Signer
	runner    func(net.Conn)
	outside   Outside
	own       ownCache
	names     names
	inUse     routesInUse
	stats     connStats
	total     *Tally
	authority *authority // nil if no secret has hosts

	ctx     context.Context //nolint:containedctx // it ends with Close
	cancel  context.CancelFunc
	slots   *semaphore.Weighted // one for each connection that is being served
	serving sync.WaitGroup
}

// New returns a Proxy, which must be closed.
func New(rules Rules, outside Outside) (_ *Proxy, err error) {
	p := &Proxy{secrets: rules.Secrets, sshKey: rules.SSHKey, runner: rules.Runner, outside: outside, slots: semaphore.NewWeighted(2 * guestproto.MaxConnections)}
	p.access.Store(&rules.Access)
	p.names.byHost, p.names.byAddr = map[hosts.Host]*name{}, map[netip.Addr]*name{}
	p.names.enterAllowed(rules.Allowed)
	p.inUse.cuts = map[*route]context.CancelCauseFunc{}
	p.stats.tallies, p.stats.open = map[*Tally]bool{}, map[*counters]bool{}
	p.total = p.Tally()
	if slices.ContainsFunc(rules.Secrets, func(s rpc.Secret) bool { return len(s.Hosts) > 0 }) {
		if p.authority, err = newAuthority(rules.AuthorityKey); err != nil {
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
			if r := p.admit(to); r != nil {
				p.stats.allowFailed(r.Endpoint, guestproto.ErrTooManyConnections.Error())
			}
			answer(s, guestproto.Reply{})
		case call.Purpose == guestproto.PurposeLookup:
			answer(s, guestproto.Reply{Response: string(p.lookUp([]byte(call.Query)))})
		case call.Purpose == guestproto.PurposeSSHAgent && p.sshKey != nil:
			answer(s, guestproto.Reply{})
			serveSSHAgent(s, p.sshKey)
		case call.Purpose == guestproto.PurposeRunner && p.runner != nil:
			serveRunner(s, p.runner)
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

// Report lists all connections that the sandbox has made and been refused so far.
func (p *Proxy) Report() rpc.NetworkReport { return p.total.Report() }
