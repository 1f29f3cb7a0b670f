package guestagent

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// stopAll stops the sandbox's processes by SIGSTOP, and returns those that it has stopped. A parent stops before its children
// and goes on after them, so that no shell sees a job of its own stop.
func stopAll() (stopped []int) {
	const rounds = 100 // A process can fork meanwhile.
	seen := map[int]bool{}
	for range rounds {
		before := len(seen)
		for _, p := range descendants() {
			if !seen[p.pid] && p.state != 'T' && unix.Kill(p.pid, unix.SIGSTOP) == nil {
				stopped = append(stopped, p.pid)
				awaitStop(p.pid)
			}
			seen[p.pid] = true
		}
		if len(seen) == before {
			break
		}
	}
	return stopped
}

// awaitStop gives up on a process that waits for a disk, or for a child of vfork. That stops before it runs any more of its own code.
func awaitStop(pid int) {
	const timeout = 200 * time.Millisecond
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(firstPoll / 10) {
		if p, there := readStat(procPath(pid)); !there || p.state == 'T' || p.state == 't' || p.state == 'Z' {
			return
		}
	}
}

func (a *agent) continueStopped() {
	ours := map[int]bool{}
	for _, p := range descendants() { // Outside a pid namespace, the pid of one that was killed may be anyone's by now.
		ours[p.pid] = true
	}
	for _, pid := range slices.Backward(a.stopped) {
		if ours[pid] {
			_ = unix.Kill(pid, unix.SIGCONT) // The process may have been killed.
		}
	}
	a.stopped = nil
}
