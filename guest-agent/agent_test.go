package guestagent

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/jail"
)

func (d *daemon) readScan(conn *wire.Conn) string {
	d.Helper()
	f, err := conn.Recv()
	d.check(err)
	scan, err := guestproto.ReceiveScan(conn, f)
	d.check(err)
	var found []string
	for _, c := range scan.Changes {
		found = append(found, map[bool]string{true: "-", false: "+"}[c.Deleted]+c.Path)
	}
	for _, m := range scan.Matches {
		found = append(found, "="+m.Path)
	}
	return strings.Join(found, " ")
}

func TestFilesAreCopiedInScannedAndFetched(t *testing.T) {
	d := boot(t, jail.Config{})
	large := strings.Repeat("0123456789", 1<<19)
	d.copyIn(map[string]string{"edited": "old", "kept.txt": large, "removed": "x"})
	d.setUp()
	wanted := &guestproto.ScanRequest{Globs: fstree.Globs{"*.txt"}}
	c := d.sh("cat edited; printf newer >edited; rm removed; touch added", start{Scan: wanted})
	c.ends(exit{}, "old")
	const want = "+added +edited -removed =kept.txt"
	if atExit, later := d.readScan(c.conn), d.readScan(wire.NewConn(d.request(guestproto.RequestScan, wanted))); atExit != want || later != want {
		t.Errorf("the scan at the exit is %q, and a later one %q", atExit, later)
	}
	if _, err := d.fetch("removed"); !errors.Is(err, unix.ENOENT) {
		t.Errorf("a file that is gone: %v", err)
	}
	if text, err := d.fetch("kept.txt"); err != nil || string(text) != large {
		t.Errorf("%d of %d bytes came, or the wrong ones: %v", len(text), len(large), err)
	}
}

func TestThePartsOfAWorkspaceAreCopiedInAndOut(t *testing.T) {
	d := boot(t, jail.Config{})
	workspace, workspaceDir := d.tree(map[string]string{"file": "work"})
	home, homeDir := d.tree(map[string]string{"file": "home"})
	parts := map[guestproto.Part]*fstree.Replica{guestproto.PartWorkspace: fstree.NewReplica(workspace), guestproto.PartHome: fstree.NewReplica(home)}
	for part, replica := range parts {
		d.check(replica.Send(wire.NewConn(d.request(guestproto.RequestCopyInPart, &part))))
	}
	d.setUp()
	d.sh("cat ~/file >>file; rm ~/file", start{}).ends(exit{}, "")
	for part, replica := range parts {
		d.check(replica.Receive(wire.NewConn(d.request(guestproto.RequestCopyOut, &part)), fstree.Unbounded))
	}
	text, _ := os.ReadFile(workspaceDir + "/file")
	if _, err := os.Stat(homeDir + "/file"); string(text) != "workhome" || !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the workspace's file has %q, and the home's gives %v", text, err)
	}
}

func TestTheSetUpClosesAReadOnlyWorkspaceAndConfiguresGit(t *testing.T) {
	d := boot(t, jail.Config{Unfinished: true})
	d.copyIn(map[string]string{"file": "text "})
	d.request(guestproto.RequestSetup, &guestproto.Setup{View: guestproto.View{ReadOnly: true}, Environment: guestproto.Environment{GitConfig: "[user]"}})
	d.sh("cat file $GIT_CONFIG_SYSTEM; touch file", start{}).ends(exit{Code: 1}, "text [user]")
}

func TestACopyInThatFailsEndsTheAgentWithItsCause(t *testing.T) {
	d := boot(t, jail.Config{})
	_ = wire.NewConn(d.request(guestproto.RequestCopyIn, nil)).Send(wire.FirstFree)
	err := d.ended()
	if failure, ok := errors.AsType[*guestproto.Failure](err); !ok || failure.Cause != guestproto.CauseFiles {
		t.Errorf("got %v", err)
	}
}

func (d *daemon) dial(port int) (_ *mux.Stream, refused bool) {
	d.Helper()
	s, answer, err := d.Call(guestproto.EncodeRequest(guestproto.RequestDial, new(guestproto.Port(port))))
	d.check(err)
	reply, err := wire.Parse[guestproto.Reply](wire.Frame{Payload: answer})
	d.check(err)
	return s, reply.Refused
}

func TestADialReachesAServerInTheSandbox(t *testing.T) {
	if _, err := exec.LookPath("/usr/bin/python3"); err != nil {
		t.Skip("needs python3")
	}
	d := running(t)
	server := d.sh(`exec python3 -c '
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
client, _ = listener.accept()
client.sendall(client.makefile("rb").read().upper())'`, session)
	server.await("listening")
	s, refused := d.dial(8000)
	if refused {
		t.Fatal("the server was not reached")
	}
	_, err := io.WriteString(s, strings.Repeat("ping", 1<<18))
	d.check(errors.Join(err, s.CloseWrite()))
	if got, err := io.ReadAll(s); err != nil || string(got) != strings.Repeat("PING", 1<<18) {
		t.Errorf("%d bytes came back: %v", len(got), err)
	}
	server.wait()
	if _, refused := d.dial(8000); !refused {
		t.Error("a port without a listener was reached")
	}
}

func TestADialNeverReachesTheHostsLoopback(t *testing.T) {
	for _, reduced := range []bool{false, true} {
		d := boot(t, jail.Config{Reduced: reduced})
		d.setUp()
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		d.check(err)
		t.Cleanup(func() { listener.Close() })
		if _, refused := d.dial(int(netip.MustParseAddrPort(listener.Addr().String()).Port())); !refused {
			t.Errorf("the test's own listener was reached, with reduced isolation %v", reduced)
		}
	}
}

func TestAHangUpEndsTheAgentAndItsProcesses(t *testing.T) {
	d := boot(t, jail.Config{Reduced: true}) // where the agent's exit alone would not end them
	d.setUp()
	c := d.sh("setsid sleep 600 & echo $!; wait", session)
	c.await("\n")
	d.socket.Close()
	status := d.status()
	if _, err := os.Stat("/proc/" + strings.TrimSpace(c.stdout)); status != 0 || err == nil {
		t.Errorf("the agent's status is %d, and its grandchild gives %v", status, err)
	}
}

func TestARequestThatBreaksTheProtocolEndsTheAgent(t *testing.T) {
	setup := guestproto.EncodeRequest(guestproto.RequestSetup, &guestproto.Setup{})
	sleep := func(leftovers guestproto.Leftovers) []byte {
		return guestproto.EncodeRequest(guestproto.RequestStart, &start{ID: 1, Argv: []string{"sleep", "600"}, Cwd: ".", Leftovers: leftovers})
	}
	for name, requests := range map[string][][]byte{
		"an empty request":           {{}},
		"an unknown request":         {setup, {255}},
		"a malformed set-up":         {setup[:2]},
		"a start before the set-up":  {sleep(guestproto.EndSandbox)},
		"a second set-up":            {setup, setup},
		"a copy-in after the set-up": {setup, {byte(guestproto.RequestCopyIn)}},
		"an id that is in use":       {setup, sleep(guestproto.EndSession), sleep(guestproto.EndSession)},
		"unknown leftovers":          {setup, sleep(99)},
	} {
		t.Run(name, func(t *testing.T) {
			d := boot(t, jail.Config{})
			for _, request := range requests {
				_, err := d.Open(request)
				d.check(err)
			}
			d.check(d.Flush())
			if status := d.status(); status != 1 {
				t.Errorf("the agent's status is %d", status)
			}
		})
	}
}

func TestAMalformedFrameEndsOnlyItsProcess(t *testing.T) {
	d := running(t)
	other := d.sh("exec cat", start{Stdin: true, Leftovers: guestproto.EndSession})
	other.control(guestproto.Control{Size: guestproto.Size{Rows: 1, Cols: 1}}) // It has no terminal, and ignores this.
	for _, frame := range []wire.Type{guestproto.TypeControl, guestproto.TypeHello} {
		c := d.sh("exec sleep 600", session)
		c.tell(frame)
		c.ends(killed, "")
	}
	stdin := other.stdin()
	_, err := fmt.Fprint(stdin, "alive")
	d.check(errors.Join(err, stdin.CloseWrite()))
	other.ends(exit{}, "alive")
}
