package guestagent

import (
	"bytes"
	"os"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// killAll sends SIGKILL to the sandbox's processes. Outside a pid namespace that
// reaches only our children, whose own children then become ours.
func killAll() {
	if os.Getpid() == 1 {
		_ = unix.Kill(-1, unix.SIGKILL) // ESRCH: none is left
		return
	}
	for _, p := range living() {
		if p.parent == os.Getpid() { // The pid of a child stays ours until we reap it.
			_ = unix.Kill(p.pid, unix.SIGKILL)
		}
	}
}

// A procStat is what /proc/PID/stat says of a process.
type procStat struct {
	pid, parent, session, threads int
	state                         byte
	// ticks is the process's CPU time, and reapedTicks that of the children which it has waited for.
	ticks, reapedTicks int
}

// readStat reads the stat file of a process or a thread. It reports false for one that is gone.
func readStat(dir string) (procStat, bool) {
	const state, parent, session, times, threads = 0, 1, 3, 11, 17 // counted from the field after the name
	stat, _ := os.ReadFile(dir + "/stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]) // the name may hold anything
	if len(fields) <= threads {
		return procStat{}, false
	}
	number := func(field int) int {
		n, _ := strconv.Atoi(string(fields[field])) // the kernel writes digits
		return n
	}
	return procStat{
		parent: number(parent), session: number(session), threads: number(threads), state: fields[state][0],
		ticks: number(times) + number(times+1), reapedTicks: number(times+2) + number(times+3),
	}, true
}

func procPath(pid int) string { return "/proc/" + strconv.Itoa(pid) }

// living returns the processes that have not ended. A zombie counts only while it has other threads.
func living() (all []procStat) {
	for _, pid := range allPIDs() {
		p, there := readStat(procPath(pid))
		if there && (p.state != 'Z' || p.threads > 1) {
			p.pid = pid
			all = append(all, p)
		}
	}
	return all
}

// descendants returns the sandbox's living processes. Outside a pid namespace, /proc shows the host's too.
func descendants() []procStat {
	children := map[int][]procStat{}
	for _, p := range living() {
		children[p.parent] = append(children[p.parent], p)
	}
	found := children[os.Getpid()]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}

// isBusy reports whether any thread of the process runs, or waits for a disk.
func (p procStat) isBusy() bool {
	atWork := func(thread procStat) bool { return thread.state == 'R' || thread.state == 'D' }
	if p.threads == 1 {
		return atWork(p)
	}
	tasks := procPath(p.pid) + "/task/"
	entries, _ := os.ReadDir(tasks) // The process may have ended.
	return slices.ContainsFunc(entries, func(e os.DirEntry) bool {
		thread, _ := readStat(tasks + e.Name())
		return atWork(thread)
	})
}

func allPIDs() (pids []int) {
	entries, _ := os.ReadDir("/proc") // what could be read is all that we can act on
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// threadsOfUser counts the threads of this user, which RLIMIT_NPROC does too: the agent's, and in reduced mode the host's.
func threadsOfUser() (count uint64) {
	for _, pid := range allPIDs() {
		var st unix.Stat_t
		// A task directory has two links, and one more for each thread. An undumpable
		// process such as ours shows as root's.
		if sys.Stat(procPath(pid)+"/task", &st) == nil && (int(st.Uid) == os.Getuid() || pid == os.Getpid()) {
			count += uint64(st.Nlink) - 2 //nolint:unconvert // Nlink is 32 bits on arm64
		}
	}
	return count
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
