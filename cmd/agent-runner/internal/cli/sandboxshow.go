package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
)

func listSandboxesCommand(t *target) *cobra.Command {
	var params rpc.SandboxListParams
	cmd := withoutFiles(connected(t.openExisting, "list", "List your sandboxes", func(c plainCall) error {
		all, _, err := collect(c.ctx, everything, func(ctx context.Context, page rpc.PageParams) (*rpc.SandboxList, error) {
			params.PageParams = page
			return c.ListSandboxes(ctx, params)
		}, func(l *rpc.SandboxList) ([]rpc.SandboxInfo, string) { return l.Sandboxes, l.NextCursor })
		return show(c.cmd, &rpc.SandboxList{Sandboxes: all}, err, describeSandboxes)
	}))
	cmd.Flags().StringVar((*string)(&params.State), "state", "", "only those that are running, paused or stopped")
	cmd.Flags().Var(metadata{&params.Metadata}, "metadata", "only those with this label (repeatable)")
	choices(cmd, "state", string(rpc.SandboxRunning), string(rpc.SandboxPaused), string(rpc.SandboxStopped))
	return withJSON(cmd)
}

func describeSandboxes(list *rpc.SandboxList) [][]string {
	rows := [][]string{{"SANDBOX", "STATE", "CREATED", "BACKEND", "WORKSPACE", "METADATA"}}
	for _, b := range list.Sandboxes {
		row := []string{string(b.ID), "damaged", "-", "-", "-", "-"}
		if !b.CreatedAt.IsZero() {
			row = []string{
				string(b.ID), string(b.State), localTime(b.CreatedAt), describeBackend(&b.Backend),
				cmp.Or(string(b.Workspace.ID), "-"), cmp.Or(shorten(commandLine(pairsOf(b.Metadata))), "-"),
			}
		}
		rows = append(rows, row)
	}
	return rows
}

// pairsOf returns each entry as KEY=VALUE, sorted by key.
func pairsOf(entries map[string]string) (pairs []string) {
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		pairs = append(pairs, key+"="+entries[key])
	}
	return pairs
}

func sandboxInfoCommand(t *target) *cobra.Command {
	return withJSON(onSandbox(t, "info ID", "Show a sandbox's state, settings and usage", func(c sandboxCall) error {
		info, err := c.SandboxInfo(c.ctx, c.id)
		return show(c.cmd, info, err, describeSandbox)
	}))
}

func describeSandbox(b *rpc.SandboxInfo) [][]string {
	rows := fields{{"sandbox", string(b.ID)}, {"state", string(b.State)}}
	rows.add("stop cause", string(b.StopCause))
	rows.add("created", localTime(b.CreatedAt))
	if b.ExpiresAt != nil {
		rows.add("expires", localTime(*b.ExpiresAt))
	}
	rows.add("on expiry", string(b.OnExpiry))
	if ms := b.IdleMS; ms != nil && *ms > 0 {
		rows.add("idle", (time.Duration(*ms) * time.Millisecond).String())
	}
	rows.add("backend", strings.TrimSpace(describeBackend(&b.Backend)+" "+string(b.Image)))
	rows.add("isolation", describeIsolation(b.Isolation))
	if b.Usage != (rpc.SandboxUsage{}) { // It is zero while the sandbox is stopped, and where there are no cgroups.
		rows.add("usage", fmt.Sprintf("%d ms of CPU, %s of memory", b.Usage.CPUMS, mebibytes(b.Usage.MaxMemoryBytes)))
	}
	rows.add("limits", describeLimits(&b.Limits)...)
	rows.add("workspace", string(b.Workspace.ID))
	rows.add("from", b.Workspace.Path)
	rows.add("withheld", b.Withheld...)
	rows.add("cwd", b.Cwd)
	rows.add("user", b.User)
	if b.ManualResume {
		rows.add("resume", "manual")
	}
	if b.PrivilegedFiles {
		rows.add("files", "privileged")
	}
	rows = append(rows, describePolicy(&b.Policy)...)
	for _, p := range b.Ports {
		rows.add("port", fmt.Sprintf("%d at %s", p.Port, p.Address))
	}
	rows.add("env", pairsOf(b.Env)...)
	for _, s := range b.Secrets {
		rows.add("secret", strings.TrimSuffix(s.Env+"@"+strings.Join(s.Hosts, ","), "@"))
	}
	rows.add("metadata", pairsOf(b.Metadata)...)
	return append(rows, describeNetwork(&b.Network)...)
}
