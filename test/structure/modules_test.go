package structure

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite each program's modules.txt")

// maxHelperModules bounds the code of others that runs as root.
const maxHelperModules = 16

// TestModules makes a new dependency of root, or of a sandbox, show in review.
func TestModules(t *testing.T) {
	for _, program := range []string{"agent-runner-helper", "agent-runner-guest", "agent-runner-init", "agent-runner-vmctl"} {
		linked := list(t, "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", "-deps", module+"cmd/"+program)
		slices.Sort(linked)
		linked = slices.Compact(linked)
		if program == "agent-runner-helper" && len(linked) > maxHelperModules {
			t.Errorf("the helper links %d modules, and may link %d", len(linked), maxHelperModules)
		}
		path := "cmd/" + program + "/modules.txt"
		if *update {
			if err := os.WriteFile("../../"+path, []byte(strings.Join(linked, "\n")+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		listed := strings.Fields(read(t, "../../"+path))
		if !slices.Equal(linked, listed) {
			t.Errorf("%s is out of date: the program has gained %q, and lost %q.\nIf you mean that, run: go test ./test/structure -run TestModules -update",
				path, without(linked, listed), without(listed, linked))
		}
	}
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(s string) bool { return slices.Contains(some, s) })
}
