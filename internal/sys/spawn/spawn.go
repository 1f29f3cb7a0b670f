// Package spawn starts a process from a script of system calls.
//
// A job must join its cgroup, take its rlimits and shed its capabilities after
// fork and before exec, so that none of that touches its parent. os/exec has no
// hook there, and the usual way around it, a second exec of a Go program, costs
// more than the job. So the parent writes the calls down, and the child, which
// borrows the parent's memory as in vfork, makes them one by one from a loop in
// assembly. No Go code runs in the child.
package spawn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// call is one system call. The assembly knows this layout.
type call struct {
	trap uintptr
	args [6]uintptr
}

// failure is where the child reports the call that failed. The assembly knows
// this layout.
type failure struct {
	errno syscall.Errno
	index int
}

// vfork starts a child that makes the calls in order, until one execs or fails.
// It returns the child's pid or a negative errno: with CLONE_VFORK, only after that.
//
//go:noescape
func vfork(calls *call, failed *failure, flags uintptr) (pid int)

const (
	forkFlags  = unix.CLONE_VM | uintptr(unix.SIGCHLD)
	vforkFlags = forkFlags | unix.CLONE_VFORK
)

//go:linkname entersyscall runtime.entersyscall
func entersyscall()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// start is vfork with every signal blocked. A nosplit function is never preempted,
// so it stays on its thread without LockOSThread, which would start another.
// While namespaces are made, which takes milliseconds, other goroutines go on.
//
//go:nosplit
//go:norace
func start(calls *call, failed *failure, flags uintptr) int {
	slow := flags&^vforkFlags != 0
	all, old := ^uint64(0), uint64(0)
	if slow {
		entersyscall()
	}
	// These fail only on a bad address or a bad first argument.
	_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, uintptr(unsafe.Pointer(&all)), uintptr(unsafe.Pointer(&old)), sigsetSize, 0, 0)
	pid := vfork(calls, failed, flags)
	_, _, _ = syscall.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, uintptr(unsafe.Pointer(&old)), 0, sigsetSize, 0, 0)
	if slow {
		exitsyscall()
	}
	return pid
}

// A Script lists what a child does before it execs. The zero value is empty.
// The child starts with every signal at its default action and none blocked.
type Script struct {
	// Namespaces are the CLONE_NEW flags for the child.
	Namespaces uintptr

	calls []call
	steps []string
	// pinned keeps what the calls point to alive and off the stack, which may move.
	pinned []unsafe.Pointer
	failed *failure
	// waiting is set once the child has been forked ahead.
	waiting *waiting
}

// usualCalls saves a short-lived process the pages that growing a script would touch.
const usualCalls = 128

// An Error names the step of a script that the kernel refused.
type Error struct {
	Step  string
	Errno syscall.Errno
}

// StepExec is the Step of an Error from the exec itself.
const StepExec = "exec"

func (e *Error) Error() string { return e.Step + ": " + e.Errno.Error() }
func (e *Error) Unwrap() error { return e.Errno }

// Call adds a system call. step describes it for an Error. An argument that is
// an address must come from Ref.
func (s *Script) Call(step string, trap uintptr, args ...uintptr) {
	if s.calls == nil {
		s.calls, s.steps = make([]call, 0, usualCalls), make([]string, 0, usualCalls)
	}
	c := call{trap: trap}
	copy(c.args[:], args)
	s.calls = append(s.calls, c)
	s.steps = append(s.steps, step)
}

// Ref returns the address of *p, which stays valid as long as the script does.
func Ref[T any](s *Script, p *T) uintptr {
	s.pinned = append(s.pinned, unsafe.Pointer(p))
	return uintptr(unsafe.Pointer(p))
}

// Text returns the address of a C string with this text, which must have no NUL.
func (s *Script) Text(text string) uintptr { return Ref(s, &append([]byte(text), 0)[0]) }

// Run makes the calls in this process, on one thread, and stops at the first that fails. None may block.
func (s *Script) Run() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer runtime.KeepAlive(s)
	for i, c := range s.calls {
		if _, _, errno := unix.RawSyscall6(c.trap, c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5]); errno != 0 {
			return &Error{s.steps[i], errno}
		}
	}
	return nil
}

// Exec runs the script in a new child, or the rest of it in that of Fork, which
// then executes path. The caller must reap the returned pid. A script runs once.
func (s *Script) Exec(path string, argv, env []string) (pid int, err error) {
	return s.execAt(unix.AT_FDCWD, path, argv, env, 0)
}

// ExecFile is Exec for an open program, which need have no path in the child's root.
func (s *Script) ExecFile(program *os.File, argv, env []string) (pid int, err error) {
	defer runtime.KeepAlive(program)
	return s.execAt(int(program.Fd()), "", argv, env, unix.AT_EMPTY_PATH)
}

func (s *Script) execAt(dir int, path string, argv, env []string, flags uintptr) (pid int, err error) {
	pathp, errPath := syscall.BytePtrFromString(path)
	argvp, errArgv := syscall.SlicePtrFromStrings(argv)
	envp, errEnv := syscall.SlicePtrFromStrings(env)
	if cmp.Or(errPath, errArgv, errEnv) != nil { // one of them has a NUL
		return 0, &Error{StepExec, unix.EINVAL}
	}
	if s.waiting == nil {
		s.resetSignals()
	}
	s.Call(StepExec, unix.SYS_EXECVEAT, uintptr(dir), Ref(s, pathp), Ref(s, &argvp[0]), Ref(s, &envp[0]), flags)
	if s.waiting == nil {
		s.failed = new(failure)
		pid = start(&s.calls[0], s.failed, vforkFlags|s.Namespaces)
	} else if pid, err = s.release(); err != nil {
		return 0, err
	}
	runtime.KeepAlive(s)
	failed := s.failed
	switch {
	case pid < 0:
		return 0, &Error{"fork", syscall.Errno(-pid)}
	case failed.errno != 0:
		_, _ = unix.Wait4(pid, nil, 0, nil) // The child has exited, and its status says nothing new.
		return 0, &Error{s.steps[failed.index], failed.errno}
	}
	return pid, nil
}

// laterCalls is how many calls may follow a Fork. The child is walking the script by
// then, so the script cannot move to make room.
const laterCalls = 32

// gateFD is the child's end of the socket on which it waits.
const gateFD = 3

// waiting is a child that has been forked ahead.
type waiting struct {
	pid int
	// gate is the parent's end of the child's socket. A byte lets the child go on, and its exec or exit closes it.
	gate int
	// stop indexes the call after the wait. It is an exit, for a child whose parent has died.
	stop  int
	calls *call
}

// Fork starts the child now. It makes the calls so far, closes every descriptor
// from 3 on, and waits for Exec, which also reports if any of that failed. The
// script must stay reachable until then.
func (s *Script) Fork() error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(ends[1])
	s.Call("keep the gate", unix.SYS_DUP3, uintptr(ends[1]), gateFD, unix.O_CLOEXEC) // the second of a pair is never 3
	s.Call("close the parent's descriptors", unix.SYS_CLOSE_RANGE, gateFD+1, math.MaxUint32, 0)
	s.resetSignals()
	s.Call("wait for the command", unix.SYS_READ, gateFD, Ref(s, new(byte)), 1)
	s.Call("give up", unix.SYS_EXIT_GROUP, 127)
	s.calls, s.failed = slices.Grow(s.calls, laterCalls), new(failure)
	pid := start(&s.calls[0], s.failed, forkFlags)
	if pid < 0 {
		unix.Close(ends[0])
		return &Error{"fork", syscall.Errno(-pid)}
	}
	s.waiting = &waiting{pid, ends[0], len(s.calls) - 1, &s.calls[0]}
	return nil
}

// release lets the waiting child go on, and returns once it is done with our memory.
func (s *Script) release() (pid int, err error) {
	w := s.waiting
	defer unix.Close(w.gate)
	if &s.calls[0] != w.calls {
		return 0, errors.New("too many calls follow the fork")
	}
	s.calls[w.stop].trap = unix.SYS_GETPID
	if unix.Send(w.gate, []byte{0}, unix.MSG_NOSIGNAL) != nil && s.failed.errno == 0 {
		_, _ = unix.Wait4(w.pid, nil, 0, nil) // The child's status says nothing new.
		return 0, errors.New("its process was killed while it waited")
	}
	for {
		// Raw, as vfork's wait is: the runtime would start a thread to stand in for this one.
		_, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(w.gate), Ref(s, new(byte)), 1)
		if errno != unix.EINTR {
			return w.pid, nil
		}
	}
}

const (
	lastSignal = 64
	sigsetSize = lastSignal / 8
	sigIgn     = 1
)

// sigaction is the kernel's struct on amd64 and arm64. Its zero value is SIG_DFL.
type sigaction struct {
	handler, flags, restorer uintptr
	mask                     uint64
}

func catchable(yield func(unix.Signal) bool) {
	for sig := unix.Signal(1); sig <= lastSignal; sig++ {
		if sig != unix.SIGKILL && sig != unix.SIGSTOP && !yield(sig) {
			return
		}
	}
}

// resetSignals undoes ignored signals, which would survive exec, and removes
// Go's handlers, which must never run in a child that shares our memory. Only
// then does it unblock.
func (s *Script) resetSignals() {
	byDefault := Ref(s, new(sigaction))
	for sig := range catchable {
		s.Call("reset signals", unix.SYS_RT_SIGACTION, uintptr(sig), byDefault, 0, sigsetSize)
	}
	s.Call("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, Ref(s, new(uint64)), 0, sigsetSize)
}

// IgnoreSignals makes the kernel drop every signal that this process could
// catch. os/signal cannot do that: the runtime keeps its handlers for SIGSEGV
// and the like, and takes one sent with sigqueue for a real fault. Afterwards
// syscall.AllThreadsSyscall hangs, and a nil dereference kills without a trace.
func IgnoreSignals() error {
	for sig := range catchable {
		act := sigaction{handler: sigIgn}
		if sig == unix.SIGCHLD {
			act = sigaction{} // dropped by default; SIG_IGN would discard exit statuses too
		}
		_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&act)), 0, sigsetSize, 0, 0)
		if errno != 0 {
			return fmt.Errorf("ignore signal %d: %w", sig, errno)
		}
	}
	return nil
}
