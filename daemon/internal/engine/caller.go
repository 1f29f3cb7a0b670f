package engine

import (
	"syscall"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Caller is who asks, as the kernel has told a door. The zero value is the
// user that this process runs as.
type Caller struct {
	Name store.Caller
	// Root is set for uid 0, who could read whatever this process can.
	Root bool
	// Conn is the caller's connection, through which the helper lends its rights.
	Conn syscall.Conn
	// Workspace, unless empty, confines the caller to that one of Name's, and to the jobs in it.
	Workspace rpc.WorkspaceID
}

// Operator reports whether the caller is root or the store's owner.
func (c Caller) Operator() bool { return (c.Name == "" || c.Root) && c.Workspace == "" }

// Confined is the refusal of what lies beyond a confined caller.
func (c Caller) Confined(what string) *rpc.Error {
	return fault.New(rpc.CodeUnauthorized, "", "%s is not for a caller that is limited to the workspace %s", what, c.Workspace)
}

func (c Caller) mayEnter(id rpc.WorkspaceID) error {
	if c.Workspace != "" && id != c.Workspace {
		return c.Confined("another workspace")
	}
	return nil
}

// sees reports whether a run of the caller's name is one for the caller to know of.
func (c Caller) sees(run *store.Run) bool {
	if c.Workspace == "" {
		return true
	}
	r, err := run.Request()
	return err == nil && r.Workspace.ID == c.Workspace
}
