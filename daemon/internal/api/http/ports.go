package http

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// port proxies /sandboxes/ID/ports/PORT/PATH. That is on the API's origin, so it is for programs, and shows no page.
func (x exchange) port() error {
	if x.r.Header.Get("Sec-Fetch-Site") != "" && !slices.Contains(x.server.settings.Load().AllowedOrigins, x.r.Header.Get("Origin")) {
		return fault.New(rpc.CodeUnauthorized, "POST /sandboxes/ID/links returns an address for a browser", "a sandbox's pages are not shown on the API's origin")
	}
	port, err := strconv.Atoi(x.r.PathValue("port"))
	if err != nil {
		return fault.Invalid("port", "%.80q is not a number", x.r.PathValue("port"))
	}
	id := rpc.SandboxID(x.r.PathValue("id"))
	sandbox, refusal := x.ReachPort(x.r.Context(), id, port)
	if refusal != nil {
		return refusal
	}
	const prefixSegments = 5 // The first is empty.
	rest := strings.SplitN(x.r.URL.EscapedPath(), "/", prefixSegments+1)[prefixSegments]
	inner := &url.URL{Scheme: "http", Host: "localhost:" + strconv.Itoa(port), Path: "/" + x.r.PathValue("path"), RawPath: "/" + rest}
	prefix := "/sandboxes/" + string(id) + "/ports/" + strconv.Itoa(port)
	return portProxy{
		sandbox: sandbox, port: port,
		rewrite: func(r *httputil.ProxyRequest) {
			r.Out.Host, r.Out.URL.Path, r.Out.URL.RawPath = inner.Host, inner.Path, inner.RawPath
			for _, name := range []string{"Authorization", "X-Internal-Token", "Cookie"} {
				r.Out.Header.Del(name)
			}
			r.Out.Header.Set("X-Forwarded-Prefix", prefix)
		},
		confine: func(response *http.Response) {
			disown(response.Header)
			confineLocation(response.Header, inner, prefix)
		},
	}.serve(x.w, x.r)
}

// originHeaders are those with which a response could change what a client holds or believes of the API's origin.
var originHeaders = []string{
	"Set-Cookie", "Clear-Site-Data", "Service-Worker-Allowed", "Strict-Transport-Security", "Alt-Svc", "Nel", "Report-To", "Reporting-Endpoints",
	"Refresh", "Www-Authenticate", "Cache-Control",
}

// disown keeps a response from speaking for the API's origin. A browser that shows it after all gives it an opaque origin, and runs no script.
func disown(h http.Header) {
	for name := range h {
		if slices.Contains(originHeaders, name) || strings.HasPrefix(name, "Access-Control-") {
			delete(h, name)
		}
	}
	h.Set("Content-Security-Policy", "sandbox")
}

// confineLocation keeps a redirect beneath prefix. Any other gets another header, since a client would follow it to the API with its own rights.
func confineLocation(h http.Header, inner *url.URL, prefix string) {
	location, has := h["Location"]
	if !has {
		return
	}
	h.Del("Location")
	to, err := inner.Parse(location[0])
	if err != nil || !isLoopback(to.Hostname()) || to.Port() != inner.Port() || slices.Contains(strings.Split(to.Path, "/"), "..") {
		h.Set("X-Sandbox-Location", location[0])
		return
	}
	h.Set("Location", prefix+to.RequestURI())
}
