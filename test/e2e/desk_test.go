package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// A desk is a developer's home directory, with a project in it, and the runner that the developer uses.
type desk struct {
	*testing.T
	user          user
	home, project string
	env           []string
	// target are the flags that name the runner.
	target []string
}

func newDesk(t *testing.T, u user) *desk {
	t.Helper()
	needPrograms(t, "git")
	if u.uid != 0 {
		needRoot(t)
	}
	home := u.dir(t)
	d := &desk{T: t, user: u, home: home, project: home, target: []string{"--store-dir", u.dir(t)}}
	d.env = []string{"HOME=" + home, "PATH=" + filepath.Join(home, ".local/bin") + ":" + binDir + ":" + systemPath}
	d.sh(`chmod 700 .; mkdir project; git config --global user.name Dev; git config --global user.email dev@example.org; git config --global init.defaultBranch main`)
	d.project = filepath.Join(home, "project")
	return d
}

// throughHelper returns the same desk with a daemon and a helper, which lets jobs write to the project.
func (d *desk) throughHelper(t *testing.T) *desk {
	t.Helper()
	other := *d
	other.T, other.target = t, []string{"--socket", serveWithHelper(t, `writable_roots = ["`+d.project+`"]`).socket}
	return &other
}

// eachDesk runs a test for a plain user, embedded and through the helper.
func eachDesk(t *testing.T, test func(d *desk)) {
	t.Helper()
	t.Run("embedded", func(t *testing.T) { test(newDesk(t, alice)) })
	t.Run("through the helper", func(t *testing.T) { test(newDesk(t, alice).throughHelper(t)) })
}

func (d *desk) command(program string, args ...string) *exec.Cmd {
	d.Helper()
	cmd := d.user.command(d.T, program, args...)
	cmd.Dir, cmd.Env = d.project, append(cmd.Env, d.env...)
	return cmd
}

// sh runs a script on the host, and returns what it prints.
func (d *desk) sh(script string) string {
	d.Helper()
	return succeed(d, d.command("/bin/bash", "-ec", script))
}

// cli returns a command of agent-runner's. Its first argument may have two words, such as "workspace apply".
func (d *desk) cli(command string, args ...string) *exec.Cmd {
	d.Helper()
	return d.command(filepath.Join(binDir, "agent-runner"), slices.Concat(strings.Fields(command), d.target, args)...)
}

func (d *desk) try(script string, flags ...string) outcome {
	d.Helper()
	return finish(d, d.cli("exec", append(flags, "--", "bash", "-ec", script)...))
}

// inside runs a script with exec, and returns what it prints.
func (d *desk) inside(script string, flags ...string) string {
	d.Helper()
	return succeed(d, d.cli("exec", append(flags, "--", "bash", "-ec", script)...))
}

func (d *desk) mcp(flags ...string) *mcpSession {
	d.Helper()
	return connectMCP(d.T, d.cli("mcp", append([]string{"--from", "."}, flags...)...))
}

// commit makes the project a repository, with all that a script leaves there committed.
func (d *desk) commit(script string) {
	d.Helper()
	d.sh("git init -q; " + script + "\ngit add -A; git commit -qm base --allow-empty")
}

func (d *desk) onPath(dirs ...string) {
	d.env = append(d.env, "PATH="+strings.Join(dirs, ":")+":"+binDir+":"+systemPath)
}

// install gives the developer a copy of a directory or a file that only root may be able to reach.
func (d *desk) install(source, inHome string) {
	d.Helper()
	target := filepath.Join(d.home, inHome)
	d.sh("mkdir -p " + filepath.Dir(target))
	if finish(d, user{}.command(d.T, "cp", "-aHl", source, target)).status != 0 { // Hard links work only within one file system.
		check(d, os.RemoveAll(target))
		succeed(d, user{}.command(d.T, "cp", "-aH", source, target))
	}
}

func (d *desk) equal(what, got, want string) {
	d.Helper()
	equal(d.T, what, got, want)
}

func (d *desk) contains(what, got, want string) {
	d.Helper()
	contains(d.T, what, got, want)
}

// end closes the server's input, and waits for it to exit.
func (m *mcpSession) end() {
	m.t.Helper()
	m.input.Close()
	check(m.t, m.cmd.Wait())
}
