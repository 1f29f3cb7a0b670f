// Package assets keeps the images and guest kernels that the operator imported, and the layers of all images.
//
//	images/HEX/       asset.json, config.json
//	kernels/HEX/      asset.json, vmlinux, modules/
//	*/names.json      from each name to a digest
//	layers/HEX/       layer.json, root.ext4
//
// Each of those directories appears whole, by a rename, and never changes. Only root writes here.
package assets

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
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

	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
)

// The files of an asset.
const (
	ConfigFile = "config.json"
	KernelFile = "vmlinux"
	ModulesDir = "modules"

	infoFile  = "asset.json"
	namesFile = "names.json"
)

// formats change when an older program could not use what a newer one imported.
var formats = map[Kind]int{Image: 2, Kernel: 1}

// DefaultName is what a profile uses unless it names another asset.
const DefaultName = "default"

// A Kind is a sort of asset.
type Kind string

// The kinds.
const (
	Image  Kind = "image"
	Kernel Kind = "kernel"
)

// A Digest is "sha256:" and 64 hex digits, which follow from an asset's content.
type Digest string

const digestPrefix = "sha256:"

// DigestFrom returns the Digest for a SHA-256 sum.
func DigestFrom(sum []byte) Digest { return Digest(digestPrefix + hex.EncodeToString(sum)) }

// Derive returns a digest that follows from some texts, none of which has a NUL.
func Derive(parts ...string) Digest {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return DigestFrom(sum[:])
}

// Valid reports whether d has the form of a Digest.
func (d Digest) Valid() bool {
	digits, ok := strings.CutPrefix(string(d), digestPrefix)
	return ok && len(digits) == 64 && isHex(digits)
}

// Short returns enough of a valid digest for Find.
func (d Digest) Short() string { return d.hex()[:12] }

func (d Digest) hex() string { return strings.TrimPrefix(string(d), digestPrefix) }

func isHex(s string) bool { return strings.Trim(s, "0123456789abcdef") == "" }

// Info is what an import found out.
type Info struct {
	Digest Digest `json:"digest"`
	// Aliases are the digests by which a registry, or Docker, knows an image.
	Aliases []Digest `json:"aliases,omitzero"`
	// Top is an image's topmost layer, or empty if it has none.
	Top Digest `json:"top_layer,omitzero"`
	// Release is a kernel's release, as uname -r would print it.
	Release string `json:"release,omitzero"`
	// Modules are a kernel's files in ModulesDir, in the order in which they load.
	Modules []string `json:"modules,omitzero"`
}

// An Asset is an image or a kernel in a Store.
type Asset struct {
	Format int `json:"format"`
	Info
	Source     string    `json:"source"`
	ImportedAt time.Time `json:"imported_at"`
	// SizeBytes counts all of an image's layers, though other images may have them too.
	SizeBytes int64 `json:"size_bytes"`

	dir string
}

// Open opens one of the asset's files, if only root can have written it.
func (a *Asset) Open(name string) (*os.File, error) { return open(filepath.Join(a.dir, name)) }

func open(path string) (*os.File, error) {
	path, err := rootonly.Path(path)
	if err != nil {
		return nil, err
	}
	return os.Open(path)
}

// A Store holds the assets of one kind.
type Store struct {
	kind Kind
	dir  string
}

// In returns the store of one kind of asset beneath dir, which need not exist.
func In(dir string, kind Kind) Store { return Store{kind, filepath.Join(dir, string(kind)+"s")} }

// A MissingError reports that a store has nothing by a name or digest.
type MissingError struct {
	Kind      Kind
	Reference string
}

func (e *MissingError) Error() string { return fmt.Sprintf("there is no %s %q", e.Kind, e.Reference) }

// Find returns the asset with a name, a digest or an alias. Twelve digits of a digest will do.
func (s Store) Find(reference string) (*Asset, error) {
	digest, err := s.resolve(reference)
	var a *Asset
	if err == nil {
		a, err = s.load(digest)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, &MissingError{s.kind, reference}
	}
	return a, err
}

func (s Store) resolve(reference string) (Digest, error) {
	if digest := Digest(reference); digest.Valid() && s.lacks(digest) {
		return cmp.Or(s.behindAlias(reference), digest), nil
	} else if digest.Valid() {
		return digest, nil
	}
	names, err := s.names()
	if digest, named := names[reference]; named || err != nil {
		return digest, err
	}
	if !IsDigestStart(reference) {
		return "", fs.ErrNotExist
	}
	digests, err := digestsIn(s.dir)
	if err != nil {
		return "", err
	}
	digests = slices.DeleteFunc(digests, func(d Digest) bool { return !d.StartsWith(reference) })
	if len(digests) == 1 {
		return digests[0], nil
	}
	if digest := s.behindAlias(reference); len(digests) == 0 && digest != "" {
		return digest, nil
	}
	return "", fs.ErrNotExist
}

// IsDigestStart reports whether a text is enough of a digest to stand for it, with or without "sha256:".
func IsDigestStart(text string) bool {
	return len(Digest(text).hex()) >= 12 && isHex(Digest(text).hex())
}

// StartsWith reports whether start is enough of a digest, and of this one.
func (d Digest) StartsWith(start string) bool {
	return IsDigestStart(start) && strings.HasPrefix(d.hex(), Digest(start).hex())
}

// behindAlias returns the digest of the asset that has an alias with that start, or "".
func (s Store) behindAlias(start string) Digest {
	entries, _ := s.List() // One that cannot be read has no alias.
	for _, e := range entries {
		if slices.ContainsFunc(e.Aliases, func(alias Digest) bool { return alias.StartsWith(start) }) {
			return e.Digest
		}
	}
	return ""
}

// lacks reports whether the store has no directory for a digest.
func (s Store) lacks(digest Digest) bool {
	_, err := os.Lstat(filepath.Join(s.dir, digest.hex()))
	return errors.Is(err, fs.ErrNotExist)
}

func digestsIn(dir string) (digests []Digest, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if digest := Digest(digestPrefix + e.Name()); digest.Valid() {
			digests = append(digests, digest)
		}
	}
	return digests, err
}

func (s Store) load(digest Digest) (*Asset, error) {
	a := &Asset{dir: filepath.Join(s.dir, digest.hex())}
	path := filepath.Join(a.dir, infoFile)
	switch err := readJSON(path, a); {
	case err != nil:
		return nil, err
	case s.kind == Image && a.Format == singleFileFormat:
		return nil, fmt.Errorf("%s has yet to be migrated: `agent-runner image list` does that for root, while the directory is writable", a.dir)
	case a.Format != formats[s.kind]:
		return nil, fmt.Errorf("%s has the format %d, and this version knows %d", path, a.Format, formats[s.kind])
	case a.Digest != digest:
		return nil, fmt.Errorf("%s describes another %s", path, s.kind)
	}
	return a, nil
}

func (s Store) names() (map[string]Digest, error) {
	names := map[string]Digest{}
	if err := readJSON(filepath.Join(s.dir, namesFile), &names); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return names, nil
}

func readJSON[T any](path string, into *T) error {
	path, err := rootonly.Path(path)
	if err != nil {
		return err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, into); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// An Entry is an asset in a listing.
type Entry struct {
	Kind  Kind     `json:"kind"`
	Names []string `json:"names"`
	Asset
}

// Entry adds its names to one of the store's assets.
func (s Store) Entry(a *Asset) (Entry, error) {
	names, err := s.names()
	return Entry{s.kind, namesOf(names, a.Digest), *a}, err
}

// List returns the store's assets, newest first. An error does not hide those that could be read.
func (s Store) List() (entries []Entry, err error) {
	names, errNames := s.names()
	digests, errDigests := digestsIn(s.dir)
	errs := []error{errNames, errDigests}
	for _, digest := range digests {
		if a, err := s.load(digest); err == nil {
			entries = append(entries, Entry{s.kind, namesOf(names, digest), *a})
		} else if !s.lacks(digest) { // Another process may have removed it meanwhile.
			errs = append(errs, err)
		}
	}
	slices.SortStableFunc(entries, func(a, b Entry) int { return b.ImportedAt.Compare(a.ImportedAt) })
	return entries, errors.Join(errs...)
}

func namesOf(names map[string]Digest, digest Digest) []string {
	all := append([]string{}, slices.Sorted(maps.Keys(names))...)
	return slices.DeleteFunc(all, func(name string) bool { return names[name] != digest })
}
