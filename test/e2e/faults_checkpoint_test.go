package e2e

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// A brancher writes numbers to one sandbox while it takes checkpoints, restores, forks and pauses, and knows which number each copy must have.
type brancher struct {
	*rpc.Client
	id     rpc.SandboxID
	random *rand.Rand
	// possible are the numbers that the sandbox may have: one, unless a call has been cut off.
	possible []string
	// taken has those for the name of each checkpoint that was asked for, and acknowledged says which are sure to be there.
	taken        map[string][]string
	acknowledged map[string]bool
	calls        map[string]int
	faults       []string
	// history has a line for each call, to explain a fault.
	history []string
}

// setNumber leaves the old number or the new one, wherever it is cut off.
const setNumber = "head -c 30K /dev/urandom >>noise; echo %s >next && mv -f next number"

func (n *brancher) note(what ...any) {
	if len(n.faults) == 0 {
		n.history = append(n.history[max(len(n.history)-20, 0):], time.Now().Format("05.000 ")+fmt.Sprintln(what...))
	}
}

func (n *brancher) run(ctx context.Context, id rpc.SandboxID, text string) (stdout string, succeeded bool) {
	p := shell(text)
	p.ID = id
	r, err := n.SandboxExec(ctx, p, rpc.Events{})
	if err == nil {
		n.note(id, text, r.Status, r.Stdout.Text, r.Stderr.Text, r.Error, r.Notice)
	}
	if rpc.CodeOf(err) == rpc.CodeNotFound {
		n.faults = append(n.faults, string(id)+" is gone")
	}
	if err != nil || r.Status != rpc.StatusCompleted {
		return "", false
	}
	return strings.TrimSpace(r.Stdout.Text + r.Stderr.Text), true
}

// expect returns the number of a sandbox, however often that is cut off, and notes a fault unless it is a possible one.
func (n *brancher) expect(ctx context.Context, what string, id rpc.SandboxID, possible []string) []string {
	for deadline := time.Now().Add(waitTimeout); time.Now().Before(deadline) && len(n.faults) == 0; time.Sleep(5 * time.Millisecond) {
		if got, succeeded := n.run(ctx, id, "cat number"); succeeded {
			if !slices.Contains(possible, got) {
				n.faults = append(n.faults, fmt.Sprintf("%s has %q, want one of %v", what, got, possible))
			}
			return []string{got}
		}
	}
	n.faults = append(n.faults, what+" does not work")
	return possible
}

// insist repeats a deletion until it has been done.
func insist(remove func() error) {
	for err := remove(); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound; err = remove() {
		time.Sleep(5 * time.Millisecond)
	}
}

func (n *brancher) count(call string, err error) bool {
	n.note(call, err)
	n.calls[call]++
	if err != nil {
		n.calls[call+" cut off"]++
	}
	return err == nil
}

func (n *brancher) step(ctx context.Context, name string) {
	names := slices.Sorted(maps.Keys(n.taken))
	switch kind := n.random.IntN(10); {
	case kind < 3:
		n.possible = append(slices.Clip(n.possible), name)
		if output, succeeded := n.run(ctx, n.id, fmt.Sprintf(setNumber, name)); succeeded && output == "" {
			n.possible = []string{name}
		}
	case len(names) > 3:
		n.drop(ctx, names[n.random.IntN(len(names))])
	case kind < 5 || len(names) == 0:
		_, err := n.CheckpointSandbox(ctx, rpc.SandboxCheckpointParams{ID: n.id, Name: string(n.id) + name})
		n.taken[string(n.id)+name], n.acknowledged[string(n.id)+name] = n.possible, n.count("checkpoint", err)
	case kind == 5:
		from := names[n.random.IntN(len(names))]
		n.possible = slices.Concat(n.possible, n.taken[from])
		if _, err := n.RestoreSandbox(ctx, rpc.SandboxCheckpointRef{ID: n.id, Checkpoint: from}); n.count("restore", err) {
			n.possible = n.taken[from]
		}
		n.possible = n.expect(ctx, "a restored sandbox", n.id, n.possible)
	case kind == 6:
		if forks, err := n.ForkSandbox(ctx, rpc.SandboxForkParams{ID: n.id, Count: new(2)}); n.count("fork", err) {
			for _, fork := range forks.Sandboxes {
				n.expect(ctx, "a fork", fork.ID, n.possible)
				insist(func() error { return n.DeleteSandbox(ctx, fork.ID) })
			}
		}
	case kind == 7:
		_, err := n.PauseSandbox(ctx, n.id)
		n.count("pause", err)
	case kind == 8:
		_, err := n.ResumeSandbox(ctx, n.id)
		n.count("resume", err)
	default:
		n.possible = n.expect(ctx, "the sandbox", n.id, n.possible)
	}
}

// drop deletes a checkpoint, after a sandbox from it has shown that it is whole, or absent and never acknowledged.
func (n *brancher) drop(ctx context.Context, name string) {
	id := rpc.SandboxID("of" + name)
	for deadline := time.Now().Add(waitTimeout); ; time.Sleep(5 * time.Millisecond) {
		_, err := n.CreateSandbox(ctx, rpc.SandboxParams{ID: id, Checkpoint: name})
		if err == nil || detail(err, "field") == "id" {
			n.expect(ctx, "the checkpoint "+name, id, n.taken[name])
			break
		}
		if isAbsent := rpc.CodeOf(err) == rpc.CodeNotFound; isAbsent || time.Now().After(deadline) {
			if !isAbsent || n.acknowledged[name] {
				n.faults = append(n.faults, fmt.Sprint("the checkpoint ", name, ": ", err))
			}
			break
		}
	}
	insist(func() error { return n.DeleteSandbox(ctx, id) })
	insist(func() error { return n.DeleteSandboxCheckpoint(ctx, rpc.SandboxCheckpointRef{Checkpoint: name}) })
	delete(n.taken, name)
}

// branchUnder has branchers work on jails of both kinds while a fault is caused again and again, and then checks and deletes all.
func (s *service) branchUnder(t *testing.T, rounds int, fault func(round int)) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var working sync.WaitGroup
	var all []*brancher
	for i, kind := range []rpc.BackendKind{rpc.LocalProcess, rpc.Container, rpc.LocalProcess} {
		b := s.lasting(t, rpc.SandboxParams{ID: rpc.SandboxID(fmt.Sprint("b", i, "-")), SandboxSettings: rpc.SandboxSettings{Backend: rpc.Backend{Kind: kind}, Limits: rpc.Limits{DiskMB: new(int64(64))}}})
		b.sh(fmt.Sprintf(setNumber, "0"))
		all = append(all, &brancher{Client: s.Client, id: b.id, random: seeded(1 + i), possible: []string{"0"}, taken: map[string][]string{}, acknowledged: map[string]bool{}, calls: map[string]int{}})
	}
	for _, n := range all {
		working.Go(func() {
			for i := 1; ctx.Err() == nil && len(n.faults) == 0; i++ {
				n.step(context.WithoutCancel(ctx), fmt.Sprint(i))
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	random := seeded(0)
	for round := range rounds {
		time.Sleep(time.Duration(random.IntN(600)) * time.Millisecond)
		fault(round)
	}
	stop()
	working.Wait()

	for _, n := range all {
		n.expect(t.Context(), "the sandbox at the end", n.id, n.possible)
		for name := range n.taken {
			n.drop(t.Context(), name)
		}
		if len(n.faults) > 0 {
			t.Errorf("%s, after:\n%s", n.faults[0], strings.Join(n.history, ""))
		}
		t.Log(n.id, n.calls)
	}
	left, err := s.ListSandboxes(t.Context(), rpc.SandboxListParams{PageParams: rpc.PageParams{Limit: 1000}})
	check(t, err)
	for _, info := range left.Sandboxes { // Beside the three, those are forks whose reply was cut off. Each must be whole.
		eventually(t, string(info.ID)+" works", func() bool {
			r := box{s.Client, t, info.ID}.exec(shell("cat number"))
			return r.Status == rpc.StatusCompleted && r.Stderr.Text == ""
		})
		check(t, s.DeleteSandbox(t.Context(), info.ID))
	}
	s.daemon.stop(t)
	s.startDaemon(t) // which finishes the deletions that a lost helper has cut off
	s.noSandboxIsStored(t)
	s.nothingRemains(t, nil, nil)
}

func TestFaultsKillingAnyProcessLosesNoCheckpoint(t *testing.T) {
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	s.branchUnder(t, *faultKills, func(round int) {
		if round >= *faultKills*2/3 { // A new helper would clear away what the daemon leaves.
			round = 0
		}
		switch round % 5 {
		case 0, 2:
			s.daemon.kill(t)
			s.startDaemon(t)
		case 1, 3:
			s.helper.kill(t)
			s.startHelper(t)
		default:
			user{}.sh(t, "/", "kill -KILL "+strings.Join(hostProcesses("agent-runner-blocks", s.helperHome+"/state/volumes"), " ")+" || :") // There may be none just now.
		}
	})
}

func TestFaultsAFullHostLosesNoCheckpoint(t *testing.T) {
	onSmallHosts(t, func(t *testing.T, s *service, host smallDisk) {
		t.Helper()
		s.importSandboxImage(t)
		s.branchUnder(t, max(*faultKills/5, 3), func(int) {
			host.fill()
			time.Sleep(300 * time.Millisecond)
			host.free()
		})
	})
}
