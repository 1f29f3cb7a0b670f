package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/agent-runner/agent-runner/rpc"
)

// webServer listens on [::1]:8000. It answers a GET with the request's line and headers, and with the headers that the query names.
// It echoes the chunks of a POST as they come, and the short messages of a WebSocket.
const webServer = `
import base64, hashlib, http.server, os, socket, urllib.parse
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest())
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: " + accept + b"\r\n\r\n")
            while head := self.rfile.read(6):
                text = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([head[0], len(text)]) + text)
            return
        self.wfile.write(b"HTTP/1.1 103 Early Hints\r\nSet-Cookie: early=1\r\n\r\n")
        body = f"{self.requestline}\n{self.headers}".encode()
        self.send_response(200)
        for header in urllib.parse.parse_qsl(self.path.partition("?")[2]) + [("Content-Length", len(body))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)
    def do_POST(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while line := self.rfile.readline():
            self.wfile.write(line)
class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
    def server_bind(self):
        self.socket.bind(self.server_address)
server = Server(("::1", 8000), Handler)
if not os.fork():
    server.serve_forever()
`

// serveWeb makes a sandbox in which the webServer listens.
func (b bearer) serveWeb(id string) {
	b.t.Helper()
	b.expect(201, "/sandboxes", fmt.Sprintf(`{"id":%q,"env":{"SERVER":%q}}`, id, webServer))
	contains(b.t, "the server's start", b.expect(200, "/sandboxes/"+id+"/exec", `{"command":{"shell":"python3 -c \"$SERVER\" &>/dev/null"}}`), `"exit_code":0`)
}

// A visitor is a browser that has opened a link.
type visitor struct {
	t                 *testing.T
	url, host, cookie string
}

func (b bearer) visit(id string) visitor {
	b.t.Helper()
	link, err := url.Parse(decode[struct{ URL string }](b.t, b.expect(201, "/sandboxes/"+id+"/links", `{"port":8000}`)).URL)
	check(b.t, err)
	opened := fetch(b.t, b.url+link.RequestURI(), "", "Host", link.Host, "Sec-Fetch-Site", "cross-site", "Sec-Fetch-Mode", "navigate")
	equal(b.t, "the link's answer", fmt.Sprint(opened.status, opened.header["Location"]), "303 [/]")
	cookie, attributes, _ := strings.Cut(opened.header.Get("Set-Cookie"), ";")
	contains(b.t, "the cookie", attributes, "HttpOnly; SameSite=Lax")
	return visitor{b.t, b.url, link.Host, cookie}
}

func (v visitor) fetch(path string, headers ...string) response {
	v.t.Helper()
	return fetch(v.t, v.url+path, "", append([]string{"Host", v.host, "Cookie", v.cookie}, headers...)...)
}

// openSocket returns a WebSocket that has echoed a message.
func openSocket(t *testing.T, server, host, path, header, value string) *websocket.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(server, "http://"))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
	config, err := websocket.NewConfig("ws://"+host+path, "http://"+host)
	check(t, err)
	config.Header.Set(header, value)
	socket, err := websocket.NewClient(config, conn)
	check(t, err)
	var echo string
	check(t, websocket.Message.Send(socket, "hello"))
	check(t, websocket.Message.Receive(socket, &echo))
	equal(t, "the WebSocket's echo", echo, "hello")
	return socket
}

func TestHTTPProxiesProgramsToASandboxsPort(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	s := serve(t, "", "--addr", "127.0.0.1:0")
	owner, stranger := s.newKey(t), s.newKey(t)
	owner.serveWeb("web")
	const base = "/sandboxes/web/ports/8000"

	seen := fetch(t, owner.url+base+"/a%2Fb/c?d;e", "", "Authorization", "Bearer "+owner.key, "X-Internal-Token", owner.key, "Cookie", "k="+owner.key).body
	contains(t, "the request", seen, "GET /a%2Fb/c?d;e HTTP/1.1\nHost: localhost:8000\n")
	equal(t, "the sandbox has seen the key", strings.Contains(seen, owner.id()), false)
	h := owner.fetch(base+"/?Set-Cookie=a&Service-Worker-Allowed=/&Access-Control-Allow-Origin=*&Content-Security-Policy=x&X-Accel-Redirect=/&X-Own=kept", "").header
	equal(t, "the response's headers", fmt.Sprint(h["Set-Cookie"], h["Service-Worker-Allowed"], h["Access-Control-Allow-Origin"], h["X-Accel-Redirect"], h["Content-Security-Policy"], h["X-Own"]),
		"[] [] [] [] [sandbox] [kept]")
	for location, want := range map[string]string{
		"/a?b": base + "/a?b", "../../../x": base + "/x", "http://127.0.0.1:8000/a": base + "/a", "/%2e%2e/x": "", owner.url + "/workspaces": "", "//a.test/": "",
	} {
		equal(t, "a redirect to "+location, owner.fetch(base+"/?Location="+url.QueryEscape(location), "").header.Get("Location"), want)
	}

	upload, feed := io.Pipe()
	defer feed.Close()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, owner.url+base+"/", upload)
	check(t, err)
	request.Header.Set("X-Internal-Token", owner.key)
	go fmt.Fprintln(feed, "one")
	streamed, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	check(t, err)
	defer streamed.Body.Close()
	download := bufio.NewScanner(streamed.Body)
	equal(t, "the first line, with the request unfinished", fmt.Sprint(download.Scan(), download.Text()), "trueone")
	fmt.Fprintln(feed, "two")
	equal(t, "the second", fmt.Sprint(download.Scan(), download.Text()), "truetwo")
	feed.Close()

	stranger.expect(404, base+"/", "")
	bearer{t, owner.url, ""}.expect(401, base+"/", "")
	contains(t, "a wrong port", owner.expect(422, "/sandboxes/web/ports/0/", ""), `"field":"port"`)
	contains(t, "a port without a server", owner.expect(502, "/sandboxes/web/ports/8001/", ""), "nothing in the sandbox web listens")
	contains(t, "a browser", fetch(t, owner.url+base+"/", "", "X-Internal-Token", owner.key, "Sec-Fetch-Site", "none").body, "not shown on the API's origin")

	socket := openSocket(t, owner.url, "localhost", base+"/", "X-Internal-Token", owner.key)
	owner.expect(200, "/sandboxes/web/stop", "{}")
	_, err = socket.Read(make([]byte, 1))
	equal(t, "the WebSocket after a stop", err, io.EOF)
	contains(t, "a request after it", owner.expect(502, base+"/", ""), "is stopped")
}

func TestALinkLeadsABrowserToOnePortAndNowhereElse(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	s := serve(t, "", "--addr", "127.0.0.1:0")
	owner := s.newKey(t)
	owner.serveWeb("web")
	owner.serveWeb("other")
	v, neighbour := owner.visit("web"), owner.visit("other")

	seen := v.fetch("/sandboxes", "Cookie", "a=1; "+v.cookie+"; b=2", "Authorization", "Bearer "+owner.key, "X-Internal-Token", owner.key).body
	contains(t, "a path of the API", seen, "GET /sandboxes HTTP/1.1\nHost: "+v.host+"\n")
	contains(t, "the application's cookies", seen, "Cookie: a=1; b=2\n")
	equal(t, "the sandbox has seen the key or the link", strings.Contains(seen, owner.id()), false)
	contains(t, "the application's own credential", v.fetch("/", "Authorization", "Bearer own").body, "Authorization: Bearer own")
	set := v.fetch("/?Set-Cookie=a%3D1%3B+domain%3Dlocalhost%3B+Path%3D/&Set-Cookie=agent_runner_link%3Dx").header["Set-Cookie"]
	equal(t, "the cookies that it sets", fmt.Sprint(set), "[a=1; Path=/]")

	for name, c := range map[string]struct {
		headers []string
		status  int
	}{
		"no cookie":                 {[]string{"Cookie", "", "Authorization", "Bearer " + owner.key}, 401},
		"another sandbox's cookie":  {[]string{"Cookie", neighbour.cookie}, 401},
		"a cookie for another id":   {[]string{"Cookie", strings.Replace(v.cookie, ".web.", ".other.", 1)}, 401},
		"another port":              {[]string{"Host", "9" + v.host[1:]}, 401},
		"another sandbox's fetch":   {[]string{"Origin", "http://" + neighbour.host}, 403},
		"another sandbox's image":   {[]string{"Sec-Fetch-Site", "same-site", "Sec-Fetch-Mode", "no-cors"}, 403},
		"a fetch of the page's own": {[]string{"Origin", "http://" + v.host}, 200},
	} {
		equal(t, name, v.fetch("/", c.headers...).status, c.status)
	}
	equal(t, "the link's token at the API", fetch(t, v.url+"/sandboxes", "", "Cookie", v.cookie, "X-Internal-Token", strings.TrimPrefix(v.cookie, "agent_runner_link=")).status, 401)

	equal(t, "a deletion", send(t, http.MethodDelete, v.url+"/sandboxes/other", "", "X-Internal-Token", owner.key).status, 200)
	owner.expect(201, "/sandboxes", `{"id":"other"}`)
	equal(t, "a link to an earlier sandbox of that id", neighbour.fetch("/").status, 404)

	socket := openSocket(t, v.url, v.host, "/", "Cookie", v.cookie)
	_, err := s.RevokeKey(t.Context(), rpc.KeyID(owner.id()))
	check(t, err)
	_, err = socket.Read(make([]byte, 1))
	equal(t, "the WebSocket of a revoked key", err, io.EOF)
	equal(t, "its link", v.fetch("/").status, 401)
}

func TestWithoutKeysNoPageBorrowsItsVisitorsUID(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3", "curl")
	needRoot(t)
	s := serve(t, "", "--addr", "127.0.0.1:0")
	own := bearer{t, s.url(t), ""}
	own.serveWeb("web")
	v := own.visit("web")
	equal(t, "the page", v.fetch("/").status, 200)
	for _, headers := range [][]string{{"Origin", "http://" + v.host}, {"Origin", "null"}, {"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}} {
		for _, path := range []string{"/sandboxes", "/sandboxes/web/ports/8000/"} {
			equal(t, fmt.Sprint(path, headers), fetch(t, v.url+path, "", headers...).status, 403)
		}
	}
	contains(t, "another user with the link", alice.sh(t, "/", fmt.Sprintf("curl -s -H 'Host: %s' -b '%s' %s", v.host, v.cookie, v.url)), "uid 61301 is not the server's")
	s.newKey(t)
	equal(t, "the link once there are keys", v.fetch("/").status, 401)
}
