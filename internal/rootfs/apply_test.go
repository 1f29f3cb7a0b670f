package rootfs

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/rootfs/tartest"
)

func TestLayers(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	tests := map[string]struct {
		layers [][]entry
		want   view
	}{
		"owners and modes": {
			[][]entry{{
				file("su", "x").WithMode(0o6755).WithOwner(7, 8), dir("tmp").WithMode(0o1777), symlink("l", "su").WithOwner(3, 4),
				special(tar.TypeFifo, "p", "").WithOwner(4_000_000_000, 5), dir("shut").WithMode(0), file("shut/f", "x").WithMode(0),
			}},
			view{
				"su": "file 6755 7:8 x", "tmp": "dir 1777 0:0", "l": "symlink 777 3:4 su",
				"p": "pipe 644 65534:5", "shut": "dir 0 0:0", "shut/f": "file 0 0:0 x",
			},
		},
		"owners that a sandbox lacks": {
			[][]entry{{file("last", "").WithOwner(IDs-1, IDs-1), file("beyond", "").WithOwner(IDs, IDs)}},
			view{"last": "file 644 65535:65535", "beyond": "file 644 65534:65534"},
		},
		"extended attributes": {
			[][]entry{{
				file("ping", "x").WithOwner(7, 8).WithExtended(capabilities, netRaw).WithExtended("user.note", "x"), dir("d").WithMode(0o775).WithExtended(accessACL, sharedACL),
				file("host's", "x").WithExtended("trusted.overlay.opaque", "y").WithExtended("user.overlay.redirect", "/x").WithExtended("security.ima", "x"),
				file("large", "x").WithExtended("user.note", strings.Repeat("x", maxExtended+1)), symlink("l", "large").WithExtended("user.note", "x"),
			}},
			view{
				"ping": "file 644 7:8 x +security.capability +user.note", "d": "dir 775 0:0 +" + accessACL,
				"host's": plainFile + "x", "large": plainFile + "x", "l": plainLink + "large",
			},
		},
		"entries that are no files": {
			[][]entry{{{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: map[string]string{"comment": "x"}}}, special(tarVolumeLabel, "label", "")}},
			view{},
		},
		"implied parents inherit nothing": {
			[][]entry{{dir("g").WithMode(0o2770).WithOwner(1, 2), file("g/a/b/f", "x")}},
			view{"g": "dir 2770 1:2", "g/a": ordinaryDir, "g/a/b": ordinaryDir, "g/a/b/f": plainFile + "x"},
		},
		"directories merge": {
			[][]entry{{file("d/old", "1")}, {dir("d").WithMode(0o700).WithOwner(1, 1), file("d/new", "2")}},
			view{"d": "dir 700 1:1", "d/old": plainFile + "1", "d/new": plainFile + "2"},
		},
		"kinds replace each other": {
			[][]entry{
				{file("a/deep/f", "x"), file("b", "x"), file("c", "x"), dir("real"), symlink("d", "real")},
				{file("a", "1"), dir("b"), file("c/f", "2"), dir("d").WithMode(0o700)},
			},
			view{"a": plainFile + "1", "b": ordinaryDir, "c": ordinaryDir, "c/f": plainFile + "2", "d": "dir 700 0:0", "real": ordinaryDir},
		},
		"devices are skipped": {
			[][]entry{{file("null", "x")}, {special(tar.TypeChar, "null", ""), special(tar.TypeBlock, "sda", ""), hardlink("disk", "sda")}},
			view{},
		},
		"whiteouts": {
			[][]entry{
				{file("f", "x"), file("d/e/f", "x"), file("kept/f", "x"), symlink("l", "kept")},
				{marker(".wh.f"), marker("./.wh.d"), marker(".wh.l"), marker(".wh.never"), marker("no/where/.wh.f")},
			},
			view{"kept": ordinaryDir, "kept/f": plainFile + "x"},
		},
		"a whiteout spares its own layer": {
			[][]entry{
				{file("f", "old"), dir("d").WithOwner(1, 1), file("d/old", "x")},
				{file("f", "new"), marker(".wh.f"), file("d/new", "x"), marker(".wh.d")},
			},
			view{"f": plainFile + "new", "d": ordinaryDir, "d/new": plainFile + "x"},
		},
		"an opaque marker amid its siblings": {
			[][]entry{
				{dir("d").WithOwner(1, 1), file("d/old", "x"), file("d/sub/old", "x"), file("d/gone/old", "x"), file("f", "x")},
				{file("d/before", "1"), dir("d/sub").WithMode(0o700), hardlink("d/link", "f"), marker("d/.wh..wh..opq"), file("d/after", "2")},
			},
			view{
				"d": "dir 755 1:1", "d/before": plainFile + "1", "d/after": plainFile + "2",
				"d/sub": "dir 700 0:0", "d/link": plainFile + "x", "f": plainFile + "x",
			},
		},
		"an opaque root": {
			[][]entry{{file("old/f", "x")}, {file("new", "x"), marker(".wh..wh..opq")}},
			view{"new": plainFile + "x"},
		},
		"an opaque marker spares what came by another path": {
			[][]entry{{file("usr/lib/old", "x"), symlink("lib", "usr/lib")}, {file("lib/new", "x"), marker("usr/lib/.wh..wh..opq")}},
			view{"lib": plainLink + "usr/lib", "usr": ordinaryDir, "usr/lib": ordinaryDir, "usr/lib/new": plainFile + "x"},
		},
		"replacing one name of a hard link": {
			[][]entry{{file("a", "old"), hardlink("b", "/a"), hardlink("a", "a")}, {file("a", "new")}},
			view{"a": plainFile + "new", "b": plainFile + "old"},
		},
		"symlinks as parents": {
			[][]entry{{symlink("var/run", "/run"), symlink("var/lock", "run/../lock/"), file("var/run/pid", "1"), file("var/lock/f", "2")}},
			view{
				"var": ordinaryDir, "var/run": plainLink + "/run", "var/lock": plainLink + "run/../lock/",
				"run": ordinaryDir, "run/pid": plainFile + "1", "lock": ordinaryDir, "lock/f": plainFile + "2",
			},
		},
		"the root stays root's": {[][]entry{{dir("./").WithMode(0o700).WithOwner(1, 1)}}, view{}},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			y := newYard(t)
			check(t, y.unpack(t, test.layers...))
			viewOf(t, y.root).mustBe(t, test.want)
			if st := statOf(t, y.root); line(st.Mode, st.Uid, st.Gid, "") != ordinaryDir {
				t.Errorf("the root is %s", line(st.Mode, st.Uid, st.Gid, ""))
			}
		})
	}
}

func TestTimesOutlastLaterChanges(t *testing.T) {
	y := newYard(t)
	check(t, y.unpack(t,
		[]entry{dir("a"), file("a/f", "x"), symlink("a/l", "f"), dir("b"), file("b/f", "x"), dir("c"), file("c/f", "x")},
		[]entry{file("a/implied/f", "x"), marker("b/.wh.f"), marker("c/.wh..wh..opq")},
	))
	for name, want := range map[string]time.Time{
		"a": tartest.Time, "a/f": tartest.Time, "a/l": tartest.Time, "b": tartest.Time, "c": tartest.Time, "a/implied": fixedTime,
	} {
		if got := statOf(t, filepath.Join(y.root, name)).Mtim.Sec; got != want.Unix() {
			t.Errorf("%s has the time %d, want %d", name, got, want.Unix())
		}
	}
}

func TestBadEntries(t *testing.T) {
	for want, entries := range map[string][]entry{
		`"l": hard link to "missing": no such file`: {hardlink("l", "missing")},
		`"l": hard link to "d": is a directory`:     {dir("d"), hardlink("l", "d")},
		`".": the root is not a directory`:          {symlink(".", "elsewhere")},
		`"a/f": too many levels of symbolic links`:  {symlink("a", "b"), symlink("b", "a"), file("a/f", "")},
		`the owner 4294967295:0 is out of range`:    {file("f", "").WithOwner(1<<32-1, 0)},
		`the unknown type 'Q'`:                      {special('Q', "f", "")},
		`file name too long`:                        {file(strings.Repeat("n", 256), "")},
		`"f": set security.capability: invalid`:     {file("f", "").WithExtended(capabilities, "x")},
		`"d/.wh.": the whiteout names no file`:      {dir("d"), marker("d/.wh.")},
	} {
		y := newYard(t)
		wantError(t, y.unpack(t, entries), want)
	}
}

func TestEntriesAreBounded(t *testing.T) {
	y := newYard(t)
	y.tree.namesLeft = 3
	check(t, y.unpack(t, []entry{file("a/b/c", "")}))
	wantError(t, y.unpack(t, []entry{file("d", "")}), "more than 4000000 entries")
}

func TestBytesAreBounded(t *testing.T) {
	y := newYard(t)
	y.tree.bytesLeft = 3
	check(t, y.unpack(t, []entry{file("a", "12"), file("b", "3")}))
	wantError(t, y.unpack(t, []entry{file("c", "4")}), "more than 1024 GiB")
}

func TestWrittenCountsNamesButNotTheRoot(t *testing.T) {
	for want, entries := range [][]entry{{dir("./")}, {marker(".wh.f")}, {file("implied/f", "")}} {
		if got := newYard(t, entries...).tree.Written(); got != want {
			t.Errorf("%s counts as %d names, want %d", entries[0].Name, got, want)
		}
	}
}

func TestDamagedLayers(t *testing.T) {
	whole := tarOf(file("a", strings.Repeat("x", 1000)), file("b", "x"))
	badHeader := bytes.Clone(whole)
	badHeader[3*tarBlock] ^= 1
	for kind, test := range map[string]struct {
		layer     []byte
		mustClose bool
		want      error
	}{
		"cut in a header":       {whole[:100], false, ErrTruncated},
		"cut in a file":         {whole[:1000], false, ErrTruncated},
		"cut in the padding":    {whole[:1520], true, ErrTruncated},
		"cut between files":     {whole[:3*tarBlock], true, ErrTruncated},
		"bad header":            {badHeader, false, ErrCorrupt},
		"open, with a digest":   {whole[:3*tarBlock], false, nil},
		"no bytes":              {nil, false, nil},
		"padded beyond its end": {append(bytes.Clone(whole), make([]byte, 10*tarBlock)...), true, nil},
	} {
		y, layer := newYard(t), bytes.NewReader(test.layer)
		err := y.confine(t, func() error { return y.tree.Apply(layer, test.mustClose) })
		if !errors.Is(err, test.want) || err == nil && layer.Len() > 0 {
			t.Errorf("%s: got the error %v, want %v; %d bytes are unread", kind, err, test.want, layer.Len())
		}
	}
}

func TestSparseFiles(t *testing.T) {
	const size = 8 << 20
	source := t.TempDir()
	f, err := os.Create(source + "/sparse")
	check(t, err)
	_, err = f.WriteAt([]byte("middle"), size/2-3)
	check(t, errors.Join(err, f.Truncate(size), f.Close()))
	for _, format := range []string{"gnu", "pax"} {
		archive, err := exec.CommandContext(t.Context(), "tar", "-cS", "--format", format, "-C", source, ".").Output()
		check(t, err)
		y := newYard(t)
		check(t, y.confine(t, func() error { return y.tree.Apply(bytes.NewReader(archive), true) }))
		check(t, y.copy(t, repacked(t, archive), Destination{Path: "/added"}))
		for _, path := range []string{y.root + "/sparse", y.root + "/added/sparse"} {
			if contentOf(t, path, 0) != contentOf(t, f.Name(), 0) || statOf(t, path).Blocks*512 > size/8 {
				t.Errorf("%s: %s has changed its content, or lost its holes", format, path)
			}
		}
	}
}

func TestFullDisk(t *testing.T) {
	y := newYard(t)
	mount(t, "tmpfs", y.root, "size=64k")
	y.tree = At(openRoot(t, y.root))
	wantError(t, y.unpack(t, []entry{file("f", strings.Repeat("x", 1<<20))}), `"f": no space left on device`)
}

// escapes try to reach the canary, at an absolute or a relative path.
func escapes(canary string) map[string][]entry {
	out := symlink("out", canary)
	return map[string][]entry{
		"name":                   {file(canary+"/passwd", "x"), file(canary+"/new", "x"), dir(canary).WithMode(0o777).WithOwner(1, 1)},
		"symlinked parent":       {out, file("out/passwd", "x"), file("out/a/b", "x"), symlink("out/l", "x")},
		"chain of symlinks":      {symlink("a", "."), symlink("b", "a/a"), symlink("b/c", canary), file("a/c/passwd", "x")},
		"file over symlink":      {symlink("f", canary+"/passwd"), file("f", "x")},
		"directory over symlink": {out, dir("out").WithMode(0o777).WithOwner(1, 1), file("out/passwd", "x")},
		"symlink's attributes":   {out.WithMode(0o777).WithOwner(1, 1)},
		"hard link":              {hardlink("l", canary+"/passwd")},
		"hard link via symlink":  {out, hardlink("l", "out/passwd")},
		"hard link to symlink":   {symlink("s", canary+"/passwd"), hardlink("l", "s").WithMode(0o777).WithOwner(1, 1)},
		"whiteout":               {marker(canary + "/.wh.passwd"), marker(filepath.Dir(canary) + "/.wh.canary")},
		"whiteout via symlink":   {out, marker("out/.wh.passwd")},
		"opaque via symlink":     {out, marker("out/.wh..wh..opq"), marker(canary + "/.wh..wh..opq")},
		"whiteout of a symlink":  {symlink("d/out", canary), marker(".wh.d"), file("d", "x")},
		"whiteout of dot":        {marker(".wh..")},
		"whiteout of dot dot":    {marker(".wh...")},
		"parent of own files":    {symlink("etc", canary)},
		"own files":              {symlink("etc/passwd", canary+"/passwd"), symlink("etc/mtab", canary+"/passwd"), symlink("tmp", canary)},
	}
}

// addOwnFiles reads and writes a tree in each way in which a sandbox does at its start.
func addOwnFiles(tree *Tree) error {
	users, err := tree.Text("/etc/passwd")
	return errors.Join(err, tree.PutFile("/etc/passwd", users+"job"), tree.PutLink("/etc/mtab", "x"), tree.PutDir("/tmp", 0o1777))
}

func TestNothingOutsideIsTouched(t *testing.T) {
	for name := range escapes("") {
		t.Run(name, func(t *testing.T) {
			for _, canary := range []string{"../canary", "/canary"} {
				y := newYard(t)
				// One layer each, so that no whiteout spares anything.
				var layers [][]entry
				for _, e := range append(escapes(canary)[name], file("last", "x")) {
					layers = append(layers, []entry{e})
				}
				err := y.unpack(t, layers...)
				if err == nil {
					err = y.confine(t, func() error { return addOwnFiles(y.tree) })
				}
				refused := name == "hard link" || name == "hard link via symlink" || strings.HasPrefix(name, "whiteout of dot")
				if refused != (err != nil) {
					t.Errorf("got the error %v", err)
				}
				y.mustBeIntact(t)
				if inside := fmt.Sprint(viewOf(t, y.root)); strings.Contains(inside, secret) {
					t.Errorf("the canary was read into %s", inside)
				}
			}
		})
	}
}

func FuzzUnpack(f *testing.F) {
	needRoot(f)
	lower := tarOf(file("d/f", "x"), symlink("up", ".."), symlink("out", "../canary"), hardlink("l", "d/f"))
	for _, canary := range []string{"../canary", "/canary"} {
		for _, entries := range escapes(canary) {
			f.Add(lower, tarOf(entries...))
		}
	}
	f.Fuzz(func(t *testing.T, lower, upper []byte) {
		y := newYard(t)
		y.tree.bytesLeft = 16 << 20 // A sparse file can be of any size.
		// Most inputs are refused, and the promise holds for those too.
		_ = y.confine(t, func() error {
			return errors.Join(
				y.tree.Apply(bytes.NewReader(withChecksums(lower)), false),
				y.tree.Apply(bytes.NewReader(withChecksums(upper)), false),
				addOwnFiles(y.tree),
			)
		})
		y.mustBeIntact(t)
	})
}

// withChecksums mends the headers, or hardly a mutation would get past archive/tar.
func withChecksums(layer []byte) []byte {
	layer = bytes.Clone(layer)
	for rest := layer; len(rest) >= tarBlock; rest = rest[tarBlock:] {
		if !bytes.HasPrefix(rest[257:], []byte("ustar")) {
			continue
		}
		copy(rest[148:], "        ")
		sum := 0
		for _, b := range rest[:tarBlock] {
			sum += int(b)
		}
		copy(rest[148:], fmt.Sprintf("%06o\x00", sum))
	}
	return layer
}
