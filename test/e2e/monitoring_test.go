package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestADenialOnEachTransportIsInTheAuditLog(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	agent := fmt.Sprintf("[agents.a]\nargv = ['python3', '-c', %q]\nenv = {KEY = 'k'}\n", obedient)
	s := serve(t, agent, "--addr", "127.0.0.1:0")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	scheduled, key := b.schedule(rpc.ScheduleParams{Command: "cat schedule"}), s.newKey(t, "-w", string(b.id))
	s.configure(t, "autonomy.blocked_commands = ['cat']\n"+agent)
	check(t, s.Reload(t.Context()))

	denied := b.try("cat socket '\x1b[2J\u009b\u202e\n'")
	key.expect(200, "/workspaces/"+string(b.id)+"/exec", `{"command":"cat http","trace":{"gateway":"g"}}`)
	pipeToMCP(t, "/", toolCall("workspace_exec", `{"command":"cat mcp"}`), "--socket", s.socket, "--workspace", string(b.id))
	b.byHand(scheduled)
	b.byHand(b.schedule(rpc.ScheduleParams{Agent: "a", Prompt: `workspace.exec {"command": "cat agent"}`}))
	finish(t, user{}.runner(t, "--store-dir", s.store, "exec", "--no-workspace", "--screen", "-c", "sudo embedded"))
	audit := func(flags ...string) string {
		return succeed(t, user{}.runner(t, append([]string{"--socket", s.socket, "audit"}, flags...)...))
	}
	for _, transport := range []string{"socket", "http", "mcp", "schedule", "agent", "embedded"} {
		e, caller := decode[rpc.AuditEntry](t, audit("--door", transport, "--outcome", "deny", "--json")), strconv.Itoa(os.Geteuid())
		if transport == "http" {
			caller = key.id()
			equal(t, "its trace", string(e.Trace), `{"gateway":"g"}`)
		}
		equal(t, transport, fmt.Sprint(e.Caller, " ", e.Code, " ", strings.Fields(e.Command[2])[1], " ", e.PolicyVersion[:7]), caller+" policy.blocked "+transport+" sha256:")
	}
	contains(t, "a job's", audit("--job-id", string(denied.JobID), "--json"), denied.PolicyDecision.PolicyVersion)

	key.expect(403, "/workspaces/"+string(b.id)+"/files/download?path=.env", "")
	b.write("note", "its content")
	b.sh("ls note")
	bearer{t, key.url, key.id() + "_wrong"}.expect(401, "/v1/jobs", "")
	last := regexp.MustCompile(`job_\w+| +`).ReplaceAllString(audit("-n", "5", "--since", "1h"), " ")
	for _, row := range []string{"http workspace.read deny policy.path_denied", "socket workspace.write allow", " allow ", " exit 0 ", "http authenticate deny unauthorized - " + key.id()} {
		before, after, found := strings.Cut(last, row)
		last = after
		if !found {
			t.Fatalf("no %q in\n%s", row, before)
		}
	}
	file, err := os.ReadFile(s.store + "/audit/00000001.jsonl")
	check(t, err)
	jobs := succeed(t, user{}.runner(t, "--socket", s.socket, "jobs", "--json"))
	for what, text := range map[string]string{"the file": string(file), "the table": audit(), "its JSON": audit("--json"), "the jobs' JSON": jobs} {
		if !strings.Contains(text, "202e") || strings.Contains(text, "its content") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("%s: %q", what, text)
		}
	}
}

func TestACallerSeesOnlyItsOwnDecisions(t *testing.T) {
	t.Parallel()
	s := serveWithHelper(t, "")
	alice.run(t, script("true"), "--socket", s.socket)
	lines := func(u user, flags ...string) int {
		return strings.Count(succeed(t, u.runner(t, append([]string{"--socket", s.socket, "audit", "--json"}, flags...)...)), "\n")
	}
	equal(t, "its own, another's, by name, and root's", fmt.Sprint(lines(alice), lines(bob), lines(bob, "--caller", fmt.Sprint(alice.uid)), lines(user{})), "2 0 0 2")
}

func TestTheMetricsCountAndAreWellFormed(t *testing.T) {
	t.Parallel()
	s := serveWithHelper(t, "[pool]\nsize = 1")
	metrics := func() string { return succeed(t, user{}.runner(t, "--socket", s.socket, "metrics")) }
	ran := 0
	eventually(t, "a job gets a warm sandbox", func() bool {
		s.run(t, script("true"))
		ran++
		return strings.Contains(metrics(), `agent_runner_pool_requests_total{result="hit"} 1`)
	})
	s.run(t, &rpc.RunJobRequest{Command: rpc.Command{Argv: []string{"sh"}}})
	s.configure(t, "[queue]\nmax_concurrent = 1\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	s.submitRunning(t, "sleep 600")
	s.submit(t, script("true"))
	text := metrics()
	for _, line := range []string{
		fmt.Sprint(`jobs_total{backend="local_process",status="completed"} `, ran), `jobs_total{backend="local_process",status="policy_denied"} 1`,
		`denials_total{code="policy.shell_denied",door="socket"} 1`, "queue_depth 1", "jobs_running 1", fmt.Sprint(`job_phase_seconds_count{phase="run"} `, ran),
	} {
		contains(t, "the metrics", text, "\nagent_runner_"+line+"\n")
	}
	t.Run("promtool", func(t *testing.T) {
		promtool, err := exec.LookPath("promtool")
		if err != nil {
			t.Skip("promtool is not on PATH")
		}
		overHTTP := fetch(t, serve(t, "", "--addr", "127.0.0.1:0").url(t)+"/metrics", "").body
		contains(t, "over HTTP", overHTTP, "agent_runner_queue_depth 0")
		for _, text := range []string{text, overHTTP} {
			cmd := user{}.command(t, promtool, "check", "metrics")
			cmd.Stdin = strings.NewReader(text)
			equal(t, "its findings", finish(t, cmd), outcome{})
		}
	})
}
