package egress

import (
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/mux/muxtest"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world is a made-up network around a Proxy. Whatever that dials leads to server, on the loopback.
type world struct {
	allowed, ceiling string            // lists, by spaces
	zone             map[string]string // each name's addresses, likewise
	own, down        string            // an address of the host, and one at which nothing listens
	upstream         httpproxy.Config
	secrets          secret.Set
	server           string
	roots            *x509.CertPool

	t     *testing.T
	proxy *Proxy
	guest *mux.Mux

	mu                sync.Mutex
	resolved, dialled []string
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal(t *testing.T, what, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// listen serves each connection on the loopback, and returns the address.
func listen(t *testing.T, serve func(net.Conn)) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() { defer conn.Close(); serve(conn) }()
		}
	}()
	return listener.Addr().String()
}

func greet(conn net.Conn) { _, _ = io.WriteString(conn, "hello") }

func addrsOf(text string) (all []netip.Addr) {
	for field := range strings.FieldsSeq(text) {
		all = append(all, netip.MustParseAddr(field))
	}
	return all
}

// access parses lists whose entries are separated by spaces.
func access(allowed, ceiling string) Access {
	return Access{Allowed: hosts.ParseList(strings.Fields(allowed)), Ceiling: hosts.ParseList(strings.Fields(ceiling))}
}

func (w *world) start(t *testing.T) *world {
	t.Helper()
	w.t = t
	if w.server == "" {
		w.server = listen(t, greet)
	}
	var err error
	w.proxy, err = New(Rules{Access: access(w.allowed, w.ceiling), Secrets: w.secrets}, Outside{
		Resolve: w.resolve, Dial: w.dial, Own: func() ([]netip.Addr, error) { return addrsOf(w.own), nil },
		Upstream: func(u *url.URL) (*url.URL, error) { return w.upstream.ProxyFunc()(u) }, Roots: w.roots,
	})
	check(t, err)
	t.Cleanup(w.proxy.Close)
	w.guest, _ = muxtest.Pair(t, w.proxy.Serve)
	return w
}

func (w *world) resolve(_ context.Context, name string) ([]netip.Addr, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.resolved = append(w.resolved, name)
	if addrs := addrsOf(w.zone[strings.TrimSuffix(name, ".")]); addrs != nil {
		return addrs, nil
	}
	return nil, &net.DNSError{Name: name, Server: "the operator's own", IsNotFound: true}
}

func (w *world) dial(_ context.Context, address string) (net.Conn, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dialled = append(w.dialled, address)
	if strings.HasPrefix(address, w.down+":") {
		return nil, unix.ECONNREFUSED
	}
	return net.Dial("tcp", w.server)
}

// traffic is all that has left the proxy.
func (w *world) traffic() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return fmt.Sprint(w.resolved, w.dialled)
}

func (w *world) call(c *guestproto.Call) (*mux.Stream, guestproto.Reply) {
	s, answer, err := w.guest.Call(wire.Encode(c))
	check(w.t, err)
	reply, err := wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
	check(w.t, err)
	return s, reply
}

func (w *world) ask(name string, kind dnsmessage.Type) (response dnsmessage.Message) {
	query, err := (&dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: kind, Class: dnsmessage.ClassINET}}}).Pack()
	check(w.t, err)
	s, reply := w.call(&guestproto.Call{Purpose: guestproto.PurposeLookup, Query: string(query)})
	s.Close()
	check(w.t, response.Unpack([]byte(reply.Response)))
	return response
}

// connect does as a job's program and its guest agent would.
func (w *world) connect(to string) (*mux.Stream, error) {
	p, err := hosts.Parse(to)
	check(w.t, err)
	addr, isAddr := p.Host.Addr()
	if !isAddr {
		response := w.ask(string(p.Host), dnsmessage.TypeA)
		if len(response.Answers) == 0 {
			return nil, fmt.Errorf("%v", response.RCode)
		}
		a, _ := response.Answers[0].Body.(*dnsmessage.AResource)
		addr = netip.AddrFrom4(a.A)
	}
	s, reply := w.call(&guestproto.Call{Purpose: guestproto.PurposeConnect, Address: string(addr.AsSlice()), Port: int(p.Port)})
	if reply.Refused {
		s.Close()
		return nil, unix.ECONNREFUSED
	}
	return s, nil
}

// hear returns what a server says, or why there is none.
func (w *world) hear(to string) string {
	s, err := w.connect(to)
	if err != nil {
		return err.Error()
	}
	defer s.Close()
	text, err := io.ReadAll(s)
	check(w.t, err)
	return string(text)
}
