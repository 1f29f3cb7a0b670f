package guestagent

import (
	"errors"
	"io"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/jail"
)

// workspace is the job's folder, and what it held when the job started.
type workspace struct {
	cell   *jail.Cell
	folder *fstree.Root
	// baseline is in the order of fstree.Compare. What was written here has the stamp that it got.
	baseline []fstree.Entry
	written  []fstree.Entry // the folders among that
	// filledAt is the clock that stamps files, read after the last was written.
	filledAt int64
}

func openWorkspace(cell *jail.Cell) (*workspace, error) {
	folder, err := fstree.OpenRoot(cell.Workspace)
	return &workspace{cell: cell, folder: folder}, err
}

func (w *workspace) add(e fstree.Entry, content io.Reader) (err error) {
	e.Stamp, err = w.folder.Create(&e, content)
	if w.baseline = append(w.baseline, e); e.Kind == fstree.Dir {
		if w.written = append(w.written, e); w.cell.Layered() && errors.Is(err, fs.ErrExist) {
			return nil // it came for its time
		}
	}
	return err
}

func (w *workspace) keep(entries []byte) (err error) {
	w.baseline, err = fstree.DecodeEntries(w.baseline, entries)
	return err
}

func (w *workspace) finish() error {
	if err := w.folder.SetFolderTimes(w.written); err != nil {
		return err
	}
	var now unix.Timespec
	err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now)
	w.filledAt = now.Nano()
	return err
}

// differs compares a file or symlink with what was at its path before. It calls
// flush before it reads a file, which may take long.
func (w *workspace) differs(before, now *fstree.Entry, flush func() error) bool {
	if before.Kind != now.Kind || before.Exec != now.Exec || before.Size != now.Size || before.Target != now.Target {
		return true
	}
	if now.Kind != fstree.File {
		return false
	}
	// An edit in the same tick as our own write leaves the stamp as it was.
	settled := w.filledAt
	if before.Stamp.CTime%int64(time.Second) == 0 {
		settled -= 2 * int64(time.Second) // a file system that counts in seconds
	}
	if before.Stamp == now.Stamp && before.Stamp.CTime < settled {
		return false
	}
	_ = flush() // the scan's next report sees any error again
	hash, err := w.folder.HashFile(now.Path)
	return err != nil || hash != before.Hash
}
