package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// A bearer calls a daemon's HTTP with a key.
type bearer struct {
	t        *testing.T
	url, key string
}

func (s *service) newKey(t *testing.T, flags ...string) bearer {
	t.Helper()
	return bearer{t, s.url(t), strings.TrimSpace(succeed(t, user{}.runner(t, append([]string{"--socket", s.socket, "key", "create"}, flags...)...)))}
}

func (b bearer) id() string { return b.key[:19] }

func (b bearer) fetch(path, body string) response {
	b.t.Helper()
	return fetch(b.t, b.url+path, body, "Authorization", "Bearer "+b.key)
}

func (b bearer) expect(status int, path, body string) string {
	b.t.Helper()
	r := b.fetch(path, body)
	equal(b.t, path+" "+body+": "+r.body, r.status, status)
	return r.body
}

func TestAKeyReachesNothingOfAnothers(t *testing.T) {
	t.Parallel()
	s := serve(t, "autonomy.max_actions_per_hour = 3", "--addr", "127.0.0.1:0")
	one, other := s.newKey(t), s.newKey(t)
	for _, id := range []string{"shared", "private"} {
		one.expect(201, "/workspaces", `{"id":"`+id+`"}`)
	}
	one.expect(200, "/workspaces/private/files/write", `{"path":"f","content":"x"}`)
	public, twin := s.newKey(t, "-w", "shared", "--owner", one.id()), s.newKey(t, "-w", "shared", "--owner", one.id())
	equal(t, "the kinds", one.key[:7]+public.key[:7], "ak_srv_ak_pub_")
	run := func(b bearer) string {
		return string(decode[rpc.JobParams](t, b.expect(200, "/workspaces/shared/exec", `{"command":"echo hi"}`)).JobID)
	}
	owners, publics := run(one), run(public)
	public.expect(200, "/v1/jobs/"+publics, "")
	for stranger, job := range map[bearer]string{other: owners, public: owners, twin: publics} {
		for path, body := range map[string]string{"": "", "/output": "", "/artifacts": "", "/artifacts/f": "", "/cancel": "{}"} {
			stranger.expect(404, "/v1/jobs/"+job+path, body)
		}
	}
	for path, body := range map[string]string{
		"": "", "/exec": `{"command":"ls"}`, "/git": `{"operation":"status"}`, "/files": "", "/files/content?path=f": "",
		"/files/download?path=f": "", "/files/grep?pattern=x": "", "/files/write": `{"path":"f","content":""}`,
	} {
		other.expect(404, "/workspaces/private"+path, body)
		public.expect(403, "/workspaces/private"+path, body)
	}
	equal(t, "another's lists", other.expect(200, "/v1/jobs", "")+other.expect(200, "/workspaces", ""), "{\"jobs\":[]}\n{\"workspaces\":[]}\n")
	for _, c := range [][2]string{{"/v1/jobs", ""}, {"/v1/jobs", listing}, {"/workspaces", ""}, {"/workspaces", "{}"}, {"/metrics", ""},
		{"/workspaces/shared/exec", `{"command":"ls","policy":{"allowed_commands":["*"]}}`},
		{"/workspaces/shared/exec", `{"command":"ls","policy":{"screen":false}}`}} {
		twin.expect(403, c[0], c[1])
	}

	run(one)
	one.expect(429, "/workspaces/shared/files/write", `{"path":"f","content":""}`)
	public.expect(200, "/workspaces/shared/files/write", `{"path":"f","content":""}`) // its budget is its own

	succeed(t, user{}.runner(t, "--socket", s.socket, "key", "revoke", other.id()))
	other.expect(401, "/v1/jobs", "")
	bearer{t, one.url, one.key[:len(one.key)-1] + "0"}.expect(401, "/v1/jobs", "")
	equal(t, "the daemon's own user, with no key", fetch(t, one.url+"/v1/jobs", "").status, 401)
	equal(t, "deleting the workspace", send(t, http.MethodDelete, one.url+"/workspaces/shared", "", "X-Internal-Token", one.key).status, 200)
	one.expect(201, "/workspaces", `{"id":"shared"}`)
	public.expect(401, "/workspaces/shared", "")
	public = s.newKey(t, "-w", "shared", "--owner", one.id())
	succeed(t, user{}.runner(t, "--socket", s.socket, "key", "revoke", one.id()))
	public.expect(401, "/workspaces/shared", "")
}

func TestAPublicKeyCannotShutItsOwnerOutOfTheQueue(t *testing.T) {
	t.Parallel()
	s := serve(t, "[queue]\nmax_concurrent = 1\ncapacity = 2", "--addr", "127.0.0.1:0")
	id := string(newBench(t, s.Client, rpc.WorkspaceSettings{}).id)
	public := s.newKey(t, "-w", id)
	running := s.submitRunning(t, "sleep 600")
	var waiting sync.WaitGroup
	defer waiting.Wait()
	for range 2 {
		waiting.Go(func() { public.expect(200, "/workspaces/"+id+"/exec", `{"command":"true"}`) })
	}
	eventually(t, "the queue is full", func() bool {
		m, err := s.Metrics(t.Context())
		return err == nil && strings.Contains(m.Text, "queue_depth 2\n")
	})
	_, errSubmit := s.Submit(t.Context(), script("true"))
	_, errCancel := s.Cancel(t.Context(), running)
	check(t, errors.Join(errSubmit, errCancel))
}

func TestAKeyOpensOnlyTheAPIOfItsKind(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	theirs, ours := s.newKey(t, "--kind", "e2b"), s.newKey(t)
	id := theirs.key[:16]
	asE2B := func(b bearer, path string) int { return fetch(t, b.url+path, "", "X-API-KEY", b.key).status }
	equal(t, "on E2B's routes, and on ours", fmt.Sprint(asE2B(theirs, "/sandboxes"), asE2B(theirs, "/workspaces") == 200), "200 false")
	equal(t, "a server key on E2B's routes", asE2B(ours, "/sandboxes"), 401)
	contains(t, "as a bearer", theirs.expect(401, "/sandboxes", ""), "only for E2B's API")
	equal(t, "as the internal token", fetch(t, theirs.url+"/sandboxes", "", "X-Internal-Token", theirs.key).status, 401)

	listed := strings.Join(strings.Fields(succeed(t, user{}.runner(t, "--socket", s.socket, "key", "list"))), " ")
	contains(t, "the list", listed, id+" - ")
	contains(t, "the list", listed, "active E2B's API")
	succeed(t, user{}.runner(t, "--socket", s.socket, "key", "revoke", id))
	equal(t, "once it is revoked", asE2B(theirs, "/sandboxes"), 401)
	logged, err := s.ListAudit(t.Context(), rpc.AuditParams{Door: rpc.DoorE2B, Outcome: rpc.OutcomeDeny})
	check(t, err)
	var refused []string
	for _, entry := range logged.Entries {
		refused = append(refused, entry.Subject)
	}
	equal(t, "the refusals at E2B's door", strings.Join(refused, " "), id+" "+ours.id())
}

func TestOnlyTheOperatorManagesKeys(t *testing.T) {
	t.Parallel()
	s := serveWithHelper(t, "")
	for _, args := range [][]string{{"create"}, {"list"}, {"revoke", "ak_srv_aaaaaaaaaaaa"}} {
		contains(t, args[0], finish(t, alice.runner(t, append([]string{"--socket", s.socket, "key"}, args...)...)).stderr, "for the operator")
	}
}

func TestAKeyReadsOnlyWithinItsRoots(t *testing.T) {
	t.Parallel()
	s, dir := serve(t, "", "--addr", "127.0.0.1:0"), user{}.dir(t)
	user{}.sh(t, dir, "mkdir -p root/in root/.aws root2; touch root/in/f; ln -s ../root2 root/out")
	none, some, all := s.newKey(t), s.newKey(t, "--root", dir+"/root"), s.newKey(t, "--root", "/")
	for _, c := range []struct {
		key     bearer
		path    string
		allowed bool
	}{
		{some, dir + "/root/in", true}, {none, dir + "/root/in", false}, {some, dir + "/root2", false}, {some, dir + "/root/out", false},
		{some, dir + "/root/../root2", false}, {some, dir + "/absent", false}, {some, dir + "/root/.aws", false}, {all, dir + "/root2", true}, {all, s.store + "/keys", false},
	} {
		got := c.key.expect(202, "/v1/jobs", `{"workspace":{"path":"`+c.path+`"},"command":{"argv":["ls"]}}`)
		contains(t, c.path, got, map[bool]string{true: "queued", false: "policy_denied"}[c.allowed])
		c.key.expect(map[bool]int{true: 201, false: 403}[c.allowed], "/workspaces", `{"from":"`+c.path+`"}`)
	}
}

func TestRequestsAndFailuresAreLimited(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	public, server := s.newKey(t, "-w", string(b.id)), s.newKey(t)
	standing := func(key bearer) string {
		r := key.fetch("/workspaces/"+string(b.id), "")
		_, errReset := strconv.Atoi(r.header.Get("X-RateLimit-Reset"))
		return fmt.Sprint(r.status, " ", r.header.Get("X-RateLimit-Remaining"), "/", r.header.Get("X-RateLimit-Limit"), " ", errReset, r.header.Get("Retry-After") != "")
	}
	for key, status := range map[bearer]int{public: 200, {t, public.url, "wrong"}: 401} {
		for left := 29; left >= 0; left-- {
			equal(t, "within the limit", standing(key), fmt.Sprint(status, " ", left, "/30 <nil> false"))
		}
		for range 3 {
			equal(t, "past it", standing(key), "429 0/30 <nil> true")
		}
	}
	equal(t, "another key, from that address", standing(server), "404 999/1000 <nil> false")
	logged, err := s.ListAudit(t.Context(), rpc.AuditParams{Code: rpc.CodeRateLimited})
	check(t, err)
	equal(t, "entries for the six refusals", len(logged.Entries), 2)
}

func TestOnlyAllowedOriginsMayCall(t *testing.T) {
	t.Parallel()
	s := serve(t, "http.allowed_origins = ['HTTPS://App.example.org:443/']", "--addr", "127.0.0.1:0")
	key := s.newKey(t)
	for origin, want := range map[string]string{"https://app.example.org": "204 200 https://app.example.org", "https://other.example.org": "403 403 ", "null": "403 403 "} {
		preflight := send(t, http.MethodOptions, key.url+"/v1/jobs", "", "Origin", origin, "Access-Control-Request-Method", "POST")
		r := fetch(t, key.url+"/v1/jobs", "", "Origin", origin, "Authorization", "Bearer "+key.key)
		equal(t, origin, fmt.Sprint(preflight.status, " ", r.status, " ", r.header.Get("Access-Control-Allow-Origin")), want)
		equal(t, "whether it may send a key", strings.Contains(preflight.header.Get("Access-Control-Allow-Headers"), "Authorization"), r.status == 200)
	}
}

// The daemon has a network namespace of its own, so that its any-address reaches nothing.
func TestOtherAddressesNeedAKeyAndCanHaveTLS(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needPrograms(t, "unshare", "curl", "ip")
	dir, borrowed := user{}.dir(t), httptest.NewTLSServer(nil)
	borrowed.Close()
	private, err := x509.MarshalPKCS8PrivateKey(borrowed.TLS.Certificates[0].PrivateKey)
	check(t, err)
	check(t, os.WriteFile(dir+"/key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	check(t, os.WriteFile(dir+"/cert.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: borrowed.Certificate().Raw}), 0o600))
	cmd := user{}.command(t, "unshare", "--net", "sh", "-ec", `ip link set lo up; runner="$0 --store-dir store --config config.toml"
		printf '[http]\naddr = "0.0.0.0:8443"\ntls_cert = "cert.pem"\ntls_key = "key.pem"\n' >config.toml
		$runner serve 2>&1 | grep -o 'has no authentication'
		key=$($runner key create 2>/dev/null)
		$runner serve 2>log & trap 'kill $!; wait' EXIT
		get() { curl -s --retry 60 --retry-delay 1 --retry-connrefused --cacert cert.pem -o /dev/null -w '%{http_code}\n' "$@" https://127.0.0.1:8443/v1/jobs | tail -n 1; }
		get; get -H "Authorization: Bearer $key"
		echo 'internal_token_file = "token"' >>config.toml; echo short >token
		$0 reload --socket store/agent-runner.sock 2>&1 | grep -o 'at least 16 bytes'
		echo a-token-that-is-long-enough >token; $0 reload --socket store/agent-runner.sock
		get -H 'X-Internal-Token: a-token-that-is-long-enough'; get -H 'X-Internal-Token: a-token-that-is-long-enoug'
		grep -rl -e "${key##*_}" -e long-enough store log || echo 'no secret is kept'`, binDir+"/agent-runner")
	cmd.Dir = dir
	equal(t, "the steps", succeed(t, cmd), "has no authentication\n401\n200\nat least 16 bytes\n200\n401\nno secret is kept\n")
}
