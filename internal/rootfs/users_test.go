package rootfs

import (
	"fmt"
	"testing"
)

var accounts = []entry{
	file("etc/passwd", `0:x:3:3::/digits:/bin/sh
1000:x:0:0::/digits:/bin/sh
toor:x:0:0::/toor:/bin/sh
#gone:x:1000:9::/gone:/bin/sh
broken

app:x:1000:100::/home/app:/bin/sh
app:x:1001:101::/second:/bin/sh
homeless:x:5:5
far:x:65536:0::/:/bin/sh
`),
	file("etc/group", "users:x:100:app\nwheel:x:10:other,app\r\n#old:x:11:app\napps:x:12:apps\nfar:x:65536:app\nempty:x:13:\n"),
}

func TestLookUp(t *testing.T) {
	listed, bare := newYard(t, accounts...).tree, newYard(t).tree
	for _, test := range []struct {
		tree       *Tree
		spec, want string
	}{
		{listed, "app", "{app /home/app 1000 100 [100 10]}"},
		{listed, "app:", "{app /home/app 1000 100 [100 10]}"},
		{listed, "1000", "{app /home/app 1000 100 [100 10]}"}, // A number is an id, though a user has it as a name.
		{listed, "01000", "{app /home/app 1000 100 [100 10]}"},
		{listed, "", "{1000 /digits 0 0 [0]}"},
		{listed, "app:wheel", "{app /home/app 1000 10 []}"},
		{listed, "app:77", "{app /home/app 1000 77 []}"},
		{listed, "homeless", "{homeless / 5 5 [5]}"},
		{listed, "65535", "{ / 65535 0 [0]}"},
		{listed, "nobody", `the sandbox has no user "nobody"`},
		{listed, "-1", `the sandbox has no user "-1"`},
		{listed, "app:staff", `the sandbox has no group "staff"`},
		{listed, "far", `the user "far" has the id 65536, and a sandbox's ids end at 65535`},
		{listed, "app:65536", `the group "65536" has the id 65536, and a sandbox's ids end at 65535`},
		{bare, "", "{root /root 0 0 [0]}"},
		{bare, "root:root", "{root /root 0 0 []}"},
		{bare, ":5", "{root /root 0 5 []}"},
		{bare, "7:8", "{ / 7 8 []}"},
	} {
		u, err := test.tree.LookUp(test.spec)
		got := fmt.Sprint(u)
		if err != nil {
			got = err.Error()
		}
		if got != test.want {
			t.Errorf("%q gives %s, want %s", test.spec, got, test.want)
		}
	}
}
