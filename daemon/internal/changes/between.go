package changes

import (
	"errors"
	"io"
	"io/fs"

	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Between is Keep and Load for two snapshots. It leaves out what is in a cache, a secret path or hidden, and replaces what dir had.
func Between(before, after *snapshot.Snapshot, hidden fstree.Globs, dir string) (*rpc.ChangeSet, error) {
	if err := fstree.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	isTagged := func(folder string) bool {
		return before.Find(folder+"/"+fstree.CacheTag) != nil || after.Find(folder+"/"+fstree.CacheTag) != nil
	}
	scan := compare(before, after.Entries,
		func(old, now *fstree.Entry) bool { return differsOnItsFace(old, now) || old.Hash != now.Hash },
		func(path string) bool {
			return fstree.IsSecret(path) || hidden.Match(path) || fstree.InCache(path, isTagged)
		})
	if err := Keep(stored{after}, scan, before, dir); err != nil {
		return nil, err
	}
	return Load(dir, &rpc.RunJobResult{})
}

type stored struct{ *snapshot.Snapshot }

func (s stored) Fetch(files []*guest.Found, use func(*guest.Found, io.Reader) error) error {
	paths := make([]string, len(files))
	for i, f := range files {
		paths[i] = f.Path
	}
	return s.ReadEach(paths, func(i int, content io.Reader) error { return use(files[i], content) })
}
