package http

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/e2b"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/sys/tcpsock"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxConnections leaves descriptors to the other transports. Further connections wait in the backlog.
	maxConnections = 4096
	minToken       = 16
	maxHeaderBytes = 64 << 10
	// finalReplyTimeout is how long a client gets to read its answer from a runner that stops, or once its key is revoked.
	finalReplyTimeout = 5 * time.Second
)

// A Server is the HTTP transport, listening.
type Server struct {
	api      *api.Server
	listener net.Listener
	local    bool // The listener is on the loopback.
	mux      *http.ServeMux
	e2b      *e2b.Service
	settings atomic.Pointer[settings]
	linkKey  string // It signs the links to sandboxes' ports.

	byKey     windows[rpc.KeyID]
	byAddress windows[netip.Prefix]
}

// settings are the configuration's [http] table, with what its files hold.
type settings struct {
	config.HTTP
	token       []byte // This is the token's digest, or nil if there is no token.
	certificate *tls.Certificate
}

// Open listens on HOST:PORT. No host means 127.0.0.1.
func Open(ctx context.Context, e *api.Server, address string) (*Server, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("%q is not HOST:PORT", address)
	}
	if host == "" || strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	t := &Server{api: e, e2b: e2b.NewService(e), local: isLoopback(host), linkKey: rand.Text()}
	t.mux = t.newMux()
	if err := t.Reconfigure(e.Config()); err != nil {
		return nil, err
	}
	s := t.settings.Load()
	all, err := e.Keys.All()
	if !t.local && s.token == nil && !slices.ContainsFunc(all, func(k rpc.Key) bool { return k.RevokedAt == nil }) {
		return nil, errors.Join(err, fault.New(rpc.CodeUnauthorized, "make a key with `agent-runner key create`, set http.internal_token_file, or use 127.0.0.1",
			"%s is not on the loopback, and HTTP has no authentication", address))
	}
	if !t.local && s.certificate == nil {
		e.Log.Warn("keys cross the network as plain text: set http.tls_cert and http.tls_key")
	}
	listener, err := tcpsock.Listen(ctx, net.JoinHostPort(host, port))
	if err != nil {
		return nil, err
	}
	t.listener = netutil.LimitListener(listener, maxConnections)
	return t, nil
}

// Reconfigure reads the token and the certificate anew. With an error, nothing has changed.
func (t *Server) Reconfigure(c *config.Config) error {
	s := &settings{HTTP: c.HTTP}
	if old := t.settings.Load(); old != nil && (old.Addr != s.Addr || (old.TLSCert == "") != (s.TLSCert == "")) {
		return errors.New("a change to http.addr, or to whether there is TLS, takes a restart")
	}
	if s.InternalTokenFile != "" {
		text, err := os.ReadFile(s.InternalTokenFile)
		token := strings.TrimSpace(strings.TrimPrefix(string(text), "\uFEFF"))
		if err != nil {
			return fmt.Errorf("http.internal_token_file: %w", err)
		} else if len(token) < minToken || strings.ContainsAny(token, "\r\n") {
			return fmt.Errorf("http.internal_token_file: must hold one line of at least %d bytes, as from `openssl rand -hex 32`", minToken)
		}
		s.token = digest(token)
	}
	if s.TLSCert != "" {
		certificate, err := tls.LoadX509KeyPair(s.TLSCert, s.TLSKey)
		if err != nil {
			return fmt.Errorf("http.tls_cert and http.tls_key: %w", err)
		}
		s.certificate = &certificate
	}
	t.settings.Store(s)
	return nil
}

// URL returns the address on which the server listens.
func (t *Server) URL() string {
	if t.settings.Load().certificate != nil {
		return "https://" + t.listener.Addr().String()
	}
	return "http://" + t.listener.Addr().String()
}

// Serve answers requests until ctx ends.
func (t *Server) Serve(ctx context.Context) {
	server := &http.Server{
		Handler: t, ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: maxHeaderBytes,
		HTTP2:    &http.HTTP2Config{MaxConcurrentStreams: maxConnections}, // A client of E2B's has a stream for each command.
		ErrorLog: slog.NewLogLogger(t.api.Log.Handler(), slog.LevelDebug), // Failed handshakes are strangers' doing.
		TLSConfig: &tls.Config{
			MinVersion: tls.VersionTLS12, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return t.settings.Load().certificate, nil },
		},
	}
	go func() { // Serving ends only when the server is closed.
		if t.settings.Load().certificate != nil {
			_ = server.ServeTLS(t.listener, "", "")
		} else {
			_ = server.Serve(t.listener)
		}
	}()
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), finalReplyTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		server.Close()
	}
	t.e2b.Close()
}

type callKey struct{}

func (t *Server) newMux() *http.ServeMux {
	mux := http.NewServeMux()
	for pattern, route := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			call, _ := r.Context().Value(callKey{}).(api.Call)
			held := call.Server.Allowances.Messages.Hold(call.Caller)
			defer held.Release()
			if err := route(exchange{call, t, w, r, held}); errors.Is(err, auth.ErrRevoked) || err != nil && web.Revoked(r.Context()) {
				fail(w, unauthenticated(w, auth.ErrRevoked))
			} else if err != nil {
				fail(w, err)
			}
		})
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		var err error = fault.New(rpc.CodeNotFound, "docs/http.md lists the routes", "there is no route %.20s %.200q", r.Method, r.URL.Path)
		for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodDelete} {
			if _, pattern := mux.Handler(&http.Request{Method: method, Host: r.Host, URL: r.URL}); pattern != "/" {
				w.Header().Add("Allow", method)
				err = web.WithStatus(http.StatusMethodNotAllowed, err)
			}
		}
		fail(w, err)
	})
	return mux
}

func (t *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	s := t.settings.Load()
	if name := linkNameIn(r.Host); name != "" {
		t.servePage(w, r, s, name)
		return
	}
	if visit := e2b.Recognize(r, credential(r) != ""); visit != nil {
		t.serveE2B(w, r, s, visit)
		return
	}
	if s.shareWithOrigin(w.Header(), r) {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	if r.URL.Path == "/health" && (r.Method == http.MethodGet || r.Method == http.MethodHead) {
		web.Respond(w, http.StatusOK, []byte(`{"status":"ok"}`))
		return
	}
	caller, err := t.identify(w, r, s)
	if err == nil {
		err = t.serveAs(caller, w, r, t.mux.ServeHTTP)
	}
	if err != nil {
		refuseUnread(w, err)
	}
}

func refuseUnread(w http.ResponseWriter, err error) {
	dropBody(w)
	fail(w, err)
}

// dropBody lets a request be refused without a wait for its body, however slow a stranger is to send that.
func dropBody(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second)) // Both versions of HTTP support a deadline.
}

// serveAs counts a request against its caller, and handles it for as long as the caller's key is valid.
// With an error it has written nothing.
func (t *Server) serveAs(caller auth.Caller, w http.ResponseWriter, r *http.Request, handle http.HandlerFunc) error {
	connected, refusal := t.api.Connect(caller)
	defer connected.Release()
	if refusal != nil {
		return refusal
	}
	t.serveWhileValid(caller, w, r, handle)
	return nil
}

func (t *Server) serveWhileValid(caller auth.Caller, w http.ResponseWriter, r *http.Request, handle http.HandlerFunc) {
	ctx, cancel := t.api.Keys.WhileValid(r.Context(), caller)
	defer cancel()
	defer web.OnRevocation(ctx, func() { // A client that does not read must not keep its call.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(finalReplyTimeout))
	})()
	handle(w, r.WithContext(context.WithValue(ctx, callKey{}, api.Call{Server: t.api, Caller: caller})))
}
