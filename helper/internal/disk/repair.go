package disk

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A volume's file is sparse, so the host can refuse a write long after a job has made it. The
// volume then halts, as after a power cut, and its next use repairs it. On a full host that takes two
// precautions: each volume has room for its journal, and the helper holds room for one repair.

// A superblock has the fields of ext4's that say how a volume was left, and where its journal is.
type superblock struct {
	_            [0x3a]byte
	State        uint16
	_            [0x5c - 0x3c]byte
	Compatible   uint32
	Incompatible uint32
	_            [0x10c - 0x64]byte
	// The fields below are a copy of the root of the journal's extent tree.
	_       uint16
	Extents uint16
	_       uint16
	Depth   uint16
	_       uint32
	Journal [4]struct {
		_      uint32
		Blocks uint16
		High   uint16
		Low    uint32
	}
}

func readSuperblock(image *os.File) (s superblock, err error) {
	const at, size = 1024, 1024
	err = binary.Read(io.NewSectionReader(image, at, size), binary.LittleEndian, &s)
	return s, err
}

func (s *superblock) hasErrors() bool   { return s.State&0x2 != 0 }
func (s *superblock) hasJournal() bool  { return s.Compatible&0x4 != 0 }
func (s *superblock) needsReplay() bool { return s.Incompatible&0x4 != 0 }

// ReserveJournal lets files be read and removed on a full host: both write to the journal, and
// otherwise only to blocks that the volume has already. A volume works without it.
func (v *Volume) ReserveJournal() {
	v.staysReserved.Store(true)
	v.reserveOnce()
}

func (v *Volume) reserveOnce() {
	if !v.isReserved.Swap(true) {
		v.allocateJournal()
	}
}

// ReserveJournalIfUsed is ReserveJournal for a volume that holds more than the journal would take.
// A thousand sandboxes with a few files each would otherwise take 16 GiB, and so would a thousand forks.
func (v *Volume) ReserveJournalIfUsed() {
	if f, err := v.fill(); err == nil && f.UsedBytes > maxJournalMB*mib && !v.store.IsShared(volumeName(v.id)) {
		v.reserveOnce()
	}
}

func (v *Volume) allocateJournal() {
	s, image := &v.found, v.Image
	if s.Depth != 0 {
		return
	}
	if v.store.IsShared(volumeName(v.id)) { // It has no block of its own yet, and a mount writes to the superblock.
		_ = sys.Fallocate(int(image.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 16*blockSize)
	}
	for _, extent := range s.Journal[:min(int(s.Extents), len(s.Journal))] {
		start, length := (int64(extent.High)<<32|int64(extent.Low))*blockSize, int64(extent.Blocks)*blockSize
		if hostRoom(image) > length {
			_ = sys.Fallocate(int(image.Fd()), unix.FALLOC_FL_KEEP_SIZE, start, length)
		}
	}
}

// repairRoom holds the metadata of a whole journal.
const repairRoom = maxJournalMB * mib

// A reserve is room on the host that the helper keeps for a repair, in a file without a name.
type reserve struct {
	mu   sync.Mutex
	file *os.File
}

// take allocates the reserve in dir, unless it is held already or cannot be had now.
func (r *reserve) take(dir string) {
	if !r.mu.TryLock() { // a repair is using the room
		return
	}
	defer r.mu.Unlock()
	if r.file != nil {
		return
	}
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return
	}
	if hostRoom(file)+hostReserve < repairRoom || sys.Fallocate(int(file.Fd()), 0, 0, repairRoom) != nil {
		file.Close()
		return
	}
	r.file = file
}

// spend gives the room to the host, and keeps other repairs waiting until done is called.
func (r *reserve) spend() (done func()) {
	r.mu.Lock()
	if r.file != nil {
		// ext4 hands out freed blocks only once their release is on the disk.
		_ = errors.Join(r.file.Truncate(0), r.file.Sync(), r.file.Close())
		r.file = nil
	}
	return r.mu.Unlock
}

// errorsPath returns an empty file beside a volume. Its time is when the volume's latest I/O errors were found.
func (all *Volumes) errorsPath(id helperproto.VolumeID) string {
	return filepath.Join(all.dir, volumeName(id)+".errors")
}

func (all *Volumes) recordErrors(id helperproto.VolumeID, cause any) {
	all.log.Error("a volume has had I/O errors, and is being repaired", "volume", id, "cause", cause)
	_ = os.WriteFile(all.errorsPath(id), nil, 0o600) // the log has it anyway
}

// lastErrors returns when I/O errors were last found on a volume, or the zero time.
func (all *Volumes) lastErrors(id helperproto.VolumeID) time.Time {
	info, err := os.Stat(all.errorsPath(id))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// repair takes a locked volume that was not unmounted cleanly, and returns it mounted.
func (all *Volumes) repair(v *Volume) (_ *Volume, err error) {
	defer all.reserve.spend()()
	// The kernel replays the journal, and keeps it if that fails. e2fsck would go on without it.
	replayErr := v.attach()
	if replayErr == nil {
		v.close()
	}
	if v, err = all.lockVolume(v.id); err != nil {
		return nil, err
	}
	if err := all.check(v, replayErr); err != nil {
		v.Image.Close()
		return nil, err
	}
	if err := v.attach(); err != nil {
		return nil, err
	}
	v.trim()
	return v, nil
}

// check runs e2fsck on a locked volume, if that needs it. The host must never refuse e2fsck a write: it would go on, and wreck even a sound file system.
func (all *Volumes) check(v *Volume, replayErr error) error {
	id := v.id
	switch {
	case errors.Is(replayErr, unix.EIO), errors.Is(replayErr, unix.ENOSPC), replayErr != nil && hostRoom(v.Image) < 4*repairRoom:
		return replayErr
	case replayErr == nil && !v.found.hasErrors(): // the host had only crashed
		return nil
	}
	all.recordErrors(id, "ext4 has marked it as having errors")
	var report string
	mend := func(image *os.File) (err error) {
		report, err = e2fsck(image)
		return err
	}
	err := all.store.Amend(volumeName(id), mend)
	if errors.Is(err, blocks.ErrNoServer) {
		err = v.amendInCache(mend)
	}
	if err != nil {
		all.log.Error("cannot repair a volume", "volume", id, "cause", err, "e2fsck", report)
		return err
	}
	all.log.Info("repaired a volume", "volume", id, "e2fsck", report)
	return nil
}

// e2fsck repeats that program until it finds nothing, and returns the end of what it has said. One pass can leave
// a block that is in use marked as free, and a trim would then erase that. It leaves sound extent trees as they are.
func e2fsck(image *os.File) (report string, err error) {
	const passes, corrected, uncorrected = 5, 1, 4
	for range passes {
		var said string
		said, err = e2fsprogs("e2fsck", "-f -y -E no_optimize_extents", image)
		report += said + "\n"
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode()&^(corrected|uncorrected) != 0 {
			break
		}
	}
	return report[max(len(report)-2000, 0):], err
}

// amendInCache serves a host without FUSE. The cache of a loop device takes every write, and only a sync fails, so a change can be half made.
// That harms no file of a volume that has only halted: there e2fsck frees orphans, and adds lost+found to a top that has few entries.
func (v *Volume) amendInCache(change func(*os.File) error) error {
	if v.found.needsReplay() && hostRoom(v.Image) < 4*repairRoom { // e2fsck empties a journal even if it has failed to replay that.
		return unix.ENOSPC
	}
	loop, err := attachLoop(v.Image)
	if err != nil {
		return err
	}
	defer loop.Close()
	return errors.Join(change(loop), loop.Sync())
}

// trim gives the host back the room of the writes that a halt has undone.
func (fs *loopFS) trim() {
	const fitrim = 0xc0185879
	whole := struct{ start, length, least uint64 }{length: math.MaxUint64}
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, fs.root.Fd(), fitrim, uintptr(unsafe.Pointer(&whole))) // not every host's file system can take room back
}

// cutOff separates a volume's mount from its file for good, so that the file can be mounted anew while
// others still hold the old mount. They get EIO from now on.
func (v *Volume) cutOff() error {
	const shutdown, withoutFlushing = 0x8004587d, 2
	if err := unix.IoctlSetPointerInt(int(v.root.Fd()), shutdown, withoutFlushing); err != nil {
		return err
	}
	loop, err := os.Open(v.device)
	if err != nil {
		return err
	}
	defer loop.Close()
	status, err := unix.IoctlLoopGetStatus64(int(loop.Fd()))
	if err != nil {
		return err
	}
	// Even a file system that is shut down writes when it is unmounted. A device that starts at its file's end has no blocks.
	info, err := v.Image.Stat()
	if err != nil {
		return err
	}
	status.Offset = uint64(info.Size())
	if err := unix.IoctlLoopSetStatus64(int(loop.Fd()), status); err != nil {
		return err
	}
	return sys.Flock(int(v.Image.Fd()), unix.LOCK_UN)
}
