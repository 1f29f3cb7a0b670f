package e2e

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// sandboxCLI returns `agent-runner sandbox` with these arguments, as a client of the daemon.
func (s *service) sandboxCLI(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	cmd := user{}.runner(t, append([]string{"sandbox"}, args...)...)
	cmd.Env = append(cmd.Env, "AGENT_RUNNER_SOCKET="+s.socket, "TOKEN=a-secret-value")
	return cmd
}

func TestTheCommandLineKeepsASandboxsProcessesUntilItIsStopped(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	cli := func(args ...string) outcome { return finish(t, s.sandboxCLI(t, args...)) }
	created := cli("create", "--secret", "TOKEN")
	id := strings.TrimSpace(created.stdout)
	equal(t, "what create says", created.stderr, "")

	job := rpc.JobID(strings.TrimSpace(cli("exec", id, "--background", "-c", "mkfifo /tmp/pipe; echo up; echo $TOKEN >/tmp/pipe; sleep 600").stdout))
	s.awaitOutput(t, "the server is up", job)
	equal(t, "a later command", cli("exec", id, "cat", "/tmp/pipe"), outcome{stdout: "***\n"})
	failed := cli("exec", id, "--background", "absent")
	equal(t, "a background command that cannot start: "+failed.stderr, failed.status, 127)
	contains(t, "new secrets while it runs", cli("update", id, "--no-secrets").stderr, "stop it first")

	equal(t, "stop", cli("stop", id), outcome{})
	equal(t, "the background job", s.wait(t, job).Status, rpc.StatusCancelled)
	contains(t, "info", strings.Join(strings.Fields(cli("info", id).stdout), " "), "state stopped stop cause requested")
	equal(t, "new secrets", cli("update", id, "--secret", "HOST_CANARY"), outcome{})
	again := cli("exec", id, "-c", "echo ${#TOKEN} ${#HOST_CANARY}")
	equal(t, "the secrets' lengths", again.stdout, "0 6\n")
	contains(t, "the notice", again.stderr, "its processes were lost")
	equal(t, "the command after that", cli("exec", id, "true"), outcome{})
}

func TestSandboxExecNamesOnlyTheDenialsAndLimitsOfItsOwnTime(t *testing.T) {
	t.Parallel()
	needPrograms(t, "curl")
	s := serve(t, "")
	succeed(t, s.sandboxCLI(t, "create", "dev", "--allow-host", "a.test", "--cpu-time", "200ms"))
	run := func(script string) outcome { return finish(t, s.sandboxCLI(t, "exec", "dev", "-c", script)) }
	for range 2 {
		contains(t, "a denial", run("curl -s https://b.test").stderr, "b.test:443 was denied")
		equal(t, "the next command", run("true"), outcome{})
	}
	contains(t, "a limit", run("while :; do :; done").stderr, "see --cpu-time of `sandbox create`")
}

func TestTheCommandLineSetsASandboxsExpiryHomeAndForks(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	cli := func(args ...string) outcome { return finish(t, s.sandboxCLI(t, args...)) }
	succeed(t, s.sandboxCLI(t, "create", "dev", "--from", user{}.dir(t), "--cwd", "~", "--on-expiry", "Pause", "--privileged-files"))
	info := strings.Join(strings.Fields(cli("info", "dev").stdout), " ")
	contains(t, "info", info, "on expiry pause")
	contains(t, "info", info, "cwd ~ files privileged")
	equal(t, "a command without a timeout", cli("exec", "dev", "--timeout", "0", "-c", "echo FROM=profile >.bash_profile"), outcome{})
	equal(t, "forks by name", cli("fork", "dev", "one", "two").stdout, "one\ntwo\n")
	contains(t, "names and a count", cli("fork", "dev", "three", "-n", "1").stderr, "not both")
	equal(t, "a login shell", cli("exec", "two", "--login", "-c", "echo $FROM").stdout, "profile\n")
	contains(t, "a login without a string", cli("exec", "two", "--login", "true").stderr, "--login needs --shell")
}
