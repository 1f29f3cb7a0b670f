package diff3

import (
	"slices"
	"strings"
)

// Merge returns base with the edits of both ours and theirs. Where the two sides' edits differ and overlap or touch,
// the result has both between conflict markers, which carry the two labels. conflicts are those spans of base.
func Merge(base, ours, theirs, ourLabel, theirLabel string) (merged string, conflicts []Span) {
	lines := split(base)
	newline := "\n"
	if first, _, found := strings.Cut(ours, "\n"); found && strings.HasSuffix(first, "\r") {
		newline = "\r\n"
	}
	var out []string
	done := 0
	for _, r := range regions(lines, ours, theirs) {
		out, done = append(out, lines[done:r.Start]...), r.End
		switch {
		case len(r.edits[0]) == 0:
			out = append(out, r.theirs...)
		case len(r.edits[1]) == 0, slices.Equal(r.ours, r.theirs):
			out = append(out, r.ours...)
		default:
			conflicts = append(conflicts, r.Span)
			out = append(out, marked(r.ours, r.theirs, ourLabel, theirLabel, newline)...)
		}
	}
	return strings.Join(append(out, lines[done:]...), ""), conflicts
}

// MaxText is the size of the largest file that is worth comparing by lines.
const MaxText = 16 << 20

// A Span is the range of a base's lines from Start up to End, counted from 0.
type Span struct{ Start, End int }

// A region is a span that one or both sides have edited, with each side's hunks and resulting lines.
type region struct {
	Span
	edits        [2][]hunk
	ours, theirs []string
}

func regions(base []string, ours, theirs string) (all []region) {
	sides := [2][]hunk{hunks(base, split(ours)), hunks(base, split(theirs))}
	for len(sides[0])+len(sides[1]) > 0 {
		start, end, taken := takeRegion(&sides)
		all = append(all, region{Span{start, end}, taken, patched(base, start, end, taken[0]), patched(base, start, end, taken[1])})
	}
	return all
}

// takeRegion removes from sides the first hunk, and every hunk that overlaps or touches one that it has taken.
func takeRegion(sides *[2][]hunk) (start, end int, taken [2][]hunk) {
	first := 0
	if len(sides[0]) == 0 || len(sides[1]) > 0 && sides[1][0].start < sides[0][0].start {
		first = 1
	}
	start = sides[first][0].start
	end = start
	for grown := true; grown; {
		grown = false
		for i, side := range sides {
			if len(side) > 0 && side[0].start <= end {
				taken[i], sides[i] = append(taken[i], side[0]), side[1:]
				end, grown = max(end, side[0].end), true
			}
		}
	}
	return start, end, taken
}

// patched returns the lines of base from start to end, with the edits made.
func patched(base []string, start, end int, edits []hunk) (lines []string) {
	for _, h := range edits {
		lines = append(append(lines, base[start:h.start]...), h.lines...)
		start = h.end
	}
	return append(lines, base[start:end]...)
}

// marked returns two conflicting versions between conflict markers. Lines that both begin or end with stay outside.
func marked(a, b []string, aLabel, bLabel, newline string) []string {
	head, tail := 0, 0
	for head < min(len(a), len(b)) && a[head] == b[head] {
		head++
	}
	for head+tail < min(len(a), len(b)) && a[len(a)-1-tail] == b[len(b)-1-tail] {
		tail++
	}
	middle := func(lines []string) string {
		text := strings.Join(lines[head:len(lines)-tail], "")
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += newline
		}
		return text
	}
	conflict := "<<<<<<< " + aLabel + newline + middle(a) + "=======" + newline + middle(b) + ">>>>>>> " + bLabel + newline
	return slices.Concat(a[:head], []string{conflict}, a[len(a)-tail:])
}

// Review compares a merge that was made by hand with the edits in theirs. It returns the numbers of the lines of merged
// where such an edit is absent: in overruled if the edit was part of a known conflict, and in lacking otherwise.
func Review(base, merged, theirs string, known []Span) (lacking, overruled []int) {
	lines, shift := split(base), 1
	for _, r := range regions(lines, merged, theirs) {
		line := r.Start + shift
		shift += len(r.ours) - (r.End - r.Start)
		if slices.Equal(r.ours, r.theirs) {
			continue
		}
		for _, h := range r.edits[1] {
			switch {
			case len(r.edits[0]) > 0 && shows(r.ours, h, lines[h.start:h.end]):
			case slices.ContainsFunc(known, func(s Span) bool { return s.Start <= h.start && h.end <= s.End }):
				overruled = append(overruled, line)
			default:
				lacking = append(lacking, line)
			}
		}
	}
	return slices.Compact(lacking), slices.Compact(overruled)
}

// shows reports whether lines contain what h writes or, if h only deletes, no longer contain the replaced lines.
func shows(lines []string, h hunk, replaced []string) bool {
	has := func(part []string) bool {
		return strings.Contains("\n"+strings.Join(lines, ""), "\n"+strings.Join(part, ""))
	}
	if len(h.lines) == 0 {
		return !has(replaced)
	}
	return has(h.lines)
}
