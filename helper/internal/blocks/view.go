package blocks

import (
	"crypto/sha256"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// viewSuffix, after the name of a file, names that file as it was at its latest seal.
const viewSuffix = "@sealed"

// A view is what a file was at a seal. The views of all copies that were made then are one inode, so the kernel caches their pages once.
type view struct {
	dir      dir
	size     int64
	borrowed extents
	// locks keep collections away from the layers, since no table need describe the view any more.
	locks []*atomicfs.LockedFile
	// closed is called once the locks are gone.
	closed func()
}

// viewKey returns what equal views have in common.
func viewKey(t *table) [sha256.Size]byte { return sha256.Sum256(t.encodeBase()) }

func openView(d dir, t *table, size int64, closed func()) (*view, error) {
	v := &view{dir: d, size: size, borrowed: (&table{base: t.base}).borrowed(), closed: closed}
	locked := map[layerID]bool{}
	for _, e := range t.base {
		if locked[e.Layer] {
			continue
		}
		lock, err := atomicfs.Lock(d.layer(e.Layer), atomicfs.Shared)
		if err != nil {
			v.close()
			return nil, errors.Join(unix.EIO, err)
		}
		locked[e.Layer], v.locks = true, append(v.locks, lock)
	}
	return v, nil
}

func (v *view) read(data []byte, offset int64) error {
	return v.dir.readParts(data, v.borrowed.split(offset, offset+int64(len(data))), nil)
}

func (v *view) stat() (size, taken int64, _ error) { return v.size, 0, nil }

func (v *view) close() {
	for _, lock := range v.locks {
		lock.Unlock()
	}
	v.closed()
}
