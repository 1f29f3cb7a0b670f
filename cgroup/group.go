package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	cpuPeriod = 100_000 // microseconds, the kernel's default
	// removeTimeout is how long killed processes get to leave a group.
	removeTimeout = 10 * time.Second
)

// A Group is one job's cgroup, in every hierarchy that its Parent has.
type Group struct {
	places   map[Controller]place
	distinct []place
	counters counters
}

// Group names a child of the parent, which need not exist.
func (p *Parent) Group(name string) *Group {
	g := &Group{places: map[Controller]place{}}
	for _, c := range controllers {
		if at, ok := p.places[c]; ok {
			at.dir = filepath.Join(at.dir, name)
			g.places[c] = at
			if !slices.Contains(g.distinct, at) {
				g.distinct = append(g.distinct, at)
			}
		}
	}
	return g
}

// Location says where the group is, for At.
func (g *Group) Location() string {
	var text strings.Builder
	for _, at := range g.distinct {
		fmt.Fprintf(&text, "%d %q\n", at.version, filepath.Dir(at.dir))
	}
	return text.String()
}

// At returns the group of a name at a Location, which is good for Remove alone.
func At(location, name string) *Group {
	g := &Group{}
	for line := range strings.Lines(location) {
		var at place
		if _, err := fmt.Sscanf(line, "%d %q\n", &at.version, &at.dir); err == nil {
			g.distinct = append(g.distinct, place{filepath.Join(at.dir, name), at.version})
		}
	}
	return g
}

// Create makes the group, and returns files by which a single-threaded process
// joins it: it writes "0" to each. The kernel checks the rights of whoever
// opened them, so that process needs none.
func (g *Group) Create() (join []*os.File, err error) {
	for _, at := range g.distinct {
		// On v1, a thread that moves itself through "tasks" avoids a global lock
		// that costs an RCU grace period.
		name := "cgroup.procs"
		if at.version == V1 {
			name = "tasks"
		}
		path, fd := filepath.Join(at.dir, name), -1
		if err = sys.Mkdir(at.dir, 0o755); err == nil {
			fd, err = sys.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			for _, f := range join {
				f.Close()
			}
			return nil, &fs.PathError{Op: "create cgroup", Path: at.dir, Err: err}
		}
		join = append(join, os.NewFile(uintptr(fd), path))
	}
	return join, nil
}

// Add moves a process into the group, with all its threads.
func (g *Group) Add(pid int) error {
	var errs []error
	for _, at := range g.distinct {
		errs = append(errs, write(at.dir, "cgroup.procs", strconv.Itoa(pid)))
	}
	return errors.Join(errs...)
}

// Limits bound a group. One that is zero stays as it is.
type Limits struct {
	MemoryBytes int64
	CPUs        int64
	Pids        int64
}

// Limit applies the limits for which the group has a controller.
func (g *Group) Limit(l Limits) error {
	var errs []error
	given := map[Controller]bool{Memory: l.MemoryBytes != 0, CPU: l.CPUs != 0, Pids: l.Pids != 0}
	set := func(c Controller, version Version, name, value string, tolerated error) {
		if at := g.places[c]; at.version == version && given[c] {
			if err := write(at.dir, name, value); err != nil && !errors.Is(err, tolerated) {
				errs = append(errs, err)
			}
		}
	}
	memory, quota, pids := itoa(l.MemoryBytes), itoa(l.CPUs*cpuPeriod), itoa(l.Pids)
	set(Memory, V1, "memory.limit_in_bytes", memory, nil)
	set(Memory, V2, "memory.max", memory, nil)
	// Swap would stretch the limit. Its files are missing where it is not accounted.
	set(Memory, V1, "memory.memsw.limit_in_bytes", memory, fs.ErrNotExist)
	set(Memory, V2, "memory.swap.max", "0", fs.ErrNotExist)
	// v1 refuses a quota above an ancestor's, which then is the tighter limit.
	set(CPU, V1, "cpu.cfs_quota_us", quota, unix.EINVAL)
	set(CPU, V2, "cpu.max", quota+" "+itoa(cpuPeriod), nil)
	set(Pids, V1, "pids.max", pids, nil)
	set(Pids, V2, "pids.max", pids, nil)
	return errors.Join(errs...)
}

func itoa(n int64) string { return strconv.FormatInt(n, 10) }

// Usage is the kernel's account of a group. What it does not account is zero.
type Usage struct {
	CPU          time.Duration
	PeakMemory   int64
	OOMKills     int64
	ForksRefused int64
}

// Usage reads the group's counters, which then stay open until Remove.
func (g *Group) Usage() (Usage, error) {
	var errs []error
	get := func(c Controller, version Version, name, key string) int64 {
		at := g.places[c]
		if at.version != version {
			return 0
		}
		n, err := g.counters.number(at.dir, name, key)
		if err != nil && name != "memory.peak" { // which came with Linux 5.19
			errs = append(errs, err)
		}
		return n
	}
	usage := Usage{
		CPU:          time.Duration(get(CPUAcct, V1, "cpuacct.usage", "") + 1000*get(CPUAcct, V2, "cpu.stat", "usage_usec")),
		PeakMemory:   get(Memory, V1, "memory.max_usage_in_bytes", "") + get(Memory, V2, "memory.peak", ""),
		OOMKills:     get(Memory, V1, "memory.oom_control", "oom_kill") + get(Memory, V2, "memory.events", "oom_kill"),
		ForksRefused: get(Pids, V1, "pids.events", "max") + get(Pids, V2, "pids.events", "max"),
	}
	return usage, errors.Join(errs...)
}

// Remove kills whatever is still in the group, and deletes it.
func (g *Group) Remove() error {
	g.counters.close()
	var errs []error
	deadline := time.Now().Add(removeTimeout)
	for _, at := range g.distinct {
		err := sys.Rmdir(at.dir)
		for ; errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); err = sys.Rmdir(at.dir) {
			at.kill()
			time.Sleep(time.Millisecond)
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			errs = append(errs, &fs.PathError{Op: "remove cgroup", Path: at.dir, Err: err})
		}
	}
	return errors.Join(errs...)
}

// kill makes one attempt. Whether it worked shows when the group is removed.
func (at place) kill() {
	if at.version == V2 && write(at.dir, "cgroup.kill", "1") == nil {
		return
	}
	// A pid may be reused once its process is gone. One that is still listed
	// after we hold its pidfd is the process that we mean.
	pids, _ := members(at.dir)
	for batch := range slices.Chunk(pids, 128) {
		held := map[int]int{}
		for _, pid := range batch {
			if fd, err := unix.PidfdOpen(pid, 0); err == nil {
				held[pid] = fd
			}
		}
		still, _ := members(at.dir)
		for pid, fd := range held {
			if slices.Contains(still, pid) {
				_ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
			}
			unix.Close(fd)
		}
	}
}
