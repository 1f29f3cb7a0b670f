package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// revokeTimeout is how long a revocation waits for the key's jobs to end.
const revokeTimeout = 30 * time.Second

var errJobRevoked = fmt.Errorf("%w: its key was revoked", errCancelled)

// ErrRevoked is the cause with which a call ends when its key is revoked.
var ErrRevoked error = fault.New(rpc.CodeUnauthorized, "ask the operator for another", "the key has been revoked")

// WhileValid returns the context for a call, which ends with ErrRevoked when the caller's key is revoked.
func (e *Engine) WhileValid(ctx context.Context, caller Caller) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	e.revocations.Watch(ctx, caller.key(), func() { cancel(ErrRevoked) })
	return ctx, func() { cancel(nil) }
}

// RevokeKey also revokes the public keys to a server key's workspaces. It returns once the jobs of all of them have ended.
func (e *Engine) RevokeKey(ctx context.Context, _ Caller, p *rpc.KeyIDParams) (*rpc.Key, error) {
	k, err := e.Keys.Revoke(p.ID)
	if err != nil {
		return nil, err
	}
	errPublic := e.revokeKeysTo(store.Caller(k.ID), "")
	return k, errors.Join(errPublic, e.endRevokedJobs(ctx, CallerWith(k).Name))
}

// revokeKeysTo revokes the public keys to a workspace, or with no id those to all of the owner's.
func (e *Engine) revokeKeysTo(owner store.Caller, id rpc.WorkspaceID) error {
	defer e.revocations.Enforce()
	all, err := e.Keys.All()
	for _, k := range all {
		if k.Kind == rpc.KeyPublic && k.RevokedAt == nil && (id == "" || k.Workspace == id) && store.CallerNamed(k.Owner) == owner {
			_, errRevoke := e.Keys.Revoke(k.ID)
			err = errors.Join(err, errRevoke)
		}
	}
	return err
}

// endRevokedJobs waits until none of the owner's jobs is a revoked key's. The process that has such a job
// stops it by itself, and the jobs that no process has are cancelled here.
func (e *Engine) endRevokedJobs(ctx context.Context, owner store.Caller) error {
	for deadline := time.Now().Add(revokeTimeout); ; {
		underway, err := e.Store.Underway(owner)
		var left rpc.JobID
		for run, state := range underway {
			if e.Keys.Revoked(Caller{Name: owner, Via: state.Via}.key()) {
				left, err = run.ID, errors.Join(err, e.settle(run, errJobRevoked))
			}
		}
		switch {
		case err != nil || left == "":
			return err
		case time.Now().After(deadline):
			return fault.New(rpc.CodeConflict, "check the daemon that serves this store", "the key is revoked, but its job %s has not ended yet", left)
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}
