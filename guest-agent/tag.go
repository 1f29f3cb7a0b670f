package guestagent

import (
	"errors"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/spawn"
)

// A tag tells which command of a live sandbox has started a process. A session or a parent would not, since a
// daemon leaves both. A cgroup for each command would, but not every host has cgroups, and joining a new one is slow.
//
// The tag is the process's hard RLIMIT_LOCKS, which Linux has not enforced since 2.4. Every fork and exec keeps it.
// A process that lowers it only escapes its command's timeout, as it could by waiting for the command to end.
type tag uint64

// tags gives each command a tag of its own. Under reduced isolation /proc shows other sandboxes too, so the first is random.
type tags struct {
	last tag
	// commands has those that are in the table.
	commands map[tag]*process
}

func newTags() (tags, error) {
	const least, most = 1 << 40, 1 << 62
	var ours unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_LOCKS, &ours); err != nil || ours.Max < least {
		return tags{}, errors.Join(err, errors.New("a live sandbox needs the runner's hard RLIMIT_LOCKS to be unlimited"))
	}
	half := min(ours.Max, most) / 2
	return tags{tag(half + rand.N(half)), map[tag]*process{}}, nil
}

func (all *tags) next() tag {
	all.last--
	return all.last
}

// tagOf returns the tag of the command that has started a process. For any other process, that is the tag of none.
func tagOf(pid int) tag {
	var limit unix.Rlimit
	_ = unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) // A process that has gone has zero.
	return tag(limit.Max)
}

// apply adds the call that tags a child.
func (t tag) apply(s *spawn.Script) {
	s.Call("tag the command", unix.SYS_PRLIMIT64, 0, unix.RLIMIT_LOCKS, spawn.Ref(s, &unix.Rlimit{Cur: uint64(t), Max: uint64(t)}), 0)
}

// tagged returns the pids of all that the process has started, zombies included.
func (p *process) tagged() (pids []int) {
	for _, pid := range allPIDs() {
		if tagOf(pid) == p.tag {
			pids = append(pids, pid)
		}
	}
	return pids
}

// endTagged kills all that the process has started, and waits until that has been reaped, and so accounted for.
func (p *process) endTagged() {
	const timeout = 5 * time.Second // for a process that the kernel cannot kill just now
	killed, wasEmpty := map[int]bool{}, false
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(firstPoll) {
		left := p.tagged()
		if len(left) == 0 && wasEmpty { // A single look can miss a process that forks and exits.
			break
		}
		wasEmpty = len(left) == 0
		for _, pid := range left {
			_ = unix.Kill(pid, unix.SIGKILL) // The process may have ended.
			killed[pid] = true
		}
	}
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	p.exit.KilledProcesses = len(killed)
}
