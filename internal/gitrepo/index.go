package gitrepo

import (
	"bytes"
	"cmp"
	"crypto/sha1" //nolint:gosec // git names its objects with it
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The layout of an index, from gitformat-index(5).
const (
	indexMagic = "DIRC"
	statSize   = 40 // the times, inode, mode, owner and size with which an entry starts

	flagAssumeUnchanged = 0x8000
	flagExtended        = 0x4000
	maskStage           = 0x3000
	maskLength          = 0x0fff

	extendedSkipWorktree = 0x4000
)

var errDamaged = errors.New("it is damaged, or of a format that is not known")

// An Index is git's list of the paths that it tracks.
type Index struct {
	hashSize int
	entries  []entry // sorted by name, then by stage
	// extensions holds the extensions that stay valid when an entry's flags change, with their headers.
	extensions string
	link       string // the extension of a split index
	expanded   int64  // the total size of a version 4 index's names after decompression
}

type entry struct {
	head            string // the stat data and the object's id, as they are stored
	name            string
	flags, extended uint16
}

// ParseIndex parses an index of version 2, 3 or 4. For a split index it calls readShared with the file name of the
// shared part, which lies in the same directory.
func ParseIndex(content string, readShared func(name string) (string, error)) (*Index, error) {
	// The file does not say which hash it uses, but it parses to its end with only one of them.
	index, err := parseIndex(content, sha1.Size)
	if err != nil {
		index, err = parseIndex(content, sha256.Size)
	}
	if err != nil || index.link == "" {
		return index, err
	}
	return index, index.unsplit(readShared)
}

func parseIndex(content string, hashSize int) (*Index, error) {
	r := &reader{rest: content[:max(0, len(content)-hashSize)]} // Like git, skip the checksum.
	magic, version, count := r.take(len(indexMagic)), r.number(4), int(r.number(4))
	if magic != indexMagic || version < 2 || version > 4 || count > len(r.rest)/(statSize+hashSize) {
		return nil, errDamaged
	}
	index := &Index{hashSize: hashSize, entries: make([]entry, 0, count)}
	previous := ""
	for range count {
		e := r.entry(hashSize, version == 4, previous)
		if version == 4 {
			index.expanded += int64(len(e.name))
		}
		if r.failed || int(e.flags&maskLength) != min(len(e.name), maskLength) || index.expanded > MaxIndex {
			return nil, errDamaged
		}
		index.entries, previous = append(index.entries, e), e.name
	}
	return index, index.readExtensions(r)
}

func (x *Index) readExtensions(r *reader) error {
	var kept strings.Builder
	for r.rest != "" {
		whole := r.rest
		name := r.take(4)
		body := r.take(int(r.number(4)))
		switch {
		case r.failed:
			return errDamaged
		case name == "link":
			x.link = body
		case name == "TREE", name == "REUC", name == "sdir":
			kept.WriteString(whole[:len(whole)-len(r.rest)])
		case name[0] < 'A' || name[0] > 'Z': // An extension with such a name is not optional.
			return errDamaged
		}
	}
	x.extensions = kept.String()
	return nil
}

// A reader consumes an index. Past the end it returns zero values, and notes the failure.
type reader struct {
	rest   string
	failed bool
}

func (r *reader) take(size int) string {
	if size < 0 || size > len(r.rest) {
		r.rest, r.failed = "", true
		return ""
	}
	taken := r.rest[:size]
	r.rest = r.rest[size:]
	return taken
}

func (r *reader) number(size int) (value uint64) {
	for _, b := range []byte(r.take(size)) {
		value = value<<8 | uint64(b)
	}
	return value
}

func (r *reader) entry(hashSize int, compressed bool, previous string) entry {
	before := len(r.rest)
	e := entry{head: r.take(statSize + hashSize), flags: uint16(r.number(2))}
	if e.flags&flagExtended != 0 {
		e.extended = uint16(r.number(2))
	}
	if !compressed {
		e.name = r.take(strings.IndexByte(r.rest, 0))
		r.take(padding(before - len(r.rest)))
		return e
	}
	drop := -1 // how many bytes of the previous name this one does not share
	for more := true; more && drop <= unix.PathMax; {
		b := int(r.number(1))
		drop, more = (drop+1)<<7|b&0x7f, b&0x80 != 0
	}
	r.failed = r.failed || drop > len(previous)
	e.name = previous[:max(0, len(previous)-drop)] + r.take(strings.IndexByte(r.rest, 0))
	r.take(1)
	return e
}

// padding returns how many NULs end an entry of this size.
func padding(size int) int { return 8 - size%8 }

// unsplit merges the shared index that x links to into x.
func (x *Index) unsplit(readShared func(name string) (string, error)) error {
	link := &reader{rest: x.link}
	id := link.take(x.hashSize)
	if strings.Trim(id, "\x00") == "" {
		return nil
	}
	content, err := readShared("sharedindex." + hex.EncodeToString([]byte(id)))
	if err != nil {
		return err
	}
	shared, err := parseIndex(content, x.hashSize)
	if err != nil {
		return err
	}
	deleted, replaced := link.bitmap(len(shared.entries)), link.bitmap(len(shared.entries))
	own, merged := x.entries, shared.entries[:0]
	for i, e := range shared.entries {
		if replaced[i] && len(own) > 0 { // A replacement is stored without its name.
			own[0].name = e.name
			e, own = own[0], own[1:]
		}
		if !deleted[i] {
			merged = append(merged, e)
		}
	}
	x.entries, x.expanded = slices.Concat(merged, own), x.expanded+shared.expanded
	slices.SortStableFunc(x.entries, func(a, b entry) int {
		return cmp.Or(strings.Compare(a.name, b.name), cmp.Compare(a.flags&maskStage, b.flags&maskStage))
	})
	if link.failed {
		return errDamaged
	}
	return nil
}

// bitmap decodes the first size bits of an EWAH bitmap. Each marker word gives the length of a run of words whose bits
// are all the same, and the number of literal words that follow.
func (r *reader) bitmap(size int) []bool {
	bits := make([]bool, 0, size)
	if r.rest == "" { // An index that equals the shared one may have no bitmaps.
		return bits[:size]
	}
	r.take(4)
	words := &reader{rest: r.take(8 * int(r.number(4)))}
	r.take(4)
	for words.rest != "" {
		marker := words.number(8)
		for range min(64*int(uint32(marker>>1)), size-len(bits)) {
			bits = append(bits, marker&1 != 0)
		}
		for range min(int(marker>>33), len(words.rest)/8) {
			word := words.number(8)
			for bit := range min(64, size-len(bits)) {
				bits = append(bits, word>>bit&1 != 0)
			}
		}
	}
	return bits[:size]
}

// find reports whether the index has a path, or for a directory anything beneath it. The results are as in Status.
func (x *Index) find(name string, isDir bool) (blob ObjectID, editsHidden, tracked bool) {
	i, found := slices.BinarySearchFunc(x.entries, name, byName)
	if found {
		e := &x.entries[i]
		if !isDir && e.flags&maskStage == 0 {
			blob = ObjectID(hex.EncodeToString([]byte(e.head[statSize:])))
		}
		return blob, e.flags&flagAssumeUnchanged != 0 || e.extended&extendedSkipWorktree != 0, true
	}
	if isDir {
		i, _ = slices.BinarySearchFunc(x.entries, name+"/", byName)
		tracked = i < len(x.entries) && strings.HasPrefix(x.entries[i].name, name+"/")
	}
	return "", false, tracked
}

func byName(e entry, name string) int { return strings.Compare(e.name, name) }

// SkipWorktree sets the skip-worktree flag on the paths that absent selects, so that git treats them as unchanged. It
// reports whether it changed the index.
func (x *Index) SkipWorktree(absent func(path string) bool) (changed bool) {
	for i := range x.entries {
		e := &x.entries[i]
		if e.extended&extendedSkipWorktree == 0 && e.flags&maskStage == 0 && absent(e.name) {
			e.extended |= extendedSkipWorktree
			changed = true
		}
	}
	return changed
}

// Merge makes in the index the changes that turn base into other. It reports whether there are any.
func (x *Index) Merge(base, other *Index) (changed bool) {
	was, is := base.stagedByName(), other.stagedByName()
	differs := func(e entry) bool { return was[e.name] != is[e.name] }
	if !slices.ContainsFunc(base.entries, differs) && !slices.ContainsFunc(other.entries, differs) {
		return false
	}
	taken := slices.DeleteFunc(slices.Clone(other.entries), func(e entry) bool { return !differs(e) })
	x.entries = append(slices.DeleteFunc(x.entries, differs), taken...)
	slices.SortStableFunc(x.entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	x.extensions = "" // The cached trees are those of the old entries.
	if slices.ContainsFunc(x.entries, func(e entry) bool { return strings.HasSuffix(e.name, "/") }) {
		x.extensions = "sdir\x00\x00\x00\x00"
	}
	return true
}

// stagedByName returns all that the index says of each path but the stat data, which git refreshes by itself.
func (x *Index) stagedByName() map[string]string {
	const modeAt = 24
	staged := make(map[string]string, len(x.entries))
	for _, e := range x.entries {
		staged[e.name] += e.head[modeAt:modeAt+4] + e.head[statSize:] + string([]byte{byte(e.flags &^ flagExtended >> 12), byte(e.extended >> 8)})
	}
	return staged
}

// Encode returns the index as one file of version 3. It leaves out the caches that git builds again.
func (x *Index) Encode() []byte {
	out := binary.BigEndian.AppendUint32([]byte(indexMagic), 3)
	out = binary.BigEndian.AppendUint32(out, uint32(len(x.entries)))
	for _, e := range x.entries {
		start, flags := len(out), e.flags&^(maskLength|flagExtended)|uint16(min(len(e.name), maskLength))
		out = append(out, e.head...)
		if e.extended == 0 {
			out = binary.BigEndian.AppendUint16(out, flags)
		} else {
			out = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(out, flags|flagExtended), e.extended)
		}
		out = append(out, e.name...)
		out = append(out, make([]byte, padding(len(out)-start))...)
	}
	out = append(out, x.extensions...)
	digest := newHash(x.hashSize)
	digest.Write(out)
	return digest.Sum(out)
}

// An ObjectID is git's name for some content, in hexadecimal: a SHA-1 or a SHA-256.
type ObjectID string

func newHash(size int) hash.Hash {
	if size == sha256.Size {
		return sha256.New()
	}
	return sha1.New() //nolint:gosec // see the import
}

// Matches reports whether content is the blob's content, either exactly or with CRLF line endings. Content that a
// filter such as git-crypt or LFS has transformed does not match.
func (id ObjectID) Matches(content []byte) bool {
	return id.names(content) || bytes.Contains(content, []byte("\r\n")) && id.names(bytes.ReplaceAll(content, []byte("\r\n"), []byte("\n")))
}

func (id ObjectID) names(content []byte) bool {
	digest := newHash(len(id) / 2)
	fmt.Fprintf(digest, "blob %d\x00", len(content))
	digest.Write(content)
	return hex.EncodeToString(digest.Sum(nil)) == string(id)
}
