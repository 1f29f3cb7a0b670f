//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func networkIsOpenedLater(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	conn := mustEcho(t, b.publish(8000))
	equal(t, "with no network", endpoints(b.exec(shell(": </dev/tcp/b.test/80")).Network.Denied), "")
	b.allow(rpc.NetworkPolicy{AllowedHosts: []string{"a.test"}})
	first := b.exec(shell("for ((i = 1; i <= 101; i++)); do : </dev/tcp/b.test/$i; done")).Network
	equal(t, "a command with many denials", fmt.Sprint(len(first.Denied), first.Truncated), "100 true")
	next := b.exec(shell(": </dev/tcp/c.test/80")).Network
	equal(t, "the next command's", fmt.Sprint(endpoints(next.Denied), " ", next.Truncated), "c.test:80 false")
	equal(t, "the sandbox's", len(b.info().Network.Denied), 100)
	check(t, conn.CloseWrite())
	last, err := io.ReadAll(conn)
	equal(t, "a connection from before", fmt.Sprint(string(last), err), "bye<nil>")
}

// hostEcho returns the address of a server on the host that echoes.
func hostEcho(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return listener.Addr().String()
}

// hold returns a command that has connected to a hostEcho. For each line of input it prints the echo, and it ends when the connection does.
func (b box) hold(address string) rpc.JobID {
	p := shell(`exec 3<>/dev/tcp/` + strings.Replace(address, ":", "/", 1) + `; echo connected; cat <&0 >&3 & cat <&3`)
	p.Background, p.Command.Interactive = true, true
	id := b.exec(p).JobID
	(&service{Client: b.Client}).awaitOutput(b.t, "the command has connected", id)
	return id
}

func (b box) wasCut(what string, held rpc.JobID) {
	b.t.Helper()
	contains(b.t, what, b.wait(held).Stderr.Text, "reset by peer")
}

// reaches says, for each address, whether a command gets an answer from it.
func (b box) reaches(addresses ...string) (answers string) {
	for _, address := range addresses {
		answers += map[bool]string{true: "y", false: "n"}[b.sh(askEcho(address)) == "hi\n"]
	}
	return answers
}

func TestASandboxsNetworkChangesWhileItRuns(t *testing.T) {
	t.Parallel()
	s, one, other := serve(t, `network.allowed_hosts = ["127.0.0.1"]`), hostEcho(t), hostEcho(t)
	b := s.box(t, rpc.SandboxSettings{})
	equal(t, "at first", b.reaches(one, other), "nn")
	b.allow(rpc.NetworkPolicy{AllowedHosts: []string{one}})
	equal(t, "with one port", b.reaches(one, other), "yn")

	held := b.hold(one)
	b.allow(rpc.NetworkPolicy{AllowedHosts: []string{"127.0.0.1"}})
	equal(t, "with all ports", b.reaches(one, other), "yy")
	equal(t, "a connection that is still allowed", s.get(t, held).Status, rpc.StatusRunning)
	_, port, _ := net.SplitHostPort(one)
	number, _ := strconv.Atoi(port)
	isRefused(t, "a published port, which never leads back to the host", b.publish(number))

	b.allow(rpc.NetworkPolicy{AllowedHosts: []string{other}})
	b.wasCut("a connection that is not", held)
	equal(t, "with the other port", b.reaches(one, other), "ny")

	for field, wrong := range map[string]rpc.NetworkPolicy{
		"policy.network": {Network: "on"}, "policy.allowed_hosts[0]": {AllowedHosts: []string{"http://a.test"}}, "operator's": {AllowedHosts: []string{"a.test"}},
	} {
		_, err := s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Policy: &wrong})
		contains(t, "a wrong policy", fmt.Sprint(err), field)
	}
	b.stop()
	equal(t, "after those, and a stop", b.reaches(one, other), "ny")
	held = b.hold(other)
	b.allow(rpc.NetworkPolicy{Network: rpc.NetworkDisabled})
	b.wasCut("a connection of a network that is closed", held)
	equal(t, "at last", b.reaches(one, other), "nn")
}

func TestANetworkThatCannotBeOpenedLeavesTheSandboxAsItWas(t *testing.T) {
	t.Parallel()
	b := serve(t, "").box(t, rpc.SandboxSettings{})
	b.sh(`perl -e 'socket(S, 2, 2, 0); bind(S, pack("S n C4 x8", 2, 53, 127, 0, 0, 1)) or die $!; $pid = fork or sleep; print $pid' >pid 2>&1`)
	policy := rpc.NetworkPolicy{AllowedHosts: []string{"a.test"}}
	_, err := b.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Policy: &policy})
	contains(t, "with the port of DNS taken", fmt.Sprint(err), "listen for DNS")
	equal(t, "its hosts", len(b.info().Policy.AllowedHosts), 0)
	b.sh("kill $(<pid); while [[ -e /proc/$(<pid) ]]; do sleep 0.01; done")
	b.allow(policy)
	equal(t, "with that free", endpoints(b.exec(shell(": </dev/tcp/b.test/80")).Network.Denied), "b.test:80")
}

func TestTheOperatorAndTheWorkspaceNarrowARunningSandbox(t *testing.T) {
	t.Parallel()
	s, one, other := serve(t, `network.allowed_hosts = ["127.0.0.1"]`), hostEcho(t), hostEcho(t)
	workspace := rpc.WorkspaceParams{ID: "w", WorkspaceSettings: rpc.WorkspaceSettings{Policy: &rpc.Policy{AllowedHosts: []string{one, other}}}}
	_, err := s.CreateWorkspace(t.Context(), workspace)
	check(t, err)
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: "w"}})
	toOne, toOther := b.hold(one), b.hold(other)

	check(t, os.WriteFile(filepath.Join(filepath.Dir(s.socket), "config.toml"), fmt.Appendf(nil, "network.allowed_hosts = [%q]\nqueue.drain_seconds = 0", other), 0o644))
	check(t, s.Reload(t.Context()))
	b.wasCut("after the reload", toOne)
	equal(t, "commands after the reload", b.reaches(one, other), "ny")

	workspace.Policy = &rpc.Policy{}
	_, err = s.UpdateWorkspace(t.Context(), workspace)
	check(t, err)
	b.wasCut("after the workspace's update", toOther)
	equal(t, "commands after that", b.reaches(one, other), "nn")
}

func TestASecretWorksOnceItsHostIsAllowedAndAfterTmpIsEmptied(t *testing.T) {
	t.Parallel()
	s, o := serveOnline(t)
	b := s.box(t, rpc.SandboxSettings{Env: map[string]string{"REMOTE": o.secure}, Secrets: []rpc.Secret{{Env: "TOKEN", Value: token, Hosts: []string{remoteName}}}})
	b.allow(rpc.NetworkPolicy{AllowedHosts: []string{o.secure}})
	equal(t, "the first request", b.sh(clients["curl"]+"; rm -rf /tmp/.agent-runner"), "hello\n")
	r := b.exec(shell(clients["curl"]))
	equal(t, "the second", r.Stdout.Text+r.Stderr.Text, "hello\n")
	equal(t, "the connections of that command, and of the sandbox", fmt.Sprint(r.Network.Allowed[0].Count, b.info().Network.Allowed[0].Count), "1 2")
}
