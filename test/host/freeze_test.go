//go:build testhost

package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

// An emulated host can stop whole. docs/testing.md says what is known of the causes.
//
// The heartbeat that detects this is a byte a second to the third serial port, which the guest's kernel echoes.
// No program of ours takes part, so a test that hangs leaves it beating, and fails. Each byte is also an
// interrupt, which would wake a CPU that halted after QEMU lost the interrupt of its one-shot timer.
const (
	// answerHeartbeat begins the guest's script. A terminal echoes only while it is open.
	answerHeartbeat = "cat /dev/ttyS2 >/dev/null &\n"
	// maxMissedBeats is how many seconds without an echo count as a freeze.
	maxMissedBeats = 30
	// maxResumes is how many freezes one run may survive.
	maxResumes = 3
)

var errFrozen = fmt.Errorf("the test host froze: its kernel echoed nothing for %d s", maxMissedBeats)

// heartbeatStops reports whether the guest stops echoing, once it has begun, before ctx ends.
func heartbeatStops(ctx context.Context, port *os.File) bool {
	begun, missed, echo := false, 0, make([]byte, 4096)
	for ; missed < maxMissedBeats; time.Sleep(time.Second / 2) {
		if ctx.Err() != nil {
			return false
		}
		_ = port.SetDeadline(time.Now().Add(time.Second / 2))
		_, _ = port.WriteString("\n") // a failure shows as a missing echo
		if _, err := port.Read(echo); err == nil {
			begun, missed = true, 0
		} else if begun {
			missed++
		}
	}
	return true
}

// socketPair returns two connected sockets that take deadlines, and are closed when the test ends.
func socketPair(t *testing.T) (ours, theirs *os.File) {
	t.Helper()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, 0)
	check(t, err)
	ours, theirs = os.NewFile(uintptr(fds[0]), "ours"), os.NewFile(uintptr(fds[1]), "theirs")
	t.Cleanup(func() { check(t, errors.Join(ours.Close(), theirs.Close())) })
	return ours, theirs
}

// A monitor is the path of the socket of QEMU's human monitor.
type monitor string

// monitorEcho matches the lines in which the monitor repeats a command, with escapes for a terminal.
var monitorEcho = regexp.MustCompile(`(?m)^\(qemu\).*\n?`)

// ask runs commands, and returns what the monitor prints within two seconds.
func (m monitor) ask(commands ...string) string {
	conn, err := net.Dial("unix", string(m))
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(2 * time.Second))
	fmt.Fprintln(conn, strings.Join(commands, "\n"))
	answer, _ := io.ReadAll(conn) // which only the deadline ends
	return monitorEcho.ReplaceAllString(string(answer), "")
}

// runResuming runs the tests of test/e2e that match a pattern. Their steps must not depend on each other.
func (m *machine) runResuming(t *testing.T, pattern string) {
	t.Helper()
	check(t, resume(t, func(skip string) (string, error) { return m.run(t, e2e(pattern)+" -test.skip "+shellQuote(skip)) }))
}

// endedStep matches the verdict of a test's direct subtest.
var endedStep = regexp.MustCompile(`(?m)^\s*--- (?:PASS|FAIL|SKIP): (\w+)/([^/ ]+) `)

// resume calls run again after each freeze, with a pattern for -test.skip that matches the
// steps that have ended. A step that failed before a freeze stays failed.
func resume(t *testing.T, run func(skip string) (output string, err error)) error {
	t.Helper()
	var all string
	for resumes := 0; ; resumes++ {
		var ended []string
		for _, step := range endedStep.FindAllStringSubmatch(all, -1) {
			ended = append(ended, "^"+step[1]+"$/^"+regexp.QuoteMeta(step[2])+"$")
		}
		output, err := run(strings.Join(ended, "|"))
		all += output
		if !errors.Is(err, errFrozen) || resumes == maxResumes {
			return errors.Join(err, ranInFull(all))
		}
		t.Logf("%v\nresuming in a new machine at the step that had not ended (%d of at most %d times)", err, resumes+1, maxResumes)
	}
}

func TestOnlyAFreezeIsResumed(t *testing.T) {
	type boot struct {
		output string
		err    error
	}
	const first, second = "--- PASS: TestX/a(b)/inner (1s)\n--- PASS: TestX/a(b) (1s)\n", "--- PASS: TestX/c/inner (1s)\n"
	frozen := boot{second, errFrozen}
	for name, c := range map[string]struct {
		boots    []boot
		lastSkip string
		passes   bool
	}{
		"a freeze":                  {[]boot{{first + second, errFrozen}, {second, nil}}, `^TestX$/^a\(b\)$`, true},
		"a failure before a freeze": {[]boot{{"--- FAIL: TestX/a (1s)\n", errFrozen}, {second, nil}}, `^TestX$/^a$`, false},
		"a hang":                    {[]boot{{first, errSilent}}, "", false},
		"too many freezes":          {[]boot{frozen, frozen, frozen, frozen}, "", false},
	} {
		t.Run(name, func(t *testing.T) {
			var skips []string
			err := resume(t, func(skip string) (string, error) {
				if len(skips) == len(c.boots) {
					t.Fatal("one boot too many")
				}
				next := c.boots[len(skips)]
				skips = append(skips, skip)
				return next.output, next.err
			})
			if (err == nil) != c.passes || len(skips) != len(c.boots) || skips[len(skips)-1] != c.lastSkip {
				t.Errorf("the error is %v, after boots that skipped %q", err, skips)
			}
		})
	}
}

func TestAStoppedMachineIsFrozenAndASilentOneIsNot(t *testing.T) {
	p := payload(t.TempDir())
	m := machine{image: cachedImage(t, p.addFirecracker(t)), accelerator: emulated, payload: p, nested: true}
	m.assets = p.disk(t, "") // any file will do
	m.onLine = func(line string, qemu monitor) {
		if line == "awake" {
			qemu.ask("stop")
		}
	}
	output, err := m.run(t, fmt.Sprintf("sleep %d; echo awake; sleep 600", maxMissedBeats+5))
	if output != "awake\n" || !errors.Is(err, errFrozen) || !strings.Contains(err.Error(), "VM status: paused") {
		t.Errorf("the output is %q, and the error %v", output, err)
	}
}
