package changes

import (
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// InPlace says what a guest agent's scan would, for a directory of ours that a job has
// worked in. The snapshot must have been taken from there, with the same filter.
func InPlace(root *fstree.Root, filter fstree.Filter, before *snapshot.Snapshot) (*guestproto.Scan, error) {
	now, err := root.List(filter)
	if err != nil {
		return nil, err
	}
	var scan guestproto.Scan
	for c := range fstree.Diff(before.Entries, now.Entries, before.Baseline().SameIn(root)) {
		scan.Note(c, false)
	}
	return &scan, nil
}

// Between is Keep and Load for two snapshots. It leaves out what is in a cache, a secret path or hidden, and replaces what dir had.
func Between(before, after *snapshot.Snapshot, hidden fstree.Globs, dir string) (*rpc.ChangeSet, error) {
	if err := fstree.Remove(dir); err != nil {
		return nil, err
	}
	isTagged := func(dir string) bool {
		return before.Find(dir+"/"+fstree.CacheTag) != nil || after.Find(dir+"/"+fstree.CacheTag) != nil
	}
	var scan guestproto.Scan
	for c := range fstree.Diff(before.Entries, after.Entries, fstree.SameHash) {
		if c.Differs == 0 {
			continue
		}
		e := c.Entry()
		inCache := fstree.InCache(e.Path, isTagged) || e.Kind == fstree.Dir && fstree.InCache(e.Path+"/", isTagged)
		scan.Note(c, inCache || fstree.IsSecret(e.Path) || hidden.Match(e.Path))
	}
	if err := Keep(after.ReadEach, &scan, before, dir); err != nil {
		return nil, err
	}
	return Load(dir, &rpc.RunJobResult{})
}
