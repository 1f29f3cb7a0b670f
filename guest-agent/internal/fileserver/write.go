package fileserver

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/internal/tarcopy"
)

// newFileMode is narrowed by the umask, or by the directory's default ACL.
const newFileMode = 0o666

// write gives a file its new content only once all of that has come, and has found room.
// It replaces the file in one step, unless that would change more than the content. Then it writes into the file.
func (s *server) write() (wire.Message, error) {
	if strings.HasSuffix(s.at.path, "/") {
		return nil, unix.EISDIR
	}
	path, err := followLinks(s.at.path)
	if err != nil {
		return nil, err
	}
	dir, _ := split(path)
	if err := makeDirectories(dir); err != nil {
		return nil, err
	}
	flags := unix.O_WRONLY
	if s.Append {
		flags |= unix.O_APPEND | unix.O_CREAT
	}
	old, st, err := openRegular(s.at.path, flags) // The kernel judges this as it would a command's write.
	if err == nil && !s.Append {
		s.Room += st.Size
	}
	switch {
	case errors.Is(err, unix.ENOENT):
		err = s.replace(path, nil)
	case err != nil:
	case s.Append || !isReplaceable(dir, path, &st) || !s.HasAttributes && len(attributeNames(path)) > 0:
		defer old.Close()
		err = s.writeInto(old, dir)
	default:
		old.Close()
		err = s.replace(path, new(st.Mode&0o7777))
	}
	if err != nil {
		return nil, err
	}
	return s.at.describe(0)
}

// followLinks returns the path that a write to path would land at, which need not exist.
func followLinks(path string) (string, error) {
	const maxLinks = 40 // as in Linux
	for range maxLinks {
		target, isLink := readLink(path)
		if !isLink {
			return path, nil
		}
		if !filepath.IsAbs(target) {
			dir, _ := split(path)
			target = browse.Join(dir, target)
		}
		path = target
	}
	return "", unix.ELOOP
}

func readLink(path string) (target string, isLink bool) {
	target, err := os.Readlink(path)
	return target, err == nil
}

// isReplaceable reports whether a new file in dir could be all that the old one is.
func isReplaceable(dir, path string, old *unix.Stat_t) bool {
	var st unix.Stat_t
	return old.Nlink == 1 && int(old.Uid) == os.Geteuid() && int(old.Gid) == os.Getegid() &&
		sys.Stat(dir, &st) == nil && st.Dev == old.Dev && sys.Access(dir, unix.W_OK) == nil && (st.Mode&unix.S_ISGID == 0 || st.Gid == old.Gid) &&
		!hasAttribute(path, "system.posix_acl_access") && !hasAttribute(dir, "system.posix_acl_default")
}

func hasAttribute(path, name string) bool {
	_, err := sys.Getxattr(path, name, nil)
	return err == nil
}

// replace puts a new file at path. Unless the call names a mode, that gets exactly mode or, if that is nil, what a command's new file would.
func (s *server) replace(path string, mode *uint32) error {
	if s.HasMode {
		mode = new(uint32(s.Mode))
	}
	dir, name := split(path)
	parent, err := sys.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	var initial uint32 = newFileMode
	if mode != nil {
		initial = 0o600
	}
	draft, err := atomicfs.NewDraftWithMode(parent, tarcopy.DraftPrefix, initial)
	if err != nil {
		return err
	}
	defer draft.Close()
	if _, err := s.receive(draft); err != nil {
		return err
	}
	err = s.setAttributes(draft.FD())
	if err == nil && mode != nil {
		err = sys.Fchmod(draft.FD(), *mode)
	}
	if err := errors.Join(err, sys.Fsync(draft.FD())); err != nil {
		return err
	}
	if err := draft.Commit(name); err != nil {
		return err
	}
	return syncDirectory(dir)
}

func (s *server) receive(w io.Writer) (int64, error) {
	input, err := s.input()
	if err != nil {
		return 0, err
	}
	return copyInChunks(w, input)
}

// copyInChunks makes each write as large as a frame, so that a short append or a file of /proc gets a single one.
func copyInChunks(w io.Writer, r io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{w}, r, make([]byte, fileproto.DataChunk))
}

// writeInto gathers the data in a file without a name, reserves its room in the file, and only then copies it there.
func (s *server) writeInto(file *os.File, dir string) error {
	gathered, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		gathered, err = atomicfs.Unnamed(os.TempDir())
	}
	if err != nil {
		return err
	}
	defer gathered.Close()
	size, err := s.receive(gathered)
	if err != nil {
		return err
	}
	if err := s.reserve(file, size); err != nil {
		return err
	}
	if err := s.setAttributes(int(file.Fd())); err != nil {
		return err
	}
	if s.HasMode {
		if err := sys.Fchmod(int(file.Fd()), uint32(s.Mode)); err != nil {
			return err
		}
	}
	if _, err := copyInChunks(file, io.NewSectionReader(gathered, 0, size)); err != nil {
		return err
	}
	if !s.Append {
		if err := file.Truncate(size); err != nil {
			return err
		}
	}
	if err := file.Sync(); err != nil && !errors.Is(err, unix.EINVAL) { // A file of /proc has nothing to sync.
		return err
	}
	return syncDirectory(dir)
}

// reserve fails if the disk has no room for size bytes where they will be written.
func (s *server) reserve(file *os.File, size int64) (err error) {
	var offset int64
	if s.Append {
		if offset, err = file.Seek(0, io.SeekEnd); err != nil {
			return err
		}
	}
	if err := sys.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, size); errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return err
	}
	return nil // Not every file system reserves room, and none does for no bytes.
}

func (s *server) unpack() (wire.Message, error) {
	if err := makeDirectories(s.at.path); err != nil {
		return nil, err
	}
	input, err := s.input()
	if err != nil {
		return nil, err
	}
	if err := tarcopy.Unpack(input, s.at.path); err != nil {
		return nil, err
	}
	return done, syncWith(s.at.path, sys.Syncfs)
}
