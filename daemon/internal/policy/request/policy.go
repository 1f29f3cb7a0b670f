package request

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// ScreenIsOff reports whether a policy asks to do without the screen. Package policy decides whether it may.
func ScreenIsOff(p *rpc.Policy) bool { return p.Screen != nil && !*p.Screen }

// allowByDefault allows shells, and any program and variable for which the policy has no list.
func allowByDefault(p *rpc.Policy) {
	p.AllowShell = true
	if p.AllowedCommands == nil {
		p.AllowedCommands = []string{rpc.AnyCommand}
	}
	if p.AllowedEnv == nil {
		p.AllowedEnv = []string{"*"}
	}
}

func normalizeAllowedEnv(p *rpc.Policy) error {
	names := p.AllowedEnv
	err := normalizeList("policy.allowed_env", &names, nil)
	if !ScreenIsOff(p) { // Otherwise an empty list must not become nil, which allows any variable.
		p.AllowedEnv = names
	}
	return err
}

func normalizePolicy(p *rpc.Policy) error {
	if ScreenIsOff(p) {
		allowByDefault(p)
	}
	if p.AllowedCommands == nil {
		p.AllowedCommands = []string{rpc.DevCommands}
	}
	if p.Network == "" && len(p.AllowedHosts) > 0 {
		p.Network = rpc.NetworkAllowlist
	}
	err := first(
		CheckCommands("policy.allowed_commands", p.AllowedCommands),
		normalizeExecutables(p),
		normalizeAllowedEnv(p),
		NormalizeNetwork(&p.Network),
		normalizeList("policy.allowed_hosts", &p.AllowedHosts, allowedHost),
		normalizeList("policy.require", &p.Require, func(field string, key *rpc.IsolationKey) error {
			return Enum(field, key, rpc.IsolateFilesystem, rpc.IsolateNetwork, rpc.IsolateMemory, rpc.IsolateCPU,
				rpc.IsolateProcesses, rpc.IsolateDisk, rpc.IsolateSyscalls)
		}),
		Enum("policy.write_policy", &p.WritePolicy, rpc.WriteWorkspaceOnly, rpc.WriteReadOnly),
		normalizeList("policy.artifact_globs", &p.ArtifactGlobs, glob),
		normalizeList("policy.artifact_deny_globs", &p.ArtifactDenyGlobs, glob),
	)
	if p.Network == rpc.NetworkAllowlist && slices.Contains(p.AllowedHosts, "*") {
		p.Network = rpc.NetworkEnabled
	}
	return err
}

// CheckCommands checks a list of allowed commands.
func CheckCommands(field string, commands []string) error {
	return normalizeList(field, &commands, func(field string, name *string) error {
		if strings.HasPrefix(*name, "@") && *name != rpc.DevCommands {
			return fault.Invalid(field, "%.80q is no list of commands; there is %q", *name, rpc.DevCommands)
		}
		return nil
	})
}

func normalizeExecutables(p *rpc.Policy) error {
	if len(p.Executables) > maxListLength {
		return fault.TooLarge("policy.executables", maxListLength, "programs")
	}
	for name, rules := range p.Executables {
		field := "policy.executables." + name
		if rules.SHA256 != "" {
			hash, err := fstree.ParseHash(strings.TrimPrefix(rules.SHA256, "sha256:"))
			if err != nil {
				return fault.Invalid(field+".sha256", "want 64 hexadecimal digits")
			}
			rules.SHA256 = hash.String()
		}
		allow := rules.AllowArgs // Check a copy: an empty list allows no argument, and must not become nil.
		if err := first(normalizeList(field+".allow_args", &allow, nil), normalizeList(field+".deny_args", &rules.DenyArgs, nil)); err != nil {
			return err
		}
		p.Executables[name] = rules
	}
	if len(p.Executables) == 0 {
		p.Executables = nil
	}
	return nil
}

const (
	maxSecrets     = 64
	maxSecretBytes = 64 << 10
	maxSecretHosts = 32
)

// NormalizeNetwork checks a policy's network mode, and fills in its default.
func NormalizeNetwork(mode *rpc.Network) error {
	return Enum("policy.network", mode, rpc.NetworkDisabled, rpc.NetworkAllowlist, rpc.NetworkEnabled)
}

// NormalizeHosts checks and normalises an operator's list of hosts, which may also contain address ranges.
func NormalizeHosts(field string, list []string) error {
	return normalizeList(field, &list, func(field string, text *string) error {
		_, err := normalizeHost(field, text)
		return err
	})
}

func normalizeHost(field string, text *string) (hosts.Pattern, error) {
	p, err := hosts.Parse(*text)
	if err != nil {
		shown := *text
		if at := strings.LastIndexByte(shown, '@'); at >= 0 { // Do not repeat credentials.
			shown = "…" + shown[at:]
		}
		return p, fault.Invalid(field, "%.300q %v", shown, err)
	}
	*text = p.String()
	return p, nil
}

func allowedHost(field string, text *string) error {
	p, err := normalizeHost(field, text)
	if err == nil && p.IsRange() {
		return fault.Invalid(field, "%q is a range, which only the operator's list may have: name each address", *text)
	}
	return err
}

func secretHost(field string, text *string) error {
	if err := allowedHost(field, text); err != nil || !strings.HasPrefix(*text+":", "*:") {
		return err
	}
	return fault.Invalid(field, "%q would give the secret to any host: name those that are to get it", *text)
}

// normalizeSecrets checks the names and hosts of a request's secrets. CheckValues checks their values.
func normalizeSecrets(r *rpc.RunJobRequest) error {
	if len(r.Secrets) > maxSecrets {
		return fault.TooLarge("secrets", maxSecrets, "elements")
	}
	for i := range r.Secrets {
		s, field := &r.Secrets[i], fmt.Sprintf("secrets[%d]", i)
		_, inEnv := r.Command.Env[s.Env]
		switch {
		case s.Env == "" || len(s.Env) > 256 || strings.ContainsAny(s.Env, "=\x00"):
			return fault.Invalid(field+".env", "must be the name of a variable") // The value is not quoted, as it may be NAME=VALUE.
		case inEnv || slices.ContainsFunc(r.Secrets[:i], func(other rpc.Secret) bool { return other.Env == s.Env }):
			return fault.Invalid(field+".env", "%q is set twice", s.Env)
		case len(s.Hosts) > maxSecretHosts:
			return fault.TooLarge(field+".hosts", maxSecretHosts, "elements")
		// An empty list is more likely a filter that matched nothing than a wish to show the job the value.
		case s.Hosts != nil && len(s.Hosts) == 0:
			return fault.Invalid(field+".hosts", "is empty: name the hosts, or leave it out to give the job the value itself")
		}
		if err := normalizeList(field+".hosts", &s.Hosts, secretHost); err != nil {
			return err
		}
	}
	if len(r.Secrets) == 0 {
		r.Secrets = nil
	}
	return nil
}

// CheckValues checks the secrets' values in a request that is about to run. It trims white space from a value that goes
// into headers, because a value that was read from a file may end in a newline.
func CheckValues(secrets []rpc.Secret) error {
	for i := range secrets {
		s, field := &secrets[i], fmt.Sprintf("secrets[%d].value", i)
		if len(s.Hosts) > 0 {
			s.Value = strings.TrimSpace(s.Value)
		}
		switch {
		case s.Value == "":
			err := fault.Invalid(field, "is required for %q", s.Env)
			err.Hint = "values are never stored, so a replay needs them again: give job.replay its secrets, or `agent-runner replay` --secret"
			return err
		case len(s.Value) > maxSecretBytes:
			return fault.TooLarge(field, maxSecretBytes, "bytes")
		case strings.Contains(s.Value, "\x00"):
			return fault.Invalid(field, "holds a NUL byte")
		case len(s.Hosts) > 0 && strings.ContainsFunc(s.Value, unicode.IsControl):
			return fault.Invalid(field, "holds a control character, which no header can")
		}
	}
	return nil
}
