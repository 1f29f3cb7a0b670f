package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
)

var loopback = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}

// A route is a checked way to reach an endpoint: through the upstream proxy, or directly to one of addrs.
type route struct {
	hosts.Endpoint
	upstream *url.URL
	addrs    []netip.Addr
	// private has those of addrs that may be reached only because the lists name them.
	private []netip.Addr
}

// A denial is the reason why an endpoint may not be reached.
type denial struct {
	// private, if valid, is the non-public address that an allowed name resolved to.
	private netip.Addr
}

func (*denial) Error() string { return "not allowed" }

// endpointOf returns the endpoint that the job means by an address and, for a fake address, the name's entry.
func (p *Proxy) endpointOf(to netip.AddrPort) (hosts.Endpoint, *name) {
	addr := to.Addr()
	if n := p.names.behind(addr); n != nil {
		return hosts.Endpoint{Host: n.host, Port: to.Port()}, n
	}
	if addr.IsUnspecified() { // The kernel takes that for the loopback.
		addr = loopback[0]
	}
	e := hosts.Endpoint{Host: hosts.Host(addr.String()), Port: to.Port()}
	if aliases := e.Host.Aliases(); len(aliases) > 1 {
		// Whichever loopback address a program tries for "localhost", it reaches the one that the request names.
		for _, alias := range slices.Concat([]hosts.Host{hosts.Localhost}, aliases) {
			if named := (hosts.Endpoint{Host: alias, Port: e.Port}); p.Access().Allowed.Names(named) {
				return named, nil
			}
		}
	}
	return e, nil
}

func (p *Proxy) upstreamFor(e hosts.Endpoint) (*url.URL, error) {
	upstream, err := p.outside.Upstream(&url.URL{Scheme: "https", Host: e.String()})
	if err != nil {
		return nil, errors.New("the runner's HTTPS_PROXY is no URL") // err would show the proxy's password.
	}
	return upstream, nil
}

// routeTo decides whether and how an endpoint may be reached. No other code decides that. Its error may be a *denial.
func (p *Proxy) routeTo(e hosts.Endpoint, n *name) (*route, error) {
	access := p.Access()
	if !access.Allowed.Allows(e) {
		return nil, &denial{}
	}
	own, errOwn := p.own.get(p.outside.Own)
	upstream, err := p.upstreamFor(e)
	if err = errors.Join(err, errOwn); err != nil {
		return nil, err
	}
	addrs := loopback
	if addr, isAddr := e.Host.Addr(); isAddr {
		addrs = []netip.Addr{addr}
	} else if n != nil && upstream != nil {
		addrs, _ = p.resolve(n, resolveTimeoutUpstream) // The upstream proxy judges a name that does not resolve here.
	} else if n != nil {
		if addrs, err = p.resolve(n, resolveTimeout); err != nil {
			return nil, err
		}
	}
	r, refused := &route{Endpoint: e, upstream: upstream}, &denial{}
	for _, addr := range addrs {
		switch {
		case hosts.IsPublic(addr) && !slices.Contains(own, addr):
			r.addrs = append(r.addrs, addr)
		case access.isNamed(e, addr):
			r.addrs, r.private = append(r.addrs, addr), append(r.private, addr)
		case !refused.private.IsValid():
			refused.private = addr
		}
	}
	// An upstream proxy could choose any of the addresses, so all of them must be allowed.
	if upstream == nil && len(r.addrs) == 0 || upstream != nil && refused.private.IsValid() {
		return nil, refused
	}
	return r, nil
}

// hintFor says what to allow so that a denied endpoint can be reached.
func (a *Access) hintFor(e hosts.Endpoint, d denial) string {
	const request, operator = "policy.allowed_hosts", "the operator's [network] allowed_hosts"
	literal := hosts.Endpoint{Host: hosts.Host(d.private.String()), Port: e.Port}
	where := request
	if !a.Ceiling.Covers(hosts.Pattern(e)) {
		where += ", and to " + operator
	}
	switch addr, _ := e.Host.Addr(); {
	case d.private.IsValid() && !a.Ceiling.Names(literal):
		return fmt.Sprintf("its address is private or the host's own: add %q to %s", literal, operator)
	case d.private.IsValid():
		return fmt.Sprintf("its address is private, which no wildcard allows: add %q to %s", e, request)
	case addr.IsLoopback():
		return fmt.Sprintf("nothing in the sandbox listens there; for the host's port, add %q to %s", e, where)
	}
	return fmt.Sprintf("add %q to %s", e, where)
}

const (
	dialTimeout = 30 * time.Second
	// maxAttempts is how many of a host's addresses share dialTimeout.
	maxAttempts = 4
	// maxProxyHeader bounds an upstream proxy's answer.
	maxProxyHeader = 16 << 10
)

func (p *Proxy) dial(ctx context.Context, r *route) (_ net.Conn, firstErr error) {
	if r.upstream != nil {
		conn, err := p.dialUpstream(ctx, r)
		if err != nil {
			return nil, errors.New("the upstream proxy: " + publicMessage(err))
		}
		return conn, nil
	}
	share := dialTimeout / time.Duration(min(len(r.addrs), maxAttempts))
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for _, addr := range r.addrs {
		attempt, cancel := context.WithTimeout(ctx, share)
		conn, err := p.outside.Dial(attempt, netip.AddrPortFrom(addr, r.Port).String())
		cancel()
		if err == nil {
			return conn, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, firstErr
}

var proxyPorts = map[string]string{"http": "80", "https": "443"}

// dialUpstream connects through the operator's proxy with CONNECT. The proxy's own address is not checked.
func (p *Proxy) dialUpstream(ctx context.Context, r *route) (net.Conn, error) {
	port, known := proxyPorts[r.upstream.Scheme]
	if !known {
		return nil, fmt.Errorf("its scheme is %q, not http or https", r.upstream.Scheme)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := p.outside.Dial(ctx, net.JoinHostPort(r.upstream.Hostname(), cmp.Or(r.upstream.Port(), port)))
	if err != nil {
		return nil, err
	}
	inTime, conn := context.AfterFunc(ctx, func() { raw.Close() }), raw
	if r.upstream.Scheme == "https" {
		conn = tls.Client(raw, &tls.Config{ServerName: r.upstream.Hostname(), RootCAs: p.outside.Roots, MinVersion: tls.VersionTLS12})
	}
	err = askToConnect(conn, r)
	if !inTime() {
		err = context.Cause(ctx)
	}
	if err != nil {
		raw.Close()
		return nil, err
	}
	return conn, nil
}

func askToConnect(conn net.Conn, r *route) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: r.String()}, Host: r.String(), Header: http.Header{"User-Agent": {"agent-runner"}}}
	if user := r.upstream.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(byteByByte{io.LimitReader(conn, maxProxyHeader)}), request) //nolint:bodyclose // what follows is the server's
	if err == nil && response.StatusCode/100 != 2 {
		err = fmt.Errorf("it answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	return err
}

// byteByByte keeps a bufio.Reader from swallowing the greeting of a server that speaks first.
type byteByByte struct{ io.Reader }

func (r byteByByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
