package rootfs

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// An overlay is a writable root on some layers, as a sandbox has it.
type overlay struct {
	root, upper string
	// lowers are the layers' directories, the topmost first.
	lowers []string
}

func newOverlay(t *testing.T, lowers ...string) *overlay {
	t.Helper()
	o := &overlay{t.TempDir(), t.TempDir(), lowers}
	mount(t, "overlay", o.root, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile,redirect_dir=on,xino=on,index=off,metacopy=off", strings.Join(lowers, ":"), o.upper, t.TempDir()))
	// The clock for files moves in ticks, and a test can change a layer within the tick in which it has made that.
	for start := statOf(t, o.upper).Ctim; statOf(t, o.upper).Ctim == start; {
		check(t, os.Chmod(o.upper, 0o755))
	}
	return o
}

func (o *overlay) run(t *testing.T, script string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", "umask 22; "+script)
	cmd.Dir = o.root
	if said, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, said)
	}
}

func (o *overlay) diff(t *testing.T, without ...string) ([]byte, error) {
	t.Helper()
	var layer bytes.Buffer
	err := At(openRoot(t, o.root)).Diff(&layer, openRoot(t, newOverlay(t, o.lowers...).root), without)
	return layer.Bytes(), err
}

// mustReproduce applies an overlay's layer to another on the same lower layers, and returns that one and the layer.
func (o *overlay) mustReproduce(t *testing.T) (*overlay, []byte) {
	t.Helper()
	layer, err := o.diff(t)
	check(t, err)
	twin := newOverlay(t, o.lowers...)
	tree := At(openRoot(t, twin.root))
	check(t, newYard(t).confine(t, func() error { return tree.Apply(bytes.NewReader(layer), true) }))
	detailsOf(t, twin.root).mustBe(t, detailsOf(t, o.root))
	return twin, layer
}

// detailsOf is viewOf with the times, and the values of the extended attributes.
func detailsOf(t *testing.T, root string) view {
	t.Helper()
	v := viewOf(t, root)
	for name := range v {
		v[name] += fmt.Sprint(" ", statOf(t, root+"/"+name).Mtim.Sec, extendedOf(t, root+"/"+name))
	}
	return v
}

func baseLayer(t *testing.T) string {
	t.Helper()
	return newYard(t,
		dir("a"), file("a/f", "1"), dir("a/sub").WithExtended("user.note", "x"), file("a/sub/g", "2"), dir("b"), file("b/f", "3"),
		file("f", "4"), symlink("l", "a"), file("ping", "5").WithExtended(capabilities, netRaw),
	).root
}

func TestDiff(t *testing.T) {
	base, long := baseLayer(t), strings.Repeat("n", 255)
	for name, test := range map[string]struct {
		script string
		want   []string
	}{
		"no change":                     {"cat a/f l/sub/g", nil},
		"content of the same size":      {"printf 9 >a/sub/g; touch -r b/f a/sub/g", []string{"a/", "a/sub/", "a/sub/g"}},
		"a directory that was restored": {"touch a/new; rm a/new; touch -r b a", nil},
		"whiteouts":                     {"rm -r a/sub f l", []string{"a/", "a/.wh.sub", ".wh.f", ".wh.l"}},
		"an opaque directory":           {"rm -r a; mkdir -p a/sub; echo >a/new", []string{"a/", "a/.wh.f", "a/new", "a/sub/", "a/sub/.wh.g"}},
		"a renamed directory":           {"mv a c", []string{".wh.a", "c/", "c/f", "c/sub/", "c/sub/g"}},
		"swapped directories":           {"mv a c; mv b a; mv c b", []string{"a/", "a/f", "a/.wh.sub", "b/", "b/f", "b/sub/", "b/sub/g"}},
		"kinds replace each other":      {"rm -r a b f l; echo >a; ln -s a b; mkfifo f; mkdir l", []string{"a", "b", "f", "l/"}},
		"hard links":                    {"ln f a/link; echo >x; ln x y", []string{"a/", "a/link", "f=a/link", "x", "y=x"}},
		"owners and modes":              {"chown 7:8 f; chmod 6755 f; chown -h 65535:1 l; chmod 1777 b", []string{"b/", "f", "l"}},
		"a capability stays":            {"mv ping pong", []string{".wh.ping", "pong"}},
		"a capability goes":             {"chown 1 ping", []string{"ping"}},
		"times":                         {"touch -d @0 b; touch -d 2100-01-01 f; touch -d @-1 ping", []string{"b/", "f", "ping"}},
		"odd names": {
			`touch ' ' "$(printf 'n\nl')" "$(printf '\377')" ./-.wh.x ` + long,
			[]string{" ", "-.wh.x", "n\nl", long, "\xff"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			o := newOverlay(t, base)
			o.run(t, test.script)
			twin, layer := o.mustReproduce(t)
			wantNames(t, layer, test.want...)
			for _, name := range test.want {
				if link, target, isLink := strings.Cut(name, "="); isLink {
					wantLinked(t, twin.root, link, target)
				}
			}
		})
	}
}

func TestDiffOfExtendedAttributes(t *testing.T) {
	o := newOverlay(t, baseLayer(t))
	o.run(t, `touch b/early; chown 7 f; mv f "$(printf '\377')"`)
	set := func(path, name, value string) error { return unix.Setxattr(o.root+path, name, []byte(value), 0) }
	check(t, errors.Join(
		set("/\xff", capabilities, netRaw), set("/a/f", "user.empty", ""), set("/a/f", accessACL, sharedACL),
		set("/b", defaultACL, sharedACL), unix.Removexattr(o.root+"/a/sub", "user.note"),
	))
	o.run(t, "touch b/late")
	twin, _ := o.mustReproduce(t)
	viewOf(t, twin.root).mustHave(t, view{
		"\xff": "file 644 7:0 4 +security.capability", "a/sub": ordinaryDir, "b/early": "file 644 0:0", "b/late": "file 664 0:0 +" + accessACL,
	})

	// One belongs to the host, and a tar cannot name the other.
	check(t, errors.Join(set("/ping", "trusted.note", "x"), set("/ping", "user.a=b", "x")))
	layer, err := o.diff(t)
	check(t, err)
	if bytes.Contains(layer, []byte("trusted.")) {
		t.Error("the layer has an attribute of the host's")
	}
}

func TestDiffLeavesOutWhatNoLayerHolds(t *testing.T) {
	o := newOverlay(t, baseLayer(t))
	o.run(t, "rm f; mkdir dev; touch dev/f a/f")
	check(t, errors.Join(unix.Mknod(o.root+"/f", unix.S_IFSOCK, 0), unix.Mknod(o.root+"/socket", unix.S_IFSOCK, 0)))
	layer, err := o.diff(t, "/dev", "/a/f")
	check(t, err)
	wantNames(t, layer, ".wh.f")

	o.run(t, "touch b/.wh.f")
	_, err = o.diff(t)
	wantError(t, err, `"b/.wh.f": a layer cannot hold a file with such a name`)
}

func TestDiffFromNoTreeIsTheWholeTree(t *testing.T) {
	var layer bytes.Buffer
	check(t, At(openRoot(t, newOverlay(t, baseLayer(t)).root)).Diff(&layer, NoTree, nil))
	wantNames(t, layer.Bytes(), "a/", "a/f", "a/sub/", "a/sub/g", "b/", "b/f", "f", "l", "ping")
}

// changeAtRandom tries one change. No symlink that it makes leads anywhere.
func changeAtRandom(t *testing.T, random *rand.Rand, root string) error {
	t.Helper()
	names := append(slices.Sorted(maps.Keys(viewOf(t, root))), "a")
	old := path.Join(root, names[random.IntN(len(names))])
	dir := []string{root, old, path.Dir(old)}[random.IntN(3)]
	fresh, n := path.Join(dir, string(rune('a'+random.IntN(4)))), random.IntN(1000)
	if info, err := os.Lstat(fresh); err == nil && info.Mode().Type() == os.ModeSymlink {
		return os.Remove(fresh)
	}
	changes := []func() error{
		func() error { return os.WriteFile(fresh, fmt.Append(nil, n), 0o600) },
		func() error { return os.MkdirAll(fresh+"/a", 0o755) },
		func() error { return os.Symlink(fmt.Sprint("missing", n), fresh) },
		func() error { return os.Link(old, fresh) },
		func() error { return unix.Rename(old, fresh) },
		func() error { return unix.Renameat2(unix.AT_FDCWD, old, unix.AT_FDCWD, fresh, unix.RENAME_EXCHANGE) },
		func() error { return os.RemoveAll(old) },
		func() error { return os.Lchown(old, n, n+1) },
		func() error { return unix.Chmod(old, uint32(random.IntN(permissionBits))) },
		func() error { return unix.Lsetxattr(old, "user.note", fmt.Append(nil, n), 0) },
		func() error { return unix.Lremovexattr(old, "user.note") },
		func() error { return setTime(unix.AT_FDCWD, old, unix.Timespec{Sec: int64(n)}) },
	}
	return changes[random.IntN(len(changes))]()
}

func TestApplyReproducesRandomChanges(t *testing.T) {
	base := newYard(t, file("a/a/a", "1"), file("a/b", "2"), hardlink("b/a", "a/b"), dir("c").WithExtended("user.note", "x")).root
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random, lowers := rand.New(rand.NewPCG(seed, 0)), []string{base}
			for range 3 {
				o := newOverlay(t, lowers...)
				for made := 0; made < 15; {
					if changeAtRandom(t, random, o.root) == nil {
						made++
					}
				}
				twin, _ := o.mustReproduce(t)
				lowers = append([]string{twin.upper}, lowers...)
			}
		})
	}
}
