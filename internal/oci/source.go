package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A Source says where an image is. It has a Reference or a Path.
type Source struct {
	Reference string
	// Login is for the registry of the Reference.
	Login authn.AuthConfig
	// Tag picks one of several images at the Path.
	Path, Tag string
}

// pathLike matches what was meant as a file, and so is never sent to a registry.
var pathLike = regexp.MustCompile(`^(/|\.\.?/|~)|(?i:/|\.(tar|tgz|txz|tzst|tbz2?|gz|xz|zstd?|bz2|zip))(:|$)`)

// Locate takes a registry reference, a path, or PATH:TAG. Of those, it prefers the longest path that exists.
func Locate(given string) (Source, error) {
	_, err := os.Stat(given)
	if err == nil {
		return Source{Path: given}, nil
	}
	meantAsPath := given == "" || pathLike.MatchString(given)
	for i := strings.LastIndex(given, ":"); i > 0; i = strings.LastIndex(given[:i], ":") {
		s := Source{Path: given[:i], Tag: given[i+1:]}
		// A plain directory has no tags: ./python must not get in the way of python:3.
		if _, err := os.Stat(s.Path); err == nil && s.IsTree() && meantAsPath {
			return Source{}, errNoTag(s.Tag)
		} else if err == nil && !s.IsTree() {
			return s, nil
		}
	}
	if meantAsPath {
		return Source{}, errors.Unwrap(err) // The caller names the source.
	}
	if _, err := name.ParseReference(given); err != nil {
		return Source{}, errors.New("it is neither a file nor a registry reference")
	}
	return Source{Reference: given}, nil
}

func errNoTag(tag string) error {
	return fmt.Errorf("it is a root file system, which has no tag %q", tag)
}

// IsTree reports whether the source is a directory that is itself a root file system. Prepare does not take one.
func (s Source) IsTree() bool {
	info, err := os.Stat(s.Path)
	return err == nil && info.IsDir() && !s.isLayout()
}

func (s Source) isLayout() bool {
	_, err := os.Stat(filepath.Join(s.Path, layoutMarker))
	return err == nil
}

// An Opener reads a source up to its image's description. It calls progress on its own goroutine.
type Opener func(ctx context.Context, progress func(Progress)) (*Image, error)

// Prepare opens a source's files, and reads none. They stay open until they are garbage. An archive may later take room in spoolDir.
func (s Source) Prepare(spoolDir string) (Opener, error) {
	switch {
	case s.Reference != "":
		return func(ctx context.Context, progress func(Progress)) (*Image, error) {
			return openRegistry(ctx, s, progress)
		}, nil
	case s.isLayout():
		files, err := layoutFiles(s.Path)
		return func(context.Context, func(Progress)) (*Image, error) { return openLayout(files, s.Tag) }, err
	}
	f, err := os.OpenFile(s.Path, os.O_RDONLY|unix.O_NONBLOCK, 0) // A pipe may have no writer.
	if err != nil {
		return nil, err
	}
	spool, err := atomicfs.Unnamed(spoolDir)
	return func(ctx context.Context, progress func(Progress)) (*Image, error) {
		a, err := openArchive(ctx, f, spool, progress)
		if err != nil {
			return nil, err
		}
		return a.image(ctx, s.Tag)
	}, err
}

// files opens the files of a layout or an archive, by name. The error for a missing file is fs.ErrNotExist.
type files func(name string) opener

func layoutFiles(dir string) (files, error) {
	names, err := fs.Glob(os.DirFS(dir), "blobs/*/*")
	opened := map[string]opener{}
	for _, name := range append(names, layoutIndex) {
		opened[name] = openRegular(filepath.Join(dir, name))
	}
	return func(name string) opener {
		if open := opened[name]; open != nil {
			return open
		}
		return failing(&fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist})
	}, err
}

func failing(err error) opener { return func() (io.ReadCloser, int64, error) { return nil, 0, err } }

// openRegular opens a file now, for later reading.
func openRegular(path string) opener {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0) // A pipe must not hang.
	if err != nil {
		return failing(err)
	}
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		f.Close()
		return failing(&fs.PathError{Op: "open", Path: path, Err: errors.New("not a regular file")})
	}
	return func() (io.ReadCloser, int64, error) {
		return io.NopCloser(io.NewSectionReader(f, 0, info.Size())), info.Size(), nil
	}
}
