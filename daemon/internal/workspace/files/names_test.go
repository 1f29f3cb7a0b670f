package files

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

func (f *fixture) read(path string) string {
	f.Helper()
	part, err := Read(f.root, rpc.ReadParams{Path: path})
	f.must(err)
	return *part.Content
}

func TestEveryListedNameLeadsToItsOwnFile(t *testing.T) {
	names := []string{"caf\xe8", "caf\xe9", "caf\uFFFD", "caf\uFFFDE9", `caf\xe9`, "caf\xe9\xe9", "café", "\xff/\xc3", strings.Repeat("\xff", 255)}
	f := newFixture(t)
	for i, name := range names {
		f.put("d/"+name, fmt.Sprint("file ", i))
	}
	for i, name := range names {
		found, err := Grep(t.Context(), f.root, rpc.GrepParams{Pattern: fmt.Sprint("^file ", i, "$")})
		f.must(err)
		path := found.Matches[0].Path
		if listed := f.list(rpc.FilesParams{Recursive: true, Limit: 2}); !slices.Contains(listed, path) {
			t.Errorf("%q is not among %q", path, listed)
		}
		f.same(f.list(rpc.FilesParams{Path: path}), path)
		f.same([]string{f.read(path)}, fmt.Sprint("file ", i))
		f.must(f.write(path, "written"))
		content, err := os.ReadFile(f.path("d/" + name))
		f.must(err)
		f.same([]string{string(content)}, "written")
		f.must(f.remove(path, false))
		if _, err := os.Lstat(f.path("d/" + name)); err == nil {
			t.Errorf("%q is still there", name)
		}
	}
}

func TestASymlinksTargetIsSpelledLikeAPath(t *testing.T) {
	f := newFixture(t, "caf\xe9", "found", "link", "->caf\xe9")
	page, err := List(t.Context(), f.root, rpc.FilesParams{Path: ""})
	f.must(err)
	f.same([]string{f.read(page.Entries[1].Target), f.read("link")}, "found found")
}

func TestAPathLongerThanASystemCallTakes(t *testing.T) {
	f := newFixture(t)
	dir := strings.Repeat("sixteen-letters-/", 300)
	f.must(f.write(dir+"a", "deep"))
	f.must(f.write(dir+"b", ""))
	f.same([]string{f.read(dir + "a")}, "deep")
	f.same(f.list(rpc.FilesParams{Path: dir, Limit: 1}), dir+"a "+dir+"b")
	f.same(f.list(rpc.FilesParams{Recursive: true, Limit: 100})[300:], dir+"a "+dir+"b")
	f.same(f.grep(rpc.GrepParams{Pattern: "deep"}), dir+"a:1")
	f.must(f.remove(dir+"a", false))
	f.must(f.remove("sixteen-letters-", true))
	f.same(f.list(rpc.FilesParams{}), "")
}

func TestLongPathsDoNotOverfillAnAnswer(t *testing.T) {
	const message = 32 << 20
	f := newFixture(t)
	dir := strings.Repeat(strings.Repeat("\x01", 255)+"/", 30) // JSON takes six bytes for each
	f.must(f.write(dir+"text", strings.Repeat("hit\n", browse.MaxPage)))
	fd, err := f.root.OpenAt(strings.TrimSuffix(dir, "/"), os.O_RDONLY, 0)
	f.must(err)
	defer os.NewFile(uintptr(fd), "").Close()
	fillDirectory(t, sys.PathOf(fd), browse.MaxPage)

	page, err := List(t.Context(), f.root, rpc.FilesParams{Path: dir})
	f.must(err)
	found, err := Grep(t.Context(), f.root, rpc.GrepParams{Pattern: "hit", Limit: browse.MaxPage})
	f.must(err)
	for _, answer := range []any{page, found} {
		if encoded, err := json.Marshal(answer); err != nil || len(encoded) > message {
			t.Errorf("a %T has %d bytes, %v", answer, len(encoded), err)
		}
	}
	if all := f.list(rpc.FilesParams{Path: dir}); len(all) != browse.MaxPage+1 || !found.Truncated {
		t.Errorf("%d entries were listed; the search was truncated: %v", len(all), found.Truncated)
	}
}
