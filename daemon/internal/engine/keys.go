package engine

import (
	"context"
	"strconv"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/keys"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// CallerWith returns who has shown a key.
func CallerWith(k *rpc.Key) Caller {
	if k.Kind == rpc.KeyPublic {
		return Caller{Name: store.CallerNamed(k.Owner), Via: store.Via{Key: k.ID}, Workspace: k.Workspace}
	}
	return Caller{Name: store.Caller(k.ID), Via: store.Via{Key: k.ID}, Roots: k.Roots}
}

// CreateKey makes one. A public one's workspace must be there.
func (e *Engine) CreateKey(_ context.Context, caller Caller, p *rpc.KeyParams) (*rpc.NewKey, error) {
	if err := keys.Normalize(p); err != nil {
		return nil, err
	}
	if p.Kind == rpc.KeyPublic {
		if err := e.normalizeOwner(caller, p); err != nil {
			return nil, err
		}
		if _, err := e.workspaces.Record(store.CallerNamed(p.Owner), p.Workspace); err != nil {
			return nil, err
		}
	}
	return e.Keys.Create(*p)
}

func (e *Engine) normalizeOwner(caller Caller, p *rpc.KeyParams) error {
	if p.Owner == "" {
		p.Owner = caller.Name.String()
	} else if uid, err := strconv.ParseUint(p.Owner, 10, 32); err == nil {
		p.Owner = strconv.FormatUint(uid, 10)
	} else if k, err := e.Keys.Find(rpc.KeyID(p.Owner)); err == nil && k.Kind == rpc.KeyServer && k.RevokedAt == nil {
		p.Owner = string(k.ID)
	} else {
		return fault.Invalid("owner", "must be a uid, or the id of a server key that is not revoked")
	}
	return nil
}

// RevokeKey also revokes the public keys to a server key's workspaces.
func (e *Engine) RevokeKey(_ context.Context, _ Caller, p *rpc.KeyIDParams) (*rpc.Key, error) {
	k, err := e.Keys.Revoke(p.ID)
	if err != nil {
		return nil, err
	}
	return k, e.revokeKeysTo(store.Caller(k.ID), "")
}

// revokeKeysTo is for a workspace that is gone, so that its keys do not open the next of that id. No id stands for all.
func (e *Engine) revokeKeysTo(owner store.Caller, id rpc.WorkspaceID) error {
	all, err := e.Keys.All()
	for _, k := range all {
		if err == nil && k.Kind == rpc.KeyPublic && (id == "" || k.Workspace == id) && store.CallerNamed(k.Owner) == owner {
			_, err = e.Keys.Revoke(k.ID)
		}
	}
	return err
}
