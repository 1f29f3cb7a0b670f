package guestagent

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/network"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
)

// A process is a child that the daemon has asked for, with its standard streams.
type process struct {
	table  *table
	script spawn.Script
	start  *guestproto.Start
	pid    int
	tag    tag // in a live sandbox
	// transcript is nil unless the process is Resumable.
	transcript *transcript
	reaped     chan struct{} // closed when ended is set
	reported   chan struct{} // closed once the Exit has been sent

	// These are the agent's ends. stdin is nil for /dev/null, and stderr on a terminal.
	stdin, stdout, stderr *os.File
	terminal              *terminal
	progress              progress
	// fed is closed once the latest stream for stdin has ended, and is nil before the first. Until then that stream's goroutine has input.
	fed   chan struct{}
	input inputState

	// The table's mutex guards these.
	ended, killed bool
	swept         bool // its leftovers have been ended
	exit          guestproto.Exit
	watched       watchedLimits // in a live sandbox
}

// isEnding reports whether the process has ended or been killed. The table's mutex must be held.
func (p *process) isEnding() bool { return p.ended || p.killed }

// account adds what a child has used. The table's mutex must be held.
func (p *process) account(usage *unix.Rusage) {
	p.exit.CPU += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	p.exit.MaxRSS = max(p.exit.MaxRSS, usage.Maxrss<<10)
}

// obey acts on the frames of the process's stream, until that ends. Any but a Taken counts as a Kill.
func (p *process) obey(s *mux.Stream, conn *wire.Conn) {
	f, err := conn.Recv()
	for ; err == nil; f, err = conn.Recv() {
		if offsets, malformed := wire.Parse[guestproto.Offsets](f); f.Type == guestproto.TypeTaken && malformed == nil && p.transcript != nil {
			p.transcript.take(offsets)
		} else {
			p.kill()
		}
	}
	if p.transcript == nil {
		return
	}
	if errors.Is(err, mux.ErrReset) { // The daemon has closed the stream, and has not just lost it.
		p.transcript.release()
	}
	s.Close()
}

// control applies a Control frame.
func (t *table) control(f wire.Frame) error {
	c, err := wire.Parse[guestproto.Control](f)
	if f.Type != guestproto.TypeControl || err != nil {
		return f.Unexpected()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch p := t.byID[c.ID]; {
	case p == nil || p.ended:
	case c.Signal != 0:
		_ = unix.Kill(-p.foreground(), unix.Signal(c.Signal)) // A session leader cannot leave its group, so that group is there.
	case p.terminal != nil:
		_ = p.terminal.resize(c.Size) // A terminal takes any size.
	}
	return nil
}

// killIfRunning spares what a process that has ended has left running.
func (p *process) killIfRunning() {
	select {
	case <-p.reaped:
	default:
		p.kill()
	}
}

// kill ends the process or, if that has ended already, the grace of its leftovers.
func (p *process) kill() {
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	wasEnding := p.isEnding()
	p.killed = true
	if wasEnding {
		return
	}
	_ = unix.Kill(p.pid, unix.SIGKILL) // It has not been reaped.
	if p.start.Leftovers == guestproto.EndSandbox {
		p.exit.KilledProcesses = len(slices.DeleteFunc(descendants(), func(s procStat) bool { return s.pid == p.pid }))
		killAll()
	}
}

// supervise sends the process's output until it has ended and its leftovers have been dealt with, and queues its Exit.
// net is nil in a sandbox without a network. Errors are ignored: the daemon may have given the stream up.
func (p *process) supervise(conn outlet, net *network.Network) {
	_ = conn.Queue(guestproto.TypeStarted, wire.Encode(&guestproto.Started{PID: p.pid}))
	if p.start.Stdin {
		_ = conn.Flush()
	}
	defer time.AfterFunc(brief, func() { _ = conn.Flush() }).Stop()
	if p.start.Timeout > 0 {
		defer time.AfterFunc(p.start.Timeout, p.kill).Stop()
	}
	var outputs sync.WaitGroup
	outputs.Go((&output{conn, p.stdout, guestproto.TypeStdout, guestproto.TypeStdoutSkipped, p.start.Stdout, &p.progress}).forward)
	if p.stderr != nil {
		outputs.Go((&output{conn, p.stderr, guestproto.TypeStderr, guestproto.TypeStderrSkipped, p.start.Stderr, &p.progress}).forward)
	}
	p.awaitReaped()
	switch p.start.Leftovers {
	case guestproto.EndSandbox:
		p.endSandbox(net)
	case guestproto.EndSession:
		p.endSession()
	case guestproto.KeepRunning:
		p.leaveRunning()
	}
	exit := p.table.noteSwept(p)
	if p.start.Resumable {
		exit.EndedMS = time.Now().UnixMilli()
	}
	// A pipe's other end can outlive every process, in a message that was never
	// received. So do not wait for the end of the output.
	for _, pipe := range []*os.File{p.stdout, p.stderr} {
		_ = pipe.SetDeadline(time.Now()) // It fails if there is no such pipe.
	}
	outputs.Wait()
	if p.start.Leftovers == guestproto.KeepRunning {
		p.dropOutput()
	} else {
		p.closeStreams()
	}
	_ = conn.Queue(guestproto.TypeExit, wire.Encode(&exit))
}

const (
	// grace is how long the others that a process leaves behind get to finish, as a tee or a gzip must.
	grace = time.Second
	// graceBytes is how much of their output may wait for a slow reader, in time that does not count.
	graceBytes = 1 << 20
	// reportTimeout is how long a process that ends the sandbox waits for the Exits of the others.
	reportTimeout = 5 * time.Second
	// The leftovers are polled after firstPoll, and ever less often, down to slowestPoll.
	firstPoll, slowestPoll = time.Millisecond, 20 * time.Millisecond
)

// awaitLeftovers gives the leftovers of an ended process their grace. It returns when nothing has the process's
// output open and none of the leftovers is at work, when the grace is over, or when the process is killed.
// It records how many leftovers are still there, for the caller to kill.
func (p *process) awaitLeftovers(leftovers func() []procStat) (count int) {
	if p.terminal != nil {
		p.terminal.releaseSlave()
	}
	deadline, sentBefore := time.Now().Add(grace), p.progress.sent.Load()
	wasIdle := false
	for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
		closed := hungUp(p.stdout) && hungUp(p.stderr)
		left := leftovers()
		idle := closed && !slices.ContainsFunc(left, procStat.isBusy)
		// A single poll can miss work that passes from one process to the next.
		if idle && (wasIdle || len(left) == 0) || time.Now().After(deadline) || p.isKilled() {
			p.table.mu.Lock()
			defer p.table.mu.Unlock()
			p.exit.KilledProcesses = max(p.exit.KilledProcesses, len(left))
			return len(left)
		}
		wasIdle = idle
		time.Sleep(pause)
		if p.progress.sending.Load() > 0 && p.progress.sent.Load()-sentBefore < graceBytes {
			deadline = deadline.Add(pause)
		}
	}
}

func (p *process) isKilled() bool {
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	return p.killed
}

// hungUp reports whether a pipe or a terminal has lost its last writer, however much is left to read.
func hungUp(output *os.File) bool {
	var events int16
	raw, err := output.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { events, _ = sys.Ready(int(fd), 0) }) // a failure has no events
	}
	return err != nil || events&unix.POLLHUP != 0
}

// endSandbox ends every other process, and lets what they last wrote to the network be sent.
func (p *process) endSandbox(net *network.Network) {
	t := p.table
	t.mu.Lock()
	others, hasLeftovers := slices.Collect(maps.Values(t.byID)), t.reaping
	t.mu.Unlock()
	if hasLeftovers {
		p.awaitLeftovers(descendants)
		t.endAll()
	}
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_CHILDREN, &usage) // It fails only on a bad argument.
	t.mu.Lock()
	p.exit.CPU = 0 // The sum has the process's own.
	p.account(&usage)
	p.exit.Hit.Memory = t.memoryKills > 0
	t.mu.Unlock()
	// The daemon may close the sandbox at this process's Exit, so those of the others go first, unless their readers are slow.
	deadline := time.Now().Add(reportTimeout)
	for _, other := range others {
		if other != p {
			select {
			case <-other.reported:
			case <-time.After(time.Until(deadline)):
			}
		}
	}
	if net != nil {
		net.Flush()
	}
}

// endSession ends what a process left running, short of what made a
// session of its own. A session's id is not reused while it has members.
func (p *process) endSession() {
	members := func() []procStat {
		return slices.DeleteFunc(living(), func(s procStat) bool { return s.session != p.pid })
	}
	if p.awaitLeftovers(members) == 0 {
		return
	}
	const rounds = 10 // against a member that forks meanwhile
	for range rounds {
		left := members()
		if len(left) == 0 {
			return
		}
		for _, member := range left {
			_ = unix.Kill(member.pid, unix.SIGKILL) // The process may have ended.
		}
		time.Sleep(time.Millisecond)
	}
}
