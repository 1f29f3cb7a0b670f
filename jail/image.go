package jail

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// ImageIDs is how many of an image's uids and gids a jail shows as they are, from 0 on.
const ImageIDs = 65_536

// The directories of a scratch directory that has what a jail writes to its image.
const (
	UpperDir = "upper"
	// WorkDir is the overlay's own.
	WorkDir = "upper-work"
	// reserveDir takes some inodes and blocks while a jail runs. No overlay can be mounted on a disk that has none left.
	reserveDir = "reserve"
)

// An Image takes the place of the host's programs as a jail's root. It needs Config.ID, and
// unless it is only read, Config.ScratchMount.
type Image struct {
	imageproto.ImageUse
	// Layers has the topmost first.
	Layers []ImageLayer
	// FirstID begins ImageIDs host ids that stand for the image's owners. If the use has users, they are this jail's
	// alone. Otherwise no process ever has one, so all jails may share them.
	FirstID int
	// Kept says that the scratch directory outlasts the jail, and so must be told of each sync.
	Kept bool
}

// An ImageLayer is one of the lower directories of an image's overlay.
type ImageLayer struct {
	// Mount is a detached mount, for the jail to take.
	Mount *os.File
	// Dir is the directory in it. It is empty for a whole image, which has all that a job needs.
	Dir string
}

// ErrNoOverlay marks a Launch whose kernel has no overlays, or none on idmapped mounts, as before Linux 5.19.
var ErrNoOverlay = errors.New("this kernel cannot stack an image's layers, which takes overlayfs and Linux 5.19")

// owners maps the image's ids. In a jail without users, the job's id stands for its own on the host.
func (l *launcher) owners() []syscall.SysProcIDMap {
	first := l.Image.FirstID
	if l.Image.HasUsers() {
		return []syscall.SysProcIDMap{{ContainerID: 0, HostID: first, Size: ImageIDs}}
	}
	return append(only(layout.JobID, l.ID),
		syscall.SysProcIDMap{ContainerID: 0, HostID: first, Size: layout.JobID},
		syscall.SysProcIDMap{ContainerID: layout.JobID + 1, HostID: first + layout.JobID + 1, Size: ImageIDs - layout.JobID - 1},
	)
}

// mountImage runs in the staging directory, and puts the image's mounts into the plan.
// Every file keeps the image's own ids on the disk, so any later jail can have it, whatever its host ids are.
func (l *launcher) mountImage(p *layout.Plan, mapping *os.File) (err error) {
	i := l.Image
	lowers, err := i.attachLayers(mapping)
	if err != nil {
		return err
	}
	var upper string
	if i.Purpose != imageproto.ToReadLayer {
		if upper, p.Image.Fresh, err = l.attachUpper(mapping); err != nil {
			return err
		}
	}
	if err := actAs(i.FirstID); err != nil {
		return err
	}
	if i.Kept {
		_ = os.RemoveAll(path.Join(stagedScratch, reserveDir)) // The mount says so if it lacks the room.
		defer makeReserve(path.Join(stagedScratch, reserveDir))
	}
	root, err := stack("root", lowers, upper)
	if errors.Is(err, ErrNoOverlay) && i.Purpose == imageproto.ForJob && len(i.Layers) == 1 && i.Layers[0].Dir == "" {
		p.Image.ReadOnly, p.Image.Fresh = true, false
		root, err = mount.ClonePrivate(lowers[0], 0)
	}
	if err != nil {
		return err
	}
	p.Image.FD = l.handOver(root)
	switch {
	case i.Purpose == imageproto.ToReadLayer:
		lowers = lowers[min(1, len(i.Layers)):]
	case i.Purpose != imageproto.ForBuildStep:
		return nil
	}
	before, err := stack("before", lowers, "")
	if err == nil {
		p.Image.BeforeFD = l.handOver(before)
	}
	return err
}

// makeReserve takes what it can get.
func makeReserve(dir string) {
	const files, bytesEach = 8, 8 << 10
	_ = sys.Mkdir(dir, 0o700)
	for i := range files {
		_ = os.WriteFile(path.Join(dir, strconv.Itoa(i)), make([]byte, bytesEach), 0o600)
	}
}

// attachLayers returns the lower directories. The last is empty, as an overlay without an upper directory needs two.
func (i *Image) attachLayers(mapping *os.File) (lowers []string, _ error) {
	for n, layer := range i.Layers {
		name := strconv.Itoa(n)
		if err := attachMapped(layer.Mount, name, mapping); err != nil {
			return nil, fmt.Errorf("map the image's owners: %w", err)
		}
		lowers = append(lowers, path.Join(name, layer.Dir))
	}
	return append(lowers, "empty"), sys.Mkdir("empty", 0o755)
}

// attachMapped makes a directory, and attaches a detached mount there with its owners mapped.
func attachMapped(detached *os.File, name string, mapping *os.File) error {
	if err := errors.Join(mapOwners(int(detached.Fd()), 0, mapping), sys.Mkdir(name, 0o755)); err != nil {
		return err
	}
	return mount.Move(int(detached.Fd()), name)
}

// attachUpper returns the overlay's options for its upper directory. That is fresh if no jail has written to it yet.
func (l *launcher) attachUpper(mapping *os.File) (options string, fresh bool, _ error) {
	for _, dir := range []string{UpperDir, WorkDir} {
		if err := os.MkdirAll(path.Join(stagedScratch, dir), 0o755); err != nil {
			return "", false, err
		}
	}
	upper, err := os.Open(path.Join(stagedScratch, UpperDir))
	if err != nil {
		return "", false, err
	}
	defer upper.Close()
	_, err = upper.Readdirnames(1)
	fresh = errors.Is(err, io.EOF)
	scratch, err := mount.ClonePrivate(stagedScratch, 0)
	if err != nil {
		return "", false, err
	}
	defer scratch.Close()
	options = ",upperdir=" + path.Join(mappedScratch, UpperDir) + ",workdir=" + path.Join(mappedScratch, WorkDir)
	if !l.Image.Kept {
		options += ",volatile"
	}
	return options, fresh, attachMapped(scratch, mappedScratch, mapping)
}

// actAs has this thread create files as a host id, with the capabilities that it has. An overlay works on its
// layers as whoever mounted it, and a mapped mount takes no file from an id that it does not map.
func actAs(id int) error {
	header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, layout.Capset{}
	if err := unix.Capget(&header, &caps[0]); err != nil {
		return err
	}
	return errors.Join(unix.Setfsgid(id), unix.Setfsuid(id), unix.Capset(&header, &caps[0]))
}

// stack mounts an overlay at a new directory, and returns a detached copy of that. Setuid programs work in it.
func stack(name string, lowers []string, upper string) (*os.File, error) {
	if len(lowers) == 1 && upper == "" {
		return mount.ClonePrivate(lowers[0], 0)
	}
	if err := sys.Mkdir(name, 0o755); err != nil {
		return nil, err
	}
	switch err := unix.Mount("overlay", name, "overlay", unix.MS_NODEV, "lowerdir="+strings.Join(lowers, ":")+upper+overlayFeatures); {
	case errors.Is(err, unix.ENODEV), errors.Is(err, unix.EINVAL):
		return nil, ErrNoOverlay
	case err != nil:
		return nil, fmt.Errorf("stack the image's layers: %w", err)
	}
	return mount.ClonePrivate(name, 0)
}
