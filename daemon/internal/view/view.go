// Package view gives a sandbox what its request asks for of the host: the directory's own path, the caller's mounts
// and environment, a build cache, and for a live directory the directory itself.
package view

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// A View is what one sandbox gets. It holds the caller's directories open, since the caller may be gone by the time that the sandbox is built.
type View struct {
	// Notes say what the sandbox goes without.
	Notes []string

	workspaces *workspace.Service
	caller     auth.Caller
	request    *rpc.RunJobRequest
	wanted     []wanted

	held  *helperproto.Mounts // nil if nothing is mounted
	cache *workspace.Workspace
	guest guestproto.View
}

// A wanted is a mount that has yet to be opened.
type wanted struct {
	helperproto.Source
	guestproto.Mount
	// field names the part of the request that asks for it.
	field string
}

// Open returns the view for a normalised request. live is nil unless the sandbox works in a directory of the host. The View must be closed.
func Open(ctx context.Context, workspaces *workspace.Service, caller auth.Caller, r *rpc.RunJobRequest, live *LiveDir) (*View, error) {
	e, own := &r.Environment, request.OwnPath(&r.Workspace)
	v := &View{workspaces: workspaces, caller: caller, request: r}
	v.guest = guestproto.View{ReadOnly: r.Policy.WritePolicy == rpc.WriteReadOnly, Home: e.Home, Links: namedTexts(e.Links), Files: namedTexts(e.Files)}
	v.guest.KeepPrograms = !policy.TakesCallersPath(workspaces.Config())
	// Such a path hides a part of /workspace, so a command that starts there does without it.
	if !layout.Within(own, layout.WorkspacePath) || layout.Within(r.Command.Cwd, own) {
		v.guest.OwnPath = own
	}
	if live != nil {
		v.wanted = live.mounts
	}
	for i, m := range r.Mounts {
		w := wanted{helperproto.Source{Path: m.Source, Writable: m.Writable}, guestproto.Mount{Target: m.Target, PrivateWrites: m.PrivateWrites, Optional: m.Optional}, fmt.Sprintf("mounts[%d]", i)}
		if v.guest.OwnPath != "" && fstree.Beneath(m.Target, own) {
			w.Target = layout.WorkspacePath + strings.TrimPrefix(m.Target, own)
		}
		for _, hidden := range m.Hidden {
			w.Covers = append(w.Covers, guestproto.Cover{Path: hidden})
		}
		v.wanted = append(v.wanted, w)
	}
	return v, v.openMounts(ctx)
}

func namedTexts(byPath map[string]string) (all []guestproto.NamedText) {
	for _, path := range slices.Sorted(maps.Keys(byPath)) {
		all = append(all, guestproto.NamedText{Path: path, Text: byPath[path]})
	}
	return all
}

func (v *View) isReduced() bool {
	return v.workspaces.Config().Jail.Isolation == config.IsolationReduced && v.request.Backend.Kind == rpc.LocalProcess
}

// obstacle says why the sandbox can have no such mount, whatever its source is, or returns nil.
func (v *View) obstacle(w *wanted) *rpc.Error {
	switch {
	case v.request.Backend.Kind == rpc.Firecracker:
		return fault.New(rpc.CodeBackendUnavailable, `work on a copy, or set backend.kind to "local_process" or "container"`,
			"a microVM shares no directory with the host, as Firecracker gives its guest only block devices")
	case request.HasUsers(v.request) && v.workspaces.Sandboxes.HasHelper() && !v.caller.Root:
		return fault.New(rpc.CodePathDenied, `work on a copy, or give the user "job", with --user job`,
			"a sandbox with a root of its own mounts nothing of yours, since that root would pass over the modes which keep you out")
	case v.isReduced() && (w.Writable || w.Target != w.Path || len(w.Covers) > 0):
		return fault.New(rpc.CodeBackendUnavailable, "work on a copy, or use a host with user namespaces or the package",
			"reduced isolation has no mounts, so it can only show a whole directory, read-only, at its own path")
	}
	return v.caller.MayMount(v.workspaces.Sandboxes.HasHelper())
}

// openMounts opens what is wanted with the caller's rights, and tells the guest of those that are open.
func (v *View) openMounts(ctx context.Context) (err error) {
	v.Notes, v.guest.Mounts = nil, nil
	var asked []*wanted
	var sources []helperproto.Source
	for i := range v.wanted {
		w := &v.wanted[i]
		if refusal := v.obstacle(w); refusal == nil {
			asked, sources = append(asked, w), append(sources, w.Source)
		} else if err := v.doWithout(w, refusal); err != nil {
			return err
		}
	}
	if len(asked) == 0 {
		return nil
	}
	if v.held, err = v.workspaces.Sandboxes.OpenMounts(ctx, v.caller.Conn, sources); err != nil {
		return fault.From(fmt.Errorf("cannot open the mounts with your rights: %w", err), rpc.CodeBackendUnavailable, fault.HelperHint)
	}
	for i, w := range asked {
		if why := v.held.Refusals[i]; why == "" {
			w.Mount.Source = len(v.guest.Mounts)
			v.guest.Mounts = append(v.guest.Mounts, w.Mount)
		} else if err := v.doWithout(w, fault.New(rpc.CodePathDenied, hintFor(why), "%s", why)); err != nil {
			v.Close()
			return err
		}
	}
	return nil
}

func hintFor(refusal string) string {
	for _, setting := range []string{"writable_roots", "workspace_roots"} {
		if strings.Contains(refusal, setting) {
			return "have the operator add the directory, or one above it, to " + setting + " in the helper's configuration"
		}
	}
	if strings.HasPrefix(refusal, helperproto.WithoutRights) {
		return "work on a copy, or run without the daemon, by --store-dir"
	}
	return "name a project's or a tool's directory that you can read"
}

// doWithout notes that an optional mount is refused. For any other it returns the error.
func (v *View) doWithout(w *wanted, refusal *rpc.Error) error {
	const mostNotes = 3
	message := fault.Clip(fmt.Sprintf("%s is not mounted: %s", w.Path, refusal.Message))
	if !w.Optional {
		return fault.With(fault.With(fault.New(refusal.Code, refusal.Hint, "%s", message), "field", w.field), "path", w.Path)
	}
	if len(v.Notes) < mostNotes {
		v.Notes = append(v.Notes, message)
	}
	return nil
}

// Complete adds the view to the spec of a sandbox that is about to be built.
func (v *View) Complete(ctx context.Context, spec *helperproto.Spec) error {
	if v.held != nil && v.held.Lost() { // The helper has been restarted.
		v.Close()
		if err := v.openMounts(ctx); err != nil {
			return err
		}
	}
	if v.held != nil {
		spec.Mounts = v.held.ID
	}
	g := &v.guest
	if v.cache == nil && v.request.Environment.Cache != "" && spec.Kind != helperproto.MicroVM && !spec.Live && !spec.HasUsers() && v.request.Workspace.ID == "" && !v.isReduced() && !v.hasPlainSecret() {
		v.openCache(ctx, spec.Limits.DiskMB)
	}
	if v.cache != nil {
		if spec.Cache = v.cache.Volume; spec.Cache == "" {
			spec.CacheDir = v.cache.Dir()
		}
	}
	spec.Unfinished = g.ReadOnly || g.OwnPath != "" || len(g.Mounts)+len(g.Links)+len(g.Files) > 0
	return nil
}

// hasPlainSecret reports whether the job can read a secret's value, which it might leave in a cache for later jobs.
func (v *View) hasPlainSecret() bool {
	return slices.ContainsFunc(v.request.Secrets, func(s rpc.Secret) bool { return len(s.Hosts) == 0 })
}

// openCache lets the job go without its cache after any failure, since that costs only time.
func (v *View) openCache(ctx context.Context, sizeMB int64) {
	cache, err := v.workspaces.Manager.OpenCache(ctx, v.caller.Name, v.request.Environment.Cache, sizeMB)
	if err == nil && cache.Volume == "" && v.workspaces.Sandboxes.HasHelper() {
		cache.Close()
		err = errors.New("the helper can make no volumes")
	}
	if err != nil {
		v.Notes = append(v.Notes, fault.Clip(fmt.Sprint("the job has no build cache: ", err)))
		return
	}
	v.cache = cache
	v.guest.Mounts = append(v.guest.Mounts, guestproto.Mount{Source: len(v.guest.Mounts), Target: layout.HomePath + "/.cache"})
}

// Settings returns those for the sandbox's set-up. of is nil unless the sandbox has a persistent workspace's settings.
func (v *View) Settings(of *rpc.WorkspaceSettings) sandbox.Settings {
	c, e := v.workspaces.Config(), &v.request.Environment
	git := e.Git
	if of != nil {
		git = cmp.Or(git, *cmp.Or(of.Git, &git))
		git.Config += workspace.GitConfig(of)
	}
	env := guestproto.Environment{Authorities: e.Authorities, GitConfig: git.Config, GitIgnore: git.Ignore, GitAttributes: git.Attributes}
	env.Umask, env.HasUmask = request.Umask(e)
	if policy.TakesCallersPath(c) {
		env.Path = e.Path
	}
	for _, key := range slices.Sorted(maps.Keys(e.Variables)) {
		if !policy.DeniesVariable(c, key) {
			env.Variables = append(env.Variables, key+"="+e.Variables[key])
		}
	}
	return sandbox.Settings{View: v.guest, Environment: env}
}

// Mounted returns the paths in the workspace that have other directories mounted on them. They are no part of a job's changes.
func (v *View) Mounted() (paths []string) {
	for _, m := range v.guest.Mounts {
		if inside, found := strings.CutPrefix(m.Target, layout.WorkspacePath+"/"); found {
			paths = append(paths, inside)
		}
	}
	return outermost(paths)
}

// outermost sorts paths, and removes each that is or lies beneath another.
func outermost(paths []string) (kept []string) {
	slices.SortFunc(paths, fstree.Compare)
	for _, path := range paths {
		if last := len(kept) - 1; last < 0 || path != kept[last] && !fstree.Beneath(path, kept[last]) {
			kept = append(kept, path)
		}
	}
	return kept
}

// Close gives up what the view holds. A sandbox that has been built keeps its mounts. Close does nothing to a nil View.
func (v *View) Close() {
	if v == nil {
		return
	}
	if v.held != nil {
		v.held.Release()
	}
	if v.cache != nil {
		v.cache.Close()
	}
	v.held, v.cache = nil, nil
}
