package guestagent

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Where no cgroup limits memory, the agent measures it. An rlimit would count what is only reserved,
// and sanitizers and Java reserve more than any limit.

const (
	// fastestGrowth is about how many bytes a second a sandbox can take. It sets the time to the next look.
	fastestGrowth            = 4 << 30
	soonestLook, laziestLook = 10 * time.Millisecond, time.Second
)

// watchMemory starts to hold the sandbox's processes to a limit, for as long as there are any. The table's mutex must be held.
func (t *table) watchMemory(limit int64) {
	if limit > 0 && !t.watchingMemory {
		t.watchingMemory = true
		time.AfterFunc(untilNextLook(limit), func() { t.lookAtMemory(limit) })
	}
}

func untilNextLook(room int64) time.Duration {
	return min(max(time.Duration(float64(room)/fastestGrowth*float64(time.Second)), soonestLook), laziestLook)
}

// lookAtMemory kills the largest processes, as the kernel would, until the rest are within the limit.
func (t *table) lookAtMemory(limit int64) {
	began := time.Now()
	all, total := measure(residentBytes)
	if total > limit { // That figure counts a page once for each process that shares it.
		all, total = measure(proportionalBytes)
	}
	slices.SortFunc(all, func(a, b memoryUser) int { return int(b.bytes - a.bytes) })
	t.mu.Lock()
	defer t.mu.Unlock()
	for ; total > limit; all = all[1:] {
		_ = unix.Kill(all[0].pid, unix.SIGKILL) // The process may have ended.
		total -= all[0].bytes
		t.memoryKills++
	}
	if t.watchingMemory = t.reaping; t.watchingMemory {
		time.AfterFunc(max(untilNextLook(limit-total), 4*time.Since(began)), func() { t.lookAtMemory(limit) })
	}
}

type memoryUser struct {
	pid   int
	bytes int64
}

func measure(bytesOf func(pid int) int64) (all []memoryUser, total int64) {
	for _, p := range descendants() {
		user := memoryUser{p.pid, bytesOf(p.pid)}
		all, total = append(all, user), total+user.bytes
	}
	return all, total
}

func residentBytes(pid int) int64 {
	keys := []string{"RssAnon:", "RssShmem:", "VmSwap:"}
	if bytes := sumOf(procPath(pid)+"/status", keys...); bytes > 0 {
		return bytes
	}
	threads, _ := filepath.Glob(procPath(pid) + "/task/*/status") // The first may have ended while the others live.
	for _, status := range threads {
		if bytes := sumOf(status, keys...); bytes > 0 {
			return bytes
		}
	}
	return 0
}

// proportionalBytes cannot be had of a process that has made itself undumpable.
func proportionalBytes(pid int) int64 {
	if bytes := sumOf(procPath(pid)+"/smaps_rollup", "Pss_Anon:", "Pss_Shmem:", "SwapPss:"); bytes > 0 {
		return bytes
	}
	return residentBytes(pid)
}

// sumOf adds up lines of the form "Key: 12 kB".
func sumOf(path string, keys ...string) (sum int64) {
	text, _ := os.ReadFile(path) // The process may have ended.
	for line := range bytes.Lines(text) {
		if fields := bytes.Fields(line); len(fields) == 3 && slices.Contains(keys, string(fields[0])) {
			kibibytes, _ := strconv.ParseInt(string(fields[1]), 10, 64) // The kernel writes digits.
			sum += kibibytes << 10
		}
	}
	return sum
}
