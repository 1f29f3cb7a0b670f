package files

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A fixture is a workspace, with a directory "outside" beside it.
type fixture struct {
	*testing.T
	dir, outside string
	root, all    *fstree.Root
}

// newFixture makes files from pairs of path and content. Content that starts with "->" makes a symlink.
func newFixture(t *testing.T, pairs ...string) *fixture {
	t.Helper()
	return newFixtureIn(t, t.TempDir(), pairs...)
}

func newFixtureIn(t *testing.T, base string, pairs ...string) *fixture {
	t.Helper()
	f := &fixture{T: t, dir: filepath.Join(base, "top"), outside: filepath.Join(base, "outside")}
	f.must(os.Mkdir(f.dir, 0o755))
	f.put(pairs...)
	var err error
	f.root, err = fstree.OpenRoot(f.dir)
	f.must(err)
	f.all, err = fstree.OpenRoot(base)
	f.must(err)
	t.Cleanup(func() { f.root.Close(); f.all.Close(); f.must(fstree.Remove(f.dir)) })
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) path(name string) string { return filepath.Join(f.dir, name) }

func (f *fixture) put(pairs ...string) {
	f.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		path := f.path(pair[0])
		f.must(os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(pair[1], "->"); isLink {
			f.must(os.Symlink(target, path))
		} else {
			f.must(os.WriteFile(path, []byte(pair[1]), 0o644))
		}
	}
}

// asOwner takes root's way past permissions from the test's thread, which ends with the test.
func (f *fixture) asOwner() {
	runtime.LockOSThread()
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	f.must(unix.Capget(&header, &sets[0]))
	before := sets
	sets[0].Effective, sets[1].Effective = 0, 0
	f.must(unix.Capset(&header, &sets[0]))
	f.Cleanup(func() { f.must(unix.Capset(&header, &before[0])) })
}

func (f *fixture) write(path, content string) error {
	_, err := Write(f.root, f.all, rpc.WriteParams{Path: path, Content: &content}, func(int64) error { return nil })
	return err
}

func (f *fixture) remove(path string, recursive bool) error {
	return Remove(f.root, rpc.RemoveParams{Path: path, Recursive: recursive}, func() error { return nil })
}

func (f *fixture) list(p rpc.FilesParams) (paths []string) {
	f.Helper()
	for {
		page, err := List(f.Context(), f.root, p)
		f.must(err)
		for _, e := range page.Entries {
			paths = append(paths, e.Path)
		}
		if p.Cursor = page.NextCursor; p.Cursor == "" {
			return paths
		}
	}
}

func (f *fixture) grep(p rpc.GrepParams) (places []string) {
	f.Helper()
	result, err := Grep(f.Context(), f.root, p)
	f.must(err)
	for _, m := range result.Matches {
		places = append(places, fmt.Sprintf("%s:%d", m.Path, m.Line))
	}
	return places
}

func (f *fixture) same(got []string, want string) {
	f.Helper()
	if strings.Join(got, " ") != want {
		f.Errorf("got %q, want %q", got, want)
	}
}

func (f *fixture) fails(err error, code rpc.Code) {
	f.Helper()
	if e, ok := errors.AsType[*rpc.Error](err); !ok || e.Code != code || e.Hint == "" {
		f.Errorf("got %#v, want %s with a hint", err, code)
	}
}

func (f *fixture) hasMode(name string, want fs.FileMode) {
	f.Helper()
	info, err := os.Stat(f.path(name))
	f.must(err)
	if info.Mode().Perm() != want {
		f.Errorf("%s has mode %v, want %v", name, info.Mode(), want)
	}
}

func TestListPages(t *testing.T) {
	f := newFixture(t, "a/b/c", "", "a/\xfe", "", "a/\xff/d", "", "a.txt", "", "a/.env", "", "a/.ssh/key", "", ".env.example", "", "l", "->a/b")
	for limit := range 11 {
		f.same(f.list(rpc.FilesParams{Recursive: true, Limit: limit}), ".env.example a a/b a/b/c a/\uFFFDFE a/\uFFFDFF a/\uFFFDFF/d a.txt l")
		f.same(f.list(rpc.FilesParams{Limit: limit}), ".env.example a a.txt l")
	}
	f.same(f.list(rpc.FilesParams{Path: "./l/"}), "l/c")
	f.same(f.list(rpc.FilesParams{Path: "a.txt"}), "a.txt")

	page, err := List(t.Context(), f.root, rpc.FilesParams{Recursive: true, Limit: 4})
	f.must(err)
	f.must(os.RemoveAll(f.path("a")))
	f.put("0", "", "z", "")
	f.same(f.list(rpc.FilesParams{Recursive: true, Cursor: page.NextCursor}), "a.txt l z")

	for _, p := range []rpc.FilesParams{{Cursor: "?"}, {Cursor: "Li4"}, {Limit: -1}, {Limit: browse.MaxPage + 1}} {
		_, err := List(t.Context(), f.root, p)
		f.fails(err, rpc.CodeInvalid)
	}
	_, err = List(t.Context(), f.root, rpc.FilesParams{Path: "a"})
	f.fails(err, rpc.CodeNotFound)
}

func TestReadInParts(t *testing.T) {
	const text = "aé€😀z"
	contents := map[string]string{"text": text, "empty": "", "binary": "\x00\xff" + text + "\x80ab", "late": strings.Repeat("a", 8<<10) + "\x80" + text}
	f := newFixture(t)
	for name, want := range contents {
		f.put(name, want)
		for length := range int64(6) {
			start := int64(max(len(want)-20, 0))
			var got []byte
			for p, eof := (rpc.ReadParams{Path: name, Offset: start, Length: length}), false; !eof; {
				part, err := Read(f.root, p)
				f.must(err)
				got = append(got, part.Data...)
				if part.Content != nil {
					got = append(got, *part.Content...)
				} else if name == "text" || name == "empty" {
					t.Errorf("%+v is not text", p)
				}
				p.Offset, eof = part.NextOffset, part.EOF
			}
			if string(got) != want[start:] {
				t.Errorf("%s by %d: %q", name, length, got)
			}
		}
	}
	for offset, want := range map[int64]string{2: "é", 5: "€", 1 << 62: ""} {
		if part, err := Read(f.root, rpc.ReadParams{Path: "text", Offset: offset, Length: 4}); err != nil || *part.Content != want {
			t.Errorf("at %d: %+v, %v", offset, part, err)
		}
	}
	if part, err := Read(f.root, rpc.ReadParams{Path: "binary", Offset: 4, Length: 2}); err != nil || string(part.Data) != "\xa9\xe2" {
		t.Errorf("a binary range: %+v, %v", part, err)
	}
	for _, p := range []rpc.ReadParams{{}, {Path: "text/x"}, {Path: "text", Offset: -1}, {Path: "text", Length: browse.MaxRead + 1}} {
		_, err := Read(f.root, p)
		f.fails(err, rpc.CodeInvalid)
	}
}

func TestWrite(t *testing.T) {
	f := newFixture(t, "run", "12345", "link", "->/workspace/run", "dangling", "->made/by/link")
	defer unix.Umask(unix.Umask(0o077))
	f.must(os.Chmod(f.path("run"), 0o750))
	f.asOwner()
	old, err := os.Open(f.path("run"))
	f.must(err)
	defer old.Close()

	var growths []int64
	admit := func(growth int64) error { growths = append(growths, growth); return nil }
	info, err := Write(f.root, f.all, rpc.WriteParams{Path: "link", Data: []byte{0, 1}}, admit)
	f.must(err)
	if info.Path != "link" || info.Kind != rpc.KindExecutable || info.SizeBytes != 2 || !slices.Equal(growths, []int64{-3}) {
		t.Errorf("%+v, after growths of %v", info, growths)
	}
	f.hasMode("run", 0o750)
	if n, _ := old.Read(make([]byte, 9)); n != 5 {
		t.Errorf("a reader of the old file got %d bytes", n)
	}
	f.must(f.write("dangling", ""))
	f.hasMode("made", 0o755)
	f.hasMode("made/by/link", 0o644)
	for executable, mode := range map[bool]fs.FileMode{true: 0o755, false: 0o644} {
		_, err := Write(f.root, f.all, rpc.WriteParams{Path: "dangling", Data: []byte{}, Executable: &executable}, admit)
		f.must(err)
		f.hasMode("made/by/link", mode)
	}

	refusal := errors.New("over the quota")
	if _, err := Write(f.root, f.all, rpc.WriteParams{Path: "new/file", Data: []byte{}}, func(int64) error { return refusal }); !errors.Is(err, refusal) {
		t.Errorf("admit's error became %v", err)
	}
	for _, p := range []rpc.WriteParams{
		{Path: "x"}, {Path: "x", Content: new(""), Data: []byte{}}, {Data: []byte{}}, {Path: "made", Data: []byte{}},
		{Path: "x/", Data: []byte{}}, {Path: "run/x", Data: []byte{}}, {Path: "x/" + strings.Repeat("n", 256), Data: []byte{}},
	} {
		_, err := Write(f.root, f.all, p, func(int64) error { return refusal })
		f.fails(err, rpc.CodeInvalid)
	}
	left, err := filepath.Glob(f.path("*"))
	if err != nil || len(left) != 4 {
		t.Errorf("the directory holds %q, %v", left, err)
	}
}

func TestRemove(t *testing.T) {
	f := newFixture(t, "cache/mod/a", "", "cache/mod/b", "", "cache/shut/c", "", "cache/"+strings.Repeat("d/", 300)+"e", "",
		"keep/x", "", "link", "->keep", "cache/link", "->../keep", "app/sub/.env", "", "app/main", "")
	f.must(errors.Join(os.Chmod(f.path("cache/mod"), 0o555), os.Chmod(f.path("cache/shut"), 0)))
	f.asOwner()
	refusal := errors.New("over the budget")
	refuse := func() error { return refusal }
	if err := Remove(f.root, rpc.RemoveParams{Path: "keep/x"}, refuse); !errors.Is(err, refusal) {
		t.Errorf("admit's error became %v", err)
	}
	for path, code := range map[string]rpc.Code{"cache": rpc.CodeInvalid, ".": rpc.CodeInvalid, "none": rpc.CodeNotFound} {
		f.fails(Remove(f.root, rpc.RemoveParams{Path: path}, refuse), code)
	}
	f.same(f.list(rpc.FilesParams{Path: "cache/mod"}), "cache/mod/a cache/mod/b")
	f.must(f.remove("cache/mod/a", false))
	f.hasMode("cache/mod", 0o555)
	f.must(f.remove("cache", true))
	f.must(f.remove("link/", true))
	f.fails(f.remove("app", true), rpc.CodePathDenied)
	f.hasMode("app/sub/.env", 0o644)
	f.same(f.list(rpc.FilesParams{Recursive: true}), "app app/sub keep keep/x")
}

func TestGrepChoosesFiles(t *testing.T) {
	f := newFixture(t, "a.go", "x\r\nHit(\r\nhit", "src/b.py", "hit", "src/c.go", "hit", "bin", "\x00hit", "src/.env", "hit", "link", "->src",
		".git/config", "hit", "node_modules/p/node_modules/q", "hit", "build/CACHEDIR.TAG", "", "build/out", "hit", "shut", "hit")
	f.must(os.Chmod(f.path("shut"), 0))
	f.asOwner()
	f.same(f.grep(rpc.GrepParams{Pattern: "^hit$"}), "a.go:3 src/b.py:1 src/c.go:1")
	f.same(f.grep(rpc.GrepParams{Pattern: "hit(", Fixed: true, IgnoreCase: true}), "a.go:2")
	f.same(f.grep(rpc.GrepParams{Pattern: "hit", Include: []string{"*.go"}}), "a.go:3 src/c.go:1")
	f.same(f.grep(rpc.GrepParams{Pattern: "hit", Include: []string{"src/*.{py,rb}"}}), "src/b.py:1")
	for path, want := range map[string]string{
		"link": "link/b.py:1 link/c.go:1", "a.go": "a.go:3", ".git": ".git/config:1", "build": "build/out:1", "node_modules/p": "node_modules/p/node_modules/q:1",
	} {
		f.same(f.grep(rpc.GrepParams{Pattern: "hit", Path: path}), want)
	}
	for code, all := range map[rpc.Code][]rpc.GrepParams{
		rpc.CodeInvalid:    {{}, {Pattern: "("}, {Pattern: "x", Include: []string{"["}}, {Pattern: "x", Include: []string{"{a}{b}{c}"}}},
		rpc.CodeNotFound:   {{Pattern: "x", Path: "none"}},
		rpc.CodePathDenied: {{Pattern: "x", Path: "shut"}},
	} {
		for _, p := range all {
			_, err := Grep(t.Context(), f.root, p)
			f.fails(err, code)
		}
	}
}

func TestGrepIsCancelled(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := Grep(ctx, f.root, rpc.GrepParams{Pattern: "x"})
	f.fails(err, rpc.CodeCancelled)
}

func TestNothingWaitsForAPipe(t *testing.T) {
	f := newFixture(t)
	f.must(unix.Mkfifo(f.path("pipe"), 0o644))
	_, err := Read(f.root, rpc.ReadParams{Path: "pipe"})
	f.fails(err, rpc.CodeInvalid)
	f.fails(f.write("pipe", ""), rpc.CodeInvalid)
	f.same(f.grep(rpc.GrepParams{Pattern: "x", Path: "pipe"}), "")
	if page, err := List(t.Context(), f.root, rpc.FilesParams{Path: "pipe"}); err != nil || page.Entries[0].Kind != rpc.KindSpecial {
		t.Errorf("%+v, %v", page, err)
	}
	f.must(f.remove("pipe", false))
}
