package build

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image/fetch"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A source is a file or a directory of the context, which a COPY has called by a name.
type source struct{ name, path string }

// A taken is a snapshot of one step's sources, so that the step's key and its layer have the same files.
type taken struct {
	sources []source
	files   *snapshot.Snapshot
	dir     *atomicfs.LockedFile
}

// A part is a tree that lists only some of its entries.
type part struct {
	fstree.Source
	entries []fstree.Entry
}

func (p part) List(fstree.Filter) (fstree.Listing, error) {
	return fstree.Listing{Entries: p.entries}, nil
}

// take returns the files that some patterns stand for, which must be closed.
func (c *buildContext) take(ctx context.Context, patterns []string) (_ *taken, err error) {
	t := &taken{files: &snapshot.Snapshot{}}
	if t.sources, err = c.sourcesOf(ctx, patterns); err != nil {
		return nil, err
	}
	if err := c.checkReadable(t.sources); err != nil {
		return nil, err
	}
	own := c.images.Store.CallerDir(c.caller.Name)
	atomicfs.Sweep(string(own.Images()), store.ContextPrefix, fstree.Remove)
	if t.dir, err = atomicfs.DraftDir(string(own.Images()), store.ContextPrefix); err != nil {
		return nil, fault.Store(err)
	}
	o := c.optionsFor(t.sources)
	o.Dir = store.SnapshotDir{Path: t.dir.Name(), Content: own.Content()}
	files, err := snapshot.Take(ctx, o)
	if err != nil {
		t.close()
		return nil, explainContext(err)
	}
	t.files = files
	if len(files.Withheld) > 0 {
		t.close()
		return nil, fault.With(fault.New(rpc.CodePathDenied, "add it to .dockerignore, or to allow_secret_paths (--allow-secret) if the image should have it",
			"%.200q looks like a credential or holds one, and an image would keep it", files.Withheld[0]), "path", rpc.EscapePath(files.Withheld[0]))
	}
	for i := range files.Entries { // A snapshot drops setuid and setgid, which an image keeps.
		e := &files.Entries[i]
		if at, found := fstree.Find(c.visible, e.Path); found {
			e.Mode |= c.visible[at].Mode &^ fstree.Copied
		}
	}
	return t, nil
}

func (c *buildContext) optionsFor(sources []source) snapshot.Options {
	wanted := map[string]bool{}
	for _, s := range sources {
		want(wanted, s.path)
		for _, e := range beneath(c.visible, s.path) {
			wanted[e.Path] = true
		}
	}
	o := c.input
	o.SelfContained, o.MaxBytes, o.Secrets = true, *c.template.Limits.DiskMB<<20, secret.Set(c.template.Secrets).Finder()
	o.Overlay = maps.Clone(o.Overlay)
	maps.DeleteFunc(o.Overlay, func(name string, _ rpc.File) bool { return !wanted[name] })
	if o.Source != nil {
		o.Source = part{o.Source, only(c.listed, wanted)}
	}
	return o
}

func (t *taken) close() {
	t.files.Close()
	_ = fstree.Remove(t.dir.Name()) // What stays goes with the next sweep.
	t.dir.Unlock()
}

// digest covers all that send writes, but for times.
func (t *taken) digest() assets.Digest {
	hash := sha256.New()
	fmt.Fprintf(hash, "%q %s", t.sources, t.files.Hash())
	for _, e := range t.files.Entries {
		fmt.Fprintf(hash, " %o", e.Mode)
	}
	return assets.DigestFrom(hash.Sum(nil))
}

// send writes the sources for a guestproto.LayerCopy. They become root's.
func (t *taken) send(ctx context.Context, w *tar.Writer, unpack bool) error {
	for _, s := range t.sources {
		var err error
		switch top := t.files.Find(s.path); {
		case top == nil && s.path != "":
			err = errors.New("it has gone")
		case top == nil || top.Kind == fstree.Dir:
			err = t.sendDir(w, s.path)
		case unpack:
			err = t.sendUnpacked(ctx, w, s, top)
		default:
			err = t.sendEntry(w, path.Join(rootfs.FileSource, s.name), top)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func (t *taken) sendDir(w *tar.Writer, dir string) error {
	if err := w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: rootfs.DirSource, Mode: 0o755}); err != nil {
		return err
	}
	for _, e := range beneath(t.files.Entries, dir) {
		if err := t.sendEntry(w, path.Join(rootfs.DirSource, strings.TrimPrefix(e.Path, dir)), &e); err != nil {
			return err
		}
	}
	return nil
}

func (t *taken) sendUnpacked(ctx context.Context, w *tar.Writer, s source, e *fstree.Entry) error {
	content, err := t.files.Open(e)
	if err != nil {
		return err
	}
	defer content.Close()
	plain, written := io.Pipe()
	defer plain.Close()
	go func() { written.CloseWithError(fetch.Decompress(ctx, content, written)) }()
	archive := bufio.NewReader(plain)
	if _, err := archive.Peek(1); errors.Is(err, io.EOF) {
		return t.sendEntry(w, path.Join(rootfs.FileSource, s.name), e)
	} else if err != nil {
		return err
	}
	return rootfs.Repack(w, archive)
}

var typeflags = map[fstree.Kind]byte{fstree.Dir: tar.TypeDir, fstree.File: tar.TypeReg, fstree.Symlink: tar.TypeSymlink}

func (t *taken) sendEntry(w *tar.Writer, name string, e *fstree.Entry) error {
	h := &tar.Header{
		Format: tar.FormatGNU, Typeflag: typeflags[e.Kind], Name: name, Linkname: e.Target, Mode: int64(e.Mode), Size: e.Size,
		ModTime: time.Unix(0, e.MTime).Truncate(time.Second),
	}
	if err := w.WriteHeader(h); err != nil || e.Kind != fstree.File {
		return err
	}
	content, err := t.files.Open(e)
	if err != nil {
		return err
	}
	defer content.Close()
	_, err = fstree.Copy(w, content)
	return err
}
