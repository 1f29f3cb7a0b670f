package build

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

const root = "root"

// A stage is the image that the instructions after a FROM have made so far.
type stage struct {
	*build
	sandbox.Image
	place int
	// key is that of the last step.
	key assets.Digest
	// variables has those of ARG and of ENV, and args those whose last word was an ARG's.
	variables, args variables
	// hasOwnCmd says that the CMD is not the base's, which an ENTRYPOINT would end.
	hasOwnCmd bool
}

// stage returns the finished stage at a place in the file.
func (b *build) stage(ctx context.Context, place int) (*stage, error) {
	if s := b.built[place]; s != nil {
		return s, nil
	}
	written := &b.file.stages[place]
	s, err := b.begin(ctx, place)
	if err != nil {
		return nil, atLine(lineOf(written.Location), err)
	}
	for _, c := range written.Commands {
		if err := context.Cause(ctx); err != nil {
			return nil, err
		}
		if err := s.carryOut(ctx, c); err != nil {
			return nil, at(c, err)
		}
	}
	b.built[place] = s
	return s, nil
}

// begin carries out a FROM.
func (b *build) begin(ctx context.Context, place int) (*stage, error) {
	written := &b.file.stages[place]
	base, err := b.source(ctx, b.file.baseOf(place), written.BaseName)
	if err != nil {
		return nil, err
	}
	if len(base.Config.OnBuild) > 0 {
		return nil, refuse("choose a base without them", "the image %s has ONBUILD instructions, which are not supported", written.BaseName)
	}
	b.tell("line %d: FROM %s", lineOf(written.Location), written.BaseName)
	s := &stage{build: b, place: place, variables: variables{}, args: variables{}, Image: sandbox.Image{Top: base.Top, Config: *base.Config.DeepCopy()}}
	if parent := b.built[b.file.baseOf(place)]; parent != nil {
		s.key, s.variables, s.args = parent.key, maps.Clone(parent.variables), maps.Clone(parent.args)
		return s, nil
	}
	for _, setting := range s.Config.Env {
		key, value, _ := strings.Cut(setting, "=")
		s.variables[key] = value
	}
	if _, hasPath := s.variables["PATH"]; !hasPath {
		s.setEnv("PATH", layout.SystemPath)
	}
	return s, nil
}

// source returns the stage at a place, or for -1 the image with a name.
func (b *build) source(ctx context.Context, place int, name string) (*sandbox.Image, error) {
	switch {
	case place >= 0:
		s, err := b.stage(ctx, place)
		if err != nil {
			return nil, err
		}
		return &s.Image, nil
	case name == "scratch":
		return &sandbox.Image{}, nil
	}
	if err := request.CheckImage("dockerfile", name); err != nil {
		return nil, err
	}
	found, err := b.images.Obtain(ctx, b.caller.Name, rpc.Backend{Kind: rpc.Container, Image: name}, "", b.events.Progress)
	if err != nil {
		return nil, err
	}
	return found, b.draft.Use(ctx, found.Top)
}

func (s *stage) carryOut(ctx context.Context, command instructions.Command) error {
	if c, ok := command.(*instructions.ArgCommand); ok { // Its default is not expanded if the caller gives a value.
		return s.declare(c, s.variables, s.args)
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := c.Expand(s.variables.expander(s.file.escape)); err != nil {
			return err
		}
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		if err := c.ExpandRaw(s.variables.rawExpander()); err != nil {
			return err
		}
	}
	if err := lacked(command); err != nil { // A variable may have become a URL.
		return err
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		return s.run(ctx, c)
	case *instructions.CopyCommand:
		return s.copy(ctx, c, copying{SourcesAndDest: c.SourcesAndDest, from: c.From, owner: c.Chown, mode: c.Chmod})
	case *instructions.AddCommand:
		return s.copy(ctx, c, copying{SourcesAndDest: c.SourcesAndDest, owner: c.Chown, mode: c.Chmod, unpack: c.Unpack == nil || *c.Unpack})
	case *instructions.WorkdirCommand:
		return s.enter(ctx, c)
	case *instructions.EnvCommand:
		return s.env(c)
	case *instructions.ExposeCommand:
		return s.expose(c)
	}
	if err := s.set(command); err != nil {
		return err
	}
	return s.checkSettings()
}

// set carries out an instruction that only changes a setting.
func (s *stage) set(command instructions.Command) error {
	config := &s.Config
	switch c := command.(type) {
	case *instructions.UserCommand:
		config.User = c.User
		return request.CheckUser("USER", c.User)
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.CmdCommand:
		config.Cmd, s.hasOwnCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		config.Entrypoint = s.argv(c.ShellDependantCmdLine)
		if !s.hasOwnCmd {
			config.Cmd = nil
		}
	case *instructions.LabelCommand:
		for _, label := range c.Labels {
			put(&config.Labels, label.Key, label.Value)
		}
	case *instructions.VolumeCommand:
		for _, volume := range c.Volumes {
			put(&config.Volumes, volume, struct{}{})
		}
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.HealthCheckCommand:
		h := c.Health
		config.Healthcheck = &v1.HealthConfig{Test: h.Test, Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, Retries: h.Retries}
	case *instructions.MaintainerCommand:
		put(&config.Labels, "maintainer", c.Maintainer)
	default:
		return refuse("", "%s is not supported", strings.ToUpper(command.Name()))
	}
	return nil
}

// checkSettings bounds the config, which each sandbox on the image reads.
func (s *stage) checkSettings() error {
	if c := &s.Config; len(c.Labels)+len(c.Volumes)+len(c.ExposedPorts) > maxVariables || len(oci.NewConfig(*c, nil)) > maxVariableBytes {
		return refuse("", "the image would have over %d labels, volumes and ports, or over %d MiB of settings", maxVariables, maxVariableBytes>>20)
	}
	return nil
}

func put[V any](m *map[string]V, key string, value V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = value
}

// argv returns the arguments of a command in either of its forms.
func (s *stage) argv(c instructions.ShellDependantCmdLine) []string {
	switch {
	case !c.PrependShell:
		return c.CmdLine
	case len(s.Config.Shell) > 0:
		return slices.Concat(s.Config.Shell, c.CmdLine)
	}
	return slices.Concat([]string{"/bin/sh", "-c"}, c.CmdLine)
}

func (s *stage) env(c *instructions.EnvCommand) error {
	if len(c.Env) > maxVariables {
		return errExpansion
	}
	for _, setting := range c.Env {
		switch key := setting.Key; {
		case key == "" || strings.Contains(key, "="):
			return refuse("", "%.80q is no name for a variable", key)
		case policy.DeniesVariable(s.images.Config(), key):
			return fault.With(fault.New(rpc.CodeEnvDenied, "leave it out", "the operator denies the variable %q", key), "key", key)
		}
		s.setEnv(setting.Key, setting.Value)
	}
	return cmp.Or(s.variables.checkSize(), s.checkSettings())
}

func (s *stage) setEnv(key, value string) {
	s.variables[key] = value
	delete(s.args, key)
	s.Config.Env = append(slices.DeleteFunc(s.Config.Env, func(old string) bool { return strings.HasPrefix(old, key+"=") }), key+"="+value)
}

func (s *stage) expose(c *instructions.ExposeCommand) error {
	ports, err := s.variables.expander(s.file.escape)(strings.Join(c.Ports, " "))
	for port := range strings.FieldsSeq(ports) {
		number, protocol, _ := strings.Cut(strings.ToLower(port), "/")
		put(&s.Config.ExposedPorts, number+"/"+cmp.Or(protocol, "tcp"), struct{}{})
	}
	return cmp.Or(err, s.checkSettings())
}

// nextKey moves the stage's key on to a step with some input.
func (s *stage) nextKey(input ...any) {
	text, _ := json.Marshal(input) // It has only texts and numbers.
	s.key = assets.Derive(string(s.key), string(s.Top), string(text))
}

// reuse takes the result of an earlier build's step with one of the keys, and reports whether there was one. It announces the step.
func (s *stage) reuse(ctx context.Context, c instructions.Command, keys ...assets.Digest) (found bool, err error) {
	var top assets.Digest
	if !s.params.NoCache {
		if top, found, err = s.draft.Cached(ctx, keys...); err != nil {
			return false, err
		}
	}
	step, note := rpc.BuildStep{Line: lineOf(c.Location()), Cached: found}, ""
	if found {
		s.Top, note = top, " (cached)"
	}
	s.steps = append(s.steps, step)
	s.tell("line %d%s: %s", step.Line, note, describe(c))
	return found, nil
}
