package guestagent

import (
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// grace is how long the processes that a command leaves behind get to finish, as a tee or a gzip must.
	grace = time.Second
	// graceBytes is how much of their output may wait for a slow reader, in time that does not count.
	graceBytes = 1 << 20
	// The looks at those processes start this often, and slow down to this.
	firstLook, slowestLook = time.Millisecond, 20 * time.Millisecond
)

// awaitLeftovers is for a command whose own process has ended. It returns when nothing has the command's
// output open and none of the leftovers is at work, when the grace is over, or when the command is killed.
// It records how many leftovers are still there, for the caller to kill.
func (c *command) awaitLeftovers(leftovers func() []process) (count int) {
	if c.terminal != nil {
		c.terminal.releaseSlave()
	}
	deadline, sentBefore := time.Now().Add(grace), c.progress.sent.Load()
	wasIdle := false
	for pause := firstLook; ; pause = min(2*pause, slowestLook) {
		closed := hungUp(c.stdout) && hungUp(c.stderr)
		left := leftovers()
		idle := closed && !slices.ContainsFunc(left, process.isBusy)
		// A single look can miss work that passes from one process to the next.
		if idle && (wasIdle || len(left) == 0) || time.Now().After(deadline) || c.isKilled() {
			c.job.mu.Lock()
			defer c.job.mu.Unlock()
			c.exit.KilledProcesses = max(c.exit.KilledProcesses, len(left))
			return len(left)
		}
		wasIdle = idle
		time.Sleep(pause)
		if c.progress.sending.Load() > 0 && c.progress.sent.Load()-sentBefore < graceBytes {
			deadline = deadline.Add(pause)
		}
	}
}

func (c *command) isKilled() bool {
	c.job.mu.Lock()
	defer c.job.mu.Unlock()
	return c.killed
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

// endSession ends what a further command left running, short of what made a
// session of its own. A session's id is not reused while it has members.
func (c *command) endSession() {
	defer close(c.reaped)
	members := func() []process {
		return slices.DeleteFunc(living(), func(p process) bool { return p.session != c.pid })
	}
	if c.awaitLeftovers(members) == 0 {
		return
	}
	const rounds = 10 // against one that forks meanwhile
	for range rounds {
		left := members()
		if len(left) == 0 {
			return
		}
		for _, p := range left {
			_ = unix.Kill(p.pid, unix.SIGKILL) // it may have ended
		}
		time.Sleep(time.Millisecond)
	}
}
