// Package microvm is the firecracker backend. It runs each sandbox in a Firecracker
// under its jailer, and keeps snapshots of booted guests to start from.
//
// Root never calls Firecracker's API: the program agent-runner-vmctl does, with the VMM's rights.
// Of what a VMM or its guest writes, root reads only the vsock's one-line handshake,
// a vmproto.Usage of fixed size, and the end of the console as plain text.
package microvm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
)

// A vmm is one Firecracker process with its guest. One goroutine at a time may use it.
type vmm struct {
	id      int // its uid and gid
	vmctl   *os.File
	process *os.Process
	chroot  *os.File
	console console

	// running ends once the process is reaped, and its console read to the end. Then status is set.
	running context.Context
	status  syscall.WaitStatus

	control *net.UnixConn
	// lost is why the guest can be asked no more.
	lost error
}

// startVMM starts a VMM that has no guest yet, and must be closed.
func startVMM(j *jailer, group *cgroup.Group, vmctl *os.File) (*vmm, error) {
	output, input, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer input.Close()
	running, exited := context.WithCancel(context.Background())
	v := &vmm{id: j.id, vmctl: vmctl, running: running}
	if v.process, v.chroot, err = j.start(input); err != nil {
		output.Close()
		exited()
		return nil, err
	}
	go v.watch(output, exited)
	// No guest has memory before the first call to the API, so this is in time.
	if err := group.Add(v.process.Pid); err != nil && !errors.Is(err, unix.ESRCH) {
		v.close()
		return nil, err
	}
	return v, nil
}

// watch needs no deadline: the VMM is PID 1 of its namespace, so nothing that could hold the pipe outlives it.
func (v *vmm) watch(output *os.File, exited func()) {
	defer exited()
	defer output.Close()
	v.console.follow(output)
	if state, err := v.process.Wait(); err == nil {
		v.status, _ = state.Sys().(syscall.WaitStatus)
	}
}

// close kills the VMM, and returns once it is gone.
func (v *vmm) close() {
	_ = v.process.Kill() // The process may have exited.
	<-v.running.Done()
	if v.control != nil {
		v.control.Close()
	}
	v.chroot.Close()
}

// startGuest boots, restores or resumes a guest, and returns once its init listens.
func (v *vmm) startGuest(ctx context.Context, command vmproto.VMCommand, args ...string) error {
	if err := v.command(ctx, command, args...); err != nil {
		return err
	}
	// Firecracker has no way to tell that its guest listens.
	for pause := time.Millisecond; ; pause = min(pause+pause/4, 20*time.Millisecond) {
		err := v.connectControl(ctx)
		if err == nil || v.running.Err() != nil || ctx.Err() != nil {
			return v.explain(ctx, err)
		}
		time.Sleep(pause)
	}
}

// snapshot pauses a guest, and writes its state and memory. Those go with the scratch drive as it is then.
func (v *vmm) snapshot(ctx context.Context) error {
	if _, err := v.request(ctx, vmproto.Request{Op: vmproto.Rest}); err != nil { // init is idle once it has answered
		return v.explain(ctx, err)
	}
	v.control.Close()
	return v.command(ctx, vmproto.Snapshot)
}

// exitGrace is how long after a broken connection the VMM's exit counts as its cause.
const exitGrace = time.Second

// explain turns the error of a step into a Problem that names its likeliest cause.
func (v *vmm) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	cause := err.Error()
	select {
	case <-v.running.Done():
		cause = v.exitCause()
	case <-ctx.Done():
		cause = context.Cause(ctx).Error()
	case <-time.After(exitGrace):
	}
	return &helperproto.Problem{Message: cause, Console: v.console.tail()}
}

func (v *vmm) exitCause() string {
	switch printed := v.console.cause(); {
	case v.status.Signaled():
		return "the VMM was killed by " + unix.SignalName(v.status.Signal())
	case v.status.ExitStatus() != 0:
		return fmt.Sprintf("the VMM exited with status %d: %s", v.status.ExitStatus(), printed)
	default:
		return "the guest stopped: " + printed
	}
}

// command has agent-runner-vmctl call the VMM's API. Root learns only that
// program's exit status, and one line of what it printed.
func (v *vmm) command(ctx context.Context, command vmproto.VMCommand, args ...string) error {
	output, input, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close() // the program exits once nobody holds this end, so it cannot outlive us
	process, err := v.startVMCtl(input, append([]string{vmproto.VMCtlName, string(command)}, args...))
	input.Close()
	if err != nil {
		return fmt.Errorf("start %s: %w", v.vmctl.Name(), err)
	}
	kill := func() { _ = process.Kill() } // The process may have exited.
	defer context.AfterFunc(ctx, kill)()
	defer context.AfterFunc(v.running, kill)()
	var printed console
	printed.follow(output)
	state, err := process.Wait()
	if err != nil || state.Success() {
		return err
	}
	if !state.Exited() {
		return v.explain(ctx, fmt.Errorf("%s: %s", vmproto.VMCtlName, state))
	}
	return v.explain(ctx, errors.New(printed.cause()))
}

// startVMCtl confines the program to the VMM's chroot and uid, with no network and no other
// process in sight. The program has neither the VMM's seccomp filter nor its cgroup.
func (v *vmm) startVMCtl(output *os.File, argv []string) (*os.Process, error) {
	s := &spawn.Script{Namespaces: unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC}
	id := uintptr(v.id)
	s.Call("leave the session", unix.SYS_SETSID)
	for fd := range uintptr(3) {
		s.Call("pass a descriptor", unix.SYS_DUP3, output.Fd(), fd, 0)
	}
	s.Call("close other descriptors", unix.SYS_CLOSE_RANGE, 3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	s.Call("enter the chroot", unix.SYS_FCHDIR, v.chroot.Fd())
	s.Call("enter the chroot", unix.SYS_CHROOT, s.Text("."))
	s.Call("drop the groups", unix.SYS_SETGROUPS, 0, 0)
	s.Call("set the gid", unix.SYS_SETRESGID, id, id, id)
	s.Call("set the uid", unix.SYS_SETRESUID, id, id, id)
	s.Call("forbid new privileges", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
	// One thread for Go code is enough, and starts sooner.
	pid, err := s.ExecFile(v.vmctl, argv, []string{"GOMAXPROCS=1"})
	if err != nil {
		return nil, err
	}
	return os.FindProcess(pid)
}

// filtered reports whether each thread of the VMM runs under a seccomp filter of the VMM's own.
// A debug build of Firecracker has none, and nor has one against glibc.
// Call it after wake: the threads install their filters as the guest starts.
func (v *vmm) filtered() (bool, error) {
	// The VMM has inherited our filters, such as the one for the unit's SystemCallFilter.
	ours, err := readThread("/proc/thread-self")
	if err != nil {
		return false, err
	}
	tasks := fmt.Sprintf("/proc/%d/task", v.process.Pid)
	entries, err := os.ReadDir(tasks)
	if err != nil {
		return false, err
	}
	for _, entry := range entries {
		theirs, err := readThread(filepath.Join(tasks, entry.Name()))
		if err != nil {
			return false, err
		}
		kernelWorker := strings.HasPrefix(theirs.name, "kvm-") // A worker of KVM's makes no system calls.
		if !kernelWorker && theirs.filters <= ours.filters {
			return false, nil
		}
	}
	return len(entries) > 0, nil
}

// A thread is what its status file in /proc says.
type thread struct {
	name    string
	filters int
}

func readThread(dir string) (thread, error) {
	status, err := os.ReadFile(filepath.Join(dir, "status"))
	if err != nil {
		return thread{}, err
	}
	fields := map[string]string{}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		fields[key] = strings.TrimSpace(value)
	}
	const filterMode = "2"
	t := thread{name: fields["Name"]}
	if fields["Seccomp"] == filterMode {
		t.filters, err = strconv.Atoi(fields["Seccomp_filters"])
	}
	return t, err
}
