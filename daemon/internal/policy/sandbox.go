package policy

import (
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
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
