package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// Copy makes a volume or a drive that has what another has now, and shares its blocks. Whatever writes to the other should be frozen,
// or the copy is as after a power cut. With memory, the copy of a microVM is saved too, or else has the files and is NotResumed. After an error, Remove clears up.
func (all *Volumes) Copy(from, to helperproto.VolumeID, memory bool) error {
	if err := errors.Join(checkVolumeID(from), checkVolumeID(to)); err != nil {
		return err
	}
	defer all.Making(to)()
	if !all.store.Exists(vmDriveName(from)) {
		return Explain(all.copyVolume(from, to), "the copy")
	}
	switch state, err := all.Saved(from); {
	case !memory:
		return all.CopyMachine(from, to, nil)
	case errors.Is(err, fs.ErrNotExist):
		return cmp.Or[error](all.CopyMachine(from, to, nil), &helperproto.Problem{Message: helperproto.NothingSaved, Hint: "leave the memory out", NotResumed: true})
	case err != nil:
		return err
	default:
		return all.CopyMachine(from, to, state)
	}
}

// Making has any Remove of an id wait until done. The daemon that asked for a copy may have died, and the next be clearing up.
func (all *Volumes) Making(id helperproto.VolumeID) (done func()) {
	made := make(chan struct{})
	all.making.Store(id, made)
	return func() {
		all.making.CompareAndDelete(id, made)
		close(made)
	}
}

// CopyMachine copies a microVM's drive. Unless state is nil it copies the memory too, and marks the copy as saved with that.
func (all *Volumes) CopyMachine(from, to helperproto.VolumeID, state []byte) error {
	if err := checkVolumeID(to); err != nil {
		return err
	}
	defer all.lock(from)()
	ctx, cancel := awaitUnmount()
	defer cancel()
	if err := all.store.Copy(ctx, vmDriveName(from), vmDriveName(to)); err != nil || state == nil {
		return Explain(err, "the copy")
	}
	if err := all.store.Copy(ctx, memoryName(from), memoryName(to)); err != nil {
		return Explain(err, "the copy")
	}
	return all.MarkSaved(to, state)
}

func (all *Volumes) copyVolume(from, to helperproto.VolumeID) error {
	defer all.lock(from)()
	if v, err := all.Join(from); err == nil {
		defer all.Release(v)
		if err := v.flush(); err != nil {
			return err
		}
		if v.staysReserved.Load() { // The copy takes that room away.
			defer v.allocateJournal()
		}
	}
	ctx, cancel := awaitUnmount()
	defer cancel()
	return all.store.Copy(ctx, volumeName(from), volumeName(to))
}

// flush writes all of a mounted volume to its file, and empties the journal, which each copy would otherwise replay into blocks of its own.
// FIFREEZE would do the same, but a volume that it has frozen stays so for good if this process dies.
func (v *Volume) flush() error {
	const checkpointJournal = 0x4004662b
	fd := int(v.root.Fd())
	if errors.Join(sys.Syncfs(fd), v.writes.Err()) != nil {
		return WritesLost("the volume")
	}
	_ = unix.IoctlSetPointerInt(fd, checkpointJournal, 0) // It takes Linux 5.14. A copy is right without it.
	return nil
}

// Borrowed returns the bytes of the host that some copies keep, together. It counts nothing that has been written to them.
func (all *Volumes) Borrowed(ids []helperproto.VolumeID) (int64, error) {
	var names []string
	for _, id := range ids {
		if err := checkVolumeID(id); err != nil {
			return 0, err
		}
		names = append(names, volumeName(id), vmDriveName(id), memoryName(id))
	}
	return all.store.Borrowed(names)
}

const fuseHint = "the operator can load the module fuse, and restart the helper"

// Explain gives a hint to the errors that the operator can mend. what is the thing that may have lacked room.
func Explain(err error, what string) error {
	switch {
	case errors.Is(err, blocks.ErrNoServer):
		return &helperproto.Problem{Message: err.Error(), Hint: fuseHint, CopyInstead: true}
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return hostFull(what)
	case errors.Is(err, unix.EIO):
		return &helperproto.Problem{Message: fmt.Sprint("the host's disk has failed: ", err), Hint: helperproto.HostDiskHint, HostDisk: helperproto.DiskFailed}
	}
	return err
}
