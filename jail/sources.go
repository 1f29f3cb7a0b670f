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

// Sources are files and directories of the host that a caller has opened. The daemon tells the guest agent where each goes.
type Sources struct {
	Caller
	List []Source
}

// A Caller is the user whose rights a job has in its Sources.
type Caller struct {
	// The job sees what UID and GID own as its own.
	UID, GID int
	// Groups are the supplementary ones.
	Groups []int
}

// A Source is one file or directory of the Sources.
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
		mapping, err := l.sourceMapping()
		if err != nil {
			return err
		}
		defer mapping.Close()
		for _, s := range l.Sources.List {
			fd, err := l.passSource(s, mapping)
			if err != nil {
				return fmt.Errorf("mount %s: %w", s.Path, err)
			}
			p.Sources = append(p.Sources, layout.Source{Bind: layout.Bind{FD: fd}, Writable: s.Writable})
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

// sourceMapping returns the user namespace by which the jail sees its sources.
func (l *launcher) sourceMapping() (*os.File, error) {
	switch {
	case l.Image == nil || !l.Image.HasUsers():
		return l.Sources.newMapping(l.Agent, l.ID)
	case !l.Sources.isRoot(): // The jail's root would pass over the modes that keep the caller out.
		return nil, ErrUsersWithMounts
	}
	return newUserNamespace(l.Agent, l.owners(), l.owners())
}

// ErrUsersWithMounts refuses the mounts of a caller other than root to a jail with users.
var ErrUsersWithMounts = errors.New("a sandbox with a root of its own mounts only root's directories")

// clone returns a detached copy of the source's mounts.
func (s Source) clone() (*os.File, error) {
	attr := uint64(layout.ReadOnly)
	if s.Writable {
		attr = layout.Writable
	}
	clone, err := mount.ClonePrivate(sys.PathOf(int(s.File.Fd())), attr)
	return clone, sys.WithoutPath(err)
}

// passSource gives the agent a copy of a source with its owners mapped, and returns its number there.
func (l *launcher) passSource(s Source, mapping *os.File) (fd int, _ error) {
	clone, err := s.clone()
	if err != nil {
		return 0, err
	}
	fd = l.handOver(clone)
	if err := mapSource(clone, mapping); err != nil && l.Sources.needsMapping(s) {
		return 0, err
	}
	if s.Writable { // The helper's own unit has all of the host read-only. Package sources has refused what the host has so.
		err = unix.MountSetattr(int(clone.Fd()), "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	}
	return fd, err
}
