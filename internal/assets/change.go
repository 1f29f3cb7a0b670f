package assets

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
)

// partialPrefix marks a directory that is being filled or deleted. One that nobody
// has locked is left over from a crash.
const partialPrefix = "partial-"

// CheckName says why an asset cannot have a name, if it cannot.
func CheckName(name string) error {
	odd := func(r rune) bool { return !unicode.IsPrint(r) || r == ' ' }
	switch {
	case name == "" || len(name) > 255 || !utf8.ValidString(name) || strings.ContainsFunc(name, odd):
		return fmt.Errorf("the name %.80q is not 1 to 255 bytes of text without spaces", name)
	case strings.HasPrefix(name, digestPrefix) || len(name) >= 12 && isHex(name):
		return fmt.Errorf("the name %q could be taken for a digest", name)
	}
	return nil
}

// Add calls build to fill an empty directory, and stores that under the names, which any other
// asset loses. If no asset is named DefaultName yet, the new one gets that name too.
func (s Store) Add(source string, names []string, build func(dir string) (Info, error)) (*Entry, error) {
	for _, name := range names {
		if err := CheckName(name); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	var draft *atomicfs.LockedFile
	err := s.locked(func(map[string]Digest) (err error) { // Locking finds an unusable store before the work of build.
		draft, err = atomicfs.DraftDir(s.dir, partialPrefix)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer s.sweep()
	defer draft.Unlock()

	info, err := build(draft.Name())
	if err != nil {
		return nil, err
	}
	made := &Asset{Format: formats[s.kind], Info: info, Source: source, ImportedAt: time.Now().UTC().Truncate(time.Millisecond)}
	chain, err := chainIn(info.Top, s.layersDir())
	if err == nil {
		made.SizeBytes = chain.Bytes()
		err = finish(draft.Name(), made)
	}
	if err != nil {
		return nil, err
	}
	var entry *Entry
	err = s.locked(func(all map[string]Digest) error {
		a, err := s.place(draft.Name(), made)
		if err != nil {
			return err
		}
		if all[DefaultName] == "" {
			all[DefaultName] = a.Digest
		}
		for _, name := range names {
			all[name] = a.Digest
		}
		entry = &Entry{s.kind, namesOf(all, a.Digest), *a}
		return nil
	})
	return entry, err
}

func (s Store) layersDir() string { return filepath.Join(filepath.Dir(s.dir), layersDir) }

// place gives a finished directory its digest as its name. It keeps an asset that has the name already,
// unless the new one adds to that: a migrated image lacks its config's USER, for one.
func (s Store) place(partial string, made *Asset) (*Asset, error) {
	dir := filepath.Join(s.dir, made.Digest.hex())
	err := sys.Rename(partial, dir)
	if errors.Is(err, fs.ErrExist) {
		err = s.renew(partial, made)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "rename", Path: partial, Err: err}
	}
	return s.load(made.Digest)
}

func (s Store) renew(partial string, made *Asset) error {
	if old, err := s.load(made.Digest); err == nil {
		made.Aliases = slices.Compact(slices.Sorted(slices.Values(append(made.Aliases, old.Aliases...))))
		if old.Top == made.Top && len(old.Aliases) == len(made.Aliases) {
			return nil
		}
	}
	if err := writeJSON(filepath.Join(partial, infoFile), made); err != nil {
		return err
	}
	return atomicfs.Exchange(partial, filepath.Join(s.dir, made.Digest.hex()))
}

// finish describes a finished directory, and makes its files read-only and durable.
// Anyone may read them who can reach them, as a VMM does through a bind mount.
func finish(dir string, a *Asset) error {
	if !a.Digest.Valid() {
		return fmt.Errorf("%q is no digest", a.Digest)
	}
	err := filepath.WalkDir(dir, func(path string, e fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		mode := fs.FileMode(0o444)
		if e.IsDir() {
			mode = 0o700
		}
		var st unix.Stat_t
		err = errors.Join(sys.Lstat(path, &st), os.Chmod(path, mode), atomicfs.Sync(path)) //nolint:gosec // only root can reach the directory
		a.SizeBytes += st.Blocks * 512
		return err
	})
	if err != nil {
		return err
	}
	return writeJSON(filepath.Join(dir, infoFile), a)
}

// Remove deletes an asset with all its names. Jobs that run on it go on.
func (s Store) Remove(reference string) (digest Digest, err error) {
	defer s.sweep()
	err = s.locked(func(names map[string]Digest) (err error) {
		if digest, err = s.resolve(reference); err != nil {
			return err
		}
		maps.DeleteFunc(names, func(_ string, named Digest) bool { return named == digest })
		return os.Rename(filepath.Join(s.dir, digest.hex()), filepath.Join(s.dir, partialPrefix+rand.Text()))
	})
	if errors.Is(err, fs.ErrNotExist) {
		return "", &MissingError{s.kind, reference}
	}
	return digest, err
}

// locked lets one process at a time change the store, and stores the names as change leaves them.
func (s Store) locked(change func(names map[string]Digest) error) error {
	if _, err := rootonly.Path(s.dir); err != nil {
		return err
	}
	lock, err := atomicfs.Lock(s.dir, atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	atomicfs.Sweep(s.dir, atomicfs.TempPrefix, os.Remove) // A crash in a write of the names leaves such a file.
	names, err := s.names()
	if err != nil {
		return err
	}
	// A crash in a removal can leave a name behind.
	maps.DeleteFunc(names, func(_ string, named Digest) bool { return s.lacks(named) })
	if err := change(names); err != nil {
		return err
	}
	return writeJSON(filepath.Join(s.dir, namesFile), names)
}

// sweep deletes the partial directories that nobody has locked.
func (s Store) sweep() { atomicfs.Sweep(s.dir, partialPrefix, fstree.Remove) }

func writeJSON[T any](path string, value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return atomicfs.Replace(path, append(text, '\n'), atomicfs.Durable)
}
