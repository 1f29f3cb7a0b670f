package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A v1Dir is a group's directory in a cgroup v1 hierarchy.
type v1Dir string

// anyController is the name under which the library knows a v1Dir, whatever its controllers.
const anyController cgroup1.Name = "."

// hierarchy confines the library to d. By default it would enter every hierarchy of the host.
func (d v1Dir) hierarchy() cgroup1.InitOpts {
	return cgroup1.WithHierarchy(func() ([]cgroup1.Subsystem, error) {
		return []cgroup1.Subsystem{cgroup1.NewNamed(string(d), anyController)}, nil
	})
}

func (d v1Dir) create() error {
	_, err := cgroup1.New(cgroup1.RootPath, nil, d.hierarchy())
	return err
}

// joinFile is "tasks", since a thread that moves only itself avoids a global lock that costs an RCU grace period.
func (v1Dir) joinFile() string { return "tasks" }

func (d v1Dir) add(pid int) error {
	group, err := cgroup1.Load(cgroup1.RootPath, d.hierarchy())
	if err != nil {
		return err
	}
	return group.Add(cgroup1.Process{Pid: pid})
}

// ownDir is the path by which a controller of the library reaches the directory that is given as its root.
// Such a controller appends its own name to its root, but a host may mount it under any name.
const ownDir = ".."

func (d v1Dir) limit(c Controller, l Limits) error {
	switch c {
	case Memory:
		memory := &specs.LinuxMemory{Limit: &l.MemoryBytes}
		if hasFile(string(d), "memory.memsw.limit_in_bytes") {
			memory.Swap = &l.MemoryBytes // Swap bounds the sum of memory and swap.
		}
		update := func(m *specs.LinuxMemory) error {
			return cgroup1.NewMemory(string(d)).Update(ownDir, &specs.LinuxResources{Memory: m})
		}
		if err := update(memory); !errors.Is(err, unix.EINVAL) {
			return err
		}
		// The limit may never exceed that on the sum, which must therefore be raised first.
		return errors.Join(update(&specs.LinuxMemory{Swap: memory.Swap}), update(memory))
	case CPU:
		err := cgroup1.NewCpu(string(d)).Update(ownDir, &specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: new(l.CPUs * cpuPeriod)}})
		if errors.Is(err, unix.EINVAL) { // the quota is above an ancestor's, which then is the tighter limit
			return nil
		}
		return err
	default:
		return cgroup1.NewPids(string(d)).Update(ownDir, &specs.LinuxResources{Pids: &specs.LinuxPids{Limit: &l.Pids}})
	}
}

func (d v1Dir) measure(c Controller, u *sys.CgroupUsage) (err error) {
	switch c {
	case CPUAcct:
		var nanoseconds int64
		nanoseconds, err = counter{path: filepath.Join(string(d), "cpuacct.usage")}.read()
		u.CPU = time.Duration(nanoseconds)
	case Memory:
		u.PeakMemory, err = counter{path: filepath.Join(string(d), "memory.max_usage_in_bytes")}.read()
	case CPU, Pids: // These controllers measure nothing else.
	}
	return err
}

// memoryEvents counts the charges that met the limit, as v1 does not count the kills that the limit has caused.
// Where swap is bounded too, a charge meets that limit first.
func (d v1Dir) memoryEvents() (kills, atLimit counter) {
	failures := "memory.memsw.failcnt"
	if !hasFile(string(d), failures) {
		failures = "memory.failcnt"
	}
	return counter{filepath.Join(string(d), "memory.oom_control"), "oom_kill"}, counter{path: filepath.Join(string(d), failures)}
}

func (v1Dir) heldMemoryKeys() []string { return []string{"total_rss", "total_shmem"} }

// freeze asks again each time, as v1 can miss a process that was being forked.
func (d v1Dir) freeze() (frozen bool, _ error) {
	path := filepath.Join(string(d), "freezer.state")
	if err := os.WriteFile(path, []byte("FROZEN"), 0); err != nil {
		return false, err
	}
	state, err := os.ReadFile(path)
	return string(state) == "FROZEN\n", err
}

func (d v1Dir) thaw() error { return cgroup1.NewFreezer(string(d)).Thaw(ownDir) }

func (d v1Dir) kill() {
	group, err := cgroup1.Load(cgroup1.RootPath, d.hierarchy())
	if err != nil {
		return
	}
	killEach(func() (pids []int) {
		processes, _ := group.Processes(anyController, true)
		for _, p := range processes {
			pids = append(pids, p.Pid)
		}
		return pids
	})
}

func (d v1Dir) delete() error {
	group, err := cgroup1.Load(cgroup1.RootPath, d.hierarchy())
	if err != nil {
		return err
	}
	return group.Delete()
}
