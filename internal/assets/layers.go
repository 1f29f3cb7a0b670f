package assets

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

const (
	layersDir = "layers"
	layerFile = "layer.json"
	rootFile  = "root.ext4"

	// MaxLayers bounds an image. An overlay takes 500, and a guest kernel 255 partitions of a drive.
	MaxLayers = 250
)

// A Layer is what one step of an image has changed. It is an ext4 file system that has an overlay's upper directory, as the
// host's kernel has written that over the layers beneath. So it is good only on those, and its ID follows from theirs.
type Layer struct {
	ID Digest `json:"id"`
	// Parent is the layer beneath, or empty.
	Parent Digest `json:"parent,omitzero"`
	// Dir is the upper directory. It is empty for a migrated image, whose files lie at the top.
	Dir       string `json:"dir,omitzero"`
	SizeBytes int64  `json:"size_bytes"`

	dir string
}

// Open opens the layer's file system, if only root can have written it.
func (l *Layer) Open() (*os.File, error) { return open(filepath.Join(l.dir, rootFile)) }

// A Chain has the layers of an image, the topmost first.
type Chain []*Layer

// Bytes returns the room that the layers take on the host.
func (c Chain) Bytes() (bytes int64) {
	for _, l := range c {
		bytes += l.SizeBytes
	}
	return bytes
}

// ErrNoLayer is in the error for a layer that has been collected, or was never made.
var ErrNoLayer = errors.New("the image has been removed")

func loadLayer(id Digest, dirs ...string) (*Layer, error) {
	if !id.Valid() {
		return nil, fmt.Errorf("%.80q is no layer's id", id)
	}
	for _, dir := range dirs {
		l := &Layer{dir: filepath.Join(dir, id.hex())}
		if err := readJSON(filepath.Join(l.dir, layerFile), l); !errors.Is(err, fs.ErrNotExist) {
			return l, err
		}
	}
	return nil, fmt.Errorf("%w: there is no layer %s", ErrNoLayer, id.Short())
}

// chainIn returns the chain, or with an error as much of it as can be read.
func chainIn(top Digest, dirs ...string) (chain Chain, _ error) {
	for id := top; id != ""; id = chain[len(chain)-1].Parent {
		l, err := loadLayer(id, dirs...)
		if err != nil {
			return chain, err
		}
		if len(chain) == MaxLayers {
			return chain, fmt.Errorf("an image may have %d layers", MaxLayers)
		}
		chain = append(chain, l)
	}
	return chain, nil
}

// Layers are those of the operator's images, in AssetsDir, and those that the daemon has made, in StateDir. The
// operator's come first, and are built on no others, so the daemon cannot change what one of the operator's images holds.
type Layers struct {
	AssetsDir, StateDir string
	// Importing is set for the operator's import, which sees and adds only the operator's layers.
	Importing bool
}

// dirs returns where layers are looked for. New ones go into the last.
func (s Layers) dirs() []string {
	dirs := []string{filepath.Join(s.AssetsDir, layersDir), filepath.Join(s.StateDir, layersDir)}
	if s.Importing {
		return dirs[:1]
	}
	return dirs
}

// Chain returns a layer with all beneath it. An empty top has none.
func (s Layers) Chain(top Digest) (Chain, error) { return chainIn(top, s.dirs()...) }

// A Draft is a layer that is being written.
type Draft struct {
	// File is empty at first.
	File   *os.File
	dir    *atomicfs.LockedFile
	layers Layers
}

// NewDraft returns a draft, which must be closed.
func (s Layers) NewDraft() (*Draft, error) {
	dirs := s.dirs()
	parent := dirs[len(dirs)-1]
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	dir, err := atomicfs.DraftDir(parent, partialPrefix)
	if err != nil {
		return nil, err
	}
	d := &Draft{dir: dir, layers: s}
	if d.File, err = os.OpenFile(filepath.Join(dir.Name(), rootFile), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// Close deletes a draft that has not become a layer.
func (d *Draft) Close() {
	d.File.Close()
	_ = fstree.Remove(d.dir.Name()) // The next collection takes what stays.
	d.dir.Unlock()
}

// Commit makes a finished draft a layer, unless there is one with that ID already. Either way, it adds the layer to a hold.
func (d *Draft) Commit(l Layer, hold HoldID) (Chain, error) {
	if err := d.describe(&l); err != nil {
		return nil, err
	}
	unlock, err := d.layers.lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if _, err := d.layers.Chain(l.Parent); err != nil {
		return nil, err
	}
	if _, err := loadLayer(l.ID, d.layers.dirs()...); errors.Is(err, ErrNoLayer) {
		if err := d.place(l.ID); err != nil {
			return nil, err
		}
	}
	return d.layers.hold(hold, l.ID)
}

// describe completes a draft's directory, and makes it durable. Anyone may read the file who can reach it, as a VMM does.
func (d *Draft) describe(l *Layer) error {
	var st unix.Stat_t
	if err := errors.Join(d.File.Chmod(0o444), d.File.Sync(), sys.Fstat(int(d.File.Fd()), &st)); err != nil {
		return err
	}
	l.SizeBytes = st.Blocks * 512
	return writeJSON(filepath.Join(d.dir.Name(), layerFile), l)
}

func (d *Draft) place(id Digest) error {
	parent := filepath.Dir(d.dir.Name())
	if err := os.Rename(d.dir.Name(), filepath.Join(parent, id.hex())); err != nil {
		return err
	}
	return atomicfs.Sync(parent)
}
