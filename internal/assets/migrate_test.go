package assets

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// singleFile puts an image into a store as an earlier version did, and returns its directory and its record.
func singleFile(t *testing.T, s Layers, name string, format int) (dir string, record []byte) {
	t.Helper()
	images, digest := In(s.AssetsDir, Image), Derive("image", name)
	dir = filepath.Join(images.dir, digest.hex())
	record = fmt.Appendf(nil, `{"format": %d, "digest": %q, "env": ["A=1"], "source": "old.tar", "imported_at": "2026-01-02T03:04:05.678Z", "size_bytes": 4096}`, format, digest)
	check(t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, infoFile), record, 0o600), os.WriteFile(filepath.Join(dir, rootFile), []byte(name), 0o444)))
	check(t, images.locked(func(names map[string]Digest) error {
		names[name] = digest
		return nil
	}))
	return dir, record
}

// wantMigrated returns the file system of the image that singleFile has made under the name "old".
func wantMigrated(t *testing.T, s Layers) string {
	t.Helper()
	const name = "old"
	a, err := In(s.AssetsDir, Image).Find(name)
	check(t, err)
	if a.Digest != Derive("image", name) || a.Source != "old.tar" || a.SizeBytes != 4096 || a.ImportedAt.Year() != 2026 {
		t.Errorf("got %+v", a)
	}
	wantFiles(t, a.dir, infoFile, ConfigFile)
	wantChain(t, importing(s), a.Top, name)
	f, err := a.Open(ConfigFile)
	check(t, err)
	text, err := io.ReadAll(f)
	var c struct{ Config struct{ Env []string } }
	check(t, errors.Join(err, f.Close(), json.Unmarshal(text, &c)))
	if !slices.Equal(c.Config.Env, []string{"A=1"}) {
		t.Errorf("the config is %s", text)
	}
	return filepath.Join(s.AssetsDir, layersDir, a.Top.hex(), rootFile)
}

func TestMigrateCopiesNothingAndHappensOnce(t *testing.T) {
	s := newLayers(t)
	check(t, s.Migrate())
	wantFiles(t, s.StateDir)
	dir, _ := singleFile(t, s, "old", singleFileFormat)
	before, err := os.Stat(filepath.Join(dir, rootFile))
	check(t, err)
	for range 2 {
		check(t, errors.Join(s.Migrate(), s.Collect()))
		if after, err := os.Stat(wantMigrated(t, s)); err != nil || !os.SameFile(before, after) {
			t.Errorf("the layer is another file: %v", err)
		}
	}
}

func TestMigrateGoesOnAfterACrash(t *testing.T) {
	// Each case takes back one more of the steps, from the last on.
	for undone, crash := range []string{"after the record", "after the config", "after the layer", "in the draft"} {
		t.Run(crash, func(t *testing.T) {
			s := newLayers(t)
			dir, record := singleFile(t, s, "old", singleFileFormat)
			check(t, s.Migrate())
			file := wantMigrated(t, s)
			layer := filepath.Dir(file)
			for _, undo := range []func() error{
				func() error { return os.Link(file, filepath.Join(dir, rootFile)) },
				func() error { return os.WriteFile(filepath.Join(dir, infoFile), record, 0o600) },
				func() error { return os.Remove(filepath.Join(dir, ConfigFile)) },
				func() error { return os.Rename(layer, filepath.Join(filepath.Dir(layer), partialPrefix+"killed")) },
			}[:undone+1] {
				check(t, undo())
			}
			err := s.Collect()
			if undone > 0 {
				wantError(t, err, "has yet to be migrated")
			}
			check(t, errors.Join(s.Migrate(), s.Collect()))
			wantMigrated(t, s)
			wantFiles(t, filepath.Dir(layer), filepath.Base(layer))
		})
	}
}

func TestMigrateLeavesWhatItCannotRead(t *testing.T) {
	s := newLayers(t)
	damaged, _ := singleFile(t, s, "damaged", singleFileFormat)
	check(t, os.WriteFile(filepath.Join(damaged, infoFile), []byte("{"), 0o600))
	newer, _ := singleFile(t, s, "newer", formats[Image]+1)
	singleFile(t, s, "old", singleFileFormat)
	wantError(t, s.Migrate(), "migrate the image "+Derive("image", "damaged").Short())
	wantMigrated(t, s)
	wantFiles(t, damaged, infoFile, rootFile)
	wantFiles(t, newer, infoFile, rootFile)
}

func TestAnotherImportReplacesAMigratedImage(t *testing.T) {
	s := newLayers(t)
	singleFile(t, s, string(idOf("app")), singleFileFormat) // That gives it the digest of the import.
	check(t, s.Migrate())
	e := importImage(t, s, "base", "app")
	check(t, s.Collect())
	wantChain(t, s, e.Top, "app", "base")
	wantLayers(t, s.AssetsDir, "base", "app")
	wantFiles(t, filepath.Dir(e.dir), e.Digest.hex(), namesFile)
}
