package snapshot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"os"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// folder keeps a snapshot as plain files, so that its run can be read, or moved, alone.
type folder struct {
	path string
	root *fstree.Root
}

func loadFolder(path string) (keeper, []fstree.Entry, error) {
	root, err := fstree.OpenRoot(path)
	if err != nil {
		return nil, nil, err
	}
	listing, err := root.List(fstree.Filter{Verbatim: true})
	for i := 0; err == nil && i < len(listing.Entries); i++ {
		e := &listing.Entries[i]
		if e.Stamp = (fstree.Stamp{}); e.Kind == fstree.File {
			e.Hash, err = root.HashFile(e.Path)
		}
	}
	if err != nil {
		return nil, nil, errors.Join(err, root.Close())
	}
	return &folder{path, root}, listing.Entries, nil
}

func (f *folder) begin(entries []fstree.Entry) (err error) {
	if err := os.Mkdir(f.path, 0o700); err != nil {
		return err
	}
	if f.root, err = fstree.OpenRoot(f.path); err != nil {
		return err
	}
	for i := 0; err == nil && i < len(entries); i++ {
		if entries[i].Kind != fstree.File {
			_, err = f.root.Create(&entries[i], nil)
		}
	}
	return err
}

func (f *folder) put(e *fstree.Entry, content io.Reader) error {
	digest := sha256.New()
	counted := &io.LimitedReader{R: io.TeeReader(content, digest), N: 1 << 62}
	_, err := f.root.Create(e, counted)
	e.Hash, e.Size = fstree.Hash(digest.Sum(nil)), 1<<62-counted.N
	return err
}

func (f *folder) putBytes(e *fstree.Entry, data []byte) error {
	e.Hash, e.Size = sha256.Sum256(data), int64(len(data))
	_, err := f.root.Create(e, bytes.NewReader(data))
	return err
}

func (f *folder) end(entries []fstree.Entry) (fstree.Hash, error) {
	return fstree.Hash{}, f.root.SetFolderTimes(entries)
}

func (f *folder) open(e *fstree.Entry) (io.ReadCloser, error) { return f.root.Open(e.Path) }

func (*folder) discard(*fstree.Entry) {}

func (f *folder) Close() error {
	if f.root == nil {
		return nil
	}
	return f.root.Close()
}
