package snapshot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// content is one caller's store of objects, each named by its SHA-256. An object
// is a file's bytes, or a directory's entries with the hashes of what they hold. So
// a snapshot costs only the files that are new, and the directories above them.
type content struct {
	dir store.ContentDir
	// lock is held, and fd is its descriptor, while objects are being looked for and added.
	lock *atomicfs.LockedFile
	fd   int

	mu      sync.Mutex
	added   int64
	written []string
}

// Hold keeps every sweep from a content store, until release. A sweep could otherwise remove
// an object that a snapshot has found but not yet named in its manifest.
func Hold(dir store.ContentDir) (release func(), _ error) {
	c := &content{dir: dir}
	return c.release, c.hold()
}

func (c *content) hold() error {
	return atomicfs.InDir(string(c.dir), func() (err error) {
		if c.lock, err = atomicfs.Lock(string(c.dir), atomicfs.Shared); err == nil {
			c.fd = int(c.lock.Fd())
		}
		return err
	})
}

func (c *content) release() {
	c.lock.Unlock()
	c.lock, c.fd = nil, -1
}

// has reports whether the store has an object. It also checks the size, which is what a power cut gets wrong.
func (c *content) has(hash fstree.Hash, size int64) bool {
	var st unix.Stat_t
	return sys.Fstatat(c.fd, store.ObjectName(hash), &st, unix.AT_SYMLINK_NOFOLLOW) == nil && st.Size == size
}

// keep stores data, whose hash is given, unless the store has it.
func (c *content) keep(hash fstree.Hash, data []byte) error {
	if c.has(hash, int64(len(data))) {
		return nil
	}
	_, err := c.add(store.ShardName(hash), bytes.NewReader(data), func() fstree.Hash { return hash })
	return err
}

func (c *content) putBytes(e *fstree.Entry, data []byte) error {
	e.Hash, e.Size = sha256.Sum256(data), int64(len(data))
	return c.keep(e.Hash, data)
}

func (c *content) put(e *fstree.Entry, r io.Reader) (err error) {
	digest := sha256.New()
	hashOf := func() fstree.Hash { return fstree.Hash(digest.Sum(nil)) }
	e.Size, err = c.add(".", io.TeeReader(r, digest), hashOf)
	e.Hash = hashOf()
	return err
}

func (c *content) end(entries []fstree.Entry) (fstree.Hash, error) {
	var root fstree.Entry
	var dirs dirEncoder
	dirs.encode(&root, entries)
	var workers errgroup.Group
	workers.SetLimit(workerCount())
	for batch := range slices.Chunk(dirs.unsure, batchFiles) {
		workers.Go(func() error {
			for _, directory := range batch {
				if err := c.keep(directory.hash, directory.data); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return root.Hash, workers.Wait()
}

type dirObject struct {
	hash fstree.Hash
	data []byte
}

// A dirEncoder makes the objects of a tree's directories.
type dirEncoder struct {
	open   []byte      // the unfinished objects of the current directory and those above it
	unsure []dirObject // the objects that the store may lack
}

// encode takes the directory dir, whose contents entries starts with, and returns the
// rest. It sets dir's hash, which until then is zero or that of an object in the store.
func (enc *dirEncoder) encode(dir *fstree.Entry, entries []fstree.Entry) (rest []fstree.Entry) {
	start := len(enc.open)
	for len(entries) > 0 && (dir.Path == "" || fstree.Beneath(entries[0].Path, dir.Path)) {
		e := &entries[0]
		entries = entries[1:]
		if e.Kind == fstree.Dir {
			entries = enc.encode(e, entries)
		}
		child := *e
		_, child.Path = fstree.Split(e.Path)
		child.Stamp = fstree.Stamp{}
		enc.open = child.Append(enc.open)
	}
	if hash := fstree.Hash(sha256.Sum256(enc.open[start:])); hash != dir.Hash {
		dir.Hash, enc.unsure = hash, append(enc.unsure, dirObject{hash, slices.Clone(enc.open[start:])})
	}
	enc.open = enc.open[:start]
	return entries
}

// loadTree makes s the tree in c whose root has the given name.
func (s *Snapshot) loadTree(c *content, root string) (err error) {
	if s.Root, err = fstree.ParseHash(root); err != nil {
		return err
	}
	s.files = c
	s.Entries, err = c.appendDir(nil, "", s.Root)
	return errors.Join(err, fstree.Check(s.Entries))
}

func (c *content) appendDir(entries []fstree.Entry, dir string, hash fstree.Hash) ([]fstree.Entry, error) {
	object, err := os.ReadFile(c.dir.Object(hash))
	if err != nil {
		return nil, err
	}
	if sha256.Sum256(object) != hash {
		c.discard(&fstree.Entry{Hash: hash})
		return nil, fmt.Errorf("%s does not match its name", c.dir.Object(hash))
	}
	children, err := fstree.Decode(object)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.dir.Object(hash), err)
	}
	for _, e := range children {
		e.Path = fstree.Join(dir, e.Path)
		if !fstree.ValidPath(e.Path) || len(entries) >= fstree.MaxEntries {
			return nil, fstree.ErrMalformed
		}
		entries = append(entries, e)
		if e.Kind == fstree.Dir {
			if entries, err = c.appendDir(entries, e.Path, e.Hash); err != nil {
				return nil, err
			}
		}
	}
	return entries, nil
}

func (c *content) open(e *fstree.Entry) (io.ReadCloser, error) {
	path := c.dir.Object(e.Hash)
	fd, err := sys.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &object{fd: fd, left: e.Size}, nil
}

func (c *content) discard(e *fstree.Entry) { _ = os.Remove(c.dir.Object(e.Hash)) } // if that fails, the next reader tries again

func (*content) Close() error { return nil }

// add stores content as an object, and returns its size. It calls hashOf once content has been read.
// The object is drafted in dir, which is its shard if that is known, or else ".".
func (c *content) add(dir string, content io.Reader, hashOf func() fstree.Hash) (size int64, _ error) {
	var draft *atomicfs.Draft
	err := atomicfs.InDir(string(c.dir)+"/"+dir, func() (err error) {
		draft, err = atomicfs.NewDraft(c.fd, dir+"/"+atomicfs.TempPrefix)
		return err
	})
	if err != nil {
		return 0, &fs.PathError{Op: "create a file in", Path: string(c.dir), Err: err}
	}
	defer draft.Close()
	if size, err = fstree.WriteSparse(draft.FD(), string(c.dir), content); err != nil {
		return 0, err
	}
	hash := hashOf()
	name, path := store.ObjectName(hash), c.dir.Object(hash)
	err = atomicfs.InDir(filepath.Dir(path), func() error { return draft.Link(name) })
	if errors.Is(err, fs.ErrExist) {
		if c.has(hash, size) {
			return size, nil
		}
		err = draft.Commit(name)
	}
	if err != nil {
		return 0, &fs.PathError{Op: "write", Path: path, Err: err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.added, c.written = c.added+size+fstree.BlockSize, append(c.written, path)
	return size, nil
}

// An object is a stored file, open for reading. An os.File would spend more
// system calls on the poller than a small file needs in all.
type object struct {
	fd    int
	left  int64 // of the size that it should have
	ended bool
}

func (o *object) Read(p []byte) (int, error) {
	for !o.ended {
		n, err := sys.Read(o.fd, p)
		if err != nil {
			return 0, err
		}
		// A short read at the right size saves the read that would return nothing.
		o.left -= int64(n)
		o.ended = n < len(p) && (n == 0 || o.left == 0)
		if n > 0 || !o.ended {
			return n, nil
		}
	}
	return 0, io.EOF
}

func (o *object) Close() error {
	fd := o.fd
	o.fd = -1 // a second Close must not close a descriptor that has been reused
	return unix.Close(fd)
}
