package live

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxForks is how many sandboxes one call makes at most.
const maxForks = 100

// Fork makes sandboxes that start from what one has at one instant. They have its settings and its secrets, and none of its published ports.
func (s *Service) Fork(ctx context.Context, caller auth.Caller, p *rpc.SandboxForkParams) (*rpc.SandboxForks, error) {
	ids, err := childrenOf(p)
	if err != nil {
		return nil, err
	}
	parent, err := s.findToCopy(ctx, caller, p.ID)
	if err == nil {
		err = parent.needSecrets()
	}
	if err != nil {
		return nil, err
	}
	forks := &rpc.SandboxForks{Memory: true}
	children, err := s.makeAll(ctx, caller, ids, func(children []*Sandbox) error {
		first := children[0] // It stands in for a checkpoint until the others have their copies.
		if err := parent.change(ctx, func() error {
			r, err := parent.capture(ctx, first.dir, p.Memory)
			first.begin(r, parent.secrets)
			return err
		}); err != nil {
			return err
		}
		if err := inParallel(children[1:], func(b *Sandbox) error {
			b.begin(first.record.forCopy(), first.secrets)
			return b.fillFrom(ctx, first.dir, &first.record)
		}); err != nil {
			return err
		}
		err := inParallel(children, func(b *Sandbox) error { return b.startCopy(ctx, caller) })
		for _, b := range children {
			forks.Memory = forks.Memory && err == nil && b.running().isRejoined
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	for _, b := range children {
		forks.Sandboxes = append(forks.Sandboxes, *b.infoWithNotice())
	}
	return forks, nil
}

// childrenOf returns the ids of the sandboxes that a fork makes.
func childrenOf(p *rpc.SandboxForkParams) (ids []rpc.SandboxID, _ error) {
	field, count := "count", *cmp.Or(p.Count, new(1))
	if p.IDs != nil {
		field, count = "ids", len(p.IDs)
	}
	switch {
	case p.IDs != nil && p.Count != nil:
		return nil, fault.Invalid("ids", "give that or count, and not both")
	case count < 1 || count > maxForks:
		return nil, fault.Invalid(field, "must be from 1 to %d, not %d", maxForks, count)
	}
	for i, id := range p.IDs {
		if err := request.CheckName("ids", string(id)); err != nil {
			return nil, err
		}
		if slices.Contains(p.IDs[:i], id) {
			return nil, fault.Invalid("ids", "has %s twice", id)
		}
	}
	for ids = p.IDs; len(ids) < count; {
		ids = append(ids, newID())
	}
	return ids, nil
}

// fillFrom gives a new sandbox the files of a copy that does not run.
func (b *Sandbox) fillFrom(ctx context.Context, from store.SandboxDir, source *record) error {
	if err := b.service.clone(ctx, from, source, b.dir, &b.record); err != nil {
		return b.failedTo("make", err)
	}
	return nil
}

func (b *Sandbox) startCopy(ctx context.Context, caller auth.Caller) error {
	if err := cmp.Or(context.Cause(ctx), context.Cause(b.owned)); err != nil {
		return err
	}
	m, err := b.start(ctx, caller)
	if err != nil {
		return err
	}
	return b.updateNetwork(ctx, m)
}

func (s *Service) createFromCheckpoint(ctx context.Context, caller auth.Caller, id rpc.SandboxID, p *rpc.SandboxParams) (info *rpc.SandboxInfo, _ error) {
	for field, value := range map[string]any{"backend": p.Backend, "workspace": p.Workspace, "environment": p.Environment, "user": p.User, "limits.disk_mb": p.Limits.DiskMB} {
		if !reflect.ValueOf(value).IsZero() {
			return nil, fault.Invalid(field, "does not go with checkpoint, which has its own")
		}
	}
	err := s.withCheckpoint(ctx, caller.Name, p.Checkpoint, func(from store.SandboxDir, source *record) error {
		r := source.forCopy()
		overlay(&r.Settings, &p.SandboxSettings)
		checked, err := s.complete(ctx, caller, &r)
		if err != nil {
			return err
		}
		secrets, err := r.takeSecrets(checked)
		if err == nil {
			err = s.admit(caller, &r)
		}
		if err != nil {
			return err
		}
		made, err := s.makeAll(ctx, caller, []rpc.SandboxID{id}, func(all []*Sandbox) error {
			all[0].begin(r, secrets)
			if err := all[0].fillFrom(ctx, from, source); err != nil {
				return err
			}
			return all[0].startCopy(ctx, caller)
		})
		if err == nil {
			info = made[0].infoWithNotice()
		}
		return err
	})
	return info, err
}

// overlay replaces those of a checkpoint's settings that a new sandbox is given. The secrets are never the checkpoint's.
func overlay(settings, given *rpc.SandboxSettings) {
	settings.Secrets, settings.Cwd = given.Secrets, cmp.Or(given.Cwd, settings.Cwd)
	settings.IdleMS, settings.LifetimeMS = cmp.Or(given.IdleMS, settings.IdleMS), cmp.Or(given.LifetimeMS, settings.LifetimeMS)
	settings.OnExpiry, settings.PrivilegedFiles = cmp.Or(given.OnExpiry, settings.OnExpiry), given.PrivilegedFiles || settings.PrivilegedFiles
	settings.ManualResume = given.ManualResume || settings.ManualResume
	for _, limit := range request.Limits {
		*limit.Field(&settings.Limits) = cmp.Or(limit.Of(&given.Limits), limit.Of(&settings.Limits))
	}
	if given.Mounts != nil {
		settings.Mounts = given.Mounts
	}
	if given.Env != nil {
		merged := map[string]string{}
		maps.Copy(merged, settings.Env)
		maps.Copy(merged, given.Env)
		settings.Env = merged
	}
	if given.Metadata != nil {
		settings.Metadata = given.Metadata
	}
	if !reflect.ValueOf(given.Policy).IsZero() {
		settings.Policy = given.Policy
	}
}
