package layout

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	cpuDir    = "/sys/devices/system/cpu"
	cgroupDir = "/sys/fs/cgroup"
	// controllersPath stands in for /proc/cgroups on v2. Java looks there for the controllers, and newer kernels list only those of v1.
	controllersPath = "/sys/fs/controllers"
	controllers     = "#subsys_name\thierarchy\tnum_cgroups\tenabled\ncpuset\t0\t1\t1\ncpu\t0\t1\t1\ncpuacct\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n"
)

// A CgroupBind shows the job's cgroup in one hierarchy.
type CgroupBind struct {
	// Name is a directory of /sys/fs/cgroup for a controller of v1, or a file in one. It is empty on v2.
	Name string
	Bind
}

// CPUs returns the CPUs on which this process could run when it first asked, in order.
var CPUs = sync.OnceValue(func() (cpus []int) {
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(os.Getpid(), &set) // It fails only on a host with more CPUs than the set holds, and the list is then empty.
	for cpu, count := 0, set.Count(); len(cpus) < count; cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
})

// CPUList formats CPUs, which are in order, as the kernel does.
func CPUList(cpus []int) string {
	var ranges []string
	for i := 0; i < len(cpus); i++ {
		text, first := strconv.Itoa(cpus[i]), i
		for i+1 < len(cpus) && cpus[i+1] == cpus[i]+1 {
			i++
		}
		if i > first {
			text += "-" + strconv.Itoa(cpus[i])
		}
		ranges = append(ranges, text)
	}
	return strings.Join(ranges, ",") + "\n"
}

// sysfs fills /sys with what runtimes size themselves by: the lists of CPUs, and the job's own cgroup.
func (p *Plan) sysfs() []Step {
	steps := []Step{
		{Op: Mkdir, Path: "/sys/devices"},
		{Op: Mkdir, Path: "/sys/devices/system"},
		{Op: Mkdir, Path: cpuDir},
		{Op: CopyHost, Path: cpuDir + "/possible"},
		{Op: CopyHost, Path: cpuDir + "/present"},
		{Op: CopyHost, Path: cpuDir + "/kernel_max"},
		{Op: Write, Path: cpuDir + "/online", Text: CPUList(CPUs())},
		{Op: Mkdir, Path: "/sys/fs"},
		{Op: Mkdir, Path: cgroupDir},
	}
	if p.Online != (Bind{}) {
		steps = append(steps, Step{Op: Attach, Path: cpuDir + "/online", Source: p.Online, Attr: ReadOnly, PerJail: true})
	}
	for _, c := range p.CgroupBinds {
		path := strings.TrimSuffix(cgroupDir+"/"+c.Name, "/")
		switch dir, _, isFile := strings.Cut(c.Name, "/"); {
		case c.Name == "":
			steps = append(steps, Step{Op: Write, Path: controllersPath, Text: controllers}, Step{Op: Mask, Path: "/proc/cgroups", Text: controllersPath, Attr: ReadOnly, PerJail: true})
		case isFile:
			steps = append(steps, Step{Op: Mkdir, Path: cgroupDir + "/" + dir}, Step{Op: Write, Path: path})
		default:
			steps = append(steps, Step{Op: Mkdir, Path: path})
		}
		steps = append(steps, Step{Op: Attach, Path: path, Source: c.Bind, Attr: ReadOnly, PerJail: true})
	}
	return steps
}
