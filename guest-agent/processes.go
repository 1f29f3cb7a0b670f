package guestagent

import (
	"bytes"
	"os"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// killAll sends SIGKILL to the job's processes. Outside a pid namespace that
// reaches only our children, whose own children then become ours.
func killAll() {
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGKILL) // ESRCH: none is left
		return
	}
	self := []byte(strconv.Itoa(os.Getpid()))
	for _, pid := range processes() {
		stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
		// After the name, which may hold anything: state, then the parent.
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 && bytes.Equal(fields[1], self) {
			_ = unix.Kill(pid, unix.SIGKILL) // the pid stays ours until we reap it
		}
	}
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
		var st syscall.Stat_t
		// A task folder has two links, and one more for each thread. An undumpable
		// process such as ours shows as root's.
		if syscall.Stat("/proc/"+strconv.Itoa(pid)+"/task", &st) == nil && (int(st.Uid) == os.Getuid() || pid == os.Getpid()) {
			allowance += uint64(st.Nlink) - 2 //nolint:unconvert // Nlink is 32 bits on arm64
		}
	}
	return allowance
}

// nextZombie waits until a child has ended, and leaves it unreaped.
func nextZombie() (pid int, err error) {
	var info struct { // siginfo_t for SIGCHLD
		_   [16]byte
		pid int32
		_   [108]byte
	}
	err = unix.Waitid(unix.P_ALL, 0, (*unix.Siginfo)(unsafe.Pointer(&info)), unix.WEXITED|unix.WNOWAIT|unix.WALL, nil)
	return int(info.pid), err
}

// profilingTime reads the clock that RLIMIT_CPU is checked against. It counts
// ticks, and can be ahead of the exact time that wait4 reports.
func profilingTime(pid int) time.Duration {
	var ts unix.Timespec
	_ = unix.ClockGettime(^int32(pid)<<3, &ts) // CPUCLOCK_PROF; zero if it cannot be read
	return time.Duration(ts.Nano())
}
