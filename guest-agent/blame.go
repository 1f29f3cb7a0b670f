package guestagent

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// The limits of a live sandbox hold for all its processes together, and the kernel does not say which of them has met
// one. So the agent looks at the counts as a command starts and ends, and judges by what else was running.

// A watchedLimits is what the agent has seen of the sandbox's limits while one command ran. The table's mutex guards it.
type watchedLimits struct {
	before                 sys.CgroupEvents
	fullBefore, fullDuring bool
	// besideCommands is set if another command ran at the same time, and besideAny if any other process did.
	besideCommands, besideAny bool
}

// watchLimits notes how things stand as a process is about to start. The table's mutex must be held.
func (t *table) watchLimits(start *guestproto.Start) watchedLimits {
	r := watchedLimits{before: t.events(), fullBefore: t.isDiskFull(), besideAny: t.reaping}
	for _, other := range t.running {
		if !start.Files && !other.start.Files { // A file server is no command.
			other.watched.besideCommands, other.watched.besideAny, r.besideCommands = true, true, true
		}
	}
	return r
}

// events counts the agent's own kills as the kernel's, where there is no cgroup. The table's mutex must be held.
func (t *table) events() (events sys.CgroupEvents) {
	events.OOMKills, events.MemoryAtLimit = t.memoryKills, t.memoryKills
	for i, count := range events.Each() {
		if file := t.jail.Plan.Events[i]; file.FD != 0 {
			*count, _ = sys.ReadCounter(file.FD, file.Key) // It fails only once the cgroup is gone.
		}
	}
	return events
}

func (t *table) isDiskFull() bool {
	if !t.live.Disk {
		return false
	}
	for _, dir := range []string{layout.WorkspacePath, layout.TmpPath} {
		var fs unix.Statfs_t
		if sys.Statfs(dir, &fs) == nil && (int64(fs.Bavail)*fs.Bsize < sys.DiskMargin(int64(fs.Blocks)*fs.Bsize) || fs.Ffree == 0) {
			return true
		}
	}
	return false
}

// awaitReaped waits for the process's end. It looks at the disk meanwhile, ever less often, since the
// kernel keeps no count of refused writes, and a command may well delete what it could not finish.
func (p *process) awaitReaped() {
	const soonest = 250 * time.Millisecond
	for began := time.Now(); p.table.live != nil && p.table.live.Disk && !p.watched.fullDuring; {
		select {
		case <-p.reaped:
			return
		case <-time.After(max(soonest, time.Since(began)/16)):
			p.watched.fullDuring = p.table.isDiskFull() // Only this goroutine uses the field.
		}
	}
	<-p.reaped
}

// blame puts into an ended process's Exit the limits that it has hit. A command that has failed is told of every limit that
// was met while it ran. One that has succeeded is told only if nothing else can have met the limit.
func (p *process) blame() {
	t, r := p.table, &p.watched
	full := t.isDiskFull()
	t.mu.Lock()
	defer t.mu.Unlock()
	now := t.events()
	exit := &p.exit
	failed := exit.Code != 0 || exit.Signal != 0
	hit := guestproto.Hit{
		Processes: now.ForksRefused > r.before.ForksRefused && (failed || !r.besideCommands),
		Disk:      (full || r.fullDuring) && (failed || !r.besideCommands && !r.fullBefore),
	}
	// The kernel kills the largest process. A shell reports that as 128 and the signal, or goes on to its next command.
	const byShell, large = 128 + int(unix.SIGKILL), 8
	wasKilled := exit.Signal == int(unix.SIGKILL) && !exit.Killed || exit.Code == byShell
	mayHaveBeen := now.OOMKills > t.live.blamedKills && (failed || !r.besideAny || exit.MaxRSS*large > t.live.MemoryBytes)
	known, unblamed := max(t.live.blamedKills, t.live.toldKills), now.OOMKills
	if now.OOMKills > r.before.OOMKills && (wasKilled || mayHaveBeen) {
		t.live.blamedKills, unblamed = now.OOMKills, r.before.OOMKills
		hit.Memory = now.MemoryAtLimit > r.before.MemoryAtLimit
		hit.HostMemory = !hit.Memory
	}
	exit.Hit = hit
	if !p.start.Files {
		exit.StrayKill, t.live.toldKills = unblamed > known, now.OOMKills
	}
}
