package rootfs

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const bufferBytes = 256 << 10

var errChanged = errors.New("it changed while it was read")

type inode struct{ device, number uint64 }

func inodeOf(st *unix.Stat_t) inode { return inode{st.Dev, st.Ino} }

// A packer writes files into a tar, which is the same for the same files.
type packer struct {
	*tar.Writer
	// keeps says which extended attributes go along.
	keeps func(name string) bool
	// firstNames has the files with several names, for their hard links.
	firstNames map[inode]string
}

// writeTar writes the tar that fill makes.
func writeTar(w io.Writer, keeps func(name string) bool, fill func(*packer) error) error {
	buffered := bufio.NewWriterSize(w, bufferBytes)
	p := &packer{tar.NewWriter(buffered), keeps, map[inode]string{}}
	if err := fill(p); err != nil {
		return err
	}
	if err := p.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// PackDir writes a directory of the host as a layer. It leaves out what is mounted in it, and the directories
// at the paths in without. Of the extended attributes, only file capabilities mean the same in an image.
func PackDir(w io.Writer, path string, without ...string) error {
	root, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer root.Close()
	var top unix.Stat_t
	if err := sys.Fstat(int(root.Fd()), &top); err != nil {
		return err
	}
	leftOut := map[inode]bool{}
	for _, path := range without {
		var st unix.Stat_t
		if sys.Stat(path, &st) == nil {
			leftOut[inodeOf(&st)] = true
		}
	}
	return writeTar(w, func(name string) bool { return name == capabilities }, func(p *packer) error {
		if leftOut[inodeOf(&top)] {
			return nil
		}
		return walk(int(root.Fd()), ".", "", func(n *node) (descend bool, _ error) {
			if leftOut[inodeOf(&n.stat)] {
				return false, nil
			}
			return n.stat.Dev == top.Dev, p.add(n)
		})
	})
}

// add writes a node, unless it is a socket or a device.
func (p *packer) add(n *node) error {
	h, content, err := p.header(n)
	if err != nil || h == nil {
		return err
	}
	defer content.Close()
	return p.write(h, content, &n.stat)
}

func plainHeader(n *node) *tar.Header {
	return &tar.Header{
		Format: tar.FormatGNU, // This format takes any bytes as a name.
		Name:   n.path, Mode: int64(n.stat.Mode & permissionBits), Uid: int(n.stat.Uid), Gid: int(n.stat.Gid),
		ModTime: time.Unix(n.stat.Mtim.Sec, 0),
	}
}

// header describes a node, or returns nil for a kind that no layer has. A file or a directory comes open.
func (p *packer) header(n *node) (h *tar.Header, content *os.File, err error) {
	h = plainHeader(n)
	switch n.kind() {
	case unix.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, n.path+"/"
	case unix.S_IFREG:
		h.Typeflag, h.Size = tar.TypeReg, n.stat.Size
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
		return h, nil, nil
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		h.Linkname, err = readlink(n.parent, n.name)
		return h, nil, err
	default:
		return nil, nil, nil
	}
	if content, err = openSame(n); err != nil {
		return nil, nil, err
	}
	if err := getExtended(int(content.Fd()), p.keeps, h); err != nil {
		content.Close()
		return nil, nil, err
	}
	return h, content, nil
}

// openSame does not let a directory's owner swap in a symlink or a pipe for root to read.
func openSame(n *node) (*os.File, error) {
	fd, err := sys.Openat(n.parent, n.name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err = sys.Fstat(fd, &st); err == nil && (inodeOf(&st) != inodeOf(&n.stat) || st.Mode != n.stat.Mode) {
		err = errChanged
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), n.name), nil
}

func (p *packer) write(h *tar.Header, content io.Reader, st *unix.Stat_t) error {
	if first, seen := p.firstNames[inodeOf(st)]; seen {
		h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
	} else if st.Nlink > 1 && h.Typeflag != tar.TypeDir {
		p.firstNames[inodeOf(st)] = h.Name
	}
	if err := p.WriteHeader(h); err != nil || h.Size == 0 {
		return err
	}
	copied, err := fstree.Copy(p, io.LimitReader(content, h.Size+1))
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && copied != h.Size {
		return errChanged
	}
	return err
}
