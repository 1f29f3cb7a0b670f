// Package retention deletes the oldest runs, so that a store stays within an age and a size.
package retention

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// Bounds say what to keep. Runs that have not ended are kept whatever they say.
type Bounds struct {
	Age   time.Duration
	Bytes int64
	// Grace is how long the newest run that is larger than Bytes by itself is
	// spared, so that its caller can fetch the result.
	Grace time.Duration
}

// Unbounded keeps everything.
var Unbounded = Bounds{Age: math.MaxInt64, Bytes: math.MaxInt64}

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

// A collection keeps the newest runs that fit. Shared content counts towards the
// newest run that has it, so each run's size is what deleting it would free.
type collection struct {
	rpc.GCResult
	bounds Bounds
	dryRun bool

	oldest     time.Time // when the oldest run that is kept ended
	spared     int64     // the bytes, among those kept, of a run in its grace
	unfinished int64     // and of the runs that have not ended
	past       bool      // once one run is past the bounds, every older one is
}

func (c *collection) run(ctx context.Context, s *store.Store, callers []store.Caller) error {
	c.oldest = time.Now()
	censuses, kept := map[store.Caller]*snapshot.Census{}, map[store.Caller]int{}
	for _, caller := range callers {
		// Checkpoints come first and count for nothing: deleting runs frees none of what they use.
		census := snapshot.NewCensus(s.RunsDir(caller))
		if err := census.AddCheckpoints(); err != nil {
			return err
		}
		censuses[caller], kept[caller] = census, census.Added()
	}
	var errs []error
	for _, run := range newestFirst(s, callers) {
		census := censuses[run.Caller]
		shared, err := census.Add(string(run.Folder))
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		size := shared + diskUsage(string(run.Folder))
		if c.keeps(run, size) {
			c.KeptRuns, c.KeptBytes, kept[run.Caller] = c.KeptRuns+1, c.KeptBytes+size, census.Added()
			continue
		}
		if !c.past { // older runs may be kept, and what they share with this one is theirs
			census.Undo()
		}
		errs = append(errs, c.delete(run, size))
	}
	for caller, census := range censuses {
		if !c.dryRun {
			errs = append(errs, census.Sweep(kept[caller]))
		}
	}
	return errors.Join(errs...)
}

func (c *collection) keeps(run candidate, size int64) bool {
	age := time.Since(run.ended)
	switch {
	case run.ended.Equal(never):
		c.unfinished += size
	case c.past || age > c.bounds.Age:
		c.past = true
	case size > c.bounds.Bytes && c.bounds.Bytes > 0: // no deletion would make room for it, so it pushes none out
		if c.spared == 0 && age < c.bounds.Grace {
			c.spared = size
			return true
		}
		return false
	case size > c.bounds.Bytes-c.counted():
		c.past = true
	default:
		c.oldest = run.ended
	}
	return !c.past
}

// counted returns the kept bytes that the bound is for. A job under way counts
// from when it has ended, when it is known whether it can fit at all.
func (c *collection) counted() int64 { return c.KeptBytes - c.spared - c.unfinished }

func (c *collection) delete(run candidate, size int64) (err error) {
	if !c.dryRun {
		err = run.remove()
	}
	if err == nil {
		c.DeletedRuns, c.FreedBytes = c.DeletedRuns+1, c.FreedBytes+size
	}
	if errors.Is(err, store.ErrBusy) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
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

// diskUsage runs after every job, so it does without package os and its further calls.
func diskUsage(dir string) int64 { return usageAt(unix.AT_FDCWD, dir, make([]byte, 4096)) }

func usageAt(parent int, name string, buffer []byte) int64 {
	var st unix.Stat_t
	if unix.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW) != nil { // what vanishes takes no room
		return 0
	}
	bytes := st.Blocks * 512
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return bytes
	}
	dir, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return bytes
	}
	defer unix.Close(dir)
	for {
		n, _ := unix.ReadDirent(dir, buffer)
		if n <= 0 {
			return bytes
		}
		_, _, names := unix.ParseDirent(buffer[:n], -1, nil)
		for _, name := range names {
			bytes += usageAt(dir, name, buffer)
		}
	}
}
