package rootfs

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// What a Dockerfile copies travels as a tar. A source that is a file is one entry beneath FileSource,
// and a directory's content lies beneath DirSource. An archive's lies beneath archiveSource, and keeps its modes.
const (
	FileSource = "file"
	DirSource  = "dir"

	archiveSource = "archive"
)

// A Destination says where Copy puts its files, and what they become.
type Destination struct {
	// Path is absolute. It stands for a directory if it ends in a slash, or if it is one.
	Path string
	// Owner, unless empty, is USER or USER:GROUP, by name or number.
	Owner string
	// Mode, unless nil, replaces the permissions.
	Mode *uint32
}

// Copy unpacks sources at a destination, which it follows if that is a symlink. It makes one that ends in a slash, even without any.
func (t *Tree) Copy(sources io.Reader, to Destination) error {
	t.displaces = false
	followed, err := t.follow(to.Path)
	if err != nil {
		return about(to.Path, err)
	}
	if to.Owner != "" {
		uid, gid, err := t.lookUpOwner(to.Owner)
		if err != nil {
			return err
		}
		t.implied.uid, t.implied.gid = uid, gid
	}
	if strings.HasSuffix(to.Path, "/") {
		dir, err := t.makeDir(to.Path)
		if err != nil {
			return about(to.Path, err)
		}
		unix.Close(dir.fd)
	}
	to.Path = followed
	return eachEntry(sources, func(h *tar.Header, content io.Reader) error {
		kind, _, _ := strings.Cut(h.Name, "/")
		h.Name = t.placeOf(h.Name, to.Path)
		if h.Typeflag == tar.TypeLink {
			h.Linkname = t.placeOf(h.Linkname, to.Path)
		}
		if to.Owner != "" {
			h.Uid, h.Gid = t.implied.uid, t.implied.gid
		}
		if to.Mode != nil && kind != archiveSource {
			h.Mode = int64(*to.Mode)
		}
		return t.copyEntry(h, content, to.Path)
	})
}

// follow returns the path that a destination leads to, where there may be nothing yet. The directories in it are no symlinks.
func (t *Tree) follow(destination string) (string, error) {
	resolved, ok := Resolve(destination, func(name string) (target string, found bool) {
		if parent, err := t.openDir(path.Dir(name)); err == nil {
			defer unix.Close(parent.fd)
			target, _ = readlink(parent.fd, path.Base(name)) // Anything else has no target.
		}
		return target, true
	})
	switch {
	case !ok:
		return "", unix.ELOOP
	case strings.Contains(destination+resolved, "/"+whiteoutPrefix):
		return "", errWhiteoutName
	}
	return resolved, nil
}

// Resolve returns the absolute path that a name leads to, in a tree that is the root for its symlinks. lookUp returns
// the target at an absolute path, which is empty for anything but a symlink. Resolve fails where that does, and in a loop.
func Resolve(name string, lookUp func(name string) (target string, found bool)) (resolved string, ok bool) {
	resolved = "/"
	rest := strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		rest = rest[1:]
		switch target, found := lookUp(next); {
		case !found, links > maxSymlinks:
			return "", false
		case target == "":
			resolved = next
		default:
			links, rest = links+1, append(strings.Split(target, "/"), rest...)
			if path.IsAbs(target) {
				resolved = "/"
			}
		}
	}
	return resolved, true
}

// LeadsToDir reports whether a path is that of a directory, or of a symlink to one.
func (t *Tree) LeadsToDir(path string) bool {
	dir, err := t.openDir(path)
	if err == nil {
		unix.Close(dir.fd)
	}
	return err == nil
}

// placeOf returns the path in the tree for the name of a source's entry.
func (t *Tree) placeOf(name, destination string) string {
	kind, rest, _ := strings.Cut(name, "/")
	if kind == FileSource && !t.LeadsToDir(destination) {
		return rooted(destination)
	}
	return path.Join(destination, rooted(rest))
}

func (t *Tree) copyEntry(h *tar.Header, content io.Reader, destination string) error {
	if h.Typeflag == tar.TypeDir && h.Name == rooted(destination) { // A directory is copied by its content alone.
		dir, err := t.makeDir(h.Name)
		if err != nil {
			return err
		}
		return dir.close()
	}
	if err := t.count(); err != nil {
		return err
	}
	dir, name := path.Split(h.Name)
	parent, err := t.makeDir(dir)
	if err != nil {
		return err
	}
	switch isDir := hasDir(parent, name); {
	case strings.HasPrefix(name, whiteoutPrefix):
		err = errWhiteoutName
	case isDir && h.Typeflag != tar.TypeDir:
		err = errors.New("it would replace a directory")
	case !isDir && h.Typeflag == tar.TypeDir && t.LeadsToDir(h.Name): // A link such as /lib stays, and leads the content on.
	default:
		err = t.put(parent, name, h, content)
	}
	return errors.Join(err, parent.close())
}

// Send writes the sources that match some absolute patterns, for Copy. A source that is a symlink is followed.
func (t *Tree) Send(w io.Writer, patterns []string) error {
	return writeTar(w, isPortable, func(p *packer) error {
		for _, pattern := range patterns {
			sources, err := Glob(pattern, t.namesIn)
			if err != nil {
				return err
			}
			for _, source := range sources {
				clear(p.firstNames) // Another source may come to lie under the same names.
				if err := t.send(p, source); err != nil {
					return about(source, err)
				}
			}
		}
		return nil
	})
}

func (t *Tree) namesIn(path string) []string {
	dir, err := t.openDir(path)
	if err != nil {
		return nil
	}
	defer unix.Close(dir.fd)
	opened, names, _ := list(dir.fd, ".") // What cannot be listed matches nothing.
	opened.Close()
	return names
}

// Glob returns the paths that a Dockerfile's source stands for, given the sorted names in each directory.
// A pattern without a wildcard stands for itself, whether or not that exists.
func Glob(pattern string, namesIn func(dir string) []string) (paths []string, _ error) {
	if pattern = rooted(pattern); !strings.ContainsAny(pattern, "*?[") {
		return []string{pattern}, nil
	}
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, about(pattern, err)
	}
	dir, last := path.Split(pattern)
	dirs, err := Glob(dir, namesIn)
	for _, dir := range dirs {
		for _, name := range namesIn(dir) {
			if matches, _ := path.Match(last, name); matches || name == last { // The whole pattern is valid.
				paths = append(paths, path.Join(dir, name))
			}
		}
	}
	return paths, err
}

func (t *Tree) send(p *packer, source string) error {
	fd, err := t.open(source, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), source)
	defer f.Close()
	top := &node{parent: fd, name: ".", path: DirSource}
	if err := sys.Fstat(fd, &top.stat); err != nil {
		return err
	}
	switch top.kind() {
	case unix.S_IFDIR:
		if err := p.add(top); err != nil {
			return err
		}
		return walk(fd, ".", DirSource, func(n *node) (bool, error) { return true, p.add(n) })
	case unix.S_IFREG:
		top.path = path.Join(FileSource, path.Base(source))
		h := plainHeader(top)
		h.Typeflag, h.Size = tar.TypeReg, top.stat.Size
		if err := getExtended(fd, p.keeps, h); err != nil {
			return err
		}
		return p.write(h, f, &top.stat)
	}
	return errors.New("it is neither a file nor a directory")
}

// Repack adds the entries of an uncompressed archive to a tar of sources, as the content of a directory.
func Repack(sources *tar.Writer, archive io.Reader) error {
	return eachEntry(archive, func(theirs *tar.Header, content io.Reader) error {
		h := *theirs // An error names the entry as the archive does.
		h.Format, h.Name = tar.FormatPAX, path.Join(archiveSource, rooted(h.Name))
		switch {
		case h.Typeflag == tar.TypeLink:
			h.Linkname = path.Join(archiveSource, rooted(h.Linkname))
		case slices.Contains([]byte{tar.TypeGNUSparse, tar.TypeCont}, h.Typeflag):
			h.Typeflag = tar.TypeReg
		}
		if err := sources.WriteHeader(&h); err != nil {
			return fmt.Errorf("copy it: %w", err)
		}
		_, err := io.Copy(sources, content)
		return err
	})
}
