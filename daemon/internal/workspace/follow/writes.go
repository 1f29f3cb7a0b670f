package follow

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// writes are the changes to the workspace that have been planned. Processes may be at work there meanwhile.
type writes struct {
	writer   fstree.Writer
	incoming *snapshot.Snapshot
	removals []fstree.Entry
	planned  map[string]*planned
	// seen has the stamp that each path had when it was looked at. It is zero for one that was absent.
	seen map[string]fstree.Stamp
}

var errOvertaken = errors.New("a process in the sandbox keeps changing it")

// checkUnchanged fails if a file has changed since it was looked at.
func (w *writes) checkUnchanged(path string) error {
	seen, wasSeen := w.seen[path]
	if now, _ := w.writer.Root.Stat(path); wasSeen && now.Kind == fstree.File && now.Stamp != seen {
		return fmt.Errorf("%q: %w", path, errOvertaken)
	}
	return nil
}

type planned struct {
	fstree.Entry
	action fstree.Action
	// text, unless nil, takes the place of the incoming file's content.
	text *string
}

func newWrites(top *fstree.Root, incoming *snapshot.Snapshot, room int64) writes {
	return writes{writer: fstree.Writer{Root: top, Room: room, Shared: true}, incoming: incoming, planned: map[string]*planned{}, seen: map[string]fstree.Stamp{}}
}

func (w *writes) has(path string) bool    { return w.planned[path] != nil }
func (w *writes) remove(e *fstree.Entry)  { w.removals = append(w.removals, *e) }
func (w *writes) setMode(e *fstree.Entry) { w.plan(*e, fstree.SetMode, nil) }
func (w *writes) put(e *fstree.Entry)     { w.plan(*e, fstree.Make, nil) }

func (w *writes) putText(e *fstree.Entry, text string) { w.plan(*e, fstree.Make, &text) }

func (w *writes) plan(e fstree.Entry, action fstree.Action, text *string) {
	if text != nil {
		e.Size = int64(len(*text))
	}
	e.Link = ""
	w.planned[e.Path] = &planned{e, action, text}
}

// flush carries out what has been planned.
func (w *writes) flush() error {
	plan := &fstree.Plan{Removals: w.removals}
	slices.SortFunc(plan.Removals, func(a, b fstree.Entry) int { return fstree.Compare(b.Path, a.Path) })
	for _, path := range slices.SortedFunc(maps.Keys(w.planned), fstree.Compare) {
		plan.Entries, plan.Actions = append(plan.Entries, w.planned[path].Entry), append(plan.Actions, w.planned[path].action)
	}
	defer clear(w.planned)
	w.removals = nil
	for i := range plan.Removals {
		if err := w.checkUnchanged(plan.Removals[i].Path); err != nil {
			return err
		}
	}
	return w.writer.Apply(plan, func(paths []string, use func(int, io.Reader) error) error {
		for i, path := range paths {
			err := w.checkUnchanged(path)
			if err != nil {
				return err
			}
			if p := w.planned[path]; p.text != nil {
				err = use(i, strings.NewReader(*p.text))
			} else {
				err = w.incoming.ReadEach([]string{path}, func(_ int, content io.Reader) error { return use(i, content) })
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// stampTimes sees to it that no build takes an old output for a fresh one. The user's sources get the present time,
// in their own order, since the sandbox may have built after they were edited. Ignored files keep the user's times.
func (m *Merge) stampTimes(changes []*incoming) error {
	var sources []*planned
	mayHaveOutput := false
	for _, c := range changes {
		p := m.writes.planned[c.path]
		if p == nil || p.action != fstree.Make || p.Kind != fstree.File {
			continue
		}
		mayHaveOutput = mayHaveOutput || !c.git.Tracked
		if p.text != nil || !c.git.Ignored && !c.inCache {
			sources = append(sources, p)
		}
	}
	slices.SortStableFunc(sources, func(a, b *planned) int { return cmp.Compare(a.MTime, b.MTime) })
	now := time.Now().UnixNano() // The clock that stamps files may still show the time of the latest output.
	last := now + int64(len(sources))
	for i, p := range sources {
		p.MTime = last
		if p.text == nil {
			p.MTime = now + int64(i)
			m.Taken[p.Path].MTime = p.MTime
		}
	}
	if !mayHaveOutput {
		return nil
	}
	return m.touchOwnSources(last)
}

// touchOwnSources gives a time to the texts that the sandbox has changed, as the user's build knew nothing of those.
func (m *Merge) touchOwnSources(now int64) error {
	listing, err := m.Top.Walk(fstree.Visitor{Parallel: true, Unreadable: func(string, error) error { return nil }, Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		switch known := m.Base.Find(n.Path); {
		case n.Derived():
		case n.Kind == fstree.Dir:
			return fstree.Pass, nil
		case n.Kind == fstree.File && (known == nil || known.MTime != n.MTime):
			return fstree.Take, nil
		}
		return fstree.Skip, nil
	}})
	repositories := gitrepo.Confined(m.Top.FD())
	for _, e := range listing.Entries {
		if e.Kind != fstree.File || m.writes.has(e.Path) {
			continue
		}
		if status, _ := repositories.Status(e.Path, false); status.Ignored { // A damaged repository ignores nothing.
			continue
		}
		text, isText, _ := textAt(m.Top, e.Path) // No build reads what is unreadable.
		if known := m.Base.Find(e.Path); isText && (known == nil || known.Hash.String() != hashOf(text)) {
			e.MTime = now
			m.writes.plan(e, fstree.SetTime, nil)
		}
	}
	return err
}
