package builder

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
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
	image   imageParts
	// volumes have the workspace and the drive. Each of the gauges tells what this jail writes to one of them.
	volumes []*disk.Volume
	gauges  []*disk.Disk
	// cache is the volume of the build cache, or nil.
	cache *disk.Volume
	agent *os.Process
	// relay passes the agent a new connection, and is never read. It is nil unless the jail is kept.
	relay *os.File
	// freezable is set if the cgroup has been made to be frozen.
	freezable bool
}

func (j *jailBackend) Start(_ context.Context, spec *backend.Spec) (guest *os.File, _ helperproto.Features, err error) {
	b := j.builder
	c := jail.Config{Agent: b.agent, Reduced: b.options.Reduced, Base: b.options.Base, Unfinished: spec.Unfinished, ID: j.ID, ShmBytes: spec.ShmBytes()}
	defer c.Close()
	if spec.Keep != "" {
		if j.relay, c.Relay, err = wire.Pair(); err != nil {
			return nil, helperproto.Features{}, err
		}
	}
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
	} else if errors.Is(err, jail.ErrNoOverlay) {
		err = &helperproto.Problem{Message: err.Error(), Hint: "the operator can load the module overlay, or boot a newer kernel"}
	}
	return guest, j.features(), err
}

func (j *jailBackend) addCgroup(c *jail.Config, spec *backend.Spec) (err error) {
	create := j.Group.Create
	j.freezable = spec.Live && j.Group.CanFreeze()
	if j.freezable {
		create = j.Group.CreateFreezable
	}
	if c.Cgroups, err = create(); err != nil {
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
	switch {
	case spec.Drive != "":
		return j.addDrive(c, spec)
	case spec.Purpose == imageproto.ToWriteLayer:
		return j.addNewLayer(c)
	case j.builder.disks == nil:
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
	if spec.Kind == helperproto.ImageJail {
		return j.addImage(c, spec)
	}
	c.Toolchains, c.Etc = j.builder.options.Toolchains, j.builder.etc.Files()
	if err = j.builder.etc.Refresh(); err == nil && c.Reduced {
		c.Readable, err = j.builder.etc.Unaltered()
	}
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
		volume, err := j.builder.options.Volumes.Join(spec.Volume)
		if err != nil {
			return err
		}
		c.Persistent = &jail.Persistent{UID: volume.UID, GID: volume.GID, HasTmp: spec.Private}
		c.Persistent.Mount, err = j.use(volume)
		return err
	}
	return err
}

// use takes over a volume that is held, and returns a detached mount of it.
func (j *jailBackend) use(volume *disk.Volume) (*os.File, error) {
	j.volumes = append(j.volumes, volume)
	gauge, err := volume.AsDisk()
	if err != nil {
		return nil, err
	}
	j.gauges = append(j.gauges, gauge)
	return volume.Mount()
}

func (j *jailBackend) features() helperproto.Features {
	b, parent := j.builder, j.builder.options.Cgroups
	f := helperproto.Features{
		Reduced: b.options.Reduced, Disk: j.disk != nil || len(j.volumes) > 0, Freezer: j.freezable,
		Memory: parent.Version(cgroup.Memory), CPU: parent.Version(cgroup.CPU),
		Pids: parent.Version(cgroup.Pids), CPUAcct: parent.Version(cgroup.CPUAcct),
	}
	if parent.Problem != nil {
		f.CgroupProblem = parent.Problem.Error()
	}
	if b.diskProblem != nil {
		f.DiskProblem = b.diskProblem.Error()
	}
	if b.sharingProblem != nil {
		f.SharingProblem = b.sharingProblem.Error()
	}
	return f
}

func (j *jailBackend) Usage() (usage helperproto.Usage, err error) {
	usage.CgroupUsage, err = j.Group.Usage()
	if err == nil && j.disk != nil {
		usage.DiskFull, err = j.disk.Full()
	}
	if err == nil && j.image.written != nil {
		usage.DiskFull, err = j.image.written.Full()
	}
	for i := 0; err == nil && i < len(j.gauges); i++ {
		j.volumes[i].ReserveJournalIfUsed()
		_, err = j.gauges[i].Full() // the daemon judges the quota
	}
	return usage, err
}

func (j *jailBackend) Freeze() error { return j.Group.Freeze() }
func (j *jailBackend) Thaw() error   { return j.Group.Thaw() }

func (*jailBackend) Save(helperproto.VolumeID) error {
	return errors.New("only a microVM's memory can be saved")
}

func (j *jailBackend) Connect() (*os.File, error) {
	if j.relay == nil {
		return nil, errors.New("the jail takes no second connection")
	}
	ours, theirs, err := wire.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	if err := wire.SendSocket(j.relay, theirs); err != nil {
		ours.Close()
		return nil, fmt.Errorf("the guest agent has gone: %w", err)
	}
	return ours, nil
}

// endAgent returns once nothing runs in the jail.
func (j *jailBackend) endAgent() error {
	j.relay.Close()
	agent := j.agent
	if agent == nil {
		return nil
	}
	kill := func() { _ = agent.Kill() } // It may have exited.
	if j.builder.options.Reduced {
		defer time.AfterFunc(agentGrace, kill).Stop()
	} else {
		kill()
	}
	if j.freezable {
		_ = j.Group.Thaw() // On cgroup v1 a frozen process does not die. The group may not have been made.
	}
	if _, err := agent.Wait(); err != nil { // PID 1 is the last of its namespace to go
		return err
	}
	j.agent = nil
	return nil
}

func (j *jailBackend) Stop() error {
	if err := j.endAgent(); err != nil {
		return err
	}
	b := j.builder
	if j.disk != nil {
		b.disks.Release(j.disk)
	}
	if j.image.written != nil {
		j.image.written.Close()
	}
	b.imageLayers.Release(j.image.layers)
	for _, volume := range append(j.volumes, j.cache) {
		b.options.Volumes.Release(volume)
	}
	return b.ReleaseLayer(j.layer)
}
