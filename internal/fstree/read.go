package fstree

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Contents calls use with the content of each path in turn. A file that cannot be read gets a reader that fails. An
// error from use ends the calls, and is returned.
type Contents func(paths []string, use func(i int, content io.Reader) error) error

// Of calls use with the content of each file, limited to the size in its entry.
func (c Contents) Of(files []*Entry, use func(file *Entry, content io.Reader) error) error {
	paths := make([]string, len(files))
	for i, e := range files {
		paths[i] = e.Path
	}
	return c(paths, func(i int, content io.Reader) error { return use(files[i], io.LimitReader(content, files[i].Size)) })
}

// Open returns the content of the regular file at path, up to its current size, so that a growing file still has an
// end. If path is not a regular file, the error satisfies Gone.
func (r *Root) Open(path string) (io.ReadCloser, error) {
	f, err := r.open(path)
	if err != nil {
		return nil, err
	}
	return f, nil
}

// ReadFile returns all that Open does.
func (r *Root) ReadFile(path string) ([]byte, error) {
	content, err := r.Open(path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

func (r *Root) open(path string) (*file, error) {
	// O_NONBLOCK and O_NOCTTY: a pipe or terminal may have taken the file's place.
	fd, err := r.OpenAt(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if errors.Is(err, unix.ENXIO) { // A socket has taken the file's place.
		err = failed("open", path, unix.ENOENT)
	}
	if err != nil {
		return nil, err
	}
	st, err := fstat(fd)
	if err == nil && KindOf(&st) != File {
		err = unix.ENOENT
	}
	if err != nil {
		unix.Close(fd)
		return nil, failed("open", path, err)
	}
	return &file{fd: fd, size: st.Size, sparse: st.Blocks*512 < st.Size}, nil
}

// Contents reads files beneath the root. The method value is a [Contents].
func (r *Root) Contents(paths []string, use func(int, io.Reader) error) error {
	return r.readEach(paths, func(*file) {}, use)
}

// ReadEach is like Root.Contents, for files that will be recognised by their stamps later. A write through a shared
// mapping changes the stamp only if its page was clean, so ReadEach starts the writeback of dirty pages. The content is
// right even if that fails.
func (r *Root) ReadEach(paths []string, use func(int, io.Reader) error) error {
	return r.readEach(paths, func(f *file) {
		_ = sys.Retry(func() error {
			return unix.SyncFileRange(f.fd, 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE)
		})
	}, use)
}

func (r *Root) readEach(paths []string, prepare func(*file), use func(int, io.Reader) error) error {
	for i, path := range paths {
		f, err := r.open(path)
		if err != nil {
			err = use(i, failing{brokenBy(err)})
		} else {
			prepare(f)
			err = use(i, f)
			f.Close()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type failing struct{ err error }

func (f failing) Read([]byte) (int, error) { return 0, f.err }

// HashFile returns the digest of the regular file at path.
func (r *Root) HashFile(path string) (Hash, error) {
	content, err := r.open(path)
	if err != nil {
		return Hash{}, err
	}
	defer content.Close()
	hash, _, err := CopyHashed(io.Discard, content)
	if err != nil {
		return Hash{}, failed("read", path, err)
	}
	return hash, nil
}

// A file reads from a plain descriptor. An os.File would spend system calls on the poller, which adds up when a tree
// has thousands of small files.
type file struct {
	fd           int
	size, offset int64
	sparse       bool
}

func (f *file) Read(p []byte) (int, error) {
	if f.offset >= f.size {
		return 0, io.EOF
	}
	n, err := sys.Pread(f.fd, p[:min(int64(len(p)), f.size-f.offset)], f.offset)
	if err != nil {
		return 0, err
	}
	if n == 0 && len(p) > 0 {
		return 0, io.EOF
	}
	f.offset += int64(n)
	return n, nil
}

func (f *file) skipHole() int64 {
	if !f.sparse || f.offset >= f.size {
		return 0
	}
	start := f.offset
	data, err := sys.Seek(f.fd, start, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		f.offset = f.size
	} else if err == nil { // After any other error, read the zeros.
		f.offset = max(start, min(data-data%bufferSize, f.size))
	}
	return f.offset - start
}

func (f *file) Close() error { return unix.Close(f.fd) }

// Cancellable returns a reader that fails once ctx has ended, so that a large file does not hold up a cancellation.
func Cancellable(ctx context.Context, content io.Reader) io.Reader { return cancellable{ctx, content} }

type cancellable struct {
	ctx context.Context
	io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.Reader.Read(p)
}

// A Hash is a SHA-256 digest.
type Hash [sha256.Size]byte

func (h Hash) String() string { return hex.EncodeToString(h[:]) }

// ParseHash is the inverse of Hash.String.
func ParseHash(s string) (Hash, error) {
	raw, err := hex.DecodeString(s)
	if err != nil || len(raw) != sha256.Size {
		return Hash{}, fmt.Errorf("%q is not a SHA-256 digest", s)
	}
	return Hash(raw), nil
}

// CopyHashed copies r to w, and returns the digest and size of what it copied.
func CopyHashed(w io.Writer, r io.Reader) (Hash, int64, error) {
	digest := sha256.New()
	n, err := Copy(io.MultiWriter(w, digest), r)
	return Hash(digest.Sum(nil)), n, err
}

const bufferSize = 64 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// Copy is like io.Copy, but uses a pooled buffer, which matters for a tree of many files.
func Copy(w io.Writer, r io.Reader) (int64, error) {
	buffer, _ := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	return io.CopyBuffer(w, r, buffer[:])
}

// BlockSize is the unit in which a typical file system allocates space.
const BlockSize = 4096

var zeroBlock [BlockSize]byte

// Pieces calls use with each run of blocks in data that are not all zeros, and with the run's offset in a file that has
// data at offset. The other blocks can be left as holes.
func Pieces(offset int64, data []byte, use func(offset int64, piece []byte) error) error {
	start := 0
	for at, end := 0, 0; at < len(data); at = end {
		end = min(at+BlockSize-int((offset+int64(at))%BlockSize), len(data)) // A stream's reads may start inside a block.
		block := data[at:end]
		if !bytes.Equal(block, zeroBlock[:len(block)]) {
			continue
		}
		if start < at {
			if err := use(offset+int64(start), data[start:at]); err != nil {
				return err
			}
		}
		start = end
	}
	if start < len(data) {
		return use(offset+int64(start), data[start:])
	}
	return nil
}

// A holeSkipper is a reader that can skip zeros without reading them.
type holeSkipper interface {
	// skipHole skips any hole at the current offset, and returns its length.
	skipHole() int64
}

// EachPiece is like Pieces for a file's whole content, and returns the file's size. It does not read the holes of a
// file that comes from a Root or a connection.
func EachPiece(content io.Reader, use func(offset int64, piece []byte) error) (size int64, _ error) {
	buffer, _ := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	skipper, _ := content.(holeSkipper)
	for {
		if skipper != nil {
			size += skipper.skipHole()
		}
		n, readErr := content.Read(buffer[:])
		if err := Pieces(size, buffer[:n], use); err != nil {
			return size, err
		}
		size += int64(n)
		if errors.Is(readErr, io.EOF) {
			return size, nil
		}
		if readErr != nil {
			return size, readErr
		}
	}
}
