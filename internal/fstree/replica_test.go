package fstree_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// An end is a tree and its Replica.
type end struct {
	*fstreetest.Tree
	replica *fstree.Replica
}

func newEnd(tree *fstreetest.Tree) end { return end{tree, fstree.NewReplica(tree.Root)} }

// replicas returns a tree that a script has filled, and a copy of it.
func replicas(t *testing.T, script string) (host, guest end) {
	t.Helper()
	host, guest = newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
	host.Shell(script)
	push(t, host, guest)
	return host, guest
}

// A tap counts what is written to a socket, and calls a function at a limit. Without a function it cuts the socket.
type tap struct {
	io.ReadWriteCloser
	written, limit int
	atLimit        func()
}

func (c *tap) Write(p []byte) (int, error) {
	left := c.limit - c.written
	c.written += len(p)
	switch {
	case c.limit == 0 || left < 0 || len(p) < left:
	case c.atLimit != nil:
		c.atLimit()
	default:
		n, _ := c.ReadWriteCloser.Write(p[:left-1])
		c.Close()
		return n, io.ErrClosedPipe
	}
	return c.ReadWriteCloser.Write(p)
}

// An exchange is one Send and its Receive.
type exchange struct {
	room                int64
	forth, back         tap
	sendErr, receiveErr error
}

func (x exchange) run(from, to end) exchange {
	ours, theirs, err := wire.Pair()
	check(err)
	x.forth.ReadWriteCloser, x.back.ReadWriteCloser = ours, theirs
	var sender sync.WaitGroup
	sender.Go(func() {
		defer ours.Close()
		x.sendErr = from.replica.Send(wire.NewConn(&x.forth))
	})
	x.receiveErr = to.replica.Receive(wire.NewConn(&x.back), x.room)
	theirs.Close()
	sender.Wait()
	return x
}

// push makes an exchange in which nothing but a conflict may go wrong.
func push(t testing.TB, from, to end) {
	t.Helper()
	x := exchange{room: plenty}.run(from, to)
	if x.sendErr != nil || x.receiveErr != nil && !fstree.Gone(x.receiveErr) {
		t.Fatalf("Send returned %v, and Receive %v", x.sendErr, x.receiveErr)
	}
}

// converge makes one exchange each way. The trees must then be equal, and have nothing more to send.
func converge(t *testing.T, first, second end) {
	t.Helper()
	push(t, first, second)
	push(t, second, first)
	first.Expect(t, second.Describe())
	expectNoChanges(t, first, second)
	expectNoChanges(t, second, first)
}

func expectNoChanges(t *testing.T, from, to end) {
	t.Helper()
	const entrySize = 78
	if x := (exchange{}).run(from, to); x.sendErr != nil || x.forth.written >= entrySize {
		t.Fatalf("no change takes %d bytes: %v", x.forth.written, x.sendErr)
	}
}

func (e end) expectTexts(t *testing.T, want string) {
	t.Helper()
	if got := strings.Join(strings.Fields(e.Shell("grep -r . | uniq | LC_ALL=C sort")), " "); got != want {
		t.Fatalf("the tree has %q, not %q", got, want)
	}
}

func TestReplicasMergeTheirChanges(t *testing.T) {
	const start = "mkdir d; echo old | tee f g d/f >l; ln l m"
	for name, c := range map[string]struct{ guest, host, want string }{
		"other files":                  {"echo guest >f", "echo host >g", "d/f:old f:guest g:host l:old m:old"},
		"one file":                     {"echo guest >f", "echo host >f", "d/f:old f:guest g:old l:old m:old"},
		"a removal and an edit":        {"rm f", "echo host >f", "d/f:old g:old l:old m:old"},
		"an edit and a removal":        {"echo guest >d/f", "rm -r d", "d/f:guest f:old g:old l:old m:old"},
		"a removal around a new file":  {"rm -r d", "echo host >d/new", "d/new:host f:old g:old l:old m:old"},
		"a mode and an edit":           {"chmod 500 f", "echo host >f", "d/f:old f:host g:old l:old m:old"},
		"an edit beneath a file":       {"echo guest | tee d/f >g", "rm -r d; echo host >d", "d/f:guest f:old g:guest l:old m:old"},
		"a move beneath a file":        {"mkdir n; mv f n", "echo host >n", "d/f:old g:old l:old m:old n/f:old"},
		"a link beneath a file":        {"mkdir n; ln f n", "echo host >n", "d/f:old f:old g:old l:old m:old n/f:old"},
		"a time and a removal":         {"touch l", "rm l", "d/f:old f:old g:old m:old"},
		"a file over a directory":      {"rm -r d; echo guest >d", "echo host >d/f", "d:guest f:old g:old l:old m:old"},
		"a first name is removed":      {"rm l", "echo host >m", "d/f:old f:old g:old m:host"},
		"a first name is replaced":     {"echo guest >n; mv n l", "echo host >m", "d/f:old f:old g:old l:guest m:host"},
		"a link to a removed file":     {"ln f n", "rm f", "d/f:old f:old g:old l:old m:old n:old"},
		"an edit keeps size and time":  {"cp -p f n; echo new >f; touch -r n f; rm n", "", "d/f:old f:new g:old l:old m:old"},
		"both make the same directory": {"mkdir n; echo guest >n/a", "mkdir n; echo host >n/b", "d/f:old f:old g:old l:old m:old n/a:guest n/b:host"},
	} {
		t.Run(name, func(t *testing.T) {
			host, guest := replicas(t, start)
			guest.Shell(c.guest)
			host.Shell(c.host)
			converge(t, guest, host)
			host.expectTexts(t, c.want)
		})
	}
}

func TestAnEarlierCopyIsReplaced(t *testing.T) {
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 0))
		host, guest := replicas(t, "mkdir d; echo one >d/f; ln d/f g")
		host.Edit(r, 30)
		guest.Edit(r, 30)
		want := host.Describe()
		converge(t, newEnd(host.Tree), end{guest.Tree, fstree.NewReplicaOver(guest.Root)})
		host.Expect(t, want)
	}
}

func TestNothingOfAnEarlierCopyIsSentBack(t *testing.T) {
	host, guest := replicas(t, "echo old >a; ln a b; echo old >gone")
	host.Shell("yes new | head -c 100K >a")
	want := slices.DeleteFunc(host.Describe(), func(line string) bool { return strings.Contains(line, "gone") })
	host, guest = newEnd(host.Tree), end{guest.Tree, fstree.NewReplicaOver(guest.Root)}
	x := exchange{room: 8 << 10}.run(host, guest)
	if !errors.Is(x.sendErr, fstree.ErrTooLarge) {
		t.Fatalf("a file that does not fit gives %v", x.sendErr)
	}
	host.Shell("rm gone")
	converge(t, guest, host)
	host.Expect(t, want)
}

func TestAReplicaSendsNothingBack(t *testing.T) {
	host, guest := newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
	host.Project()
	for _, script := range []string{
		"echo x >s; truncate -s 10G s; echo y >>s; truncate -s 20G s",
		"rm s; ln store/lib.py a", "rm a", "chmod 600 store/lib.py", "touch store/lib.py", "mv store moved", "chmod 4755 .git/HEAD",
	} {
		host.Shell(script)
		push(t, host, guest)
		for _, x := range []exchange{exchange{}.run(guest, host), exchange{}.run(host, guest)} {
			if x.sendErr != nil || x.forth.written+x.back.written > 70 {
				t.Errorf("after %q, no change takes %d bytes: %v", script, x.forth.written+x.back.written, x.sendErr)
			}
		}
	}
}

func TestAnEditDuringAnExchangeIsSentByTheNext(t *testing.T) {
	for name, c := range map[string]struct{ guest, host, want string }{
		"at the receiver":    {"", "echo host >other", "a:y other:host z:guest"},
		"to a listed file":   {"echo longer text | tr ' ' - >z", "", "a:y other:old z:longer-text"},
		"to a file sent":     {"echo later >a", "", "a:later other:old z:guest"},
		"a file vanishes":    {"rm z", "", "a:y other:old"},
		"its kind changes":   {"rm z; mkdir z; echo in >z/f", "", "a:y other:old z/f:in"},
		"to an unsent file":  {"echo new >other", "", "a:y other:new z:guest"},
		"a new file arrives": {"echo guest >b", "echo host >c", "a:y b:guest c:host other:old z:guest"},
	} {
		t.Run(name, func(t *testing.T) {
			host, guest := replicas(t, "echo old | tee other >z")
			guest.Shell("yes | head -c 60000 >a; echo guest >z")
			x := exchange{room: plenty, forth: tap{limit: 1000, atLimit: func() { guest.Shell(c.guest); host.Shell(c.host) }}}.run(guest, host)
			check(errors.Join(x.sendErr, x.receiveErr))
			converge(t, host, guest)
			host.expectTexts(t, c.want)
		})
	}
}

func TestAReplicaSeesEveryWriteThroughAMapping(t *testing.T) {
	for _, parent := range []string{t.TempDir(), "/dev/shm"} {
		if unix.Access(parent, unix.W_OK) != nil {
			continue
		}
		host, guest := newEnd(fstreetest.New(t)), newEnd(fstreetest.In(t, parent))
		host.Write("f", "old")
		push(t, host, guest)
		f := must(os.OpenFile(guest.Path("f"), os.O_RDWR, 0))
		page := must(unix.Mmap(int(f.Fd()), 0, 3, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
		for _, text := range []string{"one", "two", "six", "ten"} {
			copy(page, text)
			waitForNextTick()
			push(t, guest, host)
			host.expectTexts(t, "f:"+text)
		}
		check(errors.Join(unix.Munmap(page), f.Close()))
	}
}

func TestWhatIsLeftOutIsSentAgain(t *testing.T) {
	const start, large = "yes old | head -c 40960 >l; ln l m; yes z | head -c 40960 >z", "yes new | head -c 200000 "
	for script, fits := range map[string]bool{
		"mv z a":                             true,
		"echo >z; yes | head -c 32768 >a":    true,
		"echo >z; mkdir a; ln l a/n":         true,
		large + ">a":                         false,
		large + ">l":                         false,
		"rm l;" + large + ">m":               false,
		"mkdir -m 700 d; mv z d; touch d/f":  false,
		"rm z; mkdir z;" + large + ">z/f":    false,
		"rm m; chmod 600 l;" + large + " >m": false,
	} {
		t.Run(script, func(t *testing.T) {
			host, guest := replicas(t, start)
			guest.Shell(script)
			want := guest.Describe()
			x := exchange{}.run(guest, host)
			for _, err := range []error{x.sendErr, x.receiveErr} {
				if _, leftOut := errors.AsType[*fstree.LeftOut](err); fits && err != nil || !fits && !leftOut {
					t.Fatalf("got %v", err)
				}
			}
			converge(t, host, guest)
			host.Expect(t, want)
		})
	}
}

func TestAChangeWhoseReportWasLostIsNotRepeated(t *testing.T) {
	host, guest := replicas(t, "echo old | tee f >g")
	guest.Shell("echo guest >f; rm g")
	const inTheLastReport = 15
	if x := (exchange{room: plenty, back: tap{limit: inTheLastReport}}).run(guest, host); x.sendErr == nil {
		t.Fatal("the report arrived")
	}
	host.expectTexts(t, "f:guest")
	host.Shell("echo later | tee f >g")
	converge(t, guest, host)
	host.expectTexts(t, "f:later g:later")
}

const seeds = 8

// troubled returns an exchange that may be cut in either direction, or lack room.
func troubled(r *rand.Rand) exchange {
	x := exchange{room: plenty}
	switch r.IntN(5) {
	case 0, 1:
		x.forth.limit = 1 + r.IntN(1<<(4+r.IntN(14)))
	case 2:
		x.back.limit = 1 + r.IntN(25)
	case 3:
		x.room = r.Int64N(20_000)
	}
	return x
}

func TestTroubledExchangesLoseNothing(t *testing.T) {
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 3))
			ends := [2]end{newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))}
			for range 5 {
				editor := ends[r.IntN(2)]
				var want []string
				for range 4 {
					editor.Edit(r, r.IntN(40))
					want = editor.Describe()
					for range 2 {
						i := r.IntN(2)
						troubled(r).run(ends[i], ends[1-i])
					}
					editor.Expect(t, want)
				}
				i := r.IntN(2)
				converge(t, ends[i], ends[1-i])
				editor.Expect(t, want)
			}
		})
	}
}

func TestReplicasConvergeAfterConcurrentEdits(t *testing.T) {
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 4))
			host, guest := replicas(t, "mkdir a b")
			ends := [2]end{host, guest}
			for round := range uint64(4) {
				var stopped atomic.Bool
				var writer sync.WaitGroup
				writer.Go(func() { scribble(guest, rand.New(rand.NewPCG(seed, round)), &stopped) })
				for range 6 {
					host.Edit(r, r.IntN(20))
					i := r.IntN(2)
					x := troubled(r).run(ends[i], ends[1-i])
					whole := x.forth.limit+x.back.limit == 0 && x.room == plenty
					// An unprivileged end can lose a race against a chmod.
					if whole && os.Geteuid() == 0 && (x.sendErr != nil || x.receiveErr != nil && !fstree.Gone(x.receiveErr)) {
						t.Errorf("Send returned %v, and Receive %v", x.sendErr, x.receiveErr)
					}
				}
				stopped.Store(true)
				writer.Wait()
				host.Edit(r, 30)
				guest.Edit(r, 30)
				i := r.IntN(2)
				converge(t, ends[i], ends[1-i])
			}
		})
	}
}

// scribble edits a tree until it is stopped. Unlike Edit, it neither waits at a FIFO nor follows a symlink out of the
// tree if a Receive puts one in its way.
func scribble(e end, r *rand.Rand, stopped *atomic.Bool) {
	root := must(os.OpenRoot(e.Dir))
	defer root.Close()
	pick := func() string { return []string{"a", "b", "a/a", "a/b", "b/a", "a/a/b", "a.b"}[r.IntN(7)] }
	for !stopped.Load() {
		switch r.IntN(8) {
		case 0, 1:
			_ = root.Mkdir(pick(), 0o755)
		case 2:
			_ = root.Remove(pick())
		case 3:
			_ = root.Rename(pick(), pick())
		case 4:
			_ = root.Link("a.b", pick())
		default:
			if f, err := root.OpenFile(pick(), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NONBLOCK, 0o644); err == nil {
				_, _ = f.Write(bytes.Repeat([]byte{byte(r.IntN(3))}, r.IntN(3)*5000))
				f.Close()
			}
		}
	}
}

// newPeer returns a connection to a peer that reports having sent nothing yet, and then sends a stream.
func newPeer(stream []byte, received io.Writer) *wire.Conn {
	const typeReport, fields = 14, 6
	var hello bytes.Buffer
	check(wire.NewConn(&hello).Send(typeReport, make([]byte, fields)))
	return wire.NewConn(struct {
		io.Reader
		io.Writer
	}{io.MultiReader(&hello, bytes.NewReader(stream)), received})
}

// receiveFrom gives a Replica a plan's stream.
func receiveFrom(stream []byte, into *fstree.Replica, room int64) error {
	return into.Receive(newPeer(stream, io.Discard), room)
}

func TestAHostilePeerCannotFillAReplicasMemory(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	host := newEnd(fstreetest.New(t))
	padding := fstree.Entry{Path: strings.Repeat("x/", 2000) + "x", Kind: fstree.Dir}
	before := heap()
	for i := range 200 { // Each exchange leaves one short name, from a frame of 60 KB.
		entries := append([]fstree.Entry{{Path: fmt.Sprint(i), Kind: fstree.Symlink, Target: "t"}}, slices.Repeat([]fstree.Entry{padding}, 15)...)
		actions := append([]fstree.Action{fstree.Make}, make([]fstree.Action, 15)...)
		check(receiveFrom(streamOfPlan(&fstree.Plan{Entries: entries, Actions: actions}, ""), host.replica, plenty))
	}
	if grown := heap() - before; grown > 1<<20 {
		t.Errorf("the heap has grown by %d bytes", grown)
	}
	runtime.KeepAlive(host)
}
