package api

import (
	"context"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *Server) imageMethods() []Method {
	pull := func(ctx context.Context, caller auth.Caller, p *rpc.ImagePullParams, events rpc.Events) (*rpc.ImageInfo, error) {
		return s.Images.Pull(ctx, caller, p, eventsIf(p.Stream, events).Progress)
	}
	build := func(ctx context.Context, c Call, p *rpc.ImageBuildParams) (*rpc.ImageBuild, error) {
		return s.Builds.Build(ctx, c.Caller, p, c.Files.Context, eventsIf(p.Stream, c.Events))
	}
	export := func(ctx context.Context, c Call, p *rpc.ImageParams) (*rpc.Transfer, error) {
		return s.Images.Export(ctx, c.Caller, p, c.Files.Output)
	}
	return []Method{
		{"image.list", "List the images that the caller may use without a pull.",
			owners, logRefusals, returns(s.Images.List, nil)},
		{"image.pull", "Pull an image from a registry that the operator allows, or what its tag has moved to.",
			owners, logCalls, streams(pull, func(p *rpc.ImagePullParams) target { return target{subject: p.Image} })},
		{"image.build", "Build an image of the caller's own from a Dockerfile. Hanging up cancels it.",
			owners, logCalls, handles(build, func(p *rpc.ImageBuildParams) target { return target{subject: strings.TrimSpace(p.Name + " " + p.Path)} })},
		{"image.commit", "Make an image of the caller's own from the files of a sandbox's checkpoint.",
			owners, logCalls, returns(s.Live.Commit, func(p *rpc.ImageCommitParams) target { return target{subject: p.Name + " " + p.Checkpoint} })},
		{"image.remove", "Remove images that the caller has built or pulled.",
			owners, logCalls, returns(s.Images.Remove, func(p *rpc.ImageRemoveParams) target { return target{subject: p.Image} })},
		{"image.export", "Send an image as a tar of an OCI layout, in raw bytes before the result.",
			owners, logCalls, handles(export, func(p *rpc.ImageParams) target { return target{subject: p.Image} })},
	}
}
