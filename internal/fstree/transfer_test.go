package fstree_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/fstree/fstreetest"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

const plenty = 1 << 30

var check = fstreetest.Check

func must[T any](v T, err error) T { return fstreetest.Must(v, err) }

func entriesOf(tree *fstreetest.Tree) (entries []fstree.Entry) {
	check(tree.AsOwner(func(root *fstree.Root) error {
		listing, err := root.List(fstree.Filter{Verbatim: true})
		if err == nil {
			entries = listing.Entries
		}
		return err
	}))
	return entries
}

func neverSame(_, _ *fstree.Entry) bool { return false }

// sent returns the stream that turns a tree with the entries since into the tree from.
func sent(from *fstreetest.Tree, since []fstree.Entry) []byte {
	var stream bytes.Buffer
	conn, plan := wire.NewConn(&stream), fstree.NewPlan(since, entriesOf(from), neverSame)
	check(from.AsOwner(func(root *fstree.Root) error { return fstree.Send(conn, plan, root.Contents) }))
	check(conn.Flush())
	return stream.Bytes()
}

func receive(stream []byte, into *fstreetest.Tree, maxBytes int64) error {
	_, err := fstree.Writer{Root: into.Root, Room: maxBytes, Shared: true}.Receive(wire.NewConn(bytes.NewBuffer(stream)))
	return err
}

// waitForNextTick waits until the stamps of what has been written are trusted.
func waitForNextTick() { time.Sleep(12 * time.Millisecond) }

func TestUnprivileged(t *testing.T) { fstreetest.RerunUnprivileged(t) }

func TestTheReceiverEqualsTheSenderAfterRandomEdits(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			from, into := newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
			for _, edits := range []int{120, 1, 40, 5, 40} {
				from.Edit(r, edits)
				want := from.Describe()
				push(t, from, into)
				into.Expect(t, want)
				from.Expect(t, want)
				if seed%4 == 0 {
					waitForNextTick()
				}
			}
		})
	}
}

func TestAProjectGoesThereAndBack(t *testing.T) {
	host, guest := newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
	python := host.Project()
	push(t, host, guest)
	guest.Expect(t, host.Describe())
	if python {
		if prefix := guest.Shell(`.venv/bin/python -B -c 'import sys; print(sys.prefix)'`); prefix != guest.Path(".venv")+"\n" {
			t.Errorf("the copied environment has the prefix %s", prefix)
		}
	}
	guest.Shell("echo more >>site/pkg/lib.py; chmod -R u+rwx mod locked; rm -r mod locked .venv -f")
	push(t, guest, host)
	host.Expect(t, guest.Describe())
}

// A job's copy is written in place, over what a layer has.
func TestAPlanTurnsAnyTreeIntoAnyOther(t *testing.T) {
	for seed := range uint64(12) {
		r := rand.New(rand.NewPCG(seed, 2))
		from, into := fstreetest.New(t), fstreetest.New(t)
		from.Edit(r, 100)
		into.Edit(r, 100)
		plan := fstree.NewPlan(entriesOf(into), entriesOf(from), neverSame)
		check(from.AsOwner(func(from *fstree.Root) error {
			return fstree.Writer{Root: into.Root, Room: plenty}.Apply(plan, from.Contents)
		}))
		into.Expect(t, from.Describe())
	}
}

func TestAPathLongerThanASystemCallTakesIsSent(t *testing.T) {
	from, into := newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
	bottom := from.Deep(1000, "a-name-of-17-bytes")
	push(t, from, into)
	into.ExpectDeep(t, bottom)
}

func TestNoCopyIsSetuidOrSetgid(t *testing.T) {
	_, guest := replicas(t, "touch f; mkdir d; chmod 6755 f; chmod 3755 d")
	if file, dir := guest.Status("f").Mode&0o7777, guest.Status("d").Mode&0o7777; file != 0o755 || dir != 0o1755 {
		t.Errorf("modes %o and %o", file, dir)
	}
}

func TestOthersWritesSurvive(t *testing.T) {
	host, guest := replicas(t, "mkdir gone kept d; for f in same edited gone/f kept/f d/f; do echo old >$f; done")
	expectNoChanges(t, guest, host)
	guest.Shell("echo guest | tee edited d/f >kept/new; rm -r gone")
	host.Shell("echo host | tee same new >gone/new; rm -r d kept/f; chmod 750 kept")
	push(t, guest, host)
	got := host.Shell("grep -r . . | LC_ALL=C sort; stat -c %a kept")
	if want := "./d/f:guest\n./edited:guest\n./gone/new:host\n./kept/new:guest\n./new:host\n./same:host\n750\n"; got != want {
		t.Errorf("the host has\n%s", got)
	}
}

func TestAConflictStopsNoOtherChange(t *testing.T) {
	host, guest := replicas(t, "mkdir d; touch d/f z")
	since := entriesOf(guest.Tree)
	guest.Shell("echo guest | tee d/f >z")
	host.Shell("rm -r d; echo host >d")
	if err := receive(sent(guest.Tree, since), host.Tree, plenty); !fstree.Gone(err) || host.Text("z") != "guest\n" || host.Text("d") != "host\n" {
		t.Errorf("got %v, and z has %q", err, host.Text("z"))
	}
}

func TestAnEditThatLeavesTheStampIsSeen(t *testing.T) {
	tree := fstreetest.New(t)
	baseline := fstree.Baseline{At: fstree.Now()}
	tree.Write("f", "old")
	was := fstree.Entry{Path: "f", Kind: fstree.File, Hash: must(tree.HashFile("f"))}
	for text, same := range map[string]bool{"old": true, "new": false} {
		tree.Write("f", text)
		is := entriesOf(tree)[0]
		was.Size, was.Stamp, was.MTime = is.Size, is.Stamp, is.MTime // as with a coarse clock
		if got := baseline.SameIn(tree.Root)(&was, &is); got != same {
			t.Errorf("%q is the same as the old text: %v", text, got)
		}
	}
}

func TestOnlyNetGrowthIsBounded(t *testing.T) {
	const full = "yes | head -c 40960 >m; ln m n; ln m o; yes | head -c 40960 >z"
	for script, fits := range map[string]bool{
		"mv z a":                           true,
		"rm o":                             true,
		"echo >z; yes | head -c 32768 >a":  true,
		"echo >z; mkdir a; echo >>m":       true,
		"echo >>z":                         false,
		"mkdir d":                          false,
		"rm z; yes | head -c 40961 >a":     false,
		"cp m m2; rm m; mv m2 m; touch m;": false,
	} {
		host, guest := replicas(t, full)
		guest.Shell(script)
		err := exchange{}.run(guest, host).receiveErr
		if fits && err == nil {
			host.Expect(t, guest.Describe())
		} else if fits || !errors.Is(err, fstree.ErrTooLarge) {
			t.Errorf("%s: %v", script, err)
		}
	}
}

func TestHolesCostNothing(t *testing.T) {
	host, guest := newEnd(fstreetest.New(t)), newEnd(fstreetest.New(t))
	guest.Shell("head -c 1000000 /dev/zero >f; truncate -s 100G f; echo middle >>f; truncate -s 200G f")
	x := exchange{room: 4096}.run(guest, host)
	check(errors.Join(x.sendErr, x.receiveErr))
	expectNoChanges(t, guest, host)
	st, middle := host.Status("f"), host.Shell("dd if=f bs=4096 skip=26214400 count=1 status=none")
	if x.forth.written > 5000 || st.Size != 200<<30 || st.Blocks > 64 || !strings.HasPrefix(middle, "middle") {
		t.Errorf("sent %d bytes for %d in %d blocks", x.forth.written, st.Size, st.Blocks)
	}
}

func TestABrokenStreamTearsNoFile(t *testing.T) {
	host, guest := replicas(t, "mkdir d; echo old >d/f; chmod 555 d")
	before, text := host.Describe(), strings.Repeat("new", 50_000)
	guest.Write("d/f", text)
	for cut := 1; cut < len(text); cut += 9973 {
		if (exchange{room: plenty, forth: tap{limit: cut}}).run(guest, host).receiveErr == nil {
			t.Fatalf("no error for %d bytes", cut)
		}
		host.Expect(t, before)
	}
}

func TestASendThatFailsEndsTheReceive(t *testing.T) {
	from := fstreetest.New(t)
	from.Deep(fstree.MaxPath/255, strings.Repeat("d", 255))
	x := exchange{room: plenty}.run(newEnd(from), newEnd(fstreetest.New(t)))
	if x.sendErr == nil || !strings.Contains(fmt.Sprint(x.receiveErr), "too long") {
		t.Errorf("got %v and %v", x.sendErr, x.receiveErr)
	}
}

func TestSwappedSymlinksLeadNowhere(t *testing.T) {
	model, raced := fstreetest.New(t), fstreetest.New(t)
	model.Swappable()
	fill := sent(model, nil)
	since := entriesOf(model)
	model.Shell("chmod 700 d d/sub; rm -rf d f g")
	removal := sent(model, since)
	defer raced.Swap(t)()
	for range 150 {
		_ = receive(fill, raced, plenty) // it may lose the race, but not leave the tree
		var stream bytes.Buffer
		_ = fstree.NewReplica(raced.Root).Send(newPeer(nil, &stream))
		if bytes.Contains(stream.Bytes(), []byte(fstreetest.Bait)) {
			t.Fatal("a file outside the tree was sent")
		}
		_ = receive(removal, raced, plenty)
	}
}
