package mirror

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// A Reader opens a tree's files whatever their modes. It is for one goroutine.
type Reader struct {
	cursor cursor
	chunk  []byte
}

// NewReader returns a Reader, which must be closed.
func NewReader(root *fstree.Root) *Reader { return &Reader{cursor: cursor{root: root}} }

// Close gives the folders their modes back.
func (r *Reader) Close() error { return r.cursor.close() }

func (r *Reader) buffer() []byte {
	if r.chunk == nil {
		r.chunk = make([]byte, wire.Chunk)
	}
	return r.chunk
}

// A File is open for reading up to the size that it had then, so that one which
// keeps growing still has an end.
type File struct {
	fd           int
	size, offset int64
}

// Open opens a regular file. If something else has taken its place, the error is Gone.
func (r *Reader) Open(path string) (*File, error) {
	dir, name, err := r.cursor.parent(path, nil)
	if err != nil {
		return nil, failed("open", path, err)
	}
	// O_NONBLOCK and O_NOCTTY: a pipe or terminal may be there by now.
	fd, err := open(dir.fd, name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if errors.Is(err, unix.EACCES) {
		fd, err = openUnreadable(dir.fd, name)
	}
	if errors.Is(err, unix.ENXIO) { // or a socket
		err = unix.ENOENT
	}
	if err != nil {
		return nil, failed("open", path, err)
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err == nil && kindOf(&st) != fstree.File {
		err = unix.ENOENT
	}
	if err != nil {
		unix.Close(fd)
		return nil, failed("open", path, err)
	}
	return &File{fd: fd, size: st.Size}, nil
}

func openUnreadable(parent int, name string) (int, error) {
	h, err := hold(parent, name, fstree.File)
	if err != nil {
		return -1, err
	}
	h.borrow(0o400)
	fd, err := open(parent, name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if releaseErr := h.release(); err == nil && releaseErr != nil {
		unix.Close(fd)
		return -1, releaseErr
	}
	return fd, err
}

func (f *File) Read(p []byte) (int, error) {
	for f.offset < f.size {
		n, err := unix.Pread(f.fd, p[:min(int64(len(p)), f.size-f.offset)], f.offset)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return 0, err
		}
		if n == 0 && len(p) > 0 {
			break
		}
		f.offset += int64(n)
		return n, nil
	}
	return 0, io.EOF
}

// CleanPages has the kernel start to write the file back. A write through a shared
// mapping changes the stamp only if its page was clean.
func (f *File) CleanPages() {
	_ = unix.SyncFileRange(f.fd, 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE) // the content is right either way
}

// Close closes the file.
func (f *File) Close() error { return unix.Close(f.fd) }

// pieces is fstree.Pieces for the whole file, and does not read its holes.
func (f *File) pieces(buffer []byte, use func(offset int64, data []byte) error) error {
	for f.offset < f.size {
		if f.size > int64(len(buffer)) {
			data, err := unix.Seek(f.fd, f.offset, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				return nil
			}
			if err == nil { // or the file system cannot tell
				f.offset = data - data%int64(len(buffer))
			}
		}
		start := f.offset
		n, readErr := io.ReadFull(f, buffer)
		if err := fstree.Pieces(start, buffer[:n], use); err != nil {
			return err
		}
		if errors.Is(readErr, io.EOF) || errors.Is(readErr, io.ErrUnexpectedEOF) {
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
	return nil
}
