// Package backend defines what the builder asks of a kind of isolation, such as a jail or a microVM.
package backend

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/internal/scratch"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// A Backend runs the guest agent of one sandbox, on the Resources that the builder gave it.
type Backend interface {
	// Start returns a socket that is connected to the guest agent.
	Start(context.Context, *Spec) (guest *os.File, _ helperproto.Features, _ error)
	// Usage returns the kernel's account of the sandbox so far.
	Usage() (helperproto.Usage, error)
	// These are as in a helperproto.Instance.
	Freeze() error
	Thaw() error
	Save(into helperproto.VolumeID) error
	Connect() (*os.File, error)
	// Stop undoes Start, also one that failed halfway.
	Stop() error
}

// Resources are what every sandbox holds of the host. The builder frees them after Stop.
type Resources struct {
	// ID is the sandbox's uid and gid on the host, or the first of a jail with users. Zero stands for this process's own.
	ID      int
	Scratch *scratch.Dir
	// Group is only named here. The backend creates it.
	Group *cgroup.Group
}

// A Spec is a helperproto.Spec that has been checked, with its profile and layers looked up.
type Spec struct {
	helperproto.Spec
	// Profile takes the place of its name in Spec. It is nil for a jail on the host's programs.
	Profile *config.Profile
	// Layers are the image's.
	Layers assets.Chain
}

// Installed returns the path of one of agent-runner's own programs. It looks beside
// this process's program, and then where an installation puts them.
func Installed(name string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	for _, dir := range []string{".", "../libexec/agent-runner"} {
		path := filepath.Join(filepath.Dir(self), dir, name)
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("there is no %s beside %s", name, self)
}
