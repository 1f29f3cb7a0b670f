package builder

import (
	"errors"
	"fmt"
	"io"

	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
)

// layerLimits are those of a jail that only reads or writes a layer.
var layerLimits = helperproto.Limits{MemoryMB: 1024, CPUCount: 2, MaxProcesses: 64, DiskMB: disk.LayerMB}

// resolveImage completes the spec of a sandbox on an image.
func (b *Builder) resolveImage(spec *backend.Spec) (err error) {
	if spec.Profile, err = b.options.Images.Profiles.Find(spec.Spec.Profile); err != nil {
		return err
	}
	switch {
	case spec.Purpose < imageproto.ForJob || spec.Purpose > imageproto.ToReadLayer:
		return fmt.Errorf("there is no purpose %d", spec.Purpose)
	case spec.IsForLayers() && (spec.Kind == helperproto.MicroVM || spec.Drive != "" || spec.Unfinished):
		return errors.New("only a plain jail reads or writes a layer")
	case spec.IsForLayers():
		spec.Limits = layerLimits
	case spec.HasUsers() && !*spec.Profile.Root:
		return fmt.Errorf("the profile %q has root = false", spec.Spec.Profile)
	default:
		err = spec.Limits.Check(spec.Profile.Limits)
	}
	if err == nil && spec.Kind == helperproto.ImageJail {
		err = b.NeedDisks("an image needs loop devices")
	}
	if err != nil {
		return err
	}
	spec.Layers, err = b.store.Chain(spec.Top)
	if err == nil && spec.Purpose == imageproto.ToWriteLayer && len(spec.Layers) == assets.MaxLayers {
		return &helperproto.Problem{Message: fmt.Sprintf("an image may have %d layers", assets.MaxLayers), Hint: "join some of its steps"}
	}
	return explainLayers(err)
}

func explainLayers(err error) error {
	if errors.Is(err, assets.ErrNoLayer) {
		return &helperproto.Problem{Message: err.Error(), Hint: "import, pull or build it again", NoLayer: true}
	}
	return err
}

// Images returns the first of the operator's images that has one of the names, if any does. Without names it returns all.
func (b *Builder) Images(names []string) (found []helperproto.Image, _ error) {
	store := assets.In(b.store.AssetsDir, assets.Image)
	if len(names) == 0 {
		entries, _ := store.List() // Whoever names a damaged image is told why.
		for _, e := range entries {
			found = append(found, helperproto.Image{Entry: e})
		}
	}
	for _, name := range names {
		a, err := store.Find(name)
		if _, missing := errors.AsType[*assets.MissingError](err); missing {
			continue
		}
		var image helperproto.Image
		if err == nil {
			image, err = describe(store, a)
		}
		if err != nil {
			return nil, &helperproto.Problem{Message: err.Error(), Hint: "the operator can mend that, or remove the image and add it again"}
		}
		return []helperproto.Image{image}, nil
	}
	return found, nil
}

func describe(store assets.Store, a *assets.Asset) (image helperproto.Image, err error) {
	if image.Entry, err = store.Entry(a); err != nil {
		return image, err
	}
	config, err := a.Open(assets.ConfigFile)
	if err != nil {
		return image, err
	}
	defer config.Close()
	image.Config, err = io.ReadAll(config)
	return image, err
}

// Hold describes a layer and those beneath it. Unless in is empty, it keeps them until EndHold.
func (b *Builder) Hold(in assets.HoldID, top assets.Digest) ([]helperproto.ImageLayer, error) {
	chain, err := b.store.Chain(top)
	if err == nil && in != "" {
		chain, err = b.store.Hold(in, top)
	}
	return helperproto.LayersOf(chain), explainLayers(err)
}

// EndHold ends a hold, if there is one, and deletes the layers that nothing keeps.
func (b *Builder) EndHold(id assets.HoldID) error {
	defer b.imageLayers.DropCollected()
	return b.store.Release(id)
}
