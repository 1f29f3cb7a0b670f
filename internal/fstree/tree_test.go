package fstree

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// build makes files that hold their own paths. One that ends in a slash is a directory.
func build(t *testing.T, paths ...string) (string, *Root) {
	t.Helper()
	dir := t.TempDir()
	for _, path := range paths {
		check(os.MkdirAll(filepath.Dir(dir+"/"+path), 0o755))
		if !strings.HasSuffix(path, "/") {
			check(os.WriteFile(dir+"/"+path, []byte(path), 0o644))
		}
	}
	f := must(OpenRoot(dir))
	t.Cleanup(func() { f.Close() })
	return dir, f
}

func TestFilters(t *testing.T) {
	dir, f := build(t, strings.Fields(`.env .env.example .git/x .ssh/config .ssh/key a/.env.test a/b/c.go a/target/x a.go
		c/CACHEDIR.TAG empty/ runs/`+StoreMarker+` target/x`)...)
	check(unix.Mkfifo(dir+"/pipe", 0o600))
	for _, c := range []struct {
		filter          Filter
		taken, excluded string
	}{
		{Filter{}, ".env.example a a/b a/b/c.go a/target a/target/x a.go empty", ".env .git .ssh a/.env.test c runs target"},
		{Filter{Include: Globs{"*.go"}}, "a.go", ""},
		{Filter{Include: Globs{"a/**/*.go"}}, "a a/b a/b/c.go", ""},
		{Filter{Include: Globs{"a"}, Exclude: Globs{"**/b", "a/target/*"}}, "a a/target", "a/.env.test"},
		{Filter{Exclude: Globs{"a*", "e*"}, KeepDerived: true}, ".env.example .git .git/x c c/CACHEDIR.TAG target target/x", ".env .ssh runs"},
		{Filter{Include: Globs{".ssh", "a/.*"}, AllowSecrets: Globs{".ssh/config", "a/.env.test"}}, ".ssh .ssh/config a a/.env.test", ".ssh/key"},
		{Filter{Include: Globs{".env"}, Exclude: Globs{".env"}, AllowSecrets: Globs{"**"}}, "", ""},
	} {
		l := must(f.List(c.filter))
		var taken []string
		for _, e := range l.Entries {
			taken = append(taken, e.Path)
		}
		if strings.Join(taken, " ") != c.taken || strings.Join(l.Excluded, " ") != c.excluded || Check(l.Entries) != nil {
			t.Errorf("%+v took %q and excluded %q", c.filter, taken, l.Excluded)
		}
	}
	if _, store := build(t, StoreMarker); !fails(store.List(Filter{})) {
		t.Error("a store was listed")
	}
}

func fails[T any](_ T, err error) bool { return err != nil }

func TestSecretsAreKnownAtAnyDepth(t *testing.T) {
	for want, names := range map[bool]string{
		true:  ".env .env.local .env.example.bak .ssh .aws .gcp .gnupg .kube .netrc .pypirc .git-credentials id_rsa id_ed25519",
		false: ".env.example .env.prod.sample .env.template .envrc env id_rsa.pub",
	} {
		for name := range strings.FieldsSeq(names) {
			if IsSecret(name) != want || IsSecret("a/"+name+"/b") != want {
				t.Errorf("%s: want %v", name, want)
			}
		}
	}
}

func TestPruningNeverHidesAMatchAndPathsSortAsAWalk(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 0))
	draw := func(from string) []string {
		choices, parts := strings.Fields(from), make([]string, 1+r.IntN(4))
		for i := range parts {
			parts[i] = choices[r.IntN(len(choices))]
		}
		return parts
	}
	for range 20000 {
		g, a, b := Globs{strings.Join(draw("a b * ** ? a* {a,b/a} [ab] [^a]"), "/")}, draw("a b a.b"), draw("a b a.b")
		path := strings.Join(a, "/")
		for dir, _ := Split(path); dir != "" && g.Match(path); dir, _ = Split(dir) {
			if !g.MayMatchBeneath(dir) {
				t.Fatalf("%s matches %s, but %s is pruned", g, path, dir)
			}
		}
		if Compare(path, strings.Join(b, "/")) != slices.Compare(a, b) {
			t.Fatalf("%q and %q are in the wrong order", a, b)
		}
	}
}

func TestNoPathLeavesTheDirectoryOrFollowsALink(t *testing.T) {
	outer, _ := build(t, "outside", "in/d/file")
	f := must(OpenRoot(outer + "/in"))
	defer f.Close()
	check(errors.Join(os.Symlink("..", outer+"/in/up"), os.Symlink("d/file", outer+"/in/link"), unix.Mkfifo(outer+"/in/pipe", 0o600)))
	for _, path := range []string{"../outside", outer + "/outside", "up/outside", "up/new", "link", "pipe", "d"} {
		if !fails(f.Open(path)) || strings.Contains(path, "/") && (Writer{Root: f, Room: Unbounded}).Put(&Entry{Path: path, Kind: File}, strings.NewReader("x")) == nil {
			t.Errorf("%s was opened or written", path)
		}
	}
}

func TestRemoveCopesWithDepthAndModesAndFollowsNoLink(t *testing.T) {
	dir, _ := build(t, "kept/file", "job/locked/in/file")
	check(errors.Join(os.Symlink("../kept", dir+"/job/link"), os.Chmod(dir+"/job/locked/in", 0), os.Chmod(dir+"/job/locked", 0)))
	fd := must(unix.Open(dir+"/job", unix.O_PATH, 0))
	for range 300 { // to a path longer than PATH_MAX
		const name = "a-directory-with-a-long-name"
		check(unix.Mkdirat(fd, name, 0o700))
		next := must(unix.Openat(fd, name, unix.O_PATH, 0))
		check(errors.Join(unix.Fchmodat(fd, ".", 0o500, 0), unix.Close(fd)))
		fd = next
	}
	unix.Close(fd)
	check(errors.Join(Remove(dir+"/job/"), Remove(dir+"/none/none")))
	if !fails(os.Lstat(dir+"/job")) || fails(os.Lstat(dir+"/kept/file")) {
		t.Error("want job gone, and kept whole")
	}
}

func TestRemoveRefusesAPathWithoutAName(t *testing.T) {
	dir, _ := build(t, "a/b/file")
	t.Chdir(dir + "/a/b")
	for _, path := range []string{"", ".", ".."} {
		if err := Remove(path); err == nil || fails(os.Lstat(dir+"/a/b/file")) {
			t.Fatalf("Remove(%q) gave %v, or deleted the working directory's files", path, err)
		}
	}
}

func serve(t *testing.T, dir string) *Remote {
	t.Helper()
	ours, theirs, err := wire.Pair()
	check(err)
	done := make(chan error)
	go func() { done <- Serve(theirs, func() (*Root, error) { return OpenRoot(dir) }) }()
	t.Cleanup(func() {
		check(ours.Close())
		<-done
		check(theirs.Close())
	})
	return NewRemote(ours)
}

func TestARemoteGivesWhatTheDirectoryDoes(t *testing.T) {
	paths := []string{"odd\xff\n", ".env"}
	for i := range 300 { // more than one batch of entries
		paths = append(paths, fmt.Sprintf("d/%0200d", i))
	}
	dir, local := build(t, paths...)
	remote := serve(t, dir)
	if !reflect.DeepEqual(must(remote.List(Filter{})), must(local.List(Filter{}))) {
		t.Error("the listings differ")
	}
	paths = slices.Repeat(append(paths, "missing"), 5) // more than the socket holds
	read := 0
	check(remote.ReadEach(paths, func(i int, content io.Reader) error {
		got, err := io.ReadAll(content)
		read++
		if string(got) != paths[i] && (paths[i] != "missing" || !errors.Is(err, fs.ErrNotExist)) {
			t.Errorf("%q gave %q, %v", paths[i], got, err)
		}
		return nil
	}))
	if read != len(paths) {
		t.Errorf("read %d of %d files", read, len(paths))
	}
	if _, err := serve(t, dir+"/none").List(Filter{}); err == nil || !strings.Contains(err.Error(), "no such file") {
		t.Errorf("a missing directory gave %v", err)
	}
}

func TestEntriesThatFormNoTreeAreRefused(t *testing.T) {
	for _, entries := range [][]Entry{
		{{Path: "b"}, {Path: "a"}}, {{Path: "a"}, {Path: "a"}}, {{Path: "a/b"}}, {{Path: "a", Kind: Symlink}, {Path: "a/b"}},
		{{Path: "a", Kind: File, Link: "b"}, {Path: "b", Kind: File}}, {{Path: "a", Kind: Dir}, {Path: "b", Kind: File, Link: "a"}},
	} {
		if Check(entries) == nil {
			t.Errorf("%v passed", entries)
		}
	}
}

func TestAFileThatLosesItsFirstNameGoesByItsNext(t *testing.T) {
	entries := []Entry{
		{Path: "a", Kind: Dir}, {Path: "a/f", Kind: File}, {Path: "b", Kind: File, Link: "a/f"},
		{Path: "c", Kind: File, Link: "a/f"}, {Path: "d", Kind: File, Link: "a/f"},
	}
	got := Without(entries, func(e *Entry) bool { return e.Path == "a" || e.Path == "b" })
	if !slices.Equal(got, []Entry{{Path: "c", Kind: File}, {Path: "d", Kind: File, Link: "c"}}) {
		t.Errorf("got %+v", got)
	}
}

func TestAnImagesEntriesAreStoredAndComparedButNotWritten(t *testing.T) {
	owned := Entry{Path: "ping", Kind: File, Mode: 0o4755, Attributes: &Attributes{UID: 1, GID: 2, Extended: []Xattr{{"security.capability", "\x00\x01"}}}}
	entries := []Entry{owned, {Path: "removed", Kind: Whiteout}}
	decoded := must(Decode(entries[1].Append(owned.Append(nil))))
	if !reflect.DeepEqual(decoded, entries) {
		t.Errorf("got %+v", decoded)
	}
	decoded[0].Attributes.Extended[0].Value = "other"
	if plan := NewPlan(entries, decoded, SameHash); !slices.Equal(plan.Actions, []Action{SetMode, 0}) {
		t.Errorf("the actions are %v", plan.Actions)
	}
	_, root := build(t)
	for _, e := range entries {
		if err := (Writer{Root: root, Room: Unbounded}).Apply(NewPlan(nil, []Entry{e}, nil), root.Contents); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%s: %v", e.Path, err)
		}
	}
}

func TestAnEntryOfFormat1DecodesWithTheUsualMode(t *testing.T) {
	for prefix, want := range map[string]Mode{"\x01\x00": 0o755, "\x02\x00": 0o644, "\x02\x01": 0o755} {
		stored := []byte(prefix + "\x00\x01" + strings.Repeat("\x00", 2+5*8+32) + "a")
		if e := must(Decode(stored))[0]; e.Path != "a" || e.Mode != want || !bytes.Equal(e.Append(nil), stored) {
			t.Errorf("%q gave %+v", prefix, e)
		}
	}
}

func FuzzADecodedEntryIsLocalAndSurvivesEncoding(f *testing.F) {
	for _, path := range []string{"a/b", "", ".", "/a", "a/../..", "a//b", "a\x00"} {
		f.Add((&Entry{Path: path, Kind: Symlink, Target: "t", MTime: -1, Stamp: Stamp{1, 2, 3}, Hash: Hash{4}}).Append(nil))
		f.Add((&Entry{Path: "f", Kind: File, Mode: 0o600, Link: path, Attributes: &Attributes{Extended: []Xattr{{"n", "v"}}}}).Append(nil))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		entries, _ := Decode(input)
		for _, e := range entries {
			local := func(path string) bool { return filepath.IsLocal(path) && filepath.Clean("/" + path)[1:] == path }
			if !local(e.Path) || e.Link != "" && !local(e.Link) || !reflect.DeepEqual(must(Decode(e.Append(nil))), []Entry{e}) {
				t.Errorf("%q gave %+v", input, e)
			}
		}
	})
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func TestAReplicaWithMoreThanATreeHoldsReceivesNoMore(t *testing.T) {
	_, root := build(t)
	long := Entry{Kind: Symlink, Target: strings.Repeat("t", MaxShortPath)}
	made := slices.Repeat([]Entry{long}, 2*maxPathBytes/MaxShortPath)
	for i := range made {
		made[i].Path = fmt.Sprintf("%08d", i)
	}
	r := NewReplica(root)
	r.setBaseline(nil, made)
	conn := wire.NewConn(&bytes.Buffer{})
	check(conn.SendMessage(typeReport, &report{}))
	if err := r.Receive(conn, Unbounded); !errors.Is(err, ErrTooMany) {
		t.Errorf("got %v", err)
	}
}
