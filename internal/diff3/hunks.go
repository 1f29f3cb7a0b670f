// Package diff3 compares and merges three versions of a text, line by line. It treats a text as bytes, so line endings,
// a byte order mark and any encoding without NUL bytes pass through unchanged.
package diff3

import (
	"slices"
	"sort"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"
)

// A hunk replaces the lines from start to end of a base with other lines.
type hunk struct {
	start, end int
	lines      []string
}

func split(text string) []string { return slices.Collect(strings.Lines(text)) }

// hunks returns the edits that turn a into b. Package lcs gives up after a hundred edits, so it is run separately on
// each stretch between two anchors.
func hunks(a, b []string) []hunk {
	var all []hunk
	var from anchor
	for _, to := range append(anchors(a, b), anchor{len(a), len(b)}) {
		if x, y := a[from.a:to.a], b[from.b:to.b]; !slices.Equal(x, y) {
			for _, d := range lcs.DiffLines(x, y) {
				all = append(all, hunk{from.a + d.Start, from.a + d.End, y[d.ReplStart:d.ReplEnd]})
			}
		}
		from = anchor{to.a + 1, to.b + 1}
	}
	return slideDown(a, all)
}

// An anchor is the position in each text of a line that both have exactly once.
type anchor struct{ a, b int }

// anchors returns the longest series of anchors that ascends in both texts, as patience diff does.
func anchors(a, b []string) []anchor {
	inA, inB := uniqueLines(a), uniqueLines(b)
	type link struct {
		anchor
		previous *link
	}
	var tails []*link // tails[n] ends the best series of n+1 anchors
	for i, line := range a {
		j, found := inB[line]
		if !found || j < 0 || inA[line] < 0 {
			continue
		}
		n := sort.Search(len(tails), func(n int) bool { return tails[n].b > j })
		l := &link{anchor: anchor{i, j}}
		if n > 0 {
			l.previous = tails[n-1]
		}
		if n == len(tails) {
			tails = append(tails, nil)
		}
		tails[n] = l
	}
	if len(tails) == 0 {
		return nil
	}
	series := make([]anchor, len(tails))
	for l, n := tails[len(tails)-1], len(tails)-1; l != nil; l, n = l.previous, n-1 {
		series[n] = l.anchor
	}
	return series
}

// uniqueLines maps each line to its index, or to -1 if it is repeated.
func uniqueLines(lines []string) map[string]int {
	index := make(map[string]int, len(lines))
	for i, line := range lines {
		if _, repeated := index[line]; repeated {
			i = -1
		}
		index[line] = i
	}
	return index
}

// slideDown moves each insertion or deletion among repeated lines to the last place where it has the same effect. An
// edit that both sides made then has one position, and is merged once.
func slideDown(base []string, all []hunk) []hunk {
	var slid []hunk
	for i := range all {
		h, limit := all[i], len(base)
		if i+1 < len(all) {
			limit = all[i+1].start
		}
		for ; h.end < limit; h.start, h.end = h.start+1, h.end+1 {
			if h.start == h.end && h.lines[0] == base[h.end] {
				h.lines = slices.Concat(h.lines[1:], h.lines[:1])
			} else if len(h.lines) > 0 || base[h.start] != base[h.end] {
				break
			}
		}
		if i+1 < len(all) && h.end == limit {
			all[i+1].start, all[i+1].lines = h.start, slices.Concat(h.lines, all[i+1].lines)
		} else {
			slid = append(slid, h)
		}
	}
	return slid
}
