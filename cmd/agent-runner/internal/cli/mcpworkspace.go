package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/mcp"
	"github.com/agent-runner/agent-runner/rpc"
)

// mcpParams returns the parameters of a new workspace for the MCP server.
func mcpParams(id rpc.WorkspaceID, flags *settingsFlags) (rpc.WorkspaceParams, error) {
	params, err := flags.params(id, rpc.WorkspaceSettings{})
	if p := cmp.Or(params.Policy, &rpc.Policy{}); p.Network == "" && p.AllowedHosts == nil { // Otherwise git could reach the operator's git_hosts.
		p.Network, params.Policy = rpc.NetworkDisabled, p
	}
	if params.From != "" {
		params.Follow = cmp.Or(params.Follow, new(true))
	}
	return params, err
}

// useNamedWorkspace returns the parameters of the workspace that the user has named. If that exists, it first updates it with the flags.
func useNamedWorkspace(ctx context.Context, c *rpc.Client, params rpc.WorkspaceParams, flags *settingsFlags) (rpc.WorkspaceParams, error) {
	id := params.ID
	info, err := c.WorkspaceInfo(ctx, id)
	switch {
	case rpc.CodeOf(err) == rpc.CodeNotFound:
		return params, nil
	case err != nil:
		return params, err
	case params.From != "" && !isSameDir(params.From, info.From):
		return params, hinted("name another, or delete that one", "the workspace %s is there already, and is no copy of %s", id, params.From)
	}
	update, err := flags.params(id, info.WorkspaceSettings)
	update.From, update.Git, update.Include, update.Exclude, update.AllowSecretPaths = "", nil, nil, nil, nil // The copy has been made.
	if err == nil && !reflect.DeepEqual(update, rpc.WorkspaceParams{ID: id}) {
		info, err = c.UpdateWorkspace(ctx, update)
	}
	if err != nil {
		return params, err
	}
	return rpc.WorkspaceParams{ID: id, WorkspaceSettings: info.WorkspaceSettings, From: info.From}, nil
}

func isSameDir(one, other string) bool {
	resolved, _ := filepath.EvalSymlinks(other) // It may have gone.
	return one == other || one == resolved
}

// claimWorkspace gives params the id of a workspace for its directory that no other server is using, and keeps others from that
// until the claim is closed. It prefers one that has work which has not been applied.
func claimWorkspace(ctx context.Context, c *rpc.Client, params *rpc.WorkspaceParams) (claim io.Closer, _ error) {
	stem := idStem(params)
	all, err := allWorkspaces(ctx, c)
	if err != nil {
		return nil, err
	}
	var existing []rpc.WorkspaceID
	for _, w := range all {
		if strings.HasPrefix(string(w.ID), stem) && w.From == params.From {
			existing = append(existing, w.ID)
		}
	}
	for _, id := range existing {
		held, err := tryClaim(id)
		if err != nil {
			continue
		}
		if claim != nil && !hasWork(ctx, c, id) {
			held.Close()
			continue
		}
		if claim != nil {
			claim.Close()
		}
		claim, params.ID = held, id
		if len(existing) > 1 && hasWork(ctx, c, id) {
			break
		}
	}
	if claim != nil {
		return claim, takeOver(ctx, c, params)
	}
	for n := 1; ; n++ {
		params.ID = rpc.WorkspaceID(strings.TrimSuffix(fmt.Sprintf("%s-%d", stem, n), "-1"))
		if slices.ContainsFunc(all, func(w rpc.WorkspaceSummary) bool { return w.ID == params.ID }) {
			continue
		}
		if claim, err := tryClaim(params.ID); !errors.Is(err, syscall.EADDRINUSE) {
			return claim, err
		}
	}
}

// idStem returns the id of the first workspace for a directory and the globs that choose its files.
func idStem(params *rpc.WorkspaceParams) string {
	name := strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' || r == '-' {
			return r
		}
		return -1
	}, strings.ToLower(filepath.Base(params.From)))
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", params.From, params.Include, params.Exclude, params.AllowSecretPaths))
	return fmt.Sprintf("mcp_%.24s_%x", name, digest[:4])
}

// tryClaim binds a name that the kernel frees when this process ends. Nothing connects to it.
func tryClaim(id rpc.WorkspaceID) (io.Closer, error) {
	claim, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: fmt.Sprintf("@agent-runner/%d/%s", os.Geteuid(), id)})
	if err != nil {
		return nil, err
	}
	return claim, nil
}

func hasWork(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID) bool {
	pending, _ := apply.PendingIn(ctx, c, id) // The server's first call reports a workspace that is damaged.
	return pending != apply.Pending{}
}

// takeOver removes the sandbox of a server that was killed, and leaves the workspace none of the settings that this server was not given.
func takeOver(ctx context.Context, c *rpc.Client, params *rpc.WorkspaceParams) error {
	stale, err := c.ListSandboxes(ctx, rpc.SandboxListParams{Metadata: mcp.Labels(params.ID)})
	if err != nil {
		return err
	}
	for _, s := range stale.Sandboxes {
		_ = c.DeleteSandbox(ctx, s.ID) // It expires by itself too.
	}
	reset, none := rpc.WorkspaceParams{ID: params.ID, WorkspaceSettings: params.WorkspaceSettings}, new("")
	reset.Limits, reset.Backend, reset.Git = cmp.Or(reset.Limits, &rpc.Limits{}), cmp.Or(reset.Backend, &rpc.Backend{}), cmp.Or(reset.Git, &rpc.GitSettings{})
	reset.GitName, reset.GitEmail = cmp.Or(reset.GitName, none), cmp.Or(reset.GitEmail, none)
	reset.SSHKey, reset.SSHKnownHosts = cmp.Or(params.SSHKey, none), cmp.Or(reset.SSHKnownHosts, none)
	if reset.Env == nil {
		reset.Env = map[string]string{}
	}
	if _, err := c.UpdateWorkspace(ctx, reset); rpc.CodeOf(err) != rpc.CodeReadOnly { // At that level nothing runs under them.
		return err
	}
	return nil
}
