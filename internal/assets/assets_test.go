package assets

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

func newStore(t *testing.T) Store {
	t.Helper()
	return In(newLayers(t).AssetsDir, Image)
}

func holding(text string) func(string) (Info, error) {
	return func(dir string) (Info, error) {
		return Info{Digest: Digest(fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(text))))}, os.WriteFile(filepath.Join(dir, ConfigFile), []byte(text), 0o666)
	}
}

func add(t *testing.T, s Store, text string, names ...string) *Entry {
	t.Helper()
	e, err := s.Add("source of "+text, names, holding(text))
	if err != nil {
		t.Fatal(err)
	}
	return e
}

// content returns what a reference leads to, or the error.
func content(s Store, reference string) string {
	a, err := s.Find(reference)
	if err != nil {
		return err.Error()
	}
	text, err := os.ReadFile(filepath.Join(a.dir, ConfigFile))
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func TestNamesMoveAndDigestsStay(t *testing.T) {
	s := newStore(t)
	first := add(t, s, "one", "app", "v1")
	add(t, s, "two", "app")
	for reference, want := range map[string]string{
		"default": "one", "v1": "one", "app": "two", string(first.Digest): "one", first.Digest.Short(): "one",
		first.Digest.Short()[:11]: "there is no image", "": "there is no image", "../images": "there is no image",
	} {
		if got := content(s, reference); !strings.HasPrefix(got, want) {
			t.Errorf("%q leads to %q, not %q", reference, got, want)
		}
	}
	if again := add(t, s, "one", "more"); !again.ImportedAt.Equal(first.ImportedAt) || !slices.Equal(again.Names, []string{"default", "more", "v1"}) {
		t.Errorf("the same import again gave %+v", again)
	}
	if _, err := s.Remove("v1"); err != nil {
		t.Fatal(err)
	}
	if entries, err := s.List(); err != nil || len(entries) != 1 || !slices.Equal(entries[0].Names, []string{"app"}) {
		t.Errorf("after a removal: %+v, %v", entries, err)
	}
}

func TestAFailedOrKilledImportLeavesNothing(t *testing.T) {
	s := newStore(t)
	if err := os.MkdirAll(filepath.Join(s.dir, partialPrefix+"killed", "deep"), 0o700); err != nil {
		t.Fatal(err)
	}
	failure := errors.New("cut short")
	_, err := s.Add("", []string{"app"}, func(dir string) (Info, error) {
		info, _ := holding("half")(dir)
		return info, failure
	})
	if left, _ := filepath.Glob(s.dir + "/*"); !errors.Is(err, failure) || len(left) != 1 || content(s, "app") != `there is no image "app"` {
		t.Errorf("error %v, and left %q", err, left)
	}
}

func TestImportsSideBySideLoseNoName(t *testing.T) {
	s := newStore(t)
	var imports sync.WaitGroup
	for i := range 12 {
		imports.Go(func() {
			if _, err := s.Add("", []string{fmt.Sprint("n", i)}, holding(fmt.Sprint(i%4))); err != nil {
				t.Error(err)
			}
		})
	}
	imports.Wait()
	for i := range 12 {
		if got := content(s, fmt.Sprint("n", i)); got != fmt.Sprint(i%4) {
			t.Errorf("n%d leads to %q", i, got)
		}
	}
}

func TestADamagedAssetIsNamedHidesNoOtherAndCanBeRemoved(t *testing.T) {
	s := newStore(t)
	damaged := add(t, s, "one")
	add(t, s, "two")
	for text, want := range map[string]string{"{": "asset.json", `{"format": 3}`: "the format 3", `{"format": 2}`: "another image", `{"format": 1}`: "yet to be migrated"} {
		if err := os.WriteFile(filepath.Join(damaged.dir, infoFile), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if entries, err := s.List(); len(entries) != 1 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %s: %d entries, and %v", text, len(entries), err)
		}
	}
	if digest, err := s.Remove("default"); digest != damaged.Digest || err != nil {
		t.Errorf("removed %s: %v", digest, err)
	}
}

func TestAnotherImportAddsItsAliases(t *testing.T) {
	s := newStore(t)
	first, second := Derive("first"), Derive("second")
	for _, aliases := range [][]Digest{{first}, {second}, nil} {
		_, err := s.Add("", nil, func(dir string) (Info, error) {
			info, err := holding("one")(dir)
			info.Aliases = aliases
			return info, err
		})
		check(t, err)
	}
	if content(s, string(first)) != "one" || content(s, string(second)) != "one" {
		t.Errorf("the aliases lead to %q and %q", content(s, string(first)), content(s, string(second)))
	}
	_, err := s.Remove(string(second))
	check(t, err)
	wantFiles(t, s.dir, namesFile)
}

func TestAnotherImportMendsADamagedAsset(t *testing.T) {
	s := newStore(t)
	check(t, os.Remove(filepath.Join(add(t, s, "one", "app").dir, infoFile)))
	if _, err := s.List(); err == nil {
		t.Error("the listing has no error")
	}
	add(t, s, "one")
	if got := content(s, "app"); got != "one" {
		t.Errorf("app leads to %q", got)
	}
}

func TestARemovalIsNoErrorOfAListing(t *testing.T) {
	s := newStore(t)
	const count = 20
	for i := range count {
		add(t, s, fmt.Sprint(i), fmt.Sprint("n", i))
	}
	var removals sync.WaitGroup
	defer removals.Wait()
	for i := range count {
		removals.Go(func() {
			if _, err := s.Remove(fmt.Sprint("n", i)); err != nil {
				t.Error(err)
			}
		})
	}
	for left := count; left > 0 && !t.Failed(); {
		entries, err := s.List()
		check(t, err)
		left = len(entries)
	}
}
