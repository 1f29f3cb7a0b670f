package rootfs

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/jail"
)

const (
	ordinaryDir = "dir 755 0:0"
	plainFile   = "file 644 0:0 "
	plainLink   = "symlink 777 0:0 "
)

// A yard is a directory with a staging tree and, beside it, a canary that must not change.
type yard struct {
	staging   *staging
	dir, root string
	before    map[string]string
}

const secret = "canary-secret"

func newYard(t *testing.T) *yard {
	t.Helper()
	needRoot(t)
	y := &yard{dir: t.TempDir()}
	y.root = y.dir + "/tree"
	var err error
	y.staging, err = newStaging(y.root)
	check(t, err)
	t.Cleanup(y.staging.close)
	check(t, os.Mkdir(y.dir+"/canary", 0o750))
	check(t, os.WriteFile(y.dir+"/canary/passwd", []byte(secret), 0o640))
	y.before = y.outside(t)
	return y
}

// confine runs work on a thread whose root is the yard, so that a fault in the
// code under test can harm only the canary.
func (y *yard) confine(t *testing.T, work func() error) error {
	t.Helper()
	var setUp, err error
	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread() // for good: the thread ends with the goroutine
		if setUp = unix.Unshare(unix.CLONE_FS); setUp != nil {
			return
		}
		if setUp = errors.Join(unix.Chdir(y.dir), unix.Chroot(y.dir)); setUp == nil {
			err = work()
		}
	})
	thread.Wait()
	check(t, setUp)
	return err
}

func (y *yard) unpack(t *testing.T, layers ...[]entry) error {
	t.Helper()
	return y.confine(t, func() error {
		for _, entries := range layers {
			if err := y.staging.unpack(t.Context(), bytes.NewReader(tarOf(entries...))); err != nil {
				return err
			}
		}
		return nil
	})
}

func (y *yard) addRequiredFiles(t *testing.T) error {
	t.Helper()
	return y.confine(t, func() error { return y.staging.addRequiredFiles(t.Context(), jail.RequiredFiles) })
}

func TestLayers(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	tests := map[string]struct {
		layers [][]entry
		want   view
	}{
		"owners and modes": {
			[][]entry{{
				file("su", "x").mode(0o6755).owner(7, 8), dir("tmp").mode(0o1777), symlink("l", "su").owner(3, 4),
				special(tar.TypeFifo, "p", "").owner(4_000_000_000, 5), dir("shut").mode(0), file("shut/f", "x").mode(0),
			}},
			view{
				"su": "file 6755 7:8 x", "tmp": "dir 1777 0:0", "l": "symlink 777 3:4 su",
				"p": "pipe 644 4000000000:5", "shut": "dir 0 0:0", "shut/f": "file 0 0:0 x",
			},
		},
		"implied parents inherit nothing": {
			[][]entry{{dir("g").mode(0o2770).owner(1, 2), file("g/a/b/f", "x")}},
			view{"g": "dir 2770 1:2", "g/a": ordinaryDir, "g/a/b": ordinaryDir, "g/a/b/f": plainFile + "x"},
		},
		"directories merge": {
			[][]entry{{file("d/old", "1")}, {dir("d").mode(0o700).owner(1, 1), file("d/new", "2")}},
			view{"d": "dir 700 1:1", "d/old": plainFile + "1", "d/new": plainFile + "2"},
		},
		"kinds replace each other": {
			[][]entry{
				{file("a/deep/f", "x"), file("b", "x"), file("c", "x"), dir("real"), symlink("d", "real")},
				{file("a", "1"), dir("b"), file("c/f", "2"), dir("d").mode(0o700)},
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
				{file("f", "old"), dir("d").owner(1, 1), file("d/old", "x")},
				{file("f", "new"), marker(".wh.f"), file("d/new", "x"), marker(".wh.d")},
			},
			view{"f": plainFile + "new", "d": ordinaryDir, "d/new": plainFile + "x"},
		},
		"an opaque marker amid its siblings": {
			[][]entry{
				{dir("d").owner(1, 1), file("d/old", "x"), file("d/sub/old", "x"), file("d/gone/old", "x"), file("f", "x")},
				{file("d/before", "1"), dir("d/sub").mode(0o700), hardlink("d/link", "f"), marker("d/.wh..wh..opq"), file("d/after", "2")},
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
		"the root stays root's": {[][]entry{{dir("./").mode(0o700).owner(1, 1)}}, view{}},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			y := newYard(t)
			check(t, y.unpack(t, test.layers...))
			viewOf(t, y.root).mustBe(t, test.want)
			if st := lstat(t, y.root); line(st.Mode, st.Uid, st.Gid, "") != ordinaryDir {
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
		"a": entryTime, "a/f": entryTime, "a/l": entryTime, "b": entryTime, "c": entryTime, "a/implied": fixedTime,
	} {
		if got := lstat(t, filepath.Join(y.root, name)).Mtim.Sec; got != want.Unix() {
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
		`the owner 4294967295:0 is out of range`:    {file("f", "").owner(1<<32-1, 0)},
		`the unknown type 'Q'`:                      {special('Q', "f", "")},
		`file name too long`:                        {file(strings.Repeat("n", 256), "")},
		`"d/.wh.": the whiteout names no file`:      {dir("d"), marker("d/.wh.")},
	} {
		y := newYard(t)
		wantError(t, y.unpack(t, entries), want)
	}
}

func TestEntriesAreBounded(t *testing.T) {
	y := newYard(t)
	y.staging.namesLeft = 3
	check(t, y.unpack(t, []entry{file("a/b/c", "")}))
	wantError(t, y.unpack(t, []entry{file("d", "")}), "more than 4000000 entries")
}

func TestRequiredFiles(t *testing.T) {
	y := newYard(t)
	check(t, y.unpack(t, []entry{
		file("conf/users", "app:x:5:5::/:/bin/sh\n"), symlink("etc/passwd", "/conf/users"), special(tar.TypeFifo, "etc/group", ""),
		file("shared", "theirs"), hardlink("etc/resolv.conf", "shared"), file("etc/hostname/f", "x"),
		dir("tmp").mode(0o1777), file("tmp/f", "x"), file("var/tmp/f", "x"), symlink("run", "conf"), symlink("home", "/var/home"),
	}))
	check(t, y.addRequiredFiles(t))
	got := viewOf(t, y.root)
	got.mustHave(t, view{
		"conf/users": plainFile + "app:x:5:5::/:/bin/sh", "shared": plainFile + "theirs",
		"etc/passwd":      plainFile + "app:x:5:5::/:/bin/sh\njob:x:1000:1000:job:/home/job:/bin/sh",
		"etc/resolv.conf": "file 644 0:0 nameserver 127.0.0.1", "etc/hostname/f": "", "tmp": "dir 1777 0:0", "tmp/f": plainFile + "x",
		"var/tmp": plainLink + "/tmp", "run": ordinaryDir, "home": plainLink + "/var/home", "var/home/job": ordinaryDir,
	})
	if !strings.HasPrefix(got["etc/group"], plainFile+"root:x:0:") {
		t.Errorf("etc/group is %q", got["etc/group"])
	}
	if got := lstat(t, y.root+"/etc/hosts").Mtim.Sec; got != fixedTime.Unix() {
		t.Errorf("etc/hosts has the time %d", got)
	}
}

func TestHugePasswdIsRefused(t *testing.T) {
	y := newYard(t)
	check(t, y.unpack(t, []entry{file("etc/passwd", strings.Repeat("\x00", maxTextBytes+1))}))
	wantError(t, y.addRequiredFiles(t), "/etc/passwd: it is larger than 8 MiB")
}

func (y *yard) outside(tb testing.TB) map[string]string {
	tb.Helper()
	all := map[string]string{}
	check(tb, filepath.WalkDir(y.dir, func(path string, e fs.DirEntry, err error) error {
		if path == y.root {
			return fs.SkipDir
		}
		st := lstat(tb, path)
		all[path] = fmt.Sprint(line(st.Mode, st.Uid, st.Gid, contentOf(tb, path, e.Type())), st.Nlink, st.Mtim, st.Ctim)
		return err
	}))
	return all
}

func (y *yard) mustBeIntact(tb testing.TB) {
	tb.Helper()
	if after := y.outside(tb); !maps.Equal(after, y.before) {
		tb.Errorf("outside the tree, this\n%q\nhas become\n%q", y.before, after)
	}
}

// escapes try to reach the canary, at an absolute or a relative path.
func escapes(canary string) map[string][]entry {
	out := symlink("out", canary)
	return map[string][]entry{
		"name":                    {file(canary+"/passwd", "x"), file(canary+"/new", "x"), dir(canary).mode(0o777).owner(1, 1)},
		"symlinked parent":        {out, file("out/passwd", "x"), file("out/a/b", "x"), symlink("out/l", "x")},
		"chain of symlinks":       {symlink("a", "."), symlink("b", "a/a"), symlink("b/c", canary), file("a/c/passwd", "x")},
		"file over symlink":       {symlink("f", canary+"/passwd"), file("f", "x")},
		"directory over symlink":  {out, dir("out").mode(0o777).owner(1, 1), file("out/passwd", "x")},
		"symlink's attributes":    {out.mode(0o777).owner(1, 1)},
		"hard link":               {hardlink("l", canary+"/passwd")},
		"hard link via symlink":   {out, hardlink("l", "out/passwd")},
		"hard link to symlink":    {symlink("s", canary+"/passwd"), hardlink("l", "s").mode(0o777).owner(1, 1)},
		"whiteout":                {marker(canary + "/.wh.passwd"), marker(filepath.Dir(canary) + "/.wh.canary")},
		"whiteout via symlink":    {out, marker("out/.wh.passwd")},
		"opaque via symlink":      {out, marker("out/.wh..wh..opq"), marker(canary + "/.wh..wh..opq")},
		"whiteout of a symlink":   {symlink("d/out", canary), marker(".wh.d"), file("d", "x")},
		"whiteout of dot":         {marker(".wh..")},
		"whiteout of dot dot":     {marker(".wh...")},
		"required files' parents": {symlink("etc", canary), symlink("home", canary), symlink("var", canary)},
		"required files":          {symlink("etc/passwd", canary+"/passwd"), symlink("etc/hosts", canary+"/passwd"), symlink("tmp", canary)},
	}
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
					err = y.addRequiredFiles(t)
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
		ctx, cancel := context.WithTimeout(t.Context(), time.Second) // a sparse file can be of any size
		defer cancel()
		// Most inputs are refused, and the promise holds for those too.
		_ = y.confine(t, func() error {
			return errors.Join(
				y.staging.unpack(ctx, bytes.NewReader(withChecksums(lower))),
				y.staging.unpack(ctx, bytes.NewReader(withChecksums(upper))),
				y.staging.addRequiredFiles(ctx, jail.RequiredFiles),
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
