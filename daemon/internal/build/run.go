package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/rpc"
)

func (s *stage) run(ctx context.Context, c *instructions.RunCommand) error {
	r, script := s.requestFor(c)
	if err := s.screen(r, script); err != nil {
		return err
	}
	var secrets []string
	for _, given := range r.Secrets {
		secrets = append(secrets, given.Env)
	}
	s.nextKey("run", r.Command, s.Config.Env, secrets, instructions.GetNetwork(c))
	// A command that was refused a host may have gone on without it. Its result holds only under the same rules.
	underRules := assets.Derive(append([]string{string(s.key), string(r.Policy.Network)}, r.Policy.AllowedHosts...)...)
	if found, err := s.reuse(ctx, c, s.key, underRules); found || err != nil {
		if r.Policy.Network != rpc.NetworkDisabled && s.draft.Has(underRules) {
			s.warnings = append(s.warnings, fmt.Sprintf("line %d: RUN is cached from a build in which it was refused a host", lineOf(c.Location())))
		}
		return err
	}
	var top assets.Digest
	errKeep := errors.New("its files could not be kept")
	image := s.Image
	keep := func(ctx context.Context, in *sandbox.Sandbox) { top, errKeep = s.keep(ctx, in) }
	result, err := s.jobs.RunBuildStep(ctx, s.caller, r, &job.BuildStep{Image: &image, Keep: keep}, s.events)
	if err != nil {
		return err
	}
	s.steps[len(s.steps)-1].JobID = result.JobID
	if err := cmp.Or(failureOf(result, r), errKeep); err != nil {
		return fault.With(fault.From(err, rpc.CodeBuildFailed, ""), "job_id", string(result.JobID))
	}
	s.Top = top
	if denied := result.Network.Denied; len(denied) > 0 {
		s.warnings = append(s.warnings, fmt.Sprintf("line %d: RUN has succeeded, but %s", lineOf(c.Location()), refusalOf(denied[0])))
	}
	if r.Policy.Network == rpc.NetworkDisabled || len(result.Network.Denied) > 0 {
		return s.draft.Remember(underRules, top)
	}
	return s.draft.Remember(s.key, top)
}

// requestFor returns the job of a RUN, and the text that a shell gets, if one does.
func (s *stage) requestFor(c *instructions.RunCommand) (_ *rpc.RunJobRequest, script string) {
	r, line := s.template, c.ShellDependantCmdLine
	r.Secrets = slices.Clone(r.Secrets)
	if instructions.GetNetwork(c) == instructions.NetworkNone {
		r.Policy.Network, r.Policy.AllowedHosts = rpc.NetworkDisabled, nil
	}
	if line.PrependShell {
		script = scriptOf(line)
		line.CmdLine = []string{script}
	}
	r.Command = rpc.Command{Argv: s.argv(line), User: cmp.Or(s.Config.User, root), Cwd: s.absolute("."), Env: maps.Clone(s.args)}
	if len(line.Files) > 0 && strings.HasPrefix(script, "#!") { // Its interpreter needs a file, which must be no part of the layer.
		const viaFile = `printf %s "$1" >/dev/shm/script && shift && exec "$@" /dev/shm/script`
		first, _, _ := strings.Cut(script[2:], "\n")
		program, argument, _ := strings.Cut(strings.TrimSpace(first), " ")
		r.Command.Argv = []string{"/bin/sh", "-c", viaFile, "sh", script, program}
		if argument = strings.TrimSpace(argument); argument != "" {
			r.Command.Argv = append(r.Command.Argv, argument)
		}
		if !strings.HasSuffix(strings.TrimSpace(first), "sh") && !strings.HasSuffix(program, "sh") {
			script = ""
		}
	}
	return &r, script
}

// scriptOf puts a command back together with its here-documents. One that stands alone is the script itself.
func scriptOf(line instructions.ShellDependantCmdLine) string {
	script := strings.Join(line.CmdLine, " ")
	if len(line.Files) == 1 && parser.MustParseHeredoc(script) != nil {
		if line.Files[0].Chomp {
			return parser.ChompHeredocContent(line.Files[0].Data)
		}
		return line.Files[0].Data
	}
	for _, file := range line.Files {
		script += "\n" + file.Data + file.Name
	}
	return script
}

// screen holds a script to the operator's rules for a command string, which a shell among the arguments would escape.
func (s *stage) screen(r *rpc.RunJobRequest, script string) error {
	if strings.TrimSpace(script) == "" {
		return nil
	}
	twin := *r
	twin.Command = rpc.Command{Shell: script, User: r.Command.User}
	if _, denial := policy.Decide(s.images.Config(), &twin); denial != nil {
		return denial
	}
	return nil
}

// keep makes a layer of what a step has changed in its sandbox.
func (s *stage) keep(ctx context.Context, in *sandbox.Sandbox) (assets.Digest, error) {
	top, err := s.draft.AddChanges(ctx, s.Top, in, secret.Set(s.template.Secrets).Finder())
	if errors.Is(err, secret.ErrFound) {
		return "", fault.New(rpc.CodeBuildFailed, "remove that file in the same RUN", "RUN has left the value of a secret in a file, and an image would keep it")
	}
	return top, err
}

// failureOf returns the error for a RUN that has not succeeded, or nil.
func failureOf(result *rpc.RunJobResult, r *rpc.RunJobRequest) error {
	var how string
	switch {
	case result.Status == rpc.StatusInterrupted:
		return fault.New(result.Error.Code, "build again, which starts after the last whole step", "%s", result.Error.Message)
	case result.Status == rpc.StatusTimedOut:
		return fault.New(result.Error.Code, "raise limits.timeout_ms (--timeout) if it needs longer", "%s", result.Error.Message)
	case result.Error != nil && result.Error.Code == rpc.CodeCommandNotFound:
		return fault.New(rpc.CodeCommandNotFound, "check the name, install it in an earlier step, or choose another FROM", "%s", result.Error.Message)
	case result.Error != nil:
		return result.Error
	case result.ExitCode == nil:
		how = "was ended by " + *cmp.Or(result.Signal, new("a signal"))
	case *result.ExitCode != 0:
		how = fmt.Sprintf("exited with the status %d", *result.ExitCode)
	default:
		return nil
	}
	hint := "`agent-runner logs " + string(result.JobID) + "` shows its output"
	details := map[string]string{"stderr": fault.Tail(result.Stderr.Text)}
	switch denied := result.Network.Denied; {
	case len(result.LimitsHit) > 0:
		details["limit"] = string(result.LimitsHit[0])
		hint = fmt.Sprintf("it has met its %s limit, which the build's limits can raise; %s", result.LimitsHit[0], hint)
	case len(denied) > 0:
		details["host"] = denied[0].Host
		hint = refusalOf(denied[0]) + "; " + hint
	case r.Policy.Network == rpc.NetworkDisabled:
		hint += "; if it needs the network, name its hosts in policy.allowed_hosts"
	}
	failure := fault.New(rpc.CodeBuildFailed, hint, "RUN %s", how)
	failure.Details = details
	return failure
}

func refusalOf(c rpc.Connections) string {
	return fmt.Sprintf("it was refused a connection to %s: %s", c.Host, cmp.Or(c.Hint, "see policy.allowed_hosts"))
}
