package disk

import (
	"fmt"
	"path/filepath"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// vmDrivePath differs from the path of any volume, so that no request can make root mount what a guest has written.
func vmDrivePath(dir string, id helperproto.VolumeID) string {
	return filepath.Join(dir, string(id)+".drive")
}

// BlankVMDrive returns a drive that has the size of one from OpenVMDrive, and no file yet.
func BlankVMDrive(sizeMB int64) Drive { return Drive{SizeMB: sizeMB, persistent: true} }

// OpenVMDrive opens the drive in dir that holds a microVM's files from one boot to the next, and with create makes it
// first. Nobody else can open the drive until its Image is closed.
func OpenVMDrive(dir string, id helperproto.VolumeID, sizeMB int64, create bool) (d Drive, err error) {
	if err := checkVolumeID(id); err != nil {
		return d, err
	}
	d, path := BlankVMDrive(sizeMB), vmDrivePath(dir, id)
	if create {
		if err := createLasting(path, sizeMB, 0, 0); err != nil {
			return d, err
		}
	}
	if d.Image, err = lockImage(path); err != nil {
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

// RemoveVMDrive deletes a microVM's drive, if it is there.
func RemoveVMDrive(dir string, id helperproto.VolumeID) error {
	if err := checkVolumeID(id); err != nil {
		return err
	}
	return removeFiles(vmDrivePath(dir, id), vmDrivePath(dir, id)+draftSuffix)
}
