//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// TestInstalled follows the package from its installation to its purge. Each step
// starts from the machine as the one before left it, and can also run alone.
func TestInstalled(t *testing.T) {
	if !onTestHost() {
		t.Skip("installs packages and adds users, so it runs only in the machine that `make test-host` boots")
	}
	h := newInstallation(t)
	h.install(t)
	h.firstCall(t)
	h.step(t, "the daemon has no privileges", h.unprivileged)
	h.step(t, "the units are hardened", h.hardened)
	h.step(t, "the group opens neither the helper nor the store", h.groupIsNarrow)
	h.step(t, "a user outside the group is told how to get in", h.outsiderIsTold)
	h.step(t, "jobs", func(t *testing.T) { runCases(t, h.member, "--socket", rpc.DefaultSocket) })
	h.step(t, "live sandboxes", h.site(rpc.LocalProcess).runCases)
	h.step(t, "a developer's tools, and their directory itself", h.ownProject)
	h.step(t, "every limit is enforced", h.limits)
	h.step(t, "the journal has the job's id", h.journal)
	h.step(t, "the watchdog is fed", h.watchdog)
	h.step(t, "one job's message queues leave another its own", h.queues)
	h.step(t, "a large workspace", func(t *testing.T) { h.largeWorkspace(t, rpc.LocalProcess) })
	t.Run("network", func(t *testing.T) { h.network(t, rpc.LocalProcess) })
	t.Run("container", func(t *testing.T) {
		h.addImages(t)
		h.onImage(t, rpc.Container)
		h.network(t, rpc.Container)
		h.removeImages(t)
	})
	h.step(t, "a reload applies a policy, unless it is wrong", h.reload)
	h.step(t, "a start with a wrong file fails, and can be mended", h.wrongStart)
	h.step(t, "a restart under load loses nothing", h.restart)
	h.step(t, "killed services come back clean", h.crash)
	h.step(t, "a sandbox keeps its files whatever is killed", func(t *testing.T) { h.sandboxOutlives(t, rpc.LocalProcess) })
	h.step(t, "an upgrade under load keeps the configuration and the store", h.upgrade)
	h.step(t, "an upgrade leaves a sandbox's server running", h.upgradeUnderAServer)
	h.step(t, "a sandbox runs through a restart of the daemon", func(t *testing.T) { h.processesOutliveTheDaemon(t, rpc.LocalProcess) })
	h.step(t, "a backup brings back records and workspaces", h.backUp)
	h.step(t, "an embedded run gets a scope", h.embedded)
	h.step(t, "a purge leaves only the store", h.purge)
}

func (h *installation) install(t *testing.T) {
	asRoot(t, "dpkg --install /payload/first.deb")
	h.member, h.stranger = addUser(t, "member", "--groups agent-runner"), addUser(t, "stranger", "")
	for _, socket := range []string{daemonSocketUnit, helperSocketUnit} {
		equal(t, socket, property(t, socket, "ActiveState")+" "+property(t, socket, "UnitFileState"), "active enabled")
	}
	h.nothingIsLeft(t, `\.(socket|path)$`)
}

func (h *installation) firstCall(t *testing.T) {
	states := func() string {
		return property(t, daemonUnit, "ActiveState") + " " + property(t, helperUnit, "ActiveState")
	}
	equal(t, "before", states(), "inactive inactive")
	cmd := h.member.runner(t, "exec", "--job-id", "first", "--", "cat", "notes")
	cmd.Dir = "/home/member/project"
	h.member.sh(t, "/home/member", "chmod 700 .; mkdir project; echo private >project/notes")
	equal(t, "output", succeed(t, cmd), "private\n")
	equal(t, "after", states(), "active active")
	h.fed = watchdogTimes(t)
}

func (h *installation) unprivileged(t *testing.T) {
	pid := property(t, daemonUnit, "MainPID")
	uid := procField(t, pid, "Uid")
	if uid == "0" || uid != asRoot(t, "id -u agent-runner") {
		t.Errorf("the daemon's uid is %s", uid)
	}
	for _, set := range []string{"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"} {
		equal(t, set, procField(t, pid, set), "0000000000000000")
	}
	equal(t, "NoNewPrivs", procField(t, pid, "NoNewPrivs"), "1")
}

func (h *installation) hardened(t *testing.T) {
	exposure := func(unit string) float64 {
		_, rest, _ := strings.Cut(asRoot(t, "systemd-analyze security "+unit), "Overall exposure level for "+unit+": ")
		var figure float64
		_, err := fmt.Sscan(rest, &figure)
		check(t, err)
		t.Logf("%s has an exposure of %.1f", unit, figure)
		return figure
	}
	exposure(helperUnit)
	if exposure(daemonUnit) > 2.0 {
		t.Error("the daemon's is above 2.0")
	}
	equal(t, "systemd's complaints", asRoot(t, "systemd-analyze verify --man=no --recursive-errors=no "+daemonUnit+" "+helperUnit+" 2>&1"), "")
}

func (h *installation) groupIsNarrow(t *testing.T) {
	equal(t, "the daemon's socket, the helper's socket, the store and the helper's state", h.member.sh(t, "/", python(`
print(errno(lambda: socket.socket(socket.AF_UNIX).connect("`+rpc.DefaultSocket+`")),
    errno(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect("/run/agent-runner-helper/helper.sock")),
    errno(lambda: os.chdir("`+installedStore+`")), errno(lambda: os.chdir("`+helperState+`")))`)), "ok EACCES EACCES EACCES\n")
}

func (h *installation) outsiderIsTold(t *testing.T) {
	o := finish(t, h.stranger.runner(t, "exec", "--no-workspace", "--", "true"))
	equal(t, "exit status", o.status, 125)
	contains(t, "stderr", o.stderr, "usermod -aG agent-runner")
	contains(t, "stderr", o.stderr, "log in again")
}

func (h *installation) queues(t *testing.T) {
	fill := python(`
made = 0
while libc.mq_open(b"/q%d" % made, os.O_CREAT | os.O_RDWR, 0o600, None) >= 0: made += 1
print(made, flush=True)`)
	client := rpc.NewClient(rpc.DefaultSocket)
	holder, err := client.Submit(t.Context(), script(fill+"\nsleep 600"))
	check(t, err)
	var held string
	await(t, "the first job has all that it may", func() bool {
		r, err := client.Get(t.Context(), holder.JobID)
		check(t, err)
		held = r.Stdout.Text
		return held != ""
	})
	equal(t, "the queues of each", held+h.run(t, script(fill)).Stdout.Text, "9\n9\n")
	_, err = client.Cancel(t.Context(), holder.JobID)
	check(t, err)
}

// largeWorkspace has a layer in a jail, and a copy in a microVM. It ends with a flood of output.
func (h *installation) largeWorkspace(t *testing.T, kind rpc.BackendKind) {
	r := in(largeProject(t, h.member), isLayered+`python3 -c 'import os; os.rename("src/deep", "moved")'; stat -c '%U %a' run moved bulk/1; head -c 3M /dev/zero`)
	r.Backend.Kind, r.Limits.MaxStdoutBytes = kind, new(int64(200))
	got := h.run(t, r)
	equal(t, "whether it had a layer", got.Stderr.Text == "layered\n", kind != rpc.Firecracker)
	contains(t, "owners and modes", got.Stdout.Text, "job 755\njob 755\njob 644\n")
	equal(t, "the output's size", got.Stdout.TotalBytes, 24+3<<20)
	equal(t, "changes", fmt.Sprint(got.Changes), "[{moved/er/note added} {src/deep/er/note deleted}]")
	asRoot(t, "systemctl reset-failed 'agent-runner*'; systemctl restart "+daemonUnit) // which must take the layer along
}

func (h *installation) limits(t *testing.T) {
	run := func(text string, limits rpc.Limits) *rpc.RunJobResult {
		r := script(text)
		r.Limits = limits
		return h.member.run(t, r, "--socket", rpc.DefaultSocket)
	}
	memory := run("exec dd if=/dev/zero of=/dev/null bs=200M count=1", rpc.Limits{MemoryMB: new(int64(32))})
	equal(t, "isolation", memory.Isolation, rpc.Isolation{
		Filesystem: "mount_namespace", Network: "network_namespace", Syscalls: "seccomp",
		Memory: "cgroup_v2", CPU: "cgroup_v2", Processes: "cgroup_v2", Disk: "loop_ext4",
	})
	equal(t, "memory: limits_hit", fmt.Sprint(memory.LimitsHit), "[memory]")
	exits("SIGKILL")(t, memory, "")
	if peak := memory.Usage.MaxMemoryBytes; peak < 24<<20 || peak > 40<<20 {
		t.Errorf("memory: the peak was %d bytes", peak)
	}

	processes := run(python(`
try:
    for forks in range(100):
        if os.fork() == 0: libc.pause()
except BlockingIOError: print("refused", 0 < forks < 20)`), rpc.Limits{MaxProcesses: new(int64(20))})
	equal(t, "processes", fmt.Sprint(processes.LimitsHit, processes.Stdout.Text), "[processes]refused True\n")

	disk := run("head -c 8M /dev/zero >/tmp/fits && echo fits; head -c 100M /dev/zero >big", rpc.Limits{DiskMB: new(int64(32))})
	equal(t, "disk", fmt.Sprint(disk.LimitsHit, disk.Stdout.Text), "[disk]fits\n")
	contains(t, "disk: stderr", disk.Stderr.Text, "No space left on device")

	// The kernel's count of throttled periods shows the share to hold, where a stopwatch would only suggest it.
	greedy := script("yes >/dev/null & yes >/dev/null & exec sleep 9100")
	greedy.Limits.CPUCount = new(int64(1))
	id := h.submit(t, greedy)
	group := "/sys/fs/cgroup" + cgroupOf(t, sleeper(t, "9100"))
	contains(t, "the job's cgroup", group, "/"+helperUnit+"/")
	equal(t, "cpu.max", readText(t, group+"/cpu.max"), "100000 100000")
	throttled := regexp.MustCompile(`nr_throttled [1-9]`)
	await(t, "the job is throttled", func() bool { return throttled.MatchString(readText(t, group+"/cpu.stat")) })
	_, err := h.Cancel(t.Context(), id)
	check(t, err)
}

func (h *installation) journal(t *testing.T) {
	asRoot(t, "journalctl --sync")
	entries := asRoot(t, "journalctl --quiet --output=cat _SYSTEMD_UNIT="+daemonUnit+" JOB_ID=first")
	contains(t, "the entries with JOB_ID=first", entries, "job started")
	contains(t, "the entries with JOB_ID=first", entries, "job ended")
}

func watchdogTimes(t *testing.T) map[string]string {
	t.Helper()
	return map[string]string{
		daemonUnit: property(t, daemonUnit, "WatchdogTimestampMonotonic"),
		helperUnit: property(t, helperUnit, "WatchdogTimestampMonotonic"),
	}
}

func (h *installation) watchdog(t *testing.T) {
	for unit, first := range h.fed {
		await(t, unit+" feeds it", func() bool { return property(t, unit, "WatchdogTimestampMonotonic") != first })
		equal(t, "restarts of "+unit, property(t, unit, "NRestarts"), "0") // a start sets the time too
	}
}

func (h *installation) reload(t *testing.T) {
	status := func() int { return finish(t, h.member.runner(t, "exec", "--no-workspace", "--", "true")).status }
	pid := property(t, daemonUnit, "MainPID")
	configure(t, "[autonomy]\nallowed_commands = [\"echo\"]\n")
	asRoot(t, "systemctl reload agent-runner")
	equal(t, "exit status under the new policy", status(), 126)

	configure(t, "[autonomy]\nno_such_key = [\"*\"]\n")
	if finish(t, user{}.command(t, "systemctl", "reload", "agent-runner")).status == 0 {
		t.Error("the reload of a wrong file succeeded")
	}
	equal(t, "exit status after a wrong file", status(), 126)
	contains(t, "the journal", asRoot(t, "journalctl --sync; journalctl --output=cat --lines=20 --unit "+daemonUnit), "no_such_key")

	configure(t, "")
	asRoot(t, "systemctl reload agent-runner")
	equal(t, "exit status after a mended file", status(), 0)
	equal(t, "the daemon's pid", property(t, daemonUnit, "MainPID"), pid)
}

func (h *installation) wrongStart(t *testing.T) {
	configure(t, "no_such_key = 1\n")
	if finish(t, user{}.command(t, "systemctl", "restart", "agent-runner")).status == 0 {
		t.Error("the start succeeded")
	}
	configure(t, "")
	asRoot(t, "systemctl reset-failed 'agent-runner*'; systemctl restart agent-runner")
	equal(t, "the next job", succeed(t, h.member.runner(t, "exec", "--no-workspace", "--", "echo", "ok")), "ok\n")
}

// briefPool lets a test wait for the helper's warm sandboxes to go.
const briefPool = "pool.keep_seconds = 2\n"

// busyConfig makes jobs queue under load, and a drain as long as the test needs.
const busyConfig = "[queue]\nmax_concurrent = 2\ndrain_seconds = 600\n"

// configureForLoad gives the services busyConfig, briefPool and a toolchain, unless an earlier step has.
func configureForLoad(t *testing.T) {
	if readText(t, installedConfig) == strings.TrimSpace(busyConfig) {
		return
	}
	configure(t, busyConfig)
	asRoot(t, "install -D /bin/echo /opt/kit/bin/kit")
	configureHelper(t, briefPool+"[jail]\ntoolchains = [\"/opt/kit\"]\n")
}

func (h *installation) restart(t *testing.T) {
	configureForLoad(t)
	equal(t, "a toolchain's program", succeed(t, h.member.runner(t, "exec", "--no-workspace", "--", "kit", "ok")), "ok\n")
	h.underLoad(t, h.hold(t), "systemctl restart agent-runner")
}

func (h *installation) crash(t *testing.T) {
	configureForLoad(t)
	for _, unit := range []string{daemonUnit, helperUnit} {
		running := h.hold(t)
		killAndAwait(t, unit)
		equal(t, "the job that ran when "+unit+" died", h.wait(t, running.id).Status, rpc.StatusInterrupted)
		next := h.wait(t, h.submit(t, script("echo ok")))
		equal(t, "the next job", next.Stdout.Text+string(next.Isolation.Memory), "ok\ncgroup_v2")
		h.onlyTheServicesRun(t)
	}
}

func (h *installation) upgrade(t *testing.T) {
	configureForLoad(t)
	edited, running := readText(t, installedConfig), h.hold(t)
	// These are the halves of --install. The second restarts, and the first would be slow under load.
	asRoot(t, "dpkg --unpack /payload/next.deb")
	h.underLoad(t, running, "dpkg --configure agent-runner")
	contains(t, "the version", asRoot(t, "dpkg-query --show agent-runner"), "+next")
	for _, unit := range []string{daemonUnit, helperUnit} {
		if program, err := os.Readlink("/proc/" + property(t, unit, "MainPID") + "/exe"); err != nil || !exists(program) {
			t.Errorf("%s runs %q (%v)", unit, program, err)
		}
	}
	equal(t, "the configuration", readText(t, installedConfig), edited)
	equal(t, "the first job's output", succeed(t, h.member.runner(t, "logs", "first")), "private\n")
	h.onlyTheServicesRun(t)
}

func (h *installation) embedded(t *testing.T) {
	uid := strconv.Itoa(int(h.stranger.uid))
	asRoot(t, "systemctl start user@"+uid)
	defer asRoot(t, "systemctl stop user@"+uid+" user-runtime-dir@"+uid+" user-"+uid+".slice")

	// runuser opens a login session, whose cgroup is root's.
	store := h.stranger.dir(t)
	exec := func(args string) string {
		return "runuser --login stranger --command 'agent-runner exec --store-dir " + store + " --no-workspace " + args + "'"
	}
	held := user{}.command(t, "/bin/sh", "-c", exec("--job-id held -- sleep 9102"))
	check(t, held.Start())
	pid := sleeper(t, "9102")
	group := cgroupOf(t, pid)
	if !regexp.MustCompile(`/user@` + uid + `\.service/.*agent-runner-\w+\.scope/`).MatchString(group) {
		t.Errorf("the job's cgroup is %s", group)
	}
	asRoot(t, "kill "+pid)
	equal(t, "exit status", statusOf(held), 143)
	await(t, "the scope is gone", func() bool { return !exists("/sys/fs/cgroup" + filepath.Dir(group)) })

	request := script("exec dd if=/dev/zero of=/dev/null bs=200M count=1")
	request.Limits.MemoryMB = new(int64(32))
	for name, caller := range map[string]user{"a plain user": h.stranger, "root": {}} {
		result := caller.run(t, request, "--store-dir", caller.dir(t))
		i := result.Isolation
		equal(t, name+": limits_hit and the error", fmt.Sprint(result.LimitsHit, result.Error), "[memory] <nil>")
		equal(t, name+": memory, CPU and processes", i.Memory+" "+i.CPU+" "+i.Processes, "cgroup_v2 cgroup_v2 cgroup_v2")
	}
}

func (h *installation) purge(t *testing.T) {
	configure(t, "[queue]\ndrain_seconds = 1\n")
	asRoot(t, "systemctl reload agent-runner")
	h.hold(t)
	asRoot(t, "dpkg --purge agent-runner")

	h.nothingIsLeft(t)
	equal(t, "units", asRoot(t, "systemctl list-units --all --plain --no-legend 'agent-runner*'"), "")
	left := strings.Fields(asRoot(t, "find /etc /run /usr/bin /usr/libexec /usr/lib/systemd /var/lib -maxdepth 4 -name '*agent-runner*' -prune"))
	equal(t, "files", strings.Join(slices.DeleteFunc(left, func(path string) bool { return path == installedStore || path == helperState }), " "), "")
	equal(t, "the helper's, which has the store's build caches", asRoot(t, "ls -A "+helperState), "volumes")
	equal(t, "the first job's output", readText(t, fmt.Sprintf("%s/callers/%d/runs/first/stdout.txt", installedStore, h.member.uid)), "private")
}
