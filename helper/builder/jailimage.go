package builder

import (
	"errors"

	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/jail"
)

// imageParts are what a jail holds for its image.
type imageParts struct {
	top    assets.Digest
	layers []*disk.Layer
	// written is nil unless the jail writes a layer.
	written *disk.NewLayer
}

func (j *jailBackend) addImage(c *jail.Config, spec *backend.Spec) error {
	c.Image = &jail.Image{ImageUse: spec.ImageUse, FirstID: j.builder.options.Images.ImageIDs.First, Kept: spec.Drive != ""}
	if spec.HasUsers() {
		c.Image.FirstID = j.ID
	}
	j.image.top = spec.Top
	for _, stored := range spec.Layers {
		layer, err := j.builder.imageLayers.Hold(stored)
		if err != nil {
			return err
		}
		j.image.layers = append(j.image.layers, layer)
		mount, err := layer.Mount()
		if err != nil {
			return err
		}
		c.Image.Layers = append(c.Image.Layers, jail.ImageLayer{Mount: mount, Dir: stored.Dir})
	}
	return nil
}

// addDrive makes a volume of root's the scratch directory.
func (j *jailBackend) addDrive(c *jail.Config, spec *backend.Spec) error {
	volumes := j.builder.options.Volumes
	if spec.NewDrive {
		if err := volumes.Create(spec.Drive, spec.Limits.DiskMB, 0, 0); err != nil {
			return err
		}
	}
	drive, err := volumes.Hold(spec.Drive)
	if err != nil {
		return err
	}
	c.Scratch = drive.Path()
	if c.ScratchMount, err = j.use(drive); err == nil && drive.UID != 0 { // Root goes by the names at its top.
		return errors.New("a workspace's volume is no drive")
	}
	return err
}

func (j *jailBackend) addNewLayer(c *jail.Config) (err error) {
	if j.image.written, err = disk.MakeLayer(j.builder.store); err != nil {
		return err
	}
	c.Scratch = j.image.written.Path()
	c.ScratchMount, err = j.image.written.Mount()
	return err
}

func (j *jailBackend) commit(id assets.Digest, in assets.HoldID) ([]helperproto.ImageLayer, error) {
	written := j.image.written
	if written == nil || j.agent == nil || !id.Valid() {
		return nil, errors.New("the sandbox has no layer to commit under that id")
	}
	if err := j.endAgent(); err != nil {
		return nil, err
	}
	if err := written.Finish(jail.WorkDir); err != nil {
		return nil, err
	}
	chain, err := written.Commit(assets.Layer{ID: id, Parent: j.image.top, Dir: jail.UpperDir}, in)
	return helperproto.LayersOf(chain), explainLayers(err)
}
