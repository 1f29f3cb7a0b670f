// Package structure holds the source to the rules of its layout and style.
package structure

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/agent-runner/agent-runner/"

// list returns the lines of `go list` with a format.
func list(t *testing.T, format string, args ...string) []string {
	t.Helper()
	cmd := exec.Command("go", append([]string{"list", "-f", format}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("%s: %v", cmd, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImports(t *testing.T) {
	for _, rule := range []struct {
		pkg, reason string
		// allowed are the prefixes of our packages that it may link. TestModules holds the programs to other modules.
		allowed []string
		// forbidden are packages that it may not link all the same.
		forbidden []string
	}{
		{
			"cmd/agent-runner-helper", "root links as little as it can, and nothing of the daemon",
			[]string{module + "helper", module + "jail", module + "cgroup", module + "internal/"},
			[]string{"database/sql", "archive/tar", "net/http", module + "internal/oci"},
		},
		{
			"cmd/agent-runner-guest", "every job pays for the agent's start",
			[]string{module + "guest-agent", module + "jail", module + "internal/"},
			[]string{"net", "os/exec", "log/slog"},
		},
		{"cmd/agent-runner-init", "it takes every microVM's memory", []string{module + "guest-agent/vminit", module + "jail", module + "cgroup", module + "internal/"}, []string{"net/http"}},
		{"cmd/agent-runner-vmctl", "it only calls a VMM's API", []string{module + "internal/proto/vmproto", module + "internal/proto/imageproto", module + "internal/sys"}, nil},
		{"cgroup", "imports point one way", []string{module + "internal/sys"}, nil},
		{"jail", "imports point one way", []string{module + "jail/", module + "internal/"}, nil},
		{"internal/oci", "imports point one way", []string{module + "internal/"}, nil},
	} {
		for _, dep := range list(t, "{{if .DepOnly}}{{.ImportPath}}{{end}}", "-deps", module+rule.pkg) {
			listed := slices.ContainsFunc(rule.allowed, func(prefix string) bool { return strings.HasPrefix(dep, prefix) })
			if slices.Contains(rule.forbidden, dep) || strings.HasPrefix(dep, module) && !listed {
				t.Errorf("%s links %s: %s", rule.pkg, dep, rule.reason)
			}
		}
	}
}

func TestAClientTakesOnNoDependencyOfOurs(t *testing.T) {
	if linked := list(t, "{{if not .Standard}}{{.ImportPath}}{{end}}", "-deps", module+"rpc"); len(linked) != 1 {
		t.Errorf("rpc links %q", linked)
	}
}
