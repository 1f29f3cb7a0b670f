// Package seccomp compiles the filter under which a guest agent and its jobs run.
package seccomp

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A Variant is one of the filters.
type Variant int

// The variants. Guarding and WithUsers may be joined.
const (
	Full Variant = 0
	// Guarding lets the agent go on binding files. The kernel refuses that to the job, which has no CAP_SYS_ADMIN.
	Guarding Variant = 1 << iota
	// WithUsers is for a jail with a root of its own. Setuid programs work in it, and so does chroot.
	WithUsers
	// Reduced is the stricter filter of a jail without namespaces.
	Reduced
)

// filter returns the seccomp program. It is an allowlist: a call that it does
// not know, such as one from a newer kernel, fails with ENOSYS, which is what
// makes a program fall back on an older one.
func filter(variant Variant) verdict {
	var (
		allow   = ret(unix.SECCOMP_RET_ALLOW)
		deny    = ret(unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM))
		unknown = ret(unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS))
		// noFamily is what a kernel without that kind of socket would say.
		noFamily = ret(unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT))
	)
	var table [syscallCount]verdict
	set := func(v verdict, calls ...uint32) {
		for _, call := range calls {
			table[call] = v
		}
	}
	set(allow, allowedCalls...)
	set(allow, legacyCalls...)
	set(allow, ipcCalls...)
	set(deny, deniedCalls...)

	// A user namespace would hand out capabilities, and with them most of the
	// kernel's attack surface. clone3 is unknown, since its flags cannot be read.
	noNamespace := branch(unix.BPF_JSET, layout.Namespaces, deny, allow)
	set(load(low(0), noNamespace), unix.SYS_CLONE)
	// The agent's child needs a capability for this one, and has given that up before it becomes the job.
	set(load(low(0), oneOf([]uint32{unix.CLONE_NEWCGROUP}, allow, noNamespace)), unix.SYS_UNSHARE)
	// The agent refreshes its overlays. The job has no file system context to do that with, and can get none.
	set(load(low(1), oneOf([]uint32{unix.FSCONFIG_CMD_RECONFIGURE}, allow, deny)), unix.SYS_FSCONFIG)
	// The agent has the job's uid, so the job could set the agent's limits.
	// Setting the limit on core dumps seems to work: see Install.
	pretend := ret(unix.SECCOMP_RET_ERRNO)
	ownLimit := load(low(1), oneOf([]uint32{unix.RLIMIT_CORE}, ifNull(2, allow, pretend), allow))
	set(load(low(0), oneOf([]uint32{0}, ownLimit, ifNull(2, allow, deny))), unix.SYS_PRLIMIT64)
	set(load(low(0), oneOf([]uint32{unix.RLIMIT_CORE}, pretend, allow)), unix.SYS_SETRLIMIT)
	// Neither typing into a terminal, nor moving a file out of its disk quota.
	set(load(low(1), oneOf([]uint32{unix.TIOCSTI, unix.TIOCLINUX, fsSetXattr}, deny, allow)), unix.SYS_IOCTL)
	// Netlink serves getifaddrs and ss. AF_VSOCK, which no namespace holds, is among the rest.
	netlink := load(low(2), oneOf([]uint32{unix.NETLINK_ROUTE, unix.NETLINK_SOCK_DIAG}, allow, noFamily))
	// With another type, protocol 0 would stand for SCTP or DCCP.
	noProtocol := ret(unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT))
	// A raw socket is for the agent's network. The kernel refuses it to a job without CAP_NET_RAW.
	plainProtocols, rawProtocols := []uint32{0, unix.IPPROTO_TCP, unix.IPPROTO_UDP}, []uint32{unix.IPPROTO_TCP}
	if variant&WithUsers != 0 { // ping tries either type.
		plainProtocols, rawProtocols = append(plainProtocols, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6), append(rawProtocols, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6)
	}
	raw := oneOf([]uint32{unix.SOCK_RAW}, load(low(2), oneOf(rawProtocols, allow, noProtocol)), noProtocol)
	inet := load(low(1), masked(0xf, oneOf([]uint32{unix.SOCK_STREAM, unix.SOCK_DGRAM},
		load(low(2), oneOf(plainProtocols, allow, noProtocol)), raw)))
	set(load(low(0), oneOf([]uint32{unix.AF_UNIX}, allow,
		oneOf([]uint32{unix.AF_INET, unix.AF_INET6}, inet,
			oneOf([]uint32{unix.AF_NETLINK}, netlink, noFamily)))), unix.SYS_SOCKET, unix.SYS_SOCKETPAIR)

	if variant&WithUsers != 0 {
		set(allow, unix.SYS_CHROOT)
	} else if variant != Reduced {
		// The job is told of no supplementary group. They would all be 65534, as is every group that its user namespace
		// does not map. So rsync -a would take any such file for one of the job's groups, and fail to give its copy to that.
		set(pretend, unix.SYS_GETGROUPS)
	}
	if variant&Guarding != 0 {
		set(allow, unix.SYS_OPEN_TREE, unix.SYS_MOVE_MOUNT, unix.SYS_MOUNT_SETATTR)
	}
	if variant == Reduced {
		// Without namespaces, any socket but a connected pair could reach the
		// host's, and IPC objects, priorities and affinities are the host's too.
		set(deny, unix.SYS_SOCKET)
		connected := load(low(1), masked(0xf, oneOf([]uint32{unix.SOCK_STREAM, unix.SOCK_SEQPACKET}, allow, deny)))
		set(load(low(0), oneOf([]uint32{unix.AF_UNIX}, connected, deny)), unix.SYS_SOCKETPAIR)
		set(deny, ipcCalls...)
		set(load(low(0), oneOf([]uint32{0}, allow, deny)),
			unix.SYS_SCHED_SETAFFINITY, unix.SYS_SCHED_SETSCHEDULER, unix.SYS_SCHED_SETPARAM, unix.SYS_SCHED_SETATTR)
		for call, oneProcess := range map[uint32]uint32{unix.SYS_SETPRIORITY: unix.PRIO_PROCESS, unix.SYS_IOPRIO_SET: 1} {
			set(load(low(0), oneOf([]uint32{oneProcess}, load(low(1), oneOf([]uint32{0}, allow, deny)), deny)), call)
		}
	}

	return compile(&table, unknown)
}

// compile returns the program that gives each call its verdict from a table, or else the other verdict.
func compile(table *[syscallCount]verdict, other verdict) verdict {
	var spans []span
	for call, v := range append(table[:], nil) { // the last span takes in x32's numbers
		if v == nil {
			v = other
		}
		if call == 0 || !slices.Equal(v, spans[len(spans)-1].verdict) {
			spans = append(spans, span{uint32(call), v})
		}
	}
	// Another architecture numbers its calls differently.
	return load(offsetArch, branch(unix.BPF_JEQ, auditArch,
		load(offsetNumber, search(spans)), ret(unix.SECCOMP_RET_KILL_PROCESS)))
}

// fullFilter is compiled once, since the helper installs it for each job.
var fullFilter = sync.OnceValue(func() verdict { return filter(Full) })

// Install adds the calls that disable core dumps, and put every thread under a filter. Without WithUsers they set no_new_privs too.
func Install(s *spawn.Script, variant Variant) {
	if variant == Full {
		install(s, fullFilter(), true)
	} else {
		install(s, filter(variant), variant&WithUsers == 0)
	}
}

func install(s *spawn.Script, code verdict, noNewPrivileges bool) {
	// A limit of 0 stops core files, but only exactly 1 also stops a dump from being
	// piped to a program of the host. So a job must not lower it, as `ulimit -c 0` would.
	var ours unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_CORE, &ours) // Getrlimit cannot fail here.
	s.Call("disable core dumps", unix.SYS_PRLIMIT64, 0, unix.RLIMIT_CORE, spawn.Ref(s, &unix.Rlimit{Cur: min(ours.Max, 1), Max: min(ours.Max, 1)}), 0)
	if noNewPrivileges {
		s.Call("set no_new_privs", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1) // The flag spreads to the other threads with the filter.
	}
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	s.Call("install the seccomp filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, spawn.Ref(s, &unix.SockFprog{Len: uint16(len(code)), Filter: &code[0]}))
}
