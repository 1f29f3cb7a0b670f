package rootfs

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// tarVolumeLabel is GNU tar's type for an archive's label.
const tarVolumeLabel = 'V'

// Apply unpacks an uncompressed layer over what the tree has. It reads the layer to its end.
// With mustClose, the layer needs a tar's closing blocks, as no digest vouches for its length.
func (t *Tree) Apply(layer io.Reader, mustClose bool) error {
	clear(t.written)
	input := &endWatcher{Reader: layer}
	if err := eachEntry(input, t.applyEntry); err != nil {
		return err
	}
	if mustClose && input.ended { // archive/tar takes the end of its input for the end of the archive.
		return ErrTruncated
	}
	_, err := io.Copy(io.Discard, layer)
	return err
}

// An endWatcher notes that a read has found nothing left.
type endWatcher struct {
	io.Reader
	ended bool
}

func (w *endWatcher) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	w.ended = n == 0 && err != nil
	return n, err
}

// These are the errors of a tar that cannot be read.
var (
	ErrTruncated = errors.New("the archive is truncated")
	ErrCorrupt   = errors.New("the archive is corrupt")
)

// Explain puts the errors of archive/tar into a user's words.
func Explain(err error) error {
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return ErrTruncated
	case errors.Is(err, tar.ErrHeader), errors.Is(err, tar.ErrFieldTooLong):
		return fmt.Errorf("%w: it has an invalid header", ErrCorrupt)
	}
	return err
}

// eachEntry calls use for each entry of a tar that stands for a file.
func eachEntry(archive io.Reader, use func(*tar.Header, io.Reader) error) error {
	for r := tar.NewReader(archive); ; {
		switch h, err := r.Next(); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return Explain(err)
		case h.Typeflag == tar.TypeXGlobalHeader, h.Typeflag == tarVolumeLabel:
		default:
			if err := use(h, r); err != nil {
				return about(h.Name, Explain(err))
			}
		}
	}
}

func (t *Tree) applyEntry(h *tar.Header, content io.Reader) error {
	dir, name := path.Split(rooted(h.Name))
	switch {
	case name == "" && h.Typeflag == tar.TypeDir:
		return nil // the root stays root's
	case name == "":
		return errors.New("the root is not a directory")
	}
	if err := t.count(); err != nil {
		return err
	}
	if strings.HasPrefix(name, whiteoutPrefix) {
		return t.whiteout(dir, name)
	}
	parent, err := t.makeDir(dir)
	if err != nil {
		return err
	}
	if err = t.put(parent, name, h, content); err == nil {
		err = dropExtended(parent.fd, name, h)
	}
	return errors.Join(err, parent.close())
}

// put replaces whatever has the name. Only a directory merges with a directory.
func (t *Tree) put(parent *directory, name string, h *tar.Header, content io.Reader) error {
	t.written[t.placeID(parent, name)] = struct{}{}
	if h.Typeflag == tar.TypeLink {
		return t.link(parent, name, h.Linkname)
	}
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return fmt.Errorf("the owner %d:%d is out of range", h.Uid, h.Gid)
	}
	a := attributes{shown(h.Uid), shown(h.Gid), uint32(h.Mode & permissionBits), h.ModTime, h.Typeflag == tar.TypeSymlink}
	if h.Typeflag == tar.TypeDir && hasDir(parent, name) {
		return describe(parent, name, a, h)
	}
	err := t.remove(parent, name, everything, 0)
	if err != nil {
		return err
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		err = t.writeFile(parent, name, h.Size, content)
	case tar.TypeDir:
		err = sys.Mkdirat(parent.fd, name, 0o700)
	case tar.TypeSymlink:
		err = sys.Symlinkat(h.Linkname, parent.fd, name)
	case tar.TypeFifo:
		err = sys.Mknodat(parent.fd, name, unix.S_IFIFO|0o600, 0)
	case tar.TypeChar, tar.TypeBlock:
		return nil
	default:
		return fmt.Errorf("the entry has the unknown type %q", h.Typeflag)
	}
	if err != nil {
		return err
	}
	return describe(parent, name, a, h)
}

// describe gives a file its attributes. The extended ones come last, since a change of owner clears its capabilities.
func describe(parent *directory, name string, a attributes, h *tar.Header) error {
	if err := a.apply(parent.fd, name); err != nil {
		return err
	}
	return setExtended(parent.fd, name, h)
}

// shown returns the id that a sandbox has for an owner in a layer.
func shown(id int) int {
	if id >= IDs {
		return nobody
	}
	return id
}

func lstat(parent int, name string) (st unix.Stat_t, there bool) {
	err := sys.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW)
	return st, err == nil
}

func hasDir(parent *directory, name string) bool {
	st, there := lstat(parent.fd, name)
	return there && st.Mode&unix.S_IFMT == unix.S_IFDIR
}

func (t *Tree) writeFile(parent *directory, name string, size int64, content io.Reader) error {
	t.bytesLeft -= min(size, maxBytes+1)
	if t.bytesLeft < 0 {
		return fmt.Errorf("the layer's files have more than %d GiB", maxBytes>>30)
	}
	fd, err := sys.Openat(parent.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	_, err = fstree.WriteSparse(fd, name, content) // archive/tar does not say where a sparse file's holes were.
	return errors.Join(sys.WithoutPath(err), unix.Close(fd))
}

// link makes a hard link, which has its target's attributes.
func (t *Tree) link(parent *directory, name, target string) error {
	failed := func(err error) error { return fmt.Errorf("hard link to %w", about(target, err)) }
	targetDir, targetName := path.Split(rooted(target))
	from, err := t.openDir(targetDir)
	if err != nil {
		return failed(err)
	}
	defer unix.Close(from.fd)
	switch {
	case targetName == "" || hasDir(from, targetName):
		return failed(unix.EISDIR)
	case from.stat.Ino == parent.stat.Ino && targetName == name: // what tar writes for a file that it was given twice
		return nil
	}
	if err := t.remove(parent, name, everything, 0); err != nil {
		return err
	}
	err = sys.Linkat(from.fd, targetName, parent.fd, name, 0)
	if skippedDevice := errors.Is(err, unix.ENOENT) && t.wasWritten(from, targetName); err != nil && !skippedDevice {
		return failed(err)
	}
	return nil
}

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"

	// maxDepth is the depth of the longest path. Through symlinks, a layer can dig deeper.
	maxDepth = unix.PathMax / 2
)

var errWhiteoutName = errors.New("a layer cannot hold a file with such a name")

// A reach says what a removal takes.
type reach int

const (
	everything reach = iota
	// lowerLayers spares what the current layer wrote, so the order of its entries does not matter.
	lowerLayers
)

// whiteout applies a marker in the directory dir.
func (t *Tree) whiteout(dir, marker string) error {
	name := strings.TrimPrefix(marker, whiteoutPrefix)
	if name == "" || name == "." || name == ".." {
		return errors.New("the whiteout names no file")
	}
	parent, err := t.openDir(dir)
	if isAbsent(err) {
		return nil
	}
	if err != nil {
		return err
	}
	if marker == opaqueMarker {
		err = t.empty(parent, ".", lowerLayers, 0)
	} else {
		err = t.remove(parent, name, lowerLayers, 0)
	}
	return errors.Join(err, parent.close())
}

// remove deletes a name, if it is there, with what is beneath it. depth counts the levels that the removal has gone down.
func (t *Tree) remove(parent *directory, name string, r reach, depth int) error {
	spared := r == lowerLayers && t.wasWritten(parent, name)
	if !spared {
		switch err := sys.Unlinkat(parent.fd, name, 0); {
		case errors.Is(err, unix.ENOENT):
			return nil
		case !errors.Is(err, unix.EISDIR):
			return err
		}
	} else if !hasDir(parent, name) {
		return nil
	}
	if err := t.empty(parent, name, r, depth); err != nil || spared {
		return err
	}
	err := sys.Unlinkat(parent.fd, name, unix.AT_REMOVEDIR)
	if errors.Is(err, unix.ENOTEMPTY) {
		// The lower directory is gone, and what remains is implied by this layer's entries.
		return plainDir.apply(parent.fd, name)
	}
	return err
}

// empty deletes what is in a real directory, which keeps its time.
func (t *Tree) empty(parent *directory, name string, r reach, depth int) error {
	if depth > maxDepth {
		return unix.ENAMETOOLONG
	}
	dir, names, err := list(parent.fd, name)
	if err != nil {
		return err
	}
	defer dir.Close()
	opened := &directory{fd: int(dir.Fd())}
	if err := sys.Fstat(opened.fd, &opened.stat); err != nil {
		return err
	}
	for _, name := range names {
		if err := t.remove(opened, name, r, depth+1); err != nil {
			return err
		}
	}
	return setTime(opened.fd, ".", opened.stat.Mtim)
}
