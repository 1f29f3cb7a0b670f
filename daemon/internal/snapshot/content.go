package snapshot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/tree"
)

// smallFile is the size up to which a file is hashed before it is written, which
// spares writing one that the store has.
const smallFile = 256 << 10

// blockSize is the most that a file wastes on a usual file system.
const blockSize = 4096

// content is one caller's store of objects, each named by its SHA-256. An object
// is a file's bytes, or a folder's entries with the hashes of what they hold. So
// a snapshot costs only the files that are new, and the folders above them.
type content struct {
	dir     string
	buffer  []byte
	added   int64
	written []string
}

func contentBeside(runDir string) *content {
	return &content{dir: filepath.Join(runDir, "..", "..", "content")}
}

func (c *content) path(hash tree.Hash) string {
	name := hash.String()
	return c.dir + "/" + name[:2] + "/" + name[2:]
}

// has also checks the size, which is what a power cut gets wrong.
func (c *content) has(hash tree.Hash, size int64) bool {
	info, err := os.Lstat(c.path(hash))
	return err == nil && info.Size() == size
}

func (c *content) putBytes(data []byte) (tree.Hash, error) {
	hash := tree.Hash(sha256.Sum256(data))
	if c.has(hash, int64(len(data))) {
		return hash, nil
	}
	c.added, c.written = c.added+int64(len(data))+blockSize, append(c.written, c.path(hash))
	return hash, atomicfile.Write(c.path(hash), data)
}

func (*content) begin([]tree.Entry) error { return nil }

func (c *content) put(e *tree.Entry, r io.Reader) error {
	if c.buffer == nil {
		c.buffer = make([]byte, smallFile)
	}
	start := bytes.NewBuffer(c.buffer[:0])
	n, err := start.ReadFrom(io.LimitReader(r, smallFile-bytes.MinRead))
	if err != nil {
		return err
	}
	if n < smallFile-bytes.MinRead {
		e.Size = n
		e.Hash, err = c.putBytes(start.Bytes())
		return err
	}
	temp, err := atomicfile.Temp(c.dir)
	if err != nil {
		return err
	}
	e.Hash, e.Size, err = tree.CopyHashed(temp, io.MultiReader(start, r))
	c.added, c.written = c.added+e.Size, append(c.written, c.path(e.Hash))
	return atomicfile.Commit(temp, c.path(e.Hash), err)
}

func (c *content) end(entries []tree.Entry) (string, error) {
	c.buffer = nil
	root, _, err := c.putFolder("", entries)
	return root.String(), err
}

// putFolder stores the folder dir, whose contents entries starts with, and returns the rest.
func (c *content) putFolder(dir string, entries []tree.Entry) (hash tree.Hash, rest []tree.Entry, err error) {
	var object []byte
	for len(entries) > 0 && (dir == "" || tree.Beneath(entries[0].Path, dir)) {
		e := entries[0]
		if entries = entries[1:]; e.Kind == tree.Dir {
			if e.Hash, entries, err = c.putFolder(e.Path, entries); err != nil {
				return hash, nil, err
			}
		}
		_, e.Path = tree.Split(e.Path)
		e.Stamp = tree.Stamp{}
		object = e.Append(object)
	}
	hash, err = c.putBytes(object)
	return hash, entries, err
}

func loadTree(c *content, root string) (keeper, []tree.Entry, error) {
	hash, err := tree.ParseHash(root)
	if err != nil {
		return nil, nil, err
	}
	entries, err := c.appendFolder(nil, "", hash)
	return c, entries, errors.Join(err, tree.CheckOrder(entries))
}

func (c *content) appendFolder(entries []tree.Entry, dir string, hash tree.Hash) ([]tree.Entry, error) {
	object, err := os.ReadFile(c.path(hash))
	if err != nil {
		return nil, err
	}
	children, err := tree.DecodeEntries(nil, object)
	if err != nil || sha256.Sum256(object) != hash {
		return nil, fmt.Errorf("%s does not match its name", c.path(hash))
	}
	for _, e := range children {
		e.Path = tree.Join(dir, e.Path)
		if !tree.ValidPath(e.Path) || len(entries) >= tree.MaxEntries {
			return nil, tree.ErrMalformed
		}
		if entries = append(entries, e); e.Kind == tree.Dir {
			if entries, err = c.appendFolder(entries, e.Path, e.Hash); err != nil {
				return nil, err
			}
		}
	}
	return entries, nil
}

func (c *content) open(e *tree.Entry) (io.ReadCloser, error) { return os.Open(c.path(e.Hash)) }

func (c *content) discard(e *tree.Entry) { _ = os.Remove(c.path(e.Hash)) } // or the next reader tries again

func (*content) Close() error { return nil }
