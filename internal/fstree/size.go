package fstree

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Size returns the bytes of the tree. A file counts with its blocks, at least one, and once however
// many names it has. locked reports whether a mode kept the walk out of a directory.
func (r *Root) Size() (bytes int64, locked bool, _ error) {
	counted := map[uint64]bool{}
	_, err := r.Walk(Visitor{
		Visit: func(n *Node) (Verdict, error) {
			if !counted[n.Stamp.Ino] {
				bytes += max(n.Space, BlockSize)
			}
			if n.Shared {
				counted[n.Stamp.Ino] = true
			}
			return Pass, nil
		},
		Unreadable: func(_ string, cause error) error {
			switch {
			case errors.Is(cause, ErrTooMany):
				bytes += MaxEntries * BlockSize
			case errors.Is(cause, unix.EACCES):
				locked = true
			case !errors.Is(cause, unix.ENAMETOOLONG):
				return cause
			}
			return nil
		},
	})
	return bytes, locked, err
}
