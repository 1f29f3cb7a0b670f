package guestagent

import (
	"bytes"
	"os"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// killAll sends SIGKILL to the job's processes. Outside a pid namespace that
// reaches only our children, whose own children then become ours.
func killAll() {
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGKILL) // ESRCH: none is left
		return
	}
	killWhere(statParent, os.Getpid()) // whose pids stay ours until we reap them
}

// killSession ends what a further command left running, short of what made a
// session of its own. A session's id is not reused while it has members.
func killSession(id int) {
	const rounds = 10 // against one that forks meanwhile
	for i := 0; i < rounds && killWhere(statSession, id); i++ {
		time.Sleep(time.Millisecond)
	}
}

// Fields of /proc/PID/stat, counted from the one after the name.
const statState, statParent, statSession = 0, 1, 3

// killWhere kills the processes whose field has that value, and reports whether there were any.
func killWhere(field, value int) (some bool) {
	want := strconv.Itoa(value)
	for _, pid := range processes() {
		stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
		fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]) // the name may hold anything
		if len(fields) > field && string(fields[field]) == want {
			_ = unix.Kill(pid, unix.SIGKILL)
			some = some || string(fields[statState]) != "Z"
		}
	}
	return some
}

func processes() (pids []int) {
	entries, _ := os.ReadDir("/proc") // what could be read is all that we can act on
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// processLimit turns a job's allowance into an RLIMIT_NPROC, which also counts
// the other threads of the same user: the agent's, and in reduced mode the host's.
func processLimit(allowance uint64) uint64 {
	if allowance == 0 {
		return 0
	}
	for _, pid := range processes() {
		var st unix.Stat_t
		// A task folder has two links, and one more for each thread. An undumpable
		// process such as ours shows as root's.
		if sys.Stat("/proc/"+strconv.Itoa(pid)+"/task", &st) == nil && (int(st.Uid) == os.Getuid() || pid == os.Getpid()) {
			allowance += uint64(st.Nlink) - 2 //nolint:unconvert // Nlink is 32 bits on arm64
		}
	}
	return allowance
}

// nextZombie waits until a child has ended, and leaves it unreaped. With WNOHANG, pid may be 0.
func nextZombie(mode int) (pid int, err error) {
	var info struct { // siginfo_t for SIGCHLD
		_   [16]byte
		pid int32
		_   [108]byte
	}
	err = unix.Waitid(unix.P_ALL, 0, (*unix.Siginfo)(unsafe.Pointer(&info)), unix.WEXITED|unix.WNOWAIT|unix.WALL|mode, nil)
	return int(info.pid), err
}

// profilingTime reads the clock that RLIMIT_CPU is checked against. It counts
// ticks, and can be ahead of the exact time that wait4 reports.
func profilingTime(pid int) time.Duration {
	var ts unix.Timespec
	_ = unix.ClockGettime(^int32(pid)<<3, &ts) // CPUCLOCK_PROF; zero if it cannot be read
	return time.Duration(ts.Nano())
}
