package egress

import (
	"container/list"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
)

const (
	maxNames = 16_384
	// resolvedFor is how long a name's addresses are cached, and also the TTL of its fake address.
	resolvedFor = time.Minute
	// Behind an upstream proxy, there may be no resolver that knows the internet.
	resolveTimeout, resolveTimeoutUpstream = 10 * time.Second, 2 * time.Second
)

// fakeAddrs is the range of the fake addresses. It is reserved for benchmarks, and routed nowhere.
var fakeAddrs = netip.MustParsePrefix("198.18.0.0/16")

// names is the table of the names that a sandbox has looked up. Once it is full, it forgets the one that has gone unused for longest.
// An address follows from its name, so one that a process remembers from before a fork or a restart does not lead to another host.
type names struct {
	mu     sync.Mutex
	byHost map[hosts.Host]*name
	byAddr map[netip.Addr]*name
	byUse  list.List // each *name, from the least recently used
}

type name struct {
	host     hosts.Host
	fakeAddr netip.Addr
	use      *list.Element

	resolving  sync.Mutex
	resolvedAt time.Time
	addrs      []netip.Addr
	err        error
}

// enter returns the entry for host, and adds it if necessary.
func (t *names) enter(host hosts.Host) *name {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byHost[host]; n != nil {
		t.byUse.MoveToBack(n.use)
		return n
	}
	if len(t.byHost) == maxNames {
		oldest, _ := t.byUse.Remove(t.byUse.Front()).(*name)
		delete(t.byHost, oldest.host)
		delete(t.byAddr, oldest.fakeAddr)
	}
	n := &name{host: host}
	for i := crc32.ChecksumIEEE([]byte(host)); !n.fakeAddr.IsValid() || t.byAddr[n.fakeAddr] != nil; i++ {
		fakeAddr := fakeAddrs.Addr().As4()
		binary.BigEndian.PutUint16(fakeAddr[2:], uint16(1+i%0xfffe))
		n.fakeAddr = netip.AddrFrom4(fakeAddr)
	}
	n.use, t.byHost[host], t.byAddr[n.fakeAddr] = t.byUse.PushBack(n), n, n
	return n
}

// enterAllowed adds the hosts that a list names in full, so that their addresses work before any lookup.
func (t *names) enterAllowed(allowed hosts.List) {
	for _, pattern := range allowed {
		if _, isAddr := pattern.Host.Addr(); !isAddr && !strings.ContainsAny(string(pattern.Host), "*/") {
			t.enter(pattern.Host)
		}
	}
}

// behind returns the name whose fake address is addr, or nil.
func (t *names) behind(addr netip.Addr) *name {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.byAddr[addr]
	if n != nil {
		t.byUse.MoveToBack(n.use)
	}
	return n
}

// resolve returns the real addresses of an allowed name, IPv4 first.
func (p *Proxy) resolve(n *name, timeout time.Duration) ([]netip.Addr, error) {
	n.resolving.Lock()
	defer n.resolving.Unlock()
	// A failure is cached only if there is an upstream proxy to fall back on.
	if time.Since(n.resolvedAt) < resolvedFor && (n.err == nil || timeout == resolveTimeoutUpstream) {
		return n.addrs, n.err
	}
	ctx, cancel := context.WithTimeout(p.ctx, timeout)
	defer cancel()
	asked := string(n.host)
	if strings.Contains(asked, ".") {
		asked += "." // Otherwise the host's search domains would turn it into other names.
	}
	found, err := p.outside.Resolve(ctx, asked)
	n.addrs, n.err, n.resolvedAt = nil, err, time.Now()
	for _, addr := range found {
		n.addrs = append(n.addrs, addr.Unmap())
	}
	slices.SortStableFunc(n.addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return n.addrs, err
}

// lookUp answers a DNS query. It returns nil if query is not one.
func (p *Proxy) lookUp(query []byte) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	q, err := parser.Question()
	if err != nil {
		return nil
	}
	response := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: header.ID, Response: true, RecursionDesired: header.RecursionDesired, RecursionAvailable: true},
		Questions: []dnsmessage.Question{q},
	}
	var fakeAddr netip.Addr
	if fakeAddr, response.RCode = p.fakeAddrFor(q); fakeAddr.IsValid() {
		response.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: q.Name, Class: dnsmessage.ClassINET, TTL: uint32(resolvedFor.Seconds())},
			Body:   &dnsmessage.AResource{A: fakeAddr.As4()},
		}}
	}
	packed, _ := response.Pack() // nil if the name cannot be written back
	return packed
}

// fakeAddrFor returns the fake address that answers a question. A name that is not allowed gets one too: the connection
// that follows reveals the port, and gives the program a clearer error.
func (p *Proxy) fakeAddrFor(q dnsmessage.Question) (netip.Addr, dnsmessage.RCode) {
	host, ok := hosts.Name(q.Name.String())
	switch {
	case !ok, strings.HasSuffix(string(host), ".invalid"), strings.HasSuffix(string(host), ".arpa") && q.Type == dnsmessage.TypePTR:
		return netip.Addr{}, dnsmessage.RCodeNameError
	case q.Type != dnsmessage.TypeA:
		return netip.Addr{}, dnsmessage.RCodeSuccess
	case host == hosts.Localhost, strings.HasSuffix(string(host), ".localhost"):
		return loopback[0], dnsmessage.RCodeSuccess
	}
	n := p.names.enter(host)
	if !p.Access().Allowed.AllowsHost(host) {
		p.stats.denyLookup(host)
		return n.fakeAddr, dnsmessage.RCodeSuccess
	}
	// Any error recurs when the job connects.
	if upstream, _ := p.upstreamFor(hosts.Endpoint{Host: host, Port: 443}); upstream != nil {
		return n.fakeAddr, dnsmessage.RCodeSuccess
	}
	_, err := p.resolve(n, resolveTimeout)
	if err == nil {
		return n.fakeAddr, dnsmessage.RCodeSuccess
	}
	p.stats.allowFailed(hosts.Endpoint{Host: host}, publicMessage(err))
	if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound {
		return netip.Addr{}, dnsmessage.RCodeNameError
	}
	return netip.Addr{}, dnsmessage.RCodeServerFailure
}
