// Package blocks gives large sparse files, such as drives and the memory of guests, copies that cost nothing until they are
// written. It needs no help from the host's file system, and ext4 has none to give.
//
//	NAME               the head: a sparse file with what has been written since the file's latest copy
//	NAME.borrowed      the table: the ranges that are still read from layers, and from which
//	shared/LAYER       an earlier head, which nothing writes again
//
// A file that was never copied is only its head. To copy one, its head is sealed into a layer, and each of the two gets an empty
// head and the same table. A table names the layer that has each range, so a read takes one step however long the chain.
//
// The kernel and a VMM need each file in one piece. A process of its own, the server, shows them that through FUSE. It is
// apart from the helper because a process that waits for a file which it serves itself cannot even be killed.
package blocks

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

const (
	tableSuffix = ".borrowed"
	// draftSuffix names a head that is being made.
	draftSuffix = ".new"
)

// A dir is the directory that has the files. Any number of processes may share one.
type dir string

func (d dir) head(name string) string  { return filepath.Join(string(d), name) }
func (d dir) table(name string) string { return d.head(name) + tableSuffix }
func (d dir) layers() string           { return filepath.Join(string(d), "shared") }
func (d dir) layer(id layerID) string  { return fmt.Sprintf("%s/%016x", d.layers(), uint64(id)) }

// draftHead returns an empty head, locked, under a temporary name.
func (d dir) draftHead(name string, size int64) (*atomicfs.LockedFile, error) {
	if err := removeFiles(d.head(name) + draftSuffix); err != nil { // After a crash it can be a second name of the head.
		return nil, err
	}
	draft, err := atomicfs.Lock(d.head(name)+draftSuffix, atomicfs.Exclusive|atomicfs.Writable|atomicfs.OrCreate)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(draft.Truncate(size), draft.Sync()); err != nil {
		draft.Unlock()
		return nil, errors.Join(err, os.Remove(draft.Name()))
	}
	return draft, nil
}

// create makes a file that borrows what a table's base has, whole or not at all. Unless nil, fill then writes the head.
func (d dir) create(name string, size int64, t *table, fill func(*os.File) error) error {
	if _, err := os.Lstat(d.head(name)); err == nil {
		return &fs.PathError{Op: "create", Path: name, Err: fs.ErrExist}
	}
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	err := removeFiles(d.table(name))
	if err == nil && len(t.base) > 0 {
		err = Replace(d.table(name), t.encodeBase(), atomicfs.Durable)
	}
	if err == nil {
		err = d.createHead(name, size, fill)
	}
	if err != nil {
		return errors.Join(err, d.remove(name))
	}
	return nil
}

func (d dir) createHead(name string, size int64, fill func(*os.File) error) error {
	draft, err := os.OpenFile(d.head(name)+draftSuffix, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer draft.Close()
	if err = draft.Truncate(size); err == nil && fill != nil {
		err = fill(draft)
	}
	if err == nil {
		err = draft.Sync()
	}
	if err == nil {
		err = os.Rename(draft.Name(), d.head(name))
	}
	if err != nil {
		return err
	}
	return atomicfs.Sync(string(d))
}

// remove deletes the head first, since one without its table would pass for a whole file.
func (d dir) remove(name string) error {
	return removeFiles(d.head(name), d.head(name)+draftSuffix, d.table(name), DraftOf(d.table(name)))
}

// DraftOf returns what a Replace that was cut off may have left. Whoever removes the file must remove that too.
func DraftOf(path string) string { return path + draftSuffix }

// Replace is like that of atomicfs, for a file that has one writer at a time.
func Replace(path string, data []byte, mode atomicfs.SyncMode) error {
	if err := removeFiles(DraftOf(path)); err != nil {
		return err
	}
	return atomicfs.ReplaceVia(DraftOf(path), path, data, mode)
}

// removeFiles removes those of the files that are there.
func removeFiles(paths ...string) error {
	for _, path := range paths {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
