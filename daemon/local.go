package daemon

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/scope"
	guestagent "github.com/agent-runner/agent-runner/guest-agent"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/rpc"
)

func init() {
	if len(os.Args) == 1 && os.Args[0] == jail.AgentName {
		os.Exit(guestagent.Main())
	}
}

// localSandboxes builds sandboxes in this process. It sets up at the first, so
// that a Runner which only reads its store touches no cgroup.
type localSandboxes struct {
	config  *config.Config
	scratch string

	mu      sync.Mutex
	builder *helper.Builder
}

func (l *localSandboxes) Create(ctx context.Context, limits helper.Limits) (*helper.Sandbox, error) {
	builder, err := l.ready()
	if err != nil {
		return nil, fault.New(rpc.CodeBackendUnavailable, "", "cannot prepare for sandboxes: %v", err)
	}
	return builder.Create(ctx, limits)
}

func (l *localSandboxes) ready() (_ *helper.Builder, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.builder != nil {
		return l.builder, nil
	}
	c := helper.BuilderConfig{
		Scratch: l.scratch, Cgroups: cgroups(), Toolchains: l.config.Jail.Toolchains,
		Reduced: l.config.Jail.Isolation == config.IsolationReduced, IDs: helper.SpareIDs(),
	}
	if c.Reduced { // the job goes there by path, and must find no repository above it
		c.Scratch = filepath.Join(os.TempDir(), "agent-runner-"+strconv.Itoa(os.Geteuid()))
	}
	if c.Agent, err = helper.InstalledAgent(); err != nil {
		c.Agent = "/proc/self/exe"
	}
	l.builder, err = helper.NewBuilder(c)
	return l.builder, err
}

func (l *localSandboxes) close() error {
	if l == nil || l.builder == nil {
		return nil
	}
	return l.builder.Close()
}

// cgroups is found once, since finding it may move this process.
var cgroups = sync.OnceValue(func() *cgroup.Parent {
	parent := cgroup.Discover()
	if parent.Problem == nil || parent.Version(cgroup.Memory) != 0 {
		return parent
	}
	if err := scope.Enter(context.Background()); err != nil {
		parent.Problem = fmt.Errorf("%w; %w", parent.Problem, err)
		return parent
	}
	return cgroup.Discover()
})
