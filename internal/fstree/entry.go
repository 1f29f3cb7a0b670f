// Package fstree lists, reads, writes and removes folder trees that someone else
// controls. Everything goes through descriptors beneath one root, and no
// symlink is ever followed.
package fstree

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

// Bounds on a path inside a tree.
const (
	MaxPath  = 4095
	MaxDepth = 256
	maxName  = 255
)

// A Kind is a type of file.
type Kind uint8

// The kinds. Special is a socket, a pipe or a device.
const (
	Dir Kind = iota + 1
	File
	Symlink
	Special
)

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

var buffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// Copy is io.Copy without a new buffer for each of a tree's files.
func Copy(w io.Writer, r io.Reader) (int64, error) {
	buffer, _ := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buffer)
	return io.CopyBuffer(w, r, buffer[:])
}

// A Stamp changes whenever its file does. Unlike the modification time, the
// change time cannot be set back.
type Stamp struct {
	Dev, Ino uint64
	CTime    int64 // nanoseconds since 1970
}

// An Entry describes one thing in a tree.
type Entry struct {
	Path   string // relative, with slashes; any bytes but NUL
	Kind   Kind
	Exec   bool   // files only
	Size   int64  // files only
	MTime  int64  // nanoseconds since 1970
	Target string // symlinks only
	Hash   Hash   // zero until the content has been read
	Stamp  Stamp  // zero unless the entry came from a file system
}

// fixedSize is the length of an encoded entry without its two strings.
const fixedSize = 2 + 2*2 + 5*8 + sha256.Size

// ErrMalformed reports bytes that do not hold an entry.
var ErrMalformed = errors.New("malformed tree entry")

// Append encodes e at the end of b. Snapshots are stored in this encoding.
func (e *Entry) Append(b []byte) []byte {
	var exec byte
	if e.Exec {
		exec = 1
	}
	b = append(b, byte(e.Kind), exec)
	b = binary.BigEndian.AppendUint16(b, uint16(len(e.Path)))
	b = binary.BigEndian.AppendUint16(b, uint16(len(e.Target)))
	for _, n := range [...]uint64{uint64(e.Size), uint64(e.MTime), e.Stamp.Dev, e.Stamp.Ino, uint64(e.Stamp.CTime)} {
		b = binary.BigEndian.AppendUint64(b, n)
	}
	b = append(b, e.Hash[:]...)
	return append(append(b, e.Path...), e.Target...)
}

// encodedSize returns the length of the entry at the start of b, or 0 if there is none.
func encodedSize(b []byte) int {
	if len(b) < fixedSize {
		return 0
	}
	path, target := int(binary.BigEndian.Uint16(b[2:])), int(binary.BigEndian.Uint16(b[4:]))
	if b[1] > 1 || path > MaxPath || target > MaxPath || len(b) < fixedSize+path+target {
		return 0
	}
	return fixedSize + path + target
}

// Borrow sets e to the entry at the start of b, if there is one, and checks none
// of its fields. Its strings are parts of b, which must never change again.
func (e *Entry) Borrow(b []byte) (rest []byte, ok bool) {
	size := encodedSize(b)
	if size == 0 {
		return nil, false
	}
	number := func(i int) uint64 { return binary.BigEndian.Uint64(b[6+8*i:]) }
	text, pathEnd := unsafe.String(&b[0], size), fixedSize+int(binary.BigEndian.Uint16(b[2:]))
	e.Kind, e.Exec, e.Size, e.MTime = Kind(b[0]), b[1] == 1, int64(number(0)), int64(number(1))
	e.Stamp = Stamp{number(2), number(3), int64(number(4))}
	e.Hash = Hash(b[fixedSize-sha256.Size : fixedSize])
	e.Path, e.Target = text[fixedSize:pathEnd], text[pathEnd:]
	return b[size:], true
}

func (e *Entry) valid() bool {
	return e.Kind >= Dir && e.Kind <= Special && e.Size >= 0 && ValidPath(e.Path) &&
		(e.Kind == Symlink) == (e.Target != "") && strings.IndexByte(e.Target, 0) < 0
}

// DecodeEntry reads and checks the entry at the start of b.
func DecodeEntry(b []byte) (e Entry, rest []byte, err error) {
	rest, ok := e.Borrow(b)
	if !ok || !e.valid() {
		return Entry{}, nil, ErrMalformed
	}
	e.Path, e.Target = strings.Clone(e.Path), strings.Clone(e.Target)
	return e, rest, nil
}

// DecodeEntries appends the entries that b holds to entries.
func DecodeEntries(entries []Entry, b []byte) ([]Entry, error) {
	total, err := countEntries(len(entries), b)
	if err != nil {
		return nil, err
	}
	return borrowEntries(slices.Grow(entries, total-len(entries)), slices.Clone(b))
}

// countEntries adds the number of entries in b to count.
func countEntries(count int, b []byte) (int, error) {
	for ; len(b) > 0; count++ {
		if count >= MaxEntries {
			return 0, ErrTooMany
		}
		size := encodedSize(b)
		if size == 0 {
			return 0, ErrMalformed
		}
		b = b[size:]
	}
	return count, nil
}

// borrowEntries checks and appends the entries in b, which they keep.
func borrowEntries(entries []Entry, b []byte) ([]Entry, error) {
	for len(b) > 0 {
		var e Entry
		rest, ok := e.Borrow(b)
		if !ok || !e.valid() {
			return nil, ErrMalformed
		}
		entries, b = append(entries, e), rest
	}
	return entries, nil
}

// ValidPath reports whether p is a clean relative path that stays inside its
// root and is not the root itself.
func ValidPath(p string) bool {
	if len(p) > MaxPath || strings.IndexByte(p, 0) >= 0 {
		return false
	}
	for range MaxDepth {
		end := strings.IndexByte(p, '/')
		if end < 0 {
			return validName(p)
		}
		if !validName(p[:end]) {
			return false
		}
		p = p[end+1:]
	}
	return false
}

func validName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= maxName
}

// Split returns a path's folder, which is "" at the root, and its last name.
func Split(p string) (dir, name string) {
	i := strings.LastIndexByte(p, '/')
	return p[:max(i, 0)], p[i+1:]
}

// Join is the inverse of Split.
func Join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}

// Beneath reports whether p lies inside the folder dir.
func Beneath(p, dir string) bool {
	return len(p) > len(dir) && p[len(dir)] == '/' && strings.HasPrefix(p, dir)
}

// Compare orders paths as a walk meets them: a folder, then what it holds,
// by name in byte order.
func Compare(a, b string) int {
	for len(a) >= 8 && len(b) >= 8 && a[:8] == b[:8] { // neighbours share most of their paths
		a, b = a[8:], b[8:]
	}
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == b[i]:
		case a[i] == '/':
			return -1
		case b[i] == '/':
			return 1
		default:
			return cmp.Compare(a[i], b[i])
		}
	}
	return cmp.Compare(len(a), len(b))
}

// Find returns where path is, or would be, in entries that Compare has sorted.
func Find(entries []Entry, path string) (index int, found bool) {
	return slices.BinarySearchFunc(entries, path, func(e Entry, path string) int { return Compare(e.Path, path) })
}
