package fstree

import (
	"errors"
	gobuild "go/build"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/wire"
)

// withThreads gives a survey all its workers, however few cores there are.
func withThreads(t *testing.T) {
	t.Helper()
	before := runtime.GOMAXPROCS(maxSurveyors)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func growTree(r *rand.Rand, dir string, depth int) {
	for name := range strings.FieldsSeq("a a.go a-b b .ssh .env .git target") {
		switch path := dir + "/" + name; r.IntN(6) {
		case 0, 1, 2:
			if check(os.Mkdir(path, 0o755)); depth > 0 {
				growTree(r, path, depth-1)
			}
		case 3:
			check(os.WriteFile(path, []byte(path), 0o644))
		case 4:
			check(os.Symlink("..", path))
		}
	}
	if marker := r.IntN(12); marker < 2 && depth < 2 {
		check(os.WriteFile(dir+"/"+[]string{StoreMarker, "CACHEDIR.TAG"}[marker], nil, 0o644))
	}
}

// listSerially is List by way of Walk.
func listSerially(f *Root, filter Filter) (l Listing) {
	var passing []Entry
	check(f.Walk(Visitor{Unreadable: func(_ string, cause error) error { return cause }, Visit: func(n *Node) (bool, error) {
		passing = slices.DeleteFunc(passing, func(dir Entry) bool { return !Beneath(n.Path, dir.Path) })
		verdict := filter.judge(n)
		switch verdict {
		case skip:
		case excludeByDefault:
			l.Excluded = append(l.Excluded, n.Path)
		case passThrough:
			passing = append(passing, n.Entry)
		case take:
			l.Entries, passing = append(append(l.Entries, passing...), n.Entry), nil
		}
		return verdict == take || verdict == passThrough, nil
	}}))
	l.Excluded = l.Excluded[:min(len(l.Excluded), MaxExcluded)]
	return l
}

func TestAParallelListingEqualsTheSerialWalk(t *testing.T) {
	withThreads(t)
	for seed := range uint64(4) {
		dir := t.TempDir()
		growTree(rand.New(rand.NewPCG(seed, 0)), dir, 2)
		f := must(OpenRoot(dir))
		defer f.Close()
		var all []string
		check(filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			all = append(all, strings.TrimPrefix(path, dir+"/"))
			return err
		}))
		if !slices.EqualFunc(must(f.List(Filter{Verbatim: true})).Entries, all[1:], func(e Entry, path string) bool { return e == must(f.Stat(path)) }) {
			t.Errorf("seed %d: the listing differs from the standard library's", seed)
		}
		for _, filter := range []Filter{
			{}, {Verbatim: true}, {KeepDerived: true}, {Include: Globs{"**/a.go"}}, {Exclude: Globs{"*/a"}, AllowSecrets: Globs{"**/.ssh/b"}},
		} {
			want := listSerially(f, filter)
			for _, got := range []Listing{must(f.List(filter)), must(serve(t, dir).List(filter))} {
				if !slices.Equal(got.Entries, want.Entries) || !slices.Equal(got.Excluded, want.Excluded) {
					t.Errorf("seed %d, %+v: got %v, want %v", seed, filter, got, want)
				}
			}
		}
	}
}

func TestAFailingWorkerEndsTheListingAndLeavesNothingOpen(t *testing.T) {
	withThreads(t)
	dir := t.TempDir()
	growTree(rand.New(rand.NewPCG(1, 0)), dir, 2)
	check(os.MkdirAll(dir+strings.Repeat("/d", MaxDepth+1), 0o755))
	f := must(OpenRoot(dir))
	defer f.Close()
	open := len(must(os.ReadDir("/proc/self/fd")))
	if _, err := f.List(Filter{}); !errors.Is(err, unix.ENAMETOOLONG) {
		t.Errorf("got %v", err)
	}
	if now := len(must(os.ReadDir("/proc/self/fd"))); now > open {
		t.Errorf("%d descriptors are open, and %d were", now, open)
	}
}

func TestAFolderThatBecomesALinkIsNotEntered(t *testing.T) {
	dir := t.TempDir()
	check(errors.Join(os.MkdirAll(dir+"/real/in/deep", 0o755), os.Symlink("real", dir+"/link")))
	s := survey{root: must(OpenRoot(dir))}
	defer s.root.Close()
	for _, path := range []string{"link", "link/in"} {
		waiting := finding{Entry: Entry{Path: path, Kind: Dir}}
		if err := s.explore(&waiting, &nameReader{}); err == nil || len(waiting.inside) > 0 {
			t.Errorf("%s gave %v, %v", path, waiting.inside, err)
		}
	}
}

func TestARemoteRefusesABadListing(t *testing.T) {
	file := func(path string) []byte { return (&Entry{Path: path, Kind: File}).Append(nil) }
	for name, frames := range map[string][][]byte{
		"cut short": {file("a")[:fixedSize]}, "outside": {file("a"), file("b/../..")}, "out of order": {file("b"), nil, file("a")},
		"long": {file(strings.Repeat("a", MaxPath+1))}, "no kind": {(&Entry{Path: "a"}).Append(nil)},
	} {
		ours, theirs, err := wire.Pair()
		check(err)
		peer := wire.NewConn(theirs)
		for _, frame := range frames {
			check(peer.Queue(typeEntries, frame))
		}
		check(wire.SendJSON(peer, typeListed, []string{}))
		if l, err := NewRemote(ours).List(Filter{}); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("%s: got %v, %v", name, l, err)
		}
		check(errors.Join(ours.Close(), theirs.Close()))
	}
}

func BenchmarkListGoSource(b *testing.B) {
	f := must(OpenRoot(gobuild.Default.GOROOT + "/src"))
	defer f.Close()
	b.ReportAllocs()
	for b.Loop() {
		must(f.List(Filter{}))
	}
}
