package oci

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

// maxArchiveLinks bounds a chain of links. `docker save` makes one for a layer that occurs twice.
const maxArchiveLinks = 8

// An archive is an uncompressed tar in a file. It has no index in memory:
// finding a member skips from header to header, and an image has few.
type archive struct {
	file *os.File
	size int64
}

// openArchive opens a tar for random access. It first copies what is compressed or comes from a pipe
// to the empty file spool, since the member that says what an archive is tends to come last.
func openArchive(ctx context.Context, f, spool *os.File, progress func(Progress)) (*archive, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	start := make([]byte, tarBlock)
	if _, err := f.ReadAt(start, 0); err == nil && info.Mode().IsRegular() && isTar(start) {
		return &archive{f, info.Size()}, nil
	}
	content, err := newStream(ctx, f, Progress{Step: "decompressing the archive", Total: info.Size()}, progress)
	if err != nil {
		return nil, err
	}
	defer content.close()
	size, err := fstree.WriteSparse(int(spool.Fd()), "the decompressed archive", content)
	if err != nil || size == 0 {
		return nil, cmp.Or(err, errNoArchive)
	}
	return &archive{spool, size}, nil
}

func (a *archive) image(ctx context.Context, tag string) (*Image, error) {
	files := func(name string) opener {
		return func() (io.ReadCloser, int64, error) { return a.open(ctx, name) }
	}
	// The new `docker save` has both tables. Only the layout's lists every
	// platform, but it can be empty for an image without a tag.
	switch _, _, err := a.open(ctx, layoutMarker); {
	case err == nil:
		img, err := openLayout(files, tag)
		if errors.Is(err, errNoImage) {
			if tags, _ := readSaved(files); tags != nil {
				return openSaved(files, tags, tag)
			}
		}
		return img, err
	case !errors.Is(err, fs.ErrNotExist):
		return nil, err
	}
	tags, err := readSaved(files)
	if err != nil {
		return nil, err
	}
	if tags != nil {
		return openSaved(files, tags, tag)
	}
	if tag != "" {
		return nil, errNoTag(tag)
	}
	return &Image{layers: []opener{func() (io.ReadCloser, int64, error) { return io.NopCloser(a.whole()), a.size, nil }}}, nil
}

func (a *archive) whole() *io.SectionReader { return io.NewSectionReader(a.file, 0, a.size) }

// open returns a member's content and size. It follows links only to other members.
func (a *archive) open(ctx context.Context, name string) (io.ReadCloser, int64, error) {
	for range maxArchiveLinks {
		r := tar.NewReader(a.whole())
		header, err := skipTo(ctx, r, name)
		switch {
		case err != nil:
			return nil, 0, err
		case header.Typeflag == tar.TypeSymlink && !path.IsAbs(header.Linkname):
			name = path.Join(path.Dir(name), header.Linkname) //nolint:gosec // a member's name, not a file's
		case header.Typeflag == tar.TypeSymlink, header.Typeflag == tar.TypeLink:
			name = header.Linkname
		default:
			return io.NopCloser(r), header.Size, nil
		}
	}
	return nil, 0, &fs.PathError{Op: "open", Path: name, Err: unix.ELOOP}
}

func skipTo(ctx context.Context, r *tar.Reader, name string) (*tar.Header, error) {
	for want := path.Join("/", name); ctx.Err() == nil; {
		switch header, err := r.Next(); {
		case errors.Is(err, io.EOF):
			return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
		case err != nil:
			return nil, rootfs.Explain(err)
		case path.Join("/", header.Name) == want: //nolint:gosec // It is a member's name, and no file's.
			return header, nil
		}
	}
	return nil, ctx.Err()
}
