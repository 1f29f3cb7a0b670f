package fstree

import (
	"encoding/binary"
	"hash/maphash"
	"io"
	"unsafe"
)

var checksumSeed = maphash.MakeSeed()

// A checksummer hashes the content that is read through it, at a small part of the cost of a copy. The result does not
// depend on which zeros are holes, and has a meaning only within this process.
type checksummer struct {
	content io.Reader
	size    int64
	sum     uint64
}

// Read fills p unless the content ends, so that every read starts at a block.
func (c *checksummer) Read(p []byte) (n int, err error) {
	for n < len(p) && err == nil {
		var more int
		more, err = c.content.Read(p[n:])
		n += more
	}
	type step struct {
		sum    uint64
		offset int64
		block  string
	}
	for at := 0; at < n; at += BlockSize {
		if block := unsafe.String(&p[at], min(BlockSize, n-at)); block != string(zeroBlock[:len(block)]) {
			c.sum = maphash.Comparable(checksumSeed, step{c.sum, c.size + int64(at), block})
		}
	}
	c.size += int64(n)
	return n, err
}

func (c *checksummer) skipHole() (skipped int64) {
	if skipper, ok := c.content.(holeSkipper); ok {
		skipped = skipper.skipHole()
	}
	c.size += skipped
	return skipped
}

// hash returns the checksum, which is never zero.
func (c *checksummer) hash() Hash {
	hash := Hash{16: 1}
	binary.BigEndian.PutUint64(hash[:], c.sum)
	binary.BigEndian.PutUint64(hash[8:], uint64(c.size))
	return hash
}

// checksum returns the checksum of one file, or zero if the file cannot be read.
func (c Contents) checksum(path string) (hash Hash) {
	_ = c([]string{path}, func(_ int, content io.Reader) error { // The only error would be this function's own.
		summer := &checksummer{content: content}
		if _, err := EachPiece(summer, func(int64, []byte) error { return nil }); err == nil {
			hash = summer.hash()
		}
		return nil
	})
	return hash
}

// checksummed returns the contents for a plan. As each file is read, its entry gets the size and the checksum of the
// bytes that were read, which may be newer than the entry.
func (p *Plan) checksummed(contents Contents) Contents {
	return func(paths []string, use func(int, io.Reader) error) error {
		_, indexes := p.contentPaths()
		return contents(paths, func(i int, content io.Reader) error {
			summer := &checksummer{content: content}
			err := use(i, summer)
			e := &p.Entries[indexes[i]]
			e.Size, e.Hash = summer.size, summer.hash()
			return err
		})
	}
}
