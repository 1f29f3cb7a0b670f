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
