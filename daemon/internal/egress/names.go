package egress

import (
	"container/list"
	"context"
	"encoding/binary"
	"errors"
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

// names is the table of the names that a sandbox has looked up. Once it is full, a new name takes
// the address of the one that has gone unused for longest.
type names struct {
	mu     sync.Mutex
	byHost map[hosts.Host]*name
	all    []*name   // all[i] has the address i+1 of fakeAddrs
	byUse  list.List // the indexes of all, from the least recently used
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
	i := len(t.all)
	if i < maxNames {
		t.all = append(t.all, nil)
	} else {
		i, _ = t.byUse.Remove(t.byUse.Front()).(int)
		delete(t.byHost, t.all[i].host)
	}
	fakeAddr := fakeAddrs.Addr().As4()
	binary.BigEndian.PutUint16(fakeAddr[2:], uint16(i+1))
	n := &name{host: host, fakeAddr: netip.AddrFrom4(fakeAddr), use: t.byUse.PushBack(i)}
	t.byHost[host], t.all[i] = n, n
	return n
}

// behind returns the name whose fake address is addr, or nil.
func (t *names) behind(addr netip.Addr) *name {
	if !fakeAddrs.Contains(addr) {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i := int(binary.BigEndian.Uint16(addr.AsSlice()[2:])) - 1
	if i < 0 || i >= len(t.all) {
		return nil
	}
	t.byUse.MoveToBack(t.all[i].use)
	return t.all[i]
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
