package workspace

import (
	"context"
	"errors"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/checkpoint"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// Usage is a workspace's bytes, and how many more its quota has room for.
type Usage struct{ Used, Room int64 }

// Full reports whether the workspace is at its quota.
func (u Usage) Full() bool { return u.Room <= 0 }

func (w *Workspace) quota() int64 { return *w.Settings.QuotaMB << 20 }

// Usage measures the workspace: a volume by statfs, and a directory by a walk.
func (w *Workspace) Usage() (Usage, error) {
	if w.Volume == "" {
		used, err := w.measure()
		if err != nil {
			return Usage{}, err
		}
		return Usage{used, w.quota() - used}, nil
	}
	var fs unix.Statfs_t
	if err := sys.Fstatfs(w.Root.FD(), &fs); err != nil {
		return Usage{}, err
	}
	// A volume is a little larger than its quota, as ext4 can refuse a write while some blocks are left.
	used, margin := int64(fs.Blocks-fs.Bfree)*fs.Bsize, min(w.quota()/16, 2<<20)
	room := min(w.quota()-used, int64(fs.Bavail)*fs.Bsize-margin)
	if fs.Ffree == 0 {
		room = 0
	}
	return Usage{used, room}, nil
}

// BeginJob notes that a job is running, until EndJob or Close. Meanwhile, measuring the workspace changes none of its modes.
func (w *Workspace) BeginJob(ctx context.Context) (err error) {
	if w.Volume != "" {
		return nil
	}
	w.job, err = atomicfs.LockContext(ctx, w.Dir(), atomicfs.Shared)
	return err
}

// EndJob notes that the job has no processes any more.
func (w *Workspace) EndJob() {
	w.job.Unlock()
	w.job = nil
}

// measure returns the bytes of a workspace that is a directory. Where a mode keeps it out,
// it lifts that mode for a moment, but only while no job could notice.
func (w *Workspace) measure() (int64, error) {
	bytes, locked, err := w.Root.Size()
	if err != nil || !locked {
		return bytes, err
	}
	idle, err := atomicfs.TryLock(w.Dir(), atomicfs.Exclusive)
	if errors.Is(err, atomicfs.ErrLocked) { // a job is running
		return bytes, nil
	}
	if err != nil {
		return 0, err
	}
	defer idle.Unlock()
	err = w.Root.AsOwner(func(root *fstree.Root) (err error) {
		bytes, _, err = root.Size()
		return err
	})
	return bytes, err
}

// room returns what a restore may fill.
func (w *Workspace) room() (checkpoint.Room, error) {
	if w.Volume == "" {
		return checkpoint.Room{Bytes: w.quota() + slack}, nil
	}
	const reserved = 12 // inodes that are ext4's own
	var fs unix.Statfs_t
	err := sys.Fstatfs(w.Root.FD(), &fs)
	return checkpoint.Room{Bytes: w.quota(), Entries: int(fs.Files) - reserved}, err
}

// OverQuota returns the error for what does not fit in the quota.
func (w *Workspace) OverQuota(what string) *rpc.Error {
	var fs unix.Statfs_t
	if w.Volume != "" && sys.Fstatfs(w.Root.FD(), &fs) == nil && fs.Ffree == 0 {
		what += " (it has all of the " + strconv.FormatUint(fs.Files, 10) + " files that it may)"
	}
	hint := "remove files, or update the workspace with a larger quota_mb"
	if w.private {
		hint = "remove files, or make a sandbox with a larger limits.disk_mb"
	}
	err := fault.New(rpc.CodeQuotaExceeded, hint, "%s: %s has a quota of %d MiB", what, w.name(), *w.Settings.QuotaMB)
	return fault.With(err, "quota_mb", strconv.FormatInt(*w.Settings.QuotaMB, 10))
}

// Explain turns a lack of room into the quota's error.
func (w *Workspace) Explain(err error, what string) error {
	if left, ok := errors.AsType[*fstree.LeftOut](err); ok {
		return w.OverQuota(what + " (" + left.Error() + ")")
	}
	if errors.Is(err, fstree.ErrTooLarge) || w.Volume != "" && errors.Is(err, unix.ENOSPC) {
		return w.OverQuota(what)
	}
	return err
}

// Confirm ends a change to the workspace, whose own error is outcome. It returns outcome once the change
// is safe against the host's disk filling up, and otherwise an error that names that disk.
//
// A volume learns that the host has no room only when it writes back, so it is synced.
// A directory needs nothing: the host's file system has refused each write that did not fit.
func (w *Workspace) Confirm(ctx context.Context, outcome error) error {
	if w.volume == nil || w.volume.Sync() == nil {
		return outcome
	}
	// Opening the volume repairs it, which gives the host back the room of what was lost.
	if repaired, err := w.helper.OpenVolume(context.WithoutCancel(ctx), w.Volume, w.private); err == nil {
		repaired.Close()
	}
	return fault.New(rpc.CodeStoreFailed, helperproto.HostDiskHint+"; then do this again",
		"the host's disk was full or has failed, and %s has not kept all of this work; earlier work is whole", w.name())
}

// hostHasRoom reports whether a write of that many bytes can be tried. A write that the host refuses would halt a volume.
func (w *Workspace) hostHasRoom(bytes int64) bool {
	return w.volume == nil || bytes <= max(w.volume.HostRoom, 0)
}

// hostFull returns the error for a file that fits in the quota, and not on the host's disk.
func (w *Workspace) hostFull() *rpc.Error {
	hint := helperproto.HostDiskHint
	if w.Volume == "" {
		hint = fault.StoreHint
	}
	return fault.New(rpc.CodeStoreFailed, hint, "the host's disk has no room for the file")
}

// DiskError describes the latest I/O errors of the workspace's volume. It is nil if there have been none.
func (w *Workspace) DiskError() *rpc.DiskError {
	if w.volume == nil || w.volume.LastErrors.IsZero() {
		return nil
	}
	return &rpc.DiskError{
		At: w.volume.LastErrors.UTC().Truncate(time.Millisecond), Repaired: true,
		Message: "the host's disk was full or had failed, and writes that were under way were lost; the workspace has been repaired",
	}
}

// adoptFound moves the files that a repair found without names to where their owner sees them.
func (w *Workspace) adoptFound() {
	if e := w.DiskError(); e != nil { // few repairs find any
		_ = sys.Renameat2(w.Root.FD(), helperproto.LostAndFound, w.Top.FD(), helperproto.LostAndFound+e.At.Format("-20060102T150405"), unix.RENAME_NOREPLACE)
	}
}

// helperFault turns an error of the helper into an error for the caller.
func helperFault(err error) *rpc.Error {
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.HostDisk != "" {
		return fault.New(rpc.CodeStoreFailed, problem.Hint, "%s", problem.Message)
	}
	return fault.From(err, rpc.CodeBackendUnavailable, fault.HelperHint)
}
