package fstree

import (
	"bytes"
	"errors"
	"io"
)

// BlockSize is the unit in which a usual file system gives out space.
const BlockSize = 4096

var zeroBlock [BlockSize]byte

// Pieces passes to use the runs of data's blocks that are not all zeros, with
// their offsets in a file that has data at offset. The rest can be left as holes.
func Pieces(offset int64, data []byte, use func(offset int64, piece []byte) error) error {
	start := 0
	for at := 0; at < len(data); at += BlockSize {
		block := data[at:min(at+BlockSize, len(data))]
		if !bytes.Equal(block, zeroBlock[:len(block)]) {
			continue
		}
		if start < at {
			if err := use(offset+int64(start), data[start:at]); err != nil {
				return err
			}
		}
		start = at + len(block)
	}
	if start < len(data) {
		return use(offset+int64(start), data[start:])
	}
	return nil
}

// A holeSkipper is content that can pass over zeros without reading them.
type holeSkipper interface {
	// skipHole returns how many bytes it has passed over, which may be none.
	skipHole() int64
}

// EachPiece is Pieces for all of a file's content, whose size it returns. The holes of a
// file from a Root or from a connection cost nothing.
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
