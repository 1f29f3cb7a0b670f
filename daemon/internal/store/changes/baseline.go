package changes

import (
	"crypto/sha256"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Baseline is what a workspace's source directory is known to have. It moves by the changes that are applied there.
// All of its snapshots are in one content store.
type Baseline struct {
	Current *snapshot.Snapshot
	// Replaced has the file or symlink that each path had before its latest move, under the hash of the path.
	// It keeps the content that an undo needs from being swept.
	Replaced *snapshot.Snapshot
	// Seen is the workspace at the latest comparison.
	Seen *snapshot.Snapshot
	// Undoing says that the changes hold whatever Current has.
	Undoing bool
}

// Move returns the entries of Current and of Replaced after the changes. It passes over a change that does not
// start from what Current has, so that it can be repeated, and one whose new content the store no longer has.
func (b *Baseline) Move(changes []rpc.FileChange) (current, replaced []fstree.Entry) {
	tree, former := byPath(b.Current.Entries), byPath(b.Replaced.Entries)
	for _, c := range changes {
		path, old := c.ExactPath(), b.Current.Find(c.ExactPath())
		if !fstree.ValidPath(path) || !sameState(stateOf(old), c.Before) && (!b.Undoing || sameState(stateOf(old), c.After)) {
			continue
		}
		next, isStored := b.entryOf(path, c.After)
		switch {
		case c.After == nil:
			delete(tree, path)
		case isStored:
			tree[path] = next
			addParents(tree, path)
		default:
			continue
		}
		if old != nil && old.Kind != fstree.Dir {
			former[replacedName(path)] = *old
		}
	}
	return asTree(tree), asTree(former)
}

// Replaced returns the entries of a snapshot with others at some paths. A nil entry removes its path.
func Replaced(s *snapshot.Snapshot, entries map[string]*fstree.Entry) []fstree.Entry {
	tree := byPath(s.Entries)
	for path, e := range entries {
		if e == nil {
			delete(tree, path)
		} else {
			tree[path] = *e
		}
	}
	for path, e := range entries {
		if e != nil {
			addParents(tree, path)
		}
	}
	return asTree(tree)
}

func replacedName(path string) string { return fstree.Hash(sha256.Sum256([]byte(path))).String() }

func sameState(a, b *rpc.FileState) bool { return a == b || a != nil && b != nil && *a == *b }

// entryOf returns the entry that has a state, and whether its content is stored.
func (b *Baseline) entryOf(path string, state *rpc.FileState) (fstree.Entry, bool) {
	if state == nil {
		return fstree.Entry{}, false
	}
	for _, e := range []*fstree.Entry{b.Seen.Find(path), b.Replaced.Find(replacedName(path))} {
		if sameState(stateOf(e), state) {
			return *e, true
		}
	}
	mode, err := strconv.ParseUint(state.Mode, 8, 9)
	if err != nil || state.Kind == rpc.KindDirectory {
		return fstree.Entry{Kind: fstree.Dir, Mode: fstree.Mode(mode)}, err == nil
	}
	// An interrupted apply is being finished, and the workspace has been compared again meanwhile.
	e := fstree.Entry{Kind: fstree.File, Mode: fstree.Mode(mode), Size: state.SizeBytes}
	if e.Hash, err = fstree.ParseHash(state.SHA256); err != nil {
		return e, false
	}
	content, err := b.Current.Open(&e)
	if err != nil {
		return e, false
	}
	defer content.Close()
	size, err := io.Copy(io.Discard, content)
	return e, err == nil && size == e.Size
}

func byPath(entries []fstree.Entry) map[string]fstree.Entry {
	tree := make(map[string]fstree.Entry, len(entries))
	for _, e := range entries {
		tree[e.Path] = e
	}
	return tree
}

func addParents(tree map[string]fstree.Entry, path string) {
	for dir := range fstree.Parents(path) {
		if _, found := tree[dir]; !found {
			tree[dir] = fstree.Entry{Kind: fstree.Dir, Mode: fstree.UsualMode(fstree.Dir, false)}
		}
	}
}

// asTree sorts the entries, and drops those whose directory has gone. No change tells of hard links, so it keeps none.
func asTree(tree map[string]fstree.Entry) (entries []fstree.Entry) {
	isDir := map[string]bool{"": true}
	for _, path := range slices.SortedFunc(maps.Keys(tree), fstree.Compare) {
		dir, _ := fstree.Split(path)
		if !isDir[dir] {
			continue
		}
		e := tree[path]
		e.Path, e.Link, isDir[path] = path, "", e.Kind == fstree.Dir
		entries = append(entries, e)
	}
	return entries
}

// Applied returns, for the paths of a set, how the current baseline differs from the first.
func Applied(set *rpc.ChangeSet, first, current *snapshot.Snapshot) (applied []rpc.FileChange) {
	for _, c := range all(set) {
		c.Before, c.After = stateOf(first.Find(c.ExactPath())), stateOf(current.Find(c.ExactPath()))
		if !sameState(c.Before, c.After) {
			applied = append(applied, c)
		}
	}
	return applied
}

func all(set *rpc.ChangeSet) []rpc.FileChange {
	changes := slices.Concat(set.Files, set.Directories)
	for _, m := range set.Moved {
		changes = append(changes, m.FileChange)
	}
	return changes
}

// OpenOld returns the content with that hash which a snapshot has at a path of the set, or nil.
func OpenOld(set *rpc.ChangeSet, before *snapshot.Snapshot, hash fstree.Hash) (io.ReadCloser, error) {
	for _, c := range all(set) {
		e := before.Find(c.ExactPath())
		if e != nil && (e.Kind == fstree.File && e.Hash == hash || e.Kind == fstree.Symlink && sha256.Sum256([]byte(e.Target)) == hash) {
			return openOld(before, c.ExactPath())
		}
	}
	return nil, nil //nolint:nilnil // the caller may have another snapshot to try
}
