package builder

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/internal/scratch"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail"
)

// A Layer is a scratch directory that holds a directory for the daemon to fill. Root mounts
// that directory and deletes it, and never reads it.
type Layer struct {
	jail.Layer
	ID      helperproto.LayerID
	scratch *scratch.Dir
	holders int // the layer's lease, and the sandboxes that lie on it
}

// A layerSet has the layers that are held.
type layerSet struct {
	mu   sync.Mutex
	byID map[helperproto.LayerID]*Layer
}

// NewLayer returns a held layer, and the directory for uid and gid to fill.
func (b *Builder) NewLayer(uid, gid int) (*Layer, *os.File, error) {
	if err := b.NeedDisks("a layer needs the job to have a disk"); err != nil {
		return nil, nil, err
	}
	s, err := scratch.New(b.options.Scratch)
	if err != nil {
		return nil, nil, err
	}
	l := &Layer{jail.Layer{Dir: filepath.Join(s.Path, "files"), UID: uid, GID: gid}, helperproto.LayerID(s.Name()), s, 1}
	var dir *os.File
	if err = errors.Join(os.Mkdir(l.Dir, 0o755), os.Chown(l.Dir, uid, gid)); err == nil {
		// A mount of its own: ".." ends there, and nothing can be linked or moved into it.
		dir, err = mount.ClonePrivate(l.Dir, 0)
	}
	if err != nil {
		return nil, nil, errors.Join(err, l.remove())
	}
	b.layers.mu.Lock()
	defer b.layers.mu.Unlock()
	b.layers.byID[l.ID] = l
	return l, dir, nil
}

func (l *Layer) remove() error { return l.scratch.Remove(&cgroup.Group{}) }

func (all *layerSet) hold(id helperproto.LayerID) (*Layer, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	l := all.byID[id]
	if l == nil {
		return nil, fmt.Errorf("there is no layer %.80q", id)
	}
	l.holders++
	return l, nil
}

// ReleaseLayer lets go of a layer, which may be nil. The last holder deletes it.
func (b *Builder) ReleaseLayer(l *Layer) error {
	if l == nil {
		return nil
	}
	b.layers.mu.Lock()
	l.holders--
	if l.holders > 0 {
		b.layers.mu.Unlock()
		return nil
	}
	delete(b.layers.byID, l.ID)
	b.layers.mu.Unlock()
	return l.remove()
}
