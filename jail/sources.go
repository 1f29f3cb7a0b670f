package jail

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Sources are files and directories of the host that a caller has opened. The daemon tells the guest agent where each goes.
type Sources struct {
	// UID and GID are the caller's. The job sees what they own as its own.
	UID, GID int
	List     []Source
}

// A Source is one of them.
type Source struct {
	// File is an O_PATH descriptor, which the jail does not take. Path is where it lay when it was opened.
	File     *os.File
	Path     string
	Writable bool
}

// planSources puts the caller's sources into the plan, and after them the cache.
func (l *launcher) planSources(p *layout.Plan) error {
	if l.ID == 0 || l.Reduced { // The agent can reach them itself.
		for _, s := range l.Sources.List {
			p.Sources = append(p.Sources, layout.Source{Bind: layout.Bind{Path: s.Path}, Writable: s.Writable})
		}
	} else if len(l.Sources.List) > 0 {
		mapping, err := newUserNamespace(l.Agent, l.Sources.UID, l.Sources.GID, l.ID)
		if err != nil {
			return err
		}
		defer mapping.Close()
		for _, s := range l.Sources.List {
			clone, err := cloneSource(s, mapping)
			if err != nil {
				return fmt.Errorf("mount %s: %w", s.Path, err)
			}
			p.Sources = append(p.Sources, layout.Source{Bind: layout.Bind{FD: l.handOver(clone)}, Writable: s.Writable})
		}
	}
	if l.Cache == nil {
		return nil
	}
	cache := layout.Source{Writable: true}
	if err := l.bindPersistent(l.Cache, map[string]*layout.Bind{HomeDir: &cache.Bind}); err != nil {
		return fmt.Errorf("mount the build cache: %w", err)
	}
	p.Sources = append(p.Sources, cache)
	return nil
}

func cloneSource(s Source, mapping *os.File) (*os.File, error) {
	attr := uint64(layout.ReadOnly)
	if s.Writable {
		attr = layout.Writable
	}
	clone, err := mount.ClonePrivate(sys.PathOf(int(s.File.Fd())), attr)
	if err != nil {
		return nil, sys.WithoutPath(err)
	}
	fd := int(clone.Fd())
	err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(mapping.Fd())})
	switch {
	case !s.Writable: // Where owners cannot be mapped, the job reads what any user could.
		return clone, nil
	case err != nil:
		err = fmt.Errorf("its file system, or one mounted in it, cannot show your files as the job's (%w); NFS and FUSE cannot", err)
	default: // The helper's own unit has all of the host read-only. Package sources has refused what the host has so.
		err = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	}
	if err != nil {
		clone.Close()
		return nil, err
	}
	return clone, nil
}
