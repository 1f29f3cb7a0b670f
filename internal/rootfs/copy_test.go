package rootfs

import (
	"archive/tar"
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"
)

func (y *yard) copy(t *testing.T, sources []byte, to Destination) error {
	t.Helper()
	return y.confine(t, func() error {
		return At(y.tree.root).Copy(bytes.NewReader(sources), to)
	})
}

func (y *yard) send(t *testing.T, patterns ...string) []byte {
	t.Helper()
	var sources bytes.Buffer
	check(t, y.tree.Send(&sources, patterns))
	return sources.Bytes()
}

func repacked(t *testing.T, archive []byte) []byte {
	t.Helper()
	var sources bytes.Buffer
	w := tar.NewWriter(&sources)
	check(t, Repack(w, bytes.NewReader(archive)))
	check(t, w.Close())
	return sources.Bytes()
}

func TestCopy(t *testing.T) {
	one := []entry{file("file/f", "new")}
	tree := []entry{dir("dir").WithMode(0o700).WithOwner(1, 1), dir("dir/sub").WithMode(0o750), file("dir/sub/f", "new").WithOwner(2, 3), symlink("dir/l", "sub")}
	for name, test := range map[string]struct {
		before, sources []entry
		to              Destination
		want            view
	}{
		"a file under a new name": {nil, one, Destination{Path: "/a/b"}, view{"a": ordinaryDir, "a/b": plainFile + "new"}},
		"a file over a file": {
			[]entry{file("a", "old").WithOwner(1, 1), hardlink("b", "a")}, one, Destination{Path: "/a"},
			view{"a": plainFile + "new", "b": "file 644 1:1 old"},
		},
		"a file into a new directory": {nil, one, Destination{Path: "/a/"}, view{"a": ordinaryDir, "a/f": plainFile + "new"}},
		"a file into the root":        {nil, one, Destination{Path: "/"}, view{"f": plainFile + "new"}},
		"a file into a directory, by a link": {
			[]entry{dir("d").WithOwner(1, 1), symlink("l", "/d")}, one, Destination{Path: "/l"},
			view{"d": "dir 755 1:1", "d/f": plainFile + "new", "l": plainLink + "/d"},
		},
		"a file through links, to one that is there": {
			[]entry{file("etc/real", "old"), symlink("etc/near", "real"), symlink("l", "/etc/near")}, one, Destination{Path: "/l"},
			view{"etc": ordinaryDir, "etc/real": plainFile + "new", "etc/near": plainLink + "real", "l": plainLink + "/etc/near"},
		},
		"a file through a link that leads nowhere, and outside": {
			[]entry{symlink("l", "../canary/new")}, one, Destination{Path: "/l"},
			view{"canary": ordinaryDir, "canary/new": plainFile + "new", "l": plainLink + "../canary/new"},
		},
		"a file over a link in the directory that is named": {
			[]entry{file("real", "old"), symlink("f", "real")}, one, Destination{Path: "/"}, view{"real": plainFile + "old", "f": plainFile + "new"},
		},
		"a directory is only its content": {
			nil, tree, Destination{Path: "/a"},
			view{"a": ordinaryDir, "a/sub": "dir 750 0:0", "a/sub/f": "file 644 2:3 new", "a/l": plainLink + "sub"},
		},
		"directories merge": {
			[]entry{dir("a").WithMode(0o711).WithOwner(5, 5), file("a/sub/old", "x"), file("a/l", "x")}, tree, Destination{Path: "/a"},
			view{"a": "dir 711 5:5", "a/sub": "dir 750 0:0", "a/sub/old": plainFile + "x", "a/sub/f": "file 644 2:3 new", "a/l": plainLink + "sub"},
		},
		"a link to a directory leads the content on": {
			[]entry{dir("real"), symlink("sub", "real")}, tree, Destination{Path: "/"},
			view{"real": ordinaryDir, "real/f": "file 644 2:3 new", "sub": plainLink + "real", "l": plainLink + "sub"},
		},
		"a mode": {
			nil, tree, Destination{Path: "/a/", Mode: new(uint32(0o4711))},
			view{"a": ordinaryDir, "a/sub": "dir 4711 0:0", "a/sub/f": "file 4711 2:3 new", "a/l": plainLink + "sub"},
		},
		"an owner, also for the directories that are made": {
			[]entry{dir("old")}, tree, Destination{Path: "/old/a/b", Owner: "7:8"},
			view{
				"old": ordinaryDir, "old/a": "dir 755 7:8", "old/a/b": "dir 755 7:8",
				"old/a/b/sub": "dir 750 7:8", "old/a/b/sub/f": "file 644 7:8 new", "old/a/b/l": "symlink 777 7:8 sub",
			},
		},
		"no sources": {nil, nil, Destination{Path: "/work/", Owner: "7"}, view{"work": "dir 755 7:7"}},
		"a link that points outside": {
			[]entry{symlink("out", "../canary")}, []entry{file("file/passwd", "new")}, Destination{Path: "/out/"},
			view{"out": plainLink + "../canary", "canary": ordinaryDir, "canary/passwd": plainFile + "new"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			y := newYard(t, test.before...)
			check(t, y.copy(t, tarOf(test.sources...), test.to))
			viewOf(t, y.root).mustBe(t, test.want)
			y.mustBeIntact(t)
		})
	}
}

func TestCopyLooksUpItsOwner(t *testing.T) {
	y := newYard(t, accounts...)
	for owner, want := range map[string]string{"app": "1000:100", "app:wheel": "1000:10", "1000": "1000:1000", "77": "77:77", "77:users": "77:100", "root": "0:0"} {
		check(t, y.copy(t, tarOf(file("file/f", "").WithOwner(1, 1)), Destination{Path: "/", Owner: owner}))
		viewOf(t, y.root).mustHave(t, view{"f": "file 644 " + want})
	}
}

func TestRefusedCopies(t *testing.T) {
	y := newYard(t, file("f", "x"), file("d/sub/kept", "x"), symlink("loop", "loop"), symlink("hide", ".wh.d/f"))
	before := viewOf(t, y.root)
	for want, test := range map[string]struct {
		source entry
		to     Destination
	}{
		`"/loop": too many levels of symbolic links`: {file("file/a", ""), Destination{Path: "/loop"}},
		`"/hide": ` + errWhiteoutName.Error():        {file("file/a", ""), Destination{Path: "/hide"}},
		`"/f/": not a directory`:                     {file("file/a", ""), Destination{Path: "/f/"}},
		`"/f/a": not a directory`:                    {file("file/a", ""), Destination{Path: "/f/a"}},
		`"/f": not a directory`:                      {dir("dir"), Destination{Path: "/f"}},
		`"/d/sub": it would replace a directory`:     {file("file/sub", ""), Destination{Path: "/d"}},
		`"/.wh.f": a layer cannot hold a file with`:  {file("dir/.wh.f", ""), Destination{Path: "/"}},
		`"/.wh.d/": a layer cannot hold a file`:      {file("file/a", ""), Destination{Path: "/.wh.d/"}},
		`no user "app"`:                              {file("file/a", ""), Destination{Path: "/new/", Owner: "app"}},
	} {
		wantError(t, y.copy(t, tarOf(test.source), test.to), want)
		viewOf(t, y.root).mustBe(t, before)
	}
}

func TestCopyWritesNothingForADirectoryThatIsThere(t *testing.T) {
	tree := At(newYard(t, dir("work")).tree.root)
	check(t, tree.Copy(bytes.NewReader(tarOf()), Destination{Path: "/work/", Owner: "7"}))
	if tree.Written() != 0 {
		t.Errorf("%d names have been written", tree.Written())
	}
}

func TestSend(t *testing.T) {
	from := newYard(t,
		file("app/a.go", "a").WithMode(0o4750).WithOwner(7, 8).WithExtended(capabilities, netRaw), hardlink("app/b.go", "app/a.go"), symlink("app/sub/l", "/secret"),
		special(tar.TypeFifo, "pipe", ""), symlink("current", "/app"), symlink("tool", "current/a.go"), symlink("out", "../canary/passwd"),
	)
	const a = "file 4750 7:8 a +security.capability"
	for patterns, want := range map[string]view{
		"/app":           {"a.go": a, "b.go": a, "sub": ordinaryDir, "sub/l": plainLink + "/secret"},
		"tool":           {"tool": a},
		"/cur*/*.go":     {"a.go": a, "b.go": a},
		"/app/s?b /tool": {"l": plainLink + "/secret", "tool": a},
		"/*.none":        {},
	} {
		to := newYard(t)
		check(t, to.copy(t, from.send(t, strings.Fields(patterns)...), Destination{Path: "/"}))
		viewOf(t, to.root).mustBe(t, want)
	}

	to := newYard(t)
	check(t, to.copy(t, from.send(t, "/app", "/current"), Destination{Path: "/to/"}))
	wantLinked(t, to.root, "to/a.go", "to/b.go")

	for pattern, want := range map[string]string{
		"/missing": `"/missing": no such file`, "/out": `"/out": no such file`, "/pipe": "neither a file nor a directory", "/app/[": "syntax error",
	} {
		wantError(t, from.tree.Send(io.Discard, []string{pattern}), want)
	}
}

func TestGlob(t *testing.T) {
	names := map[string][]string{"/": {".env", "[id]", "a", "b", "i"}, "/a": {"x.go", "y.c"}, "/b": {"x.go"}, "/[id]": {"page"}}
	for pattern, want := range map[string][]string{
		"missing": {"/missing"}, "../a/./": {"/a"}, ".": {"/"},
		"*": {"/.env", "/[id]", "/a", "/b", "/i"}, "*/x.go": {"/a/x.go", "/b/x.go"}, "a/?.[a-c]": {"/a/y.c"}, "[^a]/*": {"/b/x.go"},
		"[id]/page": {"/[id]/page"}, "[[]id]": {"/[id]"}, "*.go": nil, "missing/*": nil,
	} {
		if got, err := Glob(pattern, func(dir string) []string { return names[dir] }); !slices.Equal(got, want) || err != nil {
			t.Errorf("%q gives %q and %v, want %q", pattern, got, err, want)
		}
	}
}

func TestRepack(t *testing.T) {
	long := strings.Repeat("n", 200) + "\xff"
	y := newYard(t, dir("to").WithOwner(5, 5))
	archive := tarOf(
		dir("./").WithMode(0o700), file("./"+long, "x").WithOwner(7, 8).WithExtended("user.note", "x"), hardlink("/d/link", long),
		file("../../up", "x"), special(tar.TypeChar, "null", ""),
	)
	check(t, y.copy(t, repacked(t, archive), Destination{Path: "/to"}))
	const linked = "file 644 7:8 x +user.note"
	viewOf(t, y.root).mustBe(t, view{"to": "dir 755 5:5", "to/" + long: linked, "to/d": ordinaryDir, "to/d/link": linked, "to/up": plainFile + "x"})
	wantLinked(t, y.root, "to/"+long, "to/d/link")

	cut := tarOf(file("f", strings.Repeat("x", 1000)))[:1000]
	wantError(t, Repack(tar.NewWriter(io.Discard), bytes.NewReader(cut)), `"f": the archive is truncated`)
}
