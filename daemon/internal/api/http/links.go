package http

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/rpc"
)

// A link leads a browser to one port of one sandbox, under a host name that nothing else has:
//
//	http://PORT-NAME.localhost:3000/.agent-runner/open?token=KEY.SANDBOX.EXPIRY.SIGNATURE
//
// NAME cannot be guessed, but it is no credential: a page tells it to every host that it loads from. The token is one,
// and becomes a cookie. Nothing is stored, and the key that signs lasts as long as the daemon.
const (
	linkPath     = "/.agent-runner/open"
	linkLifetime = 24 * time.Hour
)

// linkHost matches the first label of a link's host name, with its port.
var linkHost = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([0-9]{1,5})-[a-z2-7]{32}$`) })

// A linkName is the first label of a link's host name.
type linkName string

// linkNameIn returns the name in a request's Host, or "" if the request is for the API.
func linkNameIn(host string) linkName {
	if label, _, dotted := strings.Cut(strings.ToLower(host), "."); dotted && linkHost().MatchString(label) {
		return linkName(label)
	}
	return ""
}

func (n linkName) port() int {
	digits, _, _ := strings.Cut(string(n), "-")
	port, _ := strconv.Atoi(digits) // linkHost has matched them.
	return port
}

// A grant is what a link's token says.
type grant struct {
	// key is empty for the daemon's own user.
	key     rpc.KeyID
	sandbox rpc.SandboxID
	expires time.Time
}

// sign returns 160 bits that only this daemon can make of the parts, in characters that a host name may have.
func (t *Server) sign(parts ...string) string {
	mac := hmac.New(sha256.New, []byte(t.linkKey))
	fmt.Fprintf(mac, "%q", parts)
	return strings.ToLower(base32.StdEncoding.EncodeToString(mac.Sum(nil)[:20]))
}

// nameOf returns a name that a later sandbox with the same id does not get, nor with it this one's cookies and service workers.
func (t *Server) nameOf(key rpc.KeyID, sandbox *live.Sandbox, port int) linkName {
	return linkName(strconv.Itoa(port) + "-" + t.sign("name", string(key), string(sandbox.ID), sandbox.CreatedAt().UTC().Format(time.RFC3339Nano), strconv.Itoa(port)))
}

// tokenFor returns a grant's token. That of the daemon's own user holds only while that user is told by the same means.
func (t *Server) tokenFor(s *settings, name linkName, g grant) string {
	text, means := fmt.Sprintf("%s.%s.%d", g.key, g.sandbox, g.expires.Unix()), ""
	if g.key == "" {
		means = fmt.Sprintf("%x %t", s.token, t.trustsOwnUser(s))
	}
	return text + "." + t.sign("token", string(name), text, means)
}

// grantIn returns what a token says, and whether it is valid for the name.
func (t *Server) grantIn(s *settings, name linkName, token string) (grant, bool) {
	parts := strings.Split(token, ".")
	if len(parts) != 4 {
		return grant{}, false
	}
	seconds, _ := strconv.ParseInt(parts[2], 10, 64) // Anything but a number fails the comparison.
	g := grant{rpc.KeyID(parts[0]), rpc.SandboxID(parts[1]), time.Unix(seconds, 0)}
	return g, hmac.Equal([]byte(token), []byte(t.tokenFor(s, name, g))) && time.Now().Before(g.expires) && !t.api.Keys.Revoked(g.key)
}

// link answers with an address at which a browser reaches a port.
func (x exchange) link() error {
	p, err := fromBody[struct {
		Port int `json:"port"`
	}](x)
	if err != nil {
		return err
	}
	sandbox, refusal := x.LinkPort(x.r.Context(), rpc.SandboxID(x.r.PathValue("id")), p.Port)
	if refusal != nil {
		return refusal
	}
	t, s := x.server, x.server.settings.Load()
	g := grant{x.Caller.Key, sandbox.ID, time.Now().Add(linkLifetime).UTC().Truncate(time.Second)}
	name := t.nameOf(g.key, sandbox, p.Port)
	address := url.URL{Scheme: web.Scheme(x.r), Host: string(name) + "." + s.SandboxDomain, Path: linkPath, RawQuery: "token=" + t.tokenFor(s, name, g)}
	if _, port, err := net.SplitHostPort(x.r.Host); err == nil {
		address.Host = net.JoinHostPort(address.Host, port)
	}
	body, err := codec.Marshal(&struct {
		URL       string    `json:"url"`
		ExpiresAt time.Time `json:"expires_at"`
	}{address.String(), g.expires})
	if err == nil {
		web.Respond(x.w, http.StatusCreated, body)
	}
	return err
}
