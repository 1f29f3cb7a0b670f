package rootfs

import (
	"archive/tar"
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// NoTree stands for the empty tree beneath an image's first layer.
const NoTree = -1

// Diff writes the layer that turns the tree at the descriptor below into t. It leaves out the absolute paths in without.
//
// Both trees must be overlays, and t must have all of the other's layers. A change then gives a new ctime to each directory
// above it, so Diff looks only where something has changed.
func (t *Tree) Diff(w io.Writer, below int, without []string) error {
	return writeTar(w, isPortable, func(p *packer) error {
		d := differ{packer: p, without: without}
		return d.compare(below, t.root, ".", "")
	})
}

type differ struct {
	*packer
	without []string
	// pending are the directories above the current one that have no entry yet. They get one only if something in them does.
	pending []*tar.Header
}

func (d *differ) flush() error {
	for _, h := range d.pending {
		if err := d.WriteHeader(h); err != nil {
			return err
		}
	}
	d.pending = nil
	return nil
}

// compare writes the changes in the directory of a name. oldParent is NoTree if the old tree has no such directory.
func (d *differ) compare(oldParent, parent int, name, prefix string) error {
	dir, names, err := list(parent, name)
	if err != nil {
		return about(prefix, err)
	}
	defer dir.Close()
	oldFD, oldNames := NoTree, []string(nil)
	if oldParent != NoTree {
		var old *os.File
		if old, oldNames, err = list(oldParent, name); err != nil {
			return about(prefix, err)
		}
		defer old.Close()
		oldFD = int(old.Fd())
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(append(names, oldNames...)))) {
		at := path.Join(prefix, name)
		if slices.Contains(d.without, "/"+at) {
			continue
		}
		was, errWas := nodeAt(oldFD, name, at)
		is, errIs := nodeAt(int(dir.Fd()), name, at)
		if err := cmp.Or(errWas, errIs); err != nil {
			return about(at, err)
		}
		if err := d.change(was, is); err != nil {
			return err
		}
	}
	return nil
}

// nodeAt returns a node of no kind if the name stands for nothing that a layer can hold.
func nodeAt(parent int, name, path string) (*node, error) {
	n := &node{parent: parent, name: name, path: path}
	if len(path) >= unix.PathMax {
		return nil, unix.ENAMETOOLONG
	}
	if parent == NoTree {
		return n, nil
	}
	err := sys.Fstatat(parent, name, &n.stat, unix.AT_SYMLINK_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) || n.kind() == unix.S_IFSOCK || n.kind() == unix.S_IFCHR || n.kind() == unix.S_IFBLK {
		n.stat, err = unix.Stat_t{}, nil
	}
	return n, err
}

// isSame leaves out the high bits of an inode's number, in which an overlay numbers its layers.
func isSame(a, b *unix.Stat_t) bool {
	return a.Mode == b.Mode && a.Ctim == b.Ctim && uint32(a.Ino) == uint32(b.Ino)
}

func (d *differ) change(was, is *node) error {
	switch {
	case isSame(&was.stat, &is.stat):
		return nil
	case strings.HasPrefix(is.name, whiteoutPrefix):
		return about(is.path, errWhiteoutName)
	case is.kind() == unix.S_IFDIR:
		return d.changeDir(was, is)
	}
	err := d.flush()
	if err == nil && is.kind() == 0 {
		err = d.WriteHeader(&tar.Header{Format: tar.FormatGNU, Typeflag: tar.TypeReg, Name: path.Join(path.Dir(is.path), whiteoutPrefix+is.name), ModTime: fixedTime})
	} else if err == nil {
		err = d.add(is)
	}
	if err != nil {
		return about(is.path, err)
	}
	return nil
}

func (d *differ) changeDir(was, is *node) error {
	h, dir, err := d.header(is)
	if err != nil {
		return about(is.path, err)
	}
	dir.Close()
	d.pending = append(d.pending, h)
	oldParent, alike := NoTree, false
	if was.kind() == unix.S_IFDIR {
		old, dir, err := d.header(was)
		if err != nil {
			return about(is.path, err)
		}
		dir.Close()
		oldParent = was.parent
		alike = old.Mode == h.Mode && old.Uid == h.Uid && old.Gid == h.Gid && old.ModTime.Equal(h.ModTime) && maps.Equal(old.PAXRecords, h.PAXRecords)
	}
	if !alike {
		if err := d.flush(); err != nil {
			return err
		}
	}
	err = d.compare(oldParent, is.parent, is.name, is.path)
	d.pending = d.pending[:max(len(d.pending)-1, 0)]
	return err
}
