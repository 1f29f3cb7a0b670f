//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// nextNumber prints the number on the drive, and then the next one, which a process counts in its memory and stores.
// If there is no such process, it starts one, and prints "anew" too.
const nextNumber = `dd if=number iflag=direct status=none
[[ -p /dev/shm/ask ]] || {
	anew=anew; mkfifo /dev/shm/ask /dev/shm/answer
	(n=$(<number); while read </dev/shm/ask; do echo $((++n)) >number; echo $n >/dev/shm/answer; done) &>/dev/null &
}
echo >/dev/shm/ask; echo $(</dev/shm/answer) $anew`

// advance runs nextNumber, and checks that the drive and the memory are of one instant.
func (b box) advance() (stored int, anew bool) {
	b.t.Helper()
	await(b.t, string(b.id)+" works", func() bool { // A daemon may not have noticed yet that it has lost its helper.
		r, err := b.SandboxExec(b.t.Context(), rpc.SandboxExecParams{ID: b.id, Command: rpc.Command{Shell: "true"}}, rpc.Events{})
		if err == nil && r.Error != nil {
			err = r.Error
		}
		if err != nil {
			b.t.Log(err)
		}
		return err == nil
	})
	fields := strings.Fields(b.sh(nextNumber))
	stored, err := strconv.Atoi(fields[0])
	check(b.t, err)
	equal(b.t, "the number in the memory of "+string(b.id), fields[1], strconv.Itoa(stored+1))
	return stored, len(fields) > 2
}

// guestsUnderFaults has each fault strike each call on a guest. It has few rounds, as each takes seconds here.
func (h *installation) guestsUnderFaults(t *testing.T) {
	b := h.site(rpc.Firecracker).box(t, rpc.SandboxSettings{Limits: rpc.Limits{MemoryMB: new(int64(128)), DiskMB: new(int64(64))}})
	b.sh("echo 0 >number")
	b.advance()
	base, ctx := b.checkpoint(""), t.Context()
	number := 1
	calls := []struct {
		name string
		call func() error
	}{
		{"checkpoint", func() error { return second(b.CheckpointSandbox(ctx, rpc.SandboxCheckpointParams{ID: b.id})) }},
		{"fork", func() error { return second(b.ForkSandbox(ctx, rpc.SandboxForkParams{ID: b.id, Count: new(2)})) }},
		{"pause", func() error { return second(b.PauseSandbox(ctx, b.id)) }},
		{"resume", func() error { return second(b.ResumeSandbox(ctx, b.id)) }},
		{"restore", func() error {
			return second(b.RestoreSandbox(ctx, rpc.SandboxCheckpointRef{ID: b.id, Checkpoint: string(base.Checkpoint)}))
		}},
	}
	// The first run of each call has no fault, and tells how long it takes.
	faults := []string{"none", daemonUnit, helperUnit, "a full disk", daemonUnit, helperUnit, "little room"}
	random := seeded(0)
	for _, c := range calls {
		var took time.Duration
		for _, fault := range faults {
			if c.name == "resume" {
				b.pause()
			}
			err := underFault(t, fault, time.Duration(random.Float64()*float64(took)), func() error {
				began := time.Now()
				defer func() { took = max(took, time.Since(began)) }()
				return c.call()
			})
			what := fmt.Sprintf("%s (fault: %s)", c.name, fault)
			stored, anew := b.advance()
			t.Logf("%s: %v; then %d, anew %t", what, err, stored, anew)
			if c.name == "restore" && (err == nil || stored == 1) {
				number = 1
			}
			equal(t, "the number after "+what, stored, number)
			if fault == "none" {
				check(t, err)
			}
			if anew && (fault == "none" || fault == daemonUnit && c.name != "restore" || c.name == "pause" && err == nil) {
				t.Errorf("the process is gone after %s", what)
			}
			copies := b.checkAndDeleteCopies(base.Checkpoint, number)
			if want := map[string]int{"checkpoint": 1, "fork": 2}[c.name]; copies > want || err == nil && copies < want {
				t.Errorf("%s has left %d copies", what, copies)
			}
			number++
		}
	}
	b.deleteCheckpoint(base.Checkpoint)
	check(t, b.DeleteSandbox(ctx, b.id))
	restart(t, daemonUnit) // which finishes the deletions that a lost helper has cut off
	await(t, "no drive, memory or layer is left", func() bool { return guestFiles(t) == "" })
	h.onlyTheServicesRun(t)
}

func second[T any](_ T, err error) error { return err }

// underFault makes a call on a disk without room, or kills a unit at some time after its start.
func underFault(t *testing.T, fault string, after time.Duration, call func() error) error {
	switch fault {
	case "none":
		return call()
	case "a full disk", "little room":
		asRoot(t, "cd /var/lib; sync; fallocate --length 1T filler || :; cat /dev/zero >>filler || :")
		defer asRoot(t, "rm /var/lib/filler; sync")
		if fault == "little room" { // It is enough for a record, and not for the memory.
			asRoot(t, "truncate --size -1M /var/lib/filler; sync")
		}
		return call()
	}
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	time.Sleep(after)
	killAndAwait(t, fault)
	return <-ended
}

// checkAndDeleteCopies counts the other sandboxes, and the checkpoints but one. Each must have a number, and a checkpoint its process too.
func (b box) checkAndDeleteCopies(but rpc.CheckpointID, number int) (copies int) {
	t := b.t
	checkAndDelete := func(one box) (anew bool) {
		stored, anew := one.advance()
		equal(t, "the number of the copy "+string(one.id), stored, number)
		check(t, b.DeleteSandbox(t.Context(), one.id))
		copies++
		return anew
	}
	sandboxes, err := b.ListSandboxes(t.Context(), rpc.SandboxListParams{})
	check(t, err)
	for _, info := range sandboxes.Sandboxes {
		if info.ID != b.id {
			checkAndDelete(b.other(info.ID))
		}
	}
	checkpoints, err := b.ListSandboxCheckpoints(t.Context(), rpc.SandboxCheckpointsParams{ID: b.id})
	check(t, err)
	for _, c := range checkpoints.Checkpoints {
		if c.Checkpoint != but {
			one, _ := b.from(rpc.SandboxParams{Checkpoint: string(c.Checkpoint)})
			equal(t, "whether a checkpoint lacks its process", checkAndDelete(one), false)
			b.deleteCheckpoint(c.Checkpoint)
		}
	}
	return copies
}

// guestFiles lists what the helper keeps of microVMs' drives and memory.
func guestFiles(t *testing.T) string {
	return asRoot(t, "find "+longState+"/volumes -name '*.drive*' -o -name '*.memory*' -o -name '*.saved'")
}
