// Package disk makes and mounts ext4 file systems in files: the disks of jobs, the volumes of workspaces, and the layers of images.
package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// maxIdleBytes is the most room that an idle disk may take on the host.
const maxIdleBytes = 64 * mib

// A Disk is a jail's drive, mounted. Its file loses its name at once, so no job's data outlives a crash.
type Disk struct {
	Drive
	*loopFS
}

func newDisk(dir string, sizeMB int64) (*Disk, error) {
	file, err := atomicfs.Unnamed(dir)
	if err != nil {
		return nil, err
	}
	return diskIn(file, sizeMB)
}

// diskIn takes over an empty file, and makes a disk of it.
func diskIn(file *os.File, sizeMB int64) (_ *Disk, err error) {
	d := &Disk{Drive: Drive{SizeMB: sizeMB, Image: file}}
	if err = d.Format(); err == nil {
		d.loopFS, err = newLoopFS(d.Image, scratchFS)
	}
	if err != nil {
		d.Image.Close()
		return nil, err
	}
	if err := os.Remove(d.Path() + "/lost+found"); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *Disk) fill() (Fill, error) {
	var fs unix.Statfs_t
	err := sys.Fstatfs(int(d.root.Fd()), &fs)
	return Fill{int64(fs.Blocks-fs.Bfree) * fs.Bsize, int64(fs.Bavail) * fs.Bsize, int64(fs.Ffree)}, err
}

// Full reports whether the disk has reached its limit. It fails as Gauge does, and if the disk has lost writes.
func (d *Disk) Full() (bool, error) {
	if d.writes.Err() != nil || d.persistent && d.Image.Sync() != nil { // ext4 does not count a flush that has failed.
		if d.persistent {
			return false, WritesLost("the workspace")
		}
		return false, WritesLost("the job's disk")
	}
	f, err := d.fill()
	if err != nil {
		return false, err
	}
	return d.Gauge(f)
}

// wipe deletes all that a job wrote, and reports whether the disk is worth keeping.
func (d *Disk) wipe() bool {
	entries, err := os.ReadDir(d.Path())
	for _, e := range entries {
		err = errors.Join(err, fstree.Remove(filepath.Join(d.Path(), e.Name())))
	}
	var fs unix.Statfs_t
	taken, free, errHost := d.OnHost()
	err = errors.Join(err, errHost, sys.Fstatfs(int(d.root.Fd()), &fs))
	// Beyond ext4's own ten, an inode in use is a deleted file that something still holds.
	sound := err == nil && !d.starved && d.writes.Err() == nil && fs.Files-fs.Ffree <= 10 && fs.Flags&unix.ST_RDONLY == 0
	return sound && taken <= maxIdleBytes && free > maxIdleDisks*maxIdleBytes
}

func (d *Disk) close() {
	d.loopFS.close()
	d.Image.Close()
}

// maxIdleDisks bounds the disks that wait for a next job.
const maxIdleDisks = 16

// A Pool hands out empty disks. A disk that is used again has had every file
// deleted, so the next job shares with the last no more than two jobs do whose
// directories are on the host's file system.
type Pool struct {
	dir string

	mu    sync.Mutex
	idle  []*Disk // the longest idle first
	taken map[*Disk]bool
}

// NewPool finds out whether this host can make disks, by making one.
func NewPool(dir string) (*Pool, error) {
	trial, err := newDisk(dir, 1)
	if err != nil {
		return nil, err
	}
	trial.close()
	return &Pool{dir: dir, taken: map[*Disk]bool{}}, nil
}

// Take returns an empty disk, which the caller must Release.
func (p *Pool) Take(sizeMB int64) (*Disk, error) {
	d, err := p.find(sizeMB)
	if err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.taken[d] = true
	}
	return d, err
}

// OnHost returns the bytes that the disks which are in use take of the host's file system.
func (p *Pool) OnHost() (bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for d := range p.taken {
		taken, _, _ := d.OnHost() // A file that is open can be measured.
		bytes += taken
	}
	return bytes
}

func (p *Pool) find(sizeMB int64) (*Disk, error) {
	p.mu.Lock()
	for i, d := range slices.Backward(p.idle) {
		if d.SizeMB == sizeMB {
			p.idle = slices.Delete(p.idle, i, i+1)
			p.mu.Unlock()
			if d.writes.Err() == nil {
				return d, nil
			}
			d.close() // The disk wrote back its last job's deletions while the host was full.
			return p.find(sizeMB)
		}
	}
	p.mu.Unlock()
	d, err := newDisk(p.dir, sizeMB)
	if err != nil { // the idle ones may hold the room, or the loop devices
		p.Close()
		d, err = newDisk(p.dir, sizeMB)
	}
	if err != nil {
		return nil, fmt.Errorf("make the job's disk: %w", err)
	}
	return d, nil
}

// Release takes back a disk on which nothing runs any more.
func (p *Pool) Release(d *Disk) {
	p.mu.Lock()
	delete(p.taken, d)
	p.mu.Unlock()
	if d.wipe() {
		p.mu.Lock()
		p.idle, d = append(p.idle, d), nil
		if len(p.idle) > maxIdleDisks {
			p.idle, d = p.idle[1:], p.idle[0]
		}
		p.mu.Unlock()
	}
	if d != nil {
		d.close()
	}
}

// Close frees the idle disks. The Pool can still be used.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, d := range p.idle {
		d.close()
	}
	p.idle = nil
}
