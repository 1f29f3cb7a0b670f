package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func serveE2B(t *testing.T, config string) (*service, e2bKey) {
	t.Helper()
	s := serve(t, config, "--addr", "127.0.0.1:0")
	return s, s.newE2BKey(t)
}

func TestAnE2BTokenOpensOnlyWhatItIsFor(t *testing.T) {
	t.Parallel()
	s, key := serveE2B(t, "")
	b, sibling, strangers := key.create(""), key.create(""), s.newE2BKey(t).create("")
	b.sh("echo private >f")
	equal(t, "with its own token", b.envd("GET", "/files?path=f", "").body, "private\n")
	for what, token := range map[string]string{
		"none": "", "a sibling's": sibling.Access, "a stranger's": strangers.Access, "its traffic token": b.Traffic, "the key": key.key,
	} {
		equal(t, "a file with "+what, b.envd("GET", "/files?path=f", "", "X-Access-Token", token).status, 401)
		equal(t, "a call with "+what, b.envd("POST", "/process.Process/List", "{}", "X-Access-Token", token, "E2b-Traffic-Access-Token", b.Traffic).status, 401)
	}
	host := fmt.Sprintf("49999-%s.localhost", b.ID)
	equal(t, "the interpreter by its host name alone", fetch(t, key.url+"/execute", `{"code":"1"}`, "Host", host).status, 401)
	for _, path := range []string{"/execute", "/contexts/../execute"} {
		equal(t, "code with the traffic token", fetch(t, key.url+path, `{"code":"1"}`, "Host", host, "E2b-Traffic-Access-Token", b.Traffic).status, 401)
	}

	for _, path := range []string{"", "/metrics"} {
		strangers.expect(404, "GET", b.path()+path, "")
	}
	for _, action := range []string{"/connect", "/pause", "/fork", "/snapshots"} {
		strangers.expect(404, "POST", b.path()+action, "")
	}
	strangers.expect(404, "POST", "/v2/sandboxes", `{"templateID":"`+loosely[struct{ SnapshotID string }](t, key.expect(201, "POST", b.path()+"/snapshots", "")).SnapshotID+`"}`)

	e2bKey(s.newKey(t)).expect(401, "POST", "/v2/sandboxes", "")
	bearer(key).expect(401, "/v1/jobs", listing)
	key.expect(501, "POST", "/v1/jobs", listing)
	equal(t, "our own API, beside an application's X-API-KEY", fetch(t, key.url+"/sandboxes", "", "Authorization", "Bearer "+s.newKey(t).key, "X-API-KEY", "its own").status, 200)
}

func TestAUsersPortGetsNoneOfE2BsCredentials(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	_, key := serveE2B(t, "")
	b := key.create(`{"network":{"allowPublicTraffic":false}}`)
	b.start("", `python3 -uc '
import http.server
class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "a=b; Domain=localhost")
        self.end_headers()
        self.wfile.write(bytes(self.headers))
server = http.server.HTTPServer(("127.0.0.1", 8000), Mirror)
print()
server.serve_forever()'`).next()
	for _, route := range [][]string{{"Host", fmt.Sprintf("8000-%s.localhost", b.ID)}, {"E2b-Sandbox-Port", "8000"}} {
		r := b.envd("GET", "/sandboxes", "", append(route, "E2b-Traffic-Access-Token", b.Traffic, "X-API-KEY", key.key, "Authorization", "Bearer its-own")...)
		contains(t, "what the server sees", r.body, "Bearer its-own")
		for _, secret := range []string{b.Access, b.Traffic, key.key} {
			equal(t, "a credential in "+r.body, strings.Contains(r.body, secret), false)
		}
		equal(t, "a cookie for other hosts", strings.Contains(r.header.Get("Set-Cookie"), "Domain"), false)
	}
}

func TestARevokedE2BKeyLosesItsTokensAndItsStreams(t *testing.T) {
	t.Parallel()
	s, key := serveE2B(t, "")
	b := key.create("")
	p := b.waiting("")
	succeed(t, user{}.runner(t, "--socket", s.socket, "key", "revoke", key.id()))
	contains(t, "the stream", p.rest(), "unauthenticated")
	equal(t, "its access token", b.envd("GET", "/health", "").status, 401)
	equal(t, "a port", fetch(t, key.url, "", "Host", fmt.Sprintf("8000-%s.localhost", b.ID)).status, 401)
	key.expect(401, "GET", "/v2/sandboxes", "")
}

func TestE2BsCallsAreJudgedAuditedAndRecorded(t *testing.T) {
	t.Parallel()
	s, key := serveE2B(t, `autonomy = {blocked_commands = ["perl"], max_actions_per_hour = 4}`)
	b := key.create("")
	equal(t, "a command", b.sh("echo kept"), "kept\n")
	equal(t, "its record", user{}.sh(t, s.store, "cat callers/"+key.id()+"/runs/*/stdout*"), "kept\n")
	contains(t, "a program that is blocked", b.sh("true; perl -e 1"), "[permission_denied")
	audit := succeed(t, user{}.runner(t, "--socket", s.socket, "audit", "--json", "--door", "e2b", "--outcome", "deny", "--sandbox", string(b.ID)))
	contains(t, "the audit log", audit, "true; perl -e 1")
	contains(t, "its caller", audit, `"caller":"`+key.id()+`"`)
	var last string
	for range 4 {
		last = b.sh("true")
	}
	contains(t, "past the budget", last, "max_actions_per_hour")

	key.expect(202, "POST", "/v3/templates", `{"name":"audited"}`)
	contains(t, "a change to a template", succeed(t, user{}.runner(t, "--socket", s.socket, "audit", "--json", "--grep", "audited")), "template.request_build")

	s.configure(t, "autonomy.allowed_commands = [\"echo\"]\nqueue.drain_seconds = 0")
	check(t, s.Reload(t.Context()))
	equal(t, "a program that is listed", b.sh("echo listed"), "listed\n")
	contains(t, "another", b.sh("ls"), "[permission_denied")

	s.configure(t, "autonomy.level = \"readonly\"\nqueue.drain_seconds = 0")
	check(t, s.Reload(t.Context()))
	equal(t, "an upload at the level readonly", b.envd("POST", "/files?path=f", "text").status, 403)
	key.expect(403, "POST", "/v2/sandboxes", "")
	key.expect(403, "POST", "/v3/templates", `{"name":"t"}`)
}

func TestAReloadNarrowsTheInternetOfE2BsClients(t *testing.T) {
	t.Parallel()
	one, other := hostEcho(t), hostEcho(t)
	const config = "network.allowed_hosts = [\"127.0.0.1\"]\ne2b.allowed_hosts = [%s]\n[queue]\ndrain_seconds = 0"
	s, key := serveE2B(t, fmt.Sprintf(config, fmt.Sprintf("%q, %q", one, other)))
	b := key.create(`{"allow_internet_access":true}`)
	reaches := func(b e2bBox) string {
		return fmt.Sprint(b.sh(askEcho(one)) == "hi\n", b.sh(askEcho(other)) == "hi\n")
	}
	equal(t, "at first", reaches(b), "true true")
	snapshot := loosely[struct{ SnapshotID string }](t, key.expect(201, "POST", b.path()+"/snapshots", "")).SnapshotID
	equal(t, "a snapshot's sandbox that asks for none", reaches(key.create(`{"allow_internet_access":false,"templateID":"`+snapshot+`"}`)), "false false")
	s.configure(t, fmt.Sprintf(config, fmt.Sprintf("%q", other)))
	check(t, s.Reload(t.Context()))
	equal(t, "after the reload", reaches(b), "false true")
	equal(t, "a sandbox from the older snapshot", reaches(key.create(`{"templateID":"`+snapshot+`"}`)), "false true")
}

func TestAnE2BSandboxOutlivesTheDaemon(t *testing.T) {
	t.Parallel()
	s := serveWithHelper(t, "")
	s.flags = append(s.flags, "--addr", "127.0.0.1:0")
	s.daemon.stop(t)
	b := s.startDaemon(t).newE2BKey(t).create(`{"metadata":{"kept":"yes"}}`)
	for name, end := range daemonEndings {
		p := b.waiting(name)
		end(s.daemon, t)
		equal(t, "the stream of a daemon that was "+name, p.rest(), "[broken]")
		b.url = s.startDaemon(t).url(t)
		contains(t, "the sandbox", b.expect(200, "GET", b.path(), ""), `"metadata":{"kept":"yes"}`)
		selector := `{"process":{"tag":"` + name + `"}}`
		p = b.follow("Connect", selector)
		input := envelopes(`{"start":`+selector+`}`, `{"data":{"input":{"stdin":"YWY="}}}`, `{"keepalive":{}}`, `{"data":{"input":{"stdin":"dGVyCg=="}}}`)
		b.envd("POST", "/process.Process/StreamInput", input, "Content-Type", "application/connect+json")
		equal(t, "its command", p.rest(), "after\n")
	}

	b.sh("echo files >kept")
	s.helper.stop(t)
	s.startHelper(t)
	eventually(t, "its next use starts it", func() bool { return b.envd("GET", "/files?path=kept", "").body == "files\n" })
	contains(t, "its state", b.expect(200, "GET", b.path(), ""), `"state":"running"`)
}

func TestE2BsAPINamesWhatItCannotDo(t *testing.T) {
	t.Parallel()
	s, key := serveE2B(t, "")
	for body, want := range map[string]string{
		`{"gpu":1}`: "gpu", `{"network":{"tunnel":true}}`: "tunnel", `{"mcp":{"server":{}}}`: "mcp", `{"timeout":-1}`: "timeout", `{"timeout":"1"}`: "timeout",
		`{"envVars":{"A=B":""}}`: "A=B", `{"metadata":{"agent-runner.e2b":"{}"}}`: "metadata", `{"memoryMB":-5}`: "memory", `{"templateID":`: "JSON",
	} {
		contains(t, body, key.expect(400, "POST", "/v2/sandboxes", body), want)
	}
	entries, _ := os.ReadDir(s.store + "/callers/" + key.id() + "/sandboxes")
	equal(t, "the sandboxes that those have left", len(entries), 0)

	b := key.create("")
	contains(t, "a route", key.expect(501, "GET", b.path()+"/logs", ""), "/logs")
	contains(t, "a parameter", key.expect(400, "GET", "/v2/sandboxes?team=x", ""), "team")
	contains(t, "a procedure", b.envd("POST", "/process.Process/Suspend", "{}").body, "Suspend")
	contains(t, "a procedure's field", b.envd("POST", "/filesystem.Filesystem/Stat", `{"path":"/","follow":true}`).body, "follow")
	contains(t, "a command's field", b.follow("Start", `{"process":{"cmd":"true","nice":5}}`).rest(), "nice")
	contains(t, "a missing program", b.follow("Start", `{"process":{"cmd":"absent"}}`).rest(), "absent")
	equal(t, "a call that is compressed", b.envd("POST", "/process.Process/List", "{}", "Content-Encoding", "gzip").status, 501)
	contains(t, "a large message of a stream", b.envd("POST", "/process.Process/StreamInput", envelopes(strings.Repeat(" ", 1<<20)+"{}"), "Content-Type", "application/connect+json").body, "resource_exhausted")
	_, err := s.SandboxInfo(t.Context(), b.ID)
	equal(t, "the sandbox, to a caller on the socket", rpc.CodeOf(err), rpc.CodeNotFound)
}

func TestAnIdempotencyKeyMakesOneE2BSandbox(t *testing.T) {
	t.Parallel()
	_, key := serveE2B(t, "")
	create := func(body string) response {
		return fetch(t, key.url+"/v2/sandboxes", body, "X-API-KEY", key.key, "Idempotency-Key", "once")
	}
	first := create(`{"timeout":100}`)
	equal(t, "the same request", fmt.Sprint(first.status, create(`{"timeout": 100}`).body), fmt.Sprint(201, first.body))
	equal(t, "another", create(`{"timeout":100,"network":{"allowPublicTraffic":false}}`).status, 409)
}

func TestVisitorsToAPortTakeNoneOfItsKeysConnections(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	s, key := serveE2B(t, "callers.max_connections = 8")
	b := key.create("")
	server := b.start("", `python3 -uc '
import socket
server, held = socket.create_server(("127.0.0.1", 8000)), []
while True:
    print(end="."); held.append(server.accept())'`)
	server.next()
	for range 12 {
		visitor, err := net.Dial("tcp", strings.TrimPrefix(s.url(t), "http://"))
		check(t, err)
		defer visitor.Close()
		fmt.Fprintf(visitor, "GET / HTTP/1.1\r\nHost: 8000-%s.localhost\r\n\r\n", b.ID)
		server.next()
	}
	key.expect(204, "DELETE", b.path(), "")
}

func TestAnOperatorWhoWantsMicroVMsGetsNoCopyOfAJail(t *testing.T) {
	t.Parallel()
	s, key := serveE2B(t, "")
	b := key.create("")
	snapshot := loosely[struct{ SnapshotID string }](t, key.expect(201, "POST", b.path()+"/snapshots", "")).SnapshotID
	s.configure(t, "e2b.backend = \"firecracker\"\nqueue.drain_seconds = 0")
	check(t, s.Reload(t.Context()))
	contains(t, "a snapshot", key.expect(409, "POST", "/v2/sandboxes", `{"templateID":"`+snapshot+`"}`), "firecracker")
	contains(t, "a fork", key.expect(409, "POST", b.path()+"/fork", ""), "firecracker")
}
