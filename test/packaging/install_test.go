//go:build packaging

package packaging

import (
	"os/exec"
	"path/filepath"
	"testing"
)

// TestMakeInstall sees the last commit, and not the working tree.
func TestMakeInstall(t *testing.T) {
	need(t, "git", "make")
	origin, err := filepath.Abs(repository)
	check(t, err)
	if !exists(origin + "/.git") {
		t.Skip("needs a git repository to clone")
	}
	clone := t.TempDir()
	run(t, "git", "clone", "--quiet", "file://"+origin, clone)

	t.Run("DESTDIR", func(t *testing.T) {
		dest := t.TempDir()
		run(t, "make", "-C", clone, "install", "DESTDIR="+dest)
		units := dest + "/usr/local/lib/systemd/system/"
		contains(t, read(t, units+"agent-runner.service"),
			"ExecStart=/usr/local/bin/agent-runner serve --config /etc/agent-runner/config.toml", "ExecReload=/usr/local/bin/agent-runner ")
		contains(t, read(t, units+"agent-runner-helper.service"), "ExecStart=/usr/local/libexec/agent-runner/agent-runner-helper")
		contains(t, read(t, dest+"/usr/local/share/agent-runner/apparmor/agent-runner"), " /usr/local/bin/agent-runner ")

		write(t, dest+configs[0], "# edited\n", 0o644)
		run(t, "make", "-C", clone, "install", "DESTDIR="+dest)
		run(t, "make", "-C", clone, "uninstall", "DESTDIR="+dest)
		equal(t, read(t, dest+configs[0]), "# edited\n")
		equal(t, run(t, "find", dest+"/usr", "!", "-type", "d"), "")
	})

	t.Run("another prefix holds everything", func(t *testing.T) {
		dest := t.TempDir()
		run(t, "make", "-C", clone, "install", "DESTDIR="+dest, "PREFIX=/opt/runner")
		equal(t, run(t, "find", dest, "!", "-type", "d", "!", "-path", dest+"/opt/runner/*"), "")
		units := dest + "/opt/runner/lib/systemd/system/"
		contains(t, read(t, units+"agent-runner.service"), " serve --config /opt/runner/etc/agent-runner/config.toml")
		contains(t, read(t, units+"agent-runner-helper.service"), "-helper --config /opt/runner/etc/agent-runner/helper.toml")
	})

	t.Run("a prefix that units cannot name is refused", func(t *testing.T) {
		dest := t.TempDir()
		for _, prefix := range []string{"relative", "/with space"} {
			out, err := exec.CommandContext(t.Context(), "make", "-C", clone, "install", "DESTDIR="+dest+"/", "PREFIX="+prefix).CombinedOutput()
			if err == nil {
				t.Errorf("installed in %q", prefix)
			}
			contains(t, string(out), "is not an absolute path")
		}
		equal(t, run(t, "find", dest, "-mindepth", "1"), "")
	})

	t.Run("runs a job outside the checkout", func(t *testing.T) {
		prefix, project, home := t.TempDir(), t.TempDir(), t.TempDir()
		run(t, "make", "-C", clone, "install", "PREFIX="+prefix)
		run(t, "rm", "-rf", clone)
		write(t, project+"/greeting", "hello from the project\n", 0o644)
		out := run(t, "env", "--ignore-environment", "--chdir", project, "PATH=/usr/bin:/bin", "HOME="+home, "XDG_STATE_HOME="+home,
			prefix+"/bin/agent-runner", "exec", "--store-dir", home+"/store", "--", "sh", "-c", "cat greeting && rm greeting")
		contains(t, out, "hello from the project")
		if !exists(project + "/greeting") {
			t.Error("the job changed the project, and not its copy")
		}
	})
}
