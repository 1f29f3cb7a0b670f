package guestagent

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/spawn"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// A job is the running command and all that it started.
type job struct {
	script spawn.Script // of its main process
	pid    int
	reaped chan struct{} // closed once no process is left

	stdin, stdout, stderr *os.File // our ends; stdin is nil for /dev/null
	input                 chan []byte
	inputEnded            bool

	mu     sync.Mutex // held while reaping, so that no signal goes to a reused pid
	ended  bool
	killed bool
}

// signal reaches the command's process group, as a terminal's would.
func (j *job) signal(sig unix.Signal) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.ended {
		_ = unix.Kill(-j.pid, sig) // a session leader cannot leave its group, so it is there
	}
}

func (j *job) kill() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.ended {
		j.killed = true
		_ = unix.Kill(j.pid, unix.SIGKILL)
		killAll()
	}
}

// supervise moves the job's streams until it ends, then queues the exit.
func (j *job) supervise(conn *wire.Conn, start *guestproto.Start) {
	var streams sync.WaitGroup
	streams.Go((&outlet{conn, j.stdout, guestproto.TypeStdout, guestproto.TypeStdoutSkipped, start.Stdout}).forward)
	streams.Go((&outlet{conn, j.stderr, guestproto.TypeStderr, guestproto.TypeStderrSkipped, start.Stderr}).forward)
	if j.stdin != nil {
		streams.Go(func() { j.feed(conn) })
	}
	if !j.endsSoon() {
		_ = conn.Flush() // for Started
	}
	exit := j.reap()
	close(j.reaped)
	// A pipe's other end can outlive every process, in a message that was never
	// received. So do not wait for the end of the streams.
	for _, pipe := range []*os.File{j.stdin, j.stdout, j.stderr} {
		_ = pipe.SetDeadline(time.Now()) // fails if there is none, or it is closed
	}
	streams.Wait()
	_ = conn.Queue(guestproto.TypeExit, wire.Encode(&exit)) // if the daemon is gone, serve notices
}

// reap collects children until the main process ends, then kills and collects the rest.
func (j *job) reap() guestproto.Exit {
	exit := j.awaitMain()
	for {
		pid, err := unix.Wait4(-1, nil, unix.WALL|unix.WNOHANG, nil)
		if errors.Is(err, unix.ECHILD) {
			break
		}
		if pid == 0 {
			killAll()
			_, _ = unix.Wait4(-1, nil, unix.WALL, nil) // the next round sees any error again
		}
	}
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_CHILDREN, &usage) // fails only on a bad argument
	exit.CPU, exit.MaxRSS = time.Duration(usage.Utime.Nano()+usage.Stime.Nano()), usage.Maxrss<<10
	return exit
}

// brief is how long a job's Started waits to share a write with its Exit, and its orphans to be reaped.
const brief = 5 * time.Millisecond

// endsSoon spares a short job the thread that a blocking wait takes, by
// waiting in the poller. That sees the main process alone.
func (j *job) endsSoon() bool {
	fd, err := unix.PidfdOpen(j.pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return false
	}
	process := os.NewFile(uintptr(fd), "pidfd")
	defer process.Close()
	raw, err := process.SyscallConn()
	if err != nil || process.SetDeadline(time.Now().Add(brief)) != nil {
		return false
	}
	return raw.Read(func(uintptr) bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return ready > 0
	}) == nil
}

func (j *job) awaitMain() (exit guestproto.Exit) {
	for {
		pid, err := nextZombie()
		if err != nil {
			continue // EINTR: while the main process is unreaped, we have a child
		}
		var status unix.WaitStatus
		j.mu.Lock()
		if pid == j.pid {
			exit.MainCPU = profilingTime(pid)
		}
		_, _ = unix.Wait4(pid, &status, unix.WALL|unix.WNOHANG, nil)
		switch {
		case status.Stopped():
			// It asked us to trace it (PTRACE_TRACEME), and waits as under any parent that is no debugger.
		case pid == j.pid && status.Signaled():
			j.ended, exit.Signal = true, int(status.Signal())
			exit.Killed = j.killed && status.Signal() == unix.SIGKILL
		case pid == j.pid:
			j.ended, exit.Code = true, status.ExitStatus()
		}
		ended := j.ended
		j.mu.Unlock()
		if ended {
			return exit
		}
	}
}
