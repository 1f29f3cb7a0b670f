package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// backends has the kind of sandbox that serves each backend.
var backends = map[rpc.BackendKind]helperproto.Kind{
	rpc.LocalProcess: helperproto.HostJail, rpc.Container: helperproto.ImageJail, rpc.Firecracker: helperproto.MicroVM,
}

// SpecFor returns the sandbox that a request needs. image is nil on local_process.
func (m *Manager) SpecFor(r *rpc.RunJobRequest, image *Image, limits *rpc.Limits) (helperproto.Spec, error) {
	if r.Backend.Kind == rpc.LocalProcess && r.Backend.Profile != "" {
		return helperproto.Spec{}, fault.New(rpc.CodeBackendUnavailable, `leave backend.profile out, or set backend.kind to "container" or "firecracker"`,
			"the backend local_process has no profile %q", r.Backend.Profile)
	}
	spec := helperproto.Spec{
		Kind: backends[r.Backend.Kind], Profile: r.Backend.Profile,
		Limits: helperproto.Limits{MemoryMB: *limits.MemoryMB, CPUCount: *limits.CPUCount, MaxProcesses: *limits.MaxProcesses, DiskMB: *limits.DiskMB},
	}
	switch {
	case image == nil:
	case request.HasUsers(r):
		spec.Top, spec.Purpose, spec.OwnWorkspace = image.Top, imageproto.ForUsers, true
	default:
		pins := slices.ContainsFunc(slices.Collect(maps.Values(r.Policy.Executables)), func(e rpc.Executable) bool { return e.SHA256 != "" })
		spec.Top, spec.ReadOnly = image.Top, pins || policy.ListsPrograms(m.config())
	}
	return spec, nil
}

// UnderProfile returns c with the ceilings of a request's profile, where those are lower, and with its word on root.
// If the profiles cannot be read, no sandbox can be opened either, and that error will say why.
func UnderProfile(ctx context.Context, p Provider, c *config.Config, r *rpc.RunJobRequest) *config.Config {
	if r == nil {
		return c
	}
	backend := r.Backend
	if request.NormalizeBackend(&backend) != nil || backend.Kind == rpc.LocalProcess {
		return c
	}
	profiles, _ := p.Profiles(ctx)
	profile, known := profiles[cmp.Or(backend.Profile, helperproto.DefaultProfile)]
	if !known {
		return c
	}
	lowered, ceilings := *c, profile.Limits
	lowered.RootlessProfile = !profile.Root
	l := lowered.Ceilings()
	l.MemoryMB, l.CPUCount = new(min(*l.MemoryMB, ceilings.MemoryMB)), new(min(*l.CPUCount, ceilings.CPUCount))
	l.MaxProcesses, l.DiskMB = new(min(*l.MaxProcesses, ceilings.MaxProcesses)), new(min(*l.DiskMB, ceilings.DiskMB))
	return &lowered
}

// CheckProfile catches a misspelt name before any job has failed on it, if the profiles can be read.
func (m *Manager) CheckProfile(ctx context.Context, name string) error {
	if name == "" {
		return nil
	}
	profiles, _ := m.Profiles(ctx)
	if _, known := profiles[name]; known || len(profiles) == 0 {
		return nil
	}
	return fault.Invalid("backend.profile", "%q is none of %s", name, namesOf(profiles))
}

func namesOf(profiles map[string]helperproto.Profile) string {
	return strings.Join(slices.Sorted(maps.Keys(profiles)), ", ")
}

// partial are the mechanisms that fall short. A watch can be outrun, an rlimit holds for one user, Landlock lets a job
// see and chmod files that it cannot open, and a filter in the guest alone leaves the VMM all of the host's system calls.
var partial = []rpc.Mechanism{rpc.NoMechanism, "watched", "rlimit_nproc", "landlock", "guest_seccomp"}

// Isolation says what the sandbox enforces, and how.
func (s *Sandbox) Isolation() rpc.Isolation { return isolation(s.Features()) }

func isolation(f helperproto.Features) rpc.Isolation {
	if f.MicroVM {
		i := rpc.Isolation{Filesystem: "microvm", Network: "microvm", Memory: "microvm", CPU: "microvm", Disk: "microvm", Processes: "guest_cgroup_v2", Syscalls: "seccomp"}
		if f.Unfiltered {
			i.Syscalls = "guest_seccomp"
		}
		return i
	}
	cgroupOr := func(version int, fallback rpc.Mechanism) rpc.Mechanism {
		if version == 0 {
			return fallback
		}
		return rpc.Mechanism(fmt.Sprintf("cgroup_v%d", version))
	}
	i := rpc.Isolation{
		Filesystem: "mount_namespace", Network: "network_namespace", Syscalls: "seccomp", Disk: rpc.NoMechanism,
		Memory: cgroupOr(f.Memory, "watched"), CPU: cgroupOr(f.CPU, rpc.NoMechanism), Processes: cgroupOr(f.Pids, "rlimit_nproc"),
	}
	if f.Disk {
		i.Disk = "loop_ext4"
	}
	if f.Reduced {
		i.Filesystem, i.Network = "landlock", "seccomp"
	}
	return i
}

// Require fails unless the sandbox enforces each of the keys in full.
func (s *Sandbox) Require(keys []rpc.IsolationKey) error {
	for _, key := range keys {
		i := s.Isolation()
		mechanism := map[rpc.IsolationKey]rpc.Mechanism{
			rpc.IsolateFilesystem: i.Filesystem, rpc.IsolateNetwork: i.Network, rpc.IsolateMemory: i.Memory, rpc.IsolateCPU: i.CPU,
			rpc.IsolateProcesses: i.Processes, rpc.IsolateDisk: i.Disk, rpc.IsolateSyscalls: i.Syscalls,
		}[key]
		if mechanism == "" || slices.Contains(partial, mechanism) {
			return fault.With(fault.New(rpc.CodeBackendUnavailable, "take it out of policy.require, or see what `agent-runner doctor` advises",
				"policy.require has %q, which this host cannot enforce in full (it has: %s)", key, mechanism), "require", string(key))
		}
	}
	return nil
}

// Rlimits returns the limits of each process. They include the one that stands in for a cgroup which the sandbox lacks.
func (s *Sandbox) Rlimits(l *rpc.Limits) guestproto.Rlimits {
	r := guestproto.Rlimits{OpenFiles: uint64(*l.MaxOpenFiles)}
	if l.CPUTimeMS != nil {
		r.CPUSeconds = uint64(*l.CPUTimeMS+999) / 1000
	}
	if l.AddressSpaceMB != nil {
		r.AddressSpace = uint64(*l.AddressSpaceMB) << 20
	}
	if s.Features().Pids == 0 {
		r.Processes = uint64(*l.MaxProcesses)
	}
	return r
}

// WatchedMemory returns the limit that the guest agent has to hold the sandbox to, or zero if a cgroup does.
func (s *Sandbox) WatchedMemory(l *rpc.Limits) int64 {
	if s.Features().Memory != 0 {
		return 0
	}
	return *l.MemoryMB << 20
}
