package sandboxtest

import (
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A Guest stands in for a guest agent. It drops the files that are copied in,
// copies no changes out, and echoes what is sent to any port.
type Guest struct {
	// Mux opens streams to the daemon, as a sandbox's network does.
	Mux *mux.Mux

	provider *Provider
	socket   net.Conn
	conn     *wire.Conn
	gone     chan struct{}
	crash    sync.Once
	running  sync.WaitGroup

	mu        sync.Mutex
	setup     guestproto.Setup
	usage     helperproto.Usage
	usageErr  error
	controls  []guestproto.Control
	scan      guestproto.Scan
	files     map[string]string
	processes map[guestproto.ProcessID]*Process // those that have not exited
}

func newGuest(p *Provider, socket net.Conn) *Guest {
	conn := wire.NewConn(socket)
	return &Guest{
		Mux: mux.New(conn, mux.Guest), provider: p, socket: socket, conn: conn,
		gone: make(chan struct{}), processes: map[guestproto.ProcessID]*Process{},
	}
}

// Crash ends the guest without a word.
func (g *Guest) Crash() {
	g.crash.Do(func() { close(g.gone) })
	g.socket.Close()
}

// Fail ends the guest as one does that cannot build, fill or set up its sandbox.
func (g *Guest) Fail(failure *guestproto.Failure) {
	_ = g.conn.SendMessage(guestproto.TypeFailure, failure) // The daemon may have hung up.
	g.Crash()
}

// Gone is closed once the guest has crashed, has seen the daemon hang up, or has been destroyed.
func (g *Guest) Gone() <-chan struct{} { return g.gone }

// Setup returns what the daemon has set the sandbox up with.
func (g *Guest) Setup() guestproto.Setup {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.setup
}

// Controls returns the signals and resizes that have come so far. None of them ends a process.
func (g *Guest) Controls() []guestproto.Control {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.controls)
}

func (g *Guest) control(f wire.Frame) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	c, err := wire.Parse[guestproto.Control](f)
	g.controls = append(g.controls, c)
	return err
}

// SetUsage sets what the instance's Usage returns.
func (g *Guest) SetUsage(usage helperproto.Usage, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.usage, g.usageErr = usage, err
}

func (g *Guest) readUsage() (helperproto.Usage, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.usage, g.usageErr
}

// SetFiles sets the answer to every later scan, and the contents of the files by their paths.
func (g *Guest) SetFiles(scan guestproto.Scan, contents map[string]string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.scan, g.files = scan, contents
}

func (g *Guest) run() {
	defer g.Crash()
	if g.provider.OnBoot != nil {
		if err := g.provider.OnBoot(g); err != nil {
			if failure, ok := errors.AsType[*guestproto.Failure](err); ok {
				g.Fail(failure)
			}
			return
		}
	}
	if g.conn.SendMessage(guestproto.TypeHello, &guestproto.Hello{Version: guestproto.Version}) == nil {
		_ = g.Mux.Run(g.accept, g.control) // It ends when either side hangs up.
	}
}

// accept notes what later requests depend on, and answers in a goroutine.
func (g *Guest) accept(s *mux.Stream, payload []byte) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	request, conn := guestproto.ParseRequest(payload), wire.NewConn(s)
	// A write fails only if the daemon has given the stream up.
	answer := func() { _, _ = io.Copy(io.Discard, s) }
	switch request.Type {
	case guestproto.RequestCopyIn:
	case guestproto.RequestCopyInPart:
		answer = func() { onEmptyTree(func(r *fstree.Replica) error { return r.Receive(conn, fstree.Unbounded) }) }
	case guestproto.RequestSetup:
		g.setup, err = wire.Parse[guestproto.Setup](request)
	case guestproto.RequestStart:
		p := newProcess(g, s)
		p.Start, err = wire.Parse[guestproto.Start](request)
		g.processes[p.Start.ID], answer = p, p.run
	case guestproto.RequestStdin:
		var wanted guestproto.Stdin
		wanted, err = wire.Parse[guestproto.Stdin](request)
		answer = func() { <-s.Gone() }
		if p := g.processes[wanted.ID]; p != nil {
			p.stdin <- s
		}
	case guestproto.RequestScan:
		answer = func() { g.sendScan(conn) }
	case guestproto.RequestFetch:
		answer = func() {
			for f, err := conn.Recv(); err == nil; f, err = conn.Recv() {
				_ = fstree.AnswerFetch(conn, f, g.contents)
			}
		}
	case guestproto.RequestCopyOut:
		answer = func() { onEmptyTree(func(r *fstree.Replica) error { return r.Send(conn) }) }
	case guestproto.RequestDial:
		answer = func() {
			_ = s.Answer(wire.Encode(&guestproto.Reply{}))
			_, _ = io.Copy(s, s)
			_ = s.CloseWrite()
		}
	default:
		err = request.Unexpected()
	}
	if err == nil {
		g.running.Go(func() {
			defer s.Close()
			answer()
		})
	}
	return err
}

// onEmptyTree makes one exchange with a temporary directory. After a failure, the daemon finds its stream closed.
func onEmptyTree(exchange func(*fstree.Replica) error) {
	dir, err := os.MkdirTemp("", "fake-guest-")
	if err != nil {
		return
	}
	defer fstree.Remove(dir) //nolint:errcheck // The directory is a temporary one.
	if root, err := fstree.OpenRoot(dir); err == nil {
		defer root.Close()
		_ = exchange(fstree.NewReplica(root))
	}
}

func (g *Guest) sendScan(conn *wire.Conn) {
	g.mu.Lock()
	scan := g.scan
	g.mu.Unlock()
	_ = errors.Join(scan.Queue(conn), conn.Flush()) // The daemon may have given the stream up.
}

func (g *Guest) contents(paths []string, use func(int, io.Reader) error) error {
	g.mu.Lock()
	files := g.files
	g.mu.Unlock()
	for i, path := range paths {
		if err := use(i, strings.NewReader(files[path])); err != nil {
			return err
		}
	}
	return nil
}

// A Process stands in for a command. It does what the test tells it to. As a real one does, it ends
// at a Kill, at its Start's Timeout, and with a process whose Leftovers are EndSandbox.
type Process struct {
	Guest *Guest
	Start guestproto.Start

	conn       *wire.Conn
	stdin      chan *mux.Stream
	ignoreKill atomic.Bool
	killed     chan struct{}
	kill       sync.Once
	exit       chan guestproto.Exit // takes the first exit
	exited     chan struct{}        // closed once that has been sent
}

func newProcess(g *Guest, s *mux.Stream) *Process {
	return &Process{
		Guest: g, conn: wire.NewConn(s), stdin: make(chan *mux.Stream, 1),
		killed: make(chan struct{}), exit: make(chan guestproto.Exit, 1), exited: make(chan struct{}),
	}
}

// Stdout writes output. It waits while the daemon takes no more.
func (p *Process) Stdout(text string) { p.write(guestproto.TypeStdout, text) }

// Stderr writes error output. It waits while the daemon takes no more.
func (p *Process) Stderr(text string) { p.write(guestproto.TypeStderr, text) }

func (p *Process) write(t wire.Type, text string) {
	for piece := range slices.Chunk([]byte(text), wire.Chunk) {
		_ = p.conn.Send(t, piece) // The daemon may have given the stream up.
	}
}

// Stdin returns the input of a process that takes any. Call it once.
func (p *Process) Stdin() io.Reader { return <-p.stdin }

// Exit ends the process, unless it has ended already. It does not wait for the daemon to hear of that.
func (p *Process) Exit(exit guestproto.Exit) {
	select {
	case p.exit <- exit:
	default:
	}
}

// IgnoreKill makes the process outlast a Kill and its timeout. Provider.OnStart can call it before either could come.
func (p *Process) IgnoreKill() { p.ignoreKill.Store(true) }

// Killed is closed once a Kill has come or the timeout has passed, whether or not the process ignores that.
func (p *Process) Killed() <-chan struct{} { return p.killed }

func (p *Process) takeKill() {
	if !p.ignoreKill.Load() {
		p.Exit(guestproto.Exit{Signal: int(unix.SIGKILL), Killed: true})
	}
	p.kill.Do(func() { close(p.killed) })
}

// run plays the agent's part on the process's stream. Its writes fail only if the daemon has given that up.
func (p *Process) run() {
	g := p.Guest
	defer close(p.exited)
	if err := p.vet(); err != nil {
		p.leave()
		if failure, ok := errors.AsType[*guestproto.Failure](err); ok {
			_ = p.conn.SendMessage(guestproto.TypeFailure, failure)
		} else {
			g.Crash()
		}
		return
	}
	if p.Start.Timeout > 0 {
		defer time.AfterFunc(p.Start.Timeout, p.takeKill).Stop()
	}
	_ = p.conn.SendMessage(guestproto.TypeStarted, &guestproto.Started{PID: 2})
	g.running.Go(p.obey)
	g.provider.started <- p
	select {
	case exit := <-p.exit:
		p.report(&exit)
	case <-g.gone:
	}
}

func (p *Process) vet() error {
	g := p.Guest
	g.mu.Lock()
	ended := p.Start.Beside != 0 && g.processes[p.Start.Beside] == nil
	g.mu.Unlock()
	switch {
	case ended:
		return &guestproto.Failure{Cause: guestproto.CauseEnded, Message: "the job has ended"}
	case g.provider.OnStart != nil:
		return g.provider.OnStart(p)
	}
	return nil
}

// leave takes the process from its guest's list, and returns the others.
func (p *Process) leave() []*Process {
	g := p.Guest
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.processes, p.Start.ID)
	return slices.Collect(maps.Values(g.processes))
}

// report sends the Exit, after those of the processes that end with this one, unless these take over a second.
func (p *Process) report(exit *guestproto.Exit) {
	others := p.leave()
	if p.Start.Leftovers == guestproto.EndSandbox {
		for _, other := range others {
			other.Exit(guestproto.Exit{Signal: int(unix.SIGKILL), WithJob: true})
			select {
			case <-other.exited:
			case <-time.After(time.Second):
			}
		}
	}
	_ = p.conn.SendMessage(guestproto.TypeExit, exit)
	if p.Start.Scan != nil {
		p.Guest.sendScan(p.conn)
	}
}

func (p *Process) obey() {
	for _, err := p.conn.Recv(); err == nil; _, err = p.conn.Recv() {
		p.takeKill()
	}
}
