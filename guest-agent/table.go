package guestagent

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A table holds the processes that the daemon has started, and reaps every child of the agent.
// It knows nothing of the connection: a process outlives the stream that started it.
type table struct {
	jail      *inner.Jail
	workspace *fstree.Root
	live      *live // nil in a one-shot job's sandbox
	// otherThreads counts what RLIMIT_NPROC counts beside the sandbox's processes. The first to start calls it.
	otherThreads func() uint64

	mu      sync.Mutex // held while starting, signalling and reaping, so that no signal goes to a reused pid
	changed sync.Cond
	forked  *process                          // waits for its command; nil once a process has taken it
	byID    map[guestproto.ProcessID]*process // each until its Exit has been sent
	running map[int]*process                  // by pid, each until it has been reaped
	reaping bool                              // the agent has children, and reap is collecting them
	// watchingMemory is set while a look at the memory is due, and memoryKills counts the processes that those have killed.
	watchingMemory bool
	memoryKills    int64
}

func newTable(jail *inner.Jail, workspace *fstree.Root) *table {
	t := &table{jail: jail, workspace: workspace, otherThreads: sync.OnceValue(threadsOfUser), byID: map[guestproto.ProcessID]*process{}, running: map[int]*process{}}
	t.changed.L = &t.mu
	return t
}

// forkAhead forks a child for the first process, so that no job waits to join its cgroup, which on v2 takes
// an RCU grace period. Later processes get no such child: it would share our memory while others run beside it.
func (t *table) forkAhead() error {
	p, theirs, err := t.newProcess()
	if err != nil {
		return err
	}
	defer theirs.close()
	t.forked = p
	return p.script.Fork()
}

// start returns a running process. Its error is a Failure, unless the daemon has broken the protocol.
func (t *table) start(start *guestproto.Start) (*process, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID[start.ID] != nil || !t.takes(start.Leftovers) || start.Resumable && (t.live == nil || start.Stdout.Tail+start.Stderr.Tail != 0) {
		return nil, fmt.Errorf("%w: process %d is running already, or has the wrong leftovers", wire.ErrProtocol, start.ID)
	}
	if other := t.byID[start.Beside]; start.Beside != 0 && (other == nil || other.isEnding()) {
		return nil, failure(guestproto.CauseEnded, errors.New("the job has ended"))
	}
	for t.isEndingAll(nil) { // The new process would be taken for a leftover.
		t.changed.Wait()
	}
	user, err := t.userOf(start)
	if err != nil {
		return nil, failure(guestproto.CauseUser, err)
	}
	if t.live != nil && layout.IsFromHome(start.Cwd) {
		start.Cwd = filepath.Join(variables(t.jail, start, user)["HOME"], start.Cwd[1:])
	}
	program, err := t.vet(start)
	if err != nil {
		return nil, err
	}
	p := t.forked
	if p == nil {
		var theirs streamFDs
		if p, theirs, err = t.newProcess(); err != nil {
			return nil, failure(guestproto.CauseSpawn, err)
		}
		defer theirs.close()
		ours := 3
		if start.Layers {
			ours = t.jail.PassImage(&p.script)
		}
		// Fork does the same. On exec would be too late: a path such as /proc/self/fd/4 would still resolve.
		p.script.Call("close our descriptors", unix.SYS_CLOSE_RANGE, uintptr(ours), math.MaxUint32, 0)
	}
	if err := p.exec(program, start, user); err != nil {
		return nil, err
	}
	t.byID[start.ID], t.running[p.pid] = p, p
	if t.live != nil {
		t.live.tags.commands[p.tag] = p
	}
	t.watchMemory(start.WatchedMemory)
	if !t.reaping {
		t.reaping = true
		go t.reap(p.pid)
	}
	return p, nil
}

// userOf returns who runs a process, or nil for the agent's own user. The layer server is root, whatever the image has by that name.
func (t *table) userOf(start *guestproto.Start) (*rootfs.User, error) {
	if start.Layers {
		return &rootfs.User{}, nil
	}
	return t.jail.LookUpUser(start.User)
}

func (t *table) takes(leftovers guestproto.Leftovers) bool {
	if t.live != nil {
		return leftovers == guestproto.KeepRunning
	}
	return leftovers == guestproto.EndSandbox || leftovers == guestproto.EndSession
}

// isEndingAll reports whether a process with EndSandbox, other than except, is ending. The mutex must be held.
func (t *table) isEndingAll(except *process) bool {
	for _, p := range t.byID {
		if p != except && p.start.Leftovers == guestproto.EndSandbox && p.isEnding() && !p.swept {
			return true
		}
	}
	return false
}

// noteSwept records that a process's leftovers have been ended, and returns its exit.
func (t *table) noteSwept(p *process) guestproto.Exit {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.swept = true
	t.changed.Broadcast()
	return p.exit
}

// remove forgets a process whose Exit has been sent.
func (t *table) remove(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byID, p.start.ID)
	if t.live != nil {
		delete(t.live.tags.commands, p.tag)
	}
	close(p.reported)
}

// endAll kills every process in the sandbox, and returns once all have been reaped.
func (t *table) endAll() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.reaping {
		killAll()
		t.changed.Wait()
	}
}

// reap collects the agent's children until it has none. first is the only one so far.
func (t *table) reap(first int) {
	awaitBriefly(first)
	for more := true; more; {
		pid, err := nextZombie(0)
		t.mu.Lock()
		if err == nil {
			t.collect(pid)
		}
		more = t.collectEnded()
		t.reaping = more
		t.changed.Broadcast()
		t.mu.Unlock()
	}
}

// collectEnded collects children that have ended, and reports whether any child may be left. The mutex must be held.
func (t *table) collectEnded() (more bool) {
	const most = 4096 // Without a bound, processes that fork and exit without end would never be killed.
	for range most {
		pid, err := nextZombie(unix.WNOHANG)
		if pid == 0 {
			return !errors.Is(err, unix.ECHILD)
		}
		t.collect(pid)
	}
	return true
}

// collect reaps a child, and records its exit if the daemon started it. The mutex must be held.
func (t *table) collect(pid int) {
	p := t.running[pid]
	var status unix.WaitStatus
	var usage unix.Rusage
	payer := p
	switch {
	case p != nil:
		p.exit.MainCPU = profilingTime(pid)
	case t.live != nil:
		payer = t.live.tags.commands[tagOf(pid)]
	}
	// A child that has stopped asked us to trace it (PTRACE_TRACEME), and waits as under any parent that is no debugger.
	if reaped, _ := unix.Wait4(pid, &status, unix.WALL|unix.WNOHANG, &usage); payer == nil || reaped != pid || status.Stopped() {
		return
	}
	payer.account(&usage)
	if p == nil {
		return
	}
	delete(t.running, pid)
	if status.Signaled() {
		p.exit.Signal = int(status.Signal())
	} else {
		p.exit.Code = status.ExitStatus()
	}
	if p.exit.Signal == int(unix.SIGKILL) {
		p.exit.Killed, p.exit.WithJob = p.killed, t.isEndingAll(p)
	}
	p.ended = true
	close(p.reaped)
}

// brief is how long a process's Started waits to share a write with its Exit, and its orphans to be reaped.
const brief = 5 * time.Millisecond

// awaitBriefly waits in the poller for a child to end, which spares a short job the thread that a blocking wait takes.
func awaitBriefly(pid int) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return
	}
	child := os.NewFile(uintptr(fd), "pidfd")
	defer child.Close()
	raw, err := child.SyscallConn()
	if err != nil || child.SetDeadline(time.Now().Add(brief)) != nil {
		return
	}
	_ = raw.Read(func(uintptr) bool { // It fails at the deadline.
		ready, _ := sys.Ready(fd, unix.POLLIN)
		return ready != 0
	})
}
