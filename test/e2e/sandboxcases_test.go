//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// A sandboxCase holds on every backend that has what the case needs.
type sandboxCase struct {
	name                       string
	run                        func(*testing.T, site)
	cgroups, disks, namespaces bool
}

var sandboxCases = []sandboxCase{
	{name: "what a command leaves running lives on", run: leftoversLive},
	{name: "a timeout or a cancel kills all of one command", run: oneCommandIsKilled},
	{name: "a command has its own usage, caps, input and directory", run: commandsAreJobs},
	{name: "a command starts in the home, or in a login shell", run: homeAndLogin},
	{name: "a command in the background is streamed, and outlives its reader", run: backgroundIsStreamed},
	{name: "its commands are listed, and its load is measured", run: commandsAreListedAndMeasured},
	{name: "files outlive a stop", run: filesOutliveAStop},
	{name: "it works in a persistent workspace", run: sandboxInAWorkspace},
	{name: "a slow reader holds up one command", run: slowReader},
	{name: "256 commands run at once", run: manyCommands},
	{name: "no signal ends it", run: noSignalEndsIt, namespaces: true},
	{name: "a terminal", run: sandboxTerminal, namespaces: true},
	{name: "memory and processes", run: limitsNameTheCommand, cgroups: true},
	{name: "a full disk", run: fullDiskIsTidied, disks: true},
}

// escapes starts a process in each way that leaves a command's session, group, environment or parent, and writes its pid to a file.
const escapes = `sleep 9400 & echo $! >$p.plain
	(setsid sleep 9400 & echo $! >$p.session)
	(env -i setsid nohup "$BASH" -c 'trap "" TERM HUP; sleep 9400' &>/dev/null & echo $! >$p.daemon)
	set -m; sleep 9400 & echo $! >$p.group; `

func leftoversLive(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	r := b.exec(shell(`p=a; ` + escapes + `echo kept >$TMPDIR/note
		(until [[ -e go ]]; do sleep 0.05; done; head -c 1M /dev/zero; head -c 1M /dev/zero >&2; echo >printed) & echo out`))
	equal(t, "the command", fmt.Sprint(r.Status, r.SandboxID == b.id, r.KilledProcesses, r.Stdout.Text), "completedtrue 0out\n")
	equal(t, "its processes", b.alive("a.*"), "yyyy")
	equal(t, "/tmp, once a leftover has printed more than a pipe holds", b.sh(`echo >go; until [[ -e printed ]]; do sleep 0.05; done; cat $TMPDIR/note`), "kept\n")
	equal(t, "a command that leaves a flood behind", b.exec(shell("yes >&2 & echo $! >flood; echo done")).Stdout.Text, "done\n")
	equal(t, "the flood", b.alive("flood"), "y")
	if !s.reduced { // Landlock lets a command signal only its own processes.
		b.sh("kill $(<flood); while [[ -e /proc/$(<flood) ]]; do sleep 0.05; done")
	}
}

func oneCommandIsKilled(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.sh("p=earlier; " + escapes)
	beside, cancelled := b.background("read; echo whole"), b.background("p=cancelled; "+escapes+"echo >ready; wait")
	b.sh("until [[ -e ready ]]; do sleep 0.05; done")
	r, err := b.Cancel(t.Context(), cancelled)
	check(t, err)
	equal(t, "the cancelled command", fmt.Sprint(r.Status, r.KilledProcesses >= 4, b.alive("cancelled.*")), "cancelledtruennnn")

	for ms := int64(300); ; ms *= 2 { // A slow machine needs longer to start them all.
		p := shell("p=timed; " + escapes + "echo all; wait")
		p.TimeoutMS = &ms
		if r = b.exec(p); r.Stdout.Text != "" || r.Status != rpc.StatusTimedOut {
			break
		}
	}
	equal(t, "the command that timed out", fmt.Sprint(r.Status, b.alive("timed.*")), "timed_outnnnn")
	equal(t, "an earlier command's processes", b.alive("earlier.*"), "yyyy")
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: beside, EOF: true}))
	equal(t, "the command beside them", b.wait(beside).Stdout.Text, "begun\nwhole\n")
}

func commandsAreJobs(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{
		Env: map[string]string{"A": "sandbox", "B": "sandbox"}, Cwd: "sub", Secrets: []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}},
		Workspace: rpc.Workspace{Files: map[string]rpc.File{"sub/bin/tool": {Content: []byte("#!/usr/bin/env bash\necho tool"), Executable: true}}},
	})
	heavy := b.exec(shell("dd if=/dev/zero of=/dev/null bs=60M count=1; for ((i = 0; i < 50000; i++)); do :; done"))
	light := b.exec(shell("echo $A $B ${PWD##*/} $TOKEN"))
	if heavy.Usage.MaxMemoryBytes < 60<<20 || heavy.Usage.CPUMS == 0 || light.Usage.MaxMemoryBytes > 30<<20 {
		t.Errorf("the usage is %+v, and then %+v", heavy.Usage, light.Usage)
	}
	equal(t, "the defaults", strings.HasPrefix(light.Stdout.Text, "sandbox sandbox sub ") && !strings.Contains(light.Stdout.Text, "hunter2"), true)

	p := rpc.SandboxExecParams{Command: rpc.Command{Shell: "echo $A $B $PWD; wc -c", Cwd: "/usr", Env: map[string]string{"B": "own"}, StdinData: []byte{0, 0xff, 1}}}
	equal(t, "its own", b.exec(p).Stdout.Text, "sandbox own /usr\n3\n")
	p.Command = rpc.Command{Argv: []string{"tool"}, Env: map[string]string{"PATH": "bin:/usr/bin:/bin"}}
	equal(t, "a program on its own PATH", b.exec(p).Stdout.Text, "tool\n")
	equal(t, "a directory above the workspace", b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: "pwd", Cwd: "../../usr"}}).Stdout.Text, "/usr\n")
	p.Command.Cwd = "absent"
	equal(t, "a directory that is not there", codeOf(b.exec(p)), rpc.CodeCwdNotFound)
	equal(t, "the longest string", b.sh(": "+strings.Repeat("x", 128<<10-12)+"; echo ok"), "ok\n")

	p = shell("head -c 100000 /dev/zero")
	p.Limits.MaxStdoutBytes = new(int64(1000))
	capped := b.exec(p)
	equal(t, "a cap", fmt.Sprint(capped.Stdout.Truncated, capped.Stdout.TotalBytes), "true 100000")
	equal(t, "its record", b.wait(capped.JobID).SandboxID, b.id)
	log, err := b.ListAudit(t.Context(), rpc.AuditParams{Sandbox: b.id, JobID: capped.JobID})
	check(t, err)
	equal(t, "its audit entries", len(log.Entries), 2)
	_, err = b.Replay(t.Context(), capped.JobID)
	equal(t, "its replay", rpc.CodeOf(err), rpc.CodeConflict)
	exec, err := b.Exec(t.Context(), rpc.ExecParams{JobID: b.background("read"), Command: rpc.Command{Shell: "echo $A"}}, rpc.Events{})
	check(t, err)
	equal(t, "job.exec beside a command", fmt.Sprint(exec.Stdout.Text, exec.SandboxID), "sandbox\n"+string(b.id))
}

func filesOutliveAStop(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.sh("echo a >f; ln f link; chmod 604 f; echo b >~/g; echo c >$TMPDIR/h; (sleep 0.1; echo d >late; echo >$TMPDIR/wrote) &")
	running := b.background("until [[ -e $TMPDIR/wrote ]]; do sleep 0.05; done; echo seen; read")
	eventually(t, "a leftover has written", func() bool {
		r, err := b.Get(t.Context(), running)
		return err == nil && strings.Contains(r.Stdout.Text, "seen")
	})
	b.stop()
	ended, info := b.wait(running), b.info()
	equal(t, "the command that was running", fmt.Sprint(ended.Status, strings.Contains(ended.Error.Message, "was stopped")), "cancelledtrue")
	equal(t, "the sandbox", fmt.Sprint(info.State, " ", info.StopCause), "stopped requested")

	r := b.exec(shell("cat f ~/g late; stat -c '%a %h' link; ls $TMPDIR"))
	want := "a\nb\nd\n604 2\n"
	if !s.reduced || !strings.Contains(r.Notice, "/tmp is empty") {
		want += "h\nwrote\n"
	}
	equal(t, "the files", r.Stdout.Text, want)
	contains(t, "the notice", r.Notice, "processes were lost")
	equal(t, "the next notice and state", b.exec(shell("true")).Notice+string(b.info().State), "running")

	running = b.background("read")
	check(t, b.DeleteSandbox(t.Context(), b.id))
	contains(t, "a command under a deletion", b.wait(running).Error.Message, "was deleted")
	_, err := b.SandboxInfo(t.Context(), b.id)
	equal(t, "the deleted sandbox", rpc.CodeOf(err), rpc.CodeNotFound)
}

func sandboxInAWorkspace(t *testing.T, s site) {
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(32)), Env: map[string]string{"FROM": "workspace"}})
	w.write("in", "first\n")
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	equal(t, "what it starts with", b.sh("cat in; echo $FROM; echo out >out; sleep 9400 & echo $! >$TMPDIR/pid"), "first\nworkspace\n")
	equal(t, "its work, from outside", w.read("out"), "out\n")
	saved, err := w.CreateCheckpoint(t.Context(), rpc.CheckpointParams{ID: w.id})
	check(t, err)
	w.write("in", "second\n")
	equal(t, "a write from outside", b.sh("cat in; rm out; echo new >new"), "second\n")
	_, err = w.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: w.id, Checkpoint: saved.Name})
	check(t, err)
	equal(t, "a restore", b.sh("cat *")+b.alive("$TMPDIR/pid"), "first\nout\ny")

	explains(t, "deleting the workspace", w.DeleteWorkspace(t.Context(), w.id), "has the sandbox "+string(b.id), "sandbox delete")
	check(t, b.DeleteSandbox(t.Context(), b.id))
	equal(t, "the workspace after the sandbox", w.read("out"), "out\n")
	check(t, w.DeleteWorkspace(t.Context(), w.id))
}

func slowReader(t *testing.T, s site) {
	const size = 8 << 20
	b := s.box(t, rpc.SandboxSettings{})
	p := shell(fmt.Sprintf("yes 0123456 | head -c %d; echo >all", size))
	p.ID, p.Limits.MaxStdoutBytes = b.id, new(int64(10))
	hash, first := sha256.New(), true
	r, err := b.SandboxExec(t.Context(), p, rpc.Events{Output: func(chunk rpc.OutputChunk) error {
		if first {
			first = false
			equal(t, "another command, while the first is held up", b.sh("sleep 0.3; ls; echo ok"), "ok\n")
		}
		hash.Write(chunk.Data)
		return nil
	}})
	check(t, err)
	equal(t, "every byte", fmt.Sprintf("%x %s", hash.Sum(nil), r.Status), digest(strings.Repeat("0123456\n", size/8))+" completed")

	// Whether this command has ended or is killed, all that it has written must come after its job is over.
	p = shell("head -c 700000 /dev/zero")
	p.ID, p.JobID, p.TimeoutMS, p.Limits.MaxStdoutBytes = b.id, rpc.JobID("late-"+b.id), new(int64(1000)), new(int64(10))
	var received int64
	r, err = b.SandboxExec(t.Context(), p, rpc.Events{Output: func(chunk rpc.OutputChunk) error {
		b.wait(p.JobID)
		received += int64(len(chunk.Data))
		return nil
	}})
	check(t, err)
	equal(t, "the bytes for a reader that has let the timeout pass", received, r.Stdout.TotalBytes)
}

func manyCommands(t *testing.T, s site) {
	const count = 256
	b := s.box(t, rpc.SandboxSettings{})
	p := rpc.SandboxExecParams{ID: b.id, Command: rpc.Command{Argv: []string{"cat"}, Interactive: true}, Background: true}
	var ids [count]rpc.JobID
	for i := range ids {
		r := b.exec(p)
		equal(t, "a command's status", fmt.Sprint(r.Status, r.Error), "running<nil>")
		ids[i] = r.JobID
	}
	job, err := b.Run(t.Context(), script("echo ok"))
	check(t, err)
	equal(t, "a job, for which they have left the queue's slots", job.Stdout.Text, "ok\n")
	var all sync.WaitGroup
	for _, id := range ids {
		all.Go(func() {
			if err := b.Input(t.Context(), rpc.InputParams{JobID: id, Data: []byte(id), EOF: true}); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	for _, id := range ids {
		equal(t, "a command's output", b.wait(id).Stdout.Text, string(id))
	}
}

func noSignalEndsIt(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.sh("echo kept >/tmp/f")
	victim := b.background("read")
	b.exec(shell("for signal in {1..64}; do kill -$signal 1; done; kill -KILL -1; kill -KILL 0"))
	equal(t, "a command that it has killed", *b.wait(victim).Signal, "SIGKILL")
	r := b.exec(shell("cat /tmp/f"))
	equal(t, "the next command", r.Stdout.Text+r.Notice, "kept\n")
}

func sandboxTerminal(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{TimeoutMS: new(int64(1))}})
	on := func(text string) string {
		return b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: text, TTY: true, Rows: 30, Cols: 100}}).Stdout.Text
	}
	equal(t, "a terminal, past the default timeout", on(`sleep 0.1; stty size; stty raw -echo; set -m; (until [[ -e go ]]; do sleep 0.05; done; echo late && echo >printed) &`), "30 100\r\n")
	equal(t, "the next, once a job of the first has printed", on("echo >go; until [[ -e printed ]]; do sleep 0.05; done; echo sane"), "sane\r\n")
	equal(t, "a command without one", b.exec(shell("sleep 9400")).Status, rpc.StatusTimedOut)
	untimed := shell("sleep 0.1")
	untimed.TimeoutMS = new(int64(0))
	equal(t, "a command that asks for no timeout", b.exec(untimed).Status, rpc.StatusCompleted)
}

func limitsNameTheCommand(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{MemoryMB: new(int64(96)), MaxProcesses: new(int64(32))}})
	beside := b.background("read; echo whole")
	for _, c := range []struct{ script, hit string }{
		{"exec dd if=/dev/zero of=/dev/null bs=500M count=1", "[memory]"},
		{"true", "[]"},
		{"dd if=/dev/zero of=/dev/null bs=500M count=1; true", "[memory]"},
		{"false", "[]"},
		{"cat /dev/zero >/dev/shm/full; rm /dev/shm/full", "[]"},
	} {
		equal(t, c.script, fmt.Sprint(b.exec(shell(c.script)).LimitsHit), c.hit)
	}
	stray := b.exec(shell("(until [[ -e go ]]; do sleep 0.05; done; dd if=/dev/zero of=/dev/null bs=500M count=1; echo >done) &>/dev/null &"))
	equal(t, "the notice, after kills that commands were given", stray.Notice, "")
	contains(t, "after a leftover's", b.exec(shell("echo >go; until [[ -e done ]]; do sleep 0.05; done")).Notice, "killed for lack of memory")
	equal(t, "once more", b.exec(shell("true")).Notice, "")
	bomb := b.background("exec 2>&1; for i in {1..40}; do sleep 9400 & done")
	eventually(t, "a fork has been refused", func() bool {
		r, err := b.Get(t.Context(), bomb)
		return err == nil && strings.Contains(r.Stdout.Text, "fork")
	})
	cancelled, err := b.Cancel(t.Context(), bomb)
	check(t, err)
	equal(t, "too many processes", fmt.Sprint(cancelled.LimitsHit, b.exec(shell("true | true; false")).LimitsHit), "[processes] []")
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: beside, EOF: true}))
	r := b.wait(beside)
	equal(t, "the command beside them", fmt.Sprint(r.Stdout.Text, r.LimitsHit), "begun\nwhole\n[]")
	equal(t, "the sandbox's peak", b.info().Usage.MaxMemoryBytes > 80<<20, true)
}

func fullDiskIsTidied(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(16))}})
	b.sh("sleep 9400 & echo $! >pid; head -c 10M /dev/zero >/tmp/first")
	r := b.exec(shell("head -c 10M /dev/zero >big"))
	equal(t, "limits_hit", fmt.Sprint(r.LimitsHit, *r.ExitCode), "[disk] 1")
	equal(t, "a command that writes nothing", fmt.Sprint(b.exec(shell("sleep 0.3")).LimitsHit, b.alive("pid")), "[]y")
	b.exec(shell("head -c 20M /dev/zero >bigger"))
	b.stop()
	b.exec(shell("head -c 20M /dev/zero >>bigger"))
	b.stop()
	equal(t, "after a start on a full disk", b.sh("rm big*; echo room >f; cat f"), "room\n")
}
