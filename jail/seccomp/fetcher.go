package seccomp

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys/spawn"
)

// fetcherCalls are what Go's runtime needs, and a client of HTTP with the files that it has open already.
var fetcherCalls = []uint32{
	unix.SYS_READ, unix.SYS_WRITE, unix.SYS_READV, unix.SYS_WRITEV, unix.SYS_PREAD64, unix.SYS_PWRITE64, unix.SYS_LSEEK, unix.SYS_CLOSE,
	unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_FTRUNCATE, unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT,
	unix.SYS_EVENTFD2, unix.SYS_PPOLL, unix.SYS_FUTEX, unix.SYS_RESTART_SYSCALL, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP, unix.SYS_CLOCK_GETTIME,
	unix.SYS_BRK, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MPROTECT, unix.SYS_MADVISE, unix.SYS_SCHED_YIELD, unix.SYS_SCHED_GETAFFINITY,
	unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_EXIT, unix.SYS_EXIT_GROUP, unix.SYS_SET_ROBUST_LIST, unix.SYS_RSEQ, unix.SYS_GETRANDOM, unix.SYS_UNAME,
	unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK,
	unix.SYS_CONNECT, unix.SYS_SHUTDOWN, unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME, unix.SYS_GETSOCKOPT, unix.SYS_SETSOCKOPT,
	unix.SYS_SENDTO, unix.SYS_RECVFROM,
}

// ConfineFetcher leaves this process the descriptors that it has, and TCP and UDP. It can then open no file, and start or signal no other process.
func ConfineFetcher() error {
	allow, unknown := ret(unix.SECCOMP_RET_ALLOW), ret(unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))
	var table [syscallCount]verdict
	for _, call := range fetcherCalls {
		table[call] = allow
	}
	table[unix.SYS_CLONE] = load(low(0), branch(unix.BPF_JSET, unix.CLONE_THREAD, allow, unknown))
	table[unix.SYS_TGKILL] = load(low(0), oneOf([]uint32{uint32(os.Getpid())}, allow, unknown))
	table[unix.SYS_FCNTL] = load(low(1), oneOf([]uint32{unix.F_GETFL, unix.F_SETFL}, allow, unknown))
	protocol := load(low(2), oneOf([]uint32{0, unix.IPPROTO_TCP, unix.IPPROTO_UDP}, allow, unknown))
	kind := load(low(1), masked(0xf, oneOf([]uint32{unix.SOCK_STREAM, unix.SOCK_DGRAM}, protocol, unknown)))
	table[unix.SYS_SOCKET] = load(low(0), oneOf([]uint32{unix.AF_INET, unix.AF_INET6}, kind, unknown))
	var s spawn.Script
	install(&s, compile(&table, unknown), true)
	return s.Run()
}
