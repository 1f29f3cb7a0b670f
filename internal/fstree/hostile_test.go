package fstree_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// streamOf is what Send makes of entries that no honest tree has. Each file has the given content.
func streamOf(action fstree.Action, content string, entries ...fstree.Entry) []byte {
	return streamOfPlan(&fstree.Plan{Entries: entries, Actions: slices.Repeat([]fstree.Action{action}, len(entries))}, content)
}

func streamOfPlan(plan *fstree.Plan, content string) []byte {
	var stream bytes.Buffer
	conn := wire.NewConn(&stream)
	check(fstree.Send(conn, plan, func(paths []string, use func(int, io.Reader) error) error {
		for i := range paths {
			check(use(i, strings.NewReader(content)))
		}
		return nil
	}))
	check(conn.Flush())
	return stream.Bytes()
}

const hostileRoom = 4 * fstree.BlockSize

// hostile are streams that must fail, for the tree that besieged makes.
func hostile() map[string][]byte {
	file := func(path string) fstree.Entry { return fstree.Entry{Path: path, Kind: fstree.File, Mode: 0o6777} }
	made := func(e fstree.Entry) []byte { return streamOf(fstree.Make, "x", e) }
	link := func(path, first string) []byte { return made(fstree.Entry{Path: path, Kind: fstree.File, Link: first}) }
	return map[string][]byte{
		"up":                     made(file("../outside/f")),
		"the root":               made(fstree.Entry{Kind: fstree.Dir}),
		"through a symlink":      made(file("out/f")),
		"a mode through one":     streamOf(fstree.SetMode, "", file("out/f")),
		"a mode at one":          streamOf(fstree.SetMode, "", file("outf")),
		"a link from one":        link("stolen", "outf"),
		"a link from beyond one": link("stolen", "out/f"),
		"a link from above":      link("stolen", "../outside/f"),
		"a link through one":     link("out/new", "f"),
		"a link up":              link("../outside/new", "f"),
		"a link to a directory":  link("l", "d"),
		"a link to nothing":      link("l", "none"),
		"a removal up":           streamOfPlan(&fstree.Plan{Removals: []fstree.Entry{file("../outside/f")}}, ""),
		"a device":               made(fstree.Entry{Path: "dev", Kind: fstree.Special}),
		"an owner":               made(fstree.Entry{Path: "g", Kind: fstree.File, Attributes: &fstree.Attributes{}}),
		"a negative size":        made(fstree.Entry{Path: "g", Kind: fstree.File, Size: -1}),
		"a byte in each block":   streamOf(fstree.Make, strings.Repeat("x"+string(make([]byte, 2*fstree.BlockSize)), 6), file("g")),
		"directories on the way": made(file(strings.Repeat("n/", 20) + "g")),
	}
}

// besieged gives a stream to a Writer and to a Replica. It returns nil if either accepts the stream.
func besieged(t *testing.T, stream []byte) error {
	t.Helper()
	err := besiege(t, stream, func(root *fstree.Root) error {
		_, err := fstree.Writer{Root: root, Room: hostileRoom, Shared: true}.Receive(wire.NewConn(bytes.NewBuffer(stream)))
		return err
	})
	replicaErr := besiege(t, stream, func(root *fstree.Root) error { return receiveFrom(stream, fstree.NewReplica(root), hostileRoom) })
	if replicaErr == nil {
		return nil
	}
	return err
}

// besiege receives a stream into a tree with symlinks to a directory beside it, and checks
// what holds whatever the stream is.
func besiege(t *testing.T, stream []byte, receive func(*fstree.Root) error) error {
	t.Helper()
	both := fstreetest.New(t)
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
	err := receive(root)
	const tempPrefix = ".agent-runner-new-"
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
	stream := streamOfPlan(&fstree.Plan{Removals: slices.Repeat([]fstree.Entry{{Path: "l", Kind: fstree.File}}, fstree.MaxEntries+1)}, "")
	if err := besieged(t, stream); !errors.Is(err, fstree.ErrTooMany) {
		t.Errorf("got %v", err)
	}
}

func FuzzReceive(f *testing.F) {
	for _, stream := range hostile() {
		f.Add(stream)
	}
	honest := fstreetest.New(f)
	honest.Shell("mkdir out f; echo x >f/x; ln f/x d; ln -s f/x l; chmod 555 f")
	f.Add(sent(honest, nil))
	since := entriesOf(honest)
	honest.Shell("chmod 700 f; rm -r f out")
	f.Add(sent(honest, since))
	f.Fuzz(func(t *testing.T, stream []byte) { _ = besieged(t, stream) })
}
