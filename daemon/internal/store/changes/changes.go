// Package changes records what a job did to its workspace, and renders it as a patch.
//
// A run's changes/ directory has changes.json, an rpc.ChangeSet, and the new
// contents under their SHA-256. The old contents are in the snapshot.
package changes

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// MaxListed bounds the list in a result.
	MaxListed = 1000
	// MaxBytes bounds the contents that are kept.
	MaxBytes = 32 << 20

	maxLeftOutPaths = 5
)

// A sides is one path before and after a job. A nil side means that nothing of the kind in question was there.
type sides struct{ old, now *fstree.Entry }

// split returns what has happened at a path to a file or symlink, and what to a directory.
func split(f *guestproto.Found, before *snapshot.Snapshot) (file, dir sides) {
	if old := before.Find(f.Path); old != nil && old.Kind == fstree.Dir {
		dir.old = old
	} else if old != nil && old.Kind != fstree.FIFO {
		file.old = old
	}
	switch {
	case f.Deleted:
	case f.Kind == fstree.Dir:
		dir.now = &f.Entry
	case f.Kind == fstree.File, f.Kind == fstree.Symlink:
		file.now = &f.Entry
	}
	return file, dir
}

func (s sides) kind() rpc.ChangeKind {
	switch {
	case s.old != nil && s.now != nil:
		return rpc.Modified
	case s.old != nil:
		return rpc.Deleted
	case s.now != nil:
		return rpc.Added
	}
	return ""
}

// keepsContent reports whether only a file's mode has changed.
func (s sides) keepsContent() bool {
	return s.old != nil && s.old.Kind == fstree.File && s.now.Kind == fstree.File && s.old.Size == s.now.Size && s.old.Hash == s.now.Hash
}

func (s sides) change(path string) rpc.FileChange {
	change := rpc.FileChange{Path: path, Before: stateOf(s.old), After: stateOf(s.now)}
	if !utf8.ValidString(path) {
		change.RawPath = []byte(path)
	}
	return change
}

// List returns the changes for a result. If there are too many, those in caches go first.
func List(scan *guestproto.Scan, before *snapshot.Snapshot) (list []rpc.Change, truncated bool) {
	var derived []rpc.Change
	for i := range scan.Changes {
		f := &scan.Changes[i]
		file, _ := split(f, before)
		switch kind := file.kind(); {
		case kind == "":
		case f.Derived:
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

// ListSet is like List, for changes that have been kept.
func ListSet(set *rpc.ChangeSet) (list []rpc.Change, truncated bool) {
	for _, c := range set.Files[:min(len(set.Files), MaxListed)] {
		kind := rpc.Modified
		if c.Before == nil {
			kind = rpc.Added
		} else if c.After == nil {
			kind = rpc.Deleted
		}
		list = append(list, rpc.Change{Path: c.Path, Kind: kind})
	}
	return list, len(list) < len(set.Files) || set.Incomplete != ""
}

// Keep fetches the changed files into dir, which it makes only if there are any changes.
// It leaves out those in which secrets finds a value.
func Keep(contents fstree.Contents, scan *guestproto.Scan, before *snapshot.Snapshot, secrets *secret.Finder, dir store.ChangesDir) error {
	rec := recorder{dir: dir, before: before, secrets: secrets}
	return rec.keep(contents, scan)
}

func (rec *recorder) keep(contents fstree.Contents, scan *guestproto.Scan) error {
	if scan.MoreChanges {
		rec.set.Incomplete = fmt.Sprintf("more than %d files changed, or a directory is unreadable or too deep", guestproto.MaxChanges)
	}
	for i := range scan.Changes {
		if err := rec.consider(&scan.Changes[i]); err != nil {
			return err
		}
	}
	if err := contents.Of(rec.wanted, rec.receive); err != nil {
		return err
	}
	if err := rec.findMoves(contents); err != nil {
		return err
	}
	if len(rec.set.Files)+len(rec.set.Directories)+len(rec.set.Moved) == 0 && rec.set.LeftOut == 0 && rec.set.Incomplete == "" {
		return nil
	}
	slices.SortFunc(rec.set.Files, func(a, b rpc.FileChange) int { return strings.Compare(a.ExactPath(), b.ExactPath()) })
	return store.WriteJSON(rec.dir.Set(), &rec.set, atomicfs.Ordered)
}

// A recorder writes one set of changes, with the new contents, into dir.
type recorder struct {
	dir     store.ChangesDir
	before  *snapshot.Snapshot
	secrets *secret.Finder
	set     rpc.ChangeSet
	kept    int64 // the bytes of the wanted files
	wanted  []*fstree.Entry
	leftOut []*fstree.Entry
	lacking []string
	// root, unless nil, has version control data that the changes do not tell of.
	root *fstree.Root
}

func (rec *recorder) consider(f *guestproto.Found) error {
	file, dir := split(f, rec.before)
	// A secret path that the request brought on purpose is a file like any other.
	isNewSecret := file.old == nil && dir.old == nil && (fstree.IsSecret(f.Path) || rec.before.Withholds(f.Path))
	isLeftOut := f.Derived || fstree.IsVCS(f.Path) || isNewSecret || rec.secrets.InName(f.Path) || rec.secrets.InName(f.Target)
	if dir.kind() != "" && !isLeftOut {
		rec.set.Directories = append(rec.set.Directories, dir.change(f.Path))
	}
	switch {
	case file.kind() == "":
	case isLeftOut:
		rec.leaveOut(f.Path, file.now)
	case file.now == nil, file.keepsContent():
		rec.set.Files = append(rec.set.Files, file.change(f.Path))
	case f.Kind == fstree.Symlink:
		change := file.change(f.Path)
		rec.set.Files = append(rec.set.Files, change)
		return atomicfs.Write(rec.dir.Content(change.After.SHA256), []byte(f.Target), atomicfs.Ordered)
	case f.Size > MaxBytes-rec.kept:
		rec.lack(f.Path, fmt.Sprintf("does not fit into the %d MiB that are kept", MaxBytes>>20))
	default:
		rec.kept += f.Size
		rec.wanted = append(rec.wanted, file.now)
	}
	return nil
}

func (rec *recorder) leaveOut(path string, now *fstree.Entry) {
	rec.set.LeftOut++
	if len(rec.set.LeftOutPaths) < maxLeftOutPaths {
		rec.set.LeftOutPaths = append(rec.set.LeftOutPaths, rec.secrets.Mask(path))
	}
	if now != nil && now.Size > 0 && !fstree.IsVCSBookkeeping(path) {
		rec.leftOut = append(rec.leftOut, now)
	}
}

func (rec *recorder) lack(path, why string) {
	rec.lacking = append(rec.lacking, path)
	if rec.set.Incomplete == "" {
		rec.set.Incomplete = fmt.Sprintf("%q %s", path, why)
	}
}

func (rec *recorder) receive(e *fstree.Entry, content io.Reader) error {
	after := guestproto.Found{Entry: *e}
	err := atomicfs.Stream(string(rec.dir), func(w io.Writer) (_ string, err error) {
		after.Hash, after.Size, err = fstree.CopyHashed(w, rec.secrets.Guard(content))
		return rec.dir.Content(after.Hash.String()), err
	})
	if errors.Is(err, secret.ErrFound) {
		rec.leaveOut(e.Path, e)
		return nil
	}
	if _, broken := errors.AsType[*fstree.BrokenError](err); broken {
		rec.lack(e.Path, "is unreadable")
		return nil
	}
	file, _ := split(&after, rec.before)
	rec.set.Files = append(rec.set.Files, file.change(e.Path))
	return err
}

func stateOf(e *fstree.Entry) *rpc.FileState {
	if e == nil {
		return nil
	}
	if e.Kind == fstree.Symlink {
		return &rpc.FileState{Kind: rpc.KindSymlink, SizeBytes: int64(len(e.Target)), SHA256: fstree.Hash(sha256.Sum256([]byte(e.Target))).String()}
	}
	mode := fmt.Sprintf("%04o", e.Mode&0o777)
	switch {
	case e.Kind == fstree.Dir:
		return &rpc.FileState{Kind: rpc.KindDirectory, Mode: mode}
	case e.Exec():
		return &rpc.FileState{Kind: rpc.KindExecutable, SizeBytes: e.Size, SHA256: e.Hash.String(), Mode: mode}
	}
	return &rpc.FileState{Kind: rpc.KindFile, SizeBytes: e.Size, SHA256: e.Hash.String(), Mode: mode}
}

// Load returns the changes that Keep left in dir, for a job with that result.
func Load(dir store.ChangesDir, result *rpc.RunJobResult) (*rpc.ChangeSet, error) {
	set, err := store.ReadJSON[rpc.ChangeSet](dir.Set())
	if !errors.Is(err, fs.ErrNotExist) {
		return set, err
	}
	if len(result.Changes) > 0 || result.ChangesTruncated {
		return &rpc.ChangeSet{Incomplete: "the job's changes could not be collected"}, nil
	}
	return &rpc.ChangeSet{}, nil
}

// InPlace returns the scan that a guest agent would, for a directory of the daemon's that a job has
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

// Between is Keep and Load for two snapshots, and replaces what dir had. It leaves out what is in a cache, new secret paths,
// what after withholds, and what isLeftOut selects. Those changes count against no bound.
// after must have been taken from root. Its version control data is searched for moved files.
func Between(before, after *snapshot.Snapshot, root *fstree.Root, isLeftOut func(fstree.Change) bool, dir store.ChangesDir) (*rpc.WorkspaceChanges, error) {
	if err := fstree.Remove(string(dir)); err != nil {
		return nil, err
	}
	isTagged := func(dir string) bool {
		return before.Find(dir+"/"+fstree.CacheTag) != nil || after.Find(dir+"/"+fstree.CacheTag) != nil
	}
	rec := recorder{dir: dir, before: before, secrets: after.Secrets, root: root}
	var scan guestproto.Scan
	for c := range fstree.Diff(before.Entries, after.Entries, fstree.SameHash) {
		if c.Differs&(fstree.InContent|fstree.InMode) == 0 {
			continue
		}
		e := c.Entry()
		inCache := fstree.InCache(e.Path, isTagged) || e.Kind == fstree.Dir && fstree.InCache(e.Path+"/", isTagged)
		isSecret := c.Before == nil && fstree.IsSecret(e.Path) || after.Withholds(e.Path)
		switch {
		case !inCache && !isSecret && !isLeftOut(c):
			scan.Note(c, false)
		case e.Kind != fstree.Dir:
			rec.leaveOut(e.Path, c.After)
		}
	}
	if err := rec.keep(after.ReadEach, &scan); err != nil {
		return nil, err
	}
	return &rpc.WorkspaceChanges{ChangeSet: rec.set, Snapshot: after.Hash(), Lacking: rec.lacking}, nil
}
