package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// python returns a script that runs a Python program, in which errno(f) is the
// name of the error that f raises, and libc is the C library.
func python(program string) string {
	return `python3 - <<'END'
import ctypes, errno as codes, os, resource, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
def errno(f):
    try:
        return codes.errorcode[ctypes.get_errno()] if f() == -1 else "ok"
    except OSError as e:
        return codes.errorcode[e.errno]
` + program + "\nEND"
}

var python3 = []string{"python3"}

var isolationCases = []jobCase{
	{name: "the host's files are not there", setup: "ln -s $OUTSIDE/canary link",
		script: "cat $OUTSIDE/canary link /proc/1/root$OUTSIDE/canary /etc/shadow; touch $OUTSIDE/new; ls -A /home /run /var",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			t.Helper()
			want := "/home:\njob\n\n/run:\n"
			if r.Image == "" { // which has what it likes in the last two
				equal(t, "stdout", r.Stdout.Text, want+"\n/var:\ntmp\n")
			} else if !strings.HasPrefix(r.Stdout.Text, want) {
				t.Errorf("stdout is %q", r.Stdout.Text)
			}
		}},
	{name: "only the scratch directories are writable",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			t.Helper()
			ownRoot := map[bool]string{true: "/\n"}[r.Image != ""]
			equal(t, "stdout", r.Stdout.Text, ownRoot+"/dev/pts\n/dev/shm\n/home/job\n/proc\n/tmp\n/workspace\n")
		},
		script: `awk '$6 ~ /^rw/ { print $5 }' /proc/self/mountinfo | while read -r at; do [ $at != /workspace -a $at -ef /workspace ] || echo $at; done | sort; awk '$6 !~ /nosuid/' /proc/self/mountinfo`},
	{name: "read_only holds for the workspace alone", setup: "touch f", script: "rm f || touch g || touch /tmp/t ~/h && ls", stdout: "f\n",
		edit: func(r *rpc.RunJobRequest) { r.Policy.WritePolicy = rpc.WriteReadOnly }},
	{name: "the only network is a loopback of its own", stdout: "refused\nlo:\n",
		script: ": 2>/dev/null </dev/tcp/127.0.0.1/$PORT || echo refused; awk '/:/ && ($2 > 0 || $1 == \"lo:\") { print $1 }' /proc/net/dev"},
	{name: "the host's processes are not there", script: `all=(/proc/[0-9]*); echo ${#all[@]} $PPID`, stdout: "2 1\n"},
	{name: "no capabilities, and none to be had", script: "grep -E '^(Cap|NoNewPrivs|Seccomp:|SigBlk|SigIgn)' /proc/self/status | tr -s '0\\t\\n' '0 '",
		stdout: "SigBlk: 0 SigIgn: 0 CapInh: 0 CapPrm: 0 CapEff: 0 CapBnd: 0 CapAmb: 0 NoNewPrivs: 1 Seccomp: 2 "},
	{name: "no descriptor of ours is inherited", script: "ls /proc/$$/fd; :", stdout: "0\n1\n2\n"},
	{name: "the filter refuses namespaces, mounts and rare sockets", needs: python3, stdout: "EPERM EPERM EAFNOSUPPORT EAFNOSUPPORT ENOSYS ENOSYS\n",
		script: python(`print(errno(lambda: libc.unshare(0x10000000)), errno(lambda: libc.mount(b"x", b"/tmp", b"tmpfs", 0, None)),
    errno(lambda: socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)), errno(lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)),
    errno(lambda: libc.syscall(425, 1, None)), errno(lambda: libc.syscall(435, None, 0)))`)},
	{name: "no signal ends the guest agent", needs: python3, stdout: "alive\n", script: python(`
for sig in range(1, 65):
    os.kill(1, sig)
    libc.sigqueue(1, sig, None)
print("alive")`)},
	{name: "the guest agent cannot be traced, read or starved", needs: python3, stdout: "EPERM EACCES EACCES EPERM EPERM EPERM EACCES\n", script: python(`
print(errno(lambda: libc.ptrace(16, 1, 0, 0)), errno(lambda: open("/proc/1/mem", "rb")), errno(lambda: os.listdir("/proc/1/fd")),
    errno(lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))), errno(lambda: os.setpriority(os.PRIO_PROCESS, 1, 19)),
    errno(lambda: os.sched_setaffinity(1, {0})), errno(lambda: open("/proc/1/oom_score_adj", "w")))`)},
	{name: "a process that stops to be traced has not exited", needs: python3, status: rpc.StatusTimedOut, code: rpc.CodeTimedOut,
		script: "exec " + python(`libc.ptrace(0, 0, 0, 0); os.kill(os.getpid(), 28)`), edit: func(r *rpc.RunJobRequest) { r.Limits.TimeoutMS = new(int64(1000)) }},
	{name: "a stream that is held open in a lost message does not hold the job", needs: python3, stdout: "sent\n",
		script: python(`a, b = socket.socketpair(); socket.send_fds(a, [b"x"], [a.fileno(), b.fileno(), 1, 2]); print("sent")`)},
	{name: "a tree too deep to scan is flagged, and removed", needs: python3, script: python(`
for _ in range(5000): os.mkdir("d"); os.chdir("d")`),
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			t.Helper()
			equal(t, "changes_truncated", r.ChangesTruncated, true)
		}},
}

var limitCases = []jobCase{
	{name: "memory runs out", needs: python3, cgroup: true, script: "exec " + python(`print(len(b"x" * 400_000_000))`), hit: []rpc.LimitName{rpc.LimitMemory},
		edit: func(r *rpc.RunJobRequest) { r.Limits.MemoryMB = new(int64(64)) }, check: exits("SIGKILL")},
	{name: "the job sees its own cgroup", cgroup: true, stdout: "67108864\n1\n",
		script: "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes; nproc",
		edit:   func(r *rpc.RunJobRequest) { r.Limits.MemoryMB, r.Limits.CPUCount = new(int64(64)), new(int64(1)) }},
	{name: "a fork bomb is held, and the agent still ends it", cgroup: true, script: "bomb() { while :; do bomb & done; }; bomb 2>/dev/null",
		edit: func(r *rpc.RunJobRequest) {
			r.Limits.MaxProcesses, r.Limits.TimeoutMS = new(int64(30)), new(int64(2000))
		},
		status: rpc.StatusTimedOut, code: rpc.CodeTimedOut, hit: []rpc.LimitName{rpc.LimitProcesses}},
	{name: "rlimits are soft and hard, and the job's alone", script: "for o in n v t; do echo $(ulimit -S$o) $(ulimit -H$o); done; grep -c 'open files  *50 ' /proc/1/limits",
		stdout: "50 50\n307200 307200\n61 61\n0\n", edit: func(r *rpc.RunJobRequest) {
			r.Limits.MaxOpenFiles, r.Limits.AddressSpaceMB, r.Limits.CPUTimeMS = new(int64(50)), new(int64(300)), new(int64(60_001))
		}},
	{name: "the address space is unlimited unless asked", script: "ulimit -v", stdout: "unlimited\n"},
	{name: "a process runs out of CPU time", script: "while :; do :; done", hit: []rpc.LimitName{rpc.LimitCPUTime},
		edit: func(r *rpc.RunJobRequest) { r.Limits.CPUTimeMS = new(int64(1000)) }, check: exits("SIGKILL")},
	{name: "CPU time adds up over short processes", cgroup: true, script: "while :; do /bin/true; done", hit: []rpc.LimitName{rpc.LimitCPUTime},
		edit: func(r *rpc.RunJobRequest) { r.Limits.CPUTimeMS = new(int64(300)) }, check: exits("SIGKILL")},
}

var toolchainCases = []jobCase{
	{name: "Python has semaphores, threads, terminals and a localhost", needs: python3, stdout: "[1, 2] ok\n", script: python(`
import asyncio, multiprocessing, pty
asyncio.run(asyncio.to_thread(int))
pty.openpty()
server = socket.create_server(("localhost", 0))
socket.create_connection((socket.gethostname(), server.getsockname()[1]))
print(multiprocessing.get_context("fork").Pool(2).map(abs, [-1, -2]), "ok")`)},
	{name: "Node starts under a memory limit", needs: []string{"node"}, stdout: "65536\n",
		script: `node -p 'new WebAssembly.Memory({initial: 1}).buffer.byteLength'`, edit: func(r *rpc.RunJobRequest) { r.Limits.MemoryMB = new(int64(256)) }},
	{name: "a C program is built and run", needs: []string{"cc"}, script: `cc -x c -o m - <<<'int main(void) { return 5; }' && ./m`, check: exits("5")},
	{name: "the user has a name, a home and named streams", script: "id -un; id -gn >/dev/stdout; touch ~/.rc /var/tmp/t; cat <(ls -A)", stdout: "job\njob\n"},
	{name: "git takes the workspace for its own", needs: []string{"git"}, stdout: " M f\n", script: "echo 2 >f; git status --short",
		setup: "git init -q; echo 1 >f; git add f; git -c user.name=test -c user.email=test@example.org commit -qm first",
		edit:  func(r *rpc.RunJobRequest) { r.Workspace.DefaultExcludes = rpc.ExcludeSecrets }},
	{name: "a directory of the snapshot can be renamed", needs: python3, setup: "mkdir a; touch a/f", script: python(`os.rename("a", "b"); print(*os.listdir("b"))`), stdout: "f\n"},
}

func TestWithoutACgroupTheResultSaysSo(t *testing.T) {
	needRoot(t)
	needPrograms(t, "python3")
	store := []string{"--store-dir", alice.dir(t)}
	request := script(python(`
if (child := os.fork()) == 0:
    held = b"x" * 400_000_000
    libc.pause()
print("killed by", os.waitpid(child, 0)[1], flush=True)
try:
    for forks in range(100):
        if os.fork() == 0: libc.pause()
except BlockingIOError: print("forks refused", 10 < forks < 25)`))
	request.Limits.MemoryMB, request.Limits.MaxProcesses = new(int64(100)), new(int64(20))
	result := alice.run(t, request, store...)
	equal(t, "isolation", result.Isolation, rpc.Isolation{
		Filesystem: "mount_namespace", Network: "network_namespace", Syscalls: "seccomp",
		Memory: "watched", Processes: "rlimit_nproc", CPU: "none", Disk: "none",
	})
	equal(t, "stdout", result.Stdout.Text, "killed by 9\nforks refused True\n")

	request.Policy.Require = []rpc.IsolationKey{rpc.IsolateNetwork, rpc.IsolateMemory}
	result = alice.run(t, request, store...)
	equal(t, "status when it is required", result.Status, rpc.StatusBackendUnavailable)
	contains(t, "message", result.Error.Message, `"memory"`)
}

func TestALimitThatTheKernelRefusesStopsTheJob(t *testing.T) {
	dir := user{}.dir(t)
	out := user{}.sh(t, dir, "ulimit -n 500; "+binDir+"/agent-runner exec --store-dir store --no-workspace --max-open-files 501 echo ran 2>&1 || echo $?")
	contains(t, "output", out, "RLIMIT_NOFILE for limits.max_open_files: operation not permitted")
	contains(t, "output", out, "\n125\n")
}

func TestReducedIsolation(t *testing.T) {
	needLandlock(t)
	needPrograms(t, "python3", "git")
	for name, caller := range map[string]user{"as this user": {}, "as a plain user": alice} {
		t.Run(name, func(t *testing.T) {
			if caller.uid != 0 {
				needRoot(t)
			}
			outside := caller.dir(t)
			caller.sh(t, outside, "chmod 777 .; echo secret >canary")
			request := script("git init -q $TMPDIR/repo || exit; setsid sleep 9001 & echo $(cat in) $(grep -E '^(CapEff|NoNewPrivs)' /proc/self/status) >out; cat out; " + python(`
print(os.getuid() != 0, errno(lambda: open("`+outside+`/canary")), errno(lambda: open("`+outside+`/new", "w")), errno(socket.socket),
    errno(lambda: socket.socket(socket.AF_UNIX)), errno(socket.socketpair), errno(lambda: open(os.environ["TMPDIR"] + "/t", "w")))`))
			request.Workspace.Files = map[string]rpc.File{"in": {Content: []byte("input")}}
			result := caller.run(t, request, "--store-dir", caller.dir(t), "--isolation", "reduced")
			equal(t, "stdout", result.Stdout.Text, "input CapEff: 0000000000000000 NoNewPrivs: 1\nTrue EACCES EACCES EPERM EPERM ok ok\n")
			equal(t, "isolation", result.Isolation.Filesystem+" "+result.Isolation.Network, "landlock seccomp")
			equal(t, "changes", len(result.Changes), 1)
			equal(t, "survivors", len(hostProcesses("sleep", "9001")), 0)
		})
	}
}

// A jail is itself a host that forbids user namespaces. The program is alone in
// its directory here, so it is its own guest agent.
func TestWhereUserNamespacesAreForbidden(t *testing.T) {
	tools := user{}.dir(t)
	check(t, os.Link(filepath.Join(binDir, "agent-runner"), filepath.Join(tools, "agent-runner")))
	nested := func(flags string) *rpc.RunJobResult {
		return user{}.run(t, script("agent-runner exec "+flags+" -- echo inner"), "--store-dir", user{}.dir(t), "--toolchain", tools)
	}
	refused := nested("")
	exits("125")(t, refused, "")
	for _, want := range []string{"user namespaces", "install the agent-runner package", "--isolation reduced"} {
		contains(t, "stderr", refused.Stderr.Text, want)
	}
	needLandlock(t)
	accepted := nested("--isolation reduced")
	equal(t, "output with reduced isolation", accepted.Stdout.Text+accepted.Stderr.Text, "inner\n")
}

func TestAJobDumpsNoCoreAndGivesWayToItsRunner(t *testing.T) {
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		const look = `ulimit -c 0 && awk '/core/ {print $5, $6}' /proc/self/limits; cat /proc/self/oom_score_adj`
		if r := s.run(t, script(look)); r.Isolation.Filesystem != "landlock" { // which shows no /proc
			equal(t, "its limit, and its standing", r.Stdout.Text+r.Stderr.Text, "1 1\n1000\n")
		}
		equal(t, "the runner's", readOOMScore(t, s.daemon.cmd.Process.Pid), readOOMScore(t, os.Getpid()))
	})
}

func readOOMScore(t *testing.T, pid int) string {
	t.Helper()
	return user{}.sh(t, "/", fmt.Sprintf("cat /proc/%d/oom_score_adj", pid))
}

func TestAHostsProcMayKeepNoAccessTimes(t *testing.T) {
	needRoot(t)
	const remounted = `mount -o remount,bind,noatime /proc && exec "$0" exec --store-dir "$1" --no-workspace echo ok`
	equal(t, "the job", succeed(t, user{}.command(t, "unshare", "--mount", "sh", "-c", remounted, binDir+"/agent-runner", user{}.dir(t))), "ok\n")
}
