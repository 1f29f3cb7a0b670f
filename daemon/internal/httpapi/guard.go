package httpapi

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// Listen opens HOST:PORT, which must be on the loopback. No host means 127.0.0.1.
func Listen(ctx context.Context, address string) (net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("%q is not HOST:PORT", address)
	}
	if host == "" || host == "localhost" {
		host = "127.0.0.1"
	}
	if !isLoopback(host) {
		return nil, fmt.Errorf("%s is not on the loopback, and HTTP has no authentication: use 127.0.0.1 or [::1]", address)
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false) // whose sockets sock_diag reports differently
	return config.Listen(ctx, "tcp", net.JoinHostPort(host, port))
}

func isLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

type strangerKey struct{}

// identify notes in a connection's context why it is not our own user's, if it is not.
func identify(ctx context.Context, conn net.Conn) context.Context {
	uid, err := peerUID(conn)
	if err == nil && uid != os.Geteuid() {
		err = fmt.Errorf("uid %d is not the server's", uid)
	}
	return context.WithValue(ctx, strangerKey{}, err)
}

// guard refuses other users, and what a web page in our own user's browser could send.
func guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		stranger, _ := r.Context().Value(strangerKey{}).(error)
		switch origin := r.Header.Get("Origin"); {
		case stranger != nil:
			fail(w, fault.New(rpc.CodeUnauthorized, "other users call the Unix socket", "HTTP serves only the daemon's own user: %v", stranger))
		case !isLoopback((&url.URL{Host: r.Host}).Hostname()): // a name that was rebound to us
			fail(w, fault.New(rpc.CodeUnauthorized, "call 127.0.0.1 or localhost", "the Host %.80q is not this machine", r.Host))
		case origin != "" && origin != "http://"+r.Host:
			fail(w, fault.New(rpc.CodeUnauthorized, "", "requests from the Origin %.80q are refused", origin))
		default:
			next.ServeHTTP(w, r)
		}
	})
}
