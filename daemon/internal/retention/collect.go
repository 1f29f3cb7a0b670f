// Package retention deletes the oldest runs, so that a store stays within an age and a size.
package retention

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// Bounds say what to keep. Runs that have not ended are kept whatever they say.
type Bounds struct {
	Age   time.Duration
	Bytes int64
}

// Unbounded keeps everything.
var Unbounded = Bounds{math.MaxInt64, math.MaxInt64}

// Share returns the most that a store may take of its file system: half.
func Share(dir string) int64 {
	var fs syscall.Statfs_t
	if syscall.Statfs(dir, &fs) != nil || fs.Blocks == 0 {
		return math.MaxInt64
	}
	return int64(fs.Blocks) / 2 * fs.Bsize
}

type candidate struct {
	*store.Run
	// ended is never for a run that is unfinished.
	ended time.Time
}

var never = time.Unix(1<<40, 0)

// newestFirst goes by the folders and not the index, so that a damaged run grows old like any other.
func newestFirst(s *store.Store, callers []store.Caller) []candidate {
	var all []candidate
	for _, caller := range callers {
		for _, run := range s.Runs(caller) {
			ended, finished := run.Ended()
			if !finished {
				ended = never
			}
			all = append(all, candidate{run, ended})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int { return b.ended.Compare(a.ended) })
	return all
}

// A tally is what a collection did, and when the oldest run that it kept ended.
type tally struct {
	rpc.GCResult
	oldest time.Time
}

// collect keeps the newest runs that fit. Shared content counts towards the
// newest run that has it, so each run's size is what deleting it would free.
func collect(ctx context.Context, s *store.Store, callers []store.Caller, bounds Bounds, dryRun bool) (tally, error) {
	t := tally{oldest: time.Now()}
	censuses, kept := map[store.Caller]*snapshot.Census{}, map[store.Caller]int{}
	for _, caller := range callers {
		censuses[caller] = snapshot.NewCensus(s.RunsDir(caller))
	}
	var errs []error
	past := false // once one run is past the bounds, every older one is
	for _, run := range newestFirst(s, callers) {
		shared, err := censuses[run.Caller].Add(string(run.Folder))
		if err = errors.Join(err, ctx.Err()); err != nil {
			return t, err
		}
		size := shared + diskUsage(string(run.Folder))
		past = past || run.ended != never && (time.Since(run.ended) > bounds.Age || size > bounds.Bytes-t.KeptBytes)
		if !past {
			t.KeptRuns, t.KeptBytes, kept[run.Caller] = t.KeptRuns+1, t.KeptBytes+size, censuses[run.Caller].Added()
			if run.ended.Before(t.oldest) {
				t.oldest = run.ended
			}
			continue
		}
		if !dryRun {
			err = run.remove()
		}
		if err == nil {
			t.DeletedRuns, t.FreedBytes = t.DeletedRuns+1, t.FreedBytes+size
		} else if !errors.Is(err, store.ErrBusy) && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	for caller, census := range censuses {
		if !dryRun {
			errs = append(errs, census.Sweep(kept[caller]))
		}
	}
	return t, errors.Join(errs...)
}

// remove looks again under the lock: the id may have gone to a new job meanwhile.
func (c candidate) remove() error {
	if err := c.Lock(); err != nil {
		return err
	}
	if ended, finished := c.Ended(); !finished || !ended.Equal(c.ended) {
		c.Unlock()
		return store.ErrBusy
	}
	return c.Delete()
}

func diskUsage(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { // what vanishes takes no room
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil {
			bytes += st.Blocks * 512
		}
		return nil
	})
	return bytes
}
