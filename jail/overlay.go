package jail

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A Layer is a directory that lies beneath the workspaces of any number of jails.
// Each job sees its files as its own, and what it changes goes to its scratch directory.
type Layer struct {
	// Dir is a path that only root can change. What is in it may be anyone's work.
	Dir string
	// UID and GID own the files.
	UID, GID int
}

// ErrOverlay marks a Launch that failed over its Layer, as it does before Linux
// 5.19, and where the Layer's file system cannot map owners.
var ErrOverlay = errors.New("cannot lay a workspace over a layer")

// overlayFeatures let a job rename a directory of a lower layer, and see one device with steady inode numbers. The last
// three are off whatever the kernel's defaults, so that a file which was changed in any way lies whole in the upper directory.
const overlayFeatures = ",redirect_dir=on,xino=on,index=off,metacopy=off,nfs_export=off"

// These are the scratch directory in the staging directory: as it is, and with an image's owners mapped.
const (
	stagedScratch = "scratch"
	mappedScratch = "mapped"
)

// planOverlays puts the mounts of the Layer, the Image and the scratch directory into the plan. Before Linux 6.15 a mount must
// be attached somewhere to be cloned or laid under an overlay, so that happens in a staging directory that only one thread has.
func (l *launcher) planOverlays(p *layout.Plan) (err error) {
	var ofLayer, ofImage *os.File
	if l.Layer != nil {
		if ofLayer, err = newUserNamespace(l.Agent, only(l.Layer.UID, l.ID), only(l.Layer.GID, l.ID)); err != nil {
			return fmt.Errorf("%w: %w", ErrOverlay, err)
		}
		defer ofLayer.Close()
	}
	if l.Image != nil {
		if ofImage, err = newUserNamespace(l.Agent, l.owners(), l.owners()); err != nil {
			return err
		}
		defer ofImage.Close()
	}
	return mount.InNamespace(func() (err error) {
		if err := l.enterStaging(); err != nil {
			return err
		}
		// The thread ends in its own time, and must not hold the disk until then.
		defer func() { err = errors.Join(err, unix.Chdir("/"), unix.Unmount(layout.Staging, unix.MNT_DETACH)) }()
		if l.Layer != nil {
			if err := l.mountLayer(p, ofLayer); err != nil {
				return fmt.Errorf("%w: %w", ErrOverlay, err)
			}
		}
		if l.Image == nil {
			return nil
		}
		if err := l.mountImage(p, ofImage); err != nil || l.Layer != nil || p.Scratch == (layout.Bind{}) {
			return err
		}
		return l.passClone(&p.Scratch.FD, mappedScratch, layout.Writable)
	})
}

func (l *launcher) enterStaging() error {
	if err := mount.New("tmpfs", layout.Staging, unix.MS_NODEV, "mode=700"); err != nil {
		return err
	}
	if err := unix.Chdir(layout.Staging); err != nil || l.ScratchMount == nil {
		return err
	}
	return errors.Join(sys.Mkdir(stagedScratch, 0o755), mount.Move(int(l.ScratchMount.Fd()), stagedScratch))
}

// passClone gives the agent a copy of the mount at a path.
func (l *launcher) passClone(fd *int, path string, attr uint64) error {
	clone, err := mount.ClonePrivate(path, attr)
	if err == nil {
		*fd = l.handOver(clone)
	}
	return err
}

// mountLayer mounts the workspace, which never waits for a disk that will not outlive it.
func (l *launcher) mountLayer(p *layout.Plan, mapping *os.File) error {
	const upper, work = stagedScratch + layout.ScratchWorkspace, stagedScratch + "/work"
	lower, err := cloneMapped(l.Layer.Dir, layout.ReadOnly, mapping)
	if err != nil {
		return fmt.Errorf("bind the layer: %w", err)
	}
	defer lower.Close()
	if err := errors.Join(
		sys.Mkdir("lower", 0o755), sys.Mkdir("merged", 0o755), sys.Mkdir(work, 0o700), mount.Move(int(lower.Fd()), "lower"),
		mount.New("overlay", "merged", unix.MS_NODEV, "lowerdir=lower,upperdir="+upper+",workdir="+work+",volatile"+overlayFeatures),
	); err != nil {
		return err
	}
	return errors.Join(
		l.passClone(&p.Workspace.FD, "merged", layout.Writable), l.passClone(&p.Overlay.Upper, upper, layout.ReadOnly),
		l.passClone(&p.Overlay.Lower, "lower", layout.ReadOnly), l.passClone(&p.Scratch.FD, stagedScratch, layout.Writable),
	)
}
