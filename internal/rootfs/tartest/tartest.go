// Package tartest writes tars for tests.
package tartest

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"time"
)

// Time is the modification time of every entry.
var Time = time.Unix(1_600_000_000, 0)

// An Entry is a member of a tar.
type Entry struct {
	tar.Header
	Content string
}

// Special returns an entry of any type, without content.
func Special(kind byte, name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o644, ModTime: Time}}
}

// Symlink returns the entry of a symlink.
func Symlink(name, target string) Entry { return Special(tar.TypeSymlink, name, target) }

// File returns the entry of a regular file.
func File(name, content string) Entry {
	e := Special(tar.TypeReg, name, "")
	e.Size, e.Content = int64(len(content)), content
	return e
}

// WithMode returns the entry with other permissions.
func (e Entry) WithMode(mode int64) Entry { e.Mode = mode; return e }

// WithOwner returns the entry with another owner.
func (e Entry) WithOwner(uid, gid int) Entry { e.Uid, e.Gid = uid, gid; return e }

// WithExtended returns the entry with one more extended attribute.
func (e Entry) WithExtended(name, value string) Entry {
	records := map[string]string{"SCHILY.xattr." + name: value}
	maps.Copy(records, e.PAXRecords)
	e.PAXRecords = records
	return e
}

// Of returns the tar of some entries.
func Of(entries ...Entry) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range entries {
		if err := w.WriteHeader(&e.Header); err != nil {
			panic(err)
		}
		_, _ = io.WriteString(w, e.Content) // Close reports it.
	}
	if err := w.Close(); err != nil {
		panic(err)
	}
	return b.Bytes()
}
