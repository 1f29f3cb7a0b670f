package microvm

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// packFile has the layers that get no drive of their own, one after the other. It lies beside a snapshot, and goes with it.
const packFile = "pack"

// imageDrives are the drives by which a guest has its image. Each layer is one, as far as there are any to be had.
// Otherwise the smallest layers are copied into a pack, which is the last drive.
type imageDrives struct {
	own, packed []*assets.Layer
	// offsets has where each packed layer begins, and then the pack's end.
	offsets []int64
	// stamps identify the layers' files. A layer that is made again under its ID lies differently in its file.
	stamps []stamp
}

// arrange returns the drives for an image, and where the guest finds each layer.
func arrange(chain assets.Chain) (d imageDrives, layers []vmproto.Layer, _ error) {
	d.own, d.offsets = slices.Clone(chain), []int64{0}
	if len(chain) > vmproto.MaxImageDrives {
		slices.SortStableFunc(d.own, func(a, b *assets.Layer) int { return cmp.Compare(b.SizeBytes, a.SizeBytes) })
		d.own = d.own[:vmproto.MaxImageDrives-1]
	}
	for _, l := range chain {
		f, err := l.Open()
		if err != nil {
			return d, nil, err
		}
		var st unix.Stat_t
		if err := errors.Join(sys.Fstat(int(f.Fd()), &st), f.Close()); err != nil {
			return d, nil, err
		}
		place := vmproto.Layer{Drive: slices.Index(d.own, l), Dir: l.Dir}
		if place.Drive < 0 {
			place.Drive, place.Offset, place.Bytes = len(d.own), d.offsets[len(d.packed)], st.Size
			d.packed, d.offsets = append(d.packed, l), append(d.offsets, place.Offset+st.Size)
		}
		layers, d.stamps = append(layers, place), append(d.stamps, stampOf(&st))
	}
	return d, layers, nil
}

func (d *imageDrives) count() int { return len(d.own) + min(len(d.packed), 1) }

// writePack leaves the pack in a directory that only root can reach, if the image has one.
func (d *imageDrives) writePack(dir string) error {
	if len(d.packed) == 0 {
		return nil
	}
	pack, err := os.Create(filepath.Join(dir, packFile))
	if err != nil {
		return err
	}
	defer pack.Close()
	for i, l := range d.packed {
		f, err := l.Open()
		if err != nil {
			return err
		}
		if err := errors.Join(disk.CopyData(pack, d.offsets[i], f), f.Close()); err != nil {
			return err
		}
	}
	return errors.Join(pack.Truncate(d.offsets[len(d.packed)]), pack.Chmod(0o444))
}

// open adds each drive to the files of a VMM.
func (d *imageDrives) open(packDir string, files map[vmproto.File]chrootFile) error {
	for drive := range d.count() {
		open := func() (*os.File, error) { return os.Open(filepath.Join(packDir, packFile)) }
		if drive < len(d.own) {
			open = d.own[drive].Open
		}
		f, err := open()
		if err != nil {
			return err
		}
		files[vmproto.ImageFile(drive)] = chrootFile{File: f}
	}
	return nil
}
