package e2e

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// These speak E2B's protocol by hand, for what its SDKs would never send, and for machines that lack them. test/e2b has the SDKs.

type e2bKey struct {
	t        *testing.T
	url, key string
}

func (s *service) newE2BKey(t *testing.T) e2bKey {
	t.Helper()
	return e2bKey(s.newKey(t, "--kind", "e2b"))
}

func (k e2bKey) id() string { return k.key[:16] }

func (k e2bKey) expect(status int, method, path, body string) string {
	k.t.Helper()
	r := send(k.t, method, k.url+path, body, "X-API-KEY", k.key)
	if r.status != status {
		k.t.Fatalf("%s %s %s: got %d %s, want %d", method, path, body, r.status, r.body, status)
	}
	return r.body
}

// loosely decodes the fields that a test has named.
func loosely[T any](t *testing.T, text string) (value T) {
	t.Helper()
	check(t, json.Unmarshal([]byte(text), &value))
	return value
}

// build makes a template from a recipe.
func (k e2bKey) build(name, recipe string) {
	k.t.Helper()
	b := loosely[struct{ TemplateID, BuildID string }](k.t, k.expect(202, "POST", "/v3/templates", `{"name":"`+name+`"}`))
	path := "/templates/" + b.TemplateID + "/builds/" + b.BuildID
	k.expect(202, "POST", "/v2"+path, recipe)
	for ; ; time.Sleep(100 * time.Millisecond) { // Each of a build's steps has a time limit of its own.
		switch state := k.expect(200, "GET", path+"/status", ""); loosely[struct{ Status string }](k.t, state).Status {
		case "ready":
			return
		case "error":
			k.t.Fatal(state)
		}
	}
}

type e2bBox struct {
	e2bKey

	ID      rpc.SandboxID `json:"sandboxID"`
	Access  string        `json:"envdAccessToken"`
	Traffic string        `json:"trafficAccessToken"`
}

func (k e2bKey) create(body string) e2bBox {
	k.t.Helper()
	b := loosely[e2bBox](k.t, k.expect(201, "POST", "/v2/sandboxes", body))
	b.e2bKey = k
	return b
}

func (b e2bBox) path() string { return "/sandboxes/" + string(b.ID) }

// envd sends a request to the sandbox's own services.
func (b e2bBox) envd(method, path, body string, headers ...string) response {
	b.t.Helper()
	own := []string{"E2b-Sandbox-Id", string(b.ID), "X-Access-Token", b.Access, "Content-Type", "application/json"}
	return send(b.t, method, b.url+path, body, append(own, headers...)...)
}

// envelopes frames the messages of a stream in the Connect protocol.
func envelopes(messages ...string) string {
	var framed []byte
	for _, m := range messages {
		framed = append(binary.BigEndian.AppendUint32(append(framed, 0), uint32(len(m))), m...)
	}
	return string(framed)
}

// An e2bProcess is the stream of a command.
type e2bProcess struct {
	t    *testing.T
	body io.Reader
}

func (b e2bBox) follow(procedure, message string) e2bProcess {
	b.t.Helper()
	request, err := http.NewRequestWithContext(b.t.Context(), http.MethodPost, b.url+"/process.Process/"+procedure, strings.NewReader(envelopes(message)))
	check(b.t, err)
	request.Header = http.Header{"E2b-Sandbox-Id": {string(b.ID)}, "X-Access-Token": {b.Access}, "Content-Type": {"application/connect+json"}}
	r, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	check(b.t, err)
	b.t.Cleanup(func() { r.Body.Close() })
	equal(b.t, "the status of "+procedure, r.StatusCode, http.StatusOK)
	return e2bProcess{b.t, r.Body}
}

func (b e2bBox) start(tag, script string) e2bProcess {
	b.t.Helper()
	quoted, _ := json.Marshal(script)
	return b.follow("Start", fmt.Sprintf(`{"process":{"cmd":"/bin/bash","args":["-l","-c",%s]},"tag":%q}`, quoted, tag))
}

// next returns the next piece of output. With isLast, it is the command's error, or the stream's in brackets.
func (p e2bProcess) next() (text string, isLast bool) {
	for {
		var head [5]byte
		if _, err := io.ReadFull(p.body, head[:]); err != nil {
			return "[broken]", true
		}
		encoded := make([]byte, binary.BigEndian.Uint32(head[1:]))
		_, err := io.ReadFull(p.body, encoded)
		check(p.t, err)
		switch m := loosely[struct {
			Error *struct{ Code, Message string }
			Event struct {
				Data *struct{ Stdout, Stderr []byte }
				End  *struct{ Error string }
			}
		}](p.t, string(encoded)); {
		case m.Error != nil:
			return "[" + m.Error.Code + ": " + m.Error.Message + "]", true
		case m.Event.End != nil:
			return m.Event.End.Error, true
		case m.Event.Data != nil:
			return string(m.Event.Data.Stdout) + string(m.Event.Data.Stderr), false
		}
	}
}

func (p e2bProcess) rest() (all string) {
	for text, isLast := "", false; !isLast; all += text {
		text, isLast = p.next()
	}
	return all
}

func (b e2bBox) sh(script string) string { return b.start("", script).rest() }

// waiting returns a command with a tag, which has started, and which prints its first line of input.
func (b e2bBox) waiting(tag string) e2bProcess {
	b.t.Helper()
	p := b.start(tag, "echo begun; read line; echo $line")
	first, _ := p.next()
	equal(b.t, "the first output", first, "begun\n")
	return p
}
