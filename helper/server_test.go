package helper

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/builder"
	helperconfig "github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// socketDir returns a directory with a short path.
func socketDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "helper-") //nolint:usetesting // a socket's path must be short
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	return dir
}

// serveAs starts a server that takes daemonUID for the daemon. Its sandboxes have an agent that exits at once.
func serveAs(t *testing.T, daemonUID int) (dial func() *net.UnixConn, scratch string) {
	t.Helper()
	dir, config := socketDir(t), helperconfig.Default()
	config.DaemonUID, config.PublicSocket, scratch = daemonUID, filepath.Join(dir, "public"), filepath.Join(dir, "scratch")
	config.StateDir, config.Profiles["small"] = dir, &helperconfig.Profile{Limits: helperproto.Limits{MemoryMB: 32}}
	config.Pool.Size = 0
	check(t, config.Validate())
	server, err := newServer(&config, slog.New(slog.DiscardHandler), builder.Options{Images: &config, Agent: "/bin/true", Scratch: scratch, Etc: t.TempDir(), Cgroups: &cgroup.Parent{}, IDs: builder.EmbeddedIDs(), Reduced: true})
	check(t, err)
	address := &net.UnixAddr{Net: "unixpacket", Name: filepath.Join(dir, "sock")}
	listener, err := net.ListenUnix(address.Net, address)
	check(t, err)
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		server.Serve(ctx, listener, 0)
	}()
	t.Cleanup(func() { stop(); <-done })
	return func() *net.UnixConn {
		conn, err := net.DialUnix(address.Net, nil, address)
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}, scratch
}

func TestOnlyTheDaemonsUserIsServed(t *testing.T) {
	dial, _ := serveAs(t, os.Geteuid()+1)
	answer, _, err := helperproto.Receive[helperproto.Reply](dial())
	if err != nil || !strings.Contains(answer.Error, "is not the daemon's") {
		t.Errorf("got %+v, %v", answer, err)
	}
}

func TestAWrongRequestCostsOnlyItsConnection(t *testing.T) {
	const create = `{"Version":6,"Op":"create","Limits":{"MemoryMB":64,"CPUCount":1,"MaxProcesses":8,"DiskMB":1}}`
	dial, scratch := serveAs(t, os.Geteuid())
	null, err := os.Open(os.DevNull)
	check(t, err)
	defer null.Close()
	for _, c := range []struct {
		packets     []string
		descriptors int // with the last
		says        string
	}{
		{[]string{`nonsense`}, 0, "malformed"},
		{[]string{`{"Version":6,"Op":"create","UID":0}`}, 0, "unknown field"},
		{[]string{strings.Repeat(" ", helperproto.MaxMessage+1)}, 0, "too large"},
		{[]string{`{"Version":9,"Op":"create"}`}, 0, "version 9"},
		{[]string{`{"Version":6,"Op":"mount"}`}, 0, "unknown request"},
		{[]string{`{"Version":6,"Op":"usage"}`}, 0, "out of order"},
		{[]string{create, create}, 0, "out of order"},
		{[]string{create, `{"Version":6,"Op":"destroy"}`, `{"Version":6,"Op":"usage"}`}, 0, "out of order"},
		{[]string{strings.Replace(create, "64", "-1", 1)}, 0, "memory_mb"},
		{[]string{strings.Replace(create, ":8", ":99999999", 1)}, 0, "max_processes"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"chroot","Op"`, 1)}, 0, "no such sandbox"},
		{[]string{strings.Replace(create, `"Op"`, `"Profile":"default","Op"`, 1)}, 0, "no such sandbox"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","Top":"../../etc","Op"`, 1)}, 0, "is no layer's id"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","Profile":"absent","Op"`, 1)}, 0, "no profile"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","Profile":"small","Op"`, 1)}, 0, "memory_mb"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","BootArgs":"quiet","Op"`, 1)}, 0, "unknown field"},
		{[]string{strings.Replace(create, `"Op"`, `"Layer":"../..","Op"`, 1)}, 0, "no layer"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","Layer":"x","Op"`, 1)}, 0, "takes no layer"},
		{[]string{strings.Replace(create, `"Op"`, `"Volume":"../../../../../../etc","Op"`, 1)}, 0, "no volume's id"},
		{[]string{strings.Replace(create, `"Op"`, `"Dir":"/","Op"`, 1)}, 0, "unknown field"},
		{[]string{strings.Replace(create, `"Op"`, `"Kind":"microvm","Volume":"x","Op"`, 1)}, 0, "no microVM"},
		{[]string{`{"Version":6,"Op":"remove_volume","Volume":"../assets/0000000000"}`}, 0, "no volume's id"},
		{[]string{`{"Version":6,"Op":"volume"}`}, 0, "no volume's id"},
		{[]string{`{"Version":6,"Op":"release"}`}, 0, "out of order"},
		{[]string{create}, 1, "descriptors"},
		{[]string{`{"Version":6,"Op":"read","Path":"/tmp"}`}, 0, "descriptors"},
		{[]string{`{"Version":6,"Op":"read","Path":"/tmp"}`}, 2, "descriptors"},
		{[]string{`{"Version":6,"Op":"read","Path":"/tmp"}`}, 1, "no Unix socket"},
	} {
		conn := dial()
		var answer helperproto.Reply
		for i, packet := range c.packets {
			if answer.Error != "" {
				t.Fatalf("%.60q: refused early: %s", c.packets, answer.Error)
			}
			var rights []byte
			if i == len(c.packets)-1 && c.descriptors > 0 {
				rights = unix.UnixRights([]int{int(null.Fd()), int(null.Fd())}[:c.descriptors]...)
			}
			_, _, err := conn.WriteMsgUnix([]byte(packet), rights, nil)
			check(t, err)
			var socket *os.File
			answer, socket, err = helperproto.Receive[helperproto.Reply](conn)
			check(t, err)
			socket.Close()
		}
		_, _, err := helperproto.Receive[helperproto.Reply](conn)
		left, _ := os.ReadDir(scratch)
		if !strings.Contains(answer.Error, c.says) || !errors.Is(err, io.EOF) || len(left) > 0 {
			t.Errorf("%.60q: got %q, then %v, and %d sandboxes are left", c.packets, answer.Error, err, len(left))
		}
	}
}

func TestOnlyACallersConnectionConveysItsRights(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, for SIOCUNIXFILE")
	}
	dir := socketDir(t)
	public, disguise := filepath.Join(dir, "public"), filepath.Join(dir, "disguise")
	listen := func(path string) *net.UnixListener {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		check(t, err)
		t.Cleanup(func() { listener.Close() })
		return listener
	}
	connect := func(listener *net.UnixListener, from *net.UnixAddr) (client, accepted *net.UnixConn) {
		client, err := net.DialUnix("unix", from, &net.UnixAddr{Name: listener.Addr().String()})
		check(t, err)
		accepted, err = listener.AcceptUnix()
		check(t, err)
		t.Cleanup(func() { client.Close(); accepted.Close() })
		return client, accepted
	}
	judge := func(conn syscall.Conn, publicSocket string) (credential *syscall.Credential, err error) {
		check(t, sys.Control(conn, func(fd int) error {
			copied, dupErr := unix.Dup(fd)
			f := os.NewFile(uintptr(copied), "")
			defer f.Close()
			credential, err = callerOf(f, publicSocket)
			return dupErr
		}))
		return credential, err
	}
	listener, other := listen(public), listen(filepath.Join(dir, "other"))
	client, accepted := connect(listener, nil)
	if credential, err := judge(accepted, public); err != nil || credential.Uid != 0 {
		t.Fatalf("a caller's connection: %+v, %v", credential, err)
	}
	_, elsewhere := connect(other, nil)
	disguised, _ := connect(other, &net.UnixAddr{Name: disguise})
	gone, abandoned := connect(listener, nil)
	gone.Close()
	for name, c := range map[string]struct {
		conn   syscall.Conn
		public string
	}{
		"the listener": {listener, public}, "the client's end": {client, public}, "another socket's connection": {elsewhere, public},
		"a client end that is bound to the public path": {disguised, disguise}, "one whose caller has gone": {abandoned, public},
	} {
		if credential, err := judge(c.conn, c.public); err == nil {
			t.Errorf("%s conveys %+v", name, credential)
		}
	}
}

// FuzzRequests sends a real server the lines of its input, as a faulty daemon might, with a descriptor for each leading +.
// Whatever it makes is in its own directory, and goes with the connection.
func FuzzRequests(f *testing.F) {
	const limits = `"Limits":{"MemoryMB":64,"CPUCount":1,"MaxProcesses":8,"DiskMB":1}`
	for _, seed := range []string{
		`{"Version":6,"Op":"create",` + limits + "}\n" + `{"Version":6,"Op":"usage"}` + "\n" + `{"Version":6,"Op":"destroy"}`,
		`{"Version":6,"Op":"create","Kind":"microvm","Profile":"small","Top":"sha256:00",` + limits + `}`,
		`{"Version":6,"Op":"create","Layer":"../public","Volume":"../public",` + limits + `}`,
		`{"Version":6,"Op":"remove_volume","Volume":"../canary"}`, `{"Version":6,"Op":"make_volume","Volume":"../canary",` + limits + `}`,
		`{"Version":6,"Op":"volume","Volume":"aaaaaaaaaaaaaaaaaaaaaaaaaa"}` + "\n" + `{"Version":6,"Op":"release"}`,
		`{"Version":6,"Op":"layer"}`, `{"Version":6,"Op":"read","Path":"."}`, `{"Version":6,"Op":"profiles"}` + "\n[]",
		`+{"Version":6,"Op":"read","Path":"."}`, `+++++{"Version":6,"Op":"create",` + limits + `}`, "++nonsense",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, packets string) {
		dial, scratch := serveAs(t, os.Geteuid())
		state := filepath.Dir(scratch)
		check(t, os.WriteFile(state+"/canary", nil, 0o600))
		files := func() (all []string) {
			check(t, filepath.WalkDir(state, func(path string, _ fs.DirEntry, err error) error {
				all = append(all, path)
				return err
			}))
			return all
		}
		before, conn := files(), dial()
		kept, sent, err := os.Pipe()
		check(t, err)
		defer kept.Close()
		for packet := range strings.SplitSeq(packets, "\n") {
			text := strings.TrimLeft(packet, "+")
			rights := unix.UnixRights(slices.Repeat([]int{int(sent.Fd())}, min(len(packet)-len(text), 8))...)
			_, _, _ = conn.WriteMsgUnix([]byte(text), rights, nil) // it may have hung up
		}
		sent.Close()
		_ = conn.CloseWrite()
		for err := error(nil); err == nil; {
			var attached *os.File
			_, attached, err = helperproto.Receive[helperproto.Reply](conn)
			attached.Close()
		}
		conn.Close()
		check(t, kept.SetReadDeadline(time.Now().Add(time.Minute)))
		if _, err := kept.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Error("it has written to a descriptor, or kept one:", err)
		}
		if after := files(); !slices.Equal(after, before) {
			t.Errorf("before %q, and after %q", before, after)
		}
	})
}
