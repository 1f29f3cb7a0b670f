package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

func (b bench) schedule(p rpc.ScheduleParams) rpc.ScheduleID {
	b.t.Helper()
	p.Workspace = b.id
	if p.Timing == (rpc.Timing{}) {
		p.Timing.At = new(time.Now().Add(24 * time.Hour))
	}
	s, err := b.AddSchedule(b.t.Context(), p)
	check(b.t, err)
	return s.ID
}

func (b bench) history(id rpc.ScheduleID) []rpc.ScheduleRun {
	b.t.Helper()
	page, err := b.ListScheduleRuns(b.t.Context(), rpc.ScheduleRunsParams{ID: id})
	check(b.t, err)
	return page.Runs
}

// byHand returns a run, and its last job.
func (b bench) byHand(id rpc.ScheduleID) (*rpc.ScheduleRun, *rpc.RunJobResult) {
	b.t.Helper()
	run, err := b.RunSchedule(b.t.Context(), id)
	check(b.t, err)
	if len(run.JobIDs) == 0 {
		b.t.Fatal(run.Error)
	}
	job, err := b.Get(b.t.Context(), run.JobIDs[len(run.JobIDs)-1])
	check(b.t, err)
	return run, job
}

func TestAScheduleFiresAsItsOwnerAndIsNobodyElses(t *testing.T) {
	t.Parallel()
	s := serveWithDisks(t)
	cron := func(u user, args ...string) outcome {
		return finish(t, u.runner(t, append([]string{"--socket", s.socket, "cron"}, args...)...))
	}
	succeed(t, alice.runner(t, "--socket", s.socket, "workspace", "create", "w"))
	equal(t, "adding", cron(alice, "add", "tick", "-w", "w", "--every", "1s", "-c", "cat; echo tick >>log").stdout, "tick\n")
	eventually(t, "it has run twice", func() bool { return strings.Count(cron(alice, "runs", "tick").stdout, "succeeded") >= 2 })
	contains(t, "its file", succeed(t, alice.runner(t, "--socket", s.socket, "workspace", "cat", "w", "log")), "tick\ntick\n")
	equal(t, "another's list", strings.Count(cron(bob, "list").stdout, "\n"), 1)
	for _, verb := range []string{"runs", "run", "pause", "resume", "remove"} {
		contains(t, "another's "+verb, cron(bob, verb, "tick").stderr, "there is no schedule")
	}
	contains(t, "another's use of the workspace", cron(bob, "add", "-w", "w", "--every", "1s", "-c", "ls").stderr, "there is no workspace")
}

func TestRunsAreRetriedAndSpendTheBudget(t *testing.T) {
	t.Parallel()
	s := serve(t, "reliability = {provider_backoff_ms = 1, scheduler_retries = 2}\nautonomy.max_actions_per_hour = 6")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	flaky := b.schedule(rpc.ScheduleParams{ID: "flaky", Command: "echo >>tries; test $(wc -l <tries) -ge 3"})
	run, job := b.byHand(flaky)
	equal(t, "one that recovers", fmt.Sprint(run.Status, run.Attempts), "succeeded3")
	trace := decode[struct {
		Schedule string
		Attempt  int
	}](t, string(job.Trace))
	equal(t, "its job's trace", fmt.Sprint(*trace), "{flaky 3}")
	run, job = b.byHand(b.schedule(rpc.ScheduleParams{Command: "sleep 600", TimeoutMS: new(int64(50))}))
	equal(t, "one that times out", fmt.Sprint(run.Status, run.Attempts, job.Status), "failed3timed_out")
	run, _ = b.byHand(flaky)
	equal(t, "the seventh job", fmt.Sprint(run.Status, run.Attempts, run.Error.Code), "policy_denied1policy.rate_limited")
}

func TestARunThatItsDaemonDiedUnderIsNotRepeated(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b.write("log", "")
	id := b.schedule(rpc.ScheduleParams{Command: "echo ran >>log; sleep 600", Timing: rpc.Timing{At: new(time.Now().Add(2 * time.Second))}})
	eventually(t, "it runs", func() bool { return b.read("log") != "" })
	s.daemon.kill(t)
	s.startDaemon(t)
	eventually(t, "it is interrupted", func() bool { return b.history(id)[0].Status == rpc.ScheduleRunInterrupted })
	runs := b.history(id)
	equal(t, "its runs, and the job", fmt.Sprint(len(runs), runs[0].Attempts, s.wait(t, runs[0].JobIDs[0]).Status), "1 1interrupted")
	equal(t, "what it did", b.read("log"), "ran\n")
	equal(t, "scratch directories, with no job since", len(remains(s.store)), 0)
}

// obedient is an agent that makes the calls in its prompt, one a line, and prints how each went.
const obedient = `
import json, os, socket, sys
print(os.environ["KEY"], os.listdir("."))
for line in sys.stdin:
    method, params = line.split(" ", 1)
    params = {"id": os.environ["WORKSPACE_ID"]} | json.loads(params) if method.startswith("workspace") else json.loads(params)
    with socket.socket(socket.AF_UNIX) as s:
        s.connect(os.environ["AGENT_RUNNER_SOCKET"])
        s.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()); s.shutdown(socket.SHUT_WR)
        reply = json.load(s.makefile())
    result = reply.get("result", {})
    print(method, reply.get("error", {}).get("data", result.get("error", {})).get("code", "ok"), result.get("content", ""), sep=":")
`

func TestAnAgentHasOneWorkspaceUnderTheSameChecks(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	key := t.TempDir() + "/key"
	check(t, os.WriteFile(key, []byte("the-operators-key\n"), 0o600))
	config := func(level string) string {
		return fmt.Sprintf("autonomy = {level = %q, allowed_commands = ['echo', 'sleep']}\n[agents.obedient]\nargv = ['python3', '-c', %q]\nsecrets = [{env = 'KEY', file = %q}]\n"+
			"[agents.idle]\nargv = ['sleep', '600']\n[queue]\nmax_concurrent = 1", level, obedient, key)
	}
	s := serve(t, config("supervised"))
	b, other := newBench(t, s.Client, rpc.WorkspaceSettings{}), newBench(t, s.Client, rpc.WorkspaceSettings{})
	b.write("note", "read me")
	obey := func(calls ...string) string {
		run, job := b.byHand(b.schedule(rpc.ScheduleParams{Agent: "obedient", Prompt: strings.Join(calls, "\n")}))
		equal(t, "the run", fmt.Sprint(run.Status, job.Stderr.Text), "succeeded")
		return strings.Join(strings.Split(job.Stdout.Text, "\n"), " ")
	}
	work := []string{`workspace.read {"path": "note"}`, `workspace.write {"path": "new", "content": ""}`, `workspace.exec {"command": "echo"}`, `workspace.exec {"command": "ls"}`}
	equal(t, "its work", obey(work...), "*** [] workspace.read:ok:read me workspace.write:ok: workspace.exec:ok: workspace.exec:policy.command_denied: ")
	owners := s.submit(t, &rpc.RunJobRequest{Workspace: rpc.Workspace{ID: b.id}, Command: rpc.Command{Argv: []string{"sleep", "600"}}})
	jobs, err := s.List(t.Context(), rpc.ListParams{Limit: 2}) // the second is the agent's last command
	check(t, err)
	equal(t, "its own job, and its owner's", obey(`job.get {"job_id": "`+string(jobs.Jobs[1].JobID)+`"}`, `job.cancel {"job_id": "`+string(owners)+`"}`),
		"*** [] job.get:policy.command_denied: job.cancel:not_found: ")
	equal(t, "that one", s.get(t, owners).Status.Terminal(), false)
	_, err = s.Cancel(t.Context(), owners)
	check(t, err)
	elsewhere := `{"id": "` + string(other.id) + `", `
	beyond := []string{
		`workspace.read ` + elsewhere + `"path": "note"}`, `workspace.exec ` + elsewhere + `"command": "echo"}`, `workspace.git ` + elsewhere + `"operation": "status"}`,
		`workspace.write ` + elsewhere + `"path": "x", "content": ""}`, `workspace.exec {"command": "ls", "policy": {"allowed_commands": []}}`,
		`workspace.exec {"command": "echo", "secrets": [{"env": "BASH_ENV", "value": "note"}]}`, `workspace.update {}`, `workspace.delete {}`, `workspace.fork {}`, `job.list {}`, `job.run {}`, `schedule.list {}`, `system.reload {}`, `system.gc {}`,
	}
	equal(t, "refusals of all else", strings.Count(obey(beyond...), ":unauthorized:"), len(beyond))

	narrow := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: &rpc.Policy{WritePolicy: rpc.WriteReadOnly}, Limits: &rpc.Limits{TimeoutMS: new(int64(50))}})
	_, job := narrow.byHand(narrow.schedule(rpc.ScheduleParams{Agent: "obedient", Prompt: work[1] + "\n" + `workspace.exec {"command": "sleep 60", "timeout": 100}`}))
	equal(t, "under a workspace's settings", job.Stdout.Text, "*** []\nworkspace.write:policy.read_only:\nworkspace.exec:run.timed_out:\n")

	idle := b.schedule(rpc.ScheduleParams{Agent: "idle", Prompt: "wait", Timing: rpc.Timing{EveryMS: 1000}})
	eventually(t, "no command can join an agent in its jail", func() bool {
		runs := b.history(idle)
		if len(runs) == 0 || len(runs[len(runs)-1].JobIDs) == 0 {
			return false
		}
		_, err := s.Exec(t.Context(), rpc.ExecParams{JobID: runs[len(runs)-1].JobIDs[0], Command: rpc.Command{Argv: []string{"echo"}}}, rpc.Events{})
		return rpc.CodeOf(err) == rpc.CodeUnauthorized
	})

	shell := b.schedule(rpc.ScheduleParams{Command: "echo"})
	s.configure(t, config("readonly")+"\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	equal(t, "its work at the level readonly", obey(work...),
		"*** [] workspace.read:ok:read me workspace.write:policy.read_only: workspace.exec:policy.read_only: workspace.exec:policy.read_only: ")
	run, _ := b.byHand(shell)
	contains(t, "a shell job at that level", run.Error.Message, "blocked by security policy: the autonomy level is readonly")
}

func TestAnAgentKeepsItsCommandsInADrain(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	s := serve(t, fmt.Sprintf("[agents.a]\nargv = ['python3', '-c', %q]\nenv = {KEY = 'k'}\nlimits = {timeout_ms = 90000}\n[queue]\ndrain_seconds = 90", obedient))
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	_, err := s.AddSchedule(t.Context(), rpc.ScheduleParams{Workspace: b.id, Agent: "a", Prompt: "p", Timing: rpc.Timing{Expr: "@daily"}, TimeoutMS: new(int64(90_001))})
	equal(t, "a timeout above the agent's", rpc.CodeOf(err), rpc.CodeLimitExceeded)
	b.write("log", "")
	id := b.schedule(rpc.ScheduleParams{Agent: "a", Timing: rpc.Timing{At: new(time.Now().Add(time.Second))},
		Prompt: `workspace.exec {"command": "echo one >>log; until test -e go; do sleep 0.05; done"}` + "\n" + `workspace.exec {"command": "echo two >>log"}`})
	eventually(t, "its first command runs", func() bool { return b.read("log") != "" })
	check(t, s.daemon.cmd.Process.Signal(syscall.SIGTERM))
	eventually(t, "others' jobs are refused", func() bool {
		_, err := s.Run(t.Context(), script("true"))
		return err != nil
	})
	b.write("go", "")
	check(t, s.daemon.wait())
	s.startDaemon(t)
	equal(t, "its work, and the run", b.read("log")+string(b.history(id)[0].Status), "one\ntwo\nsucceeded")
}
