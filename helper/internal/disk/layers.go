package disk

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// layerLinger is how long a layer stays mounted after its last jail, which keeps its cache warm.
	layerLinger = time.Minute
	// LayerMB is the most that a layer can hold. Its file is sparse, and takes only what it does hold.
	LayerMB = 64 << 10
)

// Layers gives jails the layers of their images. Each is mounted once, however many jails and images have it.
// Like a disk, it is mounted nowhere on the host. The zero value has none mounted.
type Layers struct {
	mu sync.Mutex
	// mounted goes by the file, since a layer may have been made again under its ID.
	mounted map[fileID]*Layer
}

type fileID struct{ device, inode uint64 }

// A Layer is the file system of one of an image's layers.
type Layer struct {
	*loopFS
	file    *os.File
	id      fileID
	holders int
	expiry  *time.Timer
}

// Hold returns a layer that stays mounted until Release.
func (all *Layers) Hold(stored *assets.Layer) (*Layer, error) {
	file, err := stored.Open()
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err := sys.Fstat(int(file.Fd()), &st); err != nil {
		file.Close()
		return nil, err
	}
	id := fileID{st.Dev, st.Ino}
	all.mu.Lock()
	defer all.mu.Unlock()
	if l := all.mounted[id]; l != nil {
		file.Close()
		l.holders++
		return l, nil
	}
	fs, err := newLoopFS(file, imageFS)
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("mount the layer %s: %w", stored.ID.Short(), err)
	}
	l := &Layer{loopFS: fs, file: file, id: id, holders: 1}
	l.expiry = time.AfterFunc(layerLinger, func() { all.dropIdle(func(other *Layer) bool { return other == l }) })
	if all.mounted == nil {
		all.mounted = map[fileID]*Layer{}
	}
	all.mounted[id] = l
	return l, nil
}

// Release undoes Hold.
func (all *Layers) Release(held []*Layer) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, l := range held {
		l.holders--
		if l.isCollected() {
			l.expiry.Reset(0)
		} else {
			l.expiry.Reset(layerLinger)
		}
	}
}

func (l *Layer) isCollected() bool {
	var st unix.Stat_t
	return sys.Fstat(int(l.file.Fd()), &st) == nil && st.Nlink == 0
}

func (all *Layers) dropIdle(which func(*Layer) bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for id, l := range all.mounted {
		if l.holders == 0 && which(l) {
			l.expiry.Stop()
			l.close()
			l.file.Close()
			delete(all.mounted, id)
		}
	}
}

// DropCollected gives the host back the room of the layers that have been deleted, and that no jail has.
func (all *Layers) DropCollected() { all.dropIdle((*Layer).isCollected) }

// Close gives up every layer that no jail has.
func (all *Layers) Close() { all.dropIdle(func(*Layer) bool { return true }) }

// A NewLayer is a disk that is to become a layer.
type NewLayer struct {
	*Disk
	*assets.Draft
}

// MakeLayer returns an empty NewLayer, which must be closed.
func MakeLayer(store assets.Layers) (*NewLayer, error) {
	draft, err := store.NewDraft()
	if err != nil {
		return nil, err
	}
	d, err := diskIn(draft.File, LayerMB)
	if err != nil {
		draft.Close()
		return nil, fmt.Errorf("make the layer's disk: %w", err)
	}
	return &NewLayer{d, draft}, nil
}

// Finish deletes a directory of a disk on which nothing runs any more, and leaves the rest in its file for good.
func (n *NewLayer) Finish(without string) error {
	if err := fstree.Remove(n.Path() + "/" + without); err != nil {
		return err
	}
	if errors.Join(sys.Syncfs(int(n.root.Fd())), n.writes.Err()) != nil {
		return WritesLost("the layer")
	}
	n.trim()
	mount, err := n.Mount()
	if err != nil {
		return err
	}
	defer mount.Close()
	context, err := unix.Fspick(int(mount.Fd()), "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(context)
	if err := errors.Join(unix.FsconfigSetFlag(context, "ro"), unix.FsconfigReconfigure(context)); err != nil {
		return fmt.Errorf("make the layer read-only: %w", err)
	}
	return nil
}

// Close unmounts the disk, and deletes it unless it has become a layer.
func (n *NewLayer) Close() {
	n.loopFS.close()
	n.Draft.Close()
}
