package jail

import (
	"errors"
	"fmt"
	"io/fs"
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

// overlayOptions let a job rename a directory of the layer, see one device with
// steady inode numbers, and never wait for a disk that will not outlive it.
// The last three are off whatever the kernel's defaults, so that a file which was
// changed in any way lies whole in the upper directory.
const overlayOptions = "lowerdir=lower,upperdir=scratch/workspace,workdir=scratch/work," +
	"redirect_dir=on,xino=on,volatile,index=off,metacopy=off,nfs_export=off"

// overlay mounts the workspace, and puts it and its parts into the plan.
func (l *launcher) overlay(p *layout.Plan) error {
	return l.inJobsMapping(l.Layer.UID, l.Layer.GID, func(mapping *os.File) error {
		if err := l.mountOverlay(mapping); err != nil {
			return err
		}
		for _, part := range []struct {
			fd         *int
			path       string
			attributes uint64
		}{
			{&p.Workspace.FD, "merged", layout.Writable}, {&p.Overlay.Upper, "scratch/workspace", layout.ReadOnly},
			{&p.Overlay.Lower, "lower", layout.ReadOnly}, {&p.Scratch.FD, "scratch", layout.Writable},
		} {
			clone, err := mount.ClonePrivate(part.path, part.attributes)
			if err != nil {
				return err
			}
			*part.fd = l.handOver(clone)
		}
		// The thread ends in its own time, and must not hold the disk until then.
		return errors.Join(unix.Chdir("/"), unix.Unmount(layout.Staging, unix.MNT_DETACH))
	})
}

// mountOverlay leaves scratch, lower and merged in the working directory.
func (l *launcher) mountOverlay(mapping *os.File) error {
	lower, err := cloneMapped(l.Layer.Dir, layout.ReadOnly, mapping)
	if err != nil {
		return fmt.Errorf("bind the layer: %w", err)
	}
	defer lower.Close()
	if err := mount.New("tmpfs", layout.Staging, unix.MS_NODEV, "mode=700"); err != nil {
		return err
	}
	if err := unix.Chdir(layout.Staging); err != nil {
		return err
	}
	return errors.Join(
		sys.Mkdir("scratch", 0o755), sys.Mkdir("lower", 0o755), sys.Mkdir("merged", 0o755),
		mount.Move(int(l.ScratchMount.Fd()), "scratch"),
		mount.Move(int(lower.Fd()), "lower"),
		sys.Mkdir("scratch/work", 0o700),
		mount.New("overlay", "merged", unix.MS_NODEV, overlayOptions),
	)
}

// The directories of a Persistent.
const (
	WorkspaceDir = "workspace"
	HomeDir      = "home"
	TmpDir       = "tmp"
)

// Persistent is a directory whose WorkspaceDir and HomeDir outlive the job. Any
// number of jails may have them at once. What is in it may be anyone's work.
type Persistent struct {
	// Either Dir is the directory's path, or Mount is a detached mount of it, for the jail to take.
	Dir   string
	Mount *os.File
	// UID and GID own the files. The job sees them as its own.
	UID, GID int
	// HasTmp says that the jail has the directory to itself, and that its TmpDir is the jail's /tmp.
	HasTmp bool
}

// ErrPersistent marks a Launch that could not show a Persistent's files as the job's.
var ErrPersistent = errors.New("cannot mount a persistent workspace")

// planPersistent binds the workspace and the home of l.Persistent into the plan.
func (l *launcher) planPersistent(p *layout.Plan) error {
	if l.Persistent == nil {
		return nil
	}
	places := map[string]*layout.Bind{WorkspaceDir: &p.Workspace, HomeDir: &p.Home}
	if l.Persistent.HasTmp {
		places[TmpDir] = &p.Tmp
	}
	if err := l.bindPersistent(l.Persistent, places); err != nil {
		return fmt.Errorf("%w: %w", ErrPersistent, err)
	}
	return nil
}

// bindPersistent fills in the Bind for each of some directories of a Persistent.
func (l *launcher) bindPersistent(from *Persistent, places map[string]*layout.Bind) error {
	switch {
	case l.Reduced:
		return errors.New("reduced isolation has no mounts")
	case l.ID == 0: // the job is the owner
		for name, b := range places {
			b.Path = from.Dir + "/" + name
		}
		return nil
	}
	return l.inJobsMapping(from.UID, from.GID, func(mapping *os.File) (err error) {
		dir := from.Dir
		if from.Mount != nil {
			if err := mount.Move(int(from.Mount.Fd()), layout.Staging); err != nil {
				return err
			}
			dir = layout.Staging
			defer func() { err = errors.Join(err, unix.Unmount(layout.Staging, unix.MNT_DETACH)) }()
		}
		for name, b := range places {
			clone, err := cloneMapped(dir+"/"+name, layout.Writable, mapping)
			if err != nil {
				return &fs.PathError{Op: "bind", Path: name, Err: err}
			}
			b.FD = l.handOver(clone)
		}
		return nil
	})
}

// cloneMapped returns a detached mount of dir, with its owner mapped
// to the job. It follows no symlink in dir's last element, which that owner could have replaced.
func cloneMapped(dir string, attr uint64, mapping *os.File) (*os.File, error) {
	source, err := sys.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(source)
	fd, err := unix.OpenTree(source, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, err
	}
	if err := mapOwners(fd, attr, mapping); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("map its owner: %w", err)
	}
	return os.NewFile(uintptr(fd), dir), nil
}
