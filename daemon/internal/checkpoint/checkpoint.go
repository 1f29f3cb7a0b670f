// Package checkpoint keeps exact copies of a workspace in its owner's content
// store: Take makes one, and Restore brings it back. Removing its folder deletes it.
//
// A checkpoint is a snapshot, and beside that the modes which a snapshot drops. A
// file's further names are in the snapshot as symlinks to its first, and marked
// among the modes.
package checkpoint

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	recordName = "checkpoint.json"
	// modesName holds two bytes for each of the snapshot's entries.
	modesName = "modes"
	hardLink  = 1 << 15
)

// Options say where a checkpoint is.
type Options struct {
	// Dir is the checkpoint's own folder, whose last name is the checkpoint's. A sweep
	// knows of those at RunsDir/../workspaces/ID/checkpoints/NAME.
	Dir string
	// RunsDir is that of the caller whose content store holds the files.
	RunsDir string
	// CacheKey, unless empty, names the workspace, so that files which have not
	// changed since its last checkpoint are not read again.
	CacheKey string
	// MaxBytes, unless zero, bounds the sum of the files' sizes, holes included.
	// Past it, the error is mirror.ErrTooLarge.
	MaxBytes int64
	// Room is for Restore, with the same error.
	Room Room
}

func (o *Options) maxBytes() int64 {
	const unbounded = 1 << 60 // and no sum overflows
	if o.MaxBytes == 0 {
		return unbounded
	}
	return min(o.MaxBytes, unbounded)
}

func (o *Options) tooLarge() error {
	return fmt.Errorf("%w (%d bytes)", mirror.ErrTooLarge, o.MaxBytes)
}

type record struct {
	CreatedAt   time.Time `json:"created_at"`
	Entries     int       `json:"entries"`
	SizeBytes   int64     `json:"size_bytes"`
	ModesSHA256 string    `json:"modes_sha256"`
}

func (r *record) describe(dir string) *rpc.Checkpoint {
	return &rpc.Checkpoint{Name: filepath.Base(dir), CreatedAt: r.CreatedAt, Entries: r.Entries, SizeBytes: r.SizeBytes}
}

// Read describes the checkpoint in dir. The error is fs.ErrNotExist if there is none.
func Read(dir string) (*rpc.Checkpoint, error) {
	r, err := readRecord(dir)
	if err != nil {
		return nil, err
	}
	return r.describe(dir), nil
}

func readRecord(dir string) (*record, error) {
	return atomicfile.ReadJSON[record](filepath.Join(dir, recordName))
}

// flatten returns what a snapshot is to hold of e.
func flatten(e *mirror.Entry) fstree.Entry {
	if e.Link != "" {
		return fstree.Entry{Path: e.Path, Kind: fstree.Symlink, Target: e.Link}
	}
	return e.Entry
}

// writeRecord completes the snapshot in dir, which has stored what of listed was still there.
func writeRecord(dir string, listed []mirror.Entry, stored []fstree.Entry) (*record, error) {
	r := &record{CreatedAt: time.Now().UTC(), Entries: len(stored)}
	modes := make([]byte, 0, 2*len(stored))
	for i := range stored {
		for listed[0].Path != stored[i].Path {
			listed = listed[1:]
		}
		mode := uint16(listed[0].Mode & mirror.Copied)
		if first := listed[0].Link; first != "" {
			if _, found := fstree.Find(stored, first); !found {
				return nil, fmt.Errorf("%w: %q", errLinkLost, first)
			}
			mode = hardLink
		}
		modes, r.SizeBytes = binary.BigEndian.AppendUint16(modes, mode), r.SizeBytes+stored[i].Size
	}
	r.ModesSHA256 = fstree.Hash(sha256.Sum256(modes)).String()
	if err := atomicfile.Create(filepath.Join(dir, modesName), modes); err != nil {
		return nil, err
	}
	return r, atomicfile.WriteJSON(filepath.Join(dir, recordName), r)
}

var errLinkLost = errors.New("a hard link was removed while the checkpoint was being taken")

// entries is the inverse of flatten and writeRecord.
func (r *record) entries(dir string, stored []fstree.Entry) ([]mirror.Entry, error) {
	modes, err := os.ReadFile(filepath.Join(dir, modesName))
	if err != nil {
		return nil, err
	}
	if len(modes) != 2*len(stored) || fstree.Hash(sha256.Sum256(modes)).String() != r.ModesSHA256 {
		return nil, errors.New("its modes do not match its record")
	}
	entries := make([]mirror.Entry, len(stored))
	for i, e := range stored {
		mode := binary.BigEndian.Uint16(modes[2*i:])
		if mode != hardLink {
			entries[i] = mirror.Entry{Entry: e, Mode: mirror.Mode(mode)}
			continue
		}
		first, found := fstree.Find(stored[:i], e.Target)
		if !found || stored[first].Kind != fstree.File {
			return nil, fmt.Errorf("%q is a link to no file", e.Path)
		}
		entries[i] = entries[first]
		entries[i].Path, entries[i].Link = e.Path, e.Target
	}
	return entries, nil
}
