package browse

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
)

func TestAbandonedListingsAreForgotten(t *testing.T) {
	large := map[string][]string{"": {strings.Repeat("n", maxRememberedBytes/3)}}
	var cursors []string
	for range 3 {
		cursors = append(cursors, cursor{"n", large}.encode(inode{}))
	}
	for i, want := range []int{0, 1, 1} {
		if c := fstreetest.Must(parseCursor(cursors[i], inode{})); len(c.large) != want || c.after != "n" {
			t.Errorf("cursor %d is after %q, with %d directories", i, c.after, len(c.large))
		}
	}
}

func TestGrepIsBounded(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{
		"few": "hit\nhit\nhit\n", "wide": strings.Repeat("é", 2000) + "hit" + strings.Repeat("é", 2000), "vast": strings.Repeat("a", maxLine+9) + "\nhit",
	} {
		fstreetest.Check(os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	root := fstreetest.Must(fstree.OpenRoot(dir))
	defer root.Close()
	for _, c := range []struct {
		path string
		Query
		budget    int64
		timeout   time.Duration
		matches   int
		truncated bool
	}{
		{"few", Query{Pattern: "hit", Limit: 3}, 99, time.Minute, 3, false},
		{"few", Query{Pattern: "hit", Limit: 2}, 99, time.Minute, 2, true},
		{"few", Query{Pattern: "hit"}, 5, time.Minute, 1, true},
		{"wide", Query{Pattern: "h.t"}, maxSearched, time.Minute, 1, false},
		{"vast", Query{Pattern: "hit"}, maxSearched, time.Minute, 1, true},
		{"vast", Query{Pattern: strings.Repeat("[ab]{900}", 20) + "c"}, maxSearched, 50 * time.Millisecond, 0, true},
	} {
		s := fstreetest.Must(newSearch(Place{Root: root, Path: c.path, Shown: c.path}, c.Query))
		s.budget, s.timeout = c.budget, c.timeout
		result, err := s.run(t.Context(), s.walk)
		if err != nil || len(result.Matches) != c.matches || result.Truncated != c.truncated {
			t.Fatalf("%+v: %+v, %v", c, result, err)
		}
		for _, m := range result.Matches {
			if len(m.Text) > maxShown+10 || !strings.Contains(m.Text, "hit") || strings.ContainsRune(m.Text, '\uFFFD') || m.Path == "vast" && m.Line != 2 {
				t.Errorf("%+v", m)
			}
		}
	}
}

func TestAByteOrderMarkIsNoPartOfTheFirstLine(t *testing.T) {
	found, err := GrepFile(t.Context(), strings.NewReader("\uFEFFzebra\r\n"), "f", Query{Pattern: "^zebra$"})
	if err != nil || len(found.Matches) != 1 {
		t.Errorf("got %v, %v, want one match", found, err)
	}
}

func TestAFileThatStatesNoSizeIsRead(t *testing.T) {
	want := fstreetest.Must(os.ReadFile("/proc/version"))
	file := fstreetest.Must(os.Open("/proc/version"))
	defer file.Close()
	part := fstreetest.Must(Read(file, Range{Offset: 6, Length: 7}))
	if string(part.Data) != "version" || part.End != 13 || part.Size != int64(len(want)) {
		t.Errorf("%+v, of %q", part, want)
	}
}
