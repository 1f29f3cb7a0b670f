// Package changes records what a job did to its workspace, and renders it as a patch.
//
// A run's changes/ folder has changes.json, an rpc.ChangeSet, and the new
// contents under their SHA-256. The old contents are in the snapshot.
package changes

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// Folder is where a run keeps its changes.
	Folder  = "changes"
	setName = "changes.json"

	// MaxListed bounds the list in a result.
	MaxListed = 1000
	// MaxBytes bounds the contents that are kept.
	MaxBytes = 32 << 20

	maxLeftOutPaths = 5
)

func kindOf(f *guest.Found, before *snapshot.Snapshot) (kind rpc.ChangeKind, old *fstree.Entry) {
	if old = before.Find(f.Path); old != nil && old.Kind == fstree.Dir {
		old = nil
	}
	changed := f.Finding&guestproto.Changed != 0 && (f.Kind == fstree.File || f.Kind == fstree.Symlink)
	switch {
	case f.Finding&guestproto.Deleted != 0 && old != nil:
		return rpc.Deleted, old
	case changed && old != nil:
		return rpc.Modified, old
	case changed:
		return rpc.Added, nil
	}
	return "", nil
}

// List returns the changes for a result. If there are too many, those in caches go first.
func List(scan *guest.Scan, before *snapshot.Snapshot) (list []rpc.Change, truncated bool) {
	var derived []rpc.Change
	for i := range scan.Found {
		f := &scan.Found[i]
		switch kind, _ := kindOf(f, before); {
		case kind == "":
		case f.Finding&guestproto.Derived != 0:
			derived = append(derived, rpc.Change{Path: f.Path, Kind: kind})
		default:
			list = append(list, rpc.Change{Path: f.Path, Kind: kind})
		}
	}
	list = append(list, derived...)
	truncated = len(list) > MaxListed || scan.MoreChanges || scan.MoreDerivedChanges
	list = list[:min(len(list), MaxListed)]
	slices.SortFunc(list, func(a, b rpc.Change) int { return strings.Compare(a.Path, b.Path) })
	return list, truncated
}

// A Fetcher reads the files of a scan, as guest.Session does.
type Fetcher interface {
	Fetch(files []*guest.Found, use func(f *guest.Found, content io.Reader) error) error
}

// Keep fetches the changed files into dir, which it makes only if there are any.
func Keep(session Fetcher, scan *guest.Scan, before *snapshot.Snapshot, dir string) error {
	k := keeper{dir: dir, room: MaxBytes, pending: map[*guest.Found]rpc.FileChange{}}
	if scan.MoreChanges {
		k.set.Incomplete = fmt.Sprintf("more than %d files changed, or a folder is unreadable or too deep", guestproto.MaxChanges)
	}
	for i := range scan.Found {
		if err := k.consider(&scan.Found[i], before); err != nil {
			return err
		}
	}
	if err := session.Fetch(k.wanted, k.receive); err != nil {
		return err
	}
	if err := k.findMoves(session); err != nil {
		return err
	}
	if len(k.set.Files) == 0 && k.set.LeftOut == 0 && k.set.Incomplete == "" {
		return nil
	}
	slices.SortFunc(k.set.Files, func(a, b rpc.FileChange) int { return strings.Compare(a.ExactPath(), b.ExactPath()) })
	return atomicfile.WriteJSON(filepath.Join(dir, setName), &k.set)
}

type keeper struct {
	dir     string
	set     rpc.ChangeSet
	room    int64
	wanted  []*guest.Found
	pending map[*guest.Found]rpc.FileChange
	leftOut []*guest.Found
}

func (k *keeper) consider(f *guest.Found, before *snapshot.Snapshot) error {
	kind, old := kindOf(f, before)
	if kind == "" {
		return nil
	}
	// A secret path that the request brought on purpose is a file like any other.
	if f.Finding&guestproto.Derived != 0 || fstree.IsVCS(f.Path) || old == nil && fstree.IsSecret(f.Path) {
		if k.set.LeftOut++; len(k.set.LeftOutPaths) < maxLeftOutPaths {
			k.set.LeftOutPaths = append(k.set.LeftOutPaths, f.Path)
		}
		if kind != rpc.Deleted && f.Kind == fstree.File && f.Size > 0 && !fstree.IsVCS(f.Path) {
			k.leftOut = append(k.leftOut, f)
		}
		return nil
	}
	change := rpc.FileChange{Path: f.Path, Before: stateOf(old)}
	if !utf8.ValidString(f.Path) {
		change.RawPath = []byte(f.Path)
	}
	switch {
	case kind == rpc.Deleted:
	case f.Kind == fstree.Symlink:
		change.After = stateOf(&f.Entry)
		if err := atomicfile.Write(filepath.Join(k.dir, change.After.SHA256), []byte(f.Target)); err != nil {
			return err
		}
	case f.Size > k.room:
		k.lack(f.Path, fmt.Sprintf("does not fit into the %d MiB that are kept", MaxBytes>>20))
		return nil
	default:
		k.room -= f.Size
		k.wanted, k.pending[f] = append(k.wanted, f), change
		return nil
	}
	k.set.Files = append(k.set.Files, change)
	return nil
}

// findMoves looks for a deleted file among those that are left out. To apply
// only the deletion of such a move would lose the file.
func (k *keeper) findMoves(session Fetcher) error {
	sizes, deleted := map[int64]bool{}, map[string]string{}
	for _, change := range k.set.Files {
		if change.After == nil {
			sizes[change.Before.SizeBytes], deleted[change.Before.SHA256] = true, change.Path
		}
	}
	suspects := slices.DeleteFunc(k.leftOut, func(f *guest.Found) bool { return !sizes[f.Size] })
	return session.Fetch(suspects, func(f *guest.Found, content io.Reader) error {
		hash, _, _ := fstree.CopyHashed(io.Discard, content) // Fetch sees any error that matters again
		if from, moved := deleted[hash.String()]; moved {
			k.lack(from, fmt.Sprintf("was moved to %q, a cache or secret path, which is not kept", f.Path))
		}
		return nil
	})
}

func (k *keeper) lack(path, why string) {
	if k.set.Incomplete == "" {
		k.set.Incomplete = fmt.Sprintf("%q %s", path, why)
	}
}

func (k *keeper) receive(f *guest.Found, content io.Reader) error {
	temp, err := atomicfile.Temp(k.dir)
	if err != nil {
		return err
	}
	after := f.Entry
	after.Hash, after.Size, err = fstree.CopyHashed(temp, content)
	err = atomicfile.Commit(temp, filepath.Join(k.dir, after.Hash.String()), err)
	if _, broken := errors.AsType[*wire.BrokenError](err); broken {
		k.lack(f.Path, "is unreadable")
		return nil
	}
	change := k.pending[f]
	change.After = stateOf(&after)
	k.set.Files = append(k.set.Files, change)
	return err
}

func stateOf(e *fstree.Entry) *rpc.FileState {
	switch {
	case e == nil:
		return nil
	case e.Kind == fstree.Symlink:
		return &rpc.FileState{Kind: rpc.KindSymlink, SizeBytes: int64(len(e.Target)), SHA256: fstree.Hash(sha256.Sum256([]byte(e.Target))).String()}
	case e.Exec:
		return &rpc.FileState{Kind: rpc.KindExecutable, SizeBytes: e.Size, SHA256: e.Hash.String()}
	}
	return &rpc.FileState{Kind: rpc.KindFile, SizeBytes: e.Size, SHA256: e.Hash.String()}
}

// Load returns the changes that Keep left in dir, for a job with that result.
func Load(dir string, result *rpc.RunJobResult) (*rpc.ChangeSet, error) {
	set, err := atomicfile.ReadJSON[rpc.ChangeSet](filepath.Join(dir, setName))
	if !errors.Is(err, fs.ErrNotExist) {
		return set, err
	}
	if len(result.Changes) > 0 || result.ChangesTruncated {
		return &rpc.ChangeSet{Incomplete: "the job's changes could not be collected"}, nil
	}
	return &rpc.ChangeSet{}, nil
}
