package live

import (
	"cmp"
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// Commit makes an image of a checkpoint's files: those of its own image, and one more layer.
func (s *Service) Commit(ctx context.Context, caller auth.Caller, p *rpc.ImageCommitParams) (info *rpc.ImageInfo, _ error) {
	if err := cmp.Or(image.CheckNames("name", p.Name), image.CheckNames("other_names", p.OtherNames...), s.admitCopy(caller)); err != nil {
		return nil, err
	}
	err := s.withCheckpoint(ctx, caller.Name, p.Checkpoint, func(from store.SandboxDir, source *record) error {
		if !source.hasUsers() {
			return fault.With(fault.New(rpc.CodeConflict, "make new sandboxes from the checkpoint itself",
				`the checkpoint %s is not of a sandbox that could change an image: that needs backend.image, and a user other than "job"`, from.ID()), "field", "checkpoint")
		}
		if why := policy.ForbidsRoot(sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), &rpc.RunJobRequest{Backend: source.Settings.Backend})); why != "" {
			return fault.New(rpc.CodeUserDenied, "have the operator import the image that you need", "a commit needs root, and %s", why)
		}
		if err := s.Budget.Spend(caller.Payer(), "build"); err != nil {
			return err
		}
		draft, err := s.Images.BeginBuild(ctx, caller.Name, p.Name)
		if err != nil {
			return err
		}
		defer draft.Close(ctx)
		if err := draft.Use(ctx, source.Image.Top); err != nil {
			return err
		}
		top, err := s.addLayer(ctx, caller, draft, from, source)
		if err != nil {
			draft.Abandon()
			return err
		}
		made, err := draft.Finish(ctx, top, oci.NewConfig(source.Image.Config, []assets.Digest{top}), p.OtherNames)
		info = &made
		return err
	})
	return info, err
}

// addLayer has a sandbox of the checkpoint's own kind read a copy of its drive, since the host mounts nothing that a guest has written.
func (s *Service) addLayer(ctx context.Context, caller auth.Caller, draft *image.Draft, from store.SandboxDir, source *record) (top assets.Digest, _ error) {
	r := source.forCopy()
	r.Machine, r.ClonedFrom, r.Settings.Secrets = machineRecord{}, "", nil
	checked, err := s.requestFor(ctx, caller, &r.Settings, trial())
	if err != nil {
		return "", err
	}
	limits := request.Effective(checked.Limits, sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), checked).Ceilings())
	spec, err := s.Sandboxes.SpecFor(checked, r.Image, &limits)
	if err != nil {
		return "", err
	}
	spec.ImageUse, spec.Drive, spec.Limits.DiskMB = imageproto.ImageUse{Purpose: imageproto.ForBuildStep}, r.Drive, *r.Settings.Limits.DiskMB
	err = s.withDraft(ctx, s.Store.CallerDir(caller.Name).SandboxCheckpoints(), func(copied store.SandboxDir, _ **atomicfs.LockedFile) error {
		if err := s.clone(ctx, from, source, copied, &r); err != nil {
			return s.Sandboxes.Unavailable(r.Settings.Backend.Kind, err)
		}
		reader, err := s.Sandboxes.OpenRunning(ctx, spec)
		if err != nil {
			return s.Sandboxes.Unavailable(r.Settings.Backend.Kind, err)
		}
		defer s.Sandboxes.Destroy(reader)
		top, err = draft.AddChanges(ctx, r.Image.Top, reader, r.Prints.Finder())
		return err
	})
	if errors.Is(err, secret.ErrFound) {
		return "", fault.New(rpc.CodeConflict, "remove that file, and take another checkpoint", "a file of the checkpoint %s holds the value of a secret, and an image would keep it", from.ID())
	}
	return top, err
}
