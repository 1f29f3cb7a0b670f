package daemon

import (
	"context"
	"errors"
	"log/slog"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/image"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/rpc"
)

// ImportImage adds an image to the operator's own, under some names, and describes it. It takes root, and no store or daemon.
// source is a registry reference, an archive, an OCI layout or a directory. helperConfig is as in Options. After an error nothing stays.
func ImportImage(ctx context.Context, helperConfig, source string, names []string, progress func(rpc.Progress)) (_ *rpc.ImageInfo, err error) {
	c, err := config.Load("")
	if err != nil {
		return nil, err
	}
	current, log := func() *config.Config { return c }, slog.New(slog.DiscardHandler)
	local := &localSandboxes{current: current, helperConfig: helperConfig, importing: true, log: log}
	if _, err := local.images(); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, local.close()) }()
	sandboxes := sandbox.NewManager(local, current, metrics.New(), log)
	defer sandboxes.Close()
	layers := local.profiles.Layers()
	layers.Importing = true
	entry, err := image.Import{Sandboxes: sandboxes, Layers: layers, Progress: func(p oci.Progress) {
		progress(rpc.Progress{Step: p.Step, Done: p.Done, Total: p.Total})
	}}.Run(ctx, source, names)
	if err != nil {
		return nil, err
	}
	return new(image.DescribeImported(*entry)), nil
}
