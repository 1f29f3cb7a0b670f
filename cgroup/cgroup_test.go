package cgroup

import (
	"crypto/rand"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/test/probe"
)

func TestLocate(t *testing.T) {
	for _, c := range []struct {
		name, membership, mounts string
		want                     map[Controller]string
	}{
		{
			"v2", "0::/system.slice/a:b.service\n", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
			map[Controller]string{"": "/sys/fs/cgroup/system.slice/a:b.service"},
		},
		{
			"hybrid, with two controllers on one mount", "3:cpu,cpuacct:/x\n2:memory:/\n0::/y\n",
			"1 0 0:1 / /c/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n2 0 0:2 / /c/the\\040memory rw - cgroup cgroup rw,memory\n3 0 0:3 / /c/unified rw - cgroup2 none rw\n",
			map[Controller]string{CPU: "/c/cpu,cpuacct/x", CPUAcct: "/c/cpu,cpuacct/x", Memory: "/c/the memory", "": "/c/unified/y"},
		},
		{
			"a container that sees its own part", "2:pids:/box/1/in\n1:memory:/elsewhere\n",
			"1 0 0:1 /box/1 /c/pids ro - cgroup cgroup rw,pids\n2 0 0:2 /box/1 /c/memory ro - cgroup cgroup rw,memory\n",
			map[Controller]string{Pids: "/c/pids/in"},
		},
		{"outside the cgroup namespace", "0::/../other\n", "1 0 0:1 / /c rw - cgroup2 none rw\n", map[Controller]string{}},
	} {
		if got := locate(c.membership, c.mounts); !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", c.name, got, c.want)
		}
	}
}

// ownParent returns this process's cgroups, and skips where the machine lets it make none.
func ownParent(t *testing.T) *Parent {
	t.Helper()
	if err := probe.Cgroup(); err != nil {
		t.Skip(err)
	}
	parent := Discover()
	if parent.Problem != nil {
		t.Fatal(parent.Problem)
	}
	return parent
}

func TestAGroupLimitsAccountsAndKills(t *testing.T) {
	parent := ownParent(t)
	group := parent.Group("agent-runner-test-" + rand.Text())
	t.Cleanup(func() { _ = group.Remove() })
	join, err := group.Create()
	if err != nil {
		t.Fatal(err)
	}
	if err := group.Limit(Limits{MemoryBytes: 64 << 20, CPUs: 1, Pids: 3}); err != nil {
		t.Fatal(err)
	}
	var script strings.Builder
	for i := range join {
		script.WriteString("echo 0 >&" + strconv.Itoa(3+i) + "; ")
	}
	cmd := exec.Command("sh", "-c", script.String()+"for i in 1 2 3 4; do sleep 900 & done")
	cmd.ExtraFiles = join
	if err := cmd.Run(); err == nil {
		t.Error("four children fit into three pids")
	}
	usage, err := group.Usage()
	if err != nil || usage.ForksRefused == 0 || usage.OOMKills != 0 || usage.CPU <= 0 {
		t.Errorf("usage %+v, error %v", usage, err)
	}
	at := group.nodes[Pids]
	if left, _ := os.ReadFile(at.dir + "/cgroup.procs"); len(strings.Fields(string(left))) != 2 {
		t.Errorf("members: %q", left)
	}
	for c, files := range map[Controller]map[int]string{
		Memory: {V1: "/memory.limit_in_bytes", V2: "/memory.max"},
		Pids:   {V1: "/pids.max", V2: "/pids.max"},
	} {
		got, err := counter{path: group.nodes[c].dir + files[parent.Version(c)]}.read()
		if want := map[Controller]int64{Memory: 64 << 20, Pids: 3}[c]; got != want {
			t.Errorf("the %s limit is %d, not %d: %v", c, got, want, err)
		}
	}
	cpuFile, want := map[int]string{V1: "/cpu.cfs_quota_us", V2: "/cpu.max"}[parent.Version(CPU)], "100000"
	if quota, _ := os.ReadFile(group.nodes[CPU].dir + cpuFile); !strings.HasPrefix(string(quota), want) {
		t.Errorf("CPU quota %q", quota)
	}
	if err := group.Remove(); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(at.dir); err == nil {
		t.Error("the group is still there")
	}
}

func TestRemoveEndsTheGroupsBeneath(t *testing.T) {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	own := locate(string(membership), string(mounts))
	for version, dir := range map[int]string{V1: own[Pids], V2: own[""]} {
		if dir == "" { // the host has no such hierarchy
			continue
		}
		t.Run("v"+strconv.Itoa(version), func(t *testing.T) {
			if err := unix.Access(dir, unix.W_OK); err != nil {
				t.Skipf("needs a cgroup to manage: %v", err)
			}
			parent := &Parent{nodes: map[Controller]node{Pids: {dir, version}}}
			name := "agent-runner-test-" + rand.Text()
			outer, inner := parent.Group(name), parent.Group(name+"/inner")
			t.Cleanup(func() { _ = outer.Remove() })
			join, err := inner.Create()
			if err != nil {
				t.Fatal(err)
			}
			join[0].Close()
			sleep := exec.CommandContext(t.Context(), "sleep", "900")
			if err := sleep.Start(); err != nil {
				t.Fatal(err)
			}
			if err := inner.Add(sleep.Process.Pid); err != nil {
				t.Fatal(err)
			}
			if err := At(outer.Location(), name).Remove(); err != nil {
				t.Fatal(err)
			}
			if err := sleep.Wait(); err == nil || err.Error() != "signal: killed" {
				t.Errorf("the process ended with %v", err)
			}
			if hasFile(dir, name) {
				t.Error("the group is still there")
			}
		})
	}
}

// The kernel gives up a write to a memory limit if any signal is pending, also one whose handler has SA_RESTART.
func TestNoSignalMakesALimitFail(t *testing.T) {
	parent := ownParent(t)
	group := parent.Group("agent-runner-test-" + rand.Text())
	t.Cleanup(func() { _ = group.Remove() })
	join, err := group.Create()
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range join {
		f.Close()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	interruptOften(t)
	for range 5000 {
		if err := group.Limit(Limits{MemoryBytes: 64 << 20}); err != nil {
			t.Fatal(err)
		}
	}
}

// interruptOften sends the calling thread the signal by which the Go runtime preempts a goroutine.
func interruptOften(t *testing.T) {
	t.Helper()
	const toThread = 4 // SIGEV_THREAD_ID
	event := [16]int32{2: int32(unix.SIGURG), 3: toThread, 4: int32(unix.Gettid())}
	var timer int32
	if _, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_MONOTONIC, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&timer))); errno != 0 {
		t.Fatal(errno)
	}
	t.Cleanup(func() { _, _, _ = unix.Syscall(unix.SYS_TIMER_DELETE, uintptr(timer), 0, 0) })
	period := unix.NsecToTimespec(200_000)
	if _, _, errno := unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(timer), 0, uintptr(unsafe.Pointer(&unix.ItimerSpec{Interval: period, Value: period})), 0, 0, 0); errno != 0 {
		t.Fatal(errno)
	}
}
