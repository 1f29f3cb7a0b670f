package jail

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/jail/layout"
)

// In a mount of a caller's, the caller's own uid and gid become the job's, and each other id becomes its stand-in, which is
// firstStandIn higher. The job has the stand-ins of the caller's groups. So the kernel judges every file in the mount as it
// would for the caller, ACLs included, and the job has none of the caller's groups anywhere else.
const (
	firstStandIn = 1 << 31
	// standIns is how many ids have one. The last number of 32 bits is no id.
	standIns = 1<<31 - 1
)

// withStandIns maps own to hostID, and every other id that has a stand-in to that.
func withStandIns(own, hostID int) []syscall.SysProcIDMap {
	ranges := append(only(own, hostID),
		syscall.SysProcIDMap{ContainerID: 0, HostID: firstStandIn, Size: min(own, standIns)},
		syscall.SysProcIDMap{ContainerID: own + 1, HostID: firstStandIn + own + 1, Size: standIns - own - 1},
	)
	return slices.DeleteFunc(ranges, func(r syscall.SysProcIDMap) bool { return r.Size <= 0 })
}

// isRoot reports whether the caller is denied no file, so that no job can get more. Root's jobs have no stand-ins, for which a container has no ids.
func (c *Caller) isRoot() bool { return c.UID == 0 }

// newMapping returns the user namespace by which a job with that host id sees the caller's sources.
func (c *Caller) newMapping(agent *os.File, hostID int) (*os.File, error) {
	if c.isRoot() {
		return newUserNamespace(agent, only(c.UID, hostID), only(c.GID, hostID))
	}
	return newUserNamespace(agent, withStandIns(c.UID, hostID), withStandIns(c.GID, hostID))
}

// standInGroups returns the host ids that a job with these sources has as its supplementary groups.
func (s *Sources) standInGroups() (groups []int) {
	if s.isRoot() || len(s.List) == 0 {
		return nil
	}
	for _, gid := range s.Groups {
		if gid != s.GID {
			groups = append(groups, firstStandIn+gid)
		}
	}
	return groups
}

// needsMapping reports whether a source is of no use, or unsafe, unless its owners are mapped. Without that a job has the
// rights of any user, and those can exceed the caller's, as in a directory of mode 0705 that belongs to one of the caller's groups.
func (c *Caller) needsMapping(s Source) bool { return s.Writable || !c.isRoot() }

// mapSource makes the ids in a detached copy of a source, and in all that is mounted in it, mean those of a user namespace.
func mapSource(clone, mapping *os.File) error {
	err := unix.MountSetattr(int(clone.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(mapping.Fd())})
	switch {
	case errors.Is(err, unix.EINVAL):
		return errors.New("its file system, or one that is mounted in it, has no idmapped mounts, as NFS has none")
	case errors.Is(err, unix.EPERM):
		return errors.New("it is or holds a mount that is idmapped already, or that a container has from its host")
	}
	return err
}

// A Probe finds out, before any jail is built, whether a source can be given to one. Only root can use it.
type Probe struct {
	// Agent is the guest agent's executable.
	Agent *os.File

	mu      sync.Mutex
	mapping *os.File // nil until the first check that needs it
}

// Check says why no job can have a source with the caller's rights, or returns nil.
func (p *Probe) Check(c *Caller, s Source) error {
	if !c.needsMapping(s) {
		return nil
	}
	for _, gid := range c.Groups {
		if gid != c.GID && gid >= standIns {
			return fmt.Errorf("the id of your group %d is above %d", gid, standIns-1)
		}
	}
	mapping, err := p.anyMapping()
	if err != nil {
		return err
	}
	clone, err := s.clone()
	if err != nil {
		return err
	}
	defer clone.Close()
	return mapSource(clone, mapping)
}

func (p *Probe) anyMapping() (_ *os.File, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mapping == nil {
		someone := Caller{UID: layout.JobID, GID: layout.JobID}
		p.mapping, err = someone.newMapping(p.Agent, firstStandIn+layout.JobID)
	}
	return p.mapping, err
}

// Close releases the Probe, once no check is under way.
func (p *Probe) Close() { p.mapping.Close() }
