// Package e2e tests the built programs from outside, with real users, sockets and cgroups.
package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// waitTimeout bounds every wait. It is there to end a hang, and measures nothing.
const waitTimeout = 3 * time.Minute

var (
	// binDir has the programs as `make build` makes them.
	binDir string
	// raceDir has those that the tests start as servers: the same, or with the race detector if the tests have it.
	// A short command costs four times as much under the detector, and an embedded one runs the daemon's code.
	raceDir string
)

func TestMain(m *testing.M) {
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// onTestHost reports whether this is the throw-away machine that test/host boots.
func onTestHost() bool {
	options, _ := os.ReadFile("/proc/cmdline")
	return slices.Contains(strings.Fields(string(options)), "agent_runner_test_host")
}

func run(m *testing.M) error {
	syscall.Umask(0o022)
	if onTestHost() { // which has no Go: the programs are the package's
		binDir, raceDir = "/usr/bin", "/usr/bin"
		return runTests(m)
	}
	dir, err := os.MkdirTemp("", "e2e-bin-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	binDir, raceDir = dir, dir
	if err := errors.Join(os.Chmod(dir, 0o755), build(dir, "CGO_ENABLED=0", "-trimpath", "../../cmd/agent-runner-...", "../../cmd/agent-runner")); err != nil {
		return err
	}
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		raceDir = filepath.Join(dir, "race")
		if err := errors.Join(
			build(raceDir, "CGO_ENABLED=1", "-race", "../../cmd/agent-runner", "../../cmd/agent-runner-helper"),
			os.Link(filepath.Join(dir, "agent-runner-guest"), filepath.Join(raceDir, "agent-runner-guest")),
			os.Link(filepath.Join(dir, "agent-runner-init"), filepath.Join(raceDir, "agent-runner-init")),
			os.Link(filepath.Join(dir, "agent-runner-vmctl"), filepath.Join(raceDir, "agent-runner-vmctl")),
		); err != nil {
			return err
		}
	}
	return runTests(m)
}

func runTests(m *testing.M) error {
	if m.Run() != 0 {
		return errors.New("some tests failed")
	}
	return nil
}

func build(dir, env string, args ...string) error {
	cmd := exec.Command("go", append([]string{"build", "-tags=deepsleep", "-ldflags=-checklinkname=0", "-o", dir + "/"}, args...)...)
	cmd.Env = append(os.Environ(), env)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return nil
}

// A user is an identity to run programs under. The zero value is the test's own.
type user struct {
	uid    uint32
	groups []uint32
}

// These ids need no entry in /etc/passwd to be real to the kernel.
const callersGroup = 61_300

var (
	daemonUser = user{61_300, nil}
	alice      = user{61_301, []uint32{callersGroup}}
	bob        = user{61_302, []uint32{callersGroup, 61_310}}
	outsider   = user{61_303, nil}
)

const systemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// dir returns a new directory of u's that others can pass through, with a path
// short enough for sockets. t.TempDir is neither.
func (u user) dir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "e2e-") //nolint:usetesting // t.TempDir is private, and its path is long
	check(t, err)
	t.Cleanup(func() {
		leavesNoCgroup(t, dir)
		check(t, fstree.Remove(dir))
	})
	check(t, os.Chmod(dir, 0o755))
	if u.uid != 0 {
		check(t, os.Chown(dir, int(u.uid), int(u.uid)))
	}
	return dir
}

// environment holds nothing that would lead a test to the user's own store or daemon.
func environment() []string {
	return []string{
		"PATH=" + systemPath, "HOME=/nonexistent", "HOST_CANARY=leaked",
		"GORACE=halt_on_error=1 atexit_sleep_ms=0",
	}
}

// credential is nil for the test's own user.
func (u user) credential() *syscall.Credential {
	if u.uid == 0 {
		return nil
	}
	return &syscall.Credential{Uid: u.uid, Gid: u.uid, Groups: u.groups}
}

func (u user) command(t testing.TB, program string, args ...string) *exec.Cmd {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Minute // or a child that hangs would hold the pipes for ever
	cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", environment(), &syscall.SysProcAttr{Credential: u.credential()}
	return cmd
}

func (u user) runner(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	return u.command(t, filepath.Join(binDir, "agent-runner"), args...)
}

// sh runs a script in dir, on the host, and fails the test if it fails.
func (u user) sh(t testing.TB, dir, script string) string {
	t.Helper()
	cmd := u.command(t, "/bin/sh", "-ec", script)
	cmd.Dir = dir
	return succeed(t, cmd)
}

type outcome struct {
	stdout, stderr string
	status         int
}

func finish(t testing.TB, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if cmd.ProcessState == nil {
		t.Fatalf("%s: %v", cmd, err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func succeed(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	o := finish(t, cmd)
	if o.status != 0 {
		t.Fatalf("%s: exit %d\n%s%s", cmd, o.status, o.stdout, o.stderr)
	}
	return o.stdout
}

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	v := new(T)
	if err := json.Unmarshal([]byte(text), v); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return v
}

// run sends a request through `agent-runner run`, with flags that say where to.
func (u user) run(t *testing.T, r *rpc.RunJobRequest, flags ...string) *rpc.RunJobResult {
	t.Helper()
	text, err := json.Marshal(r)
	check(t, err)
	cmd := u.runner(t, append([]string{"run", "--request", "-"}, flags...)...)
	cmd.Stdin = bytes.NewReader(text)
	return decode[rpc.RunJobResult](t, succeed(t, cmd))
}

// script returns a request that runs a shell script in an empty workspace.
func script(text string) *rpc.RunJobRequest {
	return &rpc.RunJobRequest{
		Command: rpc.Command{Argv: []string{"bash", "-c", text}},
		Policy:  rpc.Policy{AllowedCommands: []string{rpc.AnyCommand}, AllowShell: true},
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func contains(t *testing.T, what, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%s: got %q, want %q in it", what, got, want)
	}
}

func codeOf(r *rpc.RunJobResult) rpc.Code {
	if r.Error == nil {
		return ""
	}
	return r.Error.Code
}

// hostProcesses returns the pids of the host's processes that have exactly this argv.
func hostProcesses(argv ...string) (pids []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if text, _ := os.ReadFile(path); string(text) == strings.Join(argv, "\x00")+"\x00" {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// procField returns a value from /proc/PID/status.
func procField(t *testing.T, pid, name string) string {
	t.Helper()
	text, err := os.ReadFile("/proc/" + pid + "/status")
	check(t, err)
	_, rest, _ := strings.Cut(string(text), "\n"+name+":")
	return strings.Fields(rest)[0]
}
