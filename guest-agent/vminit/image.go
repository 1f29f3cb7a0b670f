package vminit

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail"
)

func layerPath(n int) string { return "/layers/" + strconv.Itoa(n) }

// mountLayers mounts each of the image's layers at its layerPath.
func mountLayers(layers []vmproto.Layer) error {
	partitions := 0
	for n, l := range layers {
		device := vmproto.ImageDevice(l.Drive)
		if l.Bytes != 0 {
			partitions++
			if err := addPartition(device, partitions, l); err != nil {
				return fmt.Errorf("find the layer %d on %s: %w", n, device, err)
			}
			device += strconv.Itoa(partitions)
		}
		if err := mountAt(device, layerPath(n), "ext4", unix.MS_RDONLY|unix.MS_NODEV, ""); err != nil {
			return err
		}
		preload(filepath.Join(layerPath(n), l.Dir))
	}
	return nil
}

// addPartition gives a part of a drive a device of its own.
func addPartition(device string, number int, l vmproto.Layer) error {
	drive, err := os.Open(device)
	if err != nil {
		return err
	}
	defer drive.Close()
	partition := &unix.BlkpgPartition{Start: l.Offset, Length: l.Bytes, Pno: int32(number)}
	request := &unix.BlkpgIoctlArg{Op: unix.BLKPG_ADD_PARTITION, Datalen: int32(unsafe.Sizeof(*partition)), Data: (*byte)(unsafe.Pointer(partition))}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, drive.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(request))); errno != 0 {
		return errno
	}
	return nil
}

// imageOf returns the image of a plan whose layers are mounted.
func imageOf(plan *vmproto.Plan) (*jail.Image, error) {
	image := &jail.Image{ImageUse: plan.Image, FirstID: firstImageID, Kept: plan.KeepsFiles}
	for n, l := range plan.Layers {
		clone, err := mount.ClonePrivate(layerPath(n), 0)
		if err != nil {
			return nil, err
		}
		image.Layers = append(image.Layers, jail.ImageLayer{Mount: clone, Dir: l.Dir})
	}
	return image, nil
}

// preloaded are the files that nearly every command needs. They are only read:
// nothing of an image runs in a guest before its snapshot is taken.
var preloaded = []string{
	"etc/ld.so.cache", "bin/sh", "usr/bin/sh", "usr/bin/env", "lib/ld-musl-*",
	"lib*/ld-linux*", "lib*/libc.so.6", "lib*/*-linux-gnu/libc.so.6",
}

// maxPreload bounds each file, since it is charged to no job.
const maxPreload = 4 << 20

// preload puts a layer's preloaded files into the page cache, and so into the snapshot, where all its
// guests share one copy. Whatever is missing or odd is passed over.
func preload(dir string) {
	root, err := os.Open(dir)
	if err != nil {
		return
	}
	defer root.Close()
	for _, pattern := range preloaded {
		paths, _ := filepath.Glob(filepath.Join(dir, pattern))
		for _, path := range paths[:min(len(paths), 4)] {
			fd, err := sys.Openat2(int(root.Fd()), path[len(dir):], &unix.OpenHow{
				Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT,
			})
			if err == nil {
				f := os.NewFile(uintptr(fd), path)
				_, _ = io.CopyN(io.Discard, io.NewSectionReader(f, 0, maxPreload), maxPreload)
				f.Close()
			}
		}
	}
}
