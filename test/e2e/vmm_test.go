package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/rpc"
)

// standIns is a helper whose Firecracker and jailer are scripts that can only
// fail. The real ones are tested in the test host.
type standIns struct {
	*service
	dir string
}

func serveWithStandIns(t *testing.T, profiles string) standIns {
	t.Helper()
	needRoot(t)
	dir := user{}.dir(t)
	s := standIns{serveWithHelper(t, fmt.Sprintf("[firecracker]\nbinary = \"%s/firecracker\"\njailer = \"%[1]s/jailer\"\n%s", dir, profiles)), dir}
	s.importImage(t, smallRoot(t, ""))
	return s
}

// install writes a program that has a version, and otherwise runs a script.
func (s standIns) install(t *testing.T, title, version, script string) string {
	t.Helper()
	path := filepath.Join(s.dir, strings.ToLower(title))
	text := fmt.Sprintf("#!/bin/sh\nif [ \"$1\" = --version ]; then echo %s v%s; exit; fi\n%s\n", title, version, script)
	// Written by another process, or a fork of ours could hold it open as it is run.
	cmd := user{}.command(t, "install", "-m", "755", "/dev/stdin", path)
	cmd.Stdin = strings.NewReader(text)
	succeed(t, cmd)
	return path
}

func (s standIns) addKernel(t *testing.T) {
	t.Helper()
	_, err := assets.In(s.helperHome+"/state/assets", assets.Kernel).Add("none", nil, func(dir string) (assets.Info, error) {
		return assets.Info{Digest: assets.Digest("sha256:" + digest(""))}, os.WriteFile(filepath.Join(dir, assets.KernelFile), nil, 0o644)
	})
	check(t, err)
}

func TestWhatAMicroVMReliesOnIsChecked(t *testing.T) {
	s := serveWithStandIns(t, "")
	refused := func(texts ...string) {
		t.Helper()
		fails(t, s.run(t, on(rpc.Firecracker, "", "true")), rpc.StatusBackendUnavailable, texts...)
	}
	refused("firecracker is not installed", "official release")
	firecracker := s.install(t, "Firecracker", "1.16.0", "")
	refused("version 1.16.0, older than 1.16.1")
	s.install(t, "Firecracker", "1.16.1", "")
	refused("jailer is not installed")
	jailer := s.install(t, "Jailer", "1.17.0", "")
	refused(firecracker + " is version 1.16.1, but " + jailer + " is 1.17.0")
	s.install(t, "Jailer", "1.16.1", "")
	for _, path := range []string{firecracker, jailer, s.dir} {
		check(t, os.Chmod(path, 0o775))
		refused(path + " must belong to root")
		check(t, os.Chmod(path, 0o755))
	}
	refused(`no kernel "default"`, "agent-runner image kernel")
	s.addKernel(t)
	check(t, os.Chown(s.helperHome+"/state/scratch", int(alice.uid), 0))
	refused("state/scratch must belong to root")
	check(t, os.Chown(s.helperHome+"/state/scratch", 0, 0))

	s.helper.stop(t)
	const noKVM = `test ! -e /dev/kvm || mount --bind /dev/null /dev/kvm; exec "$@"` // for the helper alone
	s.helper = start(t, user{}.command(t, "unshare", "--mount", "sh", "-ec", noKVM, "sh", s.bin+"/agent-runner-helper", "--config", s.helperConfig),
		"unixpacket", s.helperHome+"/sock")
	refused("/dev/kvm", "microVMs need KVM")
}

// awaitVMM returns once a stand-in that sleeps has been moved into its cgroup, by which a sweep finds it.
func awaitVMM(t *testing.T, seconds string) {
	t.Helper()
	eventually(t, "the VMM hangs in its cgroup", func() bool {
		pids := hostProcesses("/bin/sleep", seconds)
		if len(pids) != 1 {
			return false
		}
		groups, _ := os.ReadFile("/proc/" + pids[0] + "/cgroup")
		return regexp.MustCompile(`(?m)/agent-runner-\w+$`).Match(groups)
	})
}

// vmctls returns the processes of this test run's agent-runner-vmctl.
func vmctls(t *testing.T) (pids []string) {
	t.Helper()
	program, err := os.Stat(binDir + "/agent-runner-vmctl")
	check(t, err)
	paths, _ := filepath.Glob("/proc/[0-9]*/exe")
	for _, path := range paths {
		if running, err := os.Stat(path); err == nil && os.SameFile(running, program) {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// vmctlIsConfined looks at the one agent-runner-vmctl, which waits for a VMM that hangs.
func vmctlIsConfined(t *testing.T) {
	t.Helper()
	var pids []string
	eventually(t, "agent-runner-vmctl runs", func() bool { pids = vmctls(t); return len(pids) == 1 })
	pid, proc := pids[0], "/proc/"+pids[0]
	if uid := procField(t, pid, "Uid"); uid == "0" || procField(t, pid, "Gid") != uid {
		t.Errorf("its uid is %s, and its gid %s", uid, procField(t, pid, "Gid"))
	}
	equal(t, "its capabilities", procField(t, pid, "CapPrm"), "0000000000000000")
	equal(t, "no_new_privs", procField(t, pid, "NoNewPrivs"), "1")
	equal(t, "its root", succeed(t, user{}.command(t, "ls", "-m", proc+"/root/")), "image0, initramfs, next-memory, next-state, scratch, vmlinux\n")
	for _, namespace := range []string{"net", "pid", "ipc"} {
		its, errIts := os.Readlink(proc + "/ns/" + namespace)
		ours, errOurs := os.Readlink("/proc/self/ns/" + namespace)
		check(t, errors.Join(errIts, errOurs))
		equal(t, "it shares our "+namespace+" namespace", its == ours, false)
	}
}

func TestOnlyAMicroVMNeedsItsPrograms(t *testing.T) {
	needRoot(t)
	bin := user{}.dir(t)
	install := func(name, mode string) {
		succeed(t, user{}.command(t, "install", "-m", mode, filepath.Join(binDir, name), bin))
	}
	for _, name := range []string{"agent-runner", "agent-runner-helper", "agent-runner-guest"} {
		install(name, "755")
	}
	s := serveFrom(t, bin, "")
	s.importImage(t, smallRoot(t, ""))
	refused := func(text string) {
		t.Helper()
		s.helper.stop(t)
		s.startHelper(t)
		fails(t, s.run(t, on(rpc.Firecracker, "", "true")), rpc.StatusBackendUnavailable, text, "beside the helper")
		equal(t, "a job in a container", s.run(t, on(rpc.Container, "", "echo ok")).Stdout.Text, "ok\n")
	}
	refused("there is no agent-runner-init beside " + bin)
	install("agent-runner-init", "755")
	refused("there is no agent-runner-vmctl beside " + bin)
	install("agent-runner-vmctl", "775")
	refused(bin + "/agent-runner-vmctl must belong to root")
	succeed(t, user{}.command(t, "install", "-m", "755", "/bin/true", bin+"/agent-runner-vmctl"))
	refused(bin + "/agent-runner-vmctl is linked dynamically")
}

func TestAVMMThatFailsOrHangsLeavesItsWordsAndNothingElse(t *testing.T) {
	needKVM(t)
	s := serveWithStandIns(t, "[profiles.quick]\nboot_timeout_seconds = 2\n[profiles.default]\nboot_timeout_seconds = 180")
	s.addKernel(t)
	s.install(t, "Firecracker", "1.16.1", "")
	nothingIsLeft := func() {
		t.Helper()
		eventually(t, "the VMM and its files are gone", func() bool {
			snapshots, _ := filepath.Glob(s.helperHome + "/state/snapshots/*")
			return len(snapshots)+len(remains(s.helperHome+"/state"))+len(hostProcesses("/bin/sleep", "9400"))+len(vmctls(t)) == 0
		})
	}

	s.install(t, "Jailer", "1.16.1", `/usr/bin/seq 100000; printf '\033[2Jno more\n'; exit 3`)
	r := s.run(t, on(rpc.Firecracker, "", "true"))
	fails(t, r, rpc.StatusBackendUnavailable, "the VMM exited with status 3: ?[2Jno more", "\n100000\n")
	if size := len(r.Error.Details["console"]); size > 600 {
		t.Errorf("the console's tail has %d bytes", size)
	}
	nothingIsLeft()

	s.install(t, "Jailer", "1.16.1", "echo hanging; exec /bin/sleep 9400")
	fails(t, s.run(t, on(rpc.Firecracker, "quick", "true")), rpc.StatusBackendUnavailable, "stayed silent for 2 s")
	nothingIsLeft()

	hang := func() rpc.JobID {
		id := s.submit(t, on(rpc.Firecracker, "", "true"))
		awaitVMM(t, "9400")
		return id
	}
	r, err := s.Cancel(t.Context(), hang())
	check(t, err)
	equal(t, "a job that is cancelled meanwhile", r.Status, rpc.StatusCancelled)
	nothingIsLeft()

	id := hang()
	vmctlIsConfined(t)
	s.helper.kill(t)
	eventually(t, "the program that drives the VMM has died with the helper", func() bool { return len(vmctls(t)) == 0 })
	fails(t, s.wait(t, id), rpc.StatusBackendUnavailable, "lost the helper")
	s.startHelper(t)
	nothingIsLeft()
}

func TestTheVMMOfAKilledRunIsEndedFromAnotherCgroup(t *testing.T) {
	needKVM(t)
	s := serveWithStandIns(t, "[profiles.default]\nboot_timeout_seconds = 180")
	s.addKernel(t)
	s.install(t, "Firecracker", "1.16.1", "")
	s.install(t, "Jailer", "1.16.1", "exec /bin/sleep 9401")
	session := cgroup.Discover().Group(filepath.Base(s.dir))
	join, err := session.Create()
	check(t, err)
	t.Cleanup(func() { // on cgroup v2 the run moves into a leaf
		check(t, cgroup.At(session.Location(), filepath.Base(s.dir)+"/supervisor").Remove())
		check(t, session.Remove())
	})
	for _, f := range join {
		f.Close()
	}
	flags := []string{"exec", "--no-workspace", "--store-dir", user{}.dir(t), "--helper-config", s.helperConfig}
	killed := user{}.command(t, "sh", slices.Concat([]string{"-c", `read go; exec "$@" --backend firecracker true`, "sh", binDir + "/agent-runner"}, flags)...)
	gate, err := killed.StdinPipe()
	check(t, errors.Join(err, killed.Start()))
	check(t, errors.Join(session.Add(killed.Process.Pid), gate.Close()))
	awaitVMM(t, "9401")
	check(t, killed.Process.Kill())
	_ = killed.Wait()

	succeed(t, user{}.runner(t, append(flags, "--backend", "container", "true")...))
	equal(t, "VMMs", len(hostProcesses("/bin/sleep", "9401")), 0)
}
