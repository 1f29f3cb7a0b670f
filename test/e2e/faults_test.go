package e2e

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// `make test-faults` raises these.
var (
	faultSeed  = flag.Uint64("faults.seed", 1, "the seed of the faults' choices and pauses")
	faultKills = flag.Int("faults.kills", 12, "how many processes to kill")
	faultJobs  = flag.Int("faults.jobs", 300, "how many jobs to send in the soak")
	faultHuge  = flag.Bool("faults.huge", false, "also try a tree of a million files")
)

func seeded(stream int) *rand.Rand { return rand.New(rand.NewPCG(*faultSeed, uint64(stream))) }

// A load submits jobs until it is stopped, and remembers which of them a daemon has accepted.
type load struct {
	stop     context.CancelFunc
	clients  sync.WaitGroup
	mu       sync.Mutex
	accepted []rpc.JobID
}

func startLoad(t *testing.T, client *rpc.Client, clients int, request func(*rand.Rand, rpc.JobID) *rpc.RunJobRequest) *load {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	l := &load{stop: stop}
	for c := range clients {
		l.clients.Go(func() {
			for i, random := 0, seeded(1+c); ctx.Err() == nil; i++ {
				id := rpc.JobID(fmt.Sprint("c", c, "-", i))
				r := request(random, id)
				r.JobID = id
				_, err := client.Submit(ctx, r)
				for ; err != nil && ctx.Err() == nil; _, err = client.Submit(ctx, r) { // which is safe, with its id
					time.Sleep(5 * time.Millisecond)
				}
				if err == nil {
					l.mu.Lock()
					l.accepted = append(l.accepted, id)
					l.mu.Unlock()
					_, _ = client.Wait(ctx, id) // a kill ends this too, and so the queue fills
				}
			}
		})
	}
	return l
}

// finish ends the load, and returns each job's result.
func (l *load) finish(t *testing.T, s *service) map[rpc.JobID]*rpc.RunJobResult {
	t.Helper()
	l.stop()
	l.clients.Wait()
	results, counts := map[rpc.JobID]*rpc.RunJobResult{}, map[rpc.Status]int{}
	for _, id := range l.accepted {
		r := s.wait(t, id)
		results[id] = r
		counts[r.Status]++
		switch r.Status {
		case rpc.StatusCompleted:
			equal(t, fmt.Sprint(id, ", with the error ", r.Error), r.Stdout.Text+r.Stderr.Text, "done\n")
		case rpc.StatusInterrupted:
			equal(t, string(id)+"'s code", r.Error.Code, rpc.CodeInterrupted)
		case rpc.StatusBackendUnavailable, rpc.StatusSetupFailed: // its sandbox or its reader was killed before its command began
			equal(t, string(id)+"'s output", r.Stdout.Text, "")
			equal(t, string(id)+" has waited in vain for its volume", strings.Contains(r.Error.Message, "still mounted"), false)
		default:
			t.Errorf("%s: %s, %v", id, r.Status, r.Error)
		}
	}
	t.Log(counts)
	equal(t, "whether any job was hit", counts[rpc.StatusCompleted] < len(results), true)
	return results
}

// agentsOf returns the pids of the guest agents that a helper has started.
func agentsOf(helper *process) (pids []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", helper.cmd.Process.Pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(text)) {
			if pid, _ := strconv.Atoi(field); isAgent(pid) {
				pids = append(pids, pid)
			}
		}
	}
	slices.Sort(pids)
	return pids
}

func isAgent(pid int) bool {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return string(text) == "agent-runner-guest\x00"
}

func TestFaultsKillingAnyProcessLosesNoJobAndLeavesNothing(t *testing.T) {
	s := serveWithHelper(t, "[pool]\nsize = 2\nkeep_seconds = 1")
	s.configure(t, "[queue]\nmax_concurrent = 3\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	b, project, state := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(16))}), largeProject(t, user{}), s.helperHome+"/state"
	b.write("ran", "")
	l := startLoad(t, s.Client, 6, func(random *rand.Rand, id rpc.JobID) *rpc.RunJobRequest {
		r := script(fmt.Sprintf("echo %s >>ran; sleep 9200 &>/dev/null & sleep 0.%02d; echo done", id, random.IntN(8)))
		switch r.Policy.ArtifactGlobs = []string{"ran"}; random.IntN(4) {
		case 0, 1:
			r.Workspace.ID, r.Policy.ArtifactGlobs = b.id, nil
		case 2:
			r.Workspace.Path = project
		}
		return r
	})
	var logs, sandboxes []string
	var agents []int
	random, victims, resumed := seeded(0), map[string]int{}, 0
	for round := range *faultKills {
		time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
		var live []int
		eventually(t, "there is a sandbox", func() bool { live = agentsOf(s.helper); return len(live) > 0 })
		agents, sandboxes = append(agents, live...), append(sandboxes, remains(state)...)
		victim := []string{"daemon", "helper", "agent"}[(round+round/3)%3]
		switch victims[victim]++; victim {
		case "daemon":
			s.daemon.kill(t)
			logs = append(logs, s.daemon.logged(t))
			queued := s.queuedInStore(t)
			s.startDaemon(t)
			for _, id := range queued[:len(queued)*(victims[victim]%2)] { // after the other half, the next kill may come first
				resumed++
				equal(t, string(id)+", which was queued", s.wait(t, id).Status, rpc.StatusCompleted)
			}
		case "helper":
			s.helper.kill(t)
			s.startHelper(t)
		default:
			_ = syscall.Kill(live[random.IntN(len(live))], syscall.SIGKILL) // it may just have ended
		}
	}
	t.Log("killed:", victims, "; queued jobs that were followed:", resumed)
	results := l.finish(t, s)
	hit := 0
	for _, r := range results {
		if r.Status != rpc.StatusCompleted {
			hit++
		}
	}
	if most := victims["agent"] + 3*(victims["daemon"]+victims["helper"]); resumed == 0 || hit > most+6*victims["helper"] { // a helper's readers too
		t.Errorf("%d jobs were hit, and %d resumed", hit, resumed)
	}
	eventually(t, "no job is unfinished", func() bool {
		info, err := s.Metrics(t.Context())
		return err == nil && strings.Contains(info.Text, "queue_depth 0\n") && strings.Contains(info.Text, "jobs_running 0\n")
	})

	noneTwice(t, "the daemons' logs", regexp.MustCompile(`msg="job started" job_id=\S+`).FindAllString(strings.Join(append(logs, s.daemon.logged(t)), ""), -1))
	noneTwice(t, "the workspace's file", strings.Fields(b.read("ran")))
	for id := range strings.FieldsSeq(b.read("ran")) {
		if r := results[rpc.JobID(id)]; r != nil && r.Status != rpc.StatusCompleted && r.Status != rpc.StatusInterrupted {
			t.Errorf("%s has run, and is %s", id, r.Status)
		}
	}
	s.daemon.kill(t)
	s.startDaemon(t)
	for id, first := range results {
		s.recordIsWhole(t, id, first)
	}
	s.nothingRemains(t, agents, sandboxes)
}

func noneTwice(t *testing.T, witness string, ids []string) {
	t.Helper()
	slices.Sort(ids)
	if len(ids) == 0 || len(slices.Compact(slices.Clone(ids))) != len(ids) {
		t.Errorf("by %s, no job ran or one ran twice: %q", witness, ids)
	}
}

// queuedInStore reads the store's files, so no daemon may be running.
func (s *service) queuedInStore(t *testing.T) (ids []rpc.JobID) {
	t.Helper()
	paths, _ := filepath.Glob(s.store + "/callers/0/runs/*/status.json")
	for _, path := range paths {
		text, err := os.ReadFile(path)
		check(t, err)
		if state := decode[rpc.Submission](t, string(text)); state.Status == rpc.StatusQueued && strings.Contains(string(text), `"detached"`) {
			if _, err := os.Stat(filepath.Dir(path) + "/result.json"); err != nil {
				ids = append(ids, state.JobID)
			}
		}
	}
	return ids
}

// recordIsWhole compares a job's files with the result that was first given for it.
func (s *service) recordIsWhole(t *testing.T, id rpc.JobID, first *rpc.RunJobResult) {
	t.Helper()
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(s.store, "callers/0/runs", string(id), name))
		check(t, err)
		return string(text)
	}
	stored := decode[rpc.RunJobResult](t, read("result.json"))
	equal(t, string(id), fmt.Sprint(stored.Replay.ResultSHA256, s.get(t, id).Replay.ResultSHA256), fmt.Sprint(first.Replay.ResultSHA256, first.Replay.ResultSHA256))
	equal(t, string(id)+"'s state and request", fmt.Sprint(*decode[rpc.Submission](t, read("status.json")), decode[rpc.RunJobRequest](t, read("request.json")).JobID),
		fmt.Sprint(rpc.Submission{JobID: id, Status: first.Status}, id))
	equal(t, string(id)+"'s output", digest(read("stdout.txt")), stored.Stdout.SHA256)
	for _, a := range stored.Artifacts {
		equal(t, string(id)+"'s artifact", digest(read("artifacts/"+a.Path)), a.SHA256)
	}
}

func (s *service) nothingRemains(t *testing.T, agents []int, sandboxes []string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Log("left:", user{}.sh(t, s.helperHome, "find state/scratch -maxdepth 3 -ls"), agentsOf(s.helper), slices.DeleteFunc(agents, func(pid int) bool { return !isAgent(pid) }), s.helper.logged(t))
		}
	}()
	eventually(t, "no scratch directory or agent is left", func() bool {
		return len(remains(s.helperHome+"/state"))+len(agentsOf(s.helper)) == 0 && !slices.ContainsFunc(agents, isAgent)
	})
	equal(t, "the jobs' processes", len(hostProcesses("sleep", "9200")), 0)
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, e fs.DirEntry, _ error) error {
		if e != nil && slices.Contains(sandboxes, filepath.Join(s.helperHome, "state/scratch", e.Name())) {
			t.Errorf("the cgroup %s is left", path)
		}
		return nil
	})
	s.daemon.stop(t)
	s.helper.stop(t)
	eventually(t, "no mount or loop device is left", func() bool {
		return user{}.sh(t, "/", "cat /proc/mounts /sys/block/loop*/loop/backing_file 2>/dev/null | grep "+s.helperHome+"/state/ || :") == ""
	})
}
