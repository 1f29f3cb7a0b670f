package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// A bench is a persistent workspace that a test works in.
type bench struct {
	*rpc.Client
	t  *testing.T
	id rpc.WorkspaceID
}

func newBench(t *testing.T, client *rpc.Client, s rpc.WorkspaceSettings) bench {
	t.Helper()
	info, err := client.CreateWorkspace(t.Context(), rpc.WorkspaceParams{WorkspaceSettings: s})
	check(t, err)
	return bench{client, t, info.ID}
}

var anyProgram = &rpc.Policy{AllowedCommands: []string{rpc.AnyCommand}}

func (b bench) try(command string) *rpc.RunJobResult {
	b.t.Helper()
	r, err := b.WorkspaceExec(b.t.Context(), rpc.WorkspaceExecParams{ID: b.id, Command: command}, rpc.Events{})
	check(b.t, err)
	return r
}

func (b bench) succeeded(r *rpc.RunJobResult) string {
	b.t.Helper()
	if r.Backend == rpc.Firecracker { // several of these in silence would pass for a hung test host
		b.t.Logf("%.40q took %d s", r.Command.Argv, r.DurationMS/1000)
	}
	if r.Error != nil || r.ExitCode == nil || *r.ExitCode != 0 {
		b.t.Fatalf("%q: %s, %v\n%s%s", r.Command.Argv, r.Status, r.Error, r.Stdout.Text, r.Stderr.Text)
	}
	return r.Stdout.Text
}

func (b bench) sh(command string) string {
	b.t.Helper()
	return b.succeeded(b.try(command))
}

func (b bench) git(operation string, args ...string) {
	b.t.Helper()
	r, err := b.WorkspaceGit(b.t.Context(), rpc.WorkspaceGitParams{ID: b.id, Operation: operation, Args: args})
	check(b.t, err)
	b.succeeded(r)
}

func (b bench) write(path, text string) {
	b.t.Helper()
	_, err := b.WriteFile(b.t.Context(), rpc.WriteParams{ID: b.id, Path: path, Content: &text})
	check(b.t, err)
}

func (b bench) read(path string) string {
	b.t.Helper()
	content, err := b.ReadFile(b.t.Context(), rpc.ReadParams{ID: b.id, Path: path})
	check(b.t, err)
	return *content.Content
}

// eachKindOfDaemon gives test a daemon for each way that a jail can have a workspace.
func eachKindOfDaemon(t *testing.T, test func(t *testing.T, s *service)) {
	t.Helper()
	for name, start := range map[string]func(*testing.T) *service{
		"on a volume":  serveWithDisks,
		"as this user": func(t *testing.T) *service { t.Helper(); needUserNamespaces(t, user{}); return serve(t, "") },
		"as a plain user": func(t *testing.T) *service {
			t.Helper()
			needRoot(t)
			needUserNamespaces(t, alice)
			return newService(t, alice, "").startDaemon(t)
		},
		"reduced, by copy": func(t *testing.T) *service { t.Helper(); return serveByCopy(t, "") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, start(t))
		})
	}
}

func TestAProjectIsWorkedOnAcrossARestart(t *testing.T) {
	needPrograms(t, "git", "python3")
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		workOnAProject(t, s.Client, rpc.LocalProcess, func() {
			s.daemon.kill(t)
			if s.helper != nil {
				s.helper.kill(t)
				s.startHelper(t)
			}
			s.startDaemon(t)
		})
	})
}

// awkward makes what a plain copy would get wrong, and describeAwkward prints it.
const (
	awkward = `python3 -m venv --without-pip .venv && mkdir -p ~/go/mod/pkg && echo cached >~/go/mod/pkg/file && chmod -R a-w ~/go/mod &&
		echo one >linked && ln linked .venv/linked && echo KEY=1 >.env && chmod 600 .env`
	describeAwkward = `.venv/bin/python -c 'import sys; print(sys.prefix != sys.base_prefix)' && stat -c '%a %h' ~/go/mod/pkg linked .env && cat .env ~/go/mod/pkg/file`
	awkwardIntact   = "True\n555 2\n644 2\n600 1\nKEY=1\ncached\n"
)

// workOnAProject edits, tests, commits, checkpoints, breaks and restores a project.
func workOnAProject(t *testing.T, client *rpc.Client, kind rpc.BackendKind, restart func()) {
	t.Helper()
	b := newBench(t, client, rpc.WorkspaceSettings{
		Policy: anyProgram, Backend: &rpc.Backend{Kind: kind}, GitName: new("Test Agent"), GitEmail: new("agent@example.org"), QuotaMB: new(int64(64)),
	})
	b.write("src/calc.py", "def add(a, b): return a - b\n")
	b.write("test_calc.py", "from src.calc import add\nassert add(2, 1) == 3\nprint('passed')\n")
	b.write(".gitignore", ".venv\n.env\n")
	fixed := b.try("git init -q && ! python3 test_calc.py 2>/dev/null && sed -i 's/a - b/a + b/' src/calc.py && python3 test_calc.py && " + awkward)
	equal(t, "the fix", b.succeeded(fixed)+fmt.Sprint(fixed.Changes), "passed\n[{linked added} {src/calc.py modified}]")
	diff, err := b.Diff(t.Context(), fixed.JobID)
	check(t, err)
	contains(t, "its patch", diff.Patch, "-def add(a, b): return a - b\n+def add(a, b): return a + b\n")
	b.git("add", "-A")
	b.git("commit", "-m", "Add")
	_, err = b.CreateCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id, Checkpoint: "good"})
	check(t, err)

	b.sh("echo broken >src/calc.py; chmod -R u+w ~/go; rm -rf .git .venv .env ~/go; echo junk >junk; mkdir -m 0 closed")
	restart()
	equal(t, "after the restart", b.read("src/calc.py"), "broken\n")
	_, err = b.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
	check(t, err)
	const verify = "python3 test_calc.py && git status --short && git log --format='%an <%ae> %s' && " + describeAwkward
	const want = "passed\nTest Agent <agent@example.org> Add\n" + awkwardIntact
	equal(t, "after the restore", b.sh(verify), want)

	fork, err := b.ForkWorkspace(t.Context(), rpc.ForkParams{ID: b.id})
	check(t, err)
	other := bench{client, t, fork.ID}
	equal(t, "the fork", other.sh(verify+" && echo two >>linked && cat .venv/linked"), want+"one\ntwo\n")
	equal(t, "the original", b.read("linked"), "one\n")
	for _, id := range []rpc.WorkspaceID{b.id, other.id} {
		check(t, b.DeleteWorkspace(t.Context(), id))
	}
}

func TestTheQuotaHoldsAndAFullWorkspaceCanBeTidied(t *testing.T) {
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram, QuotaMB: new(int64(8))})
		b.write("kept", "kept")
		_, err := b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: "large", Data: make([]byte, 9<<20)})
		equal(t, "a write that is too large", rpc.CodeOf(err), rpc.CodeQuotaExceeded)

		// Without a volume or a copy, it is the watch that ends this.
		filling := b.try("for i in $(seq 40); do head -c 256K /dev/urandom >~/part$i; head -c 256K /dev/urandom >part$i || exit; done; [ $HOME != /home/job ] || sleep 100")
		equal(t, "the command that fills it", fmt.Sprint(codeOf(filling), filling.LimitsHit, filling.Status), "workspace.quota_exceeded[disk]completed")
		info, err := b.WorkspaceInfo(t.Context(), b.id)
		check(t, err)
		if info.Quota == "loop_ext4" && info.UsedBytes > 10<<20 {
			t.Errorf("a volume of 8 MiB holds %d bytes", info.UsedBytes)
		}
		if filling.Isolation.Filesystem != "landlock" { // whose copy was copied out only as far as it fitted
			equal(t, "an exec process", codeOf(b.try("touch more")), rpc.CodeQuotaExceeded)
		}
		b.sh("du -s . && rm -f part* ~/part*")
		equal(t, "after tidying", b.sh("touch more && cat kept"), "kept")

		_, err = b.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: b.id, WorkspaceSettings: rpc.WorkspaceSettings{QuotaMB: new(int64(32))}})
		check(t, err)
		equal(t, "with a larger quota", b.sh("head -c 20M /dev/zero >large && cat kept"), "kept")
		if info.Quota == "loop_ext4" {
			b.write("noise", strings.Repeat("noise", 1<<20))
			_, err = b.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: b.id, WorkspaceSettings: rpc.WorkspaceSettings{QuotaMB: new(int64(1))}})
			equal(t, "a quota below what it holds", rpc.CodeOf(err)+rpc.Code(b.read("kept")), rpc.CodeQuotaExceeded+"kept")
			check(t, b.DeleteWorkspace(t.Context(), b.id))
			left, _ := filepath.Glob(s.helperHome + "/state/volumes/*")
			equal(t, "volumes that are left", len(left), 0)
		}
	})
}

// takeTurns has jobs on copies append to one file at once. None may lose another's line.
func takeTurns(b bench, jobs int) {
	var all sync.WaitGroup
	for range jobs {
		all.Go(func() { b.try("echo line >>log; sleep 0.05") })
	}
	all.Wait()
	equal(b.t, "the log", b.read("log"), strings.Repeat("line\n", jobs))
}

func TestJobsShareAWorkspaceAtOnce(t *testing.T) {
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
		if b.try("true").Isolation.Filesystem == "landlock" {
			takeTurns(b, 4)
			return
		}
		r := script("echo up; until [ -e ping ]; do sleep 0.01; done; cat ping >pong; sleep 600")
		r.Workspace.ID = b.id
		server := openSession(t, s.Client, r)
		server.sees("up")
		b.write("ping", "hello")
		equal(t, "another job", b.sh("until [ -s pong ]; do sleep 0.01; done; cat pong; echo ' again' >>pong"), "hello")
		equal(t, "an exec process", server.exec("cat pong; echo $WORKSPACE_ID").Stdout.Text, "hello again\n"+string(b.id)+"\n")
		equal(t, "deleting it meanwhile", rpc.CodeOf(b.DeleteWorkspace(t.Context(), b.id)), rpc.CodeConflict)
	})
}

func TestAWorkspacesDefaultsEnvironmentAndBounds(t *testing.T) {
	s := serveWithDisks(t)
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Env: map[string]string{"COLOUR": "blue"}, Limits: &rpc.Limits{MaxOpenFiles: new(int64(99))}})
	env := b.sh("env; ulimit -n")
	for _, want := range []string{
		"COLOUR=blue", "WORKSPACE_ID=" + string(b.id), "HOME=/home/job", "LANG=C.UTF-8", "GIT_CONFIG_GLOBAL=/home/job/.gitconfig", "npm_config_cache=/home/job/.npm",
		"PYTHONDONTWRITEBYTECODE=1", "PYTHONUNBUFFERED=1", "GIT_TERMINAL_PROMPT=0", "PAGER=cat", "GIT_EDITOR=true", "99",
	} {
		contains(t, "the environment", "\n"+env, "\n"+want+"\n")
	}
	equal(t, "NODE_ENV, which changes what a build makes", strings.Contains(env, "NODE_ENV"), false)
	equal(t, "a program outside @dev", codeOf(b.try("perl -v")), rpc.CodeCommandDenied)
	flood := b.try(`awk 'BEGIN { for (i = 0; i < 99999; i++) print i }' | tee /dev/stderr`)
	if out, errs := len(flood.Stdout.Text), len(flood.Stderr.Text); out > 100_000 || out < 99_900 || errs > 50_000 || errs < 49_900 {
		t.Errorf("it kept %d and %d bytes", out, errs)
	}
	_, err := b.WorkspaceExec(t.Context(), rpc.WorkspaceExecParams{ID: b.id, Command: "true", Timeout: 301}, rpc.Events{})
	equal(t, "a long timeout", rpc.CodeOf(err), rpc.CodeLimitExceeded)
	slow, err := b.WorkspaceExec(t.Context(), rpc.WorkspaceExecParams{ID: b.id, Command: "echo done >work; sleep 100", Timeout: 0.3}, rpc.Events{})
	check(t, err)
	equal(t, "a short one", string(slow.Status)+" "+b.read("work"), "timed_out done\n")

	reading := b.try("cat work; echo $COLOUR; rm work")
	replayed, err := b.Replay(t.Context(), reading.JobID)
	check(t, err)
	equal(t, "a replay, on a copy of what the job found", fmt.Sprint(replayed.Stdout.Text, *replayed.Replay.Matches), "done\nblue\ntrue")
	closed, err := b.WorkspaceExec(t.Context(), rpc.WorkspaceExecParams{ID: b.id, Command: "touch new", Policy: rpc.Policy{WritePolicy: rpc.WriteReadOnly}}, rpc.Events{})
	check(t, err)
	contains(t, "a read-only job", closed.Stderr.Text, "Read-only file system")
	b.sh("mkdir locked; echo x >locked/in; chmod 0 locked .")
	equal(t, "a job after one that locked everything", b.sh("chmod 755 locked; cat locked/in"), "x\n")

	for _, args := range [][]string{{"info", string(b.id)}, {"exec", string(b.id), "true"}, {"delete", string(b.id)}} {
		o := finish(t, alice.runner(t, append([]string{"workspace", "--socket", s.socket}, args...)...))
		contains(t, "another caller's "+args[0], o.stderr, "there is no workspace")
	}
	for want, p := range map[rpc.Code]rpc.WorkspaceParams{
		rpc.CodeConflict: {ID: b.id}, rpc.CodeInvalid: {ID: "../up"},
		rpc.CodeLimitExceeded: {WorkspaceSettings: rpc.WorkspaceSettings{QuotaMB: new(int64(1 << 30))}},
	} {
		_, err := b.CreateWorkspace(t.Context(), p)
		equal(t, fmt.Sprintf("creating %+v", p), rpc.CodeOf(err), want)
	}
}

func TestWritesGitAndCommandsShareTheLevelAndTheBudget(t *testing.T) {
	needPrograms(t, "git")
	s := serve(t, "[autonomy]\nmax_actions_per_hour = 4")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	write := func(path string) rpc.Code {
		_, err := b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: path, Content: new("")})
		return rpc.CodeOf(err)
	}
	equal(t, "a refused write, which costs nothing", write("../out"), rpc.CodePathDenied)
	b.write("a", "text")
	b.sh("git init -q")
	b.git("status")
	b.write("b", "")
	equal(t, "the fifth action", fmt.Sprint(write("c"), " ", codeOf(b.try("true"))), "policy.rate_limited policy.rate_limited")
	v, err := s.Validate(t.Context(), script("true"))
	check(t, err)
	equal(t, "what validating says", v.Error.Code, rpc.CodeRateLimited)

	s.configure(t, "[autonomy]\nlevel = 'readonly'")
	check(t, s.Reload(t.Context()))
	_, errRestore := b.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
	for what, code := range map[string]rpc.Code{
		"a write": write("c"), "a command": codeOf(b.try("true")), "a restore": rpc.CodeOf(errRestore),
		"a removal": rpc.CodeOf(b.RemoveFile(t.Context(), rpc.RemoveParams{ID: b.id, Path: "a"})), "a deletion": rpc.CodeOf(b.DeleteWorkspace(t.Context(), b.id)),
	} {
		equal(t, what+" at the level readonly", code, rpc.CodeReadOnly)
	}
	equal(t, "a read", b.read("a"), "text")
}

func TestWhatACrashLeftOfAWorkspaceIsClearedAway(t *testing.T) {
	s := serveWithDisks(t)
	b := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(1))})
	dir := s.store + "/callers/0/workspaces/"
	check(t, os.Rename(dir+string(b.id), dir+".gone-crashed"))
	newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(1))})
	equal(t, "directories and volumes", user{}.sh(t, "/", "ls -A "+dir+" | wc -l; ls "+s.helperHome+"/state/volumes | wc -l"), "1\n1\n")
}

func TestARestoreThatWouldNotFitChangesNothing(t *testing.T) {
	b := newBench(t, serveWithDisks(t).Client, rpc.WorkspaceSettings{QuotaMB: new(int64(64))})
	resize := func(quotaMB int64) {
		_, err := b.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: b.id, WorkspaceSettings: rpc.WorkspaceSettings{QuotaMB: &quotaMB}})
		check(t, err)
	}
	b.sh("head -c 15M /dev/urandom >large; echo old >text")
	_, err := b.CreateCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
	check(t, err)
	b.sh("rm large; echo new >text; echo added >added")
	resize(8)
	_, err = b.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
	equal(t, "the restore", fmt.Sprint(rpc.CodeOf(err), " ", b.sh("cat *")), "workspace.quota_exceeded added\nnew\n")

	resize(16)
	b.try("cat /dev/urandom >junk")
	_, err = b.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
	check(t, err)
	equal(t, "one that just fits, over a full workspace", b.sh("ls; cat text"), "large\ntext\nold\n")
}

func serveByCopy(t *testing.T, config string) *service {
	t.Helper()
	needLandlock(t)
	return serve(t, "jail.isolation = 'reduced'\n"+config)
}

func TestACopyPastTheQuotaLosesOnlyWhatIsNewAndDoesNotFit(t *testing.T) {
	b := newBench(t, serveByCopy(t, "").Client, rpc.WorkspaceSettings{Policy: anyProgram, QuotaMB: new(int64(8))})
	b.sh("head -c 5M /dev/urandom >~/data; echo old >text")
	b.sh("mv ~/data .")
	r := b.try("head -c 4M /dev/urandom >a-new; mv data z-moved; echo new >text; echo note >~/note")
	contains(t, "the job's error", fmt.Sprint(codeOf(r), r.Error), `first "a-new"`)
	equal(t, "what is kept", b.sh("ls; wc -c <z-moved; cat text ~/note"), "text\nz-moved\n5242880\nnew\nnote\n")
}

func TestAJobThatWaitsForItsTurnHoldsNoSlotAndKeepsItsPlace(t *testing.T) {
	s := serveByCopy(t, "[queue]\nmax_concurrent = 2")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
	var ids []rpc.JobID
	for _, text := range []string{"echo up; sleep 600", "echo 1 >>log", "echo 2 >>log", "echo 3 >>log"} {
		r := script(text)
		r.Workspace.ID = b.id
		ids = append(ids, s.submit(t, r))
	}
	s.awaitOutput(t, "the first has begun", ids[0])
	equal(t, "a job elsewhere", s.run(t, script("true")).Status, rpc.StatusCompleted)
	impatient, err := b.WorkspaceExec(t.Context(), rpc.WorkspaceExecParams{ID: b.id, Command: "true", Timeout: 0.1}, rpc.Events{})
	check(t, err)
	contains(t, "a command's error", fmt.Sprint(impatient.Error), "still with job "+string(ids[0]))
	_, err = s.Cancel(t.Context(), ids[0])
	check(t, err)
	equal(t, "the others' order", b.sh("cat log"), "1\n2\n3\n")
}

func TestAWatchedQuotaCountsClosedDirectoriesAndNoHoles(t *testing.T) {
	needRoot(t)
	b := newBench(t, newService(t, alice, "").startDaemon(t).Client, rpc.WorkspaceSettings{Policy: anyProgram, QuotaMB: new(int64(8))})
	b.sh("truncate -s 100M holes")
	equal(t, "filling a closed directory", codeOf(b.try("mkdir -m 300 drop; head -c 9M /dev/zero >drop/x")), rpc.CodeQuotaExceeded)
}
