package workspace

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/rpc"
)

// defaultQuotaMB is the quota of a workspace that asks for none: 5 GiB.
const defaultQuotaMB = 5120

// overlaid returns settings with the fields that given has.
func overlaid(s, given rpc.WorkspaceSettings) rpc.WorkspaceSettings {
	s.Policy, s.Limits, s.Backend = cmp.Or(given.Policy, s.Policy), cmp.Or(given.Limits, s.Limits), cmp.Or(given.Backend, s.Backend)
	s.QuotaMB, s.GitName, s.GitEmail = cmp.Or(given.QuotaMB, s.QuotaMB), cmp.Or(given.GitName, s.GitName), cmp.Or(given.GitEmail, s.GitEmail)
	s.SSHKnownHosts, s.Git, s.Follow = cmp.Or(given.SSHKnownHosts, s.SSHKnownHosts), cmp.Or(given.Git, s.Git), cmp.Or(given.Follow, s.Follow)
	if given.Env != nil {
		s.Env = given.Env
	}
	return s
}

// checkOwn checks the settings that are no part of a request.
func checkOwn(s *rpc.WorkspaceSettings, maxQuotaMB int64) error {
	for field, text := range map[string]*string{"git_name": s.GitName, "git_email": s.GitEmail} {
		if text != nil && (len(*text) > 256 || strings.ContainsAny(*text, "<>") || strings.ContainsFunc(*text, unicode.IsControl)) {
			return fault.Invalid(field, "must be at most 256 bytes, without < and > or a control character")
		}
	}
	if err := request.CheckGit("git", s.Git); err != nil {
		return err
	}
	switch quota := s.QuotaMB; {
	case quota != nil && *quota < 1:
		return fault.Invalid("quota_mb", "must be at least 1, not %d", *quota)
	case quota != nil && *quota > maxQuotaMB:
		err := fault.New(rpc.CodeLimitExceeded, "ask for less, or have the operator raise workspaces.max_quota_mb", "quota_mb is %d, above the ceiling of %d", *quota, maxQuotaMB)
		return fault.With(fault.With(err, "field", "quota_mb"), "ceiling", strconv.FormatInt(maxQuotaMB, 10))
	}
	return nil
}

// Apply gives a request a workspace's defaults, for each field that it leaves out.
// The request then shares memory with them.
func Apply(s *rpc.WorkspaceSettings, r *rpc.RunJobRequest) {
	if s.Policy != nil {
		applyPolicy(s.Policy, &r.Policy)
	}
	r.Policy.AllowShell = true
	if s.Limits != nil {
		for _, limit := range request.Limits {
			*limit.Field(&r.Limits) = cmp.Or(limit.Of(&r.Limits), limit.Of(s.Limits))
		}
	}
	if s.Backend != nil && r.Backend.Kind == "" {
		r.Backend = rpc.Backend{Kind: s.Backend.Kind, Profile: cmp.Or(r.Backend.Profile, s.Backend.Profile), Image: cmp.Or(r.Backend.Image, s.Backend.Image)}
		if r.Backend.Image != "" && r.Backend.Kind == rpc.LocalProcess {
			r.Backend.Kind = ""
		}
	}
	if len(s.Env) > 0 {
		env := maps.Clone(s.Env)
		for _, secret := range r.Secrets {
			delete(env, secret.Env)
		}
		maps.Copy(env, r.Command.Env)
		r.Command.Env = env
		if r.Policy.AllowedEnv != nil || !request.ScreenIsOff(&r.Policy) { // Otherwise any variable is allowed.
			r.Policy.AllowedEnv = slices.Concat(r.Policy.AllowedEnv, slices.Sorted(maps.Keys(s.Env)))
		}
	}
}

func applyPolicy(defaults, p *rpc.Policy) {
	p.Screen = cmp.Or(p.Screen, defaults.Screen)
	orDefault(&p.AllowedCommands, defaults.AllowedCommands)
	orDefault(&p.AllowedEnv, defaults.AllowedEnv)
	orDefault(&p.Require, defaults.Require)
	orDefault(&p.ArtifactGlobs, defaults.ArtifactGlobs)
	orDefault(&p.ArtifactDenyGlobs, defaults.ArtifactDenyGlobs)
	if p.Network == "" && p.AllowedHosts == nil { // the two are one choice
		p.Network, p.AllowedHosts = defaults.Network, defaults.AllowedHosts
	}
	p.WritePolicy = cmp.Or(p.WritePolicy, defaults.WritePolicy)
	if p.Executables == nil {
		p.Executables = defaults.Executables
	}
}

func orDefault[T any](list *[]T, defaults []T) {
	if *list == nil {
		*list = defaults
	}
}

// summary returns what callers are shown of a record. The credentials in its variables are masked.
func (r *Record) summary(id rpc.WorkspaceID) rpc.WorkspaceSummary {
	s := rpc.WorkspaceSummary{ID: id, CreatedAt: r.CreatedAt, From: r.Source, WorkspaceSettings: r.Settings}
	s.Env = maps.Clone(s.Env)
	for name, value := range s.Env {
		s.Env[name] = credential.MaskVariable(name, value)
	}
	return s
}

// unmask returns the given variables, with the stored value for each that comes back as it was shown.
// It refuses any other masked value, which would give jobs the mask in place of a credential.
func unmask(given, stored map[string]string) (map[string]string, error) {
	env := maps.Clone(given)
	for name, value := range given {
		old, found := stored[name]
		switch {
		case found && value == credential.MaskVariable(name, old):
			env[name] = old
		case credential.LooksMasked(name, value):
			return nil, fault.Invalid("env", "%s has *** where workspace.info has masked a credential; give its real value", name)
		}
	}
	return env, nil
}

// InHome are the variables of a workspace's jobs whose values are paths relative to $HOME.
var InHome = []string{"GIT_CONFIG_GLOBAL=.gitconfig", "npm_config_cache=.npm"}

// unattended are the variables that keep a program from waiting for a person. An editor that
// changes nothing accepts a merge's message, and aborts a commit that has none.
var unattended = strings.Fields(`EDITOR=true VISUAL=true GIT_EDITOR=true GIT_SEQUENCE_EDITOR=true PAGER=cat GIT_PAGER=cat
	GIT_TERMINAL_PROMPT=0 PIP_NO_INPUT=1 DEBIAN_FRONTEND=noninteractive`)

// Env returns the variables of a workspace's jobs, apart from InHome. A request's own variables override them.
// A job on a terminal does not get the unattended ones, since somebody can answer there.
func Env(id rpc.WorkspaceID, terminal bool) []string {
	env := []string{
		"WORKSPACE_ID=" + string(id), "PYTHONDONTWRITEBYTECODE=1", "PYTHONUNBUFFERED=1",
		"EMAIL=" + string(id) + "@workspace.invalid", // git's last resort, so that a commit always has an author
	}
	if !terminal {
		env = append(env, unattended...)
	}
	return env
}

// GitConfig returns the text of git's system configuration, above which a job can set its own, or "".
func GitConfig(s *rpc.WorkspaceSettings) (text string) {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	for i, value := range []*string{s.GitName, s.GitEmail} {
		if value != nil && *value != "" {
			text += "\n[user]\n" + []string{"name", "email"}[i] + ` = "` + escape.Replace(*value) + "\"\n"
		}
	}
	return text
}
