package rootfs

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func packed(t *testing.T, path string, without ...string) []byte {
	t.Helper()
	var layer bytes.Buffer
	check(t, PackDir(&layer, path, without...))
	return layer.Bytes()
}

func TestPackDirIsTheSameForTheSameTree(t *testing.T) {
	longTarget := strings.Repeat("t", unix.PathMax-1)
	entries := []entry{
		dir("d").WithOwner(1, 2), file("d/f", "x").WithMode(0o750).WithOwner(3, 4), file("\xff", "y").WithExtended(capabilities, netRaw).WithExtended("user.note", "x"),
		symlink("link", longTarget), special(tar.TypeFifo, "pipe", ""), dir("empty"),
	}
	pack := func(entries ...entry) []byte {
		y := newYard(t, append(entries, hardlink("hard", "d/f"))...)
		check(t, unix.Mknod(y.root+"/socket", unix.S_IFSOCK, 0))
		return packed(t, y.root)
	}
	first, y := pack(entries...), newYard(t)
	check(t, y.confine(t, func() error { return y.tree.Apply(bytes.NewReader(first), true) }))
	viewOf(t, y.root).mustBe(t, view{
		"d": "dir 755 1:2", "d/f": "file 750 3:4 x", "hard": "file 750 3:4 x", "\xff": plainFile + "y +security.capability",
		"link": plainLink + longTarget, "pipe": "pipe 644 0:0", "empty": ordinaryDir,
	})
	wantLinked(t, y.root, "d/f", "hard")
	slices.Reverse(entries)
	if !bytes.Equal(pack(entries...), first) {
		t.Error("the same tree gives another tar")
	}
}

func TestPackDirLeavesOutMountsAndTheGivenDirectories(t *testing.T) {
	y := newYard(t, file("f", "x"), file("mnt/hidden", ""), file("store/f", ""), symlink("alias", "store"))
	mount(t, "tmpfs", y.root+"/mnt", "")
	check(t, os.WriteFile(y.root+"/mnt/f", nil, 0o600))
	wantNames(t, packed(t, y.root, y.root+"/alias", y.root+"/missing"), "alias", "f", "mnt/")
	wantNames(t, packed(t, y.root+"/store", y.root+"/store"))
}

// A meddler calls its function for each write.
type meddler func() error

func (m meddler) Write(p []byte) (int, error) { return len(p), m() }

func TestPackDirRefusesAFileThatChanges(t *testing.T) {
	const size = 4 * bufferBytes
	for _, newSize := range []int64{size / 2, size * 2} {
		root := t.TempDir()
		check(t, os.WriteFile(root+"/f", make([]byte, size), 0o600))
		wantError(t, PackDir(meddler(func() error { return os.Truncate(root+"/f", newSize) }), root), `"f": it changed while it was read`)
	}
}

func TestTreeDeeperThanAnyPathIsNotPacked(t *testing.T) {
	half := strings.Repeat(strings.Repeat("d", 200)+"/", 11)
	y := newYard(t, symlink("l", half), file("l/"+half+"f", ""))
	wantError(t, PackDir(io.Discard, y.root), "file name too long")
	wantError(t, y.tree.Diff(io.Discard, NoTree, nil), "file name too long")
}
