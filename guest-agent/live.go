package guestagent

import (
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A live is what the agent keeps for a sandbox in which processes outlive their commands.
type live struct {
	guestproto.Live
	tags tags
	// blamedKills is the count of OOM kills up to which each has been laid to a command, and toldKills that up to which
	// a command has heard of them at all. The table's mutex guards both.
	blamedKills, toldKills int64
	shrink                 *time.Timer
}

// collectionPeriod is how often Go collects garbage though nothing is allocated. Its monitor thread wakes twice in that time. See deepsleep.go.
var collectionPeriod time.Duration

func newLive(settings *guestproto.Live) (*live, error) {
	collectionPeriod = math.MaxInt64
	tags, err := newTags()
	return &live{Live: *settings, tags: tags, shrink: time.AfterFunc(shrinkDelay, shrink)}, err
}

// shrinkDelay is how long after its last command an agent gives its memory back.
const shrinkDelay = 2 * time.Second

// shrink frees a heap that is worth it. Go would keep several megabytes, in each of perhaps a thousand idle sandboxes.
func shrink() {
	const worthwhile = 3 << 19 // The first collection itself takes a third of that.
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	if heap.HeapSys-heap.HeapReleased > worthwhile {
		debug.FreeOSMemory()
	}
}

// lastOutputGrace is how long a command's end waits for leftovers that are at work and have its output open, as a tee does.
const lastOutputGrace = 250 * time.Millisecond

// leaveRunning follows the end of a process with KeepRunning. Only a kill ends what the process has started.
func (p *process) leaveRunning() {
	if p.terminal != nil {
		p.terminal.releaseSlave()
	}
	t := p.table
	t.mu.Lock()
	killed := p.exit.Killed
	t.mu.Unlock()
	if killed {
		p.endTagged()
	} else {
		p.awaitLastOutput()
	}
	p.blame()
	if t.live.Sync && !p.start.Files { // A file server syncs what it changes.
		t.sync()
	}
	t.live.shrink.Reset(shrinkDelay)
}

// sync writes the sandbox's files to its drive. The helper tells the daemon of lost writes.
func (t *table) sync() {
	t.jail.SyncRoot()
	if !t.jail.HasWritableRoot() { // The root may then be no part of the drive.
		_ = sys.Syncfs(t.workspace.FD())
	}
}

func (p *process) awaitLastOutput() {
	isBusy := func(pid int) bool {
		stat, there := readStat(procPath(pid))
		stat.pid = pid
		return there && stat.isBusy()
	}
	deadline, wasIdle := time.Now().Add(lastOutputGrace), false
	for pause := firstPoll; !hungUp(p.stdout) || !hungUp(p.stderr); pause = min(2*pause, slowestPoll) {
		idle := !slices.ContainsFunc(p.tagged(), isBusy)
		if idle && wasIdle || time.Now().After(deadline) || p.isKilled() {
			return
		}
		wasIdle = idle
		time.Sleep(pause)
	}
}

// dropOutput takes the place of closeStreams, where leftovers may go on printing. A closed pipe would kill them.
func (p *process) dropOutput() {
	if p.terminal == nil {
		p.stdin.Close()
	}
	for _, output := range []*os.File{p.stdout, p.stderr} {
		if hungUp(output) {
			output.Close()
		} else {
			go drop(output)
		}
	}
}

// dropped takes all output that nobody wants. It is never read.
var dropped [64 << 10]byte

// drop reads an output to its end. It pauses after much, since no limit of the sandbox's counts the agent's time.
func drop(output *os.File) {
	defer output.Close()
	_ = output.SetReadDeadline(time.Time{}) // It is in the poller.
	for count := 0; ; {
		n, err := output.Read(dropped[:])
		if err != nil {
			return
		}
		count += n
		if count >= len(dropped) {
			count = 0
			time.Sleep(time.Millisecond)
		}
	}
}
