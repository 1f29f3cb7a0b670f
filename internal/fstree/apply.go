package fstree

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"

	"golang.org/x/sys/unix"
)

// ErrTooLarge reports that a tree would grow by more than Writer.Room.
var ErrTooLarge = errors.New("the files take more space than is allowed")

// LeftOut is the error for the entries that did not fit into a shared tree. It wraps ErrTooLarge.
type LeftOut struct {
	Count int
	First string
}

func (e *LeftOut) Error() string {
	return fmt.Sprintf("%d entries did not fit, first %q", e.Count, e.First)
}

func (e *LeftOut) Unwrap() error { return ErrTooLarge }

// Unbounded is the value of Writer.Room that leaves the file system as the only limit.
const Unbounded = math.MaxInt64 / 2

// A Writer executes plans in a tree, and leaves the rest of the tree alone. It writes zeros as holes, and never changes
// the mode of the root.
type Writer struct {
	Root *Root
	// Room is how many bytes the tree may grow by. It counts whole blocks, so holes are free.
	Room int64
	// Shared says that other processes use the tree meanwhile. Each file is then replaced atomically, and a directory
	// is removed only if it is empty. An entry that does not fit is skipped, and the error is a *LeftOut. An entry that
	// a concurrent change has made impossible is skipped too, and the error satisfies Gone.
	Shared bool
	// Wrote, if not nil, is called with each file that was written and its new stamp.
	Wrote func(*Entry, Stamp)

	// inPlace saves a Shared writer the temporary names, while nobody else uses the tree yet.
	inPlace bool
	// progress, if not nil, records how much of the plan has been executed.
	progress *progress
}

// A progress is the part of a plan that a Writer has executed.
type progress struct {
	removals uint64
	placed   map[string]bool // the paths of the entries
}

// Apply executes a plan, which may be untrusted. It skips a file whose error from contents satisfies Gone.
func (w Writer) Apply(plan *Plan, contents Contents) error {
	return w.Root.AsOwner(func(root *Root) error {
		a := planRun{Writer: w, plan: plan, links: map[string][]string{}}
		a.placer = placer{root: root, room: min(max(w.Room, 0), Unbounded), shared: w.Shared && !w.inPlace, fd: -1}
		defer a.placer.leave()
		err := a.run(contents)
		dirErr := a.finishDirectories()
		err = cmp.Or(err, dirErr)
		switch {
		case err != nil:
			return err
		case a.conflict != nil:
			return a.conflict
		case a.leftOut.Count > 0:
			return &a.leftOut
		}
		return nil
	})
}

// Put writes one file, and makes the directories above it.
func (w Writer) Put(e *Entry, content io.Reader) error {
	plan := &Plan{Entries: []Entry{*e}, Actions: []Action{Make}}
	return w.Apply(plan, func(_ []string, use func(int, io.Reader) error) error { return use(0, content) })
}

// A planRun is the execution of one Plan.
type planRun struct {
	Writer
	plan   *Plan
	placer placer
	next   int // the index of the first entry that is still to be handled
	// links maps each file that the plan writes to its other names, which are linked as soon as it is written.
	links    map[string][]string
	conflict error
	leftOut  LeftOut
}

func (a *planRun) run(contents Contents) error {
	for i := range a.plan.Removals {
		e := &a.plan.Removals[i]
		if err := a.placer.remove(e); err != nil {
			return failed("remove", e.Path, err)
		}
		if a.progress != nil {
			a.progress.removals++
		}
	}
	paths, indexes := a.plan.contentPaths()
	a.gatherLinks(paths)
	if len(paths) > 0 {
		err := contents(paths, func(i int, content io.Reader) error {
			if err := a.advanceTo(indexes[i]); err != nil {
				return err
			}
			a.next++
			return a.write(&a.plan.Entries[indexes[i]], content)
		})
		if err != nil {
			return err
		}
	}
	return a.advanceTo(len(a.plan.Entries))
}

func (a *planRun) gatherLinks(written []string) {
	named := map[string][]string{}
	for i := range a.plan.Entries {
		if e := &a.plan.Entries[i]; e.Link != "" && a.plan.Actions[i]&Make != 0 {
			named[e.Link] = append(named[e.Link], e.Path)
		}
	}
	for _, path := range written {
		if names := named[path]; names != nil {
			a.links[path] = names
		}
	}
}

// advanceTo handles the entries before index, none of which needs content.
func (a *planRun) advanceTo(index int) error {
	for ; a.next < index; a.next++ {
		e, action := &a.plan.Entries[a.next], a.plan.Actions[a.next]
		var err error
		switch {
		case action == 0, a.links[e.Link] != nil:
			continue
		case action&Make != 0:
			err = a.placer.make(e)
		case e.Kind != Dir:
			err = a.placer.adjust(e, action)
		}
		if e.Kind != Dir { // Only finishDirectories completes a directory.
			a.record(e.Path, err)
		}
		if err := a.fatal(e.Path, err); err != nil {
			return err
		}
	}
	return nil
}

func (a *planRun) write(e *Entry, content io.Reader) error {
	stamp, err := a.placer.write(e, content, a.links[e.Path])
	if source, ok := errors.AsType[*sourceError](err); ok {
		if Gone(source.error) && a.links[e.Path] == nil {
			return nil
		}
		if !Gone(source.error) {
			return source.error
		}
		err = source.error // Skipping the file would silently lose its other names.
	}
	if err != nil {
		if err := a.fatal(e.Path, err); err != nil {
			return err
		}
		// Drain the content, so that a connection stays in sync. The connection reports its own errors.
		_, _ = EachPiece(content, func(int64, []byte) error { return nil })
		return nil
	}
	if a.Wrote != nil {
		a.Wrote(e, stamp)
	}
	a.record(e.Path, nil)
	for _, path := range a.links[e.Path] {
		err := a.placer.make(&Entry{Path: path, Kind: File, Link: e.Path})
		a.record(path, err)
		if err := a.fatal(path, err); err != nil {
			return err
		}
	}
	return nil
}

// record adds an entry to the progress, unless it has failed with err.
func (a *planRun) record(path string, err error) {
	if err == nil && a.progress != nil {
		a.progress.placed[path] = true
	}
}

// fatal returns an entry's error if that must end the run. In a shared tree it records the other errors for later.
func (a *planRun) fatal(path string, err error) error {
	err = failed("write", path, err)
	switch {
	case err == nil || !a.Shared:
		return err
	case errors.Is(err, ErrTooLarge), errors.Is(err, unix.ENOSPC):
		if a.leftOut.Count == 0 {
			a.leftOut.First = path
		}
		a.leftOut.Count++
	case !Gone(err):
		return err
	case a.conflict == nil:
		a.conflict = err
	}
	return nil
}

// finishDirectories sets the directories' times and modes. It runs last, because filling a directory changes its time,
// and its final mode may forbid writing.
func (a *planRun) finishDirectories() (first error) {
	for i := range a.plan.Entries {
		e, action := &a.plan.Entries[i], a.plan.Actions[i]
		if e.Kind != Dir || action == 0 {
			continue
		}
		err := a.placer.adjust(e, action)
		a.record(e.Path, err)
		if first == nil && !Gone(err) {
			first = failed("set the mode or time of", e.Path, err)
		}
	}
	return first
}
