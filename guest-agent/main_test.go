package guestagent

import (
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/jail/etc"
	"github.com/agent-runner/agent-runner/test/probe"
)

// TestMain lets the test binary be the agent, which must have a process to itself: it reaps every child.
func TestMain(m *testing.M) {
	if Wanted() {
		os.Exit(Main())
	}
	os.Exit(m.Run())
}

// A daemon is the test's end of the socket pair to an agent, in a jail that needs no root.
type daemon struct {
	*testing.T
	*mux.Mux
	socket *os.File
	outer  *wire.Conn
	lastID guestproto.ProcessID
	// ended waits for the end of the connection, and returns its cause.
	ended func() error
	// status waits for the agent's exit status.
	status func() int
}

func (d *daemon) check(err error) {
	d.Helper()
	if err != nil {
		d.Fatal(err)
	}
}

// boot returns once the agent has said hello.
func boot(t *testing.T, c jail.Config) *daemon {
	t.Helper()
	lacking := probe.Landlock()
	if !c.Reduced {
		lacking = probe.UserNamespaces(nil)
	}
	if lacking != nil {
		t.Skip(lacking)
	}
	d := &daemon{T: t}
	self, err := os.Open("/proc/self/exe")
	d.check(err)
	defer self.Close()
	c.Agent, c.Scratch, c.ShmBytes = self, t.TempDir(), 1<<20
	public := etc.Copy{Source: t.TempDir(), Dir: t.TempDir()}
	d.check(public.Refresh())
	c.Etc = public.Files()
	agent, socket, err := jail.Launch(c)
	d.check(err)
	d.socket, d.status = socket, sync.OnceValue(func() int {
		state, _ := agent.Wait()
		return state.ExitCode()
	})
	t.Cleanup(func() {
		socket.Close()
		d.status()
	})
	conn := wire.NewConn(socket)
	f, err := conn.Recv()
	d.check(err)
	if f.Type != guestproto.TypeHello {
		t.Fatal(failureIn(f))
	}
	d.outer = conn
	d.Mux = mux.New(conn, mux.Daemon)
	ended := make(chan error, 1)
	go func() {
		ended <- d.Mux.Run(func(*mux.Stream, []byte) error { return errors.New("the agent has opened a stream") }, failureIn)
	}()
	d.ended = func() error { return <-ended }
	return d
}

func failureIn(f wire.Frame) error {
	failure, err := wire.Parse[guestproto.Failure](f)
	if err != nil || f.Type != guestproto.TypeFailure {
		return f.Unexpected()
	}
	return &failure
}

// running returns an agent that is set up.
func running(t *testing.T) *daemon {
	t.Helper()
	d := boot(t, jail.Config{})
	d.setUp()
	return d
}

// inEachJail runs a test on an agent that is PID 1, and on one that is only a subreaper.
func inEachJail(t *testing.T, test func(*daemon)) {
	t.Helper()
	for name, reduced := range map[string]bool{"full": false, "reduced": true} {
		t.Run(name, func(t *testing.T) {
			d := boot(t, jail.Config{Reduced: reduced})
			d.setUp()
			test(d)
		})
	}
}

func (d *daemon) request(t wire.Type, message wire.Message) *mux.Stream {
	d.Helper()
	s, err := d.Open(guestproto.EncodeRequest(t, message))
	d.check(errors.Join(err, d.Flush()))
	return s
}

func (d *daemon) setUp() { d.request(guestproto.RequestSetup, &guestproto.Setup{}).Close() }

// A command is the test's end of a process.
type command struct {
	*daemon
	id             guestproto.ProcessID
	stream         *mux.Stream
	conn           *wire.Conn
	stdout, stderr string
	skipped        int64
}

// send asks for a process, and waits for nothing.
func (d *daemon) send(start guestproto.Start) *command {
	d.Helper()
	d.lastID++
	start.ID = d.lastID
	if start.Cwd == "" {
		start.Cwd = "."
	}
	s := d.request(guestproto.RequestStart, &start)
	return &command{daemon: d, id: start.ID, stream: s, conn: wire.NewConn(s)}
}

// sh starts a script.
func (d *daemon) sh(script string, start guestproto.Start) *command {
	d.Helper()
	start.Argv = []string{"sh", "-c", script}
	c := d.send(start)
	if f := c.next(); f.Type != guestproto.TypeStarted {
		d.Fatal(failureIn(f))
	}
	return c
}

// next returns the process's next frame, and gathers its output.
func (c *command) next() wire.Frame {
	c.Helper()
	f, err := c.conn.Recv()
	c.check(err)
	switch f.Type {
	case guestproto.TypeStdout:
		c.stdout += string(f.Payload)
	case guestproto.TypeStderr:
		c.stderr += string(f.Payload)
	case guestproto.TypeStdoutSkipped:
		skipped, err := wire.Parse[guestproto.Skipped](f)
		c.check(err)
		c.skipped += skipped.Bytes
	}
	return f
}

func (c *command) await(text string) {
	c.Helper()
	for !strings.Contains(c.stdout, text) {
		if c.next().Type == guestproto.TypeExit {
			c.Fatalf("it ended before %q, with %q and %q", text, c.stdout, c.stderr)
		}
	}
}

// wait returns the exit without its usage figures, which it checks.
func (c *command) wait() guestproto.Exit {
	c.Helper()
	for {
		if f := c.next(); f.Type == guestproto.TypeExit {
			exit, err := wire.Parse[guestproto.Exit](f)
			c.check(err)
			if exit.MaxRSS <= 0 {
				c.Errorf("it used %d bytes", exit.MaxRSS)
			}
			exit.MainCPU, exit.CPU, exit.MaxRSS = 0, 0, 0
			return exit
		}
	}
}

func (c *command) ends(want guestproto.Exit, stdout string) {
	c.Helper()
	if exit := c.wait(); exit != want || c.stdout != stdout {
		c.Errorf("got %+v with %.200q and %q, want %+v with %q", exit, c.stdout, c.stderr, want, stdout)
	}
}

func (c *command) tell(t wire.Type, payload ...byte) { c.check(c.conn.Send(t, payload)) }

func (c *command) control(control guestproto.Control) {
	control.ID = c.id
	c.check(c.outer.SendMessage(guestproto.TypeControl, &control))
}

func (c *command) stdin() *mux.Stream {
	return c.request(guestproto.RequestStdin, &guestproto.Stdin{ID: c.id})
}

// tree returns a directory with these files.
func (d *daemon) tree(files map[string]string) (root *fstree.Root, dir string) {
	d.Helper()
	dir = d.TempDir()
	for name, text := range files {
		d.check(os.WriteFile(dir+"/"+name, []byte(text), 0o644))
	}
	root, err := fstree.OpenRoot(dir)
	d.check(err)
	d.Cleanup(func() { root.Close() })
	return root, dir
}

// copyIn sends a snapshot with these files.
func (d *daemon) copyIn(files map[string]string) {
	d.Helper()
	root, _ := d.tree(files)
	listing, err := root.List(fstree.Filter{Verbatim: true})
	d.check(err)
	for i, e := range listing.Entries {
		listing.Entries[i].Hash = sha256.Sum256([]byte(files[e.Path]))
	}
	conn := wire.NewConn(d.request(guestproto.RequestCopyIn, nil))
	d.check(errors.Join(fstree.Send(conn, fstree.NewPlan(nil, listing.Entries, nil), root.Contents), conn.Flush()))
}

func (d *daemon) fetch(path string) (text []byte, err error) {
	s := d.request(guestproto.RequestFetch, nil)
	defer s.Close()
	err = fstree.Fetch(wire.NewConn(s))([]string{path}, func(_ int, content io.Reader) (err error) {
		text, err = io.ReadAll(content)
		return err
	})
	return text, err
}
