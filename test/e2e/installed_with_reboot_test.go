//go:build testhost

package e2e

import (
	"strings"
	"testing"
)

// The harness reboots the machine between these two tests.

func TestBeforeAReboot(t *testing.T) {
	if !onTestHost() {
		t.Skip("installs the package, so it runs only in the machine that `make test-host` boots")
	}
	asRoot(t, "dpkg --install /payload/first.deb; agent-runner workspace create nightly; agent-runner cron add tick -w nightly --every 5s -c 'date +%s >>log'")
	asRoot(t, "agent-runner sandbox create kept; agent-runner sandbox exec kept -c 'echo a >f; echo b >~/g; sleep 9600 &'")
}

func TestAfterAReboot(t *testing.T) {
	if !onTestHost() {
		t.Skip("needs the machine that `make test-host` has rebooted")
	}
	// Nothing calls the socket until the journal of this boot has the run.
	await(t, "the schedule fires", func() bool {
		return strings.Contains(asRoot(t, "journalctl --quiet --boot --output=cat SCHEDULE=tick STATUS=succeeded"), "schedule ran")
	})
	booted, fired := asRoot(t, "sed -n 's/^btime //p' /proc/stat"), asRoot(t, "agent-runner workspace cat nightly log | tail -n 1")
	equal(t, "whether its command ran since "+booted+", at "+fired, fired >= booted, true)
	after := asRoot(t, "agent-runner sandbox exec kept -c 'cat f ~/g' 2>&1; agent-runner sandbox delete kept")
	contains(t, "a sandbox's files", after, "a\nb\n")
	contains(t, "its notice", after, "processes were lost")
	asRoot(t, "agent-runner cron pause tick")
	equal(t, "whether a later boot would start the daemon", exists(installedStore+"/schedules.armed"), false)
}
