package diff3

import (
	"slices"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
)

// Versions are the states of a file from which the user's edits can be told from the other party's.
type Versions struct {
	// Committed is what version control has, and Current what the user has.
	Committed, Current string
	// Copied is what the user had when the other party got the file. Only edits that Copied contains can be lost: any
	// other edit is the other party's, or is a later edit of the user's, which a merge keeps.
	Copied string
	// Before and After are the other party's change.
	Before, After string
}

// Reverses reports whether the change undoes an uncommitted edit. It does so if, in some hunk, it drops most of the
// lines that the user wrote, or restores most of those that the user removed. A reworded line is not dropped.
func Reverses(v Versions) bool {
	committed, after := lines(v.Committed), lines(v.After)
	users, change, outcome := compare(committed, lines(v.Copied)), compare(lines(v.Before), after), compare(committed, after)
	for _, h := range hunks(committed, lines(v.Current)) {
		replaced := committed[h.start:h.end]
		dropped := func(line string) bool {
			return change.removed[line] && !outcome.added[line] && !isReworded(line, replaced, outcome.linesAt(h))
		}
		restored := func(line string) bool { return change.added[line] && !outcome.removed[line] }
		if mostly(h.lines, users.added, dropped) || mostly(replaced, users.removed, restored) {
			return true
		}
	}
	return false
}

// HasEdits reports whether the file has an uncommitted edit that the other party's change could lose.
func HasEdits(v Versions) bool {
	committed := lines(v.Committed)
	users := compare(committed, lines(v.Copied))
	always := func(string) bool { return true }
	return slices.ContainsFunc(hunks(committed, lines(v.Current)), func(h hunk) bool {
		return mostly(h.lines, users.added, always) || mostly(committed[h.start:h.end], users.removed, always)
	})
}

// lines splits text into lines and normalises their endings, which git may convert.
func lines(text string) []string { return split(strings.ReplaceAll(text, "\r\n", "\n")) }

// A comparison is a diff, with the sets of lines that it adds and removes.
type comparison struct {
	hunks          []hunk
	added, removed map[string]bool
}

func compare(a, b []string) comparison {
	c := comparison{hunks(a, b), map[string]bool{}, map[string]bool{}}
	for _, h := range c.hunks {
		for _, line := range a[h.start:h.end] {
			c.removed[line] = true
		}
		for _, line := range h.lines {
			c.added[line] = true
		}
	}
	return c
}

// linesAt returns the first lines that the comparison adds where it overlaps or touches a hunk of the same base.
func (c comparison) linesAt(at hunk) (lines []string) {
	const most = 200 // Each of them is compared with every missing line.
	for _, h := range c.hunks {
		if h.start <= at.end && at.start <= h.end {
			lines = append(lines, h.lines[:min(len(h.lines), most-len(lines))]...)
		}
	}
	return lines
}

// mostly reports whether at least half, by length, of the lines that are in counts pass the test.
func mostly(lines []string, counts map[string]bool, test func(string) bool) bool {
	var passed, total int
	for _, line := range lines {
		if !counts[line] {
			continue
		}
		total += len(line)
		if test(line) {
			passed += len(line)
		}
	}
	return passed > 0 && 2*passed >= total
}

// isReworded reports whether one of the candidates is a rewording of line, and not of a line that line had replaced.
func isReworded(line string, replaced, candidates []string) bool {
	return slices.ContainsFunc(candidates, func(candidate string) bool {
		d := distance(line, candidate)
		near := 2*d <= max(len(strings.TrimSpace(line)), len(strings.TrimSpace(candidate))) || strings.Contains(candidate, strings.TrimSpace(line))
		return near && !slices.ContainsFunc(replaced, func(old string) bool { return distance(old, candidate) < d })
	})
}

func distance(a, b string) int {
	const longest = 400 // The cost is quadratic in the length.
	a, b = strings.TrimSpace(a), strings.TrimSpace(b)
	if max(len(a), len(b)) > longest && a != b {
		return max(len(a), len(b))
	}
	return levenshtein.ComputeDistance(a, b)
}

// DropsMost reports whether the change removes more than half of what the user wrote in a file that was never
// committed. It counts words, so reformatting or reordering a file drops nothing.
func DropsMost(v Versions) bool {
	if 2*distance(v.Before, v.After) < len(strings.TrimSpace(v.Before)) { // A small correction, perhaps to a file of one or two words.
		return false
	}
	current, before, after := countWords(v.Current), countWords(v.Before), countWords(v.After)
	var dropped, total int
	for word, count := range countWords(v.Copied) {
		count = min(count, current[word])
		total += count * len(word)
		dropped += max(min(count, before[word])-after[word], 0) * len(word)
	}
	return 2*dropped > total
}

func countWords(text string) map[string]int {
	counts := map[string]int{}
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsPunct(r) || unicode.IsControl(r) || r == '=' }) {
		counts[word]++
	}
	return counts
}
