package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// treePause lets the last job's record be synced.
const treePause = time.Second

// goSource returns a copy of Go's src directory, as a git repository whose data lies outside it.
func (b *bench) goSource(ctx context.Context) (string, error) {
	dir := filepath.Join(b.dir, "src")
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	root, err := exec.CommandContext(ctx, "go", "env", "GOROOT").Output()
	if err != nil {
		return "", err
	}
	const script = `cp -RL "$0/src" src; cd src; git init -q --separate-git-dir ../git; git add -f .
		git -c user.name=bench -c user.email=bench@example.org -c gc.auto=0 commit -qm all; sleep 2; git status; sync`
	return dir, command(ctx, b.dir, "sh", "-ec", script, strings.TrimSpace(string(root)))
}

func (b *bench) knownTree(ctx context.Context, s *service) error {
	src, err := b.goSource(ctx)
	if err != nil {
		return err
	}
	const rounds = 10
	edits := 0
	edit := func() error {
		edits++
		return os.WriteFile(src+"/net/http/doc.go", fmt.Appendf(nil, "// edit %d\n", edits), 0o644)
	}
	status := func() error { return command(ctx, src, "git", "status") }
	if err := s.job(ctx, src, "true"); err != nil {
		return err
	}
	before, errBefore := diskUsage(s.dir)
	t, err := inTurns(rounds, treePause, trial{timed: s.trivial(ctx, src)}, trial{timed: status}, trial{before: edit, timed: s.trivial(ctx, src)})
	after, errAfter := diskUsage(s.dir)
	if err = errors.Join(err, errBefore, errAfter); err == nil {
		b.report.row("`true` on Go's `src`, unchanged", "ms", t[0].median(), t[1].median(), "`git status`", atMost(2))
		b.report.row("The same with one file edited", "ms", t[2].median(), t[1].median(), "`git status`", atMost(2))
		b.report.row("New disk for those two jobs", "KiB", float64(after-before)/1024/(rounds+1), 1024, "the bound", atMost(1))
	}
	return err
}

// diskUsage is the whole file system's, as the jobs' disks have no names.
func diskUsage(dir string) (bytes int64, err error) {
	syscall.Sync()
	var fs syscall.Statfs_t
	err = syscall.Statfs(dir, &fs)
	return int64(fs.Blocks-fs.Bfree) * fs.Bsize, err
}

// firstTree needs a new store for each round.
func (b *bench) firstTree(ctx context.Context, _ *service) error {
	src, err := b.goSource(ctx)
	if err != nil {
		return err
	}
	flush := func() error { return command(ctx, "", "sync") }
	var ours, theirs times
	for range 5 {
		err := b.withService(ctx, func(s *service) error {
			copied, errCopy := trial{flush, func() error { return command(ctx, "", "cp", "-a", src, s.dir+"/copy") }}.once()
			ran, errRun := trial{flush, s.trivial(ctx, src)}.once()
			ours, theirs = append(ours, ran), append(theirs, copied)
			return errors.Join(errCopy, errRun)
		})
		if err != nil {
			return err
		}
	}
	slices.Sort(ours)
	slices.Sort(theirs)
	b.report.row("The first job on that tree", "ms", ours.median(), theirs.median(), "`cp -a`", atMost(2))
	return nil
}

func (b *bench) moreFiles(ctx context.Context, s *service) error {
	var trials, firsts []trial
	for _, files := range []int{20_000, 2_000} {
		root := filepath.Join(s.dir, fmt.Sprint(files))
		for i := range files {
			path := filepath.Join(root, fmt.Sprint(i/20), fmt.Sprint(i))
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(path), 0o644)); err != nil {
				return err
			}
		}
		trials = append(trials, trial{timed: s.trivial(ctx, root)})
		renew := func() error { // new content makes it a first job
			return command(ctx, root, "sh", "-c", `for f in */*; do echo >>"$f"; done; sync`)
		}
		firsts = append(firsts, trial{renew, s.trivial(ctx, root)})
	}
	first, errFirst := inTurns(7, treePause, firsts...)
	t, err := inTurns(7, treePause, trials...)
	if err = errors.Join(errFirst, err); err == nil {
		b.report.row("`true` on 20,000 new files", "ms", first[0].median(), first[1].median(), "on 2,000", atMost(10))
		b.report.row("`true` on 20,000 unchanged files", "ms", t[0].median(), t[1].median(), "on 2,000", atMost(10))
	}
	return err
}
