package e2b

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// The templates that clients ask for unless they are told otherwise.
const baseTemplate, interpreterTemplate = "base", "code-interpreter-v1"

// userHome is the home of E2B's user.
const userHome = "/home/" + defaultUser

// An origin is what a template's name stands for.
type origin struct {
	templateID, alias string
	// isBuilt says that it is of the client's own catalog, and not just an image.
	isBuilt bool
	product
}

// originOf looks a name up among the client's templates and snapshots, and then among the images.
func (c client) originOf(ctx context.Context, reference string) (*origin, error) {
	name, which := splitTag(reference)
	t, err := c.template(name)
	if err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
		return nil, err
	}
	if t != nil {
		if b := t.build(which); b != nil && b.Status == ready {
			o := &origin{t.ID, t.Name, true, b.product}
			if o.Checkpoint == "" { // An image runs on either backend.
				o.Backend.Kind = c.api.Config().E2B.Backend
			}
			return o, c.checkBackend(o.Backend.Kind)
		}
		if len(t.Tags) > 0 || !isBuiltIn(name) {
			return nil, noTemplate(reference, "it has no such tag, or that build is not ready")
		}
	}
	o := &origin{templateID: reference, alias: reference}
	if o.Backend, err = c.backendOf(ctx, reference); err != nil {
		return nil, err
	}
	if o.Backend.Kind == rpc.LocalProcess && c.api.Config().Jail.Isolation == config.IsolationFull {
		o.Habits.Home = userHome
	}
	return o, nil
}

// checkBackend refuses the copy of a jail, if the operator has come to want microVMs.
func (c client) checkBackend(kind rpc.BackendKind) error {
	if kind != rpc.Firecracker && c.api.Config().E2B.Backend == rpc.Firecracker {
		return fault.New(rpc.CodeConflict, "make a new sandbox, and copy the files", "that would be the copy of a jail, and the operator's [e2b] backend is now firecracker")
	}
	return nil
}

func isBuiltIn(name string) bool { return name == baseTemplate || name == interpreterTemplate }

// backendOf returns the backend for an image's name. The two that every client expects fall back on what there is.
func (c client) backendOf(ctx context.Context, name string) (rpc.Backend, error) {
	e := &c.api.Config().E2B
	if name == baseTemplate && e.DefaultImage != "" {
		return rpc.Backend{Kind: e.Backend, Image: e.DefaultImage}, nil
	}
	if !isBuiltIn(name) && !c.canUseImages() {
		return rpc.Backend{}, noTemplate(name, needsImages)
	}
	if !isBuiltIn(name) {
		return rpc.Backend{Kind: e.Backend, Image: name}, nil
	}
	switch found, err := c.hasImage(ctx, name); {
	case found || err != nil:
		return rpc.Backend{Kind: e.Backend, Image: name}, err
	case name == interpreterTemplate:
		return c.backendOf(ctx, baseTemplate)
	case e.Backend == rpc.Firecracker: // An operator who wants microVMs must never get a jail.
		return rpc.Backend{Kind: e.Backend}, nil
	}
	return rpc.Backend{Kind: rpc.LocalProcess}, nil
}

const needsImages = "images and builds need the installed daemon, with its helper; see docs/e2b.md"

func (s *Service) canUseImages() bool { return s.api.Sandboxes.HasHelper() || os.Geteuid() == 0 }

func (c client) hasImage(ctx context.Context, name string) (bool, error) {
	if !c.canUseImages() {
		return false, nil
	}
	list, err := ask[rpc.ImageList](ctx, c.call, "image.list", empty{})
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(list.Images, func(i rpc.ImageInfo) bool {
		return slices.Contains(i.Names, name) || slices.Contains(i.Names, name+":latest")
	}), nil
}

// params returns those of a sandbox that is made from a product. Their Env is not nil.
func (p *product) params(id rpc.SandboxID, network rpc.NetworkPolicy) *rpc.SandboxParams {
	settings := rpc.SandboxSettings{
		Policy: rpc.Policy{Network: network.Network, AllowedHosts: network.AllowedHosts}, Limits: p.Limits,
		Env: map[string]string{"E2B_SANDBOX": "true"}, IdleMS: new(int64), ManualResume: true, PrivilegedFiles: true,
	}
	if p.Checkpoint != "" {
		settings.Limits.DiskMB = nil
		return &rpc.SandboxParams{ID: id, SandboxSettings: settings, Checkpoint: string(p.Checkpoint)}
	}
	settings.Backend = p.Backend
	if home := p.Habits.Home; home != "" {
		settings.Workspace.OwnPath, settings.Env["HOME"] = home, home
	}
	return &rpc.SandboxParams{ID: id, SandboxSettings: settings}
}

// explain says of an image that is missing that it is the template which is.
func (o *origin) explain(err error) error {
	e, ok := errors.AsType[*rpc.Error](err)
	if ok && !o.isBuilt && !isBuiltIn(o.alias) && (e.Code == rpc.CodeImageDenied || e.Code == rpc.CodeNotFound || e.Details["field"] == "backend.image") {
		return noTemplate(o.alias, "build it, or have the operator import an image of that name")
	}
	return err
}
