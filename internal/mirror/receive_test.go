package mirror

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror/mirrortest"
	"github.com/agent-runner/agent-runner/internal/wire"
)

func frame(t wire.Type, payload []byte) []byte {
	var stream bytes.Buffer
	check(wire.NewConn(&stream).Send(t, payload))
	return stream.Bytes()
}

func stepFrame(t wire.Type, e fstree.Entry, sameContent bool) []byte {
	return frame(t, wire.Encode(&header{Entry: Entry{Entry: e, Mode: 0o777}, SameContent: sameContent}))
}

func fileFrames(path string, size int64, offsets ...int64) []byte {
	stream := stepFrame(typeStep, fstree.Entry{Path: path, Kind: fstree.File, Size: size}, false)
	for _, offset := range offsets {
		stream = append(stream, frame(typeData, append(binary.BigEndian.AppendUint64(nil, uint64(offset)), 'x'))...)
	}
	return append(stream, frame(typeEnd, nil)...)
}

const hostileRoom = 4 * fstree.BlockSize

// hostile are streams that must fail, for the tree that besieged makes.
func hostile() map[string][]byte {
	link := func(path string) []byte { return frame(typeLink, []byte(path)) }
	keep := func(path string) []byte {
		return stepFrame(typeStep, fstree.Entry{Path: path, Kind: fstree.File}, true)
	}
	streams := map[string][]byte{
		"up":                   fileFrames("../outside/f", 1, 0),
		"the root":             stepFrame(typeStep, fstree.Entry{Kind: fstree.Dir}, false),
		"through a symlink":    fileFrames("out/f", 1, 0),
		"a mode through one":   keep("out/f"),
		"a link from one":      slices.Concat(link("stolen"), keep("outf")),
		"a link through one":   slices.Concat(link("out/new"), keep("f")),
		"a link up":            slices.Concat(link("../outside/new"), keep("f")),
		"a link to a folder":   slices.Concat(link("l"), stepFrame(typeStep, fstree.Entry{Path: "d", Kind: fstree.Dir}, false)),
		"a link to nothing":    link("l"),
		"a removal up":         stepFrame(typeRemove, fstree.Entry{Path: "../outside/f", Kind: fstree.File}, false),
		"a late removal":       slices.Concat(keep("f"), stepFrame(typeRemove, fstree.Entry{Path: "f", Kind: fstree.File}, false)),
		"a device":             stepFrame(typeStep, fstree.Entry{Path: "dev", Kind: fstree.Special}, false),
		"a negative size":      fileFrames("g", -1),
		"data past the size":   fileFrames("g", 1, 4096),
		"data twice":           fileFrames("g", 1, 0, 0),
		"data at the far end":  fileFrames("g", 1, math.MaxInt64-4095),
		"a byte in each block": fileFrames("g", 1<<20, 0, 4096, 8192, 12288, 16384, 20480),
		"folders on the way":   fileFrames(strings.Repeat("n/", 20)+"g", 0),
	}
	for name := range streams {
		streams[name] = append(streams[name], frame(typeDone, nil)...)
	}
	return streams
}

// besieged gives a stream to a tree with symlinks to a folder beside it, and checks
// what holds whatever the stream is.
func besieged(t *testing.T, stream []byte) error {
	t.Helper()
	both := mirrortest.New(t)
	for _, name := range []string{"outside/f", "root/f", "root/d/f"} {
		both.Write(name, "text")
	}
	check(errors.Join(os.Symlink("../outside", both.Path("root/out")), os.Symlink("../outside/f", both.Path("root/outf"))))
	outside := func() []syscall.Stat_t {
		return []syscall.Stat_t{both.Status(""), both.Status("outside"), both.Status("outside/f")}
	}
	before := outside()
	root := must(fstree.OpenRoot(both.Path("root")))
	defer root.Close()
	err := Receive(wire.NewConn(bytes.NewBuffer(stream)), root, hostileRoom)
	if !slices.Equal(before, outside()) {
		t.Error("something outside the tree has changed")
	}
	space := map[uint64]int64{}
	_ = filepath.WalkDir(both.Path("root"), func(path string, e fs.DirEntry, _ error) error {
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil && e.Type().IsRegular() {
			space[st.Ino] = st.Blocks * 512
		}
		if st.Mode&0o6000 != 0 || strings.HasPrefix(e.Name(), tempPrefix) && !bytes.Contains(stream, []byte(tempPrefix)) {
			t.Errorf("%q is left, with mode %o", path, st.Mode)
		}
		return nil
	})
	var total int64
	for _, bytes := range space {
		total += bytes
	}
	if total > hostileRoom+4*fstree.BlockSize { // what was there, and a block of extents
		t.Errorf("the files take %d bytes", total)
	}
	return err
}

func TestHostileStreamsAreRefused(t *testing.T) {
	for name, stream := range hostile() {
		t.Run(name, func(t *testing.T) {
			if besieged(t, stream) == nil {
				t.Error("it was accepted")
			}
		})
	}
}

func TestAStreamsNamesAreBounded(t *testing.T) {
	stream := bytes.Repeat(frame(typeLink, []byte("l")), fstree.MaxEntries+1)
	if err := besieged(t, stream); !errors.Is(err, fstree.ErrTooMany) {
		t.Errorf("got %v", err)
	}
}

func FuzzReceive(f *testing.F) {
	for _, stream := range hostile() {
		f.Add(stream)
	}
	honest := mirrortest.New(f)
	honest.Shell("mkdir out f; echo x >f/x; ln f/x d; ln -s f/x l; chmod 555 f")
	f.Add(sent(honest, nil))
	since := must(Scan(honest.Root))
	honest.Shell("chmod 700 f; rm -r f out")
	f.Add(sent(honest, since))
	f.Fuzz(func(t *testing.T, stream []byte) { _ = besieged(t, stream) })
}
