package microvm

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
)

// maxCPUs is the most that Firecracker gives a guest.
const maxCPUs = 32

// Machines holds what a Builder's microVMs share.
type Machines struct {
	config    *config.Config
	volumes   *disk.Volumes
	cgroups   *cgroup.Parent
	finder    finder
	snapshots snapshots

	// Our own programs stay open, so that an upgrade cannot mix two versions of them.
	agent, init, vmctl *os.File
	// notInstalled is why init or vmctl is nil. Only a job for a microVM is refused for that.
	notInstalled error
	agentHash    func() ([]byte, error)
}

// NewMachines returns the maker of microVMs, after deleting the snapshots that are stale. open opens our own programs.
func NewMachines(c *config.Config, volumes *disk.Volumes, agent *os.File, cgroups *cgroup.Parent, open func(string) (*os.File, error)) (*Machines, error) {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	m := &Machines{
		config: c, volumes: volumes, cgroups: cgroups, agent: agent,
		snapshots: snapshots{dir: filepath.Join(c.StateDir, "snapshots"), limit: c.Firecracker.MaxSnapshots, bootID: strings.TrimSpace(string(bootID)) + "."},
		// The agent may be a copy in memory, which has no lasting stamp.
		agentHash: sync.OnceValues(func() ([]byte, error) {
			hash := sha256.New()
			_, err := io.Copy(hash, io.NewSectionReader(agent, 0, math.MaxInt64))
			return hash.Sum(nil), err
		}),
	}
	if m.init, m.notInstalled = openInstalled(vmproto.InitName, open); m.notInstalled == nil {
		m.vmctl, m.notInstalled = openInstalled(vmproto.VMCtlName, open)
	}
	m.snapshots.prune()
	return m, nil
}

func openInstalled(name string, open func(string) (*os.File, error)) (*os.File, error) {
	path, err := backend.Installed(name)
	if err != nil {
		return nil, err
	}
	f, err := open(path)
	if err == nil && isDynamic(path) { // There are no libraries where it runs.
		f.Close()
		return nil, fmt.Errorf("%s is linked dynamically: build it with CGO_ENABLED=0", path)
	}
	return f, err
}

// Close releases the programs that NewMachines opened.
func (m *Machines) Close() {
	m.init.Close()
	m.vmctl.Close()
}

// New returns the backend of one microVM.
func (m *Machines) New(r *backend.Resources) backend.Backend {
	return &machine{Resources: r, shared: m, files: map[vmproto.File]chrootFile{}}
}

// A vmConfig is all that makes one freshly booted guest differ from another.
type vmConfig struct {
	release  release
	kernel   *assets.Asset
	image    imageDrives
	warm     bool
	hardware vmproto.Machine
	plan     vmproto.Plan
	diskMB   int64
}

// configure checks all that a microVM relies on, each time: any of it may have been changed.
func (m *Machines) configure(ctx context.Context, r *backend.Resources, spec *backend.Spec) (c vmConfig, err error) {
	problem := func(err error, hint string) error { return &helperproto.Problem{Message: err.Error(), Hint: hint} }
	warm := *spec.Profile.WarmStart && spec.Purpose != imageproto.ForBuildStep // No second guest would have that step's layers.
	c = vmConfig{warm: warm, diskMB: spec.Limits.DiskMB, hardware: vmproto.Machine{
		// The guest also holds its kernel with the page tables, init, and the guest agent with its listing.
		MemoryMB: spec.Limits.MemoryMB + 144 + spec.Limits.MemoryMB/32,
		CPUs:     min(spec.Limits.CPUCount, maxCPUs), CommandLine: commandLine(spec.Profile.BootArgs), TrackDirtyPages: warm || spec.Drive != "",
		SyncScratch: spec.Drive != "",
	}}
	c.plan = vmproto.Plan{Image: spec.ImageUse, MemoryMB: spec.Limits.MemoryMB, ShmBytes: spec.ShmBytes(), CPUCount: c.hardware.CPUs, Unfinished: spec.Unfinished, KeepsFiles: spec.Drive != ""}
	if c.image, c.plan.Layers, err = arrange(spec.Layers); err != nil {
		return c, err
	}
	c.hardware.ImageDrives = c.image.count()
	if m.notInstalled != nil {
		return c, problem(m.notInstalled, "the operator can install "+vmproto.InitName+" and "+vmproto.VMCtlName+" beside the helper or the embedding program, and restart agent-runner")
	}
	if c.release, err = m.finder.find(ctx, m.config.Firecracker.Binary, m.config.Firecracker.Jailer); err != nil {
		return c, problem(err, "the operator can install firecracker and jailer from one official release, as root, in /usr/local/bin")
	}
	if c.kernel, err = m.config.FindKernel(spec.Profile.Kernel); err != nil {
		return c, err
	}
	if _, err := rootonly.Path(r.Scratch.Path); err != nil {
		return c, problem(err, "the operator can mend its owner and mode, or move state_dir")
	}
	if err := checkKVM(); err != nil {
		return c, problem(err, "microVMs need KVM: a host with hardware virtualization, or a VM with nested virtualization, and the kvm module loaded")
	}
	// Without a cgroup, nothing could find the VMM of a helper that died.
	if m.cgroups.Version(cgroup.Memory) == 0 {
		return c, problem(fmt.Errorf("a VMM needs a cgroup: %w", m.cgroups.Problem), "start the helper in a cgroup that it may manage (Delegate=yes)")
	}
	return c, nil
}

// commandLine returns the guest kernel's arguments. A profile's come last, and so override ours.
func commandLine(bootArgs string) string {
	args := "console=ttyS0 quiet reboot=k panic=-1 swiotlb=noforce rdinit=" + vmproto.InitPath + " GOMAXPROCS=1"
	if runtime.GOARCH == "amd64" { // the keyboard controller is there only to reset the machine
		args += " i8042.noaux i8042.nomux i8042.dumbkbd"
	}
	return strings.TrimSpace(args + " " + bootArgs)
}

// snapshotKey names the snapshot of a configuration. The limit on processes is no part of it, as that is set after a restore.
func (m *Machines) snapshotKey(c *vmConfig) (string, error) {
	agent, errAgent := m.agentHash()
	var init, vmctl unix.Stat_t
	errStat := errors.Join(sys.Fstat(int(m.init.Fd()), &init), sys.Fstat(int(m.vmctl.Fd()), &vmctl))
	text, err := json.Marshal([]any{agent, stampOf(&init), stampOf(&vmctl), c.release.firecracker, c.kernel, c.image.stamps, c.hardware, c.plan, c.diskMB})
	return fmt.Sprintf("%s%x", m.snapshots.bootID, sha256.Sum256(text)), errors.Join(errAgent, errStat, err)
}
