package mcp

import (
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestReplaceKeepsLineEnds(t *testing.T) {
	for name, c := range map[string]struct{ text, old, replacement, want string }{
		"a new line ends as its neighbour":    {"a\nb\r\nc\n", "b", "b\nB", "a\nb\r\nB\r\nc\n"},
		"the last line has no end":            {"a\r\nb", "b", "b\nc", "a\r\nb\r\nc"},
		"the only line has no end":            {"a", "a", "a\nb", "a\nb"},
		"lines that move keep theirs":         {"a\r\nb\nc\r\n", "a\nb\nc\n", "new\na\nb\nc\n", "new\r\na\r\nb\nc\r\n"},
		"a changed line keeps its own":        {"a\r\nb\nc\r\n", "a\nb\nc", "A\nB\nC", "A\r\nB\nC\r\n"},
		"a match starts at a line end":        {"a\r\nb\r\n", "\nb", "", "a\r\n"},
		"each occurrence has its own":         {"x\r\nx\nx\r\n", "x", "y\nz", "y\r\nz\r\ny\nz\ny\r\nz\r\n"},
		"only the old text was copied":        {"a\r\nb\r\n", "a\r\nb", "c\nd", "c\r\nd\r\n"},
		"a CR that is given is written":       {"a\nb\n", "a\n", "a\r\n", "a\r\nb\n"},
		"an edit of nothing but the line end": {"a\r\nb\r\n", "\r\n", "\n", "a\nb\n"},
		"a CR alone is no line end":           {"a\rb\r", "a\nb", "c", "a\rb\r"},
	} {
		if got, _ := replace(c.text, c.old, c.replacement); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestReplaceDiffersFromAPlainOneOnlyInLineEnds(t *testing.T) {
	texts := func(pieces ...string) *rapid.Generator[string] {
		return rapid.Map(rapid.SliceOf(rapid.SampledFrom(pieces)), func(all []string) string { return strings.Join(all, "") })
	}
	rapid.Check(t, func(t *rapid.T) {
		text := texts("a", "\xe9", "\n", "\r\n").Draw(t, "text")
		old := texts("a", "\xe9", "\n").Filter(func(s string) bool { return s != "" }).Draw(t, "old")
		replacement := texts("a", "b", "\n").Draw(t, "replacement")
		got, count := replace(text, old, replacement)
		if withLF(got) != strings.ReplaceAll(withLF(text), old, replacement) || count != strings.Count(withLF(text), old) {
			t.Fatalf("got %q, with %d replacements", got, count)
		}
		if same, _ := replace(text, old, old); same != text {
			t.Fatalf("an edit that changes nothing gave %q", same)
		}
	})
}
