package live

import "testing"

func TestACommandsCwdStartsFromItsSandboxs(t *testing.T) {
	for _, c := range []struct{ base, named, want string }{
		{"sub", "", "sub"},
		{"sub", "a/../b", "sub/b"},
		{"sub", "/usr", "/usr"},
		{"sub", "../../usr", "/usr"},
		{"/opt", "..", "/"},
		{"sub", "~/a", "~/a"},
		{"~", "", "~"},
		{"~", "a", "~/a"},
		{"", "./~", "/workspace/~"},
		// The request's own check must see these as they are, in order to refuse them.
		{"~", "..", "~/.."},
		{"~/..", "", "~/.."},
		{"../up", "", "../up"},
	} {
		if got := commandCwd(c.base, c.named); got != c.want {
			t.Errorf("%q from %q: got %q, want %q", c.named, c.base, got, c.want)
		}
	}
}
