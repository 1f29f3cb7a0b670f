package egress

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
)

// Bounds on what one of a job's connections costs the daemon.
const (
	maxHeaderBytes = 64 << 10
	maxRequests    = 32
	receiveBuffer  = 256 << 10
)

var bounds = &http.HTTP2Config{MaxConcurrentStreams: maxRequests, MaxReceiveBufferPerConnection: 4 * receiveBuffer, MaxReceiveBufferPerStream: receiveBuffer}

// secretsFor returns the secrets that may be sent to an endpoint.
func (p *Proxy) secretsFor(e hosts.Endpoint) (set secret.Set) {
	for _, s := range p.secrets {
		list := hosts.ParseList(s.Hosts)
		if slices.ContainsFunc(e.Host.Aliases(), func(h hosts.Host) bool { return list.Allows(hosts.Endpoint{Host: h, Port: e.Port}) }) {
			set = append(set, s)
		}
	}
	return set
}

// An injector terminates one of the job's TLS connections, and forwards its requests with the secrets' real values.
type injector struct {
	*Proxy
	route    *route
	secrets  secret.Set
	counters *counters
}

var quiet = log.New(io.Discard, "", 0) // Package http would log what the job sends.

// serve takes over the job's stream and the connection that has been made to the server.
func (in *injector) serve(ctx context.Context, s *mux.Stream, server net.Conn) {
	defer server.Close()
	dialled := make(chan net.Conn, 1)
	dialled <- server
	transport := byVersion{in.transport(dialled, false), in.transport(dialled, true)}
	defer transport.one.CloseIdleConnections()
	defer transport.two.CloseIdleConnections()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	front := &http.Server{ //nolint:gosec // no timeouts: the job's own ends it
		Handler: in.handler(transport), BaseContext: func(net.Listener) context.Context { return ctx },
		TLSConfig:      &tls.Config{GetCertificate: in.authority.certificateFor(in.route.Host), MinVersion: tls.VersionTLS12},
		MaxHeaderBytes: maxHeaderBytes, HTTP2: bounds, ErrorLog: quiet,
	}
	// Package http needs deadlines, which a pipe has and a stream does not.
	ours, theirs := net.Pipe()
	defer context.AfterFunc(ctx, func() { ours.Close() })()
	defer front.Close()
	_ = front.ServeTLS(&oneConn{conn: theirs}, "", "") // It returns at the second Accept, and leaves the connection served.
	s.Bridge(counted{ours, in.counters})
}

func (in *injector) transport(dialled <-chan net.Conn, http2 bool) *http.Transport {
	return &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			select {
			case conn := <-dialled:
				return conn, nil
			default:
				return in.dialAnother(ctx)
			}
		},
		TLSClientConfig:     &tls.Config{RootCAs: in.outside.Roots, MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout: dialTimeout, ExpectContinueTimeout: time.Second, MaxResponseHeaderBytes: 16 * maxHeaderBytes,
		ForceAttemptHTTP2: http2, DisableCompression: true, MaxConnsPerHost: maxRequests, HTTP2: bounds,
	}
}

// dialAnother opens another connection for concurrent requests to an HTTP/1 server. It counts as one of the job's.
func (in *injector) dialAnother(ctx context.Context) (net.Conn, error) {
	if !in.slots.TryAcquire(1) {
		return nil, guestproto.ErrTooManyConnections
	}
	free := sync.OnceFunc(func() { in.slots.Release(1) })
	conn, err := in.dial(ctx, in.route)
	if err != nil {
		free()
		return nil, err
	}
	return slotted{conn, free}, nil
}

type slotted struct {
	net.Conn
	free func()
}

func (c slotted) Close() error {
	defer c.free()
	return c.Conn.Close()
}

// byVersion offers a server HTTP/2 only if the job speaks HTTP/2, because an upgrade needs HTTP/1.
type byVersion struct{ one, two *http.Transport }

func (t byVersion) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.ProtoMajor == 2 {
		return t.two.RoundTrip(r)
	}
	return t.one.RoundTrip(r)
}

func (in *injector) handler(transport http.RoundTripper) http.Handler {
	forward := &httputil.ReverseProxy{
		Transport: transport, Rewrite: in.rewrite, FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() == nil {
				in.counters.fail(publicMessage(err))
			}
			http.Error(w, "agent-runner: "+in.Proxy.secrets.Mask(publicMessage(err)), http.StatusBadGateway)
		},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Host = cmp.Or(r.Host, in.route.String()) // HTTP/1.0 need not send a Host.
		switch {
		// A server for many sites would hand the secret to another site.
		case !slices.Contains(in.route.Host.Aliases(), hostOf(r)):
			http.Error(w, "agent-runner: this connection is for "+string(in.route.Host), http.StatusMisdirectedRequest)
		case r.Method == http.MethodConnect, strings.EqualFold(r.Method, http.MethodTrace), strings.EqualFold(r.Method, "TRACK"):
			http.Error(w, "agent-runner: that method would show or pass on the request's secrets", http.StatusMethodNotAllowed)
		default:
			w.Header()["Content-Type"] = nil                     // Otherwise a type would be guessed.
			_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1 and HTTP/2 both support it.
			forward.ServeHTTP(w, r)
		}
	})
}

func hostOf(r *http.Request) hosts.Host {
	p, _ := hosts.Parse(r.Host) // After an error, the empty Host matches nothing.
	return p.Host
}

func (in *injector) rewrite(r *httputil.ProxyRequest) {
	// The Transport dials the route whatever this URL says, but checks the server's certificate against the URL.
	r.Out.URL.Scheme, r.Out.URL.Host = "https", hosts.Endpoint{Host: hostOf(r.In), Port: in.route.Port}.String()
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	// Restore the headers that the ReverseProxy has dropped.
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[name]; values != nil {
			r.Out.Header[name] = slices.Clone(values)
		}
	}
	var pairs []string
	for _, s := range in.secrets {
		pairs = append(pairs, secret.Placeholder(s.Env), s.Value)
	}
	values := strings.NewReplacer(pairs...)
	for _, header := range r.Out.Header {
		for i := range header {
			header[i] = substitute(header[i], values)
		}
	}
}

// substitute replaces the placeholders in a header's value, also inside Basic credentials.
func substitute(header string, values *strings.Replacer) string {
	if scheme, encoded, _ := strings.Cut(header, " "); strings.EqualFold(scheme, "Basic") {
		if decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded)); err == nil {
			return scheme + " " + base64.StdEncoding.EncodeToString([]byte(values.Replace(string(decoded))))
		}
	}
	return values.Replace(header)
}

// oneConn is a listener that has a single connection.
type oneConn struct {
	conn     net.Conn
	accepted bool
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.accepted {
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l.conn, nil
}

// Close leaves the connection open, as the Close of any listener does.
func (l *oneConn) Close() error { return nil }

func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }

// An authority is one job's or one live sandbox's certificate authority. Only that sandbox and its forks trust it.
type authority struct {
	certificate  *x509.Certificate
	key, leafKey *ecdsa.PrivateKey
	pem          string
}

// The authority outlasts any sandbox, since a running program never reads it again. Each connection gets a new leaf.
const authorityYears, leafYears = 20, 1

// template returns a certificate template that is valid even by a clock that is a little off.
func template(name string, years int) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: now.AddDate(0, 0, -1), NotAfter: now.AddDate(years, 0, 0), BasicConstraintsValid: true}
}

// NewAuthorityKey returns the private key of an authority that is to outlast its Proxy.
func NewAuthorityKey() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return key.Bytes()
}

func newAuthority(rawKey []byte) (_ *authority, err error) {
	if rawKey == nil {
		if rawKey, err = NewAuthorityKey(); err != nil {
			return nil, err
		}
	}
	key, errKey := ecdsa.ParseRawPrivateKey(elliptic.P256(), rawKey)
	leafKey, errLeaf := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err := errors.Join(errKey, errLeaf); err != nil {
		return nil, err
	}
	own := template("agent-runner, for one job", authorityYears)
	own.IsCA, own.MaxPathLenZero, own.KeyUsage = true, true, x509.KeyUsageCertSign
	der, err := x509.CreateCertificate(rand.Reader, own, own, key.Public(), key)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	return &authority{certificate, key, leafKey, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))}, err
}

// certificateFor returns a GetCertificate function for the host that the job connected to, whatever the SNI says.
func (a *authority) certificateFor(host hosts.Host) func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		leaf := template("agent-runner", leafYears)
		leaf.KeyUsage, leaf.ExtKeyUsage = x509.KeyUsageDigitalSignature, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		for _, alias := range host.Aliases() {
			if addr, isAddr := alias.Addr(); isAddr {
				leaf.IPAddresses = append(leaf.IPAddresses, addr.AsSlice())
			} else {
				leaf.DNSNames = append(leaf.DNSNames, string(alias))
			}
		}
		der, err := x509.CreateCertificate(rand.Reader, leaf, a.certificate, a.leafKey.Public(), a.key)
		return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}, err
	}
}
