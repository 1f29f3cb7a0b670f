package request

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// Argv returns the program and arguments that are started for a command.
func Argv(c *rpc.Command) []string {
	switch {
	case c.Shell == "":
		return c.Argv
	case c.Login:
		return []string{"bash", "-l", "-c", c.Shell}
	}
	return []string{"bash", "-c", c.Shell}
}

func normalizeCommand(c *rpc.Command) error {
	switch {
	case len(c.Argv) > 0 && c.Shell != "":
		return fault.Invalid("command", "has both argv and shell; give one")
	case len(c.Argv) == 0 && c.Shell == "":
		return fault.Invalid("command.argv", `is required: the program, then its arguments, such as ["ls", "-l"]; or give command.shell`)
	case c.Login && c.Shell == "":
		return fault.Invalid("command.login", "goes with command.shell")
	case strings.Contains(c.Shell, "\x00"):
		return fault.Invalid("command.shell", "holds a NUL byte")
	case len(c.Argv) > 0 && c.Argv[0] == "":
		return fault.Invalid("command.argv[0]", "the program's name is empty")
	case c.Stdin != nil && c.StdinData != nil:
		return fault.Invalid("command.stdin_base64", "give that or command.stdin, and not both")
	}
	size := len(c.Shell)
	for i, arg := range c.Argv {
		size += len(arg) + 1
		if strings.Contains(arg, "\x00") {
			return fault.Invalid(fmt.Sprintf("command.argv[%d]", i), "holds a NUL byte")
		}
		if len(arg) > MaxWordBytes {
			return fault.TooLarge(fmt.Sprintf("command.argv[%d]", i), MaxWordBytes, "bytes")
		}
	}
	for _, key := range slices.Sorted(maps.Keys(c.Env)) {
		if key == "" || strings.ContainsAny(key, "=\x00") {
			return fault.Invalid("command.env", "%.80q is no name for a variable", key)
		}
		size += len(key) + len(c.Env[key]) + 2
		if strings.Contains(c.Env[key], "\x00") {
			return fault.Invalid("command.env."+key, "holds a NUL byte")
		}
		if len(key)+1+len(c.Env[key]) > MaxWordBytes {
			return fault.TooLarge("command.env."+key, MaxWordBytes, "bytes")
		}
	}
	if size > maxCommandBytes {
		return fault.TooLarge("command.argv and command.env", maxCommandBytes, "bytes")
	}
	if len(c.Env) == 0 {
		c.Env = nil
	}
	cwd := path.Clean(c.Cwd)
	if layout.IsFromHome(c.Cwd) && !layout.IsFromHome(cwd) {
		return fault.Invalid("command.cwd", "%.200q leads above the home; give an absolute path", c.Cwd)
	}
	if relative := strings.TrimPrefix(cwd, "/"); relative != "." && relative != "" && !fstree.ValidShortPath(relative) {
		return fault.Invalid("command.cwd", "%.200q must be an absolute path, or a relative one inside the workspace", c.Cwd)
	}
	c.Cwd = cwd
	return nil
}

// ConfineCwd makes the working directory of a normalised request relative, unless it lies in the workspace's own path.
// It refuses one outside the workspace, which a one-shot job can have only on an image.
func ConfineCwd(r *rpc.RunJobRequest) error {
	c, own := &r.Command, OwnPath(&r.Workspace)
	if !path.IsAbs(c.Cwd) || own != "" && layout.Within(c.Cwd, own) {
		return nil
	}
	inside, ok := strings.CutPrefix(c.Cwd+"/", layout.WorkspacePath+"/")
	if !ok && r.Backend.Kind != rpc.LocalProcess {
		return nil
	}
	if !ok {
		return fault.Invalid("command.cwd", "%.200q must be inside the workspace, which is at %s", c.Cwd, layout.WorkspacePath)
	}
	c.Cwd = path.Clean(inside)
	return nil
}

func normalizeTerminal(c *rpc.Command) error {
	if !c.TTY {
		if c.Rows != 0 || c.Cols != 0 {
			return fault.Invalid("command.tty", "must be true for rows and cols")
		}
		return nil
	}
	c.Interactive, c.Rows, c.Cols = true, cmp.Or(c.Rows, 24), cmp.Or(c.Cols, 80)
	return CheckSize("command.", c.Rows, c.Cols)
}

// CheckSize checks the size of a terminal. An error names the field with prefix before "rows" or "cols".
func CheckSize(prefix string, rows, cols int) error {
	check := func(field string, n int) error {
		if n < 1 || n > math.MaxUint16 {
			return fault.Invalid(prefix+field, "must be from 1 to %d, not %d", math.MaxUint16, n)
		}
		return nil
	}
	return first(check("rows", rows), check("cols", cols))
}
