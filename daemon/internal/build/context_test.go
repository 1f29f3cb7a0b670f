package build

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

func TestOnlyADirectoryThatATransportNamesIsReadWithTheDaemonsRights(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"sent": "", "ignored": "", ".dockerignore": "ignored\n.dockerignore"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	list := func(named, sent string) (*buildContext, error) {
		const key = "e2b_0123456789ab"
		b := &build{
			Service: &Service{workspaces: &workspace.Service{Manager: &workspace.Manager{}}},
			caller:  auth.Caller{Name: key, Via: store.Via{Key: key}}, params: &rpc.ImageBuildParams{Path: named},
		}
		c, err := b.newContext(sent)
		if err != nil {
			t.Fatal(err)
		}
		defer c.close()
		return c, c.list(t.Context())
	}
	if c, err := list("", dir); err != nil || len(c.visible) != 1 || c.visible[0].Path != "sent" {
		t.Errorf("the transport's directory gives %+v, %v", c.visible, err)
	}
	if _, err := list(dir, ""); rpc.CodeOf(err) != rpc.CodePathDenied {
		t.Errorf("the same directory, named by the key: %v", err)
	}
}
