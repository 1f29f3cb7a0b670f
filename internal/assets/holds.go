package assets

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A layer stays while one of the operator's images has it, or a hold does, or a layer on it stays.
// A hold is a directory in the state's holds/, with an empty file for each of its layers.

// A HoldID names a hold. Its owner draws it, so that it can be recorded before the hold exists.
type HoldID string

// importPrefix begins the name of a hold that lasts only while it is locked.
const importPrefix = "import-"

func (s Layers) holdsDir() string { return filepath.Join(s.StateDir, "holds") }

func (s Layers) holdDir(id HoldID) (string, error) {
	rest := string(id)
	if s.Importing {
		rest = strings.ToLower(strings.TrimPrefix(rest, importPrefix))
	}
	if len(rest) < 8 || len(rest) > 64 || strings.Trim(rest, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return "", fmt.Errorf("%.80q is no hold's id", id)
	}
	return filepath.Join(s.holdsDir(), string(id)), nil
}

// lock lets one process at a time add to a hold, or collect.
func (s Layers) lock() (unlock func(), _ error) {
	if err := os.MkdirAll(s.holdsDir(), 0o700); err != nil {
		return nil, err
	}
	lock, err := atomicfs.Lock(s.holdsDir(), atomicfs.Exclusive)
	return lock.Unlock, err
}

// NewImportHold returns a hold that ends with end, or with this process.
func (s Layers) NewImportHold() (_ HoldID, end func(), _ error) {
	if err := os.MkdirAll(s.holdsDir(), 0o700); err != nil {
		return "", nil, err
	}
	dir, err := atomicfs.DraftDir(s.holdsDir(), importPrefix)
	if err != nil {
		return "", nil, err
	}
	return HoldID(filepath.Base(dir.Name())), dir.Unlock, nil
}

// Hold keeps a layer and those beneath it until Release, also through a crash. It makes the hold if need be.
func (s Layers) Hold(id HoldID, top Digest) (Chain, error) {
	unlock, err := s.lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	return s.hold(id, top)
}

func (s Layers) hold(id HoldID, top Digest) (Chain, error) {
	dir, err := s.holdDir(id)
	if err != nil {
		return nil, err
	}
	chain, err := s.Chain(top)
	if err != nil || top == "" {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, top.hex()), nil, 0o600); err != nil {
		return nil, err
	}
	return chain, errors.Join(atomicfs.Sync(dir), atomicfs.Sync(s.holdsDir()))
}

// Release ends a hold, if there is one, and then collects.
func (s Layers) Release(id HoldID) error {
	dir, err := s.holdDir(id)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := fstree.Remove(dir); err != nil {
		return err
	}
	return s.Collect()
}

// Collect deletes the layers that nothing keeps. The sandboxes that run on one go on.
// It deletes none if it cannot read every record.
func (s Layers) Collect() error {
	s.Importing = false
	for _, dir := range s.dirs() { // This comes after the unlocking, since it takes long.
		defer atomicfs.Sweep(dir, partialPrefix, fstree.Remove)
	}
	unlock, err := s.lock()
	if err != nil {
		return err
	}
	defer unlock()
	kept, err := s.kept()
	if err != nil {
		return fmt.Errorf("no layer has been collected: %w", err)
	}
	for _, dir := range s.dirs() {
		ids, _ := digestsIn(dir) // What cannot be listed or moved stays, as in a directory that is read-only to the helper.
		for _, id := range ids {
			if !kept[id] {
				_ = os.Rename(filepath.Join(dir, id.hex()), filepath.Join(dir, partialPrefix+rand.Text()))
			}
		}
	}
	return nil
}

// kept reads the holds before the images, since an import adds its image before it ends its hold.
func (s Layers) kept() (map[Digest]bool, error) {
	atomicfs.Sweep(s.holdsDir(), importPrefix, fstree.Remove)
	holds, err := os.ReadDir(s.holdsDir())
	if err != nil {
		return nil, err
	}
	var tops []Digest
	for _, hold := range holds {
		if !hold.IsDir() {
			continue
		}
		held, err := digestsIn(filepath.Join(s.holdsDir(), hold.Name()))
		if err != nil {
			return nil, err
		}
		tops = append(tops, held...)
	}
	images, err := In(s.AssetsDir, Image).List()
	if err != nil {
		return nil, err
	}
	for _, image := range images {
		tops = append(tops, image.Top)
	}
	return s.withAllBeneath(tops)
}

func (s Layers) withAllBeneath(tops []Digest) (map[Digest]bool, error) {
	all := map[Digest]bool{"": true}
	for _, id := range tops {
		for !all[id] {
			all[id] = true
			if l, err := loadLayer(id, s.dirs()...); err == nil {
				id = l.Parent
			} else if !errors.Is(err, ErrNoLayer) {
				return nil, err
			}
		}
	}
	return all, nil
}
