package fileserver

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/tarcopy"
)

func (s *server) mkdir() (wire.Message, error) {
	isNew := sys.Access(s.at.path, unix.F_OK) != nil
	err := makeDirectories(s.at.path)
	if errors.Is(err, unix.ENOTDIR) && !isNew {
		err = unix.EEXIST
	}
	if err == nil && isNew && s.HasMode {
		err = errors.Join(sys.Chmod(s.at.path, uint32(s.Mode)), syncDirectory(s.at.path))
	}
	if err != nil {
		return nil, err
	}
	return s.at.describe(0)
}

// makeDirectories is like os.MkdirAll, and syncs each name that it makes.
func makeDirectories(path string) error {
	var st unix.Stat_t
	err := sys.Stat(path+"/", &st)
	parent, name := split(path)
	if !errors.Is(err, unix.ENOENT) || name == "" || path == "." {
		return err
	}
	if err := makeDirectories(parent); err != nil {
		return err
	}
	if err := sys.Mkdir(path, 0o777); errors.Is(err, unix.EEXIST) { // Another process was first, or a symlink leads nowhere.
		return sys.Stat(path+"/", &st)
	} else if err != nil {
		return err
	}
	return syncDirectory(parent)
}

func syncDirectory(dir string) error { return syncWith(dir, sys.Fsync) }

// syncWith calls sync on a directory. A directory that can be written and not read is synced with everything else.
func syncWith(dir string, sync func(fd int) error) error {
	fd, err := sys.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EACCES) {
		unix.Sync()
		return nil
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := sync(fd); !errors.Is(err, unix.EINVAL) { // Some file systems have nothing to sync.
		return err
	}
	return nil
}

// checkName refuses what rm and mv would: a path that is missing, or that does not end in a name of its own.
func (at place) checkName() error {
	if _, name := split(at.path); name == "" || name == "." || name == ".." {
		return unix.EINVAL
	}
	return sys.Lstat(at.path, new(unix.Stat_t))
}

func (s *server) remove() (wire.Message, error) {
	if err := s.at.checkName(); err != nil {
		return nil, err
	}
	dir, _ := split(s.at.path)
	remove := os.Remove
	if s.Recursive {
		remove = os.RemoveAll
	}
	if err := remove(s.at.path); err != nil {
		return nil, err
	}
	return done, syncChanged(dir)
}

// syncChanged syncs a directory that a name has left. The path to it may have led through that name.
func syncChanged(dir string) error {
	if err := syncDirectory(dir); !errors.Is(err, unix.ENOENT) {
		return err
	}
	unix.Sync()
	return nil
}

func (s *server) move() (wire.Message, error) {
	if err := s.at.checkName(); err != nil {
		return nil, err
	}
	to := locate(s.To)
	fromDir, _ := split(s.at.path)
	toDir, _ := split(to.path)
	var st unix.Stat_t // The usual failures come before any directory is made.
	if err := sys.Lstat(s.at.path, &st); err != nil {
		return nil, err
	}
	if st.Mode&unix.S_IFMT == unix.S_IFDIR && strings.HasPrefix(filepath.Clean(to.path), filepath.Clean(s.at.path)+"/") {
		return nil, to.failure(unix.EINVAL)
	}
	if err := makeDirectories(toDir); err != nil {
		return nil, to.failure(err)
	}
	err := sys.Rename(s.at.path, to.path)
	switch {
	case errors.Is(err, unix.EXDEV):
		err = moveAcross(s.at, to)
	case err != nil && sys.Access(fromDir, unix.W_OK) == nil: // The kernel does not say which path it means.
		err = to.failure(err)
	}
	if err != nil {
		return nil, err
	}
	if err := errors.Join(syncChanged(toDir), syncChanged(fromDir)); err != nil {
		return nil, err
	}
	return to.describe(unix.O_NOFOLLOW)
}

// moveAcross moves to another file system. It removes the original only once a whole copy has its name.
func moveAcross(from, to place) error {
	fromDir, _ := split(from.path)
	if err := sys.Access(fromDir, unix.W_OK); err != nil {
		return err
	}
	toDir, _ := split(to.path)
	name := tarcopy.DraftPrefix + rand.Text()
	draft := browse.Join(toDir, name)
	defer func() { _ = fstree.Remove(draft) }() // It is there only after another error.
	archive, packed := io.Pipe()
	defer archive.Close()
	go func() {
		if err := tarcopy.Pack(packed, from.path, "top"); err != nil {
			packed.CloseWithError(from.failure(err))
		}
		packed.Close()
	}()
	err := tarcopy.UnpackAs(archive, toDir, name)
	if err == nil {
		err = syncWith(toDir, sys.Syncfs)
	}
	if err == nil {
		err = sys.Rename(draft, to.path)
	}
	if err == nil {
		err = syncDirectory(toDir)
	}
	if err != nil {
		return to.failure(err)
	}
	return os.RemoveAll(from.path)
}
