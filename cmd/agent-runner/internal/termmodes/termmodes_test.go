package termmodes

import (
	"slices"
	"strings"
	"testing"
)

// In these cases, ^ stands for the escape character.
var cases = map[string]struct{ output, undo string }{
	"plain text":              {"héllo [?1049h\r\n", ""},
	"a program that tidies":   {"^[?1049h^[?1h^=^[?25l^[31mx^(B^[m^[?25h^[?1l^>^[?1049l", ""},
	"the alternate screen":    {"^[?1049h", "^[?1049l"},
	"an older one":            {"^[?47h", "^[?47l"},
	"a screen never entered":  {"^[?1049l", ""},
	"the cursor":              {"^[?25l^[5 q", "^[0 q^[?25h"},
	"several modes at once":   {"^[?1000;1006;2004h^[?1000l", "^[?1006l^[?2004l"},
	"an unknown mode":         {"^[?12h^[?9999h", ""},
	"a colour":                {"^[0;38;5;0m", "^[m"},
	"a colour that is reset":  {"^[1;31mx^[00m", ""},
	"a scrolling region":      {"^[2;20r", "^7^[r^8"},
	"line drawing":            {"^(0\x0e", "\x0f^(B"},
	"insertion and a keypad":  {"^[4h^=", "^>^[4l"},
	"other keys":              {"^[>4;2m", "^[>4m"},
	"a keyboard on each":      {"^[>1u^[?1049h^[>1u^[>3u^[<u", "^[<u^[?1049l^[<u"},
	"a full reset":            {"^[?1049h^[?25l^c", ""},
	"a title":                 {"^]0;[?25l\x0e\a^]0;t^\\", ""},
	"a title that is cut off": {"^]0;tit", "\x18"},
	"a sequence cut off":      {"^[?25l^[3", "\x18^[?25h"},
	"an endless sequence":     {"^[" + strings.Repeat("1", 9999) + "h", ""},
}

func escaped(text string) string { return strings.ReplaceAll(text, "^", "\x1b") }

func TestOnlyWhatIsLeftOnIsUndone(t *testing.T) {
	for name, c := range cases {
		for _, size := range []int{1, len(c.output)} {
			var tracker Tracker
			for piece := range slices.Chunk([]byte(escaped(c.output)), size) {
				tracker.Observe(piece)
			}
			if got := tracker.Undo(); got != escaped(c.undo) {
				t.Errorf("%s, in pieces of %d: got %q", name, size, got)
			}
		}
	}
}

func FuzzNothingIsLeftAfterTheUndo(f *testing.F) {
	for _, c := range cases {
		f.Add(escaped(c.output))
	}
	f.Fuzz(func(t *testing.T, output string) {
		var tracker Tracker
		tracker.Observe([]byte(output))
		tracker.Observe([]byte(tracker.Undo()))
		if left := tracker.Undo(); left != "" {
			t.Errorf("%q is still to be undone", left)
		}
	})
}
