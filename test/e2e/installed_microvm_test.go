//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

func hasFirecracker() bool { return exists("/payload/firecracker") }

// addFirecracker does what the manual says.
func addFirecracker(t testing.TB) {
	asRoot(t, "install /payload/firecracker /payload/jailer /usr/local/bin/; agent-runner image kernel")
}

// TestFirecracker runs the real VMM and jailer, from the package's installation on. No step depends on
// another, so that the harness can run one alone, or resume at any of them in a new machine.
func TestFirecracker(t *testing.T) {
	if !onTestHost() {
		t.Skip("installs packages and adds users, so it runs only in the machine that `make test-host` boots")
	}
	if !hasFirecracker() {
		t.Skip("needs Firecracker: firecracker and jailer were not on the PATH of `make test-host`")
	}
	h := newInstallation(t)
	h.install(t)
	h.addImages(t)
	addFirecracker(t)
	t.Log(asRoot(t, "firecracker --version | head -n 1; agent-runner image list"))
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"as in a jail", func(t *testing.T) { h.onImage(t, rpc.Firecracker) }},
		{"network", func(t *testing.T) { h.network(t, rpc.Firecracker) }},
		{"microVMs take turns in a workspace", func(t *testing.T) {
			b := newBench(t, rpc.NewClient(rpc.DefaultSocket), rpc.WorkspaceSettings{Backend: &rpc.Backend{Kind: rpc.Firecracker}, QuotaMB: new(int64(64))})
			takeTurns(b, 2)
			check(t, b.DeleteWorkspace(t.Context(), b.id))
		}},
		{"a sandbox keeps its files whatever is killed", func(t *testing.T) { h.sandboxOutlives(t, rpc.Firecracker) }},
		{"three forks count on from one value", h.forksOfAGuest},
		{"a paused guest outlives the helper", h.pausedGuest},
		{"faults strike checkpoints, forks and pauses", h.guestsUnderFaults},
		{"a guest runs through a restart of the daemon", func(t *testing.T) { h.processesOutliveTheDaemon(t, rpc.Firecracker) }},
		{"a guest's checkpoint becomes an image", func(t *testing.T) { checkpointBecomesAnImage(t, h.site(rpc.Firecracker)) }},
		{"a microVM refuses the directory itself", func(t *testing.T) {
			got := finish(t, h.member.runner(t, "exec", "--backend", "firecracker", "--live", "-C", h.member.dir(t), "--", "true"))
			contains(t, "the reason", got.stderr, "a microVM shares no directory with the host")
		}},
		{"the VMM is confined", h.vmmIsConfined},
		{"restored guests have their own randomness and the right time", h.restoredGuests},
		{"a snapshot is rebuilt when what it came from changes", h.snapshotsFollow},
		{"root's embedded run", h.embeddedMicroVM},
		{"a guest that does not come up", h.noBoot},
		{"every ending is clear and leaves nothing", h.endings},
		{"VMMs are killed at random moments under load", h.killVMMs},
	} {
		h.step(t, step.name, step.run)
	}
}

func vmms() (pids []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/comm")
	for _, path := range paths {
		if name, _ := os.ReadFile(path); string(name) == "firecracker\n" {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// holdVM returns a job that has printed a line in a microVM, and will run then once it has some input.
func (h *installation) holdVM(t *testing.T, profile, then string, limits rpc.Limits) rpc.JobID {
	r := interactive(on(rpc.Firecracker, profile, "echo begun; read; "+then))
	r.Limits = limits
	id := h.submit(t, r)
	await(t, "the job has begun", func() bool {
		result := h.get(t, id)
		if result.Status.Terminal() {
			t.Fatalf("%s: %+v", result.Status, result.Error)
		}
		return result.Stdout.Text != ""
	})
	return id
}

func (h *installation) letGo(t *testing.T, id rpc.JobID) *rpc.RunJobResult {
	check(t, h.Input(t.Context(), rpc.InputParams{JobID: id, EOF: true}))
	return h.wait(t, id)
}

func (h *installation) vmmIsConfined(t *testing.T) {
	h.onlyTheServicesRun(t)
	const look = `while read -r name _; do echo $name; done </proc/net/dev; while read -r key _; do [[ $key = processor ]] && echo cpu; done </proc/cpuinfo`
	two := rpc.Limits{CPUCount: new(int64(2))}
	first, second := h.holdVM(t, "small", look, two), h.holdVM(t, "small", "", two)
	pids := vmms()
	if len(pids) != 2 {
		t.Fatalf("the VMMs are %v", pids)
	}
	if procField(t, pids[0], "Uid") == procField(t, pids[1], "Uid") {
		t.Error("two VMMs share a uid")
	}
	pid := pids[0]
	contains(t, "the profile's uids", "61900 61901 61902 61903", procField(t, pid, "Uid"))
	equal(t, "capabilities", procField(t, pid, "CapPrm"), "0000000000000000")
	for _, namespace := range []string{"net", "pid", "mnt", "ipc"} {
		links := asRoot(t, fmt.Sprintf("readlink /proc/%s/ns/%[4]s /proc/%[2]s/ns/%[4]s /proc/%[3]s/ns/%[4]s | sort -u | wc -l", pid, pids[1], property(t, helperUnit, "MainPID"), namespace))
		equal(t, "distinct "+namespace+" namespaces of two VMMs and the helper", links, "3")
	}
	equal(t, "its network", asRoot(t, "awk '/:/ { print $1 }' /proc/"+pid+"/net/dev"), "lo:")
	equal(t, "its files", asRoot(t, "cd /proc/"+pid+"/root; echo *"), "api.sock dev firecracker firecracker.pid image0 memory run scratch state vsock.sock")
	equal(t, "what it can write", asRoot(t, "awk '$6 ~ /^rw/ { print $5 }' /proc/"+pid+"/mountinfo | sort"), "/\n/scratch")
	if arguments := readText(t, "/proc/"+pid+"/cmdline"); strings.Contains(arguments, "seccomp") {
		t.Errorf("its arguments are %q", arguments)
	}
	group := "/sys/fs/cgroup" + cgroupOf(t, pid)
	contains(t, "its cgroup", group, "/"+helperUnit+"/agent-runner-")
	equal(t, "memory.max", readText(t, group+"/memory.max"), strconv.Itoa((1200+9+128)<<20))
	equal(t, "cpu.max", readText(t, group+"/cpu.max"), "200000 100000")
	if drives := asRoot(t, "cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep /scratch$ || :"); drives != "" {
		t.Errorf("the host has a guest's drive behind a loop device: %s", drives)
	}
	syscalls := rpc.Mechanism("seccomp")
	if procField(t, pid, "Seccomp_filters") == procField(t, procField(t, pid, "PPid"), "Seccomp_filters") { // it has only those of the helper's unit
		syscalls = "guest_seccomp"
	}
	r := h.letGo(t, first)
	equal(t, "isolation.syscalls", r.Isolation.Syscalls, syscalls)
	equal(t, "the guest's network and CPUs", r.Stdout.Text, "begun\nInter-|\nface\nlo:\ncpu\ncpu\n")
	equal(t, "isolation", r.Isolation.Filesystem+" "+r.Isolation.Network+" "+r.Isolation.Processes, "microvm microvm guest_cgroup_v2")
	h.letGo(t, second)
}

// snapshots lists the microVM snapshots with their inodes and times, so that a rebuilt one differs.
func snapshots(t *testing.T) []string {
	return strings.Split(asRoot(t, "find "+longState+" -path '*/snapshots/*/state' -printf '%p %i %t\\n' | sort"), "\n")
}

func (h *installation) restoredGuests(t *testing.T) {
	h.run(t, on(rpc.Firecracker, "", "sleep 2")) // leaves a snapshot whose clock is behind
	before := snapshots(t)
	seen := map[string]bool{}
	for range 2 {
		began := time.Now()
		r := h.run(t, on(rpc.Firecracker, "", "echo $EPOCHSECONDS $SRANDOM$SRANDOM $(od -An -N16 -tx8 /dev/urandom) $(</proc/sys/kernel/random/boot_id)"))
		t.Logf("the host's time %d, the guest's, then random numbers: %s", began.Unix(), r.Stdout.Text)
		fields := strings.Fields(r.Stdout.Text)
		if len(fields) != 5 {
			t.Fatalf("stdout %q, error %+v", r.Stdout.Text, r.Error)
		}
		if seconds, _ := strconv.ParseInt(fields[0], 10, 64); seconds < began.Unix() || seconds > time.Now().Unix() {
			t.Error("the guest's time is not between the job's start and its end")
		}
		for _, random := range fields[1:] {
			if seen[random] {
				t.Errorf("%s came twice", random)
			}
			seen[random] = true
		}
	}
	equal(t, "both came from a snapshot that was there", before[0] != "" && slices.Equal(snapshots(t), before), true)

	// Those two may also have drawn on the CPU. A kernel that does not trust that has a full pool only from our seed.
	equal(t, "bits of entropy", h.run(t, on(rpc.Firecracker, "unseeded", "cat /proc/sys/kernel/random/entropy_avail")).Stdout.Text, "256\n")
}

func (h *installation) snapshotsFollow(t *testing.T) {
	h.run(t, on(rpc.Firecracker, "small", "true"))
	latest := "cd $(ls -td " + longState + "/snapshots/* | head -n 1); "
	for _, change := range []struct{ what, script string }{
		{"nothing", "systemctl restart agent-runner"},
		{"the image", "agent-runner image import --name small " + smallRoot(t, "touch newer")},
		{"the kernel", "agent-runner image remove --kernel default; agent-runner image kernel"},
		{"Firecracker", "(cat /payload/firecracker; echo) | install /dev/stdin /usr/local/bin/firecracker"},
		{"the guest agent", "cd /usr/libexec/agent-runner; cp -p agent-runner-guest next; echo >>next; mv next agent-runner-guest; systemctl restart agent-runner"},
		{"init", "cd /usr/libexec/agent-runner; cp -p agent-runner-init next; echo >>next; mv next agent-runner-init; systemctl restart agent-runner"},
		{"the snapshot's state", latest + "truncate -s 100 state"},
		{"the snapshot's memory", latest + "fallocate --punch-hole --length $(stat -c %s memory) memory"},
	} {
		asRoot(t, "systemctl reset-failed 'agent-runner*'; "+change.script)
		before := snapshots(t)
		equal(t, "the job after a change to "+change.what, h.run(t, on(rpc.Firecracker, "small", "echo ok")).Stdout.Text, "ok\n")
		equal(t, "rebuilt after a change to "+change.what, !slices.Equal(snapshots(t), before), change.what != "nothing")
	}
}

func (h *installation) embeddedMicroVM(t *testing.T) {
	r := user{}.run(t, on(rpc.Firecracker, "small", "echo ok"), "--store-dir", user{}.dir(t))
	equal(t, "the result", fmt.Sprint(r.Stdout.Text, r.Isolation.Filesystem, r.Error), "ok\nmicrovm<nil>")
}

func (h *installation) noBoot(t *testing.T) {
	before := snapshots(t)
	unbootable, silent := h.submit(t, on(rpc.Firecracker, "unbootable", "true")), h.submit(t, on(rpc.Firecracker, "silent", "true"))
	fails(t, h.wait(t, unbootable), rpc.StatusBackendUnavailable, "the guest stopped: Kernel panic", "Unable to mount root")
	r := h.wait(t, silent)
	fails(t, r, rpc.StatusBackendUnavailable, "the guest stayed silent for 20 s")
	if console := r.Error.Details["console"]; !strings.HasPrefix(console, "[") || len(console) > 600 {
		t.Errorf("the console's tail is %q", console)
	}
	h.onlyTheServicesRun(t)
	equal(t, "snapshots", slices.Equal(snapshots(t), before), true)
}

func (h *installation) endings(t *testing.T) {
	for _, ending := range []struct {
		name, profile, then string
		limits              rpc.Limits
		end                 func(*testing.T, rpc.JobID)
		status              rpc.Status
		message             string
	}{
		{name: "a timeout", limits: rpc.Limits{TimeoutMS: new(int64(10_000))}, end: func(*testing.T, rpc.JobID) {}, status: rpc.StatusTimedOut, message: "10000 ms"},
		{name: "a cancel", status: rpc.StatusCancelled, end: func(t *testing.T, id rpc.JobID) {
			_, err := h.Cancel(t.Context(), id)
			check(t, err)
		}},
		{name: "a timeout in a frozen guest", limits: rpc.Limits{TimeoutMS: new(int64(10_000))}, status: rpc.StatusTimedOut,
			end: func(t *testing.T, _ rpc.JobID) { asRoot(t, "kill -STOP "+vmms()[0]) }},
		{name: "a panic", profile: "panicky", then: "exec dd if=/dev/zero of=/dev/null bs=100M count=1", limits: rpc.Limits{MemoryMB: new(int64(16))},
			end: func(t *testing.T, id rpc.JobID) { h.letGo(t, id) }, status: rpc.StatusInterrupted, message: "the guest stopped: Kernel panic - not syncing: Out of memory"},
		{name: "a killed VMM", status: rpc.StatusInterrupted, message: "the VMM was killed by SIGKILL",
			end: func(t *testing.T, _ rpc.JobID) { asRoot(t, "kill -KILL "+vmms()[0]) }},
		{name: "a killed helper", status: rpc.StatusInterrupted, message: "lost the helper", end: func(t *testing.T, _ rpc.JobID) { killAndAwait(t, helperUnit) }},
		{name: "a killed daemon", status: rpc.StatusInterrupted, message: "the runner stopped", end: func(t *testing.T, _ rpc.JobID) { killAndAwait(t, daemonUnit) }},
	} {
		t.Run(ending.name, func(t *testing.T) {
			id := h.holdVM(t, ending.profile, ending.then, ending.limits)
			ending.end(t, id)
			r := h.wait(t, id)
			fails(t, r, ending.status, ending.message)
			equal(t, "stdout", r.Stdout.Text, "begun\n")
			t.Log(r.Error.Message)
			h.onlyTheServicesRun(t)
		})
	}
}

// killVMMs has few rounds, as each takes seconds here.
func (h *installation) killVMMs(t *testing.T) {
	l := startLoad(t, h.Client, 2, func(_ *rand.Rand, _ rpc.JobID) *rpc.RunJobRequest {
		return on(rpc.Firecracker, "small", "while ((SECONDS < 3)); do :; done; echo done")
	})
	random := seeded(0)
	for round := range 10 {
		time.Sleep(time.Duration(random.IntN(15_000)) * time.Millisecond)
		var live []string
		await(t, "there is a VMM", func() bool { live = vmms(); return len(live) > 0 })
		asRoot(t, "kill -KILL "+live[random.IntN(len(live))]+" || :")
		t.Log("round", round)
	}
	results, records := l.finish(t, &h.service), h.service
	records.store = installedStore
	for id, first := range results {
		records.recordIsWhole(t, id, first)
	}
	noneTwice(t, "the journal", regexp.MustCompile(`"c\d+-\d+"`).FindAllString(
		asRoot(t, "journalctl --sync; journalctl --output=json --output-fields=JOB_ID --unit "+daemonUnit+" --grep 'job started'"), -1))
	h.onlyTheServicesRun(t)
}

// BenchmarkMicroVM runs `true` in a booted guest and in a restored one, in turns,
// and reports the medians of job.run from call to result.
func BenchmarkMicroVM(b *testing.B) {
	if !onTestHost() || !hasFirecracker() {
		b.Skip("runs in the machine that `make bench-microvm` boots")
	}
	asRoot(b, "dpkg --install /payload/first.deb")
	mountAssets(b)
	addFirecracker(b)
	client := rpc.NewClient(rpc.DefaultSocket)
	seconds := func(profile string) float64 {
		await(b, "the last VMM is gone", func() bool { return len(vmms()) == 0 })
		began := time.Now()
		r, err := client.Run(b.Context(), &rpc.RunJobRequest{Command: rpc.Command{Argv: []string{"true"}}, Backend: rpc.Backend{Kind: rpc.Firecracker, Profile: profile}})
		check(b, err)
		if r.ExitCode == nil || *r.ExitCode != 0 {
			b.Fatalf("%s: %#v", r.Status, r.Error)
		}
		return time.Since(began).Seconds()
	}
	first := seconds("default") // which makes the snapshot
	var cold, warm []float64
	for b.Loop() {
		cold, warm = append(cold, seconds("cold")), append(warm, seconds("default"))
		b.Logf("cold %.2f s, warm %.2f s", cold[len(cold)-1], warm[len(warm)-1]) // the harness takes silence for a hang
	}
	median := func(all []float64) float64 { return slices.Sorted(slices.Values(all))[len(all)/2] }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(first, "first-s")
	b.ReportMetric(median(cold), "cold-s")
	b.ReportMetric(median(warm), "warm-s")
	b.ReportMetric(median(warm)/median(cold), "warm/cold")
}
