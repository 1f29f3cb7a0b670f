package layout

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/spawn"
)

// AgentName is the argv[0] under which the guest agent runs.
const AgentName = "agent-runner-guest"

// FileServerName is the argv[0] under which the same program serves one call on a sandbox's files.
const FileServerName = "agent-runner-files"

// LayerServerName is the argv[0] under which the same program reads or writes an image's layer.
const LayerServerName = "agent-runner-layers"

// OwnProgram leads to the program of the process that opens it, even if that has no other path.
const OwnProgram = "/proc/self/exe"

// Namespaces are those that a full jail has of its own.
const Namespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
	unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP

// LowPortsPath is set to 0, so that any port can be bound in the jail's network: 53 by the agent, and the rest by the job.
const LowPortsPath = "/proc/sys/net/ipv4/ip_unprivileged_port_start"

// SetHostName adds the call that names the jail's host.
func SetHostName(s *spawn.Script) {
	s.Call("set the host name", unix.SYS_SETHOSTNAME, s.Text(HostName), uintptr(len(HostName)))
}

// BringUpLoopback adds the call that brings up the loopback, through any socket of the jail's network.
func BringUpLoopback(s *spawn.Script, socket uintptr) {
	request, _ := unix.NewIfreq("lo") // NewIfreq refuses only a long name.
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	s.Call("bring up the loopback", unix.SYS_IOCTL, socket, unix.SIOCSIFFLAGS, spawn.Ref(s, request))
}

// AgentCapabilities are good in the jail's user namespace only. They let the agent
// read what the job made unreadable, route and answer the job's connections, and give each process a cgroup namespace.
// Having any also stops the job from changing the agent's priority or affinity.
var AgentCapabilities = []uintptr{unix.CAP_DAC_READ_SEARCH, unix.CAP_NET_ADMIN, unix.CAP_NET_RAW, unix.CAP_SYS_ADMIN}

// RootCapabilities are all that root has in a jail with users, and are good in its user namespace only. They are Docker's
// default, less CAP_MKNOD and CAP_AUDIT_WRITE.
var RootCapabilities = []uintptr{
	unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_KILL, unix.CAP_NET_BIND_SERVICE, unix.CAP_NET_RAW,
	unix.CAP_SETFCAP, unix.CAP_SETGID, unix.CAP_SETPCAP, unix.CAP_SETUID, unix.CAP_SYS_CHROOT,
}

// A Capset is the second argument of capset(2). The zero value has no capabilities.
type Capset [2]unix.CapUserData

// CapsetOf returns a set of capabilities, which are all below 32.
func CapsetOf(capabilities ...uintptr) (c Capset) {
	for _, capability := range capabilities {
		c[0].Permitted |= 1 << capability
	}
	c[0].Effective = c[0].Permitted
	return c
}

// AgentCapset returns the AgentCapabilities, the one that empties a bounding set, and any others.
func AgentCapset(others ...uintptr) Capset {
	return CapsetOf(slices.Concat(AgentCapabilities, []uintptr{unix.CAP_SETPCAP}, others)...)
}

// SetCapabilities adds the call that leaves a process only these capabilities.
func SetCapabilities(s *spawn.Script, c Capset) {
	s.Call("drop capabilities", unix.SYS_CAPSET, spawn.Ref(s, &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}), spawn.Ref(s, &c))
}

var capabilityCount = sync.OnceValue(func() (count uintptr) {
	for unix.Prctl(unix.PR_CAPBSET_READ, count, 0, 0, 0) == nil {
		count++
	}
	return count
})

// BoundCapabilities adds the calls after which no exec can gain a capability but those kept. They need CAP_SETPCAP.
func BoundCapabilities(s *spawn.Script, kept ...uintptr) {
	for capability := range capabilityCount() {
		if !slices.Contains(kept, capability) {
			s.Call("narrow the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
		}
	}
}
