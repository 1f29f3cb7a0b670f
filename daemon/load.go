package daemon

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/builder"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// Load measures this process's sandboxes, and the directories in which the store has the files of all.
func (l *localSandboxes) Load(context.Context) (total helperproto.Load, _ error) {
	l.mu.Lock()
	builders := []*builder.Builder{l.onHost, l.onImages}
	l.mu.Unlock()
	for _, b := range builders {
		if b == nil {
			continue
		}
		load, err := b.Load()
		if err != nil {
			return total, err
		}
		total.MemoryBytes, total.DiskBytes = total.MemoryBytes+load.MemoryBytes, total.DiskBytes+load.DiskBytes
	}
	var host unix.Statfs_t
	if err := sys.Statfs(l.store.Dir(), &host); err != nil {
		return total, err
	}
	total.HostDiskBytes = int64(host.Blocks) * host.Bsize
	// Walking is slow, and needless while the whole file system holds less than the bound.
	if used := int64(host.Blocks-host.Bfree) * host.Bsize; (total.DiskBytes+used)>>20 >= l.current().Sandboxes.DiskMB(total.HostDiskBytes) {
		total.DiskBytes += l.storedBytes()
	}
	return total, nil
}

// storedBytes counts what it can read of the jobs' directories, the workspaces, the sandboxes, their checkpoints and the build caches.
func (l *localSandboxes) storedBytes() (bytes int64) {
	dirs := []string{l.hostScratch()}
	for _, caller := range l.store.Callers() {
		own := l.store.CallerDir(caller)
		dirs = append(dirs, own.Workspaces(), own.Sandboxes(), own.SandboxCheckpoints(), own.Caches())
	}
	for _, dir := range dirs {
		if root, err := fstree.OpenRoot(dir); err == nil {
			size, _, _ := root.Size()
			bytes += size
			root.Close()
		}
	}
	return bytes
}
