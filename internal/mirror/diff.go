package mirror

import (
	"cmp"
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A Step makes one folder, symlink or file, with all its names, as it should be.
type Step struct {
	Entry
	// Links are the further names of a file that must be made.
	Links []string
	// What is right already. Only a file has content.
	SameContent, SameMode, SameTime bool
}

// A Plan turns one tree into another.
type Plan struct {
	// Removals come first, each before the folder that it is in.
	Removals []Entry
	Steps    []Step
}

// Diff plans the way between two lists of entries. same compares the contents of
// two files of one path and size.
func Diff(from, to []Entry, same func(was, is *Entry) bool) Plan {
	var plan Plan
	was := make([]*Entry, len(to)) // what is there, if it is of the same kind
	names := map[string][]int{}    // the further names of files, by their first
	next := 0
	for i := range from {
		for next < len(to) && fstree.Compare(to[next].Path, from[i].Path) < 0 {
			next++
		}
		if next < len(to) && to[next].Path == from[i].Path && to[next].Kind == from[i].Kind {
			was[next] = &from[i]
		} else if next == len(to) || to[next].Path != from[i].Path || from[i].Kind == fstree.Dir || to[next].Kind == fstree.Dir {
			plan.Removals = append(plan.Removals, from[i]) // a file and a symlink replace each other in one step
		}
	}
	slices.Reverse(plan.Removals)
	for i := range to {
		if first := to[i].Link; first != "" {
			names[first] = append(names[first], i)
		}
	}
	files := fileMatcher{to: to, was: was, same: same, kept: map[string]bool{}}
	// What shrinks goes first, to make room. Then comes what was only moved, and is gone from its old place.
	var shrinking, moved []Step
	removed := map[fstree.Stamp]bool{}
	for i := range plan.Removals {
		removed[plan.Removals[i].inode()] = plan.Removals[i].Kind == fstree.File
	}
	for i := range to {
		is, old := &to[i], was[i]
		step := Step{Entry: *is}
		switch {
		case is.Link != "":
			continue
		case is.Kind == fstree.File:
			step = files.step(append([]int{i}, names[is.Path]...))
		case old != nil && old.Target == is.Target:
			step.SameContent, step.SameMode, step.SameTime = true, old.Mode == is.Mode, old.MTime == is.MTime
		}
		switch {
		case step.SameContent && step.SameMode && step.SameTime && len(step.Links) == 0:
		case old != nil && is.Size < old.Size:
			shrinking = append(shrinking, step)
		case removed[is.inode()]:
			moved = append(moved, step)
		default:
			plan.Steps = append(plan.Steps, step)
		}
	}
	plan.Steps = slices.Concat(shrinking, moved, plan.Steps)
	return plan
}

// A fileMatcher finds for each wanted file one that can stay.
type fileMatcher struct {
	to   []Entry
	was  []*Entry
	same func(was, is *Entry) bool
	kept map[string]bool // by first name: a file that stays can be only one of those wanted
}

func (e *Entry) inode() fstree.Stamp { return fstree.Stamp{Dev: e.Stamp.Dev, Ino: e.Stamp.Ino} }

func (e *Entry) firstName() string { return cmp.Or(e.Link, e.Path) }

// step plans for the file that has the given entries as its names.
func (m *fileMatcher) step(names []int) Step {
	step, stays := Step{Entry: m.to[names[0]]}, ""
	for _, i := range names {
		if was, is := m.was[i], &m.to[i]; was != nil && was.Size == is.Size && !m.kept[was.firstName()] && m.same(was, is) {
			step = Step{Entry: *is, SameContent: true, SameMode: was.Mode == is.Mode, SameTime: was.MTime == is.MTime}
			stays = was.firstName()
			m.kept[stays] = true
			break
		}
	}
	for _, i := range names {
		if was := m.was[i]; m.to[i].Path != step.Path && (was == nil || was.firstName() != stays) {
			step.Links = append(step.Links, m.to[i].Path)
		}
	}
	return step
}
