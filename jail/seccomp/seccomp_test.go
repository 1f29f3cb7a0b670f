package seccomp

import (
	"encoding/binary"
	"slices"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const allowed = unix.SECCOMP_RET_ALLOW

func fails(errno unix.Errno) uint32 { return unix.SECCOMP_RET_ERRNO | uint32(errno) }

// interpreter runs the filter in an independent BPF machine, so that nothing it
// refuses is ever asked of a kernel.
func interpreter(t *testing.T, variant Variant) func(arch, call uint32, args ...uint64) uint32 {
	t.Helper()
	var program []bpf.Instruction
	for _, i := range filter(variant) {
		program = append(program, bpf.RawInstruction{Op: i.Code, Jt: i.Jt, Jf: i.Jf, K: i.K}.Disassemble())
	}
	vm, err := bpf.NewVM(program)
	if err != nil {
		t.Fatal(err)
	}
	return func(arch, call uint32, args ...uint64) uint32 {
		words := [16]uint32{call, arch}
		for i, arg := range args {
			words[4+2*i], words[5+2*i] = uint32(arg), uint32(arg>>32)
		}
		data, _ := binary.Append(nil, binary.BigEndian, words) // as that machine loads them
		action, err := vm.Run(data)
		if err != nil {
			t.Fatal(err)
		}
		return uint32(action)
	}
}

func TestFilter(t *testing.T) {
	full, reduced := interpreter(t, Full), interpreter(t, Reduced)
	eperm := fails(unix.EPERM)
	for _, c := range []struct {
		name          string
		call          uint32
		args          []uint64
		full, reduced uint32
	}{
		{"a thread", unix.SYS_CLONE, []uint64{unix.CLONE_VM | unix.CLONE_THREAD}, allowed, allowed},
		{"a user namespace", unix.SYS_CLONE, []uint64{unix.CLONE_NEWUSER | 17}, eperm, eperm},
		{"clone3", unix.SYS_CLONE3, nil, fails(unix.ENOSYS), fails(unix.ENOSYS)},
		{"an x32 call", 1<<30 | unix.SYS_READ, nil, fails(unix.ENOSYS), fails(unix.ENOSYS)},
		{"TCP", unix.SYS_SOCKET, []uint64{unix.AF_INET6, unix.SOCK_STREAM}, allowed, eperm},
		{"SCTP", unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_SCTP}, fails(unix.EPROTONOSUPPORT), eperm},
		{"SCTP by its type", unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_SEQPACKET}, fails(unix.EPROTONOSUPPORT), eperm},
		{"raw TCP", unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_TCP}, allowed, eperm},
		{"raw ICMP", unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_ICMP}, fails(unix.EPROTONOSUPPORT), eperm},
		{"UDP, with a flag", unix.SYS_SOCKET, []uint64{unix.AF_INET, unix.SOCK_DGRAM | unix.SOCK_NONBLOCK}, allowed, eperm},
		{"listing the supplementary groups", unix.SYS_GETGROUPS, nil, fails(0), allowed},
		{"setting the limit on core dumps", unix.SYS_SETRLIMIT, []uint64{unix.RLIMIT_CORE, 0x1000}, fails(0), fails(0)},
		{"reading that", unix.SYS_PRLIMIT64, []uint64{0, unix.RLIMIT_CORE, 0, 0x1000}, allowed, allowed},
		{"vsock", unix.SYS_SOCKET, []uint64{unix.AF_VSOCK, unix.SOCK_STREAM}, fails(unix.EAFNOSUPPORT), eperm},
		{"routing", unix.SYS_SOCKET, []uint64{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE}, allowed, eperm},
		{"a stream pair", unix.SYS_SOCKETPAIR, []uint64{unix.AF_UNIX, unix.SOCK_STREAM | unix.SOCK_CLOEXEC}, allowed, allowed},
		{"a datagram pair", unix.SYS_SOCKETPAIR, []uint64{unix.AF_UNIX, unix.SOCK_DGRAM}, allowed, eperm},
		{"TIOCSTI, with high bits that the kernel drops", unix.SYS_IOCTL, []uint64{0, 1<<32 | unix.TIOCSTI}, eperm, eperm},
		{"another ioctl", unix.SYS_IOCTL, []uint64{0, unix.TCGETS}, allowed, allowed},
		{"its own rlimit", unix.SYS_PRLIMIT64, []uint64{0, 7, 0x1000}, allowed, allowed},
		{"reading another's", unix.SYS_PRLIMIT64, []uint64{1, 7, 0, 0x1000}, allowed, allowed},
		{"setting another's, from an aligned address", unix.SYS_PRLIMIT64, []uint64{1, 7, 1 << 32}, eperm, eperm},
		{"its own priority", unix.SYS_SETPRIORITY, []uint64{unix.PRIO_PROCESS, 0}, allowed, allowed},
		{"its user's priority", unix.SYS_SETPRIORITY, []uint64{unix.PRIO_USER, 0}, allowed, eperm},
		{"refreshing a file system", unix.SYS_FSCONFIG, []uint64{3, unix.FSCONFIG_CMD_RECONFIGURE}, allowed, allowed},
		{"making one", unix.SYS_FSCONFIG, []uint64{3, unix.FSCONFIG_CMD_CREATE}, eperm, eperm},
		{"shared memory", unix.SYS_SHMGET, nil, allowed, eperm},
	} {
		if f, r := full(auditArch, c.call, c.args...), reduced(auditArch, c.call, c.args...); f != c.full || r != c.reduced {
			t.Errorf("%s: got %#x and reduced %#x, want %#x and %#x", c.name, f, r, c.full, c.reduced)
		}
	}
	if got := full(unix.AUDIT_ARCH_I386, unix.SYS_READ); got != unix.SECCOMP_RET_KILL_PROCESS {
		t.Errorf("another architecture: got %#x", got)
	}
}

func TestTheSearchAgreesWithTheLists(t *testing.T) {
	run := interpreter(t, Full)
	conditional := []uint32{unix.SYS_CLONE, unix.SYS_UNSHARE, unix.SYS_PRLIMIT64, unix.SYS_SETRLIMIT, unix.SYS_IOCTL, unix.SYS_SOCKET, unix.SYS_SOCKETPAIR, unix.SYS_FSCONFIG, unix.SYS_GETGROUPS}
	for call := range uint32(2 * syscallCount) {
		want := fails(unix.ENOSYS)
		switch {
		case slices.Contains(conditional, call):
			continue
		case slices.Contains(slices.Concat(allowedCalls, legacyCalls, ipcCalls), call):
			want = allowed
		case slices.Contains(deniedCalls, call):
			want = fails(unix.EPERM)
		}
		if got := run(auditArch, call); got != want {
			t.Errorf("call %d: got %#x, want %#x", call, got, want)
		}
	}
}
