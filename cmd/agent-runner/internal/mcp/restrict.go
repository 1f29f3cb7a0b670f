package mcp

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// policy returns what the user has chosen for the workspace.
func (s *session) policy() *rpc.Policy { return cmp.Or(s.Workspace.Policy, &rpc.Policy{}) }

// restrict confines a request of sandbox_run to what the user has chosen. The request may narrow that, never widen it.
func (s *session) restrict(ctx context.Context, r *rpc.RunJobRequest) error {
	errImage := restrictImage(r, cmp.Or(s.Workspace.Backend, &rpc.Backend{}))
	r.Backend = *cmp.Or(s.Workspace.Backend, &r.Backend)
	own := s.policy()
	errNetwork, errCommands := restrictNetwork(&r.Policy, own, s.Runner.StoreDir != ""), restrictCommands(r, own)
	errSource := s.restrictSource(&r.Workspace) // Even a refusal is logged with the resolved path.
	err := cmp.Or(errNetwork, errCommands, errSource, errImage, refuseHostsOwn(r))
	if err != nil {
		command := r.Command.Argv
		if r.Command.Shell != "" {
			command = []string{"bash", "-c", r.Command.Shell}
		}
		s.report(ctx, rpc.ReportParams{Action: sandboxRun, Command: command, Subject: r.Workspace.Path}, err)
		return err
	}
	setup, err := s.SetupFor(r)
	r.Mounts, r.Environment = setup.Mounts, setup.Environment
	if r.Workspace.Path != "" && !path.IsAbs(r.Command.Cwd) && filepath.IsLocal(cmp.Or(r.Command.Cwd, ".")) {
		r.Command.Cwd = path.Join(r.Workspace.Path, r.Command.Cwd)
	}
	return err
}

// restrictImage leaves a model only the image that the user has named, and root only there.
func restrictImage(r *rpc.RunJobRequest, own *rpc.Backend) error {
	if r.Backend.Image != "" && r.Backend.Image != own.Image || r.Command.User != "" && own.Image == "" {
		return refusal(rpc.CodeImageDenied, "leave them out, or ask the user to start the server with --image", "backend.image and command.user are only for the image that the user has named")
	}
	return nil
}

// refuseHostsOwn refuses the parts of a request that reach the host with the user's rights.
func refuseHostsOwn(r *rpc.RunJobRequest) error {
	w := &r.Workspace
	if r.Mounts != nil || !reflect.ValueOf(r.Environment).IsZero() || w.OwnPath != "" || w.Since != "" || w.SnapshotStrategy != "" && !strings.EqualFold(string(w.SnapshotStrategy), string(rpc.SnapshotCopy)) {
		return refusal(rpc.CodePathDenied, "leave them out; the job gets the user's tools, and what they have named with --mount",
			"mounts, environment, workspace.own_path and a live directory are not for a model")
	}
	return nil
}

// report adds to the audit log an action or refusal that the runner has not seen.
func (s *session) report(ctx context.Context, p rpc.ReportParams, refusal error) {
	if e, ok := errors.AsType[*rpc.Error](refusal); ok {
		p.Code, p.Message = e.Code, e.Message
	}
	_ = s.Client.ReportToAudit(context.WithoutCancel(ctx), p) // A caller that is limited to a workspace may not report.
}

func isOpen(p *rpc.Policy) bool {
	return strings.EqualFold(string(p.Network), string(rpc.NetworkEnabled)) || slices.Contains(p.AllowedHosts, "*")
}

// restrictNetwork holds a request to the user's hosts. An embedded runner opens any port of the loopback that is named, so there "*" does not cover those.
func restrictNetwork(p, own *rpc.Policy, isEmbedded bool) error {
	beyond := func(host string) bool {
		return !slices.ContainsFunc(own.AllowedHosts, func(chosen string) bool {
			host, chosen = strings.ToLower(host), strings.ToLower(chosen)
			onItsPort, _ := path.Match(chosen, host)
			onAnyPort, _ := path.Match(chosen+":*", host)
			return host == chosen || !strings.Contains(chosen, "[") && (onItsPort || onAnyPort)
		})
	}
	switch {
	case p.Network == "" && p.AllowedHosts == nil:
		p.Network, p.AllowedHosts = own.Network, own.AllowedHosts
	case !isOpen(own) && (isOpen(p) || slices.ContainsFunc(p.AllowedHosts, beyond)),
		isEmbedded && slices.ContainsFunc(p.AllowedHosts, func(host string) bool { return daemon.NamesLoopback(host) && !slices.Contains(own.AllowedHosts, host) }):
		return refusal(rpc.CodeNetworkDenied, hostHint, "policy.allowed_hosts may name only these: %q", own.AllowedHosts)
	}
	return nil
}

// isStrict reports whether the user has chosen the screen, or a policy that only the screen can enforce.
func isStrict(own *rpc.Policy) bool {
	listsPrograms := own.AllowedCommands != nil && !slices.Contains(own.AllowedCommands, rpc.AnyCommand)
	return own.Screen != nil && *own.Screen || listsPrograms || len(own.Executables) > 0
}

// restrictCommands allows any program by default, as workspace_exec does, and otherwise holds r to the user's choice.
func restrictCommands(r *rpc.RunJobRequest, own *rpc.Policy) error {
	p, programs := &r.Policy, own.AllowedCommands
	switch {
	case !isStrict(own):
		p.Screen = cmp.Or(p.Screen, new(false))
	case p.Screen != nil && !*p.Screen:
		return refusal(rpc.CodeCommandDenied, "leave it out", "policy.screen: the user has chosen to have commands screened")
	default:
		p.AllowShell = p.AllowShell && r.Command.Shell != "" // The script of a shell in argv would not be screened.
		if programs == nil && own.Screen != nil && *own.Screen {
			programs = []string{rpc.DevCommands}
		} else if programs == nil {
			programs = []string{rpc.AnyCommand}
		}
	}
	if p.Executables == nil {
		p.Executables = own.Executables
	} else {
		maps.Copy(p.Executables, own.Executables)
	}
	if !narrow(&p.AllowedCommands, programs) {
		return refusal(rpc.CodeCommandDenied, "leave it out", "policy.allowed_commands may name only these: %q", programs)
	}
	if !narrow(&p.AllowedEnv, own.AllowedEnv) {
		return refusal(rpc.CodeEnvDenied, "leave it out", "policy.allowed_env may name only these: %q", own.AllowedEnv)
	}
	return nil
}

// narrow makes chosen the default of a list, and reports whether the list then stays within it. Nil chooses nothing.
func narrow(list *[]string, chosen []string) bool {
	if *list == nil {
		*list = slices.Clone(chosen)
	}
	return chosen == nil || slices.Contains(chosen, "*") || !slices.ContainsFunc(*list, func(name string) bool { return !slices.Contains(chosen, name) })
}

func (s *session) restrictSource(w *rpc.Workspace) error {
	switch {
	case w.ID != "":
		return refusal(rpc.CodeUnauthorized, "use workspace_exec", "workspace.id: sandbox_run has no persistent workspace")
	case len(w.AllowSecretPaths) > 0:
		return refusal(rpc.CodePathDenied, "leave it out; "+secretHint, "workspace.allow_secret_paths: the user's secret files are not for a model")
	case w.Path == "":
		return nil
	}
	actual, err := filepath.Abs(w.Path)
	if resolved, missing := filepath.EvalSymlinks(actual); missing == nil {
		actual = resolved
	}
	if err != nil || !fstree.Within(actual, s.Roots...) || fstree.IsPrivate(actual) {
		return refusal(rpc.CodePathDenied, "the user can add a directory by starting this server with --root", "workspace.path must be within %q, and no secret path or store", s.Roots)
	}
	w.Path = actual
	if err := s.restrictGlobs(w); err != nil {
		return err
	}
	if err := fstree.CheckNotHome(actual, w.Include); err != nil {
		return refusal(rpc.CodePathDenied, "name a project's directory", "workspace.path: %v", err)
	}
	return nil
}

// restrictGlobs adds the user's globs to w. The globs are relative to one directory, so it refuses a copy that starts
// above or beneath that directory, which could contain what they exclude.
func (s *session) restrictGlobs(w *rpc.Workspace) error {
	own := &s.Copied
	if own.Path == "" {
		return nil
	}
	base, err := filepath.EvalSymlinks(own.Path)
	switch {
	case err != nil:
		return err
	case w.Path == base && len(own.Include) > 0 && len(w.Include) > 0:
		return refusal(rpc.CodePathDenied, "leave it out, or use workspace.exclude", "workspace.include: the user has chosen %q", own.Include)
	case w.Path == base:
		w.Include, w.AllowSecretPaths = append(w.Include, own.Include...), own.AllowSecretPaths
	case len(own.Include)+len(own.Exclude) > 0 && (fstree.Within(w.Path, base) || fstree.Within(base, w.Path)):
		return refusal(rpc.CodePathDenied, "copy that directory, and set command.cwd", "workspace.path: the user has chosen what is copied of %s", base)
	}
	w.Exclude = append(w.Exclude, own.Exclude...)
	return nil
}
