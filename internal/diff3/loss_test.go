package diff3

import "testing"

func TestOnlyTheLossOfMostOfAFileCounts(t *testing.T) {
	const rows = "id,name\n1,alice\n2,bob\n3,carol\n4,dave\n5,erin\n"
	for _, c := range []struct {
		before, after string
		want          bool
	}{
		{rows, "", true},
		{rows, "id,name\n1,alice\n", true},
		{rows, "Something else, and a good deal longer than what the file had before.\n", true},
		{rows, "id;name\r\n5;erin\r\n4;dave\r\n3;carol\r\n2;bob\r\n1;alice", false},
		{rows, "id,name\n1,alice\n2,robert\n3,carol\n5,erin\n6,frank\n", false},
		{`{"a":[1,2],"b":"c"}`, "{\n  \"a\": [\n    1,\n    2\n  ],\n  \"b\": \"c\"\n}\n", false},
		{"helo\n", "hello\n", false},
		{"", "new\n", false},
	} {
		if got := DropsMost(Versions{Current: c.before, Copied: c.before, Before: c.before, After: c.after}); got != c.want {
			t.Errorf("%q to %q: got %v", c.before, c.after, got)
		}
	}
	if DropsMost(Versions{Copied: "mine\n", Current: "mine\n" + rows, Before: "mine\n" + rows, After: "mine\n"}) {
		t.Error("the other party may not take back its own lines")
	}
}
