package http

import (
	"crypto/subtle"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// linkCookie has a link's token. Over TLS its name has securePrefix, with which no other host can set it.
const linkCookie, securePrefix = "agent_runner_link", "__Host-"

// servePage answers a request for a link's host name. No such request reaches the API, whatever its path and credentials.
func (t *Server) servePage(w http.ResponseWriter, r *http.Request, s *settings, name linkName) {
	g, err := t.admitVisitor(w, r, s, name)
	if err != nil {
		refuseUnread(w, t.reject(w, r, rpc.DoorHTTP, "", err))
		return
	}
	if r.URL.Path == linkPath {
		openLink(w, r, g)
		return
	}
	caller := auth.Caller{Name: store.Caller(g.key), Via: store.Via{Key: g.key, Door: rpc.DoorHTTP, Address: r.RemoteAddr}}
	if err := t.serveAs(caller, w, r, func(w http.ResponseWriter, r *http.Request) {
		if err := t.forwardPage(w, r, s, name, api.Call{Server: t.api, Caller: caller}, g.sandbox); err != nil {
			fail(w, err)
		}
	}); err != nil {
		refuseUnread(w, err)
	}
}

// admitVisitor returns the grant that a request shows, unless a page of another origin has sent it.
func (t *Server) admitVisitor(w http.ResponseWriter, r *http.Request, s *settings, name linkName) (grant, error) {
	if isForeign(r) {
		return grant{}, fault.New(rpc.CodeUnauthorized, "", "a page of another origin may only navigate to a sandbox's page")
	}
	if t.trustsOwnUser(s) {
		if err := requireOwnUID(r); err != nil {
			return grant{}, err
		}
	}
	var tokens []string
	if r.URL.Path == linkPath {
		tokens = r.URL.Query()["token"]
	} else {
		for _, cookie := range slices.Concat(r.CookiesNamed(securePrefix+linkCookie), r.CookiesNamed(linkCookie)) {
			tokens = append(tokens, cookie.Value)
		}
	}
	for _, token := range tokens {
		if g, valid := t.grantIn(s, name, token); valid {
			return g, nil
		}
	}
	return grant{}, unauthenticated(w, fault.New(rpc.CodeUnauthorized, "open a new link, from POST /sandboxes/ID/links", "the request has no valid link"))
}

// isForeign reports whether a page of another origin has sent a request, other than by leading its visitor here.
func isForeign(r *http.Request) bool {
	if origin := r.Header.Get("Origin"); origin != "" && r.Header.Get("Sec-Fetch-Site") != "same-origin" { // A page that hides its referrer has the Origin "null".
		u, err := url.Parse(origin)
		return err != nil || !strings.EqualFold(u.Host, r.Host)
	}
	return isCrossOrigin(r) && (r.Header.Get("Sec-Fetch-Mode") != "navigate" || r.Method != http.MethodGet)
}

// openLink turns a link's token into a cookie for its host alone, which no script can read.
func openLink(w http.ResponseWriter, r *http.Request, g grant) {
	cookie := &http.Cookie{ //nolint:gosec // It is Secure wherever there is TLS.
		Name: linkCookie, Value: r.URL.Query().Get("token"), Path: "/", Expires: g.expires, HttpOnly: true, SameSite: http.SameSiteLaxMode, Secure: web.Scheme(r) == "https",
	}
	if cookie.Secure {
		cookie.Name = securePrefix + linkCookie
	}
	http.SetCookie(w, cookie)
	w.Header().Set("Location", "/")
	w.WriteHeader(http.StatusSeeOther)
}

func (t *Server) forwardPage(w http.ResponseWriter, r *http.Request, s *settings, name linkName, call api.Call, id rpc.SandboxID) error {
	sandbox, refusal := call.ReachPort(r.Context(), id, name.port())
	if refusal != nil {
		return refusal
	}
	if t.nameOf(call.Caller.Key, sandbox, name.port()) != name {
		return fault.New(rpc.CodeNotFound, "open a new link, from POST /sandboxes/ID/links", "the sandbox %s that the link was for has been deleted", id)
	}
	clear(w.Header()) // The page has the headers that its server gives it.
	return portProxy{
		sandbox: sandbox, port: name.port(),
		rewrite: func(r *httputil.ProxyRequest) {
			s.dropCredentials(r.Out.Header)
			r.Out.Header.Set("X-Forwarded-Proto", web.Scheme(r.In))
		},
		confine: func(response *http.Response) {
			confineToHost(response.Header)
			response.Header.Set("Cross-Origin-Resource-Policy", "same-origin")
			response.Header.Add("Content-Security-Policy", strings.Join(append([]string{"frame-ancestors 'self'"}, s.AllowedOrigins...), " "))
		},
	}.serve(w, r)
}

// dropCredentials takes ours out of a request, and leaves those of the sandbox's own application.
func (s *settings) dropCredentials(h http.Header) {
	h.Del("X-Internal-Token")
	h["Authorization"] = slices.DeleteFunc(h["Authorization"], func(value string) bool {
		_, shown, _ := strings.Cut(value, " ")
		shown = strings.TrimSpace(shown)
		return auth.KeyIDOf(shown) != "" || subtle.ConstantTimeCompare(digest(shown), s.token) == 1
	})
	cookies := slices.DeleteFunc(strings.Split(strings.Join(h["Cookie"], "; "), ";"), isLinkCookie)
	h.Del("Cookie")
	if rest := strings.TrimSpace(strings.Join(cookies, ";")); rest != "" {
		h.Set("Cookie", rest)
	}
}

// nameIn returns the name of a cookie or of one of its attributes.
func nameIn(pair string) string {
	name, _, _ := strings.Cut(pair, "=")
	return strings.TrimSpace(name)
}

func isLinkCookie(cookie string) bool {
	return strings.TrimPrefix(nameIn(cookie), securePrefix) == linkCookie
}

// confineToHost holds a response's cookies to its own host, and keeps them from replacing the link's.
func confineToHost(h http.Header) {
	h.Del("Clear-Site-Data") // It reaches the cookies of the whole domain.
	cookies := slices.DeleteFunc(h["Set-Cookie"], isLinkCookie)
	for i, cookie := range cookies {
		parts := strings.Split(cookie, ";")
		attributes := slices.DeleteFunc(parts[1:], func(attribute string) bool { return strings.EqualFold(nameIn(attribute), "Domain") })
		cookies[i] = strings.Join(parts[:1+len(attributes)], ";")
	}
	h["Set-Cookie"] = cookies
}
