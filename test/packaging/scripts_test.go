//go:build packaging

package packaging

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/internal/version"
)

const (
	laterVersion = "999.0.0"
	daemonLink   = "/etc/systemd/system/sockets.target.wants/agent-runner.socket"
	helperLink   = "/etc/systemd/system/sockets.target.wants/agent-runner-helper.socket"
	profile      = "/etc/apparmor.d/agent-runner"
	storedRun    = "/var/lib/agent-runner/run"
	storedImage  = "/var/lib/agent-runner-helper/assets/image"
)

// A format installs and purges its packages in a scratch root, scripts and all.
type format struct {
	tools          []string
	first, later   string
	installPackage func(t *testing.T, root, file string)
	purge          func(t *testing.T, root string) string
}

func TestMaintainerScripts(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, for chroot")
	}
	later := t.TempDir()
	run(t, "make", "-C", repository, "packages", "ARCHES="+runtime.GOARCH, "VERSION="+laterVersion, "DIST="+later)

	for name, f := range map[string]format{
		"deb": {
			tools: []string{
				"dpkg", "dpkg-deb", "dpkg-split", "tar", "diff", "ldconfig", "start-stop-daemon",
				"perl", "deb-systemd-helper", "deb-systemd-invoke",
			},
			first: debIn(dist(), version.Number, runtime.GOARCH), later: debIn(later, laterVersion, runtime.GOARCH),
			installPackage: installDeb,
			purge: func(t *testing.T, root string) string {
				t.Helper()
				return run(t, "chroot", root, "dpkg", "--purge", "agent-runner")
			},
		},
		"rpm": {
			tools: []string{"rpm"},
			first: rpmIn(dist(), version.Number, runtime.GOARCH), later: rpmIn(later, laterVersion, runtime.GOARCH),
			installPackage: func(t *testing.T, root, file string) {
				t.Helper()
				checkNoWarning(t, run(t, "rpm", "--root", root, "--upgrade", "--oldpackage", "--nodeps", file))
			},
			purge: func(t *testing.T, root string) string {
				t.Helper()
				return run(t, "rpm", "--root", root, "--erase", "agent-runner")
			},
		},
	} {
		t.Run(name+" without systemd running", f.testOffline)
		t.Run(name+" with a stand-in for systemctl", f.testOnline)
	}
}

func (f format) testOffline(t *testing.T) {
	root := scratchRoot(t, f.tools)
	write(t, root+"/etc/apparmor.d/abi/3.0", "", 0o644)
	f.installPackage(t, root, f.first)
	equal(t, run(t, "chroot", root, programs[0], "--version"), "agent-runner "+version.Number)
	run(t, "systemd-tmpfiles", "--root", root, "--create") // as the first boot would
	equal(t, run(t, "chroot", root, "stat", "-c", "%U:%G %a", "/var/lib/agent-runner"), "agent-runner:agent-runner 700")
	checkPaths(t, root, "the install", map[string]bool{daemonLink: true, helperLink: true, profile: false})

	write(t, root+configs[0], "# edited\n", 0o644)
	write(t, root+storedRun, "", 0o600)
	write(t, root+"/var/lib/agent-runner-helper/snapshots/memory", "", 0o600)
	write(t, root+storedImage, "", 0o600)
	const volume = "/var/lib/agent-runner-helper/volumes/some.ext4"
	write(t, root+volume, "", 0o600)
	write(t, root+"/etc/apparmor.d/abi/4.0", "", 0o644)
	run(t, "chroot", root, "systemctl", "disable", "agent-runner.socket")
	f.installPackage(t, root, f.later)
	equal(t, read(t, root+configs[0]), "# edited\n")
	checkPaths(t, root, "the upgrade", map[string]bool{daemonLink: false, helperLink: true, profile: true, storedRun: true})

	contains(t, f.purge(t, root), "keeping the store /var/lib/agent-runner")
	contains(t, read(t, root+"/etc/passwd"), "agent-runner:")
	checkPaths(t, root, "the purge", map[string]bool{
		storedRun: true, helperLink: false, profile: false, configs[0]: false, programs[0]: false, "/usr/libexec/agent-runner": false,
		storedImage: true, volume: true, "/var/lib/agent-runner-helper/snapshots": false, "/run/agent-runner": false, "/run/agent-runner-helper": false,
	})
}

// fakeSystemctl records the calls that start or stop something, with the daemon in the state that /state holds.
const fakeSystemctl = `#!/bin/sh
while case $1 in --*) true ;; *) false ;; esac do shift; done
case $1 in
is-enabled) echo enabled ;;
show) echo 7 ;;
is-active) read -r state </state; echo "$state" ;;
*reload | *start | stop) echo "$*" >>/calls ;;
esac
`

func (f format) testOnline(t *testing.T) {
	root := scratchRoot(t, f.tools)
	check(t, os.MkdirAll(root+"/run/systemd/system", 0o755))
	write(t, root+"/usr/bin/systemctl", fakeSystemctl, 0o755)
	write(t, root+"/usr/bin/systemd-detect-virt", "#!/bin/sh\nexit 1\n", 0o755)
	write(t, root+"/usr/bin/systemd-tmpfiles", "#!/bin/sh\necho tmpfiles \"$*\" >>/calls\n", 0o755)
	calls := func(daemonState string, step func()) string {
		write(t, root+"/state", daemonState+"\n", 0o644)
		write(t, root+"/calls", "", 0o644)
		step()
		return read(t, root+"/calls")
	}
	const (
		sockets         = "agent-runner.socket agent-runner-helper.socket agent-runner.path"
		prepare         = "tmpfiles --create agent-runner.conf\ndaemon-reload\n"
		installedHelper = "/usr/libexec/agent-runner/agent-runner-helper"
	)
	check(t, os.MkdirAll(root+"/proc/7", 0o755))

	equal(t, calls("inactive", func() { f.installPackage(t, root, f.first) }), prepare+"start "+sockets+"\n")
	for _, upgrade := range []struct{ file, daemonState, runningHelper, call string }{
		{f.later, "active", installedHelper, "try-restart agent-runner.service"},
		{f.first, "inactive", installedHelper, "reload agent-runner-helper.service"},
		{f.later, "active", "/usr/bin/systemd-detect-virt", "try-restart agent-runner.service agent-runner-helper.service"},
	} {
		run(t, "ln", "-sfn", upgrade.runningHelper, root+"/proc/7/exe")
		got := calls(upgrade.daemonState, func() { f.installPackage(t, root, upgrade.file) })
		// To start a socket that is listening does nothing.
		equal(t, strings.Replace(got, "start "+sockets+"\n", "", 1), prepare+upgrade.call+"\n")
	}
	contains(t, calls("active", func() { f.purge(t, root) }),
		"stop "+sockets+" agent-runner.service agent-runner-helper.service\ndaemon-reload\n")
}

func installDeb(t *testing.T, root, file string) {
	t.Helper()
	if !exists(root + "/var/lib/dpkg") {
		check(t, os.MkdirAll(root+"/var/lib/dpkg", 0o755))
		modules, err := filepath.Glob("/usr/lib/*/perl-base")
		check(t, err)
		run(t, "cp", append([]string{"--recursive", "--parents", "--target-directory", root, "/usr/share/dpkg"}, modules...)...)
	}
	run(t, "cp", file, root+"/package.deb")
	checkNoWarning(t, run(t, "chroot", root, "dpkg", "--install", "--force-depends", "/package.deb"))
}

// scratchRoot makes a directory to chroot into, with copies of the host's tools that the scripts call.
func scratchRoot(t *testing.T, tools []string) string {
	t.Helper()
	tools = append([]string{"sh", "rm", "install", "stat", "systemctl", "systemd-sysusers", "systemd-tmpfiles"}, tools...)
	need(t, tools...)
	root := t.TempDir()
	check(t, os.Chmod(root, 0o755))
	for _, dir := range []string{"/usr/bin", "/dev", "/run", "/tmp", "/var/tmp", "/var/lib", "/etc/systemd/system"} {
		check(t, os.MkdirAll(root+dir, 0o755))
	}
	check(t, os.Symlink("usr/bin", root+"/bin"))
	write(t, root+"/etc/passwd", "root:x:0:0::/root:/bin/sh\n", 0o644)
	write(t, root+"/etc/group", "root:x:0:\n", 0o644)
	run(t, "mknod", "-m", "666", root+"/dev/null", "c", "1", "3")

	library := regexp.MustCompile(`(/\S+) \(0x`)
	for _, tool := range tools {
		path, err := exec.LookPath(tool)
		check(t, err)
		run(t, "cp", path, root+"/usr/bin/")
		libraries, _ := exec.CommandContext(t.Context(), "ldd", path).Output() // it fails on a script, which has none
		for _, match := range library.FindAllStringSubmatch(string(libraries), -1) {
			if !exists(root + match[1]) {
				run(t, "cp", "--parents", match[1], root)
			}
		}
	}
	return root
}

func checkPaths(t *testing.T, root, step string, want map[string]bool) {
	t.Helper()
	for path, present := range want {
		if exists(root+path) != present {
			t.Errorf("after %s, %s exists: %t, want %t", step, path, !present, present)
		}
	}
}

// checkNoWarning finds the failures that the scripts, or rpm, only warn of.
func checkNoWarning(t *testing.T, output string) {
	t.Helper()
	if strings.Contains(output, "agent-runner: could not") || strings.Contains(output, "scriptlet failed") {
		t.Errorf("a script failed:\n%s", output)
	}
}
