package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// remains lists the scratch directories in dir.
func remains(dir string) []string {
	return slices.DeleteFunc(scratchDirs(dir), func(path string) bool { return strings.HasPrefix(filepath.Base(path), "agent-runner-all-") })
}

// scratchDirs also has the directory of the cgroup that holds all sandboxes, which lasts as long as its process.
func scratchDirs(dir string) []string {
	found, _ := filepath.Glob(filepath.Join(dir, "scratch", "*"))
	return found
}

// cgroupsOf lists the cgroups of the sandbox with that scratch directory.
func cgroupsOf(t *testing.T, scratch string) string {
	t.Helper()
	return user{}.sh(t, "/", "find /sys/fs/cgroup -name "+filepath.Base(scratch)+" 2>/dev/null || :")
}

// leavesNoCgroup checks a test's directory before its removal, after which no sweep could find its sandboxes' cgroups.
func leavesNoCgroup(t *testing.T, dir string) {
	t.Helper()
	for _, scratch := range slices.Concat(scratchDirs(dir), scratchDirs(dir+"/*"), scratchDirs(dir+"/*/*")) {
		if left := cgroupsOf(t, scratch); left != "" {
			t.Errorf("%s is left, with these cgroups:\n%s", scratch, left)
		}
	}
}

func TestARestartLosesNoJobAndRunsNoneTwice(t *testing.T) {
	for name, end := range map[string]func(*process, *testing.T){"killed": (*process).kill, "stopped": (*process).stop} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, "[queue]\nmax_concurrent = 1")
			running := s.submitRunning(t, "exec sleep 9003")
			waiting := script("cat f")
			waiting.Workspace.Files = map[string]rpc.File{"f": {Content: []byte("kept")}}
			queued, scratch := s.submit(t, waiting), remains(s.store)[0]

			end(s.daemon, t)
			eventually(t, "the job's processes are gone", func() bool { return len(hostProcesses("sleep", "9003")) == 0 })
			s.startDaemon(t)

			equal(t, "the queued job", s.wait(t, queued).Stdout.Text, "kept")
			interrupted := s.get(t, running)
			equal(t, "the running job", string(codeOf(interrupted))+" "+interrupted.Stdout.Text, "run.interrupted begun\n")
			equal(t, "what it says of itself", fmt.Sprint(interrupted.Isolation.Network, " ", interrupted.ChangesTruncated), "network_namespace true")
			eventually(t, "no scratch directory is left", func() bool { return len(remains(s.store)) == 0 })
			equal(t, "cgroups left", cgroupsOf(t, scratch), "")
		})
	}
}

func TestAStopLetsRunningJobsFinish(t *testing.T) {
	s := serve(t, "[queue]\ndrain_seconds = 600")
	id := s.submitRunning(t, "cat")
	check(t, s.daemon.cmd.Process.Signal(syscall.SIGTERM))
	eventually(t, "new jobs are refused", func() bool {
		_, err := s.Run(t.Context(), script("true"))
		return rpc.CodeOf(err) == rpc.CodeBackendUnavailable
	})
	_ = s.Input(t.Context(), rpc.InputParams{JobID: id, Data: []byte("late\n"), EOF: true}) // the reply may lose the race with the exit
	check(t, s.daemon.wait())
	result := s.startDaemon(t).get(t, id)
	equal(t, "result", string(result.Status)+" "+result.Stdout.Text, "completed begun\nlate\n")
}

func TestTheHelperCleansUpAfterADeadDaemonAndAfterItself(t *testing.T) {
	needCgroup(t, user{})
	s := serveWithHelper(t, "")
	state := filepath.Join(s.helperHome, "state")
	s.submitRunning(t, "exec sleep 9004")
	scratch := remains(state)[0]
	if cgroupsOf(t, scratch) == "" {
		t.Fatal("the job has no cgroup")
	}
	s.daemon.kill(t)
	eventually(t, "the sandbox is gone", func() bool { return len(remains(state)) == 0 })
	equal(t, "what is left", cgroupsOf(t, scratch)+strings.Join(hostProcesses("sleep", "9004"), " "), "")

	s.startDaemon(t).submitRunning(t, "exec sleep 9004")
	scratch = remains(state)[0]
	s.helper.kill(t)
	contains(t, "a job without the helper", s.wait(t, s.submit(t, script("true"))).Error.Message, "cannot reach the helper")
	s.startHelper(t)
	equal(t, "what is left", cgroupsOf(t, scratch)+strings.Join(append(remains(state), hostProcesses("sleep", "9004")...), " "), "")
	equal(t, "the next job", s.wait(t, s.submit(t, script("echo ok"))).Stdout.Text, "ok\n")
}

func TestAKilledGuestAgentInterruptsItsJob(t *testing.T) {
	s := serve(t, "")
	id := s.submitRunning(t, "exec sleep 9005")
	eventually(t, "it sleeps", func() bool { return len(hostProcesses("sleep", "9005")) == 1 })
	agent, err := strconv.Atoi(procField(t, hostProcesses("sleep", "9005")[0], "PPid"))
	check(t, errors.Join(err, syscall.Kill(agent, syscall.SIGKILL)))
	equal(t, "status", s.wait(t, id).Status, rpc.StatusInterrupted)
}

func TestASecondDaemonOnAStoreIsRefused(t *testing.T) {
	s := serve(t, "")
	contains(t, "stderr", finish(t, user{}.runner(t, "serve", "--store-dir", s.store)).stderr, "another daemon")
}

func TestEndlessOutputStaysOutOfMemory(t *testing.T) {
	s := newService(t, user{}, "")
	s.bin = binDir // the race detector has memory of its own
	s.startDaemon(t)
	request := script("exec cat /dev/urandom")
	request.Limits.TimeoutMS = new(int64(3000))
	result, err := s.Stream(t.Context(), request, rpc.Events{})
	check(t, err)
	unread := s.wait(t, s.submit(t, request))
	if result.Status != rpc.StatusTimedOut || !unread.Stdout.Truncated {
		t.Fatalf("status %s, and %d bytes", result.Status, unread.Stdout.TotalBytes)
	}
	peak, err := strconv.Atoi(procField(t, strconv.Itoa(s.daemon.cmd.Process.Pid), "VmHWM"))
	check(t, err)
	t.Logf("%d MiB of output; at most %d MiB resident", (result.Stdout.TotalBytes+unread.Stdout.TotalBytes)>>20, peak>>10)
	if peak >= 64<<10 {
		t.Errorf("the daemon had %d KiB resident", peak)
	}
}

// startExec starts `agent-runner exec` on a script, and returns once that has printed a line.
func startExec(t *testing.T, store, text string, flags ...string) (*exec.Cmd, *bufio.Reader, io.Closer) {
	t.Helper()
	cmd := user{}.runner(t, slices.Concat([]string{"exec", "--store-dir", store, "--no-workspace", "--job-id", "j"}, flags, []string{"bash", "-c", text})...)
	pipe, err := cmd.StdoutPipe()
	check(t, errors.Join(err, cmd.Start()))
	stdout := bufio.NewReader(pipe)
	_, err = stdout.ReadString('\n')
	check(t, err)
	return cmd, stdout, pipe
}

func statusOf(cmd *exec.Cmd) int {
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode()
}

func stored(t *testing.T, store string) rpc.Status {
	t.Helper()
	return decode[rpc.RunJobResult](t, succeed(t, user{}.runner(t, "show", "j", "--json", "--store-dir", store))).Status
}

func TestExecForwardsCtrlCAndASecondOneCancels(t *testing.T) {
	store := user{}.dir(t)
	cmd, stdout, _ := startExec(t, store, "trap 'echo caught' INT; echo ready; while :; do sleep 0.05; done")
	check(t, cmd.Process.Signal(os.Interrupt))
	line, err := stdout.ReadString('\n')
	check(t, errors.Join(err, cmd.Process.Signal(os.Interrupt)))
	equal(t, "after the first", line, "caught\n")
	equal(t, "exit status", statusOf(cmd), 130)
	equal(t, "stored status", stored(t, store), rpc.StatusCancelled)
}

func TestExecEndsWhenItsReaderDoes(t *testing.T) {
	store := user{}.dir(t)
	cmd, _, pipe := startExec(t, store, "yes")
	check(t, pipe.Close())
	equal(t, "exit status", statusOf(cmd), 141)
	equal(t, "what is left", len(remains(store)), 0)
}

func TestAnotherProcessSeesAndCancelsAnEmbeddedJob(t *testing.T) {
	store := user{}.dir(t)
	cmd, _, _ := startExec(t, store, "echo ready; sleep 900")
	equal(t, "status", stored(t, store), rpc.StatusRunning)
	equal(t, "logs", succeed(t, user{}.runner(t, "logs", "j", "--store-dir", store)), "ready\n")
	equal(t, "a job beside it", user{}.run(t, script("echo ok"), "--store-dir", store).Stdout.Text, "ok\n")
	equal(t, "cancel", succeed(t, user{}.runner(t, "cancel", "j", "--store-dir", store)), "j  cancelled\n")
	equal(t, "exit status", statusOf(cmd), 125)
}

func TestTheTimeoutHoldsWhileTheRunnerIsStopped(t *testing.T) {
	cmd, _, _ := startExec(t, user{}.dir(t), "echo ready; exec sleep 9006", "--timeout", "2s")
	eventually(t, "it sleeps", func() bool { return len(hostProcesses("sleep", "9006")) == 1 })
	check(t, cmd.Process.Signal(syscall.SIGSTOP))
	eventually(t, "the job is killed", func() bool { return len(hostProcesses("sleep", "9006")) == 0 })
	check(t, cmd.Process.Signal(syscall.SIGCONT))
	equal(t, "exit status", statusOf(cmd), 124)
}

func TestAJobWaitsForAHelperThatIsRestarting(t *testing.T) {
	s := serveWithHelper(t, "")
	s.helper.stop(t)
	id := s.submit(t, script("true"))
	s.startHelper(t)
	equal(t, "status", s.wait(t, id).Status, rpc.StatusCompleted)
}
