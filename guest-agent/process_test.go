package guestagent

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
)

type (
	start = guestproto.Start
	exit  = guestproto.Exit
)

var (
	session = start{Leftovers: guestproto.EndSession}
	killed  = exit{Signal: int(unix.SIGKILL), Killed: true}
)

func TestEveryProcessStartsTheSameWay(t *testing.T) {
	inEachJail(t, func(d *daemon) {
		const script = `echo $A; echo oops >&2; cat; for fd in 3 4 5 6 7 8 9; do [ -e /proc/self/fd/$fd ] && echo leaked $fd; done; exit 3`
		for _, leftovers := range []guestproto.Leftovers{guestproto.EndSandbox, guestproto.EndSandbox, guestproto.EndSession, guestproto.EndSession, guestproto.EndSandbox} {
			c := d.sh(script, start{Env: []string{"A=b"}, Leftovers: leftovers})
			c.ends(exit{Code: 3}, "b\n")
			if c.stderr != "oops\n" {
				d.Errorf("stderr is %q", c.stderr)
			}
		}
	})
}

func TestTheAgentOutlivesAProcessThatCannotStart(t *testing.T) {
	d := running(t)
	for _, c := range []struct {
		want guestproto.Cause
		start
	}{
		{guestproto.CauseNotFound, start{Argv: []string{"absent"}}},
		{guestproto.CauseCwd, start{Argv: []string{"true"}, Cwd: "nowhere"}},
		{guestproto.CauseDigest, start{Argv: []string{"true"}, SHA256: "0"}},
		{guestproto.CauseSpawn, start{}},
		{guestproto.CauseEnded, start{Argv: []string{"true"}, Beside: 99}},
		{guestproto.CauseAccess, start{Argv: []string{"/etc/passwd"}}}, // This uses up the child that was forked ahead.
		{guestproto.CauseAccess, start{Argv: []string{"/etc/passwd"}}},
	} {
		err := failureIn(d.send(c.start).next())
		if failure, ok := errors.AsType[*guestproto.Failure](err); !ok || failure.Cause != c.want {
			t.Errorf("%+v: %v, want the cause %s", c.start, err, c.want)
		}
	}
	d.sh("echo fine", start{}).ends(exit{}, "fine\n")
}

func TestStdinArrivesWholeAndThenEnds(t *testing.T) {
	c := running(t).sh("wc -c", start{Stdin: true})
	stdin := c.stdin()
	_, err := stdin.Write(make([]byte, 5<<20))
	c.check(errors.Join(err, stdin.CloseWrite()))
	c.ends(exit{}, "5242880\n")
}

func TestUnreadInputHoldsUpNoKill(t *testing.T) {
	c := running(t).sh("exec sleep 600", start{Stdin: true})
	stdin, wrote := c.stdin(), make(chan int)
	_, err := stdin.Write(make([]byte, 128<<10)) // more than the pipe holds
	c.check(err)
	go func() {
		n, _ := stdin.Write(make([]byte, 16<<20))
		wrote <- n
	}()
	c.tell(guestproto.TypeKill)
	c.ends(killed, "")
	stdin.Close()
	if n := <-wrote; n > 2<<20 {
		t.Errorf("the agent took %d bytes that no process read", n)
	}
}

func TestASignalReachesItsProcessAlone(t *testing.T) {
	d := running(t)
	const script = `trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 0.01; done`
	one, other := d.sh(script, session), d.sh(script, session)
	one.await("ready")
	other.await("ready")
	one.control(guestproto.Control{Signal: int(unix.SIGUSR1)})
	one.ends(exit{Code: 7}, "ready\ncaught\n")
	other.control(guestproto.Control{Signal: int(unix.SIGTERM)})
	if got := other.wait(); got.Signal != int(unix.SIGTERM) || got.Killed {
		t.Errorf("the other ended with %+v", got)
	}
}

func TestATerminalIsResizedAndItsInputEnded(t *testing.T) {
	c := running(t).sh(`trap 'stty size; resized=1' WINCH; stty -echo; stty size; until [ $resized ]; do sleep 0.01; done; cat`,
		start{Stdin: true, Terminal: guestproto.Size{Rows: 3, Cols: 4}})
	c.await("3 4")
	c.control(guestproto.Control{Size: guestproto.Size{Rows: 5, Cols: 6}})
	c.await("5 6")
	stdin := c.stdin()
	_, err := io.WriteString(stdin, "half a line")
	c.check(errors.Join(err, stdin.CloseWrite()))
	c.ends(exit{}, "3 4\r\n5 6\r\nhalf a line")
}

func TestInputNeverOvertakesAResize(t *testing.T) {
	c := running(t).sh(`stty -echo; echo ready; while read line; do stty size; done`, start{Stdin: true, Terminal: guestproto.Size{Rows: 1, Cols: 4}})
	c.await("ready")
	stdin := c.stdin()
	for rows := 2; rows < 100; rows++ {
		c.stdout = ""
		c.control(guestproto.Control{Size: guestproto.Size{Rows: rows, Cols: 4}})
		_, err := io.WriteString(stdin, "\n")
		c.check(err)
		c.await(" 4")
		if !strings.Contains(c.stdout, fmt.Sprint(rows, " 4")) {
			t.Fatalf("after a resize to %d rows: %q", rows, c.stdout)
		}
	}
}

func TestAPinnedProgramIsRefusedWhileAnythingCouldSwapIt(t *testing.T) {
	d := running(t)
	pinned := start{Argv: []string{"./p"}, SHA256: fmt.Sprintf("%x", sha256.Sum256([]byte("#!/bin/sh\n"))), Leftovers: guestproto.EndSession}
	d.sh(`printf '#!/bin/sh\n' >p; chmod +x p`, session).ends(exit{}, "")
	d.send(pinned).ends(exit{}, "")
	d.sh(`setsid sh -c 'touch left; exec sleep 600' >/dev/null 2>&1 & until [ -e left ]; do sleep 0.01; done`, session).ends(exit{}, "")
	if d.send(pinned).next().Type != guestproto.TypeFailure {
		t.Error("it started beside a process that an earlier one left")
	}
}

func TestLeftoversGetAGraceToFinishTheirOutput(t *testing.T) {
	inEachJail(t, func(d *daemon) {
		for _, how := range []start{session, {}} {
			d.sh(`(while kill -0 $$ 2>/dev/null; do sleep 0.01; done; echo late) &`, how).ends(exit{}, "late\n")
		}
	})
}

func TestATimeoutKills(t *testing.T) {
	running(t).sh("exec sleep 600", start{Timeout: time.Millisecond}).ends(killed, "")
}

func TestAKillEndsAndCountsAllInTheSandbox(t *testing.T) {
	inEachJail(t, func(d *daemon) {
		job := d.sh("sleep 600 & setsid sleep 600 & echo ready; wait", start{})
		job.await("ready")
		beside := d.sh("exec sleep 600", start{Leftovers: guestproto.EndSession, Beside: job.id})
		job.tell(guestproto.TypeKill)
		job.ends(exit{Signal: int(unix.SIGKILL), Killed: true, KilledProcesses: 3}, "ready\n")
		beside.ends(exit{Signal: int(unix.SIGKILL), WithJob: true}, "")
		err := failureIn(d.send(start{Argv: []string{"true"}, Leftovers: guestproto.EndSession, Beside: job.id}).next())
		if failure, ok := errors.AsType[*guestproto.Failure](err); !ok || failure.Cause != guestproto.CauseEnded {
			d.Errorf("a process beside the ended job: %v", err)
		}
		d.sh("echo again", start{}).ends(exit{}, "again\n")
	})
}

func TestLeftoversEndWithTheirSessionOrWithTheSandbox(t *testing.T) {
	inEachJail(t, func(d *daemon) {
		d.sh(`exec >/dev/null 2>&1; sleep 600 & setsid sh -c 'echo $$ >outsider; exec sleep 600' &
			until [ -s outsider ]; do sleep 0.01; done`, session).ends(exit{KilledProcesses: 1}, "")
		d.sh("true", start{}).ends(exit{KilledProcesses: 1}, "") // the outsider
		d.sh("true", start{}).ends(exit{}, "")
	})
}

func TestASlowReaderHoldsUpItsProcessAlone(t *testing.T) {
	d := running(t)
	const size = 4 << 20
	slow := d.sh(fmt.Sprintf("head -c %d /dev/zero; touch done", size), session)
	fast := d.sh(fmt.Sprintf("head -c %d /dev/zero; ls >&2", size), session)
	fast.ends(exit{}, strings.Repeat("\x00", size))
	if fast.stderr != "" {
		t.Error("the agent took all the output of a process that nobody read")
	}
	slow.ends(exit{}, strings.Repeat("\x00", size))
}

func TestOnlyTheHeadAndTheTailOfAFloodAreSent(t *testing.T) {
	c := running(t).sh("head -c 50000000 /dev/zero; printf end", start{Stdout: guestproto.Keep{Head: 10, Tail: 4096}})
	c.wait()
	if total := c.skipped + int64(len(c.stdout)); total != 50_000_003 || c.skipped == 0 || !strings.HasSuffix(c.stdout, "end") {
		t.Errorf("%d bytes came and %d were skipped", len(c.stdout), c.skipped)
	}
}

func TestAProcessOutlivesItsStream(t *testing.T) {
	d := running(t)
	abandoned := d.sh("read line; head -c 4000000 /dev/zero && echo $line >got", start{Stdin: true, Leftovers: guestproto.EndSession})
	abandoned.stream.Close()
	_, err := io.WriteString(abandoned.stdin(), "still here\n")
	d.check(err)
	d.sh("until [ -s got ]; do sleep 0.01; done; cat got", session).ends(exit{}, "still here\n")
}

func TestHundredsOfProcessesRunAtOnce(t *testing.T) {
	d := running(t)
	var all []*command
	for range 256 {
		all = append(all, d.sh("exec cat", start{Stdin: true, Leftovers: guestproto.EndSession}))
	}
	for i, c := range all {
		stdin := c.stdin()
		_, err := fmt.Fprint(stdin, i)
		d.check(errors.Join(err, stdin.CloseWrite()))
	}
	for i, c := range all {
		c.ends(exit{}, fmt.Sprint(i))
	}
}
