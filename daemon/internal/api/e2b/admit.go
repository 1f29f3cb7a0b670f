package e2b

import (
	"cmp"
	"context"
	"crypto/hmac"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// The ports at which clients look for a sandbox's own services.
const envdPort, interpreterPort = 49983, 49999

const (
	keyHeader     = "X-Api-Key"
	idHeader      = "E2b-Sandbox-Id"
	portHeader    = "E2b-Sandbox-Port"
	accessHeader  = "X-Access-Token"
	trafficHeader = "E2b-Traffic-Access-Token"
)

// A sandbox's id is "i", the twelve digits of its key's id, and 96 bits that cannot be guessed.
// So it can be a part of a host name, and it says whose the sandbox is.
const idPattern = `i([0-9a-f]{12})[0-9a-f]{24}`

var (
	anID  = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^` + idPattern + `$`) })
	aHost = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([0-9]{1,5})-(` + idPattern + `)\.`) })
)

// newID returns the id for a new sandbox. The same seed gives the same one.
func (c client) newID(seed string) rpc.SandboxID {
	return rpc.SandboxID("i" + strings.TrimPrefix(string(c.call.Caller.Key), auth.E2BPrefix) + c.sign("id", seed)[:24])
}

// accessToken opens a sandbox's commands and files, and trafficToken its ports.
// The SDKs manage the interpreter's contexts with the latter alone, so it does that too, but it runs no code.
func (c client) accessToken(id rpc.SandboxID) string  { return c.sign("access", string(id)) }
func (c client) trafficToken(id rpc.SandboxID) string { return c.sign("traffic", string(id)) }

func shows(r *http.Request, header, token string) bool { return same(r.Header.Get(header), token) }

func same(shown, token string) bool { return hmac.Equal([]byte(shown), []byte(token)) }

// A Visit is a request of E2B's.
type Visit struct {
	// Sandbox and Port are empty for a request that is about no sandbox's services or ports.
	Sandbox rpc.SandboxID
	Port    int
	// ByHost says that the request has named them by its host name, and not by headers.
	ByHost bool

	client client
}

// Recognize returns nil for a request that is not E2B's. Some routes of both APIs have the same path, so it goes by the headers.
// hasCredential says that the request has one for our own API. Another's X-API-KEY is then for some application.
func Recognize(r *http.Request, hasCredential bool) *Visit {
	if parts := aHost().FindStringSubmatch(strings.ToLower(r.Host)); parts != nil {
		port, _ := strconv.Atoi(parts[1]) // The pattern has matched digits.
		return &Visit{Sandbox: rpc.SandboxID(parts[2]), Port: port, ByHost: true}
	}
	switch id, key := r.Header.Get(idHeader), r.Header.Get(keyHeader); {
	case id != "":
		port, _ := strconv.Atoi(cmp.Or(r.Header.Get(portHeader), strconv.Itoa(envdPort))) // Zero is refused as a port.
		return &Visit{Sandbox: rpc.SandboxID(id), Port: port}
	case r.URL.Path == filesPath:
		return &Visit{Port: envdPort}
	case strings.HasPrefix(key, auth.E2BPrefix), key != "" && !hasCredential, r.URL.Path == uploadPath:
		return &Visit{}
	}
	return nil
}

// IsForUsersPort reports whether a server of the sandbox's own is to answer.
func (v *Visit) IsForUsersPort() bool {
	return v.Sandbox != "" && v.Port != envdPort && v.Port != interpreterPort
}

// Caller returns the key that the Visit acts for, once it has been admitted.
func (v *Visit) Caller() auth.Caller { return v.client.call.Caller }

// ClaimedKey returns the id of the key that a request claims to act for, or "". It may be shown.
func (v *Visit) ClaimedKey(r *http.Request) rpc.KeyID {
	if parts := anID().FindStringSubmatch(string(v.Sandbox)); parts != nil {
		return rpc.KeyID(auth.E2BPrefix + parts[1])
	}
	return auth.KeyIDOf(cmp.Or(r.Header.Get(keyHeader), r.URL.Query().Get("key")))
}

func unauthenticated(hint, message string) error {
	return web.WithStatus(http.StatusUnauthorized, fault.New(rpc.CodeUnauthorized, hint, "%s", message))
}

// Admit finds out for which key a request acts, or returns why it is refused.
func (s *Service) Admit(r *http.Request, v *Visit) error {
	isSigned := v.Port == envdPort && r.URL.Path == filesPath && r.Header.Get(accessHeader) == ""
	if isSigned {
		return s.admitSigned(r, v)
	}
	c, isValid := s.clientFor(v.ClaimedKey(r), r)
	v.client = c
	switch {
	case v.Sandbox == "" && r.URL.Path == uploadPath:
		if !isValid || !c.hasSignedUpload(r) {
			return unauthenticated("build again", "the address of the upload is wrong, or has expired")
		}
	case v.Sandbox == "":
		if key, _ := s.api.Keys.Check(strings.TrimSpace(r.Header.Get(keyHeader))); !isValid || key == nil {
			return unauthenticated("make one with `agent-runner key create --kind e2b`", "the request has no valid key for E2B's API")
		}
	case !isValid || !anID().MatchString(string(v.Sandbox)):
		return unauthenticated("", "that is no sandbox of a valid key")
	case v.IsForUsersPort(), shows(r, accessHeader, c.accessToken(v.Sandbox)): // The sandbox says whether its ports are public.
	case v.Port != interpreterPort || !strings.HasPrefix(path.Clean(r.URL.Path), "/contexts") || !shows(r, trafficHeader, c.trafficToken(v.Sandbox)):
		return unauthenticated("connect to the sandbox, which returns its tokens", "the request has no valid token for the sandbox")
	}
	return nil
}

func (s *Service) clientFor(key rpc.KeyID, r *http.Request) (c client, isValid bool) {
	caller := auth.Caller{Name: store.Caller(key), Via: store.Via{Key: key, Door: rpc.DoorE2B, Address: r.RemoteAddr}}
	if !auth.IsE2B(caller.Name) {
		return c, false
	}
	c = client{Service: s, call: api.Call{Server: s.api, Caller: caller}, sign: s.api.Keys.SignerOf(key)}
	return c, c.sign != nil
}

// admitSigned admits a signed address of a file. If that has no host name of its own, only its signature tells its sandbox.
func (s *Service) admitSigned(r *http.Request, v *Visit) error {
	isFor, err := signatureOf(r)
	if err != nil {
		return err
	}
	for _, owner := range s.api.Store.Callers() {
		if v.Sandbox != "" && rpc.KeyID(owner) != v.ClaimedKey(r) {
			continue
		}
		c, isValid := s.clientFor(rpc.KeyID(owner), r)
		if !isValid {
			continue
		}
		for _, id := range s.api.Live.IDs(owner) {
			if cmp.Or(v.Sandbox, id) == id && isFor(c.accessToken(id)) {
				v.Sandbox, v.client = id, c
				return nil
			}
		}
	}
	return unauthenticated("", "the signature is wrong, or its sandbox has gone")
}

// Serve answers a request that has been admitted, unless that is for a user's port.
func (v *Visit) Serve(w http.ResponseWriter, r *http.Request) {
	x := exchange{client: v.client, w: w, held: v.client.api.Allowances.Messages.Hold(v.Caller())}
	defer x.held.Release()
	ctx, mux := r.Context(), x.control
	if v.Sandbox != "" {
		var err error
		if x.sandbox, err = x.running(r.Context(), v.Sandbox, r.URL.Path != healthPath); err != nil {
			Fail(w, err)
			return
		}
		var done func()
		ctx, done = x.whileRunning(ctx, v.Sandbox)
		defer done()
		mux = x.services[v.Port]
	}
	mux.ServeHTTP(w, r.WithContext(context.WithValue(ctx, exchangeKey{}, x)))
}

// OpenPort returns nil once the sandbox runs, if a request that has been admitted may reach its port.
func (v *Visit) OpenPort(r *http.Request) error {
	c := v.client
	b, err := c.load(r.Context(), v.Sandbox)
	switch {
	case err != nil:
		return unlessGone(v.Sandbox, err)
	case b.Private && !shows(r, trafficHeader, c.trafficToken(b.ID)):
		return fault.New(rpc.CodeUnauthorized, "send its traffic token as "+trafficHeader, "the ports of the sandbox %s are not public", b.ID)
	}
	_, err = c.wake(r.Context(), b, true)
	return err
}

// DropCredentials takes ours out of a request for a user's port, and leaves those of the sandbox's own application.
func (v *Visit) DropCredentials(h http.Header) {
	for _, name := range []string{idHeader, portHeader, trafficHeader} {
		h.Del(name)
	}
	h[accessHeader] = slices.DeleteFunc(h[accessHeader], func(shown string) bool { return same(shown, v.client.accessToken(v.Sandbox)) })
	h[keyHeader] = slices.DeleteFunc(h[keyHeader], func(shown string) bool { return auth.KeyIDOf(shown) != "" })
}
