package builder

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/helper/internal/scratch"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A sharedGroup is the cgroup that bounds the memory of all sandboxes together. It is made for the first that asks for a bound.
type sharedGroup struct {
	mu sync.Mutex
	// dir is empty, and has the group's name. A sweep finds the group by it, as it finds a sandbox's.
	dir     *scratch.Dir
	group   *cgroup.Group
	parent  *cgroup.Parent
	limitMB int64
}

// parentFor returns where a sandbox's cgroup goes. Unless totalMB is zero, that becomes the bound.
func (s *sharedGroup) parentFor(o *Options, totalMB int64) (*cgroup.Parent, error) {
	const mostMB = 1 << 40
	switch {
	case totalMB < 0 || totalMB > mostMB:
		return nil, fmt.Errorf("%d MiB is no bound on memory", totalMB)
	case totalMB == 0 || o.Cgroups.Version(cgroup.Memory) == 0:
		return o.Cgroups, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dir == nil {
		dir, err := scratch.NewShared(o.Scratch)
		if err != nil {
			return nil, err
		}
		if s.parent, s.group, err = o.Cgroups.Nest(dir.Name()); err != nil {
			return nil, errors.Join(err, dir.Remove(s.group))
		}
		s.dir = dir
	}
	if totalMB != s.limitMB {
		if err := s.group.Limit(cgroup.Limits{MemoryBytes: totalMB << 20}); err != nil {
			return nil, fmt.Errorf("bound the memory of all sandboxes: %w", err)
		}
		s.limitMB = totalMB
	}
	return s.parent, nil
}

func (s *sharedGroup) heldMemory() (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dir == nil {
		return 0, nil
	}
	return s.group.HeldMemory()
}

func (s *sharedGroup) remove() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	dir := s.dir
	if dir == nil {
		return nil
	}
	s.dir, s.limitMB = nil, 0
	return dir.Remove(s.group)
}

// Load measures what the sandboxes take of the host. Of the disk, it counts the files that hold file systems.
func (b *Builder) Load() (load helperproto.Load, err error) {
	if load.MemoryBytes, err = b.shared.heldMemory(); err != nil {
		return load, err
	}
	if b.disks != nil {
		load.DiskBytes = b.disks.OnHost()
	}
	if b.options.Images != nil {
		load.DiskBytes += b.options.Volumes.OnHost() + bytesOf(filepath.Join(b.options.Scratch, "*", string(vmproto.Scratch)))
	}
	var host unix.Statfs_t
	err = sys.Statfs(b.options.Scratch, &host)
	load.HostDiskBytes = int64(host.Blocks) * host.Bsize
	return load, err
}

// bytesOf returns the room that the files which match a pattern take. It passes over those that go meanwhile.
func bytesOf(pattern string) (bytes int64) {
	paths, _ := filepath.Glob(pattern)
	for _, path := range paths {
		var st unix.Stat_t
		if sys.Lstat(path, &st) == nil {
			bytes += st.Blocks * 512
		}
	}
	return bytes
}

// Volumes returns the volumes and the drives, or nil if the Builder has none.
func (b *Builder) Volumes() *disk.Volumes { return b.options.Volumes }
