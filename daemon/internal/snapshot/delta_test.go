package snapshot

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// smallTree draws from so few names and values that two trees share much.
func smallTree(random *rand.Rand, entries []fstree.Entry, dir string, depth int) []fstree.Entry {
	for _, name := range []string{"a", "a.b", "b"} {
		e := fstree.Entry{Path: fstree.Join(dir, name), MTime: int64(random.IntN(8) / 7)}
		switch pick := random.IntN(8); {
		case pick == 0:
		case pick == 1:
			e.Kind, e.Target = fstree.Symlink, []string{"x", "y"}[random.IntN(2)]
			entries = append(entries, e)
		case pick < 4 || depth == 0:
			e.Kind, e.Exec, e.Hash = fstree.File, random.IntN(8) == 0, fstree.Hash{byte(random.IntN(8) / 7)}
			entries = append(entries, e)
		default:
			e.Kind = fstree.Dir
			entries = smallTree(random, append(entries, e), e.Path, depth-1)
		}
	}
	return entries
}

// applyDelta does to a model of a file system what the guest agent does to a real one.
func applyDelta(t *testing.T, old []fstree.Entry, s *Snapshot, d *Delta) []fstree.Entry {
	t.Helper()
	files := map[string]fstree.Entry{}
	for _, e := range old {
		files[e.Path] = e
	}
	touch := func(path string) {
		if dir, _ := fstree.Split(path); dir != "" {
			files[dir] = fstree.Entry{Path: dir, Kind: files[dir].Kind, MTime: 99}
		}
	}
	for _, path := range d.Remove {
		if files[path].Kind == 0 {
			t.Fatalf("%s is removed, and is not there", path)
		}
		maps.DeleteFunc(files, func(p string, _ fstree.Entry) bool { return p == path || fstree.Beneath(p, path) })
		touch(path)
	}
	for i, e := range s.Entries {
		switch there := files[e.Path].Kind; {
		case d.Keeps(i), there == fstree.Dir && e.Kind == fstree.Dir:
		case there != 0:
			t.Fatalf("%s is written, and is there", e.Path)
		default:
			files[e.Path] = e
			touch(e.Path)
		}
	}
	for i, e := range s.Entries {
		if e.Kind == fstree.Dir && !d.Keeps(i) {
			files[e.Path] = e
		}
	}
	return slices.SortedFunc(maps.Values(files), func(a, b fstree.Entry) int { return fstree.Compare(a.Path, b.Path) })
}

func TestADeltaTurnsAnyTreeIntoAnyOther(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 1))
	for range 3000 {
		old, s := smallTree(random, nil, "", 2), &Snapshot{Entries: smallTree(random, nil, "", 2)}
		d := s.Since(old, math.MaxInt64)
		if got := applyDelta(t, old, s, d); !slices.Equal(got, s.Entries) {
			t.Fatalf("from %v\nto %v\ngives %v", old, s.Entries, got)
		}
		if d.Cost > 0 && s.Since(old, d.Cost-1) != nil || s.Since(old, d.Cost) == nil {
			t.Fatalf("the limit is not the cost of %d", d.Cost)
		}
		if same := s.Since(s.Entries, 0); same == nil || len(same.Remove) > 0 || slices.Contains(same.kept, false) {
			t.Fatalf("from a tree to itself: %+v", same)
		}
	}
}
