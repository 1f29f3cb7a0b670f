// Package writeback finds out whether an ext4 file system has lost writes that it had accepted.
//
// A write succeeds once it is in memory. If the device refuses it later, only a sync says so, and a
// sync has to write everything out. ext4 also counts its warnings and errors, which costs
// nothing to read, so a sync is needed only after one of those counts has moved.
package writeback

import (
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Watch follows one mounted file system, and keeps it mounted.
type Watch struct {
	mu               sync.Mutex
	root             *os.File
	warnings, errors counter
	failure          error
}

// NewWatch starts to watch the file system on a device, and takes over its open root directory.
func NewWatch(device string, root *os.File) *Watch {
	counters := filepath.Join("/sys/fs/ext4", filepath.Base(device))
	return &Watch{root: root, warnings: openCounter(counters + "/warning_count"), errors: openCounter(counters + "/errors_count")}
}

// Err returns the first failure since NewWatch, if there has been one.
func (w *Watch) Err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A job can cause a warning without any I/O error. Where sysfs is missing, each call syncs.
	if w.failure == nil && (w.warnings.file == nil || w.warnings.moved()) {
		w.failure = sys.Syncfs(int(w.root.Fd()))
	}
	if w.failure == nil && w.errors.moved() {
		w.failure = unix.EIO
	}
	if w.failure == nil { // A journal that has failed is counted only at the next change.
		w.failure = Halted(w.root)
	}
	return w.failure
}

// Halted fails if an I/O error has stopped the file system of a directory. ext4 says so only to a
// change, so Halted asks for a change that has no effect.
func Halted(dir *os.File) error {
	err := unix.Fremovexattr(int(dir.Fd()), "user.absent")
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.EIO) {
		return err
	}
	return nil
}

// Close ends the watch, and closes the root directory.
func (w *Watch) Close() error {
	return errors.Join(w.root.Close(), w.warnings.file.Close(), w.errors.file.Close())
}

// A counter is a file of sysfs. Its file is nil if that cannot be opened.
type counter struct {
	file *os.File
	last [24]byte
}

func openCounter(path string) (c counter) {
	c.file, _ = os.Open(path)
	c.moved()
	return c
}

// moved reports whether the count has changed since the last call.
func (c *counter) moved() bool {
	before := c.last
	c.last = [len(before)]byte{}
	_, _ = sys.Pread(int(c.file.Fd()), c.last[:], 0) // a failure reads as no count
	return c.last != before
}
