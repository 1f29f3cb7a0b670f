package helper

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// diskPrefix begins a disk's name, for the moment in which it has one.
const diskPrefix = "disk-"

// maxIdleBytes is the most that a disk that waits for its next job may take of the host's.
const maxIdleBytes = 64 * mib

// A disk is a jail's drive, mounted. Its file loses its name at once, so no job's data outlives a crash.
type disk struct {
	drive
	*loopFS
}

func newDisk(dir string, sizeMB int64) (_ *disk, err error) {
	d := &disk{drive: drive{sizeMB: sizeMB}}
	if d.image, err = os.CreateTemp(dir, diskPrefix); err != nil {
		return nil, err
	}
	if err = errors.Join(fstree.Remove(d.image.Name()), d.format()); err == nil { // another process's sweep may have been first
		d.loopFS, err = newLoopFS(d.image, scratchFS)
	}
	if err != nil {
		d.image.Close()
		return nil, err
	}
	if err := os.Remove(d.path() + "/lost+found"); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *disk) fill() (fill, error) {
	var fs unix.Statfs_t
	err := sys.Fstatfs(int(d.root.Fd()), &fs)
	return fill{int64(fs.Blocks-fs.Bfree) * fs.Bsize, int64(fs.Bavail) * fs.Bsize, int64(fs.Ffree)}, err
}

// full is gauge. It also fails if the disk has lost writes.
func (d *disk) full() (bool, error) {
	if d.writes.Err() != nil {
		if d.persistent {
			return false, writesLost("the workspace")
		}
		return false, writesLost("the job's disk")
	}
	f, err := d.fill()
	if err != nil {
		return false, err
	}
	return d.gauge(f)
}

// wipe deletes all that a job wrote, and reports whether the disk is worth keeping.
func (d *disk) wipe() bool {
	entries, err := os.ReadDir(d.path())
	for _, e := range entries {
		err = errors.Join(err, fstree.Remove(filepath.Join(d.path(), e.Name())))
	}
	var fs unix.Statfs_t
	taken, free, errHost := d.onHost()
	err = errors.Join(err, errHost, sys.Fstatfs(int(d.root.Fd()), &fs))
	// Beyond ext4's own ten, an inode in use is a deleted file that something still holds.
	sound := err == nil && !d.starved && d.writes.Err() == nil && fs.Files-fs.Ffree <= 10 && fs.Flags&unix.ST_RDONLY == 0
	return sound && taken <= maxIdleBytes && free > maxIdleDisks*maxIdleBytes
}

func (d *disk) close() {
	d.loopFS.close()
	d.image.Close()
}
