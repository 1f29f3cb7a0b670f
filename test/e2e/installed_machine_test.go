//go:build testhost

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
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

const (
	daemonUnit       = "agent-runner.service"
	helperUnit       = "agent-runner-helper.service"
	daemonSocketUnit = "agent-runner.socket"
	helperSocketUnit = "agent-runner-helper.socket"

	installedConfig = "/etc/agent-runner/config.toml"
	installedStore  = "/var/lib/agent-runner"
	helperState     = "/var/lib/agent-runner-helper"
)

// An installation is the package on the test host. Its client calls as root.
type installation struct {
	service
	member, stranger user              // in the package's group, and not
	before           []string          // the inventory before the package came
	fed              map[string]string // when each unit's watchdog was started
}

func newInstallation(t *testing.T) *installation {
	t.Helper()
	return &installation{service: service{Client: rpc.NewClient(rpc.DefaultSocket)}, before: inventory(t)}
}

// step runs a subtest, and shows what the journal got meanwhile if it fails.
func (h *installation) step(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	began := time.Now()
	if !t.Run(name, f) {
		t.Log(asRoot(t, fmt.Sprintf("journalctl --since=@%d --lines=60 --no-hostname", began.Unix())))
	}
}

func asRoot(t testing.TB, script string) string {
	t.Helper()
	return strings.TrimSpace(user{}.sh(t, "/", script))
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return strings.TrimSpace(string(text))
}

func configure(t *testing.T, text string) {
	t.Helper()
	check(t, os.WriteFile(installedConfig, []byte(text), 0o644))
}

func property(t *testing.T, unit, name string) string {
	t.Helper()
	return strings.TrimSpace(succeed(t, user{}.command(t, "systemctl", "show", "--value", "--property", name, unit)))
}

// addUser makes an account, whose own group has the number of its uid.
func addUser(t *testing.T, name, options string) user {
	t.Helper()
	var ids []uint32
	for field := range strings.FieldsSeq(asRoot(t, fmt.Sprintf("useradd --create-home --user-group %s %s; id -u %[2]s; id -G %[2]s", options, name))) {
		id, err := strconv.ParseUint(field, 10, 32)
		check(t, err)
		ids = append(ids, uint32(id))
	}
	return user{ids[0], ids[1:]}
}

// await is eventually at a slower pace, since under emulation each look is costly.
func await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	eventually(t, what, func() bool {
		if holds() {
			return true
		}
		time.Sleep(300 * time.Millisecond)
		return false
	})
}

// sleeper waits for a job to run `sleep SECONDS`, and returns its pid on the host.
func sleeper(t *testing.T, seconds string) string {
	t.Helper()
	var pids []string
	await(t, "a job sleeps", func() bool {
		pids = hostProcesses("sleep", seconds)
		return len(pids) == 1
	})
	return pids[0]
}

func cgroupOf(t *testing.T, pid string) string {
	t.Helper()
	return strings.TrimPrefix(readText(t, "/proc/"+pid+"/cgroup"), "0::")
}

// inventory lists the machine's processes, mounts, loop devices and cgroups, and the helper's scratch directories.
func inventory(t *testing.T) (items []string) {
	t.Helper()
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		// The kernel's threads have no program, and udev's workers come and go.
		program, err := os.Readlink(dir + "/exe")
		if err == nil && filepath.Base(program) != "udevadm" {
			items = append(items, "process "+filepath.Base(dir)+" "+program)
		}
	}
	for line := range strings.Lines(readText(t, "/proc/1/mounts")) {
		items = append(items, "mount "+strings.Fields(line)[1])
	}
	// A mount in any namespace, or in none, keeps its loop device bound.
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range loops {
		if file, err := os.ReadFile(path); err == nil {
			items = append(items, "loop device for "+filepath.Base(strings.TrimSpace(string(file))))
		}
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry os.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() {
			items = append(items, "cgroup "+path)
		}
		return nil
	})
	for _, dir := range append(remains(helperState), remains(longState)...) {
		items = append(items, "scratch "+dir)
	}
	return items
}

// nothingIsLeft waits for the inventory to hold only what it held before the
// package came, and what matches one of the patterns.
func (h *installation) nothingIsLeft(t *testing.T, patterns ...string) {
	t.Helper()
	// systemd keeps a slice for each template unit that has run, and mounts binfmt_misc when it is first looked at.
	expected := regexp.MustCompile(strings.Join(append(patterns, `^cgroup .*/system-[^/]*\.slice$`, `^mount /proc/sys/fs/binfmt_misc$`), "|"))
	for deadline := time.Now().Add(waitTimeout / 4); ; time.Sleep(200 * time.Millisecond) {
		left := slices.DeleteFunc(inventory(t), func(item string) bool { return slices.Contains(h.before, item) || expected.MatchString(item) })
		if len(left) == 0 {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("left behind:\n%s", strings.Join(left, "\n"))
		}
	}
}

// onlyTheServicesRun is nothingIsLeft for idle services. The helper keeps some empty disks, and images, for its next jobs.
func (h *installation) onlyTheServicesRun(t *testing.T) {
	t.Helper()
	helper := property(t, helperUnit, "MainPID")
	patterns := []string{
		"^process (" + helper + "|" + property(t, daemonUnit, "MainPID") + ") ",
		`^cgroup .*/agent-runner(-helper)?\.(socket|service)(/supervisor|/agent-runner-all-[a-z0-9]*)?$`,
		`^loop device for root\.ext4$`,
	}
	for _, state := range []string{helperState, longState} {
		for _, server := range hostProcesses("agent-runner-blocks", state+"/volumes") { // It lasts as long as its helper.
			patterns = append(patterns, "^process "+server+" ")
		}
	}
	for _, file := range openFiles(helper) {
		patterns = append(patterns, "^loop device for "+regexp.QuoteMeta(filepath.Base(file))+"$")
	}
	h.nothingIsLeft(t, patterns...)
}

// killAndAwait kills a unit's program, and waits until systemd has started it again.
func killAndAwait(t *testing.T, unit string) {
	t.Helper()
	pid := property(t, unit, "MainPID")
	asRoot(t, "systemctl reset-failed 'agent-runner*'; kill -KILL "+pid) // on real hardware these steps would meet the limit on starts
	await(t, unit+" is back", func() bool {
		return property(t, unit, "MainPID") != pid && property(t, unit, "ActiveState") == "active"
	})
}

func openFiles(pid string) (files []string) {
	links, _ := filepath.Glob("/proc/" + pid + "/fd/*")
	for _, link := range links {
		if file, err := os.Readlink(link); err == nil {
			files = append(files, file)
		}
	}
	return files
}
