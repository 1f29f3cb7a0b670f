package job

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A BuildStep is what a RUN of a Dockerfile has beside its request.
type BuildStep struct {
	// Image is what the build has made so far.
	Image *sandbox.Image
	// Keep is called if the command has succeeded, with its sandbox. Nothing runs there any more. The context ends if the job is stopped.
	Keep func(context.Context, *sandbox.Sandbox)
}

// RunBuildStep is like Run, for a request that has a user and no workspace.
func (s *Service) RunBuildStep(ctx context.Context, caller auth.Caller, r *rpc.RunJobRequest, step *BuildStep, events rpc.Events) (*rpc.RunJobResult, error) {
	return s.run(ctx, caller, r, origin{step: step}, events)
}

// An inBuild is the placement of a job in a new sandbox, whose whole file system is the job's output.
type inBuild struct{ ownSandbox }

func (p *inBuild) reserve(ctx context.Context, caller auth.Caller) error {
	err := p.ownSandbox.reserve(ctx, caller)
	if err == nil {
		p.openView(ctx, caller, nil)
	}
	return err
}

func (p *inBuild) enqueue() func() error {
	wait, _ := p.getInLine()
	return wait
}

func (p *inBuild) open() (s *sandbox.Sandbox, _ *failure) {
	spec, err := p.spec()
	if err == nil {
		spec.ImageUse = imageproto.ImageUse{Purpose: imageproto.ForBuildStep}
		s, err = p.job.service.Sandboxes.Open(p.job.ctx, spec)
	}
	if err != nil {
		return nil, p.job.unavailable(err)
	}
	return s, nil
}

func (p *inBuild) copyIn(ctx context.Context, command *guestproto.Start) error {
	err := p.prepare(ctx, command, nil, func() error { return nil })
	command.Scan = nil
	return err
}

func (p *inBuild) collect(exit guestproto.Exit, err error) {
	j := p.job
	if p.conclude(exit, err) && j.result.Status == rpc.StatusCompleted && j.result.Error == nil && exit.Code == 0 && exit.Signal == 0 {
		j.step.Keep(j.ctx, j.sandbox)
	}
}
