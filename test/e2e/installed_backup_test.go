//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import "testing"

// backUp saves and restores with the commands of the operator's guide.
func (h *installation) backUp(t *testing.T) {
	const (
		stop  = "systemctl stop agent-runner.socket agent-runner.path agent-runner agent-runner-helper"
		start = "systemctl reset-failed 'agent-runner*'; systemctl start agent-runner.socket agent-runner.path"
	)
	archive := t.TempDir() + "/agent-runner.tar.gz"
	run := func(args ...string) string { return succeed(t, h.member.runner(t, args...)) }
	run("workspace", "create", "saved")
	run("workspace", "exec", "saved", "echo before >note")

	equal(t, "what has a volume after the stop", asRoot(t, stop+"; losetup --list --noheadings --output BACK-FILE | grep /volumes/ || true"), "")
	asRoot(t, "tar -C / --exclude='var/lib/agent-runner/index.db*' --sparse --ignore-failed-read -czf "+archive+
		" etc/agent-runner var/lib/agent-runner $(printf 'var/lib/agent-runner-helper/%s ' volumes assets layers holds) && "+start)
	run("workspace", "exec", "saved", "echo after >note")

	asRoot(t, stop+" && find "+installedStore+" "+helperState+"/volumes -mindepth 1 -delete && tar -C / -xzf "+archive+" && "+start)
	equal(t, "the workspace's file", run("workspace", "exec", "saved", "cat note"), "before\n")
	equal(t, "the first job's output", run("logs", "first"), "private\n")
	run("workspace", "delete", "saved")
}
