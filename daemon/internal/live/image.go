package live

import (
	"cmp"
	"context"
	"path"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// addImage gives a new sandbox the image of its backend, if that has one, and the settings that follow from it. checked is what check has returned.
func (s *Service) addImage(ctx context.Context, caller auth.Caller, r *record, checked *rpc.RunJobRequest, progress func(rpc.Progress)) (err error) {
	settings := &r.Settings
	if settings.Backend.Kind == rpc.LocalProcess {
		return nil
	}
	if r.Image, err = s.Images.Obtain(ctx, caller.Name, settings.Backend, "", progress); err != nil {
		return err
	}
	r.Drive = helperproto.VolumeID(randomName())
	if policy.ForbidsRoot(sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), checked)) != "" {
		settings.User = rpc.JobUser
	}
	settings.User = cmp.Or(settings.User, r.Image.Config.User, "root")
	if workdir := r.Image.Config.WorkingDir; r.hasUsers() && workdir != "" && settings.Cwd == "" && settings.Workspace.ID == "" {
		settings.Cwd = path.Join("/", workdir)
	}
	return nil
}

func (r *record) hasUsers() bool { return r.Image != nil && r.Settings.User != rpc.JobUser }

// Image returns the sandbox's image, or nil.
func (b *Sandbox) Image() *sandbox.Image {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.record.Image
}

// withEntrypoint returns a command as `docker run` would start it.
func (b *Sandbox) withEntrypoint(command rpc.Command) (rpc.Command, error) {
	image := b.Image()
	switch {
	case image == nil:
		return command, fault.Invalid("entrypoint", "is only for a sandbox on an image")
	case command.Shell != "":
		return command, fault.Invalid("entrypoint", "takes its arguments from command.argv, and does not go with command.shell")
	case len(command.Argv) == 0:
		command.Argv = image.Config.Cmd
	}
	if command.Argv = slices.Concat(image.Config.Entrypoint, command.Argv); len(command.Argv) == 0 {
		return command, fault.Invalid("entrypoint", "the image has neither ENTRYPOINT nor CMD")
	}
	return command, nil
}

// ImagesInUse returns the topmost layers of the images that a caller's sandboxes and checkpoints are on.
func (s *Service) ImagesInUse(caller store.Caller) map[assets.Digest]bool {
	tops := map[assets.Digest]bool{}
	dirs, _ := s.dirs(caller) // What cannot be read cannot be used.
	for _, dir := range dirs {
		if r, err := readRecord(dir); err == nil && r.Image != nil {
			tops[r.Image.Top] = true
		}
	}
	checkpoints, _ := s.catalog(caller)
	for _, c := range checkpoints {
		tops[c.top] = true
	}
	return tops
}
