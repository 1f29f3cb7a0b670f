package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/agent-runner/agent-runner/rpc"
)

// manyFiles writes 11,500 files of 22 KB, which is the size of Go's own tree.
const manyFiles = `for i in $(seq 115); do mkdir d$i; head -c 2200K /dev/urandom | split -b 22K - d$i/; done`

func (s *service) sh(ctx context.Context, id rpc.SandboxID, script string) (string, error) {
	r, err := s.SandboxExec(ctx, rpc.SandboxExecParams{ID: id, Command: rpc.Command{Shell: script}}, rpc.Events{})
	if err != nil {
		return "", err
	}
	if r.ExitCode == nil || *r.ExitCode != 0 {
		return "", fmt.Errorf("%s ended as %s: %v %s", script, r.Status, r.Error, r.Stderr.Text) //nolint:errorlint // It may be nil.
	}
	return r.Stdout.Text, nil
}

// filledSandbox makes a sandbox that has written manyFiles.
func (s *service) filledSandbox(ctx context.Context, id rpc.SandboxID) error {
	_, err := s.CreateSandbox(ctx, rpc.SandboxParams{ID: id, SandboxSettings: rpc.SandboxSettings{Policy: rpc.Policy{Require: everything}}})
	if err == nil {
		_, err = s.sh(ctx, id, manyFiles)
	}
	return err
}

// roomKiB returns the room that some paths take together.
func roomKiB(ctx context.Context, paths ...string) (float64, error) {
	text, err := exec.CommandContext(ctx, "du", append([]string{"--total", "-sk"}, paths...)...).Output()
	if err != nil {
		return 0, err
	}
	fields := strings.Fields(string(text))
	return strconv.ParseFloat(fields[len(fields)-2], 64)
}

// growth returns the KiB that do has added to the volumes, and to the records of sandboxes and checkpoints.
func (s *service) growth(ctx context.Context, do func() error) (float64, error) {
	dirs, _ := filepath.Glob(s.store + "/callers/*/sandbox*") // The pattern is valid.
	dirs = append(dirs, s.dir+"/state/volumes")
	before, errBefore := roomKiB(ctx, dirs...)
	errDo := do()
	after, errAfter := roomKiB(ctx, dirs...)
	return after - before, errors.Join(errDo, errBefore, errAfter)
}

// making returns a trial of a call that makes a sandbox, which is deleted before the next.
func (s *service) making(ctx context.Context, call func() (rpc.SandboxID, error)) trial {
	var last rpc.SandboxID
	return trial{
		before: func() error {
			if last == "" {
				return nil
			}
			return s.DeleteSandbox(ctx, last)
		},
		timed: func() (err error) {
			last, err = call()
			return err
		},
	}
}

func (s *service) fork(ctx context.Context, id rpc.SandboxID) (rpc.SandboxID, error) {
	forks, err := s.ForkSandbox(ctx, rpc.SandboxForkParams{ID: id})
	if err != nil {
		return "", err
	}
	return forks.Sandboxes[0].ID, nil
}

func (s *service) checkpoint(ctx context.Context, id rpc.SandboxID) error {
	_, err := s.CheckpointSandbox(ctx, rpc.SandboxCheckpointParams{ID: id})
	return err
}

// forks measures the copies of a jail that has written 11,500 files.
func (b *bench) forks(ctx context.Context, s *service) error {
	if err := errors.Join(s.filledSandbox(ctx, "parent"), s.checkpoint(ctx, "parent")); err != nil {
		return err
	}
	create := func() (rpc.SandboxID, error) {
		info, err := s.CreateSandbox(ctx, rpc.SandboxParams{})
		if err != nil {
			return "", err
		}
		return info.ID, nil
	}
	t, err := inTurns(100, jobPause, s.making(ctx, func() (rpc.SandboxID, error) { return s.fork(ctx, "parent") }), s.making(ctx, create))
	if err != nil {
		return err
	}
	b.report.row("Fork a jail with 11,500 files, median", "ms", t[0].median(), t[1].median(), "a plain create", atMost(2))
	if err := b.secondCheckpoint(ctx, s); err != nil {
		return err
	}
	return b.fiftyForks(ctx, s)
}

// secondCheckpoint compares a checkpoint after one edit among 11,500 files with one after the same edit in a sandbox that has no other.
func (b *bench) secondCheckpoint(ctx context.Context, s *service) error {
	const rounds, edit = 30, "head -c 100K /dev/urandom >edited"
	if _, err := s.CreateSandbox(ctx, rpc.SandboxParams{ID: "empty"}); err != nil {
		return err
	}
	after := func(id rpc.SandboxID) trial {
		return trial{
			before: func() error {
				_, err := s.sh(ctx, id, edit)
				return err
			},
			timed: func() error { return s.checkpoint(ctx, id) },
		}
	}
	t, err := inTurns(rounds, jobPause, after("parent"), after("empty"))
	if err != nil {
		return err
	}
	b.report.row("A checkpoint after an edit of 100 KiB among them, median", "ms", t[0].median(), t[1].median(), "with no other file", atMost(1.5))
	kib, err := s.growth(ctx, func() error {
		_, err := inTurns(rounds-1, 0, after("parent"))
		return err
	})
	b.report.row("The disk that the edit and the checkpoint take", "KiB", kib/rounds, 100, "the edit", atMost(3))
	return err
}

// fiftyForks has each fork add to a file of its parent's, and read that back with another.
func (b *bench) fiftyForks(ctx context.Context, s *service) error {
	const count, commands = 50, 30
	sum, err := s.sh(ctx, "parent", "echo parent >log; cat d7/* | cksum")
	if err != nil {
		return err
	}
	var forks *rpc.SandboxForks
	kib, err := s.growth(ctx, func() (err error) {
		forks, err = s.ForkSandbox(ctx, rpc.SandboxForkParams{ID: "parent", Count: new(count)})
		return err
	})
	if err != nil {
		return err
	}
	b.report.row("The disk that one of 50 forks takes", "KiB", kib/count, 1024, "the bound", atMost(1))
	var right atomic.Int64
	var all errgroup.Group
	for _, fork := range forks.Sandboxes {
		all.Go(func() error {
			want := []string{"parent"}
			for i := range commands {
				line := fmt.Sprint(fork.ID, "-", i)
				want = append(want, line)
				got, err := s.sh(ctx, fork.ID, "echo "+line+" >>log; cat log; cat d7/* | cksum")
				if err != nil {
					return err
				}
				if got == strings.Join(want, "\n")+"\n"+sum {
					right.Add(1)
				}
			}
			return nil
		})
	}
	err = all.Wait()
	b.report.row("Right results of 30 commands in each, at once", "results", float64(right.Load()), count*commands, "all", atLeast(1))
	return err
}

// longChain compares the 200th of a line of forks, each of which has edited a file, with the first. Only the two are kept.
func (b *bench) longChain(ctx context.Context, s *service) error {
	const length = 200
	if err := s.filledSandbox(ctx, "root"); err != nil {
		return err
	}
	first, err := s.fork(ctx, "root")
	last := first
	for i := 1; err == nil && i < length; i++ {
		parent := last
		if _, err = s.sh(ctx, parent, fmt.Sprintf("echo %d >>log; echo >>d%d/aa", i, 1+i%115)); err == nil {
			last, err = s.fork(ctx, parent)
		}
		if err == nil && parent != first {
			err = s.DeleteSandbox(ctx, parent)
		}
	}
	if err != nil {
		return err
	}
	if log, err := s.sh(ctx, last, "cat log"); err != nil || len(strings.Fields(log)) != length-1 {
		return errors.Join(errors.New("the last fork lacks some edits"), err)
	}
	time.Sleep(time.Second) // for the layers that nobody needs to be collected
	var trials []trial
	for _, id := range []rpc.SandboxID{last, first} {
		trials = append(trials, s.making(ctx, func() (rpc.SandboxID, error) { return s.fork(ctx, id) }))
	}
	for _, id := range []rpc.SandboxID{last, first} { // A new fork has nothing in its own cache.
		var child rpc.SandboxID
		fresh := s.making(ctx, func() (_ rpc.SandboxID, err error) {
			child, err = s.fork(ctx, id)
			return child, err
		})
		trials = append(trials, trial{
			before: func() error { return errors.Join(fresh.before(), fresh.timed()) },
			timed: func() error {
				_, err := s.sh(ctx, child, "cat d*/* >/dev/null")
				return err
			},
		})
	}
	t, err := inTurns(15, jobPause, trials...)
	if err == nil {
		b.report.row("Fork the 200th of a chain of forks, median", "ms", t[0].median(), t[1].median(), "the first", atMost(1.2))
		b.report.row("Read all of its files, median", "ms", t[2].median(), t[3].median(), "the first", atMost(1.2))
	}
	return err
}
