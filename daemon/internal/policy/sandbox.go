package policy

import (
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

// PermittedHosts returns those of a normalised policy's hosts that the operator allows today. A live sandbox may have asked under other rules.
func PermittedHosts(c *config.Config, p *rpc.Policy) hosts.List {
	ceiling := HostCeiling(c, p)
	return slices.DeleteFunc(AllowedHosts(p), func(asked hosts.Pattern) bool {
		return asked.Host == hosts.AnyPublic && c.Autonomy.Level != config.Full || !ceiling.Covers(asked)
	})
}

// AllowsAnyProgram reports whether no list or rule depends on which program a name in a normalised request stands for.
func AllowsAnyProgram(c *config.Config, r *rpc.RunJobRequest) bool {
	return slices.Contains(c.Autonomy.AllowedCommands, rpc.AnyCommand) && slices.Contains(r.Policy.AllowedCommands, rpc.AnyCommand) && len(r.Policy.Executables) == 0
}

// ListsPrograms reports whether the operator lists the programs that may run. No job may then change what one of those names stands for.
func ListsPrograms(c *config.Config) bool {
	return !slices.Contains(c.Autonomy.AllowedCommands, rpc.AnyCommand)
}

// ForbidsRoot names the setting by which no sandbox may have users, or returns "".
func ForbidsRoot(c *config.Config) string {
	switch {
	case c.RootlessProfile:
		return "the profile has root = false"
	case ListsPrograms(c):
		return "the operator lists programs in autonomy.allowed_commands"
	}
	return ""
}

func checkUser(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if why := ForbidsRoot(c); why != "" && request.HasUsers(r) {
		return fault.With(fault.New(rpc.CodeUserDenied, "leave the user out, or choose a profile that allows root", "there is no user but %q, as %s", rpc.JobUser, why), "user", r.Command.User)
	}
	return nil
}
