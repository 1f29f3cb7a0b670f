package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// A smallDisk is a file system that a test has made, and may fill.
type smallDisk struct {
	t   *testing.T
	dir string
}

// mountSmallDisk puts 160 MiB of "ext4" or "tmpfs" on a directory.
func mountSmallDisk(t *testing.T, kind, dir string) smallDisk {
	t.Helper()
	script := "mount -t tmpfs -o size=160m small " + dir
	if kind == "ext4" {
		script = "truncate -s 160M image; mke2fs -q -t ext4 -b 4096 -m 0 image; mount -o loop image " + dir
	}
	user{}.sh(t, t.TempDir(), script+"; chmod 700 "+dir)
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return smallDisk{t, dir}
}

func (d smallDisk) fill() {
	d.t.Helper()
	filler, err := os.OpenFile(d.dir+"/filler", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	check(d.t, err)
	defer filler.Close()
	for _, size := range []int{1 << 20, 4096, 4096} { // a sync gives back what ext4 had set aside
		piece := make([]byte, size)
		for err = nil; err == nil; {
			_, err = filler.Write(piece)
		}
		if !errors.Is(err, unix.ENOSPC) {
			d.t.Fatal(err)
		}
		check(d.t, unix.Syncfs(int(filler.Fd())))
	}
}

func (d smallDisk) free() {
	d.t.Helper()
	check(d.t, os.Remove(d.dir+"/filler"))
	user{}.sh(d.t, d.dir, "sync -f .")
}

func (d smallDisk) roomMB() int64 {
	d.t.Helper()
	var fs unix.Statfs_t
	check(d.t, unix.Statfs(d.dir, &fs))
	return int64(fs.Bavail) * fs.Bsize >> 20
}

// onSmallHosts gives test a helper whose state_dir is a smallDisk, of each kind.
func onSmallHosts(t *testing.T, test func(t *testing.T, s *service, host smallDisk)) {
	t.Helper()
	for _, kind := range []string{"ext4", "tmpfs"} {
		t.Run(kind, func(t *testing.T) {
			s := serveWithDisks(t)
			s.helper.stop(t)
			host := mountSmallDisk(t, kind, s.helperHome+"/state")
			s.startHelper(t)
			test(t, s, host)
		})
	}
}

// remount makes the next call read a volume from the host's disk, and not from memory.
func (s *service) remount(t *testing.T) {
	t.Helper()
	s.helper.stop(t)
	s.startHelper(t)
}

// held starts a script, in a workspace unless id is empty, and returns once the script has printed something.
// The function that it returns closes the script's stdin, and waits for the result.
func (s *service) held(t *testing.T, id rpc.WorkspaceID, text string) (resume func() *rpc.RunJobResult) {
	t.Helper()
	r := script(text)
	r.Command.Interactive, r.Workspace.ID = true, id
	job := s.submit(t, r)
	s.awaitOutput(t, "the job has begun", job)
	return func() *rpc.RunJobResult {
		_ = s.Input(t.Context(), rpc.InputParams{JobID: job, EOF: true}) // it may have been stopped
		return s.wait(t, job)
	}
}

func blamesTheHost(t *testing.T, what string, err error) {
	t.Helper()
	e, _ := errors.AsType[*rpc.Error](err)
	if e == nil || e.Code != rpc.CodeStoreFailed || !strings.Contains(e.Message, "host's disk") || e.Hint == "" || strings.Contains(e.Hint, "quota_mb") {
		t.Errorf("%s: got %#v, want an error that names the host's disk", what, e)
	}
}

func (b bench) info() *rpc.WorkspaceInfo {
	b.t.Helper()
	info, err := b.WorkspaceInfo(b.t.Context(), b.id)
	check(b.t, err)
	return info
}

const (
	makeFiles = "mkdir src; for i in 1 2 3 4 5; do seq $i 99999 >src/$i; done; seq 999 >~/notes; "
	sumFiles  = "cat src/* ~/notes | cksum"
)

func TestFinishedWorkSurvivesTheHostFillingUp(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
		sum := b.sh(makeFiles + sumFiles)
		survives := func(what string, b bench) {
			t.Helper()
			host.fill()
			s.helper.stop(t) // which writes back all that the volume has in memory
			host.free()
			s.startHelper(t)
			equal(t, what, b.sh(sumFiles), sum)
		}
		survives("a job's files", b)

		_, err := b.CreateCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
		check(t, err)
		b.sh("rm -r src")
		_, err = b.RestoreCheckpoint(t.Context(), rpc.CheckpointParams{ID: b.id})
		check(t, err)
		survives("restored files", b)

		fork, err := b.ForkWorkspace(t.Context(), rpc.ForkParams{ID: b.id})
		check(t, err)
		survives("a fork's files", bench{s.Client, t, fork.ID})

		b.write("src/6", "written")
		check(t, b.RemoveFile(t.Context(), rpc.RemoveParams{ID: b.id, Path: "src/1"}))
		sum = b.sh(sumFiles)
		survives("a write and a removal", b)
		equal(t, "the disk's error", b.info().DiskError, nil)
	})
}

func TestAJobWhoseWritesAreLostSaysSoAndTheVolumeComesBack(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
		sum := b.sh(makeFiles + sumFiles)
		// These two keep the volume open throughout.
		server := s.held(t, b.id, "echo begun; sleep 1000")
		stray, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*/workspace/src/1", s.helper.cmd.Process.Pid))
		check(t, err)
		holder, err := os.Open(stray[0])
		check(t, err)
		defer holder.Close()

		editor := s.held(t, b.id, "echo begun; cat; sed -i s/1/one/ src/1; seq 9999 >new")
		host.fill()
		r := editor()
		equal(t, "the job's status", r.Status, rpc.StatusInterrupted)
		blamesTheHost(t, "the job", r.Error)
		blamesTheHost(t, "the job beside it", server().Error)
		if b.info().DiskError == nil {
			t.Error("workspace.info reports no error")
		}

		host.free()
		r = b.try(sumFiles + "; echo again >new")
		equal(t, "the older files", b.succeeded(r), sum)
		contains(t, "a later job's messages", strings.Join(r.PolicyDecision.Messages, "\n"), "host's disk")
		contains(t, "the helper's log", s.helper.logged(t), "a volume has had I/O errors")
		contains(t, "the daemon's log", s.daemon.logged(t), "host's disk")

		check(t, holder.Close()) // the last of the old mount, which must not write to the volume as it goes
		s.helper.stop(t)
		user{}.sh(t, host.dir, "for v in volumes/*.ext4; do flock $v e2fsck -fn $v; done")
		s.startHelper(t)
		equal(t, "the files, from the disk", b.sh(sumFiles+"; cat new"), sum+"again\n")
		contains(t, "workspace info", succeed(t, user{}.runner(t, "workspace", "info", string(b.id), "--socket", s.socket)), "host's disk")
		contains(t, "a command's result in MCP", b.tool(s, "workspace_exec", `{"command":"true"}`), "host's disk")
	})
}

func TestOnAFullHostAWorkspaceCanBeReadAndTidied(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
		sum := b.sh(makeFiles + "head -c 40M /dev/zero >large; echo old >text; " + sumFiles)
		host.fill()
		s.remount(t) // as after half a minute without a call
		host.fill()  // with the room that the helper gave up as it stopped
		_, err := b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: "text", Content: new("new")})
		blamesTheHost(t, "a write", err)
		_, err = b.ForkWorkspace(t.Context(), rpc.ForkParams{ID: b.id})
		blamesTheHost(t, "a fork", err)
		equal(t, "the file", b.read("text"), "old\n")

		check(t, b.RemoveFile(t.Context(), rpc.RemoveParams{ID: b.id, Path: "large"}))
		eventually(t, "the host has the room back", func() bool { return host.roomMB() > 30 })
		b.write("text", "new")
		equal(t, "the other files", b.sh(sumFiles), sum)
		equal(t, "the disk's error", b.info().DiskError, nil)
	})
}

func TestAWorkspaceThatOverfillsTheHostIsNotStuck(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
		sum := b.sh(makeFiles + sumFiles)
		room := host.roomMB()
		blamesTheHost(t, "the job", b.try("head -c 300M /dev/zero >large").Error)
		if err := b.RemoveFile(t.Context(), rpc.RemoveParams{ID: b.id, Path: "large"}); rpc.CodeOf(err) != rpc.CodeNotFound {
			check(t, err)
		}
		eventually(t, "the host has the room back", func() bool { return host.roomMB() > room-10 })
		s.remount(t)
		equal(t, "the older files", b.sh(sumFiles), sum)
	})
}

func TestADamagedVolumeIsRepaired(t *testing.T) {
	s := serveWithDisks(t)
	needPrograms(t, "debugfs")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
	b.sh("echo kept >kept; echo stray >stray")
	s.helper.stop(t)
	user{}.sh(t, s.helperHome+"/state/volumes", `v=$(ls); printf 'unlink workspace/stray\nssv state 3\n' | flock $v debugfs -w -f - $v`)
	s.startHelper(t)
	equal(t, "the files, and the one that had lost its name", b.sh("cat kept lost+found*/*"), "kept\nstray\n")
	if b.info().DiskError == nil {
		t.Error("workspace.info reports no error")
	}
	check(t, b.DeleteWorkspace(t.Context(), b.id))
	equal(t, "what is left", user{}.sh(t, s.helperHome+"/state/volumes", "ls"), "")
}

func TestAJobWhoseDiskLosesWritesHasNoChangesOrArtifacts(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		// The job writes little, and the host has room again by its end.
		r := onDisk(20, "echo begun; read; seq 9999 >out; sync -f .; echo synced; read")
		r.Command.Interactive, r.Policy.ArtifactGlobs = true, []string{"out"}
		id := s.submit(t, r)
		for _, step := range []struct {
			printed string
			then    func()
		}{{"begun", host.fill}, {"synced", host.free}} {
			eventually(t, "the job has "+step.printed, func() bool {
				r := s.get(t, id)
				return strings.Contains(r.Stdout.Text, step.printed) || r.Status.Terminal()
			})
			step.then()
			_ = s.Input(t.Context(), rpc.InputParams{JobID: id, Data: []byte("\n")}) // it may have been stopped
		}
		lost := s.wait(t, id)
		blamesTheHost(t, "the job", lost.Error)
		equal(t, "its result", fmt.Sprint(lost.Status, len(lost.Artifacts), len(lost.Changes), lost.ChangesTruncated), "interrupted0 0 true")
		equal(t, "the next job's error", s.run(t, onDisk(20, "seq 9999 >out; sync -f .")).Error, nil)
	})
}

func TestWithoutTheHelperAFullHostIsNotTakenForTheQuota(t *testing.T) {
	needRoot(t)
	s := newService(t, user{}, "").startDaemon(t)
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
	files, err := filepath.Glob(s.store + "/workspaces/*/files")
	check(t, err)
	host := mountSmallDisk(t, "tmpfs", files[0])
	s.daemon.stop(t)
	s.startDaemon(t)
	sum := b.sh(makeFiles + sumFiles)
	host.fill()
	_, err = b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: "src/1", Content: new("new")})
	blamesTheHost(t, "a write", err)
	contains(t, "what a command is told", b.try("echo new >new").Stderr.Text, "No space left")
	host.free()
	equal(t, "the older files", b.sh(sumFiles), sum)
}

// Format 1 made its smallest volumes without a journal.
func TestAVolumeWithoutAJournalOpens(t *testing.T) {
	s := serveWithDisks(t)
	b := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(1))})
	b.write("file", "kept")
	s.helper.stop(t)
	contains(t, "a new volume", user{}.sh(t, s.helperHome+"/state/volumes", "v=$(ls); flock $v dumpe2fs -h $v; tune2fs -O ^has_journal $v"), "has_journal")
	s.startHelper(t)
	equal(t, "its file", b.sh("cat file"), "kept")
}
