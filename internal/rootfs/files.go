package rootfs

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// maxTextBytes bounds a file that is read whole, by a guest agent that is outside its sandbox's limits.
const maxTextBytes = 1 << 20

// Text returns the content of a regular file, or "" if the path leads to none on the tree's own mount.
func (t *Tree) Text(path string) (string, error) {
	fd, err := t.open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if isAbsent(err) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ENXIO) {
		return "", nil
	}
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	f := os.NewFile(uintptr(fd), path)
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", err
	}
	text, err := io.ReadAll(io.LimitReader(f, maxTextBytes+1))
	if len(text) > maxTextBytes {
		return "", fmt.Errorf("%s: it is larger than %d MiB", path, maxTextBytes>>20)
	}
	return string(text), err
}

// Has reports whether a path leads to anything.
func (t *Tree) Has(path string) bool {
	fd, err := t.open(path, unix.O_PATH)
	if err == nil {
		unix.Close(fd)
	}
	return err == nil
}

// PutFile makes a file of root's, in place of whatever is at its path.
func (t *Tree) PutFile(path, text string) error {
	return t.putOwn(path, &tar.Header{Typeflag: tar.TypeReg, Mode: 0o644, Size: int64(len(text))}, text)
}

// PutLink is like PutFile, for a symlink.
func (t *Tree) PutLink(path, target string) error {
	return t.putOwn(path, &tar.Header{Typeflag: tar.TypeSymlink, Linkname: target}, "")
}

// PutDir is like PutFile, for a directory. One that is there already stays as it is.
func (t *Tree) PutDir(path string, mode int64) error {
	return t.putOwn(path, &tar.Header{Typeflag: tar.TypeDir, Mode: mode}, "")
}

func (t *Tree) putOwn(at string, h *tar.Header, content string) error {
	dir, name := path.Split(rooted(at))
	parent, err := t.makeDir(dir)
	switch {
	case err != nil:
	case h.Typeflag == tar.TypeDir && hasDir(parent, name):
		unix.Close(parent.fd)
	default:
		h.ModTime = fixedTime
		err = errors.Join(t.put(parent, name, h, strings.NewReader(content)), parent.close())
	}
	if err != nil {
		return about(at, err)
	}
	return nil
}
