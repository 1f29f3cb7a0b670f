//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"fmt"
	"io"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// expire ends the sandbox's lifetime, and returns what has become of it.
func (b box) expire() string {
	_, err := b.UpdateSandbox(b.t.Context(), rpc.SandboxUpdateParams{ID: b.id, LifetimeMS: new(int64(1))})
	check(b.t, err)
	eventually(b.t, "the lifetime has ended", func() bool { return b.info().ExpiresAt == nil })
	info := b.info()
	return fmt.Sprint(info.State, " ", info.StopCause)
}

func lifetimeEndsInAPauseOrAStop(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{OnExpiry: rpc.ExpiryPause})
	running := b.background("read; echo whole")
	equal(t, "with pause", b.expire(), "paused ")
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: running, EOF: true}))
	equal(t, "its command", b.wait(running).Stdout.Text, "begun\nwhole\n")
	b.stop()
	equal(t, "with pause, when it is stopped already", b.expire(), "stopped requested")

	b = s.box(t, rpc.SandboxSettings{OnExpiry: rpc.ExpiryStop})
	running = b.background("read")
	b.write("f", "kept")
	equal(t, "with stop", b.expire(), "stopped expired")
	equal(t, "its command", b.wait(running).Status, rpc.StatusCancelled)
	r := b.exec(shell("cat f"))
	contains(t, "the next command", r.Stdout.Text+": "+r.Notice, "kept: the sandbox was stopped at the end of its lifetime")
}

func timeoutLeavesAPause(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{})
	status := func(id rpc.JobID) rpc.Status {
		r, err := b.Get(t.Context(), id)
		check(t, err)
		return r.Status
	}
	beside := b.background("read; echo whole")
	for ms := int64(150); ; ms *= 2 { // A slow machine needs longer to pause.
		p := shell("sleep 9400")
		p.Background, p.TimeoutMS = true, &ms
		id := b.exec(p).JobID
		info, err := b.PauseSandbox(t.Context(), b.id)
		check(t, err)
		isInTime := info.State == rpc.SandboxPaused && status(id) == rpc.StatusRunning
		eventually(t, "the command has timed out", func() bool { return status(id) == rpc.StatusTimedOut })
		if isInTime {
			break
		}
	}
	equal(t, "the state", b.info().State, rpc.SandboxPaused)
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: beside, EOF: true}))
	equal(t, "the command beside it", b.wait(beside).Stdout.Text, "begun\nwhole\n")

	p := shell("sleep 9400")
	p.TimeoutMS = new(int64(1))
	equal(t, "a timeout without a pause", fmt.Sprint(b.exec(p).Status, " ", b.info().State), "timed_out running")
}

func onlyAResumeEndsAManualPause(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{ManualResume: true})
	doomed, kept := b.background("read"), b.background("cat")
	content, feed := io.Pipe()
	uploaded := make(chan error, 1)
	go func() {
		_, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: "f"}, content)
		content.Close()
		uploaded <- err
	}()
	_, err := feed.Write(make([]byte, 8<<20)) // That is more than the buffers on its way hold.
	check(t, err)
	b.pause()
	go func() {
		_, _ = feed.Write([]byte("end")) // The upload may have been refused.
		feed.Close()
	}()
	equal(t, "a command", codeOf(b.exec(shell("true"))), rpc.CodeConflict)
	fed := make(chan error, 1)
	go func() { fed <- b.Input(t.Context(), rpc.InputParams{JobID: kept, Data: []byte("queued"), EOF: true}) }()
	equal(t, "the state", b.info().State, rpc.SandboxPaused)
	cancelled, err := b.Cancel(t.Context(), doomed)
	check(t, err)
	equal(t, "a cancel", cancelled.Status, rpc.StatusCancelled)
	eventually(t, "it is paused again", func() bool { return b.info().State == rpc.SandboxPaused })

	_, err = b.ResumeSandbox(t.Context(), b.id)
	check(t, err)
	check(t, <-fed)
	equal(t, "after a resume", b.wait(kept).Stdout.Text, "begun\nqueued")
	want := fmt.Sprintln(8<<20 + 3)
	if err := <-uploaded; err != nil { // It fails, unless the pause found it waiting for room.
		contains(t, "the upload's error", err.Error(), "paused")
		want = ""
	}
	equal(t, "its file", b.sh("stat -c %s f 2>/dev/null; :"), want)
	b.stop()
	equal(t, "a command after a stop", codeOf(b.exec(shell("true"))), rpc.CodeConflict)
}

func TestASandboxThatExpiresWithNoDaemonKeepsItsFilesIfItShould(t *testing.T) {
	t.Parallel()
	store := user{}.dir(t)
	sandbox := func(args ...string) string {
		return succeed(t, user{}.runner(t, append([]string{"--store-dir", store, "sandbox"}, args...)...))
	}
	sandbox("create", "kept", "--on-expiry", "stop")
	sandbox("exec", "kept", "-c", "echo text >f")
	sandbox("update", "kept", "--lifetime", "100ms")
	sandbox("create", "brief", "--lifetime", "100ms")
	eventually(t, "both have expired", func() bool {
		return len(decode[rpc.SandboxList](t, sandbox("list", "--json")).Sandboxes) == 1
	})
	equal(t, "the file", sandbox("exec", "kept", "cat", "f"), "text\n")
}
