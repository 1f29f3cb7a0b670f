package blocks

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestExtentsAreWhatWasLastSetAtEachPlace(t *testing.T) {
	const places, step = 200, 1 << 20
	random := rand.New(rand.NewPCG(1, 2))
	all, want := extents{}, make([]layerID, places)
	for range 3000 {
		start := random.IntN(places)
		end, layer := start+1+random.IntN(min(90, places-start)), layerID(random.IntN(4))
		all.set(extent{int64(start) * step, int64(end) * step, layer})
		for i := start; i < end; i++ {
			want[i] = layer
		}
		var got []layerID
		for _, e := range all.split(0, places*step) {
			got = append(got, slices.Repeat([]layerID{e.Layer}, int((e.End-e.Start)/step))...)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
}

func openStore(t *testing.T) *Store {
	t.Helper()
	if os.Geteuid() != 0 || Obstacle() != nil {
		t.Skip("needs root and /dev/fuse")
	}
	s := NewStore(t.TempDir(), slog.New(slog.DiscardHandler))
	t.Cleanup(s.Close)
	return s
}

// A family is a store with files that have come from one another, and what each should hold.
type family struct {
	*Store
	t     *testing.T
	names []string
	want  map[string][]byte
}

const fileSize = 64 * blockSize

func newFamily(t *testing.T) *family {
	t.Helper()
	f := &family{Store: openStore(t), t: t, names: []string{"first"}, want: map[string][]byte{"first": make([]byte, fileSize)}}
	check(t, f.Create("first", fileSize, nil))
	return f
}

func (f *family) with(name string, use func(*os.File)) {
	f.t.Helper()
	file, err := f.Open(f.t.Context(), name)
	check(f.t, err)
	defer file.Close()
	use(file)
	check(f.t, file.Sync())
}

func (f *family) write(name string, data []byte, offset int) {
	f.t.Helper()
	f.with(name, func(file *os.File) {
		_, err := file.WriteAt(data, int64(offset))
		check(f.t, err)
	})
	copy(f.want[name][offset:], data)
}

func (f *family) copy(from, to string) {
	f.t.Helper()
	check(f.t, f.Copy(f.t.Context(), from, to))
	f.names, f.want[to] = append(f.names, to), bytes.Clone(f.want[from])
}

func (f *family) verify(name string) {
	f.t.Helper()
	f.with(name, func(file *os.File) {
		got := make([]byte, fileSize)
		_, err := file.ReadAt(got, 0)
		check(f.t, err)
		if !bytes.Equal(got, f.want[name]) {
			f.t.Fatalf("%s does not hold what was written to it", name)
		}
	})
}

// restart has all files read from the disk again, by a new server.
func (f *family) restart() {
	f.Close()
	f.Store = NewStore(string(f.dir), slog.New(slog.DiscardHandler))
	f.t.Cleanup(f.Close)
}

func TestCopiesHoldWhatWasWrittenToEachAndNothingElse(t *testing.T) {
	f, random := newFamily(t), rand.New(rand.NewPCG(3, 4))
	for step := range 600 {
		at := random.IntN(len(f.names))
		name, offset := f.names[at], random.IntN(fileSize)
		length := 1 + random.IntN(min(5*blockSize, fileSize-offset))
		switch kind := random.IntN(20); {
		case kind < 9:
			f.write(name, bytes.Repeat([]byte{byte(1 + step%255)}, length), offset)
		case kind < 11:
			f.with(name, func(file *os.File) {
				check(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(length)))
			})
			clear(f.want[name][offset:][:length])
		case kind < 15:
			f.copy(name, fmt.Sprint("copy", step))
		case kind < 18 && len(f.names) > 1:
			check(t, f.Remove(name))
			f.names = slices.Delete(f.names, at, at+1)
		case kind == 18:
			f.restart()
		}
		f.verify(f.names[random.IntN(len(f.names))])
	}
	f.restart()
	for _, name := range f.names {
		f.verify(name)
	}
	check(t, f.Remove(f.names...))
	f.Close()
	if left, _ := os.ReadDir(f.dir.layers()); len(left) > 0 {
		t.Errorf("%d layers are left", len(left))
	}
}

func TestAnAmendmentReadsItsOwnWritesAndIsMadeOnlyIfItSucceeds(t *testing.T) {
	f, random := newFamily(t), rand.New(rand.NewPCG(5, 6))
	f.write("first", bytes.Repeat([]byte{1}, fileSize/2), 0)
	for round := range 20 {
		f.copy("first", fmt.Sprint("copy", round))
		want, outcome := bytes.Clone(f.want["first"]), []error{errors.New("given up"), nil}[round%2]
		held, err := f.Open(t.Context(), "first")
		check(t, err)
		err = f.Amend("first", func(file *os.File) error {
			for range 30 {
				offset := random.IntN(fileSize)
				data := bytes.Repeat([]byte{byte(random.Int())}, 1+random.IntN(min(5*blockSize, fileSize-offset)))
				_, errWrite := file.WriteAt(data, int64(offset))
				copy(want[offset:], data)
				offset = random.IntN(fileSize - len(data))
				_, errRead := file.ReadAt(data, int64(offset))
				check(t, errors.Join(errWrite, errRead, file.Sync()))
				if !bytes.HasPrefix(want[offset:], data) {
					t.Fatal("the amendment does not hold what was written to it")
				}
			}
			return outcome
		})
		check(t, held.Close())
		if !errors.Is(err, outcome) {
			t.Fatalf("got %v, want %v", err, outcome)
		}
		if outcome == nil {
			f.want["first"] = want
		}
		f.verify("first")
	}
	f.restart()
	for _, name := range f.names {
		f.verify(name)
	}
}

func TestAnAmendmentThatTheHostHasNoRoomForChangesNothing(t *testing.T) {
	f := &family{Store: openStore(t), t: t, want: map[string][]byte{"first": make([]byte, fileSize)}}
	check(t, unix.Mount("small", string(f.dir), "tmpfs", 0, fmt.Sprint("size=", fileSize/2)))
	defer func() { check(t, unix.Unmount(string(f.dir), unix.MNT_DETACH)) }()
	check(t, f.Create("first", fileSize, nil))
	f.write("first", []byte("borrowed"), blockSize)
	f.copy("first", "copy")
	f.write("first", []byte("its own"), 0)
	f.with("first", func(*os.File) {
		err := f.Amend("first", func(file *os.File) (err error) {
			for offset := int64(0); offset < fileSize && err == nil; offset += blockSize {
				_, err = file.WriteAt([]byte("amended"), offset)
			}
			check(t, errors.Join(err, file.Sync()))
			return nil
		})
		if !errors.Is(err, unix.ENOSPC) {
			t.Errorf("got %v, want ENOSPC", err)
		}
	})
	f.verify("first")
}

func TestCopiesCountWhatTheyShareOnce(t *testing.T) {
	f := newFamily(t)
	f.write("first", bytes.Repeat([]byte{1}, 10*blockSize), 0)
	f.copy("first", "a")
	f.write("first", bytes.Repeat([]byte{2}, 2*blockSize), 0)
	f.copy("first", "b")
	for want, names := range map[int64][]string{10: {"b"}, 12: {"a", "b"}} {
		if got, err := f.Borrowed(names); err != nil || got != want*blockSize {
			t.Errorf("%v borrow %d bytes (%v), want %d blocks", names, got, err, want)
		}
	}
}

func TestAFileTakesNoRoomBeyondItsSize(t *testing.T) {
	newFamily(t).with("first", func(file *os.File) {
		if err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, fileSize+1); !errors.Is(err, unix.EFBIG) {
			t.Errorf("got %v", err)
		}
	})
}

func TestAFileIsWholeAfterACrashInAWriteOrASeal(t *testing.T) {
	for name, crash := range map[string]func(*family){
		"half a record": func(f *family) {
			table, err := os.OpenFile(f.dir.table("first"), os.O_WRONLY|os.O_APPEND, 0)
			check(f.t, err)
			defer table.Close()
			_, err = table.Write(appendRecords(nil, extent{0, fileSize, 0})[:recordSize-1])
			check(f.t, err)
		},
		"a draft that is the head too": func(f *family) { check(f.t, os.Link(f.dir.head("first"), f.dir.head("first")+draftSuffix)) },
		"a layer that no table names":  func(f *family) { check(f.t, os.Link(f.dir.head("first"), f.dir.layer(newLayerID()))) },
		"a head that is still the newest layer": func(f *family) {
			f.copy("first", "second")
			f.restart()
			table, err := readTable(f.dir.table("first"))
			check(f.t, err)
			check(f.t, os.Remove(f.dir.head("first")))
			check(f.t, os.Link(f.dir.layer(table.newest), f.dir.head("first")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFamily(t)
			f.write("first", bytes.Repeat([]byte{1}, 8*blockSize), 0)
			f.copy("first", "copy")
			f.write("first", []byte("after the copy"), 100)
			f.restart()
			crash(f)
			f.write("first", []byte("after the crash"), 200)
			f.write("first", []byte("in another block"), 3*blockSize)
			f.copy("first", "last")
			check(t, f.dir.collect())
			f.restart()
			for _, name := range f.names {
				f.verify(name)
			}
		})
	}
}
