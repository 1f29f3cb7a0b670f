// Package auth says who a caller is, which rights it has on the host, and how much it may use.
package auth

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"syscall"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Caller is who makes a call, as the kernel or an API key has told a transport.
// The zero value is the user that this process runs as.
type Caller struct {
	// Name owns the caller's jobs and workspaces. A public key has its owner's name.
	Name store.Caller
	store.Via
	// Roots are the directories that a key may read, with this process's rights.
	Roots []string
	// Root is set for uid 0, who could read whatever this process can.
	Root bool
	// Conn is the caller's connection, from which the helper learns the caller's rights.
	Conn syscall.Conn
	// Workspace, unless empty, confines the caller to that workspace of Name's, under its settings,
	// and to the jobs that the caller has started there.
	Workspace rpc.WorkspaceID
}

// CallerWith returns the caller who has shown a key.
func CallerWith(k *rpc.Key) Caller {
	if k.Kind == rpc.KeyPublic {
		return Caller{Name: store.CallerNamed(k.Owner), Via: store.Via{Key: k.ID}, Workspace: k.Workspace}
	}
	return Caller{Name: store.Caller(k.ID), Via: store.Via{Key: k.ID}, Roots: k.Roots}
}

// Operator reports whether the caller is root or the store's owner.
func (c Caller) Operator() bool { return (c.Name == "" || c.Root) && !c.Confined() }

// Confined reports whether the caller is limited to one workspace.
func (c Caller) Confined() bool { return c.Workspace != "" }

// OutOfBounds returns the error for what a confined caller may not do.
func (c Caller) OutOfBounds(what string) *rpc.Error {
	return fault.New(rpc.CodeUnauthorized, "", "%s is not for a caller that is limited to the workspace %s", what, c.Workspace)
}

// KeyID returns the key that the caller has shown or, for a schedule, the server key that owns it.
func (c Caller) KeyID() rpc.KeyID { return cmp.Or(c.Key, KeyIDOf(string(c.Name))) }

// Payer returns whose budget the caller spends, which is also its name in the audit log.
func (c Caller) Payer() store.Caller { return cmp.Or(store.Caller(c.Key), c.Name) }

// Account returns whose allowances and share of the queue the caller uses. Agents have an account of
// their own, as a key does, so that neither can shut out the owner who would stop them.
func (c Caller) Account() store.Caller {
	if c.Door == rpc.DoorAgent {
		return c.Name + "/agents"
	}
	return c.Payer()
}

// Entry begins an entry of the audit log about the caller.
func (c Caller) Entry(action string, outcome rpc.Outcome) rpc.AuditEntry {
	return rpc.AuditEntry{Caller: c.Payer().String(), Door: c.Door, Address: c.Address, Action: action, Outcome: outcome}
}

// OpenDir opens a directory of the host with the caller's rights, and never with more. helper may be nil.
func (c Caller) OpenDir(ctx context.Context, helper *client.Client, path string) (fstree.Source, error) {
	switch {
	case c.Key != "":
		return openWithin(path, c.Roots)
	case c.Name != "" && helper != nil:
		socket, err := helper.Read(ctx, c.Conn, path)
		if err != nil {
			return nil, fault.From(err, rpc.CodeSnapshotFailed, fault.HelperHint)
		}
		context.AfterFunc(ctx, func() { socket.Close() }) // The reader can hang on a dead mount.
		return fstree.NewRemote(socket), nil
	case c.Operator():
		return fstree.OpenRoot(path)
	}
	return nil, fault.With(fault.New(rpc.CodePathDenied, "send workspace.files, or have the operator start the helper",
		"without its helper, this daemon cannot read a directory with your rights"), "path", path)
}

// MayMount says why nothing can be mounted with the caller's rights, or returns nil. A mount withholds no credential, so a key's roots do not count.
func (c Caller) MayMount(hasHelper bool) *rpc.Error {
	switch {
	case c.KeyID() != "" || c.Confined():
		return fault.New(rpc.CodePathDenied, "call on the daemon's socket, or send a copy", "a key has no rights on the host")
	case hasHelper && c.Conn == nil:
		return fault.New(rpc.CodePathDenied, "send the call on the daemon's socket", "mounts are opened only for a caller who is connected to the daemon's socket")
	case !hasHelper && !c.Operator():
		return fault.New(rpc.CodePathDenied, "have the operator start the helper", "without its helper, this daemon cannot open a directory with your rights")
	}
	return nil
}

// openWithin checks the path before it opens anything, so that no error tells what lies outside the roots.
func openWithin(path string, roots []string) (fstree.Source, error) {
	check := func(actual string) error {
		if fstree.Within(actual, roots...) && !fstree.IsPrivate(actual) {
			return nil
		}
		return fault.With(fault.New(rpc.CodePathDenied, "send workspace.files, or have the operator make a key with that root",
			"%s is outside the directories that this key may read", path), "path", path)
	}
	if err := check(filepath.Clean(path)); err != nil {
		return nil, err
	}
	return fstree.OpenIf(filepath.Clean(path), check)
}

// ExplainRead returns the caller's error for a failure to read its directory. hint is for any cause but a refusal.
func ExplainRead(err error, hint string) *rpc.Error {
	switch _, denied := errors.AsType[fstree.DeniedError](err); {
	case !denied:
		return fault.From(err, rpc.CodeSnapshotFailed, hint)
	case errors.Is(err, fstree.ErrHome):
		return fault.From(err, rpc.CodePathDenied, "name a project's directory, or name what to copy with include")
	}
	return fault.From(err, rpc.CodePathDenied, "move the directory, or have the operator add it to workspace_roots")
}
