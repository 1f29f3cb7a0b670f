package rpc

import (
	"context"
	"time"
)

// A KeyID is the public prefix of an API key: "ak_srv_", "ak_pub_" or "e2b_", followed by twelve characters.
type KeyID string

// A KeyKind says what an API key gives access to.
type KeyKind string

// The kinds of API key.
const (
	// KeyServer is a key that owns jobs and workspaces, as a user does.
	KeyServer KeyKind = "server"
	// KeyPublic is a key that is limited to one workspace of another caller.
	KeyPublic KeyKind = "public"
	// KeyE2B is a key for E2B's API, and for no other. It owns its sandboxes, their jobs and its templates.
	KeyE2B KeyKind = "e2b"
)

// KeyParams are the parameters of key.create.
type KeyParams struct {
	// Name is a label for people to read.
	Name string `json:"name,omitzero"`
	// Kind defaults to KeyPublic if Workspace is set, and to KeyServer otherwise.
	Kind KeyKind `json:"kind,omitzero"`
	// Roots are the host directories from which a server key's jobs may copy files.
	Roots []string `json:"roots,omitzero"`
	// Workspace is the workspace that a public key is limited to. Owner is the uid or server key id that owns the
	// workspace, and defaults to the caller.
	Workspace WorkspaceID `json:"workspace,omitzero"`
	Owner     string      `json:"owner,omitzero"`
}

// A Key describes an API key, without its secret.
type Key struct {
	ID KeyID `json:"id"`
	KeyParams
	CreatedAt time.Time  `json:"created_at"`
	RevokedAt *time.Time `json:"revoked_at"`
}

// NewKey is the result of key.create.
type NewKey struct {
	Key
	// Secret is the complete API key. The runner stores only its hash, so it cannot be retrieved later.
	Secret string `json:"key"`
}

// KeyIDParams are the parameters of key.revoke.
type KeyIDParams struct {
	ID KeyID `json:"id"`
}

// KeyList is one page of API keys, sorted by id.
type KeyList struct {
	Keys       []Key  `json:"keys"`
	NextCursor string `json:"next_cursor,omitzero"`
}

// CreateKey creates an API key for the HTTP transport. Only the operator may create, list and revoke keys.
func (c *Client) CreateKey(ctx context.Context, params KeyParams) (*NewKey, error) {
	return call[NewKey](ctx, c, "key.create", params)
}

// ListKeys returns a page of the API keys.
func (c *Client) ListKeys(ctx context.Context, params PageParams) (*KeyList, error) {
	return call[KeyList](ctx, c, "key.list", params)
}

// RevokeKey disables an API key and ends its calls. It returns once the key's jobs are cancelled.
func (c *Client) RevokeKey(ctx context.Context, id KeyID) (*Key, error) {
	return call[Key](ctx, c, "key.revoke", KeyIDParams{id})
}
