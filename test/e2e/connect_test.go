package e2e

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// runOnline is runPython on a daemon of its own.
func runOnline(t *testing.T, program string) (port string, _ *rpc.RunJobResult) {
	t.Helper()
	needPrograms(t, "python3")
	_, o := serveOnline(t)
	return o.runPython(t, program)
}

// runPython runs a program that can reach an echo server of the host's, as the loopback's PORT and as FAR.
func (o online) runPython(t *testing.T, program string) (port string, _ *rpc.RunJobResult) {
	t.Helper()
	port, got := echoOnTheHost(t)
	go func() {
		for t.Context().Err() == nil {
			select {
			case <-got:
			case <-t.Context().Done():
			}
		}
	}()
	r := o.request(`exec python3 -c "$0"`)
	r.Secrets, r.Policy.AllowedHosts = nil, []string{"127.0.0.1:" + port, remoteName + ":" + port}
	r.Command.Argv = append(r.Command.Argv, fmt.Sprintf(`
import errno, os, signal, socket
PORT = %s; FAR = socket.gethostbyname(%q)
def echo(host, timeout=None):
    with socket.socket() as s:
        s.settimeout(timeout); s.connect((host, PORT)); s.sendall(b"x"); s.shutdown(socket.SHUT_WR)
        assert s.recv(2) == b"x" and s.recv(1) == b""
def outcome(host, port):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as s:
        return errno.errorcode.get(s.connect_ex((host, port)), "ok")
`, port, remoteName)+program)
	return port, o.run(t, r)
}

func TestNoSignalMakesAConnectionFail(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	_, o := serveOnline(t)
	o.connectUnderSignals(t, 200*time.Microsecond, 200)
}

func (o online) connectUnderSignals(t *testing.T, period time.Duration, rounds int64) {
	t.Helper()
	_, result := o.runPython(t, fmt.Sprintf("PERIOD, ROUNDS = %g, %d", period.Seconds(), rounds)+`
own, unix = socket.create_server(("127.0.0.1", 80)), socket.create_server("/tmp/s", family=socket.AF_UNIX)
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, PERIOD, PERIOD)
for i in range(ROUNDS):
    for timeout in None, 100:
        echo(FAR, timeout); echo("127.0.0.1", timeout)
    for server in own, unix:
        with socket.socket(server.family) as s:
            s.connect(server.getsockname()); s.sendall(b"x"); server.accept()[0].close()
signal.setitimer(signal.ITIMER_REAL, 0)`)
	for _, c := range result.Network.Allowed {
		equal(t, "connections to "+c.Host, fmt.Sprint(c.Count >= 2*rounds, c.Error), "true")
	}
	equal(t, "hosts", len(result.Network.Allowed), 2)
}

func TestAJobsOwnServerTakesNoConnectionForTheOutside(t *testing.T) {
	t.Parallel()
	runOnline(t, `
bound = socket.socket(); bound.bind(("", PORT))  # without SO_REUSEADDR, and it does not listen
echo(FAR); echo("127.0.0.1"); bound.close()
held = socket.create_connection((FAR, PORT)); assert held.getpeername() == (FAR, PORT)
own = socket.create_server(("", PORT)); echo(FAR)
s = socket.create_connection(("127.0.0.1", PORT)); accepted, peer = own.accept()
assert peer == s.getsockname()
accepted.close()
try:
    while True: s.sendall(b"a closed socket on a port of the host's still resets its peer")
except (BrokenPipeError, ConnectionResetError): pass
if os.path.exists("/proc/net/if_inet6"):
    with socket.create_server(("::", 80), family=socket.AF_INET6):
        assert (outcome("2001:db8::7", 80), outcome("::1", 80)) == ("ECONNREFUSED", "ok")`)
}

func TestARefusedConnectionFailsAndIsReported(t *testing.T) {
	t.Parallel()
	port, result := runOnline(t, `
print(outcome(FAR, 1), outcome("192.0.2.1", 80), outcome("127.0.0.1", 81))
held = [socket.create_connection((FAR, PORT)) for _ in range(256)]
print(outcome(FAR, PORT))
try: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
except PermissionError: print("no raw socket")
print(outcome("127.0.0.1", 82), flush=True); os._exit(0)`)
	equal(t, "stdout", result.Stdout.Text, strings.Repeat("ECONNREFUSED ", 2)+"ECONNREFUSED\nECONNREFUSED\nno raw socket\nECONNREFUSED\n")
	equal(t, "denied", endpoints(result.Network.Denied), "127.0.0.1:81 127.0.0.1:82 192.0.2.1:80 "+remoteName+":1")
	equal(t, "allowed", endpoints(result.Network.Allowed)+": "+result.Network.Allowed[0].Error, net.JoinHostPort(remoteName, port)+": 256 connections are open")
}

func TestEveryPortOfTheHostCanAppearInside(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	port, _ := echoOnTheHost(t)
	s := serve(t, "network.allowed_hosts = ['localhost']")
	r := script(`python3 -c "$0" ` + port)
	r.Command.Argv, r.Policy.AllowedHosts = append(r.Command.Argv, `
import socket, sys
s = socket.create_connection(("127.0.0.1", int(sys.argv[1]))); s.sendall(b"host"); s.shutdown(socket.SHUT_WR); print(s.recv(9))
own = socket.create_server(("127.0.0.1", int(sys.argv[1])))
s = socket.create_connection(own.getsockname()); own.accept()[0].sendall(b"own"); print(s.recv(9))`), []string{"localhost"}
	result := s.run(t, r)
	equal(t, "the job", result.Stdout.Text+result.Stderr.Text+endpoints(result.Network.Allowed), "b'host'\nb'own'\nlocalhost:"+port)
}

func TestALookupForConfiguredFamiliesFindsBoth(t *testing.T) {
	t.Parallel()
	runOnline(t, `
def look_up(host, family): return socket.getaddrinfo(host, 1, family, flags=socket.AI_ADDRCONFIG)[0][4][0]
assert look_up("`+remoteName+`", socket.AF_INET) == FAR
assert socket.create_connection((FAR, PORT)).getsockname()[0] == "127.0.0.1"
if os.path.exists("/proc/net/if_inet6"): assert look_up("::1", socket.AF_UNSPEC) == "::1"`)
}

// A microVM's jail is built in the same way.
func TestAJailOnAnImageHasItsNetwork(t *testing.T) {
	t.Parallel()
	s := serveWithDisks(t)
	s.importImage(t, smallRoot(t, ""))
	port, got := echoOnTheHost(t)
	s.configure(t, "network.allowed_hosts = ['localhost']")
	check(t, s.Reload(t.Context()))
	r := on(rpc.Container, "", "echo sent >/dev/tcp/127.0.0.1/"+port+" && ! echo >/dev/tcp/192.0.2.1/80")
	r.Policy.AllowedHosts = []string{"localhost:" + port}
	result := s.run(t, r)
	bench{t: t}.succeeded(result)
	equal(t, "what the host got, and what was denied", <-got+endpoints(result.Network.Denied), "sent\n192.0.2.1:80")
}
