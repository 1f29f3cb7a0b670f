package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// A process is a server that a test started.
type process struct {
	cmd *exec.Cmd
	log string
}

func start(t *testing.T, cmd *exec.Cmd, network, socket string) *process {
	t.Helper()
	log, err := os.CreateTemp(t.TempDir(), "log")
	check(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Cancel, cmd.WaitDelay = nil, 0 // A server lives as long as its test, however slow the machine is.
	check(t, cmd.Start())
	p := &process{cmd, log.Name()}
	t.Cleanup(func() { p.stop(t) })
	eventually(t, cmd.String()+" listens", func() bool {
		if procField(t, strconv.Itoa(cmd.Process.Pid), "State") == "Z" {
			t.Fatalf("%s exited", cmd)
		}
		conn, err := net.Dial(network, socket)
		return err == nil && conn.Close() == nil
	})
	return p
}

// stop expects a clean exit, which a data race is not.
func (p *process) stop(t *testing.T) {
	t.Helper()
	if p.cmd.ProcessState != nil {
		return
	}
	_ = p.cmd.Process.Signal(syscall.SIGTERM)
	if err := p.wait(); err != nil {
		t.Errorf("%s: %v\n%s", p.cmd, err, p.logged(t))
	}
}

// wait returns once the server has exited. It kills a server that hangs.
func (p *process) wait() error {
	hung := time.AfterFunc(waitTimeout, func() { _ = p.cmd.Process.Kill() })
	defer hung.Stop()
	return p.cmd.Wait()
}

func (p *process) kill(t *testing.T) {
	t.Helper()
	check(t, p.cmd.Process.Kill())
	_ = p.cmd.Wait()
}

func (p *process) logged(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile(p.log)
	check(t, err)
	return string(text)
}

// A service is a daemon, with or without the helper.
type service struct {
	*rpc.Client
	bin, socket, store string
	owner              user
	flags, env         []string
	daemon             *process

	helper                   *process
	helperConfig, helperHome string
}

// newService prepares a daemon of the test's own user, with no helper.
func newService(t *testing.T, owner user, config string, flags ...string) *service {
	t.Helper()
	dir := owner.dir(t)
	if !strings.Contains(config, "[queue]") {
		config += "\n[queue]"
	}
	if !strings.Contains(config, "drain_seconds") { // or each test would wait for the jobs that it leaves
		config = strings.Replace(config, "[queue]", "[queue]\ndrain_seconds = 0", 1)
	}
	check(t, os.WriteFile(filepath.Join(dir, "config.toml"), []byte(config), 0o644)) //nolint:gosec // only the text can come from a file
	s := &service{bin: raceDir, owner: owner, socket: filepath.Join(dir, "sock"), store: filepath.Join(dir, "store")}
	s.Client = rpc.NewClient(s.socket)
	s.flags = append([]string{"serve", "--socket", s.socket, "--store-dir", s.store, "--config", filepath.Join(dir, "config.toml")}, flags...)
	return s
}

func (s *service) startDaemon(t *testing.T) *service {
	t.Helper()
	cmd := s.owner.command(t, filepath.Join(s.bin, "agent-runner"), s.flags...)
	cmd.Env = append(cmd.Env, s.env...)
	s.daemon = start(t, cmd, "unix", s.socket)
	return s
}

func (s *service) startHelper(t *testing.T) {
	t.Helper()
	cmd := user{}.command(t, filepath.Join(s.bin, "agent-runner-helper"), "--config", s.helperConfig)
	s.helper = start(t, cmd, "unixpacket", filepath.Join(s.helperHome, "sock"))
}

func serve(t *testing.T, config string, flags ...string) *service {
	t.Helper()
	return newService(t, user{}, config, flags...).startDaemon(t)
}

// serveWithHelper starts the root helper, and the daemon as an ordinary user beside it.
func serveWithHelper(t *testing.T, helperConfig string) *service {
	t.Helper()
	return serveFrom(t, raceDir, helperConfig)
}

// serveFrom is serveWithHelper with the programs in bin.
func serveFrom(t *testing.T, bin, helperConfig string) *service {
	t.Helper()
	needRoot(t)
	home := user{}.dir(t)
	if !strings.Contains(helperConfig, "[pool]") { // most tests count what is left
		helperConfig += "\n[pool]\nsize = 0"
	}
	s := newService(t, daemonUser, "", "--helper-socket", filepath.Join(home, "sock"), "--socket-group", strconv.Itoa(callersGroup))
	s.bin, s.helperHome, s.helperConfig = bin, home, filepath.Join(home, "helper.toml")
	check(t, os.WriteFile(s.helperConfig, fmt.Appendf(nil, "daemon_user = \"%d\"\nsocket = %q\npublic_socket = %q\nstate_dir = %q\nworkspace_roots = [%q]\n%s",
		daemonUser.uid, filepath.Join(home, "sock"), s.socket, filepath.Join(home, "state"), os.TempDir(), helperConfig), 0o644))
	s.startHelper(t)
	return s.startDaemon(t)
}

// url returns the address of a daemon that was started with --addr.
func (s *service) url(t *testing.T) (url string) {
	t.Helper()
	eventually(t, "the daemon logs its URL", func() bool {
		url = regexp.MustCompile(`http://\S+`).FindString(s.daemon.logged(t))
		return url != ""
	})
	return url
}

// submit queues a request, and returns its id.
func (s *service) submit(t *testing.T, r *rpc.RunJobRequest) rpc.JobID {
	t.Helper()
	submission, err := s.Submit(t.Context(), r)
	check(t, err)
	return submission.JobID
}

// submitRunning returns once the script has begun.
func (s *service) submitRunning(t *testing.T, text string) rpc.JobID {
	t.Helper()
	r := script("echo begun; " + text)
	r.Command.Interactive = true
	id := s.submit(t, r)
	s.awaitOutput(t, "the job has begun", id)
	return id
}

// awaitOutput returns once a job has written to its stdout. It fails the test if the job ends without that.
func (s *service) awaitOutput(t *testing.T, what string, id rpc.JobID) {
	t.Helper()
	eventually(t, what, func() bool {
		r := s.get(t, id)
		if r.Stdout.Text == "" && r.Status.Terminal() {
			t.Fatalf("waiting until %s: it ended as %s, with error %v and stderr %q", what, r.Status, r.Error, r.Stderr.Text)
		}
		return r.Stdout.Text != ""
	})
}

func (s *service) get(t *testing.T, id rpc.JobID) *rpc.RunJobResult {
	t.Helper()
	result, err := s.Get(t.Context(), id)
	check(t, err)
	return result
}

func (s *service) wait(t *testing.T, id rpc.JobID) *rpc.RunJobResult {
	t.Helper()
	result, err := s.Wait(t.Context(), id)
	check(t, err)
	return result
}
