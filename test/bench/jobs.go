package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"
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

func (s *service) trivial(ctx context.Context, folder string) func() error {
	return func() error { return s.job(ctx, folder, "true") }
}

func (b *bench) latency(ctx context.Context, s *service) error {
	t, err := inTurns(300, jobPause, trial{timed: s.trivial(ctx, "")}, trial{timed: bubblewrap(ctx)})
	if err == nil {
		b.report.row("`true`, median", "ms", t[0].median(), t[1].median(), "bubblewrap", atMost(0.5))
		b.report.row("`true`, p99", "ms", t[0].at(0.99), t[1].at(0.99), "bubblewrap", atMost(1))
	}
	return err
}

func (b *bench) throughput(ctx context.Context, s *service) error {
	theirs, errTheirs := rate(bubblewrap(ctx))
	time.Sleep(time.Second) // the kernel frees namespaces afterwards
	ours, errOurs := rate(s.trivial(ctx, ""))
	err := errors.Join(errTheirs, errOurs)
	if err == nil {
		b.report.row("`true` from four clients", "jobs/s", ours, theirs, "bubblewrap", atLeast(1))
	}
	return err
}

func rate(job func() error) (perSecond float64, err error) {
	var done atomic.Int64
	var all sync.WaitGroup
	errs, began := make([]error, clients), time.Now()
	for i := range clients {
		all.Go(func() {
			for ; errs[i] == nil && time.Since(began) < sustain; done.Add(1) {
				errs[i] = job()
			}
		})
	}
	all.Wait()
	return float64(done.Load()) / time.Since(began).Seconds(), errors.Join(errs...)
}

func (b *bench) embedded(ctx context.Context, s *service) error {
	empty := filepath.Join(s.dir, "empty")
	if err := os.Mkdir(empty, 0o755); err != nil {
		return err
	}
	t, err := inTurns(100, jobPause, trial{timed: func() error {
		return command(ctx, empty, b.bin+"/agent-runner", "exec", "--config", s.dir+"/config.toml", "--store-dir", s.dir+"/embedded", "--", "true")
	}}, trial{timed: bubblewrap(ctx)})
	if err == nil {
		b.report.row("Embedded `exec -- true`", "ms", t[0].median(), t[1].median(), "bubblewrap", atMost(8))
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

// moreRuns fills a store with copies of one run, whose files are hard links.
func (b *bench) moreRuns(ctx context.Context, full *service) error {
	const runs, linksPerFile = 100_000, 50_000
	for range runs/linksPerFile - 1 {
		if err := full.job(ctx, "", "true"); err != nil {
			return err
		}
	}
	originals, err := filepath.Glob(full.store + "/callers/0/runs/*")
	if err = errors.Join(err, stop(full.daemon)); err != nil {
		return err
	}
	for i := range runs {
		if err := linkRun(originals[i%len(originals)], fmt.Sprint("copy", i)); err != nil {
			return err
		}
	}
	if err := errors.Join(command(ctx, full.store, "sh", "-c", "rm index.db*; sync"), full.startDaemon(ctx)); err != nil {
		return err
	}
	return b.withService(ctx, func(empty *service) error {
		if err := full.settle(ctx); err != nil {
			return err
		}
		t, err := inTurns(200, jobPause, trial{timed: full.trivial(ctx, "")}, trial{timed: empty.trivial(ctx, "")})
		if err == nil {
			b.report.row("`true` beside 100,000 stored runs", "ms", t[0].median(), t[1].median(), "beside none", atMost(1.1))
		}
		return err
	})
}

func linkRun(original, name string) error {
	entries, err := os.ReadDir(original)
	if err != nil {
		return err
	}
	dir := filepath.Join(filepath.Dir(original), name)
	errs := []error{os.Mkdir(dir, 0o700), os.Chown(dir, daemonID, daemonID)}
	for _, e := range entries {
		if !e.IsDir() {
			errs = append(errs, os.Link(filepath.Join(original, e.Name()), filepath.Join(dir, e.Name())))
		}
	}
	return errors.Join(errs...)
}
