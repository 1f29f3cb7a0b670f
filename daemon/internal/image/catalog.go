package image

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A record is one pull or one build. It is written before its hold exists, so that no crash leaves a hold which nothing names.
// Its slices and maps are replaced and never changed, so copies may share them.
type record struct {
	Hold assets.HoldID `json:"hold"`
	// Payer is the caller whose quota it counts against.
	Payer store.Caller `json:"payer,omitzero"`
	// For is the name that it was made for, which it may have lost since.
	For       string    `json:"for"`
	CreatedAt time.Time `json:"created_at"`
	// UnnamedAt is when it last lost its only name.
	UnnamedAt time.Time `json:"unnamed_at,omitzero"`
	// Layers are all that its hold has. Steps has, by its key, the topmost layer after each step of a build.
	Layers []helperproto.ImageLayer        `json:"layers,omitzero"`
	Steps  map[assets.Digest]assets.Digest `json:"steps,omitzero"`

	// The other fields are set while the record is a whole image. Top stays set after its removal, while a sandbox of the payer's may be on it.
	Digest    assets.Digest   `json:"digest,omitzero"`
	Top       assets.Digest   `json:"top_layer,omitzero"`
	SizeBytes int64           `json:"size_bytes,omitzero"`
	Names     []string        `json:"names,omitzero"`
	Aliases   []assets.Digest `json:"aliases,omitzero"`
}

// answersTo reports whether the image has one of some spellings as a name, a digest or an alias.
func (r record) answersTo(names []string) bool {
	return r.Digest != "" && slices.ContainsFunc(names, func(name string) bool {
		return slices.Contains(r.Names, name) || r.Digest.StartsWith(name) || slices.ContainsFunc(r.Aliases, func(alias assets.Digest) bool { return alias.StartsWith(name) })
	})
}

func (r record) describe(origin rpc.ImageOrigin) rpc.ImageInfo {
	return rpc.ImageInfo{Digest: rpc.Digest(r.Digest), Names: r.Names, Origin: origin, SizeBytes: r.SizeBytes, CreatedAt: r.CreatedAt}
}

// A catalog has the records of one caller's builds, or of all pulls, the oldest first. Processes that share a store share it.
type catalog struct {
	dir    store.ImagesDir
	origin rpc.ImageOrigin

	mu sync.Mutex
	// records are those of the file that has been read last.
	records []record
	file    fs.FileInfo
}

// read returns the records, which the caller must not change.
func (c *catalog) read() ([]record, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, err := os.Stat(c.dir.Catalog())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case c.file != nil && os.SameFile(now, c.file) && now.ModTime().Equal(c.file.ModTime()) && now.Size() == c.file.Size():
		return c.records, nil
	}
	records, err := store.ReadJSON[[]record](c.dir.Catalog())
	if err != nil {
		return nil, err
	}
	c.records, c.file = *records, now
	return c.records, nil
}

func (c *catalog) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.file = nil
}

// change stores what edit makes of a copy of the records, and deletes the configs that none of those has.
func (c *catalog) change(edit func([]record) ([]record, error)) error {
	if err := os.MkdirAll(string(c.dir), 0o700); err != nil {
		return err
	}
	lock, err := atomicfs.Lock(string(c.dir), atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	defer c.forget()
	c.forget() // Two changes can be too close for their times to differ.
	before, err := c.read()
	if err != nil {
		return err
	}
	after, err := edit(slices.Clone(before))
	if err != nil {
		return err
	}
	if err := store.WriteJSON(c.dir.Catalog(), &after, atomicfs.Durable); err != nil {
		return err
	}
	kept := map[assets.Digest]bool{"": true}
	for _, r := range after {
		kept[r.Digest] = true
	}
	for _, r := range before {
		if !kept[r.Digest] {
			_ = os.Remove(c.dir.Config(string(r.Digest))) // One that stays is only a few kilobytes.
		}
	}
	return nil
}

func (c *catalog) image(r record) (*sandbox.Image, error) {
	config, err := os.ReadFile(c.dir.Config(string(r.Digest)))
	if err != nil {
		return nil, err
	}
	return sandbox.NewImage(r.Digest, r.Top, config)
}
