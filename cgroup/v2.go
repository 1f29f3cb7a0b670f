package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A v2Dir is a group's directory in the cgroup v2 hierarchy.
type v2Dir string

// manager presents d's parent to the library as the mount point. The library enables
// controllers in each directory from there down, and those further up are not ours.
func (d v2Dir) manager() *cgroup2.Manager {
	m, _ := cgroup2.Load("/"+filepath.Base(string(d)), cgroup2.WithMountpoint(filepath.Dir(string(d)))) // Load fails only for an unclean path.
	return m
}

func (d v2Dir) create() error {
	// Without resources, the library leaves the controllers as Discover has set them.
	_, err := v2Dir(filepath.Dir(string(d))).manager().NewChild(filepath.Base(string(d)), nil)
	return err
}

func (v2Dir) joinFile() string { return "cgroup.procs" }

func (d v2Dir) add(pid int) error { return d.manager().AddProc(uint64(pid)) }

func (d v2Dir) limit(c Controller, l Limits) error {
	var r cgroup2.Resources
	switch c {
	case Memory:
		r.Memory = &cgroup2.Memory{Max: &l.MemoryBytes}
		if hasFile(string(d), "memory.swap.max") {
			r.Memory.Swap = new(int64(0))
		}
	case CPU:
		r.CPU = &cgroup2.CPU{Max: cgroup2.NewCPUMax(new(l.CPUs*cpuPeriod), new(uint64(cpuPeriod)))}
	default:
		r.Pids = &cgroup2.Pids{Max: l.Pids}
	}
	return d.manager().Update(&r)
}

func (d v2Dir) measure(c Controller, u *sys.CgroupUsage) (err error) {
	switch c {
	case CPUAcct:
		if _, err := os.Stat(filepath.Join(string(d), "cpu.stat")); err != nil { // The library would report zero.
			return err
		}
		metrics, err := d.manager().StatFiltered(cgroup2.StatCPU)
		u.CPU = time.Duration(metrics.GetCPU().GetUsageUsec()) * time.Microsecond
		return err
	case Memory:
		u.PeakMemory, err = counter{path: filepath.Join(string(d), "memory.peak")}.read()
		if !errors.Is(err, fs.ErrNotExist) { // the file came with Linux 5.19
			return err
		}
	case CPU, Pids: // These controllers measure nothing else.
	}
	return nil
}

func (d v2Dir) memoryEvents() (kills, atLimit counter) {
	events := filepath.Join(string(d), "memory.events")
	return counter{events, "oom_kill"}, counter{events, "oom"}
}

func (v2Dir) heldMemoryKeys() []string { return []string{"anon", "shmem"} }

func (d v2Dir) freeze() (frozen bool, _ error) {
	if err := d.manager().Freeze(); err != nil { // The library does not wait for the processes.
		return false, err
	}
	state, err := counter{filepath.Join(string(d), "cgroup.events"), "frozen"}.read()
	return state == 1, err
}

func (d v2Dir) thaw() error { return d.manager().Thaw() }

func (d v2Dir) kill() {
	// The file came with Linux 5.14. Without it the library logs to stderr, and reaps children that we wait for.
	if hasFile(string(d), "cgroup.kill") {
		_ = d.manager().Kill() // whether it worked shows when the group is removed
		return
	}
	killEach(func() (pids []int) {
		processes, _ := d.manager().Procs(true)
		for _, pid := range processes {
			pids = append(pids, int(pid))
		}
		return pids
	})
}

func (d v2Dir) delete() error { return d.manager().Delete() }
