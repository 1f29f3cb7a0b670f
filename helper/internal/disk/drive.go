package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	mib       = 1 << 20
	blockSize = 4096
	// maxJournalMB bounds what an empty volume takes of the host.
	maxJournalMB = 16
	// hostReserve is what jobs must leave free of the host's file system.
	hostReserve = 16 * mib
)

// A Drive is a sparse file with an ext4 file system of one job's size. That works
// on any host file system, where quotas need the operator's help.
type Drive struct {
	SizeMB int64
	Image  *os.File
	// persistent is set if the drive must survive a crash, and so has a journal.
	persistent bool
	// starved is set once the host has lacked the room for the drive.
	starved bool
	// usedBefore and takenBefore are the bytes that the drive's files and its image had before the job.
	usedBefore, takenBefore int64
}

// margin is the drive's room past its limit.
func (d *Drive) margin() int64 { return sys.DiskMargin(d.SizeMB * mib) }

// Bytes returns the size of the file. Beside the job's bytes it has the inode tables,
// and what ext4 holds back for itself.
func (d *Drive) Bytes() int64 {
	size := d.SizeMB*mib + d.margin()
	size += size/31 + min(size/48, 16*mib) + 256<<10
	if d.persistent {
		size = max(size+(d.journalMB()+1)*mib, 17*mib/2) // mke2fs would give a smaller one no journal
	}
	return size &^ (blockSize - 1)
}

func (d *Drive) journalMB() int64 { return min(max(d.SizeMB/128, 4), maxJournalMB) }

// e2fsprogs runs one of that package's programs on an image, and returns what it printed.
func e2fsprogs(name, args string, image *os.File) (said string, _ error) {
	for _, path := range []string{"/usr/sbin/" + name, "/sbin/" + name} {
		cmd := exec.Command(path, strings.Fields(args+" /proc/self/fd/3")...)
		cmd.Env, cmd.ExtraFiles = []string{}, []*os.File{image}
		output, err := cmd.CombinedOutput()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			err = fmt.Errorf("%s: %w", name, err)
		}
		return strings.TrimSpace(string(output)), err
	}
	return "", fmt.Errorf("%s is not installed (it is in e2fsprogs)", name)
}

// Format makes an empty file system. That writes next to nothing, as a sparse file's tables read as zeros already.
func (d *Drive) Format() error { return d.formatFor(0, 0) }

// formatFor is Format with an owner for the root directory.
func (d *Drive) formatFor(uid, gid int) error {
	if err := d.Image.Truncate(d.Bytes()); err != nil {
		return err
	}
	journal := "-O ^has_journal,"
	if d.persistent {
		journal = fmt.Sprintf("-J size=%d -O ", d.journalMB())
	}
	said, err := e2fsprogs("mke2fs", fmt.Sprintf(`-q -F -t ext4 -b 4096 -I 256 -i 8192 -m 0 %s^resize_inode,sparse_super2
		-E nodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,root_owner=%d:%d`, journal, uid, gid), d.Image)
	if err != nil && said != "" {
		return fmt.Errorf("%w: %s", err, said)
	}
	return err
}

// CopyFrom makes the drive a copy of another, with the same holes.
func (d *Drive) CopyFrom(source *os.File) error {
	return errors.Join(CopyData(d.Image, 0, source), d.Image.Truncate(d.Bytes()))
}

// CopyData copies all but a file's holes to an offset of another.
func CopyData(target *os.File, offset int64, source *os.File) error {
	from, piece := int(source.Fd()), make([]byte, 128<<10)
	for at := int64(0); ; {
		start, err := sys.Seek(from, at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // only a hole is left
			return nil
		}
		hole, errHole := sys.Seek(from, start, unix.SEEK_HOLE)
		if err := errors.Join(err, errHole); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(io.NewOffsetWriter(target, offset+start), io.NewSectionReader(source, start, hole-start), piece); err != nil {
			return err
		}
		at = hole
	}
}

// A Fill is what a drive's file system says of itself.
type Fill struct{ UsedBytes, FreeBytes, FreeInodes int64 }

// Gauge reports whether the drive has reached its limit of blocks or inodes. It
// fails if the host has no room for what the job has written, since the job's
// own writes succeed all the same, into the page cache.
func (d *Drive) Gauge(f Fill) (full bool, err error) {
	taken, free, err := d.OnHost()
	if err != nil {
		return false, err
	}
	written := f.UsedBytes - d.usedBefore
	pending := max(written-(taken-d.takenBefore), 0)
	starved := written > mib && free-hostReserve < pending
	d.starved = d.starved || starved
	if starved || d.starved && !d.persistent { // A drive that lasts outlives the shortage.
		return false, hostFull("what the job writes")
	}
	return f.FreeBytes < d.margin() || f.FreeInodes == 0, nil
}

// OnHost returns the bytes that the file takes of the host's file system, and those that are free there.
func (d *Drive) OnHost() (taken, free int64, err error) {
	var host unix.Statfs_t
	var image unix.Stat_t
	fd := int(d.Image.Fd())
	err = errors.Join(sys.Fstatfs(fd, &host), sys.Fstat(fd, &image))
	return image.Blocks * 512, int64(host.Bavail) * host.Bsize, err
}

// hostRoom returns how many bytes jobs may still take of the file system that holds a file.
func hostRoom(file *os.File) int64 {
	var host unix.Statfs_t
	_ = sys.Fstatfs(int(file.Fd()), &host) // a file system that cannot say has no room
	return int64(host.Bavail)*host.Bsize - hostReserve
}

func hostFull(what string) *helperproto.Problem {
	return &helperproto.Problem{Message: "the host's disk has no room for " + what, Hint: helperproto.HostDiskHint, HostDisk: helperproto.DiskFull}
}

// WritesLost returns the Problem of a drive whose writes the host has refused.
func WritesLost(what string) *helperproto.Problem {
	return &helperproto.Problem{Message: "the host's disk was full or has failed, and writes to " + what + " were lost", Hint: helperproto.HostDiskHint, HostDisk: helperproto.DiskFailed}
}
