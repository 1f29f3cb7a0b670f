package blocks

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A file is a head with what that borrows, as the server has it open. Any goroutine may call its methods.
type file struct {
	dir  dir
	name string
	size int64
	// gaveBack is told of the bytes that the file no longer borrows, once that is on the disk.
	gaveBack func(bytes int64)

	// sealing is held for writing to replace the head, and for reading to use it.
	sealing sync.RWMutex
	head    *atomicfs.LockedFile
	// written counts the bytes that no sync has covered. A discard counts as one.
	written atomic.Int64
	// isBehind is set while the table lacks what a sync should have recorded.
	isBehind atomic.Bool

	// syncing is held during a sync. It guards failure, after which the head may lack what was written to it.
	syncing sync.Mutex
	failure error

	// mu guards the other fields. A write to a borrowed range holds it throughout.
	mu            sync.Mutex
	borrowed      extents
	borrowedBytes int64
	// unrecorded are the ranges that the table still has as borrowed, and hasRest says that the table has more than its base.
	unrecorded []extent
	hasRest    bool
}

// openFile fails with atomicfs.ErrLocked while another process has the file.
func openFile(d dir, name string, gaveBack func(int64)) (f *file, err error) {
	f = &file{dir: d, name: name, gaveBack: gaveBack}
	if f.head, err = atomicfs.TryLock(d.head(name), atomicfs.Exclusive|atomicfs.Writable|atomicfs.NoFollow); err != nil {
		return nil, err
	}
	if err := f.load(); err != nil {
		f.head.Unlock()
		return nil, err
	}
	return f, nil
}

func (f *file) load() error {
	if !f.isCurrent() { // The lock's last holder has sealed this head.
		return atomicfs.ErrLocked
	}
	head, err := f.head.Stat()
	if err != nil {
		return err
	}
	t, err := readTable(f.dir.table(f.name))
	if err != nil {
		return err
	}
	f.size, f.borrowed, f.hasRest = head.Size(), t.borrowed(), len(t.rest) > 0
	f.borrowedBytes = f.borrowed.bytes()
	f.written.Store(1) // A server that was killed may have left writes in the page cache.
	if newest, err := os.Stat(f.dir.layer(t.newest)); err == nil && os.SameFile(head, newest) {
		return f.replaceHead() // A seal was cut off before its last step.
	}
	return nil
}

// isCurrent reports whether the file's name still leads to it.
func (f *file) isCurrent() bool {
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	ours, errOurs := f.head.Stat()
	named, errNamed := os.Lstat(f.dir.head(f.name))
	return errOurs == nil && errNamed == nil && os.SameFile(ours, named)
}

func (f *file) close() {
	_ = f.sync() // Whoever cares has asked for a sync, and heard the error.
	f.head.Unlock()
}

// stat returns the bytes that the file has on the host, its own and those that it borrows.
func (f *file) stat() (size, taken int64, err error) {
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	var st unix.Stat_t
	err = sys.Fstat(int(f.head.Fd()), &st)
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.size, st.Blocks*512 + f.borrowedBytes, err
}

func (f *file) read(data []byte, offset int64) error {
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	f.mu.Lock()
	parts := f.borrowed.split(offset, offset+int64(len(data)))
	f.mu.Unlock()
	return f.dir.readParts(data, parts, f.head)
}

// readParts fills data with extents that follow one another. A gap is read from head or, if that is nil, as zeros.
func (d dir) readParts(data []byte, parts []extent, head io.ReaderAt) (err error) {
	for _, e := range parts {
		piece := data[e.Start-parts[0].Start:][:e.End-e.Start]
		switch {
		case e.Layer != 0:
			err = d.readLayer(e.Layer, piece, e.Start)
		case head != nil:
			_, err = head.ReadAt(piece, e.Start)
		default:
			clear(piece)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readLayer opens the layer for each read. That costs far less than the request does, and no chain can use up the descriptors.
func (d dir) readLayer(id layerID, data []byte, offset int64) error {
	fd, err := sys.Open(d.layer(id), unix.O_RDONLY|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return unix.EIO
	}
	defer unix.Close(fd)
	if n, err := sys.Pread(fd, data, offset); err != nil || n < len(data) {
		return unix.EIO
	}
	return nil
}

func (f *file) write(data []byte, offset int64) error {
	return f.change(offset, offset+int64(len(data)), func() error {
		const headStart = 1 << 20
		_, err := f.head.WriteAt(data, offset)
		if size := int64(len(data)); f.written.Add(size) >= headStart && size > blockSize { // The disk need not wait for the sync.
			_ = unix.SyncFileRange(int(f.head.Fd()), offset, size, unix.SYNC_FILE_RANGE_WRITE)
		}
		return err
	})
}

// allocate is fallocate(2), within the file's size.
func (f *file) allocate(mode uint32, offset, length int64) error {
	do := func() error {
		defer f.written.Add(1)
		return sys.Fallocate(int(f.head.Fd()), mode, offset, length)
	}
	if mode&^unix.FALLOC_FL_KEEP_SIZE != 0 { // The range will read as zeros.
		return f.change(offset, offset+length, do)
	}
	if offset < 0 || length < 0 || length > f.size-offset {
		return unix.EFBIG
	}
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	return do()
}

// change has do change a range of the head, which the file then no longer borrows.
func (f *file) change(start, end int64, do func() error) error {
	if start < 0 || end < start || end > f.size {
		return unix.EFBIG
	}
	if f.isBehind.Load() { // ext4 ignores some failed syncs, and would empty its journal of changes that a close then undoes.
		if err := f.sync(); err != nil {
			return err
		}
	}
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	f.mu.Lock()
	parts := slices.DeleteFunc(f.borrowed.split(roundDown(start), roundUp(end)), func(e extent) bool { return e.Layer == 0 })
	if len(parts) == 0 {
		f.mu.Unlock()
		return do()
	}
	defer f.mu.Unlock()
	if err := errors.Join(f.copyUp(roundDown(start), start), f.copyUp(end, roundUp(end))); err != nil {
		return err
	}
	if err := do(); err != nil {
		return err
	}
	for _, e := range parts {
		e.Layer = 0
		f.borrowed.set(e)
		f.borrowedBytes, f.unrecorded = f.borrowedBytes-(e.End-e.Start), append(f.unrecorded, e)
	}
	return nil
}

// copyUp gives the head a part of one block, if that is borrowed. The mutex must be held.
func (f *file) copyUp(start, end int64) error {
	parts := f.borrowed.split(start, end)
	if start == end || parts[0].Layer == 0 {
		return nil
	}
	data := make([]byte, end-start)
	if err := f.dir.readLayer(parts[0].Layer, data, start); err != nil {
		return err
	}
	_, err := f.head.WriteAt(data, start)
	return err
}

// sync returns once a power cut can undo no change that has returned.
func (f *file) sync() error {
	f.sealing.RLock()
	defer f.sealing.RUnlock()
	f.syncing.Lock()
	defer f.syncing.Unlock()
	f.mu.Lock()
	owned := slices.Clone(f.unrecorded)
	f.mu.Unlock()
	if err := f.syncHead(); err != nil || len(owned) == 0 { // The table may give a range up only once the head is sure to have it.
		return err
	}
	err := f.record(owned)
	f.isBehind.Store(err != nil)
	if err != nil {
		return err
	}
	f.mu.Lock()
	f.unrecorded, f.hasRest = slices.Clone(f.unrecorded[len(owned):]), true
	f.mu.Unlock()
	for _, e := range owned {
		f.gaveBack(e.End - e.Start)
	}
	return nil
}

// syncHead needs syncing, or sealing for writing.
func (f *file) syncHead() error {
	if f.failure == nil && f.written.Swap(0) > 0 {
		f.failure = sys.Fdatasync(int(f.head.Fd())) // The kernel tells of lost writes only once.
	}
	return f.failure
}

// forgive lets a new user of the file, who has checked its content, sync it again.
func (f *file) forgive() {
	f.syncing.Lock()
	defer f.syncing.Unlock()
	f.failure = nil
}

// record appends to the table. It writes over a record that a full disk has cut short.
func (f *file) record(owned []extent) error {
	t, err := os.OpenFile(f.dir.table(f.name), os.O_WRONLY, 0)
	if errors.Is(err, fs.ErrNotExist) { // The file has been removed.
		return nil
	}
	if err != nil {
		return err
	}
	defer t.Close()
	end, err := t.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if _, err := t.WriteAt(appendRecords(nil, owned...), end-end%recordSize); err != nil {
		return err
	}
	return sys.Fdatasync(int(t.Fd()))
}

// seal makes the head a layer, so that the base of the table describes the whole file as it is now. After a crash at any
// step the file is whole. The caller must hold a shared lock on the directory of the layers.
func (f *file) seal() error {
	if err := f.sync(); err != nil { // This does most of the waiting, while reads and writes go on.
		return err
	}
	f.sealing.Lock()
	defer f.sealing.Unlock()
	if err := f.syncHead(); err != nil {
		return err
	}
	t := table{newest: newLayerID()}
	own, err := f.own(t.newest)
	if err != nil || len(own) == 0 && len(f.unrecorded) == 0 && !f.hasRest {
		return err
	}
	after := (&table{base: f.borrowed.list(), rest: own}).borrowed()
	t.base = after.list()
	layer := f.dir.layer(t.newest)
	if err := os.Link(f.dir.head(f.name), layer); err != nil {
		return err
	}
	next, err := f.dir.draftHead(f.name, f.size) // This comes before the table, as it can fail for lack of room.
	if err == nil {
		err = atomicfs.Sync(f.dir.layers())
	}
	if err == nil {
		err = Replace(f.dir.table(f.name), t.encodeBase(), atomicfs.Synced)
	}
	if err != nil {
		next.Unlock()
		return errors.Join(err, os.Remove(layer))
	}
	f.mu.Lock()
	f.borrowed, f.borrowedBytes, f.unrecorded, f.hasRest = after, after.bytes(), nil, false
	f.mu.Unlock()
	f.isBehind.Store(false)
	f.gaveBack(f.slack(own))
	f.failure = f.useHead(next)
	return f.failure
}

// slack returns the room that the head has beyond its data, as from a fallocate. A layer has no use for that.
func (f *file) slack(own []extent) int64 {
	var st unix.Stat_t
	_ = sys.Fstat(int(f.head.Fd()), &st) // Without the size there is no slack.
	bytes := st.Blocks * 512
	for _, e := range own {
		bytes -= e.End - e.Start
	}
	return max(bytes, 0)
}

// own returns the ranges in which the head has data that counts. A file system may report some holes as data, which does no harm.
func (f *file) own(as layerID) (ranges []extent, _ error) {
	for fd, at := int(f.head.Fd()), int64(0); ; {
		start, err := sys.Seek(fd, at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // Only a hole is left.
			return ranges, nil
		}
		end, errHole := sys.Seek(fd, start, unix.SEEK_HOLE)
		if err := errors.Join(err, errHole); err != nil {
			return nil, err
		}
		at = roundUp(end)
		for _, e := range f.borrowed.split(roundDown(start), at) {
			if e.Layer == 0 {
				ranges = append(ranges, extent{e.Start, e.End, as})
			}
		}
	}
}

func (f *file) replaceHead() error {
	next, err := f.dir.draftHead(f.name, f.size)
	if err != nil {
		return err
	}
	return f.useHead(next)
}

// useHead writes to next from now on, also after an error, since the old head has become a layer.
func (f *file) useHead(next *atomicfs.LockedFile) error {
	old := f.head
	defer old.Unlock()
	f.head = next
	if err := atomicfs.Sync(string(f.dir)); err != nil { // No power cut may keep the new head, and lose the new table.
		return err
	}
	if err := os.Rename(next.Name(), f.dir.head(f.name)); err != nil {
		return err
	}
	return atomicfs.Sync(string(f.dir))
}

func newLayerID() layerID {
	var random [8]byte
	rand.Read(random[:])
	return layerID(binary.LittleEndian.Uint64(random[:]) | 1)
}
