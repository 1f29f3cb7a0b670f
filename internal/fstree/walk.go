package fstree

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Bounds on a Listing.
const (
	MaxEntries   = 1_000_000
	MaxExcluded  = 100
	maxPathBytes = 256 << 20
)

// maxWalkers bounds the threads that list one tree.
const maxWalkers = 8

// ErrTooMany reports a tree that is past those bounds.
var ErrTooMany = fmt.Errorf("more than %d files and directories, or %d MiB of paths", MaxEntries, maxPathBytes>>20)

// A Verdict says what a walk does with an entry.
type Verdict uint8

// The verdicts.
const (
	// Skip leaves the entry out.
	Skip Verdict = iota
	// Exclude leaves the entry out, and names it in Listing.Excluded.
	Exclude
	// Pass walks into a directory, and takes it only if something in it is taken.
	Pass
	// Take takes the entry, and walks into it if it is a directory.
	Take
	// TakeAlone takes the entry, and does not walk into it.
	TakeAlone
)

// A Visitor steers a walk. An error from either function ends it.
type Visitor struct {
	// Visit judges each entry. If it is nil, all are taken.
	Visit func(*Node) (Verdict, error)
	// Unreadable hears of each path that could not be examined or listed. If it is nil, that is an error.
	Unreadable func(path string, cause error) error
	// Parallel lets several threads call the functions, in any order. Without it, the
	// calling goroutine calls them in the order of Compare.
	Parallel bool
	// Choose, if not nil, says which paths in a directory the walk goes on with, and need not call list for them.
	// They are then examined a few at a time, so a walk that ends early costs little. It is not for a parallel walk.
	Choose func(dir string, list func() ([]string, error)) ([]string, error)
}

// chosenAtOnce is how many of the paths from Visitor.Choose are examined together.
const chosenAtOnce = 64

// A Listing is what a walk took from a tree.
type Listing struct {
	Entries  []Entry
	Excluded []string
}

// Walk visits everything beneath the root. What vanishes meanwhile is passed over.
func (r *Root) Walk(v Visitor) (Listing, error) {
	found, err := r.walk(v)
	if err != nil {
		return Listing{}, err
	}
	return found.listing(), nil
}

func (r *Root) walk(v Visitor) (*findings, error) {
	w := walk{Visitor: v, root: r, top: Node{Entry: Entry{Kind: Dir}, verdict: Pass}}
	if v.Parallel {
		w.spare = min(runtime.GOMAXPROCS(0), maxWalkers) - 1
	}
	w.changed.L, w.waiting = &w.mu, []*Node{&w.top}
	w.work()
	w.workers.Wait()
	if w.err != nil {
		return nil, w.err
	}
	found := &findings{top: &w.top, firsts: map[Stamp]string{}}
	found.complete(found.top)
	if found.count > MaxEntries {
		return nil, ErrTooMany
	}
	return found, nil
}

type walk struct {
	Visitor
	root             *Root
	top              Node
	taken, pathBytes atomic.Int64

	mu      sync.Mutex
	changed sync.Cond
	workers sync.WaitGroup
	spare   int     // workers that may still be started
	waiting []*Node // directories yet to be visited, which hold no descriptor meanwhile
	busy    int
	err     error
}

// A walker is what one thread of a walk keeps from one directory to the next.
type walker struct {
	trail
	names nameReader
}

// work explores waiting directories until all are done, or one has failed.
func (w *walk) work() {
	own := &walker{trail: trail{root: w.root}}
	defer own.close()
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.err == nil && len(w.waiting)+w.busy > 0 {
		if len(w.waiting) == 0 {
			w.changed.Wait()
			continue
		}
		dir := w.waiting[len(w.waiting)-1]
		w.waiting, w.busy = w.waiting[:len(w.waiting)-1], w.busy+1
		if len(w.waiting) > 0 && w.spare > 0 {
			w.spare--
			w.workers.Go(w.work)
		}
		w.mu.Unlock()
		err := w.explore(dir, own)
		w.mu.Lock()
		w.busy--
		if w.err == nil {
			w.err = err
		}
		for i := range dir.inside {
			if w.Parallel && dir.inside[i].Kind == Dir {
				w.waiting = append(w.waiting, &dir.inside[i])
			}
		}
		w.changed.Broadcast()
	}
}

// explore visits a directory and what is in it. A parallel walk leaves the directories in it for later.
func (w *walk) explore(dir *Node, own *walker) error {
	inside, chosen, err := w.enter(dir, own)
	if err != nil {
		return err
	}
	if dir.inside, err = w.visitAll(inside, own); err != nil {
		return err
	}
	for paths := range slices.Chunk(chosen, chosenAtOnce) {
		fd, err := w.root.OpenAt(dir.Path, unix.O_PATH|unix.O_DIRECTORY, 0)
		if err != nil {
			return w.unreadable("list", dir.Path, err)
		}
		inside, err = w.examine(dir, fd, paths)
		unix.Close(fd)
		if err == nil {
			inside, err = w.visitAll(inside, own)
		}
		if err != nil {
			return err
		}
		dir.inside = append(dir.inside, inside...)
	}
	return nil
}

// visitAll returns the nodes that the walk has to keep.
func (w *walk) visitAll(inside []Node, own *walker) (_ []Node, err error) {
	kept := 0
	for i := range inside {
		n := &inside[i]
		switch {
		case n.Kind != Dir:
			err = w.visit(n)
		case w.Parallel:
			n.verdict = Take // until it is visited
		default:
			err = w.explore(n, own)
		}
		if err != nil {
			return nil, err
		}
		if n.verdict != Skip && (n.verdict != Pass || len(n.inside) > 0) {
			if kept < i {
				inside[kept] = *n
			}
			kept++
		}
	}
	if kept < len(inside)/2 { // A walk that takes little must not keep the memory of all that it saw.
		return append([]Node(nil), inside[:kept]...), nil
	}
	return inside[:kept], nil
}

// enter visits a directory and, if the verdict says so, describes what is in it or has the visitor choose from that.
func (w *walk) enter(dir *Node, own *walker) (inside []Node, chosen []string, err error) {
	dir.reading = &reading{walker: own, onDemand: w.Choose != nil}
	defer dir.close()
	if dir != &w.top {
		if err := w.visit(dir); err != nil || dir.verdict != Take && dir.verdict != Pass {
			return nil, nil, err
		}
	}
	if w.Choose == nil {
		err = dir.list()
	} else {
		chosen, err = w.Choose(dir.Path, func() ([]string, error) {
			err := dir.list()
			return dir.reading.paths, err
		})
	}
	if err != nil {
		return nil, nil, w.unreadable("list", dir.Path, err)
	}
	dir.holdsDerived = dir != &w.top && (dir.InDerived || dir.Derived())
	if w.Choose == nil {
		inside, err = w.examine(dir, dir.reading.fd, dir.reading.paths)
	}
	return inside, chosen, err
}

// examine describes paths in a directory, on which fd is open.
func (w *walk) examine(dir *Node, fd int, paths []string) ([]Node, error) {
	inside := make([]Node, 0, len(paths))
	for _, path := range paths {
		inside = append(inside, Node{Entry: Entry{Path: path}, InDerived: dir.holdsDerived})
		n := &inside[len(inside)-1]
		var err error = unix.ENAMETOOLONG
		if len(path) <= MaxShortPath || ValidPath(path) {
			err = w.root.withRights(dir.Path, 0o100, func() error { return n.stat(fd, n.Name()) })
		}
		if err == nil {
			continue
		}
		inside = inside[:len(inside)-1]
		if err := w.unreadable("stat", path, err); err != nil {
			return nil, err
		}
	}
	return inside, nil
}

func (w *walk) visit(n *Node) (err error) {
	n.verdict = Take
	if w.Visit != nil {
		n.verdict, err = w.Visit(n)
	}
	if n.verdict >= Take && (w.taken.Add(1) > MaxEntries || w.pathBytes.Add(int64(len(n.Path))) > maxPathBytes) {
		return ErrTooMany
	}
	return err
}

func (w *walk) unreadable(op, path string, cause error) error {
	if Gone(cause) {
		return nil
	}
	cause = failed(op, path, cause)
	if w.Unreadable == nil {
		return cause
	}
	return w.Unreadable(path, cause)
}
