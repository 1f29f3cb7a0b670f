package cli

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"

	"github.com/agent-runner/agent-runner/rpc"
)

// fillDefaults gives a request the defaults of exec, which are wider than the API's.
func (f *execFlags) fillDefaults(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest) error {
	if f.in != "" { // The running job's policy and timeout hold.
		return nil
	}
	if err := fillPolicy(ctx, client, r); err != nil {
		return err
	}
	if err := f.addSetup(ctx, client, true); err != nil {
		return err
	}
	if r.Command.TTY && r.Limits.TimeoutMS == nil {
		return raiseTimeout(ctx, client, r)
	}
	return nil
}

// fillPolicy allows any program, with no screen, unless a flag or the workspace says otherwise.
func fillPolicy(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest) error {
	p := &r.Policy
	switch {
	case p.AllowedCommands != nil:
		p.Screen = cmp.Or(p.Screen, new(true))
	case p.Screen == nil:
		own, err := policyIn(ctx, client, r.Workspace.ID, rpc.Policy{})
		if err != nil {
			return err
		}
		p.Screen = cmp.Or(own.Screen, new(false))
	case *p.Screen: // The screen alone does not narrow the programs to the API's default.
		own, err := policyIn(ctx, client, r.Workspace.ID, rpc.Policy{Screen: new(false)})
		if err != nil {
			return err
		}
		p.AllowedCommands = own.AllowedCommands
	}
	p.AllowShell, p.AllowedEnv = true, []string{"*"}
	if *p.Screen {
		p.AllowedEnv = slices.Sorted(maps.Keys(r.Command.Env))
	}
	return nil
}

// policyIn returns what a policy becomes under the settings of a workspace. Unlike workspace.info, it opens no files.
// With no workspace, it returns a policy that allows any program.
func policyIn(ctx context.Context, client *rpc.Client, id rpc.WorkspaceID, p rpc.Policy) (rpc.Policy, error) {
	if id == "" {
		return rpc.Policy{AllowedCommands: []string{rpc.AnyCommand}}, nil
	}
	v, err := client.Validate(ctx, &rpc.RunJobRequest{Workspace: rpc.Workspace{ID: id}, Command: rpc.Command{Argv: []string{"true"}}, Policy: p})
	if err != nil {
		return p, err
	}
	return v.Request.Policy, nil
}

// raiseTimeout gives a request the operator's ceiling as its timeout. The denial of a higher timeout names the ceiling,
// and costs less than system.info, which tries a sandbox of each backend.
func raiseTimeout(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest) error {
	const aboveAnyCeiling = 1 << 50
	trial := *r
	trial.Limits.TimeoutMS = new(int64(aboveAnyCeiling))
	v, err := client.Validate(ctx, &trial)
	if err != nil {
		return err
	}
	if v.Error == nil || v.Error.Details["field"] != "limits.timeout_ms" {
		return nil // The job is denied for another reason, and will say so itself.
	}
	ceiling, err := strconv.ParseInt(v.Error.Details["ceiling"], 10, 64)
	r.Limits.TimeoutMS = &ceiling
	return err
}
