package assets

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

const someHold, otherHold HoldID = "somehold", "otherhold"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, _ := os.ReadDir(dir) // A missing directory has none.
	var got []string
	for _, e := range entries {
		got = append(got, e.Name())
	}
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func newLayers(t *testing.T) Layers {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("needs root, whose alone a store is")
	}
	return Layers{AssetsDir: t.TempDir(), StateDir: t.TempDir()}
}

func importing(s Layers) Layers {
	s.Importing = true
	return s
}

// idOf returns the id of the layer with a name, or none for "".
func idOf(name string) Digest {
	if name == "" {
		return ""
	}
	return Derive(name)
}

func commit(s Layers, hold HoldID, l Layer, content string) error {
	d, err := s.NewDraft()
	if err != nil {
		return err
	}
	defer d.Close()
	if _, err := d.File.WriteString(content); err != nil {
		return err
	}
	_, err = d.Commit(l, hold)
	return err
}

// stack commits layers, each on the one before. A layer's content is its name.
func stack(t *testing.T, s Layers, hold HoldID, parent string, names ...string) {
	t.Helper()
	for _, name := range names {
		check(t, commit(s, hold, Layer{ID: idOf(name), Parent: idOf(parent)}, name))
		parent = name
	}
}

func wantChain(t *testing.T, s Layers, top Digest, want ...string) {
	t.Helper()
	chain, err := s.Chain(top)
	check(t, err)
	var got []string
	for _, l := range chain {
		f, err := l.Open()
		check(t, err)
		content, err := io.ReadAll(f)
		check(t, errors.Join(err, f.Close()))
		got = append(got, string(content))
	}
	if !slices.Equal(got, want) {
		t.Errorf("the layers have %q, want %q", got, want)
	}
}

// wantLayers fails unless the layers' directory beneath dir has just those.
func wantLayers(t *testing.T, dir string, names ...string) {
	t.Helper()
	var want []string
	for _, name := range names {
		want = append(want, idOf(name).hex())
	}
	wantFiles(t, filepath.Join(dir, layersDir), want...)
}

func imageOn(top Digest) func(string) (Info, error) {
	return func(string) (Info, error) { return Info{Digest: Derive("image", string(top)), Top: top}, nil }
}

// importImage adds an image of the operator's, which has the name of its topmost layer.
func importImage(t *testing.T, s Layers, names ...string) *Entry {
	t.Helper()
	hold, end, err := s.NewImportHold()
	check(t, err)
	defer end()
	stack(t, importing(s), hold, "", names...)
	top := names[len(names)-1]
	e, err := In(s.AssetsDir, Image).Add("", []string{top}, imageOn(idOf(top)))
	check(t, err)
	return e
}

func TestALayerIsMadeOnce(t *testing.T) {
	s := newLayers(t)
	stack(t, s, someHold, "", "base", "app")
	check(t, commit(s, otherHold, Layer{ID: idOf("app"), Parent: idOf("base")}, "again"))
	check(t, s.Release(someHold))
	wantChain(t, s, idOf("app"), "app", "base")
	wantChain(t, s, "")
	wantLayers(t, s.StateDir, "base", "app")
}

func TestARefusedCommitLeavesNothing(t *testing.T) {
	s := newLayers(t)
	if err := commit(s, someHold, Layer{ID: idOf("app"), Parent: idOf("gone")}, ""); !errors.Is(err, ErrNoLayer) {
		t.Errorf("on a missing layer: %v", err)
	}
	wantError(t, commit(s, someHold, Layer{ID: "sha256:../x"}, ""), "is no layer's id")
	wantFiles(t, s.StateDir, "holds", layersDir)
	wantFiles(t, s.holdsDir())
	wantLayers(t, s.StateDir)
}

func TestChainsAreBounded(t *testing.T) {
	s := newLayers(t)
	var top Digest
	for i := range MaxLayers { // A commit of each would wait for the disk.
		l := Layer{ID: idOf(fmt.Sprint(i)), Parent: top}
		dir := filepath.Join(s.StateDir, layersDir, l.ID.hex())
		check(t, os.MkdirAll(dir, 0o700))
		check(t, os.WriteFile(filepath.Join(dir, layerFile), fmt.Appendf(nil, `{"id":%q,"parent":%q}`, l.ID, l.Parent), 0o600))
		top = l.ID
	}
	_, err := s.Hold(someHold, top)
	check(t, err)
	wantError(t, commit(s, someHold, Layer{ID: idOf("more"), Parent: top}, ""), "an image may have 250 layers")
}

func TestTheDaemonCannotChangeAnImageOfTheOperators(t *testing.T) {
	s := newLayers(t)
	check(t, commit(s, someHold, Layer{ID: idOf("base")}, "before the import"))
	if _, err := In(s.AssetsDir, Image).Add("", nil, imageOn(idOf("base"))); !errors.Is(err, ErrNoLayer) {
		t.Errorf("an image on a layer of the daemon's: %v", err)
	}
	image := importImage(t, s, "base", "app")
	check(t, commit(s, someHold, Layer{ID: idOf("app"), Parent: idOf("base")}, "after the import"))
	wantChain(t, s, image.Top, "app", "base")
	if chain, _ := s.Chain(image.Top); chain.Bytes() == 0 || image.SizeBytes < chain.Bytes() {
		t.Errorf("the image has %d bytes, and its layers %d", image.SizeBytes, chain.Bytes())
	}
}

func TestALayerThatOthersCouldWriteIsRefused(t *testing.T) {
	s := newLayers(t)
	stack(t, s, someHold, "", "base")
	chain, err := s.Chain(idOf("base"))
	check(t, errors.Join(err, os.Chown(s.StateDir, 1, 1)))
	_, err = chain[0].Open()
	wantError(t, err, "must belong to root")
	_, err = s.Chain(idOf("base"))
	wantError(t, err, "must belong to root")
}

func TestALayerStaysWhileAnythingNeedsIt(t *testing.T) {
	s := newLayers(t)
	importImage(t, s, "base", "imported")
	stack(t, s, someHold, "base", "shared", "own")
	_, err := s.Hold(otherHold, idOf("shared"))
	check(t, err)
	check(t, s.Release(someHold))
	wantLayers(t, s.AssetsDir, "base", "imported")
	wantLayers(t, s.StateDir, "shared")

	_, err = In(s.AssetsDir, Image).Remove("imported")
	check(t, errors.Join(err, importing(s).Collect()))
	wantLayers(t, s.AssetsDir, "base")
	wantChain(t, s, idOf("shared"), "shared", "base")

	for range 2 {
		check(t, s.Release(otherHold))
	}
	if _, err := s.Hold(someHold, idOf("shared")); !errors.Is(err, ErrNoLayer) {
		t.Errorf("a hold on a collected layer: %v", err)
	}
	wantLayers(t, s.AssetsDir)
	wantLayers(t, s.StateDir)
	wantFiles(t, s.holdsDir())
}

func TestCollectTakesOnlyWhatHasBeenAbandoned(t *testing.T) {
	s := newLayers(t)
	hold, end, err := s.NewImportHold()
	check(t, err)
	stack(t, importing(s), hold, "", "base")
	draft, err := s.NewDraft()
	check(t, err)
	check(t, os.MkdirAll(filepath.Join(s.StateDir, layersDir, partialPrefix+"killed", "deep"), 0o700))
	check(t, s.Collect())
	_, err = draft.Commit(Layer{ID: idOf("app"), Parent: idOf("base")}, someHold)
	draft.Close()
	check(t, err)
	wantLayers(t, s.StateDir, "app")

	end()
	check(t, s.Release(someHold))
	wantLayers(t, s.AssetsDir)
	wantFiles(t, s.holdsDir())
}

func TestCollectTakesNothingBesideADamagedRecord(t *testing.T) {
	for _, record := range []string{"images/*/" + infoFile, "layers/" + idOf("app").hex() + "/" + layerFile} {
		s := newLayers(t)
		importImage(t, s, "base", "app")
		paths, err := filepath.Glob(filepath.Join(s.AssetsDir, record))
		check(t, errors.Join(err, os.WriteFile(paths[0], []byte("{"), 0o600)))
		wantError(t, s.Collect(), "no layer has been collected: "+paths[0])
		wantLayers(t, s.AssetsDir, "base", "app")
	}
}

func TestHoldIDs(t *testing.T) {
	s := newLayers(t)
	imports, end, err := s.NewImportHold()
	check(t, err)
	defer end()
	stack(t, importing(s), imports, "", "base")
	for _, id := range []HoldID{"", "short", "../layers", "some/hold", "SOMEHOLD", HoldID(strings.Repeat("a", 65)), imports} {
		_, err := s.Hold(id, idOf("base"))
		wantError(t, err, "is no hold's id")
		wantError(t, s.Release(id), "is no hold's id")
	}
}

func TestCollectionsSideBySideTakeNoHeldLayer(t *testing.T) {
	s := newLayers(t)
	use := func(hold HoldID) error {
		if err := commit(s, hold, Layer{ID: idOf("base")}, ""); err != nil {
			return err
		}
		return errors.Join(commit(s, hold, Layer{ID: idOf(string(hold)), Parent: idOf("base")}, ""), s.Release(hold))
	}
	var users sync.WaitGroup
	for user := range 4 {
		users.Go(func() {
			for round := range 5 {
				if err := use(HoldID(fmt.Sprint("user", user, "round", round))); err != nil {
					t.Error(err)
				}
			}
		})
	}
	users.Wait()
	check(t, s.Collect())
	wantLayers(t, s.StateDir)
}
