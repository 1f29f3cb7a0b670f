package e2e

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// An online is a daemon whose jobs can reach the remotes by name.
type online struct {
	*rpc.Client
	*remotes
	kind rpc.BackendKind
	user string
}

// serveOnline gives the daemon an /etc/hosts of its own, so that no name is asked of any server.
func serveOnline(t *testing.T, flags ...string) (*service, online) {
	t.Helper()
	needRoot(t)
	needPrograms(t, "git", "curl", "unshare")
	r := startRemotes(t)
	check(t, os.WriteFile(r.dir+"/hosts", []byte(hostsLine), 0o644))
	s := newService(t, user{}, r.config(), flags...)
	cmd := user{}.command(t, "unshare", slices.Concat([]string{
		"--mount", "sh", "-c", `mount --bind "$0" /etc/hosts && exec "$@"`, r.dir + "/hosts", filepath.Join(s.bin, "agent-runner"),
	}, s.flags)...)
	cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+r.certificate)
	s.daemon = start(t, cmd, "unix", s.socket)
	return s, online{Client: s.Client, remotes: r, kind: rpc.LocalProcess}
}

// request has the token for the secure remote as $TOKEN, and that remote as $REMOTE.
func (o online) request(text string) *rpc.RunJobRequest {
	r := script("set -e; REMOTE=" + o.secure + "; " + text)
	r.Backend.Kind, r.Limits.TimeoutMS, r.Policy.AllowedHosts = o.kind, new(int64(280_000)), []string{o.secure}
	r.Command.User, r.Secrets = o.user, []rpc.Secret{{Env: "TOKEN", Value: token, Hosts: []string{remoteName}}}
	return r
}

func (o online) run(t *testing.T, r *rpc.RunJobRequest) *rpc.RunJobResult {
	t.Helper()
	result, err := o.Run(t.Context(), r)
	check(t, err)
	bench{t: t}.succeeded(result)
	return result
}

// clients each print hello, with what they have fetched from the secure remote.
var clients = map[string]string{
	"curl": `curl -sSf -H "Authorization: Bearer $TOKEN" https://$REMOTE/hello`,
	"wget": `wget -qO- --user=u --password=$TOKEN https://$REMOTE/hello`,
	"git":  `git clone -q https://u:$TOKEN@$REMOTE/lib.git; sed s/one/hello/ lib/file`,
	"pip":  `pip install -q --disable-pip-version-check --no-compile --index-url https://u:$TOKEN@$REMOTE/simple --target site greet; python3 site/greet.py`,
	"npm": `echo "//$REMOTE/npm/:_authToken=$TOKEN" >~/.npmrc; echo {} >package.json
		npm install --loglevel=error --fetch-retries=0 --no-audit --no-fund --no-update-notifier --registry https://$REMOTE/npm/ greet >&2; node -r greet -e ''`,
	"node": `node --no-warnings -e "fetch('https://$REMOTE/hello', {headers: {authorization: '$TOKEN'}}).then(r => r.text()).then(s => process.stdout.write(s))"`,
	"java": `echo 'class A { public static void main(String[] a) throws Exception { var c = new java.net.URI(a[0]).toURL().openConnection();
		c.setRequestProperty("Authorization", a[1]); c.getInputStream().transferTo(System.out); } }' >A.java; java -XX:TieredStopAtLevel=1 A.java https://$REMOTE/hello $TOKEN`,
	"go": `GOPROXY=https://u:$TOKEN@$REMOTE/go GONOSUMDB='*' go mod download greet.test/greet@v1.0.0; cat ~/go/pkg/mod/greet.test/*/text`,
	"cargo": `export CARGO_REGISTRIES_R_INDEX=sparse+https://$REMOTE/cargo/ CARGO_REGISTRIES_R_TOKEN=$TOKEN CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token
		cargo init -q --vcs none --name a; echo 'greet = {version = "1", registry = "r"}' >>Cargo.toml; cargo fetch -q; cut -c4- ~/.cargo/registry/src/*/greet*/src/lib.rs`,
}

func (o online) fetchWith(t *testing.T, client string) {
	t.Helper()
	r := o.run(t, o.request(clients[client]))
	equal(t, "stdout", r.Stdout.Text, "hello\n")
	equal(t, "where it went", endpoints(r.Network.Allowed)+" / "+endpoints(r.Network.Denied), o.secure+" / ")
}

func endpoints(list []rpc.Connections) string {
	var all []string
	for _, c := range list {
		all = append(all, fmt.Sprint(c.Host, ":", c.Port))
	}
	return strings.Join(all, " ")
}

func TestRealClientsNeedNoSetUpAndNeverHaveTheToken(t *testing.T) {
	t.Parallel()
	toolchains := map[string]string{}
	var flags []string
	for client, ask := range map[string][]string{"go": {"go", "env", "GOROOT"}, "cargo": {"rustc", "--print", "sysroot"}} {
		if dir, err := exec.Command(ask[0], ask[1:]...).Output(); err == nil {
			toolchains[client] = strings.TrimSpace(string(dir))
			flags = append(flags, "--toolchain", toolchains[client])
		}
	}
	s, o := serveOnline(t, flags...)
	for client := range clients {
		t.Run(client, func(t *testing.T) {
			if toolchains[client] == "" {
				needPrograms(t, client)
			}
			o.fetchWith(t, client)
		})
	}
	lacksSecrets(t, o.remotes, s.store, s.daemon.log)
}

// lacksSecrets searches files for the token, also as git sends it, and for the SSH key outside its own file.
func lacksSecrets(t *testing.T, r *remotes, paths ...string) {
	t.Helper()
	search := func(texts ...string) string {
		args := []string{"-rliF", "--exclude=ssh_key"}
		for _, text := range texts {
			args = append(args, "-e", text)
		}
		return finish(t, user{}.command(t, "grep", append(args, paths...)...)).stdout
	}
	equal(t, "files with a secret", search(token, basic("x-access-token:"+token), strings.Split(r.sshKey, "\n")[3]), "")
	contains(t, "files with a secret's name", search("TOKEN"), "request.json") // so the search does see them
}

func (o online) reachAndRefuse(t *testing.T) {
	t.Helper()
	certificate, err := os.ReadFile(o.certificate)
	check(t, err)
	r := o.request(`curl -sSf http://` + o.plain + `; curl -sSf --cacert ca.pem https://$REMOTE/open
		for url in https://` + o.other + ` https://` + remoteName + `:1 http://192.0.2.1 http://` + strings.Replace(o.plain, remoteName, "127.0.0.1", 1) + `; do
			curl -s $url || echo $?; done; getent hosts unseen.test >/dev/null`)
	r.Secrets, r.Workspace.Files, r.Policy.AllowedHosts = nil, map[string]rpc.File{"ca.pem": {Content: certificate}}, []string{o.plain, o.secure}
	result := o.run(t, r)
	equal(t, "stdout", result.Stdout.Text, "plain \nopen\n7\n7\n7\n7\n")
	_, port, _ := strings.Cut(o.plain, ":")
	equal(t, "denied", endpoints(result.Network.Denied), "127.0.0.1:"+port+" 192.0.2.1:80 "+o.other+" "+remoteName+":1 unseen.test:0")
	equal(t, "a hint", result.Network.Denied[2].Hint, `add "`+o.other+`" to policy.allowed_hosts`)
	for _, c := range result.Network.Allowed {
		if c.Count != 1 || c.SentBytes == 0 || c.Bytes <= c.SentBytes {
			t.Errorf("allowed: %+v", c)
		}
	}
	equal(t, "allowed", len(result.Network.Allowed), 2)
}

// download is long enough to be spliced, and has a reader that falls behind.
func (o online) download(t *testing.T) {
	t.Helper()
	data := make([]byte, 24<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(data))
	}))
	defer server.Close()
	r := o.request("curl -sSf " + server.URL + " | sha256sum")
	r.Secrets, r.Policy.AllowedHosts = nil, []string{server.Listener.Addr().String()}
	result := o.run(t, r)
	equal(t, "its hash", result.Stdout.Text, fmt.Sprintf("%x  -\n", sha256.Sum256(data)))
	if c := result.Network.Allowed[0]; (c.Bytes-c.SentBytes)>>10 != int64(len(data))>>10 { // the header is under 1 KiB
		t.Errorf("%d bytes were counted as %+v", len(data), c)
	}
}

func (o online) keepTheSecret(t *testing.T) {
	t.Helper()
	certificate, err := os.ReadFile(o.certificate)
	check(t, err)
	r := o.request(`echo $TOKEN $PLAIN; cat $SSL_CERT_FILE ca.pem >both.pem; get() { curl -sS --cacert both.pem -H "Authorization: Bearer $TOKEN" "$@"; }
		get --location-trusted https://$REMOTE/away; get http://` + o.plain + `; get -H 'Host: other.test' https://$REMOTE/hello; get https://$REMOTE/echo`)
	r.Workspace.Files, r.Policy.AllowedHosts = map[string]rpc.File{"ca.pem": {Content: certificate}}, []string{o.plain, o.secure, o.other}
	r.Secrets = append(r.Secrets, rpc.Secret{Env: "PLAIN", Value: "in-the-sandbox-" + token})
	result := o.run(t, r)
	placeholder, _, _ := strings.Cut(result.Stdout.Text, " ")
	contains(t, "what the job has", placeholder, "placeholder")
	equal(t, "stdout", result.Stdout.Text, placeholder+" ***\nother\nplain Bearer "+placeholder+"\nagent-runner: this connection is for "+remoteName+"\nBearer ***\n")
	o.mu.Lock()
	defer o.mu.Unlock()
	equal(t, "what the redirect's host got", o.seen[len(o.seen)-1], "Bearer "+placeholder)
}

func TestAnAllowedHostIsReachedAndAnotherIsListed(t *testing.T) {
	t.Parallel()
	_, o := serveOnline(t)
	o.reachAndRefuse(t)
}

func TestALargeDownloadArrivesWholeAndIsCounted(t *testing.T) {
	t.Parallel()
	_, o := serveOnline(t)
	o.download(t)
}

func TestOnlyASecretsOwnHostGetsIt(t *testing.T) {
	t.Parallel()
	s, o := serveOnline(t)
	o.keepTheSecret(t)
	lacksSecrets(t, o.remotes, s.store, s.daemon.log)
}

// echoOnTheHost answers each connection, at its end, with all that it got. It also passes that on.
func echoOnTheHost(t *testing.T) (port string, got <-chan string) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	received := make(chan string, 1000)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				data, _ := io.ReadAll(conn)
				received <- string(data)
				_, _ = conn.Write(data)
			}()
		}
	}()
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return port, received
}

// manyWays connects as programs do, to the port in its argument.
const manyWays = `
import asyncio, ctypes, os, socket, sys, threading
port = int(sys.argv[1])
def echo(family=socket.AF_INET, host="127.0.0.1", timeout=None, data=b"x"):
    with socket.socket(family) as s:
        s.settimeout(timeout); s.connect((host, port)); s.sendall(data); s.shutdown(socket.SHUT_WR)
        assert s.makefile("rb").read() == data
echo(); echo(timeout=100); echo(data=os.urandom(9 << 20))
if os.path.exists("/proc/net/if_inet6"): echo(socket.AF_INET6, "::ffff:127.0.0.1"); echo(socket.AF_INET6, "::1")
threads = [threading.Thread(target=echo) for _ in range(40)]
for t in threads: t.start()
for t in threads: t.join()
ctypes.CDLL(None).prctl(4, 0); echo()  # undumpable

own = socket.socket(); own.bind(("127.0.0.1", 80))
assert socket.socket().connect_ex(("127.0.0.1", 80)) == 111
own.listen(); assert socket.create_connection(("127.0.0.1", 80)).getpeername() == ("127.0.0.1", 80)
with socket.create_server(("127.0.0.1", port)): assert socket.create_connection(("127.0.0.1", port)).getpeername()[1] == port
echo()  # the host's again
unix = socket.socket(socket.AF_UNIX); unix.bind("/tmp/s"); unix.listen(); socket.socket(socket.AF_UNIX).connect("/tmp/s")
assert socket.socket(type=socket.SOCK_DGRAM).connect_ex(("192.0.2.1", 53)) == 101
print("done", [name for _, name in socket.if_nameindex() if name.startswith(("e", "l"))], flush=True)
socket.create_connection(("localhost", port)).sendall(b"last words"); os._exit(0)
`

func TestAPortOfTheHostAppearsInside(t *testing.T) {
	needPrograms(t, "python3")
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		port, got := echoOnTheHost(t)
		r := script(`python3 -c "$0" ` + port)
		r.Command.Argv, r.Policy.AllowedHosts = append(r.Command.Argv, manyWays), []string{"127.0.0.1:" + port}
		denied := s.run(t, r)
		equal(t, "before the operator names it", codeOf(denied), rpc.CodeNetworkDenied)
		contains(t, "the hint", denied.Error.Hint, `add "127.0.0.1:`+port+`"`)

		reduced := s.run(t, script("true")).Isolation.Filesystem == "landlock"
		s.configure(t, map[bool]string{true: "jail.isolation = 'reduced'\n"}[reduced]+"network.allowed_hosts = ['localhost:"+port+"']")
		check(t, s.Reload(t.Context()))
		result := s.run(t, r)
		if reduced {
			contains(t, "under reduced isolation", fmt.Sprint(result.Status, result.Error), "backend_unavailable")
			return
		}
		equal(t, "the job", result.Stdout.Text+result.Stderr.Text+endpoints(result.Network.Denied), "done ['lo']\n")
		eventually(t, "its last words have come", func() bool { return len(got) > 0 && <-got == "last words" })
	})
}

// uploading writes until nothing more is taken, and exits.
const uploading = `
import socket, sys
s = socket.create_connection(("127.0.0.1", int(sys.argv[1]))); s.settimeout(0.5)
try:
    while True: s.send(bytes(1 << 16))
except TimeoutError: pass
`

func TestAnUploadThatIsCutShortIsNoCleanEnd(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	s := serve(t, "network.allowed_hosts = ['localhost:"+port+"']")
	r := script(`python3 -c "$0" ` + port)
	r.Command.Argv, r.Policy.AllowedHosts = append(r.Command.Argv, uploading), []string{"127.0.0.1:" + port}
	contains(t, "the report", fmt.Sprint(s.run(t, r).Network.Allowed), "the job ended before the server had taken all")
	conn, err := listener.Accept()
	check(t, err)
	defer conn.Close()
	_, err = io.Copy(io.Discard, conn)
	contains(t, "what the server sees", fmt.Sprint(err), "connection reset")
}

func TestAnExecProcessHasItsJobsNetworkAndSecrets(t *testing.T) {
	t.Parallel()
	_, o := serveOnline(t)
	r := o.request("sleep 600")
	r.Secrets = append(r.Secrets, rpc.Secret{Env: "PLAIN", Value: "plain-value"})
	job := openSession(t, o.Client, r)
	process := job.exec("REMOTE=" + o.secure + "; " + clients["curl"] + "; echo $PLAIN; curl -s https://denied.test")
	equal(t, "the command", process.Stdout.Text+endpoints(process.Network.Denied), "hello\n***\ndenied.test:443")
	running, err := o.Get(t.Context(), job.id)
	check(t, err)
	equal(t, "the running job", endpoints(running.Network.Allowed), o.secure)
}

func TestTheOperatorBoundsTheNetwork(t *testing.T) {
	s := serve(t, "")
	verdict := func(config string, network rpc.Network, hosts ...string) string {
		s.configure(t, config)
		check(t, s.Reload(t.Context()))
		r := script("true")
		r.Policy.Network, r.Policy.AllowedHosts = network, hosts
		v, err := s.Validate(t.Context(), r)
		if err != nil {
			return err.Error()
		}
		return cmp.Or(v.Error, &rpc.Error{Hint: fmt.Sprint(v.Request.Policy.Network, v.Request.Policy.AllowedHosts)}).Hint
	}
	const full, narrow = "autonomy.level = 'full'\n", "network.allowed_hosts = ['*.Example.org:443']"
	equal(t, "names as people type them", verdict("", "", " PyPI.org. ", "bücher.example:8443"), "allowlist[pypi.org xn--bcher-kva.example:8443]")
	contains(t, "a URL", verdict("", "", "https://me:password@pypi.org/simple"), `"…@pypi.org/simple" is a URL`)
	contains(t, "enabled", verdict("", rpc.NetworkEnabled), `autonomy.level to "full"`)
	contains(t, "any host on one port", verdict("", "", "*:443"), `autonomy.level to "full"`)
	equal(t, "a star at that level", verdict(full, "", "*"), "enabled[*]")
	contains(t, "enabled under a narrow list", verdict(full+narrow, rpc.NetworkEnabled), `can add "*"`)
	equal(t, "a host in it", verdict(narrow, "", "a.example.org:443"), "allowlist[a.example.org:443]")
	contains(t, "every port of that", verdict(narrow, "", "a.example.org"), `ask for "a.example.org:443"`)
}
