package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// A footprint is what the daemon and the helper hold.
type footprint struct{ descriptors, helperDescriptors, goroutines, heapKiB, residentKiB, helperResidentKiB int }

func (s *service) footprint(t *testing.T) footprint {
	t.Helper()
	m, err := s.Metrics(t.Context())
	check(t, err)
	metric := func(name string) int {
		value, err := strconv.ParseFloat(regexp.MustCompile(`(?m)^` + name + ` (.*)$`).FindStringSubmatch(m.Text)[1], 64)
		check(t, err)
		return int(value)
	}
	open := func(p *process) int {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))
		check(t, err)
		return len(entries)
	}
	resident := func(p *process) int {
		kib, err := strconv.Atoi(procField(t, strconv.Itoa(p.cmd.Process.Pid), "RssAnon"))
		check(t, err)
		return kib
	}
	return footprint{open(s.daemon), open(s.helper), metric("go_goroutines"), metric("go_memstats_next_gc_bytes") >> 10, resident(s.daemon), resident(s.helper)}
}

// mixedJob sends a job, in one of the ways that clients do.
func (b bench) mixedJob(socket, project string, random *rand.Rand) (err error) {
	ctx, r := b.t.Context(), script("echo ok")
	var result *rpc.RunJobResult
	switch kind := random.IntN(20); kind {
	case 0, 1: // hangs up at some moment
		ctx, cancel := context.WithTimeout(ctx, time.Duration(random.IntN(300))*time.Millisecond)
		defer cancel()
		_, _ = b.Stream(ctx, script("echo begun; sleep 9300"), rpc.Events{})
		return nil
	case 2: // never reads
		r = script("yes")
		r.Limits.TimeoutMS = new(int64(50))
		conn, err := net.Dial("unix", socket)
		if err != nil {
			return err
		}
		defer conn.Close()
		params, _ := json.Marshal(rpc.RunParams{Request: r, Stream: true})
		_, err = fmt.Fprintf(conn, `{"jsonrpc":"2.0","id":1,"method":"job.run","params":%s}`+"\n", params)
		time.Sleep(time.Duration(random.IntN(1500)) * time.Millisecond)
		return err
	case 3:
		submission, err := b.Submit(ctx, script("sleep 9300"))
		if err == nil {
			_, err = b.Cancel(ctx, submission.JobID)
		}
		return err
	case 4:
		_, err := b.Run(ctx, &rpc.RunJobRequest{Command: rpc.Command{Argv: []string{"denied"}}})
		return err
	case 5:
		result, err = b.WorkspaceExec(ctx, rpc.WorkspaceExecParams{ID: b.id, Command: "echo ok | tee f"}, rpc.Events{})
	case 6, 7, 8, 9:
		r = script("echo ok | tee out; : >/dev/tcp/denied.test/1 || :")
		r.Workspace.Path, r.Policy.ArtifactGlobs, r.Command.Stdin = project, []string{"out"}, new("unread")
		if kind == 9 {
			r.Policy.AllowedHosts = []string{"unused.test"}
		} else {
			r.Command.Argv[2] = "echo ok | tee out"
		}
		fallthrough
	default:
		result, err = b.Run(ctx, r)
	}
	if err == nil && (result.Stdout.Text != "ok\n" || result.Error != nil) {
		err = fmt.Errorf("%s: %q, %w", result.Status, result.Stdout.Text, result.Error)
	}
	return err
}

func TestFaultsManyClientsLeaveNothingBehind(t *testing.T) {
	const clients = 50
	s := serveWithHelper(t, "[pool]\nsize = 4\nkeep_seconds = 1")
	b, project := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(16))}), user{}.dir(t)
	user{}.sh(t, project, "echo text >file")
	round := func(jobs int) {
		var all sync.WaitGroup
		for c := range clients {
			all.Go(func() {
				for i, random := 0, seeded(jobs+c); i < jobs/clients; i++ {
					if err := b.mixedJob(s.socket, project, random); err != nil {
						t.Error(err)
					}
				}
			})
		}
		all.Wait()
		eventually(t, "every sandbox is gone", func() bool { return len(remains(s.helperHome+"/state")) == 0 })
	}
	round(4 * clients) // which opens what stays open: databases, the log, idle connections to the helper and its disks
	before := s.footprint(t)
	deaf := s.dial(t) // for the whole round
	_, err := deaf.Write([]byte(strings.Repeat(`{"jsonrpc":"2.0","id":1,"method":"rpc.discover"}`+"\n", 50)))
	check(t, err)
	round(*faultJobs)
	deaf.Close()
	var after footprint
	defer func() { t.Logf("before %+v, after %+v", before, after) }()
	eventually(t, "they hold no more than they did", func() bool {
		// The pools of connections to the helper and to the index may not have been full before.
		const slackKiB, pooled = 2 << 10, 8 + 2
		after = s.footprint(t)
		// Resident memory follows the peak of threads and caches, and the race detector keeps its own for good.
		resident := s.bin != binDir || after.residentKiB <= 2*before.residentKiB && after.helperResidentKiB <= 2*before.helperResidentKiB
		return after.descriptors <= before.descriptors+pooled && after.helperDescriptors <= before.helperDescriptors+pooled &&
			after.goroutines <= before.goroutines && after.heapKiB <= before.heapKiB+slackKiB && resident
	})
	equal(t, "the jobs' processes", len(hostProcesses("sleep", "9300")), 0)
}

func TestFaultsAFloodingCallerStarvesNoOther(t *testing.T) {
	t.Parallel()
	s := serveFrom(t, binDir, "") // the race detector takes a minute over these messages
	s.configure(t, "callers = {max_connections = 8, max_held_mb = 64}\n[queue]\nmax_concurrent = 1\ncapacity = 20\ndrain_seconds = 0")
	check(t, s.Reload(t.Context()))
	anothers := func() {
		t.Helper()
		equal(t, "another's job", alice.run(t, script("echo ok"), "--socket", s.socket).Stdout.Text, "ok\n")
	}

	// Its queue. The other's job gets in though that is full, and has the next slot.
	first, flood := s.submitRunning(t, "sleep 600"), []rpc.JobID{}
	submission, err := s.Submit(t.Context(), script("sleep 600"))
	for ; err == nil; submission, err = s.Submit(t.Context(), script("sleep 600")) {
		flood = append(flood, submission.JobID)
	}
	explains(t, "past the capacity", err, "the queue is full", "call again")
	waiting := strings.TrimSpace(succeed(t, alice.runner(t, "--socket", s.socket, "exec", "--detach", "--no-workspace", "echo", "ok")))
	_, err = s.Cancel(t.Context(), first)
	check(t, err)
	equal(t, "the job that waited", succeed(t, alice.runner(t, "--socket", s.socket, "logs", "--follow", waiting)), "ok\n")

	// The memory of its requests.
	for _, id := range flood[1:] {
		_, err := s.Cancel(t.Context(), id)
		check(t, err)
	}
	heavy := script("true")
	for heavy.Command.Stdin, heavy.Policy.AllowedEnv = new(strings.Repeat("x", 2<<20)), []string{strings.Repeat("x", 20<<20)}; err == nil; {
		_, err = s.Submit(t.Context(), heavy)
	}
	explains(t, "heavy requests", err, "unfinished jobs would hold more than 64 MiB (callers.max_held_mb)", "call again")
	_, err = s.Cancel(t.Context(), flood[0])
	check(t, err)

	// Replies that it does not read.
	large := s.wait(t, s.submit(t, script("head -c 1M /dev/zero | tr '\\0' x"))).JobID
	unread := s.dial(t)
	_, err = unread.Write([]byte(strings.Repeat(`{"jsonrpc":"2.0","id":1,"method":"job.get","params":{"job_id":"`+string(large)+`"}}`+"\n", 100)))
	check(t, err)
	eventually(t, "its next large reply is refused", func() bool {
		_, err = s.Get(t.Context(), large)
		return rpc.CodeOf(err) == rpc.CodeReplyTooLarge
	})
	explains(t, "that", err, "unread replies would hold more than 64 MiB", "took effect; read the replies")
	dropped, _ := errors.AsType[*rpc.Error](err)
	equal(t, "its job", dropped.Details["job_id"], string(large))
	anothers()
	unread.Close()
	eventually(t, "it is served again", func() bool {
		_, err = s.Get(t.Context(), large)
		return err == nil
	})

	// Its connections.
	for range 8 {
		s.dial(t)
	}
	eventually(t, "one more is refused", func() bool {
		conn := s.dial(t)
		fmt.Fprintln(conn, `{"jsonrpc":"2.0","id":1,"method":"job.list"}`)
		line, _ := bufio.NewReader(conn).ReadString('\n')
		return strings.Contains(line, "you have 8 connections open (callers.max_connections)")
	})
	anothers()
}

func TestFaultsAJobThatExhaustsALimitDisturbsNoOther(t *testing.T) {
	s := serveWithDisks(t)
	const work = "mkdir /tmp/d; for i in $(seq 50); do head -c 100k /dev/zero >/tmp/d/$i & done; wait; dd if=/dev/zero of=/dev/null bs=40M count=1 status=none; cat /tmp/d/* | wc -c; rm -r /tmp/d"
	neighbour := s.submitRunning(t, "set -e; while read; do "+work+"; done")
	for i, hog := range []struct{ name, script, hit string }{
		{"processes", "sh -c 'while :; do sleep 600 & done'; echo full", "[processes]"},
		{"memory", "dd if=/dev/zero of=/dev/null bs=500M count=1; head -c 40M /dev/zero >/dev/shm/f; echo full", "[memory]"},
		{"disk", "cat /dev/zero >f; echo full; sleep 0.6; truncate -s -1M f", "[disk]"},
		{"inodes", "i=0; while true >$((i++)); do :; done; echo full; sleep 0.6; rm -f 1?", "[disk]"},
		{"output", "yes >&2 & sleep 0.1; echo full", "[]"},
	} {
		r := interactive(onDisk(8, hog.script+"; read"))
		r.Limits.MemoryMB, r.Limits.MaxProcesses = new(int64(96)), new(int64(64))
		id := s.submit(t, r)
		s.awaitOutput(t, "the job has used up its "+hog.name, id)
		check(t, s.Input(t.Context(), rpc.InputParams{JobID: neighbour, Data: []byte("\n")}))
		equal(t, "a new job beside it", s.wait(t, s.submit(t, script(work))).Stdout.Text, "5120000\n")
		eventually(t, "the one that ran has done its work", func() bool { return s.get(t, neighbour).Stdout.Text == "begun\n"+strings.Repeat("5120000\n", i+1) })
		_ = s.Input(t.Context(), rpc.InputParams{JobID: id, EOF: true}) // a full disk may have ended it
		equal(t, hog.name+": limits_hit", fmt.Sprint(s.wait(t, id).LimitsHit), hog.hit)
	}
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: neighbour, EOF: true}))
	r := s.wait(t, neighbour)
	equal(t, "that one's end", fmt.Sprint(r.Status, r.LimitsHit, r.Stderr.Text), "completed[]")
}
