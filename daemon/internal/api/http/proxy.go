package http

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxResponseHeaderBytes bounds what a sandbox can have the daemon hold for one request.
const maxResponseHeaderBytes = 4 * maxHeaderBytes

// frontProxyHeaders would have a proxy in front of the daemon serve one of its own files or routes, or cache the response.
var frontProxyHeaders = []string{"X-Accel-Redirect", "X-Accel-Expires", "X-Sendfile", "X-Lighttpd-Send-File"}

// A portProxy forwards a request to a port of a sandbox, with upgrades and with streaming both ways.
// It knows nothing of how the request has named the port, or of who may send it.
type portProxy struct {
	sandbox *live.Sandbox
	port    int
	// rewrite changes the request for the sandbox, and must take out our credentials.
	rewrite func(*httputil.ProxyRequest)
	// confine changes the headers of the sandbox's response.
	confine func(*http.Response)
}

// serve answers the request, or returns an error without having written anything.
// Each request has a connection of its own, since one that waited in a pool would keep the sandbox from being idle.
func (p portProxy) serve(w http.ResponseWriter, r *http.Request) (failure error) {
	conn, err := p.sandbox.Dial(r.Context(), p.port)
	if rpc.CodeOf(err) == rpc.CodeConflict {
		return web.WithStatus(http.StatusBadGateway, err)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(conn.Awake, func() { conn.Close() })()
	transport := &http.Transport{
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxResponseHeaderBytes,
	}
	w.Header()["Content-Type"] = nil                     // Otherwise a type would be guessed.
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1 and HTTP/2 both support it.
	(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", conn.RemoteAddr().String(), r.In.URL.RawQuery
			p.rewrite(r)
		},
		// With the request's own context, the ReverseProxy sees no 1xx response. It would pass on their headers unchecked.
		Transport: roundTripper(func(out *http.Request) (*http.Response, error) {
			return transport.RoundTrip(out.WithContext(r.Context()))
		}),
		ModifyResponse: func(response *http.Response) error {
			for _, name := range frontProxyHeaders {
				response.Header.Del(name)
			}
			p.confine(response)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			failure = web.WithStatus(http.StatusBadGateway, fault.New(rpc.CodeConflict, "the server must speak HTTP/1 without TLS",
				"port %d of the sandbox %s has not answered the request: %s", p.port, p.sandbox.ID, fault.Clip(err.Error())))
		},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0), // It would log what the sandbox sends.
	}).ServeHTTP(w, r)
	return failure
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }
