package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// A tenant works in one sandbox after another, and remembers what the runner has acknowledged.
type tenant struct {
	*rpc.Client
	name   string
	random *rand.Rand
	// id is the sandbox that the tenant has, or is trying to make, and made says which.
	id      rpc.SandboxID
	made    bool
	count   int
	written []string
	// deleted are the sandboxes whose deletion has been acknowledged.
	deleted []rpc.SandboxID
	faults  []string
}

// step makes one call. A kill may fail any call, and then nothing has been acknowledged.
func (n *tenant) step(ctx context.Context) {
	n.count++
	name := fmt.Sprint("w", n.count)
	switch kind := n.random.IntN(40); {
	case !n.made:
		_, err := n.CreateSandbox(ctx, rpc.SandboxParams{ID: n.id, SandboxSettings: rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(32))}}})
		n.made = err == nil || rpc.CodeOf(err) == rpc.CodeConflict && detail(err, "field") == "id"
	case kind == 0:
		if n.verify(ctx) {
			n.replace(ctx)
		}
	case kind == 1:
		_, _ = n.StopSandbox(ctx, n.id)
	case kind < 20:
		if _, err := n.WriteSandboxFile(ctx, rpc.SandboxWriteParams{ID: n.id, Path: name, Content: new(name + "\n")}); err == nil {
			n.written = append(n.written, name)
		}
	default:
		p := shell(fmt.Sprintf("sleep 9200 & sleep 0.0%d; echo %s >%[2]s", n.random.IntN(5), name))
		p.ID = n.id
		if r, err := n.SandboxExec(ctx, p, rpc.Events{}); err == nil && r.Status == rpc.StatusCompleted && r.ExitCode != nil && *r.ExitCode == 0 {
			n.written = append(n.written, name)
		}
	}
}

// verify reports whether it could look at the sandbox, and notes each acknowledged write that is not there.
func (n *tenant) verify(ctx context.Context) bool {
	p := shell("cat /dev/null w* || :")
	p.ID = n.id
	r, err := n.SandboxExec(ctx, p, rpc.Events{})
	if rpc.CodeOf(err) == rpc.CodeNotFound {
		n.faults = append(n.faults, string(n.id)+" is gone")
	}
	if err != nil || r.Status != rpc.StatusCompleted || r.ExitCode == nil || *r.ExitCode != 0 {
		return false
	}
	found := strings.Fields(r.Stdout.Text)
	for _, name := range n.written {
		if !slices.Contains(found, name) {
			n.faults = append(n.faults, fmt.Sprintf("%s has lost %s", n.id, name))
		}
	}
	return true
}

// replace deletes the tenant's sandbox, however often that is cut off.
func (n *tenant) replace(ctx context.Context) {
	ctx = context.WithoutCancel(ctx)
	for err := n.DeleteSandbox(ctx, n.id); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound; err = n.DeleteSandbox(ctx, n.id) {
		time.Sleep(5 * time.Millisecond)
	}
	n.deleted = append(n.deleted, n.id)
	n.id, n.made, n.written = rpc.SandboxID(fmt.Sprint(n.name, "-", n.count)), false, nil
}

func TestFaultsKillingAnyProcessLosesNoWriteOfASandbox(t *testing.T) {
	s := serveWithDisks(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var working sync.WaitGroup
	tenants := make([]*tenant, 5)
	for i := range tenants {
		n := &tenant{Client: s.Client, name: fmt.Sprint("t", i), id: rpc.SandboxID(fmt.Sprint("t", i)), random: seeded(1 + i)}
		tenants[i] = n
		working.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
				n.step(context.WithoutCancel(ctx))
			}
		})
	}

	var agents []int
	var scratch []string
	random := seeded(0)
	for round := range *faultKills {
		time.Sleep(time.Duration(random.IntN(600)) * time.Millisecond)
		var live []int
		eventually(t, "there is a sandbox", func() bool { live = agentsOf(s.helper); return len(live) > 0 })
		agents, scratch = append(agents, live...), append(scratch, remains(s.helperHome+"/state")...)
		switch (round + round/3) % 3 {
		case 0:
			s.daemon.kill(t)
			s.startDaemon(t)
		case 1:
			s.helper.kill(t)
			s.startHelper(t)
		default:
			_ = syscall.Kill(live[random.IntN(len(live))], syscall.SIGKILL) // it may just have ended
		}
	}
	stop()
	working.Wait()

	calls, deleted := 0, 0
	for _, n := range tenants {
		if n.made {
			equal(t, "whether "+string(n.id)+" works", n.verify(t.Context()), true)
		}
		n.replace(t.Context())
		equal(t, "the faults of "+n.name, strings.Join(n.faults, "; "), "")
		calls, deleted = calls+n.count, deleted+len(n.deleted)
	}
	t.Logf("%d calls on %d sandboxes", calls, deleted)
	s.daemon.stop(t)
	s.startDaemon(t) // which finishes the deletions that a lost helper has cut off
	s.noSandboxIsStored(t)
	s.nothingRemains(t, agents, scratch)
}
