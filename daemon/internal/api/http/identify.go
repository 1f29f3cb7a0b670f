package http

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/sys/tcpsock"
	"github.com/agent-runner/agent-runner/rpc"
)

// perKey and perAddress say how many requests a minute may come with a key, and from an address without a valid one.
var perKey = map[rpc.KeyKind]int{rpc.KeyPublic: 30, rpc.KeyServer: 1000, rpc.KeyE2B: 60_000}

const perAddress = 30

// identify returns who sends a request, or has recorded why it is refused.
func (t *Server) identify(w http.ResponseWriter, r *http.Request, s *settings) (caller auth.Caller, err error) {
	shown := credential(r)
	var key *rpc.Key
	switch {
	case !s.allowsOrigin(r):
		err = fault.New(rpc.CodeUnauthorized, "the operator can add it to http.allowed_origins", "requests from the Origin %.80q are refused", r.Header.Get("Origin"))
	case shown == "" && t.trustsOwnUser(s):
		err = requireOwnUser(r)
	case s.token != nil && subtle.ConstantTimeCompare(digest(shown), s.token) == 1:
	default:
		if key, err = t.api.Keys.Check(shown); err != nil {
			t.api.Log.Error("cannot read a key", "cause", err)
		}
		if key != nil && key.Kind == rpc.KeyE2B { // Here it could ask for more than [e2b] gives.
			err = unauthenticated(w, fault.New(rpc.CodeUnauthorized, "E2B's clients send it as X-API-KEY", "that key is only for E2B's API"))
		}
		if key == nil {
			err = unauthenticated(w, fault.New(rpc.CodeUnauthorized, "send Authorization: Bearer KEY, or X-Internal-Token", "the request has no valid key or token"))
		}
	}
	if err != nil {
		return caller, t.reject(w, r, rpc.DoorHTTP, auth.KeyIDOf(shown), err)
	}
	if key != nil {
		caller = auth.CallerWith(key)
	}
	caller.Door, caller.Address = rpc.DoorHTTP, r.RemoteAddr
	if key == nil {
		return caller, nil
	}
	return caller, t.countRequest(w, caller, key.Kind)
}

// countRequest refuses a request that is over its key's rate.
func (t *Server) countRequest(w http.ResponseWriter, caller auth.Caller, kind rpc.KeyKind) error {
	usage := t.byKey.take(caller.Key, perKey[kind])
	usage.announce(w.Header())
	if !usage.refused {
		return nil
	}
	refusal := usage.refusal("requests with this key")
	t.record(caller.Entry("request", rpc.OutcomeDeny), refusal, usage.first)
	return refusal
}

func unauthenticated(w http.ResponseWriter, why error) error {
	w.Header().Set("WWW-Authenticate", `Bearer realm="agent-runner"`)
	return web.WithStatus(http.StatusUnauthorized, why)
}

func credential(r *http.Request) string {
	scheme, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		bearer = ""
	}
	return strings.TrimSpace(cmp.Or(r.Header.Get("X-Internal-Token"), bearer))
}

// digest makes the time of a comparison independent of a token's length too.
func digest(token string) []byte {
	sum := sha256.Sum256([]byte(token))
	return sum[:]
}

// reject counts a failure against its address. A valid key from there still
// gets in: behind a proxy all clients have one address, and no key can be guessed.
func (t *Server) reject(w http.ResponseWriter, r *http.Request, door rpc.Door, claimed rpc.KeyID, why error) error {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr) // net/http has written the address.
	addr := peer.Addr().Unmap()
	network, _ := addr.Prefix(min(addr.BitLen(), 64)) // One IPv6 host commonly has a whole /64.
	usage := t.byAddress.take(network, perAddress)
	usage.announce(w.Header())
	if usage.refused {
		why = usage.refusal("failed authentications from this address")
	}
	entry := rpc.AuditEntry{Door: door, Address: r.RemoteAddr, Action: "authenticate", Outcome: rpc.OutcomeDeny, Subject: string(claimed)}
	t.record(entry, fault.From(why, "", ""), !usage.refused || usage.first)
	return why
}

// record counts each refusal, but keeps a flood of them from pushing out the audit log.
func (t *Server) record(entry rpc.AuditEntry, why *rpc.Error, logged bool) {
	entry.Code, entry.Message = why.Code, why.Message
	if logged {
		t.api.Audit.Record(entry)
	} else {
		t.api.Metrics.Denied(entry.Code, entry.Door)
	}
}

type connKey struct{}

// trustsOwnUser reports whether the daemon's own user needs no credential.
func (t *Server) trustsOwnUser(s *settings) bool {
	return t.local && s.token == nil && !t.api.Keys.InUse()
}

// requireOwnUser refuses other users, and what a web page in our own user's browser could send.
func requireOwnUser(r *http.Request) error {
	switch err := requireOwnUID(r); {
	case err != nil:
		return err
	case !isLoopback((&url.URL{Host: r.Host}).Hostname()): // A web page may have rebound its own name to this address.
		return fault.New(rpc.CodeUnauthorized, "call 127.0.0.1 or localhost", "the Host %.80q is not this machine", r.Host)
	case isCrossOrigin(r) && r.Header.Get("Origin") == "": // An image, a script or a link names no Origin.
		return fault.New(rpc.CodeUnauthorized, "a page of http.allowed_origins can use fetch", "requests from a web page of another origin are refused")
	}
	return nil
}

func requireOwnUID(r *http.Request) error {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	uid, err := tcpsock.PeerUID(conn)
	if err == nil && uid != os.Geteuid() {
		err = fmt.Errorf("uid %d is not the server's", uid)
	}
	if err != nil {
		return fault.New(rpc.CodeUnauthorized, "other users call the Unix socket, or have a key", "HTTP serves only the daemon's own user: %v", err)
	}
	return nil
}

// isCrossOrigin reports whether a browser says that a page of another origin has caused a request.
func isCrossOrigin(r *http.Request) bool {
	site := r.Header.Get("Sec-Fetch-Site")
	return site == "cross-site" || site == "same-site"
}

func isLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

func (s *settings) allowsOrigin(r *http.Request) bool {
	origin, own := r.Header.Get("Origin"), "http://"+r.Host
	if r.TLS != nil {
		own = "https://" + r.Host
	}
	return origin == "" || origin == own || slices.Contains(s.AllowedOrigins, origin)
}

// shareWithOrigin sets the CORS headers for an allowed origin, and reports whether the request is a preflight.
func (s *settings) shareWithOrigin(h http.Header, r *http.Request) (preflight bool) {
	h.Set("Vary", "Origin")
	origin := r.Header.Get("Origin")
	if origin == "" || !s.allowsOrigin(r) {
		return false
	}
	h.Set("Access-Control-Allow-Origin", origin)
	if r.Method != http.MethodOptions || r.Header.Get("Access-Control-Request-Method") == "" {
		h.Set("Access-Control-Expose-Headers", "Retry-After, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Content-Disposition, Content-Range")
		return false
	}
	h.Set("Access-Control-Allow-Methods", "GET, POST, DELETE")
	h.Set("Access-Control-Allow-Headers", "Authorization, Content-Type, Last-Event-ID, Range, X-Internal-Token")
	h.Set("Access-Control-Max-Age", "600")
	return true
}

const (
	span = time.Minute
	// maxWindows bounds the memory that a flood from many addresses takes. Further addresses share a window.
	maxWindows = 1 << 16
)

// windows count, for each K, what it has done in the last minute.
type windows[K comparable] struct {
	mu    sync.Mutex
	by    map[K]*window
	swept time.Time
}

type window struct {
	times    []time.Time // the oldest first
	reported time.Time
}

// A usage is the state of a window after a request.
type usage struct {
	limit, remaining int
	// reset is when the oldest request that counts stops counting.
	reset time.Time
	// refused is set if the request was over the limit. first is set for one such request a minute.
	refused, first bool
}

func (all *windows[K]) take(key K, limit int) usage {
	all.mu.Lock()
	defer all.mu.Unlock()
	now := time.Now()
	if now.Sub(all.swept) >= span {
		maps.DeleteFunc(all.by, func(_ K, w *window) bool { return now.Sub(w.times[len(w.times)-1]) >= span })
		all.swept = now
		if all.by == nil {
			all.by = map[K]*window{}
		}
	}
	if all.by[key] == nil && len(all.by) >= maxWindows {
		key = *new(K)
	}
	w := all.by[key]
	if w == nil {
		w = &window{}
		all.by[key] = w
	}
	for len(w.times) > 0 && now.Sub(w.times[0]) >= span {
		w.times = w.times[1:]
	}
	s := usage{limit: limit, refused: len(w.times) >= limit}
	if !s.refused {
		w.times = append(w.times, now)
	} else if s.first = now.Sub(w.reported) >= span; s.first {
		w.reported = now
	}
	s.remaining, s.reset = limit-len(w.times), w.times[0].Add(span)
	return s
}

// announce sets the rate limit's headers. It rounds up, so that a request at the time it gives is not early.
func (s usage) announce(h http.Header) {
	h["X-RateLimit-Limit"] = []string{strconv.Itoa(s.limit)}
	h["X-RateLimit-Remaining"] = []string{strconv.Itoa(s.remaining)}
	h["X-RateLimit-Reset"] = []string{strconv.FormatInt(s.reset.Add(time.Second-1).Unix(), 10)}
}

func (s usage) refusal(what string) *rpc.Error {
	seconds := strconv.FormatInt(int64((time.Until(s.reset)+time.Second-1)/time.Second), 10)
	return fault.With(fault.New(rpc.CodeRateLimited, "send it again in "+seconds+" s", "more than %d %s in a minute", s.limit, what), "retry_after_seconds", seconds)
}
