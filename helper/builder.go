package helper

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/jail"
)

// agentGrace is how long an agent without a pid namespace gets to end its job's
// processes, which its own death would not.
const agentGrace = 2 * time.Second

// BuilderConfig configures a Builder.
type BuilderConfig struct {
	// Agent is the path of the guest agent's executable.
	Agent string
	// Scratch is a folder of this user's, which will hold a folder per sandbox.
	Scratch    string
	Cgroups    *cgroup.Parent
	Toolchains []string
	Reduced    bool
	// IDs are the host uids for jobs. The zero value runs them as this user.
	IDs IDRange
	// Disks asks for a file system for each job, which takes root.
	Disks bool
}

// A Builder makes sandboxes with the rights of this process.
type Builder struct {
	config BuilderConfig
	agent  *os.File
	ids    idPool
	// disks is nil if none were asked for, or diskProblem says why there are none.
	disks       *diskPool
	diskProblem error
}

// NewBuilder returns a Builder, after clearing away what dead ones left in Scratch.
func NewBuilder(c BuilderConfig) (*Builder, error) {
	for _, dir := range c.Toolchains {
		if err := jail.CheckToolchain(dir); err != nil {
			return nil, err
		}
	}
	if c.IDs.Count == 0 && isHostRoot() {
		return nil, errors.New("a job must not run as root, and there is no other uid to give it")
	}
	if err := prepareScratch(c.Scratch); err != nil {
		return nil, err
	}
	agent, err := openAgent(c.Agent, c.IDs.Count == 0)
	if err != nil {
		return nil, err
	}
	sweep(c.Scratch, c.Cgroups)
	b := &Builder{config: c, agent: agent, ids: idPool{IDRange: c.IDs}}
	if c.Disks {
		b.disks, b.diskProblem = newDiskPool(c.Scratch)
	}
	return b, nil
}

// Close releases the Builder, once its sandboxes are destroyed.
func (b *Builder) Close() error {
	if b.disks != nil {
		b.disks.close()
	}
	return b.agent.Close()
}

func (b *Builder) features() Features {
	parent := b.config.Cgroups
	f := Features{
		Reduced: b.config.Reduced,
		Memory:  parent.Version(cgroup.Memory), CPU: parent.Version(cgroup.CPU),
		Pids: parent.Version(cgroup.Pids), CPUAcct: parent.Version(cgroup.CPUAcct),
	}
	if parent.Problem != nil {
		f.CgroupProblem = parent.Problem.Error()
	}
	if f.Disk = b.disks != nil; b.diskProblem != nil {
		f.DiskProblem = b.diskProblem.Error()
	}
	return f
}

// Create starts a guest agent in a new jail. The agent's first frame says
// whether it could build the inside.
func (b *Builder) Create(_ context.Context, limits Limits) (*Sandbox, error) {
	p := &parts{builder: b}
	guest, err := p.build(limits)
	if err != nil {
		return nil, errors.Join(err, p.destroy())
	}
	return &Sandbox{Guest: guest, Features: b.features(), usage: p.usage, destroy: p.destroy}, nil
}

// parts are what a sandbox holds of the host, as far as it has been built.
type parts struct {
	builder *Builder
	id      int
	scratch *scratch
	group   *cgroup.Group
	disk    *disk
	agent   *os.Process
}

func (p *parts) build(limits Limits) (guest *os.File, err error) {
	c := &p.builder.config
	if p.id, err = p.builder.ids.take(); err != nil {
		return nil, err
	}
	if p.scratch, err = newScratch(c.Scratch); err != nil {
		return nil, err
	}
	p.group = c.Cgroups.Group(p.scratch.name())
	join, err := p.group.Create()
	if err != nil {
		return nil, err
	}
	defer closeAll(join)
	memory := limits.MemoryMB << 20
	if err := p.group.Limit(cgroup.Limits{MemoryBytes: memory, CPUs: limits.CPUCount, Pids: limits.MaxProcesses}); err != nil {
		return nil, err
	}
	config := jail.Config{
		Agent: p.builder.agent, Reduced: c.Reduced, ID: p.id, Scratch: p.scratch.path,
		Toolchains: c.Toolchains, ShmBytes: memory, Cgroups: join,
	}
	if p.builder.disks != nil {
		if p.disk, err = p.builder.disks.take(limits.DiskMB); err == nil {
			config.Scratch = p.disk.path()
			config.ScratchMount, err = p.disk.mount()
			defer config.ScratchMount.Close()
		}
	} else if p.id != 0 {
		err = p.scratch.admit(p.id)
	}
	if err != nil {
		return nil, err
	}
	p.agent, guest, err = jail.Launch(config)
	return guest, err
}

func (p *parts) usage() (usage Usage, err error) {
	if usage.Usage, err = p.group.Usage(); err == nil && p.disk != nil {
		usage.DiskFull, err = p.disk.gauge()
	}
	return usage, err
}

// destroy stops at the first error. The scratch folder then stays as the record
// of what is left, for the next sweep, and the uid stays out of use.
func (p *parts) destroy() error {
	if p.agent != nil {
		var grace time.Duration
		if p.builder.config.Reduced {
			grace = agentGrace
		}
		timer := time.AfterFunc(grace, func() { _ = p.agent.Kill() })
		_, err := p.agent.Wait() // PID 1 is the last of its namespace to go
		timer.Stop()
		if err != nil {
			return err
		}
	}
	if p.disk != nil {
		p.builder.disks.release(p.disk)
	}
	if p.scratch != nil {
		if err := p.scratch.remove(p.builder.config.Cgroups); err != nil {
			return err
		}
	}
	p.builder.ids.release(p.id)
	return nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}
