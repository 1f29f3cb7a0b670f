package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// serveWithDisks skips where the helper cannot make disks, as in a container without loop devices.
func serveWithDisks(t *testing.T) *service {
	t.Helper()
	s := serveWithHelper(t, "")
	if log := s.helper.logged(t); strings.Contains(log, "disk_mb cannot be enforced") {
		t.Skip(log)
	}
	return s
}

func onDisk(sizeMB int64, text string) *rpc.RunJobRequest {
	r := script(text)
	r.Limits.DiskMB, r.Policy.Require = &sizeMB, []rpc.IsolationKey{rpc.IsolateDisk}
	return r
}

func TestTheDiskLimitHolds(t *testing.T) {
	s := serveWithDisks(t)
	for _, c := range []struct {
		name   string
		sizeMB int64
		script string
		full   bool
	}{
		{"the limit can nearly be used", 100, "head -c 95M /dev/zero >f", false},
		{"the smallest disk works", 1, "echo x >f", false},
		{"a writer is stopped at it", 100, "cat /dev/zero >/tmp/f; test $(stat -c %s /tmp/f) -le $((101 << 20))", true},
		{"the three folders share it", 20, "head -c 8M /dev/zero | tee f ~/f /tmp/f >/dev/null; test $? = 1", true},
		{"empty files count", 1, "for i in $(seq 9999); do : >$i || exit 0; done; exit 1", true},
		{"it is named after the job has cleaned up", 8, "cat /dev/zero >f; sleep 2; rm f", true},
	} {
		r := s.wait(t, s.submit(t, onDisk(c.sizeMB, c.script)))
		equal(t, c.name, fmt.Sprint(r.Status, r.LimitsHit, r.Isolation.Disk), fmt.Sprint(rpc.StatusCompleted, map[bool][]string{true: {"disk"}}[c.full], rpc.Mechanism("loop_ext4")))
		equal(t, c.name+": refused", strings.Contains(r.Stderr.Text, "No space left"), c.full)
		exits("0")(t, r, "")
	}
}

func TestADiskThatIsUsedAgainHasNothingOfTheLastJob(t *testing.T) {
	s := serveWithDisks(t)
	const look = "stat -f -c '%i %f %d' .; find /workspace /tmp ~ -printf '%p %m\n'; "
	first := s.wait(t, s.submit(t, onDisk(50, look+"mkdir d; echo x | tee d/f ~/.rc /tmp/t >/dev/null; chmod 0 d /tmp")))
	eventually(t, "the sandbox is gone", func() bool { return len(remains(s.helperHome+"/state")) == 0 })
	equal(t, "the same file system, as it was", s.wait(t, s.submit(t, onDisk(50, look))).Stdout.Text, first.Stdout.Text)
}

func TestNoLoopDeviceOutlivesTheHelper(t *testing.T) {
	s := serveWithDisks(t)
	devices := func() string {
		return user{}.sh(t, "/", "cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep -c "+s.helperHome+" || :")
	}
	s.wait(t, s.submit(t, onDisk(10, "true")))
	equal(t, "while it runs", devices(), "1\n")
	s.helper.kill(t)
	eventually(t, "the device is free", func() bool { return devices() == "0\n" })
	s.startHelper(t) // which removes any cgroup that the kill left
}
