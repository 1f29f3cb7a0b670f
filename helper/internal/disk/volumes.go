package disk

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// volumeLinger is how long a volume stays mounted for its next use, which keeps its cache too.
	volumeLinger = 30 * time.Second
	// unmountTimeout is how long a volume's previous mount gets to go.
	unmountTimeout = 20 * time.Second
)

func checkVolumeID(id helperproto.VolumeID) error {
	if len(id) < 16 || len(id) > 64 || strings.Trim(string(id), "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return fmt.Errorf("%.80q is no volume's id", id)
	}
	return nil
}

// A Volume is a drive that lasts, mounted. Its top is the daemon's if it has a workspace, and root's if it has what a jail has written to its image.
// Only root and the host's kernel ever write its file: no microVM gets it.
type Volume struct {
	id helperproto.VolumeID
	Disk
	found    superblock // as read before the mount
	store    *blocks.Store
	UID, GID int
	holders  int
	expiry   *time.Timer
	// isReserved says that the journal has been given its room, and staysReserved that it gets that again after each copy.
	isReserved, staysReserved atomic.Bool
}

// Volumes manages the volume files in one directory, and their mounts.
type Volumes struct {
	dir     string
	store   *blocks.Store
	log     *slog.Logger
	reserve reserve

	// locks are striped by id. They keep a volume's making, mounting and removal apart, and seldom hold up another's.
	locks   [64]sync.Mutex
	mu      sync.Mutex
	mounted map[helperproto.VolumeID]*Volume
	// making has a chan struct{} for each id that Making has been given.
	making sync.Map
}

// NewVolumes returns the volumes whose files are in dir.
func NewVolumes(dir string, log *slog.Logger) *Volumes {
	return &Volumes{dir: dir, store: blocks.NewStore(dir, log), log: log, mounted: map[helperproto.VolumeID]*Volume{}}
}

// State returns what the daemon should know of a volume that it opens.
func (all *Volumes) State(v *Volume) helperproto.VolumeState {
	return helperproto.VolumeState{HostRoom: hostRoom(v.Image), LastErrors: all.lastErrors(v.id)}
}

// volumeName returns the name of a volume's file.
func volumeName(id helperproto.VolumeID) string { return string(id) + ".ext4" }

func (all *Volumes) lock(id helperproto.VolumeID) (unlock func()) {
	mu := &all.locks[(int(id[0])*37+int(id[1]))%len(all.locks)]
	mu.Lock()
	return mu.Unlock
}

// Create makes an empty volume, whole or not at all.
func (all *Volumes) Create(id helperproto.VolumeID, sizeMB int64, uid, gid int) error {
	if err := checkVolumeID(id); err != nil {
		return err
	}
	defer all.lock(id)()
	return all.createLasting(volumeName(id), sizeMB, uid, gid)
}

// createLasting makes the file of an empty drive that has a journal, whole or not at all.
func (all *Volumes) createLasting(name string, sizeMB int64, uid, gid int) error {
	d := Drive{SizeMB: sizeMB, persistent: true}
	return all.store.Create(name, d.Bytes(), func(image *os.File) error {
		if hostRoom(image) < d.journalMB()*mib {
			return hostFull("another workspace or sandbox")
		}
		d.Image = image
		return d.formatFor(uid, gid)
	})
}

// Join holds a volume that the daemon has open. It never mounts one: a daemon that got it from
// an earlier helper would be waiting for itself to let go.
func (all *Volumes) Join(id helperproto.VolumeID) (*Volume, error) {
	if err := checkVolumeID(id); err != nil {
		return nil, err
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	v := all.mounted[id]
	if v == nil {
		return nil, &helperproto.Problem{Message: fmt.Sprintf("the volume %s is not open", id), Reopen: true}
	}
	v.holders++
	return v, nil
}

// Hold returns a volume that stays mounted until Release. It keeps an existing mount that has had no I/O error.
func (all *Volumes) Hold(id helperproto.VolumeID) (*Volume, error) {
	if err := checkVolumeID(id); err != nil {
		return nil, err
	}
	defer all.lock(id)()
	defer all.reserve.take(all.dir)
	if v, err := all.Join(id); err == nil {
		failure := v.writes.Err()
		if failure == nil {
			return v, nil
		}
		all.recordErrors(id, failure)
		if err := v.cutOff(); err != nil {
			all.log.Warn("the repair of a volume has to wait for those who hold it", "volume", id, "cause", err)
		}
		all.unmount(id, true)
		all.Release(v)
	}
	v, err := all.mount(id)
	if err != nil {
		return nil, err
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	all.mounted[id] = v
	return v, nil
}

// mount mounts a volume, after repairing it if it was not unmounted cleanly.
func (all *Volumes) mount(id helperproto.VolumeID) (*Volume, error) {
	v, err := all.lockVolume(id)
	if err != nil {
		return nil, fmt.Errorf("volume %s: %w", id, err)
	}
	// A new copy of a mounted volume has a journal to replay too, and has lost no write.
	if (!v.found.needsReplay() || all.store.IsUnwritten(volumeName(id))) && !v.found.hasErrors() {
		return v, v.attach()
	}
	if v, err = all.repair(v); err != nil {
		return nil, &helperproto.Problem{
			Message: fmt.Sprintf("the host's disk is full or has failed, and the volume %s cannot be repaired until that is mended: %v", id, err),
			Hint:    helperproto.HostDiskHint, HostDisk: helperproto.DiskFailed,
		}
	}
	return v, nil
}

// lockVolume opens a volume's file, once nothing has it mounted: two mounts of one file would wreck it.
// The loop device shares the lock, and so keeps it for as long as anything has the file system, a dead helper's jobs too.
func (all *Volumes) lockVolume(id helperproto.VolumeID) (*Volume, error) {
	image, err := all.lockImage(volumeName(id))
	if err != nil {
		return nil, err
	}
	v := &Volume{id: id, store: all.store, Disk: Disk{Drive: Drive{Image: image, persistent: true}}, holders: 1}
	if v.found, err = readSuperblock(v.Image); err != nil {
		v.Image.Close()
		return nil, err
	}
	return v, nil
}

// lockImage opens a drive's file once its last user has gone. The lock ends with the last descriptor, and so outlasts a Close while a loop device has one.
func (all *Volumes) lockImage(name string) (*os.File, error) {
	ctx, cancel := awaitUnmount()
	defer cancel()
	image, err := all.store.Open(ctx, name)
	if errors.Is(err, blocks.ErrNoServer) {
		return nil, &helperproto.Problem{Message: err.Error(), Hint: fuseHint}
	}
	if err != nil {
		return nil, err
	}
	for sys.Flock(int(image.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		if ctx.Err() != nil {
			image.Close()
			return nil, context.Cause(ctx)
		}
		time.Sleep(time.Millisecond)
	}
	blocks.Forgive(image)
	return image, nil
}

func awaitUnmount() (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(context.Background(), unmountTimeout, errors.New("it is still mounted for an earlier job or call"))
}

// attach mounts a locked volume, and after an error closes it.
func (v *Volume) attach() (err error) {
	options := persistentFS
	if v.found.hasJournal() { // Every volume has one, but those of 1 or 2 MiB in the store's format 1.
		options = journalledFS
	}
	if v.loopFS, err = newLoopFS(v.Image, options); err != nil {
		v.Image.Close()
		return err
	}
	var root unix.Stat_t
	if err := sys.Fstat(int(v.root.Fd()), &root); err != nil {
		v.close()
		return err
	}
	v.UID, v.GID = int(root.Uid), int(root.Gid)
	// mke2fs and e2fsck make this directory for root alone. It stays only if it has files.
	orphans := v.Path() + "/" + helperproto.LostAndFound
	if errors.Is(sys.Rmdir(orphans), unix.ENOTEMPTY) {
		_ = os.Lchown(orphans, v.UID, v.GID)
	}
	return nil
}

// AsDisk returns a Disk that gauges what is written to the volume from now on.
func (v *Volume) AsDisk() (*Disk, error) {
	d := new(v.Disk)
	f, errFill := d.fill()
	taken, _, errHost := d.OnHost()
	d.usedBefore, d.takenBefore = f.UsedBytes, taken
	return d, errors.Join(errFill, errHost)
}

// Release undoes Hold or Join. v may be nil.
func (all *Volumes) Release(v *Volume) {
	if v == nil {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	switch v.holders--; {
	case v.holders > 0:
	case all.mounted[v.id] != v: // The volume has been removed, or cut off.
		go v.close()
	case v.expiry == nil:
		v.expiry = time.AfterFunc(volumeLinger, func() { all.unmount(v.id, false) })
	default:
		v.expiry.Reset(volumeLinger)
	}
}

// unmount closes a volume if it is idle. With forget, a volume that is held is closed by its last holder.
func (all *Volumes) unmount(id helperproto.VolumeID, forget bool) {
	all.mu.Lock()
	v := all.mounted[id]
	idle := v != nil && v.holders == 0
	if idle || forget {
		delete(all.mounted, id)
	}
	all.mu.Unlock()
	if idle {
		v.close()
	}
}

// Remove deletes a volume or a microVM's drive, if it is there.
func (all *Volumes) Remove(id helperproto.VolumeID) error {
	if made, isMaking := all.making.Load(id); isMaking {
		<-made.(chan struct{})
	}
	if err := all.ForgetMemory(id); err != nil {
		return err
	}
	defer all.lock(id)()
	if err := errors.Join(all.store.Remove(volumeName(id), vmDriveName(id)), removeFile(all.errorsPath(id))); err != nil {
		return err
	}
	all.unmount(id, true)
	return nil
}

// Close unmounts the idle volumes, and frees the reserve.
func (all *Volumes) Close() {
	all.mu.Lock()
	ids := slices.Collect(maps.Keys(all.mounted))
	all.mu.Unlock()
	for _, id := range ids {
		all.unmount(id, false)
	}
	all.reserve.spend()()
	all.store.Close()
}

// OnHost returns the bytes that all volumes and drives take of the host.
func (all *Volumes) OnHost() int64 { return all.store.OnHost() }

// removeFile removes a file if it is there.
func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
