//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

var portCases = []sandboxCase{
	{name: "a published port passes bytes, half-closes and resets", run: portsPassEverything, namespaces: true},
	{name: "a published port outlives a stop", run: portsOutliveAStop, namespaces: true},
	{name: "a network is opened while it runs", run: networkIsOpenedLater, namespaces: true},
}

// echoServer takes 4 or 6, for 127.0.0.1 or ::1, and a port. It echoes, and after the client's end says bye. It answers
// "reset" with a reset, and notes one that it gets in the file was-reset. It needs none of Perl's modules.
const echoServer = `my ($version, $port) = @ARGV; $SIG{CHLD} = "IGNORE";
	socket(L, $version == 4 ? 2 : 10, 1, 0) or die $!; setsockopt(L, 1, 2, 1);
	bind(L, $version == 4 ? pack("S n C4 x8", 2, $port, 127, 0, 0, 1) : pack("S n x19 C x4", 10, $port, 1)) or die $!; listen(L, 600) or die $!;
	exit if fork; close STDOUT; close STDERR;
	while (1) {
		accept(C, L) or next;
		if (fork) { close C; next }
		while ($n = sysread(C, $data, 65536)) {
			if ($data eq "reset\n") { setsockopt(C, 1, 13, pack("ii", 1, 0)); exit }
			syswrite(C, $data);
		}
		defined $n ? syswrite(C, "bye") : open(F, ">was-reset");
		exit;
	}`

// serveEcho returns once an echoServer listens.
func (b box) serveEcho(version, port int) {
	b.t.Helper()
	b.sh(fmt.Sprintf("perl -e '%s' %d %d", echoServer, version, port))
}

func (b box) publish(port int) string {
	b.t.Helper()
	published, err := b.Publish(b.t.Context(), rpc.PortParams{ID: b.id, Port: port})
	check(b.t, err)
	return published.Address
}

func (b box) allow(policy rpc.NetworkPolicy) {
	b.t.Helper()
	_, err := b.UpdateSandbox(b.t.Context(), rpc.SandboxUpdateParams{ID: b.id, Policy: &policy})
	check(b.t, err)
}

// echoed returns a connection on which an echoServer has answered, or why there is none.
func echoed(t *testing.T, address string) (*net.TCPConn, error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
	if _, err := io.WriteString(conn, "hi\n"); err != nil {
		return nil, err
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err == nil {
		equal(t, "the echo", line, "hi\n")
	}
	tcp, _ := conn.(*net.TCPConn)
	return tcp, err
}

func mustEcho(t *testing.T, address string) *net.TCPConn {
	t.Helper()
	conn, err := echoed(t, address)
	check(t, err)
	return conn
}

func isReset(t *testing.T, what string, err error) {
	t.Helper()
	if !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
		t.Errorf("%s: got %v, want a reset", what, err)
	}
}

func isRefused(t *testing.T, what, address string) {
	t.Helper()
	_, err := echoed(t, address)
	isReset(t, what, err)
}

func isCut(t *testing.T, what string, conn net.Conn) {
	t.Helper()
	_, err := io.ReadAll(conn)
	isReset(t, what, err)
}

func portsPassEverything(t *testing.T, s site) {
	for _, hosts := range [][]string{nil, {"a.test"}} {
		b := s.box(t, rpc.SandboxSettings{Policy: rpc.Policy{AllowedHosts: hosts}})
		isRefused(t, "a port without a server", b.publish(7000))
		for _, version := range []int{4, 6} {
			b.serveEcho(version, 8000+version)
			address := b.publish(8000 + version)

			conn, sent := mustEcho(t, address), make([]byte, 3<<20)
			_, _ = rand.Read(sent)
			go func() {
				_, _ = conn.Write(sent) // The reader sees what is missing.
				_ = conn.CloseWrite()
			}()
			got, err := io.ReadAll(conn)
			check(t, err)
			equal(t, "every byte, and an answer after the half-close", bytes.Equal(got, append(sent, "bye"...)), true)

			conn = mustEcho(t, address)
			_, err = io.WriteString(conn, "reset\n")
			check(t, err)
			isCut(t, "the server's reset", conn)

			conn = mustEcho(t, address)
			check(t, errors.Join(conn.SetLinger(0), conn.Close()))
			b.sh("until [[ -e was-reset ]]; do sleep 0.01; done; rm was-reset")
		}
		equal(t, "what the sandbox was denied", endpoints(b.info().Network.Denied), "")
	}
}

func portsOutliveAStop(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	address := b.publish(8000)
	equal(t, "a second call", b.publish(8000), address)
	conn := mustEcho(t, address)
	b.stop()
	isCut(t, "a connection at the stop", conn)
	isRefused(t, "a connection after it", address)
	info := b.info()
	equal(t, "the state and the ports", fmt.Sprint(info.State, info.Ports), "stopped[{8000 "+address+"}]")

	b.serveEcho(4, 8000)
	conn = mustEcho(t, address)
	withdrawn, err := b.Unpublish(t.Context(), rpc.PortParams{ID: b.id, Port: 8000})
	check(t, err)
	equal(t, "the address, and the ports left", fmt.Sprint(withdrawn.Address, b.info().Ports), address+"[]")
	isCut(t, "a connection to a withdrawn port", conn)
	_, err = echoed(t, address)
	equal(t, "the next is refused", errors.Is(err, syscall.ECONNREFUSED), true)
}

func TestWhatCannotBePublishedIsNamed(t *testing.T) {
	t.Parallel()
	b := serve(t, "").box(t, rpc.SandboxSettings{})
	taken := b.publish(1)
	for p, want := range map[rpc.PortParams]string{
		{Port: 0}: "request.invalid port", {Port: 65536}: "request.invalid port",
		{Port: 2, Listen: "0.0.0.0:0"}: "request.invalid listen", {Port: 2, Listen: "x"}: "request.invalid listen", {Port: 2, Listen: "70000"}: "request.invalid listen",
		{Port: 2, Listen: taken}: string(rpc.CodeConflict) + " listen", {Port: 1, Listen: "[::1]:0"}: string(rpc.CodeConflict) + " listen",
	} {
		p.ID = b.id
		_, err := b.Publish(t.Context(), p)
		equal(t, fmt.Sprint(p), fmt.Sprint(rpc.CodeOf(err), " ", detail(err, "field")), want)
	}
	_, err := b.Unpublish(t.Context(), rpc.PortParams{ID: b.id, Port: 2})
	equal(t, "a port that is not published", rpc.CodeOf(err), rpc.CodeNotFound)
	for port := 2; port <= 64; port++ {
		b.publish(port)
	}
	_, err = b.Publish(t.Context(), rpc.PortParams{ID: b.id, Port: 65})
	contains(t, "one too many", fmt.Sprint(err), "has 64 published ports")
}

func TestUnderReducedIsolationASandboxHasNoPortsAndNoNetwork(t *testing.T) {
	t.Parallel()
	needLandlock(t)
	b := serve(t, `jail = {isolation = "reduced"}`).box(t, rpc.SandboxSettings{})
	_, err := b.Publish(t.Context(), rpc.PortParams{ID: b.id, Port: 8000})
	contains(t, "a port", fmt.Sprint(err), "no loopback of its own")
	_, err = b.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Policy: &rpc.NetworkPolicy{AllowedHosts: []string{"a.test"}}})
	contains(t, "a network", fmt.Sprint(err), "no loopback of its own")
	equal(t, "the next command", b.sh("echo on"), "on\n")
}

func TestAPortKeepsItsAddressThroughARestartIfThatIsFree(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{})
	kept, lost := b.publish(8000), b.publish(8001)
	s.daemon.kill(t)
	squatter, err := net.Listen("tcp", lost)
	check(t, err)
	defer squatter.Close()
	s.startDaemon(t)
	b.serveEcho(4, 8000)
	b.serveEcho(4, 8001)
	ports := b.info().Ports
	if len(ports) != 2 || ports[0].Address != kept || ports[1].Address == lost {
		t.Fatalf("the ports were at %s and %s, and are %v", kept, lost, ports)
	}
	mustEcho(t, kept)
	mustEcho(t, ports[1].Address)
}

func TestAConnectionKeepsASandboxFromBeingIdle(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b, witness := s.box(t, rpc.SandboxSettings{}), s.box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	conn := mustEcho(t, b.publish(8000))
	for _, one := range []box{b, witness} {
		_, err := s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: one.id, IdleMS: new(int64(1))})
		check(t, err)
	}
	eventually(t, "the sandbox without a connection is paused", func() bool { return witness.info().State == rpc.SandboxPaused })
	check(t, conn.CloseWrite())
	last, err := io.ReadAll(conn)
	equal(t, "the end of the connection", fmt.Sprint(string(last), err), "bye<nil>")
	eventually(t, "the other is paused too", func() bool { return b.info().State == rpc.SandboxPaused })
	mustEcho(t, b.info().Ports[0].Address)
	equal(t, "its state with a new connection", b.info().State, rpc.SandboxRunning)
}

func TestConnectionsToPortsLeaveRoomForCommands(t *testing.T) {
	t.Parallel()
	b := serve(t, "").box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	address := b.publish(8000)
	var last net.Conn
	for range 512 {
		last = mustEcho(t, address)
	}
	isRefused(t, "one too many", address)
	equal(t, "a command", b.sh("echo room"), "room\n")
	last.Close()
	eventually(t, "there is room again", func() bool {
		_, err := echoed(t, address)
		return err == nil
	})
}

// askEcho is a script that prints what an echoServer at an address answers, if anything.
func askEcho(address string) string {
	return fmt.Sprintf(`{ exec 3<>/dev/tcp/%s && echo hi >&3 && head -n1 <&3; } 2>/dev/null | cat`, strings.Replace(address, ":", "/", 1))
}

func TestAPublishedPortServesOnlyItsOwner(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needUserNamespaces(t, daemonUser)
	s := newService(t, daemonUser, `network.allowed_hosts = ["127.0.0.1"]`, "--socket-group", strconv.Itoa(callersGroup), "--addr", "127.0.0.1:0").startDaemon(t)
	run := func(u user, args ...string) outcome {
		return finish(t, u.runner(t, append([]string{"--socket", s.socket}, args...)...))
	}
	addresses := map[*user]string{}
	for _, owner := range []*user{&alice, &daemonUser} {
		created := run(*owner, "sandbox", "create", "dev", "-p", "8000")
		equal(t, "the server", run(*owner, "sandbox", "exec", "dev", "--", "perl", "-e", echoServer, "4", "8000").status, 0)
		addresses[owner] = strings.TrimSpace(run(*owner, "sandbox", "publish", "dev", "8000").stdout)
		contains(t, "what create has said", created.stderr, addresses[owner])
		for _, client := range []*user{&alice, &bob, &daemonUser, {}} {
			got := succeed(t, client.command(t, "/bin/bash", "-c", askEcho(addresses[owner])))
			equal(t, fmt.Sprintf("uid %d is served by the port of uid %d", client.uid, owner.uid), got == "hi\n", client == owner)
		}
	}
	contains(t, "a low port", run(alice, "sandbox", "publish", "dev", "80:8001").stderr, "for the operator")

	// The daemon makes a job's connections, and so they have its uid.
	api := strings.TrimPrefix(s.url(t), "http://")
	job := run(bob, "exec", "--no-workspace", "--allow-host", addresses[&daemonUser]+","+api, "-c", askEcho(addresses[&daemonUser])+
		`; exec 3<>/dev/tcp/`+strings.Replace(api, ":", "/", 1)+`; printf 'GET /v1/jobs HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3; head -n1 <&3`)
	equal(t, "what another's job gets from the port and from HTTP", job.stdout, "HTTP/1.0 403 Forbidden\r\n")

	log := run(daemonUser, "audit", "--json").stdout
	for _, want := range []string{"sandbox.publish", "8000 at " + addresses[&alice], addresses[&alice] + " serves only uid 61301"} {
		contains(t, "the audit log", log, want)
	}
	equal(t, "unpublish", run(alice, "sandbox", "unpublish", "dev", "8000").status, 0)
	equal(t, "the withdrawn port", succeed(t, alice.command(t, "/bin/bash", "-c", askEcho(addresses[&alice]))), "")
}

func TestTheCommandLinePublishesPortsAndChangesTheNetwork(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	cli := func(args ...string) outcome { return finish(t, s.sandboxCLI(t, args...)) }
	contains(t, "a port that is taken", cli("create", "dev", "-p", hostEcho(t)+":8000").stderr, "address already in use")
	equal(t, "the sandbox's id is free again", cli("create", "dev").status, 0)
	contains(t, "a wrong port", cli("publish", "dev", "http").stderr, "is not [HOSTPORT:]PORT")
	started := cli("exec", "dev", "-p", "[::1]:0:8000", "--", "perl", "-e", echoServer, "4", "8000")
	address := strings.TrimSpace(strings.TrimPrefix(started.stderr, "agent-runner: port 8000 is at "))
	contains(t, "the address", address, "[::1]:")
	mustEcho(t, address)
	equal(t, "update", cli("update", "dev", "--allow-host", "a.test"), outcome{})
	for _, want := range []string{"8000 at " + address, "a.test"} {
		contains(t, "info", cli("info", "dev").stdout, want)
	}
}
