// Package tarcopy copies a file or a directory through a tar archive, with its modes, times, symlinks and hard links.
// Both ends hold one buffer of content at a time. Unpack takes the archive to be hostile.
package tarcopy

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const bufferSize = 256 << 10

var (
	// ErrShrank is the error for a file that got shorter than the size which had been announced for it.
	ErrShrank = errors.New("it shrank while it was being copied")
	// ErrSpecial is the error for a path that has no content to copy.
	ErrSpecial = errors.New("it is a pipe, a socket or a device")
)

// Pack writes an archive whose first entry is what lies at path, under the name top. It follows no symlink at or
// beneath path, and leaves out sockets, devices and the drafts of uploads.
// An error about a file is a *fs.PathError with a path that starts with path.
func Pack(w io.Writer, path, top string) error {
	buffered := bufio.NewWriterSize(w, bufferSize)
	p := packer{archive: tar.NewWriter(buffered), buffer: make([]byte, bufferSize), firsts: map[inode]string{}}
	entry, err := describe(path)
	if err == nil {
		err = p.add(top, &entry, func() (int, error) { return sys.Open(path, readFlags|unix.O_NOFOLLOW, 0) })
	}
	if err != nil {
		return failed(path, err)
	}
	if entry.Kind == fstree.Dir {
		if err := p.addBeneath(path, top); err != nil {
			return err
		}
	}
	if err := p.archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

func describe(path string) (fstree.Entry, error) {
	fd, err := sys.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return fstree.Entry{}, err
	}
	defer unix.Close(fd)
	entry, err := fstree.Describe(fd, new(unix.Stat_t))
	if err == nil && entry.Kind == fstree.Special {
		err = ErrSpecial
	}
	return entry, err
}

// readFlags have O_NONBLOCK and O_NOCTTY, as a pipe or a terminal may have taken a file's place.
const readFlags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

type inode struct{ device, number uint64 }

type packer struct {
	archive *tar.Writer
	buffer  []byte
	firsts  map[inode]string // the first name of each file that has several
}

func (p *packer) addBeneath(dir, top string) error {
	root, err := fstree.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	_, err = root.Walk(fstree.Visitor{
		Visit: func(n *fstree.Node) (fstree.Verdict, error) {
			_, name := fstree.Split(n.Path)
			if n.Kind == fstree.File && strings.HasPrefix(name, DraftPrefix) {
				return fstree.Pass, nil
			}
			err := p.add(top+"/"+n.Path, &n.Entry, func() (int, error) { return root.OpenAt(n.Path, readFlags, 0) })
			if errors.Is(err, unix.ENOENT) { // The file has gone since its directory was read.
				err = nil
			}
			return fstree.Pass, failed(browse.Join(dir, n.Path), err)
		},
		Unreadable: func(path string, cause error) error { return failed(browse.Join(dir, path), cause) },
	})
	return err
}

func (p *packer) add(name string, e *fstree.Entry, open func() (int, error)) error {
	h := &tar.Header{Name: name, Mode: int64(e.Mode), ModTime: time.Unix(0, e.MTime), Format: tar.FormatPAX}
	switch e.Kind {
	case fstree.File:
		fd, err := open()
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), name)
		defer file.Close()
		return p.addFile(h, file)
	case fstree.Dir:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
	case fstree.Symlink:
		h.Typeflag, h.Linkname, h.Mode = tar.TypeSymlink, e.Target, 0o777
	case fstree.FIFO:
		h.Typeflag = tar.TypeFifo
	default:
		return nil
	}
	return p.archive.WriteHeader(h)
}

func (p *packer) addFile(h *tar.Header, file *os.File) error {
	var st unix.Stat_t
	if err := sys.Control(file, func(fd int) error { return sys.Fstat(fd, &st) }); err != nil {
		return err
	}
	if fstree.KindOf(&st) != fstree.File { // Something else has taken its place.
		return unix.ENOENT
	}
	if first, seen := p.firsts[inode{st.Dev, st.Ino}]; seen {
		h.Typeflag, h.Linkname = tar.TypeLink, first
		return p.archive.WriteHeader(h)
	}
	if st.Nlink > 1 {
		p.firsts[inode{st.Dev, st.Ino}] = h.Name
	}
	content, err := browse.Content(file)
	if err != nil {
		return err
	}
	h.Typeflag, h.Size = tar.TypeReg, content.Size()
	if err := p.archive.WriteHeader(h); err != nil {
		return err
	}
	return CopyWhole(p.archive, content, p.buffer)
}

// CopyWhole copies content through a buffer, and fails with ErrShrank if that ends before its size.
func CopyWhole(w io.Writer, content *io.SectionReader, buffer []byte) error {
	n, err := io.CopyBuffer(w, content, buffer)
	if err == nil && n < content.Size() {
		return ErrShrank
	}
	return err
}

// failed returns err with path in place of any that it had. It returns nil for nil.
func failed(path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: "copy", Path: path, Err: sys.WithoutPath(err)}
}
