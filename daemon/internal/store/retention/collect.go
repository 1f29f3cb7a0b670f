// Package retention deletes the oldest runs, so that a store stays within an age and a size.
package retention

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

// Bounds say which runs to keep. A run that has not ended is kept whatever they say.
type Bounds struct {
	Age   time.Duration
	Bytes int64
	// Slack is how far below Bytes a store is brought once it has passed that.
	Slack int64
	// Grace is how long size alone deletes neither a caller's newest run, nor its newest
	// that is larger than Bytes by itself, so that the caller can fetch them.
	Grace time.Duration
	// Pins keeps the runs that a live process has pinned.
	Pins bool
}

// Unbounded keeps everything.
var Unbounded = Bounds{Age: math.MaxInt64, Bytes: math.MaxInt64}

// Workspaces tell a collection what deleted workspaces have left behind.
type Workspaces interface {
	// Sweep finishes the deletions that were cut off.
	Sweep(context.Context, store.Caller)
	// ExpireCaches removes the build caches that have not been used for that long.
	ExpireCaches(context.Context, store.Caller, time.Duration)
	// Outlived reports whether a run was in a workspace that has been deleted.
	Outlived(*store.Run) bool
}

type candidate struct {
	*store.Run
	// ended is when the run ended. For an unfinished run it is the time never.
	ended time.Time
	// size is what deleting the run would free once the older ones have gone:
	// shared content counts towards the newest run that has it.
	size int64
	// position is how many snapshots its caller's mark set had before the run's.
	position int
}

var never = time.Unix(1<<40, 0)

// newestFirst lists a caller's runs. It reads the directories and not the index, so that a damaged run grows old like any other.
func newestFirst(s *store.Store, caller store.Caller) []candidate {
	var all []candidate
	for _, run := range s.Runs(caller) {
		ended, finished := run.Ended()
		if !finished {
			ended = never
		}
		all = append(all, candidate{Run: run, ended: ended})
	}
	slices.SortFunc(all, func(a, b candidate) int { return b.ended.Compare(a.ended) })
	return all
}

// An account is one caller's part of a collection.
type account struct {
	marks *snapshot.MarkSet
	// intact is how many of the first snapshots in marks are still in the store.
	intact int
	// bytes count towards the store's size. runs may be deleted for size, and are newest first.
	bytes int64
	runs  []candidate
}

// A collection is one round of deletions.
type collection struct {
	rpc.GCResult
	store      *store.Store
	workspaces Workspaces // may be nil
	bounds     Bounds
	dryRun     bool

	oldest time.Time // when the oldest run that may be left ended
	// counted are the kept bytes to which the bound applies, and unfinished those of the runs that have not ended.
	// A job counts from its end, when it is known whether it can fit at all.
	counted, unfinished int64
	// spared is set if a run is kept past the bounds, and so needs another look.
	spared bool
	errs   []error
}

func (c *collection) run(ctx context.Context, callers []store.Caller) error {
	c.oldest = time.Now()
	accounts := make([]*account, len(callers))
	for i, caller := range callers {
		var err error
		if accounts[i], err = c.measure(ctx, caller); err != nil {
			return err
		}
	}
	if c.counted > c.bounds.Bytes {
		c.trim(ctx, accounts)
	}
	for _, a := range accounts {
		if n := len(a.runs); n > 0 && a.runs[n-1].ended.Before(c.oldest) {
			c.oldest = a.runs[n-1].ended
		}
		if !c.dryRun {
			c.errs = append(c.errs, a.marks.Sweep(a.intact))
		}
	}
	return errors.Join(append(c.errs, ctx.Err())...)
}

// measure counts a caller's runs, and deletes those that would go whatever the other callers have.
func (c *collection) measure(ctx context.Context, caller store.Caller) (*account, error) {
	if c.workspaces != nil && !c.dryRun {
		c.workspaces.Sweep(ctx, caller)
		c.workspaces.ExpireCaches(ctx, caller, c.bounds.Age)
	}
	// Checkpoints come first and count for nothing: deleting runs frees none of what they use.
	a := &account{marks: snapshot.NewMarkSet(c.store.CallerDir(caller)), intact: math.MaxInt}
	if err := a.marks.AddWorkspaces(); err != nil {
		return nil, err
	}
	sawOversize := false
	for _, run := range newestFirst(c.store, caller) {
		c.purge(run)
		run.position = a.marks.Added()
		shared, err := a.marks.Add(run.Snapshot())
		if err = errors.Join(err, ctx.Err()); err != nil {
			return nil, err
		}
		run.size = shared + diskUsage(string(run.Dir))
		c.KeptRuns++
		c.KeptBytes += run.size
		switch age := time.Since(run.ended); {
		case run.ended.Equal(never):
			c.unfinished += run.size
		case age > c.bounds.Age:
			c.delete(a, run)
		case run.size > c.bounds.Bytes && c.bounds.Bytes > 0: // no deletion would make room for it, so it pushes none out
			if !sawOversize && c.inGrace(run) {
				c.spared = true
			} else if c.delete(a, run) {
				a.marks.Undo() // the content that older runs share with it now counts towards them
			}
			sawOversize = true
		default:
			if a.bytes > 0 || !c.inGrace(run) {
				a.runs = append(a.runs, run)
			}
			a.bytes += run.size
		}
	}
	c.counted += a.bytes
	return a, nil
}

func (c *collection) inGrace(run candidate) bool {
	return c.bounds.Grace > 0 && time.Since(run.ended) < c.bounds.Grace
}

// trim deletes the oldest run of whichever caller has the most, until the rest fit.
// A caller that has no more than an equal share of the bound loses nothing.
func (c *collection) trim(ctx context.Context, accounts []*account) {
	over := slices.DeleteFunc(slices.Clone(accounts), func(a *account) bool { return a.bytes == 0 })
	sharers, target := int64(len(over)), c.bounds.Bytes-c.bounds.Slack
	over = slices.DeleteFunc(over, func(a *account) bool { return a.bytes <= c.bounds.Bytes/sharers })
	for c.counted > target && ctx.Err() == nil {
		over = slices.DeleteFunc(over, func(a *account) bool { return len(a.runs) == 0 || a.bytes <= target/sharers })
		if len(over) == 0 {
			break
		}
		a := slices.MaxFunc(over, func(a, b *account) int { return cmp.Compare(a.bytes, b.bytes) })
		run := a.runs[len(a.runs)-1]
		a.runs = a.runs[:len(a.runs)-1]
		if c.delete(a, run) {
			a.bytes -= run.size
			c.counted -= run.size
		}
	}
	c.spared = c.spared || c.counted > c.bounds.Bytes
}

var errPinned = errors.New("a process still needs the run")

// delete reports whether the run is gone, or in a dry run would be.
func (c *collection) delete(a *account, run candidate) bool {
	gone := c.change(run, func() error {
		switch {
		case c.bounds.Pins && run.Pinned(): // under the lock, which a runner gives up only after it has pinned
			return errPinned
		case c.dryRun:
			return nil
		}
		return run.Delete()
	})
	if gone {
		a.intact = min(a.intact, run.position)
		c.KeptRuns, c.KeptBytes = c.KeptRuns-1, c.KeptBytes-run.size
		c.DeletedRuns, c.FreedBytes = c.DeletedRuns+1, c.FreedBytes+run.size
	}
	return gone
}

// purge removes the snapshot and the changes of a run whose workspace has been deleted.
func (c *collection) purge(run candidate) {
	if c.workspaces == nil || run.ended.Equal(never) || !c.workspaces.Outlived(run.Run) || len(run.Purgeable()) == 0 {
		return
	}
	if c.dryRun || c.change(run, run.Purge) {
		c.PurgedRuns++
	}
}

// change calls do under the run's lock, unless the id has gone to a new job meanwhile. It reports whether do succeeded.
func (c *collection) change(run candidate, do func() error) bool {
	err := run.Lock()
	if err == nil {
		defer run.Unlock()
		err = store.ErrBusy
		if ended, finished := run.Ended(); finished && ended.Equal(run.ended) {
			err = do()
		}
	}
	switch {
	case err == nil, errors.Is(err, fs.ErrNotExist):
	case errors.Is(err, errPinned), errors.Is(err, store.ErrBusy):
		c.spared = true
	default:
		c.errs = append(c.errs, err)
	}
	return err == nil
}

// Share returns the most that a store may take of its file system: half.
func Share(dir string) int64 {
	var fs unix.Statfs_t
	if sys.Statfs(dir, &fs) != nil || fs.Blocks == 0 {
		return math.MaxInt64
	}
	return int64(fs.Blocks) / 2 * fs.Bsize
}

// diskUsage returns the bytes that a tree takes. It runs after every job, so it avoids the extra calls of package os.
func diskUsage(dir string) int64 { return usageAt(unix.AT_FDCWD, dir, make([]byte, 4096)) }

func usageAt(parent int, name string, buffer []byte) int64 {
	var st unix.Stat_t
	if sys.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW) != nil { // what vanishes takes no room
		return 0
	}
	bytes := st.Blocks * 512
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return bytes
	}
	dir, err := sys.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return bytes
	}
	defer unix.Close(dir)
	for {
		n, _ := sys.Getdents(dir, buffer)
		if n <= 0 {
			return bytes
		}
		_, _, names := unix.ParseDirent(buffer[:n], -1, nil)
		for _, name := range names {
			bytes += usageAt(dir, name, buffer)
		}
	}
}
