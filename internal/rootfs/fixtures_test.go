package rootfs

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/rootfs/tartest"
)

const (
	tarBlock    = 512
	ordinaryDir = "dir 755 0:0"
	plainFile   = "file 644 0:0 "
	plainLink   = "symlink 777 0:0 "

	// netRaw is the value of a file capability: cap_net_raw=ep.
	netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	// sharedACL is the value of an ACL: u::rwx,u:7:rwx,g::r-x,m::rwx,o::r-x.
	sharedACL = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x07\x00\x07\x00\x00\x00" +
		"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x07\x00\xff\xff\xff\xff" + "\x20\x00\x05\x00\xff\xff\xff\xff"
	accessACL = "system.posix_acl_access"
)

func needRoot(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		tb.Skip("only root can give files to other owners")
	}
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "\n") {
			t.Fatalf("got the error %v, want one line with %q", err, part)
		}
	}
}

type entry = tartest.Entry

var special, file, symlink, tarOf = tartest.Special, tartest.File, tartest.Symlink, tartest.Of

func dir(name string) entry              { return special(tar.TypeDir, name, "").WithMode(0o755) }
func hardlink(name, target string) entry { return special(tar.TypeLink, name, target) }
func marker(name string) entry           { return file(name, "") }

// namesOf lists a tar's entries in their order, each hard link as NAME=TARGET.
func namesOf(t *testing.T, archive []byte) (names []string) {
	t.Helper()
	check(t, eachEntry(bytes.NewReader(archive), func(h *tar.Header, _ io.Reader) error {
		if h.Typeflag == tar.TypeLink {
			h.Name += "=" + h.Linkname
		}
		names = append(names, h.Name)
		return nil
	}))
	return names
}

func wantNames(t *testing.T, archive []byte, want ...string) {
	t.Helper()
	if got := namesOf(t, archive); !slices.Equal(got, want) {
		t.Errorf("the tar has %q, want %q", got, want)
	}
}

// A view has a line for each path of a tree: mode, owner, content or target, and the names of its extended attributes.
type view map[string]string

func line(mode, uid, gid uint32, content string) string {
	kind := map[uint32]string{unix.S_IFDIR: "dir", unix.S_IFREG: "file", unix.S_IFLNK: "symlink", unix.S_IFIFO: "pipe"}[mode&unix.S_IFMT]
	return strings.TrimSpace(fmt.Sprintf("%s %o %d:%d %s", kind, mode&0o7777, uid, gid, content))
}

func (v view) mustBe(t *testing.T, want view) {
	t.Helper()
	v.mustHave(t, want)
	for name, got := range v {
		if _, wanted := want[name]; !wanted {
			t.Errorf("%s is %q, want nothing", name, got)
		}
	}
}

// mustHave takes an empty line to mean that the path is absent.
func (v view) mustHave(t *testing.T, want view) {
	t.Helper()
	for name, line := range want {
		if v[name] != line {
			t.Errorf("%s is %q, want %q", name, v[name], line)
		}
	}
}

func statOf(tb testing.TB, path string) (st unix.Stat_t) {
	tb.Helper()
	check(tb, unix.Lstat(path, &st))
	return st
}

func viewOf(tb testing.TB, root string) view {
	tb.Helper()
	v := view{}
	check(tb, filepath.WalkDir(root, func(path string, e fs.DirEntry, err error) error {
		if err != nil || path == root {
			return err
		}
		st := statOf(tb, path)
		v[path[len(root)+1:]] = line(st.Mode, st.Uid, st.Gid, contentOf(tb, path, e.Type()))
		for _, name := range slices.Sorted(maps.Keys(extendedOf(tb, path))) {
			v[path[len(root)+1:]] += " +" + name
		}
		return nil
	}))
	return v
}

func contentOf(tb testing.TB, path string, kind fs.FileMode) string {
	tb.Helper()
	switch {
	case kind.IsRegular():
		content, err := os.ReadFile(path)
		check(tb, err)
		return string(content)
	case kind == fs.ModeSymlink:
		target, err := os.Readlink(path)
		check(tb, err)
		return target
	}
	return ""
}

// extendedOf leaves out the label that a host's security module gives to every file.
func extendedOf(tb testing.TB, path string) map[string]string {
	tb.Helper()
	all, buffer := map[string]string{}, make([]byte, 1024)
	size, err := unix.Llistxattr(path, buffer)
	check(tb, err)
	for name := range strings.SplitSeq(string(buffer[:size]), "\x00") {
		if name != "" && name != "security.selinux" {
			size, err := unix.Lgetxattr(path, name, buffer)
			check(tb, err)
			all[name] = string(buffer[:size])
		}
	}
	return all
}

func wantLinked(t *testing.T, root, a, b string) {
	t.Helper()
	if statOf(t, root+"/"+a).Ino != statOf(t, root+"/"+b).Ino {
		t.Errorf("%s and %s are two files", a, b)
	}
}

func openRoot(t *testing.T, path string) int {
	t.Helper()
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	return fd
}

// mount mounts a file system on a directory of the test's.
func mount(t *testing.T, kind, dir, options string) {
	t.Helper()
	if err := unix.Mount(kind, dir, kind, 0, options); err != nil {
		t.Skipf("cannot mount a file system of the type %s: %v", kind, err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// A yard is a directory with a tree and, beside it, a canary that must not change.
type yard struct {
	tree      *Tree
	dir, root string
	before    map[string]string
}

const secret = "canary-secret"

// newYard returns a yard whose tree has the entries.
func newYard(t *testing.T, entries ...entry) *yard {
	t.Helper()
	needRoot(t)
	y := &yard{dir: t.TempDir()}
	y.root = y.dir + "/tree"
	check(t, errors.Join(os.Mkdir(y.root, 0o755), os.Chmod(y.root, 0o755)))
	y.tree = At(openRoot(t, y.root))
	check(t, os.Mkdir(y.dir+"/canary", 0o750))
	check(t, os.WriteFile(y.dir+"/canary/passwd", []byte(secret), 0o600))
	y.before = y.outside(t)
	check(t, y.unpack(t, entries))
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
			if err := y.tree.Apply(bytes.NewReader(tarOf(entries...)), true); err != nil {
				return err
			}
		}
		return nil
	})
}

func (y *yard) outside(tb testing.TB) map[string]string {
	tb.Helper()
	all := map[string]string{}
	check(tb, filepath.WalkDir(y.dir, func(path string, e fs.DirEntry, err error) error {
		if path == y.root {
			return fs.SkipDir
		}
		st := statOf(tb, path)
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
