// Package guestproto defines what the daemon and a guest agent say to each other.
// It is the same for every backend.
//
// The agent sends a Hello frame once its sandbox is built. Everything else is a stream
// of package mux, opened with a typed request. The daemon opens these:
//
//	request          the daemon sends             the agent sends
//	Image
//	CopyIn           what fstree.Send sends
//	CopyInPart       what Replica.Send sends      its outcome
//	Setup                                         an empty answer, if it is Live
//	Start            Kill, Taken                  Started or Failure, output, Exit
//	Attach           Kill, Taken                  Failure; or output, Exit
//	Stdin            bytes, and their end
//	Scan                                          a Scan
//	Fetch            fstree.TypeFetch ...         content ...
//	CopyOut          its outcome                  what Replica.Send sends
//	Dial             bytes                        a Reply as the answer, then bytes
//	Route                                         an answer: empty, or why it has failed
//	Ping, Stop,                                   an empty answer, once that and all
//	Continue, TakeOver                            earlier requests have been carried out
//	Measure                                       a Load as the answer
//	Baseline                                      what Replica.SendBaseline sends
//
// An Image comes first, in a sandbox that has one. A CopyIn comes before the one Setup, and processes after it. The agent carries out those and each
// Start in the order in which they were opened, so the daemon need wait for none of them.
// A Control frame goes outside any stream, so that no later input overtakes it.
// The streams that the agent opens each have a Call as their request.
//
// An agent that cannot build, fill or set up its sandbox sends a Failure frame outside
// any stream, and exits. It also exits when the daemon hangs up, unless it is Live and has a relay.
// It then greets the next connection, whose first request is a TakeOver. The daemon treats all that an agent says as hostile.
package guestproto

import (
	"time"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// Version changes whenever a frame or a request does.
const Version = 16

// The frames. One that has a struct of the same name holds it as a wire.Message.
const (
	TypeHello wire.Type = wire.FirstFree + iota
	TypeFailure
	TypeStarted
	TypeStdout        // bytes
	TypeStderr        // bytes
	TypeStdoutSkipped // a Skipped
	TypeStderrSkipped // a Skipped
	TypeExit
	TypeControl
	TypeKill    // empty: end the process, and its Leftovers with no grace
	TypeScanned // the start of a Scan
	TypeTaken   // Offsets, before which the agent may forget a process's output
)

// The daemon's requests, each with the message that it holds.
const (
	RequestCopyIn     wire.Type = 64 + iota // nothing: the snapshot, or what a layer lacks of it
	RequestCopyInPart                       // a Part
	RequestSetup                            // a Setup
	RequestStart                            // a Start
	RequestStdin                            // a Stdin
	RequestScan                             // a ScanRequest
	RequestFetch                            // nothing
	RequestCopyOut                          // a Part
	RequestDial                             // a Port
	RequestRoute                            // a Network, of which only HostPorts counts: open the way out, or change those
	RequestImage                            // an Image
	RequestAttach                           // an Attach
	RequestTakeOver                         // a TakeOver
	RequestBaseline                         // a Part
	RequestPing                             // nothing
	RequestStop                             // nothing: stop every process by a signal, where no cgroup can freeze them
	RequestContinue                         // nothing: undo that
	RequestMeasure                          // nothing
)

// A Purpose says what a stream that the agent opens is for.
type Purpose int

// The purposes. Only the first three have data.
const (
	PurposeConnect Purpose = iota + 1
	PurposeSSHAgent
	PurposeRunner
	PurposeLookup
	// PurposeOwnPort says that the job itself listens on a loopback port, and so has
	// been denied nothing there.
	PurposeOwnPort
	// PurposeRefused enters a connection in the job's report that the sandbox has refused by itself,
	// because nothing listens on that loopback port, or because the job has too many connections.
	PurposeRefused
)

// EncodeRequest returns what opens one of the daemon's streams. message is nil for a request that holds nothing.
func EncodeRequest(t wire.Type, message wire.Message) []byte {
	if message == nil {
		return []byte{byte(t)}
	}
	return append([]byte{byte(t)}, wire.Encode(message)...)
}

// ParseRequest takes one of the daemon's requests apart, for wire.Parse. An empty request has the type 0.
func ParseRequest(request []byte) wire.Frame {
	if len(request) == 0 {
		return wire.Frame{}
	}
	return wire.Frame{Type: wire.Type(request[0]), Payload: request[1:]}
}

// Hello is the agent's first frame.
type Hello struct{ Version int }

// Fields implements wire.Message.
func (h *Hello) Fields(c *wire.Codec) { wire.Numbers(c, &h.Version) }

// A Cause classifies a Failure.
type Cause string

// The causes.
const (
	CauseSandbox  Cause = "sandbox"   // the isolation could not be built
	CauseView     Cause = "view"      // a part of the View could not be mounted or protected
	CauseFiles    Cause = "files"     // the workspace could not be filled or read
	CauseNotFound Cause = "not_found" // no such program
	CauseCwd      Cause = "cwd"       // no such working directory
	CauseUser     Cause = "user"      // no such user or group
	CauseDigest   Cause = "digest"    // the program has another hash than Start.SHA256
	CauseNetwork  Cause = "network"   // the way out could not be set up
	CauseSpawn    Cause = "spawn"     // the kernel refused a limit, or another step before the exec
	CauseExec     Cause = "exec"      // the kernel refused the exec
	CauseAccess   Cause = "access"    // the kernel refused the exec with EACCES
	CauseEnded    Cause = "ended"     // the process that Start.Beside names has ended, or that of an Attach is unknown
)

// Failure says why the agent cannot go on, or why a process has not started.
// It has its own frame so that it is never mistaken for a process's exit.
type Failure struct {
	Cause   Cause
	Message string
	Hint    string
}

func (f *Failure) Error() string { return f.Message }

// Fields implements wire.Message.
func (f *Failure) Fields(c *wire.Codec) {
	wire.Text(c, &f.Cause)
	wire.Text(c, &f.Message, &f.Hint)
}

// Setup readies a sandbox for processes. The agent of an unfinished jail carries out the View, and then drops its privileges.
type Setup struct {
	Network     Network
	View        View
	Environment Environment
	// Live is nil for a one-shot job's sandbox.
	Live *Live
}

// Live has the settings of a sandbox whose processes start with KeepRunning.
type Live struct {
	// MemoryBytes is the sandbox's limit.
	MemoryBytes int64
	// Disk is set if the sandbox's file systems are its own, so that to fill one is to hit a limit.
	Disk bool
	// Sync has the files written to the sandbox's drive before each Exit.
	Sync bool
}

// Fields implements wire.Message.
func (l *Live) Fields(c *wire.Codec) {
	wire.Numbers(c, &l.MemoryBytes)
	c.Bools(&l.Disk, &l.Sync)
}

// Fields implements wire.Message.
func (s *Setup) Fields(c *wire.Codec) {
	s.Network.Fields(c)
	s.View.Fields(c)
	s.Environment.Fields(c)
	wire.Optional(c, &s.Live)
}

// Load is what a sandbox uses. DiskBytes counts all of the file system that has the workspace.
type Load struct {
	CPU                    time.Duration
	MemoryBytes, DiskBytes int64
}

// Fields implements wire.Message.
func (l *Load) Fields(c *wire.Codec) {
	wire.Numbers(c, &l.CPU)
	wire.Numbers(c, &l.MemoryBytes, &l.DiskBytes)
}

// A TakeOver begins each connection to a Live sandbox but the first.
type TakeOver struct {
	// Keep are the processes that an Attach will follow. Every other that is Resumable is killed.
	Keep []ProcessID
	// Copy says that the sandbox has been resumed from a checkpoint. The other commands then run on, for nobody.
	Copy bool
	// Authority is as in a Network. A sandbox that has one keeps its own.
	Authority string
}

// Fields implements wire.Message.
func (t *TakeOver) Fields(c *wire.Codec) {
	wire.List(c, &t.Keep, func(id *ProcessID) { id.Fields(c) })
	c.Bools(&t.Copy)
	wire.Text(c, &t.Authority)
}

// A Part is a directory of a persistent workspace. Where the sandbox cannot mount
// the parts, they are copied in instead of a snapshot, and their changes are copied out.
type Part int

// The parts.
const (
	PartWorkspace Part = iota
	PartHome
	// PartTmp is the sandbox's own, and is never copied in. Each copy out has all of it.
	PartTmp
)

// Fields implements wire.Message.
func (p *Part) Fields(c *wire.Codec) { wire.Numbers(c, p) }

// A ScanRequest asks what has changed in the workspace since the copy-in.
type ScanRequest struct {
	// Globs name the files that the scan reports, changed or not.
	Globs fstree.Globs
	// GlobsOnly spares the scan the search for changes.
	GlobsOnly bool
	// Skip are paths that count as unchanged, with all that is beneath them. None is beneath another.
	Skip []string
}

// Fields implements wire.Message.
func (r *ScanRequest) Fields(c *wire.Codec) {
	wire.Texts(c, &r.Globs)
	c.Bools(&r.GlobsOnly)
	wire.Texts(c, &r.Skip)
}
