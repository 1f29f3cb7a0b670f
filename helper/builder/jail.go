package builder

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/helper/internal/scratch"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// agentGrace is how long an agent without a pid namespace gets to end its job's
// processes, which its own death would not.
const agentGrace = 2 * time.Second

// A jailBackend runs a sandbox on the host's kernel.
type jailBackend struct {
	*backend.Resources
	builder *Builder
	disk    *disk.Disk
	layer   *Layer
	volume  *disk.Volume
	// volumeDisk gauges what this job writes to the volume.
	volumeDisk *disk.Disk
	// cache is the volume of the build cache, or nil.
	cache *disk.Volume
	agent *os.Process
}

func (j *jailBackend) Start(_ context.Context, spec *backend.Spec) (guest *os.File, _ helperproto.Features, err error) {
	b := j.builder
	c := jail.Config{Agent: b.agent, Reduced: b.options.Reduced, Base: b.options.Base, Unfinished: spec.Unfinished, ID: j.ID, ShmBytes: spec.ShmBytes()}
	defer c.Close()
	if spec.Mounts != "" {
		var done func()
		if c.Sources, done, err = b.options.Sources.Use(spec.Mounts); err != nil {
			return nil, helperproto.Features{}, err
		}
		defer done()
	}
	for _, add := range []func(*jail.Config, *backend.Spec) error{j.addCgroup, j.addCPUList, j.addRoot, j.addWorkspace, j.addCache, j.addScratch} {
		if err := add(&c, spec); err != nil {
			return nil, helperproto.Features{}, err
		}
	}
	if j.agent, guest, err = jail.Launch(c); errors.Is(err, jail.ErrOverlay) || errors.Is(err, jail.ErrPersistent) {
		err = &helperproto.Problem{Message: err.Error(), CopyInstead: true}
	}
	return guest, j.features(), err
}

func (j *jailBackend) addCgroup(c *jail.Config, spec *backend.Spec) (err error) {
	if c.Cgroups, err = j.Group.Create(); err != nil {
		return err
	}
	for _, part := range j.Group.Parts() {
		c.CgroupBinds = append(c.CgroupBinds, layout.CgroupBind{Name: part.Name, Bind: layout.Bind{Path: part.Path}})
	}
	if spec.Live {
		if c.Events, err = j.Group.OpenEvents(); err != nil {
			return err
		}
	}
	return j.Group.Limit(cgroup.Limits{MemoryBytes: spec.Limits.MemoryMB << 20, CPUs: spec.Limits.CPUCount, Pids: spec.Limits.MaxProcesses})
}

// addCPUList gives a jail that will run on only some of the CPUs a list of its own.
func (j *jailBackend) addCPUList(c *jail.Config, spec *backend.Spec) (err error) {
	if c.Reduced || int(spec.Limits.CPUCount) >= len(layout.CPUs()) {
		return nil
	}
	if c.Online, err = os.OpenFile(filepath.Join(j.Scratch.Path, "online"), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	return c.Online.Chmod(0o444)
}

func (j *jailBackend) addCache(c *jail.Config, spec *backend.Spec) (err error) {
	switch {
	case spec.CacheDir != "":
		c.Cache = &jail.Persistent{Dir: spec.CacheDir, UID: os.Geteuid(), GID: os.Getegid()}
	case spec.Cache != "":
		if j.cache, err = j.builder.options.Volumes.Join(spec.Cache); err != nil {
			return err
		}
		c.Cache = &jail.Persistent{UID: j.cache.UID, GID: j.cache.GID}
		c.Cache.Mount, err = j.cache.Mount()
	}
	return err
}

func (j *jailBackend) addScratch(c *jail.Config, spec *backend.Spec) (err error) {
	if !c.NeedsScratch() {
		return nil
	}
	if j.builder.disks == nil {
		c.Scratch = j.Scratch.Path
		if j.ID == 0 {
			return nil
		}
		return j.Scratch.Admit(j.ID)
	}
	if j.disk, err = j.builder.disks.Take(spec.Limits.DiskMB); err != nil {
		return err
	}
	c.Scratch = j.disk.Path()
	c.ScratchMount, err = j.disk.Mount()
	return err
}

func (j *jailBackend) addRoot(c *jail.Config, spec *backend.Spec) (err error) {
	if spec.Image == nil {
		c.Toolchains, c.Etc = j.builder.options.Toolchains, j.builder.etc.Files()
		if err = j.builder.etc.Refresh(); err == nil && c.Reduced {
			c.Readable, err = j.builder.etc.Unaltered()
		}
		return err
	}
	c.Image = &jail.Image{Env: spec.Image.Env, FirstID: j.builder.options.Images.ImageIDs.First}
	c.Image.Mount, err = j.builder.images.Mount(spec.Image)
	return err
}

func (j *jailBackend) addWorkspace(c *jail.Config, spec *backend.Spec) (err error) {
	switch {
	case spec.Layer != "":
		if j.layer, err = j.builder.layers.hold(spec.Layer); err == nil {
			c.Layer = &j.layer.Layer
		}
	case spec.Dir != "":
		c.Persistent = &jail.Persistent{Dir: spec.Dir, UID: os.Geteuid(), GID: os.Getegid(), HasTmp: spec.Private}
	case spec.Volume != "":
		if j.volume, err = j.builder.options.Volumes.Join(spec.Volume); err != nil {
			return err
		}
		if j.volumeDisk, err = j.volume.AsDisk(); err != nil {
			return err
		}
		c.Persistent = &jail.Persistent{UID: j.volume.UID, GID: j.volume.GID, HasTmp: spec.Private}
		c.Persistent.Mount, err = j.volume.Mount()
	}
	return err
}

func (j *jailBackend) features() helperproto.Features {
	b, parent := j.builder, j.builder.options.Cgroups
	f := helperproto.Features{
		Reduced: b.options.Reduced, Disk: j.disk != nil || j.volume != nil,
		Memory: parent.Version(cgroup.Memory), CPU: parent.Version(cgroup.CPU),
		Pids: parent.Version(cgroup.Pids), CPUAcct: parent.Version(cgroup.CPUAcct),
	}
	if parent.Problem != nil {
		f.CgroupProblem = parent.Problem.Error()
	}
	if b.diskProblem != nil {
		f.DiskProblem = b.diskProblem.Error()
	}
	return f
}

func (j *jailBackend) Usage() (usage helperproto.Usage, err error) {
	usage.CgroupUsage, err = j.Group.Usage()
	if err == nil && j.disk != nil {
		usage.DiskFull, err = j.disk.Full()
	}
	if err == nil && j.volume != nil {
		j.volume.ReserveJournalIfUsed()
		_, err = j.volumeDisk.Full() // the daemon judges the quota
	}
	return usage, err
}

func (j *jailBackend) Stop() error {
	if j.agent != nil {
		var grace time.Duration
		if j.builder.options.Reduced {
			grace = agentGrace
		}
		timer := time.AfterFunc(grace, func() { _ = j.agent.Kill() })
		_, err := j.agent.Wait() // PID 1 is the last of its namespace to go
		timer.Stop()
		if err != nil {
			return err
		}
	}
	if j.disk != nil {
		j.builder.disks.Release(j.disk)
	}
	j.builder.options.Volumes.Release(j.volume)
	j.builder.options.Volumes.Release(j.cache)
	return j.builder.ReleaseLayer(j.layer)
}

// A Layer is a scratch directory that holds a directory for the daemon to fill. Root mounts
// that directory and deletes it, and never reads it.
type Layer struct {
	jail.Layer
	ID      helperproto.LayerID
	scratch *scratch.Dir
	holders int // the layer's lease, and the sandboxes that lie on it
}

// A layerSet has the layers that are held.
type layerSet struct {
	mu   sync.Mutex
	byID map[helperproto.LayerID]*Layer
}

// NewLayer returns a held layer, and the directory for uid and gid to fill.
func (b *Builder) NewLayer(uid, gid int) (*Layer, *os.File, error) {
	if err := b.NeedDisks("a layer needs the job to have a disk"); err != nil {
		return nil, nil, err
	}
	s, err := scratch.New(b.options.Scratch)
	if err != nil {
		return nil, nil, err
	}
	l := &Layer{jail.Layer{Dir: filepath.Join(s.Path, "files"), UID: uid, GID: gid}, helperproto.LayerID(s.Name()), s, 1}
	var dir *os.File
	if err = errors.Join(os.Mkdir(l.Dir, 0o755), os.Chown(l.Dir, uid, gid)); err == nil {
		// A mount of its own: ".." ends there, and nothing can be linked or moved into it.
		dir, err = mount.ClonePrivate(l.Dir, 0)
	}
	if err != nil {
		return nil, nil, errors.Join(err, l.remove())
	}
	b.layers.mu.Lock()
	defer b.layers.mu.Unlock()
	b.layers.byID[l.ID] = l
	return l, dir, nil
}

func (l *Layer) remove() error { return l.scratch.Remove(&cgroup.Group{}) }

func (all *layerSet) hold(id helperproto.LayerID) (*Layer, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	l := all.byID[id]
	if l == nil {
		return nil, fmt.Errorf("there is no layer %.80q", id)
	}
	l.holders++
	return l, nil
}

// ReleaseLayer lets go of a layer, which may be nil. The last holder deletes it.
func (b *Builder) ReleaseLayer(l *Layer) error {
	if l == nil {
		return nil
	}
	b.layers.mu.Lock()
	l.holders--
	if l.holders > 0 {
		b.layers.mu.Unlock()
		return nil
	}
	delete(b.layers.byID, l.ID)
	b.layers.mu.Unlock()
	return l.remove()
}
