// Package vminit is a microVM's init. It builds the same jail that the helper
// would build on the host, so that a job meets the same user, files, limits and
// filter on every backend. Package vmproto draws its exchange with the helper.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package vminit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/internal/sys/writeback"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// The ids that the jail maps. No other process of this machine has any but root's.
const (
	jobID        = 1000
	firstImageID = 100_000
)

// Main runs the machine, and stops it once the helper has hung up.
func Main() int {
	if os.Getpid() != 1 || os.Args[0] != vmproto.InitPath { // anywhere else, it would reboot the host
		fmt.Fprintln(os.Stderr, vmproto.InitName+": this program is started by the kernel of a microVM")
		return 2
	}
	var m machine
	err := m.boot()
	if err == nil {
		err = m.serve()
	}
	m.halt()
	if err != nil {
		fmt.Fprintln(os.Stderr, vmproto.ConsolePrefix+err.Error())
		_ = sys.Retry(func() error { return unix.IoctlSetInt(2, unix.TCSBRK, 1) }) // tcdrain, or the line is lost
	}
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART) // Firecracker exits when its guest reboots
	return 1
}

type machine struct {
	plan    vmproto.Plan
	program *os.File // the guest agent's
	group   *cgroup.Group
	// relay passes the daemon's connections to the guest agent, which gets agentsRelay.
	relay, agentsRelay *os.File
	scratch            *writeback.Watch
}

func (m *machine) boot() error {
	text, err := os.ReadFile(vmproto.PlanPath)
	if err == nil {
		err = json.Unmarshal(text, &m.plan)
	}
	if err != nil {
		return err
	}
	if m.program, err = os.Open(vmproto.AgentPath); err != nil { // before the initramfs is out of reach
		return err
	}
	if m.relay, m.agentsRelay, err = wire.Pair(); err != nil {
		return err
	}
	if err := prepareSystem(m.plan.Modules); err != nil {
		return err
	}
	if err := mountLayers(m.plan.Layers); err != nil || m.plan.KeepsFiles {
		return err
	}
	return m.buildJail()
}

// halt kills the jail, and writes its files to a drive that outlasts the machine.
func (m *machine) halt() {
	if m.plan.KeepsFiles {
		_ = unix.Kill(-1, unix.SIGKILL) // There may be no process left.
		unix.Sync()
	}
}

// mountScratch mounts the drive that has the job's files.
func (m *machine) mountScratch() error {
	options := "noinit_itable,nobarrier"
	if m.plan.KeepsFiles { // These are the options of a volume, for the same reasons.
		options = "noinit_itable,errors=remount-ro,nodioread_nolock,data_err=abort"
	}
	if err := mountAt(vmproto.ScratchDevice, scratchPath, "ext4", 0, options); err != nil {
		return err
	}
	scratch, err := os.Open(scratchPath)
	if err != nil {
		return err
	}
	m.scratch = writeback.NewWatch(vmproto.ScratchDevice, scratch)
	return nil
}

func (m *machine) buildJail() error {
	defer m.program.Close()
	if err := m.mountScratch(); err != nil {
		return err
	}
	cgroups := cgroup.Discover()
	if cgroups.Problem != nil {
		return cgroups.Problem
	}
	m.group = cgroups.Group("job")
	join, err := m.group.Create()
	if err != nil {
		return err
	}
	if err := m.group.Limit(cgroup.Limits{MemoryBytes: m.plan.MemoryMB << 20, CPUs: m.plan.CPUCount}); err != nil {
		return err
	}
	events, err := m.group.OpenEvents()
	if err != nil {
		return err
	}
	c := jail.Config{
		Agent: m.program, ID: jobID, Scratch: scratchPath, ShmBytes: m.plan.ShmBytes, Cgroups: join, Events: events, Unfinished: m.plan.Unfinished, Relay: m.agentsRelay,
		CgroupBinds: []layout.CgroupBind{{Bind: layout.Bind{Path: m.group.Parts()[0].Path}}},
	}
	defer c.Close()
	if c.Image, err = imageOf(&m.plan); err != nil {
		return err
	}
	if c.ScratchMount, err = mount.ClonePrivate(scratchPath, 0); err != nil {
		return err
	}
	_, agent, err := jail.Launch(c)
	if err != nil {
		return err
	}
	defer agent.Close()
	f, err := wire.NewConn(agent).Recv()
	if err != nil || f.Type == guestproto.TypeHello {
		return err
	}
	failure, err := wire.Parse[guestproto.Failure](f)
	return errors.Join(&failure, err)
}

func (m *machine) usage() (vmproto.Usage, error) {
	if m.group == nil { // The jail is built at Wake.
		return vmproto.Usage{}, nil
	}
	var disk unix.Statfs_t
	u, err := m.group.Usage()
	err = errors.Join(err, sys.Statfs(scratchPath, &disk))
	return vmproto.Usage{
		CgroupUsage: u,
		DiskUsed:    int64(disk.Blocks-disk.Bfree) * disk.Bsize, DiskFree: int64(disk.Bavail) * disk.Bsize, InodesFree: int64(disk.Ffree),
		WritesLost: m.scratch.Err() != nil,
	}, err
}
