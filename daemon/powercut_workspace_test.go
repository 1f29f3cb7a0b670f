package daemon_test

import (
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestPowerCutAfterAWorkspacesUpdate(t *testing.T) {
	d := newDisk(t)
	client, stop := d.open(t, "")
	_, err := client.CreateWorkspace(t.Context(), rpc.WorkspaceParams{ID: "w"})
	check(t, err)
	_, err = client.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: "w", WorkspaceSettings: rpc.WorkspaceSettings{Env: map[string]string{"A": "a"}}})
	check(t, err)
	d.Cut(t, stop)
	client, _ = d.open(t, "")
	info, err := client.WorkspaceInfo(t.Context(), "w")
	check(t, err)
	if info.Env["A"] != "a" {
		t.Errorf("the variables are %v", info.Env)
	}
}
