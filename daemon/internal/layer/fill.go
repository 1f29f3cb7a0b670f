package layer

import (
	"context"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

const (
	// blockSize is the most that an entry wastes on a usual file system.
	blockSize  = 4096
	maxWriters = 8
	// stretch is how many entries a writer takes at a time. Writers in one folder would wait for its lock.
	stretch = 128
)

// fill writes a snapshot as a guest agent would. Each file is checked against its hash on the way.
func fill(ctx context.Context, dir *os.File, files *snapshot.Snapshot) error {
	folder, err := fstree.OpenRoot(pathOf(dir))
	if err != nil {
		return err
	}
	defer folder.Close()
	writers, ctx := errgroup.WithContext(ctx)
	writers.SetLimit(min(runtime.GOMAXPROCS(0), maxWriters))
	for entries := range slices.Chunk(files.Entries, stretch) {
		// The folders first, and in order, as later stretches may lie in them.
		if err = write(ctx, folder, files, entries, true); err != nil {
			break
		}
		writers.Go(func() error { return write(ctx, folder, files, entries, false) })
	}
	if err := writers.Wait(); err != nil {
		return err
	}
	if err != nil {
		return err
	}
	return folder.SetFolderTimes(files.Entries)
}

// write makes the folders among entries, or else the rest.
func write(ctx context.Context, folder *fstree.Root, files *snapshot.Snapshot, entries []fstree.Entry, folders bool) error {
	for i := range entries {
		if e := &entries[i]; (e.Kind == fstree.Dir) == folders {
			if err := create(folder, files, e); err != nil {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

func create(folder *fstree.Root, files *snapshot.Snapshot, e *fstree.Entry) error {
	if e.Kind != fstree.File {
		return folder.CreateExact(e, nil)
	}
	content, err := files.Open(e)
	if err != nil {
		return err
	}
	defer content.Close()
	return folder.CreateExact(e, content)
}

// freeBytes is zero if it cannot be known.
func freeBytes(dir *os.File) int64 {
	var fs unix.Statfs_t
	_ = unix.Fstatfs(int(dir.Fd()), &fs)
	return int64(fs.Bavail) * fs.Bsize
}
