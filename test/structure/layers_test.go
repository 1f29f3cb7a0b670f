package structure

import (
	"slices"
	"strings"
	"testing"
)

// layers lists the directories from the top down, as docs/architecture.md does.
var layers = strings.Fields(`
	cmd daemon
	daemon/internal/api daemon/internal/schedule daemon/internal/build daemon/internal/job daemon/internal/live daemon/internal/image
	daemon/internal/view daemon/internal/workspace
	daemon/internal/publish daemon/internal/sandbox daemon/internal/audit daemon/internal/auth daemon/internal/store daemon/internal/policy daemon/internal/config
	daemon/internal/policy/request daemon/internal/egress daemon/internal/metrics daemon/internal/codec daemon/internal/fault
	helper guest-agent jail cgroup internal rpc`)

// layerOf returns the index of the longest directory in layers that holds a package, or -1.
func layerOf(pkg string) int {
	for dir := strings.TrimPrefix(pkg, module); ; {
		i, parent := slices.Index(layers, dir), strings.LastIndex(dir, "/")
		if i >= 0 || parent < 0 {
			return i
		}
		dir = dir[:parent]
	}
}

func TestNoImportRunsUpward(t *testing.T) {
	for _, line := range list(t, `{{.ImportPath}} {{join .Imports " "}}`, "-deps", module+"cmd/...") {
		pkg, imports, _ := strings.Cut(line, " ")
		if !strings.HasPrefix(pkg, module) {
			continue
		}
		if own := layerOf(pkg); own < 0 || layers[own] == "daemon" && pkg != module+"daemon" {
			t.Errorf("%s is in no layer", pkg)
		}
		for imported := range strings.FieldsSeq(imports) {
			if strings.HasPrefix(imported, module) && layerOf(imported) < layerOf(pkg) {
				t.Errorf("%s imports %s, which is above it", pkg, imported)
			}
		}
	}
}
