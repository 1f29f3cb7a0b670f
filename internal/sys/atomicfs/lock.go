package atomicfs

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// ErrLocked is the error of TryLock while another holds the lock.
const ErrLocked = unix.EWOULDBLOCK

// LockFlags are Shared or Exclusive, with any of the options.
type LockFlags int

// The kinds of lock, and the options.
const (
	Shared    LockFlags = 0
	Exclusive LockFlags = 1 << iota
	OrCreate            // makes an empty file if there is none
	Writable            // opens the file for writing too
	NoFollow            // refuses a symlink
)

// A LockedFile is an open file or directory with a flock(2) lock.
type LockedFile struct{ *os.File }

// Lock opens path, and waits for its lock.
func Lock(path string, flags LockFlags) (*LockedFile, error) {
	return lock(path, flags, sys.Flock)
}

// TryLock is Lock that does not wait. It fails with ErrLocked instead.
func TryLock(path string, flags LockFlags) (*LockedFile, error) {
	return lock(path, flags, func(fd, how int) error { return sys.Flock(fd, how|unix.LOCK_NB) })
}

// LockContext is Lock that gives up when ctx ends, and returns the cause of that.
// It polls, since a blocked flock cannot be cancelled.
func LockContext(ctx context.Context, path string, flags LockFlags) (*LockedFile, error) {
	return lock(path, flags, func(fd, how int) error {
		for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
			if err := sys.Flock(fd, how|unix.LOCK_NB); !errors.Is(err, ErrLocked) {
				return err
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
}

func lock(path string, flags LockFlags, flock func(fd, how int) error) (*LockedFile, error) {
	access, how := unix.O_RDONLY, unix.LOCK_SH
	if flags&Writable != 0 {
		access = unix.O_RDWR
	}
	if flags&OrCreate != 0 {
		access |= unix.O_CREAT
	}
	if flags&NoFollow != 0 {
		access |= unix.O_NOFOLLOW
	}
	if flags&Exclusive != 0 {
		how = unix.LOCK_EX
	}
	fd, err := sys.Open(path, access|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if err := flock(fd, how); err != nil {
		unix.Close(fd)
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			return nil, &fs.PathError{Op: "lock", Path: path, Err: errno}
		}
		return nil, err
	}
	return &LockedFile{os.NewFile(uintptr(fd), path)}, nil
}

// MakeExclusive turns a shared lock that nobody else has into an exclusive one.
func (l *LockedFile) MakeExclusive() error { return sys.Flock(int(l.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

// Unlock releases the lock and closes the file. It does nothing to a nil LockedFile.
//
// Closing alone would not do: a child that is between fork and exec holds a copy of every descriptor, and so of the lock.
func (l *LockedFile) Unlock() {
	if l != nil {
		_ = sys.Flock(int(l.Fd()), unix.LOCK_UN)
		l.Close()
	}
}

// Gone reports whether the file has lost the name that it was locked by, as when its last holder has removed it.
func (l *LockedFile) Gone() bool {
	var held, named unix.Stat_t
	if sys.Fstat(int(l.Fd()), &held) != nil || sys.Stat(l.Name(), &named) != nil {
		return true
	}
	return held.Dev != named.Dev || held.Ino != named.Ino
}

// DraftDir makes a locked directory in parent, whose name is prefix and some random letters. Its maker fills it, and
// then renames or removes it. If the maker dies or unlocks it before that, the directory is left to Sweep.
func DraftDir(parent, prefix string) (*LockedFile, error) {
	for {
		path := filepath.Join(parent, prefix+strings.ToLower(rand.Text()[:16]))
		if err := os.MkdirAll(path, 0o700); err != nil {
			return nil, err
		}
		switch dir, err := TryLock(path, Shared); {
		case errors.Is(err, ErrLocked), errors.Is(err, fs.ErrNotExist): // a Sweep came between the two calls
		case err != nil:
			return nil, err
		case dir.Gone():
			dir.Unlock()
		default:
			return dir, nil
		}
	}
}

// Sweep calls remove for each path in parent whose name starts with prefix, and which nobody has locked.
// What cannot be removed stays for the next Sweep.
func Sweep(parent, prefix string, remove func(path string) error) {
	entries, _ := os.ReadDir(parent) // there may be no such directory
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), prefix) || !e.IsDir() && !e.Type().IsRegular() { // Opening a FIFO would block.
			continue
		}
		if left, err := TryLock(filepath.Join(parent, e.Name()), Exclusive|NoFollow); err == nil {
			_ = remove(left.Name())
			left.Unlock()
		}
	}
}
