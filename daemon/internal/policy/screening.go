package policy

import (
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/screen"
	"github.com/agent-runner/agent-runner/rpc"
)

// screens reports whether a command string is screened under a normalised policy.
func screens(c *config.Config, p *rpc.Policy) bool {
	return !request.ScreenIsOff(p) || screenNeededBy(c, p) != ""
}

// AlwaysScreens reports whether the operator has every command string screened.
func AlwaysScreens(c *config.Config) bool {
	return screenNeededBy(c, &rpc.Policy{AllowedCommands: []string{rpc.AnyCommand}}) != ""
}

// screenNeededBy names a setting that only the screen can enforce on a command string, or returns "".
func screenNeededBy(c *config.Config, p *rpc.Policy) string {
	switch {
	case c.Autonomy.Screen == config.ScreenAlways:
		return "the operator's autonomy.screen"
	case !slices.Contains(c.Autonomy.AllowedCommands, rpc.AnyCommand):
		return "the operator's autonomy.allowed_commands"
	case !slices.Contains(p.AllowedCommands, rpc.AnyCommand):
		return "policy.allowed_commands"
	case len(p.Executables) > 0:
		return "policy.executables"
	}
	return ""
}

// whyScreened returns lead and the setting that has overruled a policy's wish to do without the screen. It returns ""
// for a policy that has no such wish.
func whyScreened(c *config.Config, p *rpc.Policy, lead string) string {
	if !request.ScreenIsOff(p) {
		return ""
	}
	return lead + screenNeededBy(c, p)
}

// checkString judges command.shell.
func checkString(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if !screens(c, &r.Policy) {
		return checkUnscreened(c, r)
	}
	denial := checkLength(r, c.Autonomy.ShellBytes(true))
	if denial == nil {
		denial = screen.Check(&r.Command, screen.Rules{
			Unlisted:    func(program string) *rpc.Error { return unlisted(c, r, program) },
			Executables: r.Policy.Executables, Blocked: c.Autonomy.BlockedCommands, WorkspaceOnly: c.Autonomy.WorkspaceOnly, OwnPath: request.OwnPath(&r.Workspace),
		})
	}
	if denial != nil {
		denial.Hint += whyScreened(c, &r.Policy, "; the screen is on because of ")
	}
	return denial
}

// checkUnscreened applies the operator's rules that hold without the screen. It parses the string only if it must.
func checkUnscreened(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if denial := checkLength(r, c.Autonomy.ShellBytes(false)); denial != nil || len(c.Autonomy.BlockedCommands) == 0 {
		return denial
	}
	return screen.CheckBlocked(&r.Command, c.Autonomy.BlockedCommands)
}

func checkLength(r *rpc.RunJobRequest, most int) *rpc.Error {
	if len(r.Command.Shell) <= most {
		return nil
	}
	tooLarge := fault.TooLarge("command.shell", int64(most), "bytes")
	tooLarge.Hint = "send long text as a file or as command.stdin"
	if len(r.Command.Shell) <= request.MaxWordBytes {
		tooLarge.Hint += ", or have the operator raise autonomy.max_shell_bytes"
	}
	return tooLarge
}
