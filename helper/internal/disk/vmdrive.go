package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A live microVM has up to three files. Their names differ from that of any volume, so that no request can make root mount what a guest has written.
//
//	ID.drive    its files
//	ID.memory   its memory as it was last saved, which the next save builds on
//	ID.saved    all else that it takes to resume the guest. It is there only while the other two belong to one instant.

func vmDriveName(id helperproto.VolumeID) string { return string(id) + ".drive" }
func memoryName(id helperproto.VolumeID) string  { return string(id) + ".memory" }

func (all *Volumes) savedPath(id helperproto.VolumeID) string {
	return filepath.Join(all.dir, string(id)+".saved")
}

// BlankVMDrive returns a drive that has the size of one from OpenVMDrive, and no file yet.
func BlankVMDrive(sizeMB int64) Drive { return Drive{SizeMB: sizeMB, persistent: true} }

// OpenVMDrive opens the drive that holds a microVM's files from one boot to the next, and with create makes it
// first. Nobody else can open the drive until its Image is closed.
func (all *Volumes) OpenVMDrive(id helperproto.VolumeID, sizeMB int64, create bool) (d Drive, err error) {
	if err := checkVolumeID(id); err != nil {
		return d, err
	}
	d = BlankVMDrive(sizeMB)
	if create {
		defer all.Making(id)()
		if err := all.createLasting(vmDriveName(id), sizeMB, 0, 0); err != nil {
			return d, err
		}
	}
	if d.Image, err = all.lockImage(vmDriveName(id)); err != nil {
		return d, fmt.Errorf("drive %s: %w", id, err)
	}
	info, err := d.Image.Stat()
	if err == nil && info.Size() != d.Bytes() { // A guest that is restored from a snapshot knows the size already.
		err = fmt.Errorf("the drive %s was not made for %d MiB", id, sizeMB)
	}
	if err != nil {
		d.Image.Close()
	}
	return d, err
}

// Bind returns a detached mount of a microVM's drive or memory, which is open.
func (all *Volumes) Bind(f *os.File) (fd int, _ error) {
	fd, err := all.store.Bind(f)
	return fd, Explain(err, "")
}

// The methods below are for whoever has the drive open.

// NewMemory replaces any saved memory with zeros, and opens those for the first save.
func (all *Volumes) NewMemory(id helperproto.VolumeID, bytes int64) (*os.File, error) {
	if err := all.ForgetMemory(id); err != nil {
		return nil, err
	}
	if err := all.store.Create(memoryName(id), bytes, nil); err != nil {
		return nil, err
	}
	ctx, cancel := awaitUnmount()
	defer cancel()
	return all.store.Open(ctx, memoryName(id))
}

// OpenMemory opens saved memory twice: as it is now, for a guest to map, and for the next save to write over.
func (all *Volumes) OpenMemory(id helperproto.VolumeID) (sealed, next *os.File, err error) {
	ctx, cancel := awaitUnmount()
	defer cancel()
	if next, err = all.store.Open(ctx, memoryName(id)); err != nil {
		return nil, nil, err
	}
	if sealed, err = all.store.OpenSealed(ctx, memoryName(id)); err != nil {
		next.Close()
		return nil, nil, Explain(err, "the guest's memory")
	}
	return sealed, next, nil
}

// MarkSaved says that a drive and its memory, which have been synced, belong to one instant. state is the rest of that.
func (all *Volumes) MarkSaved(id helperproto.VolumeID, state []byte) error {
	return Explain(blocks.Replace(all.savedPath(id), state, atomicfs.Durable), "the guest's memory")
}

// Saved returns what MarkSaved was given. The error is fs.ErrNotExist if the drive has no memory that goes with it.
func (all *Volumes) Saved(id helperproto.VolumeID) ([]byte, error) {
	if err := checkVolumeID(id); err != nil {
		return nil, err
	}
	return os.ReadFile(all.savedPath(id))
}

// Unmark must come before any write to a drive whose memory is saved.
func (all *Volumes) Unmark(id helperproto.VolumeID) error {
	if _, err := os.Lstat(all.savedPath(id)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return atomicfs.Remove(all.savedPath(id))
}

// ForgetMemory leaves a drive with only its files.
func (all *Volumes) ForgetMemory(id helperproto.VolumeID) error {
	if err := checkVolumeID(id); err != nil {
		return err
	}
	if err := all.Unmark(id); err != nil {
		return err
	}
	_ = os.Remove(blocks.DraftOf(all.savedPath(id))) // Only a crash leaves one.
	return all.store.Remove(memoryName(id))
}
