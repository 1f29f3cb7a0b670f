// Package jail is the host's half of isolating a process tree: Launch starts the guest
// agent in new namespaces, and sends it a plan. Package layout describes the jail.
// The agent builds it from that description or, on a Base, finds it built.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package jail

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Config describes one jail.
type Config struct {
	// Agent is the guest agent's executable.
	Agent *os.File
	// Reduced does without namespaces: Landlock, seccomp and rlimits alone.
	Reduced bool
	// ID is the job's host uid and gid, which only root can choose. Zero keeps
	// those of this process.
	ID int
	// Scratch is a directory that ID, and no other user, can pass through. It
	// will hold all that the job writes.
	Scratch string
	// ScratchMount, unless nil, is a detached mount of Scratch for the jail to take.
	ScratchMount *os.File
	// Image, unless nil, is the root. Otherwise the root has the host's programs, Etc as its /etc, and Toolchains.
	Image      *Image
	Etc        string
	Toolchains []string
	// Base, unless nil, speeds up the jails that it fits. It needs ID.
	Base *Base
	// Layer, unless nil, is what the workspace holds from the start. It needs ID and ScratchMount.
	Layer *Layer
	// Persistent, unless nil, has the workspace and the home. It does not go with a Layer.
	Persistent *Persistent
	ShmBytes   int64
	// Unfinished has the guest agent keep its power to mount, until the daemon has sent it a guestproto.View.
	Unfinished bool
	// Sources, and after them the HomeDir of Cache unless that is nil, are what such a View can mount.
	Sources Sources
	Cache   *Persistent
	// Readable are further paths of the host that a job may read under reduced isolation.
	Readable []string
	// Online, unless nil, is a file for the list of the job's CPUs, open for writing.
	Online *os.File
	// Relay, unless nil, is one end of a wire.Pair. Each socket that wire.SendSocket passes to it takes the
	// place of the agent's connection. The agent then outlasts a connection, and ends with the other end.
	Relay *os.File
	// Cgroups are the files by which the job, and not the agent, joins its cgroup.
	Cgroups []*os.File
	// CgroupBinds show the job that cgroup. They have only their paths.
	CgroupBinds []layout.CgroupBind
	// Events are the files by which the agent tells which of its processes have met a limit of that cgroup.
	Events sys.EventFiles
}

// Close closes the mounts, the relay and the cgroup files, which a jail does not need after Launch.
func (c *Config) Close() {
	c.ScratchMount.Close()
	if c.Image != nil {
		for _, layer := range c.Image.Layers {
			layer.Mount.Close()
		}
	}
	for _, p := range []*Persistent{c.Persistent, c.Cache} {
		if p != nil {
			p.Mount.Close()
		}
	}
	c.Online.Close()
	c.Relay.Close()
	for _, f := range c.Cgroups {
		f.Close()
	}
	c.Events.Close()
}

// agentEnv keeps the agent's runtime small, and free of signals and timers.
var agentEnv = []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1,containermaxprocs=0,updatemaxprocs=0"}

// Launch starts a guest agent in a new jail, and returns it with a socket to it.
// The caller must reap the process.
func Launch(c Config) (agent *os.Process, socket *os.File, err error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, nil, err
	}
	ours, theirs, err := wire.Pair()
	if err != nil {
		null.Close()
		return nil, nil, err
	}
	l := launcher{Config: c, files: []*os.File{null, null, null, theirs}, opened: []*os.File{null, theirs}}
	agent, err = l.start(ours)
	for _, f := range l.opened {
		f.Close()
	}
	if err != nil {
		ours.Close()
		return nil, nil, err
	}
	return agent, ours, nil
}

type launcher struct {
	Config
	files  []*os.File // what the agent inherits
	opened []*os.File // the files that Launch must close
}

// pass adds a file to those that the agent inherits, and returns its number there.
func (l *launcher) pass(f *os.File) (fd int) {
	l.files = append(l.files, f)
	return len(l.files) - 1
}

// handOver passes a file, and leaves it for Launch to close.
func (l *launcher) handOver(f *os.File) (fd int) {
	l.opened = append(l.opened, f)
	return l.pass(f)
}

func (l *launcher) start(socket *os.File) (*os.Process, error) {
	// By descriptor, since the job's user may be unable to reach the path.
	program := sys.PathOf(l.pass(l.Agent))
	p, err := l.plan()
	if err != nil {
		return nil, err
	}
	var agent *os.Process
	if p.Built {
		agent, err = l.startOnBase(&p, program)
	} else {
		agent, err = l.startUnbuilt(program)
	}
	if err != nil {
		return nil, fmt.Errorf("start the guest agent: %w", err)
	}
	if err := wire.WriteMessage(socket, layout.TypePlan, &p); err != nil {
		_ = agent.Kill() // The agent may have exited.
		_, errWait := agent.Wait()
		return nil, errors.Join(err, errWait)
	}
	return agent, nil
}

// startUnbuilt starts an agent that will build its jail itself.
func (l *launcher) startUnbuilt(program string) (agent *os.Process, err error) {
	attr := &os.ProcAttr{Dir: "/", Env: agentEnv, Files: l.files, Sys: l.attributes()}
	start := func() (err error) {
		agent, err = os.StartProcess(program, []string{layout.AgentName}, attr)
		return sys.WithoutPath(err) // the path is only a descriptor's
	}
	groups := l.Sources.standInGroups()
	if l.ID == 0 || len(groups) == 0 {
		err = start()
		return agent, err
	}
	// The jail's user namespace does not map these groups, so that the job can give no file to one. The agent can only inherit them.
	// Nothing may drop them either, since a group can be what denies a file.
	attr.Sys.Credential.NoSetGroups, attr.Sys.GidMappingsEnableSetgroups = true, false
	err = sys.OnOwnThread(func() error {
		if err := unix.Setgroups(groups); err != nil {
			return fmt.Errorf("take the stand-ins for your groups: %w", err)
		}
		return start()
	})
	return agent, err
}

func (l *launcher) plan() (p layout.Plan, _ error) {
	p = layout.Plan{Reduced: l.Reduced, Unfinished: l.Unfinished, Built: l.fitsBase(), ShmBytes: l.ShmBytes, Readable: l.Readable}
	if l.Relay != nil {
		p.RelayFD = l.pass(l.Relay)
	}
	for _, add := range []func(*layout.Plan) error{l.planRoot, l.planLimits, l.planSources, l.planScratch, l.planPersistent} {
		if err := add(&p); err != nil {
			return p, err
		}
	}
	return p, nil
}

func (l *launcher) planRoot(p *layout.Plan) (err error) {
	if l.Image != nil {
		p.Image.ImageUse = l.Image.ImageUse
		return nil
	}
	bind := l.bind
	if p.Built { // The Base has these already.
		bind = func(source string) (layout.Bind, error) { return layout.Bind{Path: source}, nil }
	}
	for _, dir := range l.Toolchains {
		b, err := bind(dir)
		if err != nil {
			return err
		}
		p.Toolchains = append(p.Toolchains, b)
	}
	p.Etc, err = bind(l.Etc)
	return err
}

func (l *launcher) planLimits(p *layout.Plan) (err error) {
	for _, f := range l.Cgroups {
		p.CgroupFDs = append(p.CgroupFDs, l.pass(f))
	}
	for i, event := range l.Events {
		if event.File != nil {
			p.Events[i].FD, p.Events[i].Key = l.pass(event.File), event.Key
		}
	}
	for _, c := range l.CgroupBinds {
		if c.Bind, err = l.bind(c.Path); err != nil {
			return err
		}
		p.CgroupBinds = append(p.CgroupBinds, c)
	}
	if l.Online != nil {
		p.OnlineFD = l.pass(l.Online)
		p.Online, err = l.bind(l.Online.Name())
	}
	return err
}

// bind clones the mount of source for an agent that may be unable to reach it.
func (l *launcher) bind(source string) (layout.Bind, error) {
	if l.ID == 0 || l.Reduced {
		return layout.Bind{Path: source}, nil
	}
	f, err := mount.ClonePrivate(source, 0)
	if err != nil {
		return layout.Bind{}, err
	}
	return layout.Bind{Path: source, FD: l.handOver(f)}, nil
}

func (l *launcher) attributes() *syscall.SysProcAttr {
	// Its own session: no controlling terminal to push input into, and no Ctrl-C from it.
	attr := &syscall.SysProcAttr{Setsid: true}
	if l.Reduced {
		if l.ID != 0 {
			attr.Credential = &syscall.Credential{Uid: uint32(l.ID), Gid: uint32(l.ID)}
		}
		return attr
	}
	uid, gid := os.Geteuid(), os.Getegid()
	if l.ID != 0 {
		uid, gid = l.ID, l.ID
		attr.GidMappingsEnableSetgroups = true // to drop root's groups
		attr.Credential = &syscall.Credential{Uid: layout.JobID, Gid: layout.JobID}
	}
	attr.Cloneflags = layout.Namespaces
	attr.UidMappings, attr.GidMappings = only(layout.JobID, uid), only(layout.JobID, gid)
	// The agent is not uid 0 inside, so capabilities survive the exec only as ambient ones.
	// An overlay keeps the capabilities of whoever mounted it, and needs the first for its work directory.
	attr.AmbientCaps = append([]uintptr{unix.CAP_DAC_OVERRIDE, unix.CAP_SETPCAP}, layout.AgentCapabilities...)
	if l.Image == nil {
		return attr
	}
	attr.UidMappings, attr.GidMappings = l.owners(), l.owners()
	attr.AmbientCaps = append(attr.AmbientCaps, unix.CAP_CHOWN, unix.CAP_FOWNER) // The agent adds files of root's to the image.
	if l.Image.HasUsers() {
		attr.Credential, attr.AmbientCaps = &syscall.Credential{}, nil
	}
	return attr
}

// CheckToolchain says why dir cannot be brought into jails, if it cannot.
func CheckToolchain(dir string) error {
	if !filepath.IsAbs(dir) || filepath.Clean(dir) != dir || strings.Contains(dir, ":") {
		return fmt.Errorf("toolchain %q is not a clean absolute path without a colon", dir)
	}
	for _, own := range []string{layout.WorkspacePath, layout.HomePath, layout.TmpPath, "/var/tmp", "/etc", "/dev", "/proc", "/sys"} {
		if layout.Within(own, dir) || own != layout.TmpPath && own != layout.HomePath && layout.Within(dir, own) {
			return fmt.Errorf("toolchain %s overlaps the jail's own %s", dir, own)
		}
	}
	info, err := os.Stat(dir)
	if err != nil {
		return fmt.Errorf("toolchain %s: %w", dir, sys.WithoutPath(err))
	}
	if !info.IsDir() {
		return fmt.Errorf("toolchain %s is not a directory", dir)
	}
	return nil
}
