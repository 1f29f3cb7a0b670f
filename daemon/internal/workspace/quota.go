package workspace

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/checkpoint"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/rpc"
)

// Usage is a workspace's bytes, and how many more its quota has room for.
type Usage struct{ Used, Room int64 }

// Full reports whether it is at its quota.
func (u Usage) Full() bool { return u.Room <= 0 }

func (w *Workspace) quota() int64 { return *w.Settings.QuotaMB << 20 }

// Usage asks a volume, and walks a folder.
func (w *Workspace) Usage() (Usage, error) {
	if w.Volume == "" {
		used, err := sizeOf(w.Root)
		if err != nil { // it may have too many files to list, and then needs tidying
			used = w.quota() + 1
		}
		return Usage{used, w.quota() - used}, nil
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(w.Root.FD(), &fs); err != nil {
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

// sizeOf counts a file's blocks, at least one, and once however many names it has.
func sizeOf(root *fstree.Root) (bytes int64, _ error) {
	entries, err := mirror.List(root, fstree.ValidPath)
	for i := range entries {
		if entries[i].Link == "" {
			bytes += max(entries[i].Space, fstree.BlockSize)
		}
	}
	return bytes, err
}

// room returns what a restore may fill.
func (w *Workspace) room() (checkpoint.Room, error) {
	if w.Volume == "" {
		return checkpoint.Room{Bytes: w.quota() + slack}, nil
	}
	const reserved = 12 // inodes that are ext4's own
	var fs unix.Statfs_t
	err := unix.Fstatfs(w.Root.FD(), &fs)
	return checkpoint.Room{Bytes: w.quota(), Entries: int(fs.Files) - reserved}, err
}

// OverQuota is the error for what does not fit.
func (w *Workspace) OverQuota(what string) *rpc.Error {
	var fs unix.Statfs_t
	if w.Volume != "" && unix.Fstatfs(w.Root.FD(), &fs) == nil && fs.Ffree == 0 {
		what += " (it has all of the " + strconv.FormatUint(fs.Files, 10) + " files that it may)"
	}
	err := fault.New(rpc.CodeQuotaExceeded, "remove files, or update the workspace with a larger quota_mb",
		"%s: the workspace %s has a quota of %d MiB", what, w.ID, *w.Settings.QuotaMB)
	return fault.With(err, "quota_mb", strconv.FormatInt(*w.Settings.QuotaMB, 10))
}
