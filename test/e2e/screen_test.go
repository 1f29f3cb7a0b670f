package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// ordinaryCommands maps commands that the screen refuses under @dev to what they print.
var ordinaryCommands = map[string]string{
	"printf 'a\\n' | nl -w1 -s:": "1:a\n",
	"uname -s":                   "Linux\n",
	"seq -s, 3":                  "1,2,3\n",
	`dir=$(mktemp -d); touch "$dir/f"; ls "$dir"`:                   "f\n",
	"grep -c ^root: /etc/passwd":                                    "1\n",
	"ls /usr/bin | grep -x env":                                     "env\n",
	"df / | wc -l":                                                  "2\n",
	"ls .. | grep -x workspace":                                     "workspace\n",
	`export PATH=~/tools:$PATH; echo "${PATH%%:*}"`:                 "/home/job/tools\n",
	"LD_LIBRARY_PATH=out printenv LD_LIBRARY_PATH":                  "out\n",
	"program=echo; $program chosen":                                 "chosen\n",
	"dd if=/dev/zero bs=7 count=1 status=none | wc -c":              "7\n",
	"echo 'echo built' >build; chmod +x build; ./build":             "built\n",
	"echo 'echo piped' | sh":                                        "piped\n",
	"wc -l <<'END'\n" + strings.Repeat("some text\n", 9000) + "END": "9000\n",
}

func TestExecRunsOrdinaryCommandsUnlessItIsStrict(t *testing.T) {
	t.Parallel()
	needPrograms(t, "bash")
	s := serve(t, "")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	exec := func(args ...string) outcome {
		return finish(t, user{}.runner(t, append([]string{"exec", "--socket", s.socket}, args...)...))
	}
	for text, want := range ordinaryCommands {
		for _, where := range []string{"--no-workspace", "--workspace=" + string(b.id)} {
			ran := exec(where, "-c", text)
			equal(t, fmt.Sprintf("%.40q", text), ran.stdout+ran.stderr, want)
		}
		strict := exec("--no-workspace", "--allow-command", "@dev", "-c", text)
		if !strings.Contains(strict.stderr, "(rule ") && !strings.Contains(strict.stderr, "more than 4096 bytes") {
			t.Errorf("under @dev, %.40q gave %+v", text, strict)
		}
	}

	host := strings.TrimSpace(exec("--no-workspace", "--detach", "sleep", "600").stdout)
	equal(t, "beside a job", exec("--in", host, "-e", "A=b", "-c", "ls /usr >/dev/null && echo $A").stdout, "b\n")
	_, err := s.Cancel(t.Context(), rpc.JobID(host))
	check(t, err)
}

func TestAnUnscreenedStringGoesToBashAsItIs(t *testing.T) {
	t.Parallel()
	needPrograms(t, "bash")
	s := serve(t, "")
	unscreened := func(text string) *rpc.RunJobRequest {
		return &rpc.RunJobRequest{Command: rpc.Command{Shell: text, Env: map[string]string{"ANY": "set"}}, Policy: rpc.Policy{Screen: new(false)}}
	}
	broken := s.wait(t, s.submit(t, unscreened("echo $ANY\necho 'a")))
	equal(t, "a string that does not parse", fmt.Sprint(broken.Stdout.Text, *broken.ExitCode), "set\n2")
	contains(t, "what bash says", broken.Stderr.Text, "unexpected EOF")
	equal(t, "the decision", broken.PolicyDecision.Messages[0], "command.shell was not screened")

	longest := "echo fits #" + strings.Repeat("x", 131_071-len("echo fits #"))
	equal(t, "the longest string", s.wait(t, s.submit(t, unscreened(longest))).Stdout.Text, "fits\n")
	_, err := s.Submit(t.Context(), unscreened(longest+"x"))
	contains(t, "a longer one", fmt.Sprint(err), "command.shell: more than 131071 bytes")

	outside := s.wait(t, s.submit(t, unscreened("ls -d /usr")))
	replayed, err := s.Replay(t.Context(), outside.JobID)
	check(t, err)
	equal(t, "a replay", fmt.Sprint(replayed.Stdout.Text, *replayed.Replay.Matches), "/usr\ntrue")

	for config, want := range map[string]rpc.Code{
		"autonomy.screen = 'always'":          rpc.CodePathDenied,
		"autonomy.allowed_commands = ['cat']": rpc.CodeCommandDenied,
		"autonomy.blocked_commands = ['ls']":  rpc.CodeBlocked,
		"autonomy.blocked_commands = ['cat']": "",
		"policy.denied_env = ['ANY']":         rpc.CodeEnvDenied,
	} {
		s.configure(t, config)
		check(t, s.Reload(t.Context()))
		equal(t, config, s.outcomeOf(t, unscreened("ls -d /usr")), want)
	}
}

func TestAWorkspacesScreenIsTheDefaultOfItsJobs(t *testing.T) {
	t.Parallel()
	needPrograms(t, "bash")
	s := serve(t, "")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: &rpc.Policy{Screen: new(false)}, Env: map[string]string{"OWN": "own"}})
	equal(t, "workspace.exec", b.sh("ls -d /usr"), "/usr\n")
	_, scheduled := b.byHand(b.schedule(rpc.ScheduleParams{Command: "ls -d /usr"}))
	equal(t, "a schedule", scheduled.Stdout.Text, "/usr\n")

	r := &rpc.RunJobRequest{Workspace: rpc.Workspace{ID: b.id}, Command: rpc.Command{Shell: "echo $OWN $MORE", Env: map[string]string{"MORE": "more"}}}
	equal(t, "a variable beside the workspace's", s.wait(t, s.submit(t, r)).Stdout.Text, "own more\n")
	r.Policy.AllowedEnv = []string{}
	equal(t, "one that a list lacks", s.outcomeOf(t, r), rpc.CodeEnvDenied)
	r.Command, r.Policy = rpc.Command{Shell: "ls -d /usr"}, rpc.Policy{Screen: new(true)}
	equal(t, "a request that wants the screen", s.outcomeOf(t, r), rpc.CodePathDenied)
}

func TestATerminalGetsTheHighestTimeoutThatIsAllowed(t *testing.T) {
	t.Parallel()
	s := serve(t, "limits.timeout_ms = 7200000")
	for id, test := range map[string]struct{ flags, want string }{
		"terminal": {"-t", "7200000"}, "chosen": {"-t --timeout 9s", "9000"}, "plain": {"", "120000"},
	} {
		args := append([]string{"exec", "--socket", s.socket, "--no-workspace", "--job-id", id}, strings.Fields(test.flags+" true")...)
		succeed(t, user{}.runner(t, args...))
		contains(t, id, user{}.sh(t, filepath.Join(s.store, "runs", id), "cat request.json"), `"timeout_ms": `+test.want+",")
	}
}
