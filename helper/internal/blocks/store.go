package blocks

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// ErrNoServer is in the error of a call that needs FUSE, on a host without that.
var ErrNoServer = errors.New("this host has no FUSE, which copies of drives and live microVMs need")

// A Store is root's handle on the files of one directory. Its calls must not overlap with a Remove or a Create of the same name.
type Store struct {
	dir       dir
	collector collector

	mu sync.Mutex
	// mount is nil until the first call that needs a server.
	mount *serverMount
}

// NewStore returns a Store, which must be closed. It frees what a crash has left.
func NewStore(path string, log *slog.Logger) *Store {
	s := &Store{dir: dir(path), collector: collector{dir: dir(path), log: log}}
	s.collector.ask()
	return s
}

// Close returns once all that has been written is in the host's files. The caller must have closed the files first.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mount != nil {
		s.mount.close()
		s.mount.await()
		s.mount = nil
	}
	s.collector.finish()
}

// withServer calls use with a server that runs. It starts one if the last has died, or there has been none.
func (s *Store) withServer(use func(*serverMount) error) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mount != nil && !s.mount.works() {
		s.mount.close()
		s.mount = nil
	}
	if s.mount == nil {
		if s.mount, err = startServer(s.dir); err != nil {
			return err
		}
	}
	return use(s.mount)
}

// Create makes a file of zeros, whole or not at all. Unless nil, fill writes to it first.
func (s *Store) Create(name string, size int64, fill func(*os.File) error) error {
	return s.dir.create(name, size, &table{}, fill)
}

// Exists reports whether there is a file of that name.
func (s *Store) Exists(name string) bool {
	_, err := os.Lstat(s.dir.head(name))
	return err == nil
}

// IsShared reports whether a file has been copied, or is a copy. A write to it may then need room where it has data already.
func (s *Store) IsShared(name string) bool {
	_, err := os.Lstat(s.dir.table(name))
	return err == nil
}

// IsUnwritten reports whether nothing has been written to a file since it was made or copied.
func (s *Store) IsUnwritten(name string) bool {
	var st unix.Stat_t
	return sys.Lstat(s.dir.head(name), &st) == nil && st.Blocks == 0
}

// Remove deletes the files that are there. The room of what they alone have borrowed is freed soon after.
func (s *Store) Remove(names ...string) (err error) {
	for _, name := range names {
		if s.IsShared(name) {
			defer s.collector.ask()
		}
		err = errors.Join(err, s.dir.remove(name))
	}
	return err
}

// Open opens a file for reading and writing. It waits for any other server to let go of that, until ctx ends.
func (s *Store) Open(ctx context.Context, name string) (*os.File, error) {
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		f, err := s.open(name, unix.O_RDWR)
		if !errors.Is(err, atomicfs.ErrLocked) {
			return f, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Forgive lets the only user of an open file, who will check its content, sync it again after writes have been lost.
func Forgive(f *os.File) {
	_ = unix.IoctlSetInt(int(f.Fd()), forgiveRequest, 0) // A file without a server holds nothing against its users.
}

// Amend gives change a file that the caller has open, as its only user. If change succeeds and the host has room
// for all of its writes, they are made. Otherwise none is. Without FUSE it returns ErrNoServer.
func (s *Store) Amend(name string, change func(*os.File) error) error {
	if err := s.withServer(func(*serverMount) error { return nil }); err != nil {
		return err
	}
	f, err := s.open(name+amendmentMark+rand.Text(), unix.O_RDWR)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := change(f); err != nil {
		return err
	}
	return unix.IoctlSetInt(int(f.Fd()), commitRequest, 0)
}

// OpenSealed opens a file as it is now, for reading. No later write shows there. It shares its pages with every equal copy that is open so.
func (s *Store) OpenSealed(ctx context.Context, name string) (sealed *os.File, _ error) {
	err := s.withSealed(ctx, name, func(int64) (err error) {
		sealed, err = s.open(name+viewSuffix, unix.O_RDONLY)
		return err
	})
	return sealed, err
}

// open returns a file that is not in Go's poller, which would ask the server about it.
func (s *Store) open(name string, flags int) (*os.File, error) {
	root := -1
	err := s.withServer(func(m *serverMount) (err error) {
		root, err = unix.FcntlInt(m.root.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if errors.Is(err, ErrNoServer) && flags == unix.O_RDWR && !s.IsShared(name) { // The head is then the whole file.
		return os.OpenFile(s.dir.head(name), os.O_RDWR|unix.O_NOFOLLOW, 0)
	}
	if err != nil {
		return nil, err
	}
	defer unix.Close(root)
	fd, err := sys.Openat(root, name, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Bind returns a detached mount of a file that is open, by Open or OpenSealed.
func (s *Store) Bind(f *os.File) (fd int, _ error) {
	err := s.withServer(func(m *serverMount) (err error) {
		fd, err = m.bind(f.Name())
		return err
	})
	return fd, err
}

// withSealed seals a file, and calls use with its size while no collection can run.
func (s *Store) withSealed(ctx context.Context, name string, use func(size int64) error) error {
	if err := s.withServer(func(*serverMount) error { return nil }); err != nil {
		return err
	}
	f, err := s.Open(ctx, name)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.dir.layers(), 0o700); err != nil {
		return err
	}
	lock, err := atomicfs.Lock(s.dir.layers(), atomicfs.Shared)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	if err := unix.IoctlSetInt(int(f.Fd()), sealRequest, 0); err != nil {
		return fmt.Errorf("seal %s: %w", name, err)
	}
	return use(info.Size())
}

// Copy makes a file that has what another has at one instant, whole or not at all. The other may be in use.
func (s *Store) Copy(ctx context.Context, from, to string) error {
	return s.withSealed(ctx, from, func(size int64) error {
		t, err := readTable(s.dir.table(from))
		if err != nil {
			return err
		}
		return s.dir.create(to, size, &t, nil)
	})
}

// Borrowed returns the bytes that some files borrow. What several of them share counts once, and a whole copy as all that it has.
func (s *Store) Borrowed(names []string) (bytes int64, _ error) {
	var tables []string
	for _, name := range names {
		tables = append(tables, s.dir.table(name))
		var head unix.Stat_t
		if !s.IsShared(name) && sys.Lstat(s.dir.head(name), &head) == nil {
			bytes += head.Blocks * 512
		}
	}
	used, err := usageOf(tables)
	for _, ranges := range used {
		bytes += ranges.bytes()
	}
	return bytes, err
}

// OnHost returns the bytes that all files take of the host. It passes over those that go meanwhile.
func (s *Store) OnHost() (bytes int64) {
	for _, dir := range []string{string(s.dir), s.dir.layers()} {
		entries, _ := os.ReadDir(dir)
		for _, e := range entries {
			var st unix.Stat_t
			if sys.Lstat(filepath.Join(dir, e.Name()), &st) == nil {
				bytes += st.Blocks * 512
			}
		}
	}
	return bytes
}
