package fstree

import "bytes"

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
