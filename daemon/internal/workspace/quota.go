package workspace

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/rpc"
)

const blockSize = 4096

// Usage is a workspace's bytes, and how many more its quota has room for.
type Usage struct{ Used, Room int64 }

// Full reports whether it is at its quota.
func (u Usage) Full() bool { return u.Room <= 0 }

func (w *Workspace) quota() int64 { return *w.Settings.QuotaMB << 20 }

// Usage asks a volume, and walks a folder.
func (w *Workspace) Usage() (Usage, error) {
	if w.Volume == "" {
		used, err := sizeOf(w.Root)
		return Usage{used, w.quota() - used}, err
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

// sizeOf counts a file's length in whole blocks, and once however many names it has.
func sizeOf(root *tree.Folder) (bytes int64, err error) {
	seen := map[uint64]bool{}
	err = root.Walk(tree.Visitor{
		Visit: func(n *tree.Node) (bool, error) {
			if !seen[n.Stamp.Ino] {
				seen[n.Stamp.Ino] = true
				bytes += max((min(n.Size, 1<<50)+blockSize-1)&^(blockSize-1), blockSize)
			}
			return bytes < 1<<60, nil
		},
		Unreadable: func(string, error) error { return nil },
	})
	return bytes, err
}

// OverQuota is the error for what does not fit.
func (w *Workspace) OverQuota(what string) *rpc.Error {
	err := fault.New(rpc.CodeQuotaExceeded, "free some room with rm or workspace.remove, or raise quota_mb with workspace.update",
		"%s: the workspace %s has a quota of %d MiB", what, w.ID, *w.Settings.QuotaMB)
	return fault.With(err, "quota_mb", strconv.FormatInt(*w.Settings.QuotaMB, 10))
}
