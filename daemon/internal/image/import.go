package image

import (
	"context"
	"io"
	"math"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/image/fetch"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

// An Import adds an image to the operator's own. It takes root.
type Import struct {
	// Sandboxes makes layers in Layers, which is Importing.
	Sandboxes *sandbox.Manager
	Layers    assets.Layers
	Progress  func(oci.Progress)
}

// Run imports the image at a source, as oci.Locate takes it. After an error it leaves nothing behind.
func (im Import) Run(ctx context.Context, given string, names []string) (*assets.Entry, error) {
	source, err := oci.Locate(given)
	if err != nil {
		return nil, err
	}
	hold, end, err := im.Layers.NewImportHold()
	if err != nil {
		return nil, err
	}
	defer im.Layers.Collect() //nolint:errcheck // What stays goes with the next collection.
	defer end()
	maker := &layerMaker{sandboxes: im.Sandboxes, hold: hold, room: func() int64 { return math.MaxInt64 }, held: func([]helperproto.ImageLayer) error { return nil }}
	return assets.In(im.Layers.AssetsDir, assets.Image).Add(given, names, func(dir string) (info assets.Info, err error) {
		image := &oci.Description{}
		if source.IsTree() {
			info.Top, err = maker.unpack(ctx, image, im.tree(source.Path))
		} else {
			image, info.Top, err = im.fetch(ctx, maker, source, dir)
		}
		if err != nil {
			return info, err
		}
		info.Digest, info.Aliases = oci.DigestOf(image.Config), image.Aliases
		return info, os.WriteFile(filepath.Join(dir, assets.ConfigFile), image.Config, 0o600)
	})
}

func (im Import) fetch(ctx context.Context, maker *layerMaker, source oci.Source, spoolDir string) (_ *oci.Description, top assets.Digest, err error) {
	if source.Reference != "" {
		if source.Login, err = loginFor(ctx, source.Reference, ""); err != nil {
			return nil, "", err
		}
	}
	f, err := fetch.Start(ctx, source, spoolDir, im.Progress)
	if err != nil {
		return nil, "", err
	}
	defer f.Close()
	top, err = maker.unpack(ctx, &f.Description, f.WriteLayer)
	return &f.Description, top, err
}

// tree returns a directory of the host as a layer. Root reads that itself, since that parses nothing.
func (im Import) tree(path string) layerSource {
	return func(_ int, w io.Writer) error {
		at := oci.Progress{Step: oci.LayerStep(0, 1)}
		im.Progress(at)
		return rootfs.PackDir(io.MultiWriter(w, counter(func(n int) {
			at.Done += int64(n)
			im.Progress(at)
		})), path, im.Layers.AssetsDir, im.Layers.StateDir)
	}
}

// A counter is told the length of all that is written to it.
type counter func(n int)

func (count counter) Write(data []byte) (int, error) {
	count(len(data))
	return len(data), nil
}
