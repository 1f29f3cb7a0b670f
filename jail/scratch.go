package jail

import (
	"errors"
	"io/fs"
	"os"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// NeedsScratch reports whether a jail with these sources, cache, image and persistent directory writes anywhere else.
func (c *Config) NeedsScratch() bool {
	if c.Image != nil {
		return c.Image.Purpose != imageproto.ToReadLayer
	}
	return c.Persistent == nil || !c.Persistent.HasTmp || len(c.Sources.List) > 0 || c.Cache != nil
}

func (l *launcher) planScratch(p *layout.Plan) (err error) {
	if l.NeedsScratch() && !p.Image.IsForLayers() {
		p.Scratch = layout.Bind{Path: l.Scratch}
		if err := l.fillScratch(p); err != nil {
			return err
		}
	}
	switch {
	case l.Layer != nil || l.Image != nil:
		return l.planOverlays(p)
	case !l.NeedsScratch():
	case l.ScratchMount != nil:
		p.Scratch.FD = l.pass(l.ScratchMount)
	default:
		p.Scratch, err = l.bind(l.Scratch)
	}
	return err
}

// fillScratch makes the job's directories. Of those that an earlier jail has left, only the private one loses its files.
func (l *launcher) fillScratch(p *layout.Plan) error {
	if l.Image != nil && l.Image.Kept {
		if err := fstree.Remove(l.Scratch + layout.ScratchPrivate); err != nil {
			return err
		}
	}
	dirs := []string{layout.ScratchWorkspace, layout.ScratchHome, layout.ScratchTmp}
	if p.HasPrivate() {
		dirs = append(dirs, layout.ScratchPrivate)
	}
	for _, dir := range dirs {
		if err := l.makeScratch(l.Scratch + dir); err != nil {
			return err
		}
	}
	return nil
}

func (l *launcher) makeScratch(dir string) error {
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := os.Chmod(dir, 0o755); err != nil || l.ID == 0 { // whatever our umask
		return err
	}
	owner := l.ID
	switch { // On an image the scratch directory is mapped as that is, unless a Layer's files are copied into it.
	case l.Image == nil || l.Layer != nil:
	case l.Image.HasUsers():
		owner = 0
	default:
		owner = layout.JobID
	}
	return os.Chown(dir, owner, owner)
}
