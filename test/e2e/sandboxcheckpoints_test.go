//nolint:thelper // the functions in the table are parts of its test
package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

var checkpointCases = []sandboxCase{
	{name: "a checkpoint has every file, and outlives its sandbox", run: checkpointHasEveryFile},
	{name: "forks start from one instant, and then part", run: forksPart},
	{name: "the fork of a sandbox in a workspace has its own", run: forkLeavesTheWorkspace},
	{name: "a pause stops the processes until they are needed", run: pauseStopsProcesses, namespaces: true},
	{name: "a command's timeout does not end a pause", run: timeoutLeavesAPause},
	{name: "only a resume ends a pause under manual_resume", run: onlyAResumeEndsAManualPause},
	{name: "a lifetime ends in a pause or a stop", run: lifetimeEndsInAPauseOrAStop},
	{name: "a plain secret keeps memory off the disk", run: plainSecretsStayInMemory},
}

func (b box) checkpoint(name string) *rpc.SandboxCheckpoint {
	b.t.Helper()
	c, err := b.CheckpointSandbox(b.t.Context(), rpc.SandboxCheckpointParams{ID: b.id, Name: name})
	check(b.t, err)
	return c
}

func (b box) restore(checkpoint string) *rpc.SandboxInfo {
	b.t.Helper()
	info, err := b.RestoreSandbox(b.t.Context(), rpc.SandboxCheckpointRef{ID: b.id, Checkpoint: checkpoint})
	check(b.t, err)
	return info
}

func (b box) pause() *rpc.SandboxInfo {
	b.t.Helper()
	info, err := b.PauseSandbox(b.t.Context(), b.id)
	check(b.t, err)
	equal(b.t, "the state after a pause", info.State, rpc.SandboxPaused)
	return info
}

// other returns another sandbox of the same runner, which the test deletes.
func (b box) other(id rpc.SandboxID) box {
	b.t.Cleanup(func() {
		if err := b.DeleteSandbox(context.Background(), id); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
			b.t.Error(err)
		}
	})
	return box{b.Client, b.t, id}
}

func (b box) fork(count int) (children []box) {
	b.t.Helper()
	forks, err := b.ForkSandbox(b.t.Context(), rpc.SandboxForkParams{ID: b.id, Count: &count})
	check(b.t, err)
	for _, info := range forks.Sandboxes {
		equal(b.t, "a fork's state and notice", string(info.State)+info.Notice, "running")
		children = append(children, b.other(info.ID))
	}
	equal(b.t, "the forks, and whether they have the memory", fmt.Sprint(len(children), forks.Memory), fmt.Sprint(count, b.info().Backend.Kind == rpc.Firecracker))
	return children
}

func (b box) from(p rpc.SandboxParams) (box, *rpc.SandboxInfo) {
	b.t.Helper()
	info, err := b.CreateSandbox(b.t.Context(), p)
	check(b.t, err)
	return b.other(info.ID), info
}

func (b box) deleteCheckpoint(id rpc.CheckpointID) {
	b.t.Helper()
	check(b.t, b.DeleteSandboxCheckpoint(b.t.Context(), rpc.SandboxCheckpointRef{Checkpoint: string(id)}))
}

var (
	setAttribute = fmt.Sprintf(`perl -e 'my @a = (shift, "user.note", "kept"); syscall(%d, @a, 4, 0) == 0 or die $!'`, unix.SYS_SETXATTR)
	getAttribute = fmt.Sprintf(`perl -e 'my @a = (shift, "user.note", "none"); syscall(%d, @a, 4); print "$a[2]\n"'`, unix.SYS_GETXATTR)
)

func checkpointHasEveryFile(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Env: map[string]string{"KEPT": "yes", "GIVEN": "old"}, Metadata: map[string]string{"task": "a"}})
	b.sh("mkdir d; echo a >d/f; ln d/f link; ln -s d/f soft; " + setAttribute + " link; chmod 404 link; chmod 1750 d; echo b >~/g; echo c >$TMPDIR/h; sleep 9400 & echo $! >$TMPDIR/pid")
	look := "ls; stat -c '%n %a %h %u %g %y %N' d d/f soft; cat link ~/g $TMPDIR/h; " + getAttribute + " d/f; echo $KEPT"
	if b.hasUsers() {
		b.sh(`echo >/owned; perl -e 'chown 12, 34, "/owned"'; chmod 6755 /owned; rm /usr/bin/yes`)
		look += "; stat -c '%a %u %g' /owned; ls /usr/bin"
	}
	contains(t, "the attribute", b.sh(look), "\nkept\n")
	if s.reduced { // Root's jail works on a copy there, which has neither attributes nor /tmp.
		look = "ls; stat -c '%n %a %h %y %N' d d/f soft; cat link ~/g; echo $KEPT"
	}
	before, isVM := b.sh(look), s.backend.Kind == rpc.Firecracker
	c := b.checkpoint("first")
	equal(t, "whether it has the memory, and a size", fmt.Sprint(c.Memory, c.SizeBytes > 0), fmt.Sprint(isVM, true))
	equal(t, "the process after a checkpoint", b.alive("$TMPDIR/pid"), "y")

	b.sh("chmod 600 link; echo later >>link; rm soft ~/g; echo >new")
	running := b.background("read")
	equal(t, "the notice of a restore", b.restore("").Notice, "")
	contains(t, "a command under a restore", b.wait(running).Error.Message, "was restored")
	equal(t, "the files after a restore", b.sh(look), before)
	if !s.reduced { // Its pids are the host's.
		equal(t, "the process is back", b.sh("[[ $(cat /proc/$(<$TMPDIR/pid)/comm 2>&1) = sleep ]] && echo true || echo false"), fmt.Sprintln(isVM))
	}

	check(t, b.DeleteSandbox(t.Context(), b.id))
	next, info := b.from(rpc.SandboxParams{Checkpoint: "first", SandboxSettings: rpc.SandboxSettings{
		Env: map[string]string{"GIVEN": "new"}, Metadata: map[string]string{"task": "b"}, OnExpiry: rpc.ExpiryStop,
	}})
	b.deleteCheckpoint(c.Checkpoint)
	equal(t, "its settings", fmt.Sprint(info.Env, info.OnExpiry), "map[GIVEN:new KEPT:yes]stop")
	equal(t, "a sandbox from it", next.sh(look)+info.Notice+info.Metadata["task"], before+"b")
	next.stop()
	equal(t, "the same after a stop", next.sh(look), before)
}

// counter writes each number to the file a, and then to b. The second must never be ahead of the first.
const counter = `perl -e 'open A, ">>a"; open B, ">>b"; while (1) { syswrite A, "x"; syswrite B, "x"; select undef, undef, undef, 0.001 }' &>/dev/null & echo $! >pid
	until [[ -s b ]]; do sleep 0.01; done`

func forksPart(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.sh("echo parent >f; " + counter)
	running := b.background("read; echo whole")
	children := b.fork(2)
	for i, child := range children {
		child.sh(fmt.Sprint("echo ", i, " >>f"))
	}
	for i, child := range children {
		equal(t, "a child's file", child.sh("cat f"), fmt.Sprintf("parent\n%d\n", i))
	}
	if s.backend.Kind != rpc.Firecracker { // There the counters go on.
		const sizes = "stat -c %s a b"
		var first, second int
		_, err := fmt.Sscan(children[0].sh(sizes), &first, &second)
		check(t, err)
		equal(t, "the two counts are of one instant", first == second || first == second+1, true)
		equal(t, "the counts of the other child", children[1].sh(sizes), children[0].sh(sizes))
	}
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: running, EOF: true}))
	equal(t, "the parent's command, file and process", b.wait(running).Stdout.Text+b.sh("cat f")+b.alive("pid"), "begun\nwhole\nparent\ny")
	check(t, b.DeleteSandbox(t.Context(), b.id))
	equal(t, "a grandchild", children[1].fork(1)[0].sh("cat f"), "parent\n1\n")
}

func forkLeavesTheWorkspace(t *testing.T, s site) {
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(32)), Env: map[string]string{"FROM": "workspace"}})
	w.write("in", "first\n")
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	b.sh("echo out >out; cd $TMPDIR; mkdir -m 750 d; echo scratch >d/f; ln d/f link; ln -s d/f soft")
	w.write("late", "unseen\n")
	child := b.fork(1)[0]
	if !s.reduced {
		look := "cd $TMPDIR; stat -c '%n %a %h %N' d d/f soft; cat link"
		equal(t, "the child's /tmp", child.sh(look), b.sh(look))
		b.sh("rm $TMPDIR/soft; echo later >>$TMPDIR/link")
		equal(t, "a later child's /tmp", b.fork(1)[0].sh("cd $TMPDIR; ls; cat d/f"), b.sh("cd $TMPDIR; ls; cat d/f"))
	} else {
		b.sh("head -c 40M /dev/zero | tr '\\0' x >$TMPDIR/big")
		equal(t, "a child, which neither has nor pays for $TMPDIR", b.fork(1)[0].sh("ls $TMPDIR; cat out"), "out\n")
	}
	equal(t, "the child", child.sh("cat in out late; echo $FROM $EDITOR; echo child >in; rm out"), "first\nout\nunseen\nworkspace true\n")
	equal(t, "the workspace and the parent", w.read("in")+b.sh("cat in out"), "first\nfirst\nout\n")
	_, err := b.RestoreSandbox(t.Context(), rpc.SandboxCheckpointRef{ID: b.id})
	explains(t, "a restore", err, "which others share", "workspace.restore")

	b.pause()
	w.write("in", "second\n")
	equal(t, "a write during a pause", b.sh("cat in; echo woken >out")+w.read("out"), "second\nwoken\n")
	check(t, b.DeleteSandbox(t.Context(), b.id))
	check(t, w.DeleteWorkspace(t.Context(), w.id))
	child.stop()
	equal(t, "the child without either", child.sh("cat in; ls"), "child\nin\nlate\n")
}

func pauseStopsProcesses(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	b.sh(counter)
	address, running := b.publish(8000), b.background("read word; echo $word")
	conn := mustEcho(t, address)
	b.pause()
	isCut(t, "a connection under a pause", conn)
	// Neither a checkpoint nor a fork wakes it, so two of them show whether anything has run in between.
	count := func() string {
		forks, err := b.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id, Memory: new(false)})
		check(t, err)
		child := b.other(forks.Sandboxes[0].ID)
		defer child.stop()
		return child.sh("stat -c %s a")
	}
	stopped := count()
	equal(t, "the count and the state, later", count()+string(b.info().State), stopped+"paused")
	list, err := b.ListSandboxes(t.Context(), rpc.SandboxListParams{State: rpc.SandboxPaused})
	check(t, err)
	equal(t, "how many are listed as paused", len(list.Sandboxes), 1)

	mustEcho(t, address)
	equal(t, "the state after a connection", b.info().State, rpc.SandboxRunning)
	r := b.exec(shell("until (( $(stat -c %s a) > " + strings.TrimSpace(stopped) + " )); do sleep 0.01; done"))
	equal(t, "the counter goes on, with no notice", fmt.Sprint(r.Status, r.Notice), "completed")

	b.pause()
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: running, Data: []byte("woken\n")}))
	equal(t, "a command through two pauses", b.wait(running).Stdout.Text, "begun\nwoken\n")

	running = b.background("read")
	b.pause()
	b.stop()
	equal(t, "a command under a stop", b.wait(running).Status, rpc.StatusCancelled)
	info, err := b.ResumeSandbox(t.Context(), b.id)
	check(t, err)
	contains(t, "a resume after a stop", string(info.State)+": "+info.Notice, "running: the sandbox was stopped on request")
}

func plainSecretsStayInMemory(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Secrets: []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}}})
	_, err := b.CheckpointSandbox(t.Context(), rpc.SandboxCheckpointParams{ID: b.id, Memory: new(true)})
	if s.backend.Kind == rpc.Firecracker {
		explains(t, "a checkpoint of its memory", err, "the value of the secret TOKEN", "--no-memory")
		_, err = b.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id})
		explains(t, "a fork", err, "the value of the secret TOKEN", "--no-memory")
		contains(t, "a pause", b.pause().Notice, "its memory stays in use")
	} else {
		explains(t, "a checkpoint of its memory", err, "only a microVM's can", "firecracker")
	}
	c, err := b.CheckpointSandbox(t.Context(), rpc.SandboxCheckpointParams{ID: b.id, Memory: new(false)})
	check(t, err)
	forks, err := b.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id, Memory: new(false)})
	check(t, err)
	const show = "echo ${#TOKEN} $TOKEN"
	equal(t, "a fork", b.other(forks.Sandboxes[0].ID).sh(show), "15 ***\n")
	next, _ := b.from(rpc.SandboxParams{Checkpoint: string(c.Checkpoint)})
	equal(t, "a sandbox from the checkpoint", next.sh(show), "0\n")
	b.deleteCheckpoint(c.Checkpoint)
}

func TestForksGetTheirIDsAllOrNone(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{ID: "parent"})
	b.sh("echo kept >f")
	fork := func(ids ...rpc.SandboxID) (*rpc.SandboxForks, error) {
		return s.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id, IDs: ids})
	}
	forks, err := fork("b", "a")
	check(t, err)
	equal(t, "their ids", fmt.Sprintln(forks.Sandboxes[0].ID, forks.Sandboxes[1].ID), "b a\n")
	for _, ids := range [][]rpc.SandboxID{{}, {"c", "c"}, {"c", "../up"}} {
		_, err = fork(ids...)
		equal(t, fmt.Sprint("the field for ", ids), detail(err, "field"), "ids")
	}
	for _, taken := range []rpc.SandboxID{"a", "parent"} {
		_, err = fork("c", taken)
		equal(t, "an id that is taken", rpc.CodeOf(err), rpc.CodeConflict)
		equal(t, "the sandbox that has it", box{s.Client, t, taken}.sh("cat f"), "kept\n")
	}
	equal(t, "the sandboxes", user{}.sh(t, s.store, "ls sandboxes"), "a\nb\nparent\n")
}

func TestCheckpointsAreNamedCountedAndPrivate(t *testing.T) {
	s := serveWithDisks(t)
	s.configure(t, "[sandboxes]\nmax_per_caller = 3\nmax_checkpoints_per_caller = 5\nmax_checkpoint_mb_per_caller = 30\n[queue]\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	b, other := s.lasting(t, rpc.SandboxParams{}), s.lasting(t, rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(64))}}})
	take := func(b box, name string) error {
		_, err := b.CheckpointSandbox(t.Context(), rpc.SandboxCheckpointParams{ID: b.id, Name: name})
		return err
	}
	list := func(id rpc.SandboxID) (names []string, usedMB int64) {
		for p := (rpc.SandboxCheckpointsParams{ID: id, PageParams: rpc.PageParams{Limit: 2}}); ; {
			page, err := s.ListSandboxCheckpoints(t.Context(), p)
			check(t, err)
			for _, c := range page.Checkpoints {
				names = append(names, c.Name)
			}
			p.Cursor = page.NextCursor
			if p.Cursor == "" {
				return names, page.UsedBytes >> 20
			}
		}
	}
	b.sh("head -c 20M /dev/urandom >big")
	first := b.checkpoint("one")
	b.checkpoint("two")
	b.checkpoint("three")
	other.checkpoint("one")
	equal(t, "three that share a file count it once", fmt.Sprint(list("")), "[one two three one] 20")
	explains(t, "a name that is taken", take(b, "one"), "has a checkpoint one already", "another name")
	equal(t, "a name that is a path", detail(take(b, "../x"), "field"), "name")
	b.sh("head -c 20M /dev/urandom >big")
	equal(t, "too many bytes", detail(take(b, "four"), "limit"), "sandboxes.max_checkpoint_mb_per_caller")
	b.restore("two")
	b.checkpoint("four")
	equal(t, "too many", detail(take(b, "five"), "limit"), "sandboxes.max_checkpoints_per_caller")

	_, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{Checkpoint: "one"})
	explains(t, "a name that two have", err, "2 sandboxes have a checkpoint", "give its id")
	_, err = s.CreateSandbox(t.Context(), rpc.SandboxParams{Checkpoint: "two", SandboxSettings: rpc.SandboxSettings{User: "root"}})
	equal(t, "a setting that the checkpoint has", detail(err, "field"), "user")
	_, err = s.RestoreSandbox(t.Context(), rpc.SandboxCheckpointRef{ID: other.id, Checkpoint: string(first.Checkpoint)})
	explains(t, "a restore onto another size", err, "another limits.disk_mb", "new sandbox")
	_, err = s.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id, Count: new(2)})
	equal(t, "more forks than there is room for", detail(err, "limit"), "sandboxes.max_per_caller")
	contains(t, "another caller's use", s.call(t, alice, "sandbox", "create", "--checkpoint", string(first.Checkpoint)).stderr, "there is no checkpoint")
	contains(t, "another caller's deletion", s.call(t, alice, "sandbox", "delete-checkpoint", string(first.Checkpoint)).stderr, "there is no checkpoint")

	check(t, s.DeleteSandboxCheckpoint(t.Context(), rpc.SandboxCheckpointRef{ID: other.id, Checkpoint: "one"}))
	for _, one := range []box{b, other} {
		check(t, s.DeleteSandbox(t.Context(), one.id))
	}
	s.daemon.kill(t)
	s.helper.kill(t)
	s.startHelper(t)
	s.startDaemon(t)
	equal(t, "those of a deleted sandbox, after a crash", fmt.Sprint(list(b.id)), "[one two three four] 20")
	namesake := s.lasting(t, rpc.SandboxParams{ID: b.id})
	_, err = s.RestoreSandbox(t.Context(), rpc.SandboxCheckpointRef{ID: namesake.id})
	explains(t, "the latest of a new sandbox with that id", err, "has no checkpoint", "give its id")
	_, err = s.RestoreSandbox(t.Context(), rpc.SandboxCheckpointRef{ID: namesake.id, Checkpoint: "two"})
	explains(t, "a name of the old one's", err, "has no checkpoint two", "give its id")
	check(t, s.DeleteSandbox(t.Context(), namesake.id))
	equal(t, "their deletion", s.call(t, user{}, "sandbox", "delete-checkpoint", "one", "two", "three", "four").stderr, "")
	s.noSandboxIsStored(t)
}

// noSandboxIsStored waits until neither the store nor the helper has anything of a sandbox or a checkpoint.
func (s *service) noSandboxIsStored(t *testing.T) {
	t.Helper()
	var left string
	defer func() { equal(t, "what is left", left, "") }()
	eventually(t, "no sandbox or volume is left", func() bool {
		left = user{}.sh(t, "/", fmt.Sprintf("find %s/state/volumes %s/callers/0/sandbox* -mindepth 1 ! -name .new-sandbox ! -name shared 2>/dev/null || :", s.helperHome, s.store))
		return left == ""
	})
}

// checkpointBecomesAnImage needs a site with root.
func checkpointBecomesAnImage(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Secrets: []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}}})
	commit := func() error {
		c, err := b.CheckpointSandbox(t.Context(), rpc.SandboxCheckpointParams{ID: b.id, Memory: new(false)})
		check(t, err)
		defer b.deleteCheckpoint(c.Checkpoint)
		_, err = b.CommitImage(t.Context(), rpc.ImageCommitParams{Checkpoint: string(c.Checkpoint), Name: "ready"})
		return err
	}
	b.sh(`echo work >f; echo new >/owned; perl -e 'chown 12, 34, "/owned"'; chmod 4750 /owned; ln /owned /link; rm /usr/bin/yes; echo "$TOKEN" >/token`)
	explains(t, "an image with a secret", commit(), "holds the value of a secret", "remove that file")
	b.sh("rm /token")
	check(t, commit())
	s.backend.Image = "ready"
	next := s.box(t, rpc.SandboxSettings{})
	equal(t, "a sandbox on the image", next.sh("cat f /link; stat -c '%a %u %g %h' /owned; [[ ! -e /usr/bin/yes && ! -e /token ]]"), "work\nnew\n4750 12 34 2\n")
	check(t, next.DeleteSandbox(t.Context(), next.id))
	_, err := b.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: "ready"})
	check(t, err)
}

func TestACheckpointBecomesAnImage(t *testing.T) {
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	checkpointBecomesAnImage(t, site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}})
	_, err := s.CommitImage(t.Context(), rpc.ImageCommitParams{Checkpoint: string(s.box(t, rpc.SandboxSettings{}).checkpoint("").Checkpoint), Name: "other"})
	explains(t, "a checkpoint without an image", err, "needs backend.image", "from the checkpoint itself")
}

func TestAWorkspacesForkSharesItsBlocks(t *testing.T) {
	s := serveWithDisks(t)
	w := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
	sum := w.sh("head -c 50M /dev/urandom >big; cksum big")
	used := func() (kib int) {
		_, err := fmt.Sscan(user{}.sh(t, s.helperHome, "du -sk state/volumes"), &kib)
		check(t, err)
		return kib
	}
	before := used()
	info, err := s.ForkWorkspace(t.Context(), rpc.ForkParams{ID: w.id})
	check(t, err)
	fork := w
	fork.id = info.ID
	equal(t, "the fork", fork.sh("cksum big; echo >>big"), sum)
	if grown := used() - before; grown > 25<<10 {
		t.Errorf("the fork of 50 MiB takes %d KiB", grown)
	}
	equal(t, "the original", w.sh("cksum big"), sum)
}
