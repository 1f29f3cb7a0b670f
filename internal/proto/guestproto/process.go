package guestproto

import (
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A ProcessID names a process to the agent, whichever stream speaks of it. The daemon draws it, and zero is none.
type ProcessID uint64

// Fields implements wire.Message.
func (id *ProcessID) Fields(c *wire.Codec) { wire.Numbers(c, id) }

// Leftovers says which other processes end with a process. They get a grace first, unless it was killed.
type Leftovers int

const (
	// EndSandbox ends every process in the sandbox, and then its connections, as a one-shot job does.
	EndSandbox Leftovers = iota
	// EndSession ends the members of the process's session, as job.exec does.
	EndSession
	// KeepRunning ends nothing, and drops later output. Only if the process is killed does all end that it has started.
	// It is for every process of a Live sandbox, and for no other.
	KeepRunning
)

// Start runs a process.
type Start struct {
	// ID names the process. Beside, unless zero, names another that must still be running.
	// The daemon's Sandbox sets both, unless the process has its ID already.
	ID, Beside ProcessID
	// Resumable has the agent hold the output until it is Taken, and the Exit until the daemon closes the
	// stream, so that an Attach on a later connection misses nothing. It goes with KeepRunning, and no Tail.
	Resumable bool

	Argv   []string
	Env    []string // KEY=VALUE, laid over the sandbox's own
	InHome []string // KEY=PATH, beneath Env, with paths from $HOME
	Cwd    string   // relative to the workspace, or absolute: without KeepRunning, only within its own path; with it, also from "~"
	SHA256 string   // of the program, if it is pinned
	Stdin  bool     // a pipe, not /dev/null
	// Files runs the agent's own program in place of Argv, as the server of one call of package fileproto.
	Files bool
	// Privileged, in a sandbox with users, leaves that server root's rights over files. The user only owns what it makes.
	Privileged bool
	// Layers runs that program as the layer server, with Argv as its arguments. See LayerOp.
	Layers bool
	// User, unless empty, is a name or a uid, either with or without a colon and a group. Only a sandbox with users has a choice.
	User string
	// Fallback, unless empty, takes the place of Argv[0] where the PATH lacks that.
	Fallback string
	// SearchFirst is a PATH on which Argv[0] is looked for before the sandbox's own.
	SearchFirst string
	// Terminal, unless zero, puts all three streams on a terminal of that size.
	Terminal Size
	Rlimits  Rlimits
	CPUs     CPUs
	// WatchedMemory, unless zero, is the sandbox's limit in bytes, to which no cgroup holds it.
	WatchedMemory int64
	// Timeout, unless zero, acts as a Kill frame: the daemon may be stopped when it is due.
	Timeout        time.Duration
	Stdout, Stderr Keep
	Leftovers      Leftovers
	// Scan, unless nil, is answered on the process's stream after its Exit, which spares a round trip.
	Scan *ScanRequest
}

// Fields implements wire.Message.
func (s *Start) Fields(c *wire.Codec) {
	wire.Numbers(c, &s.ID, &s.Beside)
	wire.Texts(c, &s.Argv)
	wire.Texts(c, &s.Env)
	wire.Texts(c, &s.InHome)
	wire.Text(c, &s.Cwd, &s.SHA256, &s.Fallback, &s.SearchFirst, &s.User)
	s.Terminal.Fields(c)
	c.Bools(&s.Stdin, &s.Files, &s.Privileged, &s.Layers, &s.Resumable)
	l := &s.Rlimits
	wire.Numbers(c, &l.CPUSeconds, &l.AddressSpace, &l.OpenFiles, &l.Processes)
	wire.Numbers(c, &s.WatchedMemory)
	wire.Numbers(c, &s.CPUs.Count)
	wire.List(c, &s.CPUs.Ranks, func(rank *int) { wire.Numbers(c, rank) })
	wire.Numbers(c, &s.Timeout)
	wire.Numbers(c, &s.Stdout.Head, &s.Stdout.Tail, &s.Stderr.Head, &s.Stderr.Tail)
	wire.Numbers(c, &s.Leftovers)
	wire.Optional(c, &s.Scan)
}

// Offsets count the bytes of a process's stdout, and of its stderr.
type Offsets [2]int64

// Fields implements wire.Message.
func (o *Offsets) Fields(c *wire.Codec) { wire.Numbers(c, &o[0], &o[1]) }

// An Attach gives a process that is Resumable a new stream.
type Attach struct {
	ID ProcessID
	// From is where the output is to go on. It lies at or after the last that was Taken.
	From Offsets
}

// Fields implements wire.Message.
func (a *Attach) Fields(c *wire.Codec) {
	a.ID.Fields(c)
	a.From.Fields(c)
}

// Stdin names the process that a stream feeds, after any earlier stream.
type Stdin struct {
	ID ProcessID
	// Count asks for an answer: the bytes that the earlier streams have brought, as a Skipped.
	Count bool
}

// Fields implements wire.Message.
func (s *Stdin) Fields(c *wire.Codec) {
	s.ID.Fields(c)
	c.Bools(&s.Count)
}

// CPUs say where a process starts. With a Count of zero, that is anywhere.
type CPUs struct {
	Count int
	// Ranks choose among the CPUs that the sandbox has, from 0 on.
	Ranks []int
}

// Size is the size of a terminal.
type Size struct{ Rows, Cols int }

// Fields implements wire.Message.
func (s *Size) Fields(c *wire.Codec) { wire.Numbers(c, &s.Rows, &s.Cols) }

// A Control acts on a running process. The agent ignores one for a process that has ended.
type Control struct {
	ID ProcessID
	// Signal, unless zero, goes to the process's group, or to the one in its terminal's foreground.
	Signal int
	// Size, unless zero, is the new size of the process's terminal.
	Size Size
}

// Fields implements wire.Message.
func (m *Control) Fields(c *wire.Codec) {
	m.ID.Fields(c)
	wire.Numbers(c, &m.Signal)
	m.Size.Fields(c)
}

// Keep says what the daemon wants of stdout or stderr: the first Head bytes and, at any
// time, the last Tail. With a Tail of zero it wants every byte.
type Keep struct{ Head, Tail int64 }

// Skipped counts bytes that are left out before the next frame of that output, which holds a whole Tail.
type Skipped struct{ Bytes int64 }

// Fields implements wire.Message.
func (s *Skipped) Fields(c *wire.Codec) { wire.Numbers(c, &s.Bytes) }

// Rlimits apply to a process and to each that it starts. Zero leaves a limit as it is.
type Rlimits struct {
	CPUSeconds   uint64
	AddressSpace uint64
	OpenFiles    uint64
	// Processes stands in where there is no cgroup.
	Processes uint64
}

// Exit reports how a process ended. Its Leftovers have been ended by then.
type Exit struct {
	Code   int // when Signal is 0
	Signal int
	// Killed is set if a Kill frame or the timeout is what ended the process.
	Killed bool
	// WithJob is set if the process was among the leftovers of one with EndSandbox.
	WithJob bool
	// KilledProcesses counts the leftovers that were still running at the end, and were killed.
	KilledProcesses int
	// MainCPU is the process's own time, as RLIMIT_CPU counts it.
	MainCPU time.Duration
	// CPU and MaxRSS cover the process and those that it has reaped. With EndSandbox, they cover all that the sandbox
	// has run. With KeepRunning, they cover all that the process has started and that has ended by now.
	CPU    time.Duration
	MaxRSS int64
	// Hit is set with KeepRunning. With EndSandbox it tells only of WatchedMemory.
	Hit Hit
	// StrayKill is set if a process was killed for lack of memory, and no command has been told so.
	StrayKill bool
	// EndedMS is when a Resumable process ended, by the guest's clock, in milliseconds since 1970.
	EndedMS int64
}

// Hit says which of its sandbox's limits a process has met.
type Hit struct {
	Memory, Processes, Disk bool
	// HostMemory is a kill for lack of memory that was not the sandbox's own.
	HostMemory bool
}

// Fields implements wire.Message.
func (e *Exit) Fields(c *wire.Codec) {
	wire.Numbers(c, &e.Code, &e.Signal, &e.KilledProcesses)
	c.Bools(&e.Killed, &e.WithJob, &e.Hit.Memory, &e.Hit.Processes, &e.Hit.Disk, &e.Hit.HostMemory, &e.StrayKill)
	wire.Numbers(c, &e.MainCPU, &e.CPU)
	wire.Numbers(c, &e.MaxRSS, &e.EndedMS)
}

// Started says that a process runs, with its id in the sandbox.
type Started struct{ PID int }

// Fields implements wire.Message.
func (s *Started) Fields(c *wire.Codec) { wire.Numbers(c, &s.PID) }
