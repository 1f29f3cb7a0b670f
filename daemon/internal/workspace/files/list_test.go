package files

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
	"github.com/agent-runner/agent-runner/rpc"
)

// fillDirectory makes empty files, and returns their names in order.
func fillDirectory(t testing.TB, dir string, count int) (names []string) {
	t.Helper()
	fstreetest.Check(os.MkdirAll(dir, 0o755))
	for i := range count {
		names = append(names, fmt.Sprintf("file%06d", i))
		fstreetest.Check(unix.Mknod(filepath.Join(dir, names[i]), unix.S_IFREG|0o644, 0))
	}
	return names
}

// watchReads returns a function that reports whether anybody has read a directory's names since.
func (f *fixture) watchReads(dir string) (wasRead func() bool) {
	f.Helper()
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	f.must(err)
	f.Cleanup(func() { unix.Close(fd) })
	_, err = unix.InotifyAddWatch(fd, f.path(dir), unix.IN_ACCESS)
	f.must(err)
	return func() bool {
		events := make([]byte, 4096)
		n, _ := unix.Read(fd, events) // It fails if there are none.
		for at := 0; at < n; {
			nameBytes := binary.NativeEndian.Uint32(events[at+unix.SizeofInotifyEvent-4:])
			if nameBytes == 0 { // The others are about the directories in it.
				return true
			}
			at += unix.SizeofInotifyEvent + int(nameBytes)
		}
		return false
	}
}

func TestPagingReadsALargeDirectoryOnce(t *testing.T) {
	for _, p := range []rpc.FilesParams{{Path: "a/large", Limit: 100}, {Recursive: true, Limit: 100}} {
		f := newFixture(t, "a/large/file000500.d/x", "", "a/large/.env", "")
		var want []string
		for _, name := range fillDirectory(t, f.path("a/large"), 1500) {
			want = append(want, "a/large/"+name)
		}
		want = slices.Insert(want, 501, "a/large/file000500.d")
		if p.Recursive {
			want = append([]string{"a", "a/large"}, slices.Insert(want, 502, "a/large/file000500.d/x")...)
		}
		first, err := List(t.Context(), f.root, p)
		f.must(err)
		f.must(os.Remove(f.path(want[len(want)-1])))
		p.Cursor, want = first.NextCursor, want[100:len(want)-1]
		wasRead := f.watchReads("a/large")
		for _, forgotten := range []bool{false, true} { // The second use of a cursor is like one after a restart.
			if rest := f.list(p); !slices.Equal(rest, want) {
				t.Errorf("%d further entries, want %d", len(rest), len(want))
			}
			if wasRead() != forgotten {
				t.Errorf("with %+v, the directory was read again: %v", p, !forgotten)
			}
		}
	}
}

func BenchmarkPagingThroughOneDirectory(b *testing.B) {
	for _, count := range []int{5000, 50_000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			dir := b.TempDir()
			fillDirectory(b, dir, count)
			root := fstreetest.Must(fstree.OpenRoot(dir))
			defer root.Close()
			for b.Loop() {
				listed := 0
				for p, more := (rpc.FilesParams{}), true; more; more = p.Cursor != "" {
					page := fstreetest.Must(List(b.Context(), root, p))
					listed, p.Cursor = listed+len(page.Entries), page.NextCursor
				}
				if listed != count {
					b.Fatalf("%d files were listed", listed)
				}
			}
		})
	}
}
