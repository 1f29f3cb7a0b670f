package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/rpc"
)

// A listedWorkspace is a workspace's row, with what only a comparison can tell.
type listedWorkspace struct {
	rpc.WorkspaceSummary
	// Pending is nil for a workspace with no directory, and for one that cannot be compared.
	Pending *apply.Pending `json:"pending,omitzero"`
}

type workspaceList struct {
	Workspaces []listedWorkspace `json:"workspaces"`
}

func listWorkspacesCommand(t *target) *cobra.Command {
	return withJSON(onWorkspace(t, "list", "List your workspaces, with the work that their directories lack", func(c workspaceCall) error {
		all, err := allWorkspaces(c.ctx, c.Client)
		list := &workspaceList{Workspaces: make([]listedWorkspace, len(all))}
		for i, w := range all {
			list.Workspaces[i].WorkspaceSummary = w
			if w.From == "" {
				continue
			}
			if pending, err := apply.PendingIn(c.ctx, c.Client, w.ID); err == nil { // `workspace diff` says what is wrong.
				list.Workspaces[i].Pending = &pending
			}
		}
		return show(c.cmd, list, err, describeWorkspaces)
	}))
}

func allWorkspaces(ctx context.Context, c *rpc.Client) ([]rpc.WorkspaceSummary, error) {
	all, _, err := collect(ctx, everything, c.ListWorkspaces, func(l *rpc.WorkspaceList) ([]rpc.WorkspaceSummary, string) { return l.Workspaces, l.NextCursor })
	return all, err
}

func describeWorkspaces(list *workspaceList) [][]string {
	rows := [][]string{{"WORKSPACE", "CREATED", "QUOTA", "BACKEND", "PENDING", "DIRECTORY"}}
	for _, w := range list.Workspaces {
		row := []string{string(w.ID), "damaged", "-", "-", "-", "-"}
		if w.QuotaMB != nil {
			row = []string{string(w.ID), localTime(w.CreatedAt), fmt.Sprint(*w.QuotaMB, " MiB"), describeBackend(w.Backend), w.describePending(), cmp.Or(w.From, "-")}
		}
		rows = append(rows, row)
	}
	return rows
}

func (w *listedWorkspace) describePending() string {
	if w.From == "" {
		return "-"
	}
	if w.Pending == nil {
		return "unknown"
	}
	var parts []string
	if w.Pending.Files == 1 {
		parts = append(parts, "1 file")
	} else if w.Pending.Files > 1 {
		parts = append(parts, fmt.Sprint(w.Pending.Files, " files"))
	}
	if w.Pending.Commits {
		parts = append(parts, "commits")
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}
