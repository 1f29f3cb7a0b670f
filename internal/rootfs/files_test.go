package rootfs

import (
	"archive/tar"
	"errors"
	"os"
	"strings"
	"testing"
)

func TestOwnFilesReplaceAllButDirectories(t *testing.T) {
	y := newYard(t,
		file("shared", "theirs"), hardlink("etc/hosts", "shared"), file("etc/hostname/f", "x"), file("var/tmp/f", "x"),
		dir("tmp").WithMode(0o1777), symlink("run", "tmp"), symlink("home", "/var/home"),
	)
	check(t, y.confine(t, func() error {
		return errors.Join(
			y.tree.PutFile("/etc/hosts", "ours"), y.tree.PutFile("/etc/hostname", "name"), y.tree.PutLink("/var/tmp", "/tmp"),
			y.tree.PutDir("/tmp", 0o700), y.tree.PutDir("/run", 0o700), y.tree.PutDir("/home/job", 0o755),
		)
	}))
	viewOf(t, y.root).mustBe(t, view{
		"shared": plainFile + "theirs", "etc": ordinaryDir, "etc/hosts": plainFile + "ours", "etc/hostname": plainFile + "name",
		"var": ordinaryDir, "var/tmp": plainLink + "/tmp", "tmp": "dir 1777 0:0", "run": "dir 700 0:0",
		"home": plainLink + "/var/home", "var/home": ordinaryDir, "var/home/job": ordinaryDir,
	})
	if got := statOf(t, y.root+"/etc/hosts").Mtim.Sec; got != fixedTime.Unix() {
		t.Errorf("etc/hosts has the time %d", got)
	}
}

func TestTextAndHas(t *testing.T) {
	y := newYard(t,
		file("d/f", "x"), symlink("link", "/../d/f"), symlink("loop", "loop"), symlink("out", "../canary/passwd"),
		special(tar.TypeFifo, "pipe", ""), dir("mnt"), file("huge", strings.Repeat("\x00", maxTextBytes+1)),
	)
	mount(t, "tmpfs", y.root+"/mnt", "")
	check(t, os.WriteFile(y.root+"/mnt/f", []byte("x"), 0o600))
	for path, want := range map[string]struct {
		text string
		has  bool
	}{
		"/d/f": {"x", true}, "/link": {"x", true}, "/d": {"", true}, "/pipe": {"", true},
		"/missing": {}, "/d/f/g": {}, "/loop": {}, "/out": {}, "/mnt/f": {},
	} {
		if text, err := y.tree.Text(path); text != want.text || err != nil || y.tree.Has(path) != want.has {
			t.Errorf("%s: got %q, %v and %t, want %+v", path, text, err, y.tree.Has(path), want)
		}
	}
	_, err := y.tree.Text("/huge")
	wantError(t, err, "/huge: it is larger than 1 MiB")
}
