package disk

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

const directories = 40

// setRoom leaves a tmpfs so many free blocks.
func setRoom(dir string, room uint64) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return err
	}
	return unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("size=", (fs.Blocks-fs.Bfree+room)*uint64(fs.Bsize)))
}

// use mounts a volume for one call.
func (all *Volumes) use(id helperproto.VolumeID, call func(top string) error) error {
	v, err := all.Hold(id)
	if err != nil {
		return err
	}
	defer all.unmount(id, false)
	defer all.Release(v)
	return call(v.Path())
}

// createHalted makes a volume with files, and marks it as having errors.
func (all *Volumes) createHalted(id helperproto.VolumeID) error {
	err := errors.Join(all.Create(id, 64, 0, 0), all.use(id, func(top string) (err error) {
		for i := range directories {
			dir := fmt.Sprint(top, "/", i)
			err = errors.Join(err, os.Mkdir(dir, 0o700), os.WriteFile(dir+"/file", fmt.Append(nil, i), 0o600))
		}
		return err
	}))
	head := filepath.Join(all.dir, volumeName(id))
	return errors.Join(err, exec.Command("flock", head, "debugfs", "-w", "-R", "ssv state 3", head).Run())
}

func (all *Volumes) isSound(id helperproto.VolumeID) error {
	v, err := all.lockVolume(id)
	if err != nil {
		return err
	}
	defer v.Image.Close()
	if said, err := e2fsprogs("e2fsck", "-f -n", v.Image); err != nil {
		return fmt.Errorf("%w: %s", err, said)
	}
	return nil
}

func hasItsFiles(top string) error {
	for i := range directories {
		if text, err := os.ReadFile(fmt.Sprint(top, "/", i, "/file")); string(text) != fmt.Sprint(i) {
			return errors.Join(fmt.Errorf("file %d has %q", i, text), err)
		}
	}
	return nil
}

// repairWithLittleRoom gives repairs one block more each time, until one has enough. So the host refuses each write of a repair once.
func repairWithLittleRoom(dir string, isShared bool) error {
	const plenty = 1 << 16
	volumes := NewVolumes(dir, slog.New(slog.DiscardHandler))
	defer volumes.Close()
	for room := range uint64(100) {
		id, other := helperproto.VolumeID(fmt.Sprintf("a%015d", room)), helperproto.VolumeID(fmt.Sprintf("b%015d", room))
		err := volumes.createHalted(id)
		if isShared {
			ctx, cancel := awaitUnmount()
			err = errors.Join(err, volumes.store.Copy(ctx, volumeName(id), volumeName(other)))
			cancel()
		}
		volumes.reserve.spend()() // It is as if others had taken the reserve's room.
		err = errors.Join(err, setRoom(dir, room))
		refusal := volumes.use(id, hasItsFiles)
		_ = volumes.use(id, hasItsFiles) // This attempt meets what the first has left.
		err = errors.Join(err, setRoom(dir, plenty), volumes.use(id, hasItsFiles), volumes.isSound(id))
		switch _, isProblem := errors.AsType[*helperproto.Problem](refusal); {
		case err != nil:
			return fmt.Errorf("after a repair with %d free blocks: %w", room, err)
		case refusal == nil && room == 0:
			return errors.New("the host has refused nothing")
		case !isProblem:
			return refusal
		}
	}
	return errors.New("no repair had enough room")
}

func TestARepairThatRunsOutOfRoomLosesNoFile(t *testing.T) {
	if os.Geteuid() != 0 || blocks.Obstacle() != nil {
		t.Skip("needs root and /dev/fuse")
	}
	for name, repair := range map[string]func(dir string) error{
		"a volume that shares its blocks": func(dir string) error { return repairWithLittleRoom(dir, true) },
		"a volume that does not":          func(dir string) error { return repairWithLittleRoom(dir, false) },
		"a host without FUSE": func(dir string) error {
			return mount.InNamespace(func() error {
				err := exec.Command("mount", "-o", "bind,nodev", "/dev/fuse", "/dev/fuse").Run()
				if err != nil || blocks.Obstacle() == nil {
					return errors.Join(errors.New("FUSE is not hidden"), err)
				}
				return repairWithLittleRoom(dir, false)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			check(t, unix.Mount("small", dir, "tmpfs", 0, "size=256m"))
			defer func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
			check(t, repair(dir))
		})
	}
}
