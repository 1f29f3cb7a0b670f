// Package policy decides whether a request may run. Policy is a guard rail and the sandbox is the boundary: an allowed
// interpreter can run anything inside the sandbox.
package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/screen"
	"github.com/agent-runner/agent-runner/rpc"
)

// devCommands is what rpc.DevCommands stands for.
var devCommands = strings.Fields(`sh bash cd pwd export source test true false git python python3 pip pip3 uv
	pytest ruff black mypy isort flake8 coverage tox node npm npx pnpm yarn vitest jest tsc eslint prettier ls cat
	grep rg find tree wc sort uniq cut tr head tail diff patch jq sed awk xargs tee curl wget make cmake tar gzip
	gunzip zip unzip bzip2 touch mkdir cp mv rm ln chmod echo printf env which whoami id date basename dirname
	realpath readlink stat file du df ps kill sleep timeout cargo go ruby java javac mvn gradle rustc gcc g++
	docker-compose`)

// checks are run in this order, and the first refusal is the verdict.
var checks = []func(*config.Config, *rpc.RunJobRequest) *rpc.Error{
	checkLevel, checkUser, checkShell, checkCommand, checkEnv, checkNetwork, checkLimits,
}

// Decide judges a normalised request. denial is nil if the request may run. If the command string is too long, or must be
// parsed and is not Bash, denial has a request.* code, not a policy.* code.
func Decide(c *config.Config, r *rpc.RunJobRequest) (decision rpc.PolicyDecision, denial *rpc.Error) {
	decision = rpc.PolicyDecision{Action: rpc.Allow, PolicyVersion: version(c, r)}
	for _, check := range checks {
		if denial := check(c, r); denial != nil {
			return Refuse(decision, denial), denial
		}
	}
	decision.Messages = append([]string{describeAllowed(c, r)}, unusedSecrets(r)...)
	if len(r.Environment.Path) > 0 && !TakesCallersPath(c) {
		decision.Messages = append(decision.Messages, "the job has the system's PATH and not yours, as the operator lists programs or denies that variable")
	}
	for _, key := range slices.Sorted(maps.Keys(r.Environment.Variables)) {
		if DeniesVariable(c, key) {
			decision.Messages = append(decision.Messages, "the job lacks your variable "+key+", which the operator denies")
		}
	}
	return decision, nil
}

func describeAllowed(c *config.Config, r *rpc.RunJobRequest) string {
	switch {
	case r.Command.Shell == "":
		return fault.Clip(fmt.Sprintf("%q is allowed", r.Command.Argv[0]))
	case screens(c, &r.Policy):
		return "command.shell has passed the screen" + whyScreened(c, &r.Policy, ", which is on because of ")
	case len(c.Autonomy.BlockedCommands) > 0:
		return "command.shell was not screened, except for autonomy.blocked_commands"
	}
	return "command.shell was not screened"
}

// Refuse turns a decision into a denial.
func Refuse(decision rpc.PolicyDecision, denial *rpc.Error) rpc.PolicyDecision {
	decision.Action, decision.Messages = rpc.Deny, []string{denial.Message}
	return decision
}

// Version returns the policy version of the operator's rules alone, for a decision that concerns no job.
func Version(c *config.Config) string { return version(c, &rpc.RunJobRequest{}) }

// latest caches the last policy version that was computed. Most jobs have the same policy as the previous job, and
// encoding a policy costs less than canonicalising and hashing it.
var latest atomic.Pointer[versioned]

type versioned struct{ encoded, version string }

func version(c *config.Config, r *rpc.RunJobRequest) string {
	// The defaults of these two settings are spelled so that a version is the same in every release.
	autonomy := c.Autonomy
	autonomy.MaxShellBytes = autonomy.ShellBytes(screens(c, &r.Policy))
	if autonomy.Screen == config.ScreenAuto {
		autonomy.Screen = ""
	}
	encoded, _ := codec.Marshal(&struct { // Plain data always encodes.
		Autonomy config.Autonomy `json:"autonomy"`
		Policy   config.Policy   `json:"policy"`
		Network  config.Network  `json:"network"`
		Ceilings *rpc.Limits     `json:"limits"`
		Request  rpc.Policy      `json:"request"`
	}{autonomy, c.Policy, c.Network, c.Ceilings(), r.Policy})
	v := latest.Load()
	if v == nil || v.encoded != string(encoded) {
		v = &versioned{encoded: string(encoded)}
		hash, _ := codec.HashEncoded(encoded)
		v.version = "sha256:" + hash
		latest.Store(v)
	}
	return v.version
}

func checkLevel(c *config.Config, _ *rpc.RunJobRequest) *rpc.Error {
	if c.Autonomy.Level == config.ReadOnly {
		return fault.New(rpc.CodeReadOnly, "the operator can raise autonomy.level", "the autonomy level is readonly, at which no command runs")
	}
	return nil
}

// MayWrite returns an error if the autonomy level forbids changes to workspaces.
func MayWrite(c *config.Config) error {
	if c.Autonomy.Level == config.ReadOnly {
		return fault.New(rpc.CodeReadOnly, "the operator can raise autonomy.level", "the autonomy level is readonly, at which no workspace is changed")
	}
	return nil
}

// CheckDefaults judges the user, environment, network and limits of a normalised request, but not its command.
func CheckDefaults(c *config.Config, r *rpc.RunJobRequest) error {
	if denial := cmp.Or(checkUser(c, r), checkEnv(c, r), checkNetwork(c, r), checkLimits(c, r)); denial != nil {
		return denial
	}
	return nil
}

func checkShell(_ *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if r.Command.Shell != "" && !r.Policy.AllowShell {
		return fault.With(fault.New(rpc.CodeShellDenied, "set policy.allow_shell, or send command.argv",
			"command.shell needs a shell, and shells are denied"), "argv0", "bash")
	}
	if shell := shellIn(r.Command.Argv); shell != "" && !r.Policy.AllowShell {
		denial := fault.New(rpc.CodeShellDenied, "run the program itself, or set policy.allow_shell", "%q is a shell, and shells are denied", shell)
		return fault.With(fault.With(denial, "argv0", r.Command.Argv[0]), "shell", shell)
	}
	return nil
}

func allows(list []string, program string) bool {
	return slices.Contains(list, rpc.AnyCommand) || slices.Contains(list, program) ||
		slices.Contains(list, rpc.DevCommands) && slices.Contains(devCommands, program)
}

func checkCommand(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if r.Command.Shell == "" {
		return cmp.Or(unlisted(c, r, r.Command.Argv[0]), checkArguments(r))
	}
	return checkString(c, r)
}

func unlisted(c *config.Config, r *rpc.RunJobRequest, program string) *rpc.Error {
	var list, hint string
	switch {
	case !allows(c.Autonomy.AllowedCommands, program):
		list, hint = "the operator's autonomy.allowed_commands", "the operator can add it there"
	case allows(r.Policy.AllowedCommands, program):
		return nil
	case strings.Contains(program, " ") && r.Command.Shell == "":
		list, hint = "policy.allowed_commands", "command.argv takes the program and each argument as separate strings"
	default:
		list, hint = "policy.allowed_commands", fmt.Sprintf(`add %q to that list, or "*" for any program`, program)
	}
	return fault.With(fault.New(rpc.CodeCommandDenied, hint, "%q is not in %s", program, list), "argv0", program)
}

// RulesFor returns the request's rules for the program that is started. For a command string, that program is bash.
func RulesFor(r *rpc.RunJobRequest) rpc.Executable {
	return screen.RulesFor(r.Policy.Executables, request.Argv(&r.Command)[0])
}

func checkArguments(r *rpc.RunJobRequest) *rpc.Error {
	rules, program := RulesFor(r), r.Command.Argv[0]
	for _, arg := range r.Command.Argv[1:] {
		why := screen.Violation(rules, arg)
		if why == "" {
			continue
		}
		denial := fault.New(rpc.CodeCommandDenied, "leave it out, or change policy.executables", "the argument %q of %q %s", arg, program, why)
		return fault.With(fault.With(denial, "argv0", program), "argument", arg)
	}
	return nil
}

func checkEnv(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	keys := slices.Sorted(maps.Keys(r.Command.Env))
	for _, s := range r.Secrets { // Naming a secret allows its variable, unless the operator denies it.
		keys = append(keys, s.Env)
	}
	for i, key := range keys {
		names := func(pattern string) bool { return screen.MatchWildcard(pattern, key) }
		switch {
		case DeniesVariable(c, key):
			return fault.With(fault.New(rpc.CodeEnvDenied, "leave it out of command.env and secrets", "the operator denies the variable %q", key), "key", key)
		case i < len(r.Command.Env) && !slices.ContainsFunc(c.Policy.AllowedEnv, names) && !slices.ContainsFunc(r.Policy.AllowedEnv, names):
			return fault.With(fault.New(rpc.CodeEnvDenied, "add it to policy.allowed_env", "the variable %q is not allowed", key), "key", key)
		}
	}
	return nil
}

// DeniesVariable reports whether the operator lets no request set a variable.
func DeniesVariable(c *config.Config, key string) bool {
	return slices.ContainsFunc(c.Policy.DeniedEnv, func(pattern string) bool { return screen.MatchWildcard(pattern, key) })
}

// TakesCallersPath reports whether environment.path holds. A name on the operator's list of programs means the system's program.
func TakesCallersPath(c *config.Config) bool {
	return slices.Contains(c.Autonomy.AllowedCommands, rpc.AnyCommand) && !DeniesVariable(c, "PATH")
}

func checkLimits(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	for _, limit := range request.Limits {
		if value, ceiling := limit.Of(&r.Limits), *limit.Of(c.Ceilings()); value != nil && *value > ceiling {
			field := "limits." + limit.Name
			denial := fault.New(rpc.CodeLimitExceeded, "ask for less, or have the operator raise "+field,
				"%s is %d, above the ceiling of %d", field, *value, ceiling)
			return fault.With(fault.With(denial, "field", field), "ceiling", strconv.FormatInt(ceiling, 10))
		}
	}
	return nil
}

// AllowedHosts returns the hosts that a normalised request asks to reach.
func AllowedHosts(p *rpc.Policy) hosts.List {
	switch p.Network {
	case rpc.NetworkAllowlist:
		return hosts.ParseList(p.AllowedHosts)
	case rpc.NetworkEnabled:
		return append(hosts.ParseList(p.AllowedHosts), hosts.Pattern{Host: hosts.AnyPublic})
	default:
		return nil
	}
}

// HostCeiling returns the hosts that a normalised policy may ask for. Of the user's own loopback it has only the ports
// that the policy names, so that no allowed name can lead to another.
func HostCeiling(c *config.Config, p *rpc.Policy) hosts.List {
	ceiling := hosts.ParseList(c.Network.AllowedHosts)
	for _, asked := range AllowedHosts(p) {
		if c.Network.OwnLoopback && asked.Port != 0 && slices.Contains(hosts.Loopback, asked.Host) {
			ceiling = append(ceiling, asked)
		}
	}
	return ceiling
}

func checkNetwork(c *config.Config, r *rpc.RunJobRequest) *rpc.Error {
	if r.Policy.Network == rpc.NetworkDisabled {
		return nil
	}
	ceiling := HostCeiling(c, &r.Policy)
	for _, p := range AllowedHosts(&r.Policy) {
		var denial *rpc.Error
		switch {
		case p.Host == hosts.AnyPublic && c.Autonomy.Level != config.Full:
			denial = fault.New(rpc.CodeNetworkDenied, `name the hosts in policy.allowed_hosts, or have the operator set autonomy.level to "full"`,
				"the request asks for any public host, and the autonomy level is %s", c.Autonomy.Level)
		case !ceiling.Covers(p) && c.Network.OwnLoopback && slices.Contains(hosts.Loopback, p.Host):
			denial = fault.New(rpc.CodeNetworkDenied, `name one, as in "localhost:5432"`, "%q would allow every port of the host's loopback", p)
		case !ceiling.Covers(p):
			denial = fault.New(rpc.CodeNetworkDenied, ceilingHint(ceiling, p), "%q is not within the operator's [network] allowed_hosts", p)
		default:
			continue
		}
		return fault.With(denial, "host", p.String())
	}
	return nil
}

func ceilingHint(ceiling hosts.List, p hosts.Pattern) string {
	if i := slices.IndexFunc(ceiling, func(c hosts.Pattern) bool { return ceiling.Covers(hosts.Pattern{Host: p.Host, Port: c.Port}) }); i >= 0 {
		return fmt.Sprintf("ask for %q, or have the operator add %q", hosts.Pattern{Host: p.Host, Port: ceiling[i].Port}, p)
	}
	if addr, isAddr := p.Host.Addr(); isAddr && !hosts.IsPublic(addr) || p.Host == hosts.Localhost {
		return fmt.Sprintf(`the operator can add %q there: "*" is for public hosts only`, p)
	}
	return fmt.Sprintf("the operator can add %q there", p)
}

// unusedSecrets returns a note on each of the first few secrets whose hosts the job cannot reach.
func unusedSecrets(r *rpc.RunJobRequest) (notes []string) {
	const most = 2
	for _, s := range r.Secrets {
		allowed := AllowedHosts(&r.Policy)
		if len(s.Hosts) > 0 && len(notes) < most && !slices.ContainsFunc(hosts.ParseList(s.Hosts), allowed.Overlaps) {
			notes = append(notes, fmt.Sprintf("none of the hosts of the secret %.64q is in policy.allowed_hosts", s.Env))
		}
	}
	return notes
}
