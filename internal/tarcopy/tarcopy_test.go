package tarcopy

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
)

// describeAll returns a line for each entry beneath dir that keep accepts.
func describeAll(dir string, keep func(path string) bool) (lines []string) {
	root := fstreetest.Must(fstree.OpenRoot(dir))
	defer root.Close()
	fstreetest.Check(root.AsOwner(func(root *fstree.Root) error {
		listing, err := root.Walk(fstree.Visitor{})
		for _, e := range listing.Entries {
			if keep(e.Path) {
				lines = append(lines, fmt.Sprint(e.Path, e.Kind, e.Mode, e.Size, e.MTime, e.Target, e.Link))
			}
			if e.Kind == fstree.Special || e.Mode&^fstree.Copied != 0 {
				lines = append(lines, "unsafe: "+e.Path)
			}
		}
		return err
	}))
	return lines
}

func TestAnArchiveThatIsCutOffLeavesNoShortFile(t *testing.T) {
	source, content := t.TempDir(), strings.Repeat("x", 1500)
	for _, name := range []string{"a", "b"} {
		fstreetest.Check(os.WriteFile(filepath.Join(source, name), []byte(content), 0o644))
	}
	var archive bytes.Buffer
	fstreetest.Check(Pack(&archive, source, "top"))
	for length := 0; length <= archive.Len(); length += 256 {
		dir := t.TempDir()
		err := UnpackAs(bytes.NewReader(archive.Bytes()[:length]), dir, "")
		if whole := length == archive.Len(); errors.Is(err, ErrArchive) == whole {
			t.Errorf("%d of %d bytes: %v", length, archive.Len(), err)
		}
		for _, entry := range fstreetest.Must(os.ReadDir(dir)) {
			if got := fstreetest.Must(os.ReadFile(filepath.Join(dir, entry.Name()))); string(got) != content {
				t.Errorf("%d bytes have left %s with %d", length, entry.Name(), len(got))
			}
		}
	}
}

func TestADirectoryGetsItsModeWhereverItsEntriesCome(t *testing.T) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range []tar.Header{
		{Name: "./a/", Typeflag: tar.TypeDir, Mode: 0o700}, {Name: "b/c/f", Typeflag: tar.TypeReg, Mode: 0o6755},
		{Name: "a/", Typeflag: tar.TypeDir, Mode: 0o2550}, {Name: "a/f", Typeflag: tar.TypeLink, Linkname: "./b/c/f"},
	} {
		fstreetest.Check(w.WriteHeader(&h))
	}
	fstreetest.Check(w.Close())
	dir := t.TempDir()
	defer func() { fstreetest.Check(fstree.Remove(dir)) }()
	fstreetest.Check(Unpack(&archive, dir))
	a, f := fstreetest.Must(os.Stat(dir+"/a")), fstreetest.Must(os.Stat(dir+"/a/f"))
	if a.Mode() != fs.ModeDir|0o550 || a.ModTime().Unix() != 0 || f.Mode() != 0o755 {
		t.Errorf("the directory is %v of %v, and its file %v", a.Mode(), a.ModTime(), f.Mode())
	}
}

// FuzzUnpackStaysInItsDestination makes an entry of each three bytes: its type, its name, and what it links to.
// Whatever a name leads to lies in the test's own directory.
func FuzzUnpackStaysInItsDestination(f *testing.F) {
	types := []byte{tar.TypeDir, tar.TypeReg, tar.TypeSymlink, tar.TypeLink, tar.TypeFifo, tar.TypeChar}
	for _, seed := range [][]byte{
		{0, 0, 0, 2, 1, 5, 1, 2, 0}, {0, 0, 0, 2, 1, 7, 0, 1, 0}, {2, 0, 4, 1, 3, 0}, {0, 0, 0, 1, 6, 0}, {0, 0, 0, 3, 1, 6}, {0, 0, 0, 1, 8, 0},
		{0, 4, 0, 1, 9, 0}, {0, 0, 0, 1, 1, 0, 5, 3, 0}, {0, 0, 0, 2, 1, 7, 3, 3, 2}, {0, 0, 0, 2, 1, 8, 1, 1, 0}, {0, 0, 0, 1, 10, 0},
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		base := t.TempDir()
		dir := base + "/1/2/3/into"
		fstreetest.Check(os.MkdirAll(dir, 0o755))
		fstreetest.Check(os.WriteFile(dir+"/victim", []byte("kept"), 0o600))
		names := []string{"top", "top/a", "top/a/victim", "top/victim", ".", "..", "victim", dir, dir + "/victim", "../victim", "top/../victim"}
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for entry := range slices.Chunk(script[:min(len(script)/3*3, 30)], 3) {
			fstreetest.Check(w.WriteHeader(&tar.Header{
				Typeflag: types[int(entry[0])%len(types)], Name: names[int(entry[1])%len(names)], Linkname: names[int(entry[2])%len(names)], Mode: 0o6777,
			}))
		}
		fstreetest.Check(w.Close())
		outside := func(path string) bool { return path != "1/2/3/into" && !strings.HasPrefix(path, "1/2/3/into/copy") }
		before := describeAll(base, outside)
		err := UnpackAs(&archive, dir, "copy")
		if after := describeAll(base, outside); !slices.Equal(before, after) {
			t.Errorf("after %v,\n%q has become\n%q", err, before, after)
		}
	})
}
