// Package imports holds the privileged programs, and the layers, to what they may link.
package imports

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/agent-runner/agent-runner/"

func TestImports(t *testing.T) {
	for _, rule := range []struct {
		pkg, reason string
		// allowed are the prefixes of all that it may link, beside the standard library.
		allowed []string
		// forbidden are parts of the standard library.
		forbidden []string
	}{
		{
			"cmd/agent-runner-helper", "root links as little as it can, and nothing of the daemon",
			[]string{
				module + "helper", module + "jail", module + "cgroup", module + "internal/", "golang.org/x/sys/",
				"github.com/BurntSushi/toml", "github.com/bmatcuk/doublestar/", "github.com/agnivade/levenshtein",
				"github.com/coreos/go-systemd/v22/daemon", "github.com/coreos/go-systemd/v22/journal",
			},
			[]string{"database/sql", "net/http", "crypto/tls", "os/exec"},
		},
		{
			"cmd/agent-runner-guest", "every job pays for the agent's start",
			[]string{module + "guest-agent", module + "jail", module + "internal/", "golang.org/x/sys/", "github.com/bmatcuk/doublestar/"},
			[]string{"net", "regexp", "os/exec", "log/slog"},
		},
		{"rpc", "a client takes on no dependency of ours", nil, nil},
		{"cgroup", "imports point one way", []string{"golang.org/x/sys/"}, nil},
		{"jail", "imports point one way", []string{module + "internal/", "golang.org/x/sys/"}, nil},
	} {
		list := exec.Command("go", "list", "-deps", "-f", "{{if .DepOnly}}{{.ImportPath}} {{.Standard}}{{end}}", module+rule.pkg)
		list.Env = append(os.Environ(), "CGO_ENABLED=0")
		out, err := list.Output()
		if err != nil || len(out) == 0 {
			t.Fatalf("%s: %v", list, err)
		}
		for line := range strings.Lines(string(out)) {
			dep, standard, _ := strings.Cut(strings.TrimSpace(line), " ")
			listed := slices.ContainsFunc(rule.allowed, func(prefix string) bool { return strings.HasPrefix(dep, prefix) })
			if slices.Contains(rule.forbidden, dep) || standard == "false" && !listed {
				t.Errorf("%s links %s: %s", rule.pkg, dep, rule.reason)
			}
		}
	}
}
