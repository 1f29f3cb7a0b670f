// Package build makes an image from a Dockerfile.
//
//	build.go       the call, and what all of its stages share
//	dockerfile.go  parsing, and the refusal of what we lack
//	stage.go       the instructions that only change an image's settings
//	variables.go   the expansion of ARG and ENV
//	run.go         RUN, as a job
//	copy.go        COPY, ADD and WORKDIR
//	context.go     the caller's files, less what .dockerignore names
//	taken.go       those of them that one step copies
//
// A step that changes files makes a layer. Its key covers the steps before it, the layer beneath it and all of its own input.
package build

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"runtime"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/job"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Service builds images.
type Service struct {
	images     *image.Service
	jobs       *job.Service
	workspaces *workspace.Service
}

// NewService returns a Service on those beneath it.
func NewService(images *image.Service, jobs *job.Service, workspaces *workspace.Service) *Service {
	return &Service{images, jobs, workspaces}
}

// A build is one call.
type build struct {
	*Service
	caller auth.Caller
	params *rpc.ImageBuildParams
	events rpc.Events
	// template is the request of each RUN, but for its command.
	template rpc.RunJobRequest
	context  *buildContext
	file     *dockerfile
	draft    *image.Draft

	// globals are the ARGs before the first FROM, and unused are the caller's arguments that no ARG has taken.
	globals variables
	unused  map[string]string
	// built has the stages that are finished, by their place in the file.
	built    map[int]*stage
	steps    []rpc.BuildStep
	warnings []string
}

// Build runs a Dockerfile, and gives the caller the image. sent, unless empty, is a directory of the store that takes the place of p.Path.
func (s *Service) Build(ctx context.Context, caller auth.Caller, p *rpc.ImageBuildParams, sent string, events rpc.Events) (_ *rpc.ImageBuild, err error) {
	b := &build{Service: s, caller: caller, params: p, events: events, unused: maps.Clone(p.Args), built: map[int]*stage{}}
	if err := b.checkParams(ctx); err != nil {
		return nil, err
	}
	if b.context, err = b.newContext(sent); err != nil {
		return nil, err
	}
	defer b.context.close()
	target, err := b.plan(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.images.Budget.Spend(caller.Payer(), "build"); err != nil {
		return nil, err
	}
	if b.draft, err = s.images.BeginBuild(ctx, caller.Name, p.Name); err != nil {
		return nil, err
	}
	defer b.draft.Close(ctx)
	last, err := b.stage(ctx, target)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return b.finish(ctx, last)
}

// checkParams refuses a build in which no RUN could start, and makes the template.
func (b *build) checkParams(ctx context.Context) error {
	p, r := b.params, &b.template
	if err := cmp.Or(image.CheckNames("name", p.Name), image.CheckNames("other_names", p.OtherNames...), policy.MayWrite(b.images.Config())); err != nil {
		return err
	}
	if p.Backend.Image != "" || p.Backend.Kind == rpc.LocalProcess {
		return fault.Invalid("backend", `a build runs on "container" or "firecracker", and FROM names its image`)
	}
	*r = rpc.RunJobRequest{
		Command: rpc.Command{Argv: []string{"true"}, User: root}, Backend: p.Backend, Secrets: p.Secrets, Limits: p.Limits,
		Policy: rpc.Policy{Screen: new(false), Network: p.Policy.Network, AllowedHosts: p.Policy.AllowedHosts},
	}
	r.Backend.Kind = cmp.Or(r.Backend.Kind, rpc.Container)
	bounds := sandbox.UnderProfile(ctx, b.images.Sandboxes, b.images.Config(), r)
	if why := policy.ForbidsRoot(bounds); why != "" {
		return fault.New(rpc.CodeUserDenied, "build it elsewhere, and have the operator import it", "a build needs root, and %s", why)
	}
	const hour, mb = 3_600_000, 1 << 10 // Installing and compiling take more than a job's defaults.
	most := bounds.Ceilings()
	r.Limits.TimeoutMS = cmp.Or(r.Limits.TimeoutMS, new(min(hour, *most.TimeoutMS)))
	r.Limits.MemoryMB = cmp.Or(r.Limits.MemoryMB, new(min(4*mb, *most.MemoryMB)))
	r.Limits.DiskMB = cmp.Or(r.Limits.DiskMB, new(min(20*mb, *most.DiskMB)))
	if err := cmp.Or(request.Normalize(r, most), request.CheckValues(r.Secrets)); err != nil {
		return err
	}
	return policy.CheckDefaults(bounds, r)
}

// plan reads the Dockerfile, checks all stages that the target needs, and returns the target's place.
func (b *build) plan(ctx context.Context) (target int, _ error) {
	text, err := b.context.dockerfile(ctx)
	if err != nil {
		return 0, err
	}
	if b.file, err = parse(text); err != nil {
		return 0, err
	}
	b.globals = variables{}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(b.globals, variables{side + "PLATFORM": oci.Platform, side + "OS": "linux", side + "ARCH": runtime.GOARCH, side + "VARIANT": ""})
	}
	for _, c := range b.file.globalArgs {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		if err := b.declare(&c, b.globals, b.globals); err != nil {
			return 0, at(&c, err)
		}
	}
	if target, err = b.file.target(b.params.Target); err != nil {
		return 0, err
	}
	return target, b.file.check(target, b.globals)
}

func (b *build) finish(ctx context.Context, last *stage) (*rpc.ImageBuild, error) {
	var layers []assets.Digest
	if last.Top != "" { // Its id stands for all files, as no two builds of a step have the same.
		layers = append(layers, last.Top)
	}
	info, err := b.draft.Finish(ctx, last.Top, oci.NewConfig(last.Config, layers), b.params.OtherNames)
	if err != nil {
		return nil, err
	}
	result := &rpc.ImageBuild{ImageInfo: info, Steps: b.steps, Warnings: b.warnings}
	for _, name := range slices.Sorted(maps.Keys(b.unused)) {
		result.Warnings = append(result.Warnings, fmt.Sprintf("no ARG has taken the argument %.80q", name))
	}
	return result, nil
}

func (b *build) tell(format string, args ...any) {
	if b.events.Progress != nil {
		b.events.Progress(rpc.Progress{Step: fault.Clip(fmt.Sprintf(format, args...))})
	}
}
