package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func (s *service) box(t *testing.T, settings rpc.SandboxSettings) box {
	t.Helper()
	return site{Client: s.Client}.box(t, settings)
}

// lasting returns a sandbox that its test does not delete.
func (s *service) lasting(t *testing.T, p rpc.SandboxParams) box {
	t.Helper()
	info, err := s.CreateSandbox(t.Context(), p)
	check(t, err)
	return box{s.Client, t, info.ID}
}

// outlives checks that a sandbox loses its processes and keeps its files through an event.
func (b box) outlives(what string, cause rpc.StopCause, event func()) {
	b.t.Helper()
	b.sh("echo " + what + " >f; echo " + what + " >~/g; sleep 9500 & echo $! >pid")
	event()
	eventually(b.t, "the sandbox has stopped after "+what, func() bool { return b.info().State == rpc.SandboxStopped })
	equal(b.t, "the cause after "+what, b.info().StopCause, cause)
	r := b.exec(shell("cat f ~/g"))
	equal(b.t, "the files after "+what, fmt.Sprint(r.Stdout.Text, r.Error), what+"\n"+what+"\n<nil>")
	contains(b.t, "the notice after "+what, r.Notice, "processes were lost")
	eventually(b.t, "its old process has gone", func() bool { return len(hostProcesses("sleep", "9500")) == 0 })
}

func TestASandboxOutlivesEachOfOurProcesses(t *testing.T) {
	s := serveWithDisks(t)
	b := s.lasting(t, rpc.SandboxParams{})
	b.outlives("a restart of both", rpc.StopShutdown, func() {
		running := b.background("read")
		s.daemon.stop(t)
		s.helper.stop(t)
		s.startHelper(t)
		s.startDaemon(t)
		equal(t, "a command in the background", b.wait(running).Status, rpc.StatusInterrupted)
	})
	b.outlives("a crash of both", rpc.StopCrash, func() {
		running := b.background("read")
		s.daemon.kill(t)
		s.helper.kill(t)
		s.startHelper(t)
		r := s.startDaemon(t).wait(t, running)
		equal(t, "a command in the background", fmt.Sprint(r.Status, r.SandboxID), "interrupted"+string(b.id))
	})
	b.outlives("a restart of the helper", rpc.StopShutdown, func() {
		s.helper.stop(t)
		s.startHelper(t)
	})
	b.outlives("a killed helper", rpc.StopLost, func() {
		s.helper.kill(t)
		s.startHelper(t)
	})
	b.outlives("a killed agent", rpc.StopLost, func() { check(t, syscall.Kill(agentsOf(s.helper)[0], syscall.SIGKILL)) })
	check(t, s.DeleteSandbox(t.Context(), b.id))
	s.noSandboxIsStored(t)
}

func TestASandboxRestsWhenIdleAndEndsWithItsLifetime(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{ID: "mine", SandboxSettings: rpc.SandboxSettings{Metadata: map[string]string{"task": "a"}}})
	equal(t, "the default", *b.info().IdleMS, 3_600_000)
	running := b.background("read; echo whole")
	_, err := s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, IdleMS: new(int64(1))})
	check(t, err)
	other := s.lasting(t, rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{IdleMS: new(int64(50)), Metadata: map[string]string{"task": "b"}}})
	eventually(t, "an unused sandbox rests", func() bool { return other.info().State == rpc.SandboxPaused })

	listed := func(p rpc.SandboxListParams) (ids []rpc.SandboxID) {
		for p.Limit = 1; ; {
			page, err := s.ListSandboxes(t.Context(), p)
			check(t, err)
			for _, info := range page.Sandboxes {
				ids = append(ids, info.ID)
			}
			p.Cursor = page.NextCursor
			if p.Cursor == "" {
				return ids
			}
		}
	}
	equal(t, "all, the running, and by metadata", fmt.Sprint(listed(rpc.SandboxListParams{}), listed(rpc.SandboxListParams{State: rpc.SandboxRunning}),
		listed(rpc.SandboxListParams{Metadata: map[string]string{"task": "b"}})), fmt.Sprintf("[mine %s] [mine] [%[1]s]", other.id))
	m, err := s.Metrics(t.Context())
	check(t, err)
	for _, want := range []string{"sandboxes_running 1\n", "sandboxes_paused 1\n", "sandboxes_stopped 0\n", `sandbox_starts_total{backend="local_process"} 2`} {
		contains(t, "the metrics", m.Text, want)
	}
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: running, EOF: true}))
	equal(t, "a command, which has kept its sandbox awake", b.wait(running).Stdout.Text, "begun\nwhole\n")

	_, err = s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, LifetimeMS: new(int64(1))})
	check(t, err)
	_, err = s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: other.id, LifetimeMS: new(int64(1500))})
	check(t, err)
	eventually(t, "the first is deleted", func() bool { return !exists(s.store + "/sandboxes/mine") })
	s.daemon.kill(t)
	s.startDaemon(t)
	eventually(t, "the next daemon deletes the second, unasked", func() bool {
		left, _ := filepath.Glob(s.store + "/sandboxes/*")
		return len(left) == 0
	})
}

func TestASandboxsSecretsAreNeverStored(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	secrets := []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}}
	b := s.lasting(t, rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Secrets: secrets, Limits: rpc.Limits{MaxOpenFiles: new(int64(1000))}}})
	b.stop()
	equal(t, "the value, after a stop", b.sh("echo ${#TOKEN}"), "15\n")
	b.sh("echo $TOKEN; : hunter2-hunter2")
	equal(t, "what info shows", fmt.Sprint(b.info().Secrets), "[{TOKEN  []}]")
	_, err := s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Secrets: []rpc.Secret{}})
	explains(t, "a change while it runs", err, "cannot change while it has processes", "stop it first")

	s.daemon.stop(t)
	equal(t, "the files with the value", user{}.sh(t, s.store, "grep -rl hunter2 sandboxes audit runs/*/stdout.txt || :"), "")
	s.configure(t, "[limits]\nmemory_mb = 512\nmax_open_files = 500") // Ceilings below the sandbox's own limits lock nobody out.
	s.startDaemon(t)
	_, err = s.SandboxExec(t.Context(), rpc.SandboxExecParams{ID: b.id, Command: rpc.Command{Shell: "true"}}, rpc.Events{})
	explains(t, "a command after a restart", err, "never stored", "sandbox.update")
	_, err = s.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Secrets: secrets})
	check(t, err)
	equal(t, "the value, given again", b.sh("echo ${#TOKEN}; ulimit -n"), "15\n500\n")
}

func TestAJobIDDoesNotCarryAResultToAnotherSandbox(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	p := shell("echo >made")
	p.JobID = "setup"
	s.box(t, rpc.SandboxSettings{}).exec(p)
	p.ID = s.box(t, rpc.SandboxSettings{}).id
	_, err := s.SandboxExec(t.Context(), p, rpc.Events{})
	equal(t, "the field", detail(err, "field"), "job_id")
}

func TestWithNoDaemonAnExpiredSandboxMakesRoomForAnother(t *testing.T) {
	t.Parallel()
	dir := user{}.dir(t)
	config := filepath.Join(dir, "config.toml")
	check(t, os.WriteFile(config, []byte("[sandboxes]\nmax_per_caller = 1"), 0o644))
	sandbox := func(args ...string) string {
		return succeed(t, user{}.runner(t, append([]string{"--store-dir", filepath.Join(dir, "store"), "--config", config, "sandbox"}, args...)...))
	}
	sandbox("create", "brief", "--lifetime", "1s")
	eventually(t, "it has expired", func() bool { return !strings.Contains(sandbox("list"), "brief") })
	sandbox("create", "next")
}

func TestASandboxStartsWithAFullDiskAndNoRoomForItsAuthority(t *testing.T) {
	s := serveWithDisks(t)
	b := s.box(t, rpc.SandboxSettings{
		Limits: rpc.Limits{DiskMB: new(int64(16))}, Policy: rpc.Policy{AllowedHosts: []string{"a.test"}},
		Secrets: []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2", Hosts: []string{"a.test"}}},
	})
	b.sh("rm -rf /tmp/.agent-runner*; cat /dev/zero >big; i=0; while echo >small$((i++)); do :; done; true")
	b.stop()
	b.sh("rm big")
	b.sh("test -s /tmp/.agent-runner/ca.pem")
}

func TestBadInputNamesItsFieldAndHarmsNoSandbox(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{ID: "taken"})
	b.sh("sleep 9400 & echo $! >pid")
	for field, p := range map[string]rpc.SandboxSettings{
		"idle_ms": {IdleMS: new(int64(-1))}, "lifetime_ms": {LifetimeMS: new(int64(1) << 50)}, "metadata": {Metadata: map[string]string{"": "x"}},
		"env": {Env: map[string]string{"A=B": ""}}, "cwd": {Cwd: "../up"}, "backend.kind": {Backend: rpc.Backend{Kind: "docker"}},
		"limits.memory_mb": {Limits: rpc.Limits{MemoryMB: new(int64(1 << 30))}}, "policy.artifact_globs": {Policy: rpc.Policy{ArtifactGlobs: []string{"*"}}},
		"workspace.path": {Workspace: rpc.Workspace{Path: "relative"}}, "secrets[0].value": {Secrets: []rpc.Secret{{Env: "A"}}},
		"on_expiry": {OnExpiry: "sleep"},
	} {
		_, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: p})
		equal(t, "the field of a new sandbox", detail(err, "field"), field)
	}
	_, errHome := s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Cwd: "~/.."}})
	equal(t, "the field for a directory above the home", detail(errHome, "field"), "cwd")
	for _, id := range []rpc.SandboxID{"taken", "../up", ".hidden"} {
		_, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{ID: id})
		equal(t, "the field for the id "+string(id), detail(err, "field"), "id")
	}
	ok := rpc.Command{Shell: "true"}
	for field, p := range map[string]rpc.SandboxExecParams{
		"command.argv": {}, "timeout_ms": {Command: ok, TimeoutMS: new(int64(-1))}, "command.cwd": {Command: rpc.Command{Shell: "true", Cwd: "/a\x00"}},
		"limits.max_stdout_bytes": {Command: ok, Limits: rpc.OutputCaps{MaxStdoutBytes: new(int64(-1))}}, "job_id": {Command: ok, JobID: "a/b"},
	} {
		p.ID = b.id
		_, err := s.SandboxExec(t.Context(), p, rpc.Events{})
		equal(t, "the field of a command", detail(err, "field"), field)
	}
	_, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Workspace: rpc.Workspace{Path: "/absent"}}})
	equal(t, "a directory that is not there", rpc.CodeOf(err), rpc.CodeSnapshotFailed)
	equal(t, "the sandboxes, and the process", user{}.sh(t, s.store, "ls -A sandboxes")+b.alive("pid"), "taken\ny")

	check(t, os.Mkdir(s.store+"/sandboxes/damaged", 0o700))
	check(t, os.WriteFile(s.store+"/sandboxes/damaged/sandbox.json", []byte("{"), 0o600))
	_, err = s.SandboxInfo(t.Context(), "damaged")
	explains(t, "a damaged record", err, "sandbox.json is damaged", "delete")
	check(t, s.DeleteSandbox(t.Context(), "damaged"))
}

func TestASandboxIsItsCallersAlone(t *testing.T) {
	s := serveWithHelper(t, "")
	project := alice.dir(t)
	alice.sh(t, project, "echo hers >file; chmod 700 .")
	as := func(u user, args ...string) outcome {
		return finish(t, u.runner(t, append([]string{"--socket", s.socket, "sandbox"}, args...)...))
	}
	id := strings.TrimSpace(as(alice, "create", "--from", project).stdout)
	equal(t, "her own command", as(alice, "exec", id, "--", "cat", "file").stdout, "hers\n")
	contains(t, "another's command", as(bob, "exec", id, "--", "cat", "file").stderr, "there is no sandbox")
	contains(t, "another's copy of her directory", as(bob, "create", "--from", project).stderr, "permission denied")
}

func TestAdmissionGoesByWhatIsUsed(t *testing.T) {
	needCgroup(t, user{})
	s := serveWithDisks(t)
	s.configure(t, "[sandboxes]\nmax_per_caller = 3\nmax_memory_mb = 256\nmax_disk_mb = 100\n[queue]\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	create := func() error {
		_, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(8))}}})
		return err
	}
	job := func() error {
		_, err := s.Run(t.Context(), script("true"))
		return err
	}
	refuses := func(what, setting string, call func() error) {
		t.Helper()
		eventually(t, what+" is refused for "+setting, func() bool { return detail(call(), "limit") == setting })
	}
	b := s.lasting(t, rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(200))}}})

	// The sandbox's own limit is 1 GiB, so it is the bound on all that kills.
	r := b.exec(shell("dd if=/dev/zero of=/dev/null bs=400M count=1"))
	fails(t, r, rpc.StatusInterrupted, "ran out of memory", "sandboxes.max_memory_mb")
	one := s.run(t, script("dd if=/dev/zero of=/dev/null bs=400M count=1"))
	fails(t, one, rpc.StatusInterrupted, "within its own limits.memory_mb")
	equal(t, "limits_hit", fmt.Sprint(r.LimitsHit, one.LimitsHit), "[] []")

	b.sh("head -c 210M /dev/zero >/dev/shm/held")
	refuses("a job", "sandboxes.max_memory_mb", job)
	equal(t, "a sandbox", detail(create(), "limit"), "sandboxes.max_memory_mb")
	b.sh("rm /dev/shm/held")
	check(t, job())
	b.sh("head -c 110M /dev/urandom >big")
	refuses("a job", "sandboxes.max_disk_mb", job)
	equal(t, "a sandbox", detail(create(), "limit"), "sandboxes.max_disk_mb")
	b.stop()
	b.sh("rm big")
	eventually(t, "a job is admitted again", func() bool { return job() == nil })
	check(t, create())
	check(t, create())
	equal(t, "one too many", detail(create(), "limit"), "sandboxes.max_per_caller")

	s.configure(t, "[sandboxes]\nmax_memory_mb = 1024\n[queue]\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	equal(t, "under a bound that was raised", s.run(t, script("dd if=/dev/zero of=/dev/null bs=400M count=1")).Status, rpc.StatusCompleted)
}

func TestWithoutTheHelperASandboxsDiskIsWatched(t *testing.T) {
	t.Parallel()
	s := serve(t, "[sandboxes]\nmax_disk_mb = 8")
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(8))}})
	r := b.exec(shell("sleep 9400 & echo $! >pid; while :; do head -c 1M /dev/zero >>big; sleep 0.02; done"))
	equal(t, "a command that writes on", fmt.Sprint(r.LimitsHit, " ", codeOf(r)), "[disk] workspace.quota_exceeded")
	eventually(t, "a job is refused", func() bool {
		_, err := s.Run(context.Background(), script("true"))
		return detail(err, "limit") == "sandboxes.max_disk_mb"
	})
	equal(t, "a command that writes once and waits", codeOf(b.exec(shell("head -c 1M /dev/zero >>big; sleep 20"))), rpc.CodeQuotaExceeded)
	b.exec(shell("head -c 1M /dev/zero >>big")) // It may end before anyone looks, and the next is not to blame for it.
	equal(t, "tidying", b.sh("sleep 0.6; rm big; echo ok"), "ok\n")

	most := strings.Repeat("x", 5<<20)
	written := fmt.Sprint("file 0644 ", len(most))
	equal(t, "a write, and one that replaces it", b.write("one", most)+", "+b.write("one", most), written+", "+written)
	equal(t, "a write past the quota", b.write("two", most)+", "+b.sh("ls"), "workspace.quota_exceeded EDQUOT two, one\npid\n")
}

func TestARunningSandboxFollowsItsWorkspacesSettings(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(4))})
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	update := func(settings rpc.WorkspaceSettings) {
		_, err := s.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: w.id, WorkspaceSettings: settings})
		check(t, err)
	}
	large := strings.Repeat("x", 5<<20)
	contains(t, "under the first quota", b.write("f", large), "quota_exceeded")
	update(rpc.WorkspaceSettings{QuotaMB: new(int64(16))})
	contains(t, "under a larger one", b.write("f", large), "file 0644")
	update(rpc.WorkspaceSettings{Policy: &rpc.Policy{WritePolicy: rpc.WriteReadOnly}})
	equal(t, "the stop's cause", b.info().StopCause, rpc.StopPolicy)
	contains(t, "a write to a read-only workspace", b.write("f", "x"), "EROFS")
}

func TestAWorkspacesWriteWinsOverAnOlderOneInACopy(t *testing.T) {
	t.Parallel()
	needLandlock(t)
	s := serve(t, "jail = {isolation = \"reduced\"}")
	w := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	writer := b.background("echo older >f; echo written; read")
	eventually(t, "the copy has the file", func() bool {
		r, err := b.Get(t.Context(), writer)
		return err == nil && strings.Contains(r.Stdout.Text, "written")
	})
	w.write("f", "newer")
	b.stop()
	equal(t, "the file", w.read("f"), "newer")

	readOnly := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}, Policy: rpc.Policy{WritePolicy: rpc.WriteReadOnly}})
	readOnly.sh("echo kept >~/h")
	readOnly.stop()
	equal(t, "the home of a read-only copy", readOnly.sh("cat ~/h"), "kept\n")
}
