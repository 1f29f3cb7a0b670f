package assets

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
)

// singleFileFormat is that of an image whose directory has one file system with all of its files.
const singleFileFormat = 1

// Migrate brings the operator's images to today's format. Each becomes one layer, without a copy, and keeps its digest and its names.
// After a crash or an error, another call does the rest.
func (s Layers) Migrate() (err error) {
	images := In(s.AssetsDir, Image)
	digests, err := digestsIn(images.dir)
	for _, digest := range digests {
		dir := filepath.Join(images.dir, digest.hex())
		if _, absent := os.Lstat(filepath.Join(dir, rootFile)); absent != nil {
			continue
		}
		if failure := s.migrate(dir); failure != nil {
			err = errors.Join(err, fmt.Errorf("migrate the image %s: %w", digest.Short(), failure))
		}
	}
	return err
}

func (s Layers) migrate(dir string) error {
	unlock, err := s.lock()
	if err != nil {
		return err
	}
	defer unlock()
	var old struct {
		Asset
		Env []string `json:"env"`
	}
	if err := readJSON(filepath.Join(dir, infoFile), &old); err != nil {
		return err
	}
	if a := &old.Asset; a.Format == singleFileFormat {
		a.Format, a.Top = formats[Image], Derive("single file", string(a.Digest), a.ImportedAt.String())
		if err := s.adopt(filepath.Join(dir, rootFile), a.Top); err != nil {
			return err
		}
		config := map[string]any{"architecture": runtime.GOARCH, "os": "linux", "config": map[string]any{"Env": old.Env}}
		if err := writeJSON(filepath.Join(dir, ConfigFile), config); err != nil {
			return err
		}
		if err := writeJSON(filepath.Join(dir, infoFile), a); err != nil {
			return err
		}
	}
	if old.Format != formats[Image] { // No layer has the file. Whoever names the image is told of its format.
		return nil
	}
	if err := os.Remove(filepath.Join(dir, rootFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// adopt makes a second name of a file system one of the operator's layers, unless that has been done.
func (s Layers) adopt(file string, id Digest) error {
	s.Importing = true
	if _, err := loadLayer(id, s.dirs()...); !errors.Is(err, ErrNoLayer) {
		return err
	}
	d, err := s.NewDraft()
	if err != nil {
		return err
	}
	defer d.Close()
	name := d.File.Name()
	if err := errors.Join(d.File.Close(), os.Remove(name), os.Link(file, name)); err != nil {
		return err
	}
	if d.File, err = os.Open(name); err != nil {
		return err
	}
	if err := d.describe(&Layer{ID: id}); err != nil {
		return err
	}
	return d.place(id)
}
