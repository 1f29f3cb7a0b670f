package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

const (
	jobPause = 30 * time.Millisecond
	clients  = 4
	sustain  = 30 * time.Second
)

func bubblewrap(ctx context.Context) func() error {
	argv := strings.Fields(`bwrap --unshare-all --die-with-parent --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64
		--proc /proc --dev /dev --tmpfs /tmp /usr/bin/true`)
	return func() error { return command(ctx, "", argv...) }
}

func (s *service) trivial(ctx context.Context, dir string) func() error {
	return func() error { return s.job(ctx, dir, "true") }
}

func (b *bench) latency(ctx context.Context, s *service) error {
	t, err := inBlocks(20, 25, jobPause, trial{timed: s.trivial(ctx, "")}, trial{timed: bubblewrap(ctx)})
	if err == nil {
		b.report.row("`true`, median", "ms", t[0].median(), t[1].median(), "bubblewrap", atMost(0.5))
		b.report.row("`true`, p99", "ms", t[0].at(0.99), t[1].at(0.99), "bubblewrap", atMost(1))
	}
	return err
}

// throughput has bubblewrap run before and after, so that a drift in the machine's speed cancels out.
func (b *bench) throughput(ctx context.Context, s *service) error {
	var ours, theirs load
	err := errors.Join(theirs.add(bubblewrap(ctx), sustain/2), ours.add(s.trivial(ctx, ""), sustain), theirs.add(bubblewrap(ctx), sustain/2))
	if err == nil {
		b.report.row("`true` from four clients", "jobs/s", ours.jobs/ours.seconds, theirs.jobs/theirs.seconds, "bubblewrap", atLeast(1))
		b.report.row("The machine's CPU time for each", "ms", ours.cpuMS/ours.jobs, theirs.cpuMS/theirs.jobs, "bubblewrap", atMost(1))
	}
	return err
}

// A load is what the clients got done.
type load struct{ jobs, seconds, cpuMS float64 }

func (l *load) add(job func() error, duration time.Duration) error {
	var done atomic.Int64
	var all sync.WaitGroup
	before, errBefore := busyMS()
	errs, began := make([]error, clients), time.Now()
	for i := range clients {
		all.Go(func() {
			for ; errs[i] == nil && time.Since(began) < duration; done.Add(1) {
				errs[i] = job()
			}
		})
	}
	all.Wait()
	l.jobs, l.seconds = l.jobs+float64(done.Load()), l.seconds+time.Since(began).Seconds()
	time.Sleep(time.Second) // the kernel frees namespaces afterwards
	after, errAfter := busyMS()
	l.cpuMS += after - before
	return errors.Join(append(errs, errBefore, errAfter)...)
}

// busyMS is the time that all CPUs have worked, for whatever process.
func busyMS() (float64, error) {
	text, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, err
	}
	var user, nice, system, idle, iowait, irq, softirq float64 // in hundredths of a second
	_, err = fmt.Sscanf(string(text), "cpu %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &iowait, &irq, &softirq)
	return 10 * (user + nice + system + irq + softirq), err
}

func (b *bench) embedded(ctx context.Context, s *service) error {
	empty := filepath.Join(s.dir, "empty")
	if err := os.Mkdir(empty, 0o755); err != nil {
		return err
	}
	execWith := func(words ...string) trial {
		argv := append([]string{b.bin + "/agent-runner", "exec", "--config", s.dir + "/config.toml", "--store-dir", s.dir + "/embedded"}, words...)
		return trial{timed: func() error { return command(ctx, empty, argv...) }}
	}
	t, err := inTurns(100, jobPause, execWith("--", "true"), execWith("--no-tools", "--", "true"), trial{timed: bubblewrap(ctx)})
	if err == nil {
		b.report.row("Embedded `exec -- true`", "ms", t[0].median(), t[2].median(), "bubblewrap", atMost(8))
		b.report.row("The same with `--no-tools`", "ms", t[1].median(), t[2].median(), "bubblewrap", atMost(8))
	}
	return err
}

func (b *bench) output(ctx context.Context, s *service) error {
	const source = "head -c 1G /dev/zero"
	t, err := inTurns(5, jobPause,
		trial{timed: func() error { return s.job(ctx, "", strings.Fields(source)...) }},
		trial{timed: func() error { return command(ctx, "", "sh", "-c", source+" | cat") }})
	if err == nil {
		b.report.row("1 GiB of output", "ms", t[0].median(), t[1].median(), "into `cat`", atMost(2))
	}
	return err
}

func (b *bench) compile(ctx context.Context, s *service) error {
	var program strings.Builder
	program.WriteString("#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n")
	for i := range 400 {
		fmt.Fprintf(&program, "int f%d(char *s, int n) { int sum = %[1]d; for (int i = 0; i < n; i++) { sum += s[i] * (i ^ %[1]d); if (sum %% 7 == 3) printf(\"%%d\", sum); } return sum + strlen(s); }\n", i)
	}
	project := filepath.Join(s.dir, "project")
	if err := errors.Join(os.Mkdir(project, 0o755), os.WriteFile(project+"/main.c", []byte(program.String()), 0o644)); err != nil {
		return err
	}
	compiler := []string{"gcc", "-O2", "-c", "main.c", "-o"}
	t, err := inTurns(15, jobPause,
		trial{timed: func() error { return s.job(ctx, project, append(compiler, "/tmp/main.o")...) }},
		trial{timed: func() error { return command(ctx, project, append(compiler, s.dir+"/main.o")...) }})
	if err == nil {
		b.report.row("A compile", "ms", t[0].median(), t[1].median(), "outside", atMost(1.05))
	}
	return err
}

// download has curl fetch from a server on the loopback, which is the fastest that a direct one can be.
func (b *bench) download(ctx context.Context, s *service) error {
	const size = 1 << 30
	piece := make([]byte, 256<<10)
	flood := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(size))
		for range size / len(piece) {
			_, _ = w.Write(piece) // curl fails if any is missing
		}
	})
	if err := errors.Join(os.WriteFile(s.dir+"/config.toml", []byte("network.allowed_hosts = ['127.0.0.1']"), 0o644), s.Reload(ctx)); err != nil {
		return err
	}
	for _, kind := range []struct {
		name  string
		start func(http.Handler) *httptest.Server
	}{{"HTTPS", httptest.NewTLSServer}, {"HTTP", httptest.NewServer}} {
		server := kind.start(flood)
		curl := []string{"curl", "--disable", "--silent", "--fail", "--insecure", "--noproxy", "*", "--output", os.DevNull, server.URL}
		t, err := inTurns(7, jobPause,
			trial{timed: func() error {
				return s.run(ctx, &rpc.RunJobRequest{Command: rpc.Command{Argv: curl}, Policy: rpc.Policy{AllowedHosts: []string{server.Listener.Addr().String()}}})
			}},
			trial{timed: func() error { return command(ctx, "", curl...) }})
		server.Close()
		if err != nil {
			return err
		}
		speed := func(t times) float64 { return size >> 20 * 1000 / t.median() }
		b.report.row(fmt.Sprintf("A download over %s, through the proxy", kind.name), "MiB/s", speed(t[0]), speed(t[1]), "direct", atLeast(0.5))
	}
	return nil
}
