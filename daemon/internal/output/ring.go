package output

import (
	"io"
	"os"
)

// maxMemoryRing holds the tail under the default cap. Memory takes a flood of
// output in half the time that a file does.
const maxMemoryRing = 1 << 20

// A ring is the room for a stream's tail. Nothing reads or writes past its size.
type ring interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
}

func newRing(dir string, size int64) (ring, error) {
	if size <= maxMemoryRing {
		return make(memoryRing, size), nil
	}
	f, err := os.CreateTemp(dir, ".ring-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

type memoryRing []byte

func (m memoryRing) ReadAt(p []byte, at int64) (int, error)  { return copy(p, m[at:]), nil }
func (m memoryRing) WriteAt(p []byte, at int64) (int, error) { return copy(m[at:], p), nil }
func (memoryRing) Close() error                              { return nil }
