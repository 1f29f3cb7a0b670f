package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/mcp"
	"github.com/agent-runner/agent-runner/internal/sys"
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
	if info.From != "" {
		info.Follow = cmp.Or(info.Follow, new(true))
	}
	return rpc.WorkspaceParams{ID: id, WorkspaceSettings: info.WorkspaceSettings, From: info.From}, nil
}

func isSameDir(one, other string) bool {
	resolved, _ := filepath.EvalSymlinks(other) // It may have gone.
	return one == other || one == resolved
}

// claimWorkspace gives params the id of a workspace for its directory that no other server is using, and keeps others from that
// until the claim is closed. It prefers one that has work which has not been applied.
func claimWorkspace(ctx context.Context, c *rpc.Client, params *rpc.WorkspaceParams) (chosen *claim, _ error) {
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
		held, err := tryClaim(id, params.From)
		if err != nil {
			continue
		}
		if chosen != nil && !hasWork(ctx, c, id) {
			held.close()
			continue
		}
		if chosen != nil {
			chosen.close()
		}
		chosen, params.ID = held, id
		if len(existing) > 1 && hasWork(ctx, c, id) {
			break
		}
	}
	if chosen != nil {
		return chosen, takeOver(ctx, c, params)
	}
	for n := 1; ; n++ {
		params.ID = rpc.WorkspaceID(strings.TrimSuffix(fmt.Sprintf("%s-%d", stem, n), "-1"))
		if slices.ContainsFunc(all, func(w rpc.WorkspaceSummary) bool { return w.ID == params.ID }) {
			continue
		}
		if held, err := tryClaim(params.ID, params.From); !errors.Is(err, errClaimed) {
			return held, err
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

// A claim keeps other servers from a workspace until it is closed, or this process ends. It is a lock on one byte of the
// directory, and a socket's name. The first is seen from other namespaces, and the second outlasts the directory being made anew.
type claim struct {
	name io.Closer
	dir  *os.File
}

var errClaimed = errors.New("another server has the workspace")

func tryClaim(id rpc.WorkspaceID, dir string) (*claim, error) {
	name, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: fmt.Sprintf("@agent-runner/%d/%s", os.Geteuid(), id)})
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, errClaimed
	}
	if err != nil {
		return nil, err
	}
	c := &claim{name: name}
	if c.dir, err = os.Open(dir); err != nil {
		c.close()
		return nil, err
	}
	// A directory takes only shared locks, so the test for another's comes afterwards. Some file systems have none.
	lock := unix.Flock_t{Type: unix.F_RDLCK, Start: int64(crc32.ChecksumIEEE(fmt.Append(nil, os.Geteuid(), id))), Len: 1}
	other := lock
	other.Type = unix.F_WRLCK
	if sys.FcntlFlock(c.dir.Fd(), unix.F_OFD_SETLK, &lock) == nil && sys.FcntlFlock(c.dir.Fd(), unix.F_OFD_GETLK, &other) == nil && other.Type != unix.F_UNLCK {
		c.close()
		return nil, errClaimed
	}
	return c, nil
}

func (c *claim) close() {
	c.name.Close()
	c.dir.Close()
}

func hasWork(ctx context.Context, c *rpc.Client, id rpc.WorkspaceID) bool {
	pending, _ := apply.PendingIn(ctx, c, id) // The server's first call reports a workspace that is damaged.
	return pending != apply.Pending{}
}

// takeOver removes the sandbox of a server that was killed, and leaves the workspace no setting but its quota that this server was not given.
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
	_, err = c.UpdateWorkspace(ctx, reset)
	if err == nil && !params.Follows() { // It starts as fresh as a new copy would.
		_, err = apply.Sync(ctx, c, params.ID, params.From)
	}
	if rpc.CodeOf(err) == rpc.CodeReadOnly { // At that level nothing runs under those settings.
		return nil
	}
	return err
}
