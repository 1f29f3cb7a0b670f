package apply

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// files maps paths to contents. One that starts with @ is a symlink, and with ! an executable.
type files map[string]string

func build(t *testing.T, f files) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range f {
		path, mode := filepath.Join(dir, name), fs.FileMode(0o644)
		ok(os.MkdirAll(filepath.Dir(path), 0o755))
		if content[0] == '!' {
			mode = 0o755
		}
		if content[0] == '@' {
			ok(os.Symlink(content[1:], path))
		} else {
			ok(os.WriteFile(path, []byte(strings.TrimPrefix(content, "!")), mode))
		}
	}
	return dir
}

// read also reports folders, so that none is left over unnoticed.
func read(dir string) files {
	f := files{}
	ok(filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		switch name := path[len(dir):]; {
		case err != nil:
		case info.IsDir():
			f[name] = "/"
		case info.Mode()&fs.ModeSymlink != 0:
			f[name] = "@" + must(os.Readlink(path))
		default:
			f[name] = fmt.Sprint(info.Mode()&0o100 != 0, string(must(fs.ReadFile(os.DirFS(dir), name[1:]))))
		}
		return err
	}))
	return f
}

func between(before, after files) (changes []rpc.FileChange, fetch Fetch) {
	contents := map[string]string{}
	state := func(content string) *rpc.FileState {
		if content == "" {
			return nil
		}
		kind := rpc.KindFile
		if special, found := map[byte]rpc.FileKind{'@': rpc.KindSymlink, '!': rpc.KindExecutable}[content[0]]; found {
			kind, content = special, content[1:]
		}
		hash := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
		contents[hash] = content
		return &rpc.FileState{Kind: kind, SizeBytes: int64(len(content)), SHA256: hash}
	}
	all := files{}
	maps.Copy(all, before)
	maps.Copy(all, after)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		if before[path] != after[path] {
			changes = append(changes, rpc.FileChange{Path: path, Before: state(before[path]), After: state(after[path])})
		}
	}
	return changes, func(w io.Writer, hash string) error {
		_, err := io.WriteString(w, contents[hash])
		return err
	}
}

func TestAnyTreeBecomesAnyOtherAndASecondTimeChangesNothing(t *testing.T) {
	trees := []files{
		{}, {"a": "1"}, {"a": "!1"}, {"a": "2", "b": "1"}, {"a": "@b", "b/c": "1"}, {"a/b": "1"}, {"a/b/c": "1", "a/d": "@.."}, {"a/b/c": "2", "a/b/e": "!3"},
	}
	for _, before := range trees {
		for _, after := range trees {
			dir, want := build(t, before), read(build(t, after))
			changes, fetch := between(before, after)
			for _, due := range []int{len(changes), 0} {
				if applied, err := Changes(dir, changes, fetch); err != nil || len(applied) != due || !maps.Equal(read(dir), want) {
					t.Errorf("%v to %v: applied %v, %v; got %v", before, after, applied, err, read(dir))
				}
			}
		}
	}
}

func TestARefusalLeavesTheFolderAsItWas(t *testing.T) {
	for _, c := range []struct {
		before, here, after files
		want                string
	}{
		{files{"z": "1"}, files{"z": "mine"}, files{"z": "2"}, "changed here"},
		{files{"z": "1"}, files{"z": "!1"}, files{}, "changed here"},
		{files{"z": "1"}, files{}, files{"z": "2"}, "changed here"},
		{files{}, files{"z": "mine"}, files{"z": "2"}, "changed here"},
		{files{}, files{"z/mine": "1"}, files{"z": "2"}, "changed here"},
		{files{}, files{"z": "mine"}, files{"z/y": "2"}, "changed here"},
		{files{}, files{"z": "@y", "y/x": "1"}, files{"z/new": "2"}, "behind a symlink"},
		{files{}, files{}, files{"z": "@new", "z/y": "2"}, "behind a symlink"},
		{files{}, files{}, files{"z/.GIT/config": "2"}, "version control"},
		{files{}, files{}, files{"../z": "2"}, "outside"},
	} {
		c.before["edited"], c.here["edited"], c.after["edited"] = "1", "1", "2"
		c.before["gone/x"], c.here["gone/x"], c.after["new/x"] = "1", "1", "2"
		dir := build(t, c.here)
		want := read(dir)
		changes, fetch := between(c.before, c.after)
		if _, err := Changes(dir, changes, fetch); err == nil || !strings.Contains(err.Error(), c.want) || !maps.Equal(read(dir), want) {
			t.Errorf("%v: got %v and %v, want %s", c.after, err, read(dir), c.want)
		}
	}
}

func TestTroubleWhileFetchingAppliesNothing(t *testing.T) {
	before := files{"a": "1", "b": "1"}
	changes, fetch := between(before, files{"a": "2"})
	for want, trouble := range map[string]func(dir string, w io.Writer) error{
		"hung up":      func(string, io.Writer) error { return errors.New("hung up") },
		"damaged":      func(_ string, w io.Writer) error { _, err := w.Write([]byte("x")); return err },
		"changed here": func(dir string, _ io.Writer) error { return os.WriteFile(dir+"/b", []byte("mine"), 0o644) },
	} {
		dir := build(t, before)
		_, err := Changes(dir, changes, func(w io.Writer, hash string) error { return errors.Join(fetch(w, hash), trouble(dir, w)) })
		if got := read(dir); err == nil || !strings.Contains(err.Error(), want) || len(got) != 3 || got["/a"] != read(build(t, before))["/a"] {
			t.Errorf("got %v and %v, want %s", err, got, want)
		}
	}
}

func TestAFileReplacesAFolderThatHoldsEmptyOnes(t *testing.T) {
	before, after := files{"a/b": "1"}, files{"a": "2"}
	dir := build(t, before)
	ok(os.MkdirAll(dir+"/a/empty/too", 0o755))
	changes, fetch := between(before, after)
	if _, err := Changes(dir, changes, fetch); err != nil || !maps.Equal(read(dir), read(build(t, after))) {
		t.Errorf("got %v, %v", read(dir), err)
	}
}

func TestFilesAndFoldersKeepTheirModes(t *testing.T) {
	before := files{"d/edited": "1", "d/gone": "1", "e/f/old": "1", "script": "1"}
	dir := build(t, before)
	for path, mode := range map[string]fs.FileMode{"d": 0o710, "d/edited": 0o600, "e": 0o710, "script": 0o640} {
		ok(os.Chmod(filepath.Join(dir, path), mode))
	}
	changes, fetch := between(before, files{"d/edited": "2", "e/g/new": "1", "script": "!1"})
	must(Changes(dir, changes, fetch))
	for path, want := range map[string]fs.FileMode{"d": 0o710, "d/edited": 0o600, "e": 0o710, "script": 0o750} {
		if got := must(os.Stat(filepath.Join(dir, path))).Mode().Perm(); got != want {
			t.Errorf("%s has mode %o, want %o", path, got, want)
		}
	}
}

func must[T any](v T, err error) T {
	ok(err)
	return v
}

func ok(err error) {
	if err != nil {
		panic(err)
	}
}
