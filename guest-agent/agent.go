// Package guestagent is PID 1 of every sandbox. At the daemon's request it copies files in
// and out, starts processes, streams their output, reaps them, and dials the sandbox's ports.
// Package guestproto lists the requests.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package guestagent

import (
	"errors"
	"maps"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/guest-agent/internal/network"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// An agent is a sandbox's state, and its connection to the daemon.
type agent struct {
	conn atomic.Pointer[wire.Conn]
	// unguarded is set once the jail can no longer keep something hidden. No daemon may take it over then.
	unguarded atomic.Bool

	jail      *inner.Jail
	workspace *workspace
	processes *table
	isSetUp   bool
	network   *network.Network // nil while the sandbox has none
	kept      keptFiles
	// adopted is what the variables and the kept files were made from.
	adopted adoption
	// stopped are the processes that a RequestStop has stopped, each parent before its children.
	stopped []int
}

func failure(cause guestproto.Cause, err error) error {
	if err == nil {
		return nil
	}
	return &guestproto.Failure{Cause: cause, Message: err.Error()}
}

// enter builds the sandbox, and greets the daemon.
func (a *agent) enter() (err error) {
	if a.jail, err = inner.Enter(a.conn.Load()); err != nil {
		return failure(guestproto.CauseSandbox, err)
	}
	if a.workspace, err = openWorkspace(a.jail); err != nil {
		return failure(guestproto.CauseSandbox, err)
	}
	a.processes = newTable(a.jail, a.workspace.root)
	if !a.jail.Plan.Unfinished { // No job need then wait for this step.
		if err := a.dropPrivileges(); err != nil {
			return err
		}
	}
	return a.greet()
}

// dropPrivileges also forks the first process's child, which inherits what the agent has left.
func (a *agent) dropPrivileges() (err error) {
	if err = a.jail.DropPrivileges(); err == nil && !a.jail.Plan.Image.IsForLayers() && a.jail.Plan.Image.BeforeFD == 0 { // The layer server, which may come first, needs other descriptors.
		err = a.processes.forkAhead()
	}
	return failure(guestproto.CauseSandbox, err)
}

func (a *agent) greet() error {
	return a.conn.Load().SendMessage(guestproto.TypeHello, &guestproto.Hello{Version: guestproto.Version})
}

// A request is a stream that the daemon has opened, with what it asks for.
type request struct {
	wire.Frame
	stream *mux.Stream
}

// serve takes the daemon's requests in order, until it hangs up or one cannot be carried out.
func (a *agent) serve() (hungUp bool, _ error) {
	var lost error
	daemon := mux.New(a.conn.Load(), mux.Guest)
	requests := make(chan *request, mux.MaxServed) // The buffer keeps the receiver from ever waiting.
	go func() {
		defer close(requests)
		lost = daemon.Run(func(s *mux.Stream, payload []byte) error {
			requests <- &request{guestproto.ParseRequest(payload), s}
			return nil
		}, a.processes.control)
	}()
	for r := range requests {
		if err := a.handle(r); err != nil {
			return false, err
		}
	}
	return true, lost
}

// handle does the part of a request that later ones depend on, and leaves the rest to a goroutine.
func (a *agent) handle(r *request) error {
	if !a.isSetUp {
		switch r.Type {
		case guestproto.RequestImage:
			return withMessage(r, a.useImage)
		case guestproto.RequestCopyIn:
			return a.workspace.copyIn(r.stream)
		case guestproto.RequestCopyInPart:
			return withMessage(r, a.workspace.copyInFirst)
		case guestproto.RequestSetup:
			return withMessage(r, a.setUp)
		}
		return r.Unexpected()
	}
	switch r.Type {
	case guestproto.RequestStart:
		return withMessage(r, a.start)
	case guestproto.RequestStdin:
		return withMessage(r, a.processes.attachStdin)
	case guestproto.RequestScan:
		return withMessage(r, a.scan)
	case guestproto.RequestFetch:
		go a.workspace.answerFetches(r.stream)
		return nil
	case guestproto.RequestCopyInPart:
		return withMessage(r, a.workspace.copyInPart)
	case guestproto.RequestCopyOut:
		return withMessage(r, a.workspace.copyOut)
	case guestproto.RequestDial:
		return withMessage(r, a.dial)
	case guestproto.RequestRoute:
		return withMessage(r, a.route)
	case guestproto.RequestAttach:
		return withMessage(r, a.processes.attach)
	case guestproto.RequestTakeOver:
		return withMessage(r, a.takeOver)
	case guestproto.RequestBaseline:
		return withMessage(r, a.workspace.sendBaseline)
	case guestproto.RequestMeasure:
		go a.sendLoad(r.stream)
		return nil
	case guestproto.RequestPing:
		return confirm(r.stream)
	case guestproto.RequestStop:
		a.stopped = append(a.stopped, stopAll()...)
		return confirm(r.stream)
	case guestproto.RequestContinue:
		a.continueStopped()
		return confirm(r.stream)
	}
	return r.Unexpected()
}

// confirm gives a request its empty answer.
func confirm(s *mux.Stream) error {
	_ = s.Answer(nil) // If the daemon is gone, serve notices.
	s.Close()
	return nil
}

// withMessage parses the message that a request holds, and passes it to the request's handler.
func withMessage[T any, P interface {
	*T
	wire.Message
}](r *request, handler func(*mux.Stream, T) error) error {
	message, err := wire.Parse[T, P](r.Frame)
	if err != nil {
		return err
	}
	return handler(r.stream, message)
}

// useImage leaves the stream open after a failure, so that the daemon hears the cause first.
func (a *agent) useImage(s *mux.Stream, image guestproto.Image) error {
	owner, err := a.jail.UseImage(&image)
	if err != nil {
		return failure(guestproto.CauseUser, err)
	}
	if owner != nil {
		a.workspace.root.GiveNewEntriesTo(owner.UID, owner.GID)
	}
	s.Close()
	return nil
}

func (a *agent) setUp(s *mux.Stream, setup guestproto.Setup) (err error) {
	defer func() {
		if err == nil { // After a failure the stream stays open, so that the daemon hears the cause first.
			s.Close()
		}
	}()
	a.isSetUp = true
	if a.jail.Plan.Unfinished {
		if err := a.finishJail(&setup.View); err != nil {
			return err
		}
	}
	a.adopted = adoption{maps.Clone(a.jail.Env), setup}
	a.kept = adopt(a.jail, &setup)
	if setup.Live != nil { // An earlier start may have left others.
		a.kept.remove()
	}
	if err := a.kept.write(); err != nil && setup.Live == nil { // A live sandbox may start with a full disk, and each command tries again.
		return failure(guestproto.CauseFiles, err)
	}
	if setup.Live != nil {
		a.workspace.baseline = fstree.Baseline{} // Nobody will ask for a scan.
		if a.processes.live, err = newLive(setup.Live); err != nil {
			return failure(guestproto.CauseSandbox, err)
		}
	}
	if setup.Network.On {
		if a.network, err = network.Open(s.Mux(), &setup.Network); err != nil {
			return failure(guestproto.CauseNetwork, err)
		}
	}
	if setup.Live == nil {
		return nil
	}
	if setup.Live.Sync { // The files that were copied in are about to be acknowledged.
		a.processes.sync()
	}
	_ = s.Answer(nil) // If the daemon is gone, serve notices.
	return nil
}

func (a *agent) finishJail(view *guestproto.View) error {
	if err := a.jail.Finish(view); err != nil {
		return failure(guestproto.CauseView, err)
	}
	if root := a.jail.MountedWorkspace; root != nil {
		a.workspace.root, a.processes.workspace = root, root
	}
	if err := a.dropPrivileges(); err != nil {
		return err
	}
	return failure(guestproto.CauseSandbox, a.jail.Guard(func(cause error) {
		a.unguarded.Store(true)
		killAll()
		_ = a.conn.Load().SendMessage(guestproto.TypeFailure, &guestproto.Failure{Cause: guestproto.CauseView, Message: cause.Error()}) // The daemon then hangs up.
	}))
}

// route opens the way out of a sandbox that is running, or changes its ports of the host. The agent goes on after a failure.
func (a *agent) route(s *mux.Stream, wanted guestproto.Network) (err error) {
	defer s.Close()
	if a.network == nil {
		a.network, err = network.Open(s.Mux(), &wanted)
	} else {
		err = a.network.SetHostPorts(wanted.HostPorts)
	}
	var why []byte
	if err != nil {
		why = []byte(err.Error())
	}
	_ = s.Answer(why) // If the daemon is gone, serve notices.
	return nil
}

// start starts a process, and answers with Started or with the Failure. The agent goes on after either.
func (a *agent) start(s *mux.Stream, start guestproto.Start) error {
	conn := wire.NewConn(s)
	_ = a.kept.write() // A full disk must not keep a command from tidying it.
	p, err := a.processes.start(&start)
	if refusal, ok := errors.AsType[*guestproto.Failure](err); ok {
		_ = conn.Queue(guestproto.TypeFailure, wire.Encode(refusal)) // If the daemon is gone, serve notices.
		go finish(s, conn)
		return nil
	}
	if err != nil {
		return err
	}
	if start.Resumable {
		a.processes.transcribe(p, s, conn)
		return nil
	}
	go p.obey(s, conn)
	net := a.network
	go func() {
		p.supervise(conn, net)
		if start.Scan != nil {
			a.workspace.scan(conn, start.Scan)
		}
		finish(s, conn)
		a.processes.remove(p)
	}()
	return nil
}

func (a *agent) scan(s *mux.Stream, wanted guestproto.ScanRequest) error {
	go func() {
		conn := wire.NewConn(s)
		a.workspace.scan(conn, &wanted)
		finish(s, conn)
	}()
	return nil
}

// finish sends the frames that are queued for a stream and closes it, in one write.
func finish(s *mux.Stream, conn *wire.Conn) {
	s.Cork()
	_ = conn.Flush() // The daemon may have given the stream up.
	s.Close()
	_ = s.Mux().Flush() // If the daemon is gone, serve notices.
}

// dial bridges a stream to a port of the loopback. Under reduced isolation that would be the host's, so it refuses.
func (a *agent) dial(s *mux.Stream, port guestproto.Port) error {
	go func() {
		defer s.Close()
		var server mux.Socket
		if !a.jail.Plan.Reduced {
			server = network.DialLoopback(int(port))
		}
		_ = s.Answer(wire.Encode(&guestproto.Reply{Refused: server == nil})) // If the daemon is gone, serve notices.
		if server != nil {
			s.Bridge(server)
		}
	}()
	return nil
}
