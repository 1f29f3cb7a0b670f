package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options say what to take, and where to keep it.
type Options struct {
	// Source may be nil, for a workspace of Overlay alone.
	Source fstree.Source
	// SourceName is the last name in the path of a source on the host.
	SourceName string
	Filter     fstree.Filter
	// CacheKey, unless empty, names the source, so that files which have not
	// changed since its last snapshot are not read again.
	CacheKey string
	Overlay  map[string]rpc.File
	// Secrets finds the values that no stored file may hold.
	Secrets  *secret.Finder
	MaxBytes int64
	// Dir gets the manifest.
	Dir store.SnapshotDir
	// SelfContained keeps the files in Dir, and not in its content store.
	SelfContained bool
	// Exposed says that a job is about to write to the source itself. What is withheld now then stays so in later snapshots
	// of the same CacheKey, whatever that job does to git's index and ignore rules.
	Exposed bool

	// withheldBefore are the paths that an Exposed snapshot has withheld.
	withheldBefore map[string]bool
}

// A TooLargeError reports more than Options.MaxBytes.
type TooLargeError struct{ MaxBytes int64 }

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("the workspace holds more than limits.disk_mb (%d MiB)", e.MaxBytes>>20)
}

// Take makes and records a snapshot.
func Take(ctx context.Context, o Options) (_ *Snapshot, err error) {
	cutoff := stampCutoff()
	content := &content{dir: o.Dir.Content}
	memo := withheldMemo(o.Dir.Content.WithheldOf(o.CacheKey))
	if o.Filter.Project {
		if o.withheldBefore, err = memo.load(); err != nil {
			return nil, err
		}
	}
	if o.SelfContained {
		o.CacheKey = ""
	}
	if o.Filter.Project && o.CacheKey != "" {
		o.CacheKey = "examined under the rules " + credential.Rules + ": " + o.CacheKey
	}
	loaded := make(chan *statCache, 1)
	go func() { loaded <- loadStatCache(content, o.CacheKey, cutoff) }() // while the source lists
	var listing fstree.Listing
	if o.Source != nil {
		listing, err = o.Source.List(o.Filter)
	}
	cache := <-loaded
	if err != nil {
		return nil, err
	}
	if o.Exposed && len(listing.Excluded) >= fstree.MaxExcluded { // The list ends there, and the job would get the others unsearched.
		return nil, fmt.Errorf("%d or more paths in it cannot be read, such as %q", fstree.MaxExcluded, listing.Excluded[0])
	}
	s := &Snapshot{Excluded: listing.Excluded, Secrets: o.Secrets, cutoff: cutoff}
	if replayed, ok := o.Source.(*Snapshot); ok {
		s.Withheld = replayed.Withheld
	}
	if s.Entries, err = Overlay(listing.Entries, o.Overlay, time.Now()); err != nil {
		return nil, err
	}
	if o.SelfContained {
		if s.files, err = newDir(o.Dir.Files()); err != nil {
			return nil, err
		}
	} else {
		if err := content.hold(); err != nil {
			return nil, err
		}
		defer content.release()
		s.files = content
	}
	withheld, err := s.putFiles(ctx, &o, cache, listing.Entries)
	if err == nil && o.Exposed {
		err = memo.add(o.withheldBefore, withheld)
	}
	if err == nil {
		err = s.storeTree()
	}
	if err == nil {
		err = store.WriteJSON(o.Dir.Manifest(), s.manifest(), atomicfs.Ordered)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close(), fstree.Remove(o.Dir.Files()))
	}
	s.Added, s.Written = content.added, content.written
	cache.save(s.Entries, withheld)
	return s, nil
}

// putFiles gives each file its hash, and reads and stores those that the cache does not know.
// listed is the source without the overlay. putFiles returns the entries that it has withheld.
func (s *Snapshot) putFiles(ctx context.Context, o *Options, cache *statCache, listed []fstree.Entry) (withheld []fstree.Entry, err error) {
	for i := range s.Entries {
		e := &s.Entries[i]
		e.Hash, e.Note = fstree.Hash{}, 0 // A source is not trusted with these.
		e.Mode &= fstree.Copied
		if _, given := o.Overlay[e.Path]; !given && (e.Kind == fstree.Dir || e.HasContent()) {
			cache.recall(e)
		}
	}
	in := newInspector(o, s.Entries, listed)
	if s.Entries, err = in.judge(s.Entries); err != nil {
		return nil, err
	}
	if err := s.putOverlay(o); err != nil {
		return nil, err
	}
	// A file needs another round if it has vanished under its first name, or if git had to be asked about it.
	for unread, room := s.unread(o.MaxBytes); len(unread) > 0; unread, room = s.unread(o.MaxBytes) {
		if err := copyFiles(ctx, o, s.files, in, unread, room); err != nil {
			return nil, err
		}
		s.setUnkeptAside()
		if s.Entries, err = in.judge(s.Entries); err != nil {
			return nil, err
		}
	}
	s.completeLinks()
	if in == nil {
		return nil, nil
	}
	in.report(s)
	return in.withheld, in.markAbsent(s)
}

// putOverlay stores the request's own files, once it is known that the whole tree fits.
func (s *Snapshot) putOverlay(o *Options) error {
	room := o.MaxBytes
	for i := range s.Entries {
		if e := &s.Entries[i]; e.HasContent() {
			room -= min(e.Size, o.MaxBytes+1)
		}
		if room < 0 {
			return &TooLargeError{o.MaxBytes}
		}
	}
	for path, file := range o.Overlay {
		if err := s.files.putBytes(s.Find(path), file.Content); err != nil {
			return err
		}
	}
	return nil
}

// unread returns the files that are still to be read, and the room that the others leave of maxBytes.
func (s *Snapshot) unread(maxBytes int64) (files []*fstree.Entry, room int64) {
	room = maxBytes
	for i := range s.Entries {
		switch e := &s.Entries[i]; {
		case !e.HasContent():
		case e.Hash == fstree.Hash{}:
			files = append(files, e)
		default:
			room -= e.Size
		}
	}
	return files, room
}

// completeLinks gives each later name of a file what was read under its first.
func (s *Snapshot) completeLinks() {
	for i := range s.Entries {
		if e := &s.Entries[i]; e.Link != "" {
			path, link := e.Path, e.Link
			*e = *s.Find(link)
			e.Path, e.Link = path, link
		}
	}
}

// storeTree stores the directories of a snapshot whose files are stored, and works out its hash.
func (s *Snapshot) storeTree() (err error) {
	hashed := make(chan string)
	go func() { hashed <- s.Hash() }() // end changes only directories' hashes, which Hash leaves out
	s.Root, err = s.files.end(s.Entries)
	s.hash = <-hashed
	return err
}

func (s *Snapshot) manifest() manifest {
	m := manifest{SHA256: s.hash, Excluded: s.Excluded, Withheld: s.Withheld, Modes: s.Root == fstree.Hash{}}
	if !m.Modes {
		m.Tree = s.Root.String()
	}
	return m
}

// Overlay lays the request's files over a listing, which it leaves as it is.
func Overlay(entries []fstree.Entry, files map[string]rpc.File, now time.Time) ([]fstree.Entry, error) {
	if len(files) == 0 {
		return entries, nil
	}
	entries = fstree.Without(slices.Clone(entries), func(e *fstree.Entry) bool {
		_, replaced := files[e.Path]
		return replaced && e.Kind != fstree.Dir
	})
	added := map[string]fstree.Entry{}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if _, found := fstree.Find(entries, path); found {
			return nil, fmt.Errorf("workspace.files has %q, which is a directory in the source", path)
		}
		added[path] = fstree.Entry{
			Path: path, Kind: fstree.File, Mode: fstree.UsualMode(fstree.File, files[path].Executable),
			Size: int64(len(files[path].Content)), MTime: now.UnixNano(),
		}
		for dir := range fstree.Parents(path) {
			if i, found := fstree.Find(entries, dir); !found {
				added[dir] = fstree.Entry{Path: dir, Kind: fstree.Dir, Mode: fstree.UsualMode(fstree.Dir, false), MTime: now.UnixNano()}
			} else if entries[i].Kind != fstree.Dir {
				return nil, fmt.Errorf("workspace.files has %q, but %q is no directory in the source", path, dir)
			}
		}
	}
	entries = slices.AppendSeq(entries, maps.Values(added))
	slices.SortFunc(entries, byPath)
	return entries, nil
}

// CopyName makes the directory to name the same snapshot of the content store as from does.
func CopyName(from, to store.SnapshotDir) error {
	text, err := os.ReadFile(from.Manifest())
	if err != nil {
		return err
	}
	return atomicfs.Write(to.Manifest(), text, atomicfs.Synced)
}

// Compose makes dir name a tree whose files are all in the content store.
// The name changes only once the tree is on the disk.
func Compose(dir store.SnapshotDir, entries []fstree.Entry) error {
	for i := range entries {
		if entries[i].Kind == fstree.Dir {
			entries[i].Hash = fstree.Hash{}
		}
	}
	content := &content{dir: dir.Content}
	if err := content.hold(); err != nil {
		return err
	}
	defer content.release()
	s := &Snapshot{Entries: entries, files: content}
	if err := s.storeTree(); err != nil {
		return err
	}
	if err := atomicfs.SyncFS(string(dir.Content)); err != nil {
		return err
	}
	return store.WriteJSON(dir.Manifest(), s.manifest(), atomicfs.Synced)
}
