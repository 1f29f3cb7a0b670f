package e2e

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestAnIdleAgentSetsItselfNoAlarm(t *testing.T) {
	s := serveWithHelper(t, "")
	b := s.box(t, rpc.SandboxSettings{})
	for range 50 { // Enough work for the agent to collect its garbage.
		b.sh("head -c 50000 /dev/zero | tr '\\0' x")
	}
	b.sh("sleep 9600 & until grep -q sleep /proc/$!/comm; do :; done")
	agent := procField(t, hostProcesses("sleep", "9600")[0], "PPid")
	eventually(t, "each thread of the agent sleeps until it is woken", func() bool {
		threads, err := filepath.Glob("/proc/" + agent + "/task/*")
		check(t, err)
		return len(threads) > 0 && !slices.ContainsFunc(threads, func(thread string) bool { return !sleepsForGood(t, thread) })
	})
}

// sleepsForGood reports whether a thread is in a wait that has no timeout, or one of over a year.
func sleepsForGood(t *testing.T, thread string) bool {
	t.Helper()
	call, err := os.ReadFile(thread + "/syscall")
	check(t, err)
	var number, first, second, third, timeout uint64
	if _, err := fmt.Sscan(string(call), &number, &first, &second, &third, &timeout); err != nil {
		return false // It is running.
	}
	switch number {
	case unix.SYS_WAITID:
		return true
	case unix.SYS_EPOLL_PWAIT:
		return int32(timeout) == -1
	case unix.SYS_FUTEX:
		if timeout == 0 {
			return true
		}
		memory, err := os.Open(thread + "/mem")
		check(t, err)
		defer memory.Close()
		var wait unix.Timespec
		check(t, binary.Read(io.NewSectionReader(memory, int64(timeout), 16), binary.NativeEndian, &wait))
		return time.Duration(wait.Nano()) > 365*24*time.Hour
	}
	return false
}
